//! What a recording says about the time that threads spend off a CPU.

use super::CauseId;
use crate::text::Text;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WaitKind {
    Sleep,
    Io,
    Lock,
    Child,
    /// Ready to run, but without a CPU.
    Preempted,
    #[default]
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
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Cause {
    pub kind: WaitKind,
    /// A lock's symbol or address, a file, a pipe or a socket.
    pub object: Option<Text>,
}

/// What a sample of the `wait` event has besides its duration.
///
/// Short waits at one place share a sample. A long wait has one in each segment that it lasts
/// through.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Wait {
    pub cause: CauseId,
    /// How many waits begin in this sample.
    pub count: u32,
    /// The longest of its waits, from that wait's beginning.
    pub longest: u64,
}
