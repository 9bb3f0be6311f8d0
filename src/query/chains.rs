//! Follows a long wait to what its culprit did meanwhile, and on through that one's own waits.

use std::ops::Range;

use anyhow::Result;
use rustc_hash::FxHashMap;

use crate::profile::{Blame, Doing, Event, Profile, Sample, ThreadId, Wait};

const LONGEST_CHAIN: usize = 8;
/// Of more parts than this within one wait, only some are looked at, and stand for the others.
const MOST_PARTS: usize = 2000;
/// In nanoseconds: a part that began this much earlier, and isn't the last to have, is over.
const OVERLAP: u64 = 60_000_000;

struct Part {
    span: Range<u64>,
    thread: ThreadId,
    doing: Doing,
    blame: Option<Blame>,
}

/// Some of a wait's time, and a thread on the chain then.
#[derive(Clone, Copy)]
pub struct Link {
    pub thread: ThreadId,
    pub doing: Doing,
    pub weight: u64,
    /// Whether any link up to this one is.
    pub is_inferred: bool,
    /// Nobody is known to have made this one wait.
    pub is_last: bool,
}

/// By tid, which outlasts an exec: all the time of the threads that long waits are blamed on, in
/// order.
pub struct Chains<'a> {
    profile: &'a Profile,
    lanes: FxHashMap<i32, Vec<Part>>,
}

impl<'a> Chains<'a> {
    /// `whole` gives a sample's wait with what its other parts know.
    pub fn of(
        profile: &'a Profile,
        culprits: impl Iterator<Item = ThreadId>,
        whole: impl Fn(&Sample) -> Option<Wait>,
    ) -> Result<Self> {
        let tid = |thread: ThreadId| profile.threads[thread.index()].tid;
        let mut lanes: FxHashMap<_, _> = culprits.map(|thread| (tid(thread), Vec::new())).collect();
        if let Some(wall) =
            Event::find_measured(&profile.events, Event::WALL).filter(|_| !lanes.is_empty())
        {
            profile.for_each_sample(0, 1, |sample| {
                if let Some(lane) = lanes
                    .get_mut(&tid(sample.thread))
                    .filter(|_| sample.event == wall)
                {
                    lane.push(Part {
                        span: sample.time..sample.time.saturating_add(sample.weight),
                        thread: sample.thread,
                        doing: Doing {
                            stack: sample.stack,
                            cause: sample.cause(),
                        },
                        blame: whole(sample).and_then(|wait| wait.blame),
                    });
                }
            })?;
        }
        lanes
            .values_mut()
            .for_each(|lane| lane.sort_by_key(|part| part.span.start));
        Ok(Self { profile, lanes })
    }

    /// Visits the links of `waiter`'s wait during `span`. The weights of the last ones add up to
    /// its length, less the time in which the culprit wasn't watched.
    pub fn follow(
        &self,
        waiter: ThreadId,
        span: Range<u64>,
        blame: Blame,
        visit: &mut dyn FnMut(Link),
    ) {
        let weight = (span.end - span.start) as f64;
        self.descend(
            &mut vec![self.profile.threads[waiter.index()].tid],
            span,
            weight,
            blame,
            visit,
        );
    }

    fn descend(
        &self,
        chain: &mut Vec<i32>,
        span: Range<u64>,
        weight: f64,
        blame: Blame,
        visit: &mut dyn FnMut(Link),
    ) {
        let Blame {
            thread,
            is_inferred,
            doing,
        } = blame;
        if let Some(doing) = doing {
            return visit(Link {
                thread,
                doing,
                weight: weight.round() as u64,
                is_inferred,
                is_last: true,
            });
        }
        let tid = self.profile.threads[thread.index()].tid;
        let lane = self.lanes.get(&tid).map_or(&[][..], Vec::as_slice);
        let first =
            lane.partition_point(|part| part.span.start.saturating_add(OVERLAP) < span.start);
        // A long wait is followed by its time in the run queue, and may have the same start as a
        // sum of short ones.
        let parts =
            &lane[first.saturating_sub(4)..lane.partition_point(|part| part.span.start < span.end)];
        let within = |part: &Part| {
            part.span.start.max(span.start)
                ..part
                    .span
                    .end
                    .min(span.end)
                    .max(part.span.start.max(span.start))
        };
        let length = |span: Range<u64>| (span.end - span.start) as f64;
        // Long parts are few, and each counts.
        let step = (parts.len() * chain.len().pow(2))
            .div_ceil(MOST_PARTS)
            .max(1);
        let chosen = || {
            parts.iter().enumerate().filter_map(|(index, part)| {
                match part.span.end - part.span.start {
                    OVERLAP.. => Some((part, 1.0)),
                    _ => (index % step == 0).then_some((part, step as f64)),
                }
            })
        };
        let (sum, whole) = (
            chosen()
                .map(|(part, times)| length(within(part)) * times)
                .sum::<f64>(),
            length(span.clone()),
        );
        // Sums of short parts are only roughly in their places.
        let scale = weight / if sum >= 0.8 * whole { sum } else { whole }.max(1.0);
        chain.push(tid);
        for (part, times) in chosen().filter(|(part, _)| !within(part).is_empty()) {
            let weight = length(within(part)) * times * scale;
            let is_new =
                |next: &Blame| !chain.contains(&self.profile.threads[next.thread.index()].tid);
            let next = part
                .blame
                .filter(|next| chain.len() <= LONGEST_CHAIN && is_new(next));
            visit(Link {
                thread: part.thread,
                doing: part.doing,
                weight: weight.round() as u64,
                is_inferred,
                is_last: next.is_none(),
            });
            if let Some(next) = next {
                let next = Blame {
                    is_inferred: is_inferred || next.is_inferred,
                    ..next
                };
                self.descend(chain, within(part), weight, next, visit);
            }
        }
        chain.pop();
    }
}
