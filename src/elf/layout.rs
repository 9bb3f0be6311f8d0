//! What has to be known of a whole image before its code can be patched.

use std::ops::Range;

use object::elf;

use super::Image;
use super::headers::Section;
use super::instructions::{self, Flow};
use super::symbols::CodeSymbol;
use crate::address::LinkAddress;
use crate::cursor::Cursor;

impl Image {
    /// Whether it is linked to run at one address only.
    pub fn is_fixed(&self) -> bool {
        self.headers
            .segments
            .first()
            .is_some_and(|segment| segment.address != 0)
    }

    /// The executable sections.
    pub fn code_ranges(&self) -> Vec<Range<LinkAddress>> {
        let sections = self
            .headers
            .sections
            .iter()
            .filter(|section| section.is_executable && !section.file.is_empty());
        sections
            .map(|section| {
                LinkAddress(section.address)
                    ..LinkAddress(section.address.saturating_add(section.size))
            })
            .collect()
    }

    /// The addresses that the loader stores in the image's data: function pointers, and the labels
    /// of computed gotos.
    pub fn relocated_addresses(&self) -> Vec<LinkAddress> {
        const RELATIVE: u64 = 8;
        let tables = self
            .headers
            .sections
            .iter()
            .filter(|section| section.kind == elf::SHT_RELA && section.is_loaded);
        let entries =
            tables.flat_map(|table| self.raw(table).as_chunks::<8>().0.as_chunks::<3>().0);
        let entries = entries.map(|entry| entry.map(u64::from_le_bytes));
        entries
            .filter(|&[_, kind, _]| kind == RELATIVE)
            .map(|[.., addend]| LinkAddress(addend))
            .collect()
    }

    /// Every aligned word of its loaded data, but for the symbol tables.
    pub fn data_words(&self) -> impl Iterator<Item = u64> {
        let is_data = |section: &&Section| {
            section.is_loaded && !section.is_executable && section.kind != elf::SHT_DYNSYM
        };
        let words = self
            .headers
            .sections
            .iter()
            .filter(is_data)
            .flat_map(|section| self.raw(section).as_chunks().0);
        words.map(|word| u64::from_le_bytes(*word))
    }

    pub fn has_text_relocations(&self) -> bool {
        const TEXTREL: u64 = 22;
        const FLAGS: u64 = 30;
        let mut fields = Cursor(
            self.find_section(".dynamic")
                .map_or(&[][..], |section| self.raw(section)),
        );
        std::iter::from_fn(|| fields.u64().zip(fields.u64()))
            .any(|(tag, value)| tag == TEXTREL || (tag == FLAGS && value & 4 != 0))
    }

    /// Whether the function that starts at `entry` has a direct call of itself.
    pub fn calls_itself(&self, entry: LinkAddress) -> bool {
        let end = self
            .unwind_entry(entry)
            .map_or(entry, |function| function.range().end);
        let Some((arch, code)) = self.arch().zip(self.bytes_at(entry)) else {
            return false;
        };
        let mut body = instructions::decode_all(arch, code, entry)
            .take_while(|(instruction, _)| instruction.address < end);
        body.any(|(instruction, _)| instruction.flow == Flow::Call(Some(entry)))
    }

    /// The functions that an indirect function's resolver chooses from: those whose address it
    /// takes.
    pub fn versions_of(&self, resolver: &CodeSymbol<'_>) -> Vec<LinkAddress> {
        let Some(((arch, code), end)) = self
            .arch()
            .zip(self.bytes_at(resolver.start))
            .zip(resolver.end)
        else {
            return Vec::new();
        };
        let body = instructions::decode_all(arch, code, resolver.start)
            .take_while(|(instruction, _)| instruction.address < end);
        let taken = body
            .filter(|(instruction, _)| instruction.flow == Flow::Next)
            .filter_map(|(instruction, _)| instruction.reference);
        taken.filter(|&address| self.is_code(address)).collect()
    }
}
