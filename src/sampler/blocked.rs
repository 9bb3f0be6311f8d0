//! Finds out what a blocked thread is waiting for, and copies its stack, without stopping or waking
//! it.

use std::fs;
use std::io::ErrorKind;

use nix::errno::Errno;
use nix::libc;

use super::proc::{self, KernelEntry, SystemCall};
use crate::address::RuntimeAddress;
use crate::cursor::Cursor;
use crate::machine;
use crate::records::{Awaited, Blocked, File, Futex, Timeout};
use crate::text::{Text, os_text};

const MOST_STACK: usize = 256 << 10;

/// A wait for more files than this doesn't name the rest.
const MOST_FILES: usize = 3;

/// `None` if the thread is running, or gone.
pub fn look(pid: i32, tid: i32, buffer: &mut Vec<u8>) -> Option<Blocked> {
    let entry = match KernelEntry::read(format_args!("{pid}/task/{tid}")) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => {
            return Some(Blocked::Forbidden);
        }
        outcome => outcome.ok()??,
    };
    let (KernelEntry::Call(SystemCall { sp, pc, .. }) | KernelEntry::Other { sp, pc }) = entry;
    let (sp, pc) = (RuntimeAddress(sp), RuntimeAddress(pc));
    let mut timeout = Timeout::Never;
    let awaited = match entry {
        // A 32-bit process has other numbers for its calls.
        _ if (sp.0 | pc.0) >> 32 == 0 => Awaited::Other(None),
        KernelEntry::Call(call) => {
            timeout = timeout_of(tid, call);
            classify(tid, call)
        }
        KernelEntry::Other { .. } if is_stopped(tid) => Awaited::Other(Some("stopped".into())),
        KernelEntry::Other { .. } => Awaited::Io(Some("page fault".into())),
    };
    match proc::read_memory(tid, sp, MOST_STACK, buffer) {
        Err(Errno::EPERM) => Some(Blocked::Forbidden),
        stack => Some(Blocked::At {
            sp,
            pc,
            stack: stack.unwrap_or_default().to_vec(),
            awaited,
            timeout,
        }),
    }
}

fn read<const N: usize>(tid: i32, address: u64) -> Option<[u8; N]> {
    let mut buffer = Vec::new();
    let bytes = proc::read_memory(tid, RuntimeAddress(address), N, &mut buffer).ok()?;
    bytes.first_chunk().copied()
}

/// The thread that glibc's `pthread_mutex_t` names, if there is a locked one at `address`: it
/// begins with the futex, a count, the owner and a number of users. A robust one has its owner in
/// the futex.
pub fn holder_of(tid: i32, address: RuntimeAddress) -> Option<i32> {
    let bytes = read::<16>(tid, address.0)?;
    let [word, count, owner, users] =
        [0, 1, 2, 3].map(|at| u32::from_ne_bytes(bytes.as_chunks().0[at]));
    let is_locked = matches!(word, 1 | 2) || word & libc::FUTEX_TID_MASK == owner;
    let is_mutex =
        count < 1 << 16 && (1..1 << 16).contains(&users) && (1..=1 << 22).contains(&owner);
    (is_locked && is_mutex).then_some(owner as i32)
}

fn futex(tid: i32, [address, operation, value, timeout, ..]: [u64; 6]) -> Futex {
    // glibc's condition variable, known by this clock, takes turns between two adjacent futexes.
    let has_twin = operation as i32 & libc::FUTEX_CLOCK_REALTIME != 0;
    let (address, value) = (
        RuntimeAddress(if has_twin { address & !7 } else { address }),
        value as u32,
    );
    // Rust's mutex waits for a 2 as well, but with a bit set, and keeps its data where the owner
    // is.
    let may_be_mutex = match operation as i32 & libc::FUTEX_CMD_MASK {
        libc::FUTEX_WAIT => value == 2 || value & libc::FUTEX_WAITERS != 0,
        libc::FUTEX_WAIT_BITSET => timeout != 0 && value == 2,
        command => command == libc::FUTEX_LOCK_PI,
    };
    Futex {
        address,
        is_shared: operation as i32 & libc::FUTEX_PRIVATE_FLAG == 0,
        value,
        holder: may_be_mutex.then(|| holder_of(tid, address)).flatten(),
    }
}

/// One that can't be read could end the wait at any time.
fn timeout_of(
    tid: i32,
    SystemCall {
        number, arguments, ..
    }: SystemCall,
) -> Timeout {
    let time = |address, unit: u64| {
        let mut fields = read::<16>(tid, address)
            .map(|bytes| [0, 1].map(|at| u64::from_ne_bytes(bytes.as_chunks().0[at])))
            .into_iter();
        fields.next().map_or(0, |[seconds, rest]| {
            seconds
                .saturating_mul(1_000_000_000)
                .saturating_add(rest.saturating_mul(unit))
        })
    };
    let after = |address, unit| {
        if address == 0 {
            Timeout::Never
        } else {
            Timeout::After(time(address, unit))
        }
    };
    let milliseconds = |count: u64| {
        u64::try_from(count as i32)
            .map_or(Timeout::Never, |count| Timeout::After(count * 1_000_000))
    };
    let [_, second, third, fourth, fifth, _] = arguments;
    match number {
        libc::SYS_futex
            if fourth == 0 || second as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT =>
        {
            after(fourth, 1)
        }
        libc::SYS_futex if second as i32 & libc::FUTEX_CLOCK_REALTIME != 0 => {
            let ahead = machine::calendar_now().saturating_sub(machine::monotonic_now());
            Timeout::At(time(fourth, 1).saturating_sub(ahead))
        }
        libc::SYS_futex => {
            Timeout::At(time(fourth, 1).saturating_add_signed(-machine::clock_offset(tid)))
        }
        libc::SYS_ppoll => after(third, 1),
        libc::SYS_pselect6 => after(fifth, 1),
        libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => after(fourth, 1),
        libc::SYS_epoll_pwait => milliseconds(fourth),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_epoll_wait => milliseconds(fourth),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_poll => milliseconds(third),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_select => after(fifth, 1000),
        libc::SYS_restart_syscall | libc::SYS_futex_waitv => Timeout::After(0),
        _ => Timeout::Never,
    }
}

fn is_stopped(tid: i32) -> bool {
    proc::status_field(tid, "State").is_some_and(|state| state.starts_with(['T', 't']))
}

/// A call that goes on after a stop has lost its number, but not its arguments. A sleep begins with
/// the small number of its clock. Otherwise where the kernel sleeps tells the kind, though not for
/// a thread that has only just blocked.
fn restarted(tid: i32, first_argument: u64) -> Option<libc::c_long> {
    if first_argument < 16 {
        return Some(libc::SYS_clock_nanosleep);
    }
    let place = fs::read_to_string(format!("/proc/{tid}/wchan")).ok()?;
    let kinds = [
        ("nanosleep", libc::SYS_nanosleep),
        ("futex", libc::SYS_futex),
        ("poll", libc::SYS_ppoll),
    ];
    kinds
        .into_iter()
        .find(|(part, _)| place.contains(part))
        .map(|(_, number)| number)
}

fn classify(
    tid: i32,
    SystemCall {
        number, arguments, ..
    }: SystemCall,
) -> Awaited {
    let [first, second, third, ..] = arguments;
    use libc::*;
    let number = (number == SYS_restart_syscall)
        .then(|| restarted(tid, first))
        .flatten()
        .unwrap_or(number);
    let file = |descriptor: i32| {
        fs::read_link(format!("/proc/{tid}/fd/{descriptor}"))
            .ok()
            .map(os_text)
    };
    let read = |address, length| {
        proc::read_memory(tid, RuntimeAddress(address), length, &mut Vec::new())
            .map_or(Vec::new(), <[u8]>::to_vec)
    };
    let any_of = |descriptors: Vec<i32>| {
        let named = descriptors.iter().take(MOST_FILES);
        let files = named.map(|&descriptor| {
            Some(File {
                descriptor,
                link: file(descriptor)?,
            })
        });
        match files.collect::<Option<Vec<_>>>() {
            _ if descriptors.is_empty() => Awaited::Time,
            Some(files) => Awaited::Files {
                files,
                has_more: descriptors.len() > MOST_FILES,
            },
            None => Awaited::Io(None),
        }
    };
    let polled = || {
        let entries = read(first, 8 * (second as u32 as usize).min(128));
        let descriptors = entries
            .chunks(8)
            .filter_map(|entry| Some(i32::from_ne_bytes(*entry.first_chunk()?)));
        any_of(descriptors.filter(|&descriptor| descriptor >= 0).collect())
    };
    let selected = || {
        let count = (first as u32 as usize).min(FD_SETSIZE);
        let sets = [second, third].map(|set| read(set, count.div_ceil(8)));
        let is_in = |at: &usize| {
            sets.iter().any(|set| {
                set.get(at / 8)
                    .is_some_and(|byte| byte >> (at % 8) & 1 == 1)
            })
        };
        any_of((0..count).filter(is_in).map(|at| at as i32).collect())
    };
    let path = |address| Awaited::Io(Some(Cursor(&read(address, 512)).c_string().into()));
    let child = |pid: u64| Awaited::Child(Some(pid as i32).filter(|&pid| pid > 0));
    #[expect(non_upper_case_globals, reason = "these are libc's names")]
    match number {
        SYS_nanosleep | SYS_clock_nanosleep => Awaited::Time,
        SYS_futex => Awaited::Futex(futex(tid, arguments)),
        SYS_flock | SYS_fcntl => Awaited::Lock(file(first as i32)),
        SYS_semop | SYS_semtimedop | SYS_futex_waitv => Awaited::Lock(None),
        SYS_wait4 => child(first),
        SYS_waitid => child(if first == u64::from(P_PID) { second } else { 0 }),
        SYS_clone | SYS_clone3 => Awaited::Child(None),
        SYS_ppoll => polled(),
        SYS_pselect6 => selected(),
        SYS_read | SYS_write | SYS_readv | SYS_writev | SYS_pread64 | SYS_pwrite64 | SYS_preadv
        | SYS_pwritev | SYS_preadv2 | SYS_pwritev2 | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg
        | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_accept | SYS_accept4 | SYS_connect
        | SYS_fsync | SYS_fdatasync | SYS_syncfs | SYS_splice | SYS_copy_file_range | SYS_ioctl
        | SYS_getdents64 | SYS_ftruncate | SYS_fallocate | SYS_epoll_pwait | SYS_epoll_pwait2
        | SYS_io_uring_enter => any_of(vec![first as i32]),
        SYS_openat | SYS_newfstatat | SYS_statx | SYS_unlinkat | SYS_renameat2 | SYS_mkdirat => {
            path(second)
        }
        SYS_close | SYS_sync | SYS_msync | SYS_io_getevents | SYS_msgrcv | SYS_msgsnd
        | SYS_mq_timedreceive | SYS_mq_timedsend => Awaited::Io(None),
        SYS_rt_sigsuspend | SYS_rt_sigtimedwait => Awaited::Other(Some("a signal".into())),
        #[cfg(target_arch = "x86_64")]
        SYS_poll => polled(),
        #[cfg(target_arch = "x86_64")]
        SYS_select => selected(),
        #[cfg(target_arch = "x86_64")]
        SYS_epoll_wait | SYS_sendfile => any_of(vec![first as i32]),
        #[cfg(target_arch = "x86_64")]
        SYS_open | SYS_stat | SYS_rename | SYS_unlink => path(first),
        #[cfg(target_arch = "x86_64")]
        SYS_vfork => Awaited::Child(None),
        #[cfg(target_arch = "x86_64")]
        SYS_pause => Awaited::Other(Some("a signal".into())),
        _ => Awaited::Other(Some(Text::from(format!("system call {number}")))),
    }
}
