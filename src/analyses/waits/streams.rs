//! Waits as a recording stores them. Time on a CPU is in the stream of samples.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::format::{Blocks, Columns, Encoding, Row};
use crate::profile::{Event, Profile, Sample, SampleBuffer, SegmentIds, StackId, ThreadId, Wait};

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
    fn samples(&self, ids: &SegmentIds, Events { wait, wall }: Events) -> Option<[Sample; 2]> {
        let sample = Sample {
            time: ids.time(self.start),
            weight: self.length,
            thread: ids.thread(self.thread)?,
            stack: ids.stack(self.stack)?,
            cpu: self.cpu,
            event: wait?,
            wait: Some(Wait {
                cause: ids.cause(self.wait.cause)?,
                ..self.wait
            }),
        };
        Some([
            sample,
            Sample {
                event: wall?,
                ..sample
            },
        ])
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

#[derive(Clone, Copy)]
struct Events {
    wait: Option<u16>,
    wall: Option<u16>,
}

fn events(profile: &Profile) -> Events {
    let find = |name| Event::find_measured(&profile.events, name);
    Events {
        wait: find(Event::WAIT),
        wall: find(Event::WALL),
    }
}

pub fn read(
    blocks: &mut Blocks<'_>,
    ids: &SegmentIds,
    profile: &Profile,
    samples: &mut SampleBuffer<'_>,
) -> Option<()> {
    let events = events(profile);
    for row in blocks.take::<WaitRow>()? {
        row.samples(ids, events)?
            .into_iter()
            .for_each(|sample| samples.push(sample));
    }
    Some(())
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
            let thread = ids.thread(row.thread)?;
            if is_over {
                open.remove(&thread);
            } else {
                row.length =
                    progress.map_or(0, |progress| progress.elapsed.saturating_sub(row.start));
                row.wait.longest = row.wait.longest.saturating_add(row.length);
                open.insert(thread, row.samples(ids, events)?);
            }
        }
        Some(())
    })?;
    profile.derived_samples.extend(open.into_values().flatten());
    Ok(())
}
