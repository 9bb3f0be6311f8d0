//! What one thread did during the last moments, for the waits that it may turn out to have caused.

use std::collections::VecDeque;
use std::ops::Range;

use smallvec::SmallVec;

use super::clock::Ended;
use crate::profile::{CauseId, StackId};
use crate::records::WakeContext;

/// In nanoseconds. It covers a short wait, its time in the run queue, and the time until it is
/// settled.
pub const DEPTH: u64 = 120_000_000;

/// The scheduler's report of a wake-up.
#[derive(Clone, Copy)]
pub struct Wake {
    pub time: u64,
    pub tid: i32,
    pub context: WakeContext,
}

/// From when on a wait is this thread's doing.
#[derive(Clone, Copy)]
pub struct Culprit {
    pub since: u64,
    pub tid: i32,
    pub is_inferred: bool,
}

pub struct PastWait {
    pub ended: Ended,
    /// It ended because the thread was woken, and not because we stopped watching.
    pub was_woken: bool,
    pub wake: Option<Wake>,
    /// How much of its end was spent in the run queue, and the least and most that can have been.
    pub delay: u64,
    pub delay_bounds: Range<u64>,
    /// In order. Until it is settled, the holders of its mutex.
    pub culprits: SmallVec<[Culprit; 1]>,
}

impl PastWait {
    pub fn woke(&self) -> u64 {
        self.ended.part.end() - self.delay
    }

    pub fn culprit_at(&self, time: u64) -> Option<Culprit> {
        let earlier = self.culprits.iter().rfind(|culprit| culprit.since <= time);
        earlier.or(self.culprits.first()).copied()
    }
}

#[derive(Default)]
pub struct History {
    runs: VecDeque<Range<u64>>,
    pub waits: VecDeque<PastWait>,
    /// How many of the last of those have yet to be settled.
    pub unsettled: usize,
    samples: VecDeque<(u64, StackId)>,
    /// By what others waited for: the last sample that fell within such a wait.
    pub examples: SmallVec<[(CauseId, StackId); 2]>,
    /// The last reading of its time in the run queue, with when that was taken.
    queued: Option<(u64, u64)>,
    /// How much of that time the switches have shown since.
    pub preempted: u64,
}

impl History {
    /// That of a thread that has just been created.
    pub fn newborn(time: u64) -> Self {
        Self {
            queued: Some((time, 0)),
            ..Self::default()
        }
    }

    pub fn add_run(&mut self, run: Range<u64>) {
        while self
            .runs
            .pop_front_if(|old| old.end + DEPTH < run.end)
            .is_some()
        {}
        self.runs.push_back(run);
    }

    pub fn add_wait(&mut self, wait: PastWait) {
        let horizon = wait.ended.part.end().saturating_sub(DEPTH);
        while self.waits.len() > self.unsettled
            && self
                .waits
                .pop_front_if(|old| old.ended.part.end() < horizon)
                .is_some()
        {}
        self.waits.push_back(wait);
        self.unsettled += 1;
    }

    pub fn add_sample(&mut self, time: u64, stack: StackId) {
        while self
            .samples
            .pop_front_if(|(old, _)| *old + DEPTH < time)
            .is_some()
        {}
        self.samples.push_back((time, stack));
    }

    /// Forgets all that has an id of the segment.
    pub fn forget_ids(&mut self) {
        (self.waits, self.samples, self.examples) = Default::default();
    }

    /// Also forgets what switches that were missed would make wrong.
    pub fn interrupt(&mut self) {
        (self.queued, self.preempted) = (None, 0);
    }

    /// Only of the runs that have ended.
    pub fn ran_within(&self, stretch: &Range<u64>) -> bool {
        let next = self
            .runs
            .get(self.runs.partition_point(|run| run.end < stretch.start));
        next.is_some_and(|run| run.start <= stretch.end)
    }

    /// With whether it has been settled.
    pub fn wait_at(&self, time: u64) -> Option<(&PastWait, bool)> {
        let at = self
            .waits
            .partition_point(|wait| wait.ended.part.end() <= time);
        let wait = self
            .waits
            .get(at)
            .filter(|wait| wait.ended.part.start <= time)?;
        Some((wait, at + self.unsettled < self.waits.len()))
    }

    /// The nearest to `time` among those within `stretch`.
    pub fn sample_near(&self, time: u64, stretch: &Range<u64>) -> Option<StackId> {
        let next = self.samples.partition_point(|&(at, _)| at < time);
        let around = self
            .samples
            .range(next.saturating_sub(1)..(next + 1).min(self.samples.len()));
        let within = around.filter(|(at, _)| stretch.contains(at));
        within
            .min_by_key(|(at, _)| at.abs_diff(time))
            .map(|&(_, stack)| stack)
    }

    /// What preemption doesn't explain of the growth of `total` came after the wake-ups since the
    /// last reading. Several share it by their lengths.
    pub fn read_queued(&mut self, time: u64, total: u64) {
        let preempted = std::mem::take(&mut self.preempted);
        let Some((since, earlier)) = self.queued.replace((time, total)) else {
            return;
        };
        let delay = total.saturating_sub(earlier).saturating_sub(preempted);
        let first = self
            .waits
            .partition_point(|wait| wait.ended.part.end() <= since);
        let (mut delay, mut sum, mut count) = (delay, 0, 0);
        for wait in self.waits.range(first..) {
            match wait.wake {
                Some(_) => delay = delay.saturating_sub(wait.delay),
                None => (sum, count) = (sum + wait.ended.part.duration, count + 1),
            }
        }
        let is_alone = count == 1;
        let first = first.max(self.waits.len() - self.unsettled);
        for wait in self
            .waits
            .range_mut(first..)
            .filter(|wait| wait.was_woken && wait.wake.is_none())
        {
            let length = wait.ended.part.duration;
            wait.delay =
                (u128::from(length) * u128::from(delay.min(sum)) / u128::from(sum.max(1))) as u64;
            wait.delay_bounds = if is_alone { wait.delay } else { 0 }..delay.min(length);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::clock::{Activity, ThreadClock};
    use super::*;

    #[test]
    fn time_in_the_run_queue_that_no_preemption_explains_follows_the_wake_ups() {
        let (mut history, mut clock) = (History::newborn(0), ThreadClock::default());
        let mut wait = |history: &mut History, start, end| {
            clock.enter(Some(Activity::Blocked(None)), start);
            history.add_wait(PastWait {
                ended: clock.enter(Some(Activity::Running), end).unwrap(),
                was_woken: true,
                wake: None,
                delay: 0,
                delay_bounds: 0..end - start,
                culprits: SmallVec::new(),
            });
        };
        wait(&mut history, 100, 600);
        history.preempted = 50;
        history.read_queued(700, 350);
        wait(&mut history, 1000, 1100);
        wait(&mut history, 1200, 1500);
        history.read_queued(1600, 350 + 80);
        let found = Vec::from_iter(
            history
                .waits
                .iter()
                .map(|it| (it.delay, it.delay_bounds.clone())),
        );
        assert_eq!(found, [(300, 300..300), (20, 0..80), (60, 0..80)]);
    }
}
