//! Follows one process's code by reading its list of mappings again and again, as nothing reports
//! them.

use std::ops::Range;

use super::heads::Heads;
use super::reorder::ReorderQueue;
use crate::machine;
use crate::records::{FileIdentity, Map, Record, Stamp};
use crate::sampler::{markers, proc};

/// The list is read at most this often, as a multiple of the time that reading it takes.
const READ_BACKOFF: u64 = 200;
/// The same, once the amount of code is known to have changed.
const URGENT_READ_BACKOFF: u64 = 10;
/// A marked program waits for us a little longer than this.
const LONGEST_PAUSE: u64 = 150_000_000;

#[derive(Default)]
pub struct Mappings {
    /// Both are sorted.
    code: Vec<Map>,
    used: Vec<Range<u64>>,
    heads: Heads,
    /// The memories of markers that have been announced.
    markers: Vec<FileIdentity>,
    /// The process has had page faults since the list was read. Without one, no new code can have
    /// run.
    pub is_stale: bool,
    /// It has been seen to unload a file.
    pub is_changeable: bool,
    /// When the list was last read, and how long that took.
    last_reading: Range<u64>,
    code_size: Option<String>,
}

/// It is much cheaper to ask for than the list.
fn code_size(tid: i32) -> Option<String> {
    proc::status_field(tid, "VmLib")
}

impl Mappings {
    pub fn for_fork(&self) -> Self {
        Self {
            markers: self.markers.clone(),
            ..Self::default()
        }
    }

    pub fn is_due(&self, now: u64) -> bool {
        self.is_stale && self.has_paused(READ_BACKOFF, now)
    }

    fn has_paused(&self, backoff: u64, now: u64) -> bool {
        let Range { start, end } = self.last_reading;
        now >= end + (backoff * (end - start)).min(LONGEST_PAUSE)
    }

    /// A new library may only be among the callers, where no instruction pointer gives it away.
    pub fn has_grown(&self, tid: i32) -> bool {
        self.has_paused(URGENT_READ_BACKOFF, machine::monotonic_now()) && self.has_other_code(tid)
    }

    pub fn has_other_code(&self, tid: i32) -> bool {
        code_size(tid) != self.code_size
    }

    fn code_at(&self, address: u64) -> Option<usize> {
        let index = self
            .code
            .partition_point(|map| map.start.0 <= address)
            .checked_sub(1)?;
        (address - self.code[index].start.0 < self.code[index].length).then_some(index)
    }

    pub fn has_code_at(&self, address: u64) -> bool {
        self.code_at(address).is_some()
    }

    /// Whether the files that `words` point into are still where they were. A library that is
    /// loaded after another was unloaded mostly gets its place, and would get its names.
    pub fn are_current(&self, tid: i32, words: impl Iterator<Item = u64>) -> bool {
        let lowest = self.code.first().map_or(0, |map| map.start.0);
        let mut hit: Vec<_> = words
            .filter(|&word| word >= lowest)
            .filter_map(|word| self.code_at(word))
            .collect();
        hit.sort_unstable();
        hit.dedup();
        let mut files = hit.into_iter().map(|index| &self.code[index]);
        files.all(|map| {
            let is_file = matches!(map.identity, FileIdentity::Inode { inode: 1.., .. });
            let link = || {
                format!(
                    "/proc/{tid}/map_files/{:x}-{:x}",
                    map.start.0,
                    map.start.0 + map.length
                )
            };
            let has_path =
                || std::fs::read_link(link()).is_ok_and(|path| path == map.path.as_path());
            !is_file || (has_path() && self.heads.is_current(tid, map))
        })
    }

    /// Where the mapping that held `address` ended.
    pub fn end_above(&self, address: u64) -> Option<u64> {
        let range = self
            .used
            .get(self.used.partition_point(|range| range.end <= address))?;
        range.contains(&address).then_some(range.end)
    }

    /// Reports the new code. Says whether the process has started to write markers.
    pub fn read(&mut self, thread: Stamp, queue: &mut ReorderQueue) -> bool {
        let began = machine::monotonic_now();
        self.code_size = code_size(thread.tid);
        let mut found = proc::mappings(thread.tid);
        self.heads = Heads::find(thread.tid, &mut found);
        let now = machine::monotonic_now();
        (self.is_stale, self.last_reading) = (false, began..now);
        if found.used.is_empty() {
            return false;
        }
        for map in &found.code {
            let known = self
                .code
                .binary_search_by_key(&map.start, |known| known.start);
            if !known.is_ok_and(|index| self.code[index] == *map) {
                queue.push(
                    Stamp {
                        time: now,
                        ..thread
                    },
                    Record::Map(Box::new(map.clone())),
                );
            }
        }
        let is_kept = |old: &Map| found.code.iter().any(|map| map.identity == old.identity);
        // A program that deletes what it has loaded is likely to load more in its place.
        self.is_changeable |= found.code.iter().any(|map| map.head.is_some());
        self.is_changeable |= self.code != found.code && !self.code.iter().all(is_kept);
        let of_markers = found.memfds.into_iter().filter(markers::is_memory);
        let mut memories: Vec<_> = of_markers.map(|map| map.identity).collect();
        memories.dedup();
        let has_new_markers = memories.iter().any(|memory| !self.markers.contains(memory));
        (self.code, self.used, self.markers) = (found.code, found.used, memories);
        has_new_markers
    }
}
