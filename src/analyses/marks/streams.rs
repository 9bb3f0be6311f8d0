//! Markers as a recording stores them: in time order and unpaired, so that a file can end anywhere.

use crate::format::{Columns, Encoding, Row};
use crate::profile::ThreadId;
use crate::records::MarkKind;
use crate::text::Text;

pub const ALL: [&str; 4] = [
    MarkRow::STREAM,
    MarkText::STREAM,
    MarkCost::STREAM,
    MarkLoss::STREAM,
];

#[derive(Clone)]
pub struct MarkRow {
    pub time: u64,
    pub thread: ThreadId,
    pub kind: MarkKind,
    pub number: u64,
    /// Positions among the [`MarkText`]s of the same chunk.
    pub texts: [u32; 2],
}

impl Default for MarkRow {
    fn default() -> Self {
        Self {
            time: 0,
            thread: ThreadId(0),
            kind: MarkKind::Nothing,
            number: 0,
            texts: [0; 2],
        }
    }
}

impl Row for MarkRow {
    const STREAM: &'static str = "markers";
    const STORED_SIZE: u64 = 4;

    fn columns(columns: &mut impl Columns<Self>) {
        let kinds = &[
            (MarkKind::Begin, "begin"),
            (MarkKind::End, "end"),
            (MarkKind::RequestBegin, "request"),
            (MarkKind::RequestEnd, "request_end"),
            (MarkKind::Field, "field"),
            (MarkKind::Fail, "fail"),
            (MarkKind::Section, "section"),
            (MarkKind::Point, "point"),
            (MarkKind::Wait, "wait"),
            (MarkKind::Gap, "gap"),
            (MarkKind::Nothing, "nothing"),
            (MarkKind::Open, "open"),
            (MarkKind::Enter, "enter"),
            (MarkKind::Exit, "exit"),
            (MarkKind::Close, "close"),
            (MarkKind::Identify, "identify"),
        ];
        columns.delta("time", |row| &mut row.time);
        columns.plain("thread", |row| &mut row.thread);
        columns.word("kind", kinds, |row| &mut row.kind);
        columns.plain("number", |row| &mut row.number);
        columns.number("first", Encoding::Rising, |row| &mut row.texts[0]);
        columns.number("second", Encoding::Rising, |row| &mut row.texts[1]);
    }
}

#[derive(Clone, Default)]
pub struct MarkText(pub Text);

impl Row for MarkText {
    const STREAM: &'static str = "marker_texts";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.text("text", |row| &mut row.0);
    }
}

/// The nanoseconds between two markers that did nothing else.
#[derive(Clone, Default)]
pub struct MarkCost(pub u32);

impl Row for MarkCost {
    const STREAM: &'static str = "marker_costs";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("time", |row| &mut row.0);
    }
}

#[derive(Clone, Default)]
pub struct MarkLoss {
    pub dropped: u64,
    pub problem: Option<Text>,
}

impl Row for MarkLoss {
    const STREAM: &'static str = "marker_losses";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("lost", |row| &mut row.dropped);
        columns.text("problem", |row| &mut row.problem);
    }
}
