//! Chooses the sizes of the rings and of the stack copy from the memory that may be locked.
//!
//! The kernel reserves the whole stack copy in the ring for every sample, however little of it is
//! filled. So a small ring must either copy less of each stack or lose samples whenever the
//! recorder is kept waiting.

/// The most that a record can hold, as its size is a 16-bit field.
pub const LARGEST_STACK: u64 = 65_528;
const SMALLEST_STACK: u64 = 8 << 10;

/// Room for a sample's other fields: registers, and a typical call chain.
const SAMPLE_OVERHEAD: u64 = 512;

/// How long a ring should take to fill, in milliseconds: if memory allows, and at the least.
const COMFORTABLE_MS: u64 = 24;
const TOLERABLE_MS: u64 = 15;
/// Clearing a large ring takes the kernel a while, but at low rates more room is cheap.
const COMFORTABLE_SAMPLES: u64 = 48;

const LARGEST_RING: u64 = 32 << 20;
const LARGEST_TOTAL: u64 = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub page: u64,
    pub cpus: u64,
    /// All that this user may lock. `None` is unlimited.
    pub lockable: Option<u64>,
    /// On one busy CPU.
    pub samples_a_second: u64,
    /// Those of an event that is only there for a ratio, and whose stacks make do with what is
    /// left.
    pub companions_a_second: u64,
    pub stack: u64,
    /// The user's choice.
    pub ring: Option<u64>,
    pub has_switches: bool,
}

/// Sizes in bytes. Each CPU has a ring for samples, one for records about tasks and mappings, and
/// perhaps one for switches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Plan {
    pub sample_ring: u64,
    pub task_ring: u64,
    /// 0 if there is none.
    pub switch_ring: u64,
    pub stack: u64,
    pub companion_stack: u64,
}

fn power_of_two_within(limit: u64) -> u64 {
    1 << limit.max(1).ilog2()
}

impl Demand {
    pub fn plan(&self) -> Plan {
        let each_cpu = self.lockable.unwrap_or(LARGEST_TOTAL) / self.cpus.max(1);
        let switch_ring = if self.has_switches {
            power_of_two_within(each_cpu / 4).clamp(self.page, 1 << 20)
        } else {
            0
        };
        Plan {
            switch_ring,
            ..self.share_out(each_cpu.saturating_sub(switch_ring + switch_ring.min(self.page)))
        }
    }

    fn share_out(&self, each_cpu: u64) -> Plan {
        // Each ring has a control page, and the smallest task ring is another.
        let affordable = power_of_two_within(each_cpu.saturating_sub(3 * self.page));
        let room = self
            .samples_in(COMFORTABLE_MS)
            .max(COMFORTABLE_SAMPLES)
            .saturating_mul(self.stack + SAMPLE_OVERHEAD);
        let room = room.saturating_mul(
            1 + self
                .companions_a_second
                .div_ceil(self.samples_a_second.max(1)),
        );
        let comfortable = room.clamp(256 << 10, LARGEST_RING).next_power_of_two();
        let sample_ring = match self.ring {
            Some(chosen) => chosen.min(LARGEST_TOTAL).next_power_of_two(),
            None => comfortable.min(affordable),
        };
        let spare = each_cpu.saturating_sub(sample_ring + 2 * self.page);
        // A task ring of a page or two overflows at the first large program, so then the samples
        // give up half.
        if spare < 32 << 10 && self.ring.is_none() && sample_ring > self.page {
            return self.sized(
                sample_ring / 2,
                power_of_two_within(spare + sample_ring / 2),
            );
        }
        self.sized(sample_ring, power_of_two_within(spare.max(32 << 10)))
    }

    /// What to try when the kernel refuses `plan`, as it does when another recorder holds part of
    /// the allowance.
    pub fn halved(&self, plan: Plan) -> Option<Plan> {
        (plan.sample_ring > self.page).then(|| Plan {
            switch_ring: plan.switch_ring.min(plan.sample_ring / 2),
            ..self.sized(
                plan.sample_ring / 2,
                plan.task_ring.min(plan.sample_ring / 2),
            )
        })
    }

    /// At any rate, a ring should hold a few.
    fn samples_in(&self, milliseconds: u64) -> u64 {
        (self.samples_a_second.saturating_mul(milliseconds) / 1000).max(16)
    }

    fn sized(&self, sample_ring: u64, task_ring: u64) -> Plan {
        let sample_ring = sample_ring.max(self.page);
        let stack = (sample_ring / self.samples_in(TOLERABLE_MS))
            .max(SMALLEST_STACK)
            .min(sample_ring / 4)
            .min(self.stack)
            & !7;
        let left = sample_ring.saturating_sub(stack * self.samples_in(TOLERABLE_MS));
        let companions = (self.companions_a_second.saturating_mul(TOLERABLE_MS) / 1000).max(16);
        let companion_stack = (left / companions).clamp(stack / 4, stack) & !7;
        let task_ring = task_ring.min(512 << 10).max(self.page);
        Plan {
            sample_ring,
            task_ring,
            switch_ring: 0,
            stack,
            companion_stack,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// An ordinary user at the kernel's defaults: 516 KiB a CPU, and `memlock` more.
    fn ordinary(cpus: u64, memlock: u64, page: u64) -> Demand {
        let lockable = Some(cpus * ((512 << 10) + page) + memlock);
        Demand {
            page,
            cpus,
            lockable,
            samples_a_second: 997,
            companions_a_second: 0,
            stack: LARGEST_STACK,
            ring: None,
            has_switches: false,
        }
    }

    fn sizes(plan: Plan) -> [u64; 3] {
        [plan.sample_ring, plan.task_ring, plan.stack]
    }

    #[test]
    fn a_laptop_copies_whole_stacks() {
        assert_eq!(
            sizes(ordinary(2, 8 << 20, 4096).plan()),
            [4 << 20, 256 << 10, LARGEST_STACK]
        );
        assert_eq!(
            sizes(ordinary(8, 8 << 20, 4096).plan()),
            [1 << 20, 256 << 10, LARGEST_STACK]
        );
    }

    #[test]
    fn a_large_server_trades_stack_for_slack() {
        assert_eq!(
            sizes(ordinary(128, 8 << 20, 4096).plan()),
            [512 << 10, 32 << 10, 32 << 10]
        );
        assert_eq!(
            sizes(ordinary(128, 0, 4096).plan()),
            [256 << 10, 128 << 10, 16 << 10]
        );
    }

    #[test]
    fn a_companion_takes_what_is_left() {
        let stacks = |cpus| {
            let plan = Demand {
                companions_a_second: 997,
                ..ordinary(cpus, 8 << 20, 4096)
            }
            .plan();
            (plan.stack, plan.companion_stack)
        };
        assert_eq!(
            [2, 16].map(stacks),
            [(LARGEST_STACK, LARGEST_STACK), (32 << 10, 8 << 10)]
        );
    }

    #[test]
    fn root_gets_what_the_rate_needs() {
        let root = |samples_a_second| {
            Demand {
                lockable: None,
                samples_a_second,
                ..ordinary(2, 0, 4096)
            }
            .plan()
        };
        assert_eq!(
            [997, 10_000, 30_000].map(|rate| root(rate).sample_ring),
            [4 << 20, 16 << 20, 32 << 20]
        );
        assert_eq!(
            [1, 10_000, 30_000].map(|rate| root(rate).stack),
            [LARGEST_STACK; 3]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn every_plan_fits_and_can_be_mapped(
            cpus in 1..1024_u64,
            memlock in prop_oneof![Just(0), Just(64 << 10), 0..1_u64 << 30],
            page in prop_oneof![Just(4096_u64), Just(16_384), Just(65_536)],
            samples_a_second in 1..200_000_u64,
            has_switches: bool,
        ) {
            let demand = Demand {
                samples_a_second,
                has_switches,
                ..ordinary(cpus, memlock, page)
            };
            let demand = Demand {
                companions_a_second: samples_a_second,
                ..demand
            };
            let alone = Demand {
                companions_a_second: 0,
                ..demand
            };
            prop_assert!(demand.plan().stack >= alone.plan().stack);
            for plan in std::iter::successors(Some(demand.plan()), |&plan| demand.halved(plan)) {
                prop_assert!(
                    cpus * (plan.sample_ring
                        + plan.task_ring
                        + plan.switch_ring
                        + (2 + u64::from(has_switches)) * page)
                        <= demand.lockable.unwrap()
                );
                prop_assert!(
                    [plan.sample_ring, plan.task_ring]
                        .iter()
                        .all(|size| size.is_power_of_two() && *size >= page)
                );
                prop_assert!(
                    plan.stack % 8 == 0 && (1024..=plan.sample_ring / 4).contains(&plan.stack)
                );
            }
        }
    }
}
