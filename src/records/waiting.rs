//! What is found out about a thread that waits.

use crate::address::RuntimeAddress;
use crate::text::Text;

#[derive(Clone, Debug, PartialEq)]
pub enum Blocked {
    /// The system doesn't let us look.
    Forbidden,
    At {
        sp: RuntimeAddress,
        pc: RuntimeAddress,
        stack: Vec<u8>,
        awaited: Awaited,
        timeout: Timeout,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Awaited {
    Time,
    /// With the name of what it is about, if it has one.
    Io(Option<Text>),
    /// Any of these, and with `has_more` of others too.
    Files {
        files: Vec<File>,
        has_more: bool,
    },
    Futex(Futex),
    /// Another kind of lock, with the name of its file.
    Lock(Option<Text>),
    Child(Option<i32>),
    Other(Option<Text>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct File {
    pub descriptor: i32,
    /// What `/proc` calls it.
    pub link: Text,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Futex {
    pub address: RuntimeAddress,
    /// Other processes can wake it too.
    pub is_shared: bool,
    /// What the word held. For a join that is the thread's id.
    pub value: u32,
    /// The thread that holds it, if it looks like a mutex that says so.
    pub holder: Option<i32>,
}

/// When a wait ends by itself, in nanoseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Timeout {
    #[default]
    Never,
    After(u64),
    /// On the records' clock.
    At(u64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Clue {
    /// The stamp's thread was on the CPU that woke this one.
    Wakes { tid: i32, context: WakeContext },
    /// For how long the thread has waited for a CPU in its life, in nanoseconds.
    Queued(u64),
    /// The mutex that the thread waits for has passed to this one.
    Holder(i32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WakeContext {
    Task,
    /// That is where a packet to a local socket is delivered, on its sender's time.
    SoftInterrupt,
    Interrupt,
}
