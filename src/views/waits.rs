//! The waits view: time off a CPU by kind, by object, and by the program's own function that
//! waited.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::costs::{LEAST_IN_AN_EXTRACT, cost_fields};
use super::shape::{Shape, Sort};
use super::table::{Builder, Cell, Style, Table};
use crate::profile::{FunctionId, Location, Unit, WaitKind};
use crate::query::{Cost, Manner, Selection, Waiter, Waiters};
use crate::text::Text;
use crate::units::{percent, show_nanoseconds};

pub struct Row<'a> {
    pub kind: WaitKind,
    pub object: Option<&'a Text>,
    /// `None` in the one row that people get for waiting for a CPU, which strikes anywhere.
    pub waiter: Option<Waiter>,
    pub cost: Cost,
    /// These two are of its costliest stack.
    pub manner: Manner,
    purpose: Option<[FunctionId; 2]>,
    costliest: u64,
    /// How many more objects it stands for.
    others: usize,
}

/// Above a generic wait there are often layers of locking. The outermost of those and its caller
/// say best what is being waited for.
fn purpose(
    selection: &Selection<'_>,
    waiters: &Waiters<'_>,
    path: &[Location],
    waiter: Waiter,
) -> Option<[FunctionId; 2]> {
    let is_named = |id: &FunctionId| selection.function(*id).is_some_and(|it| it.named);
    let is_layer = |id: &FunctionId| {
        let name = selection.bare_name(*id).decoded().to_lowercase();
        ["wait", "lock", "sleep", "latch"]
            .iter()
            .any(|word| name.contains(word))
    };
    let above: Vec<_> = waiters
        .own(path)
        .skip_while(|&id| id != waiter.function)
        .filter(is_named)
        .collect();
    let layers = above.iter().take_while(|id| is_layer(id)).count();
    Some([*above.get(layers.checked_sub(1)?)?, *above.get(layers)?])
        .filter(|_| layers > 1 && waiter.via.is_some())
}

/// The costliest first.
pub fn rows<'a>(selection: &Selection<'a>, event: u16, for_people: bool) -> Vec<Row<'a>> {
    let (profile, waiters, mut sums) = (selection.profile, selection.waiters(), BTreeMap::new());
    selection.stacks.for_each_of_every_event(|stack| {
        let Some(id) = stack.key.cause.filter(|_| stack.key.event == event) else {
            return;
        };
        let (kind, object) = (
            profile.causes[id.index()].kind,
            profile.causes[id.index()].object.as_ref(),
        );
        let waiter = match kind {
            WaitKind::Preempted if for_people => None,
            WaitKind::Preempted => Some(Waiter {
                function: waiters.innermost(stack.path),
                via: None,
            }),
            _ => Some(waiters.of(stack.path)),
        };
        let row = sums.entry((kind, object, waiter)).or_insert(Row {
            kind,
            object,
            waiter,
            cost: Cost::default(),
            manner: Manner::Other,
            purpose: None,
            costliest: 0,
            others: 0,
        });
        row.cost += stack.cost;
        if stack.cost.weight > row.costliest {
            (row.costliest, row.manner) =
                (stack.cost.weight, waiters.manners.of(stack.key.stack, id));
            row.purpose =
                waiter.and_then(|waiter| purpose(selection, &waiters, stack.path, waiter));
        }
    });
    let mut rows: Vec<_> = sums.into_values().collect();
    if for_people {
        rows = join_objects(rows);
    }
    rows.sort_by_key(|row| Reverse(row.cost.weight));
    rows
}

/// A server has a socket for each client, and all are waited for in one place.
fn join_objects(rows: Vec<Row<'_>>) -> Vec<Row<'_>> {
    const MOST_OBJECTS: usize = 3;
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    rows.into_iter()
        .for_each(|row| groups.entry((row.kind, row.waiter)).or_default().push(row));
    let mut joined = Vec::new();
    for mut group in groups.into_values() {
        group.sort_by_key(|row| Reverse(row.cost.weight));
        let sum = group
            .iter()
            .fold(0, |sum: u64, row| sum.saturating_add(row.cost.weight));
        // One that stands out keeps its row.
        let kept = group
            .iter()
            .take_while(|row| row.cost.weight > sum / 2)
            .count();
        let others = group.split_off(if group.len() > MOST_OBJECTS {
            kept
        } else {
            group.len()
        });
        joined.append(&mut group);
        joined.extend(others.into_iter().reduce(|mut first, other| {
            first.cost += other.cost;
            first.others += 1;
            first
        }));
    }
    joined
}

/// Those that matter for an extract. Joins only do if nothing else explains the time.
pub fn main_rows<'a>(selection: &Selection<'a>) -> Vec<Row<'a>> {
    let mut rows =
        (selection.wait_event()).map_or(Vec::new(), |event| rows(selection, event, true));
    let is_join = |row: &Row<'_>| row.manner == Manner::Join;
    let others = rows.iter().filter(|row| !is_join(row));
    let others = others.fold(0, |sum: u64, row| sum.saturating_add(row.cost.weight));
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
    let mut rows = rows(selection, selection.event, shape.for_people);
    if shape.sort == Sort::Max {
        rows.sort_by_key(|row| Reverse(row.cost.longest));
    }
    table(&rows, selection, shape)
}

impl Row<'_> {
    /// Its function, with what that was called for.
    pub fn place(&self, selection: &Selection<'_>) -> Option<String> {
        let name = selection.name(self.waiter?.function);
        Some(
            match self.purpose.map(|ids| ids.map(|id| selection.name(id))) {
                Some([layer, caller]) => format!("{name}, for {layer} in {caller}"),
                None => name.to_string(),
            },
        )
    }

    /// Whether it is a program's own kind of lock, built on a generic wait.
    pub fn is_for_a_lock(&self, selection: &Selection<'_>) -> bool {
        self.purpose.is_some_and(|[layer, _]| {
            selection
                .bare_name(layer)
                .decoded()
                .to_lowercase()
                .replace("block", "")
                .contains("lock")
        })
    }

    pub fn objects(&self) -> Option<String> {
        let first = self.object?;
        Some(if self.others == 0 {
            first.to_string()
        } else {
            format!("{first}, and {} others", self.others)
        })
    }
}

/// An extract has no shares, since it may leave out much of the whole.
pub fn table(rows: &[Row<'_>], selection: &Selection<'_>, shape: &Shape) -> Table {
    let (whole, time) = (selection.total().weight, Style::Weight(Unit::Nanoseconds));
    let (is_full, by_max) = (!shape.is_brief, shape.sort == Sort::Max);
    let share = |row: &Row<'_>| (is_full && !by_max).then(|| percent(row.cost.weight, whole));
    let builder = Builder::new("Waits", rows, shape)
        .column("Share", Style::Percent, share)
        .column("", Style::Bar, share)
        .column("Time", time, |row| row.cost.weight)
        .both("count", "Count", Style::Weight(Unit::Count), |row| {
            row.cost.waits
        })
        .both("max", "Longest", time, |row| row.cost.longest)
        .column(
            "At",
            if by_max { Style::Plain } else { Style::Aside },
            |row| is_full.then(|| format!("{:>7}", show_nanoseconds(row.cost.began))),
        )
        .both("kind", "Kind", Style::Plain, |row| row.kind.name())
        .field("object", |row| row.object)
        .column("Function", Style::Name, |row| {
            match row.place(selection).zip(row.purpose) {
                Some((place, [layer, _])) => Cell::Abridged {
                    prefix: String::new(),
                    whole: place.into(),
                    brief: selection.name(layer).to_string().into(),
                },
                None => row.waiter.map(|it| selection.name(it.function)).into(),
            }
        })
        .column("Object", Style::Name, |row| {
            row.objects().map_or(Cell::Null, Cell::prose)
        })
        .function_field("function", selection, |row| Some(row.waiter?.function))
        .last_field("max_start", |row| row.cost.began)
        .last_field("via", |row| Some(selection.name(row.waiter?.via?)));
    cost_fields(builder, selection, |row| (row.cost, row.cost)).finish()
}
