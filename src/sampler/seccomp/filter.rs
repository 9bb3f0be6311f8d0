//! Works out whether a seccomp filter allows a kind of call, whatever its open arguments are.
//!
//! A filter is classic BPF, whose jumps only go forward. So one pass is enough: each instruction
//! gets what is known on all paths to it, and a test of something unknown takes both.

use nix::libc::{self, BPF_MAXINSNS};

use super::Call;
use crate::address::RuntimeAddress;
use crate::cursor::Cursor;
use crate::sampler::proc;

/// `AUDIT_ARCH_X86_64`. Only there do we run code in a program.
const ARCH: u32 = 0xc000_003e;
/// That of `seccomp_data`, and where its arguments start.
const DATA_SIZE: u32 = 64;
const ARGUMENTS: u32 = 16;

#[derive(Clone, Copy)]
struct Instruction {
    code: u32,
    if_true: u8,
    if_false: u8,
    constant: u32,
}

pub struct Filter(Vec<Instruction>);

/// `None` is any value.
#[derive(Clone, Copy)]
struct State {
    a: Option<u32>,
    x: Option<u32>,
    memory: [Option<u32>; 16],
}

impl State {
    fn merged(self, other: Self) -> Self {
        let same = |one: Option<u32>, other| one.filter(|_| one == other);
        Self {
            a: same(self.a, other.a),
            x: same(self.x, other.x),
            memory: std::array::from_fn(|at| same(self.memory[at], other.memory[at])),
        }
    }

    /// The second operand of arithmetic or of a jump.
    fn operand(&self, instruction: Instruction) -> Option<u32> {
        match instruction.code & libc::BPF_X {
            0 => Some(instruction.constant),
            _ => self.x,
        }
    }

    /// For an instruction that goes on to the next. `None` if it may end the filter instead, or the
    /// kernel wouldn't take it.
    fn after(mut self, instruction: Instruction, call: Call) -> Option<Self> {
        let Instruction { code, constant, .. } = instruction;
        let loaded = || match code & 0xf8 {
            libc::BPF_IMM => Some(Some(constant)),
            libc::BPF_ABS => Some(data_word(call, constant)),
            libc::BPF_MEM => self.memory.get(constant as usize).copied(),
            libc::BPF_LEN => Some(Some(DATA_SIZE)),
            _ => None,
        };
        match code & 7 {
            libc::BPF_LD => self.a = loaded()?,
            libc::BPF_LDX => self.x = loaded()?,
            libc::BPF_ST => *self.memory.get_mut(constant as usize)? = self.a,
            libc::BPF_STX => *self.memory.get_mut(constant as usize)? = self.x,
            libc::BPF_ALU => self.a = calculate(code & 0xf0, self.a, self.operand(instruction))?,
            _ if code & 0x80 == 0 => self.x = self.a,
            _ => self.a = self.x,
        }
        Some(self)
    }
}

fn data_word(call: Call, offset: u32) -> Option<u32> {
    match offset {
        0 => Some(call.number as u32),
        4 => Some(ARCH),
        _ => {
            let offset = offset.checked_sub(ARGUMENTS)?;
            Some((call.argument(offset as usize / 8)? >> (8 * (offset % 8))) as u32)
        }
    }
}

/// `None` for what may be a division by zero, which kills.
fn calculate(operation: u32, a: Option<u32>, b: Option<u32>) -> Option<Option<u32>> {
    let both =
        |function: fn(u32, u32) -> Option<u32>| Some(a.zip(b).and_then(|(a, b)| function(a, b)));
    match operation {
        libc::BPF_ADD => both(|a, b| Some(a.wrapping_add(b))),
        libc::BPF_SUB => both(|a, b| Some(a.wrapping_sub(b))),
        libc::BPF_MUL => both(|a, b| Some(a.wrapping_mul(b))),
        libc::BPF_DIV if b? != 0 => both(u32::checked_div),
        libc::BPF_AND if b == Some(0) => Some(Some(0)),
        libc::BPF_AND => both(|a, b| Some(a & b)),
        libc::BPF_OR => both(|a, b| Some(a | b)),
        libc::BPF_XOR => both(|a, b| Some(a ^ b)),
        libc::BPF_LSH => both(u32::checked_shl),
        libc::BPF_RSH => both(u32::checked_shr),
        libc::BPF_NEG => Some(a.map(u32::wrapping_neg)),
        _ => None,
    }
}

fn compare(operation: u32, a: u32, b: u32) -> Option<bool> {
    match operation {
        libc::BPF_JEQ => Some(a == b),
        libc::BPF_JGT => Some(a > b),
        libc::BPF_JGE => Some(a >= b),
        libc::BPF_JSET => Some(a & b != 0),
        _ => None,
    }
}

fn is_allowing(result: u32) -> bool {
    [libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_LOG]
        .contains(&(result & libc::SECCOMP_RET_ACTION_FULL))
}

impl Filter {
    /// From the `sock_fprog` at `address`.
    pub fn read(tid: i32, address: RuntimeAddress) -> Option<Self> {
        let mut buffer = Vec::new();
        let mut header = Cursor(proc::read_memory(tid, address, 16, &mut buffer).ok()?);
        let length = usize::from(header.u64()? as u16).min(BPF_MAXINSNS as usize);
        let start = RuntimeAddress(header.u64()?);
        Some(Self::parse(
            proc::read_memory(tid, start, 8 * length, &mut buffer).ok()?,
        ))
    }

    fn parse(bytes: &[u8]) -> Self {
        let mut rest = Cursor(bytes);
        let next = || {
            Some(Instruction {
                code: rest.u16()?.into(),
                if_true: rest.u8()?,
                if_false: rest.u8()?,
                constant: rest.u32()?,
            })
        };
        Self(std::iter::from_fn(next).collect())
    }

    /// An error, a trap or a question to a supervisor is no permission.
    pub fn allows(&self, call: Call) -> bool {
        self.walk(call).is_some()
    }

    fn walk(&self, call: Call) -> Option<()> {
        let mut states = vec![None::<State>; self.0.len()];
        *states.first_mut()? = Some(State {
            a: Some(0),
            x: Some(0),
            memory: [None; 16],
        });
        for (at, &instruction) in self.0.iter().enumerate() {
            let Some(state) = states[at] else { continue };
            let mut go = |skipped: u32, state: State| {
                let known = states.get_mut(at + 1 + skipped as usize)?;
                *known = Some(known.map_or(state, |known| known.merged(state)));
                Some(())
            };
            let Instruction { code, constant, .. } = instruction;
            match code & 7 {
                libc::BPF_RET => {
                    let result = if code == libc::BPF_RET {
                        constant
                    } else {
                        state.a?
                    };
                    is_allowing(result).then_some(())?;
                }
                libc::BPF_JMP if code & 0xf0 == libc::BPF_JA => go(constant, state)?,
                libc::BPF_JMP => {
                    let operands = state.a.zip(state.operand(instruction));
                    let outcome = operands.and_then(|(a, b)| compare(code & 0xf0, a, b));
                    if outcome != Some(false) {
                        go(instruction.if_true.into(), state)?;
                    }
                    if outcome != Some(true) {
                        go(instruction.if_false.into(), state)?;
                    }
                }
                _ => go(0, state.after(instruction, call)?)?,
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use nix::libc::*;
    use proptest::prelude::*;

    use super::{ARCH, Call, Filter, Instruction};

    fn jump(code: u32, constant: u32, if_true: u8, if_false: u8) -> Instruction {
        Instruction {
            code,
            if_true,
            if_false,
            constant,
        }
    }

    fn step(code: u32, constant: u32) -> Instruction {
        jump(code, constant, 0, 0)
    }

    /// Call 41 gets `otherwise`, unless the word at `offset` has 1 in its low byte.
    fn checking(offset: u32, otherwise: u32) -> Filter {
        Filter(vec![
            step(BPF_LD | BPF_ABS, 4),
            jump(BPF_JMP | BPF_JEQ, ARCH, 0, 8),
            step(BPF_LD | BPF_ABS, offset),
            step(BPF_ALU | BPF_AND, 0xff),
            step(BPF_ST, 3),
            step(BPF_LD | BPF_ABS, 0),
            jump(BPF_JMP | BPF_JEQ, 41, 0, 2),
            step(BPF_LD | BPF_MEM, 3),
            jump(BPF_JMP | BPF_JEQ, 1, 0, 1),
            step(BPF_RET, SECCOMP_RET_ALLOW),
            step(BPF_RET, otherwise),
        ])
    }

    #[test]
    fn a_call_is_allowed_only_if_every_value_of_its_open_arguments_is() {
        let calls = [
            Call::any(42),
            Call::with(41, &[Some(0x101)]),
            Call::with(41, &[Some(2)]),
            Call::with(41, &[None, Some(1)]),
        ];
        let verdicts = |filter: Filter| calls.map(|call| filter.allows(call));
        for refusal in [
            SECCOMP_RET_KILL_PROCESS,
            SECCOMP_RET_TRAP,
            SECCOMP_RET_ERRNO | 1,
        ] {
            assert_eq!(verdicts(checking(16, refusal)), [true, true, false, false]);
            assert_eq!(verdicts(checking(24, refusal)), [true, false, false, true]);
            // The address of the call.
            assert_eq!(verdicts(checking(8, refusal)), [true, false, false, false]);
        }
        assert_eq!(verdicts(checking(16, SECCOMP_RET_LOG)), [true; 4]);
    }

    #[test]
    fn a_division_by_an_open_argument_may_kill() {
        let filter = Filter(vec![
            step(BPF_LD | BPF_ABS, 16),
            step(BPF_MISC, 0),
            step(BPF_ALU | BPF_DIV | BPF_X, 0),
            step(BPF_RET, SECCOMP_RET_ALLOW),
        ]);
        assert!(filter.allows(Call::with(0, &[Some(3)])) && !filter.allows(Call::any(0)));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn garbage_that_never_returns_allows_nothing(noise in prop::collection::vec(
            prop_oneof![0..4_u8, any::<u8>()],
            0..200,
        )) {
            let mut filter = Filter::parse(&noise);
            filter.0.retain(|instruction| instruction.code & 7 != BPF_RET);
            prop_assert!(!filter.allows(Call::with(1, &[Some(2)])));
        }
    }
}
