//! What DWARF can say about functions that share their code.

use std::rc::Rc;

use addr2line::Context;
use gimli::{Reader as _, UnitOffset};

use super::declarations::{Declarations, address_of};
use super::definitions::{self, Definitions};
use super::files::Reader;
use super::languages::Language;
use super::units::loaded;
use super::{Dwarf, call_sites};
use crate::address::LinkAddress;
use crate::symbolize::Identity;

/// The function that a compiler has described some code as.
pub struct Described {
    pub linker_name: Vec<u8>,
    pub language: Language,
    /// What tells its unit from the others.
    pub unit: usize,
}

/// The function at an address, and the means to read it.
struct Found<'f, 'a> {
    function: addr2line::Frame<'f, Reader<'a>>,
    offset: UnitOffset,
    unit: gimli::UnitRef<'f, Reader<'a>>,
    context: &'f Context<Reader<'a>>,
    declarations: &'f mut Declarations<'a>,
}

impl Dwarf {
    pub fn described(&mut self, address: LinkAddress) -> Option<Described> {
        self.with_function(address, |found| {
            Some(Described {
                linker_name: found.function.function?.name.to_slice().ok()?.into_owned(),
                language: Language::of(found.unit),
                unit: address_of(found.unit, UnitOffset(0)),
            })
        })
    }

    /// Those of the unit that covers `address`.
    pub fn definitions_at(&mut self, address: LinkAddress) -> Option<Definitions> {
        self.with_function(address, |found| definitions::of_unit(found.unit).ok())
    }

    pub fn all_definitions(&self) -> Option<Definitions> {
        self.0.with_dependent(|store, parsed| {
            definitions::of_all_units(&parsed.units.sections, store)
        })
    }

    /// The function that the source calls, with the instruction whose last byte is at `address`.
    pub fn called_at(&mut self, address: LinkAddress) -> Option<Rc<Identity>> {
        self.with_function(address, |found| {
            let site =
                call_sites::returning_to(found.unit, found.offset, address.plus(1)).ok()??;
            let called = found.declarations.describe(found.unit, site).ok()?;
            Some(called.identity.clone())
        })
    }

    /// Where in its line the code at `address` is from, counting from 1.
    pub fn column(&mut self, address: LinkAddress) -> Option<u32> {
        self.with_function(address, |found| {
            found.context.find_location(address.0).ok()??.column
        })
    }

    /// A split unit is only found once [`Self::resolve`] has loaded it.
    fn with_function<T>(
        &mut self,
        address: LinkAddress,
        read: impl FnOnce(Found<'_, '_>) -> Option<T>,
    ) -> Option<T> {
        self.0.with_dependent_mut(|_, parsed| {
            let single = match parsed.units.single(address) {
                Ok(single) => Some(single?),
                Err(()) => None,
            };
            // A context for one unit fails on a function that refers to another.
            let single = single
                .filter(|it| matches!(loaded(it.context.find_frames(address.0)), Some(Ok(_))));
            let whole;
            let (context, unit) = match &single {
                Some(single) => (
                    &single.context,
                    single.unit.unit_ref(&parsed.units.sections),
                ),
                None => {
                    whole = parsed.units.whole().ok()?;
                    (&*whole, loaded(whole.find_dwarf_and_unit(address.0))??)
                }
            };
            let mut frames = loaded(context.find_frames(address.0))?.ok()?;
            let function = std::iter::from_fn(|| frames.next().ok()?).last()?;
            let offset = function.dw_die_offset?;
            // When units overlap, addr2line may name another than the one it took the frames from.
            super::declarations::entry_point(unit, offset, address)?;
            read(Found {
                function,
                offset,
                unit,
                context,
                declarations: &mut parsed.declarations,
            })
        })
    }
}
