//! Gives each marker its thread.

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::streams::{MarkCost, MarkLoss, MarkRow, MarkText};
use crate::collect::{Analysis, Context, Segment, Settings};
use crate::records::{Input, MarkKind, Marker, Record, Stamp};
use crate::text::Text;

/// The measurements of a marker's cost that are kept from one chunk.
const MOST_COSTS: usize = 256;

pub fn start(_: &Settings) -> Option<Box<dyn Analysis>> {
    Some(Box::<Marking>::default())
}

#[derive(Default)]
struct Marking {
    /// By pid and tid: the threads that have marked. With the time of their last marker, if that
    /// only shows the cost.
    threads: FxHashMap<(i32, i32), Option<u64>>,
    chunk: ChunkState,
    /// Every segment repeats them.
    problems: IndexSet<Text>,
}

#[derive(Default)]
struct ChunkState {
    number: u64,
    texts: IndexSet<Text, FxBuildHasher>,
    costs: usize,
}

impl ChunkState {
    fn position(&mut self, text: &Text, segment: &mut Segment) -> u32 {
        self.texts.get_index_of(text).unwrap_or_else(|| {
            segment.push_with_text(MarkText(text.clone()), text.bytes().len());
            self.texts.insert_full(text.clone()).0
        }) as u32
    }
}

impl Marking {
    /// A program can write any pid and any time, and shares its memory with forks that we may not
    /// be following.
    fn mark(&mut self, stamp: Stamp, marker: &Marker, context: &mut Context) {
        if !context.tasks.has_thread(stamp.pid, stamp.tid)
            || context.output.is_full()
            || stamp.time < context.settings.origin
        {
            return;
        }
        let Some(thread) = context.thread(stamp) else {
            return;
        };
        let (
            segment,
            &Marker {
                kind,
                number,
                ref texts,
            },
        ) = (&mut context.segment, marker);
        if self.chunk.number != segment.chunk_number() {
            self.chunk = ChunkState {
                number: segment.chunk_number(),
                ..ChunkState::default()
            };
        }
        let is_trial = kind == MarkKind::Nothing;
        let last_trial = self
            .threads
            .insert((stamp.pid, stamp.tid), is_trial.then_some(stamp.time))
            .flatten();
        if !is_trial {
            let (time, texts) = (
                segment.time(stamp.time),
                texts
                    .each_ref()
                    .map(|text| self.chunk.position(text, segment)),
            );
            segment.push(MarkRow {
                time,
                thread,
                kind,
                number,
                texts,
            });
        } else if let Some(before) = last_trial.filter(|_| self.chunk.costs < MOST_COSTS) {
            self.chunk.costs += 1;
            segment.push(MarkCost(
                stamp
                    .time
                    .saturating_sub(before)
                    .try_into()
                    .unwrap_or(u32::MAX),
            ));
        }
    }
}

impl Analysis for Marking {
    fn accept(&mut self, input: &Input<'_>, context: &mut Context) {
        match input.record {
            Record::Marker(ref marker) => self.mark(input.stamp, marker, context),
            Record::LostMarkers(dropped @ 1..) => context.segment.push(MarkLoss {
                dropped,
                problem: None,
            }),
            Record::MarkerProblem(ref text) if self.problems.insert(text.clone()) => {
                context.segment.push(MarkLoss {
                    dropped: 0,
                    problem: Some(text.clone()),
                });
            }
            _ => {}
        }
    }

    /// Ends what the thread leaves open.
    fn thread_ends(&mut self, stamp: Stamp, _: bool, context: &mut Context) {
        if self.threads.contains_key(&(stamp.pid, stamp.tid)) {
            self.mark(stamp, &Marker::total_gap(), context);
            self.threads.remove(&(stamp.pid, stamp.tid));
        }
    }

    fn flush(&mut self, _: u64, context: &mut Context) {
        self.threads
            .retain(|&(pid, tid), _| context.tasks.has_thread(pid, tid));
    }

    fn open_segment(&mut self, _: &Segment, context: &mut Context) {
        self.problems.iter().for_each(|text| {
            context.segment.push(MarkLoss {
                dropped: 0,
                problem: Some(text.clone()),
            })
        });
    }
}
