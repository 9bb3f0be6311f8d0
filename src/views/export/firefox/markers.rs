//! Spans, points and the lives of processes, as the profiler's markers.

use std::collections::BTreeMap;
use std::io;

use rustc_hash::FxHashSet;
use serde_json::{Value, json};

use super::tables::milliseconds;
use crate::analyses::marks::Trace;
use crate::profile::{Life, Profile, ThreadId};
use crate::query::Selection;
use crate::records::MarkKind;
use crate::text::Text;
use crate::views::export::json::Object;
use crate::views::table::join_pairs;

#[derive(Clone, Copy)]
pub enum Marker<'a> {
    /// These two are positions in the trace.
    Span(usize),
    Point(usize),
    Process(&'a Life),
}

pub struct Markers<'a> {
    profile: &'a Profile,
    trace: &'a Trace,
    pub by_thread: BTreeMap<ThreadId, Vec<Marker<'a>>>,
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
            profile: selection.profile,
            trace: &marked.trace,
            by_thread,
        })
    }

    /// The profiler has no field for a command line, so the first of each process's `threads` gets
    /// a marker with it.
    pub fn add_processes(&mut self, threads: impl Iterator<Item = ThreadId>) {
        let mut seen = FxHashSet::default();
        for thread in threads {
            let process = self.profile.threads[thread.index()].process;
            if let Some(life) = self
                .profile
                .life_of(process)
                .filter(|_| seen.insert(process))
            {
                self.by_thread
                    .entry(thread)
                    .or_default()
                    .push(Marker::Process(life));
            }
        }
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
        let name = |marker: &Marker<'a>| match *marker {
            Marker::Span(index) => trace.label(&trace.spans[index]),
            Marker::Point(index) => trace.text(trace.points[index].name),
            Marker::Process(life) => &life.name,
        };
        // When each starts, and unless it is a point when it ends.
        let times = || {
            markers.iter().map(|marker| match *marker {
                Marker::Span(index) => (trace.spans[index].start, Some(trace.spans[index].end)),
                Marker::Point(index) => (trace.points[index].time, None),
                Marker::Process(life) => {
                    let span = self.profile.span_of(life);
                    (span.start, Some(span.end))
                }
            })
        };
        let data = |marker: &Marker<'_>| match *marker {
            Marker::Span(index) => self.data(index),
            Marker::Point(_) => Value::Null,
            Marker::Process(life) => json!({
                "type": "Process",
                "command": life.command_line().as_ref().unwrap_or(&life.name).to_string(),
                "parent": if life.ppid > 0 { life.ppid.to_string() } else { "unknown".to_owned() },
            }),
        };
        table.field("length", markers.len())?;
        table.list("category", markers.iter().map(|_| 0))?;
        table.list("name", markers.iter().map(name).map(string))?;
        table.list("phase", times().map(|(_, end)| u8::from(end.is_some())))?;
        table.list("startTime", times().map(|(start, _)| milliseconds(start)))?;
        table.list("endTime", times().map(|(_, end)| end.map(milliseconds)))?;
        table.list("data", markers.iter().map(data))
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
