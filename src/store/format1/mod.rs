//! The adapter that reads a file of format 1 as one segment. Nothing else knows that format.

mod convert;
mod disk;

use std::collections::BTreeMap;
use std::fs::File;

use anyhow::Result;
use serde::de::DeserializeOwned;

use super::format2::refuse_unknown;
use crate::analyses::{calls, marks, samples::SampleRow, waits::WaitRow};
use crate::format::chunk::{self, Chunk, MUST_UNDERSTAND};
use crate::format::{Blocks, Content, Row, Skipped};
use crate::profile::{
    Caveat, ChunkSource, MOST_EVENTS, Module, SegmentHeader, StoredFile, StoredSegment,
};

const RUN: u32 = MUST_UNDERSTAND | 1;
const TABLES: u32 = MUST_UNDERSTAND | 2;
const SAMPLES: u32 = MUST_UNDERSTAND | 3;
const NAMES: u32 = 4;
const PROGRESS: u32 = 5;
const CALLS: u32 = 6;
const MARKS: u32 = 7;
const ENGINE: u32 = 8;
const CAVEAT: u32 = 9;

/// A chunk is one zstd frame, which holds one value in postcard's encoding.
fn decode<T: DeserializeOwned>(chunk: &Chunk) -> Option<T> {
    postcard::from_bytes(&zstd::bulk::decompress(&chunk.stored, chunk.unpacked_size).ok()?).ok()
}

struct Chunks(File);

impl ChunkSource for Chunks {
    fn blocks<'a>(&'a self, offset: u64, _: &'a Skipped) -> Option<Blocks<'a>> {
        let (chunk, mut content) = (Chunk::read(&self.0, offset).ok()?, Content::default());
        match chunk.kind {
            TABLES => convert::tables(decode(&chunk)?, &mut content)?,
            SAMPLES => convert::samples(decode(&chunk)?, &mut content)?,
            NAMES => convert::names(decode(&chunk)?, &mut content),
            CALLS => convert::calls(decode(&chunk)?, &mut content),
            MARKS => convert::marks(decode(&chunk)?, &mut content)?,
            CAVEAT => content.push(Caveat(decode::<Vec<u8>>(&chunk)?.into())),
            _ => return None,
        }
        Some(Blocks::Converted(content))
    }
}

pub fn scan(file: File, stored: &mut StoredFile) -> Result<()> {
    let (mut header, mut progress, mut chunks) =
        (None::<SegmentHeader>, None, BTreeMap::<_, Vec<_>>::new());
    stored.damaged_at = chunk::walk(&file, |chunk| {
        let Some(header) = &mut header else {
            let run = decode(&chunk)
                .filter(|_| chunk.kind == RUN)
                .map(convert::run);
            let run = run.filter(|run| (1..=MOST_EVENTS).contains(&run.events.len()));
            return Ok(run.map(|run| header = Some(SegmentHeader::first_of(run))));
        };
        // A reader asks for all the tables at once, so one of their streams stands for the others.
        let streams: &[&str] = match chunk.kind {
            RUN => return Ok(None),
            PROGRESS => {
                return Ok(decode(&chunk).map(|disk| progress = Some(convert::progress(disk))));
            }
            ENGINE => {
                return Ok(decode(&chunk).map(|disk| header.run.engine = disk::Engine::into(disk)));
            }
            TABLES | NAMES | CAVEAT => &[Module::STREAM],
            SAMPLES => &[SampleRow::STREAM, WaitRow::STREAM],
            CALLS => &calls::streams::ALL,
            MARKS => &marks::streams::ALL,
            unknown => return refuse_unknown(unknown, &header.run.recorder).map(Some),
        };
        streams
            .iter()
            .for_each(|&stream| chunks.entry(stream).or_default().push(chunk.offset));
        Ok(Some(()))
    })?;
    let chunks = chunks
        .into_iter()
        .map(|(stream, offsets)| (stream.to_owned(), offsets))
        .collect();
    let (source, skipped) = (Box::new(Chunks(file)), Skipped::default());
    stored.segments.extend(header.map(|header| StoredSegment {
        header,
        progress,
        chunks,
        source,
        skipped,
    }));
    Ok(())
}
