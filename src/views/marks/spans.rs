//! The spans view: the durations and the samples of each name.

use rustc_hash::FxHashMap;
use serde_json::json;

use crate::analyses::marks::MarkFacts;
use crate::profile::{Event, Rate, Unit};
use crate::query::{Cost, Marked, Selection};
use crate::units::{percent, show_nanoseconds};
use crate::views::report::Report;
use crate::views::shape::Shape;
use crate::views::table::{Builder, Style};

/// A span under this many times a marker's cost is more than a tenth marker.
const SHORTEST_TIMED: u64 = 10;
const TIME: Style = Style::Weight(Unit::Nanoseconds);

#[derive(Default)]
struct Row {
    name: u32,
    count: u64,
    /// Of those that finished, sorted.
    durations: Vec<u64>,
    longest: u64,
    /// These three count a span inside one of the same name once.
    total: u64,
    on_cpu: u64,
    cost: Cost,
    own: u64,
}

impl Row {
    fn quantile(&self, percent: usize) -> Option<u64> {
        self.durations
            .get(
                (self.durations.len() * percent)
                    .div_ceil(100)
                    .saturating_sub(1),
            )
            .copied()
    }
}

/// By span, with all that lies in it: the cost in the chosen event, and the time on a CPU if
/// anything tells it.
pub fn costs(
    selection: &Selection<'_>,
    marked: &Marked,
) -> anyhow::Result<(Vec<Cost>, Option<Vec<u64>>)> {
    let (trace, events) = (&marked.trace, &selection.profile.events);
    // Without `--wall` it is estimated from an event that ticks with time.
    let ticks = |event: &Event| {
        event.unit == Unit::Nanoseconds
            || (event.name.starts_with("cycles") && matches!(event.rate, Rate::Hertz(_)))
    };
    let clock = Event::find_measured(events, Event::WALL)
        .or(events.iter().position(ticks).map(|index| index as u16));
    let (mut costs, mut on_cpu) = (
        vec![Cost::default(); trace.spans.len()],
        vec![Cost::default(); trace.spans.len()],
    );
    selection.for_each_sample(|sample| {
        if let Some(span) = trace
            .span_at(sample.thread, sample.time)
            .filter(|_| sample.event == selection.event)
        {
            costs[span] += Cost {
                samples: 1,
                weight: sample.weight,
                ..Cost::default()
            };
        }
    })?;
    // Like its duration, this is of the whole span, whatever the filters keep of its samples.
    selection.profile.for_each_sample(0, 1, |sample| {
        let is_running = Some(sample.event) == clock && sample.wait.is_none();
        if let Some(span) = trace
            .span_at(sample.thread, sample.time)
            .filter(|_| is_running)
        {
            let weight = match events[usize::from(sample.event)] {
                Event {
                    unit: Unit::Count,
                    rate: Rate::Hertz(frequency),
                    ..
                } => 1_000_000_000 / frequency.max(1),
                _ => sample.weight,
            };
            on_cpu[span] += Cost {
                weight,
                ..Cost::default()
            };
        }
    })?;
    trace.accumulate(&mut costs);
    trace.accumulate(&mut on_cpu);
    Ok((
        costs,
        clock.map(|_| on_cpu.iter().map(|cost| cost.weight).collect()),
    ))
}

pub fn spans(selection: &Selection<'_>, shape: &Shape) -> anyhow::Result<Report> {
    let marked = selection.filter.marked()?;
    let (trace, (costs, on_cpu), own) = (
        &marked.trace,
        costs(selection, marked)?,
        marked.trace.self_times(),
    );
    let (mut by_name, mut path, mut open) = (
        FxHashMap::<u32, Row>::default(),
        Vec::new(),
        vec![0_u32; trace.texts.len()],
    );
    let mut subjects = Vec::new();
    for (index, depth) in trace.preorder() {
        let span = &trace.spans[index];
        path.drain(depth..)
            .flatten()
            .for_each(|name: u32| open[name as usize] -= 1);
        let name = span
            .name
            .filter(|_| selection.filter.keeps_span(marked, index));
        path.push(name);
        let Some(name) = name else { continue };
        let row = by_name.entry(name).or_insert_with(|| Row {
            name,
            ..Row::default()
        });
        (row.count, row.own, row.longest) = (
            row.count + 1,
            row.own.saturating_add(own[index]),
            row.longest.max(span.duration()),
        );
        row.durations
            .extend(span.is_finished.then(|| span.duration()));
        if open[name as usize] == 0 {
            row.total = row.total.saturating_add(span.duration());
            row.on_cpu = row
                .on_cpu
                .saturating_add(on_cpu.as_ref().map_or(0, |times| times[index]));
            row.cost += costs[index];
        }
        open[name as usize] += 1;
        subjects.extend(
            (!marked.names.is_empty() && span.is_finished && marked.is_subject(span))
                .then(|| span.duration()),
        );
    }
    let mut rows: Vec<_> = by_name.into_values().collect();
    rows.iter_mut()
        .for_each(|row| row.durations.sort_unstable());
    rows.sort_by_key(|row| (std::cmp::Reverse(row.total), row.name));

    let is_too_short = |row: &Row| {
        MarkFacts::of(selection.profile)
            .cost
            .zip(row.quantile(50))
            .is_some_and(|(cost, median)| median < SHORTEST_TIMED * cost)
    };
    let running = |row: &Row| on_cpu.as_ref().map(|_| row.on_cpu.min(row.total));
    let unfinished = |row: &Row| row.count - row.durations.len() as u64;
    let remark = |row: &Row| {
        let remarks = [
            is_too_short(row).then(|| "too short to time".to_owned()),
            (unfinished(row) > 0).then(|| format!("{} unfinished", unfinished(row))),
        ];
        remarks.into_iter().flatten().collect::<Vec<_>>().join(", ")
    };
    let table = Builder::new("Spans", &rows, shape)
        .field("span", |row| trace.text(row.name))
        .both("count", "Count", Style::Exact, |row| row.count)
        .both("total", "Total", TIME, |row| row.total)
        .both("self", "Self", TIME, |row| row.own)
        .both("on_cpu", "On CPU", TIME, running)
        .both("off_cpu", "Off CPU", TIME, |row| {
            Some(row.total - running(row)?)
        })
        .both("p50", "p50", TIME, |row| row.quantile(50))
        .both("p99", "p99", TIME, |row| row.quantile(99))
        .both("max", "Longest", TIME, |row| row.longest)
        .field("samples", |row| row.cost.samples)
        .field("weight", |row| row.cost.weight)
        .both("percent", "Samples", Style::Percent, |row| {
            percent(row.cost.weight, selection.total().weight)
        })
        .field("too_short", is_too_short)
        .field("unfinished", unfinished)
        .column("Span", Style::Name, |row| trace.text(row.name))
        .column("", Style::Plain, remark);
    let mut report = super::report("spans", selection, table.finish());
    if !marked.names.is_empty() {
        add_histogram(&mut report, &subjects, shape);
    }
    Ok(report)
}

struct Bin {
    from: u64,
    to: u64,
    count: u64,
}

/// Its bins start at 1, 2 and 5 times a power of ten.
fn add_histogram(report: &mut Report, durations: &[u64], shape: &Shape) {
    let bounds: Vec<_> = [0]
        .into_iter()
        .chain((0..19).flat_map(|power| [1, 2, 5].map(|step| step * 10_u64.pow(power))))
        .chain([u64::MAX])
        .collect();
    let mut bins: Vec<_> = bounds
        .windows(2)
        .map(|ends| Bin {
            from: ends[0],
            to: ends[1],
            count: 0,
        })
        .collect();
    durations.iter().for_each(|&duration| {
        bins[bounds[1..bounds.len() - 1].partition_point(|&bound| bound <= duration)].count += 1
    });
    let used = bins
        .iter()
        .position(|bin| bin.count > 0)
        .zip(bins.iter().rposition(|bin| bin.count > 0));
    let bins = used.map_or(&[][..], |(first, last)| &bins[first..=last]);
    report.set(
        "histogram",
        bins.iter()
            .map(|Bin { from, to, count }| json!({ "from": from, "to": to, "count": count }))
            .collect(),
    );
    let most = bins.iter().map(|bin| bin.count).max().unwrap_or(0);
    let table = Builder::new(
        "Durations",
        bins,
        &Shape {
            limit: None,
            ..shape.clone()
        },
    )
    .column("From", Style::Id, |bin| show_nanoseconds(bin.from))
    .column("To", Style::Id, |bin| show_nanoseconds(bin.to))
    .column("Count", Style::Exact, |bin| bin.count)
    .column("", Style::Bar, |bin| {
        if bin.count > 0 {
            percent(bin.count, most).max(1.25)
        } else {
            0.0
        }
    });
    report.tables.push(table.finish());
}
