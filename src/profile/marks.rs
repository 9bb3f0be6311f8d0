//! Markers as a recording stores them: in time order and unpaired, so that a file can end anywhere.

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use super::ThreadId;
use crate::records::{MarkKind, Marker};
use crate::text::Text;

/// The content of one chunk.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Marks {
    pub dropped: u64,
    /// Nanoseconds between markers that did nothing else.
    pub costs: Vec<u32>,
    pub problems: Vec<Text>,
    texts: IndexSet<Text, FxBuildHasher>,
    /// Each less the one before it.
    times: Vec<i64>,
    threads: Vec<ThreadId>,
    /// Each one less than its number in a ring.
    kinds: Vec<u8>,
    numbers: Vec<u64>,
    /// Positions in `texts`.
    firsts: Vec<u32>,
    seconds: Vec<u32>,
    #[serde(skip)]
    last_time: u64,
    #[serde(skip)]
    size: usize,
}

#[derive(Clone, Copy)]
pub struct Mark<'a> {
    pub time: u64,
    pub thread: ThreadId,
    pub kind: MarkKind,
    pub number: u64,
    pub texts: [&'a Text; 2],
}

impl Marks {
    pub fn push(&mut self, time: u64, thread: ThreadId, Marker { kind, number, texts }: Marker) {
        self.size += 32 + texts[0].bytes().len() + texts[1].bytes().len();
        let [first, second] = texts.map(|text| self.texts.insert_full(text).0 as u32);
        self.times.push(time.wrapping_sub(std::mem::replace(&mut self.last_time, time)) as i64);
        self.threads.push(thread);
        self.kinds.push(kind as u8 - 1);
        self.numbers.push(number);
        self.firsts.push(first);
        self.seconds.push(second);
    }

    /// About the memory that it takes.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_empty(&self) -> bool {
        self.times.len() + self.costs.len() + self.problems.len() == 0 && self.dropped == 0
    }

    /// `None` stands for one that refers to nothing.
    pub(super) fn iter(&self) -> impl Iterator<Item = Option<Mark<'_>>> {
        super::columns::sums(self.times.clone()).enumerate().map(|(at, time)| {
            let text = |column: &[u32]| self.texts.get_index(*column.get(at)? as usize);
            let texts = [text(&self.firsts)?, text(&self.seconds)?];
            Some(Mark {
                time,
                thread: *self.threads.get(at)?,
                kind: MarkKind::from_number(u16::from(*self.kinds.get(at)?) + 1)?,
                number: *self.numbers.get(at)?,
                texts,
            })
        })
    }
}

/// What is known of a profile's markers without reading them.
#[derive(Default)]
pub struct MarkFacts {
    pub count: u64,
    pub dropped: u64,
    pub problems: Vec<Text>,
    costs: Vec<u32>,
}

impl MarkFacts {
    pub(super) fn add(&mut self, marks: Marks) {
        self.count += marks.kinds.iter().filter(|&&kind| kind != MarkKind::Gap as u8 - 1).count() as u64;
        self.dropped = self.dropped.saturating_add(marks.dropped);
        self.problems.extend(marks.problems);
        self.costs.extend(marks.costs);
    }

    /// The nanoseconds that one marker takes.
    pub fn cost(&self) -> Option<u64> {
        let mut costs = self.costs.clone();
        costs.sort_unstable();
        costs.get(costs.len() / 2).map(|&cost| cost.into())
    }
}
