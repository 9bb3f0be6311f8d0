//! What the kernel made of an event's frequency.

use super::{Event, Profile, Rate};

impl Profile {
    /// For a hardware event that is sampled at a frequency: the period that most of its count was
    /// sampled with. Otherwise 0.
    pub fn usual_period(&self, event: u16) -> u64 {
        self.usual_periods.get_or_init(|| self.find_usual_periods())[usize::from(event)]
    }

    fn find_usual_periods(&self) -> Vec<u64> {
        /// A few chunks tell it well enough.
        const CHUNKS: usize = 3;
        let is_adjusted =
            |event: &Event| event.precision.is_some() && matches!(event.rate, Rate::Hertz(_));
        let mut periods = vec![Vec::new(); self.events.len()];
        if self.events.iter().any(is_adjusted) {
            let step = self.sample_chunk_count().div_ceil(CHUNKS).max(1);
            // Damage is reported when the samples themselves are read.
            let _ = self.for_each_sample(step / 2, step, |sample| {
                periods[usize::from(sample.event)].push(sample.weight)
            });
        }
        let weighted_median = |(event, mut periods): (&Event, Vec<u64>)| {
            periods.sort_unstable();
            let mut left = periods
                .iter()
                .map(|&period| u128::from(period))
                .sum::<u128>()
                / 2;
            let is_middle = |&period: &u64| {
                left.checked_sub(period.into())
                    .map(|rest| left = rest)
                    .is_none()
            };
            periods
                .into_iter()
                .find(is_middle)
                .filter(|_| is_adjusted(event))
                .unwrap_or(0)
        };
        self.events
            .iter()
            .zip(periods)
            .map(weighted_median)
            .collect()
    }

    /// By event: a sample that weighs less is a runt.
    ///
    /// At a frequency, the kernel starts each task's counter with a period of 1 and works its way
    /// up. Those first samples say next to nothing, and a run of short programs has more of them
    /// than of the others.
    pub fn runt_limits(&self) -> Vec<u64> {
        (0..self.events.len())
            .map(|event| self.usual_period(event as u16) / 16)
            .collect()
    }
}
