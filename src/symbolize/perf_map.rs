//! Reads the lines of a `perf-PID.map`, of which the last may be half written, or lack its newline.

use std::fs::File;
use std::os::unix::fs::FileExt;

use super::jit_entries::{Entries, Key};
use super::tail::{PIECE, Tail};

/// stdio writes whole buffers of a multiple of this size, and a program that is killed never
/// writes the rest.
const BUFFER: u64 = 4096;

pub struct PerfMap {
    tail: Tail,
    /// The entry of the line at which `tail` stands. It has no name yet, but keeps new code from
    /// getting that of the old.
    unfinished: Option<Key>,
}

/// `START SIZE NAME`, in hexadecimal.
struct Line<'a> {
    start: u64,
    size: u64,
    name: &'a [u8],
}

impl<'a> Line<'a> {
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut rest = line.trim_ascii();
        let mut number = || {
            let digits = rest.split_off(..rest.iter().position(u8::is_ascii_whitespace)?)?;
            rest = rest.trim_ascii_start();
            let digits = str::from_utf8(digits).ok()?;
            u64::from_str_radix(digits.trim_start_matches("0x").trim_start_matches("0X"), 16).ok()
        };
        let (start, size) = (number()?, number()?);
        Some(Self {
            start,
            size,
            name: rest,
        })
    }
}

impl PerfMap {
    pub fn new(file: File) -> Self {
        Self {
            tail: Tail { file, offset: 0 },
            unfinished: None,
        }
    }

    pub fn has_unfinished_line(&self) -> bool {
        self.unfinished.is_some()
    }

    /// Adds the lines that are new, as code that appeared at `since`.
    pub fn read(&mut self, entries: &mut Entries, since: u64) {
        let Self { tail, unfinished } = self;
        let found = tail.file.metadata();
        if found.is_ok_and(|found| found.len() < tail.offset) {
            (tail.offset, *unfinished) = (0, None);
        }
        tail.follow(|piece, _| {
            let mut whole = 0;
            for bytes in piece.split_inclusive(|&byte| byte == b'\n') {
                let line = Line::parse(bytes);
                if !bytes.ends_with(b"\n") {
                    if let (Some(line), None) = (line, &unfinished) {
                        *unfinished = entries.add(line.start, line.size, &[], since);
                    }
                    break;
                }
                whole += bytes.len();
                match (line, unfinished.take()) {
                    (Some(line), Some(key)) if key.0.0 == line.start => {
                        entries.name(key, line.name)
                    }
                    (Some(line), _) => _ = entries.add(line.start, line.size, line.name, since),
                    (None, _) => {}
                }
            }
            if whole == 0 && piece.len() == PIECE {
                (whole, *unfinished) = (PIECE, None);
            }
            whole as u64
        });
    }

    /// Names the entry of the unfinished line, unless more of that may be missing than its newline.
    /// `is_open` is asked whether the writer still has the file.
    pub fn finish(&mut self, entries: &mut Entries, is_open: impl FnOnce() -> bool) {
        let Some(key) = self.unfinished else {
            return;
        };
        // In this order, because the writer may add the rest and close the file between the two.
        let (is_open, mut bytes) = (is_open(), vec![0; PIECE]);
        let length = self.tail.file.read_at(&mut bytes, self.tail.offset);
        let bytes = &bytes[..length.unwrap_or(0)];
        let is_cut = is_open
            || (self.tail.offset + bytes.len() as u64).is_multiple_of(BUFFER)
            || bytes.contains(&0);
        let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
        let whole = lines.next().filter(|line| line.ends_with(b"\n") || !is_cut);
        if let Some(line) = whole.and_then(Line::parse)
            && key.0.0 == line.start
        {
            entries.name(key, line.name);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::address::RuntimeAddress;

    struct Written {
        file: File,
        map: PerfMap,
        entries: Entries,
    }

    impl Written {
        fn new(text: &str) -> Self {
            let file = tempfile::tempfile().unwrap();
            let mut written = Self {
                map: PerfMap::new(file.try_clone().unwrap()),
                file,
                entries: Entries::default(),
            };
            written.add(text, 0);
            written
        }

        fn add(&mut self, text: &str, time: u64) {
            self.file.write_all(text.as_bytes()).unwrap();
            self.map.read(&mut self.entries, time);
        }

        fn finished(mut self, is_open: bool) -> Self {
            self.map.finish(&mut self.entries, || is_open);
            self
        }

        fn name(&self, address: u64, time: u64) -> String {
            let entry = self.entries.at(RuntimeAddress(address), time);
            entry.map_or(String::new(), |entry| entry.name.to_string())
        }
    }

    #[test]
    fn a_map_may_have_prefixes_and_carriage_returns() {
        let map = Written::new("0x1000 0x10 one two\r\nnonsense\n2000\t20  second\n");
        assert_eq!(
            [0x100f, 0x1010, 0x2000].map(|address| map.name(address, 5)),
            ["one two", "", "second"]
        );
    }

    #[test]
    fn a_line_is_the_same_wherever_its_writing_pauses() {
        let line = "1000 20 new name\n";
        for split in 1..line.len() {
            let mut map = Written::new("1000 20 old\n");
            map.add(&line[..split], 10);
            assert!(["old", ""].contains(&&*map.name(0x101f, 15)), "{split}");
            map.add(&line[split..], 20);
            assert_eq!(
                [5, 25].map(|time| map.name(0x101f, time)),
                ["old", "new name"]
            );
        }
    }

    #[test]
    fn a_last_line_counts_from_when_it_was_seen_once_its_writer_is_done() {
        for (is_open, wanted) in [(false, "new"), (true, "")] {
            let mut map = Written::new("1000 20 old\n");
            map.add("1000 20 new", 10);
            map.add("", 20);
            assert_eq!(map.name(0x1000, 15), "");
            let map = map.finished(is_open);
            assert_eq!([5, 15].map(|time| map.name(0x1000, time)), ["old", wanted]);
        }
    }

    #[test]
    fn a_last_line_that_ends_with_a_buffer_is_cut() {
        let line = "\n1000 20 hal";
        for (size, wanted) in [(8191, "hal"), (8192, "")] {
            let map = Written::new(&(" ".repeat(size - line.len()) + line));
            assert_eq!(map.finished(false).name(0x1000, 0), wanted);
        }
    }
}
