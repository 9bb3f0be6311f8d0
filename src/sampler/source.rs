//! What a recording needs of an engine.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use crate::profile::{Count, Engine, Event};
use crate::records::{Input, Stamp};

pub type Accept<'a> = &'a mut dyn FnMut(Input<'_>);

/// Samples a target, and yields inputs in time order.
pub trait Source {
    /// These become readable when it wants draining.
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    /// How soon it wants draining in any case.
    fn tick(&self) -> Option<Duration> {
        None
    }

    /// What this tells of the threads' states comes with the next drain.
    fn set_sampling(&mut self, is_on: bool);

    /// A thread has shown up in another way, and has to be announced before the stamp's time.
    fn notice(&mut self, _thread: Stamp) {}

    /// Passes on what happened before `now`. Returns the time up to which nothing more will come.
    fn drain(&mut self, now: u64, accept: Accept<'_>) -> u64;

    /// Passes on all that is left, once sampling is off, and gives each sampled event's exact
    /// total.
    fn finish(self: Box<Self>, accept: Accept<'_>) -> Vec<Count>;
}

/// What an engine has settled on.
#[derive(Clone, Default)]
pub struct Setup {
    pub engine: Engine,
    pub events: Vec<Event>,
    /// Whether the system refused to let the kernel's own code be sampled.
    pub kernel_refused: bool,
    /// The running time that one sample stands for, if a thread can also run where it gets none.
    pub sample_reach: Option<u64>,
    /// Why this isn't the usual way to record, if the user didn't ask for it.
    pub fallback: Option<String>,
    /// What had to be changed or left out, for the user to hear.
    pub notes: Vec<String>,
}
