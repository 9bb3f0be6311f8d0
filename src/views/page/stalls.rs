//! The rare long waits, which the timeline marks so that they show at any scale.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::profile::{Sample, WaitKind};
use crate::query::{Manner, Selection};

/// In nanoseconds.
const SHORTEST: u64 = 20_000_000;
/// Where more waits than this are that long, a stall takes this many times as long as their mean.
const RARE: usize = 10;
const MOST: usize = 500;

#[derive(Serialize)]
pub struct Stall {
    thread: u32,
    start: u64,
    length: u64,
    text: String,
}

/// A sleep was asked for, and a join or an idle wait is no delay. One that lasts for most of the
/// run shows without a mark.
pub fn among(selection: &Selection<'_>, samples: &[Sample]) -> Vec<Stall> {
    let (profile, mut places) = (selection.profile, FxHashMap::<_, Vec<_>>::default());
    let lengths = SHORTEST..profile.elapsed() / 2;
    for sample in samples
        .iter()
        .filter(|sample| !selection.filter.waiting.is_idle(sample))
    {
        if let Some(wait) = sample
            .wait
            .filter(|wait| lengths.contains(&wait.longest) && wait.count > 0)
        {
            places
                .entry((sample.stack, wait.cause))
                .or_default()
                .push((sample.thread, wait));
        }
    }
    if places.is_empty() {
        return Vec::new();
    }
    let (waiters, mut stalls) = (selection.waiters(), Vec::new());
    for ((stack, cause), waits) in places {
        let kind = profile.causes[cause.index()].kind;
        if kind == WaitKind::Sleep || waiters.manners.of(stack, cause) == Manner::Join {
            continue;
        }
        let mean = waits
            .iter()
            .map(|(_, wait)| wait.longest / waits.len() as u64)
            .sum::<u64>();
        let function = selection.name(waiters.of(&selection.stacks.path_of(stack)).function);
        let text = format!(
            "{function} {}",
            selection.name(selection.stacks.steps.wait_label(cause))
        );
        let rare = waits
            .iter()
            .filter(|(_, wait)| waits.len() <= RARE || wait.longest / RARE as u64 >= mean);
        stalls.extend(rare.map(|(thread, wait)| Stall {
            thread: thread.0,
            start: wait.began,
            length: wait.longest,
            text: text.clone(),
        }));
    }
    stalls.sort_by_key(|stall| (Reverse(stall.length), stall.start, stall.thread));
    stalls.truncate(MOST);
    stalls
}
