//! Packs the stacks and every sample into columns of variable-length numbers, so that the page can
//! apply any filter.

use anyhow::{Result, bail};
use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Serialize;

use super::spans::Spans;
use super::stalls::{self, Stall};
use crate::machine::UNKNOWN_CPU;
use crate::profile::{Event, Sample};
use crate::query::{Item, Selection};
use crate::units::show_count;

/// A browser needs about 50 bytes for each.
const MOST_SAMPLES: u64 = 20_000_000;

pub struct Packed {
    /// What the nodes of the stack tree refer to.
    pub items: IndexSet<Item, FxBuildHasher>,
    pub nodes: usize,
    pub samples: usize,
    pub columns: Vec<u8>,
    pub unsampled: Vec<UnsampledRow>,
    pub stalls: Vec<Stall>,
}

/// A weight without a sample, and so without a time.
#[derive(Serialize)]
pub struct UnsampledRow {
    event: u16,
    thread: u32,
    node: u32,
    weight: u64,
}

pub fn pack(selection: &Selection<'_>, spans: &Spans<'_>, with_idle: bool) -> Result<Packed> {
    if selection
        .totals
        .iter()
        .map(|cost| cost.samples)
        .sum::<u64>()
        > MOST_SAMPLES
    {
        bail!(
            "a page holds at most {} samples\nhint: narrow it with --time or --process",
            show_count(MOST_SAMPLES)
        );
    }
    let (wall, mut samples) = (
        Event::find_measured(&selection.profile.events, Event::WALL),
        Vec::<Sample>::new(),
    );
    // Like the file, the page adds the waits to `wall` itself.
    selection.for_each_sample(|sample| {
        samples.extend((sample.wait.is_none() || Some(sample.event) != wall).then_some(sample))
    })?;
    samples.sort_by_key(|sample| sample.time);

    let (mut items, mut nodes) = (
        IndexSet::default(),
        IndexSet::<(u32, u32), FxBuildHasher>::default(),
    );
    let mut ends = FxHashMap::default();
    for (key, _) in selection.stacks.entries() {
        ends.entry((key.stack, key.cause)).or_insert_with(|| {
            let path = selection.stacks.items(key.stack, key.cause).into_iter();
            path.fold(0, |parent, item| {
                nodes
                    .insert_full((parent, items.insert_full(item).0 as u32))
                    .0 as u32
                    + 1
            })
        });
    }
    let (numbers, order) = preorder(&nodes);
    let mut columns = Vec::new();
    let mut column = |values: &mut dyn Iterator<Item = u64>| {
        values.for_each(|value| prost::encoding::encode_varint(value, &mut columns));
    };
    column(&mut order.iter().scan(0, |last, &(depth, _)| {
        Some(u64::from(std::mem::replace(last, depth) + 1 - depth))
    }));
    column(&mut order.iter().map(|&(_, item)| item.into()));
    let all = || samples.iter();
    column(&mut all().map(|sample| sample.event.into()));
    // The page's filter is in whole microseconds, so only measured time, which it may cut in two,
    // needs the nanoseconds.
    column(&mut all().scan(0, |last, sample| {
        Some(sample.time / 1000 - std::mem::replace(last, sample.time / 1000))
    }));
    column(
        &mut all()
            .filter(|sample| sample.wait.is_some() || Some(sample.event) == wall)
            .map(|sample| sample.time % 1000),
    );
    column(&mut all().map(|sample| sample.thread.0.into()));
    column(&mut all().map(|sample| {
        if sample.cpu == UNKNOWN_CPU {
            0
        } else {
            u64::from(sample.cpu) + 1
        }
    }));
    column(&mut all().map(|sample| numbers[ends[&(sample.stack, sample.cause())] as usize].into()));
    column(&mut all().map(|sample| spans.number_of(sample).into()));
    column(&mut all().map(|sample| sample.weight));
    column(
        &mut all()
            .filter_map(|sample| sample.wait)
            .map(|wait| wait.count.into()),
    );
    column(
        &mut all()
            .filter_map(|sample| sample.wait)
            .map(|wait| wait.longest),
    );
    let is_idle = |sample: &Sample| !with_idle && selection.filter.waiting.is_idle(sample);
    column(
        &mut all()
            .filter(|sample| sample.wait.is_some())
            .map(|sample| is_idle(sample).into()),
    );
    let entries = selection.stacks.entries().iter();
    let unsampled = entries
        .filter(|(_, cost)| cost.samples == 0)
        .map(|(key, cost)| UnsampledRow {
            event: key.event,
            thread: key.thread.0,
            node: numbers[ends[&(key.stack, key.cause)] as usize],
            weight: cost.weight,
        });
    Ok(Packed {
        unsampled: unsampled.collect(),
        stalls: stalls::among(selection, &samples),
        items,
        nodes: order.len(),
        samples: samples.len(),
        columns,
    })
}

/// Numbers the nodes so that each subtree is one range. Gives those numbers, and each node's depth
/// and item in that order. Node 0 is the root, and every parent comes before its children.
fn preorder(nodes: &IndexSet<(u32, u32), FxBuildHasher>) -> (Vec<u32>, Vec<(u32, u32)>) {
    let mut sizes = vec![1; nodes.len() + 1];
    nodes
        .iter()
        .enumerate()
        .rev()
        .for_each(|(index, &(parent, _))| sizes[parent as usize] += sizes[index + 1]);
    // By node: its number, the next free one below it, and its depth.
    let (mut places, mut order) = (vec![(0, 1, 0)], vec![(0, 0); nodes.len()]);
    for (&(parent, item), size) in nodes.iter().zip(&sizes[1..]) {
        let (_, number, depth) = places[parent as usize];
        places[parent as usize].1 += size;
        places.push((number, number + 1, depth + 1));
        order[number as usize - 1] = (depth + 1, item);
    }
    (
        places.into_iter().map(|(number, ..)| number).collect(),
        order,
    )
}
