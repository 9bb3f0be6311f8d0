//! Waits as a recording stores them. Time on a CPU is in the stream of samples.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::format::{Blocks, Columns, Encoding, Row};
use crate::profile::{Event, Profile, Sample, SegmentIds, StackId, ThreadId, Wait};

/// One long wait, or the short ones at one place that came soon after each other.
#[derive(Clone, Copy, Default)]
pub struct WaitRow {
    pub start: u64,
    pub length: u64,
    pub thread: ThreadId,
    pub stack: StackId,
    pub cpu: u32,
    pub wait: Wait,
}

impl WaitRow {
    fn shared_columns<R>(columns: &mut impl Columns<R>, row: impl Fn(&mut R) -> &mut Self) {
        columns.delta("start", |outer| &mut row(outer).start);
        columns.plain("length", |outer| &mut row(outer).length);
        columns.plain("thread", |outer| &mut row(outer).thread);
        columns.number("stack", Encoding::Rising, |outer| &mut row(outer).stack);
        columns.plain("cpu", |outer| &mut row(outer).cpu);
        columns.plain("cause", |outer| &mut row(outer).wait.cause);
        columns.plain("count", |outer| &mut row(outer).wait.count);
        columns.plain("longest", |outer| &mut row(outer).wait.longest);
    }

    /// A sample of `wait`, and one of `wall`.
    fn add_samples(
        &self,
        ids: &SegmentIds,
        events: [Option<u16>; 2],
        samples: &mut Vec<Sample>,
    ) -> Option<()> {
        let sample = Sample {
            time: ids.time(self.start),
            weight: self.length,
            thread: ids.thread(self.thread)?,
            stack: ids.stack(self.stack)?,
            cpu: self.cpu,
            event: events[0]?,
            wait: Some(Wait {
                cause: ids.cause(self.wait.cause)?,
                ..self.wait
            }),
        };
        samples.extend(
            events
                .into_iter()
                .flatten()
                .map(|event| Sample { event, ..sample }),
        );
        Some(())
    }
}

impl Row for WaitRow {
    const STREAM: &'static str = "waits";
    const STORED_SIZE: u64 = 12;

    fn columns(columns: &mut impl Columns<Self>) {
        Self::shared_columns(columns, |row| row);
    }
}

/// A wait that was going on at a flush, so that a file which ends before it does still has it. A
/// second row, in the same chunk as its [`WaitRow`], says that it is over.
#[derive(Clone, Copy, Default)]
pub struct OpenWait {
    /// It has no length yet, and its longest is how long it had lasted by its start in this
    /// segment.
    pub so_far: WaitRow,
    pub is_over: bool,
}

impl Row for OpenWait {
    const STREAM: &'static str = "open_waits";

    fn columns(columns: &mut impl Columns<Self>) {
        WaitRow::shared_columns(columns, |row| &mut row.so_far);
        columns.plain("over", |row| &mut row.is_over);
    }
}

fn events(profile: &Profile) -> [Option<u16>; 2] {
    [Event::WAIT, Event::WALL].map(|name| Event::find_measured(&profile.events, name))
}

pub fn read(
    blocks: &mut Blocks<'_>,
    ids: &SegmentIds,
    profile: &Profile,
    samples: &mut Vec<Sample>,
) -> Option<()> {
    let events = events(profile);
    blocks
        .take::<WaitRow>()?
        .iter()
        .try_for_each(|row| row.add_samples(ids, events, samples))
}

/// A wait that never ended lasts as long as its segment is known to have.
pub fn load_open_waits(profile: &mut Profile) -> Result<()> {
    let (events, mut open) = (events(profile), BTreeMap::new());
    profile.for_each_chunk(&[OpenWait::STREAM], |blocks, ids, progress| {
        for OpenWait {
            so_far: mut row,
            is_over,
        } in blocks.take()?
        {
            let (thread, mut samples) = (ids.thread(row.thread)?, Vec::new());
            if !is_over {
                row.length =
                    progress.map_or(0, |progress| progress.elapsed.saturating_sub(row.start));
                row.wait.longest = row.wait.longest.saturating_add(row.length);
                row.add_samples(ids, events, &mut samples)?;
            }
            open.insert(thread, samples);
        }
        Some(())
    })?;
    profile.derived_samples.extend(open.into_values().flatten());
    Ok(())
}
