//! The ptrace requests. nix's can't name a real-time signal, and would lose one.
//!
//! No stop is ever taken from the kernel's queue. So if the recorder dies while a signal has
//! stopped a thread, that signal is still delivered.
#![allow(unsafe_code)]

use std::time::Duration;

use nix::errno::Errno;
use nix::libc::{self, c_int};

use crate::sampler::proc;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// We asked for it.
    Interrupt,
    /// This signal is about to be delivered.
    Signal(c_int),
    /// Its whole process is being stopped.
    Group,
    Exec,
    /// A system call begins or ends.
    Call,
    Ended,
}

impl Stop {
    /// What the thread has to be given as it goes on, or 0.
    pub fn signal(self) -> c_int {
        if let Self::Signal(signal) = self {
            signal
        } else {
            0
        }
    }
}

/// A thread that the calling thread traces.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tracee(pub i32);

impl Tracee {
    /// # Safety
    /// `address` and `data` point to what the request reads or writes there, if it does.
    pub(super) unsafe fn request(
        self,
        request: impl Into<i64>,
        address: usize,
        data: usize,
    ) -> nix::Result<()> {
        // SAFETY: as the caller promises.
        Errno::result(unsafe {
            libc::syscall(libc::SYS_ptrace, request.into(), self.0, address, data)
        })
        .map(drop)
    }

    pub fn seize(tid: i32) -> nix::Result<Self> {
        let options = libc::PTRACE_O_TRACEEXEC | libc::PTRACE_O_TRACESYSGOOD;
        // SAFETY: the request takes plain numbers.
        unsafe { Self(tid).request(libc::PTRACE_SEIZE, 0, options as usize) }.map(|()| Self(tid))
    }

    /// Here and below, a request only fails for a thread that is being killed, whose end is
    /// reported next.
    pub fn interrupt(self) {
        // SAFETY: the request takes nothing.
        let _ = unsafe { self.request(libc::PTRACE_INTERRUPT, 0, 0) };
    }

    pub fn detach(self, signal: c_int) {
        // SAFETY: the request takes a plain number.
        let _ = unsafe { self.request(libc::PTRACE_DETACH, 0, signal as usize) };
    }

    pub fn run_to_call(self, signal: c_int) {
        // SAFETY: the request takes a plain number.
        let _ = unsafe { self.request(libc::PTRACE_SYSCALL, 0, signal as usize) };
    }

    pub fn write_word(self, address: u64, word: u64) -> nix::Result<()> {
        // SAFETY: the address is the other process's, and the word is a plain number.
        unsafe { self.request(libc::PTRACE_POKETEXT, address as usize, word as usize) }
    }

    /// After an exec, which gives a thread its process's number: the number that it had.
    pub fn former_id(self) -> i32 {
        let mut id = self.0 as libc::c_ulong;
        // SAFETY: the request writes one `unsigned long`.
        let _ = unsafe { self.request(libc::PTRACE_GETEVENTMSG, 0, &raw mut id as usize) };
        id as i32
    }
}

/// ECHILD if the calling thread traces nobody, and EINTR if a signal ended the wait.
pub fn next_stop(waits: bool) -> nix::Result<Option<(Tracee, Stop)>> {
    let flags = libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT | libc::__WALL | libc::__WNOTHREAD;
    // SAFETY: the call fills in one `siginfo_t`, for which zeros are a valid value.
    let (tid, code, status) = unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        Errno::result(libc::waitid(
            libc::P_ALL,
            0,
            &mut info,
            flags | if waits { 0 } else { libc::WNOHANG },
        ))?;
        (info.si_pid(), info.si_code, info.si_status())
    };
    let stop = match (status >> 8, status & 0xff) {
        _ if code != libc::CLD_TRAPPED => Stop::Ended,
        (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => Stop::Interrupt,
        (libc::PTRACE_EVENT_STOP, _) => Stop::Group,
        (libc::PTRACE_EVENT_EXEC, _) => Stop::Exec,
        (_, signal) if signal == libc::SIGTRAP | 0x80 => Stop::Call,
        (_, signal) => Stop::Signal(signal),
    };
    Ok((tid != 0).then_some((Tracee(tid), stop)))
}

/// Finds out whether we may, without stopping the thread. That needs a tracer that ends, since only
/// a stopped thread can be let go in any other way.
pub fn try_tracing(tid: i32) -> nix::Result<()> {
    let trial = std::thread::Builder::new()
        .spawn(move || Tracee::seize(tid).map(|_| nix::unistd::gettid()));
    let tracer = trial
        .map_err(|_| Errno::EAGAIN)?
        .join()
        .unwrap_or(Err(Errno::EAGAIN))?;
    while proc::status_field(tid, "TracerPid") == Some(tracer.to_string()) {
        std::thread::sleep(Duration::from_micros(50));
    }
    Ok(())
}
