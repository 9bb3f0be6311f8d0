//! Lets one thread of a process at a time look for the memory and make it. `sampler.h` follows the
//! same rules.

use std::ffi::c_int;
use std::fs::File;
use std::io::{Error, ErrorKind};
use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use crate::memory::{self, flock};

/// A `sigset_t`, which has this size in glibc and in musl.
type SignalSet = [u64; 16];

extern "C" {
    fn pthread_sigmask(how: c_int, set: *const SignalSet, old: *mut SignalSet) -> c_int;
}

/// Keeps signal handlers off this thread. One that marks would wait for the thread that it has
/// interrupted.
pub struct BlockedSignals(SignalSet);

impl BlockedSignals {
    pub fn new() -> Option<Self> {
        const BLOCK: c_int = 0;
        /// Blocking ILL, TRAP, BUS, FPE, SEGV or SYS makes them fatal.
        const FAULTS: u64 = 0x4000_04d8;
        let (mut signals, mut before) = ([0; 16], [0; 16]);
        signals[0] = !FAULTS;
        // SAFETY: both pointers are to whole sets.
        (unsafe { pthread_sigmask(BLOCK, &signals, &mut before) } == 0).then(|| Self(before))
    }
}

impl Drop for BlockedSignals {
    fn drop(&mut self) {
        const SET: c_int = 2;
        // SAFETY: the call reads one whole set.
        unsafe { pthread_sigmask(SET, &self.0, null_mut()) };
    }
}

/// Libraries share no variable, so they take turns by a lock on the process's list of mappings. A
/// fork has another list.
pub struct LockedMaps(pub File);

impl LockedMaps {
    /// From the time `give_up` on, it goes without the lock.
    pub fn open(give_up: u64) -> Option<Self> {
        const EXCLUSIVE_AT_ONCE: c_int = 6;
        let maps = File::open("/proc/self/maps").ok()?;
        // SAFETY: the call takes plain numbers.
        while unsafe { flock(maps.as_raw_fd(), EXCLUSIVE_AT_ONCE) } != 0
            && Error::last_os_error().kind() == ErrorKind::WouldBlock
            && memory::now() < give_up
        {
            memory::pause();
        }
        Some(Self(maps))
    }
}

impl Drop for LockedMaps {
    /// Closing isn't enough if a fork has copied the descriptor.
    fn drop(&mut self) {
        const UNLOCK: c_int = 8;
        // SAFETY: the call takes plain numbers.
        unsafe { flock(self.0.as_raw_fd(), UNLOCK) };
    }
}
