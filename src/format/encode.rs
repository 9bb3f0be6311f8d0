//! Packs rows into chunks.

use std::io;

use super::chunk::{CONTINUES_SEGMENT, Chunk, OPENS_SEGMENT};
use super::content::Content;
use super::directory::{BlockEntry, ColumnEntry, ColumnType, Directory};
use super::numbers::{Encoding, Number, to_planes};
use super::row::{Bytes, Columns, Row, Words};

/// Below this, zstd's own header takes more than it saves.
const SMALLEST_PACKED: usize = 24;

/// A smaller plane isn't worth a Huffman table of its own.
const SMALLEST_PLANE: usize = 100;

/// Writes the chunks of one segment after another.
pub struct Encoder {
    /// The segment's names so far.
    dictionary: Vec<&'static str>,
    compressor: zstd::bulk::Compressor<'static>,
}

impl Encoder {
    pub fn new() -> io::Result<Self> {
        Ok(Self { dictionary: Vec::new(), compressor: zstd::bulk::Compressor::new(1)? })
    }

    /// The first chunk of a segment. It refers to nothing before it.
    pub fn open_segment(&mut self, header: Content) -> io::Result<Vec<u8>> {
        self.dictionary.clear();
        self.pack(OPENS_SEGMENT, header)?.framed()
    }

    pub fn continue_segment(&mut self, content: Content) -> io::Result<Vec<u8>> {
        self.pack(CONTINUES_SEGMENT, content)?.framed()
    }

    pub(super) fn pack(&mut self, kind: u32, content: Content) -> io::Result<Chunk> {
        let mut builder = ChunkBuilder { encoder: self, directory: Directory::default(), data: Vec::new() };
        content.encode(&mut builder);
        let ChunkBuilder { directory, data, .. } = builder;
        let mut stored = postcard::to_stdvec(&directory).map_err(io::Error::other)?;
        stored.extend(data);
        Ok(Chunk { kind, offset: 0, unpacked_size: directory.unpacked_size(), stored })
    }
}

pub struct ChunkBuilder<'a> {
    encoder: &'a mut Encoder,
    directory: Directory,
    data: Vec<u8>,
}

impl ChunkBuilder<'_> {
    pub fn add<R: Row>(&mut self, rows: &mut [R]) {
        if !rows.is_empty() {
            let stream = self.name(R::STREAM);
            self.directory.blocks.push(BlockEntry { stream, rows: rows.len() as u32, columns: Vec::new() });
            R::columns(&mut BlockBuilder { chunk: self, rows });
        }
    }

    fn name(&mut self, name: &'static str) -> u32 {
        let dictionary = &mut self.encoder.dictionary;
        dictionary.iter().position(|known| *known == name).unwrap_or_else(|| {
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
            self.column(name, ColumnType::Text, vec![to_planes(lengths).concat(), bytes]);
        }
    }

    /// Each of `parts` that is large enough gets a zstd frame of its own.
    fn column(&mut self, name: &'static str, column_type: ColumnType, parts: Vec<Vec<u8>>) {
        let unpacked = parts.concat();
        let (mut packed, mut start, mut end) = (Vec::new(), 0, 0);
        let mut is_packed = unpacked.len() >= SMALLEST_PACKED;
        for part in &parts {
            end += part.len();
            let is_cut = (end - start).min(unpacked.len() - end) >= SMALLEST_PLANE || end == unpacked.len();
            if is_packed && is_cut {
                let frame = self.encoder.compressor.compress(&unpacked[start..end]);
                is_packed = frame.map(|frame| packed.extend(frame)).is_ok();
                start = end;
            }
        }
        is_packed &= packed.len() < unpacked.len();
        let entry = ColumnEntry {
            name: self.name(name),
            type_code: column_type.code(),
            unpacked_size: unpacked.len() as u32,
            packed_size: if is_packed { packed.len() as u32 } else { 0 },
        };
        self.data.extend(if is_packed { packed } else { unpacked });
        if let Some(block) = self.directory.blocks.last_mut() {
            block.columns.push(entry);
        }
    }
}

struct BlockBuilder<'a, 'b, R> {
    chunk: &'a mut ChunkBuilder<'b>,
    rows: &'a mut [R],
}

impl<R> Columns<R> for BlockBuilder<'_, '_, R> {
    fn number<N: Number>(&mut self, name: &'static str, encoding: Encoding, field: impl Fn(&mut R) -> &mut N) {
        let values = self.rows.iter_mut().map(|row| field(row).to_stored()).collect();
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

    fn word<T: Copy + PartialEq>(&mut self, name: &'static str, words: Words<T>, field: impl Fn(&mut R) -> &mut T) {
        let mut positions = vec![None; words.len()];
        let position = |row: &mut R| {
            let value = *field(row);
            let index = words.iter().position(|(known, _)| *known == value).expect("every value has a word");
            u64::from(*positions[index].get_or_insert_with(|| self.chunk.name(words[index].1)))
        };
        let values: Vec<_> = self.rows.iter_mut().map(position).collect();
        self.chunk.column(name, ColumnType::Word, to_planes(&values));
    }
}
