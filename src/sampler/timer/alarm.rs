//! Gives `waitid` the timeout that it lacks, by a signal for the calling thread alone.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::time::TimeSpec;

/// Without a handler it would be ignored, so a stray one means nothing.
const SIGNAL: Signal = Signal::SIGURG;

/// It rings again after this long, in case that it came just before the wait.
const REPEAT: Duration = Duration::from_micros(300);

/// The kernel's number for the timer.
pub struct Alarm(libc::c_int);

impl Alarm {
    pub fn new() -> nix::Result<Self> {
        extern "C" fn wake(_: libc::c_int) {}
        let action = |handler, flags| SigAction::new(handler, flags, SigSet::empty());
        SigSet::from(SIGNAL).thread_unblock()?;
        // SAFETY: the handler does nothing, zeros are a valid `sigevent`, and the call writes one
        // `int`.
        unsafe {
            sigaction(SIGNAL, &action(SigHandler::Handler(wake), SaFlags::empty()))?;
            // Otherwise each sample would also wake the thread that waits for the command to end.
            sigaction(
                Signal::SIGCHLD,
                &action(SigHandler::SigDfl, SaFlags::SA_NOCLDSTOP),
            )?;
            let (mut event, mut id): (libc::sigevent, libc::c_int) = (std::mem::zeroed(), 0);
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = SIGNAL as libc::c_int;
            event.sigev_notify_thread_id = nix::unistd::gettid().as_raw();
            Errno::result(libc::syscall(
                libc::SYS_timer_create,
                libc::CLOCK_MONOTONIC,
                &event,
                &mut id,
            ))?;
            Ok(Self(id))
        }
    }

    /// A system call that `wait` makes is interrupted once `limit` has passed.
    pub fn within<T>(&self, limit: Duration, wait: impl FnOnce() -> T) -> T {
        self.set(limit.max(Duration::from_nanos(1)));
        let outcome = wait();
        self.set(Duration::ZERO);
        outcome
    }

    fn set(&self, after: Duration) {
        let [it_value, it_interval] = [after, REPEAT].map(|time| *TimeSpec::from(time).as_ref());
        let setting = libc::itimerspec {
            it_value,
            it_interval,
        };
        // SAFETY: the call reads one whole structure, and writes none.
        unsafe {
            libc::syscall(
                libc::SYS_timer_settime,
                self.0,
                0,
                &setting,
                null_mut::<libc::itimerspec>(),
            )
        };
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the call takes a plain number.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}
