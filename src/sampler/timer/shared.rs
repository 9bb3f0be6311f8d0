//! What the tracer shares with the thread that drains.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::eventfd::{EfdFlags, EventFd};

use super::family::Family;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Waiting,
    Ticking,
    Over,
}

pub struct Shared {
    family: Mutex<Family>,
    phase: AtomicU8,
    /// It rings when the inputs want fetching.
    pub bell: EventFd,
}

impl Shared {
    pub fn new(family: Family) -> nix::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self { family: Mutex::new(family), phase: AtomicU8::new(Phase::Waiting as u8), bell })
    }

    pub fn family(&self) -> MutexGuard<'_, Family> {
        self.family.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn phase(&self) -> Phase {
        [Phase::Waiting, Phase::Ticking, Phase::Over][usize::from(self.phase.load(Relaxed))]
    }

    /// Says whether that is a change.
    pub fn advance(&self, phase: Phase) -> bool {
        self.phase.fetch_max(phase as u8, Relaxed) < phase as u8
    }
}
