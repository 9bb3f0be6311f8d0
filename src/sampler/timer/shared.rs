//! What the tracer shares with the thread that drains.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::targets::Targets;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Waiting,
    Ticking,
    Over,
}

pub struct Shared {
    targets: Mutex<Targets>,
    phase: AtomicU8,
    /// It rings when the inputs want fetching.
    pub wakeup: EventFd,
}

impl Shared {
    pub fn new(targets: Targets) -> nix::Result<Self> {
        let wakeup = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self {
            targets: Mutex::new(targets),
            phase: AtomicU8::new(Phase::Waiting as u8),
            wakeup,
        })
    }

    pub fn targets(&self) -> MutexGuard<'_, Targets> {
        self.targets.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn phase(&self) -> Phase {
        [Phase::Waiting, Phase::Ticking, Phase::Over][usize::from(self.phase.load(Relaxed))]
    }

    /// Says whether that is a change.
    pub fn advance(&self, phase: Phase) -> bool {
        self.phase.fetch_max(phase as u8, Relaxed) < phase as u8
    }
}
