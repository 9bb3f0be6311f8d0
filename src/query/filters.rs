//! What the user asked to keep, as plain settings.

use std::ops::Range;
use std::time::Duration;

use jiff::tz::TimeZone;

use super::time_range::TimeRange;
use crate::choice::{Choice, Choices};
use crate::pattern::Pattern;
use crate::profile::{Life, Module, Process};
use crate::text::{Text, quoted};
use crate::units::show_list;

/// Which inlined functions get frames of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Inline {
    #[default]
    Own,
    All,
    None,
}

impl Choices for Inline {
    fn choices() -> Vec<Choice<Self>> {
        vec![
            Choice::new(
                Self::Own,
                "own",
                "Frames for your own inlined functions, but not for those of the standard library \
                 and system headers",
            ),
            Choice::new(Self::All, "all", "A frame for every inlined function"),
            Choice::new(
                Self::None,
                "none",
                "Only the functions that exist in the binary",
            ),
        ]
    }
}

/// An empty list keeps everything. Within a list any entry may match, and all the lists apply.
#[derive(Clone, Default)]
pub struct Filters {
    pub event: Option<String>,
    pub pids: Vec<u32>,
    pub processes: Vec<Pattern>,
    pub tids: Vec<u32>,
    pub threads: Vec<Pattern>,
    pub cpus: Vec<u32>,
    pub modules: Vec<Pattern>,
    pub times: Vec<TimeRange>,
    /// Keep the stretches in which this many threads were busy. In order.
    pub busy: Vec<u32>,
    pub focus: Vec<Pattern>,
    pub hide: Vec<Pattern>,
    pub spans: Vec<Pattern>,
    pub requests: Vec<Pattern>,
    /// In nanoseconds.
    pub slower_than: Option<u64>,
    pub inline: Inline,
    /// Charge what isn't the user's own code to its nearest caller that is.
    pub mine: bool,
    pub no_recover: bool,
    /// Keep the waits that are only for work to come.
    pub with_idle: bool,
    /// One run of a repeated command.
    pub run: Option<Range<u64>>,
}

pub(super) fn allows<T>(list: &[T], matches: impl Fn(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(matches)
}

pub(super) fn matches_module(pattern: &Pattern, module: &Module) -> bool {
    pattern.matches(&module.name()) || pattern.matches(&module.path)
}

impl Filters {
    /// Those of `--time`, for a profile that starts at `started`, since 1970. They are in order,
    /// and those that overlap are joined, so that no time counts twice.
    pub fn stretches(&self, started: u64, elapsed: u64) -> Vec<Range<u64>> {
        let resolve = |range: &TimeRange| range.resolve(started, elapsed, &TimeZone::system());
        let mut stretches: Vec<_> = self.times.iter().map(resolve).collect();
        stretches.sort_by_key(|stretch| stretch.start);
        stretches.dedup_by(|later, kept| {
            let is_joined = later.start <= kept.end;
            if is_joined {
                kept.end = kept.end.max(later.end);
            }
            is_joined
        });
        stretches
    }

    pub fn keeps_process(&self, process: &Process) -> bool {
        self.keeps_program(process.pid, &process.name)
    }

    pub fn keeps_life(&self, life: &Life) -> bool {
        self.keeps_program(life.pid, &life.name)
    }

    fn keeps_program(&self, pid: i32, name: &Text) -> bool {
        allows(&self.pids, |&wanted| wanted as i32 == pid)
            && allows(&self.processes, |pattern| pattern.matches_task(name))
    }

    /// Calls are counted for a whole process and the whole run, and know nothing of stacks.
    pub fn suit_counts(&self) -> bool {
        self.tids.len()
            + self.threads.len()
            + self.cpus.len()
            + self.times.len()
            + self.busy.len()
            + self.focus.len()
            + self.hide.len()
            == 0
            && !self.uses_marks()
    }

    /// Whether no work is left out for where or when it ran.
    pub fn keeps_all_work(&self) -> bool {
        let of_tasks =
            self.pids.len() + self.processes.len() + self.tids.len() + self.threads.len();
        let of_places = self.cpus.len() + self.modules.len() + self.focus.len();
        of_tasks + of_places + self.times.len() + self.busy.len() == 0 && !self.uses_marks()
    }

    /// Those that leave work out, as they would be typed, with a space before each.
    pub fn as_flags(&self) -> String {
        fn each(flag: &str, values: &[impl ToString]) -> String {
            let show =
                |value: &dyn ToString| format!(" --{flag} {}", quoted(&value.to_string().into()));
            values.iter().map(|value| show(value)).collect()
        }
        let list =
            |numbers: &[u32]| Vec::from_iter((!numbers.is_empty()).then(|| show_list(numbers)));
        let slower_than = self
            .slower_than
            .map(|time| format!("{:?}", Duration::from_nanos(time)));
        [
            each("pid", &list(&self.pids)),
            each("process", &self.processes),
            each("tid", &list(&self.tids)),
            each("thread", &self.threads),
            each("cpu", &list(&self.cpus)),
            each("module", &self.modules),
            each("time", &self.times),
            each("busy", &list(&self.busy)),
            each("focus", &self.focus),
            each("span", &self.spans),
            each("request", &self.requests),
            each("slower-than", slower_than.as_slice()),
        ]
        .concat()
    }

    pub fn uses_marks(&self) -> bool {
        !self.spans.is_empty() || !self.requests.is_empty() || self.slower_than.is_some()
    }

    /// Whoever asks for a thread or a span wants its waits.
    pub fn keeps_idle(&self) -> bool {
        self.with_idle || !self.tids.is_empty() || !self.threads.is_empty() || self.uses_marks()
    }

    pub fn keeps_module(&self, module: &Module) -> bool {
        allows(&self.modules, |pattern| matches_module(pattern, module))
    }
}
