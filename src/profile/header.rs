//! The streams that say what a segment is: its header, and its status so far.

use super::{Count, Engine, Event, Imported, MOST_EVENTS, Progress, Rate, Run, StackMode, Unit};
use crate::format::{Blocks, Columns, Content, Row, Skipped};
use crate::text::Text;

pub const STATUS_STREAM: &str = StatusRow::STREAM;
pub const HEADER_STREAMS: [&str; 6] = [
    SegmentRow::STREAM,
    Label::STREAM,
    EventRow::STREAM,
    StatusRow::STREAM,
    Count::STREAM,
    Repeat::STREAM,
];

const HOST_LABEL: &str = "host";

#[derive(Clone, Debug, Default)]
pub struct SegmentHeader {
    pub run: Run,
    /// Random. With `number`, it tells this segment from every other.
    pub run_id: u64,
    /// Its position in the run.
    pub number: u32,
    /// When it was opened, since the run started.
    pub start: u64,
}

impl SegmentHeader {
    pub fn first_of(run: Run) -> Self {
        let run_id = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), run.started);
        Self {
            run,
            run_id,
            number: 0,
            start: 0,
        }
    }

    pub fn next(&self, start: u64) -> Self {
        Self {
            number: self.number + 1,
            start,
            ..self.clone()
        }
    }

    pub fn content(&self) -> Content {
        let mut content = Content::default();
        content.push(SegmentRow(self.clone()));
        content.push(Label {
            name: HOST_LABEL.into(),
            value: self.run.host.clone(),
        });
        content.extend(self.run.events.iter().map(EventRow::of));
        content
    }

    /// `None` if it makes no sense.
    pub fn read(blocks: &mut Blocks<'_>, skipped: &Skipped) -> Option<Self> {
        let SegmentRow(mut header) = blocks.take()?.pop()?;
        for Label { name, value } in blocks.take()? {
            if name == HOST_LABEL {
                header.run.host = value;
            } else {
                skipped.note(format!("the label `{name}`"));
            }
        }
        header.run.events = blocks.take()?.into_iter().map(EventRow::event).collect();
        (1..=MOST_EVENTS)
            .contains(&header.run.events.len())
            .then_some(header)
    }
}

#[derive(Clone, Default)]
struct SegmentRow(SegmentHeader);

impl Row for SegmentRow {
    const STREAM: &'static str = "segment";

    fn columns(columns: &mut impl Columns<Self>) {
        let engines = &[(Engine::Perf, "perf"), (Engine::Timer, "timer")];
        let modes = &[
            (StackMode::Dwarf, "dwarf"),
            (StackMode::FramePointers, "fp"),
            (StackMode::None, "none"),
        ];
        columns.plain("run", |row| &mut row.0.run_id);
        columns.plain("number", |row| &mut row.0.number);
        columns.plain("start", |row| &mut row.0.start);
        columns.plain("epoch", |row| &mut row.0.run.started);
        columns.text("recorder", |row| &mut row.0.run.recorder);
        columns.text("target", |row| &mut row.0.run.target);
        columns.text("kernel", |row| &mut row.0.run.kernel);
        columns.word("engine", engines, |row| &mut row.0.run.engine);
        columns.word("stacks", modes, |row| &mut row.0.run.stacks);
        columns.plain("no_kernel", |row| &mut row.0.run.kernel_refused);
        columns.plain("per_task", |row| &mut row.0.run.follows_tasks);
    }
}

#[derive(Clone, Default)]
struct Label {
    name: String,
    value: Text,
}

impl Row for Label {
    const STREAM: &'static str = "labels";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.text("name", |row| &mut row.name);
        columns.text("value", |row| &mut row.value);
    }
}

#[derive(Clone, Default)]
struct EventRow {
    name: String,
    unit: Unit,
    hertz: u64,
    period: u64,
    is_measured: bool,
    precision: Option<u8>,
}

impl EventRow {
    fn of(event: &Event) -> Self {
        let row = Self {
            name: event.name.clone(),
            unit: event.unit,
            precision: event.precision,
            ..Self::default()
        };
        match event.rate {
            Rate::Hertz(hertz) => Self { hertz, ..row },
            Rate::Period(period) => Self { period, ..row },
            Rate::Measured => Self {
                is_measured: true,
                ..row
            },
        }
    }

    fn event(self) -> Event {
        let rate = match self {
            Self {
                is_measured: true, ..
            } => Rate::Measured,
            Self {
                hertz: 0, period, ..
            } => Rate::Period(period),
            Self { hertz, .. } => Rate::Hertz(hertz),
        };
        Event {
            name: self.name,
            unit: self.unit,
            rate,
            precision: self.precision,
        }
    }
}

impl Row for EventRow {
    const STREAM: &'static str = "events";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.text("name", |row| &mut row.name);
        columns.word(
            "unit",
            &[(Unit::Nanoseconds, "ns"), (Unit::Count, "count")],
            |row| &mut row.unit,
        );
        columns.plain("hertz", |row| &mut row.hertz);
        columns.plain("period", |row| &mut row.period);
        columns.plain("measured", |row| &mut row.is_measured);
        columns.plain("precision", |row| &mut row.precision);
    }
}

#[derive(Clone, Default)]
struct StatusRow {
    progress: Progress,
    /// Only for an import.
    is_whole: Option<bool>,
    skipped: String,
}

impl Row for StatusRow {
    const STREAM: &'static str = "status";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("start", |row| &mut row.progress.start);
        columns.plain("end", |row| &mut row.progress.elapsed);
        columns.plain("lost", |row| &mut row.progress.lost);
        columns.plain("lost_tasks", |row| &mut row.progress.lost_task_records);
        columns.plain("throttled", |row| &mut row.progress.throttled);
        columns.plain("finished", |row| &mut row.progress.finished);
        columns.plain("paused", |row| &mut row.progress.paused);
        columns.plain("user", |row| &mut row.progress.usage.user_time);
        columns.plain("kernel", |row| &mut row.progress.usage.kernel_time);
        columns.plain("minor", |row| &mut row.progress.usage.minor_faults);
        columns.plain("major", |row| &mut row.progress.usage.major_faults);
        columns.plain("switches", |row| &mut row.progress.usage.switches);
        columns.plain("import_whole", |row| &mut row.is_whole);
        columns.text("import_skipped", |row| &mut row.skipped);
    }
}

impl Row for Count {
    const STREAM: &'static str = "totals";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("value", |row| &mut row.value);
        columns.plain("wanted", |row| &mut row.wanted);
        columns.plain("running", |row| &mut row.running);
        columns.plain("skipped", |row| &mut row.skipped);
    }
}

/// When a run of `--repeat` began.
#[derive(Clone, Default)]
struct Repeat(u64);

impl Row for Repeat {
    const STREAM: &'static str = "repeats";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("start", |row| &mut row.0);
    }
}

pub fn write_progress(mut progress: Progress, content: &mut Content) {
    content.extend(std::mem::take(&mut progress.counts));
    content.extend(progress.later_runs.drain(..).map(Repeat));
    let imported = progress.imported.take();
    let is_whole = imported.as_ref().map(|imported| imported.is_whole);
    content.push(StatusRow {
        progress,
        is_whole,
        skipped: imported.unwrap_or_default().skipped.join("\0"),
    });
}

/// `None` if it makes no sense.
pub fn read_progress(blocks: &mut Blocks<'_>) -> Option<Progress> {
    let StatusRow {
        progress,
        is_whole,
        skipped,
    } = blocks.take()?.pop()?;
    let skipped = skipped.split_terminator('\0').map(str::to_owned).collect();
    Some(Progress {
        counts: blocks.take()?,
        later_runs: blocks
            .take()?
            .into_iter()
            .map(|Repeat(start)| start)
            .collect(),
        imported: is_whole.map(|is_whole| Imported { is_whole, skipped }),
        ..progress
    })
}
