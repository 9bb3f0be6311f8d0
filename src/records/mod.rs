//! perf's records, as the kernel lays them out in `linux/perf_event.h`.

mod batch;
pub mod event_names;
mod fields;
mod marker;
mod parse;
mod waiting;

pub use batch::Batch;
pub use fields::{ByteOrder, Fields};
pub use marker::{MarkKind, Marker};
pub use parse::{HEADER_SIZE, Layout, event_id, record_size, record_time};
pub use waiting::{Awaited, Blocked, Clue, File, Futex, Timeout, WakeContext};

use std::any::Any;
use std::sync::Arc;

use perf_event_open_sys::bindings as sys;

use crate::address::{FileOffset, RuntimeAddress};
use crate::arch::Arch;
use crate::text::Text;

/// How far an input can lag behind the moment at which it is passed on, in nanoseconds.
pub const MOST_LAG: u64 = 100_000_000;

/// One thing that happened, and where and when.
#[derive(Clone, Debug, PartialEq)]
pub struct Input<'a> {
    pub stamp: Stamp,
    pub record: Record<'a>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Stamp {
    /// Nanoseconds on the recording's clock.
    pub time: u64,
    /// 0 is the idle task, and -1 a task so far into its exit that it has no pid.
    pub pid: i32,
    pub tid: i32,
    pub cpu: u32,
}

impl Stamp {
    /// The pid of all the tasks outside the recorder's pid namespace.
    pub const OUTSIDER: i32 = -2;
}

impl Input<'static> {
    pub fn caveat(text: impl Into<Text>) -> Self {
        Self {
            stamp: Stamp::default(),
            record: Record::Caveat(text.into()),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Record<'a> {
    Sample(Sample<'a>),
    /// A sample of a thread that couldn't be stopped.
    Stackless {
        event: u16,
        period: u64,
        reason: Stackless,
    },
    /// The thread exists, and nothing else is known of it.
    Seen,
    /// Something is missing from the recording, and every report should say so.
    Caveat(Text),
    Map(Box<Map>),
    /// The thread took a name, because it started a new program or because it asked to.
    Name {
        name: Text,
        exec: bool,
    },
    /// The process runs a program of this name, but nothing says whether it has just started to.
    Program(Text),
    /// The process's arguments as they are now, with a NUL after each but the last, and its parent
    /// if that is known.
    Command {
        arguments: Text,
        parent: Option<i32>,
    },
    /// Where the kernel or one of its modules was, and a function that it generated. Only imports
    /// need these.
    KernelMap(Box<Map>),
    KernelSymbol {
        start: RuntimeAddress,
        length: u32,
        name: Text,
    },
    /// The stamp's thread was created by this one.
    Fork {
        parent_pid: i32,
        parent_tid: i32,
    },
    Exit,
    LostSamples(u64),
    /// Records about mappings and tasks were dropped.
    LostTaskRecords(u64),
    Throttled,
    SwitchIn,
    SwitchOut {
        is_preempted: bool,
    },
    /// What the thread was found to be doing during the wait that it is in.
    Blocked(Box<Blocked>),
    Clue(Clue),
    /// Sampling was switched on or off, and with it the records of switches.
    Sampling(bool),
    Marker(Marker),
    LostMarkers(u64),
    MarkerProblem(Text),
    Data(Data),
}

/// What a source has to say to its own analysis, in a type that only those two know.
#[derive(Clone, Debug)]
pub struct Data(pub Arc<dyn Any + Send + Sync>);

impl PartialEq for Data {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stackless {
    Forbidden,
    Exiting,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample<'a> {
    /// The event's position in the recording's list.
    pub event: u16,
    pub period: u64,
    pub ip: RuntimeAddress,
    pub in_kernel: bool,
    /// `ip` is some instructions older than the other registers, the stack and the chain.
    pub is_precise: bool,
    /// The kernel's own walk, with context markers between its parts.
    pub chain: Words<'a>,
    /// One value for each bit of `register_mask`; empty for a kernel thread.
    pub registers: Words<'a>,
    pub register_mask: u64,
    /// That of the user code.
    pub arch: Arch,
    /// The user stack from the stack pointer up: only the part that the kernel filled.
    pub stack: &'a [u8],
    /// Whether the copy ended for lack of room, and not at memory that couldn't be read.
    pub stack_is_full: bool,
}

impl<'a> Sample<'a> {
    pub fn kernel_chain(&self) -> Words<'a> {
        self.chain.context(sys::PERF_CONTEXT_KERNEL)
    }

    /// The user program counter, then the return addresses that frame pointers led to.
    pub fn user_chain(&self) -> Words<'a> {
        self.chain.context(sys::PERF_CONTEXT_USER)
    }
}

const DELETED: &[u8] = b" (deleted)";

/// Executable memory was mapped.
#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    pub start: RuntimeAddress,
    pub length: u64,
    pub offset: FileOffset,
    pub path: Text,
    pub identity: FileIdentity,
    /// For a deleted file, the checksum of its first page, if the engine has taken one.
    pub head: Option<u32>,
}

impl Map {
    pub fn end(&self) -> RuntimeAddress {
        RuntimeAddress(self.start.0.saturating_add(self.length))
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.start < other.end() && other.start < self.end()
    }

    /// Whether no file is behind it, and no other process shares it.
    pub fn is_private(&self) -> bool {
        let path = self.path.bytes();
        path.starts_with(b"//anon") || !path.starts_with(b"/")
    }

    /// Whether no file is behind it, but one that the kernel has made up.
    pub fn is_anonymous(&self) -> bool {
        let mut shared = [&b"/dev/zero"[..], b"/anon_hugepage", b"/SYSV"].into_iter();
        self.is_private() || shared.any(|name| self.path.bytes().starts_with(name))
    }

    pub fn is_deleted(&self) -> bool {
        self.path.bytes().ends_with(DELETED)
    }

    /// Whether `/proc` may give its file this name. That can have the process's root before it.
    pub fn is_called(&self, name: &Text) -> bool {
        let name = name.bytes();
        let name = name.strip_suffix(DELETED).unwrap_or(name);
        name.ends_with(self.plain_path().bytes())
    }

    /// Its path, less what the kernel adds when the file has been unlinked.
    pub fn plain_path(&self) -> Text {
        self.path
            .bytes()
            .strip_suffix(DELETED)
            .unwrap_or(self.path.bytes())
            .into()
    }

    /// The number that follows `name`, if this is a memfd that is so named.
    pub fn numbered(&self, name: &str) -> Option<u32> {
        let rest = self
            .path
            .bytes()
            .strip_prefix(b"/memfd:")?
            .strip_prefix(name.as_bytes())?;
        str::from_utf8(rest).ok()?.split(' ').next()?.parse().ok()
    }
}

/// What the kernel told us about which file it was.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum FileIdentity {
    BuildId(Vec<u8>),
    Inode {
        device: (u32, u32),
        inode: u64,
        generation: u64,
    },
    Unknown,
}

/// 64-bit values that may be unaligned.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Words<'a>(pub &'a [[u8; 8]]);

impl<'a> Words<'a> {
    pub fn iter(self) -> impl DoubleEndedIterator<Item = u64> + ExactSizeIterator + 'a {
        self.0.iter().map(|word| u64::from_le_bytes(*word))
    }

    pub fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The entries between `marker` and the next marker.
    fn context(self, marker: u64) -> Self {
        let Some(at) = self.iter().position(|word| word == marker) else {
            return Self(&[]);
        };
        let rest = Self(&self.0[at + 1..]);
        let length = rest
            .iter()
            .take_while(|&word| word < sys::PERF_CONTEXT_MAX)
            .count();
        Self(&rest.0[..length])
    }
}
