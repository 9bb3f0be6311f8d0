//! Takes a row from DWARF call frame information.

use std::ops::Range;

use gimli::{CfaRule, RegisterRule, UnwindContext};

use super::row::{Cfa, Row, Source};
use crate::address::LinkAddress;
use crate::arch::{Arch, Register};
use crate::elf::Entry;

/// With the code that the row holds for.
pub fn row(
    arch: Arch,
    entry: &Entry<'_>,
    address: LinkAddress,
    context: &mut UnwindContext<usize>,
) -> Option<(Row, Range<LinkAddress>)> {
    let found = entry.row(address, context).ok()?;
    let general = |register: gimli::Register| {
        Register::try_from(register.0)
            .ok()
            .filter(|&number| number <= arch.pc())
    };
    let expression = |expression| entry.expression(expression).ok().map(Box::from);
    let source = |register: gimli::Register, rule: &RegisterRule<usize>| match *rule {
        RegisterRule::SameValue => general(register).map(Source::Register),
        RegisterRule::Offset(offset) => Some(Source::Saved(offset)),
        RegisterRule::ValOffset(offset) => Some(Source::Value(offset)),
        RegisterRule::Register(other) => general(other).map(Source::Register),
        RegisterRule::Expression(at) => expression(at).map(Source::SavedAtExpression),
        RegisterRule::ValExpression(value) => expression(value).map(Source::ValueOfExpression),
        RegisterRule::Undefined => Some(Source::Undefined),
        RegisterRule::Architectural | RegisterRule::Constant(_) => None,
    };
    let cfa = match *found.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => {
            Cfa::Register(general(register)?, offset)
        }
        CfaRule::Expression(at) => Cfa::Expression(expression(at)?),
    };
    // Only a return address that is declared undefined marks a root. One that isn't mentioned is in
    // its register.
    let column = entry.common().return_address_register();
    let return_address = match found.register(column) {
        Some(rule) => source(column, &rule)?,
        None => Source::Register(arch.link()?),
    };
    let is_signal_frame = entry.common().is_signal_trampoline();
    let others = found
        .registers()
        .filter(|(register, rule)| *register != column && *rule != RegisterRule::SameValue);
    let registers = others.filter_map(|(register, rule)| {
        Some((
            general(*register)?,
            source(*register, rule).unwrap_or(Source::Undefined),
        ))
    });
    let row = Row {
        is_signal_frame,
        ..Row::new(arch, cfa, return_address, registers.collect())
    };
    Some((
        row,
        LinkAddress(found.start_address())..LinkAddress(found.end_address()).min(entry.range().end),
    ))
}
