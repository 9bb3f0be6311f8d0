//! Moves from one frame to its caller.
//!
//! The usual step reads two words and tracks only the stack and frame pointers. It leaves a note of
//! its row, so that the other registers can be brought up to date in the rare case that a later
//! step needs them.

use super::code::{Code, CodeAddress};
use super::evaluate::{Assumption, Frame, Missing};
use super::machine::{Memory, Registers};
use super::row::{RowId, Rule, Simple, Source};
use super::rules::Rules;
use crate::address::RuntimeAddress;
use crate::arch::Arch;

/// Where a walk stands.
#[derive(Clone, Copy)]
pub struct Position<'a> {
    pub arch: Arch,
    pub memory: Memory<'a>,
    pub address: CodeAddress,
    pub sp: u64,
    /// 0 is unknown.
    pub fp: u64,
    pub registers: Registers,
    /// A guessed step on aarch64 finds the caller's frame pointer, but not its stack pointer.
    pub sp_is_rough: bool,
}

#[derive(Default)]
pub struct Stepper {
    pub rules: Rules,
    /// The simple steps that the full registers don't reflect yet, each with its CFA.
    unapplied: Vec<(RowId, u64)>,
}

impl Stepper {
    pub fn start(&mut self) {
        self.unapplied.clear();
    }

    #[inline]
    pub fn simple_step(
        &mut self,
        at: &mut Position<'_>,
        rule: Simple,
        found_cfa: &mut u64,
    ) -> Result<(), Missing> {
        let cfa = if at.sp_is_rough && rule.is_framed {
            at.fp.wrapping_add_signed(-i64::from(rule.fp_slot))
        } else {
            if rule.from_fp { at.fp } else { at.sp }.wrapping_add_signed(rule.cfa_offset.into())
        };
        let return_slot = cfa.wrapping_add_signed(rule.return_slot.into());
        if return_slot < at.sp {
            // An epilogue, a frame pointer that is lost or wrong, or a switch of stacks.
            return self.general_step(at, rule.row, None, found_cfa);
        }
        *found_cfa = cfa;
        let return_address = at
            .memory
            .read(return_slot)
            .ok_or(Missing::Memory(return_slot))?;
        if rule.fp_slot != 0 {
            // A slot below the copy has been popped already, so the register holds the caller's
            // value.
            at.fp = at
                .memory
                .read(cfa.wrapping_add_signed(rule.fp_slot.into()))
                .unwrap_or(at.fp);
        }
        (at.address, at.sp, at.sp_is_rough) = (
            CodeAddress::Return(RuntimeAddress(return_address)),
            cfa,
            false,
        );
        self.unapplied.push((rule.row, cfa));
        Ok(())
    }

    #[cold]
    pub fn general_step(
        &mut self,
        at: &mut Position<'_>,
        row: RowId,
        assumed: Option<Assumption>,
        found_cfa: &mut u64,
    ) -> Result<(), Missing> {
        self.catch_up(at);
        let (arch, row) = (at.arch, self.rules.row(row));
        let frame = Frame {
            arch,
            registers: &at.registers,
            memory: at.memory,
            assumed,
        };
        let cfa = frame.cfa(row)?;
        *found_cfa = cfa;
        let caller = frame.caller(row, cfa)?;
        let (pc, sp) = caller
            .get(arch.pc())
            .zip(caller.get(arch.sp()))
            .ok_or(Missing::Register)?;
        // Only a leaf can share its caller's stack pointer, and only a signal leads to a lower one.
        let is_leaf = matches!(at.address, CodeAddress::Interrupted(_));
        if !row.is_signal_frame && (sp < at.sp || (sp == at.sp && !is_leaf)) {
            return Err(Missing::Register);
        }
        at.address = if row.is_signal_frame {
            CodeAddress::Interrupted
        } else {
            CodeAddress::Return
        }(RuntimeAddress(pc));
        (at.sp, at.fp, at.registers, at.sp_is_rough) =
            (sp, caller.get(arch.fp()).unwrap_or(0), caller, false);
        Ok(())
    }

    /// OpenSSL's SHA-2 code keeps its caller's stack pointer just below its own, where the kernel
    /// doesn't copy. It has another copy in its frame, so try each word there that points up the
    /// stack, until one leads to a return address.
    #[cold]
    pub fn red_zone_step(
        &mut self,
        at: &mut Position<'_>,
        row: RowId,
        wanted: u64,
        found_cfa: &mut u64,
        code: &mut impl Code,
    ) -> Result<(), Missing> {
        let memory = at.memory;
        for address in (0..4096)
            .step_by(memory.word.into())
            .map(|offset| memory.start.wrapping_add(offset))
        {
            let Some(value) = memory
                .read(address)
                .filter(|&value| value > address && memory.read(value).is_some())
            else {
                continue;
            };
            let mut trial = *at;
            if self
                .general_step(
                    &mut trial,
                    row,
                    Some(Assumption {
                        address: wanted,
                        value,
                    }),
                    found_cfa,
                )
                .is_ok()
                && code
                    .site(trial.address, &mut self.rules)
                    .is_some_and(|site| site.rule != Rule::NotAReturnAddress)
            {
                *at = trial;
                return Ok(());
            }
        }
        *found_cfa = 0;
        Err(Missing::Register)
    }

    /// Brings the full registers up to the current frame.
    pub fn catch_up(&mut self, at: &mut Position<'_>) {
        for (row, cfa) in self.unapplied.drain(..) {
            for (register, source) in &self.rules.row(row).registers {
                match *source {
                    Source::Saved(offset) if cfa.wrapping_add_signed(offset) < at.memory.start => {}
                    Source::Saved(offset) => at
                        .registers
                        .set(*register, at.memory.read(cfa.wrapping_add_signed(offset))),
                    _ => at.registers.set(*register, None),
                }
            }
        }
        let (CodeAddress::Interrupted(pc) | CodeAddress::Return(pc)) = at.address;
        at.registers.set(at.arch.pc(), Some(pc.0));
        at.registers.set(at.arch.sp(), Some(at.sp));
        at.registers
            .set(at.arch.fp(), Some(at.fp).filter(|&fp| fp != 0));
    }

    /// Trusts the frame pointer if it is aligned and above the stack pointer. The next site checks
    /// the return address.
    pub fn guessed_step(
        &mut self,
        at: &mut Position<'_>,
        found_cfa: &mut u64,
    ) -> Result<(), Missing> {
        let word = u64::from(at.arch.word());
        if at.fp < at.sp || !at.fp.is_multiple_of(word) {
            return Err(Missing::Register);
        }
        *found_cfa = at.fp.wrapping_add(2 * word);
        let read = |address| at.memory.read(address).ok_or(Missing::Memory(address));
        let (fp, return_address) = (read(at.fp)?, read(at.fp.wrapping_add(word))?);
        (at.address, at.sp, at.fp) = (
            CodeAddress::Return(RuntimeAddress(return_address)),
            *found_cfa,
            fp,
        );
        at.sp_is_rough = at.arch.link().is_some();
        at.registers.forget();
        self.unapplied.clear();
        Ok(())
    }

    /// Where a row's `rule` would lead from `at`, which must have caught up. `mask` is that of
    /// addresses.
    pub fn tried<'a>(
        &mut self,
        mut at: Position<'a>,
        rule: Rule,
        mask: u64,
    ) -> Result<Position<'a>, Missing> {
        match rule {
            Rule::Simple(simple) => self.simple_step(&mut at, simple, &mut 0)?,
            Rule::General(row) => self.general_step(&mut at, row, None, &mut 0)?,
            _ => return Err(Missing::Register),
        }
        if let CodeAddress::Return(address) = &mut at.address {
            address.0 &= mask;
        }
        self.catch_up(&mut at);
        Ok(at)
    }
}
