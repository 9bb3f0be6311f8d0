//! Copies an image out of the memory of a process, when its file can't be had.

use std::io;
use std::time::Duration;

use memmap2::MmapMut;

use crate::elf::{Copied, HEAD, Image, Member, head_checksum};
use crate::records::{FileIdentity, Map};
use crate::sampler::{Memory, all_mappings};

/// What lies further into an image is left out.
const LARGEST_COPY: u64 = 1 << 30;
/// A loader takes several system calls to map a file, and we can come between them.
const ATTEMPTS: u32 = 8;
const PAUSE: Duration = Duration::from_micros(500);

pub enum Failure {
    /// The process has ended, or unmapped it.
    Gone,
    /// What is mapped doesn't start as an ELF file does.
    NoImage,
    Unreadable(io::Error),
}

/// The mappings of one image in one process.
pub struct Resident {
    tid: i32,
    memory: Memory,
    /// By address. The first has the image's header.
    mappings: Vec<Map>,
    head: Vec<u8>,
}

/// Whether a mapping that `/proc` lists is the one that was reported, or a part of it.
fn is_same(listed: &Map, map: &Map) -> bool {
    let origin = |map: &Map| map.start.0.wrapping_sub(map.offset.0);
    let is_same_inode = match (&listed.identity, &map.identity) {
        (FileIdentity::Inode { inode, .. }, FileIdentity::Inode { inode: wanted, .. }) => {
            inode == wanted && map.is_called(&listed.path)
        }
        (_, identity) => matches!(identity, FileIdentity::BuildId(_)),
    };
    is_same_inode && !listed.is_anonymous() && listed.overlaps(map) && origin(listed) == origin(map)
}

/// The mapping of `map` among those that `/proc` lists.
pub fn position_of(listed: &[Map], map: &Map) -> Option<usize> {
    listed.iter().position(|listed| is_same(listed, map))
}

impl Resident {
    pub fn find(tid: i32, map: &Map) -> Result<Self, Failure> {
        let memory = Memory::open(tid).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => Failure::Unreadable(error),
            _ => Failure::Gone,
        })?;
        let listed = all_mappings(tid);
        let found = &listed[position_of(&listed, map).ok_or(Failure::Gone)?];
        let is_its = |other: &Map| other.identity == found.identity;
        let mut runs = listed.split(|other| !is_its(other) && !other.is_anonymous());
        let run = runs.find(|run| run.contains(found)).unwrap_or_default();
        let mut head = vec![0; HEAD];
        let earlier = run.iter().rev().skip_while(|other| *other != found);
        let first = earlier
            .filter(|other| is_its(other) && other.offset <= found.offset)
            .take(64)
            .find(|other| head_checksum(memory.read(other.start, &mut head)).is_some());
        let Some(first) = first else {
            let is_there = all_mappings(tid).contains(found);
            let has_build_id = matches!(map.identity, FileIdentity::BuildId(_));
            return Err(match is_there && !has_build_id && map.head.is_none() {
                true => Failure::NoImage,
                false => Failure::Gone,
            });
        };
        if map.head.is_some() && map.head != head_checksum(&head) {
            return Err(Failure::Gone);
        }
        let is_part = |other: &&Map| {
            is_its(other) && other.start >= first.start && other.offset >= first.offset
        };
        Ok(Self {
            tid,
            memory,
            mappings: run.iter().filter(is_part).cloned().collect(),
            head,
        })
    }

    /// Whether it is the build of which `copy` was made, at the same place in its file.
    pub fn is_build_of(&self, copy: &Image) -> bool {
        let start = copy.member().map_or(0, |member| member.start);
        !copy.build_id().is_empty()
            && start == self.mappings[0].offset.0
            && Image::from_bytes(self.head.clone()).is_ok_and(|it| it.build_id() == copy.build_id())
    }

    /// `map` is the one that it was found by.
    pub fn copy(mut self, map: &Map) -> Result<Image, Failure> {
        let mut attempts = 1..ATTEMPTS;
        loop {
            let image = self.read(map)?;
            let later = Self::find(self.tid, map)?;
            let (is_steady, is_last) = (
                later.mappings == self.mappings && later.head == self.head,
                attempts.next().is_none(),
            );
            let is_other = match &map.identity {
                FileIdentity::BuildId(id) => image.build_id() != id,
                _ => false,
            };
            if is_steady && (is_last || image.has_section(".dynsym")) {
                return if is_other {
                    Err(Failure::Gone)
                } else {
                    Ok(image)
                };
            } else if is_last {
                return Err(Failure::Gone);
            } else if is_steady {
                std::thread::sleep(PAUSE);
            }
            self = later;
        }
    }

    fn read(&self, map: &Map) -> Result<Image, Failure> {
        let first = &self.mappings[0];
        let range = |part: &Map| {
            let start = part.offset.0 - first.offset.0;
            start as usize..start.saturating_add(part.length).min(LARGEST_COPY) as usize
        };
        let parts = || self.mappings.iter().filter(|part| !range(part).is_empty());
        let size = parts().map(|part| range(part).end).max().unwrap_or(0);
        let mut bytes = MmapMut::map_anon(size).map_err(Failure::Unreadable)?;
        // Segments can share a page of the file. Data come last, and may have been written over.
        for part in parts().rev() {
            self.memory.read(part.start, &mut bytes[range(part)]);
        }
        let copied = Copied {
            member: (first.offset.0 > 0).then_some(Member {
                start: first.offset.0,
                name: None,
            }),
            unbroken: range(first).end,
            start: map.start,
            offset: map.offset,
            length: map.length,
        };
        Image::from_copy(bytes, copied).map_err(|_| Failure::NoImage)
    }
}
