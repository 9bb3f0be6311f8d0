//! Samples: what every view sums.

use super::{CauseId, StackId, ThreadId, Wait};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    /// Nanoseconds since the run started.
    pub time: u64,
    /// The sample's period, in its event's unit.
    pub weight: u64,
    pub thread: ThreadId,
    pub stack: StackId,
    pub cpu: u32,
    pub event: u16,
    pub wait: Option<Wait>,
}

impl Sample {
    pub fn cause(&self) -> Option<CauseId> {
        self.wait.map(|wait| wait.cause)
    }
}
