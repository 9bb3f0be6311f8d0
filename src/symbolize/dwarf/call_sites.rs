//! Finds the entry that describes a call, and so says which function the source called.

use gimli::UnitOffset;

use super::files::Reader;
use crate::address::LinkAddress;

/// That of the call in `function` which returns to `address`.
pub fn returning_to(
    unit: gimli::UnitRef<'_, Reader<'_>>,
    function: UnitOffset,
    address: LinkAddress,
) -> gimli::Result<Option<UnitOffset>> {
    let mut entries = unit.entries_at_offset(function)?;
    entries.next_dfs()?;
    while let Some(entry) = entries.next_dfs()?.filter(|entry| entry.depth() > 0) {
        let stated = match entry.tag() {
            gimli::DW_TAG_call_site => entry.attr_value(gimli::DW_AT_call_return_pc),
            gimli::DW_TAG_GNU_call_site => entry.attr_value(gimli::DW_AT_low_pc),
            _ => None,
        };
        if let Some(stated) = stated
            && unit.attr_address(stated)? == Some(address.0)
        {
            return Ok(Some(entry.offset()));
        }
    }
    Ok(None)
}
