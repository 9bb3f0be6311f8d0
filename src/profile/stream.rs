//! Reads a profile's samples and markers from its files, each time that they are needed.

use anyhow::{Result, anyhow};

use super::chunk::Stored;
use super::load::shifted;
use super::*;
use crate::text::os_text;

impl Recording {
    fn damage(&self, offset: u64) -> anyhow::Error {
        anyhow!("{} is damaged at byte {offset}\nhint: record again, or use an intact copy", os_text(&self.path))
    }

    fn decode<T: serde::de::DeserializeOwned>(&self, offset: u64) -> Result<T> {
        Stored::read(&self.file, offset).ok().and_then(|chunk| chunk.decode()).ok_or_else(|| self.damage(offset))
    }
}

impl Profile {
    pub fn sample_chunks(&self) -> usize {
        self.recordings.iter().map(|recording| recording.sample_chunks.len()).sum()
    }

    /// For a hardware event that is sampled at a frequency: the period that most of its count was sampled with.
    /// Otherwise 0.
    pub fn usual_period(&self, event: u16) -> u64 {
        self.usual_periods.get_or_init(|| self.find_usual_periods())[usize::from(event)]
    }

    fn find_usual_periods(&self) -> Vec<u64> {
        /// A few chunks tell it well enough.
        const CHUNKS: usize = 3;
        let is_adjusted = |event: &Event| event.precision.is_some() && matches!(event.rate, Rate::Hertz(_));
        let mut periods = vec![Vec::new(); self.events.len()];
        if self.events.iter().any(is_adjusted) {
            let step = self.sample_chunks().div_ceil(CHUNKS).max(1);
            // Damage is reported when the samples themselves are read.
            let _ =
                self.for_each_sample(step / 2, step, |sample| periods[usize::from(sample.event)].push(sample.weight));
        }
        let weighted_median = |(event, mut periods): (&Event, Vec<u64>)| {
            periods.sort_unstable();
            let mut left = periods.iter().map(|&period| u128::from(period)).sum::<u128>() / 2;
            let is_middle = |&period: &u64| left.checked_sub(period.into()).map(|rest| left = rest).is_none();
            periods.into_iter().find(is_middle).filter(|_| is_adjusted(event)).unwrap_or(0)
        };
        self.events.iter().zip(periods).map(weighted_median).collect()
    }

    /// By event: a sample that weighs less is a runt.
    ///
    /// At a frequency, the kernel starts each task's counter with a period of 1 and works its way up. Those first
    /// samples say next to nothing, and a run of short programs has more of them than of the others.
    pub fn runt_limits(&self) -> Vec<u64> {
        (0..self.events.len()).map(|event| self.usual_period(event as u16) / 16).collect()
    }

    /// In time order within each recording.
    pub fn for_each_mark(&self, mut visit: impl FnMut(Mark<'_>)) -> Result<()> {
        let started = self.started();
        for (recording, &offset) in
            self.recordings.iter().flat_map(|part| part.mark_chunks.iter().map(move |at| (part, at)))
        {
            for mark in recording.decode::<Marks>(offset)?.iter() {
                let thread = mark.and_then(|mark| shifted(mark.thread.0, &recording.threads)).map(ThreadId);
                let (mark, thread) = mark.zip(thread).ok_or_else(|| recording.damage(offset))?;
                visit(Mark { time: mark.time.saturating_add(recording.run.started - started), thread, ..mark });
            }
        }
        Ok(())
    }

    /// Visits the samples of every `step`th chunk from `first` on, so that threads can share the work.
    pub fn for_each_sample(&self, first: usize, step: usize, mut visit: impl FnMut(&Sample)) -> Result<()> {
        let (started, wall) = (self.started(), Event::find_measured(&self.events, Event::WALL));
        let chunks = self.recordings.iter().flat_map(|part| part.sample_chunks.iter().map(move |&at| (part, at)));
        for (recording, offset) in chunks.skip(first).step_by(step) {
            let (damaged, samples) = (|| recording.damage(offset), recording.decode::<Samples>(offset)?);
            let scales: Vec<_> = recording.progress.counts.iter().map(Count::scale).collect();
            for sample in samples.0 {
                let scale = scales.get(usize::from(sample.event)).copied().flatten();
                let wait = sample
                    .wait
                    .map(|wait| Some(Wait { cause: CauseId(shifted(wait.cause.0, &recording.causes)?), ..wait }));
                let sample = Sample {
                    wait: wait.map(|wait| wait.ok_or_else(damaged)).transpose()?,
                    time: sample.time.saturating_add(recording.run.started - started),
                    weight: scale.map_or(sample.weight, |scale| (sample.weight as f64 * scale) as u64),
                    thread: ThreadId(shifted(sample.thread.0, &recording.threads).ok_or_else(damaged)?),
                    stack: recording.stack(sample.stack).ok_or_else(damaged)?,
                    cpu: sample.cpu,
                    event: *recording.events.get(usize::from(sample.event)).ok_or_else(damaged)?,
                };
                visit(&sample);
                if let (Some(_), Some(event)) = (sample.wait, wall) {
                    visit(&Sample { event, ..sample });
                }
            }
        }
        Ok(())
    }
}
