//! A marker, as a program writes it to its ring. `docs/markers.md` describes the bytes.

pub use sampler_markers::layout::Kind as MarkKind;
use sampler_markers::layout::{LONGEST_TEXT, RecordHeader, gap_number};

use crate::cursor::Cursor;
use crate::text::Text;

#[derive(Clone, Debug, PartialEq)]
pub struct Marker {
    pub kind: MarkKind,
    pub number: u64,
    pub texts: [Text; 2],
}

impl Marker {
    /// Whatever was open on the thread has ended unseen.
    pub fn total_gap() -> Self {
        Self {
            kind: MarkKind::Gap,
            number: gap_number(u32::MAX.into(), 0),
            texts: Default::default(),
        }
    }

    /// False for garbage. A kind that a later version added is plausible.
    pub fn is_plausible(header: &RecordHeader) -> bool {
        (1..256).contains(&header.kind)
            && usize::from(header.first_length.max(header.second_length)) <= LONGEST_TEXT
    }

    /// From a record's header and the bytes after it. `None` for a kind that a later version added.
    pub fn parse(header: &RecordHeader, rest: &[u8]) -> Option<Self> {
        let mut rest = Cursor(rest);
        let texts = [
            rest.take(header.first_length.into())?.into(),
            rest.take(header.second_length.into())?.into(),
        ];
        Some(Self {
            kind: MarkKind::from_number(header.kind)?,
            number: header.number,
            texts,
        })
    }
}
