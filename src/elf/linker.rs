//! Which linker made an image, as far as it says so.

use super::Image;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Linker {
    /// GNU ld leaves no sign.
    Unknown,
    Gold,
    Lld,
    Mold,
    Wild,
}

impl Image {
    pub fn linker(&self) -> Linker {
        let comment = self.section(".comment").unwrap_or_default();
        let says = |word: &[u8]| comment.windows(word.len()).any(|it| it == word);
        match () {
            () if self.has_section(".note.gnu.gold-version") => Linker::Gold,
            () if says(b"mold ") => Linker::Mold,
            () if says(b"LLD ") => Linker::Lld,
            () if says(b"Linker: Wild") => Linker::Wild,
            () => Linker::Unknown,
        }
    }
}
