//! What a recording says about the run, its tasks and its code.

use crate::format::Number;
use crate::text::Text;

macro_rules! ids {
    ($($name:ident),*) => {$(
        #[derive(
            Clone,
            Copy,
            Debug,
            Default,
            PartialEq,
            Eq,
            PartialOrd,
            Ord,
            Hash,
            serde::Serialize
        )]
        pub struct $name(pub u32);

        impl $name {
            pub fn new(index: usize) -> Self {
                Self(index as u32)
            }

            pub fn index(self) -> usize {
                self.0 as usize
            }
        }

        impl Number for $name {
            fn to_stored(&self) -> u64 {
                self.0.into()
            }

            fn from_stored(stored: u64) -> Option<Self> {
                u32::from_stored(stored).map(Self)
            }
        }
    )*};
}

ids!(
    ModuleId, FrameId, StackId, ProcessId, ThreadId, FunctionId, FileId, CauseId
);

/// perf can record every system call as an event of its own.
pub const MOST_EVENTS: usize = 1024;

/// What is known when recording starts.
#[derive(Clone, Debug, Default)]
pub struct Run {
    /// The version of the program that wrote the file.
    pub recorder: String,
    /// The command line, or a description of what was attached to.
    pub target: Text,
    pub host: Text,
    /// The kernel's release and machine, as `uname -rm` prints them.
    pub kernel: Text,
    /// Nanoseconds since 1970. Every other time in the file counts from here.
    pub started: u64,
    pub engine: Engine,
    pub stacks: StackMode,
    /// Whether the system refused to let the kernel's own code be sampled.
    pub kernel_refused: bool,
    /// Whether the events follow tasks, so that they are only enabled while those run, as opposed
    /// to watching CPUs.
    pub follows_tasks: bool,
    pub events: Vec<Event>,
}

impl Run {
    /// What `record` takes to sample the same again. `None` if the target is a command.
    pub fn attach_flags(&self) -> Option<String> {
        let target = self.target.to_string();
        let is_list = |ids: &str| crate::units::parse_list(ids).is_ok();
        Some(match target.split_once(' ')? {
            (kind @ ("pid" | "tid"), ids) if is_list(ids) => format!("--{kind} {ids}"),
            ("CPU", cpus) if is_list(cpus) => format!("--all --cpu {cpus}"),
            ("cgroup", path) if !self.follows_tasks => {
                format!("--cgroup {}", crate::text::quoted(&path.into()))
            }
            ("the", "whole machine") => "--all".to_owned(),
            _ => return None,
        })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum StackMode {
    #[default]
    Dwarf,
    FramePointers,
    None,
}

/// What took the samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Engine {
    #[default]
    Perf,
    Timer,
}

impl Engine {
    pub fn name(self) -> &'static str {
        match self {
            Self::Perf => "perf",
            Self::Timer => "timer",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Event {
    pub name: String,
    pub unit: Unit,
    pub rate: Rate,
    /// For a hardware event, its `precise_ip`: below 2, a sample may land after the instruction
    /// that caused it.
    pub precision: Option<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Unit {
    Nanoseconds,
    #[default]
    Count,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rate {
    Hertz(u64),
    Period(u64),
    /// Not sampled, but measured from context switches: the events [`Event::WAIT`] and
    /// [`Event::WALL`].
    Measured,
}

impl Event {
    /// Time off a CPU.
    pub const WAIT: &str = "wait";
    /// All time. The file only holds its part on a CPU, and readers add the waits.
    pub const WALL: &str = "wall";

    /// The events that `--wall` adds.
    pub fn waits() -> [Self; 2] {
        [Self::WAIT, Self::WALL].map(Self::measured)
    }

    pub fn measured(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            unit: Unit::Nanoseconds,
            rate: Rate::Measured,
            precision: None,
        }
    }

    /// Readers know events by their names, so each needs its own. The measured ones keep theirs.
    pub fn tell_apart(events: &mut [Self]) {
        let (measured, sampled): (Vec<_>, Vec<_>) = events
            .iter_mut()
            .partition(|event| event.rate == Rate::Measured);
        let mut taken = std::collections::HashSet::new();
        for event in measured.into_iter().chain(sampled) {
            let (name, mut repeats) = (event.name.clone(), 1);
            while !taken.insert(event.name.clone()) {
                repeats += 1;
                event.name = format!("{name}#{repeats}");
            }
        }
    }

    /// Where the measured event of this name is among `events`.
    pub fn find_measured(events: &[Self], name: &str) -> Option<u16> {
        events
            .iter()
            .position(|event| event.rate == Rate::Measured && event.name == name)
            .map(|index| index as u16)
    }
}

/// How far a segment or a whole run has got, and what it has lost.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    /// Everything in it happened from `start` to `elapsed`.
    pub start: u64,
    pub elapsed: u64,
    pub lost: u64,
    pub lost_task_records: u64,
    pub throttled: u64,
    pub finished: bool,
    /// When each run of `--repeat` after the first began.
    pub later_runs: Vec<u64>,
    /// One for each event, once the counters have been read.
    pub counts: Vec<Count>,
    pub imported: Option<Imported>,
    /// For how long sampling was off, once the run has finished.
    pub paused: Option<u64>,
    /// Only if it was on throughout.
    pub usage: Usage,
}

/// What the kernel's own accounts say of a target, as far as they do. Times are nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// What `task-clock` would count.
    pub clock: Option<u64>,
    pub user_time: Option<u64>,
    pub kernel_time: Option<u64>,
    pub minor_faults: Option<u64>,
    pub major_faults: Option<u64>,
    pub switches: Option<u64>,
}

impl Usage {
    pub const ZERO: Self = Self {
        clock: Some(0),
        user_time: Some(0),
        kernel_time: Some(0),
        minor_faults: Some(0),
        major_faults: Some(0),
        switches: Some(0),
    };

    /// Combines each figure that both have.
    pub fn zip(self, other: Self, combine: impl Fn(u64, u64) -> u64) -> Self {
        let both = |ours: Option<u64>, theirs: Option<u64>| Some(combine(ours?, theirs?));
        Self {
            clock: both(self.clock, other.clock),
            user_time: both(self.user_time, other.user_time),
            kernel_time: both(self.kernel_time, other.kernel_time),
            minor_faults: both(self.minor_faults, other.minor_faults),
            major_faults: both(self.major_faults, other.major_faults),
            switches: both(self.switches, other.switches),
        }
    }

    pub fn faults(&self) -> Option<u64> {
        Some(self.minor_faults?.saturating_add(self.major_faults?))
    }

    /// Of the CPU time.
    pub fn kernel_percent(&self) -> Option<f64> {
        let (kernel, user) = (self.kernel_time?, self.user_time?);
        Some(crate::units::percent(kernel, kernel.saturating_add(user)))
    }
}

impl Progress {
    /// Losses add up over a run's segments. For the rest, the latest holds.
    pub fn followed_by(&self, later: &Self) -> Self {
        Self {
            start: self.start.min(later.start),
            lost: self.lost.saturating_add(later.lost),
            lost_task_records: self
                .lost_task_records
                .saturating_add(later.lost_task_records),
            throttled: self.throttled.saturating_add(later.throttled),
            ..later.clone()
        }
    }
}

/// How the import of a perf.data file went.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Imported {
    /// False if the file was unfinished, cut short or damaged.
    pub is_whole: bool,
    /// What it held that a recording can't.
    pub skipped: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Count {
    pub value: u64,
    /// Nanoseconds for which the event wanted a counter, and for which it had one.
    pub wanted: u64,
    pub running: u64,
    /// Samples that the kernel gave up on although its ring had room, as it does when a timer fires
    /// late.
    pub skipped: u64,
}

impl Count {
    pub fn plus(self, other: Self) -> Self {
        let Self {
            value,
            wanted,
            running,
            skipped,
        } = other;
        Self {
            value: self.value + value,
            wanted: self.wanted + wanted,
            running: self.running + running,
            skipped: self.skipped + skipped,
        }
    }

    pub fn minus(self, earlier: Self) -> Self {
        Self {
            value: self.value.saturating_sub(earlier.value),
            wanted: self.wanted.saturating_sub(earlier.wanted),
            running: self.running.saturating_sub(earlier.running),
            skipped: self.skipped.saturating_sub(earlier.skipped),
        }
    }

    /// What to multiply by, if the event had to share its counter.
    pub fn scale(&self) -> Option<f64> {
        let scale = self.wanted as f64 / self.running as f64;
        // The two clocks are read at slightly different moments on each CPU.
        (self.running > 0 && scale > 1.02).then_some(scale)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Module {
    pub kind: ModuleKind,
    pub path: Text,
    pub build_id: Vec<u8>,
    /// The file's size and modification time, which identify it when it has no build id.
    pub size: u64,
    pub modified: i64,
    /// Tells apart those that have neither a name nor a build id. 0 for the others.
    pub checksum: u32,
    /// Its file couldn't be had, and it was read from a process's memory.
    pub is_copy: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum ModuleKind {
    /// Frames hold link-time addresses.
    File,
    /// A file that couldn't be read while recording. Frames hold file offsets.
    UnreadFile,
    Vdso,
    /// From here on, frames hold runtime addresses.
    Kernel,
    Jit,
    #[default]
    Unknown,
    /// Its frames are [`super::Placeholder`]s.
    NoStack,
    /// Its frames are kinds of [`super::Overhead`].
    Instrumentation,
}

impl Module {
    /// A module that is no file, under its name in brackets.
    pub fn special(kind: ModuleKind) -> Self {
        let name = match kind {
            ModuleKind::Vdso => "[vdso]",
            ModuleKind::Kernel => "[kernel]",
            ModuleKind::Jit => "[jit]",
            ModuleKind::NoStack => "[no stack]",
            ModuleKind::Instrumentation => "[instrumentation]",
            ModuleKind::File | ModuleKind::UnreadFile | ModuleKind::Unknown => "[unknown]",
        };
        Self {
            kind,
            path: name.into(),
            build_id: Vec::new(),
            size: 0,
            modified: 0,
            checksum: 0,
            is_copy: false,
        }
    }

    pub fn is_library(&self) -> bool {
        self.name()
            .decoded()
            .split('.')
            .skip(1)
            .any(|part| part == "so")
    }

    pub fn name(&self) -> Text {
        self.path.base_name()
    }
}

/// A place in the code. A caller's address is its return address less one, so it lies inside the
/// call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    pub module: ModuleId,
    pub address: u64,
    /// Tells apart the generated code that different processes, or one in turn, had at one address.
    /// It is 0 for any other.
    pub version: u32,
}

/// One program run by one pid: an exec starts another.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    pub pid: i32,
    pub name: Text,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Thread {
    pub process: ProcessId,
    pub tid: i32,
    pub name: Text,
}
