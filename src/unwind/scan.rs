//! Derives a row from the machine code itself, where no table describes it.
//!
//! The code is run symbolically, with each register's value expressed in terms of the registers at
//! the start. A run from the address to a return shows where the return address is; so does one
//! from the function's entry to the address. Paths with the fewest calls are tried first, because
//! the code after a call that never returns belongs to something else.

use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use super::row::{Cfa, Row, Source};
use crate::address::LinkAddress;
use crate::arch::{Arch, REGISTERS, Register};
use crate::elf::instructions::{self, Flow, Instruction, Move};

/// How many instructions one search may look at.
const BUDGET: usize = 8192;

/// What a scan needs to know of the code.
pub trait Listing {
    fn bytes_at(&self, address: LinkAddress) -> Option<&[u8]>;
    /// Whether a function is known to start here.
    fn is_entry(&self, address: LinkAddress) -> bool;
    /// Whether this is in the PLT.
    fn is_stub(&self, address: LinkAddress) -> bool;
    /// Whether this is the PLT's code for lazy binding, which hands the loader two words above the
    /// return address.
    fn is_lazy_binding(&self, address: LinkAddress) -> bool;
}

/// A register's value at the start, plus an offset.
type Place = (Register, i64);

#[derive(Clone, Copy, PartialEq)]
enum Value {
    Unknown,
    At(Place),
    /// What memory held at that place at the start.
    Loaded(Place),
}

#[derive(Clone)]
struct State {
    registers: [Value; REGISTERS],
    stores: Vec<(Place, Value)>,
}

impl State {
    fn place(&self, base: Register, offset: i64) -> Option<Place> {
        match self.registers[usize::from(base)] {
            Value::At((register, start)) => Some((register, start.wrapping_add(offset))),
            Value::Unknown | Value::Loaded(_) => None,
        }
    }

    fn load(&self, place: Place) -> Value {
        self.stores
            .iter()
            .rfind(|(stored, _)| *stored == place)
            .map_or(Value::Loaded(place), |&(_, value)| value)
    }

    fn apply(&mut self, change: Move) {
        let (register, value) = match change {
            Move::Set {
                to,
                from,
                offset: 0,
            } => (to, self.registers[usize::from(from)]),
            Move::Set { to, from, offset } => (
                to,
                self.place(from, offset).map_or(Value::Unknown, Value::At),
            ),
            Move::Load { to, base, offset } => (
                to,
                self.place(base, offset)
                    .map_or(Value::Unknown, |at| self.load(at)),
            ),
            Move::Clobber(register) => (register, Value::Unknown),
            Move::Store { from, base, offset } => {
                let value = self.registers[usize::from(from)];
                return self
                    .stores
                    .extend(self.place(base, offset).map(|place| (place, value)));
            }
        };
        self.registers[usize::from(register)] = value;
    }
}

/// Calls `arrived` before each instruction that can be reached from `start`, until it gives a row.
fn search(
    arch: Arch,
    code: &impl Listing,
    start: LinkAddress,
    mut arrived: impl FnMut(&Instruction, &State) -> Option<Row>,
) -> Option<Row> {
    let registers = std::array::from_fn(|register| Value::At((register as Register, 0)));
    let mut paths = VecDeque::from([(
        start,
        State {
            registers,
            stores: Vec::new(),
        },
    )]);
    let mut seen = FxHashSet::default();
    while let Some((address, mut state)) = paths.pop_front().filter(|_| seen.len() < BUDGET) {
        let Some(bytes) = code.bytes_at(address).filter(|_| seen.insert(address)) else {
            continue;
        };
        let Some(instruction) = instructions::decode(arch, bytes, address) else {
            continue;
        };
        if let Some(row) = arrived(&instruction, &state) {
            return Some(row);
        }
        instructions::moves(arch, bytes)
            .into_iter()
            .for_each(|change| state.apply(change));
        let next = instruction.next();
        match instruction.flow {
            Flow::Next => paths.push_front((next, state)),
            Flow::Jump(Some(target)) => paths.push_front((target, state)),
            Flow::Branch(target) => {
                paths.push_front((target, state.clone()));
                paths.push_front((next, state));
            }
            Flow::Padding | Flow::Call(_) if code.is_entry(next) => {}
            Flow::Padding => paths.push_front((next, state)),
            Flow::Call(_) => {
                let lost = (0..REGISTERS as Register)
                    .filter(|r| *r != arch.sp() && !arch.callee_saved().contains(r));
                lost.for_each(|register| state.apply(Move::Clobber(register)));
                paths.push_back((next, state));
            }
            Flow::Jump(None) | Flow::Return | Flow::Trap => {}
        }
    }
    None
}

/// The bytes that a call pushes.
fn pushed(arch: Arch) -> i64 {
    if arch.link().is_some() {
        0
    } else {
        arch.word().into()
    }
}

/// Runs from `address` until the function returns, or hands over to another through the GOT.
pub fn to_return(arch: Arch, code: &impl Listing, address: LinkAddress) -> Option<Row> {
    search(arch, code, address, |instruction, state| {
        let is_tail_call = instruction.flow == Flow::Jump(None)
            && (instruction.reference.is_some() || arch == Arch::Aarch64);
        if instruction.flow != Flow::Return && !is_tail_call {
            return None;
        }
        let extra = if code.is_lazy_binding(instruction.address) {
            2 * i64::from(arch.word())
        } else {
            0
        };
        let (base, top) = state.place(arch.sp(), extra)?;
        let cfa = top.wrapping_add(pushed(arch));
        let source = |value| match value {
            Value::At((register, 0)) => Source::Register(register),
            Value::Loaded((from, offset)) if from == base => {
                Source::Saved(offset.wrapping_sub(cfa))
            }
            _ => Source::Undefined,
        };
        let return_address = source(arch.link().map_or_else(
            || state.load((base, top)),
            |link| state.registers[usize::from(link)],
        ));
        let saved = arch
            .callee_saved()
            .iter()
            .map(|&register| (register, source(state.registers[usize::from(register)])));
        let saved = saved
            .filter(|(register, source)| *source != Source::Register(*register))
            .collect();
        // Outside the PLT, a jump through a register on aarch64 may be a switch.
        let is_plausible = return_address != Source::Undefined
            && (base != arch.sp() || top >= 0)
            && (instruction.flow == Flow::Return
                || arch != Arch::Aarch64
                || code.is_stub(instruction.address));
        is_plausible.then(|| Row::new(arch, Cfa::Register(base, cfa), return_address, saved))
    })
}

/// Runs from the `entry` of its function to `address`.
pub fn from_entry(
    arch: Arch,
    code: &impl Listing,
    entry: LinkAddress,
    address: LinkAddress,
) -> Option<Row> {
    run_until(arch, code, entry, &[arch.fp(), arch.sp()], |instruction| {
        instruction.covers(address)
    })
}

/// Like [`from_entry`], in terms of the stack pointer alone. An address that only a switch leads to
/// is taken to be as deep in the frame as the function's first call.
pub fn from_entry_by_sp(
    arch: Arch,
    code: &impl Listing,
    entry: LinkAddress,
    address: LinkAddress,
) -> Option<Row> {
    let mut is_reached = false;
    let exact = run_until(arch, code, entry, &[arch.sp()], |instruction| {
        is_reached |= instruction.covers(address);
        instruction.covers(address)
    });
    let at_first_call = || {
        run_until(arch, code, entry, &[arch.sp()], |instruction| {
            matches!(instruction.flow, Flow::Call(_))
        })
    };
    if is_reached { exact } else { at_first_call() }
}

/// `bases` are the registers that the row may start from, best first.
fn run_until(
    arch: Arch,
    code: &impl Listing,
    entry: LinkAddress,
    bases: &[Register],
    mut is_goal: impl FnMut(&Instruction) -> bool,
) -> Option<Row> {
    search(arch, code, entry, |instruction, state| {
        if !is_goal(instruction) {
            return None;
        }
        let (sp, cfa) = (arch.sp(), pushed(arch));
        let (base, offset) = bases
            .iter()
            .find_map(|&base| Some((base, state.place(base, 0).filter(|at| at.0 == sp)?.1)))?;
        let source = |register: Register| {
            let original = Value::At((register, 0));
            match state
                .stores
                .iter()
                .find(|&&((from, _), value)| from == sp && value == original)
            {
                _ if state.registers[usize::from(register)] == original => {
                    Source::Register(register)
                }
                Some(&((_, offset), _)) => Source::Saved(offset.wrapping_sub(cfa)),
                None => Source::Undefined,
            }
        };
        let return_address = Some(arch.link().map_or(Source::Saved(-cfa), source))
            .filter(|found| *found != Source::Undefined)?;
        let saved = arch
            .callee_saved()
            .iter()
            .map(|&register| (register, source(register)));
        let saved = saved
            .filter(|(register, source)| *source != Source::Register(*register))
            .collect();
        Some(Row::new(
            arch,
            Cfa::Register(base, cfa.wrapping_sub(offset)),
            return_address,
            saved,
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Bytes(Vec<u8>);

    impl Listing for Bytes {
        fn bytes_at(&self, address: LinkAddress) -> Option<&[u8]> {
            self.0.get(address.0 as usize..)
        }

        fn is_entry(&self, address: LinkAddress) -> bool {
            address.0 == 0
        }

        fn is_stub(&self, _: LinkAddress) -> bool {
            false
        }

        fn is_lazy_binding(&self, _: LinkAddress) -> bool {
            false
        }
    }

    type Parts = (Cfa, Source, Vec<(Register, Source)>);

    fn both_ways(arch: Arch, code: &Bytes, address: u64) -> [Option<Parts>; 2] {
        let address = LinkAddress(address);
        [
            to_return(arch, code, address),
            from_entry(arch, code, LinkAddress(0), address),
        ]
        .map(|row| row.map(|row| (row.cfa, row.return_address, row.registers)))
    }

    #[test]
    fn a_frame_without_a_frame_pointer() {
        let code = Bytes(vec![
            0x53, //                         0: push rbx
            0x48, 0x83, 0xec, 0x20, //       1: sub rsp, 0x20
            0x48, 0x89, 0xfb, //             5: mov rbx, rdi
            0xe8, 0x00, 0x10, 0x00, 0x00, // 8: call elsewhere
            0x48, 0x83, 0xc4, 0x20, //      13: add rsp, 0x20
            0x5b, //                        17: pop rbx
            0xc3, //                        18: ret
        ]);
        let in_body = Some((
            Cfa::Register(7, 0x30),
            Source::Saved(-8),
            vec![(3, Source::Saved(-16))],
        ));
        assert_eq!(
            both_ways(Arch::X86_64, &code, 8),
            [in_body.clone(), in_body]
        );
        let at_entry = Some((Cfa::Register(7, 8), Source::Saved(-8), vec![]));
        assert_eq!(
            both_ways(Arch::X86_64, &code, 0),
            [at_entry.clone(), at_entry]
        );
    }

    #[test]
    fn a_frame_of_variable_size_that_never_returns() {
        let code = Bytes(vec![
            0x55, //             0: push rbp
            0x48, 0x89, 0xe5, // 1: mov rbp, rsp
            0x48, 0x29, 0xfc, // 4: sub rsp, rdi
            0xeb, 0xfe, //       7: jmp 7
        ]);
        let row = Some((
            Cfa::Register(6, 16),
            Source::Saved(-8),
            vec![(6, Source::Saved(-16))],
        ));
        assert_eq!(both_ways(Arch::X86_64, &code, 7), [None, row]);
    }

    #[test]
    fn an_aarch64_frame() {
        let words: [u32; 5] = [
            0xa9be_7bfd, //  0: stp x29, x30, [sp, #-32]!
            0x9100_03fd, //  4: mov x29, sp
            0x9400_0100, //  8: bl elsewhere
            0xa8c2_7bfd, // 12: ldp x29, x30, [sp], #32
            0xd65f_03c0, // 16: ret
        ];
        let code = Bytes(words.iter().flat_map(|word| word.to_le_bytes()).collect());
        let from = |base| {
            Some((
                Cfa::Register(base, 32),
                Source::Saved(-24),
                vec![(29, Source::Saved(-32))],
            ))
        };
        assert_eq!(both_ways(Arch::Aarch64, &code, 12), [from(31), from(29)]);
        let at_entry = Some((Cfa::Register(31, 0), Source::Register(30), vec![]));
        assert_eq!(
            both_ways(Arch::Aarch64, &code, 0),
            [at_entry.clone(), at_entry]
        );
    }
}
