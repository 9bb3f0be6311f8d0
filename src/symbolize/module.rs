//! Names the addresses of one binary, from the best of its sources that covers each.

use std::cell::OnceCell;
use std::io::Read;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::demangle::{demangle, is_rust, namesake, overload};
use super::dwarf::Dwarf;
use super::labels::Routines;
use super::signature::signature;
use super::stabs::Stabs;
use super::twins::Sources;
use super::{Binary, Identity, Level, Search};
use crate::address::LinkAddress;
use crate::elf::instructions::{self, Flow};
use crate::elf::{CodeSymbol, Image, Symbol, without_clone_suffix};
use crate::profile::{NameSource, Particulars};
use crate::text::{Text, os_text};

/// The most that MiniDebugInfo may unpack to.
const LARGEST_MINI_DEBUG_INFO: u64 = 256 << 20;

pub struct Resolver {
    binary: Arc<Binary>,
    name: Text,
    /// The images that have symbols, best first.
    tables: Vec<Arc<Image>>,
    has_mini_debug_info: bool,
    dwarf: Option<Dwarf>,
    stabs: Option<Stabs>,
    routines: Routines,
    problems: Vec<String>,
    /// By the start of a symbol.
    identities: FxHashMap<LinkAddress, Rc<Identity>>,
    unit_names: OnceCell<Vec<Text>>,
    versions: Option<FxHashMap<LinkAddress, Text>>,
}

impl Resolver {
    pub fn new(binary: Arc<Binary>, name: Text, search: &Search) -> Self {
        let lookup = binary.lookup();
        let mut problems = lookup.rejected.clone();
        let debug = lookup.found.as_ref().map(|(image, _)| image.clone());
        let detailed = debug.clone().unwrap_or_else(|| binary.image.clone());
        problems.extend(
            detailed
                .damage()
                .map(|damage| format!("damaged ELF file: {damage}")),
        );
        let dwarf = detailed
            .has_section(".debug_info")
            .then(|| Dwarf::open(binary.clone(), detailed.clone(), search));
        let dwarf = dwarf.and_then(|opened| {
            opened
                .map_err(|reason| problems.push(format!("damaged DWARF: {reason}")))
                .ok()
        });
        let mini = if detailed.has_symbol_table() {
            None
        } else {
            mini_debug_info(&binary.image)
        };
        Self {
            has_mini_debug_info: mini.is_some(),
            tables: debug
                .into_iter()
                .chain([binary.image.clone()])
                .chain(mini.map(Arc::new))
                .collect(),
            stabs: Stabs::read(&detailed),
            routines: Routines::default(),
            identities: FxHashMap::default(),
            unit_names: OnceCell::new(),
            versions: None,
            binary,
            name,
            dwarf,
            problems,
        }
    }

    pub fn binary(&self) -> &Binary {
        &self.binary
    }

    /// The extent of the function, or of the piece of one, that holds `address`.
    pub fn extent(&self, address: LinkAddress) -> Option<Range<LinkAddress>> {
        let image = &self.binary.image;
        let by_symbol = || {
            covering_symbol(&self.tables, &self.routines, image, address)
                .map(|(_, symbol)| symbol.range)
        };
        let by_table = || Some(image.unwind_entry(address)?.range());
        by_symbol()
            .or_else(|| Some(image.go_function(address)?.range))
            .or_else(by_table)
    }

    pub fn dwarf(&mut self) -> Option<&mut Dwarf> {
        self.dwarf.as_mut()
    }

    /// The symbol that states that it holds `address`, and where to look for its twins.
    pub fn sources(&mut self, address: LinkAddress) -> Option<(Sources<'_>, Symbol<'_>)> {
        let (table, symbol) = self
            .tables
            .iter()
            .find_map(|table| Some((&**table, table.symbol(address).filter(|it| it.is_sized)?)))?;
        let sources = Sources {
            table,
            image: &self.binary.image,
            dwarf: self.dwarf.as_mut(),
        };
        Some((sources, symbol))
    }

    /// The best of the images whose symbols cover `address`.
    pub fn table_at(&self, address: LinkAddress) -> Option<(&Arc<Image>, Symbol<'_>)> {
        let mut tables = self.tables.iter();
        tables.find_map(|table| Some((table, table.symbol(address)?)))
    }

    pub fn is_intact(&self) -> bool {
        self.tables.iter().all(|image| image.is_intact())
    }

    /// The inline chain, innermost first. It is never empty.
    pub fn resolve(&mut self, address: LinkAddress, search: &Search) -> Vec<Level> {
        let image = &self.binary.image;
        if let Some((_, target)) = image.stub(address) {
            let name = target.map_or_else(|| "_lazy_binding".into(), demangle);
            return vec![Level::bare([name.bytes(), b"@plt"].concat(), true)];
        }
        // To Go, `main.cold` and `maps.clone` are whole functions.
        let go = image.go_function(address);
        let symbol = || {
            covering_symbol(&self.tables, &self.routines, image, address).filter(|_| go.is_none())
        };
        let found = self
            .dwarf
            .as_mut()
            .map(|dwarf| dwarf.resolve(address, &|| Some(symbol()?.1.name), search));
        let place = match found {
            Some(Ok(chain)) => return chain,
            Some(Err(place)) => place,
            None => None,
        };
        let has_dwarf_line = place.is_some();
        let go_place = || {
            go.as_ref()?
                .file_and_line(address)
                .map(|(file, line)| (Rc::new(file.into()), line))
        };
        let (file, line) = place
            .or_else(|| self.stabs.as_ref()?.line(address))
            .or_else(go_place)
            .unzip();
        let named = |name| {
            Rc::new(Identity {
                name,
                named: true,
                ..Identity::default()
            })
        };
        let function = if let Some((table, symbol)) = symbol() {
            let identity = self.identities.entry(symbol.range.start);
            let identity = identity.or_insert_with(|| {
                let mut bare = symbol_identity(table, &symbol, &self.unit_names);
                let stabs = self.stabs.as_ref();
                if let Some((file, line)) = stabs.and_then(|it| it.line(symbol.range.start)) {
                    (bare.file, bare.line) = (Some(file), line);
                }
                match self.dwarf.as_mut().filter(|_| has_dwarf_line) {
                    Some(dwarf) => dwarf.place_symbol(symbol.range, bare),
                    None => Rc::new(bare),
                }
            });
            identity.clone()
        } else if let Some(go) = &go {
            let (file, line) = go
                .file_and_line(go.range.start)
                .map(|(file, line)| (Rc::new(file.into()), line))
                .unzip();
            Rc::new(Identity {
                name: go.name.into(),
                file,
                line: line.unwrap_or(0),
                named: true,
                ..Identity::default()
            })
        } else {
            let start = image
                .unwind_entry(address)
                .map_or(address, |entry| entry.range().start);
            let versions = self.versions.get_or_insert_with(|| versions(image));
            match versions
                .get(&start)
                .cloned()
                .or_else(|| self.forwarder_to(start))
            {
                Some(name) => named(name),
                None => {
                    Level::bare(
                        [self.name.bytes(), format!("+{:#x}", start.0).as_bytes()].concat(),
                        false,
                    )
                    .function
                }
            }
        };
        vec![Level {
            function,
            file,
            line: line.unwrap_or(0),
        }]
    }

    /// The vDSO has no symbol table, and its exports are often a single jump to the real function.
    fn forwarder_to(&self, target: LinkAddress) -> Option<Text> {
        let image =
            Some(&self.binary.image).filter(|image| image.path().is_none() && !image.is_copy())?;
        let (before, after) = image.bytes_around(target)?;
        let (arch, first) = (image.arch()?, target.plus(-(before.len() as i64)));
        (0..(before.len() + after.len()) as i64)
            .step_by(16)
            .find_map(|offset| {
                let symbol = image
                    .symbol(first.plus(offset))
                    .filter(|symbol| symbol.range.end.0 - symbol.range.start.0 <= 16)?;
                let mut body = instructions::decode_all(
                    arch,
                    image.bytes_at(symbol.range.start)?,
                    symbol.range.start,
                )
                .take(2);
                body.any(|(instruction, _)| instruction.flow == Flow::Jump(Some(target)))
                    .then(|| symbol.name.into())
            })
    }

    pub fn describe(&self) -> NameSource {
        let has_symbol_table = self.tables.iter().any(|image| image.has_symbol_table());
        let (what, has_lines) = match self {
            Self { dwarf: Some(_), .. } => ("DWARF", true),
            Self { stabs: Some(_), .. } => ("symbol table and STABS", true),
            _ if self.binary.image.is_go() => ("Go's function table", true),
            Self {
                has_mini_debug_info: true,
                ..
            } => ("MiniDebugInfo", false),
            _ if self.tables.iter().any(|image| image.damage().is_some()) => {
                ("what is left of a damaged file", false)
            }
            _ if has_symbol_table => ("symbol table", false),
            _ if self.binary.image.is_copy() => ("exports only: read from memory", false),
            _ => ("exports only: stripped", false),
        };
        let mut description = match &self.binary.lookup().found {
            Some((file, how)) => format!(
                "{what}, by {how}: {}",
                os_text(file.path().unwrap_or("".as_ref()))
            ),
            None => what.to_owned(),
        };
        let mut problems: Vec<_> = self
            .problems
            .iter()
            .cloned()
            .chain(self.dwarf.iter().flat_map(Dwarf::problems))
            .collect();
        if let Some(path) = self
            .binary
            .image
            .path()
            .filter(|_| self.binary.is_unverified)
        {
            description += ", unverified";
            problems.push(format!(
                "{} is unverified: the recording has no build id to check it by, and another \
                 build gives wrong names; `perf record --buildid-mmap` notes one",
                os_text(path)
            ));
        }
        NameSource {
            description,
            has_lines,
            problems,
        }
    }
}

/// `unit_names` are those of the only table that has local symbols.
fn symbol_identity(
    table: &Image,
    symbol: &Symbol<'_>,
    unit_names: &OnceCell<Vec<Text>>,
) -> Identity {
    // rustc copies a function into each unit that uses it, and its hash tells it from any other.
    let name = without_clone_suffix(symbol.name);
    let is_shared = !is_rust(name) && table.is_shared_name(name);
    let unit = if is_shared { symbol.unit } else { 0 };
    let unit_name = (unit as usize)
        .checked_sub(1)
        .and_then(|at| unit_names.get_or_init(|| table.unit_names()).get(at));
    Identity {
        name: demangle(symbol.name),
        variant: overload(symbol.name) ^ namesake(symbol.name) ^ unit,
        named: true,
        particulars: Particulars {
            signature: signature(symbol.name),
            unit: unit_name.cloned().unwrap_or_default(),
            ..Particulars::default()
        },
        ..Identity::default()
    }
}

/// A stripped libc exports only the resolver of `memcpy`. Each version of such a function gets the
/// plainest of its names.
fn versions(image: &Image) -> FxHashMap<LinkAddress, Text> {
    let mut resolvers: Vec<_> = image
        .code_symbols()
        .filter(|symbol| symbol.is_indirect)
        .collect();
    resolvers.sort_by_key(|symbol| {
        std::cmp::Reverse((
            symbol.name.starts_with(b"_"),
            symbol.name.len(),
            symbol.name,
        ))
    });
    let name = |resolver: &CodeSymbol<'_>| {
        image
            .symbol(resolver.start)
            .map_or_else(|| resolver.name.into(), |symbol| demangle(symbol.name))
    };
    resolvers
        .iter()
        .flat_map(|resolver| {
            image
                .versions_of(resolver)
                .into_iter()
                .map(move |start| (start, name(resolver)))
        })
        .collect()
}

/// A symbol without a size only counts if no other function is known to start between it and the
/// address. A label gives way to its routine.
fn covering_symbol<'a>(
    tables: &'a [Arc<Image>],
    routines: &Routines,
    image: &Image,
    address: LinkAddress,
) -> Option<(&'a Image, Symbol<'a>)> {
    let found = tables
        .iter()
        .filter_map(|table| Some((&**table, table.symbol(address)?)));
    let mut fallback = None;
    for (table, symbol) in found {
        if symbol.is_sized {
            return Some((table, symbol));
        }
        let starts_later = image
            .unwind_entry(address)
            .is_some_and(|entry| entry.range().start > symbol.range.start);
        fallback = fallback.or((!starts_later).then_some((table, symbol)));
    }
    let routine = fallback.map(|(table, symbol)| (table, routines.around(table, image, symbol)));
    routine.filter(|(_, symbol)| symbol.range.contains(&address))
}

fn mini_debug_info(image: &Image) -> Option<Image> {
    let packed = image
        .section(".gnu_debugdata")
        .ok()
        .filter(|section| !section.is_empty())?;
    let mut bytes = Vec::new();
    lzma_rust2::XzReader::new(&*packed, false)
        .take(LARGEST_MINI_DEBUG_INFO)
        .read_to_end(&mut bytes)
        .ok()?;
    Image::from_bytes(bytes).ok()
}
