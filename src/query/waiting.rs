//! What only the whole run says about its waits: which are parts of one, and which are idle.

use std::ops::Range;

use anyhow::Result;
use rustc_hash::{FxHashMap, FxHashSet};

use super::chains::Chains;
use super::idle::{Judge, Place, Sums};
use crate::profile::{Blame, CauseId, Event, Profile, Sample, StackId, ThreadId, Wait};

/// A wait that has several samples.
#[derive(Clone, Copy, Default)]
struct Whole {
    length: u64,
    /// That of its last part. In earlier segments it wasn't known yet.
    blame: Option<Blame>,
}

#[derive(Default)]
pub struct Waiting {
    /// By thread and beginning.
    wholes: FxHashMap<(ThreadId, u64), Whole>,
    idle: FxHashSet<Place>,
    /// The threads that long waits are blamed on.
    culprits: FxHashSet<ThreadId>,
    /// Wherever a thread waited.
    pub places: FxHashSet<(StackId, CauseId)>,
}

fn place_of(sample: &Sample) -> Option<Place> {
    Some(Place {
        thread: sample.thread,
        stack: sample.stack,
        cause: sample.cause()?,
    })
}

impl Waiting {
    pub(super) fn of(profile: &Profile) -> Result<Self> {
        let mut waiting = Self::default();
        let Some(wall) = Event::find_measured(&profile.events, Event::WALL) else {
            return Ok(waiting);
        };
        let (mut sums, mut long) = (Sums::new(profile), Vec::<(Place, Range<u64>, Blame)>::new());
        profile.for_each_sample(0, 1, |sample| {
            if sample.event != wall {
                return;
            }
            sums.add(sample, place_of(sample));
            let Some((wait, place)) = sample.wait.zip(place_of(sample)) else {
                return;
            };
            let blame = wait.blame.filter(|blame| blame.doing.is_none());
            long.extend(blame.map(|blame| {
                (
                    place,
                    sample.time..sample.time.saturating_add(sample.weight),
                    blame,
                )
            }));
            if wait.count == 0 && wait.blame.is_none_or(|blame| blame.doing.is_none()) {
                let whole = waiting
                    .wholes
                    .entry((sample.thread, wait.began))
                    .or_default();
                if wait.longest >= whole.length {
                    *whole = Whole {
                        length: wait.longest,
                        blame: blame.or(whole.blame),
                    };
                }
            }
        })?;
        waiting.culprits = long.iter().map(|(.., blame)| blame.thread).collect();
        waiting.places = sums
            .places()
            .map(|place| (place.stack, place.cause))
            .collect();
        let mut judge = Judge::new(profile, sums);
        long.retain(|(place, ..)| !judge.is_idle(place));
        if judge.has_idle() && !long.is_empty() {
            let chains = waiting.chains(profile)?;
            for (place, span, blame) in long {
                chains.follow(place.thread, span, blame, &mut |link| {
                    judge.note_hold_up(place, link.doing, link.weight)
                });
            }
        }
        waiting.idle = judge.finish();
        Ok(waiting)
    }

    #[inline]
    pub fn is_idle(&self, sample: &Sample) -> bool {
        !self.idle.is_empty() && place_of(sample).is_some_and(|place| self.idle.contains(&place))
    }

    /// A sample's wait, with what the other parts of that wait know.
    #[inline]
    pub fn whole(&self, sample: &Sample) -> Option<Wait> {
        let wait = sample.wait?;
        let whole = (!self.wholes.is_empty() && wait.count <= 1)
            .then(|| self.wholes.get(&(sample.thread, wait.began)));
        Some(whole.flatten().map_or(wait, |whole| Wait {
            longest: whole.length.max(wait.longest),
            blame: wait.blame.or(whole.blame),
            ..wait
        }))
    }

    pub fn chains<'a>(&self, profile: &'a Profile) -> Result<Chains<'a>> {
        Chains::of(profile, self.culprits.iter().copied(), |sample| {
            self.whole(sample)
        })
    }
}
