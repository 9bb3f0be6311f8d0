//! The views that group samples by where they were taken: process, thread, CPU and module.

use std::hash::Hash;

use super::costs::{self, Costs, Row};
use super::shape::Shape;
use super::table::{Style, Table};
use crate::machine::UNKNOWN_CPU;
use crate::profile::{Event, FrameId, ModuleId, ProcessId, ThreadId, Unit, WaitKind};
use crate::query::{Key, Selection};
use crate::text::hex;

fn grouped<'a, K: Copy + Ord + Hash>(
    selection: &'a Selection<'a>,
    group: impl Fn(&Key) -> K,
) -> Costs<'a, K> {
    let mut costs = Costs::new(selection);
    for (key, cost) in selection.stacks.entries() {
        costs.add(key.event, *cost, Some(group(key)), [group(key)]);
    }
    costs
}

pub fn processes(selection: &Selection<'_>, shape: &Shape) -> Table {
    let profile = selection.profile;
    let (mut costs, calls) = (
        grouped(selection, |key| profile.threads[key.thread.index()].process),
        selection.calls.by(|edge| Some(edge.process)),
    );
    calls.keys().for_each(|&process| costs.include(process));
    let rows = costs.sorted(shape.sort);
    let is_counted = |row: &Row<ProcessId>| {
        selection.calls.edges().is_some() && selection.calls.is_counted(row.key)
    };
    let process = |row: &Row<ProcessId>| &profile.processes[row.key.index()];
    costs::table("Processes", &rows, (selection, shape), false, |table| {
        table
            .both("calls", "Calls", Style::Exact, |row| {
                is_counted(row).then(|| calls.get(&row.key).copied().unwrap_or(0))
            })
            .both("pid", "PID", Style::Id, |row| process(row).pid)
            .both("process", "Process", Style::Name, |row| &process(row).name)
    })
}

#[derive(Clone, Copy, Default)]
struct ThreadTimes {
    running: u64,
    blocked: u64,
    preempted: u64,
}

pub fn threads(selection: &Selection<'_>, shape: &Shape) -> Table {
    let profile = selection.profile;
    let rows = grouped(selection, |key| key.thread).sorted(shape.sort);
    let thread = |row: &Row<ThreadId>| &profile.threads[row.key.index()];
    let mut times = vec![ThreadTimes::default(); profile.threads.len()];
    let wall = Event::find_measured(&profile.events, Event::WALL);
    for (key, cost) in selection
        .stacks
        .entries()
        .iter()
        .filter(|(key, _)| Some(key.event) == wall)
    {
        let times = &mut times[key.thread.index()];
        let time = match key.cause.map(|cause| profile.causes[cause.index()].kind) {
            None => &mut times.running,
            Some(WaitKind::Preempted) => &mut times.preempted,
            Some(_) => &mut times.blocked,
        };
        *time = time.saturating_add(cost.weight);
    }
    costs::table("Threads", &rows, (selection, shape), false, |mut table| {
        if wall.is_some() {
            let (of, style) = (
                |row: &Row<ThreadId>| times[row.key.index()],
                Style::Weight(Unit::Nanoseconds),
            );
            table = table
                .both("running", "running", style, |row| of(row).running)
                .both("blocked", "blocked", style, |row| of(row).blocked)
                .both("preempted", "preempted", style, |row| of(row).preempted);
        }
        table
            .both("pid", "PID", Style::Id, |row| {
                profile.process_of(row.key).pid
            })
            .both("tid", "TID", Style::Id, |row| thread(row).tid)
            .both("thread", "Thread", Style::Name, |row| &thread(row).name)
            .both("process", "Process", Style::Aside, |row| {
                &profile.process_of(row.key).name
            })
    })
}

pub fn cpus(selection: &Selection<'_>, shape: &Shape) -> Table {
    let rows = grouped(selection, |key| key.cpu).sorted(shape.sort);
    costs::table("CPUs", &rows, (selection, shape), false, |table| {
        table.both("cpu", "CPU", Style::Id, |row| {
            Some(row.key).filter(|&cpu| cpu != UNKNOWN_CPU)
        })
    })
}

pub fn modules(selection: &Selection<'_>, shape: &Shape) -> Table {
    let profile = selection.profile;
    let mut costs = Costs::new(selection);
    selection.stacks.for_each_of_every_event(|stack| {
        let module = |frame: &FrameId| profile.frames[frame.index()].module;
        let runs = stack.frames.chunk_by(|a, b| module(a) == module(b));
        costs.add(
            stack.key.event,
            stack.cost,
            stack.frames.first().map(module),
            runs.map(|run| module(&run[0])),
        );
    });
    let calls = selection
        .calls
        .by(|edge| Some(profile.frames[edge.callee.index()].module));
    calls.keys().for_each(|&module| costs.include(module));
    let level = |row: &Row<ModuleId>| {
        selection
            .calls
            .recorded
            .modules
            .get(&row.key)
            .map(|coverage| coverage.level)
    };
    let rows = costs.sorted(shape.sort);
    let module = |row: &Row<ModuleId>| selection.module(row.key);
    let source = |row: &Row<ModuleId>| {
        profile.name_sources[row.key.index()]
            .as_ref()
            .map(|source| source.description.as_str())
    };
    costs::table("Modules", &rows, (selection, shape), true, |table| {
        table
            .both("calls", "Calls", Style::Exact, |row| {
                level(row)
                    .and(selection.calls.edges())
                    .map(|_| calls.get(&row.key).copied().unwrap_or(0))
            })
            .both("module", "Module", Style::Name, |row| module(row).name())
            .both("level", "Counted", Style::Aside, |row| {
                level(row).map(|level| level.name())
            })
            .field("path", |row| &module(row).path)
            .field("build_id", |row| {
                (module(row).path.bytes() != b"[kernel]" && !module(row).build_id.is_empty())
                    .then(|| hex(&module(row).build_id))
            })
            .both("names", "Names from", Style::Aside, source)
    })
}
