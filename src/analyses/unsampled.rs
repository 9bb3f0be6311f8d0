//! What an event's counter counted in a run, but no sample stands for.
//!
//! That is the end of each task's last period, the kernel where it may not be sampled, and lost
//! samples. Only its sum is known, so it has no time and belongs to no real thread.

use anyhow::Result;

use super::Kind;
use crate::collect::{Analysis, Context, Sampled, new_serial};
use crate::format::{Columns, Row};
use crate::profile::{
    Caveat, Event, Placeholder, Process, ProcessRow, Profile, Rate, StackId, Thread, ThreadId,
    ThreadRow, Unit,
};
use crate::records::{Input, Record};
use crate::sampler::Counted;
use crate::text::printable;
use crate::units::percent;

pub const KIND: Kind = Kind {
    start: |settings| {
        Some(Box::new(Sums {
            sampled: vec![0; settings.run.events.len()],
            thread: None,
        }))
    },
    streams: &[Remainder::STREAM],
    samples: None,
    load,
    is_local: true,
};

/// A remainder is shown as a row from this share of its run on, and from this many periods.
const LEAST_PERCENT: f64 = 5.0;
const LEAST_PERIODS: u64 = 10;

/// The pid and tid of the row.
const NO_TASK: i32 = -3;

#[derive(Clone, Copy, Default)]
pub struct Remainder {
    /// When its run ended.
    pub time: u64,
    pub event: u16,
    pub weight: u64,
    /// All that was counted in the run.
    pub counted: u64,
    /// Both are there if it is large enough to be shown.
    pub thread: Option<ThreadId>,
    pub stack: Option<StackId>,
}

impl Row for Remainder {
    const STREAM: &'static str = "unsampled";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("time", |row| &mut row.time);
        columns.plain("event", |row| &mut row.event);
        columns.plain("weight", |row| &mut row.weight);
        columns.plain("counted", |row| &mut row.counted);
        columns.plain("thread", |row| &mut row.thread);
        columns.plain("stack", |row| &mut row.stack);
    }
}

/// One for each run and event that the counters can speak for.
pub struct Remainders(pub Vec<Remainder>);

struct Sums {
    /// By event, in this run.
    sampled: Vec<u64>,
    /// The row's, in this segment.
    thread: Option<ThreadId>,
}

fn is_large(weight: u64, counted: u64, event: &Event) -> bool {
    let period = match event.rate {
        Rate::Period(period) => period,
        // That of a clock, and near enough that of cycles.
        Rate::Hertz(hertz) if event.unit == Unit::Nanoseconds || event.precision.is_some() => {
            1_000_000_000 / hertz.max(1)
        }
        Rate::Hertz(_) | Rate::Measured => 1,
    };
    percent(weight, counted) >= LEAST_PERCENT && weight / LEAST_PERIODS >= period
}

impl Sums {
    fn thread(&mut self, context: &mut Context) -> ThreadId {
        *self.thread.get_or_insert_with(|| {
            let name = || Placeholder::NotSampled.name().into();
            let process = context.segment.process(&ProcessRow {
                serial: new_serial(),
                process: Process {
                    pid: NO_TASK,
                    name: name(),
                },
            });
            context.segment.thread(ThreadRow {
                serial: new_serial(),
                thread: Thread {
                    process,
                    tid: NO_TASK,
                    name: name(),
                },
            })
        })
    }
}

impl Analysis for Sums {
    fn sampled(&mut self, sample: &Sampled, _: &mut Context) {
        if let Some(sum) = self.sampled.get_mut(usize::from(sample.event)) {
            *sum = sum.saturating_add(sample.weight);
        }
    }

    fn accept(&mut self, input: &Input<'_>, context: &mut Context) {
        let Record::Data(data) = &input.record else {
            return;
        };
        let Some(&totals) = data.0.downcast_ref::<Counted>() else {
            return;
        };
        let (index, counted) = (usize::from(totals.event), totals.counted);
        let (event, kept) = (
            context.settings.run.events[index].clone(),
            std::mem::take(&mut self.sampled[index]),
        );
        // The counters go on for a moment past a limit, and know nothing of `--process`.
        if context.output.is_full() {
            return;
        }
        if !context.settings.processes.is_empty() {
            let weight = counted.saturating_sub(totals.sampled);
            if is_large(weight, counted, &event) && !context.settings.run.kernel_refused {
                let text = format!(
                    "{:.0}% of the {} of all processes has no samples, and some of it may be that \
                     of --process; if tasks are short, raise -F",
                    percent(weight, counted),
                    printable(&event.name)
                );
                context.segment.push(Caveat(text.into()));
            }
            return;
        }
        let weight = counted.saturating_sub(kept);
        let is_shown = is_large(weight, counted, &event);
        let row = Remainder {
            time: context.segment.time(input.stamp.time),
            event: totals.event,
            weight,
            counted,
            thread: is_shown.then(|| self.thread(context)),
            stack: is_shown.then(|| context.placeholder(None, Placeholder::NotSampled)),
        };
        context.segment.push(row);
    }

    fn close_segment(&mut self, _: u64, _: &mut Context) {
        self.thread = None;
    }
}

fn load(profile: &mut Profile) -> Result<()> {
    let mut all = Vec::new();
    profile.for_each_chunk(&[Remainder::STREAM], |blocks, ids, _| {
        for row in blocks.take::<Remainder>()? {
            all.push(Remainder {
                time: ids.time(row.time),
                event: ids.event(row.event)?,
                weight: ids.weight(row.event, row.weight),
                counted: ids.weight(row.event, row.counted),
                thread: row
                    .thread
                    .map_or(Some(None), |id| ids.thread(id).map(Some))?,
                stack: row.stack.map_or(Some(None), |id| ids.stack(id).map(Some))?,
            });
        }
        Some(())
    })?;
    profile.insert(Remainders(all));
    Ok(())
}
