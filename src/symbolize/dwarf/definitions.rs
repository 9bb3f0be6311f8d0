//! Lists the functions that the source defines, with or without code of their own. A function that
//! was merged with another is among them, and an alias is not.

use gimli::{Reader as _, Section};
use rustc_hash::FxHashSet;

use super::files::{Reader, Store};
use super::languages::Language;
use super::units::Sections;

/// Linker names.
pub type Definitions = FxHashSet<Vec<u8>>;

/// More than this of `.debug_info` takes too long to read through.
const LARGEST_READ_WHOLE: usize = 32 << 20;

/// `None` if there are too many, or some are in other files.
pub fn of_all_units(sections: &Sections<'_>, store: &Store) -> Option<Definitions> {
    (sections.debug_info.reader().len() <= LARGEST_READ_WHOLE).then_some(())?;
    let (mut found, mut headers) = (Definitions::default(), sections.units());
    while let Some(header) = headers.next().ok()? {
        let unit = store.reading_units(|| sections.unit(header)).ok()?;
        unit.dwo_id.is_none().then_some(())?;
        found.extend(of_unit(unit.unit_ref(sections)).ok()?);
    }
    Some(found)
}

pub fn of_unit(unit: gimli::UnitRef<'_, Reader<'_>>) -> gimli::Result<Definitions> {
    let mut found = Definitions::default();
    // An assembler describes each alias as a function, and rustc no function that it has merged.
    if matches!(Language::of(unit), Language::Assembly | Language::Rust) {
        return Ok(found);
    }
    let mut entries = unit.entries_raw(None)?;
    while !entries.is_empty() {
        let Some(abbreviation) = entries.read_abbreviation()? else {
            continue;
        };
        if abbreviation.tag() != gimli::DW_TAG_subprogram {
            entries.skip_attributes(abbreviation.attributes())?;
            continue;
        }
        let (mut name, mut linker_name, mut is_declaration) = (None, None, false);
        for &specification in abbreviation.attributes() {
            let attribute = entries.read_attribute(specification)?;
            match attribute.name() {
                gimli::DW_AT_name => name = Some(attribute.value()),
                gimli::DW_AT_linkage_name | gimli::DW_AT_MIPS_linkage_name => {
                    linker_name = Some(attribute.value());
                }
                gimli::DW_AT_declaration => is_declaration = true,
                _ => {}
            }
        }
        let Some(Ok(name)) = linker_name.or(name).map(|it| unit.attr_string(it)) else {
            continue;
        };
        // The definition of a C++ method takes its name from the declaration.
        let name = name.to_slice()?;
        if !is_declaration || name.starts_with(b"_Z") {
            found.insert(name.into_owned());
        }
    }
    Ok(found)
}
