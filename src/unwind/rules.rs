//! Chooses the rule for an address, from the best source that covers it.

use std::collections::BTreeMap;

use gimli::UnwindContext;
use rustc_hash::FxHashMap;

use super::row::{Cfa, Row, RowId, Rule, Source};
use super::symbolic::Listing;
use super::{builtin, cfi, entries, interpreter, roots, scan};
use crate::address::LinkAddress;
use crate::arch::Arch;
use crate::elf::Image;
use crate::elf::instructions;

/// Holds the distinct rows that rules refer to: a few thousand, even for a large program.
#[derive(Default)]
pub struct Rules {
    rows: Vec<Row>,
    ids: FxHashMap<Row, RowId>,
    pub(super) context: UnwindContext<usize>,
}

/// The rows of one image's tables that have been read, by their first address. One row covers most
/// of a function's body, and so most new addresses.
#[derive(Default)]
pub struct KnownRows(BTreeMap<LinkAddress, TableRow>);

#[derive(Clone, Copy)]
struct TableRow {
    end: LinkAddress,
    function: LinkAddress,
    rule: Rule,
    is_signal_frame: bool,
    is_interpreter: bool,
}

impl Rules {
    /// The rule at `address`, and the start of its function as far as that is known.
    ///
    /// For a caller, `address` is the return address less one. `debug_file` is only asked for when
    /// the image's own tables have a gap.
    pub fn derive<'a>(
        &mut self,
        image: &'a Image,
        debug_file: impl FnOnce() -> Option<&'a Image>,
        known: &mut KnownRows,
        address: LinkAddress,
        is_caller: bool,
    ) -> (Rule, LinkAddress) {
        let Some(arch) = image.arch() else {
            return (Rule::Unknown, address);
        };
        let pc = address.plus(is_caller.into());
        // An interrupted thread may be anywhere in the trampoline, which never moves the stack
        // pointer.
        let mut starts = builtin::signal_return_offsets(arch)
            .into_iter()
            .take(if is_caller { 1 } else { 3 })
            .map(|back| pc.plus(-back));
        if let Some((row, start)) =
            starts.find_map(|at| Some((builtin::signal_return(arch, image.bytes_at(at)?)?, at)))
        {
            return (self.intern(arch, row), start);
        }
        if let Some(function) = image.go_function(address) {
            let row = builtin::go(arch, &function, address);
            return (
                row.map_or(Rule::Guess, |row| self.intern(arch, row)),
                function.range.start,
            );
        }
        let earlier = known
            .0
            .range(..=address)
            .next_back()
            .map(|(_, row)| *row)
            .filter(|row| address < row.end);
        let row = earlier.or_else(|| {
            let entry = image
                .unwind_entry(address)
                .or_else(|| debug_file()?.unwind_entry(address))?;
            let (row, range) = cfi::row(arch, &entry, address, &mut self.context)?;
            let is_interpreter = interpreter::frame_size(arch, &row, &range, &entry).is_some();
            let (is_signal_frame, rule) = (row.is_signal_frame, self.intern(arch, row));
            let row = TableRow {
                end: range.end,
                function: entry.range().start,
                rule,
                is_signal_frame,
                is_interpreter,
            };
            known.0.insert(range.start, row);
            Some(row)
        });
        let follows_call = || {
            image.bytes_around(address).is_some_and(|(before, after)| {
                let tail = [&before[before.len().saturating_sub(8)..], &after[..1]].concat();
                instructions::ends_in_call(arch, &tail)
            })
        };
        if is_caller && !row.is_some_and(|row| row.is_signal_frame) && !follows_call() {
            // `makecontext` and coroutine libraries plant the start of a function as the outermost
            // return address. Any function pointer on the stack looks like that, so the function
            // must be one that is known for a root.
            let planted = image
                .unwind_entry(pc)
                .filter(|entry| entry.range().start == pc);
            let is_planted = planted.is_some_and(|entry| {
                image
                    .bytes_at(pc)
                    .is_some_and(|code| builtin::is_context_root(arch, code))
                    || cfi::row(arch, &entry, pc, &mut self.context)
                        .is_some_and(|(row, _)| row.return_address == Source::Undefined)
            });
            let is_root = row.is_some_and(|row| row.rule == Rule::Root);
            return if is_planted || is_root {
                (Rule::Root, pc)
            } else {
                (Rule::NotAReturnAddress, address)
            };
        }
        let symbol = || image.symbol(address).filter(|symbol| symbol.is_sized);
        // The table in musl's debug file doesn't know that the child has no caller.
        if let Some(clone) = roots::clone_before(arch, image, address)
            && clone.child.contains(&address)
        {
            let function = row
                .map(|row| row.function)
                .or_else(|| Some(symbol()?.range.start));
            return (Rule::Root, function.unwrap_or(clone.child.start));
        }
        if let Some(row) = row {
            let own = match row.rule {
                Rule::Simple(simple) if row.is_interpreter && !is_caller => {
                    interpreter::own_row(arch, image, pc, self.row(simple.row))
                }
                _ => None,
            };
            let rule = own.map_or(row.rule, |own| self.intern(arch, own));
            return (rule, row.function);
        }
        if roots::is_start_up_code(arch, image, image.entry_point(), address) {
            return (Rule::Root, image.entry_point());
        }
        let symbol = symbol();
        let falls_out = is_caller
            && (image.is_entry(pc) || symbol.as_ref().is_some_and(|symbol| symbol.range.end <= pc));
        let row = scan::to_return(arch, image, pc, is_caller)
            .filter(|_| !falls_out)
            .or_else(|| match &symbol {
                Some(part) if part.name.ends_with(b".cold") => None,
                Some(whole) => scan::from_entry(arch, image, whole.range.start, address),
                None => Some(entries::nearest(arch, image, address)?.row),
            });
        (
            row.map_or(Rule::Guess, |row| self.intern(arch, row)),
            symbol.map_or(address, |symbol| symbol.range.start),
        )
    }

    /// Works out the size of the frame at `address` from its function's prologue.
    pub fn derive_from_sp(&mut self, image: &Image, address: LinkAddress) -> Option<Rule> {
        let arch = image.arch()?;
        let entry = entries::of(arch, image, address)?;
        let row = scan::from_entry_by_sp(arch, image, entry, address)?;
        Some(self.intern(arch, row))
    }

    /// The rule at `offset` in code of `size` bytes that a runtime generated and named.
    pub fn for_generated_code(&mut self, name: &[u8], offset: u64, size: u64) -> Rule {
        let row = builtin::python_trampoline(Arch::HOST, offset, size)
            .filter(|_| name.starts_with(b"py::"));
        row.map_or(Rule::Guess, |row| self.intern(Arch::HOST, row))
    }

    /// The rule at the first instruction of any x86-64 function.
    pub fn on_entry(&mut self) -> Rule {
        let arch = Arch::X86_64;
        self.intern(
            arch,
            Row::new(
                arch,
                Cfa::Register(arch.sp(), 8),
                Source::Saved(-8),
                Vec::new(),
            ),
        )
    }

    pub(super) fn intern(&mut self, arch: Arch, row: Row) -> Rule {
        if row.return_address == Source::Undefined {
            return Rule::Root;
        }
        let id = *self.ids.entry(row).or_insert_with_key(|row| {
            self.rows.push(row.clone());
            RowId(self.rows.len() as u32 - 1)
        });
        self.row(id)
            .simplified(arch, id)
            .map_or(Rule::General(id), Rule::Simple)
    }

    /// Whether the frame pointer leads to this frame's return address, if that is known.
    pub(super) fn is_framed(&self, rule: Rule) -> Option<bool> {
        match rule {
            Rule::Simple(simple) => Some(simple.is_framed),
            Rule::General(row) => Some(self.row(row).is_framed),
            Rule::Root | Rule::NotAReturnAddress => Some(false),
            Rule::Guess | Rule::Unknown => None,
        }
    }

    pub(super) fn row(&self, id: RowId) -> &Row {
        &self.rows[id.0 as usize]
    }
}
