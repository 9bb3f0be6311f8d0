//! Packs rows into chunks.

use std::io;

use super::builder::ChunkBuilder;
use super::chunk::{CONTINUES_SEGMENT, Chunk, OPENS_SEGMENT};
use super::content::Content;
use super::known_names::known_names;

/// Writes the chunks of one segment after another.
pub struct Encoder {
    /// The segment's names so far.
    dictionary: Vec<&'static str>,
    compressor: zstd::bulk::Compressor<'static>,
}

impl Encoder {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            dictionary: known_names().collect(),
            compressor: zstd::bulk::Compressor::new(1)?,
        })
    }

    /// The first chunk of a segment. It refers to nothing before it.
    pub fn open_segment(&mut self, header: Content) -> io::Result<Vec<u8>> {
        self.dictionary = known_names().collect();
        self.pack(OPENS_SEGMENT, header)?.framed()
    }

    pub fn continue_segment(&mut self, content: Content) -> io::Result<Vec<u8>> {
        self.pack(CONTINUES_SEGMENT, content)?.framed()
    }

    pub(super) fn pack(&mut self, kind: u32, content: Content) -> io::Result<Chunk> {
        let mut builder = ChunkBuilder::new(&mut self.dictionary, &mut self.compressor);
        content.encode(&mut builder);
        builder.finish(kind)
    }
}
