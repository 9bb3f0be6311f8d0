//! The callers view: who calls a function, and whom it calls.
//!
//! An edge counts a sample once, however often recursion puts that edge on the stack.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::call_graph::ends_of;
use super::costs::{Costs, Row, cost_fields, gauge};
use super::shape::{Shape, Sort};
use super::table::{Builder, Style, Table};
use crate::profile::{FunctionId, Location, grouped, without_region_number};
use crate::query::{Selection, matching};
use crate::shorten::shorten;
use crate::text::Text;
use crate::units::percent;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Role {
    Caller,
    Subject,
    Callee,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Key {
    /// Which of the namesakes it is about.
    block: usize,
    role: Role,
    function: FunctionId,
}

/// The functions that `--function` means.
struct Subjects {
    /// By function.
    blocks: Vec<Option<usize>>,
    /// What picks each block alone. Empty if there is only one.
    names: Vec<Text>,
    /// The same for the namesakes that share their block with functions of other names.
    summed: Vec<Text>,
}

impl Subjects {
    /// Whoever asks for several names wants their sum. Whoever asks for one may not know that it
    /// is several functions.
    fn new(selection: &Selection<'_>, shape: &Shape) -> Self {
        let matches = matching(selection.profile, &shape.function);
        let ids = selection.profile.functions_in_use();
        let families = grouped(ids.filter(|id| matches[id.index()]), |&id| {
            let name = selection.bare_name(id).bytes();
            without_region_number(name).unwrap_or(name)
        });
        let mut subjects = Self {
            blocks: matches.iter().map(|it| it.then_some(0)).collect(),
            names: Vec::new(),
            summed: Vec::new(),
        };
        let is_one_name = families.len() == 1;
        for family in families {
            let module = |&id: &FunctionId| selection.module_name(id).unwrap_or_default();
            let shows_module = family.iter().any(|id| module(id) != module(&family[0]));
            let name = |id: &FunctionId| match selection.name(*id) {
                name if shows_module => [name.bytes(), b" [", module(id).bytes(), b"]"]
                    .concat()
                    .into(),
                name => name.clone(),
            };
            let namesakes = grouped(family.iter().copied(), name);
            let names = namesakes.iter().map(|ids| name(&ids[0]));
            if namesakes.len() > 1 && is_one_name {
                subjects.names.extend(names);
                for (block, ids) in namesakes.iter().enumerate() {
                    ids.iter()
                        .for_each(|id| subjects.blocks[id.index()] = Some(block));
                }
            } else if namesakes.len() > 1 {
                subjects.summed.extend(names);
            }
        }
        subjects
    }

    /// The row of `function` in its `role` for `subject`, if that is one.
    fn key(&self, subject: FunctionId, role: Role, function: FunctionId) -> Option<Key> {
        Some(Key {
            block: (*self.blocks.get(subject.index())?)?,
            role,
            function,
        })
    }
}

pub fn namesakes_warning(selection: &Selection<'_>, shape: &Shape) -> Option<String> {
    let Subjects { names, summed, .. } = Subjects::new(selection, shape);
    let (names, what) = match names.is_empty() {
        true => (summed, "whose callers and callees are added up"),
        false => (names, "which are shown one after the other"),
    };
    let example = shorten(&names.first()?.to_string(), 200);
    Some(format!(
        "--function matches {} namesakes, {what}; pick one as in --function '{example}'",
        names.len()
    ))
}

pub fn callers(selection: &Selection<'_>, shape: &Shape) -> Table {
    let subjects = Subjects::new(selection, shape);
    let mut costs = Costs::new(selection);
    selection.stacks.for_each(|stack| {
        let edges = stack.path.windows(2).flat_map(|pair| {
            let (caller, callee) = (pair[0].function, pair[1].function);
            [
                subjects.key(callee, Role::Caller, caller),
                subjects.key(caller, Role::Callee, callee),
            ]
        });
        let subject = |step: &Location| subjects.key(step.function, Role::Subject, step.function);
        costs.add(
            stack.key.event,
            stack.cost,
            stack.path.last().and_then(subject),
            edges.chain(stack.path.iter().map(subject)).flatten(),
        );
    });
    let mut calls = FxHashMap::default();
    for role in [Role::Caller, Role::Subject, Role::Callee] {
        calls.extend(selection.calls.by(|edge| {
            let (site, callee) = ends_of(selection, edge)?;
            match role {
                Role::Caller => subjects.key(callee, role, site.function),
                Role::Subject => subjects.key(callee, role, callee),
                Role::Callee => subjects.key(site.function, role, callee),
            }
        }));
    }
    calls.keys().for_each(|&key| costs.include(key));
    let mut rows = costs.sorted(Sort::Total);
    let mut weights = vec![0; subjects.names.len().max(1)];
    for row in &rows {
        weights[row.key.block] = row.total.weight.max(weights[row.key.block]);
    }
    rows.sort_by_key(|Row { key, total, .. }| {
        let block = (Reverse(weights[key.block]), key.block);
        (block, key.role, Reverse((total.weight, calls.get(key))))
    });
    let through = |row: &Row<Key>| {
        if row.key.role == Role::Subject {
            row.own(selection)
        } else {
            row.total
        }
    };
    let whole = selection.total().weight;
    let of = |row: &Row<Key>| subjects.names.get(row.key.block);
    let builder = gauge(
        Builder::new("Callers and callees", &rows, shape),
        "Total",
        selection,
        |row| row.total,
    )
    .column("Self", Style::Percent, |row| {
        (row.key.role == Role::Subject).then(|| percent(through(row).weight, whole))
    })
    .both("calls", "Calls", Style::Exact, |row| {
        calls.get(&row.key).copied()
    })
    .both("role", "Role", Style::Plain, |row| {
        ["caller", "self", "callee"][row.key.role as usize]
    })
    .function("function", "Function", selection, |row| row.key.function)
    .both("module", "Module", Style::Aside, |row| {
        selection.module_name(row.key.function)
    })
    .column("Of", Style::Name, of)
    .last_field("of", of);
    cost_fields(builder, selection, |row| (through(row), row.total)).finish()
}
