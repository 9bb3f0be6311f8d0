//! When the ticks fall: one somewhere in each period, so that they can't keep in step with the program.

#[derive(Clone, Copy)]
pub struct Schedule {
    pub origin: u64,
    /// In nanoseconds.
    pub period: u64,
}

impl Schedule {
    pub fn time_of(self, tick: u64) -> u64 {
        let offset = fastrand::Rng::with_seed(self.origin ^ tick).u64(..=self.period / 4 * 3);
        self.origin.saturating_add(tick.saturating_mul(self.period)).saturating_add(offset)
    }

    /// The number of the first tick after `time`.
    pub fn next_after(self, time: u64) -> u64 {
        let tick = time.saturating_sub(self.origin) / self.period;
        tick + u64::from(self.time_of(tick) <= time)
    }
}
