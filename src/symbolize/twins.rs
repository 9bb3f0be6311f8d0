//! Finds the other functions whose code a compiler or linker has merged with that of one.
//!
//! They mostly keep their symbols, at the same address. So do aliases, which are only more names
//! for one function, and the work here is to tell the two apart.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::demangle::{demangle, is_mangled};
use super::dwarf::{Definitions, Described, Dwarf, Language};
use super::signature::signature;
use crate::address::LinkAddress;
use crate::elf::instructions::{self, Flow};
use crate::elf::{CodeSymbol, Image, Linker, Symbol, without_clone_suffix};
use crate::text::Text;

/// A landing pad and a jump.
const LARGEST_THUNK: u64 = 9;
/// Further symbols at one address are ignored.
const MOST_TWINS: usize = 1024;

/// Where to look.
pub struct Sources<'a> {
    pub table: &'a Image,
    /// It has the code.
    pub image: &'a Image,
    pub dwarf: Option<&'a mut Dwarf>,
}

/// The functions that share some code.
pub struct Twins {
    /// The one that DWARF describes the code as, if it does.
    pub kept: Text,
    pub others: Vec<Text>,
    /// Calls of the others have been changed into calls of the kept one, in DWARF too.
    pub are_redirected: bool,
    /// gold leaves the line tables of all of them at that address.
    pub have_mixed_lines: bool,
}

#[derive(Default)]
pub struct Finder {
    /// By the start of a function.
    known: FxHashMap<LinkAddress, Option<Rc<Twins>>>,
    /// The functions that are only a jump, by where it leads.
    thunks: Option<FxHashMap<LinkAddress, Vec<LinkAddress>>>,
    by_unit: FxHashMap<usize, Option<Rc<Definitions>>>,
    in_all_units: Option<Option<Rc<Definitions>>>,
}

impl Finder {
    /// `None` if the code of `symbol` is that of one function.
    pub fn twins(&mut self, mut sources: Sources<'_>, symbol: &Symbol<'_>) -> Option<Rc<Twins>> {
        if let Some(known) = self.known.get(&symbol.range.start) {
            return known.clone();
        }
        let twins = self.find(&mut sources, symbol).map(Rc::new);
        self.known.insert(symbol.range.start, twins.clone());
        twins
    }

    fn find(&mut self, sources: &mut Sources<'_>, symbol: &Symbol<'_>) -> Option<Twins> {
        let start = symbol.range.start;
        let symbols = same_code(sources.table, symbol);
        let jumps = self.jumps_to(sources, start);
        if symbols.len() < 2 && jumps.is_empty() {
            return None;
        }
        let described = sources.dwarf.as_mut().and_then(|it| it.described(start));
        let functions = self.without_aliases(sources, symbols, described.as_ref());
        let stated = described.as_ref().map(|it| &it.linker_name[..]);
        let kept = [stated, Some(without_clone_suffix(symbol.name))]
            .into_iter()
            .flatten();
        let kept = kept
            .chain(functions.first().copied())
            .find(|it| functions.contains(it))?;
        let thunks = described.as_ref().and_then(|described| {
            (!jumps.is_empty()).then_some(())?;
            let defined = self.definitions(sources, start, described, &[kept], 1)?;
            Some(jumps.into_iter().filter(move |it| defined.contains(*it)))
        });
        let thunks: Vec<_> = thunks.into_iter().flatten().collect();
        let others = distinct_names(kept, &[&functions[..], &thunks].concat());
        (!others.is_empty()).then(|| Twins {
            kept: demangle(kept),
            others,
            are_redirected: !thunks.is_empty(),
            have_mixed_lines: sources.table.linker() == Linker::Gold,
        })
    }

    /// The names that stand for functions of the source. Those of assembly code are all aliases.
    fn without_aliases<'a>(
        &mut self,
        sources: &mut Sources<'_>,
        mut symbols: Vec<CodeSymbol<'a>>,
        described: Option<&Described>,
    ) -> Vec<&'a [u8]> {
        let language = described.map(|it| it.language);
        if language == Some(Language::Assembly) {
            return Vec::new();
        }
        // Rust has no way to make an alias, and the others have no need to mangle one.
        let is_in_doubt = symbols.len() > 1
            && language != Some(Language::Rust)
            && !symbols.iter().all(|it| is_mangled(it.name));
        if is_in_doubt {
            let names: Vec<_> = symbols.iter().map(|it| it.name).collect();
            let may_fold = sources.table.linker() != Linker::Unknown;
            // A compiler only merges within a unit.
            let enough = if may_fold { names.len() } else { 1 };
            match described
                .and_then(|it| self.definitions(sources, symbols[0].start, it, &names, enough))
            {
                Some(defined) => {
                    symbols.retain(|it| is_mangled(it.name) || defined.contains(it.name))
                }
                None => keep_likely_functions(&mut symbols, may_fold),
            }
        }
        let names = symbols.into_iter().map(|it| it.name);
        names.filter(|name| !is_special(name)).collect()
    }

    /// Those of the unit at `address` if it has `enough` of `names`, and otherwise those of all
    /// units. With link-time optimisation, the code's unit defines nothing.
    fn definitions(
        &mut self,
        sources: &mut Sources<'_>,
        address: LinkAddress,
        described: &Described,
        names: &[&[u8]],
        enough: usize,
    ) -> Option<Rc<Definitions>> {
        let dwarf = sources.dwarf.as_deref_mut()?;
        let near = self.by_unit.entry(described.unit);
        let near = near.or_insert_with(|| dwarf.definitions_at(address).map(Rc::new));
        let count = |found: &Definitions| names.iter().filter(|it| found.contains(**it)).count();
        if near.as_deref().is_some_and(|near| count(near) >= enough) {
            return near.clone();
        }
        let all = self
            .in_all_units
            .get_or_insert_with(|| dwarf.all_definitions().map(Rc::new));
        all.clone().filter(|all| count(all) > 0)
    }

    /// When both functions need an address of their own, GCC leaves a jump in place of one, and
    /// sends its callers to the other. Unlike a tail call in the source, the jump has no DWARF.
    fn jumps_to<'a>(&mut self, sources: &mut Sources<'a>, target: LinkAddress) -> Vec<&'a [u8]> {
        let Sources { table, image, .. } = *sources;
        let Some(dwarf) = sources.dwarf.as_deref_mut() else {
            return Vec::new();
        };
        let thunks = self.thunks.get_or_insert_with(|| thunks(table, image));
        let starts = thunks.get(&target).into_iter().flatten().take(MOST_TWINS);
        starts
            .filter(|&&start| dwarf.described(start).is_none())
            .filter_map(|&start| Some(without_clone_suffix(table.symbol(start)?.name)))
            .filter(|name| !is_special(name))
            .collect()
    }
}

/// The function symbols that have the range of `symbol`, each name once.
fn same_code<'a>(table: &'a Image, symbol: &Symbol<'_>) -> Vec<CodeSymbol<'a>> {
    let mut found: Vec<_> = table
        .symbols_at(symbol.range.start)
        .filter(|it| it.is_function && !it.is_indirect && it.end == Some(symbol.range.end))
        .take(MOST_TWINS)
        .map(|it| CodeSymbol {
            name: without_clone_suffix(it.name),
            ..it
        })
        .collect();
    found.sort_by_key(|it| (it.name, !it.is_secondary));
    found.dedup_by_key(|it| it.name);
    found
}

fn thunks(table: &Image, image: &Image) -> FxHashMap<LinkAddress, Vec<LinkAddress>> {
    let target = |symbol: &CodeSymbol<'_>| {
        let code = image.bytes_at(symbol.start)?;
        let code = code.get(..(symbol.end?.0 - symbol.start.0) as usize)?;
        let mut body = instructions::decode_all(image.arch()?, code, symbol.start);
        let (first, _) = body.find(|(_, bytes)| !LANDING_PADS.contains(bytes))?;
        match first.flow {
            Flow::Jump(target) => target,
            _ => None,
        }
    };
    let mut thunks = FxHashMap::<_, Vec<_>>::default();
    for symbol in table.small_functions(LARGEST_THUNK) {
        if let Some(starts) = target(&symbol).map(|target| thunks.entry(target).or_default()) {
            starts.extend((starts.last() != Some(&symbol.start)).then_some(symbol.start));
        }
    }
    thunks
}

/// `endbr64`, `endbr32` and `bti c`.
const LANDING_PADS: [&[u8]; 3] = [
    &[0xf3, 0x0f, 0x1e, 0xfa],
    &[0xf3, 0x0f, 0x1e, 0xfb],
    &[0x5f, 0x24, 0x03, 0xd5],
];

/// Without DWARF, nothing proves that one of several C names is no alias. But a library's aliases
/// are weak or versioned, or come with a reserved name, and GCC only merges local functions.
fn keep_likely_functions(symbols: &mut Vec<CodeSymbol<'_>>, linker_may_fold: bool) {
    let has_reserved_name = symbols.iter().any(|it| it.name.starts_with(b"_"));
    let names: Vec<_> = symbols.iter().map(|it| it.name).collect();
    let is_for_large_files = |name: &[u8]| {
        name.strip_suffix(b"64")
            .is_some_and(|it| names.contains(&it))
    };
    symbols.retain(|it| {
        let could_be_merged = linker_may_fold || it.unit != 0;
        is_mangled(it.name)
            || (could_be_merged
                && !has_reserved_name
                && !it.is_secondary
                && !is_for_large_files(it.name))
    });
}

/// C++'s thunks, clones and initialisers of thread-locals are no functions of the source, and
/// allocators make aliases of all the forms of `new` and `delete`, as libstdc++ does of its set-up.
fn is_special(name: &[u8]) -> bool {
    let starts = [
        "_ZT",
        "_ZG",
        "_Znw",
        "_Zna",
        "_Zdl",
        "_Zda",
        "_ZSt21ios_base_library_init",
    ];
    starts
        .iter()
        .any(|start| name.starts_with(start.as_bytes()))
}

/// Those of `symbols` other than `kept`. The variants of a constructor are one function, and
/// overloads are several.
fn distinct_names(kept: &[u8], symbols: &[&[u8]]) -> Vec<Text> {
    let (own, own_signature) = (demangle(kept), signature(kept));
    let name = |symbol: &&[u8]| {
        let name = demangle(symbol);
        if name != own {
            return Some(name);
        }
        let signature = signature(symbol);
        (signature != own_signature).then(|| [name.bytes(), signature.bytes()].concat().into())
    };
    let mut names: Vec<Text> = symbols.iter().filter_map(name).collect();
    names.sort();
    names.dedup();
    names
}
