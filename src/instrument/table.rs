//! The counters that a program shares with the recorder. `routines.s` writes them.
//!
//! The table is an array of slots that only grows. Each process finds its own through a private
//! index, which a fork wipes, so a child starts new slots. A pair may have several: threads use
//! different ones, to stay out of each other's way.
#![cfg_attr(
    not(target_arch = "x86_64"),
    allow(dead_code, reason = "only the assembly uses some of these")
)]

use crate::address::RuntimeAddress;
use crate::cursor::Cursor;

/// A cache line.
pub const SLOT_SIZE: usize = 64;
/// Slots are found by 32-bit offsets.
pub const LARGEST: u64 = 2 << 30;

/// The fields of a slot.
pub(super) const RETURN_ADDRESS: usize = 0;
pub(super) const KEY: usize = 8;
pub(super) const COUNT: usize = 16;
pub(super) const NEXT: usize = 24;
pub(super) const OWNER: usize = 28;
pub(super) const SLOT_LAYOUT: usize = 32;
/// The stack pointer that the slot was made with, and the calls that had the same.
pub(super) const STACK: usize = 40;
pub(super) const OWN_COUNT: usize = 48;
/// Those of the first slot, which matches nothing: the bytes of slots in use, and the calls that
/// found no room.
pub(super) const USED: usize = 40;
pub(super) const MISSED: usize = 48;
/// A bit for each reason that some process had to call the recorder, when it mustn't.
pub(super) const UNHEARD: usize = 56;

/// A process's own memory: one page that a fork keeps, and then what it wipes.
pub const TABLE_POINTER: u64 = 0;
pub const TABLE_SIZE: u64 = 8;
pub const LAYOUT: u64 = 16;
/// What a seccomp filter might kill the process for, of these two.
pub const FORBIDDEN: u64 = 24;
pub const NO_TALKING: u64 = 1;
pub const NO_GETPID: u64 = 2;
/// How many filters a thread can have that are known to be harmless.
pub const HARMLESS_FILTERS: u64 = 32;
/// The stubs that were mapped last.
pub const FIRST_STUBS: u64 = 40;
/// The signal handler that each thunk stands for.
pub(super) const HANDLERS: u64 = 2048;
pub(super) const MOST_HANDLERS: u64 = 128;
pub const PID: u64 = 4096;
/// How many threads are in the agent.
pub const TALKERS: u64 = PID + 8;
pub const INDEX: u64 = 8192;
pub(super) const INDEX_BITS: u32 = 18;
pub const HOME_SIZE: u64 = INDEX + (4 << INDEX_BITS) + 4096;

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub return_address: RuntimeAddress,
    /// An address in the stub that counted.
    pub key: RuntimeAddress,
    pub count: u64,
    /// Negative if the process couldn't ask for it.
    pub pid: i32,
    /// Which modules were where when the slot was made.
    pub layout: u32,
}

fn word(slot: &[u8; SLOT_SIZE], at: usize) -> u64 {
    Cursor(&slot[at..]).u64().unwrap_or(0)
}

#[derive(Default)]
pub struct Header {
    /// The bytes of the slots that follow.
    pub used: u64,
    /// The calls that found no room.
    pub missed: u64,
    pub unheard: u64,
}

pub fn header(first: &[u8; SLOT_SIZE]) -> Header {
    Header {
        used: word(first, USED),
        missed: word(first, MISSED),
        unheard: word(first, UNHEARD),
    }
}

pub fn slot(bytes: &[u8; SLOT_SIZE]) -> Slot {
    Slot {
        return_address: RuntimeAddress(word(bytes, RETURN_ADDRESS)),
        key: RuntimeAddress(word(bytes, KEY)),
        count: word(bytes, COUNT).saturating_add(word(bytes, OWN_COUNT)),
        pid: word(bytes, OWNER) as i32,
        layout: word(bytes, SLOT_LAYOUT) as u32,
    }
}
