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

/// Passes samples on a few at a time, while they are still in the cache.
pub struct SampleBuffer<'a> {
    samples: Vec<Sample>,
    visit: &'a mut dyn FnMut(&[Sample]),
}

impl<'a> SampleBuffer<'a> {
    const SIZE: usize = 256;

    pub(super) fn new(visit: &'a mut dyn FnMut(&[Sample])) -> Self {
        Self {
            samples: Vec::with_capacity(Self::SIZE),
            visit,
        }
    }

    #[inline]
    pub fn push(&mut self, sample: Sample) {
        self.samples.push(sample);
        if self.samples.len() == Self::SIZE {
            self.flush();
        }
    }

    pub(super) fn flush(&mut self) {
        (self.visit)(&self.samples);
        self.samples.clear();
    }
}
