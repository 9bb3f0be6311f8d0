//! The names of the source files that a symbol table groups its local symbols by.

use object::read::elf::Sym;
use object::{LittleEndian as LE, elf};

use super::Image;
use super::headers::Section;
use crate::text::Text;

impl Image {
    /// That of a symbol's `unit` is at `unit - 1`.
    pub fn unit_names(&self) -> Vec<Text> {
        let mut sections = self.headers.sections.iter();
        match sections.find(|section| section.kind == elf::SHT_SYMTAB) {
            Some(table) if self.headers.is_64_bit => self.file_symbols::<elf::Sym64<LE>>(table),
            Some(table) => self.file_symbols::<elf::Sym32<LE>>(table),
            None => Vec::new(),
        }
    }

    fn file_symbols<S: Sym<Endian = LE>>(&self, table: &Section) -> Vec<Text> {
        let raw = self.raw(table);
        let symbols = object::slice_from_bytes::<S>(raw, raw.len() / size_of::<S>());
        let symbols = symbols.map_or(&[][..], |(symbols, _)| symbols).iter();
        symbols
            .enumerate()
            .filter(|(_, symbol)| symbol.st_type() == elf::STT_FILE)
            .map(|(index, _)| self.symbol_name(table, index).unwrap_or_default().into())
            .collect()
    }
}
