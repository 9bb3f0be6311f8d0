//! The parallelism view: for how long so many threads were busy, what ran while only one was, and
//! how evenly each OpenMP region shared its work.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use serde_json::json;

use super::hotspot;
use super::report::Report;
use super::shape::Shape;
use super::table::{Builder, Style, Table};
use crate::profile::{Event, FunctionId, FunctionKind, ThreadId, Unit};
use crate::query::{Apart, Filters, Manners, Selection};
use crate::units::{percent, show_nanoseconds, show_share};

/// The time on a CPU of one region's threads.
struct Region {
    function: FunctionId,
    threads: u64,
    longest: u64,
    mean: u64,
}

impl Region {
    /// The share of its slowest thread's time that an even split would save.
    fn imbalance(&self) -> f64 {
        percent(self.longest - self.mean, self.longest)
    }
}

/// Of the time on a CPU.
#[derive(Default)]
struct Teams {
    running: u64,
    spinning: u64,
    regions: Vec<Region>,
}

/// A region's team is every thread of its process that was ever in one, or in the runtime: a thread
/// that got none of the work has no sample there.
fn teams(selection: &Selection<'_>) -> Teams {
    let (profile, manners, mut teams) = (
        selection.profile,
        Manners::new(selection.profile),
        Teams::default(),
    );
    let wall = Event::find_measured(&profile.events, Event::WALL);
    let (mut times, mut members) = (
        BTreeMap::<_, BTreeMap<ThreadId, u64>>::new(),
        BTreeMap::<_, BTreeSet<_>>::new(),
    );
    selection.stacks.for_each_of_every_event(|stack| {
        let (key, weight) = (stack.key, stack.cost.weight);
        let is_spinning = manners.is_spinning(key.stack);
        let mut functions = stack
            .frames
            .iter()
            .flat_map(|&frame| profile.locations(frame))
            .map(|it| it.function);
        let region =
            functions.rfind(|&id| profile.function(id).particulars.kind == FunctionKind::Region);
        let process = profile.threads[key.thread.index()].process;
        if is_spinning || region.is_some() {
            members.entry(process).or_default().insert(key.thread);
        }
        if Some(key.event) != wall || key.cause.is_some() {
            return;
        }
        teams.running = teams.running.saturating_add(weight);
        if is_spinning {
            teams.spinning = teams.spinning.saturating_add(weight);
        } else if let Some(region) = region {
            let time = times
                .entry((process, region))
                .or_default()
                .entry(key.thread)
                .or_default();
            *time = time.saturating_add(weight);
        }
    });
    for ((process, function), times) in times {
        let threads = members[&process].len() as u64;
        teams.regions.push(Region {
            function,
            threads,
            longest: times.values().copied().max().unwrap_or(0),
            mean: times.into_values().fold(0, u64::saturating_add) / threads,
        });
    }
    teams
        .regions
        .sort_by_key(|region| Reverse(region.longest - region.mean));
    teams
}

fn region_table(regions: &[Region], selection: &Selection<'_>, shape: &Shape) -> Table {
    let time = Style::Weight(Unit::Nanoseconds);
    Builder::new(
        "OpenMP regions, by the CPU time of their threads",
        regions,
        shape,
    )
    .column("Imbalance", Style::Percent, Region::imbalance)
    .column("Slowest", time, |region| region.longest)
    .column("Mean", time, |region| region.mean)
    .column("Threads", Style::Id, |region| region.threads)
    .column("Region", Style::Name, |region| {
        selection.name(region.function)
    })
    .finish()
}

pub fn parallelism(selection: &Selection<'_>, shape: &Shape) -> Result<Report> {
    let rows = Vec::from_iter(selection.filter.parallelism()?);
    let whole = rows
        .iter()
        .fold(0, |sum: u64, (_, time)| sum.saturating_add(*time));
    let table = Builder::new("", &rows, shape)
        .column("Share", Style::Percent, |&(_, time)| percent(time, whole))
        .column("", Style::Bar, |&(_, time)| percent(time, whole))
        .field("threads", |&(threads, _)| threads)
        .both(
            "elapsed",
            "Elapsed",
            Style::Weight(Unit::Nanoseconds),
            |&(_, time)| time,
        )
        .column(
            "Threads running or ready to",
            Style::Plain,
            |&(threads, _)| threads,
        )
        .field("percent", |&(_, time)| percent(time, whole))
        .finish();
    let (mut report, teams) = (
        Report::of("parallelism", selection, table),
        teams(selection),
    );
    let mean = rows
        .iter()
        .map(|&(threads, time)| f64::from(threads) * time as f64)
        .sum::<f64>()
        / whole.max(1) as f64;
    report.tables[0].title = format!(
        "Parallelism: {mean:.2} threads busy on average, over {}",
        show_nanoseconds(whole)
    );
    report.set("spinning", json!(teams.spinning));
    let region = |region: &Region| {
        json!({
            "function": selection.bare_name(region.function).decoded(),
            "detail": selection.detail(region.function).as_ref().map(|it| it.decoded()),
            "threads": region.threads,
            "max": region.longest,
            "mean": region.mean,
            "imbalance_percent": region.imbalance(),
        })
    };
    report.set("regions", teams.regions.iter().map(region).collect());
    if !shape.for_people {
        return Ok(report);
    }
    let top = Shape {
        limit: Some(5),
        is_brief: true,
        ..shape.clone()
    };
    if rows.iter().any(|&(threads, _)| threads > 1) || teams.spinning > 0 {
        let serial = Filters {
            busy: vec![1],
            ..selection.filters.clone()
        };
        let mut table = hotspot::hotspots(
            &Selection::new(selection.profile, &serial, Apart::Nothing)?,
            &top,
        );
        table.title = "Hotspots while only one thread was busy".to_owned();
        table.footer = table
            .footer
            .map(|_| "more with --view hotspot --busy 1".to_owned());
        report.tables.push(table);
    }
    report
        .tables
        .push(region_table(&teams.regions, selection, shape));
    report.last_facts.extend((percent(teams.spinning, teams.running) >= 1.0).then(|| {
        let share = show_share(teams.spinning, teams.running);
        ("Spinning", format!("{share} of the CPU time, at barriers or in search of work; it doesn't count as busy"))
    }));
    Ok(report)
}
