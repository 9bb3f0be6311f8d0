//! Finds an address's inline chain in DWARF. Only the units that are hit get parsed.
#![expect(
    clippy::arc_with_non_send_sync,
    reason = "gimli and addr2line ask for an `Arc`"
)]

mod call_sites;
mod declarations;
mod definitions;
mod files;
mod languages;
mod merging;
mod undeclared;
mod units;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use addr2line::{Context, LookupContinuation, LookupResult};
use gimli::Reader as _;
use rustc_hash::FxHashMap;

use self::declarations::{Declaration, Declarations};
pub use self::definitions::Definitions;
use self::files::{Reader, Split, Store};
pub use self::languages::Language;
pub use self::merging::Described;
use self::undeclared::{Source, Undeclared};
use self::units::Units;
use super::demangle::{demangle, is_mangled, overload};
use super::signature::signature;
use super::{Binary, Identity, Level, Search};
use crate::address::LinkAddress;
use crate::elf::Image;
use crate::text::Text;

/// A file and a line.
pub type Place = (Rc<Text>, u32);

/// Looks up the symbol table's name for an address.
pub type SymbolName<'a> = &'a dyn Fn() -> Option<&'a [u8]>;

struct Parsed<'a> {
    units: Units<'a>,
    split: Split<'a>,
    declarations: Declarations<'a>,
    /// The functions that were not inlined, by the address of their entry in memory.
    outermost: FxHashMap<usize, Rc<Identity>>,
    undeclared: Undeclared,
    paths: Paths,
    problems: Vec<String>,
}

/// By the address of the text that a context holds.
#[derive(Default)]
struct Paths(RefCell<FxHashMap<usize, Rc<Text>>>);

impl Paths {
    fn get(&self, unit: Option<gimli::UnitRef<'_, Reader<'_>>>, file: &str) -> Rc<Text> {
        let mut known = self.0.borrow_mut();
        let path = known.entry(file.as_ptr() as usize);
        path.or_insert_with(|| Rc::new(declarations::exact_path(unit, file)))
            .clone()
    }
}

self_cell::self_cell!(
    struct Cell {
        owner: Store,
        #[not_covariant]
        dependent: Parsed,
    }
);

pub struct Dwarf(Cell);

impl Dwarf {
    /// `image` is the binary's own, or its debug file.
    pub fn open(binary: Arc<Binary>, image: Arc<Image>, search: &Search) -> Result<Self, String> {
        let cell = Cell::try_new(Store::default(), |store| {
            let mut problems = Vec::new();
            let supplement = binary
                .supplement(&image, |id| search.by_build_id(id))
                .unwrap_or_else(|problem| {
                    problems.push(problem);
                    None
                });
            let mut sections = store.sections(image.clone(), false)?;
            if let Some(supplement) = supplement {
                sections.set_sup(store.sections(Arc::new(supplement), false)?);
            }
            let sections = Arc::new(sections);
            let units = Units::new(sections.clone(), store).map_err(|error| error.to_string())?;
            let (split, declarations) = (Split::new(binary, image), Declarations::new(sections));
            Ok::<_, String>(Parsed {
                units,
                split,
                declarations,
                outermost: Default::default(),
                undeclared: Default::default(),
                paths: Default::default(),
                problems,
            })
        });
        cell.map(Self)
    }

    /// The chain, innermost first; or where no function covers the address, its line if it has one.
    pub fn resolve(
        &mut self,
        address: LinkAddress,
        symbol: SymbolName<'_>,
        search: &Search,
    ) -> Result<Vec<Level>, Option<Place>> {
        self.0.with_dependent_mut(|store, parsed| {
            parsed
                .resolve(address, symbol, store, search)
                .unwrap_or_else(|error| {
                    note(&mut parsed.problems, format!("damaged DWARF: {error}"));
                    Err(None)
                })
        })
    }

    /// Gives `bare`, a symbol that has lines but no entry, the place of its code.
    pub fn place_symbol(&mut self, range: Range<LinkAddress>, bare: Identity) -> Rc<Identity> {
        self.0.with_dependent_mut(|_, parsed| {
            let placed = parsed.units.with_unit(range.start, |context, unit| {
                let mut source = Source {
                    context,
                    unit,
                    declarations: &mut parsed.declarations,
                    path: &|file| parsed.paths.get(Some(unit), file),
                };
                let range = range.start.0..range.end.0;
                Some(
                    parsed
                        .undeclared
                        .place_symbol(&mut source, range, bare.clone()),
                )
            });
            placed.unwrap_or_else(|| Rc::new(bare))
        })
    }

    /// The first of the lines that are given for `address`. Everything else goes by the last.
    pub fn first_line(&mut self, address: LinkAddress) -> Option<u32> {
        self.0.with_dependent_mut(|_, parsed| {
            parsed.units.with_unit(address, |_, unit| {
                let mut rows = unit.line_program.clone()?.rows();
                loop {
                    let (_, row) = rows.next_row().ok()??;
                    if row.address() == address.0 && !row.end_sequence() {
                        return u32::try_from(row.line()?.get()).ok();
                    }
                }
            })
        })
    }

    pub fn problems(&self) -> Vec<String> {
        self.0.with_dependent(|_, parsed| parsed.problems.clone())
    }
}

/// A damaged file tends to go wrong in many places, and the first few say enough.
fn note(problems: &mut Vec<String>, problem: String) {
    if problems.len() < 3 && !problems.contains(&problem) {
        problems.push(problem);
    }
}

impl<'a> Parsed<'a> {
    fn resolve(
        &mut self,
        address: LinkAddress,
        symbol: SymbolName<'_>,
        store: &'a Store,
        search: &Search,
    ) -> gimli::Result<Result<Vec<Level>, Option<Place>>> {
        match self.units.single(address) {
            Ok(None) => return Ok(Err(None)),
            Ok(Some(single)) => {
                let sections = self.units.sections.clone();
                if let Ok(found) = self.resolve_in(
                    &single.context,
                    Some(single.unit.unit_ref(&sections)),
                    address,
                    symbol,
                    store,
                    search,
                ) {
                    return Ok(found);
                }
            }
            Err(()) => {}
        }
        let whole = self.units.whole()?;
        let found = self.resolve_in(&whole, None, address, symbol, store, search)?;
        if matches!(found, Err(None)) {
            self.units.check(address)?;
        }
        Ok(found)
    }

    /// `unit` is the one that `context` has, if it has only one.
    fn resolve_in(
        &mut self,
        context: &Context<Reader<'a>>,
        unit: Option<gimli::UnitRef<'_, Reader<'a>>>,
        address: LinkAddress,
        symbol: SymbolName<'_>,
        store: &'a Store,
        search: &Search,
    ) -> gimli::Result<Result<Vec<Level>, Option<Place>>> {
        let Self {
            split,
            declarations,
            outermost,
            undeclared,
            paths,
            problems,
            ..
        } = self;
        let mut lookup = context.find_frames(address.0);
        let mut found = loop {
            lookup = match lookup {
                LookupResult::Output(found) => break found?,
                LookupResult::Load { load, continuation } => continuation.resume(
                    split
                        .load(&load, store, search)
                        .map_err(|problem| note(problems, problem))
                        .ok(),
                ),
            };
        };
        let mut frames = Vec::new();
        while let Some(frame) = found.next()? {
            frames.push(frame);
        }
        // When units overlap, addr2line may name another than the one it took the frames from.
        let outer = frames.last().and_then(|frame| frame.dw_die_offset);
        let entry_in = |unit| declarations::entry_point(unit, outer?, address);
        let likely = unit.or_else(|| context.find_dwarf_and_unit(address.0).skip_all_loads());
        let unit = unit.or_else(|| likely.filter(|&unit| entry_in(unit).is_some()));
        let path = |file: &str| paths.get(likely, file);
        let place = |location: Option<&addr2line::Location<'_>>| {
            let file = location?.file.filter(|file| !file.is_empty())?;
            Some((path(file), location?.line.unwrap_or(0)))
        };
        let Some(outer) = outer else {
            return Ok(Err(frames
                .first()
                .and_then(|frame| place(frame.location.as_ref()))));
        };
        let mut chain = Vec::with_capacity(frames.len());
        for frame in &frames {
            let declared = match unit.zip(frame.dw_die_offset) {
                Some((unit, offset)) => declarations.describe(unit, offset)?,
                None => {
                    let name = frame
                        .function
                        .as_ref()
                        .map(|function| function.name.to_slice())
                        .transpose()?;
                    Rc::new(Declaration::named(&name.unwrap_or_default()))
                }
            };
            let (file, line) = place(frame.location.as_ref()).unzip();
            // With line tables only, nothing says where a function is from but its code.
            let mut placed = |identity: &Rc<Identity>| {
                let bare = || Identity {
                    file: file.clone(),
                    ..Identity::clone(identity)
                };
                match (&identity.file, unit.zip(frame.dw_die_offset)) {
                    (Some(_), _) => identity.clone(),
                    (None, None) => Rc::new(bare()),
                    (None, Some((unit, offset))) => {
                        let mut source = Source {
                            context,
                            unit,
                            declarations,
                            path: &path,
                        };
                        undeclared.place(&mut source, offset, bare)
                    }
                }
            };
            let function = if chain.len() + 1 < frames.len() {
                placed(&declared.identity)
            } else {
                let key = unit.map_or(address.0 as usize, |unit| {
                    declarations::address_of(unit, outer)
                });
                let identity = outermost.entry(key).or_insert_with(|| {
                    let language = unit.map(Language::of);
                    placed(&Rc::new(outer_identity(&declared, symbol(), language)))
                });
                identity.clone()
            };
            chain.push(Level {
                function,
                file,
                line: line.unwrap_or(0),
            });
        }
        if chain
            .last()
            .is_some_and(|level| level.function.name.bytes().is_empty())
        {
            return Ok(Err(frames
                .last()
                .and_then(|frame| place(frame.location.as_ref()))));
        }
        // A missing dwz file takes the names of inlined functions with it.
        chain.retain(|level| !level.function.name.bytes().is_empty());
        Ok(Ok(chain))
    }
}

/// A function that wasn't inlined also has what its symbol says.
fn outer_identity(
    declared: &Declaration,
    symbol: Option<&[u8]>,
    language: Option<Language>,
) -> Identity {
    let mut identity = Identity {
        name: outer_name(declared, symbol, language),
        named: true,
        ..Identity::clone(&declared.identity)
    };
    if let Some(symbol) = symbol.filter(|_| !declared.is_mangled) {
        identity.particulars.signature = signature(symbol);
        if identity.file.is_none() {
            identity.variant ^= overload(symbol);
        }
    }
    identity
}

/// The symbol table knows which of a C function's aliases is the public one. DWARF knows which of
/// the functions that the linker folded together the lines are from, and what a function whose
/// symbol nothing decodes is called in its source.
fn outer_name(declared: &Declaration, symbol: Option<&[u8]>, language: Option<Language>) -> Text {
    let name = &declared.identity.name;
    // GCC numbers a nested function, as in `inner.0`.
    let is_nested = |symbol| {
        let (bare, number) = str::from_utf8(symbol).ok()?.split_once('.')?;
        Some(number.parse::<u32>().is_ok() && name.decoded().rsplit("::").next() == Some(bare))
    };
    match symbol {
        Some(symbol) if is_nested(symbol) == Some(true) => name.clone(),
        _ if declared.is_mangled => name.clone(),
        Some(symbol)
            if !is_mangled(symbol)
                && (symbol == b"MAIN__" || symbol.strip_suffix(b"_") == Some(name.bytes())) =>
        {
            name.clone()
        }
        Some(symbol) if language.is_some_and(|it| it.prefers(name, symbol)) => name.clone(),
        Some(symbol) => demangle(symbol),
        None => name.clone(),
    }
}

/// Removes `.` and `dir/..`, so that one header reached by two routes is one file.
pub(super) fn tidy_path(path: &[u8]) -> Text {
    let mut parts: Vec<&[u8]> = Vec::new();
    for part in path.split(|&byte| byte == b'/') {
        match part {
            b"." => {}
            b"" if !parts.is_empty() => {}
            b".."
                if parts
                    .last()
                    .is_some_and(|last| !matches!(*last, b".." | b"")) =>
            {
                parts.pop();
            }
            _ => parts.push(part),
        }
    }
    parts.join(&b'/').into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_lose_their_detours() {
        let tidy = |path: &str| tidy_path(path.as_bytes()).to_string();
        assert_eq!(tidy("/src/./build/../lib//a.h"), "/src/lib/a.h");
        assert_eq!(tidy("./../../a.h"), "../../a.h");
    }
}
