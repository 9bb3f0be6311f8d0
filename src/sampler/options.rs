//! What to sample, and how.

use std::path::PathBuf;
use std::time::Duration;

use super::event::EventSpec;
use crate::profile::{Engine, Rate, StackMode, Unit};

#[derive(Clone)]
pub enum Target {
    /// A child that has yet to exec.
    Launched(i32),
    Processes(Vec<i32>),
    /// With `Some`, only these CPUs.
    Machine(Option<Vec<u32>>),
    Cgroup(PathBuf),
}

impl Target {
    /// Whether it is some tasks and their descendants, as opposed to CPUs.
    pub fn follows_tasks(&self) -> bool {
        matches!(self, Self::Launched(_) | Self::Processes(_))
    }
}

#[derive(Default)]
pub struct Options {
    /// `None` takes perf events where they are allowed.
    pub engine: Option<Engine>,
    /// Empty for the default.
    pub events: Vec<EventSpec>,
    pub rate: Option<Rate>,
    pub interval: Option<Duration>,
    pub stacks: StackMode,
    pub ring_size: Option<u64>,
    /// Also record where threads wait.
    pub wall: bool,
    /// Whether a launched command is sampled from its first instruction.
    pub from_exec: bool,
    /// If there are any, only these threads of the target are sampled.
    pub threads: Vec<i32>,
}

impl Options {
    /// Whether sampling is on before the target runs at all.
    pub fn samples_whole_run(&self, target: &Target) -> bool {
        matches!(target, Target::Launched(_)) && self.from_exec
    }

    /// Asks for the most that the engine allows.
    pub const HIGHEST_RATE: Rate = Rate::Hertz(u64::MAX);

    pub(super) fn samples_thread(&self, tid: i32) -> bool {
        self.threads.is_empty() || self.threads.contains(&tid)
    }

    /// The rate that the user gave for an event, in any of the ways.
    pub(super) fn rate_of(&self, event: &EventSpec) -> Option<Rate> {
        let from_interval =
            self.interval.map(
                |interval| match (interval.as_nanos() as u64, event.unit()) {
                    (nanoseconds, Unit::Nanoseconds) => Rate::Period(nanoseconds),
                    (nanoseconds, Unit::Count) => {
                        Rate::Hertz((1e9 / nanoseconds as f64).round().max(1.0) as u64)
                    }
                },
            );
        event.rate.or(self.rate).or(from_interval)
    }
}
