//! Takes a closer look at the instructions around an address, where a walk has run into trouble.

use super::row::{Cfa, Row, Rule};
use super::rules::Rules;
use super::symbolic::{Listing, pushed, search};
use super::{cfi, entries, interpreter, roots, scan};
use crate::address::{LinkAddress, RuntimeAddress};
use crate::arch::Arch;
use crate::elf::Image;
use crate::elf::instructions::{self, Flow};

/// Of an address in a file.
#[derive(Clone, Copy, Debug, Default)]
pub struct Study {
    pub has_table: bool,
    /// The instructions put the return address where the rule has it.
    pub is_confirmed: bool,
    /// The rule that they give, where it isn't the table's.
    pub correction: Option<Rule>,
    /// The function has left the stack that it was called on, or is about to.
    pub switches_stack: bool,
    pub is_interpreter: bool,
    pub calls_interpreter: bool,
    /// A new thread starts here, where its parent goes on.
    pub follows_clone: bool,
}

/// Where the instructions from an address in generated code lead.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lead {
    /// To a return, which gives this rule.
    Returns(Rule),
    /// Out of generated code, by a jump to this address.
    Leaves(RuntimeAddress),
}

impl Rules {
    /// `address` and `is_caller` are as for [`Self::derive`], which gave `rule`.
    pub fn study(
        &mut self,
        image: &Image,
        address: LinkAddress,
        is_caller: bool,
        rule: Rule,
    ) -> Study {
        let Some(arch) = image.arch() else {
            return Study::default();
        };
        if let Some(function) = image.go_function(address) {
            return Study {
                has_table: true,
                switches_stack: function.switches_stack,
                ..Study::default()
            };
        }
        let pc = address.plus(is_caller.into());
        let row = match rule {
            Rule::Simple(simple) => Some(self.row(simple.row).clone()),
            Rule::General(row) => Some(self.row(row).clone()),
            _ => None,
        };
        let table = image.unwind_entry(address);
        // A `.cold` part and an interpreter have a frame from their first byte on.
        let starts_in_frame = table.as_ref().is_some_and(|table| {
            cfi::row(arch, table, table.range().start, &mut self.context)
                .is_none_or(|(first, _)| first.cfa != Cfa::Register(arch.sp(), pushed(arch)))
        });
        let entry = entries::of(arch, image, address).filter(|_| !starts_in_frame);
        let base = match row.as_ref().map(|row| &row.cfa) {
            Some(&Cfa::Register(base, _)) => base,
            _ => arch.sp(),
        };
        let from_entry = entry.and_then(|entry| {
            scan::run_until(arch, image, entry, &[base], |at| at.covers(address))
        });
        let mut scanned = [scan::to_return(arch, image, pc, is_caller), from_entry]
            .into_iter()
            .flatten();
        let agrees = |found: Row| {
            row.as_ref().is_some_and(|row| {
                row.cfa == found.cfa && row.return_address == found.return_address
            })
        };
        let is_confirmed = scanned.clone().any(agrees);
        let correction = scanned.next().filter(|_| !is_confirmed && row.is_some());
        let is_interpreter =
            interpreter::frame_size_at(arch, image, address, &mut self.context).is_some();
        let has_left = entry.is_some_and(|entry| has_left_stack(arch, image, entry, address));
        Study {
            has_table: table.is_some(),
            is_confirmed,
            correction: correction.map(|row| self.intern(arch, row)),
            switches_stack: has_left || (rule == Rule::Guess && will_leave_stack(arch, image, pc)),
            is_interpreter,
            calls_interpreter: is_caller
                && interpreter::is_called(arch, image, pc, &mut self.context),
            follows_clone: roots::clone_before(arch, image, address)
                .is_some_and(|clone| clone.shared.contains(&address)),
        }
    }

    /// Follows generated code from `address`, which is a return address for a caller. `code` has
    /// nothing but generated code, at its runtime addresses.
    pub fn lead(
        &mut self,
        code: &impl Listing,
        address: RuntimeAddress,
        is_caller: bool,
    ) -> Option<Lead> {
        let (arch, start) = (Arch::HOST, LinkAddress(address.0));
        if is_caller && !instructions::ends_in_call(arch, &code.bytes_before(start, 8)) {
            return None;
        }
        search(arch, code, start, |instruction, state| {
            match instruction.flow {
                Flow::Return => scan::row_at_exit(arch, code, instruction, state)
                    .filter(|row| {
                        scan::fits_calls(arch, code, row, is_caller.then_some(start), state)
                    })
                    .map(|row| Lead::Returns(self.intern(arch, row))),
                Flow::Jump(Some(target)) if code.bytes_at(target).is_none() => {
                    Some(Lead::Leaves(RuntimeAddress(target.0)))
                }
                _ => None,
            }
        })
    }
}

/// Whether the stack pointer at `address` isn't derived from the one at `entry`.
fn has_left_stack(
    arch: Arch,
    code: &impl Listing,
    entry: LinkAddress,
    address: LinkAddress,
) -> bool {
    let origin = search(arch, code, entry, |instruction, state| {
        instruction
            .covers(address)
            .then(|| state.value(arch.sp()).origin())
    });
    origin.is_some_and(|origin| origin != Some(arch.sp()))
}

/// Whether the stack pointer at the next exit is derived from neither of those at `address`.
fn will_leave_stack(arch: Arch, code: &impl Listing, address: LinkAddress) -> bool {
    let origin = search(arch, code, address, |instruction, state| {
        matches!(instruction.flow, Flow::Return | Flow::Jump(None))
            .then(|| state.value(arch.sp()).origin())
    });
    origin.is_some_and(|origin| origin != Some(arch.sp()) && origin != Some(arch.fp()))
}
