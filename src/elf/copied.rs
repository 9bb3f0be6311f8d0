//! Makes an image of the parts of a file that a process has in its memory.
//!
//! The table of sections is seldom among them. What the loader needs is: the exported symbols, the
//! unwind tables and the build id. So sections are made up from the segments and the dynamic table.

use object::read::elf::{GnuHashTable, HashTable};
use object::{LittleEndian as LE, elf};

use super::headers::{self, Headers, Section};
use super::image::{Image, Member, Source};
use crate::address::{FileOffset, LinkAddress, RuntimeAddress};
use crate::cursor::Cursor;

/// Where the bytes of a copy came from.
pub struct Copied {
    pub member: Option<Member>,
    /// How many bytes at its start are from a single mapping, and so as in the file.
    pub unbroken: usize,
    /// One of its mappings of code.
    pub start: RuntimeAddress,
    pub offset: FileOffset,
    pub length: u64,
}

/// The entries of the dynamic table that lead to the symbols.
#[derive(Default)]
struct Tables {
    symbols: Option<u64>,
    strings: Option<u64>,
    strings_size: Option<u64>,
    hash: Option<u64>,
    gnu_hash: Option<u64>,
}

impl Image {
    /// `bytes` has each mapping at its offset in the image, and zeros between them.
    pub fn from_copy(
        mut bytes: impl AsMut<[u8]> + AsRef<[u8]> + Send + Sync + 'static,
        copied: Copied,
    ) -> Result<Self, String> {
        let mut headers = headers::parse(bytes.as_ref())?;
        if !has_all_sections(bytes.as_ref(), copied.unbroken) {
            let start = copied.member.as_ref().map_or(0, |member| member.start);
            let offset = FileOffset(copied.offset.0.wrapping_sub(start));
            let linked = headers.mapped_at(offset, copied.length).unwrap_or_default();
            let bias = copied.start.0.wrapping_sub(linked.0);
            make_up_sections(&mut headers, bytes.as_mut(), bias);
        }
        Ok(Self::new(bytes, headers, Source::Memory, copied.member))
    }
}

fn has_all_sections(bytes: &[u8], unbroken: usize) -> bool {
    let headers = headers::parse(&bytes[..unbroken.min(bytes.len())]);
    headers.is_ok_and(|Headers { sections, .. }| {
        sections.iter().any(|section| section.is_executable)
            && sections.iter().all(|section| section.file.end <= unbroken)
    })
}

fn section(name: &str, kind: elf::SectionType, address: u64, offset: u64, size: u64) -> Section {
    Section {
        name: name.into(),
        kind,
        address,
        size,
        file: offset as usize..offset.saturating_add(size) as usize,
        link: 0,
        is_executable: kind == elf::SHT_PROGBITS,
        is_loaded: kind != elf::SHT_NULL,
        is_compressed: false,
    }
}

/// `bias` is what the loader added to the addresses.
fn make_up_sections(headers: &mut Headers, bytes: &mut [u8], bias: u64) {
    let mut sections = vec![section("", elf::SHT_NULL, 0, 0, 0)];
    let segments = headers.segments.iter();
    for segment in segments.filter(|segment| segment.is_executable).take(64) {
        // The header is no code, and linkers give its address to what they have discarded.
        let first = segment
            .file
            .start
            .max(size_of::<elf::FileHeader64<LE>>() as u64);
        let address = segment.address.wrapping_add(first - segment.file.start);
        let size = segment.file.end.saturating_sub(first);
        sections.push(section(".text", elf::SHT_PROGBITS, address, first, size));
    }
    if let Some([mut symbols, strings]) = symbol_sections(headers, bytes, bias) {
        let table = bytes.get_mut(symbols.file.clone()).unwrap_or_default();
        renumber_homes(table, &sections, headers.is_64_bit);
        symbols.link = sections.len();
        sections.extend([strings, symbols]);
    }
    (headers.sections, headers.has_damaged_sections) = (sections, false);
}

fn word(fields: &mut Cursor<'_>, is_64_bit: bool) -> Option<u64> {
    match is_64_bit {
        true => fields.u64(),
        false => fields.u32().map(u64::from),
    }
}

fn symbol_size(is_64_bit: bool) -> usize {
    match is_64_bit {
        true => size_of::<elf::Sym64<LE>>(),
        false => size_of::<elf::Sym32<LE>>(),
    }
}

fn read_tables(headers: &Headers, bytes: &[u8]) -> Option<Tables> {
    const HASH: u64 = 4;
    const STRTAB: u64 = 5;
    const SYMTAB: u64 = 6;
    const STRSZ: u64 = 10;
    const GNU_HASH: u64 = 0x6fff_fef5;
    let (mut tables, mut fields) = (Tables::default(), Cursor::at(bytes, headers.dynamic?.0)?);
    loop {
        let tag = word(&mut fields, headers.is_64_bit)?;
        let value = word(&mut fields, headers.is_64_bit);
        match tag {
            0 => return Some(tables),
            HASH => tables.hash = value,
            STRTAB => tables.strings = value,
            SYMTAB => tables.symbols = value,
            STRSZ => tables.strings_size = value,
            GNU_HASH => tables.gnu_hash = value,
            _ => {}
        }
    }
}

/// The symbols and their strings.
fn symbol_sections(headers: &Headers, bytes: &[u8], bias: u64) -> Option<[Section; 2]> {
    type Elf32 = elf::FileHeader32<LE>;
    type Elf64 = elf::FileHeader64<LE>;
    let tables = read_tables(headers, bytes)?;
    // glibc adds the bias to these addresses at some point, and musl doesn't.
    let locate = |address: u64| {
        let find = |address: u64| {
            headers.segments.iter().find_map(|segment| {
                let offset = address.checked_sub(segment.address)?;
                let offset = segment.file.start.checked_add(offset)?;
                segment.file.contains(&offset).then_some((address, offset))
            })
        };
        find(address.wrapping_sub(bias)).or_else(|| find(address))
    };
    let table = |address: Option<u64>| Some(Cursor::at(bytes, locate(address?)?.1)?.0);
    // Only a hash table says how many symbols there are.
    let count = match (table(tables.hash), table(tables.gnu_hash)) {
        (Some(hash), _) => HashTable::<Elf64>::parse(LE, hash)
            .ok()?
            .symbol_table_length(),
        (_, hash) if headers.is_64_bit => GnuHashTable::<Elf64>::parse(LE, hash?)
            .ok()?
            .symbol_table_length(LE)?,
        (_, hash) => GnuHashTable::<Elf32>::parse(LE, hash?)
            .ok()?
            .symbol_table_length(LE)?,
    };
    let place = |name, kind, address: Option<u64>, size| {
        let (address, offset) = locate(address?)?;
        Some(section(name, kind, address, offset, size))
    };
    let size = u64::from(count) * symbol_size(headers.is_64_bit) as u64;
    Some([
        place(".dynsym", elf::SHT_DYNSYM, tables.symbols, size)?,
        place(
            ".dynstr",
            elf::SHT_STRTAB,
            tables.strings,
            tables.strings_size?,
        )?,
    ])
}

/// Each symbol has the number of its section, in the table that we lack.
fn renumber_homes(table: &mut [u8], sections: &[Section], is_64_bit: bool) {
    const FIRST_RESERVED: u16 = 0xff00;
    let (value_at, home_at) = if is_64_bit { (8, 6) } else { (4, 14) };
    for symbol in table.chunks_exact_mut(symbol_size(is_64_bit)) {
        let value = word(&mut Cursor(&symbol[value_at..]), is_64_bit).unwrap_or(0);
        let is_defined = matches!(Cursor(&symbol[home_at..]).u16(), Some(1..FIRST_RESERVED));
        let home = sections
            .iter()
            .position(|section| is_defined && section.contains(LinkAddress(value)));
        symbol[home_at..][..2].copy_from_slice(&(home.unwrap_or(0) as u16).to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_without_its_sections_has_the_same_exports_and_unwind_entries() {
        let whole = Image::own_vdso().unwrap();
        let copied = Copied {
            member: None,
            unbroken: 64,
            start: RuntimeAddress(0x7f00_0000),
            offset: FileOffset(0),
            length: 4096,
        };
        let copy = Image::from_copy(whole.bytes().to_vec(), copied).unwrap();
        assert!(whole.has_section(".dynamic") && !copy.has_section(".dynamic"));
        assert!(whole.code_symbols().count() >= 3);
        for start in whole.code_symbols().map(|symbol| symbol.start) {
            let name = |image: &Image| Some(image.symbol(start)?.name.to_vec());
            let entry = |image: &Image| Some(image.unwind_entry(start)?.range());
            assert_eq!((name(&copy), entry(&copy)), (name(&whole), entry(&whole)));
        }
    }
}
