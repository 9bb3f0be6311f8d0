//! Finds the system calls of a module that need a hook, and room for a patch on the way to each.
//!
//! The `syscall` instruction itself always stays where it is: seccomp filters and cancellation
//! look at its address.

use std::collections::BTreeSet;
use std::ops::Range;

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::detour::{self, LONG_JUMP};
use super::survey::{self, Span, Survey};
use crate::address::LinkAddress;
use crate::elf::Image;

/// mov rax, 15; syscall
pub const SIGRETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];

/// The numbers are those of x86-64, whatever the recorder is built for.
const SIGACTION: u64 = 13;
/// execve and execveat
const EXECUTING: [u64; 2] = [59, 322];
/// prctl and seccomp
const CONFINING: [u64; 2] = [157, 317];

/// The most instructions that are copied before a system call.
const LONGEST_RUN: usize = 16;

pub struct Site {
    /// That of the `syscall`.
    pub address: LinkAddress,
    /// The ends of the instructions that lead straight to it.
    pub run: Vec<LinkAddress>,
    /// The stretches of those that a jump could replace, the best first.
    pub room: Vec<Range<LinkAddress>>,
}

pub struct Sigaction {
    pub site: Site,
    /// The instruction that follows, which is long enough for a jump and reached in no other way.
    pub after: Range<LinkAddress>,
}

#[derive(Default)]
pub struct SystemCalls {
    /// Those that may start a program or install a seccomp filter.
    pub watched: Vec<Site>,
    pub sigactions: Vec<Sigaction>,
    /// Where signal handlers return to. Without an unwind table, as in musl, unwinders know it by
    /// its bytes, and then it can't be patched.
    pub trampoline: Option<LinkAddress>,
}

/// What a register holds, going by the instructions above and not by the flow of control.
#[derive(Clone, Copy, PartialEq)]
enum Value {
    Number(u64),
    SecondArgument,
    Unknown,
}

struct Registers([Value; 16]);

impl Registers {
    fn on_entry() -> Self {
        let mut values = [Value::Unknown; 16];
        values[Register::RSI.number()] = Value::SecondArgument;
        Self(values)
    }

    fn get(&self, register: Register) -> Value {
        let is_wide = register.is_gpr32() || register.is_gpr64();
        let value = self.0.get(register.number()).filter(|_| is_wide);
        value.copied().unwrap_or(Value::Unknown)
    }

    fn follow(&mut self, instruction: &Instruction) {
        let (to, from) = (instruction.op0_register(), instruction.op1_register());
        let value = match instruction.mnemonic() {
            Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Push => return,
            Mnemonic::Call | Mnemonic::Syscall => return self.0[0] = Value::Unknown,
            Mnemonic::Xor if to == from => Value::Number(0),
            Mnemonic::Mov | Mnemonic::Movsxd => {
                loaded_number(instruction).map_or(self.get(from), Value::Number)
            }
            _ => Value::Unknown,
        };
        if to.is_gpr() {
            self.0[to.full_register().number()] = value;
        }
    }
}

fn loaded_number(instruction: &Instruction) -> Option<u64> {
    let is_load = instruction.mnemonic() == Mnemonic::Mov;
    instruction.try_immediate(1).ok().filter(|_| is_load)
}

fn range_of(instruction: &Instruction) -> Range<LinkAddress> {
    LinkAddress(instruction.ip())..LinkAddress(instruction.next_ip())
}

fn goes_straight_on(instruction: &Instruction) -> bool {
    instruction.flow_control() == FlowControl::Next
        && instruction.code() != Code::Syscall
        && !survey::never_goes_on(instruction)
        && detour::can_move(instruction)
}

struct Function<'a> {
    survey: &'a Survey,
    code: Vec<Instruction>,
    /// Of its own jumps. The survey has those of others.
    targets: BTreeSet<LinkAddress>,
    has_indirect_jumps: bool,
}

impl<'a> Function<'a> {
    fn decode(image: &Image, survey: &'a Survey, span: &Span) -> Self {
        let end = span
            .stated_end
            .unwrap_or(span.range.end)
            .min(span.range.end);
        let code: Vec<_> = survey::decoder(image, detour::head(image, span.range.start))
            .into_iter()
            .take_while(|instruction| instruction.next_ip() <= end.0)
            .collect();
        let targets = code
            .iter()
            .filter(|instruction| instruction.op0_kind() == OpKind::NearBranch64)
            .map(|jump| LinkAddress(jump.near_branch_target()))
            .collect();
        let has_indirect_jumps = code
            .iter()
            .any(|instruction| instruction.flow_control() == FlowControl::IndirectBranch);
        Self {
            survey,
            code,
            targets,
            has_indirect_jumps,
        }
    }

    fn is_entered(&self, range: Range<LinkAddress>) -> bool {
        self.targets.range(range.clone()).next().is_some()
            || !self.survey.jumps_into(&range).is_empty()
            || self.survey.is_pinned(&range)
    }

    fn site(&self, index: usize) -> Site {
        let (before, address) = (&self.code[..index], LinkAddress(self.code[index].ip()));
        let straight = before.iter().rev().take_while(|it| goes_straight_on(it));
        let run = &before[index - straight.take(LONGEST_RUN).count()..];
        let room_from = |first: usize| {
            let Range { start, end: own } = range_of(&run[first]);
            let mut ends = run[first..].iter().map(|it| range_of(it).end);
            let end = ends.find(|&end| end >= start.plus(LONG_JUMP))?;
            let is_whole = end == own || !self.has_indirect_jumps;
            (is_whole && !self.is_entered(start.plus(1)..end)).then_some(start..end)
        };
        Site {
            address,
            run: run.iter().map(|it| range_of(it).end).collect(),
            // The later the patch, the fewer jumps get past it.
            room: (0..run.len()).rev().filter_map(room_from).collect(),
        }
    }

    fn sigaction(&self, index: usize) -> Option<Sigaction> {
        let next = self.code.get(index + 1).filter(|it| goes_straight_on(it))?;
        let after = range_of(next);
        (after.end >= after.start.plus(LONG_JUMP) && !self.is_entered(after.clone())).then(|| {
            Sigaction {
                site: self.site(index),
                after,
            }
        })
    }
}

impl SystemCalls {
    pub fn of(image: &Image, survey: &Survey) -> Self {
        let mut found = Self::default();
        for span in survey.spans.iter().filter(|span| span.calls_the_system) {
            let start = span.range.start;
            if is_sigreturn(image, start) {
                let table = image.unwind_entry(start);
                let is_described = table.is_some_and(|it| it.common().is_signal_trampoline());
                found.trampoline = found.trampoline.or(is_described.then_some(start));
            } else if span.is_plain {
                found.add(&Function::decode(image, survey, span));
            }
        }
        found
    }

    fn add(&mut self, function: &Function<'_>) {
        // Paths with different numbers may share one instruction.
        let mut numbers = function.code.iter().filter_map(loaded_number);
        let may_confine = numbers.any(|number| CONFINING.contains(&number));
        let mut registers = Registers::on_entry();
        for (index, instruction) in function.code.iter().enumerate() {
            if instruction.code() == Code::Syscall {
                match registers.get(Register::RAX) {
                    _ if may_confine => self.watched.push(function.site(index)),
                    Value::Number(SIGACTION) => self.sigactions.extend(function.sigaction(index)),
                    Value::Number(number) if !EXECUTING.contains(&number) => {}
                    // In musl and newer glibc this is the function that all cancellable calls
                    // share. A thread is only cancelled while its rip is in there.
                    Value::SecondArgument => {}
                    Value::Number(_) | Value::Unknown => self.watched.push(function.site(index)),
                }
            }
            registers.follow(instruction);
        }
    }
}

pub fn is_sigreturn(image: &Image, address: LinkAddress) -> bool {
    image
        .bytes_at(address)
        .is_some_and(|code| code.starts_with(&SIGRETURN))
}
