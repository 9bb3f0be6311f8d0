//! Walks one sample's user stack.
//!
//! The first walk takes each frame's rule at its word. Only if that ends badly does a second one
//! check every step, and look for a way round those that fail.

use super::code::{Code, CodeAddress, Step};
use super::detour::{self, Detours};
use super::endings::{self, Finding, LastFrame};
use super::evaluate::Missing;
use super::machine::{Memory, Registers};
use super::row::Rule;
use super::step::{Position, Stepper};
use super::{chain, skid};
use crate::address::RuntimeAddress;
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
    stepper: Stepper,
    steps: Vec<Step>,
    /// A step of the last walk failed or was contradicted, where a detour may get further.
    is_doubted: bool,
    /// The outermost frame of the last walk, if that ran out of stack bytes.
    truncated: Option<Position<'static>>,
    /// Where the last walk's first steps led: two of them, or all for a walk that was resumed.
    returns: Vec<Option<RuntimeAddress>>,
}

impl Walker {
    pub fn walk(&mut self, sample: &Sample<'_>, mode: StackMode, code: &mut impl Code) -> Walk<'_> {
        self.start(2);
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
                let ending = self.run(start, sample, mode, None, code);
                match (sample.is_precise && !sample.in_kernel, mode) {
                    (false, _) => self.reconsider(ending, &start, sample, mode, code),
                    (true, StackMode::Dwarf) => {
                        let returns = [self.returns[0], self.returns[1]];
                        skid::judge(
                            &mut self.steps,
                            returns,
                            ending,
                            code,
                            &mut self.stepper.rules,
                        )
                    }
                    // The chain is all of one moment, which the registers aren't.
                    (true, _) => {
                        self.steps.clear();
                        chain::walk(sample, &mut self.stepper.rules, code, &mut self.steps)
                    }
                }
            }
            _ => chain::walk(sample, &mut self.stepper.rules, code, &mut self.steps),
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
        self.start(MOST_FRAMES.min(stack.len() / 8));
        let at = Position {
            memory: Memory {
                start: at.sp,
                bytes: stack,
                word: at.memory.word,
            },
            ..at
        };
        if let Ending::Cut(_) = self.run(at, &Sample::default(), StackMode::Dwarf, None, code) {
            return Vec::new();
        }
        let late = |(index, &step): (usize, &Step)| {
            let calls_another = |address| {
                skid::calls_another(address, step.function, code, &mut self.stepper.rules)
            };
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

    /// `returns` is how many return addresses to keep.
    fn start(&mut self, returns: usize) {
        self.steps.clear();
        self.stepper.start();
        (self.truncated, self.is_doubted) = (None, false);
        self.returns.clear();
        self.returns.resize(returns, None);
    }

    #[inline]
    fn reconsider(
        &mut self,
        ending: Ending,
        start: &Position<'_>,
        sample: &Sample<'_>,
        mode: StackMode,
        code: &mut impl Code,
    ) -> Ending {
        if matches!(ending, Ending::Cut(_))
            && (1..=2).contains(&self.steps.len())
            && endings::is_new_thread(start, code, &mut self.stepper.rules)
        {
            self.steps.truncate(1);
            (self.steps[0].cfa, self.truncated) = (0, None);
            return Ending::Complete;
        }
        if !self.is_doubted || mode != StackMode::Dwarf {
            return ending;
        }
        self.start(2);
        self.run(*start, sample, mode, Some(Detours::default()), code)
    }

    fn run(
        &mut self,
        mut at: Position<'_>,
        sample: &Sample<'_>,
        mode: StackMode,
        mut detours: Option<Detours>,
        code: &mut impl Code,
    ) -> Ending {
        let (first_fp, mask) = (at.fp, code.address_mask());
        let mut ending = Ending::Complete;
        let mut last = LastFrame {
            address: at.address,
            sp: at.sp,
            is_guessed: false,
        };
        while self.steps.len() < MOST_FRAMES {
            let site = match code.site(at.address, &mut self.stepper.rules) {
                Some(site) if site.rule != Rule::NotAReturnAddress => site,
                _ if self.steps.is_empty() => return Ending::Cut(Cut::UnknownCode),
                _ => return self.end_at_bad_address(last, &at, ending, code),
            };
            let mut step = Step {
                frame: site.frame,
                function: site.function,
                cfa: 0,
            };
            let rule = match site.rule {
                Rule::Simple(simple) if simple.from_fp && at.fp == 0 => code
                    .rule_from_sp(at.address, &mut self.stepper.rules)
                    .unwrap_or(site.rule),
                rule => rule,
            };
            let follows_guess = last.is_guessed;
            last = LastFrame {
                address: at.address,
                sp: at.sp,
                is_guessed: false,
            };
            let stepper = &mut self.stepper;
            let detour = detours
                .as_mut()
                .and_then(|detours| detours.step(stepper, &mut at, rule, follows_guess, code));
            let outcome = match (detour, rule) {
                (Some(outcome), _) => {
                    ending = Ending::Inferred;
                    outcome.inspect(|()| step.cfa = at.sp)
                }
                (_, Rule::Simple(simple))
                    if mode == StackMode::FramePointers && simple.is_framed =>
                {
                    Err(Missing::Memory(at.fp))
                }
                (_, Rule::Simple(simple)) => stepper.simple_step(&mut at, simple, &mut step.cfa),
                (_, Rule::General(row)) => {
                    match stepper.general_step(&mut at, row, None, &mut step.cfa) {
                        Err(Missing::Memory(wanted))
                            if (1..=RED_ZONE).contains(&at.memory.start.wrapping_sub(wanted)) =>
                        {
                            ending = Ending::Inferred;
                            stepper.red_zone_step(&mut at, row, wanted, &mut step.cfa, code)
                        }
                        outcome => outcome,
                    }
                }
                (_, Rule::Guess) => {
                    (ending, last.is_guessed) = (Ending::Inferred, true);
                    let outcome = stepper.guessed_step(&mut at, &mut step.cfa);
                    self.is_doubted |= outcome.is_ok()
                        && !follows_guess
                        && detour::contradicts_guess(last, &at, code, &mut stepper.rules);
                    outcome
                }
                (_, Rule::Unknown) => Err(Missing::Register),
                (_, Rule::Root | Rule::NotAReturnAddress) => {
                    self.steps.push(Step { cfa: at.sp, ..step });
                    return ending;
                }
            };
            self.steps.push(step);
            match outcome {
                Ok(()) => {}
                Err(Missing::Register) => {
                    let finding = endings::at_lost_frame(last, &at, code, &mut self.stepper.rules);
                    self.is_doubted = last.is_guessed;
                    return self.end(finding, ending, Cut::NoUnwindTable);
                }
                Err(Missing::Memory(wanted)) => {
                    // What a switch leaves in the frame pointer may be any frame of the other
                    // stack.
                    if last.is_guessed && wanted.wrapping_sub(at.memory.start) >= LARGEST_FRAME {
                        let finding =
                            endings::at_lost_frame(last, &at, code, &mut self.stepper.rules);
                        if finding.is_some() {
                            return self.end(finding, ending, Cut::OtherStack);
                        }
                    }
                    let length = self.steps.len();
                    let chain = chain_from(at.fp, first_fp, at.memory, sample.user_chain());
                    let by_chain = self.follow_chain(site.rule, chain, ending, code);
                    if mode == StackMode::FramePointers || !matches!(by_chain, Ending::Cut(_)) {
                        return by_chain;
                    }
                    self.steps.truncate(length);
                    return self.end_outside_copy(last, at, wanted, sample.stack_is_full, code);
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

    /// The step from `last` has led to `at`, which is no return address.
    #[cold]
    fn end_at_bad_address(
        &mut self,
        last: LastFrame,
        at: &Position<'_>,
        so_far: Ending,
        code: &mut impl Code,
    ) -> Ending {
        let finding = endings::at_bad_address(last, at, code, &mut self.stepper.rules);
        self.is_doubted = true;
        let cut = match so_far {
            Ending::Inferred => Cut::NoUnwindTable,
            _ => Cut::BadReturnAddress,
        };
        self.end(finding, so_far, cut)
    }

    /// The step from `last`, which `at` is still at, needs the word at `wanted`.
    #[cold]
    fn end_outside_copy(
        &mut self,
        last: LastFrame,
        mut at: Position<'_>,
        wanted: u64,
        is_full: bool,
        code: &mut impl Code,
    ) -> Ending {
        let cut = match wanted.wrapping_sub(at.memory.start) {
            LARGEST_FRAME.. if last.is_guessed => Cut::NoUnwindTable,
            LARGEST_FRAME.. => Cut::OtherStack,
            _ if is_full => Cut::TooDeep,
            _ => Cut::Unreadable,
        };
        self.is_doubted |= last.is_guessed && cut != Cut::TooDeep;
        let rules = &mut self.stepper.rules;
        let finding = endings::outside_copy(last, &at, wanted, is_full, code, rules);
        if finding.is_none() {
            self.stepper.catch_up(&mut at);
            let memory = Memory {
                bytes: &[],
                ..at.memory
            };
            self.truncated = Some(Position { memory, ..at });
        }
        self.end(finding, Ending::Cut(cut), cut)
    }

    fn end(&mut self, finding: Option<Finding>, so_far: Ending, otherwise: Cut) -> Ending {
        self.is_doubted &= finding.is_none();
        match (finding, self.steps.last_mut()) {
            (Some(Finding::Root), _) => so_far,
            (Some(Finding::Switch), Some(outermost)) => {
                // No look checks who is on the other side, so the few samples from before the
                // switch mustn't speak for all those after it.
                outermost.cfa = 0;
                Ending::Cut(Cut::OtherStack)
            }
            _ => Ending::Cut(otherwise),
        }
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
                _ if self.stepper.rules.is_framed(rule) == Some(true) => {}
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
                &mut self.stepper.rules,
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
