//! A stopped thread's registers, and the system call that they show it in.

#[cfg(target_arch = "aarch64")]
mod aarch64;
#[cfg(target_arch = "aarch64")]
mod descriptors;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use nix::libc::{self, c_long};

#[cfg(target_arch = "aarch64")]
pub use self::aarch64::Registers;
#[cfg(target_arch = "x86_64")]
pub use self::x86_64::Registers;

/// The results that have the kernel restart a call, from `linux/errno.h`. No program ever sees one.
const RESTARTS: [i64; 4] = [-512, -513, -514, -516];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    pub number: c_long,
    /// On aarch64 the result has taken the place of the first.
    pub arguments: [u64; 6],
    pub result: i64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Position {
    InProgram,
    /// In a call that the kernel will make again.
    Restarting,
    Returning(Call),
}

impl Position {
    pub fn is_interruption(result: i64) -> bool {
        result == -i64::from(libc::EINTR) || RESTARTS.contains(&result)
    }
}

/// What a call's first argument must have been, for it to end as it did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    Epoll,
    IoRing,
    Socket,
    Readable,
    /// Readable, and no terminal.
    ReadableInPages,
    Writable,
    /// Writable, and no regular file.
    WritableStream,
    Unknown,
}

impl Subject {
    /// For a call that failed with EINTR.
    pub fn of_interrupted(number: c_long) -> Self {
        use libc::*;
        #[expect(non_upper_case_globals, reason = "these are libc's names")]
        match number {
            SYS_epoll_pwait | SYS_epoll_pwait2 => Self::Epoll,
            SYS_io_uring_enter => Self::IoRing,
            // Only a socket with a timeout isn't restarted by the kernel.
            SYS_read | SYS_readv | SYS_write | SYS_writev | SYS_recvfrom | SYS_recvmsg
            | SYS_recvmmsg | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_accept | SYS_accept4
            | SYS_connect => Self::Socket,
            _ => Self::Unknown,
        }
    }
}

/// The kernel won't tell a call's first argument, and it could have been any of these.
pub struct Hidden {
    pub suspects: Vec<u64>,
}
