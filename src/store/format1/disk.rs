//! The values in the chunks of format 1. The order of fields and variants is that format, and never
//! changes.

use serde::Deserialize;

pub type Bytes = Vec<u8>;

#[derive(Deserialize)]
pub struct Run {
    pub recorder: String,
    pub target: Bytes,
    pub host: Bytes,
    pub kernel: Bytes,
    pub started: u64,
    pub stacks: StackMode,
    pub kernel_refused: bool,
    pub follows_tasks: bool,
    pub events: Vec<Event>,
}

#[derive(Deserialize)]
pub struct Event {
    pub name: String,
    pub unit: Unit,
    pub rate: Rate,
    pub precision: Option<u8>,
}

#[derive(Deserialize)]
pub enum Rate {
    Hertz(u64),
    Period(u64),
    Measured,
}

#[derive(Deserialize)]
pub struct Progress {
    pub elapsed: u64,
    pub lost: u64,
    pub lost_task_records: u64,
    pub throttled: u64,
    pub finished: bool,
    pub later_runs: Vec<u64>,
    pub counts: Vec<Count>,
    pub imported: Option<Imported>,
}

#[derive(Deserialize)]
pub struct Imported {
    pub is_whole: bool,
    pub skipped: Vec<String>,
}

#[derive(Deserialize)]
pub struct Count {
    pub value: u64,
    pub wanted: u64,
    pub running: u64,
    pub skipped: u64,
}

#[derive(Deserialize)]
pub struct Tables {
    pub modules: Vec<Module>,
    pub processes: Vec<Process>,
    pub threads: Vec<Thread>,
    pub process_names: Vec<(u32, Bytes)>,
    pub thread_names: Vec<(u32, Bytes)>,
    pub frame_modules: Vec<u32>,
    /// Each less the one before it.
    pub frame_addresses: Vec<i64>,
    /// Each is its distance below a guess, which grows by one a node and is never under an earlier
    /// parent.
    pub node_parents: Vec<i32>,
    /// Here and below, an optional id is one higher, and 0 is none.
    pub node_frames: Vec<u32>,
    /// An anchor, and its callers.
    pub joins: Vec<(u32, u32)>,
    pub causes: Vec<(WaitKind, Option<Bytes>)>,
}

#[derive(Deserialize)]
pub struct Module {
    pub kind: ModuleKind,
    pub path: Bytes,
    pub build_id: Bytes,
    pub size: u64,
    pub modified: i64,
}

#[derive(Deserialize)]
pub struct Process {
    pub pid: i32,
    pub name: Bytes,
}

#[derive(Deserialize)]
pub struct Thread {
    pub process: u32,
    pub tid: i32,
    pub name: Bytes,
}

#[derive(Deserialize)]
pub struct Samples {
    /// These two are each less the one before.
    pub times: Vec<i64>,
    pub weights: Vec<i64>,
    pub threads: Vec<u32>,
    /// Odd: a new highest id, as twice its distance from the last such, less one. Even: twice the
    /// id.
    pub stacks: Vec<u64>,
    pub cpus: Vec<u32>,
    pub events: Vec<u16>,
    /// Empty if no sample has one.
    pub waits: Vec<Option<Wait>>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Wait {
    pub cause: u32,
    pub count: u32,
    pub longest: u64,
}

#[derive(Deserialize)]
pub struct Names {
    /// The ids of files and functions count from zero again.
    pub restarts: bool,
    pub files: Vec<SourceFile>,
    pub functions: Vec<Function>,
    pub sources: Vec<NameSource>,
    pub frames: Vec<u32>,
    /// How many entries of the three columns below each frame has.
    pub depths: Vec<u32>,
    /// Functions and lines are each less the one before.
    pub location_functions: Vec<i32>,
    pub location_files: Vec<u32>,
    pub location_lines: Vec<i32>,
}

#[derive(Deserialize)]
pub struct SourceFile {
    pub path: Bytes,
    /// A size and a checksum.
    pub fingerprint: Option<(u64, u32)>,
}

#[derive(Deserialize)]
pub struct Function {
    pub module: u32,
    pub name: Bytes,
    pub file: Option<u32>,
    pub line: u32,
    pub variant: u32,
    pub named: bool,
}

#[derive(Deserialize)]
pub struct NameSource {
    pub module: u32,
    pub description: String,
    pub has_lines: bool,
    pub problems: Vec<String>,
}

#[derive(Deserialize)]
pub struct Calls {
    pub processes: Vec<u32>,
    pub modules: Vec<Coverage>,
    /// A time, and the calls since the last.
    pub readings: Vec<(u64, Vec<Edge>)>,
    pub missed: u64,
    pub problems: Vec<String>,
}

#[derive(Deserialize)]
pub struct Coverage {
    pub module: u32,
    pub level: Level,
    /// Differences between addresses.
    pub counted: Vec<i64>,
    pub skipped: Vec<(u32, Obstacle)>,
}

#[derive(Deserialize)]
pub struct Edge {
    pub process: u32,
    pub caller: u32,
    pub callee: u32,
    pub is_tail: Option<bool>,
    pub count: u64,
}

#[derive(Deserialize)]
pub struct Marks {
    pub dropped: u64,
    pub costs: Vec<u32>,
    pub problems: Vec<Bytes>,
    pub texts: Vec<Bytes>,
    /// Each less the one before it.
    pub times: Vec<i64>,
    pub threads: Vec<u32>,
    pub kinds: Vec<MarkKind>,
    pub numbers: Vec<u64>,
    /// Positions in `texts`.
    pub firsts: Vec<u32>,
    pub seconds: Vec<u32>,
}

/// Declares enums that convert to today's of the same variants.
macro_rules! enums {
    ($($name:ident => $today:path: $($variant:ident)*;)*) => {$(
        #[derive(Clone, Copy, Deserialize)]
        pub enum $name { $($variant),* }

        impl From<$name> for $today {
            fn from(value: $name) -> Self {
                match value { $($name::$variant => Self::$variant),* }
            }
        }
    )*};
}

enums! {
    StackMode => crate::profile::StackMode: Dwarf FramePointers None;
    Engine => crate::profile::Engine: Perf Timer;
    Unit => crate::profile::Unit: Nanoseconds Count;
    ModuleKind => crate::profile::ModuleKind:
        File UnreadFile Vdso Kernel Jit Unknown NoStack Instrumentation;
    WaitKind => crate::profile::WaitKind: Sleep Io Lock Child Preempted Other;
    Level => crate::instrument::Level: AllFunctions Exports Minimal;
    Obstacle => crate::instrument::Obstacle: TooShort JumpedInto Unmovable;
    MarkKind => crate::records::MarkKind:
        Begin End RequestBegin RequestEnd Field Fail Section Point Wait Gap Nothing
        Open Enter Exit Close Identify;
}
