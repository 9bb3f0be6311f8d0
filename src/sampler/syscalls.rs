//! Safe wrappers for `perf_event_open`, its ioctls, and the other calls that nix lacks.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, RawFd};

use nix::errno::Errno;
use nix::libc;
use perf_event_open_sys::bindings::{self as sys, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};

use crate::cursor::Cursor;

/// What tells a file from the earlier ones that had its inode, on the file systems that keep it.
pub fn inode_generation(file: &File) -> Option<u32> {
    let mut generation: libc::c_long = 0;
    // SAFETY: the request writes at most one `long` through the pointer.
    (unsafe { libc::ioctl(file.as_raw_fd(), libc::FS_IOC_GETVERSION, &mut generation) } == 0)
        .then_some(generation as u32)
}

/// Whether running the file would grant capabilities.
pub fn has_capabilities(path: &std::path::Path) -> bool {
    // SAFETY: both strings end in NUL, and with a size of 0 nothing is written.
    let ask = |path: &std::ffi::CStr| unsafe {
        libc::getxattr(
            path.as_ptr(),
            c"security.capability".as_ptr(),
            std::ptr::null_mut(),
            0,
        )
    };
    nix::NixPath::with_nix_path(path, ask).is_ok_and(|size| size > 0)
}

/// Whose work an event watches.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scope {
    /// A thread; 0 is the caller.
    Task(i32),
    Everyone,
    /// An open cgroup folder.
    Cgroup(RawFd),
}

/// Stands for the EINVAL with which the kernel refuses a member of a group.
pub const GROUP_MISFIT: Errno = Errno::ENOSPC;

/// An open event.
pub struct Counter(File);

#[derive(Clone, Copy, Default)]
pub struct Reading {
    pub value: u64,
    pub enabled: u64,
    pub running: u64,
    /// 0 unless the event has `PERF_FORMAT_LOST`.
    pub lost: u64,
}

impl Counter {
    pub fn open(attributes: perf_event_attr, scope: Scope, cpu: u32) -> Result<Self, Errno> {
        Self::open_in(None, attributes, scope, Some(cpu))
    }

    /// As a member of `leader`'s group. Without a CPU, it follows its task to any.
    pub fn open_in(
        leader: Option<&Self>,
        mut attributes: perf_event_attr,
        scope: Scope,
        cpu: Option<u32>,
    ) -> Result<Self, Errno> {
        attributes.size = size_of::<perf_event_attr>() as u32;
        let (pid, flags) = match scope {
            Scope::Task(tid) => (tid, 0),
            Scope::Everyone => (-1, 0),
            Scope::Cgroup(folder) => (folder, sys::PERF_FLAG_PID_CGROUP),
        };
        // SAFETY: `attributes` is a whole structure whose `size` says so, and the new descriptor is
        // ours alone.
        unsafe {
            let fd = perf_event_open(
                &mut attributes,
                pid,
                cpu.map_or(-1, |cpu| cpu as i32),
                leader.map_or(-1, |leader| leader.0.as_raw_fd()),
                (flags | sys::PERF_FLAG_FD_CLOEXEC).into(),
            );
            match Errno::result(fd) {
                Err(Errno::EINVAL) if leader.is_some() => Err(GROUP_MISFIT),
                outcome => outcome.map(|fd| Self(File::from_raw_fd(fd))),
            }
        }
    }

    /// Applies to the copies that children inherited, too.
    pub fn set_enabled(&self, enabled: bool) -> Result<(), Errno> {
        let fd = self.0.as_raw_fd();
        // SAFETY: both requests take a plain number.
        Errno::result(unsafe {
            if enabled {
                ioctls::ENABLE(fd, 0)
            } else {
                ioctls::DISABLE(fd, 0)
            }
        })
        .map(drop)
    }

    /// Sends this event's records to the ring that `owner` has mapped.
    pub fn write_to(&self, owner: &Self) -> Result<(), Errno> {
        // SAFETY: the request takes a descriptor as a plain number.
        Errno::result(unsafe { ioctls::SET_OUTPUT(self.0.as_raw_fd(), owner.0.as_raw_fd()) })
            .map(drop)
    }

    /// The id that this event's records carry.
    pub fn id(&self) -> Result<u64, Errno> {
        let mut id = 0;
        // SAFETY: the request writes one `u64` through the pointer.
        Errno::result(unsafe { ioctls::ID(self.0.as_raw_fd(), &mut id) }).map(|_| id)
    }

    /// For an event whose `read_format` has both times.
    pub fn read(&self) -> io::Result<Reading> {
        let mut bytes = [0; 32];
        let length = (&self.0).read(&mut bytes)?;
        let mut fields = Cursor(&bytes[..length]);
        let [value, enabled, running, lost] = [(); 4].map(|()| fields.u64().unwrap_or(0));
        Ok(Reading {
            value,
            enabled,
            running,
            lost,
        })
    }
}

impl AsFd for Counter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Asks that the calling thread run promptly when it wakes: by priority where that is allowed, and
/// otherwise by a short time slice, which Linux 6.12 and later grant to anyone.
pub fn wake_promptly() {
    // SAFETY: `getpriority` takes plain numbers, and `sched_setattr` reads a whole structure whose
    // `size` says so.
    unsafe {
        let nice = libc::getpriority(libc::PRIO_PROCESS, 0);
        for sched_nice in [nice.min(-10), nice] {
            let attributes = libc::sched_attr {
                size: size_of::<libc::sched_attr>() as u32,
                sched_policy: libc::SCHED_OTHER as u32,
                sched_flags: libc::SCHED_FLAG_RESET_ON_FORK as u64,
                sched_nice,
                sched_priority: 0,
                sched_runtime: 200_000,
                sched_deadline: 0,
                sched_period: 0,
            };
            if libc::sched_getscheduler(0) != libc::SCHED_OTHER
                || libc::syscall(libc::SYS_sched_setattr, 0, &attributes, 0) == 0
            {
                return;
            }
        }
    }
}

/// Hands the heap's free pages back to the system, which glibc otherwise keeps after a peak.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes a plain number, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// A child of any of our threads that has ended, and stays a zombie. nix's `waitid` fails when a
/// real-time signal killed it.
pub fn first_ended_child() -> Option<i32> {
    // SAFETY: the call fills in one `siginfo_t`, for which zeros are a valid value.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(
            libc::P_ALL,
            0,
            &mut info,
            libc::WEXITED | libc::WNOHANG | libc::WNOWAIT,
        );
        matches!(
            info.si_code,
            libc::CLD_EXITED | libc::CLD_KILLED | libc::CLD_DUMPED
        )
        .then(|| info.si_pid())
    }
}

/// Takes the status of a task that has ended. For one that we only trace, that passes it on to its
/// parent.
pub fn reap(tid: i32) -> bool {
    // SAFETY: without a pointer, the call writes nothing.
    unsafe { libc::waitpid(tid, std::ptr::null_mut(), libc::WNOHANG | libc::__WALL) > 0 }
}

/// Whether a link under `/proc` leads to a socket that keeps no boundaries between messages.
pub fn is_stream_socket(link: &std::path::Path) -> bool {
    socket_protocol(link).is_some_and(|name| name.starts_with("TCP") || name == "UNIX-STREAM")
}

/// As in `TCPv6`.
pub fn socket_protocol(link: &std::path::Path) -> Option<String> {
    let mut name = [0_u8; 32];
    // SAFETY: both strings end in NUL, and at most the buffer's size is written.
    let ask = |path: &std::ffi::CStr| unsafe {
        libc::getxattr(
            path.as_ptr(),
            c"system.sockprotoname".as_ptr(),
            name.as_mut_ptr().cast(),
            name.len(),
        )
    };
    nix::NixPath::with_nix_path(link, ask)
        .ok()
        .filter(|&length| length > 0)?;
    Some(String::from_utf8_lossy(Cursor(&name).c_string()).into_owned())
}

/// Mounts a file system where only the descriptor leads to it, and only for as long as that is
/// open. It takes CAP_SYS_ADMIN.
pub fn mount_privately(kind: &std::ffi::CStr) -> Option<File> {
    const CLOEXEC: libc::c_long = 1;
    const FSCONFIG_CMD_CREATE: libc::c_long = 6;
    // SAFETY: `kind` ends in NUL, the other arguments are plain numbers, and each new descriptor is
    // ours alone.
    unsafe {
        let own = |result: libc::c_long| (result >= 0).then(|| File::from_raw_fd(result as RawFd));
        let context = own(libc::syscall(libc::SYS_fsopen, kind.as_ptr(), CLOEXEC))?;
        let (number, none) = (libc::c_long::from(context.as_raw_fd()), 0 as libc::c_long);
        libc::syscall(
            libc::SYS_fsconfig,
            number,
            FSCONFIG_CMD_CREATE,
            none,
            none,
            none,
        );
        own(libc::syscall(libc::SYS_fsmount, number, CLOEXEC, none))
    }
}
