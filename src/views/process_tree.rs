//! The process tree over time, and the chain of processes that the run waited on.
//!
//! The chain is worked out from the end: a process waited last for the child that ended last, and
//! before starting that one for the child that had ended just then.

use std::ops::Range;

use anyhow::{Result, bail};
use rustc_hash::FxHashMap;

use super::commands::Commands;
use super::costs::{cost_fields, weight_heading};
use super::report::Report;
use super::shape::Shape;
use super::table::{Builder, Style, Table};
use crate::profile::{Life, Unit};
use crate::query::{Cost, Selection};
use crate::units::{counted, percent, show_nanoseconds};

/// In characters.
const CHART_WIDTH: u64 = 16;
const MOST_STEPS: usize = 10;

/// A pid from its fork to its exit, under the last program that it ran.
pub struct Node<'a> {
    pub life: &'a Life,
    pub span: Range<u64>,
    own: Cost,
    /// With its descendants.
    total: Cost,
    /// In the order of their starts.
    children: Vec<usize>,
    parent: Option<usize>,
    /// The filters keep it.
    is_kept: bool,
    /// If it is on the chain: for how long it was the last link.
    pub held_up: Option<u64>,
}

impl Node<'_> {
    fn elapsed(&self) -> u64 {
        self.span.end - self.span.start
    }
}

/// In the order of their starts.
pub fn nodes<'a>(selection: &Selection<'a>) -> Vec<Node<'a>> {
    let (profile, filters) = (selection.profile, &selection.filters);
    let mut costs = vec![Cost::default(); profile.processes.len()];
    for (key, cost) in selection
        .stacks
        .entries()
        .iter()
        .filter(|(key, _)| key.event == selection.event)
    {
        costs[profile.threads[key.thread.index()].process.index()] += *cost;
    }
    let stretches = filters.stretches(profile.started(), profile.elapsed());
    let mut lives: Vec<_> = profile
        .lives
        .iter()
        .map(|life| (profile.span_of(life), life))
        .collect();
    lives.sort_by_key(|(span, life)| (span.start, span.end, life.pid));
    let (mut nodes, mut of_pid) = (
        Vec::<Node<'_>>::new(),
        FxHashMap::<_, Vec<usize>>::default(),
    );
    for (span, life) in lives {
        let own = life
            .process
            .map_or(Cost::default(), |process| costs[process.index()]);
        let is_kept = filters.keeps_life(life)
            && (stretches.is_empty()
                || stretches
                    .iter()
                    .any(|it| it.start <= span.end && span.start < it.end));
        let earlier = of_pid.entry((life.recording, life.pid)).or_default();
        match earlier
            .last()
            .map(|&at| &mut nodes[at])
            .filter(|node| node.span.end == span.start)
        {
            Some(node) => {
                (node.life, node.span.end) = (life, span.end);
                node.own += own;
                node.is_kept |= is_kept;
            }
            None => {
                earlier.push(nodes.len());
                let (total, children) = Default::default();
                nodes.push(Node {
                    life,
                    span,
                    own,
                    total,
                    children,
                    parent: None,
                    is_kept,
                    held_up: None,
                });
            }
        }
    }
    for index in 0..nodes.len() {
        let Node { life, ref span, .. } = nodes[index];
        let candidates = of_pid
            .get(&(life.recording, life.ppid))
            .into_iter()
            .flatten();
        let parent = candidates
            .copied()
            .rfind(|&at| nodes[at].span.start <= span.start);
        // A damaged file could make a process its own ancestor.
        let mut ancestors = std::iter::successors(parent, |&at| nodes[at].parent);
        if let Some(parent) = parent
            .filter(|&at| at < index || !ancestors.any(|at| at == index))
            .filter(|&at| at != index)
        {
            nodes[index].parent = Some(parent);
            nodes[parent].children.push(index);
        }
    }
    for (index, _) in in_tree_order(&nodes).into_iter().rev() {
        let Node { own, parent, .. } = nodes[index];
        nodes[index].total += own;
        let total = nodes[index].total;
        parent
            .into_iter()
            .for_each(|parent| nodes[parent].total += total);
    }
    mark_chain(&mut nodes);
    nodes
}

/// Each node before its children, with its depth.
fn in_tree_order(nodes: &[Node<'_>]) -> Vec<(usize, usize)> {
    let roots = (0..nodes.len())
        .rev()
        .filter(|&at| nodes[at].parent.is_none());
    let (mut pending, mut order) = (Vec::from_iter(roots.map(|at| (at, 0))), Vec::new());
    while let Some((at, depth)) = pending.pop() {
        order.push((at, depth));
        pending.extend(
            nodes[at]
                .children
                .iter()
                .rev()
                .map(|&child| (child, depth + 1)),
        );
    }
    order
}

/// Only a process that ended was waited on.
fn mark_chain(nodes: &mut [Node<'_>]) {
    let is_root = |&at: &usize| nodes[at].parent.is_none() && nodes[at].life.end.is_some();
    let mut pending: Vec<_> = (0..nodes.len()).filter(is_root).collect();
    while let Some(at) = pending.pop() {
        let mut children = nodes[at].children.clone();
        children.retain(|&child| nodes[child].life.end.is_some());
        children.sort_by_key(|&child| nodes[child].span.end);
        let (mut until, mut own) = (nodes[at].span.end, nodes[at].elapsed());
        for child in children.into_iter().rev() {
            if nodes[child].span.end <= until {
                (until, own) = (
                    nodes[child].span.start,
                    own.saturating_sub(nodes[child].elapsed()),
                );
                pending.push(child);
            }
        }
        nodes[at].held_up = Some(own);
    }
}

fn chart(node: &Node<'_>, whole: u64) -> String {
    let column =
        |time: u64| (percent(time, whole) / 100.0 * CHART_WIDTH as f64).min(CHART_WIDTH as f64);
    let first = (column(node.span.start) as usize).min(CHART_WIDTH as usize - 1);
    let length = (column(node.span.end).round() as usize)
        .saturating_sub(first)
        .max(1);
    let (before, after) = (
        "·".repeat(first),
        "·".repeat(CHART_WIDTH as usize - first - length),
    );
    before + &if node.held_up.is_some() { "█" } else { "░" }.repeat(length) + &after
}

struct Row<'a> {
    node: &'a Node<'a>,
    depth: usize,
}

fn chain(nodes: &[Node<'_>], commands: &Commands<'_>, whole: u64) -> Table {
    let is_step =
        |node: &&Node<'_>| node.is_kept && percent(node.held_up.unwrap_or(0), whole) >= 1.0;
    let mut steps: Vec<_> = nodes.iter().filter(is_step).collect();
    steps.sort_by_key(|node| std::cmp::Reverse(node.held_up));
    steps.truncate(if steps.len() > 1 { MOST_STEPS } else { 0 });
    steps.sort_by_key(|node| node.span.start);
    let (share, time) = (
        |node: &&Node<'_>| percent(node.held_up.unwrap_or(0), whole),
        Style::Weight(Unit::Nanoseconds),
    );
    let shape = Shape {
        for_people: true,
        ..Shape::default()
    };
    Builder::new(
        "The chain that it waited on, inferred from starts and ends",
        &steps,
        &shape,
    )
    .column("Share", Style::Percent, share)
    .column("", Style::Bar, share)
    .column("Time", time, |node| node.held_up)
    .column("Start", time, |node| node.span.start)
    .column("PID", Style::Id, |node| node.life.pid)
    .column("Process", Style::Name, |node| {
        commands.cell(String::new(), node.life, true)
    })
    .finish()
}

pub fn process_tree(selection: &Selection<'_>, shape: &Shape) -> Result<Report> {
    let (profile, nodes) = (selection.profile, nodes(selection));
    if profile.lives.is_empty() && !profile.processes.is_empty() {
        bail!(
            "the recording doesn't say when its processes ran\nhint: an older sampler made it; record again"
        );
    }
    let (whole, commands) = (profile.elapsed(), Commands::of(profile));
    let kept = in_tree_order(&nodes)
        .into_iter()
        .filter(|&(at, _)| nodes[at].is_kept);
    let mut rows: Vec<_> = kept
        .map(|(at, depth)| Row {
            node: &nodes[at],
            depth,
        })
        .collect();
    let all = rows.len() as u64;
    rows.retain(|row| percent(row.node.elapsed(), whole) >= shape.min_percent);
    let (time, weight) = (
        Style::Weight(Unit::Nanoseconds),
        Style::Weight(selection.chosen().unit),
    );
    let builder = Builder::new("", &rows, shape)
        .field("pid", |row| row.node.life.pid)
        .field("ppid", |row| {
            Some(row.node.life.ppid).filter(|&pid| pid > 0)
        })
        .field("process", |row| &row.node.life.name)
        .field("command", |row| row.node.life.command_line())
        .field("depth", |row| row.depth as u64)
        .both("start", "Start", time, |row| row.node.span.start)
        .both("elapsed", "Elapsed", time, |row| row.node.elapsed())
        .field("on_chain", |row| row.node.held_up)
        .column(
            &weight_heading(selection).replace("Time", "CPU time"),
            weight,
            |row| Some(row.node.total.weight).filter(|&it| it > 0),
        )
        .column("█ is on the chain", Style::Chart, |row| {
            chart(row.node, whole)
        })
        .column("PID", Style::Aside, |row| row.node.life.pid)
        .column("Process", Style::Name, |row| {
            commands.cell("  ".repeat(row.depth.min(20)), row.node.life, false)
        });
    let table = cost_fields(builder, selection, |row| (row.node.own, row.node.total)).finish();
    let mut report = Report::of("process-tree", selection, table);
    let table = &mut report.tables[0];
    table.title = format!(
        "Process tree: {} in {}",
        counted(all, "process"),
        show_nanoseconds(whole)
    );
    if let (None, small @ 1..) = (&table.footer, all - rows.len() as u64) {
        table.footer = Some(format!(
            "{} under {}% of the run not shown; --min-percent 0 shows all",
            counted(small, "row"),
            shape.min_percent
        ));
    }
    if shape.for_people {
        // It is what stays on the screen after a long tree.
        report.tables.push(chain(&nodes, &commands, whole));
    }
    Ok(report)
}
