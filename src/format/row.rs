//! How a type declares the stream and the columns that store it.

use super::numbers::{Encoding, Number};

/// The name on disk of each value of an enum.
pub type Words<T> = &'static [(T, &'static str)];

/// A row of a stream. The names that it gives are the format, and its Rust names are not.
///
/// A number that a file lacks is 0, and a text empty. A word that a file lacks, or that this
/// version doesn't know, leaves the field at its default.
pub trait Row: Clone + Default + Send + 'static {
    const STREAM: &'static str;

    /// More than a row usually takes in a file, for `--max-size`.
    const STORED_SIZE: u64 = 6;

    fn columns(columns: &mut impl Columns<Self>);
}

/// The writer and the reader both follow a row's one declaration through this.
pub trait Columns<R> {
    fn number<N: Number>(
        &mut self,
        name: &'static str,
        encoding: Encoding,
        field: impl Fn(&mut R) -> &mut N,
    );

    fn text<T: Bytes>(&mut self, name: &'static str, field: impl Fn(&mut R) -> &mut T);

    fn word<T: Copy + PartialEq>(
        &mut self,
        name: &'static str,
        words: Words<T>,
        field: impl Fn(&mut R) -> &mut T,
    );

    fn plain<N: Number>(&mut self, name: &'static str, field: impl Fn(&mut R) -> &mut N) {
        self.number(name, Encoding::Plain, field);
    }

    fn delta<N: Number>(&mut self, name: &'static str, field: impl Fn(&mut R) -> &mut N) {
        self.number(name, Encoding::Delta, field);
    }
}

/// What a column of text can hold.
pub trait Bytes {
    fn to_stored(&self) -> &[u8];
    fn from_stored(bytes: &[u8]) -> Self;
}

impl Bytes for crate::text::Text {
    fn to_stored(&self) -> &[u8] {
        self.bytes()
    }

    fn from_stored(bytes: &[u8]) -> Self {
        bytes.into()
    }
}

impl Bytes for Vec<u8> {
    fn to_stored(&self) -> &[u8] {
        self
    }

    fn from_stored(bytes: &[u8]) -> Self {
        bytes.to_vec()
    }
}

impl Bytes for String {
    fn to_stored(&self) -> &[u8] {
        self.as_bytes()
    }

    fn from_stored(bytes: &[u8]) -> Self {
        Self::from_utf8_lossy(bytes).into_owned()
    }
}

/// An empty text is `None`.
impl<T: Bytes> Bytes for Option<T> {
    fn to_stored(&self) -> &[u8] {
        self.as_ref().map_or(&[], T::to_stored)
    }

    fn from_stored(bytes: &[u8]) -> Self {
        (!bytes.is_empty()).then(|| T::from_stored(bytes))
    }
}
