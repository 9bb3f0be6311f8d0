//! The spans that a page carries: whole trees, the longest first, numbered so that each tree is one
//! range.

use anyhow::Result;
use indexmap::IndexSet;
use serde_json::{Value, json};

use crate::analyses::marks::Span;
use crate::profile::Sample;
use crate::query::{Marked, Selection};
use crate::text::Text;
use crate::views::marks;

const MOST_SPANS: usize = 100_000;

pub struct Spans<'a> {
    marked: &'a Marked,
    /// By span of the trace: its position on the page plus one, or that of the nearest around it,
    /// or 0.
    numbers: Vec<u32>,
    pub table: Value,
}

impl<'a> Spans<'a> {
    pub fn new(selection: &'a Selection<'_>) -> Result<Self> {
        let marked = selection.filter.marked()?;
        let (trace, (_, on_cpu), mut order) = (
            &marked.trace,
            marks::costs(selection, marked)?,
            marked.trace.preorder(),
        );
        let mut wanted: Vec<_> = (0..trace.spans.len())
            .map(|index| u32::from(selection.filter.keeps_span(marked, index)))
            .collect();
        trace.accumulate(&mut wanted);
        order.retain(|&(index, _)| wanted[index] > 0);
        // No child outlasts its parent by this measure, so what is kept is still a forest.
        let mut lengths: Vec<_> = trace.spans.iter().map(Span::duration).collect();
        let mut ranks = vec![(0, 0); lengths.len()];
        for (index, span) in trace.spans.iter().enumerate() {
            let around = span
                .parent
                .map(|parent| (ranks[parent as usize].0, lengths[parent as usize]));
            lengths[index] =
                around.map_or(lengths[index], |(_, length)| length.min(lengths[index]));
            ranks[index] = (
                around
                    .filter(|_| span.request.is_none())
                    .map_or(lengths[index], |(rank, _)| rank),
                lengths[index],
            );
        }
        let mut best: Vec<_> = order
            .iter()
            .map(|&(index, _)| (std::cmp::Reverse(ranks[index]), index))
            .collect();
        best.sort_unstable();
        let (last, left_out) = (
            best.get(MOST_SPANS - 1).copied(),
            best.len().saturating_sub(MOST_SPANS),
        );
        order.retain(|&(index, _)| {
            last.is_none_or(|last| (std::cmp::Reverse(ranks[index]), index) <= last)
        });

        let (mut numbers, mut texts) = (vec![0; trace.spans.len()], IndexSet::new());
        order
            .iter()
            .zip(1..)
            .for_each(|(&(index, _), number)| numbers[index] = number);
        for (index, parent) in trace
            .spans
            .iter()
            .enumerate()
            .filter_map(|(index, span)| Some((index, span.parent? as usize)))
        {
            numbers[index] = if numbers[index] == 0 {
                numbers[parent]
            } else {
                numbers[index]
            };
        }
        let mut text = |text: &'a Text| texts.insert_full(text).0;
        let row = |&(index, depth): &(usize, usize)| {
            let span = &trace.spans[index];
            let fields: Vec<_> = trace
                .fields(index)
                .into_iter()
                .flat_map(|(key, value)| [text(key), text(value)])
                .collect();
            let [name, request, failure] =
                [span.name, span.request, span.failure].map(|id| id.map(|id| text(trace.text(id))));
            let on_cpu = on_cpu.as_ref().map(|times| times[index]);
            json!([
                depth,
                span.thread,
                span.start,
                span.duration(),
                span.is_finished,
                on_cpu,
                name,
                request,
                failure,
                fields
            ])
        };
        let rows: Value = order.iter().map(row).collect();
        let table = json!({
            "rows": rows,
            "texts": texts.iter().map(ToString::to_string).collect::<Value>(),
            "leftOut": left_out,
        });
        Ok(Self {
            marked,
            numbers,
            table,
        })
    }

    pub fn number_of(&self, sample: &Sample) -> u32 {
        self.marked
            .trace
            .span_at(sample.thread, sample.time)
            .map_or(0, |span| self.numbers[span])
    }
}
