//! Gets samples from threads and processes that end before their first period does.
//!
//! A new task's counter starts a whole period from its first sample, and nothing can change that.
//! So while many tasks end, those that make them also get a finer copy of each event, which their
//! children inherit. Of a thread's fine samples one in [`FINER`] is kept, from a random one on, in
//! place of its usual ones. That gives the usual rate, with a first sample that can come early.

use rustc_hash::{FxHashMap, FxHashSet};

use super::choice::{DEFAULT_RATE, expected_rate};
use crate::profile::{Event, Unit};
use crate::records::{Input, Record};

/// Each fine sample costs the program as much as a usual one.
const FINER: u8 = 5;

/// The need is judged after this many exits and usual samples together.
const EVIDENCE: u32 = 32;

/// An exit loses half a period on average. Fine sampling starts at this many samples for each exit,
/// where a seventh is lost, and stops at twice as many.
const SAMPLES_AN_EXIT: u32 = 3;

/// Each takes a descriptor for every CPU and event.
const MOST_PARENTS: usize = 16;

/// More copies than this would have to share the PMU's counters.
const MOST_HARDWARE_EVENTS: usize = 2;

#[derive(Debug, PartialEq)]
pub enum Change {
    Open { parents: Vec<i32> },
    Close,
}

pub struct ShortTasks {
    /// By event: the nanoseconds of running between two fine samples, if it gets any.
    intervals: Vec<Option<u64>>,
    exits: u32,
    samples: u32,
    /// The threads that have forked since the last judgement, and lack the fine events.
    parents: FxHashSet<i32>,
    opened: usize,
    /// The threads that were given the fine events, or should have inherited them.
    heirs: FxHashSet<i32>,
    /// By tid and event, once a fine sample has come: how many more to pass over.
    countdowns: FxHashMap<(i32, u16), u8>,
    random: fastrand::Rng,
    has_lost: bool,
}

impl ShortTasks {
    /// `None` if no event would gain. A rate that the user chose is kept to.
    pub fn new(events: &[Event], seed: u64) -> Option<Self> {
        let is_hardware = |event: &&Event| event.precision.is_some();
        let has_counters = events.iter().filter(is_hardware).count() <= MOST_HARDWARE_EVENTS;
        let interval = |event: &Event| {
            let is_steady =
                event.unit == Unit::Nanoseconds || (is_hardware(&event) && has_counters);
            (is_steady && event.rate == DEFAULT_RATE)
                .then(|| 1_000_000_000 / expected_rate(event) / u64::from(FINER))
        };
        interval(events.first()?).map(|_| Self {
            intervals: events.iter().map(interval).collect(),
            exits: 0,
            samples: 0,
            parents: FxHashSet::default(),
            opened: 0,
            heirs: FxHashSet::default(),
            countdowns: FxHashMap::default(),
            random: fastrand::Rng::with_seed(seed),
            has_lost: false,
        })
    }

    pub fn interval(&self, event: u16) -> Option<u64> {
        *self.intervals.get(usize::from(event))?
    }

    /// Whether to pass an input on. `is_fine` says that a fine event wrote it.
    pub fn keeps(&mut self, Input { stamp, record }: &mut Input<'_>, is_fine: bool) -> bool {
        match record {
            Record::Sample(sample) if is_fine => {
                let left = self.countdowns.entry((stamp.tid, sample.event));
                let left = left.or_insert_with(|| self.random.u8(..FINER));
                sample.period = sample.period.saturating_mul(FINER.into());
                let next = left.checked_sub(1);
                *left = next.unwrap_or(FINER - 1);
                return next.is_none();
            }
            Record::Sample(sample) => {
                self.samples += u32::from(sample.event == 0);
                return !self.countdowns.contains_key(&(stamp.tid, sample.event));
            }
            Record::Fork { parent_tid, .. } if self.heirs.contains(parent_tid) => {
                self.heirs.insert(stamp.tid);
            }
            Record::Fork { parent_tid, .. } => _ = self.parents.insert(*parent_tid),
            Record::Exit => {
                self.exits += 1;
                self.parents.remove(&stamp.tid);
                self.heirs.remove(&stamp.tid);
                for event in 0..self.intervals.len() as u16 {
                    self.countdowns.remove(&(stamp.tid, event));
                }
            }
            // The recorder can't afford them, or no longer knows who has them.
            Record::LostSamples(_) | Record::LostTaskRecords(_) => self.has_lost |= self.opened > 0,
            _ => {}
        }
        true
    }

    /// What the inputs so far call for. It counts as done.
    pub fn judge(&mut self) -> Option<Change> {
        if self.exits + self.samples < EVIDENCE {
            return None;
        }
        let slack = if self.opened > 0 { 2 } else { 1 };
        let is_needed = self.samples <= slack * SAMPLES_AN_EXIT * self.exits && !self.has_lost;
        (self.exits, self.samples) = (0, 0);
        let parents = std::mem::take(&mut self.parents).into_iter();
        if !is_needed {
            return (self.opened > 0).then(|| self.close());
        }
        let parents: Vec<_> = parents.take(MOST_PARENTS - self.opened).collect();
        self.opened += parents.len();
        self.heirs.extend(&parents);
        (!parents.is_empty()).then_some(Change::Open { parents })
    }

    pub fn close(&mut self) -> Change {
        self.opened = 0;
        self.heirs.clear();
        self.countdowns.clear();
        Change::Close
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::Rate;
    use crate::records::{Sample, Stamp};

    fn event(rate: Rate, precision: Option<u8>) -> Event {
        Event {
            name: String::new(),
            unit: precision.map_or(Unit::Nanoseconds, |_| Unit::Count),
            rate,
            precision,
        }
    }

    /// The weight that is passed on.
    fn feed(tasks: &mut ShortTasks, tid: i32, record: Record<'_>, is_fine: bool) -> u64 {
        let stamp = Stamp {
            tid,
            ..Stamp::default()
        };
        let mut input = Input { stamp, record };
        match (tasks.keeps(&mut input, is_fine), input.record) {
            (true, Record::Sample(sample)) => sample.period,
            _ => 0,
        }
    }

    fn sample(period: u64) -> Record<'static> {
        Record::Sample(Sample {
            period,
            ..Sample::default()
        })
    }

    /// A child of the thread 1 that lives for this many fine periods of 200.
    fn live(tasks: &mut ShortTasks, tid: i32, periods: u32) -> u64 {
        let fork = Record::Fork {
            parent_pid: 1,
            parent_tid: 1,
        };
        let mut weight = feed(tasks, tid, fork, false);
        for period in 1..=periods {
            if tasks.opened > 0 {
                weight += feed(tasks, tid, sample(200), true);
            }
            if period % 5 == 0 {
                weight += feed(tasks, tid, sample(1000), false);
            }
        }
        weight + feed(tasks, tid, Record::Exit, false)
    }

    #[test]
    fn short_and_long_tasks_get_their_weight_and_only_while_needed() {
        let tasks = &mut ShortTasks::new(&[event(DEFAULT_RATE, None)], 7).unwrap();
        assert_eq!((2..40).map(|tid| live(tasks, tid, 3)).sum::<u64>(), 0);
        assert_eq!(tasks.judge(), Some(Change::Open { parents: vec![1] }));
        let short: u64 = (40..5040).map(|tid| live(tasks, tid, 3)).sum();
        assert!((2_900_000..3_100_000).contains(&short), "{short}");
        assert_eq!(tasks.judge(), None);
        assert_eq!(live(tasks, 6000, 500), 100_000);
        assert_eq!(tasks.judge(), Some(Change::Close));
        assert_eq!(live(tasks, 6001, 500), 100_000);
    }

    #[test]
    fn a_chosen_rate_and_a_crowded_pmu_are_left_alone() {
        let is_used = |events: &[Event]| ShortTasks::new(events, 0).is_some();
        let cycles = || event(DEFAULT_RATE, Some(0));
        assert!(is_used(&[cycles(), cycles()]));
        assert!(!is_used(&[cycles(), cycles(), cycles()]));
        assert!(!is_used(&[event(Rate::Hertz(99), None)]));
    }
}
