//! Lets a stopped thread go on as if it hadn't been.
//!
//! To a system call, our stop looks like a signal. The kernel restarts most by itself. But some
//! fail with EINTR, some return having done a part, and an exec under a tracer grants no
//! privileges.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::libc;

use super::registers::{Call, Position, Registers, Subject};
use super::signals::PendingSignals;
use super::tracee::{Stop, Tracee};
use super::transfer::Transfer;
use crate::address::RuntimeAddress;
use crate::arch::Arch;
use crate::cursor::Cursor;
use crate::sampler::proc::{self, SystemCall};
use crate::sampler::seccomp::filters_of;
use crate::text::Text;
use crate::untrusted::under;

pub const DISTURBED: &str = "a sample interrupted a system call that couldn't be resumed, because \
                             this kernel hides its first argument: the program saw EINTR, or a \
                             short read or write; `sampler doctor` says how to allow perf events";

/// What a thread has to do before it is let go.
pub enum PendingWork {
    Transfer(Box<Transfer>),
    /// It is on its way out of an exec, which it has to repeat.
    Exec,
}

pub enum Outcome {
    Untouched,
    /// The call starts again, by our doing or by the kernel's.
    Restarted,
    Busy(PendingWork),
    /// The program will notice.
    Disturbed,
}

/// `last_wait` is the call that the thread was last found blocked in.
pub fn release(
    tracee: Tracee,
    stop: Stop,
    registers: &Registers,
    position: Position,
    last_wait: Option<SystemCall>,
) -> Outcome {
    let outcome = match position {
        _ if stop == Stop::Exec => {
            match proc::gains_privilege(Path::new(&format!("/proc/{}/exe", tracee.0))) {
                true => Outcome::Busy(PendingWork::Exec),
                false => Outcome::Untouched,
            }
        }
        Position::Restarting => {
            // The kernel resumes a timed wait with `restart_syscall`, which a sandbox may kill on.
            // The wait has only just begun, so it can as well be made again.
            registers.avoid_restart_call(tracee, || filters_of(tracee.0) > filters_of("self"));
            Outcome::Restarted
        }
        Position::Returning(call) if call.result == -i64::from(libc::EINTR) => {
            restart(tracee, stop, registers, call, last_wait)
        }
        Position::Returning(call) if registers.arch() == Arch::HOST => {
            match Transfer::begin(tracee, stop, registers, call) {
                Ok(Some(transfer)) => Outcome::Busy(PendingWork::Transfer(Box::new(transfer))),
                Ok(None) => Outcome::Untouched,
                Err(_) => Outcome::Disturbed,
            }
        }
        Position::Returning(_) | Position::InProgram => Outcome::Untouched,
    };
    match outcome {
        Outcome::Busy(_) => tracee.run_to_call(stop.signal()),
        _ => tracee.detach(stop.signal()),
    }
    outcome
}

/// The thread was running a moment ago, so a timeout that starts again loses next to nothing.
fn restart(
    tracee: Tracee,
    stop: Stop,
    registers: &Registers,
    call: Call,
    last_wait: Option<SystemCall>,
) -> Outcome {
    // The descriptor is gone whatever `close` returns. It has number 6 for 32-bit x86.
    let close = if registers.arch() == Arch::X86 {
        6
    } else {
        libc::SYS_close
    };
    if call.number == close
        || PendingSignals::for_thread(tracee.0, stop.signal()) == PendingSignals::Real
    {
        return Outcome::Untouched;
    }
    match registers.first_argument(
        tracee,
        call,
        Subject::of_interrupted(call.number),
        last_wait,
    ) {
        Ok(Some(first)) => {
            registers.restart(tracee, first);
            Outcome::Restarted
        }
        Ok(None) => Outcome::Untouched,
        Err(_) => Outcome::Disturbed,
    }
}

impl PendingWork {
    /// Deals with the thread's next stop. `None` once it has been let go, which `must_end` hastens.
    pub fn advance(self, tracee: Tracee, stop: Stop, must_end: bool) -> Option<Self> {
        let next = match self {
            Self::Transfer(transfer) => {
                transfer.advance(tracee, stop, must_end).map(Self::Transfer)
            }
            Self::Exec if stop == Stop::Call => {
                exec_again(tracee);
                None
            }
            Self::Exec => None,
        };
        match next {
            Some(_) => tracee.run_to_call(stop.signal()),
            None => tracee.detach(stop.signal()),
        }
        next
    }
}

/// Has a program that is about to run its first instruction exec itself, once it is no longer
/// traced.
fn exec_again(tracee: Tracee) -> Option<()> {
    let (tid, mut buffer) = (tracee.0, Vec::new());
    let registers = Registers::read(tracee).filter(|registers| registers.arch() == Arch::HOST)?;
    let name = proc::auxiliary_value(tid, libc::AT_EXECFN)?;

    // The name is that of a script where the program is its interpreter, and may be a closed
    // descriptor's.
    let path = Text::from(
        Cursor(proc::read_memory(tid, RuntimeAddress(name), 4096, &mut buffer).ok()?).c_string(),
    );
    let start = format!(
        "/proc/{tid}/{}",
        if path.as_path().is_absolute() {
            "root"
        } else {
            "cwd"
        }
    );
    let identity = |path: &Path| {
        fs::metadata(path)
            .ok()
            .map(|found| (found.dev(), found.ino()))
    };
    let is_same = identity(&under(Path::new(&start), path.as_path()))?
        == identity(format!("/proc/{tid}/exe").as_ref())?;

    let count =
        Cursor(proc::read_memory(tid, RuntimeAddress(registers.sp()), 8, &mut buffer).ok()?).u64();
    let (arguments, count) = (registers.sp() + 8, count.filter(|_| is_same)?);
    tracee
        .write_word(registers.pc(), Registers::CALL_INSTRUCTION)
        .ok()?;
    registers.call_at(
        tracee,
        registers.pc(),
        libc::SYS_execve,
        [name, arguments, arguments + 8 * (count + 1), 0, 0, 0],
    );
    Some(())
}
