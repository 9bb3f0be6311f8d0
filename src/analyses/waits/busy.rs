//! Which threads were running or ready to, at the ticks of one grid.
//!
//! Waits are stored in sums, which can't say whether two threads ran together or in turns. Looking
//! at all of them at the same instants can, and costs nothing more however often they switch.

use std::ops::Range;

use anyhow::Result;

use crate::collect::Segment;
use crate::format::{Columns, Row};
use crate::profile::{Profile, ThreadId};

/// The nanoseconds between two ticks: out of step with the samples, and with round numbers.
pub const TICK: u64 = 983_000;

#[derive(Clone, Copy, Default)]
pub struct BusyRow {
    /// `None` says that the threads' states are known at these ticks.
    thread: Option<ThreadId>,
    first: u64,
    count: u64,
}

impl Row for BusyRow {
    const STREAM: &'static str = "busy";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("thread", |row| &mut row.thread);
        columns.delta("first", |row| &mut row.first);
        columns.plain("count", |row| &mut row.count);
    }
}

/// Gathers ticks that follow each other into one row.
#[derive(Default)]
pub struct BusyRun(BusyRow);

impl BusyRun {
    /// `stretch` is on the records' clock.
    pub fn add(&mut self, thread: Option<ThreadId>, stretch: Range<u64>, segment: &mut Segment) {
        let [first, end] =
            [stretch.start, stretch.end].map(|time| segment.since_start(time).div_ceil(TICK));
        if first >= end {
            return;
        }
        if self.0.thread != thread || self.0.first + self.0.count != first {
            self.write(segment);
            self.0 = BusyRow {
                thread,
                first,
                count: 0,
            };
        }
        self.0.count += end - first;
    }

    pub fn write(&mut self, segment: &mut Segment) {
        let row = std::mem::take(&mut self.0);
        if row.count > 0 {
            segment.push(row);
        }
    }
}

/// Visits each stretch in which a thread was busy, or with `None` in which all were watched. A tick
/// stands for the time around it. Times count from the profile's start.
pub fn for_each_busy(
    profile: &Profile,
    mut visit: impl FnMut(Option<ThreadId>, Range<u64>),
) -> Result<()> {
    profile.for_each_chunk(&[BusyRow::STREAM], |blocks, ids, _| {
        for BusyRow {
            thread,
            first,
            count,
        } in blocks.take()?
        {
            let time = |tick: u64| ids.time(tick.saturating_mul(TICK).saturating_sub(TICK / 2));
            visit(
                thread.map_or(Some(None), |id| ids.thread(id).map(Some))?,
                time(first)..time(first.saturating_add(count)),
            );
        }
        Some(())
    })
}
