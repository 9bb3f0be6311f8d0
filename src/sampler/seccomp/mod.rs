//! Finds out which system calls a thread may make. A seccomp filter can kill it for any other, and
//! can't be asked.

mod filter;
mod trial;

use nix::libc::{self, c_long};

pub use self::filter::Filter;
pub use self::trial::are_allowed_to_us;
use super::proc::Status;

/// A kind of system call.
#[derive(Clone, Copy)]
pub struct Call {
    pub number: c_long,
    /// The first few. `None`, and any that are left out, can have every value.
    pub arguments: &'static [Option<u64>],
}

impl Call {
    pub const fn any(number: c_long) -> Self {
        Self::with(number, &[])
    }

    pub const fn with(number: c_long, arguments: &'static [Option<u64>]) -> Self {
        Self { number, arguments }
    }

    fn argument(self, index: usize) -> Option<u64> {
        *self.arguments.get(index)?
    }
}

/// What it takes to wait for callers on a local socket.
pub const LISTENING: &[Call] = &[
    Call::with(libc::SYS_socket, &[Some(libc::AF_UNIX as u64)]),
    Call::any(libc::SYS_bind),
    Call::any(libc::SYS_listen),
    Call::any(libc::SYS_accept4),
];

/// What `filters_of` gives for strict mode.
const STRICT: u64 = u64::MAX;

/// How many filters a thread has. It keeps those of its parent, so one that has no more than its
/// ancestor has the same. Before Linux 5.9, any number shows as 1.
pub fn filters_of(tid: impl std::fmt::Display) -> u64 {
    let Some(status) = Status::read(tid) else {
        return 0;
    };
    let number = |name| status.field(name)?.parse().ok();
    match number("Seccomp") {
        None | Some(0) => 0,
        Some(1) => STRICT,
        Some(_) => number("Seccomp_filters").unwrap_or(1),
    }
}
