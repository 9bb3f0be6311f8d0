//! The blame view: who made each thread wait, and what that one was doing meanwhile.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::commands::Commands;
use super::costs::cost_fields;
use super::report::Report;
use super::shape::{Shape, Sort};
use super::table::{Builder, Cell, Style};
use crate::profile::{CauseId, Doing, FunctionId, StackId, Thread, ThreadId, Unit, WaitKind};
use crate::query::{Cost, Selection};
use crate::text::Text;
use crate::units::{percent, show_nanoseconds, show_share};

/// In percent. Each hand-over of a lock leaves a few microseconds in odd places.
const LEAST_SHOWN: f64 = 0.05;

/// The end of a chain of waits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Culprit {
    pub thread: ThreadId,
    pub doing: Doing,
    pub is_inferred: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Blamed {
    pub thread: ThreadId,
    pub stack: StackId,
    pub cause: CauseId,
    pub is_idle: bool,
    pub culprit: Option<Culprit>,
}

/// All the waits that another thread can have caused. An idle one is only kept if it has a culprit.
pub fn sums(selection: &Selection<'_>, keeps_idle: bool) -> Result<FxHashMap<Blamed, Cost>> {
    let (profile, waiting) = (selection.profile, &selection.filter.waiting);
    let (chains, mut sums) = (waiting.chains(profile)?, FxHashMap::<_, Cost>::default());
    selection.for_each_sample(|sample| {
        let Some(wait) = sample
            .wait
            .filter(|_| Some(sample.event) == selection.wait_event())
        else {
            return;
        };
        let is_idle = !keeps_idle && waiting.is_idle(sample);
        let mut add = |culprit, weight| {
            let key = Blamed {
                thread: sample.thread,
                stack: sample.stack,
                cause: wait.cause,
                is_idle,
                culprit,
            };
            *sums.entry(key).or_default() += Cost {
                samples: 1,
                weight,
                longest: wait.longest,
                began: wait.began,
                ..Cost::default()
            };
        };
        let mut left = sample.weight;
        if let Some(blame) = wait.blame {
            chains.follow(
                sample.thread,
                sample.time..sample.time.saturating_add(sample.weight),
                blame,
                &mut |link| {
                    if link.is_last && link.weight > 0 {
                        add(
                            Some(Culprit {
                                thread: link.thread,
                                doing: link.doing,
                                is_inferred: link.is_inferred,
                            }),
                            link.weight,
                        );
                        left = left.saturating_sub(link.weight);
                    }
                },
            );
        }
        let kind = profile.causes[wait.cause.index()].kind;
        if left > sample.weight / 1000 && !is_idle && kind.may_have_culprit() {
            add(None, left);
        }
    })?;
    Ok(sums)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct By<'a> {
    /// People get one row for all the threads of a name.
    thread: Option<ThreadId>,
    name: &'a Text,
    /// People get one row for waiting for a CPU.
    function: Option<FunctionId>,
    /// `None` for running.
    state: Option<WaitKind>,
    is_inferred: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Row<'a> {
    is_idle: bool,
    function: FunctionId,
    kind: WaitKind,
    object: Option<&'a Text>,
    by: Option<By<'a>>,
}

/// A main thread goes by its process, which says more.
pub fn labels(selection: &Selection<'_>) -> Vec<Text> {
    let (profile, commands) = (selection.profile, Commands::of(selection.profile));
    let label = |thread: &Thread| {
        let process = &profile.processes[thread.process.index()];
        let is_main = thread.tid == process.pid && profile.processes.len() > 1;
        if is_main {
            commands.label(thread.process)
        } else {
            thread.name.clone()
        }
    };
    profile.threads.iter().map(label).collect()
}

pub fn blame(selection: &Selection<'_>, shape: &Shape) -> Result<Report> {
    let (profile, waiters, labels) = (selection.profile, selection.waiters(), labels(selection));
    let (mut rows, mut functions) = (BTreeMap::<_, Cost>::new(), FxHashMap::default());
    let mut function_of = |stack, is_blocked: bool| {
        *functions.entry((stack, is_blocked)).or_insert_with(|| {
            let path = selection.stacks.path_of(stack);
            if is_blocked {
                waiters.of(&path).function
            } else {
                waiters.innermost(&path)
            }
        })
    };
    let sums = sums(selection, shape.keeps_idle)?;
    // For people, the objects of a place that has many are left out.
    let mut objects = FxHashMap::<_, BTreeSet<_>>::default();
    for blamed in sums.keys() {
        objects
            .entry(function_of(blamed.stack, true))
            .or_default()
            .insert(blamed.cause);
    }
    for (
        Blamed {
            stack,
            cause,
            is_idle,
            culprit,
            ..
        },
        cost,
    ) in sums
    {
        let by = culprit.map(
            |Culprit {
                 thread,
                 doing,
                 is_inferred,
             }| {
                let state = doing.cause.map(|cause| profile.causes[cause.index()].kind);
                let is_queued = state == Some(WaitKind::Preempted);
                By {
                    thread: (!shape.for_people).then_some(thread),
                    name: if shape.for_people {
                        &labels[thread.index()]
                    } else {
                        &profile.threads[thread.index()].name
                    },
                    function: (!(is_queued && shape.for_people))
                        .then(|| function_of(doing.stack, state.is_some() && !is_queued)),
                    state,
                    is_inferred,
                }
            },
        );
        let (cause, function) = (&profile.causes[cause.index()], function_of(stack, true));
        let object = cause
            .object
            .as_ref()
            .filter(|_| !shape.for_people || objects[&function].len() <= 3);
        *rows
            .entry(Row {
                is_idle,
                function,
                kind: cause.kind,
                object,
                by,
            })
            .or_default() += cost;
    }
    let mut rows: Vec<_> = rows.into_iter().collect();
    rows.sort_by_key(|(row, cost)| {
        (
            row.is_idle,
            Reverse((
                if shape.sort == Sort::Max {
                    cost.longest
                } else {
                    0
                },
                cost.weight,
            )),
        )
    });
    let sum = |is_counted: fn(&Row<'_>) -> bool| {
        let counted = rows.iter().filter(|(row, _)| is_counted(row));
        counted.fold(0, |sum: u64, (_, cost)| sum.saturating_add(cost.weight))
    };
    let (whole, known, inferred) = (
        sum(|_| true),
        sum(|row| row.by.is_some()),
        sum(|row| row.by.is_some_and(|by| by.is_inferred)),
    );
    if shape.for_people && shape.sort != Sort::Max {
        rows.retain(|(_, cost)| percent(cost.weight, whole) >= LEAST_SHOWN);
    }
    let time = Style::Weight(Unit::Nanoseconds);
    let thread = |row: &Row<'_>| Some(&profile.threads[row.by?.thread?.index()]);
    let state = |by: By<'_>| by.state.map_or("running", WaitKind::name);
    let builder = Builder::new("", &rows, shape)
        .column("Share", Style::Percent, |(_, cost)| {
            percent(cost.weight, whole)
        })
        .column("Time", time, |(_, cost)| cost.weight)
        .column("Longest", time, |(_, cost)| {
            (shape.sort == Sort::Max).then_some(cost.longest)
        })
        .column("At", time, |(_, cost)| {
            (shape.sort == Sort::Max).then_some(cost.began)
        })
        .function("function", "Waits in", selection, |(row, _)| row.function)
        .field("kind", |(row, _)| row.kind.name())
        .field("object", |(row, _)| row.object)
        .column("For", Style::Aside, |(row, _)| {
            let object = row
                .object
                .map_or_else(|| row.kind.name().to_owned(), Text::to_string);
            Cell::prose(if row.is_idle {
                format!("work ({object})")
            } else {
                object
            })
        })
        .field("by_tid", |(row, _)| Some(thread(row)?.tid))
        .field("by_thread", |(row, _)| Some(row.by?.name))
        .column("Because of", Style::Name, |(row, _)| {
            Cell::prose(row.by.map_or("nobody known".to_owned(), |by| {
                format!("{}{}", if by.is_inferred { "~" } else { "" }, by.name)
            }))
        })
        .column("Which was", Style::Plain, |(row, _)| row.by.map(state))
        .column("In", Style::Name, |(row, _)| {
            Some(selection.name(row.by?.function?))
        })
        .function_field("by_function", selection, |(row, _)| row.by?.function)
        .field("inferred", |(row, _)| row.by.map(|by| by.is_inferred))
        .field("by_state", |(row, _)| row.by.map(state))
        .field("by_pid", |(row, _)| {
            Some(profile.processes[thread(row)?.process.index()].pid)
        })
        .field("idle", |(row, _)| row.is_idle)
        .field("max", |(_, cost)| cost.longest)
        .field("max_start", |(_, cost)| cost.began);
    let mut report = Report::of(
        "blame",
        selection,
        cost_fields(builder, selection, |(_, cost)| (*cost, *cost)).finish(),
    );
    report.tables[0].title = format!(
        "Blame: {} of waiting that another thread can cause; {} has a culprit",
        show_nanoseconds(whole),
        show_share(known, whole)
    );
    report.last_facts.extend((inferred > 0).then(|| {
        (
            "~",
            "inferred: it was the only thread that was running and could have ended the wait"
                .to_owned(),
        )
    }));
    report.last_facts.extend((percent(whole - known, whole) >= 25.0).then(|| {
        ("Nobody", "a disk, a timer or an unrecorded task, or one of several threads that were running; root can tell which".to_owned())
    }));
    Ok(report)
}
