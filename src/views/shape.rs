//! How a view should arrange its rows, as plain settings.

use crate::choice::{Choice, Choices};
use crate::pattern::Pattern;

#[derive(Clone, Default)]
pub struct Shape {
    /// Whether the result is for reading, and not for JSON or CSV.
    pub for_people: bool,
    pub sort: Sort,
    pub limit: Option<usize>,
    pub by: By,
    /// Leave total costs out of the hotspots, which spares walking every stack.
    pub self_only: bool,
    /// It is an extract, with only the columns and rows that matter.
    pub is_brief: bool,
    /// If there are any, the hotspots are grouped by these.
    pub keys: Vec<SortKey>,
    /// What a suggested command needs to read the same recording, as in ` -i FILE`.
    pub input_flags: String,
    /// The user asked for the idle waits, which the blame view otherwise puts last.
    pub keeps_idle: bool,
    pub reverse: bool,
    /// The calls view lists these functions instead.
    pub uncalled: bool,
    pub skipped: bool,
    /// The points view sums the passes through each point.
    pub sum: bool,
    /// The subject of the callers view.
    pub function: Vec<Pattern>,
    /// Smaller branches of a tree are left out.
    pub min_percent: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sort {
    #[default]
    Own,
    Total,
    Calls,
    Max,
}

impl Choices for Sort {
    fn choices() -> Vec<Choice<Self>> {
        vec![
            Choice::new(Self::Own, "self", "By the cost of the row itself"),
            Choice::new(Self::Total, "total", "By its cost with everything it calls"),
            Choice::new(
                Self::Calls,
                "calls",
                "By the number of calls, in the calls view",
            ),
            Choice::new(
                Self::Max,
                "max",
                "By the longest wait, in the views of waits",
            ),
        ]
    }
}

/// One of the keys of `perf report --sort`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SortKey {
    Pid,
    Tid,
    ThreadName,
    Cpu,
    Module,
    Function,
    File,
    Line,
}

impl Choices for SortKey {
    fn choices() -> Vec<Choice<Self>> {
        let key = |value, name, aliases| Choice {
            aliases,
            ..Choice::new(value, name, "")
        };
        vec![
            key(Self::Pid, "tgid", &[]),
            key(Self::Tid, "pid", &["tid"]),
            key(Self::ThreadName, "comm", &["command"]),
            key(Self::Cpu, "cpu", &[]),
            key(Self::Module, "dso", &[]),
            key(Self::Function, "symbol", &["sym"]),
            key(Self::File, "srcfile", &[]),
            key(Self::Line, "srcline", &[]),
        ]
    }
}

/// What the hotspot view groups by, or for a name the views of processes and threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum By {
    #[default]
    Function,
    File,
    Line,
    Name,
}

impl Choices for By {
    fn choices() -> Vec<Choice<Self>> {
        vec![
            Choice::new(Self::Function, "function", ""),
            Choice::new(Self::File, "file", ""),
            Choice::new(Self::Line, "line", ""),
            Choice::new(Self::Name, "name", ""),
        ]
    }
}
