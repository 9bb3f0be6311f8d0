//! Reads a profile's markers, and what is known of them as a whole.

use anyhow::Result;
use indexmap::IndexSet;

use super::streams::{self, MarkCost, MarkLoss, MarkRow, MarkText};
use crate::format::Row;
use crate::profile::{Profile, ThreadId};
use crate::records::MarkKind;
use crate::text::Text;

#[derive(Default)]
pub struct MarkFacts {
    pub count: u64,
    pub dropped: u64,
    pub problems: IndexSet<Text>,
    /// The nanoseconds that one marker takes.
    pub cost: Option<u64>,
}

impl MarkFacts {
    pub fn of(profile: &Profile) -> &Self {
        profile.get()
    }
}

pub fn load(profile: &mut Profile) -> Result<()> {
    let (mut facts, mut costs) = (MarkFacts::default(), Vec::new());
    profile.for_each_chunk(&streams::ALL, |blocks, _, _| {
        facts.count += blocks
            .take::<MarkRow>()?
            .iter()
            .filter(|row| row.kind != MarkKind::Gap)
            .count() as u64;
        costs.extend(
            blocks
                .take()?
                .into_iter()
                .map(|MarkCost(cost)| u64::from(cost)),
        );
        for MarkLoss { dropped, problem } in blocks.take()? {
            facts.dropped = facts.dropped.saturating_add(dropped);
            facts.problems.extend(problem);
        }
        Some(())
    })?;
    costs.sort_unstable();
    profile.insert(MarkFacts {
        cost: costs.get(costs.len() / 2).copied(),
        ..facts
    });
    Ok(())
}

#[derive(Clone, Copy)]
pub struct Mark<'a> {
    pub time: u64,
    pub thread: ThreadId,
    pub kind: MarkKind,
    pub number: u64,
    pub texts: [&'a Text; 2],
}

/// In time order within each recording.
pub fn for_each_mark(profile: &Profile, mut visit: impl FnMut(Mark<'_>)) -> Result<()> {
    profile.for_each_chunk(&[MarkRow::STREAM], |blocks, ids, _| {
        let all = blocks.take::<MarkText>()?;
        let text = |position: u32| all.get(position as usize).map(|MarkText(text)| text);
        for MarkRow {
            time,
            thread,
            kind,
            number,
            texts: [first, second],
        } in blocks.take()?
        {
            let texts = [text(first)?, text(second)?];
            visit(Mark {
                time: ids.time(time),
                thread: ids.thread(thread)?,
                kind,
                number,
                texts,
            });
        }
        Some(())
    })
}
