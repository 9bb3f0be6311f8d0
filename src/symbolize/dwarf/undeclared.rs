//! Places the functions of a build with line tables only.
//!
//! There LLVM gives a function nothing but its bare name: no scope, no file, no line. Its own code
//! still has lines. Namesakes whose lines overlap are one function, as inlined in several units or
//! made from one template, and the others are not.

use std::ops::Range;
use std::rc::Rc;

use addr2line::Context;
use gimli::{AttributeValue, UnitOffset};
use rustc_hash::{FxHashMap, FxHashSet};

use super::declarations::{Declarations, address_of};
use super::files::Reader;
use super::languages::Language;
use crate::profile::{FunctionKind, Particulars, grouped};
use crate::symbolize::Identity;
use crate::text::Text;

type UnitRef<'u, 'a> = gimli::UnitRef<'u, Reader<'a>>;

/// So many copies of a function are read for its lines, and so many calls inlined into each.
const MOST_COPIES: usize = 8;
const MOST_CALLS: usize = 64;

/// What it takes to read one unit's lines.
pub struct Source<'s, 'a> {
    pub context: &'s Context<Reader<'a>>,
    pub unit: UnitRef<'s, 'a>,
    pub declarations: &'s mut Declarations<'a>,
    /// Turns a path of `context` into ours.
    pub path: &'s dyn Fn(&str) -> Rc<Text>,
}

#[derive(Default)]
pub struct Undeclared {
    /// These are keyed by the address of a unit or an entry in memory.
    units: FxHashMap<usize, Index>,
    placed: FxHashMap<usize, Rc<Identity>>,
    origins: FxHashMap<usize, Option<Rc<Body>>>,
    /// The pieces and copies of a function, like `.cold`, have symbols of their own.
    symbols: FxHashMap<Identity, Rc<Identity>>,
    /// By name.
    known: FxHashMap<Text, Vec<Known>>,
}

struct Known {
    body: Body,
    identity: Rc<Identity>,
    /// That of the linker name that it was found to have, or 0. An inlined copy has none.
    variant: u32,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Spot {
    line: u32,
    column: u32,
}

/// Where a function's own code is from.
#[derive(Clone)]
struct Body {
    file: Rc<Text>,
    first: Spot,
    last_line: u32,
    spots: FxHashSet<Spot>,
}

impl Body {
    fn new(mut spots: Vec<(Rc<Text>, Spot)>) -> Option<Self> {
        spots.retain(|(_, spot)| spot.line > 0);
        // A macro can bring in lines of another file.
        let files = grouped(&spots, |(file, _)| file);
        let home = files.into_iter().rev().max_by_key(Vec::len)?;
        let spots: FxHashSet<_> = home.iter().map(|(_, spot)| *spot).collect();
        Some(Self {
            file: home[0].0.clone(),
            first: *spots.iter().min()?,
            last_line: spots.iter().max()?.line,
            spots,
        })
    }

    /// One lambda can lie within another, or beside it on a line.
    fn overlaps(&self, other: &Self, is_lambda: bool) -> bool {
        self.first.line <= other.last_line
            && other.first.line <= self.last_line
            && !(is_lambda && self.spots.is_disjoint(&other.spots))
    }
}

/// A function or an inlined copy of one.
struct Entry {
    offset: UnitOffset,
    depth: isize,
    /// The address of the entry that all copies of the function refer to.
    origin: usize,
}

/// One unit's functions.
#[derive(Default)]
struct Index {
    /// In the unit's order.
    entries: Vec<Entry>,
    /// By origin: the first few of its positions in `entries`.
    copies: FxHashMap<usize, smallvec::SmallVec<[u32; 4]>>,
}

impl Undeclared {
    /// `bare` is what is known of the function at `offset` without its lines.
    pub fn place(
        &mut self,
        source: &mut Source<'_, '_>,
        offset: UnitOffset,
        bare: impl FnOnce() -> Identity,
    ) -> Rc<Identity> {
        let key = address_of(source.unit, offset);
        if let Some(known) = self.placed.get(&key) {
            return known.clone();
        }
        let unit = source.unit;
        let index = &*(self.units.entry(address_of(unit, UnitOffset(0))))
            .or_insert_with(|| Index::read(unit).unwrap_or_default());
        let at = index.entries.binary_search_by_key(&offset, |it| it.offset);
        let body = at.ok().and_then(|at| {
            let origin = index.entries[at].origin;
            let body = self.origins.entry(origin);
            body.or_insert_with(|| index.body(source, origin).map(Rc::new))
                .clone()
        });
        let identity = self.identify(body.as_deref(), bare(), Language::of(unit));
        self.placed.insert(key, identity.clone());
        identity
    }

    /// A function that nothing was inlined into has no entry at all, but only a symbol.
    pub fn place_symbol(
        &mut self,
        source: &mut Source<'_, '_>,
        range: Range<u64>,
        bare: Identity,
    ) -> Rc<Identity> {
        if let Some(known) = self.symbols.get(&bare) {
            return known.clone();
        }
        let spots = spots_in(source, range, &[]).unwrap_or_default();
        let identity = self.identify(
            Body::new(spots).as_ref(),
            bare.clone(),
            Language::of(source.unit),
        );
        self.symbols.insert(bare, identity.clone());
        identity
    }

    fn identify(
        &mut self,
        body: Option<&Body>,
        bare: Identity,
        language: Language,
    ) -> Rc<Identity> {
        let known = self.known.entry(bare.name.clone()).or_default();
        let may_be_it =
            |it: &&mut Known| it.variant == bare.variant || it.variant.min(bare.variant) == 0;
        let mut candidates = known.iter_mut().filter(may_be_it);
        let Some(body) = body else {
            let mut in_file = candidates.filter(|it| it.identity.file == bare.file);
            return match (in_file.next(), in_file.next()) {
                (Some(only), None) => only.identity.clone(),
                _ => Rc::new(bare),
            };
        };
        let name = bare.name.decoded();
        let is_lambda = name.starts_with("operator()") || name.contains("{closure");
        let is_same = |it: &&mut Known| {
            it.body.file == body.file
                && (!language.has_scopes() || it.body.overlaps(body, is_lambda))
        };
        if let Some(same) = candidates.find(is_same) {
            same.body.first = same.body.first.min(body.first);
            same.body.last_line = same.body.last_line.max(body.last_line);
            same.body.spots.extend(&body.spots);
            if same.variant < bare.variant {
                same.variant = bare.variant;
                Rc::make_mut(&mut same.identity).particulars.signature = bare.particulars.signature;
            }
            return same.identity.clone();
        }
        let identity = Rc::new(Identity {
            file: Some(body.file.clone()),
            line: body.first.line,
            particulars: Particulars {
                kind: FunctionKind::Undeclared,
                column: if is_lambda { body.first.column } else { 0 },
                signature: bare.particulars.signature,
                unit: Text::default(),
            },
            ..bare
        });
        known.push(Known {
            body: body.clone(),
            variant: identity.variant,
            identity: identity.clone(),
        });
        identity
    }
}

impl Index {
    fn read(unit: UnitRef<'_, '_>) -> gimli::Result<Self> {
        let (mut index, mut raw) = (Self::default(), unit.entries_raw(None)?);
        while !raw.is_empty() {
            let (offset, depth) = (raw.next_offset(), raw.next_depth());
            let Some(abbreviation) = raw.read_abbreviation()? else {
                continue;
            };
            let tag = abbreviation.tag();
            if tag != gimli::DW_TAG_subprogram && tag != gimli::DW_TAG_inlined_subroutine {
                raw.skip_attributes(abbreviation.attributes())?;
                continue;
            }
            let (mut origin, mut has_code) = (address_of(unit, offset), false);
            for &specification in abbreviation.attributes() {
                match specification.name() {
                    gimli::DW_AT_abstract_origin => {
                        origin = match raw.read_attribute(specification)?.value() {
                            AttributeValue::UnitRef(offset) => address_of(unit, offset),
                            AttributeValue::DebugInfoRef(offset) => {
                                let within = offset.0.wrapping_sub(unit.header.offset().0);
                                address_of(unit, UnitOffset(within))
                            }
                            _ => origin,
                        }
                    }
                    name => {
                        has_code |= name == gimli::DW_AT_low_pc || name == gimli::DW_AT_ranges;
                        raw.skip_attributes(&[specification])?;
                    }
                }
            }
            if has_code {
                let copies = index.copies.entry(origin).or_default();
                copies.extend((copies.len() < MOST_COPIES).then_some(index.entries.len() as u32));
                index.entries.push(Entry {
                    offset,
                    depth,
                    origin,
                });
            }
        }
        Ok(index)
    }

    fn body(&self, source: &mut Source<'_, '_>, origin: usize) -> Option<Body> {
        let mut spots = Vec::new();
        for &at in self.copies.get(&origin)? {
            // A copy that can't be read leaves the others.
            let _ = self.add_spots(source, at as usize, &mut spots);
        }
        Body::new(spots)
    }

    /// Those of the calls that were inlined into a copy, and of the code between them.
    fn add_spots(
        &self,
        source: &mut Source<'_, '_>,
        at: usize,
        spots: &mut Vec<(Rc<Text>, Spot)>,
    ) -> gimli::Result<()> {
        let (unit, copy) = (source.unit, &self.entries[at]);
        let inside = self.entries[at + 1..].iter();
        let (mut taken, mut call_depth) = (Vec::new(), isize::MAX);
        let calls = inside.take_while(|it| it.depth > copy.depth).filter(|it| {
            let is_direct = it.depth <= call_depth;
            call_depth = if is_direct { it.depth } else { call_depth };
            is_direct
        });
        for (count, call) in calls.enumerate() {
            if count == MOST_CALLS {
                return Ok(());
            }
            let entry = unit.entry(call.offset)?;
            let number = |name| {
                entry
                    .attr(name)
                    .and_then(|it| it.udata_value())
                    .unwrap_or(0) as u32
            };
            let spot = Spot {
                line: number(gimli::DW_AT_call_line),
                column: number(gimli::DW_AT_call_column),
            };
            if let Some(AttributeValue::FileIndex(file)) = entry.attr_value(gimli::DW_AT_call_file)
            {
                spots.extend(
                    source
                        .declarations
                        .file(unit, file)
                        .map(|file| (file, spot)),
                );
            }
            taken.extend(ranges(unit, call.offset)?);
        }
        for range in ranges(unit, copy.offset)? {
            spots.extend(spots_in(source, range, &taken)?);
        }
        Ok(())
    }
}

/// Those of the line table in `range`, but not in `taken`.
fn spots_in(
    source: &Source<'_, '_>,
    range: Range<u64>,
    taken: &[Range<u64>],
) -> gimli::Result<Vec<(Rc<Text>, Spot)>> {
    let rows = source.context.find_location_range(range.start, range.end)?;
    let spots = rows.filter_map(|(address, _, location)| {
        let is_own = range.contains(&address) && !taken.iter().any(|it| it.contains(&address));
        let spot = Spot {
            line: location.line?,
            column: location.column.unwrap_or(0),
        };
        Some(((source.path)(location.file.filter(|_| is_own)?), spot))
    });
    Ok(spots.collect())
}

/// Linkers move the code that they discard to address 0, where it overlaps other code.
fn ranges(unit: UnitRef<'_, '_>, offset: UnitOffset) -> gimli::Result<Vec<Range<u64>>> {
    let mut ranges = unit.die_ranges(&unit.entry(offset)?)?;
    let ranges = std::iter::from_fn(|| ranges.next().ok()?);
    Ok(ranges
        .filter(|it| it.begin > 1)
        .map(|it| it.begin..it.end)
        .collect())
}
