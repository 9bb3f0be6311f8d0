//! Finds the segments of a file of the present format.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::Arc;

use anyhow::{Result, bail};

use crate::format::chunk::{self, CONTINUES_SEGMENT, Chunk, MUST_UNDERSTAND, OPENS_SEGMENT};
use crate::format::{Blocks, Dictionary, Packed, Skipped};
use crate::profile::{
    ChunkSource, STATUS_STREAM, SegmentHeader, StoredFile, StoredSegment, read_progress,
};
use crate::text::Text;

struct Chunks {
    file: Arc<File>,
    dictionary: Dictionary,
}

impl ChunkSource for Chunks {
    fn blocks<'a>(&'a self, offset: u64, skipped: &'a Skipped) -> Option<Blocks<'a>> {
        Packed::new(
            Chunk::read(&self.file, offset).ok()?,
            &self.dictionary,
            skipped,
        )
        .map(Blocks::Packed)
    }
}

/// A segment whose chunks are still being found.
struct Found {
    header: SegmentHeader,
    source: Chunks,
    chunks: BTreeMap<String, Vec<u64>>,
    skipped: Skipped,
}

impl Found {
    /// `None` if the chunk makes no sense, here and below.
    fn open(file: Arc<File>, chunk: Chunk) -> Option<Self> {
        let (source, (header, chunks, skipped)) = (
            Chunks {
                file,
                dictionary: Dictionary::default(),
            },
            Default::default(),
        );
        let mut found = Self {
            header,
            source,
            chunks,
            skipped,
        };
        found.add(&chunk)?;
        let mut blocks = Blocks::Packed(Packed::new(
            chunk,
            &found.source.dictionary,
            &found.skipped,
        )?);
        found.header = SegmentHeader::read(&mut blocks, &found.skipped)?;
        Some(found)
    }

    fn add(&mut self, chunk: &Chunk) -> Option<()> {
        for stream in self.source.dictionary.scan(chunk)? {
            match self.chunks.get_mut(stream) {
                Some(offsets) => offsets.push(chunk.offset),
                None => drop(self.chunks.insert(stream.to_owned(), vec![chunk.offset])),
            }
        }
        Some(())
    }
}

pub fn refuse_unknown(kind: u32, recorder: &str) -> Result<()> {
    if kind & MUST_UNDERSTAND != 0 {
        bail!(
            "it holds data of a kind ({}) that this version doesn't know\nhint: read it with \
             sampler {} or later",
            kind & !MUST_UNDERSTAND,
            Text::from(recorder),
        );
    }
    Ok(())
}

pub fn scan(file: File, stored: &mut StoredFile) -> Result<()> {
    let (file, mut found) = (Arc::new(file), Vec::<Found>::new());
    stored.damaged_at = chunk::walk(&file, |chunk| {
        Ok(match (chunk.kind, found.last_mut()) {
            (OPENS_SEGMENT, _) => {
                Found::open(file.clone(), chunk).map(|segment| found.push(segment))
            }
            (_, None) => None,
            (CONTINUES_SEGMENT, Some(segment)) => segment.add(&chunk),
            (unknown, Some(segment)) => {
                refuse_unknown(unknown, &segment.header.run.recorder)?;
                segment
                    .skipped
                    .note(format!("the chunks of type {unknown}"));
                Some(())
            }
        })
    })?;
    for Found {
        header,
        source,
        chunks,
        skipped,
    } in found
    {
        let mut segment = StoredSegment {
            header,
            progress: None,
            chunks,
            source: Box::new(source),
            skipped,
        };
        let last_status = segment.chunks_with(&[STATUS_STREAM]).pop();
        segment.progress =
            last_status.and_then(|offset| read_progress(&mut segment.blocks(offset)?));
        let is_damaged = last_status.is_some() && segment.progress.is_none();
        stored.segments.push(segment);
        if is_damaged {
            stored.damaged_at = last_status;
            break;
        }
    }
    Ok(())
}
