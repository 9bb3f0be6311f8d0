//! Finds the unit that covers an address, without opening the others.
//!
//! An addr2line context reads the abbreviations of every unit it is given, which for glibc's 4,000
//! takes longer than all our lookups. So where `.debug_aranges` names an address's unit, that unit
//! gets a context to itself. The context for the whole file is only made when that won't do: the
//! table has gaps, or the unit refers to entries in another.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use addr2line::{Context, LookupContinuation, LookupResult};
use gimli::{DebugInfoOffset, Reader as _, Section};
use rustc_hash::{FxHashMap, FxHashSet};

use super::files::{Reader, Store};
use crate::address::LinkAddress;

pub type Sections<'a> = gimli::Dwarf<Reader<'a>>;

/// With fewer units, the whole file is opened as quickly.
const MANY_UNITS: usize = 32;

/// A unit, and a context that knows only it.
pub struct Single<'a> {
    pub context: Context<Reader<'a>>,
    pub unit: gimli::Unit<Reader<'a>>,
}

pub struct Units<'a> {
    pub sections: Arc<Sections<'a>>,
    store: &'a Store,
    /// Sorted by their start.
    ranges: Vec<(Range<u64>, DebugInfoOffset)>,
    /// The units that the table doesn't mention. Most have no code.
    unlisted: Vec<DebugInfoOffset>,
    /// `None` for a unit that needs the whole file.
    singles: FxHashMap<DebugInfoOffset, Option<Rc<Single<'a>>>>,
    whole: Option<Rc<Context<Reader<'a>>>>,
    checked: FxHashSet<DebugInfoOffset>,
}

impl<'a> Units<'a> {
    pub fn new(sections: Arc<Sections<'a>>, store: &'a Store) -> gimli::Result<Self> {
        let (mut ranges, mut listed) = (Vec::new(), FxHashSet::default());
        let mut headers = sections.debug_aranges.headers();
        while let Ok(Some(header)) = headers.next() {
            listed.insert(header.debug_info_offset());
            let entries = header
                .entries()
                .flatten()
                .filter(|entry| entry.length() > 0);
            ranges.extend(entries.map(|entry| {
                (
                    entry.range().begin..entry.range().end,
                    header.debug_info_offset(),
                )
            }));
        }
        ranges.sort_unstable_by_key(|(range, _)| range.start);
        let (mut unlisted, mut headers) = (Vec::new(), sections.units());
        while let Some(header) = headers.next()? {
            unlisted.extend(
                header
                    .debug_info_offset()
                    .filter(|offset| !listed.contains(offset)),
            );
        }
        let (singles, whole, checked) = Default::default();
        let mut units = Self {
            sections,
            store,
            ranges,
            unlisted,
            singles,
            whole,
            checked,
        };
        if listed.len() < MANY_UNITS {
            units.whole()?;
        }
        Ok(units)
    }

    /// Gives `read` the unit that covers `address`, unless that is split and not yet loaded.
    pub fn with_unit<T>(
        &mut self,
        address: LinkAddress,
        read: impl FnOnce(&Context<Reader<'a>>, gimli::UnitRef<'_, Reader<'a>>) -> Option<T>,
    ) -> Option<T> {
        if let Ok(single) = self.single(address) {
            let single = single?;
            return read(&single.context, single.unit.unit_ref(&self.sections));
        }
        let whole = self.whole().ok()?;
        read(&whole, loaded(whole.find_dwarf_and_unit(address.0))??)
    }

    /// `Ok(None)` if no unit covers the address, and `Err` if only the whole file can tell.
    pub fn single(&mut self, address: LinkAddress) -> Result<Option<Rc<Single<'a>>>, ()> {
        if self.whole.is_some() {
            return Err(());
        }
        let Some(offset) = self.listed(address) else {
            return if self.unlisted.is_empty() {
                Ok(None)
            } else {
                Err(())
            };
        };
        let single = self
            .singles
            .entry(offset)
            .or_insert_with(|| open_single(&self.sections, offset, self.store).map(Rc::new));
        single.clone().map(Some).ok_or(())
    }

    fn listed(&self, address: LinkAddress) -> Option<DebugInfoOffset> {
        let before = &self.ranges[..self
            .ranges
            .partition_point(|(range, _)| range.start <= address.0)];
        before
            .iter()
            .rev()
            .take(8)
            .find(|(range, _)| range.contains(&address.0))
            .map(|&(_, offset)| offset)
    }

    /// addr2line passes over a unit that it can't read. This opens the one that should have covered
    /// `address`, once.
    pub fn check(&mut self, address: LinkAddress) -> gimli::Result<()> {
        let suspect = self.listed(address).or(self.unlisted.first().copied());
        let Some(offset) = suspect.filter(|&offset| self.checked.insert(offset)) else {
            return Ok(());
        };
        self.store.reading_units(|| {
            self.sections
                .unit(self.sections.unit_header(offset)?)
                .map(drop)
        })
    }

    pub fn whole(&mut self) -> gimli::Result<Rc<Context<Reader<'a>>>> {
        let whole = match self.whole.take() {
            Some(whole) => whole,
            None => Rc::new(
                self.store
                    .reading_units(|| Context::from_arc_dwarf(self.sections.clone()))?,
            ),
        };
        Ok(self.whole.insert(whole).clone())
    }
}

fn open_single<'a>(
    sections: &Sections<'a>,
    offset: DebugInfoOffset,
    store: &Store,
) -> Option<Single<'a>> {
    store.reading_units(|| {
        let unit = sections
            .unit(sections.unit_header(offset).ok()?)
            .ok()
            .filter(|unit| unit.dwo_id.is_none())?;
        let mut entries = sections.debug_info.reader().clone();
        entries.skip(offset.0).ok()?;
        entries.truncate(unit.header.length_including_self()).ok()?;
        let mut narrowed = strings_and_lines(sections);
        narrowed.debug_info = entries.into();
        narrowed.abbreviations_cache.set::<Reader<'a>>(
            unit.header.debug_abbrev_offset(),
            unit.abbreviations.clone(),
        );
        narrowed.sup = sections
            .sup()
            .map(|supplement| Arc::new(strings_and_lines(supplement)));
        Some(Single {
            context: Context::from_dwarf(narrowed).ok()?,
            unit,
        })
    })
}

/// The sections, without any units.
fn strings_and_lines<'a>(sections: &Sections<'a>) -> Sections<'a> {
    let mut nothing = sections.debug_info.reader().clone();
    nothing.empty();
    Sections {
        debug_abbrev: sections.debug_abbrev.clone(),
        debug_addr: sections.debug_addr.clone(),
        debug_aranges: nothing.clone().into(),
        debug_info: nothing.clone().into(),
        debug_line: sections.debug_line.clone(),
        debug_line_str: sections.debug_line_str.clone(),
        debug_macinfo: nothing.clone().into(),
        debug_macro: nothing.clone().into(),
        debug_names: nothing.clone().into(),
        debug_str: sections.debug_str.clone(),
        debug_str_offsets: sections.debug_str_offsets.clone(),
        debug_types: nothing.into(),
        locations: sections.locations.clone(),
        ranges: sections.ranges.clone(),
        file_type: sections.file_type,
        sup: None,
        abbreviations_cache: gimli::AbbreviationsCache::new(),
    }
}

/// Skipping a load would make addr2line take that unit for missing from then on.
pub fn loaded<L: LookupContinuation>(lookup: LookupResult<L>) -> Option<L::Output> {
    match lookup {
        LookupResult::Output(output) => Some(output),
        LookupResult::Load { .. } => None,
    }
}
