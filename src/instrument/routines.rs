//! The machine code of `routines.s`, and the offsets that both sides have to agree on.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use super::table;
use crate::cursor::Cursor;

/// Offsets in a module's stubs. The pointer to the process's own memory comes first.
pub const AGENT_POINTER: u32 = 8;
pub const COUNT_CHECKED: u32 = 16;
pub const COUNT: u32 = 96;

/// The agent starts with a `sockaddr_un` and the recorder's uid. Hooks call what follows.
pub const SOCKET_NAME_SIZE: usize = 28;
pub const CONNECT: u64 = SOCKET_NAME_SIZE as u64 + 4;
/// Each message in either direction. A request is a system call's number, its six arguments, and
/// room for its data.
pub const MESSAGE_SIZE: usize = 192;

/// The bootstrap starts this far before the program's entry, and finds the agent this far below the
/// stack pointer.
pub const BOOTSTRAP_LEAD: u64 = 2;
pub const SCRATCH: u64 = 2048;

/// Why the agent calls.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    Starting,
    Loading,
    Executing,
}

const SIZE: usize = 1280;

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    include_str!("routines.s"),
    size = const SIZE,
    count_at = const COUNT,
    socket_name_size = const SOCKET_NAME_SIZE,
    message_size = const MESSAGE_SIZE,
    scratch = const SCRATCH,
    starting = const Reason::Starting as u8,
    slot_size = const table::SLOT_SIZE,
    return_address = const table::RETURN_ADDRESS,
    key = const table::KEY,
    count = const table::COUNT,
    own_count = const table::OWN_COUNT,
    stack = const table::STACK,
    next = const table::NEXT,
    owner = const table::OWNER,
    slot_layout = const table::SLOT_LAYOUT,
    used = const table::USED,
    missed = const table::MISSED,
    table_pointer = const table::TABLE_POINTER,
    table_size = const table::TABLE_SIZE,
    layout = const table::LAYOUT,
    pid = const table::PID,
    index = const table::INDEX,
    index_bits = const table::INDEX_BITS,
);

// SAFETY: the assembly defines this as read-only data, padded to `SIZE`.
#[cfg(target_arch = "x86_64")]
unsafe extern "C" {
    #[link_name = "sampler_routines"]
    safe static ROUTINES: [u8; SIZE];
}

/// `--calls` is refused here before anything asks.
#[cfg(not(target_arch = "x86_64"))]
static ROUTINES: [u8; SIZE] = [0; SIZE];

fn routine(index: usize) -> &'static [u8] {
    let mut rest = Cursor(&ROUTINES);
    std::iter::from_fn(|| rest.u32().and_then(|length| rest.take(length.into())))
        .nth(index)
        .unwrap_or_default()
}

pub fn counting() -> &'static [u8] {
    routine(0)
}

/// `name` is that of an abstract socket.
pub fn agent(name: &[u8; SOCKET_NAME_SIZE - 3], recorder_uid: u32) -> Vec<u8> {
    [
        &[1, 0, 0],
        &name[..],
        &recorder_uid.to_le_bytes(),
        routine(1).get(CONNECT as usize..).unwrap_or_default(),
    ]
    .concat()
}

pub fn bootstrap() -> &'static [u8] {
    routine(2)
}
