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

/// A process's own memory: one page that a fork keeps, and then what it wipes.
pub const TABLE_POINTER: u64 = 0;
pub const TABLE_SIZE: u64 = 8;
pub const LAYOUT: u64 = 16;
pub const PID: u64 = 4096;
pub const INDEX: u64 = 8192;
pub(super) const INDEX_BITS: u32 = 18;
pub const HOME_SIZE: u64 = INDEX + (4 << INDEX_BITS) + 4096;

#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub return_address: RuntimeAddress,
    /// An address in the stub that counted.
    pub key: RuntimeAddress,
    pub count: u64,
    pub pid: i32,
    /// Which modules were where when the slot was made.
    pub layout: u32,
}

fn word(slot: &[u8; SLOT_SIZE], at: usize) -> u64 {
    Cursor(&slot[at..]).u64().unwrap_or(0)
}

/// The bytes of slots that follow the first, and how many calls were missed.
pub fn header(first: &[u8; SLOT_SIZE]) -> (u64, u64) {
    (word(first, USED), word(first, MISSED))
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
