//! Reads a file that someone else is still adding to.

use std::fs::File;
use std::os::unix::fs::FileExt;

/// The files are read in pieces of this size, which is also the longest line or record header that
/// is understood.
pub const PIECE: usize = 256 << 10;

/// The most that is read of one file at a time. It may be sparse, and of any length.
const LARGEST_READ: u64 = 4 << 30;

/// A file that grows, and how far it has been understood.
pub struct Tail {
    pub file: File,
    pub offset: u64,
}

impl Tail {
    /// Offers each new piece to `consume`, which says how much of it was understood.
    pub fn follow(&mut self, mut consume: impl FnMut(&[u8], u64) -> u64) {
        let size = self
            .file
            .metadata()
            .map_or(0, |found| found.len())
            .min(self.offset.saturating_add(LARGEST_READ));
        while self.offset < size {
            let mut piece = vec![0; PIECE.min((size - self.offset) as usize)];
            match self
                .file
                .read_exact_at(&mut piece, self.offset)
                .map_or(0, |()| consume(&piece, self.offset))
            {
                0 => break,
                understood => self.offset += understood,
            }
        }
    }
}
