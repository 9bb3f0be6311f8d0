//! What a wait's object says about who can end it.

use crate::address::RuntimeAddress;
use crate::records::Timeout;

/// With more processes at the other end, there would hardly ever be only one to choose from.
const MOST_PEERS: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Wakers {
    pub circle: Circle,
    pub timeout: Timeout,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Circle {
    /// It can be something that isn't recorded, like a disk or another machine.
    #[default]
    Unknown,
    /// Only time.
    Nobody,
    /// A thread of one of these, or of a child that has its descriptors. The rest are 0.
    Processes([i32; MOST_PEERS]),
    /// A thread of the same process.
    Siblings,
    /// The same, for a lock that names no holder. Those that have waited for it too come first.
    Users(RuntimeAddress),
    /// A thread of any process that shares the memory.
    Anyone,
    /// The thread that is being joined.
    Thread(i32),
    /// By its end, or for `vfork` by its exec.
    Child(Option<i32>),
}

impl Circle {
    pub fn of_peers(mut pids: Vec<i32>) -> Self {
        pids.sort_unstable();
        pids.dedup();
        pids.resize(pids.len().max(MOST_PEERS), 0);
        pids.try_into().map_or(Self::Unknown, Self::Processes)
    }
}

impl Wakers {
    /// What holds for a wait that was missed, if it was at the same place as this one.
    pub fn of_another_wait(self) -> Self {
        let circle = match (self.circle, self.timeout) {
            (Circle::Thread(_), _) | (_, Timeout::At(_)) => Circle::Unknown,
            (Circle::Child(_), _) => Circle::Child(None),
            (circle, _) => circle,
        };
        Self { circle, ..self }
    }

    /// Whether a wait that began and ended at these times may have just run out.
    pub fn may_have_timed_out(self, began: u64, ended: u64) -> bool {
        /// A timer is set a moment before its thread leaves the CPU.
        const HEAD_START: u64 = 100_000;
        match self.timeout {
            Timeout::Never => false,
            Timeout::After(length) => {
                ended.saturating_add(HEAD_START) >= began.saturating_add(length)
            }
            Timeout::At(deadline) => ended.saturating_add(HEAD_START) >= deadline,
        }
    }
}
