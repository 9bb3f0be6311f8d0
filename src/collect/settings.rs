//! What the collector is told before it starts.

use crate::pattern::Pattern;
use crate::profile::Run;

/// A segment is closed when its ids and its evidence for recovery take this much memory.
pub(super) const SEGMENT_SIZE: usize = 32 << 20;

#[derive(Clone)]
pub struct Settings {
    pub run: Run,
    /// The start of the run, on the records' clock.
    pub origin: u64,
    /// Keep only these processes, if there are any.
    pub processes: Vec<Pattern>,
    /// The same for threads.
    pub threads: Vec<i32>,
    /// Leave out what processes were started with, and the titles that they take.
    pub without_commands: bool,
    /// The parent of a launched command.
    pub launcher: Option<i32>,
    pub buffer_size: u64,
    /// Of the first event.
    pub max_samples: Option<u64>,
    pub max_size: Option<u64>,
    /// The running time that one sample stands for, if a thread can also run where it gets none.
    pub sample_reach: Option<u64>,
    pub segment_size: usize,
}

impl Default for Settings {
    fn default() -> Self {
        // Tests set this, to get many segments from a short run.
        let segment_size = std::env::var("SAMPLER_SEGMENT_SIZE")
            .ok()
            .and_then(|size| size.parse().ok());
        Self {
            run: Run::default(),
            origin: 0,
            processes: Vec::new(),
            threads: Vec::new(),
            without_commands: false,
            launcher: None,
            buffer_size: 1 << 20,
            max_samples: None,
            max_size: None,
            sample_reach: None,
            segment_size: segment_size.unwrap_or(SEGMENT_SIZE),
        }
    }
}

impl Settings {
    /// In nanoseconds since 1970. `None` for the time 0 of what happened before the recording.
    pub(super) fn calendar_time(&self, time: u64) -> Option<i64> {
        (time != 0).then(|| {
            self.run
                .started
                .wrapping_add(time)
                .wrapping_sub(self.origin) as i64
        })
    }
}
