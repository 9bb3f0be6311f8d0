//! What a reader of a report should also know.

#[derive(Clone, Debug, PartialEq)]
pub enum Advice {
    /// The figures may mislead.
    Warning(String),
    Note(String),
}

impl Advice {
    pub fn text(&self) -> &str {
        let (Self::Warning(text) | Self::Note(text)) = self;
        text
    }
}

/// What an output depends on. A shortcoming of anything else isn't worth its reader's time.
#[derive(Clone, Copy, Debug)]
pub struct Shows {
    /// Figures that are estimated from samples.
    pub samples: bool,
    pub names: bool,
    pub callers: bool,
    pub lines: bool,
    pub waits: bool,
    /// Of the waits, only those that another thread can cause.
    pub blame: bool,
    pub calls: bool,
    pub markers: bool,
    /// It begins with the findings, which needn't be repeated.
    pub findings: bool,
}

impl Shows {
    pub const NOTHING: Self = Self {
        samples: false,
        names: false,
        callers: false,
        lines: false,
        waits: false,
        blame: false,
        calls: false,
        markers: false,
        findings: false,
    };
    pub const TASKS: Self = Self {
        samples: true,
        ..Self::NOTHING
    };
    pub const STACKS: Self = Self {
        names: true,
        callers: true,
        ..Self::TASKS
    };
    pub const LINES: Self = Self {
        lines: true,
        ..Self::STACKS
    };
    pub const CALLS: Self = Self {
        calls: true,
        ..Self::STACKS
    };
    pub const BLAME: Self = Self {
        blame: true,
        ..Self::STACKS
    };
    pub const MARKERS: Self = Self {
        markers: true,
        ..Self::NOTHING
    };
    pub const OVERVIEW: Self = Self {
        markers: true,
        findings: true,
        ..Self::CALLS
    };
}
