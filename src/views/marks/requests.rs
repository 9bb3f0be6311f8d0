//! The requests view: the slowest first, or the tree of those that `--request` names.

use crate::profile::Unit;
use crate::query::Selection;
use crate::text::Text;
use crate::units::percent;
use crate::views::report::Report;
use crate::views::shape::Shape;
use crate::views::table::{Builder, Cell, Style};

const TIME: Style = Style::Weight(Unit::Nanoseconds);

struct Row {
    span: usize,
    request: usize,
    depth: usize,
}

pub fn requests(selection: &Selection<'_>, shape: &Shape) -> anyhow::Result<Report> {
    let marked = selection.filter.marked()?;
    let (trace, spans, (costs, on_cpu)) = (
        &marked.trace,
        &marked.trace.spans,
        super::spans::costs(selection, marked)?,
    );
    let mut kept_inside: Vec<_> = (0..spans.len())
        .map(|index| u32::from(selection.filter.keeps_span(marked, index)))
        .collect();
    trace.accumulate(&mut kept_inside);
    // By span: the first in it that failed, the innermost if they nest.
    let mut failed_in: Vec<_> = (0..spans.len())
        .map(|index| spans[index].failure.map(|_| index))
        .collect();
    for (index, parent) in spans
        .iter()
        .enumerate()
        .rev()
        .filter_map(|(index, span)| Some((index, span.parent? as usize)))
    {
        failed_in[parent] = failed_in[index].or(failed_in[parent]);
    }
    let is_wanted = |&index: &usize| {
        let is_named = |id| {
            marked.ids.is_empty()
                || marked
                    .ids
                    .iter()
                    .any(|pattern| pattern.matches(trace.text(id)))
        };
        kept_inside[index] > 0 && spans[index].request.is_some_and(is_named)
    };
    let mut rows: Vec<_> = (0..spans.len())
        .filter(is_wanted)
        .map(|span| Row {
            span,
            request: span,
            depth: 0,
        })
        .collect();
    rows.sort_by_key(|row| std::cmp::Reverse(spans[row.span].duration()));
    let is_tree = !marked.ids.is_empty();
    if is_tree {
        let (order, mut places) = (trace.preorder(), vec![0; spans.len()]);
        order
            .iter()
            .enumerate()
            .for_each(|(place, &(span, _))| places[span] = place);
        let tree = |Row { request, .. }| {
            let (rest, top) = (&order[places[request]..], order[places[request]].1);
            let size = 1 + rest[1..]
                .iter()
                .take_while(|&&(_, depth)| depth > top)
                .count();
            rest[..size].iter().map(move |&(span, depth)| Row {
                span,
                request,
                depth: depth - top,
            })
        };
        rows = rows.into_iter().flat_map(tree).collect();
    }

    let (span, id) = (
        |row: &Row| &spans[row.span],
        |row: &Row| spans[row.request].request.map(|id| trace.text(id)),
    );
    let failure = |row: &Row| {
        if row.depth == 0 {
            failed_in[row.span]
        } else {
            span(row).failure.map(|_| row.span)
        }
        .map(|index| &spans[index])
    };
    let error = |row: &Row| Some(trace.text(failure(row)?.failure?));
    let remark = |row: &Row| {
        let place = failure(row)
            .filter(|_| failed_in[row.span] != Some(row.span) && row.depth == 0)
            .map(|span| format!(" in {}", trace.label(span)));
        let failed =
            error(row).map(|error| format!("failed{}: {error}", place.unwrap_or_default()));
        failed.or((!span(row).is_finished).then(|| "unfinished".to_owned()))
    };
    let fields = |row: &Row| {
        Cell::Pairs(
            trace
                .fields(row.span)
                .into_iter()
                .map(|(key, value)| (key.clone(), value.clone()))
                .collect(),
        )
    };
    let start = |row: &Row| {
        span(row)
            .start
            .saturating_sub(if is_tree { spans[row.request].start } else { 0 })
    };
    let label = |row: &Row| -> Text {
        if row.depth == 0 {
            id(row).cloned().unwrap_or_default()
        } else {
            trace.label(span(row)).clone()
        }
    };
    let longest = rows
        .iter()
        .map(|row| span(row).duration())
        .max()
        .unwrap_or(0);
    let table = Builder::new(
        if is_tree {
            "Steps of the request"
        } else {
            "Requests, the slowest first"
        },
        &rows,
        shape,
    )
    .field("request", id)
    .both("elapsed", "Elapsed", TIME, |row| span(row).duration())
    .column("", Style::Bar, |row| percent(span(row).duration(), longest))
    .both("on_cpu", "On CPU", TIME, |row| {
        on_cpu.as_ref().map(|times| times[row.span])
    })
    .both("start", "Start", TIME, start)
    .field("failed", |row| failure(row).is_some())
    .field("error", error)
    .field("finished", |row| span(row).is_finished)
    .field("span", |row| trace.label(span(row)))
    .field("depth", |row| row.depth as u64)
    .column("Request", Style::Name, |row| {
        Cell::Indented("  ".repeat(row.depth.min(40)), label(row))
    })
    .column("Outcome", Style::Name, remark)
    .both("fields", "Fields", Style::Aside, fields)
    .field("pid", |row| {
        selection.profile.process_of(span(row).thread).pid
    })
    .field("tid", |row| {
        selection.profile.threads[span(row).thread.index()].tid
    })
    .field("samples", |row| costs[row.span].samples)
    .field("weight", |row| costs[row.span].weight);
    Ok(super::report("requests", selection, table.finish()))
}
