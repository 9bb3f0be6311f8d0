//! Derives a row from the machine code itself, where no table describes it.
//!
//! A run from the address to a return shows where the return address is; so does one from the
//! function's entry to the address.

use super::row::{Cfa, Row, Source};
use super::symbolic::{Call, Listing, Place, State, Value, call_target, pushed, search};
use crate::address::LinkAddress;
use crate::arch::{Arch, Register};
use crate::elf::instructions::{Flow, Instruction};

/// Whether it returns, or hands over to another function through the GOT.
pub fn leaves_function(arch: Arch, code: &impl Listing, instruction: &Instruction) -> bool {
    match instruction.flow {
        Flow::Return => true,
        // Outside the PLT, a jump through a register on aarch64 may be a switch.
        Flow::Jump(None) if arch == Arch::Aarch64 => code.is_stub(instruction.address),
        Flow::Jump(None) => instruction.reference.is_some(),
        _ => false,
    }
}

/// The calls on a path from `entry` that returns with the stack pointer where it was, if one does.
pub fn calls_until_return(
    arch: Arch,
    code: &impl Listing,
    entry: LinkAddress,
) -> Option<Vec<Call>> {
    search(arch, code, entry, |instruction, state| {
        let is_back = state.on_stack(arch, arch.sp()) == Some(0)
            && arch
                .link()
                .is_none_or(|link| state.value(link) == Value::original(link));
        (instruction.flow == Flow::Return && is_back).then(|| state.calls.clone())
    })
}

/// Whether `call` can return through functions that its compiler saw, at most `depth` deep.
fn is_local(arch: Arch, code: &impl Listing, call: &Call, depth: u8) -> bool {
    let target = call.target.filter(|_| depth > 0);
    let inner = target.and_then(|target| calls_until_return(arch, code, target));
    inner.is_some_and(|inner| {
        inner.len() <= 4 && (inner.iter()).all(|call| is_local(arch, code, call, depth - 1))
    })
}

/// Runs from `address`, which is a return address for a caller, until its function is left.
pub fn to_return(
    arch: Arch,
    code: &impl Listing,
    address: LinkAddress,
    is_caller: bool,
) -> Option<Row> {
    search(arch, code, address, |instruction, state| {
        if !leaves_function(arch, code, instruction) {
            return None;
        }
        row_at_exit(arch, code, instruction, state)
            .filter(|row| fits_calls(arch, code, row, is_caller.then_some(address), state))
    })
}

/// The row for the start of a run that has come to the instruction that leaves the function.
pub fn row_at_exit(
    arch: Arch,
    code: &impl Listing,
    exit: &Instruction,
    state: &State,
) -> Option<Row> {
    let extra = if code.is_lazy_binding(exit.address) {
        2 * i64::from(arch.word())
    } else {
        0
    };
    let top = state.place(arch.sp(), extra)?;
    let cfa = top.offset.wrapping_add(pushed(arch));
    let source = |value| match value {
        Value::At(Place { base, offset: 0 }) => Source::Register(base),
        Value::Loaded(slot) if slot.base == top.base => {
            Source::Saved(slot.offset.wrapping_sub(cfa))
        }
        _ => Source::Undefined,
    };
    let return_address = source(
        arch.link()
            .map_or_else(|| state.load(top), |link| state.value(link)),
    );
    let saved = arch
        .callee_saved()
        .iter()
        .map(|&register| (register, source(state.value(register))))
        .filter(|(register, source)| *source != Source::Register(*register))
        .collect();
    let is_plausible =
        return_address != Source::Undefined && (top.base != arch.sp() || top.offset >= 0);
    is_plausible.then(|| Row::new(arch, Cfa::Register(top.base, cfa), return_address, saved))
}

/// Whether the frame is aligned at each call of the run, and at the one before `return_address`. A
/// run that isn't has gone past a call that never returns, into the next function. Only for a
/// callee that it knows does gcc spare the alignment.
pub fn fits_calls(
    arch: Arch,
    code: &impl Listing,
    row: &Row,
    return_address: Option<LinkAddress>,
    state: &State,
) -> bool {
    let Cfa::Register(base, cfa) = row.cfa else {
        return true;
    };
    let first = return_address.map(|address| Call {
        sp: Some(Place {
            base: arch.sp(),
            offset: 0,
        }),
        target: call_target(arch, code, address),
    });
    let fits = |call: &Call| {
        let Some(sp) = call.sp.filter(|sp| sp.base == base) else {
            return true;
        };
        let size = cfa.wrapping_sub(sp.offset);
        size > 0 && (size % 16 == 0 || is_local(arch, code, call, 3))
    };
    arch == Arch::X86 || first.iter().chain(&state.calls).all(fits)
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

pub fn run_until(
    arch: Arch,
    code: &impl Listing,
    entry: LinkAddress,
    bases: &[Register],
    mut is_goal: impl FnMut(&Instruction) -> bool,
) -> Option<Row> {
    search(arch, code, entry, |instruction, state| {
        is_goal(instruction).then(|| row_after_entry(arch, bases, state))?
    })
}

/// The row for the end of a run from a function's entry. `bases` are the registers that it may
/// start from, best first.
pub fn row_after_entry(arch: Arch, bases: &[Register], state: &State) -> Option<Row> {
    let cfa = pushed(arch);
    let (base, offset) = bases
        .iter()
        .find_map(|&base| Some((base, state.on_stack(arch, base)?)))?;
    let source = |register: Register| match state.slot_of(arch, register) {
        _ if state.value(register) == Value::original(register) => Source::Register(register),
        Some(slot) => Source::Saved(slot.wrapping_sub(cfa)),
        None => Source::Undefined,
    };
    let return_address = match arch.link() {
        Some(link) => Some(source(link)).filter(|found| *found != Source::Undefined)?,
        None => Source::Saved(state.return_slot(arch)?.wrapping_sub(cfa)),
    };
    let saved = arch
        .callee_saved()
        .iter()
        .map(|&register| (register, source(register)))
        .filter(|(register, source)| *source != Source::Register(*register))
        .collect();
    Some(Row::new(
        arch,
        Cfa::Register(base, cfa.wrapping_sub(offset)),
        return_address,
        saved,
    ))
}

#[cfg(test)]
mod tests {
    use super::super::symbolic::Bytes;
    use super::*;

    #[test]
    fn a_return_address_that_was_moved_is_found() {
        let code = Bytes(vec![
            0x58, //             0: pop rax
            0x53, //             1: push rbx
            0x50, //             2: push rax
            0x55, //             3: push rbp
            0x48, 0x89, 0xe5, // 4: mov rbp, rsp
            0xff, 0xd2, //       7: call rdx
        ]);
        let row = from_entry(Arch::X86_64, &code, LinkAddress(0), LinkAddress(8)).unwrap();
        assert_eq!(
            (row.cfa, row.return_address),
            (Cfa::Register(6, 24), Source::Saved(-16))
        );
    }

    type Parts = (Cfa, Source, Vec<(Register, Source)>);

    fn both_ways(arch: Arch, code: &Bytes, address: u64) -> [Option<Parts>; 2] {
        let address = LinkAddress(address);
        [
            to_return(arch, code, address, false),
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
    fn a_run_past_a_call_that_never_returns_gives_no_row() {
        let code = |callee: [u8; 2]| {
            let caller = [
                0x90, //                         0: nop
                0xe8, 0x01, 0x00, 0x00, 0x00, // 1: call 7
                0xc3, //                         6: ret
            ];
            Bytes([&caller[..], &callee].concat())
        };
        let (returning, spinning) = (code([0x90, 0xc3]), code([0xeb, 0xfe]));
        for (address, is_caller) in [(0, false), (6, true)] {
            let cfa =
                |code| Some(to_return(Arch::X86_64, code, LinkAddress(address), is_caller)?.cfa);
            assert_eq!(cfa(&returning), Some(Cfa::Register(7, 8)));
            assert_eq!(cfa(&spinning), None);
        }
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
        let code = Bytes::of_words(&words);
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
