//! Adds up what the counters of one event say, across its CPUs and tasks.

use rustc_hash::FxHashMap;

use crate::profile::Count;
use crate::sampler::syscalls::{Reading, Scope};

/// `can_be_multiplexed` is false for a software event, and for one that rightly rests while a task
/// is on another type of core.
pub fn add_up(readings: impl Iterator<Item = (Scope, Reading)>, can_be_multiplexed: bool) -> Count {
    let (mut count, mut task_times) = (Count::default(), FxHashMap::<i32, u64>::default());
    for (scope, reading) in readings {
        count.value += reading.value;
        count.running += reading.running;
        count.skipped += reading.lost;
        match scope {
            // A task's counter on each CPU is enabled whenever the task runs on any.
            Scope::Task(tid) => {
                let time = task_times.entry(tid).or_default();
                *time = reading.enabled.max(*time);
            }
            Scope::Everyone | Scope::Cgroup(_) => count.wanted += reading.enabled,
        }
    }
    count.wanted = if can_be_multiplexed {
        count.wanted + task_times.values().sum::<u64>()
    } else {
        count.running
    };
    count
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn moving_between_cpus_is_not_multiplexing() {
        let reading = |running| Reading {
            value: running,
            enabled: 1000,
            running,
            lost: 0,
        };
        let scale = |scope, running: [u64; 2]| {
            add_up(running.into_iter().map(|time| (scope, reading(time))), true).scale()
        };
        assert_eq!(scale(Scope::Task(7), [300, 700]), None);
        assert_eq!(scale(Scope::Task(7), [150, 350]), Some(2.0));
        assert_eq!(scale(Scope::Everyone, [300, 700]), Some(2.0));
    }
}
