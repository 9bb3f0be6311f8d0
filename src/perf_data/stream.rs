//! The records of one file in the order in which perf wrote them, with the compressed ones
//! unpacked.
//!
//! All compressed records continue one zstd stream, and a record inside it may be split between two
//! of them.

use std::io::{self, Read};
use std::ops::Range;

use anyhow::{Result, bail};
use zstd::stream::raw::{Decoder, Operation};

use super::blocks::{Cut, Cutter, Memory, Raw};
use super::kind;
use crate::records::ByteOrder;

const BLOCK: usize = 256 << 10;

/// Beyond a free allowance, what one compressed byte may unpack to. Copies of idle 64 KB stacks
/// reach about 2,000 bytes, and each real record costs at least the byte in which its time differs.
const BYTES: Allowance = Allowance {
    free: 256 << 20,
    each: 5000,
};
const RECORDS: Allowance = Allowance {
    free: 1 << 20,
    each: 4,
};

struct Allowance {
    free: u64,
    each: u64,
}

/// Why the records ended before the bytes did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flaw {
    CutShort,
    /// Text at the end, as `perf record -o - 2>&1` leaves it.
    Text,
    Garbage,
}

pub struct Stream {
    input: Box<dyn Read>,
    order: ByteOrder,
    stored: Cutter,
    unpacked: Cutter,
    unpacker: Option<Unpacker>,
    pub bytes_read: u64,
    pub flaw: Option<Flaw>,
}

struct Unpacker {
    decoder: Decoder<'static>,
    /// The record that is being unpacked, and what is left of its body.
    current: Option<(Raw, Range<usize>)>,
    buffer: Vec<u8>,
    bytes_in: u64,
    bytes_out: u64,
    records: u64,
}

impl Stream {
    pub fn new(input: Box<dyn Read>, order: ByteOrder, memory: &Memory) -> Self {
        let [stored, unpacked] = [(); 2].map(|()| Cutter::new(memory.clone()));
        Self {
            input,
            order,
            stored,
            unpacked,
            unpacker: None,
            bytes_read: 0,
            flaw: None,
        }
    }

    pub fn next(&mut self) -> Result<Option<Raw>> {
        while self.flaw.is_none() {
            if let Some(record) = self.next_unpacked()? {
                return Ok(Some(record));
            }
            let Some(record) = self.next_stored()? else {
                break;
            };
            let mut fields = self.order.read(record.body());
            let length = record.body().len();
            let packed = match record.kind {
                kind::COMPRESSED => 0..length,
                kind::COMPRESSED_ALIGNED => match fields
                    .u64()
                    .filter(|&size| size <= fields.rest().len() as u64)
                {
                    Some(size) => 8..8 + size as usize,
                    None => return Ok(self.stop(Flaw::Garbage)),
                },
                // These two are followed by data that their own size leaves out.
                kind::AUX_TRACE => {
                    return self.skip(fields.u64().unwrap_or(0)).map(|()| Some(record));
                }
                kind::TRACING_DATA => {
                    return self
                        .skip(u64::from(fields.u32().unwrap_or(0)).next_multiple_of(8))
                        .map(|()| Some(record));
                }
                _ => return Ok(Some(record)),
            };
            let unpacker = match &mut self.unpacker {
                Some(unpacker) => unpacker,
                none => none.insert(Unpacker::new()?),
            };
            unpacker.bytes_in += packed.len() as u64;
            unpacker.current = Some((record, packed));
        }
        Ok(None)
    }

    fn stop(&mut self, flaw: Flaw) -> Option<Raw> {
        self.flaw.get_or_insert(flaw);
        None
    }

    fn next_stored(&mut self) -> io::Result<Option<Raw>> {
        while self.flaw.is_none() {
            match self.stored.cut(self.order) {
                Cut::Record(record) => return Ok(Some(record)),
                Cut::Garbage => {
                    let is_text = self
                        .stored
                        .rest()
                        .iter()
                        .all(|&byte| byte >= b' ' || byte.is_ascii_whitespace());
                    self.stop(if is_text { Flaw::Text } else { Flaw::Garbage });
                }
                Cut::NeedsMore => {
                    let read = self.stored.refill(BLOCK, |block| {
                        self.input.by_ref().take(BLOCK as u64).read_to_end(block)
                    })?;
                    self.bytes_read += read as u64;
                    if read == 0 {
                        self.flaw = (self.stored.rest().len() + self.unpacked.rest().len() > 0)
                            .then_some(Flaw::CutShort);
                        break;
                    }
                }
            }
        }
        Ok(None)
    }

    fn skip(&mut self, count: u64) -> Result<()> {
        let count = self.stored.skip(count);
        let skipped = io::copy(&mut self.input.by_ref().take(count), &mut io::sink())?;
        self.bytes_read += skipped;
        self.flaw = (skipped < count).then_some(Flaw::CutShort);
        Ok(())
    }

    fn next_unpacked(&mut self) -> Result<Option<Raw>> {
        let Some(unpacker) = &mut self.unpacker else {
            return Ok(None);
        };
        loop {
            let is_over =
                |used, allowed: Allowance| used > allowed.free + allowed.each * unpacker.bytes_in;
            if is_over(unpacker.bytes_out, BYTES) || is_over(unpacker.records, RECORDS) {
                bail!(
                    "it unpacks to far more than a recording can, like a decompression \
                     bomb\nhint: record without -z"
                );
            }
            match self.unpacked.cut(self.order) {
                Cut::Record(record) => {
                    unpacker.records += 1;
                    return Ok(Some(record));
                }
                Cut::Garbage => return Ok(self.stop(Flaw::Garbage)),
                Cut::NeedsMore => match unpacker.unpack_some() {
                    Ok(None) => return Ok(None),
                    Ok(Some(bytes)) => self
                        .unpacked
                        .refill(bytes.len(), |block| block.extend_from_slice(bytes)),
                    Err(_) => return Ok(self.stop(Flaw::Garbage)),
                },
            }
        }
    }
}

impl Unpacker {
    fn new() -> io::Result<Self> {
        Ok(Self {
            decoder: Decoder::new()?,
            current: None,
            buffer: vec![0; BLOCK],
            bytes_in: 0,
            bytes_out: 0,
            records: 0,
        })
    }

    /// `None` when the current record has given all that it has.
    fn unpack_some(&mut self) -> io::Result<Option<&[u8]>> {
        let Some((record, rest)) = &mut self.current else {
            return Ok(None);
        };
        let status = self
            .decoder
            .run_on_buffers(&record.body()[rest.clone()], &mut self.buffer)?;
        rest.start += status.bytes_read;
        self.bytes_out += status.bytes_written as u64;
        if rest.start == rest.end && status.bytes_written < BLOCK {
            self.current = None;
        }
        Ok(Some(&self.buffer[..status.bytes_written]))
    }
}
