//! The summary view: what stands out, the top of the other views, and how well it was measured.

use jiff::tz::TimeZone;
use serde_json::json;

use super::costs::ratios;
use super::findings::Findings;
use super::report::Report;
use super::shape::Shape;
use super::table::{Style, Table, show_weight, unit_name};
use super::{activity, groups, hotspot, quality, waits};
use crate::profile::{Engine, Event, Profile, Rate, Unit};
use crate::query::{Apart, Filters, Selection};
use crate::text::{os_text, printable};
use crate::units::{counted, show_count, show_nanoseconds};

#[derive(Clone, Copy, Default)]
struct Total {
    count: u64,
    is_scaled: bool,
}

/// An event's exact total over all the recordings. `None` if a counter was never read.
fn count(profile: &Profile, event: usize) -> Option<Total> {
    let mut having = profile
        .recordings
        .iter()
        .filter(|recording| recording.events.contains(&(event as u16)));
    having.try_fold(Total::default(), |sum, recording| {
        let count = recording.count_of(event as u16)?;
        let scaled = count
            .scale()
            .map(|scale| (count.value as f64 * scale) as u64);
        Some(Total {
            count: sum.count.saturating_add(scaled.unwrap_or(count.value)),
            is_scaled: sum.is_scaled || scaled.is_some(),
        })
    })
}

fn describe_event(selection: &Selection<'_>, index: usize) -> String {
    let (event, cost) = (&selection.profile.events[index], selection.totals[index]);
    let rate = match event.rate {
        Rate::Measured => return "wait and wall: measured from context switches".to_owned(),
        Rate::Hertz(frequency) => format!("at {} Hz", show_count(frequency)),
        Rate::Period(period) => format!("one every {}", show_weight(period, event.unit)),
    };
    // The CPU time has been given.
    let exact = count(selection.profile, index).filter(|_| event.unit == Unit::Count);
    let exact = exact.map_or(String::new(), |Total { count, is_scaled }| {
        let how = if is_scaled {
            " (multiplexed, scaled)"
        } else {
            ""
        };
        format!("; counted {} in the whole run{how}", show_count(count))
    });
    let is_timer = selection.profile.recordings[0].run.engine == Engine::Timer;
    let exact = if is_timer {
        ", by a timer".to_owned()
    } else {
        exact
    };
    format!(
        "{}: {} {rate}{exact}",
        printable(&event.name),
        counted(cost.samples, "sample")
    )
}

/// With the one figure of CPU time that the summary gives: that of the samples where they have it,
/// so that every other view agrees.
fn describe_time(selection: &Selection<'_>) -> String {
    let (profile, total) = (selection.profile, selection.total());
    let (elapsed, sampled) = (profile.elapsed(), activity::sampled_time(profile));
    let mut text = show_nanoseconds(elapsed);
    if sampled < elapsed {
        text += &format!(", sampled for {}", show_nanoseconds(sampled));
    }
    let is_clock = selection.chosen().unit == Unit::Nanoseconds && activity::is_cpu_time(selection);
    let time = match activity::cpu_time(profile) {
        _ if !selection.filters.keeps_all_work() => None,
        Some(_) if is_clock && total.samples >= 20 => Some(total.weight),
        counted => counted.map(|(time, _)| time),
    };
    text.extend(time.map(|time| {
        let cpus = time as f64 / sampled.max(1) as f64;
        format!(
            ", with {} of CPU time: {cpus:.2} CPUs busy on average",
            show_nanoseconds(time)
        )
    }));
    text
}

/// The first two say what ran and for how long, and the others how it was measured.
pub fn facts(selection: &Selection<'_>) -> Vec<(&'static str, String)> {
    let profile = selection.profile;
    let run = &profile.recordings[0].run;
    let started = jiff::Timestamp::from_nanosecond(profile.started().into())
        .unwrap_or_default()
        .to_zoned_datetime(TimeZone::system());
    let files = match &profile.recordings[..] {
        [only] => os_text(&only.path).to_string(),
        all => counted(all.len() as u64, "file"),
    };
    let machine = if run.kernel.bytes().is_empty() {
        String::new()
    } else {
        format!(" on {} (Linux {})", run.host, run.kernel)
    };
    let mut facts = vec![
        ("Target", run.target.to_string()),
        ("Elapsed", describe_time(selection)),
        (
            "Recorded",
            format!("{}{machine}, in {files}", started.strftime("%F %T")),
        ),
    ];
    let is_told = |&index: &usize| {
        profile.events[index].name != Event::WAIT || profile.events[index].rate != Rate::Measured
    };
    facts.extend((0..profile.events.len()).filter(is_told).map(|index| {
        (
            if index == 0 { "Events" } else { "" },
            describe_event(selection, index),
        )
    }));
    for ratio in ratios(&profile.events) {
        let exact = count(profile, ratio.dividend)
            .zip(count(profile, ratio.divisor))
            .and_then(|(a, b)| ratio.between(a.count, b.count));
        let unit = if ratio.style == Style::Percent {
            "%"
        } else {
            ""
        };
        facts.extend(
            exact
                .or_else(|| ratio.of(&selection.totals))
                .map(|value| ("", format!("{}: {value:.2}{unit}", ratio.heading))),
        );
    }
    facts.extend(super::calls::describe(selection).map(|text| ("Calls", text)));
    facts.extend(super::marks::describe(profile).map(|text| ("Markers", text)));
    if selection.total().samples > 0 {
        facts.push(("Quality", quality::verdict(selection)));
    }
    facts
}

/// The answer first. A table that has one row to give says nothing, unless that is the answer.
pub fn extracts(
    selection: &Selection<'_>,
    findings: &Findings,
    rows: usize,
    shape: &Shape,
) -> Vec<Table> {
    let top = |rows| Shape {
        limit: shape.limit.or(Some(rows)),
        is_brief: true,
        ..shape.clone()
    };
    let profile = selection.profile;
    let waits = || waits::table(&waits::main_rows(selection), selection, &top(5));
    let mut tables = vec![(hotspot::hotspots(selection, &top(rows)), "hotspot")];
    match selection.total().whole_samples() {
        _ if findings.list.is_empty() || selection.chosen().rate == Rate::Measured => {}
        // Beside a finding, a handful of samples would only distract.
        ..20 => tables.clear(),
        few @ ..100 => tables[0].0.title += &format!(", from only {few} samples"),
        _ => {}
    }
    if findings.leads_with_waits {
        tables.insert(0, (waits(), "waits"));
    }
    if !shape.self_only {
        // As in their own views, tasks have their idle waits.
        let filters = Filters {
            with_idle: true,
            ..selection.filters.clone()
        };
        let with_idle = (selection.idle_threads > 0)
            .then(|| Selection::new(profile, &filters, Apart::Threads).ok())
            .flatten();
        let tasks = with_idle.as_ref().unwrap_or(selection);
        tables.push((groups::processes(tasks, &top(5)), "process"));
        if profile.threads.len() > profile.processes.len() {
            tables.push((groups::threads(tasks, &top(5)), "thread"));
        }
        tables.push((groups::modules(selection, &top(5)), "module"));
    }
    let is_placeholder = |table: &Table| {
        table.height() == 2
            && selection
                .unsampled
                .is_some_and(|it| it.is_large && it.is_kept)
    };
    tables.retain(|(table, view)| match *view {
        "hotspot" | "waits" => table.height() > 0,
        _ => table.height() > 1 && !is_placeholder(table),
    });
    let with_footer = |(mut table, view): (Table, &str)| {
        table.footer = table.footer.map(|_| format!("more with --view {view}"));
        table
    };
    tables.into_iter().map(with_footer).collect()
}

pub fn summary(selection: &Selection<'_>, shape: &Shape) -> anyhow::Result<Report> {
    let profile = selection.profile;
    if shape.for_people {
        let mut report = Report::of("summary", selection, Table::default());
        let (findings, mut facts) = (
            Findings::of(selection, &shape.input_flags),
            facts(selection),
        );
        report.last_facts = facts.split_off(2);
        report.facts.splice(..0, facts);
        report.tables = extracts(selection, &findings, 10, shape);
        report.findings = findings.list;
        return Ok(report);
    }
    let mut report = Report::of("summary", selection, hotspot::hotspots(selection, shape));
    let event = |(index, event): (usize, &Event)| {
        let (cost, count) = (selection.totals[index], count(profile, index));
        json!({
            "event": event.name,
            "unit": unit_name(event.unit),
            "samples": cost.samples,
            "weight": cost.weight,
            "count": count.map(|total| total.count),
            "multiplexed": count.map(|total| total.is_scaled),
        })
    };
    report.set("target", json!(profile.recordings[0].run.target.decoded()));
    report.set("engine", json!(profile.recordings[0].run.engine.name()));
    report.set("elapsed", json!(profile.elapsed()));
    let (time, cpus) = activity::cpu_time(profile).unzip();
    report.set("cpu_time", json!(time));
    report.set("busy_cpus", json!(cpus));
    report.set(
        "events",
        profile.events.iter().enumerate().map(event).collect(),
    );
    report.set("calls", super::calls::to_json(selection));
    report.set("markers", super::marks::to_json(profile));
    Ok(report)
}
