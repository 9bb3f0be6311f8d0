//! Chooses the functions of a module that its level asks for.

use std::collections::{BTreeMap, BTreeSet};

use gimli::{CfaRule, RegisterRule, UnwindContext, X86_64};
use rustc_hash::FxHashMap;

use super::coverage::Level;
use super::survey::Survey;
use super::system_calls::is_sigreturn;
use crate::address::LinkAddress;
use crate::elf::{CodeSymbol, Image};

#[derive(Default)]
pub struct Functions {
    pub entries: BTreeSet<LinkAddress>,
    /// The pieces that a compiler split off, each with the function that it is from: `foo.cold` and
    /// `foo.part.0`.
    pub parents: BTreeMap<LinkAddress, LinkAddress>,
    /// Each function with a checksum of every name that a call to it can have.
    pub names: BTreeSet<(LinkAddress, u32)>,
}

/// The name before the last `suffix` in it.
fn before<'a>(name: &'a [u8], suffix: &[u8]) -> Option<&'a [u8]> {
    name.windows(suffix.len())
        .rposition(|window| window == suffix)
        .map(|at| &name[..at])
}

impl Functions {
    pub fn of(image: &Image, symbols: &[CodeSymbol<'_>], survey: &Survey, level: Level) -> Self {
        let mut found = Self::default();
        let functions = || {
            symbols
                .iter()
                .filter(|symbol| symbol.is_function && level != Level::Minimal)
        };
        let mut by_name = FxHashMap::default();
        for symbol in functions() {
            by_name.extend([((symbol.name, symbol.unit), symbol.start)]);
        }
        for symbol in functions() {
            let (cold, part) = (
                before(symbol.name, b".cold").or(before(symbol.name, b".__part.")),
                before(symbol.name, b".part."),
            );
            let parent = cold.or(part).and_then(|name| {
                by_name
                    .get(&(name, symbol.unit))
                    .or(by_name.get(&(name, 0)))
            });
            found
                .parents
                .extend(parent.map(|&parent| (symbol.start, parent)));
            // Calls of an indirect function go to whichever version its resolver picks.
            let starts = if symbol.is_indirect {
                image.versions_of(symbol)
            } else {
                vec![symbol.start]
            };
            found.names.extend(
                starts
                    .iter()
                    .map(|&start| (start, crc32fast::hash(symbol.name))),
            );
            if cold.is_none() && (level == Level::AllFunctions || symbol.is_exported) {
                found.entries.extend(starts);
            }
        }
        if level == Level::AllFunctions {
            // Stripping takes the symbols of some functions, or of all but the exports, and leaves
            // their unwind entries.
            let named: BTreeMap<_, _> = functions()
                .map(|symbol| (symbol.start, symbol.end))
                .collect();
            let is_named = |start| {
                named
                    .range(..=start)
                    .next_back()
                    .is_some_and(|(&from, &end)| from == start || end > Some(start))
            };
            let described = survey
                .spans
                .iter()
                .filter(|span| span.stated_end.is_some())
                .map(|span| span.range.start);
            found
                .entries
                .extend(described.filter(|&start| !is_named(start) && image.stub(start).is_none()));
        }
        // A resolver bears the name of the function that it resolves.
        functions()
            .filter(|symbol| symbol.is_indirect)
            .for_each(|resolver| _ = found.entries.remove(&resolver.start));
        let mut context = UnwindContext::new();
        found.entries.retain(|&entry| {
            entry != image.entry_point() && is_entered_by_call(image, entry, &mut context)
        });
        found
    }

    /// Whether `address` is in the function at `entry`, or in its cold part.
    pub fn holds(&self, survey: &Survey, entry: LinkAddress, address: LinkAddress) -> bool {
        let span = |address| survey.span_at(address).map(|index| &survey.spans[index]);
        let is_inside = span(entry)
            .is_some_and(|own| (entry..own.stated_end.unwrap_or(own.range.end)).contains(&address));
        let start = span(address)
            .map(|span| span.range.start)
            .filter(|start| !self.entries.contains(start));
        is_inside || start.is_some_and(|start| self.parents.get(&start) == Some(&entry))
    }
}

/// The unwind table tells a function from a signal's trampoline, a thread's root or a piece of
/// another function.
fn is_entered_by_call(
    image: &Image,
    entry: LinkAddress,
    context: &mut UnwindContext<usize>,
) -> bool {
    // musl's trampoline has no table, and unwinders know it by these bytes.
    if image.bytes_at(entry).is_none() || is_sigreturn(image, entry) {
        return false;
    }
    let Some(table) = image.unwind_entry(entry) else {
        return true;
    };
    !table.common().is_signal_trampoline()
        && table.row(entry, context).is_ok_and(|row| {
            *row.cfa()
                == CfaRule::RegisterAndOffset {
                    register: X86_64::RSP,
                    offset: 8,
                }
                && row.register(X86_64::RA) == Some(RegisterRule::Offset(-8))
        })
}
