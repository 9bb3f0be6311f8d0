//! What other threads may want to know while a recording is made.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::units::{counted, show_count, show_size};

#[derive(Default)]
pub struct Status {
    pub samples: AtomicU64,
    pub lost: AtomicU64,
    pub bytes: AtomicU64,
    pub is_paused: AtomicBool,
    /// A limit was reached, or the sink has failed.
    pub wants_stop: AtomicBool,
    /// About how many bytes are on their way to the sink.
    pub(super) in_flight: AtomicU64,
}

impl Status {
    pub fn describe(&self) -> String {
        let (samples, size) = (
            counted(self.samples.load(Relaxed), "sample"),
            show_size(self.bytes.load(Relaxed)),
        );
        match self.lost.load(Relaxed) {
            0 => format!("{samples}, {size}"),
            lost => format!("{samples}, {} lost, {size}", show_count(lost)),
        }
    }
}
