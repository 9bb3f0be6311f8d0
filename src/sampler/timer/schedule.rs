//! When the ticks fall: one somewhere in each period, so that they can't keep in step with the
//! program.

#[derive(Clone, Copy)]
pub struct Schedule {
    /// When the period of the tick `first` begins.
    pub origin: u64,
    pub first: u64,
    /// In nanoseconds.
    pub period: u64,
}

impl Schedule {
    pub fn time_of(self, tick: u64) -> u64 {
        let offset = fastrand::Rng::with_seed(self.origin ^ tick).u64(..=self.period / 4 * 3);
        let periods = tick.saturating_sub(self.first).saturating_mul(self.period);
        self.origin.saturating_add(periods).saturating_add(offset)
    }

    /// The number of the first tick after `time`.
    pub fn next_after(self, time: u64) -> u64 {
        let tick = self.first + time.saturating_sub(self.origin) / self.period;
        tick + u64::from(self.time_of(tick) <= time)
    }
}

/// Doubles the ticks while too few of them give a sample, as when a crowded host makes them late.
pub struct Pace {
    /// What the user asked for.
    period: u64,
    /// CPU time that has had too few samples.
    lack: i64,
    cpu_time: u64,
    is_hurried: bool,
}

impl Pace {
    const SHORTEST_PERIOD: u64 = 500_000;
    /// A lack is made up from this many periods on, so that chance alone seldom changes the pace.
    const TOLERANCE: i64 = 12;

    pub fn new(period: u64) -> Self {
        Self {
            period,
            lack: 0,
            cpu_time: 0,
            is_hurried: false,
        }
    }

    /// The period for the next ticks, given all the CPU time so far and the samples since the last
    /// call.
    pub fn period_after(&mut self, cpu_time: u64, samples: u64) -> u64 {
        let gain = cpu_time.saturating_sub(std::mem::replace(&mut self.cpu_time, cpu_time));
        let tolerance = (self.period as i64).saturating_mul(Self::TOLERANCE);
        let change =
            ((gain - gain / 8) as i64).saturating_sub(samples.saturating_mul(self.period) as i64);
        self.lack = self
            .lack
            .saturating_add(change)
            .clamp(0, tolerance.saturating_mul(4));
        self.is_hurried = self.lack > if self.is_hurried { 0 } else { tolerance };
        if self.is_hurried && self.period / 2 >= Self::SHORTEST_PERIOD {
            self.period / 2
        } else {
            self.period
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lost_ticks_are_made_up_for_and_no_more() {
        let samples_a_second = |percent_kept| {
            let (mut pace, mut random) = (Pace::new(4_000_000), fastrand::Rng::with_seed(3));
            let (mut period, mut time, mut samples) = (4_000_000, 0, 0);
            while time < 20_000_000_000 {
                let sample = u64::from(random.u64(..100) < percent_kept);
                (time, samples) = (time + period, samples + sample);
                period = pace.period_after(time, sample);
            }
            samples / 20
        };
        assert_eq!(samples_a_second(100), 250);
        assert!(
            (215..235).contains(&samples_a_second(50)),
            "{}",
            samples_a_second(50)
        );
    }
}
