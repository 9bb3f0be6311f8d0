//! The views of every call site, and of the costliest path.
//!
//! An edge counts a sample once, however often recursion puts that edge on the stack.

use std::cmp::Reverse;

use super::call_tree::{CallTree, Layout};
use super::costs::{Costs, Row, cost_fields, gauge};
use super::shape::{Shape, Sort};
use super::table::short_place;
use super::table::{Builder, Style, Table};
use crate::analyses::calls::Edge;
use crate::profile::{FileId, FunctionId, Location};
use crate::query::{Item, Selection, matching};
use crate::units::percent;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct CallSite {
    caller: FunctionId,
    callee: FunctionId,
    file: Option<FileId>,
    line: u32,
    is_second_row: bool,
}

impl CallSite {
    fn new(
        Location {
            function: caller,
            file,
            line,
        }: Location,
        callee: FunctionId,
    ) -> Self {
        Self {
            caller,
            callee,
            file,
            line,
            is_second_row: false,
        }
    }
}

pub fn call_sites(selection: &Selection<'_>, shape: &Shape) -> Table {
    let matches = matching(selection.profile, &shape.function);
    let is_wanted = |id: FunctionId| match matches.get(id.index()) {
        _ if shape.function.is_empty() => true,
        Some(&is_match) => is_match,
        None => (shape.function.iter()).any(|pattern| pattern.matches(selection.name(id))),
    };
    let mut costs = Costs::new(selection);
    selection.stacks.for_each(|stack| {
        let sites = stack
            .path
            .windows(2)
            .map(|pair| CallSite::new(pair[0], pair[1].function));
        costs.add(stack.key.event, stack.cost, None, sites);
    });
    let line = |edge: &Edge| ends_of(selection, edge).map(|(at, callee)| CallSite::new(at, callee));
    // Where a line has both kinds, its tail calls get a second row. The samples, which can't tell,
    // stay in the first.
    let ordinary = selection
        .calls
        .by(|edge| line(edge).filter(|_| edge.is_tail != Some(true)));
    let site = |edge: &Edge| {
        line(edge).map(|key| CallSite {
            is_second_row: edge.is_tail == Some(true) && ordinary.contains_key(&key),
            ..key
        })
    };
    let calls = selection.calls.by(site);
    let by_kind = selection.calls.by(|edge| Some((site(edge)?, edge.is_tail)));
    // Any doubt about a row's calls leaves their kind open.
    let is_tail = |key| {
        [Some(true), None, Some(false)]
            .into_iter()
            .find(|&kind| by_kind.contains_key(&(key, kind)))
            .flatten()
    };
    calls.keys().for_each(|&key| costs.include(key));
    let mut rows = costs.sorted(Sort::Total);
    rows.sort_by_key(|row| Reverse((row.total.weight, calls.get(&row.key))));
    rows.retain(|row| is_wanted(row.key.caller) || is_wanted(row.key.callee));
    let file = |row: &Row<CallSite>| {
        row.key
            .file
            .map(|file| &selection.profile.files[file.index()].path)
    };
    let builder = gauge(
        Builder::new("Call sites", &rows, shape),
        "Total",
        selection,
        |row| row.total,
    )
    .column("Calls", Style::Exact, |row| calls.get(&row.key).copied())
    .column("Kind", Style::Plain, |row| {
        (is_tail(row.key) == Some(true)).then_some("tail")
    })
    .function("caller", "Caller", selection, |row| row.key.caller)
    .function("callee", "Callee", selection, |row| row.key.callee)
    .column("At", Style::Aside, |row| {
        short_place(file(row), row.key.line)
    })
    .field("file", file)
    .field("line", |row| Some(row.key.line).filter(|&line| line != 0))
    .field("calls", |row| calls.get(&row.key).copied())
    .field("tail", |row| is_tail(row.key));
    cost_fields(builder, selection, |row| (row.total, row.total)).finish()
}

/// Recursion spreads one sequence of calls over many depths, so it is folded first.
pub fn critical_path(selection: &Selection<'_>, shape: &Shape) -> Table {
    let tree = CallTree::new(
        selection,
        Layout {
            fold_recursion: true,
            ..Layout::default()
        },
    );
    let rows = tree.costliest_stack();
    let whole = selection.total().weight;
    let calls = selection.calls.by_function();
    let place = |id| {
        selection.function(id).and_then(|it| {
            short_place(
                it.file
                    .map(|file| &selection.profile.files[file.index()].path),
                it.line,
            )
        })
    };
    let builder = gauge(
        Builder::new("Critical path", &rows, shape),
        "Total",
        selection,
        |row| row.total,
    )
    .column("Self", Style::Percent, |row| {
        percent(row.ending.weight, whole)
    })
    .both("calls", "Calls", Style::Exact, |row| {
        calls.get(&row.function).copied()
    })
    .function("function", "Function", selection, |row| row.function)
    .both("module", "Module", Style::Aside, |row| {
        selection.module_name(row.function)
    })
    .column("Source", Style::Aside, |row| place(row.function));
    cost_fields(builder, selection, |row| (row.ending, row.total)).finish()
}

/// The call site as a stack would show it, and the callee.
pub fn ends_of(selection: &Selection<'_>, edge: &Edge) -> Option<(Location, FunctionId)> {
    selection
        .stacks
        .steps
        .of(Item::Frame(edge.caller))
        .pop()
        .zip(selection.profile.physical_function(edge.callee))
}
