//! What a recording says about the time that threads spend off a CPU.

use super::{CauseId, StackId, ThreadId};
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

    /// Whether another thread can be the cause.
    pub fn may_have_culprit(self) -> bool {
        !matches!(self, Self::Sleep | Self::Preempted)
    }
}

/// Why a thread waited.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Cause {
    pub kind: WaitKind,
    /// A lock's symbol or address, a file, a pipe or a socket.
    pub object: Option<Text>,
}

impl Cause {
    /// The object of a wait for a CPU that a cgroup imposed.
    pub const QUOTA: &str = "cgroup CPU quota";
    /// What that of a join starts with.
    pub const THREAD: &str = "thread ";
}

/// What a sample of the `wait` event has besides its duration.
///
/// Short waits at one place share a sample. A long wait has one for each thread that it is blamed
/// on in turn, and in each segment that it lasts through.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Wait {
    pub cause: CauseId,
    /// How many waits begin in this sample.
    pub count: u32,
    /// The longest of its waits, from that wait's beginning.
    pub longest: u64,
    /// When that was.
    pub began: u64,
    pub blame: Option<Blame>,
}

/// Who made a thread wait.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Blame {
    pub thread: ThreadId,
    /// It only follows from which threads were running when the wait ended.
    pub is_inferred: bool,
    /// For a short wait, which the recorder has followed to the end of its chain. Otherwise the
    /// thread's own samples of that time tell.
    pub doing: Option<Doing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Doing {
    pub stack: StackId,
    /// `None` for running.
    pub cause: Option<CauseId>,
}
