//! Tells apart the deleted files that a process maps in turn.
//!
//! The next can have the path, the inode and the address of the last, so that the list of mappings
//! stays the same. Its first page doesn't.

use rustc_hash::FxHashMap;

use crate::address::RuntimeAddress;
use crate::elf::{HEAD, head_checksum};
use crate::records::{FileIdentity, Map};
use crate::sampler::proc;

/// Where each deleted ELF file starts in the process's memory.
#[derive(Default)]
pub struct Heads(FxHashMap<FileIdentity, RuntimeAddress>);

fn checksum_at(tid: i32, start: RuntimeAddress) -> Option<u32> {
    head_checksum(proc::read_memory(tid, start, HEAD, &mut Vec::new()).ok()?)
}

impl Heads {
    /// Also sets [`Map::head`] in the mappings of code.
    pub fn find(tid: i32, found: &mut proc::Mappings) -> Self {
        let (mut heads, mut checksums) = (Self::default(), FxHashMap::default());
        if found.deleted_heads.is_empty() {
            return heads;
        }
        let starts: FxHashMap<_, _> = (found.deleted_heads.iter().rev())
            .map(|map| (&map.identity, map.start))
            .collect();
        for map in &mut found.code {
            if let Some(&start) = starts.get(&map.identity) {
                map.head = *checksums
                    .entry(start)
                    .or_insert_with(|| checksum_at(tid, start));
                heads
                    .0
                    .extend(map.head.map(|_| (map.identity.clone(), start)));
            }
        }
        heads
    }

    pub fn is_current(&self, tid: i32, map: &Map) -> bool {
        let start = self.0.get(&map.identity);
        start.is_none_or(|&start| checksum_at(tid, start) == map.head)
    }
}
