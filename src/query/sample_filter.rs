//! The filters that look at a sample or a span, as opposed to a stack.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::OnceLock;

use anyhow::Result;

use super::busy::{Busy, is_ready};
use super::filters::{Filters, allows};
use super::marked::Marked;
use super::waiting::Waiting;
use crate::profile::{Profile, Rate, Sample, ThreadId, Wait};

pub struct SampleFilter<'a> {
    profile: &'a Profile,
    threads: Vec<bool>,
    /// Sorted.
    cpus: Vec<u32>,
    /// In order and apart. `None` is all the time.
    times: Option<Vec<Range<u64>>>,
    /// Only with `--busy`.
    busy: Option<Busy>,
    run: Range<u64>,
    /// By event: whether a sample is a stretch of time that starts with it.
    is_measured: Vec<bool>,
    pub waiting: Waiting,
    keeps_idle: bool,
    /// Read only when a filter or a view needs it.
    marked: OnceLock<Marked>,
}

impl<'a> SampleFilter<'a> {
    pub(super) fn new(profile: &'a Profile, filters: &Filters) -> Result<Self> {
        let keeps_thread = |index| {
            let (thread, process) = (
                &profile.threads[index],
                profile.process_of(ThreadId::new(index)),
            );
            filters.keeps_process(process)
                && allows(&filters.tids, |&tid| tid as i32 == thread.tid)
                && allows(&filters.threads, |pattern| {
                    pattern.matches_task(&thread.name)
                })
        };
        let mut cpus = filters.cpus.clone();
        cpus.sort_unstable();
        let threads: Vec<_> = (0..profile.threads.len()).map(keeps_thread).collect();
        let mut times = Some(filters.stretches(profile.started(), profile.elapsed()))
            .filter(|it| !it.is_empty());
        let busy = (!filters.busy.is_empty())
            .then(|| Busy::of(profile, &threads))
            .transpose()?;
        if let Some(Busy { stretches, .. }) = &busy {
            let wanted = stretches
                .iter()
                .filter(|(_, count)| filters.busy.binary_search(count).is_ok());
            times = Some(
                wanted
                    .flat_map(|(stretch, _)| overlaps(times.as_deref(), stretch.clone()))
                    .collect(),
            );
        }
        Ok(Self {
            profile,
            threads,
            cpus,
            times,
            busy,
            run: filters.run.clone().unwrap_or(0..u64::MAX),
            is_measured: profile
                .events
                .iter()
                .map(|event| event.rate == Rate::Measured)
                .collect(),
            waiting: Waiting::of(profile)?,
            keeps_idle: filters.keeps_idle(),
            marked: if filters.uses_marks() {
                Marked::new(profile, filters)?.into()
            } else {
                OnceLock::new()
            },
        })
    }

    /// For each number of the threads that it keeps: for how long so many were busy.
    pub fn parallelism(&self) -> Result<BTreeMap<u32, u64>> {
        let mut sums = BTreeMap::new();
        for (stretch, count) in Busy::of(self.profile, &self.threads)?.stretches {
            let stretch = stretch.start..stretch.end.min(self.profile.elapsed());
            for part in overlaps(self.times.as_deref(), stretch) {
                let sum: &mut u64 = sums.entry(count).or_default();
                *sum = sum.saturating_add(part.end - part.start);
            }
        }
        Ok(sums)
    }

    pub(super) fn span_warnings(&self) -> Vec<String> {
        self.marked.get().map_or(Vec::new(), Marked::warnings)
    }

    pub fn marked(&self) -> Result<&Marked> {
        if let Some(marked) = self.marked.get() {
            return Ok(marked);
        }
        let marked = Marked::new(self.profile, &Filters::default())?;
        Ok(self.marked.get_or_init(|| marked))
    }

    /// A span is kept whole if any of it passes the filters of tasks and time.
    pub fn keeps_span(&self, marked: &Marked, index: usize) -> bool {
        let span = &marked.trace.spans[index];
        marked.is_kept[index] && self.keeps_stretch(span.thread, span.start..span.end)
    }

    pub fn keeps_point(&self, marked: &Marked, thread: ThreadId, time: u64) -> bool {
        self.keeps_stretch(thread, time..time) && marked.keeps(thread, time)
    }

    fn keeps_stretch(&self, thread: ThreadId, stretch: Range<u64>) -> bool {
        self.threads[thread.index()]
            && self.run.contains(&stretch.start)
            && self
                .kept_of(stretch.start..stretch.end.saturating_add(1))
                .next()
                .is_some()
    }

    fn kept_of(&self, stretch: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        overlaps(self.times.as_deref(), stretch)
    }

    /// Where the part of a sample that was kept begins.
    pub(super) fn kept_start(&self, sample: &Sample) -> u64 {
        let first = self.kept_of(sample.time..self.end_of(sample)).next();
        first.map_or(sample.time, |part| part.start)
    }

    /// A wait that `--time` cuts is still one wait, of its whole length.
    #[inline]
    pub(super) fn kept_wait(&self, sample: &Sample) -> Option<Wait> {
        let wait = self.waiting.whole(sample)?;
        let is_first_kept = || {
            self.kept_of(sample.time.saturating_sub(1)..sample.time)
                .next()
                .is_none()
        };
        Some(Wait {
            count: wait
                .count
                .max((wait.count == 0 && self.times.is_some() && is_first_kept()).into()),
            ..wait
        })
    }

    pub(super) fn end_of(&self, sample: &Sample) -> u64 {
        sample
            .time
            .saturating_add(if self.is_measured[usize::from(sample.event)] {
                sample.weight
            } else {
                1
            })
    }

    #[inline]
    pub(super) fn is_set_apart(&self, sample: &Sample) -> bool {
        !self.keeps_idle && self.waiting.is_idle(sample)
    }

    /// Measured time counts for as much of it as lies within `--time`.
    #[inline]
    pub(super) fn kept_weight(&self, sample: &Sample) -> Option<u64> {
        let is_kept = self.threads[sample.thread.index()]
            && (self.cpus.is_empty() || self.cpus.binary_search(&sample.cpu).is_ok())
            && self.run.contains(&sample.time)
            && self
                .marked
                .get()
                .is_none_or(|marked| marked.keeps(sample.thread, sample.time))
            && !self.is_set_apart(sample);
        if !is_kept || self.times.is_none() {
            return is_kept.then_some(sample.weight);
        }
        // A thread that spins isn't busy, so what it runs isn't what the busy ones do.
        if self
            .busy
            .as_ref()
            .is_some_and(|busy| busy.is_spinning(sample.stack) && is_ready(self.profile, sample))
        {
            return None;
        }
        let kept = self
            .kept_of(sample.time..self.end_of(sample))
            .map(|part| part.end - part.start)
            .reduce(u64::saturating_add)?;
        Some(if self.is_measured[usize::from(sample.event)] {
            kept
        } else {
            sample.weight
        })
    }
}

/// The parts of `stretch` that lie within `times`, which are in order and apart.
fn overlaps(times: Option<&[Range<u64>]>, stretch: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    const ALWAYS: &[Range<u64>] = std::slice::from_ref(&(0..u64::MAX));
    let times = times.unwrap_or(ALWAYS);
    let later = times[times.partition_point(|range| range.end <= stretch.start)..].iter();
    let parts = later.take_while(move |range| range.start < stretch.end);
    parts
        .map(move |range| range.start.max(stretch.start)..range.end.min(stretch.end))
        .filter(|part| !part.is_empty())
}
