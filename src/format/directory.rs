//! The start of a chunk, which says what its columns are and where they lie.
//!
//! The order of the fields here is the format.

use serde::{Deserialize, Serialize};

use super::numbers::Encoding;

#[derive(Default, Serialize, Deserialize)]
pub struct Directory {
    /// They join the segment's dictionary, in which every name below is a position.
    pub new_names: Vec<String>,
    pub blocks: Vec<BlockEntry>,
}

/// Some rows of one stream.
#[derive(Serialize, Deserialize)]
pub struct BlockEntry {
    pub stream: u32,
    pub rows: u32,
    pub columns: Vec<ColumnEntry>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ColumnEntry {
    pub name: u32,
    pub type_code: u8,
    pub unpacked_size: u32,
    /// 0 for a small column, whose bytes follow the directory in its frame.
    pub packed_size: u32,
}

impl Directory {
    /// A row counts too, because one whose columns are all left out still takes a reader's memory.
    pub fn unpacked_size(&self) -> usize {
        let of_block = |block: &BlockEntry| {
            2 * block.rows as usize
                + block
                    .columns
                    .iter()
                    .map(|column| column.unpacked_size as usize)
                    .sum::<usize>()
        };
        self.blocks.iter().map(of_block).sum()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ColumnType {
    Number(Encoding),
    /// The lengths, as plain numbers, and then all the bytes.
    Text,
    /// Plain numbers, which are positions in the dictionary.
    Word,
}

impl ColumnType {
    const BY_CODE: [Self; 6] = [
        Self::Number(Encoding::Plain),
        Self::Number(Encoding::Delta),
        Self::Number(Encoding::Rising),
        Self::Number(Encoding::Parents),
        Self::Text,
        Self::Word,
    ];

    pub fn of_code(code: u8) -> Option<Self> {
        Self::BY_CODE.get(usize::from(code)).copied()
    }

    pub fn code(self) -> u8 {
        Self::BY_CODE
            .iter()
            .take_while(|&&other| other != self)
            .count() as u8
    }
}
