//! Keeps the agent and the stubs from system calls that a program's seccomp filter forbids.
//!
//! A hook calls us before the program installs a filter. Unless we read it and say otherwise, the
//! agent then marks everything as forbidden, and the process never calls again. It goes on counting
//! what is patched, which takes no system call.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nix::libc::{self, PROT_EXEC, PROT_READ, PROT_WRITE};

use super::agent::Agent;
use super::tables::Table;
use crate::address::RuntimeAddress;
use crate::instrument::table::{FORBIDDEN, HARMLESS_FILTERS, NO_GETPID, NO_TALKING, PID, TALKERS};
use crate::sampler::seccomp::{self, Call, Filter};

const fn known(value: i32) -> Option<u64> {
    Some(value as u64)
}

const GETPID: Call = Call::any(libc::SYS_getpid);
const SOCKET: [Option<u64>; 3] = [
    known(libc::AF_UNIX),
    known(libc::SOCK_SEQPACKET | libc::SOCK_CLOEXEC),
    known(0),
];
const PEER: [Option<u64>; 3] = [None, known(libc::SOL_SOCKET), known(libc::SO_PEERCRED)];
const CODE: [Option<u64>; 3] = [None, None, known(PROT_READ | PROT_EXEC)];
const DATA: [Option<u64>; 3] = [None, None, known(PROT_READ | PROT_WRITE)];
const WRITABLE_CODE: [Option<u64>; 3] = [None, None, known(PROT_READ | PROT_WRITE | PROT_EXEC)];
const RESERVED: [Option<u64>; 3] = [None, None, known(libc::PROT_NONE)];

/// All that the stubs, the bootstrap and the agent make, by themselves or at our request.
pub const OUR_CALLS: &[Call] = &[
    GETPID,
    Call::any(libc::SYS_gettid),
    Call::any(libc::SYS_rt_sigprocmask),
    Call::with(libc::SYS_socket, &SOCKET),
    Call::any(libc::SYS_connect),
    Call::with(libc::SYS_getsockopt, &PEER),
    Call::any(libc::SYS_sendto),
    Call::any(libc::SYS_recvmsg),
    Call::any(libc::SYS_read),
    Call::any(libc::SYS_pread64),
    Call::any(libc::SYS_close),
    Call::with(libc::SYS_mmap, &CODE),
    Call::with(libc::SYS_mmap, &DATA),
    Call::with(libc::SYS_mmap, &WRITABLE_CODE),
    Call::with(libc::SYS_mmap, &RESERVED),
    Call::with(libc::SYS_mprotect, &CODE),
    Call::with(libc::SYS_mprotect, &WRITABLE_CODE),
    Call::with(libc::SYS_madvise, &[None, None, known(libc::MADV_DONTNEED)]),
    Call::with(libc::SYS_madvise, &[None, None, known(libc::MADV_DONTDUMP)]),
    Call::with(
        libc::SYS_madvise,
        &[None, None, known(libc::MADV_WIPEONFORK)],
    ),
];

/// What our own side of a conversation adds to those.
pub const ANSWERING: &[Call] = &[
    Call::any(libc::SYS_sendmsg),
    Call::any(libc::SYS_setsockopt),
    Call::any(libc::SYS_shutdown),
    Call::any(libc::SYS_memfd_create),
];

pub const UNKNOWN_FILTER: &str =
    "it is under a seccomp filter that may forbid the system calls of counting";

/// What a hooked `seccomp` or `prctl` asks for.
enum Request {
    /// It only finds out what the kernel can do, or is bound to fail.
    Nothing,
    Filter {
        address: RuntimeAddress,
        is_for_all_threads: bool,
    },
    /// Strict mode, or that system calls raise SIGSYS.
    NoCalls,
}

impl Request {
    fn of(agent: &Agent) -> Self {
        let (is_seccomp, [first, second, third]) = (
            agent.hooked_call == libc::SYS_seccomp,
            agent.hooked_arguments,
        );
        let filter = |flags: u64| match third {
            0 => Self::Nothing,
            _ => Self::Filter {
                address: RuntimeAddress(third),
                is_for_all_threads: flags & libc::SECCOMP_FILTER_FLAG_TSYNC != 0,
            },
        };
        match first as u32 {
            libc::SECCOMP_SET_MODE_FILTER if is_seccomp => filter(second),
            _ if is_seccomp && second as u32 != 0 => Self::Nothing,
            _ if is_seccomp => Self::NoCalls,
            option if option as i32 == libc::PR_SET_SECCOMP && second == 2 => filter(0),
            _ if second == 0 => Self::Nothing,
            _ => Self::NoCalls,
        }
    }
}

/// How many filters the calling thread has, if they are all known. Generated code, for one, can
/// install a filter unseen, and it is only luck if the agent has got this far.
pub fn check(agent: &mut Agent, table: &Table) -> Result<u64> {
    let filters = seccomp::filters_of(agent.tid);
    if filters > agent.read_word(table.home + HARMLESS_FILTERS)? {
        agent.store(table.home + FORBIDDEN, &[NO_TALKING | NO_GETPID])?;
        bail!(UNKNOWN_FILTER);
    }
    Ok(filters)
}

/// Tells a thread that has `filters`, and is about to confine itself, what is forbidden then.
pub fn judge(agent: &mut Agent, table: &Table, filters: u64) -> Result<()> {
    let (filter, is_for_all_threads) = match Request::of(agent) {
        Request::Nothing => return Ok(agent.forbid(0)?),
        Request::NoCalls => (None, false),
        Request::Filter {
            address,
            is_for_all_threads,
        } => (Filter::read(agent.tid, address), is_for_all_threads),
    };
    let allows = |call: &Call| filter.as_ref().is_some_and(|filter| filter.allows(*call));
    if OUR_CALLS.iter().all(allows) {
        let harmless = agent.read_word(table.home + HARMLESS_FILTERS)?;
        agent.store(table.home + HARMLESS_FILTERS, &[harmless.max(filters + 1)])?;
        return Ok(agent.forbid(0)?);
    }
    let forbidden = NO_TALKING | if allows(&GETPID) { 0 } else { NO_GETPID };
    // A fork that has yet to count a call would have to ask.
    let own_pid = table.home + PID;
    if agent.read_word(own_pid)? == 0 {
        agent.store(own_pid, &[agent.pid as u64])?;
    }
    if is_for_all_threads {
        let before = agent.read_word(table.home + FORBIDDEN)?;
        agent.store(table.home + FORBIDDEN, &[before | forbidden])?;
        wait_for_other_talkers(agent, table);
    }
    Ok(agent.forbid(forbidden)?)
}

/// The count is never lowered for a vfork that was killed while it talked.
fn wait_for_other_talkers(agent: &Agent, table: &Table) {
    const PATIENCE: Duration = Duration::from_secs(10);
    let start = Instant::now();
    while agent
        .read_word(table.home + TALKERS)
        .is_ok_and(|talkers| talkers > 1)
        && start.elapsed() < PATIENCE
    {
        std::thread::sleep(Duration::from_millis(1));
    }
}
