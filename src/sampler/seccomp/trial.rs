//! Tries system calls under the recorder's own filters, which its commands inherit.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{Read, Write};

use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::libc;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::wait::waitpid;
use nix::unistd::{self, ForkResult};

use super::{Call, filters_of};

/// A child makes the calls, as that may be its end. Each open argument is -1, which as a
/// descriptor, an address or a length makes the call fail without an effect.
pub fn are_allowed_to_us(calls: &[Call]) -> bool {
    if filters_of("self") == 0 {
        return true;
    }
    let Ok((verdict, entry)) = unistd::pipe2(OFlag::O_CLOEXEC) else {
        return false;
    };
    // SAFETY: the child only makes system calls. It takes no lock, doesn't use the heap, and never
    // returns.
    match unsafe { unistd::fork() } {
        Ok(ForkResult::Child) => {
            // Only a limit of 1 also keeps a dump from a program that collects them.
            let _ = setrlimit(Resource::RLIMIT_CORE, 1, 1)
                .or_else(|_| setrlimit(Resource::RLIMIT_CORE, 0, 0));
            if calls.iter().all(|&call| gets_through(call)) {
                let _ = File::from(entry).write_all(&[1]);
            }
            // SAFETY: leaves without running the destructors of the parent's state.
            unsafe { libc::_exit(0) }
        }
        Ok(ForkResult::Parent { child }) => {
            drop(entry);
            let has_survived = File::from(verdict).read_exact(&mut [0]).is_ok();
            let _ = waitpid(child, None);
            has_survived
        }
        Err(_) => false,
    }
}

fn gets_through(call: Call) -> bool {
    let [a, b, c, d, e, f] = std::array::from_fn(|index| call.argument(index).unwrap_or(u64::MAX));
    // SAFETY: no argument is an address of this process, which is about to end.
    let outcome = Errno::result(unsafe { libc::syscall(call.number, a, b, c, d, e, f) });
    !matches!(outcome, Err(Errno::EPERM | Errno::EACCES | Errno::ENOSYS))
}
