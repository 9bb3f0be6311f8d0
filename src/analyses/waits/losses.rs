//! The context switches that were lost, and the time for which no thread's state is known.

use anyhow::Result;

use crate::format::{Columns, Row};
use crate::profile::Profile;

/// Rows add up.
#[derive(Clone, Copy, Default)]
pub struct LostSwitches {
    pub count: u64,
    /// Nanoseconds of the run.
    pub gap: u64,
}

impl Row for LostSwitches {
    const STREAM: &'static str = "lost_switches";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("count", |row| &mut row.count);
        columns.plain("length", |row| &mut row.gap);
    }
}

pub fn load(profile: &mut Profile) -> Result<()> {
    let mut sum = LostSwitches::default();
    profile.for_each_chunk(&[LostSwitches::STREAM], |blocks, _, _| {
        for LostSwitches { count, gap } in blocks.take()? {
            sum.count = sum.count.saturating_add(count);
            sum.gap = sum.gap.saturating_add(gap);
        }
        Some(())
    })?;
    profile.insert(sum);
    Ok(())
}
