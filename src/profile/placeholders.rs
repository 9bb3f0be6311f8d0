//! The frames that stand for something other than the program's code.

/// Stands in for a stack that couldn't be had. Its position here is its address, in the module `[no
/// stack]` or, for the last, in one of its own name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placeholder {
    TooShort,
    Forbidden,
    NeverSampled,
    /// Above a function that keeps no frame pointer, in an imported chain of them.
    SkippedCaller,
    /// Running where the event isn't sampled.
    Unsampled,
    /// Past the point where a thread can be stopped.
    Exiting,
    /// What was counted in a run, less what its samples stand for.
    NotSampled,
}

impl Placeholder {
    pub const ALL: [Self; 7] = [
        Self::TooShort,
        Self::Forbidden,
        Self::NeverSampled,
        Self::SkippedCaller,
        Self::Unsampled,
        Self::Exiting,
        Self::NotSampled,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::TooShort => "[wait too short to catch]",
            Self::Forbidden => "[not allowed to read the stack]",
            Self::NeverSampled => "[ran too briefly to sample]",
            Self::Unsampled => "[ran without samples]",
            Self::Exiting => "[exiting]",
            Self::NotSampled => "[not sampled]",
            Self::SkippedCaller => "[caller skipped by frame pointers]",
        }
    }
}

/// The frames of the module `[instrumentation]`, by address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overhead {
    Counting,
    SettingUp,
}

impl Overhead {
    pub fn name(address: u64) -> &'static str {
        if address == Self::Counting as u64 {
            "[instrumentation overhead]"
        } else {
            "[instrumentation set-up]"
        }
    }
}
