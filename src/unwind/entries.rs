//! Finds where a function starts in code that has neither tables nor symbols, as musl is shipped.
//!
//! That is only needed where no return can be reached, as in the functions that call `main` and a
//! thread's function. A function starts after an instruction that may not go on, and so do many of
//! its blocks. But taken for an entry, a block in the body makes its next call without a proper
//! frame, or returns from the wrong depth.

use super::row::{Cfa, Row};
use super::scan;
use super::symbolic::{Listing, State, Value, pushed, search};
use crate::address::LinkAddress;
use crate::arch::Arch;
use crate::elf::Image;
use crate::elf::instructions::{self, Flow, Instruction};

/// How far back an entry is looked for, in bytes.
const FARTHEST: usize = 8 << 10;
/// How many places are tried, and how many of those that look like an entry are followed.
const MOST_PLACES: usize = 256;
const MOST_ENTRIES: usize = 8;

pub struct Found {
    pub entry: LinkAddress,
    /// For the address that was asked about.
    pub row: Row,
}

/// The start of the function at `address`, from the best source that knows it.
pub fn of(arch: Arch, image: &Image, address: LinkAddress) -> Option<LinkAddress> {
    let symbol = || image.symbol(address);
    (image.unwind_entry(address).map(|entry| entry.range().start))
        .or_else(|| Some(symbol().filter(|symbol| symbol.is_sized)?.range.start))
        .or_else(|| Some(nearest(arch, image, address)?.entry))
        .or_else(|| Some(symbol()?.range.start))
}

/// The nearest place before `address` that behaves as an entry, and leads there.
pub fn nearest(arch: Arch, code: &impl Listing, address: LinkAddress) -> Option<Found> {
    // 32-bit code pushes its arguments, so a block in the body passes for an entry too often.
    if arch == Arch::X86 {
        return None;
    }
    let places = places_before(arch, code, address);
    let mut entries = (places.into_iter().rev().take(MOST_PLACES))
        .filter(|place| behaves_as_entry(arch, code, place.address) || is_thunk(arch, code, place))
        .take(MOST_ENTRIES);
    entries.find_map(|Place { address: entry, .. }| {
        let row = search(arch, code, entry, |instruction, state| {
            instruction.covers(address).then(|| {
                let row = scan::row_after_entry(arch, &[arch.fp(), arch.sp()], state)?;
                // Without that evidence, the run may have fallen out of the function before.
                holds_on(arch, code, instruction.address, &row)
                    .unwrap_or(state.calls.is_empty())
                    .then_some(row)
            })
        })??;
        Some(Found { entry, row })
    })
}

/// Where a function may start.
struct Place {
    address: LinkAddress,
    /// Nothing runs into it, not even a call that returns.
    is_apart: bool,
}

/// The instructions up to `address` that follow a jump, a return, a trap or a call.
fn places_before(arch: Arch, code: &impl Listing, address: LinkAddress) -> Vec<Place> {
    // x86's instructions fall into step soon after a start in the middle of one.
    let end = LinkAddress(address.0 & !3);
    let mut at = end.plus(-(code.bytes_before(end, FARTHEST).len() as i64));
    let (bytes, mut places, mut previous) = (code.bytes_at(at), Vec::new(), Flow::Trap);
    let mut rest = bytes.as_deref().unwrap_or_default();
    while let Some(instruction) = instructions::decode(arch, rest, at).filter(|_| at <= address) {
        let may_start = !matches!(previous, Flow::Next | Flow::Branch(_));
        // The gap between two sections is filled with zeros.
        let is_gap = may_start && arch != Arch::Aarch64 && rest.starts_with(&[0]);
        if !is_gap && instruction.flow != Flow::Padding {
            if may_start && instruction.flow != Flow::Trap {
                let is_apart = !matches!(previous, Flow::Call(_));
                places.push(Place {
                    address: at,
                    is_apart,
                });
            }
            previous = instruction.flow;
        } else if may_start {
            previous = Flow::Padding;
        }
        let length = if is_gap { 1 } else { instruction.length };
        (at, rest) = (
            at.plus(length.into()),
            rest.get(length.into()..).unwrap_or_default(),
        );
    }
    places
}

/// Whether the code only passes its call on through a pointer, as the wrapper in musl's `qsort`
/// does. A switch takes longer to find its target.
fn is_thunk(arch: Arch, code: &impl Listing, place: &Place) -> bool {
    let mut length = 0;
    let found = search(arch, code, place.address, |instruction, state| {
        length += 1;
        match instruction.flow {
            Flow::Next if length == 1 => None,
            Flow::Jump(None) => {
                Some(instruction.table.is_none() && state.on_stack(arch, arch.sp()) == Some(0))
            }
            _ => Some(false),
        }
    });
    place.is_apart && found == Some(true)
}

/// Asks `judge` about the first call or exit that is reached from `start`, and which of them it is.
fn at_first_event(
    arch: Arch,
    code: &impl Listing,
    start: LinkAddress,
    judge: impl Fn(bool, &State) -> bool,
) -> Option<bool> {
    search(arch, code, start, |instruction: &Instruction, state| {
        let is_call = matches!(instruction.flow, Flow::Call(_));
        (is_call || scan::leaves_function(arch, code, instruction)).then(|| judge(is_call, state))
    })
}

/// Whether the code at `place` builds a frame before its first call, or leaves without one.
pub fn behaves_as_entry(arch: Arch, code: &impl Listing, place: LinkAddress) -> bool {
    let judge = |is_call: bool, state: &State| {
        let sp = state.on_stack(arch, arch.sp());
        match arch.link() {
            Some(link) if is_call => state.slot_of(arch, link).is_some(),
            Some(link) => sp == Some(0) && state.value(link) == Value::original(link),
            None if !is_call => sp == Some(0),
            None => sp.map_or_else(
                || state.on_stack(arch, arch.fp()) == Some(-pushed(arch)),
                |sp| is_aligned(pushed(arch).wrapping_sub(sp)),
            ),
        }
    };
    at_first_event(arch, code, place, judge) == Some(true)
}

fn is_aligned(frame_size: i64) -> bool {
    frame_size > 0 && frame_size % 16 == 0
}

/// Whether the first call or exit from `address` on fits `row`, if there is one.
fn holds_on(arch: Arch, code: &impl Listing, address: LinkAddress, row: &Row) -> Option<bool> {
    at_first_event(arch, code, address, |is_call, state| {
        let (&Cfa::Register(base, cfa), Some(sp)) = (&row.cfa, state.place(arch.sp(), 0)) else {
            return true;
        };
        let size = cfa.wrapping_sub(sp.offset);
        base != sp.base
            || if is_call {
                is_aligned(size)
            } else {
                size == pushed(arch)
            }
    })
}

#[cfg(test)]
mod tests {
    use super::super::row::Source;
    use super::super::symbolic::Bytes;
    use super::*;

    #[test]
    fn a_function_that_never_returns_between_two_others() {
        let code = Bytes(vec![
            0x50, //                          0: push rax
            0xff, 0xd0, //                    1: call rax
            0x55, //                          3: push rbp
            0x53, //                          4: push rbx
            0x51, //                          5: push rcx
            0xff, 0xd7, //                    6: call rdi
            0xeb, 0x00, //                    8: jmp 10
            0xff, 0xd3, //                   10: call rbx
            0xe8, 0x00, 0x10, 0x00, 0x00, // 12: call elsewhere
            0x48, 0xff, 0xcf, //             17: dec rdi
            0xff, 0xe6, //                   20: jmp rsi
        ]);
        let found = |address| {
            let found = nearest(Arch::X86_64, &code, LinkAddress(address))?;
            Some((found.entry.0, found.row.cfa))
        };
        assert_eq!(found(11), Some((3, Cfa::Register(7, 32))));
        assert_eq!(found(4), Some((3, Cfa::Register(7, 16))));
        assert_eq!(found(17), None, "the frame of the function before it");
    }

    #[test]
    fn a_thunk_after_the_gap_between_two_sections() {
        let code = |before: &[u8]| Bytes([before, &[0xff, 0xe2]].concat()); // jmp rdx
        let entry = |before| {
            Some(
                nearest(Arch::X86_64, &code(before), LinkAddress(4))?
                    .entry
                    .0,
            )
        };
        assert_eq!(entry(&[0xc3, 0, 0, 0]), Some(4));
        assert_eq!(entry(&[0x90, 0x90, 0xff, 0xd0]), None, "after a call");
    }

    #[test]
    fn on_aarch64_an_entry_saves_its_return_address() {
        let code = Bytes::of_words(&[
            0xd65f_03c0, //  0: ret
            0xa9bd_7bfd, //  4: stp x29, x30, [sp, #-48]!
            0x9100_03fd, //  8: mov x29, sp
            0x9400_0100, // 12: bl elsewhere
            0xd63f_02a0, // 16: blr x21
            0x9400_0100, // 20: bl elsewhere
        ]);
        let Found { entry, row } = nearest(Arch::Aarch64, &code, LinkAddress(19)).unwrap();
        assert_eq!(
            (entry.0, row.cfa, row.return_address),
            (4, Cfa::Register(29, 48), Source::Saved(-40))
        );
    }
}
