//! Finds out what a blocked thread is waiting for, and copies its stack, without stopping or waking
//! it.

use std::fs;
use std::io::ErrorKind;

use nix::errno::Errno;
use nix::libc;

use super::proc::{self, KernelEntry, SystemCall};
use crate::address::RuntimeAddress;
use crate::cursor::Cursor;
use crate::records::{Awaited, Blocked};
use crate::text::{Text, os_text};

const MOST_STACK: usize = 256 << 10;
/// A wait for more files than this doesn't name them.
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
    let awaited = match entry {
        // A 32-bit process has other numbers for its calls.
        _ if (sp.0 | pc.0) >> 32 == 0 => Awaited::Other(None),
        KernelEntry::Call(call) => classify(tid, call),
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
        }),
    }
}

fn is_stopped(tid: i32) -> bool {
    proc::status_field(tid, "State").is_some_and(|state| state.starts_with(['T', 't']))
}

/// A call that goes on after a stop has lost its number, but not its arguments. Where the kernel
/// sleeps tells its kind.
fn restarted(tid: i32) -> Option<libc::c_long> {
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
        number,
        arguments: [first, second, third, ..],
        ..
    }: SystemCall,
) -> Awaited {
    use libc::*;
    let number = (number == SYS_restart_syscall)
        .then(|| restarted(tid))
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
    let any_of = |descriptors: Vec<i32>| match descriptors.len() {
        0 => Awaited::Time,
        1..=MOST_FILES => {
            let files = descriptors
                .into_iter()
                .map(|descriptor| Some(file(descriptor)?.bytes().to_vec()));
            Awaited::Io(
                files
                    .collect::<Option<Vec<_>>>()
                    .map(|files| files.join(&b", "[..]).into()),
            )
        }
        _ => Awaited::Io(Some("many descriptors".into())),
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
        SYS_futex => Awaited::Futex(RuntimeAddress(first)),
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
        | SYS_io_uring_enter => Awaited::Io(file(first as i32)),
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
        SYS_epoll_wait | SYS_sendfile => Awaited::Io(file(first as i32)),
        #[cfg(target_arch = "x86_64")]
        SYS_open | SYS_stat | SYS_rename | SYS_unlink => path(first),
        #[cfg(target_arch = "x86_64")]
        SYS_vfork => Awaited::Child(None),
        #[cfg(target_arch = "x86_64")]
        SYS_pause => Awaited::Other(Some("a signal".into())),
        _ => Awaited::Other(Some(Text::from(format!("system call {number}")))),
    }
}
