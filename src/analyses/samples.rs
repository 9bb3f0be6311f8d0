//! The samples of a clock or a counter.

use super::Kind;
use crate::collect::{Analysis, Context, Sampled};
use crate::format::{Blocks, Columns, Encoding, Row};
use crate::profile::{Profile, Sample, SampleBuffer, SampleStream, SegmentIds, StackId, ThreadId};

pub const KIND: Kind = Kind {
    start: |_| Some(Box::new(Samples)),
    streams: &[SampleRow::STREAM],
    samples: Some(SampleStream {
        name: SampleRow::STREAM,
        read,
    }),
    load: |_| Ok(()),
    is_local: true,
};

#[derive(Clone, Copy, Default)]
pub struct SampleRow {
    pub time: u64,
    pub weight: u64,
    pub thread: ThreadId,
    pub stack: StackId,
    pub cpu: u32,
    pub event: u16,
}

impl Row for SampleRow {
    const STREAM: &'static str = "samples";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("time", |row| &mut row.time);
        columns.delta("weight", |row| &mut row.weight);
        columns.plain("thread", |row| &mut row.thread);
        columns.number("stack", Encoding::Rising, |row| &mut row.stack);
        columns.plain("cpu", |row| &mut row.cpu);
        columns.plain("event", |row| &mut row.event);
    }
}

struct Samples;

impl Analysis for Samples {
    fn sampled(
        &mut self,
        &Sampled {
            stamp,
            thread,
            stack,
            event,
            weight,
        }: &Sampled,
        context: &mut Context,
    ) {
        let time = context.segment.time(stamp.time);
        context.segment.push(SampleRow {
            time,
            weight,
            thread,
            stack,
            cpu: stamp.cpu,
            event,
        });
    }
}

fn read(
    blocks: &mut Blocks<'_>,
    ids: &SegmentIds,
    _: &Profile,
    samples: &mut SampleBuffer<'_>,
) -> Option<()> {
    for SampleRow {
        time,
        weight,
        thread,
        stack,
        cpu,
        event,
    } in blocks.take()?
    {
        samples.push(Sample {
            time: ids.time(time),
            weight: ids.weight(event, weight),
            thread: ids.thread(thread)?,
            stack: ids.stack(stack)?,
            cpu,
            event: ids.event(event)?,
            wait: None,
        });
    }
    Some(())
}
