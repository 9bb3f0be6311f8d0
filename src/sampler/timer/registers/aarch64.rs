//! On aarch64, a call's result overwrites its first argument, and by the time of our stop the
//! kernel has marked the thread as being in no call.
#![allow(unsafe_code)]

use nix::libc::{self, c_long, user_regs_struct};

use super::{Call, Hidden, Position, Subject, descriptors};
use crate::address::RuntimeAddress;
use crate::arch::Arch;
use crate::sampler::proc::{self, SystemCall};
use crate::sampler::timer::tracee::Tracee;

const NT_ARM_SYSTEM_CALL: usize = 0x404;

/// A signal's frame has the general registers at its start, and is at most this large without SME.
const LARGEST_SIGNAL_FRAME: u64 = 20 << 10;

#[derive(Clone, Copy)]
pub struct Registers(user_regs_struct);

/// Reads or writes one set of registers. False also if the kernel's set has another size.
fn exchange<T: Copy>(tracee: Tracee, request: impl Into<i64>, set: usize, value: &mut T) -> bool {
    let mut vector = libc::iovec {
        iov_base: std::ptr::from_mut(value).cast(),
        iov_len: size_of::<T>(),
    };
    // SAFETY: the request uses at most the bytes that the vector gives, and both callers' types are
    // plain numbers.
    unsafe { tracee.request(request, set, &raw mut vector as usize) }.is_ok()
        && vector.iov_len == size_of::<T>()
}

fn write(tracee: Tracee, mut registers: user_regs_struct) {
    exchange(
        tracee,
        libc::PTRACE_SETREGSET,
        libc::NT_PRSTATUS as usize,
        &mut registers,
    );
}

impl Registers {
    /// `svc #0`
    pub const CALL_INSTRUCTION: u64 = 0xd400_0001;

    /// `None` also for a 32-bit program.
    pub fn read(tracee: Tracee) -> Option<Self> {
        let mut registers = user_regs_struct {
            regs: [0; 31],
            sp: 0,
            pc: 0,
            pstate: 0,
        };
        exchange(
            tracee,
            libc::PTRACE_GETREGSET,
            libc::NT_PRSTATUS as usize,
            &mut registers,
        )
        .then_some(Self(registers))
    }

    pub fn arch(&self) -> Arch {
        Arch::Aarch64
    }

    pub fn pc(&self) -> u64 {
        self.0.pc
    }

    pub fn sp(&self) -> u64 {
        self.0.sp
    }

    pub fn fp(&self) -> u64 {
        self.0.regs[29]
    }

    pub fn result(&self) -> i64 {
        self.0.regs[0] as i64
    }

    pub fn in_perf_order(&self) -> Vec<u64> {
        [&self.0.regs[..], &[self.0.sp, self.0.pc]].concat()
    }

    /// For a restart, the kernel has put the program counter back already.
    pub fn position(&self, tracee: Tracee) -> Position {
        let mut buffer = Vec::new();
        let code = proc::read_memory(
            tracee.0,
            RuntimeAddress(self.call_address()),
            8,
            &mut buffer,
        )
        .unwrap_or_default();
        let mut words = code
            .as_chunks()
            .0
            .iter()
            .map(|word| u64::from(u32::from_le_bytes(*word)));
        let [first, second, third, fourth, fifth, sixth, _, _, number, ..] = self.0.regs;
        match words.position(|word| word == Self::CALL_INSTRUCTION) {
            Some(0) => Position::Returning(Call {
                number: number as c_long,
                arguments: [first, second, third, fourth, fifth, sixth],
                result: self.result(),
            }),
            Some(_) => Position::Restarting,
            None => Position::InProgram,
        }
    }

    /// A handler's return puts the thread just where the interrupted call did. Its frame is still
    /// there.
    fn is_back_from_handler(&self, tracee: Tracee) -> bool {
        let saved: Vec<_> = self
            .in_perf_order()
            .into_iter()
            .flat_map(u64::to_le_bytes)
            .collect();
        let mut buffer = Vec::new();
        // The stack may not reach as far down as the largest frame would.
        [LARGEST_SIGNAL_FRAME, 8 << 10, 4700]
            .into_iter()
            .any(|size| {
                let below = proc::read_memory(
                    tracee.0,
                    RuntimeAddress(self.sp().wrapping_sub(size)),
                    size as usize,
                    &mut buffer,
                );
                below.is_ok_and(|below| below.windows(saved.len()).any(|window| window == saved))
            })
    }

    /// `/proc` has the argument while the thread is marked as in a call. Newer kernels overwrite it
    /// with the result as we set that mark.
    fn ask_kernel(&self, tracee: Tracee, call: Call) -> Option<u64> {
        let mark = |number: c_long| {
            exchange(
                tracee,
                libc::PTRACE_SETREGSET,
                NT_ARM_SYSTEM_CALL,
                &mut (number as i32),
            )
        };
        let found = mark(call.number).then(|| proc::system_call(tracee.0));
        mark(-1);
        Some(found??.arguments[0]).filter(|&first| first != call.result as u64)
    }

    /// `None` if it wasn't our stop that ended the call.
    pub fn first_argument(
        &self,
        tracee: Tracee,
        call: Call,
        subject: Subject,
        last_wait: Option<SystemCall>,
    ) -> Result<Option<u64>, Hidden> {
        if self.is_back_from_handler(tracee) {
            return Ok(None);
        }
        if let Some(first) = self.ask_kernel(tracee, call) {
            return Ok(Some(first).filter(|&first| descriptors::fits(tracee.0, first, subject)));
        }
        // A loop waits on the same queue each time, though on any of its sockets.
        let is_same_wait = |wait: &SystemCall| {
            (wait.number, wait.sp, wait.pc, wait.arguments[1])
                == (call.number, self.sp(), self.pc(), call.arguments[1])
                && subject != Subject::Socket
        };
        match (
            descriptors::suspects(tracee.0, subject),
            last_wait.filter(is_same_wait),
        ) {
            (suspects, _) if suspects.len() == 1 => Ok(Some(suspects[0])),
            (_, Some(wait)) => Ok(Some(wait.arguments[0])),
            (suspects, None) => Err(Hidden { suspects }),
        }
    }

    /// Puts the thread back to just before the call, with the mask of signals that it had there.
    pub fn restart(&self, tracee: Tracee, first_argument: u64) {
        const GET_SIGNAL_MASK: i64 = 0x420a;
        const SET_SIGNAL_MASK: i64 = 0x420b;
        let mut mask = 0_u64;
        // SAFETY: the first request writes 8 bytes, and the second reads them.
        let _ = unsafe {
            let mask = &raw mut mask as usize;
            tracee
                .request(GET_SIGNAL_MASK, 8, mask)
                .and_then(|()| tracee.request(SET_SIGNAL_MASK, 8, mask))
        };
        let mut registers = user_regs_struct {
            pc: self.call_address(),
            ..self.0
        };
        registers.regs[0] = first_argument;
        write(tracee, registers);
    }

    /// The kernel has decided how to restart before a tracer sees the thread.
    pub fn avoid_restart_call(&self, _: Tracee, _is_needed: impl FnOnce() -> bool) {}

    /// Of the call that the thread is returning from.
    pub fn call_address(&self) -> u64 {
        self.0.pc.wrapping_sub(4)
    }

    pub fn call_at(&self, tracee: Tracee, pc: u64, number: c_long, arguments: [u64; 6]) {
        let mut registers = user_regs_struct { pc, ..self.0 };
        registers.regs[..6].copy_from_slice(&arguments);
        registers.regs[8] = number as u64;
        write(tracee, registers);
    }

    pub fn restore(&self, tracee: Tracee, result: u64) {
        let mut registers = self.0;
        registers.regs[0] = result;
        write(tracee, registers);
    }
}
