//! Walks one sample's user stack.
//!
//! The usual step reads two words and tracks only the stack and frame pointers. It leaves a note of
//! its row, so that the other registers can be brought up to date in the rare case that a later
//! step needs them.

use super::code::{Code, CodeAddress, Step};
use super::evaluate::{Assumption, Frame, Missing};
use super::machine::{Memory, Registers};
use super::row::{RowId, Rule, Simple, Source};
use super::rules::Rules;
use super::{chain, skid};
use crate::address::RuntimeAddress;
use crate::arch::Arch;
use crate::profile::{Cut, Ending, StackMode};
use crate::records::{Sample, Words};

/// More frames than fit in a copy of the stack: only a loop of signal frames gets here.
const MOST_FRAMES: usize = 16_384;

/// A read this far above the stack pointer is taken to be on another stack.
const LARGEST_FRAME: u64 = 8 << 20;

/// The bytes below the stack pointer that a leaf function may use.
const RED_ZONE: u64 = 128;

pub struct Walk<'a> {
    /// Leaf first. Empty if the program counter is in no known code.
    pub steps: &'a [Step],
    pub ending: Ending,
}

/// A step through a stack that was read after its sample, and may have changed since.
#[derive(Clone, Copy)]
pub struct LateStep {
    pub step: Step,
    /// It returns to a call of another function: it was reached by a tail call, or its frame is
    /// stale.
    pub is_called_as_another: bool,
}

#[derive(Default)]
pub struct Walker {
    rules: Rules,
    steps: Vec<Step>,
    /// The simple steps that the full registers don't reflect yet, each with its CFA.
    unapplied: Vec<(RowId, u64)>,
    /// The outermost frame of the last walk, if that ran out of stack bytes.
    truncated: Option<Position<'static>>,
    /// Where the last walk's first steps led: two of them, or all for a walk that was resumed.
    returns: Vec<Option<RuntimeAddress>>,
}

/// Where a walk stands.
#[derive(Clone, Copy)]
struct Position<'a> {
    arch: Arch,
    memory: Memory<'a>,
    address: CodeAddress,
    sp: u64,
    /// 0 is unknown.
    fp: u64,
    registers: Registers,
    /// A guessed step on aarch64 finds the caller's frame pointer, but not its stack pointer.
    sp_is_rough: bool,
}

impl Walker {
    pub fn walk(&mut self, sample: &Sample<'_>, mode: StackMode, code: &mut impl Code) -> Walk<'_> {
        self.steps.clear();
        self.unapplied.clear();
        self.truncated = None;
        self.returns.clear();
        self.returns.resize(2, None);
        let arch = sample.arch;
        // Each step's read depends on the last. Touching the lines first lets their cache misses
        // overlap.
        std::hint::black_box(
            sample
                .stack
                .iter()
                .step_by(64)
                .take(96)
                .fold(0, |sum, byte| sum ^ byte),
        );
        let registers = Registers::of(sample, arch);
        let ending = match (registers.get(arch.pc()), registers.get(arch.sp())) {
            (Some(pc), Some(sp)) if mode == StackMode::Dwarf || !sample.stack.is_empty() => {
                let memory = Memory {
                    start: sp,
                    bytes: sample.stack,
                    word: arch.word(),
                };
                let (address, fp) = (
                    CodeAddress::Interrupted(RuntimeAddress(pc)),
                    registers.get(arch.fp()).unwrap_or(0),
                );
                let start = Position {
                    arch,
                    memory,
                    address,
                    sp,
                    fp,
                    registers,
                    sp_is_rough: false,
                };
                let ending = self.run(start, sample, mode, code);
                match (sample.is_precise && !sample.in_kernel, mode) {
                    (false, _) => ending,
                    (true, StackMode::Dwarf) => {
                        let returns = [self.returns[0], self.returns[1]];
                        skid::judge(&mut self.steps, returns, ending, code, &mut self.rules)
                    }
                    // The chain is all of one moment, which the registers aren't.
                    (true, _) => {
                        self.steps.clear();
                        chain::walk(sample, &mut self.rules, code, &mut self.steps)
                    }
                }
            }
            _ => chain::walk(sample, &mut self.rules, code, &mut self.steps),
        };
        Walk {
            steps: &self.steps,
            ending,
        }
    }

    /// Where the stack bytes would have to start for the last walk to go on.
    pub fn truncated_at(&self) -> Option<RuntimeAddress> {
        self.truncated.as_ref().map(|at| RuntimeAddress(at.sp))
    }

    /// Goes on from the outermost frame of the last walk, with `stack` read from
    /// [`Self::truncated_at`]. Empty unless it reaches a root.
    pub fn resume(&mut self, stack: &[u8], code: &mut impl Code) -> Vec<LateStep> {
        let Some(at) = self.truncated.take() else {
            return Vec::new();
        };
        self.steps.clear();
        self.returns.clear();
        self.returns.resize(MOST_FRAMES.min(stack.len() / 8), None);
        let at = Position {
            memory: Memory {
                start: at.sp,
                bytes: stack,
                word: at.memory.word,
            },
            ..at
        };
        if let Ending::Cut(_) = self.run(at, &Sample::default(), StackMode::Dwarf, code) {
            return Vec::new();
        }
        let late = |(index, &step): (usize, &Step)| {
            let calls_another =
                |address| skid::calls_another(address, step.function, code, &mut self.rules);
            LateStep {
                step,
                is_called_as_another: self
                    .returns
                    .get(index)
                    .copied()
                    .flatten()
                    .is_some_and(calls_another),
            }
        };
        self.steps.iter().enumerate().map(late).collect()
    }

    fn run(
        &mut self,
        mut at: Position<'_>,
        sample: &Sample<'_>,
        mode: StackMode,
        code: &mut impl Code,
    ) -> Ending {
        let (first_fp, mask) = (at.fp, code.address_mask());
        let mut ending = Ending::Complete;
        while self.steps.len() < MOST_FRAMES {
            let site = match code.site(at.address, &mut self.rules) {
                Some(site) if site.rule != Rule::NotAReturnAddress => site,
                _ if self.steps.is_empty() => return Ending::Cut(Cut::UnknownCode),
                _ if ending == Ending::Inferred => return Ending::Cut(Cut::NoUnwindTable),
                _ => return Ending::Cut(Cut::BadReturnAddress),
            };
            let mut step = Step {
                frame: site.frame,
                function: site.function,
                cfa: 0,
            };
            let rule = match site.rule {
                Rule::Simple(simple) if simple.from_fp && at.fp == 0 => code
                    .rule_from_sp(at.address, &mut self.rules)
                    .unwrap_or(site.rule),
                rule => rule,
            };
            let outcome = match rule {
                Rule::Simple(simple) if mode == StackMode::FramePointers && simple.is_framed => {
                    Err(Missing::Memory(at.fp))
                }
                Rule::Simple(simple) => self.simple_step(&mut at, simple, &mut step.cfa),
                Rule::General(row) => match self.general_step(&mut at, row, None, &mut step.cfa) {
                    Err(Missing::Memory(wanted))
                        if (1..=RED_ZONE).contains(&at.memory.start.wrapping_sub(wanted)) =>
                    {
                        ending = Ending::Inferred;
                        self.red_zone_step(&mut at, row, wanted, &mut step.cfa, code)
                    }
                    outcome => outcome,
                },
                Rule::Guess => {
                    ending = Ending::Inferred;
                    self.guessed_step(&mut at, &mut step.cfa)
                }
                Rule::Unknown => Err(Missing::Register),
                Rule::Root | Rule::NotAReturnAddress => {
                    self.steps.push(Step { cfa: at.sp, ..step });
                    return ending;
                }
            };
            self.steps.push(step);
            match outcome {
                Ok(()) => {}
                Err(Missing::Register) => return Ending::Cut(Cut::NoUnwindTable),
                Err(Missing::Memory(wanted)) => {
                    let length = self.steps.len();
                    let chain = chain_from(at.fp, first_fp, at.memory, sample.user_chain());
                    let by_chain = self.follow_chain(site.rule, chain, ending, code);
                    if mode == StackMode::FramePointers || !matches!(by_chain, Ending::Cut(_)) {
                        return by_chain;
                    }
                    self.steps.truncate(length);
                    self.catch_up(&mut at);
                    self.truncated = Some(Position {
                        memory: Memory {
                            bytes: &[],
                            ..at.memory
                        },
                        ..at
                    });
                    return Ending::Cut(match wanted.wrapping_sub(at.memory.start) {
                        LARGEST_FRAME.. if site.rule == Rule::Guess => Cut::NoUnwindTable,
                        LARGEST_FRAME.. => Cut::OtherStack,
                        _ if sample.stack_is_full => Cut::TooDeep,
                        _ => Cut::Unreadable,
                    });
                }
            }
            if let CodeAddress::Return(address) = &mut at.address {
                address.0 &= mask;
                if let Some(slot) = self.returns.get_mut(self.steps.len() - 1) {
                    *slot = Some(*address);
                }
            }
        }
        Ending::Cut(Cut::TooDeep)
    }

    #[inline]
    fn simple_step(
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
    fn general_step(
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
    fn red_zone_step(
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
    fn catch_up(&mut self, at: &mut Position<'_>) {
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
    fn guessed_step(&mut self, at: &mut Position<'_>, found_cfa: &mut u64) -> Result<(), Missing> {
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

    /// Goes on beyond the copy with the return addresses that the kernel found by following frame
    /// pointers. Each is right only if the frame before it keeps a frame pointer, which its rule
    /// tells.
    fn follow_chain(
        &mut self,
        mut rule: Rule,
        chain: Words<'_>,
        mut ending: Ending,
        code: &mut impl Code,
    ) -> Ending {
        let mut return_addresses = chain.iter();
        loop {
            match rule {
                Rule::Root => return ending,
                Rule::Guess => ending = Ending::Inferred,
                _ if self.rules.is_framed(rule) == Some(true) => {}
                _ => return Ending::Cut(Cut::NoFramePointer),
            }
            let Some(next) = return_addresses.next() else {
                // The kernel stops after `perf_event_max_stack` entries, 127 by default.
                return Ending::Cut(if self.steps.len() > 100 {
                    Cut::TooDeep
                } else {
                    Cut::NoFramePointer
                });
            };
            let site = code.site(
                CodeAddress::Return(RuntimeAddress(next & code.address_mask())),
                &mut self.rules,
            );
            let Some(site) = site.filter(|site| site.rule != Rule::NotAReturnAddress) else {
                return Ending::Cut(Cut::NoFramePointer);
            };
            self.steps.push(Step {
                frame: site.frame,
                function: site.function,
                cfa: 0,
            });
            rule = site.rule;
        }
    }
}

/// The part of the kernel's chain that starts with the return address stored beside `fp`.
fn chain_from<'a>(fp: u64, first_fp: u64, memory: Memory<'_>, chain: Words<'a>) -> Words<'a> {
    let followed = std::iter::successors(Some(first_fp), |&fp| memory.read(fp));
    let index = followed
        .take(chain.0.len())
        .position(|followed| followed == fp);
    Words(
        index
            .and_then(|index| chain.0.get(index + 1..))
            .unwrap_or_default(),
    )
}

#[cfg(test)]
#[path = "walk_tests.rs"]
mod tests;
