//! The threads that are being followed, and those that have just ended.

use std::ops::Range;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::busy::BusyRun;
use super::clock::{Activity, ThreadClock};
use super::history::{Culprit, History, Wake};
use super::suspects::Suspects;
use crate::address::RuntimeAddress;
use crate::profile::ThreadId;

const MOST_LOCKS: usize = 4;

/// By tid.
pub type Threads = FxHashMap<i32, Thread>;

#[derive(Default)]
pub struct Thread {
    pub pid: i32,
    pub ppid: i32,
    /// In this segment. That of the pid's latest program.
    pub id: Option<ThreadId>,
    /// Where it last ran.
    pub cpu: u32,
    pub clock: ThreadClock,
    pub history: History,
    /// Of the wait that it is in: its wake-up, and the holders of its mutex so far.
    pub wake: Option<Wake>,
    pub holders: SmallVec<[Culprit; 1]>,
    pub suspects: Suspects,
    /// The last few that it was found waiting for.
    pub locks: SmallVec<[RuntimeAddress; MOST_LOCKS]>,
    /// The start of the wait that the segment has as open.
    pub open: Option<u64>,
    /// For its running and preempted time, and for that after wake-ups, which is known later.
    pub busy: [BusyRun; 2],
    /// When it exited or made an exec.
    pub ended: Option<u64>,
    pub has_exited: bool,
    /// Its waits are of no interest.
    pub is_kernels: bool,
    /// When it was last on a CPU, if it is listed as active.
    pub active_at: Option<u64>,
}

impl Thread {
    pub fn uses(&mut self, lock: RuntimeAddress) {
        self.locks.retain(|known| *known != lock);
        self.locks.truncate(MOST_LOCKS - 1);
        self.locks.insert(0, lock);
    }

    pub fn ran_within(&self, stretch: &Range<u64>) -> bool {
        matches!(self.clock.present(), Some((Activity::Running, since)) if since <= stretch.end)
            || self.history.ran_within(stretch)
    }
}
