//! The counted calls that the filters kept, and the view of them.

use std::cmp::Reverse;
use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};

use super::costs::{Costs, cost_fields};
use super::selection::show_weight;
use super::steps::Item;
use super::table::{Builder, Shape, Sort, Style, Table};
use super::tally::Cost;
use super::{Advice, Filters, Selection};
use crate::profile::{
    Coverage, Edge, FrameId, FunctionId, Level, Location, ModuleKind, Overhead, ProcessId, Profile, Unit,
};
use crate::units::{counted, percent, show_count};

pub struct Counts {
    /// `None` under a filter that counts can't follow.
    edges: Option<Vec<Edge>>,
    /// By process.
    pub is_counted: Vec<bool>,
}

/// The function that exists in the binary, whatever was inlined at that address.
pub fn physical(profile: &Profile, frame: FrameId) -> Option<FunctionId> {
    profile.locations(frame).last().map(|location| location.function)
}

impl Counts {
    /// `None` for a recording without `--calls`.
    pub fn new(profile: &Profile, filters: &Filters) -> Option<Self> {
        (!profile.calls.is_empty()).then_some(())?;
        let keeps_process: Vec<_> = profile.processes.iter().map(|process| filters.keeps_process(process)).collect();
        let keeps_module: Vec<_> = profile.modules.iter().map(|module| filters.keeps_module(module)).collect();
        let readings =
            profile.calls.readings.iter().filter(|(time, _)| filters.run.as_ref().is_none_or(|run| run.contains(time)));
        let is_kept = |edge: &&Edge| {
            keeps_process[edge.process.index()] && keeps_module[profile.frames[edge.callee.index()].module.index()]
        };
        let edges =
            filters.suit_counts().then(|| readings.flat_map(|(_, edges)| edges).filter(is_kept).copied().collect());
        let mut is_counted = vec![false; profile.processes.len()];
        profile.calls.processes.iter().for_each(|process| is_counted[process.index()] = true);
        Some(Self { edges, is_counted })
    }
}

impl Selection<'_> {
    /// `None` if there are no counts, or if they can't follow the filters.
    pub fn edges(&self) -> Option<&[Edge]> {
        self.counts.as_ref()?.edges.as_deref()
    }

    /// Empty where [`Self::edges`] is `None`.
    pub fn calls_by<K: Eq + Hash>(&self, key: impl Fn(&Edge) -> Option<K>) -> FxHashMap<K, u64> {
        let mut sums = FxHashMap::<K, u64>::default();
        for (key, count) in self.edges().into_iter().flatten().filter_map(|edge| Some((key(edge)?, edge.count))) {
            let sum = sums.entry(key).or_default();
            *sum = sum.saturating_add(count);
        }
        sums
    }

    pub fn calls_by_function(&self) -> FxHashMap<FunctionId, u64> {
        self.calls_by(|edge| physical(self.profile, edge.callee))
    }

    /// The call site as a stack would show it, and the callee.
    pub fn ends_of(&self, edge: &Edge) -> Option<(Location, FunctionId)> {
        self.steps.of(Item::Frame(edge.caller)).pop().zip(physical(self.profile, edge.callee))
    }
}

struct Row {
    function: FunctionId,
    calls: Option<u64>,
    own: Cost,
    total: Cost,
    total_wait: u64,
}

/// A count leaves out the places where its function was inlined, so the times do too.
pub fn calls(selection: &Selection<'_>, shape: &Shape) -> Table {
    let (profile, by_function) = (selection.profile, selection.calls_by_function());
    let is_counted =
        |process: ProcessId| selection.counts.as_ref().is_some_and(|counts| counts.is_counted[process.index()]);
    let mut costs = Costs::new(selection);
    selection.for_each_stack_of_every_event(|stack| {
        if is_counted(profile.threads[stack.key.thread.index()].process) {
            let functions = stack.frames.iter().rev().filter_map(|&frame| physical(profile, frame));
            costs.add(stack.key.event, stack.cost, functions.clone().next_back(), functions);
        }
    });
    let called: FxHashSet<_> = match selection.edges() {
        Some(_) => by_function.keys().copied().collect(),
        None => profile
            .calls
            .readings
            .iter()
            .flat_map(|(_, edges)| edges)
            .filter_map(|edge| physical(profile, edge.callee))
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
    let mut rows: Vec<_> =
        costs.sorted(shape.sort).into_iter().filter(|row| called.contains(&row.key)).map(row).collect();
    rows.sort_by_key(|row| match shape.sort {
        Sort::Own => Reverse((row.own.weight, row.calls)),
        Sort::Total => Reverse((row.total.weight, row.calls)),
        Sort::Calls => Reverse((0, row.calls)),
    });
    let (unit, whole) = (selection.chosen().unit, selection.total().weight);
    let each = |cost: Cost, row: &Row| row.calls.map(|calls| cost.weight as f64 / calls as f64);
    let shown = |cost: Cost, row: &Row| each(cost, row).filter(|_| cost.samples > 0).map(|each| show_each(each, unit));
    let mut builder = Builder::new("Calls", &rows, shape)
        .field("function", |row| selection.name(row.function))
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
        builder = builder.both("total_wait", "total wait", Style::Weight(Unit::Nanoseconds), |row| row.total_wait);
    }
    let builder = builder.column("Function", Style::Name, |row| selection.name(row.function)).column(
        "Module",
        Style::Aside,
        |row| selection.module_name(row.function),
    );
    cost_fields(builder, selection, |row| (row.own, row.total)).finish()
}

fn show_each(weight: f64, unit: Unit) -> String {
    match unit {
        _ if weight >= 100.0 => show_weight(weight.round() as u64, unit),
        Unit::Nanoseconds => format!("{weight:.1} ns"),
        Unit::Count => format!("{weight:.1}"),
    }
}

/// Needs [`Profile::add_counted_frames`] to have been called, and those frames to have been named.
pub fn uncalled(selection: &Selection<'_>, shape: &Shape) -> Table {
    let (profile, called) = (selection.profile, selection.calls_by_function());
    let frames = profile.counted_frames.clone().map(FrameId::new).filter(|_| selection.edges().is_some());
    // A function can run where it was inlined, while the copy that is counted never does.
    let mut seen = FxHashSet::default();
    let callers = selection.edges().into_iter().flatten().map(|edge| edge.caller);
    seen.extend(callers.flat_map(|frame| profile.locations(frame)).map(|location| location.function));
    selection.for_each_stack(|stack| {
        seen.extend(stack.frames.iter().flat_map(|&frame| profile.locations(frame)).map(|location| location.function));
    });
    let mut rows: Vec<_> = frames
        .filter_map(|frame| physical(profile, frame))
        .filter(|id| !called.contains_key(id) && !seen.contains(id))
        .map(|id| (id, ()))
        .collect();
    listing("Functions that were never called, unless inlined", &mut rows, selection, shape)
        .field("calls", |_| 0_u64)
        .finish()
}

pub fn skipped(selection: &Selection<'_>, shape: &Shape) -> Table {
    let all = selection.profile.calls.modules.iter().flat_map(|coverage| &coverage.skipped);
    let mut rows: Vec<_> =
        all.filter_map(|&(frame, obstacle)| Some((physical(selection.profile, frame)?, obstacle))).collect();
    let builder =
        listing("Functions that couldn't be counted", &mut rows, selection, shape).field("calls", |_| None::<u64>);
    builder.both("reason", "Reason", Style::Plain, |(_, obstacle)| obstacle.reason()).finish()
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
    Builder::new(title, rows, shape).both("function", "Function", Style::Name, |&(id, _)| selection.name(id)).both(
        "module",
        "Module",
        Style::Aside,
        |&(id, _)| selection.module_name(id),
    )
}

/// How many functions were counted, and how many had to be left alone.
pub fn coverage(profile: &Profile) -> (u64, u64) {
    profile
        .calls
        .modules
        .iter()
        .fold((0, 0), |sum, coverage| (sum.0 + coverage.count() as u64, sum.1 + coverage.skipped.len() as u64))
}

/// The number of calls, the samples that landed in their counting, and those in all of the instrumentation.
fn overhead(selection: &Selection<'_>) -> Option<(u64, Cost, Cost)> {
    let (profile, calls) =
        (selection.profile, selection.edges()?.iter().map(|edge| edge.count).fold(0, u64::saturating_add));
    let (mut counting, mut all) = (Cost::default(), Cost::default());
    selection.for_each_stack(|stack| {
        let frames = stack.frames.iter().map(|frame| profile.frames[frame.index()]);
        let user = frames.into_iter().find(|frame| selection.module(frame.module).kind != ModuleKind::Kernel);
        if let Some(frame) = user.filter(|frame| selection.module(frame.module).kind == ModuleKind::Instrumentation) {
            all += stack.cost;
            counting += if frame.address == Overhead::Counting as u64 { stack.cost } else { Cost::default() };
        }
    });
    Some((calls, counting, all))
}

pub fn describe(selection: &Selection<'_>) -> Option<String> {
    let ((calls, counting, all), (functions, _)) = (overhead(selection)?, coverage(selection.profile));
    let cost = match counting.samples {
        0 => "no sample landed in the counting".to_owned(),
        _ => format!(
            "counting cost about {} a call",
            show_each(counting.weight as f64 / calls.max(1) as f64, selection.chosen().unit)
        ),
    };
    let (share, weight) =
        (percent(all.weight, selection.total().weight), show_weight(all.weight, selection.chosen().unit));
    Some(format!(
        "{} in {}; {cost}; overhead {weight} ({share:.1}%)",
        show_count(calls),
        counted(functions, "counted function")
    ))
}

pub fn to_json(selection: &Selection<'_>) -> Value {
    overhead(selection).map_or(Value::Null, |(calls, counting, all)| {
        json!({
            "count": calls,
            "missed": selection.profile.calls.missed,
            "weight_per_call": (counting.samples > 0).then(|| counting.weight as f64 / calls.max(1) as f64),
            "overhead_weight": all.weight,
            "overhead_percent": percent(all.weight, selection.total().weight),
        })
    })
}

/// What went wrong while counting.
pub fn problems(profile: &Profile) -> impl Iterator<Item = Advice> {
    let missed = (profile.calls.missed > 0).then(|| {
        format!(
            "a table of counters filled up, and {} weren't counted; raise --calls-table",
            counted(profile.calls.missed, "call")
        )
    });
    let is_partial =
        !profile.calls.is_empty() && profile.recordings.iter().any(|recording| !recording.progress.finished);
    let partial =
        is_partial.then(|| "the call counts of an unfinished recording may cover only its first half".to_owned());
    profile
        .calls
        .problems
        .iter()
        .map(|text| crate::text::printable(text).into_owned())
        .chain(missed)
        .chain(partial)
        .map(Advice::Warning)
}

pub fn advise(selection: &Selection<'_>, advice: &mut Vec<Advice>) {
    if selection.counts.is_some() && selection.edges().is_none() {
        advice.push(Advice::Note(
            "calls are counted for whole processes, so only --pid, --process and --module keep the counts".to_owned(),
        ));
    }
    let is_stripped = |it: &&Coverage| it.level == Level::Exports && it.count() == 0;
    for coverage in selection.profile.calls.modules.iter().filter(is_stripped) {
        let name = selection.module(coverage.module).name();
        advice.push(Advice::Note(format!(
            "{name} is stripped and exports nothing; --calls={name}=all-functions counts its unnamed functions"
        )));
    }
    if let (counted_functions, skipped @ 1..) = coverage(selection.profile) {
        let all = show_count(counted_functions + skipped);
        advice.push(Advice::Note(format!(
            "{} of {all} couldn't be patched safely; `sampler report --skipped` lists them",
            counted(skipped, "function")
        )));
    }
}
