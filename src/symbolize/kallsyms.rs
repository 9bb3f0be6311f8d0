//! Finds names in a kernel's table of symbols, as `/proc/kallsyms` prints it.

use std::io::Read;
use std::rc::Rc;

use super::demangle::demangle;
use super::{Identity, Level};
use crate::address::RuntimeAddress;
use crate::text::Text;

pub const PATH: &str = "/proc/kallsyms";

/// The table gives no sizes. Code this far past a symbol was loaded after the table was read.
const LARGEST_FUNCTION: u64 = 256 << 10;

const BLOCK: u64 = 16 << 10;
const LARGEST_TABLE: u64 = 256 << 20;

pub fn unnamed() -> Level {
    Level::bare("[kernel]", false)
}

pub fn named(name: &[u8], module: Option<&[u8]>) -> Level {
    // An interrupt at a function's first byte looks like a return into the padding before it.
    let name = demangle(name.strip_prefix(b"__pfx_").unwrap_or(name));
    let file = module.map(|module| Rc::new(Text::from(module)));
    let function = Rc::new(Identity {
        name,
        file: file.clone(),
        named: true,
        ..Identity::default()
    });
    Level {
        function,
        file,
        line: 0,
    }
}

/// `_etext` and `__irqentry_text_start` mark places, and share their address with a function or
/// with nothing.
pub fn is_marker(name: &[u8]) -> bool {
    name.starts_with(b"_")
        && [&b"text"[..], b"text_start", b"text_end"]
            .iter()
            .any(|end| name.ends_with(end))
}

/// Having the kernel print the whole table takes longer than recording a short program, so it is
/// read only as far as needed, and searched as text.
pub struct Kallsyms {
    unread: Option<Box<dyn Read>>,
    /// The kernel's own symbols, which come first and in order. The last line may be unfinished.
    own: Vec<u8>,
    /// Those of modules and BPF programs, once all have been read and sorted.
    loaded: Vec<u8>,
}

/// A line's address, and what follows it: a type, a name and perhaps a module.
fn parse(line: &[u8]) -> Option<(u64, &[u8])> {
    let (digits, rest) = line.split_at_checked(16)?;
    Some((
        u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()?,
        rest.strip_prefix(b" ")?.trim_ascii_end(),
    ))
}

/// The whole lines of `text`, last first.
fn lines_back(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.rsplit(|&byte| byte == b'\n').skip(1)
}

/// The symbols at or before `address` in sorted lines, nearest first.
fn before(text: &[u8], address: u64) -> impl Iterator<Item = (u64, &[u8])> {
    let (mut end, mut too_far) = (0, text.len() + 1);
    while too_far - end > 1 {
        let middle = end.midpoint(too_far);
        match lines_back(&text[..middle]).next().and_then(parse) {
            Some((start, _)) if start > address => too_far = middle,
            _ => end = middle,
        }
    }
    lines_back(&text[..end]).map_while(parse)
}

/// The name of the function at `address` in sorted lines, and after a tab its module.
fn function_at(text: &[u8], address: u64) -> Option<&[u8]> {
    let mut symbols = before(text, address).peekable();
    let nearest = symbols
        .peek()
        .map(|(start, _)| *start)
        .filter(|start| address - start < LARGEST_FUNCTION)?;
    let code = symbols
        .take_while(|(start, _)| *start == nearest)
        .filter_map(|(_, rest)| match rest {
            [b't' | b'T' | b'w' | b'W', b' ', rest @ ..] => Some(rest),
            _ => None,
        });

    code.filter(|name| !is_marker(name)).min_by_key(|name| {
        (
            name.iter().take_while(|&&byte| byte == b'_').count(),
            name.len(),
        )
    })
}

impl Kallsyms {
    pub fn open() -> Self {
        Self::at(PATH.as_ref())
    }

    pub fn at(path: &std::path::Path) -> Self {
        Self::new(
            crate::untrusted::open_regular(path)
                .ok()
                .map(|file| Box::new(file.take(LARGEST_TABLE)) as _),
        )
    }

    fn new(unread: Option<Box<dyn Read>>) -> Self {
        Self {
            unread,
            own: Vec::new(),
            loaded: Vec::new(),
        }
    }

    fn read_past(&mut self, address: u64) {
        while let Some(unread) = &mut self.unread {
            let last = lines_back(&self.own).next().and_then(parse);
            match last {
                // Per-CPU variables really are at zero, but code never is.
                Some((0, [b't' | b'T', ..])) => return *self = Self::new(None),
                Some((start, rest)) if start > address && !rest.ends_with(b"]") => return,
                _ => {}
            }
            if unread.take(BLOCK).read_to_end(&mut self.own).unwrap_or(0) == 0 {
                self.set_loaded_apart();
            }
        }
    }

    fn set_loaded_apart(&mut self) {
        let mut lines: Vec<_> = lines_back(&self.own)
            .take_while(|line| line.ends_with(b"]"))
            .collect();
        let own_length = lines.last().map_or(self.own.len(), |first| {
            first.as_ptr().addr() - self.own.as_ptr().addr()
        });
        // The addresses have one width, so lines sort as text.
        lines.sort_unstable();
        self.loaded = lines
            .into_iter()
            .flat_map(|line| [line, b"\n"])
            .collect::<Vec<_>>()
            .concat();
        self.own.truncate(own_length);
        self.unread = None;
    }

    /// For the symbols that mark the kernel's start, which come before nearly all others.
    pub fn address_of(&mut self, name: &[u8]) -> Option<u64> {
        self.read_past(1 << 63);
        let (first, _) = before(&self.own, u64::MAX)
            .filter(|(start, _)| start >> 63 == 1)
            .last()?;
        let limit = first.saturating_add(4 << 20);
        self.read_past(limit);
        before(&self.own, limit)
            .find(|(_, rest)| rest.get(2..) == Some(name))
            .map(|(start, _)| start)
    }

    pub fn resolve(&mut self, RuntimeAddress(address): RuntimeAddress) -> Level {
        self.read_past(address);
        let mut found = function_at(&self.own, address);
        // Modules lie above the kernel on x86-64, and below it on aarch64.
        if found.is_none() {
            self.read_past(u64::MAX);
            found = function_at(&self.loaded, address);
        }
        let Some(line) = found else { return unnamed() };
        let mut fields = line.split(|&byte| byte == b'\t');
        named(fields.next().unwrap_or_default(), fields.next())
    }

    /// Without the privilege to see them, every address in the table is zero.
    pub fn is_visible(&mut self) -> bool {
        self.read_past(0);
        !self.own.is_empty()
    }

    pub fn describe(&self) -> String {
        match self.own.is_empty() {
            false => PATH.to_owned(),
            true => {
                format!("none: {PATH} hides its addresses; `sampler doctor` says how to see them")
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(table: &'static str, address: u64) -> (String, Option<String>) {
        let mut symbols = Kallsyms::new(Some(Box::new(table.as_bytes())));
        let level = symbols.resolve(RuntimeAddress(address));
        (
            level.function.name.to_string(),
            level.file.map(|file| file.to_string()),
        )
    }

    #[test]
    fn code_of_the_kernel_and_its_modules_is_named() {
        let table = "0000000000000000 A fixed_percpu_data\nffffffff81000000 T \
                     _stext\nffffffff81000000 T startup\nffffffff81000100 t \
                     vfs_read.cold\nffffffff81000200 T _etext\nffffffffc0002000 t \
                     late\t[xfs]\nffffffffc0001000 t early\t[ext4]\n";
        assert_eq!(name(table, 0xffff_ffff_8100_0010), ("startup".into(), None));
        assert_eq!(
            name(table, 0xffff_ffff_8100_0110),
            ("vfs_read".into(), None)
        );
        assert_eq!(name(table, 0xffff_ffff_8100_0210).0, "[kernel]");
        assert_eq!(
            name(table, 0xffff_ffff_c000_1010),
            ("early".into(), Some("[ext4]".into()))
        );
        assert_eq!(name(table, 0xffff_ffff_d000_0000).0, "[kernel]");
    }

    #[test]
    fn a_long_table_is_read_only_as_far_as_needed() {
        let address = |index: u64| 0xffff_ffff_8100_0000 + 64 * index;
        let mut table: String = (0..5000)
            .map(|index| format!("{:x} t f{index}\n", address(index)))
            .collect();
        table += "ffff800000001000 t below\t[ext4]\n";
        let open = || Kallsyms::new(Some(Box::new(std::io::Cursor::new(table.clone()))));
        assert_eq!(
            open()
                .resolve(RuntimeAddress(0xffff_8000_0000_1010))
                .function
                .name
                .to_string(),
            "below"
        );
        let mut symbols = open();
        for index in 0..5000 {
            for offset in [0, 63] {
                let level = symbols.resolve(RuntimeAddress(address(index) + offset));
                assert_eq!(level.function.name.to_string(), format!("f{index}"));
            }
            assert!(symbols.unread.is_some() || index > 4000);
        }
        assert_eq!(symbols.address_of(b"f0"), Some(address(0)));
    }

    #[test]
    fn a_zeroed_table_names_nothing() {
        assert_eq!(
            name(
                "0000000000000000 T startup\n0000000000000000 T vfs_read\n",
                0xffff_ffff_8100_0010
            )
            .0,
            "[kernel]"
        );
    }
}
