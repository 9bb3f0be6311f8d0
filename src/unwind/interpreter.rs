//! Knows an interpreter that is written in assembly, as LuaJIT's is, by its table.
//!
//! That has a single row, for the frame that each of its entries builds. The row is wrong while the
//! frame is built or taken down, and in the interpreter's own subroutines. Compiled traces are
//! jumped to, and run below that frame.

use std::ops::Range;

use gimli::UnwindContext;

use super::row::{Cfa, Row, Source};
use super::symbolic::{Listing, call_target, pushed, search};
use super::{cfi, scan};
use crate::address::LinkAddress;
use crate::arch::{Arch, Register};
use crate::elf::instructions::{self, Flow, Move};
use crate::elf::{Entry, Image};

/// The `.cold` part of a function can have such a table too, but is smaller.
const SMALLEST: u64 = 8 << 10;

/// LuaJIT's functions that enter it by a tail call, and so leave no frame in their own library.
const TAIL_CALLERS: [&[u8]; 2] = [b"lua_call", b"lua_resume"];

/// The size of the interpreter's frame, if `entry` is one's. `row` holds for `range`.
pub fn frame_size(
    arch: Arch,
    row: &Row,
    range: &Range<LinkAddress>,
    entry: &Entry<'_>,
) -> Option<i64> {
    let Cfa::Register(base, size) = row.cfa else {
        return None;
    };
    let is_whole = range.end.0.wrapping_sub(range.start.0) >= SMALLEST && *range == entry.range();
    (is_whole && base == arch.sp() && size > pushed(arch)).then_some(size)
}

pub fn frame_size_at(
    arch: Arch,
    image: &Image,
    address: LinkAddress,
    context: &mut UnwindContext<usize>,
) -> Option<i64> {
    let entry = image.unwind_entry(address)?;
    let (row, range) = cfi::row(arch, &entry, address, context)?;
    frame_size(arch, &row, &range, &entry)
}

/// The row at `address` in an interpreter, where the instructions show that its `table` is wrong.
pub fn own_row(arch: Arch, code: &impl Listing, address: LinkAddress, table: &Row) -> Option<Row> {
    in_prologue(arch, code, address, table)
        .or_else(|| before_return(arch, code, address).filter(|row| row.cfa != table.cfa))
}

/// An entry pushes the registers that `table` lists, and then makes room for the rest of the frame.
fn in_prologue(arch: Arch, code: &impl Listing, address: LinkAddress, table: &Row) -> Option<Row> {
    let slot = |(_, source): &(Register, Source)| match *source {
        Source::Saved(slot) => Some(slot),
        _ => None,
    };
    let (&Cfa::Register(sp, size), Some(lowest)) =
        (&table.cfa, table.registers.iter().filter_map(slot).min())
    else {
        return None;
    };
    let (bytes, mut top) = (code.bytes_at(address)?, lowest);
    for (_, bytes) in
        instructions::decode_all(arch, &bytes, address).take(table.registers.len() + 1)
    {
        match *instructions::moves(arch, bytes) {
            [Move::Store { .. }, Move::Set { to, offset, .. }] if to == sp => {
                top = top.wrapping_sub(offset);
            }
            [Move::Set { to, from, offset }]
                if [to, from] == [sp; 2] && offset.wrapping_add(size) == lowest.wrapping_neg() =>
            {
                let mut row = table.clone();
                row.cfa = Cfa::Register(sp, top.wrapping_neg());
                row.registers.retain(|saved| slot(saved) >= Some(top));
                return (arch.link().is_none() && top < 0).then_some(row);
            }
            _ => break,
        }
    }
    None
}

/// In an epilogue, or in a subroutine that has no frame.
fn before_return(arch: Arch, code: &impl Listing, address: LinkAddress) -> Option<Row> {
    let row = search(
        arch,
        code,
        address,
        |instruction, state| match instruction.flow {
            Flow::Return => Some(scan::row_at_exit(arch, code, instruction, state)),
            Flow::Call(_) => Some(None),
            _ => None,
        },
    )??;
    matches!(row.cfa, Cfa::Register(base, _) if base == arch.sp()).then_some(row)
}

/// Whether the call before `return_address` can lead into an interpreter, so that this is the
/// return address in its frame.
pub fn is_called(
    arch: Arch,
    image: &Image,
    return_address: LinkAddress,
    context: &mut UnwindContext<usize>,
) -> bool {
    let dispatch = call_target(arch, image, return_address).and_then(|target| {
        search(arch, image, target, |instruction, state| {
            if instruction.flow != Flow::Jump(None) {
                return None;
            }
            let size = pushed(arch).wrapping_sub(state.on_stack(arch, arch.sp())?);
            let is_inside = match image.stub(instruction.address) {
                Some((_, name)) => size == pushed(arch) && TAIL_CALLERS.contains(&name?),
                None => frame_size_at(arch, image, instruction.address, context) == Some(size),
            };
            is_inside.then_some(())
        })
    });
    dispatch.is_some()
}

#[cfg(test)]
mod tests {
    use super::super::symbolic::Bytes;
    use super::*;

    #[test]
    fn the_one_row_gives_way_in_the_prologue_the_epilogue_and_a_subroutine() {
        let code = Bytes(vec![
            0x55, //                    0: push rbp
            0x53, //                    1: push rbx
            0x48, 0x83, 0xec, 0x28, //  2: sub rsp, 0x28
            0xff, 0xe0, //              6: jmp rax
            0x48, 0x83, 0xec, 0x10, //  8: sub rsp, 0x10, on the way to a trace
            0xff, 0xe0, //             12: jmp rax
            0x48, 0x83, 0xc4, 0x28, // 14: add rsp, 0x28
            0x5b, //                   18: pop rbx
            0x5d, //                   19: pop rbp
            0xc3, //                   20: ret
        ]);
        let saved = vec![(3, Source::Saved(-24)), (6, Source::Saved(-16))];
        let table = Row::new(Arch::X86_64, Cfa::Register(7, 64), Source::Saved(-8), saved);
        let own = |address| {
            let row = own_row(Arch::X86_64, &code, LinkAddress(address), &table)?;
            Some((row.cfa, row.registers.len()))
        };
        for (address, size, saved) in [(0, 8, 0), (1, 16, 1), (2, 24, 2), (19, 16, 1), (20, 8, 0)] {
            assert_eq!(own(address), Some((Cfa::Register(7, size), saved)));
        }
        assert_eq!([own(6), own(8), own(14)], [None, None, None]);
    }
}
