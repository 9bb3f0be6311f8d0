//! The views that group samples by where they were taken: process, thread, CPU and module.

use std::collections::BTreeSet;
use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::commands::Commands;
use super::costs::{self, Costs, Row};
use super::shape::{By, Shape};
use super::table::{Style, Table};
use crate::machine::UNKNOWN_CPU;
use crate::profile::{Event, FrameId, ModuleId, ProcessId, Rate, Unit, WaitKind};
use crate::query::{Key, Selection};
use crate::text::{Text, hex};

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

/// By entry: the one that stands for it, which with `--by name` is the first of its name.
fn stand_ins<'a>(names: impl Iterator<Item = &'a Text>, shape: &Shape) -> Vec<usize> {
    let mut firsts = FxHashMap::default();
    let stand_in = |(index, name)| match shape.by {
        By::Name => *firsts.entry(name).or_insert(index),
        _ => index,
    };
    names.enumerate().map(stand_in).collect()
}

/// By stand-in: the entries with a cost that it stands for.
fn members(stand_ins: &[usize], entries: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
    let mut members = vec![Vec::new(); stand_ins.len()];
    for entry in entries.collect::<BTreeSet<_>>() {
        members[stand_ins[entry]].push(entry);
    }
    members
}

fn only(members: &[usize]) -> Option<usize> {
    members.first().copied().filter(|_| members.len() == 1)
}

pub fn processes(selection: &Selection<'_>, shape: &Shape) -> Table {
    let profile = selection.profile;
    let stand_ins = stand_ins(profile.processes.iter().map(|it| &it.name), shape);
    let of = |key: &Key| profile.threads[key.thread.index()].process.index();
    let (mut costs, calls) = (
        grouped(selection, |key| stand_ins[of(key)]),
        selection.calls.by(|edge| Some(edge.process)),
    );
    let called = || calls.keys().map(|process| process.index());
    called().for_each(|process| costs.include(stand_ins[process]));
    let sampled = selection.stacks.entries().iter().map(|(key, _)| of(key));
    let members = members(&stand_ins, sampled.chain(called()));
    let (rows, commands) = (costs.shown(shape), Commands::of(profile));
    let count_of = |&process: &usize| {
        let process = ProcessId::new(process);
        (selection.calls.edges().is_some() && selection.calls.is_counted(process))
            .then(|| calls.get(&process).copied().unwrap_or(0))
    };
    let single = |row: &Row<usize>| only(&members[row.key]).map(ProcessId::new);
    let life = |row: &Row<usize>| profile.life_of(single(row)?);
    let span = |row: &Row<usize>| Some(profile.span_of(life(row)?));
    let elapsed = |row: &Row<usize>| span(row).map(|span| span.end - span.start);
    let ppid = |row: &Row<usize>| Some(life(row)?.ppid).filter(|&pid| pid > 0);
    let name = |row: &Row<usize>| &profile.processes[row.key].name;
    // Those of a server that was attached to all last as long as the recording.
    let have_times = profile
        .lives
        .iter()
        .any(|life| life.start > 0 || life.end.is_some());
    let (time, is_full) = (
        Style::Weight(Unit::Nanoseconds),
        !shape.is_brief && shape.by != By::Name,
    );
    costs::table(
        "Processes",
        &rows,
        (selection, shape),
        false,
        |mut table| {
            table = table
                .both("calls", "Calls", Style::Exact, |row| {
                    members[row.key]
                        .iter()
                        .filter_map(count_of)
                        .reduce(u64::saturating_add)
                })
                .column("Start", time, |row| {
                    span(row)
                        .filter(|_| have_times && is_full)
                        .map(|span| span.start)
                })
                .column("Elapsed", time, |row| {
                    elapsed(row).filter(|_| have_times && shape.by != By::Name)
                });
            if shape.by == By::Name {
                table = (table.column("Count", Style::Id, |row| members[row.key].len() as u64))
                    .last_field("count", |row| members[row.key].len() as u64);
            }
            table
                .both("pid", "PID", Style::Id, |row| {
                    Some(profile.processes[single(row)?.index()].pid)
                })
                .column("Parent", Style::Aside, |row| ppid(row).filter(|_| is_full))
                .column("Process", Style::Name, |row| match life(row) {
                    Some(life) if shape.by != By::Name => {
                        commands.cell(String::new(), life, shape.is_brief)
                    }
                    _ => name(row).into(),
                })
                .field("process", name)
                .last_field("command", |row| life(row)?.command_line())
                .last_field("ppid", ppid)
                .last_field("start", |row| Some(span(row)?.start))
                .last_field("elapsed", elapsed)
        },
    )
}

#[derive(Clone, Copy, Default)]
struct ThreadTimes {
    running: u64,
    blocked: u64,
    preempted: u64,
    /// The part of `blocked` that is only for work to come.
    idle: u64,
}

pub fn threads(selection: &Selection<'_>, shape: &Shape) -> Table {
    let profile = selection.profile;
    let stand_ins = stand_ins(profile.threads.iter().map(|it| &it.name), shape);
    let rows = grouped(selection, |key| stand_ins[key.thread.index()]).shown(shape);
    let sampled = selection.stacks.entries().iter();
    let members = members(&stand_ins, sampled.map(|(key, _)| key.thread.index()));
    let process = |row: &Row<usize>| {
        let mut all = members[row.key]
            .iter()
            .map(|&thread| profile.threads[thread].process);
        all.next().filter(|first| all.all(|other| other == *first))
    };
    let commands = Commands::of(profile);
    let mut times = vec![ThreadTimes::default(); profile.threads.len()];
    let wall = Event::find_measured(&profile.events, Event::WALL);
    for (key, cost) in selection
        .stacks
        .entries()
        .iter()
        .filter(|(key, _)| Some(key.event) == wall)
    {
        let times = &mut times[stand_ins[key.thread.index()]];
        let time = match key.cause.map(|cause| profile.causes[cause.index()].kind) {
            None => &mut times.running,
            Some(WaitKind::Preempted) => &mut times.preempted,
            Some(_) => &mut times.blocked,
        };
        *time = time.saturating_add(cost.weight);
        times.idle = times
            .idle
            .saturating_add(if key.is_idle { cost.weight } else { 0 });
    }
    costs::table("Threads", &rows, (selection, shape), false, |mut table| {
        if wall.is_some() {
            let (of, style) = (
                |row: &Row<usize>| times[row.key],
                Style::Weight(Unit::Nanoseconds),
            );
            // Beside a clock's samples it would be a second figure for the same thing.
            let is_clock = selection.chosen().unit == Unit::Nanoseconds
                && selection.chosen().rate != Rate::Measured;
            table = table
                .field("running", |row| of(row).running)
                .column("Running", style, |row| (!is_clock).then(|| of(row).running))
                .field("blocked", |row| of(row).blocked)
                .column("Blocked", style, |row| {
                    of(row).blocked.saturating_sub(of(row).idle)
                })
                .column("Idle", style, |row| {
                    Some(of(row).idle).filter(|&idle| idle > 0)
                })
                .last_field("idle", |row| of(row).idle)
                .both("preempted", "Preempted", style, |row| of(row).preempted);
        }
        if shape.by == By::Name {
            table = (table.column("Count", Style::Id, |row| members[row.key].len() as u64))
                .last_field("count", |row| members[row.key].len() as u64);
        }
        let has_several = profile.processes.iter().filter(|it| it.pid >= 0).count() > 1;
        let pid = |row: &Row<usize>| Some(profile.processes[process(row)?.index()].pid);
        table
            .field("pid", pid)
            .column("PID", Style::Id, |row| pid(row).filter(|_| has_several))
            .both("tid", "TID", Style::Id, |row| {
                Some(profile.threads[only(&members[row.key])?].tid)
            })
            .both("thread", "Thread", Style::Name, |row| {
                &profile.threads[row.key].name
            })
            .field("process", |row| {
                Some(&profile.processes[process(row)?.index()].name)
            })
            .column("Process", Style::Aside, |row| {
                Some(commands.label(process(row).filter(|_| has_several)?))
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
        let frames = match selection.filters.mine {
            true => &stack.frames[selection.stacks.charged(stack.frames)..],
            false => stack.frames,
        };
        let runs = frames.chunk_by(|a, b| module(a) == module(b));
        costs.add(
            stack.key.event,
            stack.cost,
            frames.first().map(module),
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
    let rows = costs.shown(shape);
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
            .field("names", source)
            .column("Names from", Style::Aside, |row| {
                // That path only repeats the build id.
                let text = source(row).filter(|_| !shape.is_brief)?;
                Some(
                    text.split_once(": ")
                        .filter(|(_, path)| {
                            path.contains("/.build-id/") || path.ends_with("/debuginfo")
                        })
                        .map_or(text, |(how, _)| how),
                )
            })
    })
}
