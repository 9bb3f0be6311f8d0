//! Follows what a runtime says about the code it generates, in `/tmp/perf-PID.map` or in a jitdump
//! file.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::rc::Rc;

use super::jit_entries::{Entries, Entry, Ranges};
use super::perf_map::PerfMap;
use super::tail::{PIECE, Tail};
use super::{Identity, Level};
use crate::address::RuntimeAddress;
use crate::cursor::Cursor;
use crate::text::Text;
use crate::{machine, untrusted};

/// Where one process puts its map, and who must own it.
pub struct JitHome {
    /// The process's `/tmp` if that isn't ours. Holding it open keeps it reachable after a
    /// container has ended.
    pub tmp: Option<File>,
    /// As the process knows it.
    pub pid: i32,
    /// As we know it.
    pub outer_pid: i32,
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
    outer_pid: i32,
    started: i64,
}

impl MapOwner {
    fn file_name(self) -> String {
        format!("perf-{}.map", self.pid)
    }
}

pub struct GeneratedCode {
    home: JitHome,
    map: Option<PerfMap>,
    /// Those of its ancestors whose last line had no newline.
    inherited: Vec<(MapOwner, PerfMap)>,
    dump: Option<Tail>,
    /// Whether the dump's times are on our clock.
    dump_is_timed: bool,
    last_read: u64,
    entries: Entries,
}

impl Entries {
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
                self.add(start, length, body.c_string(), since);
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

impl GeneratedCode {
    pub fn new(home: JitHome) -> Self {
        Self {
            home,
            map: None,
            inherited: Vec::new(),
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
            self.map = self.open_map(self.owner());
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
            map.read(&mut self.entries, since);
        }
    }

    /// The process or the recording has ended, so a last line that has no newline won't get one.
    /// `has_open` says whether the process with this pid still has a file of this name open.
    pub fn finish(&mut self, has_open: impl Fn(i32, &str) -> bool) {
        let own = (self.owner(), self.map.as_mut());
        let inherited = self
            .inherited
            .iter_mut()
            .map(|(owner, map)| (*owner, Some(map)));
        for (owner, map) in inherited.chain([own]) {
            if let Some(map) = map {
                map.finish(&mut self.entries, || {
                    has_open(owner.outer_pid, &owner.file_name())
                });
            }
        }
    }

    /// What a fork of this process passes to [`Self::inherit`].
    pub fn owner(&self) -> MapOwner {
        MapOwner {
            pid: self.home.pid,
            outer_pid: self.home.outer_pid,
            started: self.home.started,
        }
    }

    /// A fork runs its parent's code, but only the parent's map names that.
    pub fn inherit(&mut self, ancestor: MapOwner) {
        if let Some(mut map) = self.open_map(ancestor) {
            map.read(&mut self.entries, 0);
            self.inherited
                .extend(map.has_unfinished_line().then_some((ancestor, map)));
        }
    }

    fn open_map(&self, owner: MapOwner) -> Option<PerfMap> {
        let JitHome { tmp, uid, .. } = &self.home;
        let folder = PathBuf::from(tmp.as_ref().map_or("/tmp".to_owned(), |tmp| {
            format!("/proc/self/fd/{}", tmp.as_raw_fd())
        }));
        let file = untrusted::open_unlinked(&folder.join(owner.file_name())).ok()?;
        let found = file.metadata().ok()?;
        (uid.is_none_or(|uid| found.uid() == uid)
            && found.nlink() == 1
            && machine::modified(&found) >= owner.started)
            .then(|| PerfMap::new(file))
    }

    /// The code that was at `address` at `time`.
    pub fn at(&self, address: RuntimeAddress, time: u64) -> Option<&Entry> {
        self.entries.at(address, time)
    }

    /// It grows whenever the runtime has said something new.
    pub fn entries_read(&self) -> u64 {
        self.entries.count_changes()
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
            ..Identity::default()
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
            let mut file = tempfile::tempfile().unwrap();
            std::io::Write::write_all(&mut file, map.as_bytes()).unwrap();
            let mut map = PerfMap::new(file);
            map.read(&mut entries, 0);
            prop_assert!(!map.has_unfinished_line());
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
