//! The file's framing: a magic and a version, then checksummed, compressed chunks.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use serde::de::DeserializeOwned;

use super::{Calls, Engine, Marks, Names, Progress, Run, Samples, Tables};
use crate::cursor::Cursor;
use crate::text::Text;

pub const MAGIC: [u8; 8] = *b"SAMPLER\0";
pub const VERSION: u32 = 1;
pub const PREAMBLE_SIZE: u64 = 12;
const HEADER_SIZE: usize = 16;

/// No chunk may be larger, stored or unpacked.
const LARGEST_CHUNK: u32 = 64 << 20;

/// Nor may it unpack to more than this many times its size, which rules out a decompression bomb. One that would is padded.
const MOST_PACKED: u32 = 32;
const SKIPPABLE_FRAME: u32 = 0x184d_2a50;

/// Set in the type of a chunk that a reader must not skip.
pub const MUST_UNDERSTAND: u32 = 1 << 31;

pub mod kind {
    use super::MUST_UNDERSTAND;

    pub const RUN: u32 = MUST_UNDERSTAND | 1;
    pub const TABLES: u32 = MUST_UNDERSTAND | 2;
    pub const SAMPLES: u32 = MUST_UNDERSTAND | 3;
    pub const NAMES: u32 = 4;
    pub const PROGRESS: u32 = 5;
    pub const CALLS: u32 = 6;
    pub const MARKS: u32 = 7;
    pub const ENGINE: u32 = 8;
    pub const CAVEAT: u32 = 9;
}

#[derive(Debug)]
pub enum Chunk {
    Run(Run),
    Tables(Tables),
    Samples(Samples),
    Names(Names),
    Progress(Progress),
    Calls(Calls),
    Marks(Marks),
    Engine(Engine),
    Caveat(Text),
}

/// Appends chunks to a new recording.
pub struct Writer<W> {
    output: W,
    compressor: zstd::bulk::Compressor<'static>,
    written: u64,
}

impl<W: Write> Writer<W> {
    pub fn new(mut output: W) -> io::Result<Self> {
        output.write_all(&[MAGIC.as_slice(), &VERSION.to_le_bytes()].concat())?;
        Ok(Self { output, compressor: zstd::bulk::Compressor::new(1)?, written: PREAMBLE_SIZE })
    }

    pub fn write(&mut self, chunk: &Chunk) -> io::Result<()> {
        let (kind, content) = match chunk {
            Chunk::Run(run) => (kind::RUN, postcard::to_stdvec(run)),
            Chunk::Tables(tables) => (kind::TABLES, postcard::to_stdvec(tables)),
            Chunk::Samples(samples) => (kind::SAMPLES, postcard::to_stdvec(samples)),
            Chunk::Names(names) => (kind::NAMES, postcard::to_stdvec(names)),
            Chunk::Progress(progress) => (kind::PROGRESS, postcard::to_stdvec(progress)),
            Chunk::Calls(calls) => (kind::CALLS, postcard::to_stdvec(calls)),
            Chunk::Marks(marks) => (kind::MARKS, postcard::to_stdvec(marks)),
            Chunk::Engine(engine) => (kind::ENGINE, postcard::to_stdvec(engine)),
            Chunk::Caveat(text) => (kind::CAVEAT, postcard::to_stdvec(text)),
        };
        self.write_raw(kind, &content.map_err(io::Error::other)?)
    }

    pub fn write_raw(&mut self, kind: u32, content: &[u8]) -> io::Result<()> {
        let mut stored = self.compressor.compress(content)?;
        if let Some(lacking @ 1..) = content.len().div_ceil(MOST_PACKED as usize).checked_sub(stored.len()) {
            stored.extend(
                [SKIPPABLE_FRAME, lacking as u32].into_iter().flat_map(u32::to_le_bytes).chain(vec![0; lacking]),
            );
        }
        if content.len().max(stored.len()) > LARGEST_CHUNK as usize {
            return Err(io::Error::other("a chunk is larger than the format allows"));
        }
        let mut bytes: Vec<u8> =
            [kind, stored.len() as u32, content.len() as u32].into_iter().flat_map(u32::to_le_bytes).collect();
        bytes.extend(checksum(&bytes, &stored).to_le_bytes());
        bytes.extend(stored);
        self.output.write_all(&bytes)?;
        self.written += bytes.len() as u64;
        Ok(())
    }

    pub fn written(&self) -> u64 {
        self.written
    }
}

fn checksum(header: &[u8], stored: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&header[..HEADER_SIZE - 4]);
    hasher.update(stored);
    hasher.finalize()
}

/// A chunk whose checksum holds, still compressed.
pub struct Stored {
    pub kind: u32,
    /// Where the next chunk starts.
    pub end: u64,
    unpacked_size: usize,
    bytes: Vec<u8>,
}

#[derive(Debug)]
pub enum Flaw {
    /// The file ends before the chunk does, as it does while it is being written.
    Short,
    Damaged,
    Io(io::Error),
}

impl Stored {
    pub fn read(file: &File, offset: u64) -> Result<Self, Flaw> {
        let fill = |buffer: &mut [u8], offset| {
            file.read_exact_at(buffer, offset).map_err(|error| {
                if error.kind() == io::ErrorKind::UnexpectedEof { Flaw::Short } else { Flaw::Io(error) }
            })
        };
        let mut header = [0; HEADER_SIZE];
        fill(&mut header, offset)?;
        let mut fields = Cursor(&header);
        let [kind, stored_size, unpacked_size, expected] = [(); 4].map(|()| fields.u32().unwrap_or_default());
        if stored_size.max(unpacked_size) > LARGEST_CHUNK || unpacked_size > MOST_PACKED * stored_size {
            return Err(Flaw::Damaged);
        }
        let mut bytes = vec![0; stored_size as usize];
        fill(&mut bytes, offset + HEADER_SIZE as u64)?;
        if checksum(&header, &bytes) != expected {
            return Err(Flaw::Damaged);
        }
        let end = offset + (HEADER_SIZE + bytes.len()) as u64;
        Ok(Self { kind, end, unpacked_size: unpacked_size as usize, bytes })
    }

    pub fn decode<T: DeserializeOwned>(&self) -> Option<T> {
        postcard::from_bytes(&zstd::bulk::decompress(&self.bytes, self.unpacked_size).ok()?).ok()
    }
}
