//! The summary view: what was run and how well it was measured, then the top of the other views.

use jiff::tz::TimeZone;
use serde_json::json;

use super::costs::ratios;
use super::report::Report;
use super::shape::Shape;
use super::table::{Style, show_weight, unit_name};
use super::{groups, hotspot, quality};
use crate::profile::{Event, Profile, Rate, Recording, Unit};
use crate::query::Selection;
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

/// The CPU time of all the tasks, and how many CPUs that kept busy. An event that follows tasks is
/// enabled while they run.
pub fn cpu_time(profile: &Profile) -> Option<(u64, f64)> {
    let in_one = |recording: &Recording| {
        recording
            .progress
            .counts
            .first()
            .filter(|_| recording.run.follows_tasks)
            .map(|count| count.wanted)
    };
    let time = profile
        .recordings
        .iter()
        .map(in_one)
        .try_fold(0_u64, |sum, time| Some(sum.saturating_add(time?)))?;
    Some((time, time as f64 / profile.elapsed().max(1) as f64))
}

fn describe_event(selection: &Selection<'_>, index: usize) -> String {
    let (event, cost) = (&selection.profile.events[index], selection.totals[index]);
    let rate = match event.rate {
        Rate::Measured => {
            return format!(
                "{}: {}, measured from context switches",
                event.name,
                show_nanoseconds(cost.weight)
            );
        }
        Rate::Hertz(frequency) => format!("at {} Hz", show_count(frequency)),
        Rate::Period(period) => format!("one every {}", show_weight(period, event.unit)),
    };
    let exact =
        count(selection.profile, index).map_or(String::new(), |Total { count, is_scaled }| {
            let count = if event.unit == Unit::Count {
                show_count(count)
            } else {
                show_nanoseconds(count)
            };
            format!(
                "; counted {count} in the whole run{}",
                if is_scaled {
                    " (multiplexed, scaled)"
                } else {
                    ""
                }
            )
        });
    format!(
        "{}: {} {rate}{exact}",
        printable(&event.name),
        counted(cost.samples, "sample")
    )
}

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
    let busy = cpu_time(profile).map_or(String::new(), |(time, cpus)| {
        format!(
            ", with {} of CPU time: {cpus:.2} CPUs busy on average",
            show_nanoseconds(time)
        )
    });
    let machine = if run.kernel.bytes().is_empty() {
        String::new()
    } else {
        format!(" on {} (Linux {})", run.host, run.kernel)
    };
    let mut facts = vec![
        ("Target", run.target.to_string()),
        (
            "Recorded",
            format!("{}{machine}, in {files}", started.strftime("%F %T")),
        ),
        ("Elapsed", show_nanoseconds(profile.elapsed()) + &busy),
    ];
    facts.extend((0..profile.events.len()).map(|index| {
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

pub fn summary(selection: &Selection<'_>, shape: &Shape) -> anyhow::Result<Report> {
    let profile = selection.profile;
    let top = |rows| Shape {
        limit: shape.limit.or(shape.for_people.then_some(rows)),
        ..shape.clone()
    };
    let mut report = Report::of("summary", selection, hotspot::hotspots(selection, &top(10)));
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
    let (time, cpus) = cpu_time(profile).unzip();
    report.set("cpu_time", json!(time));
    report.set("busy_cpus", json!(cpus));
    report.set(
        "events",
        profile.events.iter().enumerate().map(event).collect(),
    );
    report.set("calls", super::calls::to_json(selection));
    report.set("markers", super::marks::to_json(profile));
    if shape.for_people {
        report.facts = facts(selection);
        report.tables.insert(0, groups::modules(selection, &top(5)));
        if profile.threads.len() > profile.processes.len() {
            report.tables.insert(0, groups::threads(selection, &top(5)));
        }
        report
            .tables
            .insert(0, groups::processes(selection, &top(5)));
        for table in &mut report.tables {
            table
                .title
                .truncate(table.title.find(':').unwrap_or(table.title.len()));
            table.footer = table
                .footer
                .take()
                .map(|footer| footer.replace("--limit 0", "its own --view"));
        }
    }
    Ok(report)
}
