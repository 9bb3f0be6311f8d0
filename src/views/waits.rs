//! The waits view: time off a CPU by kind, by object, and by the program's own function that
//! waited.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::costs::{LEAST_IN_AN_EXTRACT, cost_fields};
use super::shape::Shape;
use super::table::{Builder, Style, Table};
use crate::profile::{FunctionId, Unit, WaitKind};
use crate::query::{Cost, Selection, is_runtime};
use crate::text::Text;
use crate::units::percent;

pub struct Row<'a> {
    pub kind: WaitKind,
    pub object: Option<&'a Text>,
    pub function: FunctionId,
    pub cost: Cost,
    /// The weight of those that were for a thread or a process to end, and so only repeat its time.
    pub joining: u64,
    /// And of those for a lock that another thread held.
    pub contending: u64,
}

/// The costliest first.
pub fn rows<'a>(selection: &Selection<'a>, event: u16) -> Vec<Row<'a>> {
    let profile = selection.profile;
    let is_own: Vec<_> = (0..profile.functions.len())
        .map(|index| !is_runtime(profile, FunctionId::new(index)))
        .collect();
    let named = |parts: &[&str]| {
        let names = profile
            .functions
            .iter()
            .map(|function| function.name.decoded());
        Vec::from_iter(names.map(|name| parts.iter().any(|part| name.contains(part))))
    };
    let is_join = named(&[
        "pthread_join",
        "pthread_clockjoin",
        "thread::join",
        "JoinInner",
    ]);
    let is_mutex = named(&["mutex_lock", "rwlock_", "lock_contended", "lock_slow"]);
    let mut sums = BTreeMap::new();
    selection.stacks.for_each_of_every_event(|stack| {
        let Some(cause) = stack.key.cause.filter(|_| stack.key.event == event) else {
            return;
        };
        let own = stack
            .path
            .iter()
            .rfind(|step| is_own.get(step.function.index()) == Some(&true));
        let (cause, function) = (
            &profile.causes[cause.index()],
            own.unwrap_or(&stack.path[stack.path.len() - 1]).function,
        );
        let (kind, object) = (cause.kind, cause.object.as_ref());
        let row = sums.entry((kind, object, function)).or_insert(Row {
            kind,
            object,
            function,
            cost: Cost::default(),
            joining: 0,
            contending: 0,
        });
        let is_in = |functions: &[bool]| {
            let mut steps = stack
                .frames
                .iter()
                .flat_map(|&frame| profile.locations(frame));
            kind == WaitKind::Lock && steps.any(|step| functions[step.function.index()])
        };
        row.cost += stack.cost;
        if kind == WaitKind::Child || is_in(&is_join) {
            row.joining = row.joining.saturating_add(stack.cost.weight);
        } else if is_in(&is_mutex) {
            row.contending = row.contending.saturating_add(stack.cost.weight);
        }
    });
    let mut rows: Vec<_> = sums.into_values().collect();
    rows.sort_by_key(|row| Reverse(row.cost.weight));
    rows
}

/// Those that matter for an extract. Joins only do if nothing else explains the time.
pub fn main_rows<'a>(selection: &Selection<'a>) -> Vec<Row<'a>> {
    let mut rows = selection
        .wait_event()
        .map_or(Vec::new(), |event| rows(selection, event));
    let is_join = |row: &Row<'_>| row.joining > row.cost.weight / 2;
    let sum = |rows: &[Row<'_>]| {
        rows.iter()
            .filter(|row| !is_join(row))
            .fold(0, |sum: u64, row| sum.saturating_add(row.cost.weight))
    };
    let others = sum(&rows);
    if rows
        .first()
        .is_some_and(|top| others >= top.cost.weight / 4)
    {
        rows.retain(|row| !is_join(row));
    }
    rows.retain(|row| percent(row.cost.weight, others) >= LEAST_IN_AN_EXTRACT || is_join(row));
    rows
}

pub fn waits(selection: &Selection<'_>, shape: &Shape) -> Table {
    table(&rows(selection, selection.event), selection, shape)
}

/// An extract has no shares, since it may leave out much of the whole.
pub fn table(rows: &[Row<'_>], selection: &Selection<'_>, shape: &Shape) -> Table {
    let (whole, time) = (selection.total().weight, Style::Weight(Unit::Nanoseconds));
    let share = |row: &Row<'_>| (!shape.is_brief).then(|| percent(row.cost.weight, whole));
    let builder = Builder::new("Waits", rows, shape)
        .column("Share", Style::Percent, share)
        .column("", Style::Bar, share)
        .column("Time", time, |row| row.cost.weight)
        .both("count", "Count", Style::Weight(Unit::Count), |row| {
            row.cost.waits
        })
        .both("max", "Longest", time, |row| row.cost.longest)
        .both("kind", "Kind", Style::Plain, |row| row.kind.name())
        .both("object", "Object", Style::Name, |row| row.object)
        .function("function", "Function", selection, |row| row.function);
    cost_fields(builder, selection, |row| (row.cost, row.cost)).finish()
}
