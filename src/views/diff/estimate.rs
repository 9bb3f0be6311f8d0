//! Estimates the change in a cost between two sets of runs, with an interval that allows for each
//! kind of noise.

use distrs::{Normal, StudentsT};

/// The accepted chance of calling the whole program changed when it isn't. The functions share as
/// much again.
const WHOLE_RISK: f64 = 0.025;

/// How the runs of the two sides follow each other in time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// A machine whose speed drifts affects both sides alike.
    InTurns,
    InBlocks,
}

impl Order {
    /// From the times at which the runs of each side started.
    pub fn of(old: &[u64], new: &[u64]) -> Self {
        let mut runs: Vec<_> = old
            .iter()
            .map(|&at| (at, false))
            .chain(new.iter().map(|&at| (at, true)))
            .collect();
        runs.sort_unstable();
        let turns = runs
            .windows(2)
            .filter(|pair| pair[0].1 != pair[1].1)
            .count();
        if turns >= old.len().min(new.len()).max(2) {
            Self::InTurns
        } else {
            Self::InBlocks
        }
    }
}

/// A cost in one run.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    pub weight: f64,
    pub samples: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Slower,
    Faster,
    Same,
}

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    /// The mean weight of a run.
    pub old: f64,
    pub new: f64,
    /// In percent, with the ends of its interval. `None` for a cost that is new.
    pub change: Option<[f64; 3]>,
    pub verdict: Verdict,
}

struct Side {
    runs: f64,
    mean: f64,
    samples: f64,
    /// The squared deviations from the mean, as fractions of it.
    spread: f64,
}

impl Side {
    fn of(runs: &[Observation]) -> Self {
        let mean = runs.iter().map(|run| run.weight).sum::<f64>() / runs.len() as f64;
        let spread = runs
            .iter()
            .map(|run| {
                if mean > 0.0 {
                    (run.weight / mean - 1.0).powi(2)
                } else {
                    0.0
                }
            })
            .sum();
        Self {
            runs: runs.len() as f64,
            mean,
            samples: runs.iter().map(|run| run.samples).sum(),
            spread,
        }
    }

    /// The variance of the mean, if all of a run's `variance` that sampling doesn't explain is
    /// drift. Runs made one after another share a drift, so more of them don't average it out.
    fn drifting(&self, variance: f64) -> f64 {
        let sampling = variance.min(self.runs / self.samples);
        sampling / self.runs + (variance - sampling)
    }
}

/// `risk` is the accepted chance of calling an unchanged cost changed.
///
/// The interval is of the logarithm of the ratio. It is the widest of three: Student's, from how
/// the runs vary; the one that the numbers of samples allow; and for runs in blocks, one for drift.
/// With one run a side there is only the second.
pub fn estimate(old: &[Observation], new: &[Observation], risk: f64, order: Order) -> Estimate {
    let (old, new) = (Side::of(old), Side::of(new));
    let (z, freedom) = (
        Normal::ppf(1.0 - risk / 2.0, 0.0, 1.0),
        old.runs + new.runs - 2.0,
    );
    let t = |risk: f64| {
        if freedom < 1.0 {
            0.0
        } else {
            StudentsT::ppf(1.0 - risk / 2.0, freedom)
        }
    };
    let (change, is_changed) = if old.mean > 0.0 && new.mean > 0.0 {
        let variance = (old.spread + new.spread) / freedom.max(1.0);
        let between_runs = t(risk) * (variance * (1.0 / old.runs + 1.0 / new.runs)).sqrt();
        let drift = match order {
            Order::InTurns => 0.0,
            // One drift moves all functions together, so their number doesn't add to its risk.
            Order::InBlocks => {
                t(WHOLE_RISK) * (old.drifting(variance) + new.drifting(variance)).sqrt()
            }
        };
        let reach = between_runs
            .max(drift)
            .max(z * (1.0 / old.samples + 1.0 / new.samples).sqrt());
        let centre = (new.mean / old.mean).ln();
        (
            Some([0.0, -reach, reach].map(|offset| 100.0 * (centre + offset).min(20.0).exp_m1())),
            centre.abs() > reach,
        )
    } else {
        // Had nothing changed, each sample would have fallen on either side in proportion to its
        // runs.
        let (present, absent) = if old.mean > 0.0 {
            (&old, &new)
        } else {
            (&new, &old)
        };
        let by_chance = (present.runs / (present.runs + absent.runs)).powf(present.samples);
        let doubt = t(risk)
            * (present.spread / freedom.max(1.0) * (1.0 / old.runs + 1.0 / new.runs)).sqrt();
        // What the absent side could have had without a sample showing it, as a fraction of the
        // other.
        let unseen = (risk / 2.0).powf(-1.0 / present.samples.max(1.0)) - 1.0;
        let high = 100.0 * ((unseen * present.runs / absent.runs).max(doubt) - 1.0);
        (
            (old.mean > 0.0).then_some([-100.0, -100.0, high]),
            by_chance < risk / 2.0 && doubt < 1.0,
        )
    };
    let verdict = match is_changed {
        false => Verdict::Same,
        true if new.mean > old.mean => Verdict::Slower,
        true => Verdict::Faster,
    };
    Estimate {
        old: old.mean,
        new: new.mean,
        change,
        verdict,
    }
}

/// The risks for the whole program and for each of `functions`, so that all the intervals hold
/// together 95% of the time.
pub fn risks(functions: usize) -> (f64, f64) {
    (WHOLE_RISK, WHOLE_RISK / functions.max(1) as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// splitmix64, with normal and Poisson variates.
    struct Random(u64);

    impl Random {
        fn uniform(&mut self) -> f64 {
            self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
            let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            (((mixed ^ mixed >> 31) >> 11) as f64 + 0.5) / (1_u64 << 53) as f64
        }

        fn noise(&mut self, size: f64) -> f64 {
            Normal::ppf(self.uniform(), 0.0, size.max(1e-12)).exp()
        }

        fn poisson(&mut self, mean: f64) -> f64 {
            let mut waited = 0.0;
            std::iter::from_fn(|| Some(waited).inspect(|_| waited -= self.uniform().ln()))
                .skip(1)
                .take_while(|&time| time < mean)
                .count() as f64
        }
    }

    /// The share of 300 comparisons in which anything is flagged. Function N has 1/N of the first's
    /// cost, which the new side multiplies by `factor`. `noise` is the variation between runs, of
    /// the whole and again of each function. `memory` is the correlation of the machine's speed
    /// from one run to the next. All old runs come first.
    fn alarms(runs: usize, noise: f64, memory: f64, factor: f64, order: Order) -> f64 {
        const FUNCTIONS: usize = 60;
        let (mut dice, mut speed) = (Random(7), 1.0_f64);
        let mut side = |factor: f64| {
            let mut run = |_| {
                speed = speed.powf(memory) * dice.noise(noise * (1.0 - memory * memory).sqrt());
                let mean = |rank: usize| 300.0 / rank as f64 * if rank == 1 { factor } else { 1.0 };
                let mut count = |rank| {
                    let mean = mean(rank) * speed * dice.noise(noise);
                    dice.poisson(mean)
                };
                let counts: Vec<_> = (1..=FUNCTIONS).map(&mut count).collect();
                [counts.iter().sum()]
                    .into_iter()
                    .chain(counts)
                    .map(|samples| Observation {
                        weight: samples * 1e6,
                        samples,
                    })
                    .collect::<Vec<_>>()
            };
            (0..runs).map(&mut run).collect::<Vec<_>>()
        };
        let (whole, each) = risks(FUNCTIONS);
        let is_alarm = |_: &_| {
            let (old, new) = (side(1.0), side(factor));
            let column = |runs: &[Vec<Observation>], at: usize| {
                runs.iter().map(|run| run[at]).collect::<Vec<_>>()
            };
            (0..=FUNCTIONS).any(|at| {
                estimate(
                    &column(&old, at),
                    &column(&new, at),
                    if at == 0 { whole } else { each },
                    order,
                )
                .verdict
                    != Verdict::Same
            })
        };
        (0..300).filter(is_alarm).count() as f64 / 300.0
    }

    #[test]
    fn a_build_compared_with_itself_rarely_raises_an_alarm() {
        for (runs, noise) in [(1, 0.0), (3, 0.0), (3, 0.1), (5, 0.2)] {
            let share = alarms(runs, noise, 0.0, 1.0, Order::InTurns);
            println!(
                "{runs} runs a side, noise {noise}: {:.1}% alarms",
                100.0 * share
            );
            assert!(share <= 0.05, "{runs} runs, noise {noise}: {share}");
        }
    }

    #[test]
    fn a_real_change_is_found() {
        assert!(
            alarms(1, 0.0, 0.0, 1.6, Order::InBlocks) > 0.9
                && alarms(5, 0.05, 0.0, 1.6, Order::InBlocks) > 0.9
        );
    }

    #[test]
    fn a_machine_that_drifts_is_not_taken_for_a_change() {
        let [allowed_for, ignored] =
            [Order::InBlocks, Order::InTurns].map(|order| alarms(5, 0.2, 0.6, 1.0, order));
        assert!(
            allowed_for <= 0.05 && ignored > 0.1,
            "{allowed_for} and {ignored}"
        );
    }

    #[test]
    fn runs_are_in_turns_only_if_the_sides_mix_throughout() {
        assert_eq!(
            [
                Order::of(&[1, 3, 5], &[2, 4, 6]),
                Order::of(&[1, 4], &[2, 3])
            ],
            [Order::InTurns; 2]
        );
        let blocks = [
            Order::of(&[4, 5], &[1, 2]),
            Order::of(&[1], &[2]),
            Order::of(&[1, 2, 3, 8], &[4, 5, 6, 7]),
        ];
        assert_eq!(blocks, [Order::InBlocks; 3]);
    }

    #[test]
    fn a_function_on_one_side_needs_enough_samples() {
        let verdict = |old: f64, new: f64| {
            let [old, new] = [old, new].map(|samples| {
                [Observation {
                    weight: samples,
                    samples,
                }]
            });
            estimate(&old, &new, 0.001, Order::InBlocks).verdict
        };
        assert_eq!(
            [verdict(0.0, 3.0), verdict(0.0, 40.0), verdict(40.0, 0.0)],
            [Verdict::Same, Verdict::Slower, Verdict::Faster]
        );
    }
}
