//! Counted calls as a recording stores them.

use crate::format::{Columns, Row};
use crate::instrument::{Level, Obstacle};
use crate::profile::{FrameId, ModuleId, ProcessId};

pub const ALL: [&str; 6] = [
    Edge::STREAM,
    CountedProcess::STREAM,
    CountedModule::STREAM,
    CountedFunction::STREAM,
    SkippedFunction::STREAM,
    CallLoss::STREAM,
];

/// The calls since the last reading of a table.
#[derive(Clone, Copy, Debug, Default)]
pub struct Edge {
    /// That of the reading.
    pub time: u64,
    pub process: ProcessId,
    /// Inside the call or the jump.
    pub caller: FrameId,
    /// The function's entry.
    pub callee: FrameId,
    /// `None` when it can't be told.
    pub is_tail: Option<bool>,
    pub count: u64,
}

impl Row for Edge {
    const STREAM: &'static str = "calls";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("time", |row| &mut row.time);
        columns.plain("process", |row| &mut row.process);
        columns.delta("caller", |row| &mut row.caller);
        columns.plain("callee", |row| &mut row.callee);
        columns.plain("tail", |row| &mut row.is_tail);
        columns.plain("count", |row| &mut row.count);
    }
}

/// Whether or not it calls anything.
#[derive(Clone, Default)]
pub struct CountedProcess(pub ProcessId);

impl Row for CountedProcess {
    const STREAM: &'static str = "counted_processes";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("process", |row| &mut row.0);
    }
}

/// The two streams of functions have its entries in the same chunk, in the order of these rows.
#[derive(Clone, Default)]
pub struct CountedModule {
    pub module: ModuleId,
    pub level: Level,
    pub counted: u32,
    pub skipped: u32,
}

impl Row for CountedModule {
    const STREAM: &'static str = "counted_modules";

    fn columns(columns: &mut impl Columns<Self>) {
        let levels = &[
            (Level::AllFunctions, "all"),
            (Level::Exports, "exports"),
            (Level::Minimal, "minimal"),
        ];
        columns.plain("module", |row| &mut row.module);
        columns.word("level", levels, |row| &mut row.level);
        columns.plain("counted", |row| &mut row.counted);
        columns.plain("skipped", |row| &mut row.skipped);
    }
}

/// Its address. Most are never called, so they have no frames and no names.
#[derive(Clone, Default)]
pub struct CountedFunction(pub u64);

impl Row for CountedFunction {
    const STREAM: &'static str = "counted";
    const STORED_SIZE: u64 = 2;

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("address", |row| &mut row.0);
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct SkippedFunction {
    pub frame: FrameId,
    pub obstacle: Obstacle,
}

impl Row for SkippedFunction {
    const STREAM: &'static str = "uncounted";

    fn columns(columns: &mut impl Columns<Self>) {
        let reasons = &[
            (Obstacle::TooShort, "short"),
            (Obstacle::JumpedInto, "jumped_into"),
            (Obstacle::Unmovable, "unmovable"),
        ];
        columns.delta("frame", |row| &mut row.frame);
        columns.word("reason", reasons, |row| &mut row.obstacle);
    }
}

#[derive(Clone, Default)]
pub struct CallLoss {
    /// The calls that found their table full.
    pub missed: u64,
    pub problem: Option<String>,
}

impl Row for CallLoss {
    const STREAM: &'static str = "call_losses";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("lost", |row| &mut row.missed);
        columns.text("problem", |row| &mut row.problem);
    }
}
