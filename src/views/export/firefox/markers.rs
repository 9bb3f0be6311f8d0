//! Spans and points, as the profiler's markers.

use std::collections::BTreeMap;
use std::io;

use serde_json::{Value, json};

use super::tables::milliseconds;
use crate::analyses::marks::Trace;
use crate::profile::ThreadId;
use crate::query::Selection;
use crate::records::MarkKind;
use crate::text::Text;
use crate::views::export::json::Object;
use crate::views::table::join_pairs;

/// A position in the trace.
#[derive(Clone, Copy)]
pub enum Marker {
    Span(usize),
    Point(usize),
}

pub struct Markers<'a> {
    trace: &'a Trace,
    pub by_thread: BTreeMap<ThreadId, Vec<Marker>>,
}

impl<'a> Markers<'a> {
    pub fn of(selection: &'a Selection<'_>) -> anyhow::Result<Self> {
        let (filter, mut by_thread) = (&selection.filter, BTreeMap::<_, Vec<_>>::new());
        let marked = filter.marked()?;
        for (index, span) in marked
            .trace
            .spans
            .iter()
            .enumerate()
            .filter(|&(index, _)| filter.keeps_span(marked, index))
        {
            by_thread
                .entry(span.thread)
                .or_default()
                .push(Marker::Span(index));
        }
        for (index, point) in marked.trace.points.iter().enumerate() {
            if point.kind != MarkKind::Gap && filter.keeps_point(marked, point.thread, point.time) {
                by_thread
                    .entry(point.thread)
                    .or_default()
                    .push(Marker::Point(index));
            }
        }
        Ok(Self {
            trace: &marked.trace,
            by_thread,
        })
    }

    /// `string` gives a text's position among the thread's strings.
    pub fn write(
        &self,
        thread: ThreadId,
        string: impl FnMut(&'a Text) -> usize,
        table: &mut Object<'_>,
    ) -> io::Result<()> {
        let (trace, markers) = (
            self.trace,
            self.by_thread.get(&thread).map_or(&[][..], Vec::as_slice),
        );
        let name = |marker: &Marker| match *marker {
            Marker::Span(index) => trace.label(&trace.spans[index]),
            Marker::Point(index) => trace.text(trace.points[index].name),
        };
        let start = |marker: &Marker| match *marker {
            Marker::Span(index) => trace.spans[index].start,
            Marker::Point(index) => trace.points[index].time,
        };
        let spans = || {
            markers.iter().map(|marker| {
                if let &Marker::Span(index) = marker {
                    Some(index)
                } else {
                    None
                }
            })
        };
        table.field("length", markers.len())?;
        table.list("category", markers.iter().map(|_| 0))?;
        table.list("name", markers.iter().map(name).map(string))?;
        table.list("phase", spans().map(|span| u8::from(span.is_some())))?;
        table.list("startTime", markers.iter().map(start).map(milliseconds))?;
        table.list(
            "endTime",
            spans().map(|span| span.map(|index| milliseconds(trace.spans[index].end))),
        )?;
        table.list(
            "data",
            spans().map(|span| span.map(|index| self.data(index))),
        )
    }

    fn data(&self, index: usize) -> Value {
        let (trace, span) = (self.trace, &self.trace.spans[index]);
        let fields: Vec<_> = trace
            .fields(index)
            .into_iter()
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect();
        let mut data = json!({ "type": "Span", "detail": join_pairs(&fields) });
        for (key, text) in [("request", span.request), ("error", span.failure)] {
            if let Some(text) = text {
                data[key] = trace.text(text).to_string().into();
            }
        }
        data
    }
}
