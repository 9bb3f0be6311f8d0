//! The views of counted calls, and what the summary says of them.

use std::cmp::Reverse;

use rustc_hash::FxHashSet;
use serde_json::{Value, json};

use super::advice::Advice;
use super::costs::{Costs, cost_fields};
use super::shape::{Shape, Sort};
use super::table::{Builder, Style, Table, show_weight};
use crate::analyses::calls::Calls;
use crate::instrument::Level;
use crate::profile::{FrameId, FunctionId, ModuleKind, Overhead, Profile, Unit};
use crate::query::{Cost, Selection};
use crate::units::{counted, percent, show_count};

struct Row {
    function: FunctionId,
    calls: Option<u64>,
    own: Cost,
    total: Cost,
    total_wait: u64,
}

pub fn calls(selection: &Selection<'_>, shape: &Shape) -> Table {
    match shape {
        Shape { uncalled: true, .. } => uncalled(selection, shape),
        Shape { skipped: true, .. } => skipped(selection, shape),
        _ => called(selection, shape),
    }
}

/// A count leaves out the places where its function was inlined, so the times do too.
fn called(selection: &Selection<'_>, shape: &Shape) -> Table {
    let (profile, by_function) = (selection.profile, selection.calls.by_function());
    let mut costs = Costs::new(selection);
    selection.stacks.for_each_of_every_event(|stack| {
        if selection
            .calls
            .is_counted(profile.threads[stack.key.thread.index()].process)
        {
            let functions = stack
                .frames
                .iter()
                .rev()
                .filter_map(|&frame| profile.physical_function(frame));
            costs.add(
                stack.key.event,
                stack.cost,
                functions.clone().next_back(),
                functions,
            );
        }
    });
    let called: FxHashSet<_> = match selection.calls.edges() {
        Some(_) => by_function.keys().copied().collect(),
        None => selection
            .calls
            .recorded
            .edges
            .iter()
            .filter_map(|edge| profile.physical_function(edge.callee))
            .collect(),
    };
    called.iter().for_each(|&function| costs.include(function));
    let row = |row: super::costs::Row<FunctionId>| Row {
        function: row.key,
        calls: by_function.get(&row.key).copied(),
        own: row.own(selection),
        total: row.total,
        total_wait: row.total_wait,
    };
    let mut rows: Vec<_> = costs
        .sorted(shape.sort)
        .into_iter()
        .filter(|row| called.contains(&row.key))
        .map(row)
        .collect();
    rows.sort_by_key(|row| match shape.sort {
        Sort::Max | Sort::Own => Reverse((row.own.weight, row.calls)),
        Sort::Total => Reverse((row.total.weight, row.calls)),
        Sort::Calls => Reverse((0, row.calls)),
    });
    let (unit, whole) = (selection.chosen().unit, selection.total().weight);
    let each = |cost: Cost, row: &Row| row.calls.map(|calls| cost.weight as f64 / calls as f64);
    let shown = |cost: Cost, row: &Row| {
        each(cost, row)
            .filter(|_| cost.samples > 0)
            .map(|each| show_each(each, unit))
    };
    let mut builder = Builder::new("Calls", &rows, shape)
        .function_field("function", selection, |row| row.function)
        .field("module", |row| selection.module_name(row.function))
        .both("calls", "Calls", Style::Exact, |row| row.calls)
        .field("self_per_call", |row| each(row.own, row))
        .field("total_per_call", |row| each(row.total, row))
        .column("Self", Style::Percent, |row| percent(row.own.weight, whole))
        .column("self time", Style::Weight(unit), |row| row.own.weight)
        .column("a call", Style::Id, |row| shown(row.own, row))
        .column("total time", Style::Weight(unit), |row| row.total.weight)
        .column("a call ", Style::Id, |row| shown(row.total, row));
    if selection.wait_event().is_some() {
        builder = builder.both(
            "total_wait",
            "total wait",
            Style::Weight(Unit::Nanoseconds),
            |row| row.total_wait,
        );
    }
    let builder = builder
        .column("Function", Style::Name, |row| selection.name(row.function))
        .column("Module", Style::Aside, |row| {
            selection.module_name(row.function)
        });
    cost_fields(builder, selection, |row| (row.own, row.total)).finish()
}

fn show_each(weight: f64, unit: Unit) -> String {
    match unit {
        _ if weight >= 100.0 => show_weight(weight.round() as u64, unit),
        Unit::Nanoseconds => format!("{weight:.1} ns"),
        Unit::Count => format!("{weight:.1}"),
    }
}

/// Needs [`Calls::add_entry_frames`] to have been called, and those frames to have been named.
fn uncalled(selection: &Selection<'_>, shape: &Shape) -> Table {
    let (profile, called) = (selection.profile, selection.calls.by_function());
    let frames = Calls::entry_frames(profile)
        .map(FrameId::new)
        .filter(|_| selection.calls.edges().is_some());
    // A function can run where it was inlined, while the copy that is counted never does.
    let mut seen = FxHashSet::default();
    let callers = selection
        .calls
        .edges()
        .into_iter()
        .flatten()
        .map(|edge| edge.caller);
    seen.extend(
        callers
            .flat_map(|frame| profile.locations(frame))
            .map(|location| location.function),
    );
    selection.stacks.for_each(|stack| {
        seen.extend(
            stack
                .frames
                .iter()
                .flat_map(|&frame| profile.locations(frame))
                .map(|location| location.function),
        );
    });
    // A call of merged code may have been counted under another of its names.
    let entered = selection
        .calls
        .by(|edge| Some(profile.frames[edge.callee.index()]));
    let mut rows: Vec<_> = frames
        .filter(|frame| !entered.contains_key(&profile.frames[frame.index()]))
        .filter_map(|frame| profile.physical_function(frame))
        .filter(|id| !called.contains_key(id) && !seen.contains(id))
        .map(|id| (id, ()))
        .collect();
    listing(
        "Functions that were never called, unless inlined",
        &mut rows,
        selection,
        shape,
    )
    .field("calls", |_| 0_u64)
    .finish()
}

fn skipped(selection: &Selection<'_>, shape: &Shape) -> Table {
    let all = selection
        .calls
        .recorded
        .modules
        .values()
        .flat_map(|coverage| &coverage.skipped);
    let mut rows: Vec<_> = all
        .filter_map(|skipped| {
            Some((
                selection.profile.physical_function(skipped.frame)?,
                skipped.obstacle,
            ))
        })
        .collect();
    let builder = listing(
        "Functions that couldn't be counted",
        &mut rows,
        selection,
        shape,
    )
    .field("calls", |_| None::<u64>);
    builder
        .both("reason", "Reason", Style::Plain, |(_, obstacle)| {
            obstacle.reason()
        })
        .finish()
}

fn listing<'a, T>(
    title: &str,
    rows: &'a mut Vec<(FunctionId, T)>,
    selection: &Selection<'_>,
    shape: &Shape,
) -> Builder<'a, (FunctionId, T)> {
    rows.retain(|&(id, _)| selection.keeps_module[selection.profile.function(id).module.index()]);
    rows.sort_by_cached_key(|&(id, _)| (selection.module_name(id), selection.name(id), id));
    rows.dedup_by_key(|&mut (id, _)| id);
    Builder::new(title, rows, shape)
        .function("function", "Function", selection, |&(id, _)| id)
        .both("module", "Module", Style::Aside, |&(id, _)| {
            selection.module_name(id)
        })
}

struct CountingCost {
    calls: u64,
    /// The samples that landed in their counting, and those in all of the instrumentation.
    counting: Cost,
    all: Cost,
}

fn overhead(selection: &Selection<'_>) -> Option<CountingCost> {
    let (profile, calls) = (
        selection.profile,
        selection
            .calls
            .edges()?
            .iter()
            .map(|edge| edge.count)
            .fold(0, u64::saturating_add),
    );
    let (mut counting, mut all) = (Cost::default(), Cost::default());
    selection.stacks.for_each(|stack| {
        let frames = stack
            .frames
            .iter()
            .map(|frame| profile.frames[frame.index()]);
        let user = frames
            .into_iter()
            .find(|frame| selection.module(frame.module).kind != ModuleKind::Kernel);
        if let Some(frame) =
            user.filter(|frame| selection.module(frame.module).kind == ModuleKind::Instrumentation)
        {
            all += stack.cost;
            counting += if frame.address == Overhead::Counting as u64 {
                stack.cost
            } else {
                Cost::default()
            };
        }
    });
    Some(CountingCost {
        calls,
        counting,
        all,
    })
}

pub fn describe(selection: &Selection<'_>) -> Option<String> {
    let (
        CountingCost {
            calls,
            counting,
            all,
        },
        functions,
    ) = (
        overhead(selection)?,
        selection.calls.recorded.counted_functions(),
    );
    let cost = match counting.samples {
        0 => "no sample landed in the counting".to_owned(),
        _ => format!(
            "counting cost about {} a call",
            show_each(
                counting.weight as f64 / calls.max(1) as f64,
                selection.chosen().unit
            )
        ),
    };
    let (share, weight) = (
        percent(all.weight, selection.total().weight),
        show_weight(all.weight, selection.chosen().unit),
    );
    Some(format!(
        "{} in {}; {cost}; overhead {weight} ({share:.1}%)",
        show_count(calls),
        counted(functions, "counted function")
    ))
}

pub fn to_json(selection: &Selection<'_>) -> Value {
    let Some(CountingCost {
        calls,
        counting,
        all,
    }) = overhead(selection)
    else {
        return Value::Null;
    };
    let per_call = counting.weight as f64 / calls.max(1) as f64;
    json!({
        "count": calls,
        "missed": selection.calls.recorded.missed,
        "weight_per_call": (counting.samples > 0).then_some(per_call),
        "overhead_weight": all.weight,
        "overhead_percent": percent(all.weight, selection.total().weight),
    })
}

/// What went wrong while counting.
pub fn problems(profile: &Profile) -> impl Iterator<Item = Advice> {
    let calls = Calls::of(profile);
    let missed = (calls.missed > 0).then(|| {
        format!(
            "a table of counters filled up, and {} weren't counted; raise --calls-table",
            counted(calls.missed, "call")
        )
    });
    let is_partial = !calls.is_empty()
        && profile
            .recordings
            .iter()
            .any(|recording| !recording.progress.finished);
    let partial = is_partial.then(|| {
        "the call counts of an unfinished recording may cover only its first half".to_owned()
    });
    calls
        .problems
        .iter()
        .map(|text| crate::text::printable(text).into_owned())
        .chain(missed)
        .chain(partial)
        .map(Advice::Warning)
}

pub fn advise(selection: &Selection<'_>, advice: &mut Vec<Advice>) {
    let calls = selection.calls.recorded;
    if !calls.is_empty() && selection.calls.edges().is_none() {
        advice.push(Advice::Note(
            "calls are counted for whole processes, so only --pid, --process and --module keep \
             the counts"
                .to_owned(),
        ));
    }
    let stripped = calls
        .modules
        .iter()
        .filter(|(_, it)| it.level == Level::Exports && it.counted.is_empty());
    for (&module, _) in stripped {
        let name = selection.module(module).name();
        advice.push(Advice::Note(format!(
            "{name} is stripped and exports nothing; --calls={name}=all-functions counts its \
             unnamed functions"
        )));
    }
    if let skipped @ 1.. = calls.skipped_functions() {
        let all = show_count(calls.counted_functions() + skipped);
        advice.push(Advice::Note(format!(
            "{} of {all} couldn't be patched safely; `sampler report --skipped` lists them",
            counted(skipped, "function")
        )));
    }
}
