//! What is said when the records of context switches are lost.

use std::sync::Arc;

use crate::records::{Data, Input, Record, Stamp};

/// A lost switch doesn't say whose it was, so during a gap no thread's state is known.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SwitchLoss {
    GapOpens,
    GapCloses,
    /// The kernel only says how many with a later record.
    Count(u64),
}

impl SwitchLoss {
    pub fn record(self) -> Record<'static> {
        Record::Data(Data(Arc::new(self)))
    }

    pub fn at(self, time: u64) -> Input<'static> {
        Input {
            stamp: Stamp {
                time,
                ..Stamp::default()
            },
            record: self.record(),
        }
    }

    pub fn of(record: &Record<'_>) -> Option<Self> {
        match record {
            Record::Data(data) => data.0.downcast_ref().copied(),
            _ => None,
        }
    }
}
