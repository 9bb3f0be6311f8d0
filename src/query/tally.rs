//! Streams over the samples on every core, and sums those that differ only in time.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::{AddAssign, Range};

use anyhow::{Result, anyhow};
use rustc_hash::FxHashMap;

use super::sample_filter::SampleFilter;
use crate::machine::UNKNOWN_CPU;
use crate::profile::{CauseId, Profile, StackId, Thread, ThreadId};

/// Below this many chunks for each, another thread costs more than it saves.
const CHUNKS_A_THREAD: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub samples: u64,
    /// How many of them are runts. See [`Profile::runt_limits`].
    pub runts: u64,
    /// The sum of the samples' periods.
    pub weight: u64,
    /// How many waits there were, and the longest.
    pub waits: u64,
    pub longest: u64,
    /// When that began.
    pub began: u64,
}

impl Cost {
    /// The samples that count as evidence.
    pub fn whole_samples(self) -> u64 {
        self.samples.saturating_sub(self.runts)
    }
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.runts = self.runts.saturating_add(other.runts);
        self.samples = self.samples.saturating_add(other.samples);
        self.weight = self.weight.saturating_add(other.weight);
        self.waits = self.waits.saturating_add(other.waits);
        if (other.longest, Reverse(other.began)) > (self.longest, Reverse(self.began)) {
            (self.longest, self.began) = (other.longest, other.began);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub stack: StackId,
    /// Unless threads are kept apart, the first of its process.
    pub thread: ThreadId,
    /// 0 unless CPUs are kept apart.
    pub cpu: u32,
    pub event: u16,
    /// Only for time spent waiting.
    pub cause: Option<CauseId>,
    pub is_idle: bool,
}

/// What is kept apart besides stacks and processes. Each multiplies the entries, so only its own
/// view asks for it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Apart {
    Nothing,
    Threads,
    Cpus,
    Both,
}

impl Apart {
    pub fn has_threads(self) -> bool {
        matches!(self, Self::Threads | Self::Both)
    }

    pub fn has_cpus(self) -> bool {
        matches!(self, Self::Cpus | Self::Both)
    }
}

#[derive(Default)]
pub struct Tally {
    /// In the order of their stacks, which keeps neighbours alike.
    pub entries: Vec<(Key, Cost)>,
    /// What there was before filtering: the CPUs, the span of time, and each event's weight if it
    /// has samples.
    pub cpus: BTreeSet<u32>,
    pub span: Range<u64>,
    pub wholes: Vec<Option<u64>>,
    /// The threads that have waits which were set apart as idle.
    pub idle_threads: BTreeSet<ThreadId>,
}

/// Most stacks are met with only one key, which is found without hashing.
#[derive(Default)]
struct Sums {
    entries: Vec<(Key, Cost)>,
    /// By stack: how many entries there were once it had one.
    firsts: Vec<u32>,
    others: FxHashMap<Key, u32>,
}

impl Sums {
    fn of(&mut self, key: Key) -> &mut Cost {
        let first = &mut self.firsts[key.stack.index()];
        let is_first = *first == 0 || self.entries[*first as usize - 1].0 == key;
        let count = if is_first {
            first
        } else {
            self.others.entry(key).or_default()
        };
        if *count == 0 {
            self.entries.push((key, Cost::default()));
            *count = self.entries.len() as u32;
        }
        &mut self.entries[*count as usize - 1].1
    }
}

impl Tally {
    pub fn of(profile: &Profile, filter: &SampleFilter<'_>, apart: Apart) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let workers = (profile.sample_chunk_count() / CHUNKS_A_THREAD).clamp(1, cores.min(16));
        let mut whole = std::thread::scope(|scope| {
            let others: Vec<_> = (1..workers)
                .map(|first| {
                    scope.spawn(move || Self::part(profile, filter, apart, first, workers))
                })
                .collect();
            let mut whole = Self::part(profile, filter, apart, 0, workers)?;
            for other in others {
                whole.absorb(
                    other
                        .join()
                        .map_err(|_| anyhow!("a thread that read samples crashed"))??,
                );
            }
            anyhow::Ok(whole)
        })?;
        whole.entries.sort_unstable_by_key(|(key, _)| *key);
        whole
            .entries
            .dedup_by(|(key, cost), (kept_key, kept_cost)| {
                (key == kept_key).then(|| *kept_cost += *cost).is_some()
            });
        whole.span.start = whole.span.start.min(whole.span.end);
        whole.cpus.remove(&UNKNOWN_CPU);
        Ok(whole)
    }

    fn part(
        profile: &Profile,
        filter: &SampleFilter<'_>,
        apart: Apart,
        first: usize,
        step: usize,
    ) -> Result<Self> {
        let mut firsts = FxHashMap::default();
        let stand_in = |(index, thread): (usize, &Thread)| {
            if apart.has_threads() {
                ThreadId::new(index)
            } else {
                *firsts.entry(thread.process).or_insert(ThreadId::new(index))
            }
        };
        let threads: Vec<_> = profile.threads.iter().enumerate().map(stand_in).collect();
        let mut sums = Sums {
            firsts: vec![0; profile.stack_count()],
            ..Sums::default()
        };
        let mut idle_threads = BTreeSet::new();
        let runt_limits = profile.runt_limits();
        let (mut cpus, mut recent_cpus) = (BTreeSet::new(), [None; 256]);
        let (mut earliest, mut latest, mut wholes) =
            (u64::MAX, 0, vec![None::<u64>; profile.events.len()]);
        profile.for_each_sample(first, step, |sample| {
            if recent_cpus[sample.cpu as usize % 256].replace(sample.cpu) != Some(sample.cpu) {
                cpus.insert(sample.cpu);
            }
            (earliest, latest) = (earliest.min(sample.time), latest.max(filter.end_of(sample)));
            let whole = wholes[usize::from(sample.event)].get_or_insert(0);
            if filter.is_set_apart(sample) {
                idle_threads.insert(sample.thread);
                return;
            }
            *whole = whole.saturating_add(sample.weight);
            if let Some(weight) = filter.kept_weight(sample) {
                let key = Key {
                    stack: sample.stack,
                    thread: threads[sample.thread.index()],
                    cpu: if apart.has_cpus() { sample.cpu } else { 0 },
                    event: sample.event,
                    cause: sample.cause(),
                    is_idle: filter.waiting.is_idle(sample),
                };
                let (waits, longest, began) = (filter.kept_wait(sample))
                    .map_or((0, 0, 0), |wait| {
                        (wait.count.into(), wait.longest, wait.began)
                    });
                let runts = u64::from(sample.weight < runt_limits[usize::from(sample.event)]);
                *sums.of(key) += Cost {
                    samples: 1,
                    runts,
                    weight,
                    waits,
                    longest,
                    began,
                };
            }
        })?;
        Ok(Self {
            entries: sums.entries,
            cpus,
            span: earliest..latest,
            wholes,
            idle_threads,
        })
    }

    fn absorb(&mut self, other: Self) {
        self.entries.extend(other.entries);
        self.cpus.extend(other.cpus);
        self.idle_threads.extend(other.idle_threads);
        self.span = self.span.start.min(other.span.start)..self.span.end.max(other.span.end);
        for (ours, theirs) in std::iter::zip(&mut self.wholes, other.wholes) {
            *ours = ours
                .iter()
                .copied()
                .chain(theirs)
                .reduce(u64::saturating_add);
        }
    }
}
