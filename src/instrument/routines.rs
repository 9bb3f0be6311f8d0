//! The machine code of the `.s` files, and the offsets that both sides have to agree on.
#![allow(unsafe_code)]
#![cfg_attr(
    not(target_arch = "x86_64"),
    allow(dead_code, reason = "only the assembly uses some of these")
)]

#[cfg(target_arch = "x86_64")]
use super::{origins, table};
use crate::cursor::Cursor;

/// The header of a module's stubs. It starts with the pointers of `Header`.
const AGENT_POINTER: u32 = 8;
pub(super) const LEAVE_POINTER: u32 = 16;
const NEXT_STUBS: u32 = 24;
/// Where the tables of `origins.rs` start and end. The code ends at the first.
pub(super) const STEPS: u32 = 32;
pub(super) const LEADS: u32 = 36;
pub(super) const LEADS_END: u32 = 40;
/// The distance to the address that those tables count from, and how far from there leads go.
pub(super) const BASE: u32 = 44;
pub(super) const LEADS_SPAN: u32 = 48;
/// The distance to the module's trampoline for signals.
pub(super) const RESTORER: u32 = 52;

/// What a stub can call, by its offset in the stubs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Routine {
    /// Counts without assuming that there is a return address.
    CountChecked = 80,
    Count = 160,
    Loading = 576,
    /// Before a system call that may start a program or install a seccomp filter.
    Calling = 640,
    /// Before and after `rt_sigaction`.
    Wrapping = 1088,
    Unwrapping = 1344,
}

/// A stub's step over the red zone and its call.
pub(super) const ROUTINE_CALL_SIZE: u32 = 10;

/// The agent starts with a `sockaddr_un` and the recorder's uid. Hooks call what follows.
pub const SOCKET_NAME_SIZE: usize = 28;
const TALK: usize = SOCKET_NAME_SIZE + 4;
/// Offsets in the agent's page, for `signals.s`.
const SIGNALS: usize = 512;
const THUNKS: usize = SIGNALS + 8;
const LEAVE: u64 = 3072;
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
    /// It is about to limit its own system calls.
    Confining,
}

impl Reason {
    pub const ALL: [Self; 4] = [
        Self::Starting,
        Self::Loading,
        Self::Executing,
        Self::Confining,
    ];
}

/// The addresses that differ between processes.
pub struct Header {
    /// The process's own memory.
    pub home: u64,
    pub agent: u64,
    /// The stubs that were mapped before these, or 0.
    pub next: u64,
}

impl Header {
    pub fn words(&self) -> [u64; 4] {
        let leave = self.agent.wrapping_add(LEAVE);
        [self.home, self.agent, leave, self.next]
    }
}

const SIZE: usize = 6144;
const STEPS_SIZE: usize = 512;

#[cfg(target_arch = "x86_64")]
std::arch::global_asm!(
    include_str!("routines.s"),
    include_str!("agent.s"),
    include_str!("signals.s"),
    size = const SIZE,
    steps_size = const STEPS_SIZE,
    agent_pointer = const AGENT_POINTER,
    next_stubs = const NEXT_STUBS,
    steps = const STEPS,
    leads = const LEADS,
    leads_end = const LEADS_END,
    base = const BASE,
    leads_span = const LEADS_SPAN,
    restorer = const RESTORER,
    count_checked_at = const Routine::CountChecked as u32,
    count_at = const Routine::Count as u32,
    loading_at = const Routine::Loading as u32,
    calling_at = const Routine::Calling as u32,
    wrapping_at = const Routine::Wrapping as u32,
    unwrapping_at = const Routine::Unwrapping as u32,
    routine_call_size = const ROUTINE_CALL_SIZE,
    socket_name_size = const SOCKET_NAME_SIZE,
    talk_at = const TALK,
    signals_at = const SIGNALS,
    thunks_at = const THUNKS,
    leave_at = const LEAVE,
    message_size = const MESSAGE_SIZE,
    scratch = const SCRATCH,
    starting = const Reason::Starting as u8,
    loading = const Reason::Loading as u8,
    executing = const Reason::Executing as u8,
    confining = const Reason::Confining as u8,
    row_size = const origins::ROW_SIZE,
    exact = const origins::EXACT,
    saved_more = const origins::SAVED_MORE,
    flags_in_ax = const origins::FLAGS_IN_AX,
    rax_on_top = const origins::RAX_ON_TOP,
    saved = const origins::SAVED,
    returns = const origins::RETURNS,
    island = const origins::LeadKind::Island as u8,
    displaced = const origins::LeadKind::Displaced as u8,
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
    unheard = const table::UNHEARD,
    table_pointer = const table::TABLE_POINTER,
    table_size = const table::TABLE_SIZE,
    layout = const table::LAYOUT,
    forbidden = const table::FORBIDDEN,
    no_talking = const table::NO_TALKING,
    no_getpid = const table::NO_GETPID,
    first_stubs = const table::FIRST_STUBS,
    handlers = const table::HANDLERS,
    most_handlers = const table::MOST_HANDLERS,
    pid = const table::PID,
    talkers = const table::TALKERS,
    index = const table::INDEX,
    index_bits = const table::INDEX_BITS,
);

// SAFETY: the assembly defines these as read-only data, padded to their sizes.
#[cfg(target_arch = "x86_64")]
unsafe extern "C" {
    #[link_name = "sampler_routines"]
    safe static ROUTINES: [u8; SIZE];
    #[link_name = "sampler_steps"]
    safe static ROUTINES_STEPS: [u8; STEPS_SIZE];
}

/// `--calls` is refused here before anything asks.
#[cfg(not(target_arch = "x86_64"))]
static ROUTINES: [u8; SIZE] = [0; SIZE];
#[cfg(not(target_arch = "x86_64"))]
static ROUTINES_STEPS: [u8; STEPS_SIZE] = [0; STEPS_SIZE];

/// Each part is preceded by its length.
fn part(all: &'static [u8], index: usize) -> &'static [u8] {
    let mut rest = Cursor(all);
    std::iter::from_fn(|| rest.u32().and_then(|length| rest.take(length.into())))
        .nth(index)
        .unwrap_or_default()
}

/// The start of each module's stubs: an empty header, and the routines.
pub(super) fn preamble() -> Vec<u8> {
    let mut code = part(&ROUTINES, 0).to_vec();
    code.resize(code.len().max(Routine::CountChecked as usize), 0);
    code
}

/// The rows of `origins.rs` for those routines.
pub(super) fn preamble_steps() -> &'static [u8] {
    part(&ROUTINES_STEPS, 0)
}

/// `name` is that of an abstract socket.
pub fn agent(name: &[u8; SOCKET_NAME_SIZE - 3], recorder_uid: u32) -> Vec<u8> {
    [
        &[1, 0, 0],
        &name[..],
        &recorder_uid.to_le_bytes(),
        part(&ROUTINES, 1).get(TALK..).unwrap_or_default(),
    ]
    .concat()
}

pub fn bootstrap() -> &'static [u8] {
    part(&ROUTINES, 2)
}

/// What takes the place of the bootstrap's copy of `agent`, once the process has its own memory.
pub fn agent_page(agent: &[u8], home: u64) -> Vec<u8> {
    let signals = part(&ROUTINES, 3).get(THUNKS - SIGNALS..);
    [agent, &home.to_le_bytes(), signals.unwrap_or_default()].concat()
}
