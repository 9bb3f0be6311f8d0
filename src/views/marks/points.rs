//! The points view: a timing trace, in which each point's time runs to its thread's next.

use indexmap::IndexMap;
use serde_json::json;

use crate::profile::{ThreadId, Unit};
use crate::query::{Marked, Selection};
use crate::records::MarkKind;
use crate::units::show_nanoseconds;
use crate::views::report::Report;
use crate::views::shape::Shape;
use crate::views::table::{Builder, Cell, Style};

const TIME: Style = Style::Weight(Unit::Nanoseconds);

struct Row {
    name: u32,
    section: u32,
    is_wait: bool,
    starts_section: bool,
    thread: ThreadId,
    time: u64,
    count: u64,
    /// `None` for a last point.
    elapsed: Option<u64>,
    section_elapsed: u64,
}

fn rows(marked: &Marked) -> Vec<Row> {
    let (mut rows, mut latest) = (
        Vec::<Row>::new(),
        vec![None::<usize>; marked.trace.stretches.len()],
    );
    for point in &marked.trace.points {
        let before = latest[point.thread.index()]
            .take()
            .map(|index| &mut rows[index]);
        if point.kind == MarkKind::Gap {
            continue;
        }
        let before = before.map(|row| {
            row.elapsed = Some(point.time - row.time);
            row.section_elapsed += point.time - row.time;
            (row.is_wait, row.section, row.section_elapsed)
        });
        let going_on = before.filter(|&(was_wait, ..)| point.kind == MarkKind::Point && !was_wait);
        let (section, section_elapsed) =
            going_on.map_or((point.name, 0), |(_, section, so_far)| (section, so_far));
        let (name, thread, time, is_wait) = (
            point.name,
            point.thread,
            point.time,
            point.kind == MarkKind::Wait,
        );
        latest[thread.index()] = Some(rows.len());
        rows.push(Row {
            name,
            section,
            is_wait,
            starts_section: going_on.is_none(),
            thread,
            time,
            count: 1,
            elapsed: None,
            section_elapsed,
        });
    }
    rows
}

/// One row for all the passes through a point, section by section.
fn summed(rows: Vec<Row>) -> Vec<Row> {
    let mut sections = IndexMap::<_, IndexMap<_, Row>>::new();
    for row in rows {
        let points = sections.entry((row.section, row.is_wait)).or_default();
        let sum = points.entry(row.name).or_insert(Row {
            count: 0,
            elapsed: None,
            ..row
        });
        sum.count += 1;
        sum.elapsed = sum
            .elapsed
            .into_iter()
            .chain(row.elapsed)
            .reduce(u64::saturating_add);
    }
    let with_totals = |points: IndexMap<_, Row>| {
        points.into_values().scan(0_u64, |total, row| {
            *total = total.saturating_add(row.elapsed.unwrap_or(0));
            Some(Row {
                section_elapsed: *total,
                ..row
            })
        })
    };
    sections.into_values().flat_map(with_totals).collect()
}

pub fn points(selection: &Selection<'_>, shape: &Shape) -> anyhow::Result<Report> {
    let marked = selection.filter.marked()?;
    let (trace, mut rows) = (&marked.trace, rows(marked));
    rows.retain(|row| selection.filter.keeps_point(marked, row.thread, row.time));
    let [work, wait] = [false, true].map(|is_wait| {
        rows.iter()
            .filter(|row| row.is_wait == is_wait)
            .filter_map(|row| row.elapsed)
            .fold(0, u64::saturating_add)
    });
    let rows = if shape.sum { summed(rows) } else { rows };
    let has_threads = !shape.sum && rows.iter().any(|row| row.thread != rows[0].thread);
    let tid = |row: &Row| selection.profile.threads[row.thread.index()].tid;
    let table = Builder::new("Points", &rows, shape)
        .field("point", |row| trace.text(row.name))
        .field("kind", |row| if row.is_wait { "wait" } else { "work" })
        .field("section", |row| trace.text(row.section))
        .field("elapsed", |row| row.elapsed)
        .field("section_elapsed", |row| row.section_elapsed)
        .field("count", |row| row.count)
        .both("start", "At", TIME, |row| (!shape.sum).then_some(row.time))
        .field("tid", |row| (!shape.sum).then(|| tid(row)))
        .column("Passes", Style::Exact, |row| shape.sum.then_some(row.count))
        .column("TID", Style::Id, |row| has_threads.then(|| tid(row)))
        .column("Work", TIME, |row| row.elapsed.filter(|_| !row.is_wait))
        .column("Section", TIME, |row| {
            (!row.is_wait && row.section_elapsed > 0).then_some(row.section_elapsed)
        })
        .column("Waiting", TIME, |row| row.elapsed.filter(|_| row.is_wait))
        .column("Point", Style::Name, |row| {
            Cell::Indented(
                if row.starts_section { "" } else { "  " }.to_owned(),
                trace.text(row.name).clone(),
            )
        });
    let mut report = super::report("points", selection, table.finish());
    report.set("work", json!(work));
    report.set("wait", json!(wait));
    report.facts.push((
        "Time",
        format!(
            "{} of work, and {} of waiting",
            show_nanoseconds(work),
            show_nanoseconds(wait)
        ),
    ));
    Ok(report)
}
