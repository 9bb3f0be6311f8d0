//! What a recording says about the time that threads spend off a CPU.

use serde::{Deserialize, Serialize};

use super::CauseId;
use crate::text::Text;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum WaitKind {
    Sleep,
    Io,
    Lock,
    Child,
    /// Ready to run, but without a CPU.
    Preempted,
    Other,
}

impl WaitKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sleep => "sleep",
            Self::Io => "io",
            Self::Lock => "lock",
            Self::Child => "child",
            Self::Preempted => "preempted",
            Self::Other => "other",
        }
    }
}

/// Why a thread waited.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cause {
    pub kind: WaitKind,
    /// A lock's symbol or address, a file, a pipe or a socket.
    pub object: Option<Text>,
}

/// What a sample of the `wait` event has besides its duration.
///
/// Short waits at one place share a sample, and a long wait is spread over several.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Wait {
    pub cause: CauseId,
    /// How many waits begin in this sample.
    pub count: u32,
    /// The longest of its waits, from that wait's beginning.
    pub longest: u64,
}

/// Stands in for a stack that couldn't be had. Its position here is its address in the module `[no stack]`.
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
}

impl Placeholder {
    pub const ALL: [Self; 6] =
        [Self::TooShort, Self::Forbidden, Self::NeverSampled, Self::SkippedCaller, Self::Unsampled, Self::Exiting];

    pub fn name(self) -> &'static str {
        match self {
            Self::TooShort => "[wait too short to catch]",
            Self::Forbidden => "[not allowed to read the stack]",
            Self::NeverSampled => "[ran too briefly to sample]",
            Self::Unsampled => "[ran without samples]",
            Self::Exiting => "[exiting]",
            Self::SkippedCaller => "[caller skipped by frame pointers]",
        }
    }
}
