//! What the collector needs of a kind of data.

use super::context::Context;
use super::segment::Segment;
use super::settings::Settings;
use crate::profile::{StackId, ThreadId};
use crate::records::{Input, Stamp};

/// Makes the analyses that a recording needs, on the thread that will run them.
pub type StartAnalyses = fn(&Settings) -> Vec<Box<dyn Analysis>>;

/// A sample, unwound once for all the analyses.
#[derive(Clone, Copy)]
pub struct Sampled {
    pub stamp: Stamp,
    pub thread: ThreadId,
    pub stack: StackId,
    pub event: u16,
    pub weight: u64,
}

/// Owns its state, and pushes the rows of its own streams to the context's segment.
///
/// Every id belongs to the segment that gave it out. Times are on the records' clock.
#[allow(unused_variables)]
pub trait Analysis {
    /// Any input but a sample. Tasks and mappings already reflect it.
    fn accept(&mut self, input: &Input<'_>, context: &mut Context) {}

    fn sampled(&mut self, sample: &Sampled, context: &mut Context) {}

    /// The thread is about to exit, or with `is_exec` to start another program.
    fn thread_ends(&mut self, stamp: Stamp, is_exec: bool, context: &mut Context) {}

    /// Comes at least once a second. What has been pushed by its end survives a kill.
    fn flush(&mut self, now: u64, context: &mut Context) {}

    /// Pushes whatever holds an id of this segment.
    fn close_segment(&mut self, now: u64, context: &mut Context) {}

    /// Forgets the ids of `previous`, or carries them over with [`Context::carry`].
    fn open_segment(&mut self, previous: &Segment, context: &mut Context) {}

    /// No more inputs will come.
    fn finish(&mut self, context: &mut Context) {}
}
