//! Works out from the mappings around it which file's code a mapping has replaced, when we weren't
//! there to see that happen.

use std::fs;
use std::os::unix::fs::MetadataExt;

use nix::sys::stat::{major, minor};
use procfs_core::FromRead;
use procfs_core::process::Stat;

use crate::address::{FileOffset, RuntimeAddress};
use crate::elf::{HEAD, Image};
use crate::machine;
use crate::records::{FileIdentity, Map, Stamp};
use crate::sampler::{Memory, all_mappings, living_thread};
use crate::text::os_text;

/// One process's mappings. They are reported together, so one reading serves them all.
pub struct Surroundings {
    pid: i32,
    tid: i32,
    read_at: u64,
    listed: Vec<Map>,
    stat: Option<Stat>,
    memory: Option<Memory>,
}

impl Surroundings {
    pub fn read(Stamp { pid, tid, .. }: Stamp) -> Self {
        let tid = living_thread(pid, tid).unwrap_or(tid);
        Self {
            pid,
            tid,
            read_at: machine::monotonic_now(),
            listed: all_mappings(tid),
            stat: Stat::from_file(format!("/proc/{tid}/stat")).ok(),
            memory: Memory::open(tid).ok(),
        }
    }

    pub fn is_for(&self, stamp: Stamp) -> bool {
        self.pid == stamp.pid && self.read_at >= stamp.time
    }

    /// The mappings of code that a loader would have made where `map` is. They are only guesses,
    /// until the bytes have been compared.
    pub fn replaced_by(&self, map: &Map) -> Vec<Map> {
        let found = self.of_program(map).or_else(|| self.of_file_below(map));
        found
            .or_else(|| self.of_file_above(map))
            .unwrap_or_default()
    }

    /// The kernel remembers where the program's code is, even if nothing of its file is left.
    fn of_program(&self, map: &Map) -> Option<Vec<Map>> {
        let stat = self.stat.as_ref()?;
        if map.start.0 >= stat.endcode || map.end().0 <= stat.startcode {
            return None;
        }
        let link = format!("/proc/{}/exe", self.tid);
        let image = Image::open(link.as_ref()).ok()?;
        let found = image.metadata()?;
        let file = Map {
            path: os_text(fs::read_link(&link).ok()?),
            identity: FileIdentity::Inode {
                device: (major(found.dev()) as u32, minor(found.dev()) as u32),
                inode: found.ino(),
                generation: 0,
            },
            ..map.clone()
        };
        let lowest = image.code_segments().map(|(start, _)| start).min()?;
        code_under(map, &file, &image, stat.startcode.wrapping_sub(lowest.0))
    }

    fn of_file_below(&self, map: &Map) -> Option<Vec<Map>> {
        let below = &self.listed[..self.listed.partition_point(|other| other.start < map.start)];
        let mut files = below.iter().rev().filter(|other| is_other_file(other, map));
        let nearest = files.clone().next()?;
        let first = files
            .by_ref()
            .take_while(|other| other.identity == nearest.identity)
            .take(64)
            .filter(|other| other.offset.0 == 0)
            .last()?;
        self.by_header(map, first, first.start)
    }

    /// Where code shares its segment with the header, that has been moved too.
    fn of_file_above(&self, map: &Map) -> Option<Vec<Map>> {
        let above = &self.listed[self.listed.partition_point(|other| other.start < map.end())..];
        let nearest = above.iter().find(|other| is_other_file(other, map))?;
        let is_filled = self.memory.as_ref()?.is_filled(map.start);
        is_filled.then(|| self.by_header(map, nearest, map.start))?
    }

    fn by_header(&self, map: &Map, file: &Map, header: RuntimeAddress) -> Option<Vec<Map>> {
        let head = self.memory.as_ref()?.read(header, &mut [0; HEAD]).to_vec();
        let image = Image::from_bytes(head).ok()?;
        code_under(map, file, &image, header.0.wrapping_sub(image.base()?.0))
    }
}

fn is_other_file(other: &Map, map: &Map) -> bool {
    !other.is_anonymous() && other.identity != map.identity
}

/// The parts of `map` that have the image's code, if `bias` is added to its addresses.
fn code_under(map: &Map, file: &Map, image: &Image, bias: u64) -> Option<Vec<Map>> {
    let parts = image.code_segments().filter_map(|(address, offsets)| {
        let first = address.0.wrapping_add(bias);
        let last = first.checked_add(offsets.end - offsets.start)?;
        let (start, end) = (first.max(map.start.0), last.min(map.end().0));
        (start < end).then(|| Map {
            start: RuntimeAddress(start),
            length: end - start,
            offset: FileOffset(offsets.start + (start - first)),
            head: None,
            ..file.clone()
        })
    });
    Some(parts.collect::<Vec<_>>()).filter(|parts| !parts.is_empty())
}
