//! The filters that look at a sample or a span, as opposed to a stack.

use std::ops::Range;
use std::sync::OnceLock;

use anyhow::Result;

use super::filters::{Filters, allows};
use super::idle::idle_threads;
use super::marked::Marked;
use crate::profile::{Profile, Rate, Sample, ThreadId};

pub struct SampleFilter<'a> {
    profile: &'a Profile,
    threads: Vec<bool>,
    /// Sorted.
    cpus: Vec<u32>,
    times: Vec<Range<u64>>,
    run: Range<u64>,
    /// By event: whether a sample is a stretch of time that starts with it.
    is_measured: Vec<bool>,
    /// By thread: whether its waits are left out.
    set_apart: Vec<bool>,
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
        Ok(Self {
            profile,
            threads: (0..profile.threads.len()).map(keeps_thread).collect(),
            cpus,
            times: filters.stretches(profile.started(), profile.elapsed()),
            run: filters.run.clone().unwrap_or(0..u64::MAX),
            is_measured: profile
                .events
                .iter()
                .map(|event| event.rate == Rate::Measured)
                .collect(),
            set_apart: if filters.keeps_idle() {
                vec![false; profile.threads.len()]
            } else {
                idle_threads(profile)?
            },
            marked: if filters.uses_marks() {
                Marked::new(profile, filters)?.into()
            } else {
                OnceLock::new()
            },
        })
    }

    /// How many threads' waits are set apart.
    pub fn idle_count(&self) -> u64 {
        self.set_apart.iter().filter(|&&is_idle| is_idle).count() as u64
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
        let overlaps = |range: &Range<u64>| range.start <= stretch.end && stretch.start < range.end;
        self.threads[thread.index()]
            && self.run.contains(&stretch.start)
            && allows(&self.times, overlaps)
    }

    /// Where the part of a sample that was kept begins.
    pub(super) fn kept_start(&self, sample: &Sample) -> u64 {
        let starts = self
            .times
            .iter()
            .filter(|range| range.end > sample.time)
            .map(|range| range.start.max(sample.time));
        starts.min().unwrap_or(sample.time)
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
        sample.wait.is_some() && self.set_apart[sample.thread.index()]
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
        if !is_kept || self.times.is_empty() {
            return is_kept.then_some(sample.weight);
        }
        if !self.is_measured[usize::from(sample.event)] {
            return self
                .times
                .iter()
                .any(|range| range.contains(&sample.time))
                .then_some(sample.weight);
        }
        let end = self.end_of(sample);
        let overlaps = self.times.iter().map(|range| {
            range
                .end
                .min(end)
                .saturating_sub(range.start.max(sample.time))
        });
        Some(overlaps.fold(0, u64::saturating_add).min(sample.weight)).filter(|&weight| weight > 0)
    }
}
