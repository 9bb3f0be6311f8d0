//! What a reader of a report should also know.

use crate::units::percent;

#[derive(Clone, Debug, PartialEq)]
pub enum Advice {
    /// The figures may mislead.
    Warning(String),
    Note(String),
}

impl Advice {
    pub fn text(&self) -> &str {
        let (Self::Warning(text) | Self::Note(text)) = self;
        text
    }

    /// Something that affects under 1% of the samples is worth knowing, but not worrying about.
    pub(super) fn sized(part: u64, whole: u64, text: String) -> Self {
        if percent(part, whole) < 1.0 {
            Self::Note(text)
        } else {
            Self::Warning(text)
        }
    }
}
