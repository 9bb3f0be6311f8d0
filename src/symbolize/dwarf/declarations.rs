//! Reads what addr2line leaves out: where a function is declared, and its full name when it has no
//! linker name.

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use gimli::{AttributeValue, DebugInfoOffset, DwoId, Reader as _, UnitOffset};
use rustc_hash::FxHashMap;

use super::files::Reader;
use super::languages::Language;
use super::tidy_path;
use crate::address::LinkAddress;
use crate::symbolize::Identity;
use crate::symbolize::demangle::{demangle, is_mangled, overload};
use crate::symbolize::signature::signature;
use crate::text::{Text, os_text};

type Sections<'a> = gimli::Dwarf<Reader<'a>>;
type Unit<'a> = gimli::Unit<Reader<'a>>;
type UnitRef<'u, 'a> = gimli::UnitRef<'u, Reader<'a>>;

/// How many references may lead from a use of a function to its declaration.
const LONGEST_TRAIL: u32 = 16;

#[derive(Default)]
pub struct Declaration {
    pub identity: Rc<Identity>,
    /// The name came from a linker name that was demangled.
    pub is_mangled: bool,
}

impl Declaration {
    pub fn named(name: &[u8]) -> Self {
        let identity = Rc::new(Identity {
            name: demangle(name),
            named: true,
            ..Identity::default()
        });
        Self {
            identity,
            is_mangled: is_mangled(name),
        }
    }
}

/// A namespace, type or function, and the entries inside it.
struct Scope {
    entries: Range<usize>,
    parent: Option<usize>,
}

/// Entries and units are keyed by their address in memory, which is unique across all the files of
/// a module.
pub struct Declarations<'a> {
    main: Arc<Sections<'a>>,
    described: FxHashMap<usize, Rc<Declaration>>,
    /// The headers of each file's units, and the units that references led into.
    headers: FxHashMap<usize, Vec<gimli::UnitHeader<Reader<'a>>>>,
    units: FxHashMap<usize, Rc<Unit<'a>>>,
    skeletons: Option<FxHashMap<DwoId, Rc<Unit<'a>>>>,
    scopes: FxHashMap<usize, Vec<Scope>>,
    files: FxHashMap<(usize, u64), Option<Rc<Text>>>,
}

fn start_of(sections: &Sections<'_>) -> usize {
    gimli::Section::reader(&sections.debug_info)
        .inner()
        .as_ptr() as usize
}

pub fn address_of(unit: UnitRef<'_, '_>, offset: UnitOffset) -> usize {
    start_of(unit.dwarf)
        .wrapping_add(unit.header.offset().0)
        .wrapping_add(offset.0)
}

/// Where the function at `offset` starts, if that is a function and holds `address`.
pub fn entry_point(
    unit: UnitRef<'_, '_>,
    offset: UnitOffset,
    address: LinkAddress,
) -> Option<LinkAddress> {
    let entry = unit
        .entry(offset)
        .ok()
        .filter(|entry| entry.tag() == gimli::DW_TAG_subprogram)?;
    let mut ranges = unit.die_ranges(&entry).ok()?;
    let mut ranges = std::iter::from_fn(|| ranges.next().ok()?).peekable();
    let first = ranges.peek()?.begin;
    ranges
        .any(|range| (range.begin..range.end).contains(&address.0))
        .then_some(LinkAddress(first))
}

impl<'a> Declarations<'a> {
    pub fn new(main: Arc<Sections<'a>>) -> Self {
        let (described, headers, units, scopes, files) = Default::default();
        Self {
            main,
            described,
            headers,
            units,
            skeletons: None,
            scopes,
            files,
        }
    }

    pub fn describe(
        &mut self,
        unit: UnitRef<'_, 'a>,
        offset: UnitOffset,
    ) -> gimli::Result<Rc<Declaration>> {
        self.follow(unit, offset, LONGEST_TRAIL)
    }

    /// An entry inherits from its origin or specification whatever it doesn't state itself.
    fn follow(
        &mut self,
        unit: UnitRef<'_, 'a>,
        offset: UnitOffset,
        patience: u32,
    ) -> gimli::Result<Rc<Declaration>> {
        let key = address_of(unit, offset);
        if let Some(known) = self.described.get(&key) {
            return Ok(known.clone());
        }
        let entry = unit.entry(offset)?;
        let either = |first, second| entry.attr_value(first).or_else(|| entry.attr_value(second));
        let text =
            |value: Option<_>| Some(Text::from(unit.attr_string(value?).ok()?.to_slice().ok()?));
        let origin = match either(gimli::DW_AT_abstract_origin, gimli::DW_AT_specification)
            .or_else(|| entry.attr_value(gimli::DW_AT_call_origin))
            .filter(|_| patience > 0)
        {
            Some(AttributeValue::UnitRef(origin)) => {
                Some(self.follow(unit, origin, patience - 1)?)
            }
            Some(AttributeValue::DebugInfoRef(origin)) => {
                Some(self.follow_into(unit.dwarf, origin, patience - 1)?)
            }
            Some(AttributeValue::DebugInfoRefSup(origin)) => unit
                .dwarf
                .sup()
                .map(|supplement| self.follow_into(supplement, origin, patience - 1))
                .transpose()?,
            _ => None,
        };
        let linker_name = text(either(
            gimli::DW_AT_linkage_name,
            gimli::DW_AT_MIPS_linkage_name,
        ));
        // An assembler, which writes OCaml's entries, knows no other name.
        let linker_name = linker_name
            .or_else(|| text(entry.attr_value(gimli::DW_AT_name)))
            .filter(|name| is_mangled(name.bytes()));
        let line = entry
            .attr(gimli::DW_AT_decl_line)
            .and_then(gimli::Attribute::udata_value);
        // GCC gives a deleting destructor the origin of the plain one, which it calls.
        let is_deleting = linker_name
            .as_ref()
            .is_some_and(|name| name.bytes().ends_with(b"D0Ev"));
        let declaration = match origin {
            Some(origin)
                if line.is_none()
                    && (origin.is_mangled || linker_name.is_none())
                    && !is_deleting =>
            {
                origin
            }
            origin => {
                let origin = origin.unwrap_or_default();
                let mut identity = Identity {
                    named: true,
                    ..Identity::clone(&origin.identity)
                };
                if let Some(linker_name) = &linker_name {
                    (identity.name, identity.variant) =
                        (demangle(linker_name.bytes()), overload(linker_name.bytes()));
                    identity.particulars.signature = signature(linker_name.bytes());
                } else if let Some(name) = text(entry.attr_value(gimli::DW_AT_name))
                    .filter(|_| identity.name.bytes().is_empty())
                {
                    identity.name = match Language::of(unit).full_name(&name) {
                        Some(name) => name,
                        None => [&self.qualifier(unit, offset, patience)?, name.bytes()]
                            .concat()
                            .into(),
                    };
                }
                // GCC says where a lambda is only of its type.
                let is_lambda = line.is_none()
                    && identity.line == 0
                    && identity.name.decoded().contains("operator()");
                let closure = if is_lambda {
                    self.scopes_around(unit, offset)?.first().copied()
                } else {
                    None
                };
                let closure = closure.map(|closure| unit.entry(closure)).transpose()?;
                let placed = closure.as_ref().unwrap_or(&entry);
                let number = |name| {
                    placed
                        .attr(name)
                        .and_then(gimli::Attribute::udata_value)
                        .map(|value| value as u32)
                };
                if let Some(AttributeValue::FileIndex(index)) =
                    placed.attr_value(gimli::DW_AT_decl_file)
                {
                    identity.file = self.file(unit, index);
                }
                identity.line = number(gimli::DW_AT_decl_line).unwrap_or(identity.line);
                let is_mangled = origin.is_mangled || linker_name.is_some();
                // GCC gives lambdas and static functions no linker name.
                if let Some(column) = number(gimli::DW_AT_decl_column)
                    && (is_lambda || !is_mangled && Language::of(unit) == Language::Cpp)
                {
                    identity.particulars.column = column;
                }
                let own_name = text(entry.attr_value(gimli::DW_AT_name));
                if let Some(number) = own_name.and_then(|it| closure_number(&it.decoded())) {
                    identity.variant = number;
                }
                Rc::new(Declaration {
                    identity: Rc::new(identity),
                    is_mangled,
                })
            }
        };
        self.described.insert(key, declaration.clone());
        Ok(declaration)
    }

    fn follow_into(
        &mut self,
        sections: &Sections<'a>,
        offset: DebugInfoOffset,
        patience: u32,
    ) -> gimli::Result<Rc<Declaration>> {
        let missing = gimli::Error::NoEntryAtGivenOffset(offset.0 as u64);
        let headers = self.headers.entry(start_of(sections)).or_insert_with(|| {
            let mut headers = sections.units();
            std::iter::from_fn(|| headers.next().ok()?).collect()
        });
        let header = headers[..headers.partition_point(|header| header.offset().0 <= offset.0)]
            .last()
            .ok_or(missing)?;
        let unit = match self.units.entry(start_of(sections) + header.offset().0) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(slot) => slot.insert(Rc::new(sections.unit(header.clone())?)).clone(),
        };
        self.follow(
            unit.unit_ref(sections),
            offset.to_unit_offset(&unit.header).ok_or(missing)?,
            patience,
        )
    }

    /// Innermost first.
    fn scopes_around(
        &mut self,
        unit: UnitRef<'_, 'a>,
        offset: UnitOffset,
    ) -> gimli::Result<Vec<UnitOffset>> {
        let scopes = match self.scopes.entry(address_of(unit, UnitOffset(0))) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(read_scopes(unit)?),
        };
        let nearest = scopes
            .partition_point(|scope| scope.entries.start < offset.0)
            .checked_sub(1);
        let around = std::iter::successors(nearest, |&index| scopes[index].parent)
            .map(|index| &scopes[index].entries);
        Ok(around
            .filter(|entries| entries.contains(&offset.0))
            .map(|entries| UnitOffset(entries.start))
            .collect())
    }

    /// `ns::Type::` for an entry inside those.
    fn qualifier(
        &mut self,
        unit: UnitRef<'_, 'a>,
        offset: UnitOffset,
        patience: u32,
    ) -> gimli::Result<Vec<u8>> {
        let mut qualifier = Vec::new();
        for scope in self.scopes_around(unit, offset)? {
            let entry = unit.entry(scope)?;
            let name = entry
                .attr_value(gimli::DW_AT_name)
                .and_then(|name| unit.attr_string(name).ok());
            let name = match (entry.tag(), name) {
                // A function's name is qualified already.
                (gimli::DW_TAG_subprogram, _) if patience > 0 => {
                    return Ok([
                        self.follow(unit, scope, patience - 1)?
                            .identity
                            .name
                            .bytes(),
                        b"::",
                        &qualifier,
                    ]
                    .concat());
                }
                (_, Some(name)) => name.to_slice()?.into_owned(),
                (gimli::DW_TAG_namespace, None) => b"(anonymous namespace)".to_vec(),
                (_, None) => b"{lambda}".to_vec(),
            };
            qualifier = [&name[..], b"::", &qualifier].concat();
        }
        Ok(qualifier)
    }

    pub fn file(&mut self, unit: UnitRef<'_, 'a>, index: u64) -> Option<Rc<Text>> {
        let key = (address_of(unit, UnitOffset(0)), index);
        if let Some(known) = self.files.get(&key) {
            return known.clone();
        }
        // A split unit's files are in the line table of its skeleton.
        let path = match unit
            .dwo_id
            .filter(|_| unit.dwarf.file_type == gimli::DwarfFileType::Dwo)
        {
            None => file_path(unit, index),
            Some(id) => {
                let skeletons = self.skeletons.get_or_insert_with(|| {
                    let mut headers = self.main.units();
                    let units = std::iter::from_fn(|| headers.next().ok()?)
                        .filter_map(|header| self.main.unit(header).ok());
                    units
                        .filter_map(|unit| Some((unit.dwo_id?, Rc::new(unit))))
                        .collect()
                });
                skeletons
                    .get(&id)
                    .and_then(|skeleton| file_path(skeleton.unit_ref(&self.main), index))
            }
        };
        self.files.entry(key).or_insert(path.map(Rc::new)).clone()
    }
}

/// One more than the number in rustc's `{closure#0}`, which its symbol doesn't have.
fn closure_number(name: &str) -> Option<u32> {
    let (_, rest) = name.strip_prefix('{')?.split_once('#')?;
    rest.split_once('}')?.0.parse::<u32>().ok()?.checked_add(1)
}

/// addr2line replaces the bytes of a path that aren't UTF-8. The unit's own table still has them.
pub fn exact_path(unit: Option<UnitRef<'_, '_>>, lossy: &str) -> Text {
    let tidy = tidy_path(lossy.as_bytes());
    let original = unit
        .filter(|_| lossy.contains(char::REPLACEMENT_CHARACTER))
        .and_then(|unit| {
            let mut paths = (0..=unit.line_program.as_ref()?.header().file_names().len() as u64)
                .filter_map(|index| file_path(unit, index));
            paths.find(|path| String::from_utf8_lossy(path.bytes()).as_bytes() == tidy.bytes())
        });
    original.unwrap_or(tidy)
}

fn file_path(unit: UnitRef<'_, '_>, index: u64) -> Option<Text> {
    let header = unit.line_program.as_ref()?.header();
    let file = header
        .file(index)
        .filter(|_| index > 0 || header.version() >= 5)?;
    let folder = file
        .directory(header)
        .filter(|_| file.directory_index() != 0)
        .and_then(|folder| unit.attr_string(folder).ok());
    let mut path = std::path::PathBuf::new();
    for part in [
        unit.comp_dir.clone(),
        folder,
        unit.attr_string(file.path_name()).ok(),
    ]
    .into_iter()
    .flatten()
    {
        path.push(Text::from(part.to_slice().ok()?).as_path());
    }
    Some(tidy_path(os_text(path).bytes()))
}

/// In order of their start. Languages without scopes are spared the pass over their entries.
fn read_scopes(unit: UnitRef<'_, '_>) -> gimli::Result<Vec<Scope>> {
    if !Language::of(unit).has_scopes() {
        return Ok(Vec::new());
    }
    let tags = [
        gimli::DW_TAG_namespace,
        gimli::DW_TAG_module,
        gimli::DW_TAG_class_type,
        gimli::DW_TAG_structure_type,
        gimli::DW_TAG_union_type,
        gimli::DW_TAG_subprogram,
    ];
    let (mut scopes, mut open) = (Vec::<Scope>::new(), Vec::<(isize, usize)>::new());
    let mut entries = unit.entries_raw(None)?;
    while !entries.is_empty() {
        let (offset, depth) = (entries.next_offset().0, entries.next_depth());
        while let Some((_, ended)) = open.pop_if(|(opened_at, _)| *opened_at >= depth) {
            scopes[ended].entries.end = offset;
        }
        let Some(abbreviation) = entries.read_abbreviation()? else {
            continue;
        };
        if abbreviation.has_children() && tags.contains(&abbreviation.tag()) {
            scopes.push(Scope {
                entries: offset..usize::MAX,
                parent: open.last().map(|&(_, index)| index),
            });
            open.push((depth, scopes.len() - 1));
        }
        entries.skip_attributes(abbreviation.attributes())?;
    }
    Ok(scopes)
}
