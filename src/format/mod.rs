//! Chunks of named, typed columns: the bytes of a recording, without what they mean.
//! `docs/file-format.md` describes them.

mod builder;
pub mod chunk;
mod content;
mod decode;
mod directory;
mod encode;
mod known_names;
mod numbers;
mod row;
#[cfg(test)]
mod tests;

pub use content::Content;
pub use decode::{Dictionary, Packed, Skipped, StoredBlock, StoredColumn, Values};

pub use encode::Encoder;
pub use numbers::{Encoding, Number};
pub use row::{Columns, Row, Words};

/// The streams of one chunk, ready to be read.
pub enum Blocks<'a> {
    Packed(Packed<'a>),
    /// Those of an older format, which its adapter has converted.
    Converted(Content),
}

impl Blocks<'_> {
    /// A stream that the chunk lacks has no rows. `None` if the bytes make no sense.
    pub fn take<R: Row>(&mut self) -> Option<Vec<R>> {
        match self {
            Self::Packed(packed) => packed.rows(),
            Self::Converted(content) => Some(content.take()),
        }
    }
}

/// Shows rows as a chunk of the present format would hold them.
pub fn repack(
    content: Content,
    visit: impl FnOnce(&Packed<'_>) -> std::io::Result<()>,
) -> std::io::Result<()> {
    let (chunk, mut dictionary, skipped) = (
        Encoder::new()?.pack(chunk::OPENS_SEGMENT, content)?,
        Dictionary::default(),
        Skipped::default(),
    );
    dictionary.scan(&chunk);
    Packed::new(chunk, &dictionary, &skipped).map_or(Ok(()), |packed| visit(&packed))
}
