//! Weighs one thread's samples.
//!
//! A sample stands for the time since the thread was last looked for, whatever it ran meanwhile.
//! Giving it the CPU time since its last sample would hand the short bursts that ticks miss to the
//! long ones. The CPU time only corrects the weights, slowly, so that their sum comes out right.

/// Over about how many samples a correction is spread.
const SPREAD: i64 = 8;

#[derive(Default)]
pub struct Meter {
    /// CPU time that no sample stands for yet. It is negative when the samples are ahead.
    owed: i64,
}

impl Meter {
    pub fn add(&mut self, cpu_time: u64) {
        self.owed = self.owed.saturating_add_unsigned(cpu_time);
    }

    /// `ticks` have passed since the thread was last looked for.
    pub fn weigh(&mut self, period: u64, ticks: u64) -> u64 {
        let period = period as i64;
        let plain = period
            .saturating_mul(ticks as i64)
            .min(self.owed)
            .max(period);
        // Up to a period either way is only where the ticks happened to fall.
        let error = self.owed - plain;
        let weight = (plain + (error - error.clamp(-period, period)) / SPREAD).max(period / SPREAD);
        self.owed -= weight;
        weight as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The weights of two bursts that take turns with rests, in units of a hundredth of a period.
    fn weights(bursts: [u64; 2], rest: u64, is_caught: impl Fn(u64) -> bool) -> [f64; 2] {
        let (mut meter, mut sums, mut random) =
            (Meter::default(), [0; 2], fastrand::Rng::with_seed(5));
        let (round, mut tick) = (bursts[0] + bursts[1] + 2 * rest, 0);
        for time in 0..4000 * round {
            let spans = [0..bursts[0], bursts[0] + rest..round - rest];
            let burst = spans.iter().position(|span| span.contains(&(time % round)));
            meter.add(1000 * u64::from(burst.is_some()));
            if time == tick {
                tick = (time / 100 + 1) * 100 + random.u64(..70);
                if let Some(burst) = burst.filter(|_| is_caught(time / 100)) {
                    sums[burst] += meter.weigh(100_000, 1);
                }
            }
        }
        [0, 1].map(|burst| sums[burst] as f64 / (4_000_000 * bursts[burst]) as f64)
    }

    #[test]
    fn a_short_burst_beside_a_long_one_gets_its_share() {
        let shares = weights([25, 1000], 151, |_| true);
        assert!(
            shares.iter().all(|share| (0.93..1.07).contains(share)),
            "{shares:?}"
        );
    }

    #[test]
    fn the_samples_that_are_caught_make_up_for_the_others() {
        let shares = weights([300, 700], 1, |tick| tick % 3 == 0);
        assert!(
            shares.iter().all(|share| (0.95..1.05).contains(share)),
            "{shares:?}"
        );
    }
}
