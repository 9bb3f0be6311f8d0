//! A segment as a store gives it: its header and status, and where the rest can be read.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::{Progress, SegmentHeader};
use crate::format::{Blocks, Skipped};

/// Reads a segment's chunks, each time that they are needed.
pub trait ChunkSource: Send + Sync {
    /// `None` if the chunk makes no sense.
    fn blocks<'a>(&'a self, offset: u64, skipped: &'a Skipped) -> Option<Blocks<'a>>;
}

pub struct StoredSegment {
    pub header: SegmentHeader,
    /// `None` if it ends before its first status, or only adds names.
    pub progress: Option<Progress>,
    /// By stream: the offsets of the chunks that may have rows of it.
    pub chunks: BTreeMap<String, Vec<u64>>,
    pub source: Box<dyn ChunkSource>,
    pub skipped: Skipped,
}

impl StoredSegment {
    /// Those with rows of any of these streams, in order.
    pub fn chunks_with(&self, streams: &[&str]) -> Vec<u64> {
        let mut offsets: Vec<_> = streams
            .iter()
            .filter_map(|&name| self.chunks.get(name))
            .flatten()
            .copied()
            .collect();
        offsets.sort_unstable();
        offsets.dedup();
        offsets
    }

    pub fn blocks(&self, offset: u64) -> Option<Blocks<'_>> {
        self.source.blocks(offset, &self.skipped)
    }
}

pub struct StoredFile {
    pub path: PathBuf,
    pub segments: Vec<StoredSegment>,
    /// The offset of a damaged chunk, from which on nothing was read.
    pub damaged_at: Option<u64>,
}
