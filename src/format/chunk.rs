//! The framing that every version shares: a magic and a version, then checksummed chunks.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use anyhow::{Result, bail};

use crate::cursor::Cursor;

pub const MAGIC: [u8; 8] = *b"SAMPLER\0";
pub const VERSION: u32 = 2;
pub const PREAMBLE_SIZE: u64 = 12;
const HEADER_SIZE: usize = 16;

/// No chunk may be larger, stored or unpacked.
const LARGEST_CHUNK: usize = 64 << 20;

/// Nor may it unpack to more than this many times its size, which rules out a decompression bomb.
pub const MOST_PACKED: usize = 32;

/// Set in the type of a chunk that a reader must not skip.
pub const MUST_UNDERSTAND: u32 = 1 << 31;
pub const OPENS_SEGMENT: u32 = MUST_UNDERSTAND | 1;
pub const CONTINUES_SEGMENT: u32 = MUST_UNDERSTAND | 2;

pub fn preamble(version: u32) -> Vec<u8> {
    [MAGIC.as_slice(), &version.to_le_bytes()].concat()
}

pub fn is_recording(file: &File) -> bool {
    let mut magic = [0; MAGIC.len()];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == MAGIC
}

/// Fails for a file that this program can't read.
pub fn version(file: &File) -> Result<u32> {
    let mut preamble = [0; PREAMBLE_SIZE as usize];
    if file.read_at(&mut preamble, 0)? == 0 {
        bail!("the file is empty\nhint: record again with `sampler record -- COMMAND`");
    }
    let (magic, version) = preamble.split_at(MAGIC.len());
    if magic != MAGIC {
        bail!(
            "it is not a sampler recording or a perf.data file\nhint: give -i the file that \
             `sampler record` wrote"
        );
    }
    match u32::from_le_bytes(version.try_into()?) {
        known @ ..=VERSION => Ok(known),
        newer => bail!(
            "it has format version {newer}, and this sampler reads up to version {VERSION}\nhint: \
             install a newer sampler"
        ),
    }
}

fn checksum(header: &[u8], stored: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&header[..HEADER_SIZE - 4]);
    hasher.update(stored);
    hasher.finalize()
}

/// One that was read has passed its checksum.
pub struct Chunk {
    pub kind: u32,
    pub offset: u64,
    pub unpacked_size: usize,
    pub stored: Vec<u8>,
}

#[derive(Debug)]
pub enum Flaw {
    /// The file ends before the chunk does, as it does while it is being written.
    Short,
    Damaged,
    Io(io::Error),
}

impl Chunk {
    pub fn read(file: &File, offset: u64) -> Result<Self, Flaw> {
        let fill = |buffer: &mut [u8], offset| {
            file.read_exact_at(buffer, offset)
                .map_err(|error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => Flaw::Short,
                    _ => Flaw::Io(error),
                })
        };
        let mut header = [0; HEADER_SIZE];
        fill(&mut header, offset)?;
        let mut fields = Cursor(&header);
        let [kind, stored_size, unpacked_size, expected] =
            [(); 4].map(|()| fields.u32().unwrap_or_default());
        let (stored_size, unpacked_size) = (stored_size as usize, unpacked_size as usize);
        if stored_size.max(unpacked_size) > LARGEST_CHUNK
            || unpacked_size > MOST_PACKED * stored_size
        {
            return Err(Flaw::Damaged);
        }
        let mut stored = vec![0; stored_size];
        fill(&mut stored, offset + HEADER_SIZE as u64)?;
        if checksum(&header, &stored) != expected {
            return Err(Flaw::Damaged);
        }
        Ok(Self {
            kind,
            offset,
            unpacked_size,
            stored,
        })
    }

    /// With its header. Zeros are added to one that would be packed too tightly.
    pub fn framed(self) -> io::Result<Vec<u8>> {
        let Self {
            kind,
            unpacked_size,
            mut stored,
            ..
        } = self;
        if stored.len().max(unpacked_size) > LARGEST_CHUNK {
            return Err(io::Error::other("a chunk is larger than the format allows"));
        }
        stored.resize(stored.len().max(unpacked_size.div_ceil(MOST_PACKED)), 0);
        let mut bytes = Vec::with_capacity(HEADER_SIZE + stored.len());
        bytes.extend(
            [kind, stored.len() as u32, unpacked_size as u32]
                .into_iter()
                .flat_map(u32::to_le_bytes),
        );
        bytes.extend(checksum(&bytes, &stored).to_le_bytes());
        bytes.extend(stored);
        Ok(bytes)
    }

    fn size(&self) -> u64 {
        (HEADER_SIZE + self.stored.len()) as u64
    }
}

/// Visits a file's whole chunks in order. Gives the offset of the first that is damaged, or of
/// which `visit` can make no sense.
pub fn walk(
    file: &File,
    mut visit: impl FnMut(Chunk) -> Result<Option<()>>,
) -> Result<Option<u64>> {
    let mut offset = PREAMBLE_SIZE;
    loop {
        let chunk = match Chunk::read(file, offset) {
            Ok(chunk) => chunk,
            Err(Flaw::Short) => return Ok(None),
            Err(Flaw::Damaged) => return Ok(Some(offset)),
            Err(Flaw::Io(error)) => return Err(error.into()),
        };
        let next = offset + chunk.size();
        if visit(chunk)?.is_none() {
            return Ok(Some(offset));
        }
        offset = next;
    }
}
