//! How many threads were running or ready to, at each moment. One that only spins doesn't count.

use std::ops::Range;

use anyhow::{Result, ensure};

use super::manners::Manners;
use crate::analyses::waits::for_each_busy;
use crate::profile::{Event, Profile, Sample, StackId, ThreadId, WaitKind};

pub struct Busy {
    /// In order, and only for the time in which all threads were watched.
    pub stretches: Vec<(Range<u64>, u32)>,
    /// By stack, for those that have samples.
    is_spinning: Vec<Option<bool>>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Watched,
    Ready(ThreadId),
    Spinning(ThreadId),
}

impl Busy {
    /// `keeps` is by thread.
    pub(super) fn of(profile: &Profile, keeps: &[bool]) -> Result<Self> {
        let mut edges = Vec::new();
        let mut add = |subject, span: Range<u64>| {
            edges.extend([(span.start, 1, subject), (span.end, -1_i32, subject)])
        };
        let mut is_recorded = false;
        for_each_busy(profile, |thread, span| {
            is_recorded = true;
            if thread.is_none_or(|thread| keeps[thread.index()]) {
                add(thread.map_or(Subject::Watched, Subject::Ready), span);
            }
        })?;
        let wall = Event::find_measured(&profile.events, Event::WALL);
        ensure!(
            is_recorded || (wall.is_some() && profile.elapsed() < 10_000_000),
            "the recording doesn't say when its threads were busy\nhint: {}",
            if wall.is_some() {
                "an older sampler made it; record again"
            } else {
                "record with --wall"
            }
        );
        let (manners, mut is_spinning) = (Manners::new(profile), vec![None; profile.stack_count()]);
        profile.for_each_sample(0, 1, |sample| {
            let spins = *is_spinning[sample.stack.index()]
                .get_or_insert_with(|| manners.is_spinning(sample.stack));
            if spins && Some(sample.event) == wall && is_ready(profile, sample) {
                add(
                    Subject::Spinning(sample.thread),
                    sample.time..sample.time.saturating_add(sample.weight),
                );
            }
        })?;
        edges.sort_unstable();

        // By thread: in how many stretches of being ready it is, and of spinning.
        let (mut depths, mut watched, mut count) = (vec![[0, 0]; keeps.len()], 0, 0_u32);
        let (mut stretches, mut since) = (Vec::<(Range<u64>, u32)>::new(), 0);
        for (time, change, subject) in edges {
            match stretches.last_mut() {
                _ if watched <= 0 || since == time => {}
                Some((last, known)) if last.end == since && *known == count => last.end = time,
                _ => stretches.push((since..time, count)),
            }
            since = time;
            let (thread, which) = match subject {
                Subject::Ready(thread) => (thread, 0),
                Subject::Spinning(thread) => (thread, 1),
                Subject::Watched => {
                    watched += change;
                    continue;
                }
            };
            let (depth, is_busy) = (
                &mut depths[thread.index()],
                |[ready, spinning]: [i32; 2]| ready > 0 && spinning <= 0,
            );
            count -= u32::from(is_busy(*depth));
            depth[which] += change;
            count += u32::from(is_busy(*depth));
        }
        Ok(Self {
            stretches,
            is_spinning,
        })
    }

    pub fn is_spinning(&self, stack: StackId) -> bool {
        self.is_spinning[stack.index()] == Some(true)
    }
}

/// Whether it is of time on a CPU, or waiting for one.
pub fn is_ready(profile: &Profile, sample: &Sample) -> bool {
    sample
        .cause()
        .is_none_or(|cause| profile.causes[cause.index()].kind == WaitKind::Preempted)
}
