//! Follows what a runtime says about the code it generates, in `/tmp/perf-PID.map` or in a jitdump
//! file.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::rc::Rc;

use super::jit_entries::{Entries, Entry, Ranges};
use super::{Identity, Level};
use crate::address::RuntimeAddress;
use crate::cursor::Cursor;
use crate::text::Text;
use crate::{machine, untrusted};

/// The files are read in pieces of this size, which is also the longest line or record header that
/// is understood.
const PIECE: usize = 256 << 10;

/// The most that is read of one file at a time. It may be sparse, and of any length.
const LARGEST_READ: u64 = 4 << 30;

/// Where one process puts its map, and who must own it.
pub struct JitHome {
    /// The process's `/tmp` if that isn't ours. Holding it open keeps it reachable after a
    /// container has ended.
    pub tmp: Option<File>,
    /// As the process knows it.
    pub pid: i32,
    /// `None` is anyone.
    pub uid: Option<u32>,
    /// How far its clock is ahead of the kernel's, in a time namespace.
    pub clock_offset: i64,
    /// A map older than this, in nanoseconds since 1970, was left by an earlier holder of the pid.
    pub started: i64,
}

/// Enough of another process's [`JitHome`] to find its map from that of its fork.
#[derive(Clone, Copy)]
pub struct MapOwner {
    pid: i32,
    started: i64,
}

/// A file that grows, and how far it has been understood.
struct Tail {
    file: File,
    offset: u64,
}

pub struct GeneratedCode {
    home: JitHome,
    map: Option<Tail>,
    dump: Option<Tail>,
    /// Whether the dump's times are on our clock.
    dump_is_timed: bool,
    last_read: u64,
    entries: Entries,
}

impl Entries {
    /// Lines are `START SIZE NAME`, in hexadecimal. Returns how many bytes were whole lines.
    fn add_map_lines(&mut self, bytes: &[u8], since: u64) -> u64 {
        let whole = bytes
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |last| last + 1);
        for line in bytes[..whole].split(|&byte| byte == b'\n') {
            let mut rest = line.trim_ascii();
            let mut number = || {
                let digits = rest.split_off(..rest.iter().position(u8::is_ascii_whitespace)?)?;
                rest = rest.trim_ascii_start();
                u64::from_str_radix(
                    str::from_utf8(digits)
                        .ok()?
                        .trim_start_matches("0x")
                        .trim_start_matches("0X"),
                    16,
                )
                .ok()
            };
            if let Some((start, size)) = number().zip(number()) {
                self.add(start, size, rest, since);
            }
        }
        if whole == 0 && bytes.len() == PIECE {
            PIECE as u64
        } else {
            whole as u64
        }
    }

    /// The layout is in perf's `jitdump-specification.txt`. Returns the size of the record at the
    /// start of `bytes`.
    fn add_dump_record(&mut self, bytes: &[u8], our_time: impl Fn(u64) -> u64) -> Option<u64> {
        const LOAD: u32 = 0;
        const MOVE: u32 = 1;
        let mut fields = Cursor(bytes);
        let (kind, size, time) = (fields.u32()?, u64::from(fields.u32()?), fields.u64()?);
        // The code at the end of a large record need not be in this piece.
        let mut body = Cursor(fields.take(size.checked_sub(16)?.min(PIECE as u64 - 16))?);
        let since = our_time(time);
        match (kind, [(); 5].map(|()| body.u64())) {
            (LOAD, [_, _, Some(start), Some(length), Some(_)]) => {
                self.add(start, length, body.c_string(), since)
            }
            (MOVE, [_, _, Some(from), Some(to), Some(length)]) => {
                if let Some(name) = self
                    .at(RuntimeAddress(from), since)
                    .map(|entry| entry.name.clone())
                {
                    self.add(to, length, name.bytes(), since);
                }
            }
            _ => {}
        }
        Some(size)
    }
}

impl Tail {
    /// Offers each new piece to `consume`, which says how much of it was understood.
    fn follow(&mut self, mut consume: impl FnMut(&[u8], u64) -> u64) {
        let size = self
            .file
            .metadata()
            .map_or(0, |found| found.len())
            .min(self.offset.saturating_add(LARGEST_READ));
        while self.offset < size {
            let mut piece = vec![0; PIECE.min((size - self.offset) as usize)];
            match self
                .file
                .read_exact_at(&mut piece, self.offset)
                .map_or(0, |()| consume(&piece, self.offset))
            {
                0 => break,
                understood => self.offset += understood,
            }
        }
    }
}

impl GeneratedCode {
    pub fn new(home: JitHome) -> Self {
        Self {
            home,
            map: None,
            dump: None,
            dump_is_timed: true,
            last_read: 0,
            entries: Entries::default(),
        }
    }

    /// A runtime announces its dump by mapping it.
    pub fn use_dump(&mut self, file: File) {
        self.dump = Some(Tail { file, offset: 0 });
    }

    /// Reads what has been added to the files. `now` is on the clock of the samples.
    pub fn refresh(&mut self, now: u64) {
        let since = std::mem::replace(&mut self.last_read, now);
        if self.map.is_none() {
            self.map = self
                .open_map(self.owner())
                .map(|file| Tail { file, offset: 0 });
        }
        if let Some(dump) = &mut self.dump {
            dump.follow(|piece, offset| {
                if offset == 0 {
                    let header = dump_header(piece);
                    self.dump_is_timed = header.is_some_and(|(_, is_timed)| is_timed);
                    return header.map_or(0, |(size, _)| size);
                }
                let (is_timed, clock_offset) = (self.dump_is_timed, self.home.clock_offset);
                let time = |theirs: u64| {
                    if is_timed {
                        theirs.wrapping_add_signed(-clock_offset)
                    } else {
                        since
                    }
                };
                let mut understood = 0;
                while let Some(size) = piece
                    .get(understood as usize..)
                    .and_then(|rest| self.entries.add_dump_record(rest, time))
                {
                    understood += size;
                }
                understood
            });
        }
        if let Some(map) = &mut self.map {
            if map
                .file
                .metadata()
                .is_ok_and(|found| found.len() < map.offset)
            {
                map.offset = 0;
            }
            map.follow(|piece, _| self.entries.add_map_lines(piece, since));
        }
    }

    /// What a fork of this process passes to [`Self::inherit`].
    pub fn owner(&self) -> MapOwner {
        MapOwner {
            pid: self.home.pid,
            started: self.home.started,
        }
    }

    /// A fork runs its parent's code, but only the parent's map names that.
    pub fn inherit(&mut self, ancestor: MapOwner) {
        if let Some(file) = self.open_map(ancestor) {
            Tail { file, offset: 0 }.follow(|piece, _| self.entries.add_map_lines(piece, 0));
        }
    }

    fn open_map(&self, MapOwner { pid, started }: MapOwner) -> Option<File> {
        let JitHome { tmp, uid, .. } = &self.home;
        let folder = PathBuf::from(tmp.as_ref().map_or("/tmp".to_owned(), |tmp| {
            format!("/proc/self/fd/{}", tmp.as_raw_fd())
        }));
        let file = untrusted::open_unlinked(&folder.join(format!("perf-{pid}.map"))).ok()?;
        let found = file.metadata().ok()?;
        (uid.is_none_or(|uid| found.uid() == uid)
            && found.nlink() == 1
            && machine::modified(&found) >= started)
            .then_some(file)
    }

    /// The code that was at `address` at `time`.
    pub fn at(&self, address: RuntimeAddress, time: u64) -> Option<&Entry> {
        self.entries.at(address, time)
    }

    /// It grows whenever the runtime has said something new.
    pub fn entries_read(&self) -> u64 {
        self.entries.count_added()
    }

    /// Takes the memory that new code has taken over by `time`.
    pub fn take_reused(&mut self, time: u64) -> Ranges {
        self.entries.take_reused(time)
    }

    /// Nothing from before `time` will be asked for again.
    pub fn forget_replaced(&mut self, time: u64) {
        self.entries.forget_replaced(time);
    }
}

/// The header's size, and whether times are on the monotonic clock.
fn dump_header(bytes: &[u8]) -> Option<(u64, bool)> {
    let mut fields = Cursor(bytes);
    let (magic, _version, size, _, flags) = (
        fields.u32()?,
        fields.u32()?,
        fields.u32()?,
        fields.take(20)?,
        fields.u64()?,
    );
    (magic == 0x4a69_5444).then_some((size.into(), flags & 1 == 0))
}

pub(super) fn unnamed() -> Level {
    Level::bare("[unnamed generated code]", false)
}

/// Gives the tiers of one function one name, and moves its file out of that name.
pub(super) fn describe(raw: &Text) -> Level {
    let text = raw.decoded();
    let (name, file, line, variant) = python(&text)
        .or_else(|| v8(&text))
        .or_else(|| java(&text))
        .unwrap_or((&text, None, 0, 0));
    let file = file.map(|file| Rc::new(Text::from(file)));
    Level {
        function: Rc::new(Identity {
            name: name.into(),
            file: file.clone(),
            line,
            variant,
            named: true,
        }),
        file,
        line: 0,
    }
}

/// A name, a file, a line and a variant.
type Parts<'a> = (&'a str, Option<&'a str>, u32, u32);

/// `py::Class.method:/path/file.py`
fn python(text: &str) -> Option<Parts<'_>> {
    let (name, file) = text.split_at("py::".len() + text.strip_prefix("py::")?.find(':')?);
    Some((name, Some(&file[1..]), 0, 0))
}

/// `JS:*name /path/file.js:12:5`, where the mark before the name is the tier. `o*` was entered from
/// a running loop.
fn v8(text: &str) -> Option<Parts<'_>> {
    let (_, rest) = text
        .split_once(':')
        .filter(|(tag, _)| matches!(*tag, "JS" | "LazyCompile" | "Function" | "Script" | "Eval"))?;
    let rest = rest
        .strip_prefix('o')
        .filter(|rest| rest.starts_with(['*', '+']))
        .unwrap_or(rest);
    let rest = rest.trim_start_matches(['*', '~', '^', '+', '\'']);
    let space = [" /", " file:", " node:"]
        .iter()
        .find_map(|start| rest.find(start))
        .or(rest.rfind(' '))?;
    let (name, mut file, mut line) = (&rest[..space], &rest[space + 1..], 0);
    for _ in 0..2 {
        if let Some((before, number)) = file
            .rsplit_once(':')
            .and_then(|(before, digits)| Some((before, digits.parse().ok()?)))
        {
            (file, line) = (before, number);
        }
    }
    Some((
        if name.is_empty() { "(anonymous)" } else { name },
        Some(file.trim_start_matches("file://")),
        line,
        0,
    ))
}

/// `long pkg.Class.method(long, int)`
fn java(text: &str) -> Option<Parts<'_>> {
    let (_, name) = text.strip_suffix(')')?.split_once('(')?.0.split_once(' ')?;
    (name.contains('.') && !name.contains(' '))
        .then(|| (name, None, 0, crc32fast::hash(text.as_bytes())))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn name_at(entries: &Entries, address: u64, time: u64) -> Option<String> {
        entries
            .at(RuntimeAddress(address), time)
            .map(|entry| entry.name.to_string())
    }

    fn dump_record(kind: u32, time: u64, words: &[u64], name: &str) -> Vec<u8> {
        let size = 16 + 8 * words.len() + name.len();
        let head = [u64::from(kind) | (size as u64) << 32, time];
        head.iter()
            .chain(words)
            .flat_map(|word| word.to_le_bytes())
            .chain(name.bytes())
            .collect()
    }

    #[test]
    fn a_map_may_have_prefixes_carriage_returns_and_half_a_line() {
        let mut entries = Entries::default();
        let map = b"0x1000 0x10 one two\r\nnonsense\n2000\t20  second\n3000 10 hal";
        assert_eq!(entries.add_map_lines(map, 0), map.len() as u64 - 11);
        assert_eq!(name_at(&entries, 0x100f, 5).as_deref(), Some("one two"));
        assert_eq!(name_at(&entries, 0x2000, 5).as_deref(), Some("second"));
        assert_eq!(
            [name_at(&entries, 0x1010, 5), name_at(&entries, 0x3000, 5)],
            [None, None]
        );
    }

    #[test]
    fn reused_memory_is_named_as_of_the_sample() {
        let mut entries = Entries::default();
        entries
            .add_dump_record(
                &dump_record(0, 10, &[0, 0, 0x1000, 0x40, 1], "old\0"),
                |time| time,
            )
            .unwrap();
        entries
            .add_dump_record(
                &dump_record(1, 20, &[0, 0, 0x1000, 0x5000, 0x40, 1], ""),
                |time| time,
            )
            .unwrap();
        entries
            .add_dump_record(
                &dump_record(0, 30, &[0, 0, 0x1010, 0x40, 2], "new\0"),
                |time| time,
            )
            .unwrap();
        let names = [(0x1020, 15), (0x1020, 35), (0x5020, 25)]
            .map(|(address, time)| name_at(&entries, address, time).unwrap());
        assert_eq!(names, ["old", "new", "old"]);
        assert!(entries.take_reused(29).is_empty());
        let reused = entries.take_reused(30);
        assert_eq!(
            [0x100f, 0x1010, 0x104f, 0x1050].map(|at| reused.contains(RuntimeAddress(at))),
            [false, true, true, false]
        );
    }

    #[test]
    fn runtime_names_lose_tier_file_and_signature() {
        let parts = |raw: &str| {
            let function = describe(&raw.into()).function;
            (
                function.name.to_string(),
                function.file.as_ref().map(|file| file.to_string()),
                function.line,
            )
        };
        assert_eq!(
            parts("JS:*grind /my dir/hot.js:3:15"),
            ("grind".into(), Some("/my dir/hot.js".into()), 3)
        );
        assert_eq!(
            [parts("JS:o*open a.js:1:2").0, parts("JS:open a.js:1:2").0],
            ["open"; 2]
        );
        assert_eq!(
            parts("py::A.run:/srv/a.py"),
            ("py::A.run".into(), Some("/srv/a.py".into()), 0)
        );
        assert_eq!(
            parts("long Hot.grind(long, int)"),
            ("Hot.grind".into(), None, 0)
        );
        assert_eq!(
            parts("StubRoutines (1)"),
            ("StubRoutines (1)".into(), None, 0)
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn any_map_gives_entries_that_cover_their_start(map in "([0-9a-fx]{0,17} [0-9a-f]{0,17} (py::|JS:)?\\PC{0,9}\r?\n){0,9}") {
            let mut entries = Entries::default();
            prop_assert_eq!(entries.add_map_lines(map.as_bytes(), 0), map.len() as u64);
            for entry in entries.iter() {
                prop_assert!(
                    describe(&entries.at(entry.range.start, 0).unwrap().name)
                        .function
                        .named
                );
            }
        }
    }
}
