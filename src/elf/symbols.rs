//! Finds the function symbol that covers an address.

use std::ops::Range;
use std::sync::OnceLock;

use object::read::elf::Sym;
use object::{LittleEndian as LE, elf};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Image;
use super::headers::Section;
use crate::address::LinkAddress;
use crate::cursor::Cursor;

#[derive(Clone, Debug, PartialEq)]
pub struct Symbol<'a> {
    pub name: &'a [u8],
    pub range: Range<LinkAddress>,
    /// False when the symbol states no size, and `range` merely runs up to whatever comes next.
    pub is_sized: bool,
    /// Which source file a local symbol is from; 0 for the others.
    pub unit: u32,
    /// It has no type and no size, and only its own file could refer to it. Whether it starts a
    /// routine or is a place in one, the table doesn't say.
    pub is_label: bool,
}

/// Any symbol in executable code, aliases included.
pub struct CodeSymbol<'a> {
    pub name: &'a [u8],
    pub start: LinkAddress,
    pub end: Option<LinkAddress>,
    pub unit: u32,
    /// As opposed to a mere label.
    pub is_function: bool,
    /// Its code is a resolver, which picks the real function when the program is loaded.
    pub is_indirect: bool,
    pub is_exported: bool,
    /// It is weak or has an explicit version, as most aliases do.
    pub is_secondary: bool,
}

struct Entry {
    kind: elf::SymbolType,
    start: u64,
    end: u64,
    /// The highest end of the entries up to this one, which tells a search when to stop looking
    /// back.
    reach: u64,
    /// An offset in the file.
    name: usize,
    unit: u32,
    /// Its index in its table.
    position: u32,
    is_sized: bool,
    is_exported: bool,
    is_local: bool,
    is_weak: bool,
    is_label: bool,
}

#[derive(Default)]
pub(super) struct Table {
    entries: Vec<Entry>,
    /// The names that more than one function has.
    shared_names: OnceLock<FxHashSet<Vec<u8>>>,
}

/// `foo` for `foo.cold`, `foo.isra.0`, `foo.llvm.123` and the other copies and pieces that
/// compilers make of it.
pub fn without_clone_suffix(name: &[u8]) -> &[u8] {
    const SUFFIXES: &str = "__part __uniq abi0 clone cold constprop isra llvm localalias lto_priv org part \
         specialized warm";
    let is_suffix = |word: &[u8]| SUFFIXES.split(' ').any(|suffix| suffix.as_bytes() == word);
    let is_number = |word: &[u8]| !word.is_empty() && word.iter().all(u8::is_ascii_digit);
    let dots = (1..name.len()).filter(|&at| name[at] == b'.');
    let mut starts = dots.filter(|&at| {
        let mut words = name[at + 1..].split(|&byte| byte == b'.');
        words.next().is_some_and(is_suffix) && words.all(|word| is_suffix(word) || is_number(word))
    });
    &name[..starts.next().unwrap_or(name.len())]
}

impl Image {
    pub fn has_symbol_table(&self) -> bool {
        self.has_section(".symtab")
    }

    /// What is wrong with the tables that names come from.
    pub fn damage(&self) -> Option<&'static str> {
        let mut tables = self
            .headers
            .sections
            .iter()
            .filter(|section| section.kind == elf::SHT_SYMTAB);
        match () {
            () if self.headers.has_damaged_sections => Some("its table of sections can't be read"),
            () if tables.any(|table| self.strings_of(table).is_none()) => {
                Some("its symbols have no names")
            }
            () => None,
        }
    }

    /// A sound table of strings starts and ends with a NUL.
    fn strings_of(&self, table: &Section) -> Option<&Section> {
        self.headers
            .sections
            .get(table.link)
            .filter(|strings| match self.raw(strings) {
                [0, inner @ .., 0] => inner.iter().any(|&byte| byte != 0),
                other => other.len() < 2,
            })
    }

    pub fn code_symbols(&self) -> impl Iterator<Item = CodeSymbol<'_>> {
        let entries = self.table().entries.iter();
        entries.map(|entry| self.code_symbol(entry))
    }

    /// Those that start at `address`.
    pub fn symbols_at(&self, address: LinkAddress) -> impl Iterator<Item = CodeSymbol<'_>> {
        let entries = &self.table().entries;
        entries[entries.partition_point(|entry| entry.start < address.0)..]
            .iter()
            .take_while(move |entry| entry.start == address.0)
            .map(|entry| self.code_symbol(entry))
    }

    /// The functions of at most `size` bytes.
    pub fn small_functions(&self, size: u64) -> impl Iterator<Item = CodeSymbol<'_>> {
        let entries = self.table().entries.iter();
        entries
            .filter(move |entry| entry.is_sized && entry.end - entry.start <= size)
            .map(|entry| self.code_symbol(entry))
    }

    fn code_symbol(&self, entry: &Entry) -> CodeSymbol<'_> {
        let name = self.versioned_name_at(entry.name);
        CodeSymbol {
            name: name.split(|&byte| byte == b'@').next().unwrap_or_default(),
            start: LinkAddress(entry.start),
            end: entry.is_sized.then_some(LinkAddress(entry.end)),
            unit: entry.unit,
            is_function: entry.kind != elf::STT_NOTYPE,
            is_indirect: entry.kind == elf::STT_GNU_IFUNC,
            is_exported: entry.is_exported,
            is_secondary: entry.is_weak || name.contains(&b'@'),
        }
    }

    /// Of several names for the same code, gives the one that a programmer would have written.
    pub fn symbol(&self, address: LinkAddress) -> Option<Symbol<'_>> {
        let entries = &self.table().entries;
        let before = &entries[..entries.partition_point(|entry| entry.start <= address.0)];
        let covering = before
            .iter()
            .rev()
            .take_while(|entry| entry.reach > address.0)
            .filter(|entry| entry.end > address.0);
        let best = covering.take(64).min_by_key(|entry| {
            let name = self.name_at(entry.name);
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            // An old version kept for compatibility, like glibc's `cfree@GLIBC_2.2.5`, has one `@`.
            let is_obsolete = self.is_obsolete(entry.name) || name == b"cfree";
            let place = (!entry.is_sized, address.0 - entry.start, entry.is_label);
            (
                place,
                is_obsolete,
                underscores,
                !entry.is_exported,
                entry.is_local,
                entry.is_label && name.contains(&b'.'),
                // Of two labels the one that was written first is more likely the routine.
                if entry.is_label { entry.position } else { 0 },
                name.len(),
                name,
            )
        })?;
        let range = LinkAddress(best.start)..LinkAddress(best.end);
        Some(Symbol {
            name: self.name_at(best.name),
            range,
            is_sized: best.is_sized,
            unit: best.unit,
            is_label: best.is_label,
        })
    }

    /// Whether several functions have this name, as statics of different files can.
    pub fn is_shared_name(&self, name: &[u8]) -> bool {
        let table = self.table();
        let shared = table.shared_names.get_or_init(|| {
            let (mut first_seen, mut shared) = (FxHashMap::default(), FxHashSet::default());
            for entry in &table.entries {
                let name = self.name_at(entry.name);
                // A clone of a global function is local, so only whole functions can show that
                // there are two.
                if name == without_clone_suffix(name)
                    && *first_seen.entry(name).or_insert(entry.start) != entry.start
                {
                    shared.insert(name.to_vec());
                }
            }
            shared
        });
        shared.contains(name)
    }

    /// The variable that holds `address`, and the offset in it. This searches the whole table, so
    /// keep the answer.
    pub fn variable(&self, address: LinkAddress) -> Option<(&[u8], u64)> {
        let sections = &self.headers.sections;
        sections
            .iter()
            .find(|section| section.is_loaded && section.contains(address))
            .filter(|_| self.headers.is_64_bit)?;
        sections
            .iter()
            .filter(|section| matches!(section.kind, elf::SHT_SYMTAB | elf::SHT_DYNSYM))
            .find_map(|table| {
                let raw = self.raw(table);
                let (symbols, _) = object::slice_from_bytes::<elf::Sym64<LE>>(
                    raw,
                    raw.len() / size_of::<elf::Sym64<LE>>(),
                )
                .ok()?;
                let offset = |symbol: &elf::Sym64<LE>| address.0.wrapping_sub(symbol.st_value(LE));
                let index = symbols.iter().position(|symbol| {
                    symbol.st_type() == elf::STT_OBJECT && offset(symbol) < symbol.st_size(LE)
                })?;
                Some((self.symbol_name(table, index)?, offset(&symbols[index])))
            })
    }

    /// The name of entry `index` in a symbol table.
    pub(super) fn symbol_name(&self, table: &Section, index: usize) -> Option<&[u8]> {
        let size = if self.headers.is_64_bit {
            size_of::<elf::Sym64<LE>>()
        } else {
            size_of::<elf::Sym32<LE>>()
        };
        let name = Cursor::at(self.raw(table), index.checked_mul(size)? as u64)?.u32()?;
        Some(
            self.name_at(
                self.headers
                    .sections
                    .get(table.link)?
                    .file
                    .start
                    .checked_add(name as usize)?,
            ),
        )
    }

    fn versioned_name_at(&self, offset: usize) -> &[u8] {
        Cursor::at(self.bytes(), offset as u64).map_or(&[], |mut rest| rest.c_string())
    }

    fn name_at(&self, offset: usize) -> &[u8] {
        self.versioned_name_at(offset)
            .split(|&byte| byte == b'@')
            .next()
            .unwrap_or_default()
    }

    fn is_obsolete(&self, offset: usize) -> bool {
        self.versioned_name_at(offset)
            .iter()
            .filter(|&&byte| byte == b'@')
            .count()
            == 1
    }

    fn table(&self) -> &Table {
        self.symbols.get_or_init(|| {
            let mut entries = Vec::new();
            let is_table =
                |section: &&Section| matches!(section.kind, elf::SHT_SYMTAB | elf::SHT_DYNSYM);
            for section in self.headers.sections.iter().filter(is_table) {
                if self.headers.is_64_bit {
                    self.read_symbols::<elf::Sym64<LE>>(section, &mut entries);
                } else {
                    self.read_symbols::<elf::Sym32<LE>>(section, &mut entries);
                }
            }
            entries.sort_unstable_by_key(|entry| entry.start);
            let (mut start, mut next_start) = (u64::MAX, u64::MAX);
            for entry in entries.iter_mut().rev() {
                if entry.start < start {
                    (start, next_start) = (entry.start, start);
                }
                if !entry.is_sized {
                    entry.end = entry.end.min(next_start);
                }
            }
            let mut reach = 0;
            for entry in &mut entries {
                reach = entry.end.max(reach);
                entry.reach = reach;
            }
            Table {
                entries,
                ..Table::default()
            }
        })
    }

    fn read_symbols<S: Sym<Endian = LE>>(&self, table: &Section, entries: &mut Vec<Entry>) {
        let raw = self.raw(table);
        let Ok((symbols, _)) = object::slice_from_bytes::<S>(raw, raw.len() / size_of::<S>())
        else {
            return;
        };
        let Some(strings) = self.strings_of(table) else {
            return;
        };
        let (mut unit, mut was_global) = (0, false);
        for (position, symbol) in symbols.iter().enumerate() {
            let kind = symbol.st_type();
            if kind == elf::STT_FILE {
                unit += 1;
                // GNU ld lists the symbols that it made local under a file without a name.
                was_global = symbol.st_name(LE) == 0;
            }
            let home = self
                .headers
                .sections
                .get(usize::from(symbol.st_shndx(LE).0));
            let (start, size): (u64, u64) = (symbol.st_value(LE).into(), symbol.st_size(LE).into());
            let Some(home) =
                home.filter(|home| home.is_executable && home.contains(LinkAddress(start)))
            else {
                continue;
            };
            let name = strings
                .file
                .start
                .saturating_add(symbol.st_name(LE) as usize);
            // Assembly labels have no type. `$x` and `$d` only mark code and data on Arm.
            let is_label =
                kind == elf::STT_NOTYPE && !matches!(self.name_at(name), [] | [b'$' | b'.', ..]);
            if (matches!(kind, elf::STT_FUNC | elf::STT_GNU_IFUNC) || is_label)
                && symbol.st_name(LE) != 0
            {
                entries.push(Entry {
                    kind,
                    start,
                    end: if size > 0 {
                        start.saturating_add(size)
                    } else {
                        home.address.saturating_add(home.size)
                    },
                    reach: 0,
                    name,
                    unit: if symbol.is_local() { unit } else { 0 },
                    is_sized: size > 0,
                    is_exported: table.kind == elf::SHT_DYNSYM,
                    is_local: symbol.is_local(),
                    is_weak: symbol.is_weak(),
                    is_label: is_label
                        && size == 0
                        && symbol.is_local()
                        && symbol.st_visibility() == elf::STV_DEFAULT
                        && !was_global,
                    position: position as u32,
                });
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_compiler_suffixes_are_removed() {
        let cases = [
            ("parse.part.0.cold", "parse"),
            ("_ZN1a1bE.llvm.1234", "_ZN1a1bE"),
            ("runtime.memmove.abi0", "runtime.memmove"),
            ("main.part.func1", "main.part.func1"),
            ("main.work", "main.work"),
        ];
        for (name, bare) in cases {
            assert_eq!(without_clone_suffix(name.as_bytes()), bare.as_bytes());
        }
    }
}
