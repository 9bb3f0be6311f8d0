//! On x86-64, the registers keep a call's number and all its arguments.

use nix::libc::{c_long, user_regs_struct};
use nix::sys::ptrace;
use nix::unistd::Pid;

use super::{Call, Hidden, Position, RESTARTS, Subject};
use crate::arch::Arch;
use crate::sampler::proc::SystemCall;
use crate::sampler::timer::tracee::Tracee;

/// The code segment of a 32-bit program.
const COMPAT_CODE: u64 = 0x23;

/// The kernel restarts a call with this result, unless a signal's handler runs: then it makes it
/// EINTR.
const RESTART_UNLESS_HANDLED: i64 = -514;
/// Likewise, but by `restart_syscall`, which knows what is left of a timeout.
const RESTART_BY_CALL: i64 = -516;

#[derive(Clone, Copy)]
pub struct Registers(user_regs_struct);

fn write(tracee: Tracee, registers: user_regs_struct) {
    let _ = ptrace::setregs(Pid::from_raw(tracee.0), registers);
}

impl Registers {
    /// `syscall`
    pub const CALL_INSTRUCTION: u64 = 0x050f;

    pub fn read(tracee: Tracee) -> Option<Self> {
        ptrace::getregs(Pid::from_raw(tracee.0)).ok().map(Self)
    }

    pub fn arch(&self) -> Arch {
        if self.0.cs == COMPAT_CODE {
            Arch::X86
        } else {
            Arch::X86_64
        }
    }

    pub fn pc(&self) -> u64 {
        self.0.rip
    }

    pub fn sp(&self) -> u64 {
        self.0.rsp
    }

    pub fn fp(&self) -> u64 {
        self.0.rbp
    }

    pub fn result(&self) -> i64 {
        if self.arch() == Arch::X86 {
            (self.0.rax as i32).into()
        } else {
            self.0.rax as i64
        }
    }

    pub fn in_perf_order(&self) -> Vec<u64> {
        let user_regs_struct {
            rax,
            rbx,
            rcx,
            rdx,
            rsi,
            rdi,
            rbp,
            rsp,
            rip,
            r8,
            r9,
            r10,
            r11,
            r12,
            r13,
            r14,
            r15,
            ..
        } = self.0;
        vec![
            rax, rbx, rcx, rdx, rsi, rdi, rbp, rsp, rip, r8, r9, r10, r11, r12, r13, r14, r15,
        ]
    }

    pub fn position(&self, _: Tracee) -> Position {
        let user_regs_struct {
            orig_rax,
            rdi,
            rsi,
            rdx,
            r10,
            r8,
            r9,
            ..
        } = self.0;
        match (orig_rax as i32, self.result()) {
            (..0, _) => Position::InProgram,
            (_, result) if RESTARTS.contains(&result) => Position::Restarting,
            (number, result) => Position::Returning(Call {
                number: number.into(),
                arguments: [rdi, rsi, rdx, r10, r8, r9],
                result,
            }),
        }
    }

    pub fn first_argument(
        &self,
        _: Tracee,
        call: Call,
        _: Subject,
        _: Option<SystemCall>,
    ) -> Result<Option<u64>, Hidden> {
        Ok(Some(call.arguments[0]))
    }

    pub fn restart(&self, tracee: Tracee, _first_argument: u64) {
        write(
            tracee,
            user_regs_struct {
                rax: RESTART_UNLESS_HANDLED as u64,
                ..self.0
            },
        );
    }

    /// If `is_needed`, has the kernel repeat the call itself where it would make `restart_syscall`.
    pub fn avoid_restart_call(&self, tracee: Tracee, is_needed: impl FnOnce() -> bool) {
        if self.result() == RESTART_BY_CALL && is_needed() {
            self.restart(tracee, self.0.rdi);
        }
    }

    /// Of the call that the thread is returning from.
    pub fn call_address(&self) -> u64 {
        self.0.rip - 2
    }

    pub fn call_at(
        &self,
        tracee: Tracee,
        rip: u64,
        number: c_long,
        [rdi, rsi, rdx, r10, r8, r9]: [u64; 6],
    ) {
        write(
            tracee,
            user_regs_struct {
                rip,
                rax: number as u64,
                orig_rax: u64::MAX,
                rdi,
                rsi,
                rdx,
                r10,
                r8,
                r9,
                ..self.0
            },
        );
    }

    pub fn restore(&self, tracee: Tracee, result: u64) {
        write(
            tracee,
            user_regs_struct {
                rax: result,
                ..self.0
            },
        );
    }
}
