//! What a marked program and a recorder agree on. `docs/markers.md` describes it, and a test holds
//! `sampler.h` to it.
//!
//! This is public for the recorder alone. Programs that are already built have these numbers, so
//! none can change.

use std::ffi::CStr;
use std::mem::size_of;
#[cfg(target_has_atomic = "64")]
use std::sync::atomic::AtomicU64;

pub const MAGIC: u64 = u64::from_le_bytes(*b"SMPLMARK");
pub const VERSION: u32 = 1;
/// The memfd's name, which ends with the version.
pub const NAME: &CStr = c"sampler-markers-1";
/// How the memfd's path under `/proc` begins. The version follows.
pub const PATH_PREFIX: &str = "/memfd:sampler-markers-";
/// A thread takes this name for a moment, once its program has the memory.
pub const ANNOUNCEMENT: &CStr = c"sampler-markers";
/// The timer slack, one above the usual, that tells a launched program to wait for a recorder
/// before its first marker.
pub const TIMER_SLACK: u64 = 50_001;
/// Until a recorder answers, a ring takes markers for this many nanoseconds, in case one is on its
/// way.
pub const UNSEEN_TIME: u64 = 250_000_000;
/// The same, in bytes.
pub const UNSEEN_BYTES: u64 = 1 << 16;

pub const RINGS: usize = 1024;
pub const RING_SIZE: u64 = 1 << 20;
/// The largest page of any supported machine.
pub const PAGE: usize = 1 << 16;
pub const FIRST_RING: usize = 3 * PAGE;
/// A record runs on into the page after its ring instead of wrapping.
pub const STRIDE: usize = RING_SIZE as usize + PAGE;
pub const SIZE: usize = ring_offset(RINGS);
pub const LONGEST_TEXT: usize = 255;

/// Where a ring's bytes begin in the file.
pub const fn ring_offset(index: usize) -> usize {
    FIRST_RING + index * STRIDE
}

/// The start of the file.
#[cfg(target_has_atomic = "64")]
#[repr(C)]
pub struct Shared {
    pub header: Header,
    pub rings: [Ring; RINGS],
}

#[cfg(target_has_atomic = "64")]
#[derive(Default)]
#[repr(C)]
pub struct Header {
    pub magic: AtomicU64,
    pub version: AtomicU64,
    pub is_on: AtomicU64,
    /// A recorder has answered.
    pub is_seen: AtomicU64,
    /// The program switches its markers off after this time, which a recorder keeps moving.
    pub deadline: AtomicU64,
    pub rings_used: AtomicU64,
    /// The markers that no ring counts as dropped: their thread had none, or they interrupted
    /// another marker.
    pub dropped: AtomicU64,
    /// The recorder's pid.
    pub reader: AtomicU64,
    pub unused: [AtomicU64; 8],
}

#[cfg(target_has_atomic = "64")]
#[derive(Default)]
#[repr(C)]
pub struct Ring {
    /// An [`Owner`], or 0 while the ring is free.
    pub owner: AtomicU64,
    /// The bytes written so far.
    pub head: AtomicU64,
    pub dropped: AtomicU64,
    /// How many spans the markers of the current gap have ended.
    pub pops: AtomicU64,
    /// How many they have begun.
    pub pushes: AtomicU64,
    pub has_gap: AtomicU64,
    /// The owner is writing a marker.
    pub is_busy: AtomicU64,
    pub unused: AtomicU64,
    /// The bytes read so far. The recorder writes it, so it has a cache line of its own.
    pub tail: AtomicU64,
    pub more_unused: [AtomicU64; 7],
}

/// The page that follows a process's mapping of [`Shared`], at [`FIRST_RING`]. Its libraries share
/// it, and a fork wipes it.
#[cfg(target_has_atomic = "64")]
#[repr(C)]
pub struct Private {
    pub pid: AtomicU64,
    /// Where each ring's bytes are mapped, or 0.
    pub ring_addresses: [AtomicU64; RINGS],
}

#[cfg(target_has_atomic = "64")]
const _: () = assert!(size_of::<Shared>() <= FIRST_RING && size_of::<Private>() <= PAGE);

/// A thread, by the numbers that its program knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Owner {
    pub pid: i32,
    pub tid: i32,
}

impl Owner {
    pub fn to_word(self) -> u64 {
        (self.pid as u64) << 32 | u64::from(self.tid as u32)
    }

    /// `None` for a free ring's.
    pub fn from_word(word: u64) -> Option<Self> {
        (word != 0).then_some(Self {
            pid: (word >> 32) as i32,
            tid: word as i32,
        })
    }
}

/// The start of a record. Its two texts follow, padded together to whole words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordHeader {
    /// Nanoseconds on `CLOCK_MONOTONIC`.
    pub time: u64,
    /// A [`Kind`], or one that a later version added.
    pub kind: u16,
    pub first_length: u16,
    pub second_length: u16,
    pub number: u64,
}

impl RecordHeader {
    pub const SIZE: usize = size_of::<[u64; 3]>();

    #[inline]
    pub fn to_words(self) -> [u64; 3] {
        let lengths = u64::from(self.first_length) << 16 | u64::from(self.second_length) << 32;
        [self.time, u64::from(self.kind) | lengths, self.number]
    }

    #[inline]
    pub fn from_words([time, packed, number]: [u64; 3]) -> Self {
        let (first_length, second_length) = ((packed >> 16) as u16, (packed >> 32) as u16);
        Self {
            time,
            kind: packed as u16,
            first_length,
            second_length,
            number,
        }
    }

    /// Of the whole record.
    #[inline]
    pub fn record_size(self) -> usize {
        (Self::SIZE + usize::from(self.first_length) + usize::from(self.second_length))
            .next_multiple_of(8)
    }
}

/// The number of a [`Kind::Gap`] whose markers ended and began this many spans.
#[inline]
pub fn gap_number(ended: u64, begun: u64) -> u64 {
    ended << 32 | begun
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident = $number:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Kind {
            $($(#[$doc])* $name = $number,)*
        }

        impl Kind {
            /// `None` for one that a later version added.
            #[inline]
            pub fn from_number(number: u16) -> Option<Self> {
                match number {
                    $($number => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

kinds! {
    Begin = 1,
    End = 2,
    RequestBegin = 3,
    RequestEnd = 4,
    Field = 5,
    Fail = 6,
    Section = 7,
    Point = 8,
    Wait = 9,
    /// Markers were dropped. Its number is a [`gap_number`].
    Gap = 10,
    /// It only shows what a marker costs.
    Nothing = 11,
    /// From here on, the number is the id of a span that isn't tied to a thread. This has its
    /// parent's as the second text.
    Open = 12,
    Enter = 13,
    Exit = 14,
    Close = 15,
    /// The span is a request, with this id.
    Identify = 16,
}
