//! Builds one chunk, column by column.

use std::io;

use zstd::bulk::Compressor;

use super::chunk::Chunk;
use super::directory::{BlockEntry, ColumnEntry, ColumnType, Directory};
use super::numbers::{Encoding, Number, to_planes};
use super::row::{Bytes, Columns, Row, Words};

/// A smaller column is compressed along with the directory and the other small ones.
const SMALLEST_APART: usize = 400;

/// A smaller plane isn't worth a Huffman table of its own.
const SMALLEST_PLANE: usize = 100;

pub struct ChunkBuilder<'a> {
    dictionary: &'a mut Vec<&'static str>,
    compressor: &'a mut Compressor<'static>,
    directory: Directory,
    /// The bytes of the small columns as they are, and of the others compressed.
    small: Vec<u8>,
    large: io::Result<Vec<u8>>,
}

impl<'a> ChunkBuilder<'a> {
    pub fn new(
        dictionary: &'a mut Vec<&'static str>,
        compressor: &'a mut Compressor<'static>,
    ) -> Self {
        Self {
            dictionary,
            compressor,
            directory: Directory::default(),
            small: Vec::new(),
            large: Ok(Vec::new()),
        }
    }

    pub fn finish(self, kind: u32) -> io::Result<Chunk> {
        let mut front = postcard::to_stdvec(&self.directory).map_err(io::Error::other)?;
        let unpacked_size = front.len() + self.directory.unpacked_size();
        front.extend(self.small);
        Ok(Chunk {
            kind,
            offset: 0,
            unpacked_size,
            stored: [self.compressor.compress(&front)?, self.large?].concat(),
        })
    }

    pub fn add<R: Row>(&mut self, rows: &mut [R]) {
        if !rows.is_empty() {
            let stream = self.name(R::STREAM);
            self.directory.blocks.push(BlockEntry {
                stream,
                rows: rows.len() as u32,
                columns: Vec::new(),
            });
            R::columns(&mut BlockBuilder { chunk: self, rows });
        }
    }

    fn name(&mut self, name: &'static str) -> u32 {
        let dictionary = &mut *self.dictionary;
        dictionary
            .iter()
            .position(|known| *known == name)
            .unwrap_or_else(|| {
                self.directory.new_names.push(name.to_owned());
                dictionary.push(name);
                dictionary.len() - 1
            }) as u32
    }

    fn numbers(&mut self, name: &'static str, encoding: Encoding, mut values: Vec<u64>) {
        if values.iter().any(|&value| value != 0) {
            encoding.encode(&mut values);
            self.column(name, ColumnType::Number(encoding), to_planes(&values));
        }
    }

    fn texts(&mut self, name: &'static str, lengths: &[u64], bytes: Vec<u8>) {
        if !bytes.is_empty() {
            self.column(
                name,
                ColumnType::Text,
                vec![to_planes(lengths).concat(), bytes],
            );
        }
    }

    fn column(&mut self, name: &'static str, column_type: ColumnType, parts: Vec<Vec<u8>>) {
        let unpacked = parts.concat();
        let (name, type_code, unpacked_size) =
            (self.name(name), column_type.code(), unpacked.len() as u32);
        let mut entry = ColumnEntry {
            name,
            type_code,
            unpacked_size,
            packed_size: 0,
        };
        if unpacked.len() < SMALLEST_APART {
            self.small.extend(unpacked);
        } else if let Ok(large) = &mut self.large {
            match compress_apart(self.compressor, &unpacked, parts.iter().map(Vec::len)) {
                Ok(packed) => {
                    entry.packed_size = packed.len() as u32;
                    large.extend(packed);
                }
                Err(error) => self.large = Err(error),
            }
        }
        if let Some(block) = self.directory.blocks.last_mut() {
            block.columns.push(entry);
        }
    }
}

/// Each part that is large enough gets a zstd frame of its own.
fn compress_apart(
    compressor: &mut Compressor<'_>,
    bytes: &[u8],
    parts: impl Iterator<Item = usize>,
) -> io::Result<Vec<u8>> {
    let (mut packed, mut start, mut end) = (Vec::new(), 0, 0);
    for length in parts {
        end += length;
        if (end - start).min(bytes.len() - end) >= SMALLEST_PLANE || end == bytes.len() {
            packed.extend(compressor.compress(&bytes[start..end])?);
            start = end;
        }
    }
    Ok(packed)
}

struct BlockBuilder<'a, 'b, R> {
    chunk: &'a mut ChunkBuilder<'b>,
    rows: &'a mut [R],
}

impl<R> Columns<R> for BlockBuilder<'_, '_, R> {
    fn number<N: Number>(
        &mut self,
        name: &'static str,
        encoding: Encoding,
        field: impl Fn(&mut R) -> &mut N,
    ) {
        let values = self
            .rows
            .iter_mut()
            .map(|row| field(row).to_stored())
            .collect();
        self.chunk.numbers(name, encoding, values);
    }

    fn text<T: Bytes>(&mut self, name: &'static str, field: impl Fn(&mut R) -> &mut T) {
        let (mut lengths, mut bytes) = (Vec::new(), Vec::new());
        for row in self.rows.iter_mut() {
            let text = field(row).to_stored();
            lengths.push(text.len() as u64);
            bytes.extend_from_slice(text);
        }
        self.chunk.texts(name, &lengths, bytes);
    }

    fn word<T: Copy + PartialEq>(
        &mut self,
        name: &'static str,
        words: Words<T>,
        field: impl Fn(&mut R) -> &mut T,
    ) {
        let mut positions = vec![None; words.len()];
        let position = |row: &mut R| {
            let value = *field(row);
            let index = words
                .iter()
                .position(|(known, _)| *known == value)
                .expect("every value has a word");
            u64::from(*positions[index].get_or_insert_with(|| self.chunk.name(words[index].1)))
        };
        let values: Vec<_> = self.rows.iter_mut().map(position).collect();
        self.chunk
            .column(name, ColumnType::Word, to_planes(&values));
    }
}
