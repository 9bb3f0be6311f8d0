//! Reads rows out of chunks, and notes what it has to leave out.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use rustc_hash::FxHashSet;
use zstd::zstd_safe;

use super::chunk::Chunk;
use super::directory::{BlockEntry, ColumnEntry, ColumnType, Directory};
use super::known_names::known_names;
use super::numbers::{Encoding, Number, from_planes};
use super::row::{Bytes, Columns, Row, Words};

const MOST_NAMES: usize = 4096;
const LONGEST_NAME: usize = 64;
/// The most memory that rows may take for each byte of their chunk, unpacked. Real ones take far
/// less.
const MEMORY_A_BYTE: usize = 20;
const MOST_SKIPPED: usize = 20;

/// The names of one segment's streams, columns and words.
pub struct Dictionary(Vec<Cow<'static, str>>);

impl Default for Dictionary {
    fn default() -> Self {
        Self(known_names().map(Cow::Borrowed).collect())
    }
}

impl Dictionary {
    /// Takes in the names that a chunk adds, and lists its streams. `None` if it makes no sense.
    pub fn scan(&mut self, chunk: &Chunk) -> Option<Vec<&str>> {
        let directory = Front::of(chunk)?.directory;
        let fits = directory
            .new_names
            .iter()
            .all(|name| name.len() <= LONGEST_NAME);
        (fits && self.0.len() + directory.new_names.len() <= MOST_NAMES).then_some(())?;
        self.0
            .extend(directory.new_names.into_iter().map(Cow::Owned));
        directory
            .blocks
            .iter()
            .map(|block| self.get(block.stream.into()))
            .collect()
    }

    pub fn get(&self, position: u64) -> Option<&str> {
        self.0
            .get(usize::try_from(position).ok()?)
            .map(|name| &**name)
    }
}

/// What a later version wrote, and this one doesn't know.
#[derive(Default)]
pub struct Skipped(Mutex<BTreeSet<String>>);

impl Skipped {
    pub fn note(&self, what: String) {
        let mut all = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if all.len() < MOST_SKIPPED {
            all.insert(what);
        }
    }

    pub fn list(&self) -> Vec<String> {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .iter()
            .cloned()
            .collect()
    }
}

fn decompress(packed: &[u8], most: usize) -> Option<Vec<u8>> {
    thread_local! {
        static DECOMPRESSOR: RefCell<zstd::bulk::Decompressor<'static>> = RefCell::default();
    }
    DECOMPRESSOR
        .with_borrow_mut(|zstd| zstd.decompress(packed, most))
        .ok()
}

/// A chunk's first frame, unpacked.
struct Front {
    directory: Directory,
    small_columns: Vec<u8>,
    /// Where the large columns start in the chunk.
    packed_size: usize,
}

impl Front {
    fn of(chunk: &Chunk) -> Option<Self> {
        let packed_size = zstd_safe::find_frame_compressed_size(&chunk.stored).ok()?;
        let stated = zstd_safe::get_frame_content_size(&chunk.stored)
            .ok()?
            .unwrap_or(u64::MAX);
        let bytes = decompress(
            chunk.stored.get(..packed_size)?,
            chunk.unpacked_size.min(stated as usize),
        )?;
        let (directory, small_columns) = postcard::take_from_bytes::<Directory>(&bytes).ok()?;
        let mut streams = FxHashSet::default();
        let is_sound = directory
            .blocks
            .iter()
            .all(|block| streams.insert(block.stream))
            && directory.unpacked_size() <= chunk.unpacked_size;
        is_sound.then(|| Self {
            directory,
            small_columns: small_columns.to_vec(),
            packed_size,
        })
    }
}

/// A column, unpacked.
pub enum Values<'a> {
    Numbers(Vec<u64>),
    Texts {
        lengths: Vec<u64>,
        bytes: Vec<u8>,
    },
    Words {
        positions: Vec<u64>,
        dictionary: &'a Dictionary,
    },
    /// Its type is one that this version doesn't know.
    Unknown,
}

/// A column that is still as the file has it.
#[derive(Clone, Copy)]
pub struct StoredColumn<'a> {
    pub entry: ColumnEntry,
    pub name: &'a str,
    rows: usize,
    /// `None` if the chunk is too short for it.
    stored: Option<&'a [u8]>,
    dictionary: &'a Dictionary,
}

impl<'a> StoredColumn<'a> {
    pub fn bytes(&self) -> Option<Cow<'a, [u8]>> {
        match self.entry.packed_size {
            0 => self.stored.map(Cow::Borrowed),
            _ => decompress(self.stored?, self.entry.unpacked_size as usize).map(Cow::Owned),
        }
    }

    pub fn values(&self) -> Option<Values<'a>> {
        let Some(column_type) = ColumnType::of_code(self.entry.type_code) else {
            return Some(Values::Unknown);
        };
        let bytes = self.bytes()?;
        let mut rest = &*bytes;
        let mut numbers = from_planes(&mut rest, self.rows)?;
        Some(match column_type {
            ColumnType::Number(encoding) => {
                encoding.decode(&mut numbers);
                Values::Numbers(numbers)
            }
            ColumnType::Text => Values::Texts {
                lengths: numbers,
                bytes: rest.to_vec(),
            },
            ColumnType::Word => Values::Words {
                positions: numbers,
                dictionary: self.dictionary,
            },
        })
    }
}

/// A chunk whose columns are unpacked only when they are asked for.
pub struct Packed<'a> {
    chunk: Chunk,
    front: Front,
    dictionary: &'a Dictionary,
    skipped: &'a Skipped,
}

impl<'a> Packed<'a> {
    pub fn new(chunk: Chunk, dictionary: &'a Dictionary, skipped: &'a Skipped) -> Option<Self> {
        Some(Self {
            front: Front::of(&chunk)?,
            chunk,
            dictionary,
            skipped,
        })
    }

    pub fn blocks(&self) -> impl Iterator<Item = StoredBlock<'_>> {
        let (mut small, mut large) = (
            self.front.small_columns.as_slice(),
            &self.chunk.stored[self.front.packed_size..],
        );
        let name = |position: u32| self.dictionary.get(position.into()).unwrap_or_default();
        self.front.directory.blocks.iter().map(
            move |&BlockEntry {
                      stream,
                      rows,
                      ref columns,
                  }| {
                let column = |&entry: &ColumnEntry| StoredColumn {
                    entry,
                    name: name(entry.name),
                    rows: rows as usize,
                    stored: match entry.packed_size {
                        0 => small.split_off(..entry.unpacked_size as usize),
                        size => large.split_off(..size as usize),
                    },
                    dictionary: self.dictionary,
                };
                StoredBlock {
                    stream: name(stream),
                    rows: rows as usize,
                    columns: columns.iter().map(column).collect(),
                }
            },
        )
    }

    /// The content of its first frame, as that would be if every column were small.
    #[cfg(any(test, fuzzing))]
    pub fn uncompressed(mut self) -> Option<Vec<u8>> {
        let columns = self
            .blocks()
            .flat_map(|block| block.columns)
            .map(|column| column.bytes());
        let data = columns.collect::<Option<Vec<_>>>()?.concat();
        self.front
            .directory
            .blocks
            .iter_mut()
            .flat_map(|block| &mut block.columns)
            .for_each(|column| column.packed_size = 0);
        Some([postcard::to_stdvec(&self.front.directory).ok()?, data].concat())
    }

    pub(super) fn rows<R: Row>(&self) -> Option<Vec<R>> {
        let Some(block) = self.blocks().find(|block| block.stream == R::STREAM) else {
            return Some(Vec::new());
        };
        (block.rows * size_of::<R>() <= MEMORY_A_BYTE * (self.chunk.unpacked_size + 256))
            .then_some(())?;
        let mut rows = vec![R::default(); block.rows];
        let unread = UnreadColumns {
            block,
            skipped: self.skipped,
            is_damaged: false,
        };
        let mut reader = BlockReader {
            rows: &mut rows,
            unread,
        };
        R::columns(&mut reader);
        reader.unread.finish().map(|()| rows)
    }
}

pub struct StoredBlock<'a> {
    pub stream: &'a str,
    pub rows: usize,
    pub columns: Vec<StoredColumn<'a>>,
}

struct UnreadColumns<'a> {
    block: StoredBlock<'a>,
    skipped: &'a Skipped,
    is_damaged: bool,
}

impl<'a> UnreadColumns<'a> {
    /// `None` if the block lacks it, or if it can't be used.
    fn take(&mut self, name: &str, has_right_type: fn(&Values<'_>) -> bool) -> Option<Values<'a>> {
        let index = self
            .block
            .columns
            .iter()
            .position(|column| column.name == name)?;
        let values = self.block.columns[index].values();
        self.is_damaged |= values.is_none();
        values
            .filter(has_right_type)
            .inspect(|_| _ = self.block.columns.swap_remove(index))
    }

    fn skip_word(&mut self, column: &str, word: Option<&str>) {
        match word {
            Some(word) => self.skipped.note(format!(
                "the value `{word}` of {}.{column}",
                self.block.stream
            )),
            None => self.is_damaged = true,
        }
    }

    fn finish(self) -> Option<()> {
        (!self.is_damaged).then_some(())?;
        for column in &self.block.columns {
            self.skipped
                .note(format!("the column {}.{}", self.block.stream, column.name));
        }
        Some(())
    }
}

struct BlockReader<'a, R> {
    rows: &'a mut [R],
    unread: UnreadColumns<'a>,
}

impl<R> Columns<R> for BlockReader<'_, R> {
    fn number<N: Number>(
        &mut self,
        name: &'static str,
        _: Encoding,
        field: impl Fn(&mut R) -> &mut N,
    ) {
        let values = self
            .unread
            .take(name, |values| matches!(values, Values::Numbers(_)));
        let Some(Values::Numbers(values)) = values else {
            return;
        };
        let fill = |(row, value)| N::from_stored(value).map(|number| *field(row) = number);
        self.unread.is_damaged |= self
            .rows
            .iter_mut()
            .zip(values)
            .try_for_each(fill)
            .is_none();
    }

    fn text<T: Bytes>(&mut self, name: &'static str, field: impl Fn(&mut R) -> &mut T) {
        let values = self
            .unread
            .take(name, |values| matches!(values, Values::Texts { .. }));
        let Some(Values::Texts { lengths, bytes }) = values else {
            return;
        };
        let mut rest = bytes.as_slice();
        let fill = |(row, length)| {
            rest.split_off(..length as usize)
                .map(|text| *field(row) = T::from_stored(text))
        };
        self.unread.is_damaged |= self
            .rows
            .iter_mut()
            .zip(lengths)
            .try_for_each(fill)
            .is_none();
    }

    fn word<T: Copy + PartialEq>(
        &mut self,
        name: &'static str,
        words: Words<T>,
        field: impl Fn(&mut R) -> &mut T,
    ) {
        let values = self
            .unread
            .take(name, |values| matches!(values, Values::Words { .. }));
        let Some(Values::Words {
            positions,
            dictionary,
        }) = values
        else {
            return;
        };
        let meaning = |word: &Cow<'_, str>| {
            words
                .iter()
                .find(|(_, known)| known == word)
                .map(|&(value, _)| value)
        };
        let meanings: Vec<_> = dictionary.0.iter().map(meaning).collect();
        let mut last_unknown = None;
        for (row, position) in self.rows.iter_mut().zip(positions) {
            match meanings.get(position as usize) {
                Some(&Some(value)) => *field(row) = value,
                _ if last_unknown.replace(position) == Some(position) => {}
                _ => self.unread.skip_word(name, dictionary.get(position)),
            }
        }
    }
}
