//! Hotspots grouped by any of the keys of `perf report --sort`.

use rustc_hash::FxHashMap;

use super::costs::{self, Costs, Row};
use super::shape::{Shape, SortKey};
use super::table::{Style, Table, short_place};
use crate::machine::UNKNOWN_CPU;
use crate::profile::{FileId, FunctionId, Location, ModuleId, ThreadId};
use crate::query::{Apart, Selection};

/// What no key asks for is left at its default.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Group {
    /// The first of the threads that agree in the keys.
    thread: ThreadId,
    cpu: u32,
    module: Option<ModuleId>,
    function: Option<FunctionId>,
    file: Option<FileId>,
    line: u32,
}

pub fn apart(keys: &[SortKey]) -> Apart {
    let has_threads = keys
        .iter()
        .any(|key| matches!(key, SortKey::Tid | SortKey::ThreadName));
    match (has_threads, keys.contains(&SortKey::Cpu)) {
        (true, true) => Apart::Both,
        (true, false) => Apart::Threads,
        (false, true) => Apart::Cpus,
        (false, false) => Apart::Nothing,
    }
}

pub fn grouped(selection: &Selection<'_>, shape: &Shape) -> Table {
    let (profile, has) = (selection.profile, |key| shape.keys.contains(&key));
    let mut firsts = FxHashMap::default();
    let first = |id: ThreadId| {
        let thread = &profile.threads[id.index()];
        let keys = (
            has(SortKey::Pid).then(|| profile.process_of(id).pid),
            has(SortKey::Tid).then_some(thread.tid),
            (has(SortKey::ThreadName) || has(SortKey::Tid)).then_some(&thread.name),
        );
        *firsts.entry(keys).or_insert(id)
    };
    let threads: Vec<_> = (0..profile.threads.len())
        .map(ThreadId::new)
        .map(first)
        .collect();
    let mut costs = Costs::new(selection);
    selection.stacks.for_each_of_every_event(|stack| {
        let group = |step: &Location| Group {
            thread: threads[stack.key.thread.index()],
            cpu: stack.key.cpu,
            module: (selection.function(step.function).map(|it| it.module))
                .filter(|_| has(SortKey::Module)),
            function: has(SortKey::Function).then_some(step.function),
            file: step
                .file
                .filter(|_| has(SortKey::File) || has(SortKey::Line)),
            line: if has(SortKey::Line) { step.line } else { 0 },
        };
        costs.add(
            stack.key.event,
            stack.cost,
            stack.path.last().map(group),
            stack.path.iter().map(group),
        );
    });
    let rows = costs.shown(shape);
    let thread = |row: &Row<Group>| &profile.threads[row.key.thread.index()];
    let file = |row: &Row<Group>| Some(&profile.files[row.key.file?.index()].path);
    let has_total = !shape.self_only
        && [
            SortKey::Module,
            SortKey::Function,
            SortKey::File,
            SortKey::Line,
        ]
        .into_iter()
        .any(has);
    costs::table("Hotspots", &rows, (selection, shape), has_total, |table| {
        shape.keys.iter().fold(table, |table, key| match key {
            SortKey::Pid => table.both("pid", "PID", Style::Id, |row| {
                profile.process_of(row.key.thread).pid
            }),
            SortKey::Tid if has(SortKey::ThreadName) => {
                table.both("tid", "TID", Style::Id, |row| thread(row).tid)
            }
            SortKey::Tid => (table.both("tid", "TID", Style::Id, |row| thread(row).tid)).both(
                "thread",
                "Thread",
                Style::Plain,
                |row| &thread(row).name,
            ),
            SortKey::ThreadName => {
                table.both("thread", "Thread", Style::Plain, |row| &thread(row).name)
            }
            SortKey::Cpu => table.both("cpu", "CPU", Style::Id, |row| {
                Some(row.key.cpu).filter(|&cpu| cpu != UNKNOWN_CPU)
            }),
            SortKey::Module => table.both("module", "Module", Style::Name, |row| {
                Some(selection.module(row.key.module?).name())
            }),
            SortKey::Function => table.function("function", "Function", selection, |row| {
                row.key.function.unwrap_or_default()
            }),
            SortKey::File if has(SortKey::Line) => table,
            SortKey::File => table.both("file", "File", Style::Name, file),
            SortKey::Line => table
                .column("Line", Style::Name, |row| {
                    short_place(file(row), row.key.line)
                })
                .field("file", file)
                .field("line", |row| Some(row.key.line).filter(|&line| line != 0)),
        })
    })
}
