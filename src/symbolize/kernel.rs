//! Names the running kernel's code, modules and BPF programs included, from `/proc/kallsyms`.

use std::fs::{self};
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::rc::Rc;

use super::demangle::demangle;
use super::{Identity, Level};
use crate::address::RuntimeAddress;
use crate::profile::{Module, ModuleKind};
use crate::text::Text;

pub(super) const PATH: &str = "/proc/kallsyms";

/// The table gives no sizes. Code this far past a symbol was loaded after the table was read.
const LARGEST_FUNCTION: u64 = 256 << 10;

/// The kernel's addresses change with each boot, so the boot's id is its identity.
pub fn kernel_module() -> Module {
    let boot = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    Module { build_id: boot.trim_ascii().to_vec(), ..Module::special(ModuleKind::Kernel) }
}

/// Without the privilege to see them, every address in the table is zero.
pub fn kernel_names_are_visible() -> bool {
    let mut symbols = Kallsyms::open();
    symbols.read_past(0);
    !symbols.entries.is_empty()
}

/// Having the kernel print the whole table takes longer than recording a short program, so it is read only as far as
/// needed. The kernel's own symbols come first, in order.
pub struct Kallsyms {
    unread: Option<Box<dyn BufRead>>,
    /// Each address, with its line in `text` less the address.
    entries: Vec<(u64, Range<u32>)>,
    text: Vec<u8>,
}

impl Kallsyms {
    pub fn open() -> Self {
        Self::at(PATH.as_ref())
    }

    pub fn at(path: &std::path::Path) -> Self {
        let file = crate::untrusted::open_regular(path)
            .ok()
            .map(|file| Box::new(BufReader::with_capacity(64 << 10, file)) as _);
        Self { unread: file, entries: Vec::new(), text: Vec::new() }
    }

    fn read_past(&mut self, address: u64) {
        let mut line = Vec::new();
        while let Some(unread) = &mut self.unread {
            let is_in_order = |(_, text): &(u64, Range<u32>)| self.text[text.end as usize - 1] != b']';
            if self.entries.last().is_some_and(|last| last.0 > address && is_in_order(last)) {
                return;
            }
            line.clear();
            let length = unread.read_until(b'\n', &mut line).unwrap_or(0);
            let fields = line.trim_ascii_end().split_at_checked(16);
            let start = fields.and_then(|(digits, _)| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok());
            match (start, fields) {
                (Some(start @ 1..), Some((_, [b' ', rest @ ..]))) if !rest.is_empty() => {
                    self.entries.push((start, self.text.len() as u32..(self.text.len() + rest.len()) as u32));
                    self.text.extend_from_slice(rest);
                }
                // Per-CPU variables really are at zero, but code never is.
                (_, Some((_, [b' ', b't' | b'T', ..]))) => self.unread = None,
                _ if length == 0 => self.unread = None,
                _ => {}
            }
            if self.unread.is_none() {
                self.entries.sort_by_key(|(start, _)| *start);
            }
        }
    }

    /// For the symbols that mark the kernel's start, which come before nearly all others.
    pub fn address_of(&mut self, name: &[u8]) -> Option<u64> {
        self.read_past(0);
        self.read_past(self.entries.first()?.0.saturating_add(4 << 20));
        let is_it =
            |(_, text): &&(u64, Range<u32>)| self.text[text.start as usize..text.end as usize].get(2..) == Some(name);
        self.entries.iter().find(is_it).map(|(address, _)| *address)
    }

    pub fn resolve(&mut self, address: RuntimeAddress) -> Level {
        self.read_past(address.0);
        let before = &self.entries[..self.entries.partition_point(|(start, _)| *start <= address.0)];
        let nearest = before.last().map(|(start, _)| *start).filter(|start| address.0 - start < LARGEST_FUNCTION);
        let aliases = before.iter().rev().take_while(|(start, _)| Some(*start) == nearest);
        let code = aliases.filter_map(|(_, text)| match &self.text[text.start as usize..text.end as usize] {
            [b't' | b'T' | b'w' | b'W', b' ', rest @ ..] => Some(rest),
            _ => None,
        });
        // `_etext` and `__irqentry_text_start` mark places, and share their address with a function or with nothing.
        let is_marker = |name: &[u8]| {
            name.starts_with(b"_") && [&b"text"[..], b"text_start", b"text_end"].iter().any(|end| name.ends_with(end))
        };
        let best = code
            .filter(|name| !is_marker(name))
            .min_by_key(|name| (name.iter().take_while(|&&byte| byte == b'_').count(), name.len()));
        let Some(line) = best else { return Level::bare("[kernel]", false) };
        let mut fields = line.split(|&byte| byte == b'\t');
        let name = fields.next().unwrap_or_default();
        // An interrupt at a function's first byte looks like a return into the padding before it.
        let name = demangle(name.strip_prefix(b"__pfx_").unwrap_or(name));
        let file = fields.next().map(|module| Rc::new(Text::from(module)));
        Level {
            function: Rc::new(Identity { name, file: file.clone(), named: true, ..Identity::default() }),
            file,
            line: 0,
        }
    }

    pub fn describe(&self) -> String {
        match self.entries.is_empty() {
            false => PATH.to_owned(),
            true => format!("none: {PATH} hides its addresses; `sampler doctor` says how to see them"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(table: &'static str, address: u64) -> (String, Option<String>) {
        let mut symbols = Kallsyms { unread: Some(Box::new(table.as_bytes())), entries: Vec::new(), text: Vec::new() };
        let level = symbols.resolve(RuntimeAddress(address));
        (level.function.name.to_string(), level.file.map(|file| file.to_string()))
    }

    #[test]
    fn code_of_the_kernel_and_its_modules_is_named() {
        let table = "0000000000000000 A fixed_percpu_data\n\
                     ffffffff81000000 T _stext\n\
                     ffffffff81000000 T startup\n\
                     ffffffff81000100 t vfs_read.cold\n\
                     ffffffff81000200 T _etext\n\
                     ffffffffc0002000 t late\t[xfs]\n\
                     ffffffffc0001000 t early\t[ext4]\n";
        assert_eq!(name(table, 0xffff_ffff_8100_0010), ("startup".into(), None));
        assert_eq!(name(table, 0xffff_ffff_8100_0110), ("vfs_read".into(), None));
        assert_eq!(name(table, 0xffff_ffff_8100_0210).0, "[kernel]");
        assert_eq!(name(table, 0xffff_ffff_c000_1010), ("early".into(), Some("[ext4]".into())));
        assert_eq!(name(table, 0xffff_ffff_d000_0000).0, "[kernel]");
    }

    #[test]
    fn a_zeroed_table_names_nothing() {
        assert_eq!(
            name("0000000000000000 T startup\n0000000000000000 T vfs_read\n", 0xffff_ffff_8100_0010).0,
            "[kernel]"
        );
    }
}
