//! Waits as a recording stores them. Time on a CPU is in the stream of samples.

use std::collections::BTreeMap;

use anyhow::Result;

use crate::format::{Blocks, Columns, Encoding, Row};
use crate::profile::{
    Blame, CauseId, Doing, Event, Profile, Sample, SampleBuffer, SegmentIds, StackId, ThreadId,
    Wait,
};

/// One long wait, or the short ones at one place that came soon after each other.
pub struct Waited {
    pub start: u64,
    pub length: u64,
    pub thread: ThreadId,
    pub stack: StackId,
    pub cpu: u32,
    pub wait: Wait,
}

#[derive(Clone, Copy, Default)]
pub struct WaitRow {
    start: u64,
    length: u64,
    thread: ThreadId,
    stack: StackId,
    cpu: u32,
    cause: CauseId,
    count: u32,
    longest: u64,
    /// How much later or earlier than `start` the longest wait began.
    later: u64,
    earlier: u64,
    by: Option<ThreadId>,
    is_inferred: bool,
    by_stack: Option<StackId>,
    by_cause: Option<CauseId>,
}

impl From<Waited> for WaitRow {
    fn from(
        Waited {
            start,
            length,
            thread,
            stack,
            cpu,
            wait,
        }: Waited,
    ) -> Self {
        let doing = wait.blame.and_then(|blame| blame.doing);
        Self {
            start,
            length,
            thread,
            stack,
            cpu,
            cause: wait.cause,
            count: wait.count,
            longest: wait.longest,
            later: wait.began.saturating_sub(start),
            earlier: start.saturating_sub(wait.began),
            by: wait.blame.map(|blame| blame.thread),
            is_inferred: wait.blame.is_some_and(|blame| blame.is_inferred),
            by_stack: doing.map(|doing| doing.stack),
            by_cause: doing.and_then(|doing| doing.cause),
        }
    }
}

/// `None` if there is an id, and it makes no sense.
fn if_any<T, U>(id: Option<T>, translate: impl FnOnce(T) -> Option<U>) -> Option<Option<U>> {
    id.map_or(Some(None), |id| translate(id).map(Some))
}

impl WaitRow {
    fn shared_columns<R>(columns: &mut impl Columns<R>, row: impl Fn(&mut R) -> &mut Self) {
        columns.delta("start", |outer| &mut row(outer).start);
        columns.plain("length", |outer| &mut row(outer).length);
        columns.plain("thread", |outer| &mut row(outer).thread);
        columns.number("stack", Encoding::Rising, |outer| &mut row(outer).stack);
        columns.plain("cpu", |outer| &mut row(outer).cpu);
        columns.plain("cause", |outer| &mut row(outer).cause);
        columns.plain("count", |outer| &mut row(outer).count);
        columns.plain("longest", |outer| &mut row(outer).longest);
        columns.plain("later", |outer| &mut row(outer).later);
        columns.plain("earlier", |outer| &mut row(outer).earlier);
        columns.plain("by", |outer| &mut row(outer).by);
        columns.plain("inferred", |outer| &mut row(outer).is_inferred);
        columns.plain("by_stack", |outer| &mut row(outer).by_stack);
        columns.plain("by_cause", |outer| &mut row(outer).by_cause);
    }

    /// A sample of `wait`, and one of `wall`.
    fn samples(&self, ids: &SegmentIds, Events { wait, wall }: Events) -> Option<[Sample; 2]> {
        let cause = if_any(self.by_cause, |id| ids.cause(id))?;
        let doing = if_any(self.by_stack, |id| ids.stack(id))?.map(|stack| Doing { stack, cause });
        let blame = if_any(self.by, |id| ids.thread(id))?.map(|thread| Blame {
            thread,
            is_inferred: self.is_inferred,
            doing,
        });
        let sample = Sample {
            time: ids.time(self.start),
            weight: self.length,
            thread: ids.thread(self.thread)?,
            stack: ids.stack(self.stack)?,
            cpu: self.cpu,
            event: wait?,
            wait: Some(Wait {
                cause: ids.cause(self.cause)?,
                count: self.count,
                longest: self.longest,
                began: ids.time(
                    self.start
                        .saturating_add(self.later)
                        .saturating_sub(self.earlier),
                ),
                blame,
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
    const STORED_SIZE: u64 = 18;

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

impl OpenWait {
    pub fn over(thread: ThreadId) -> Self {
        Self {
            so_far: WaitRow {
                thread,
                ..WaitRow::default()
            },
            is_over: true,
        }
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
                row.longest = row.longest.saturating_add(row.length);
                open.insert(thread, row.samples(ids, events)?);
            }
        }
        Some(())
    })?;
    profile.derived_samples.extend(open.into_values().flatten());
    Ok(())
}
