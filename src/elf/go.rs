//! Reads `.gopclntab`, the table that Go's runtime walks its own stacks with. Stripping leaves it
//! in place.
//!
//! The layout is that of `runtime/symtab.go` since Go 1.18.

use std::ops::Range;

use super::Image;
use crate::address::LinkAddress;
use crate::cursor::Cursor;

const MAGIC_1_18: u32 = 0xffff_fff0;
const MAGIC_1_20: u32 = 0xffff_fff1;

/// Offsets are in the file.
pub(super) struct Table {
    has_start_lines: bool,
    /// The size of the smallest instruction.
    quantum: u64,
    count: u64,
    text: u64,
    names: u64,
    units: u64,
    files: u64,
    values: u64,
    functions: u64,
}

pub struct GoFunction<'a> {
    pub name: &'a [u8],
    pub range: Range<LinkAddress>,
    /// Nothing is above it on its stack.
    pub is_outermost: bool,
    /// It moves the stack pointer in ways that the table doesn't describe.
    pub switches_stack: bool,
    bytes: &'a [u8],
    table: &'a Table,
    frame_sizes: u32,
    files: u32,
    lines: u32,
    unit: u32,
}

impl Image {
    pub fn is_go(&self) -> bool {
        self.go_table().is_some()
    }

    fn go_table(&self) -> Option<&Table> {
        self.go.get_or_init(|| self.read_go_table()).as_ref()
    }

    fn read_go_table(&self) -> Option<Table> {
        let section = self
            .find_section(".gopclntab")
            .or(self.find_section(".data.rel.ro.gopclntab"))?;
        let mut header = Cursor(self.raw(section));
        let (magic, [_, _, quantum, word]) = (header.u32()?, header.array()?);
        if !matches!(magic, MAGIC_1_18 | MAGIC_1_20) || word != 8 {
            return None;
        }
        let (count, _file_count, stated_text) = (header.u64()?, header.u64()?, header.u64()?);
        let mut part = || header.u64()?.checked_add(section.file.start as u64);
        let (names, units, files, values, functions) =
            (part()?, part()?, part()?, part()?, part()?);
        let text = if stated_text != 0 {
            stated_text
        } else {
            self.go_text_start(section.address)?
        };
        let (has_start_lines, quantum) = (magic == MAGIC_1_20, quantum.into());
        Some(Table {
            has_start_lines,
            quantum,
            count,
            text,
            names,
            units,
            files,
            values,
            functions,
        })
    }

    /// Where the header leaves the start of Go's code out, the runtime's `moduledata` has it, 22
    /// words after its pointer to the table. The C linker puts its own code first, so the start of
    /// `.text` won't do.
    fn go_text_start(&self, table: u64) -> Option<u64> {
        let data = [".go.module", ".noptrdata"]
            .into_iter()
            .filter_map(|name| self.find_section(name));
        let stated = data
            .flat_map(|section| self.raw(section).as_chunks::<8>().0.windows(23))
            .find_map(|words| {
                let text = u64::from_le_bytes(words[22]);
                (u64::from_le_bytes(words[0]) == table && self.is_code(LinkAddress(text)))
                    .then_some(text)
            });
        stated.or_else(|| {
            self.find_section(".text")
                .filter(|_| !self.has_section(".eh_frame"))
                .map(|text| text.address)
        })
    }

    pub fn go_function(&self, address: LinkAddress) -> Option<GoFunction<'_>> {
        let (table, bytes) = (self.go_table()?, self.bytes());
        // Pairs of a function's offset in the text and its record's; one more pair marks the end.
        let pairs = Cursor::at(bytes, table.functions)?
            .take(table.count.checked_mul(8)?.checked_add(4)?)?;
        let word = |index: usize| Some(u64::from(Cursor::at(pairs, 4 * index as u64)?.u32()?));
        let offset = address.0.checked_sub(table.text)?;
        let after = pairs
            .as_chunks::<8>()
            .0
            .partition_point(|pair| u64::from_le_bytes(*pair) as u32 as u64 <= offset);
        let index = after.checked_sub(1)?;
        let (start, end) = (
            word(2 * index)?,
            word(2 * index + 2).filter(|&end| offset < end)?,
        );
        let mut record = Cursor::at(bytes, table.functions.checked_add(word(2 * index + 1)?)?)?;
        let [
            _entry,
            name,
            _arguments,
            _defer,
            frame_sizes,
            files,
            lines,
            _data,
            unit,
        ] = [(); 9].map(|()| record.u32().unwrap_or_default());
        record.take(if table.has_start_lines { 4 } else { 0 })?;
        let [_id, flags] = record.array()?;
        Some(GoFunction {
            name: Cursor::at(bytes, table.names.checked_add(name.into())?)?.c_string(),
            range: LinkAddress(table.text.wrapping_add(start))
                ..LinkAddress(table.text.wrapping_add(end)),
            is_outermost: flags & 1 != 0,
            switches_stack: flags & 2 != 0,
            bytes,
            table,
            frame_sizes,
            files,
            lines,
            unit,
        })
    }
}

impl<'a> GoFunction<'a> {
    /// How far the stack pointer is below its value on entry.
    pub fn frame_size(&self, address: LinkAddress) -> Option<i32> {
        self.value(self.frame_sizes, address)
    }

    pub fn file_and_line(&self, address: LinkAddress) -> Option<(&'a [u8], u32)> {
        let index = u64::from(self.unit) + u64::try_from(self.value(self.files, address)?).ok()?;
        let name = Cursor::at(self.bytes, self.table.units.checked_add(4 * index)?)?.u32()?;
        let file = Cursor::at(self.bytes, self.table.files.checked_add(name.into())?)?.c_string();
        Some((file, self.value(self.lines, address)?.try_into().ok()?))
    }

    /// A table is a run of pairs: a zigzag change of the value, and how far the new value reaches.
    fn value(&self, table: u32, address: LinkAddress) -> Option<i32> {
        let mut pairs = Cursor::at(self.bytes, self.table.values.checked_add(table.into())?)
            .filter(|_| table != 0)?;
        let (mut value, mut end) = (-1_i32, self.range.start.0);
        loop {
            let change =
                varint(&mut pairs).filter(|&change| change != 0 || end == self.range.start.0)?;
            value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
            end = end.checked_add(
                u64::from(varint(&mut pairs).filter(|&reach| reach > 0)?)
                    * self.table.quantum.max(1),
            )?;
            if address.0 < end {
                return Some(value);
            }
        }
    }
}

fn varint(bytes: &mut Cursor<'_>) -> Option<u32> {
    let mut value = 0;
    for shift in (0..32).step_by(7) {
        let byte = bytes.u8()?;
        value |= u32::from(byte & 0x7f) << shift;
        if byte & 0x80 == 0 {
            return Some(value);
        }
    }
    None
}
