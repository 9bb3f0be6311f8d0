//! A marker, as a program writes it to its ring. `docs/markers.md` describes the bytes.

use serde::{Deserialize, Serialize};

use crate::cursor::Cursor;
use crate::text::Text;

pub const MARKER_HEADER: usize = 24;
const LONGEST_TEXT: u16 = 255;

/// The order is that of their numbers, from 1, in a ring and in a recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum MarkKind {
    Begin,
    End,
    RequestBegin,
    RequestEnd,
    Field,
    Fail,
    Section,
    Point,
    Wait,
    /// Markers were dropped. Its number has how many spans they ended in the upper half, and began in the lower.
    Gap,
    /// It only shows what a marker costs.
    Nothing,
    /// From here on, the number is the id of a span that isn't tied to a thread. This has its parent's as the second text.
    Open,
    Enter,
    Exit,
    Close,
    /// The span is a request, with this id.
    Identify,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Marker {
    pub kind: MarkKind,
    pub number: u64,
    pub texts: [Text; 2],
}

impl Marker {
    /// Whatever was open on the thread has ended unseen.
    pub fn total_gap() -> Self {
        Self { kind: MarkKind::Gap, number: u64::from(u32::MAX) << 32, texts: Default::default() }
    }

    /// A record's time and size, or `None` for garbage.
    pub fn frame(header: &[u8; MARKER_HEADER]) -> Option<(u64, usize)> {
        let mut fields = Cursor(header);
        let (time, kind, first, second) = (fields.u64()?, fields.u16()?, fields.u16()?, fields.u16()?);
        let is_sound = (1..256).contains(&kind) && first.max(second) <= LONGEST_TEXT;
        is_sound.then(|| (time, (MARKER_HEADER + usize::from(first + second)).next_multiple_of(8)))
    }

    /// `None` for a kind that a later version added.
    pub fn parse(record: &[u8]) -> Option<Self> {
        use MarkKind::*;
        let kinds = [
            Begin,
            End,
            RequestBegin,
            RequestEnd,
            Field,
            Fail,
            Section,
            Point,
            Wait,
            Gap,
            Nothing,
            Open,
            Enter,
            Exit,
            Close,
            Identify,
        ];
        let mut fields = Cursor::at(record, 8)?;
        let (kind, first, second, _unused, number) =
            (fields.u16()?, fields.u16()?, fields.u16()?, fields.u16()?, fields.u64()?);
        let texts = [fields.take(first.into())?.into(), fields.take(second.into())?.into()];
        Some(Self { kind: *kinds.get(usize::from(kind).checked_sub(1)?)?, number, texts })
    }
}
