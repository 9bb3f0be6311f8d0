//! The Firefox Profiler's processed format. The profiler upgrades every old version when it loads
//! one, so ours is fixed.
//!
//! The crate `fxprof-processed-profile` writes this format too, but without lines or inlined
//! frames.

mod markers;
mod tables;

use std::collections::BTreeSet;
use std::io::{self, Write};

use rustc_hash::{FxHashMap, FxHashSet};
use serde_json::{Value, json};

use self::markers::Markers;
use self::tables::{CATEGORIES, Tables, milliseconds};
use super::json;
use super::timeline::{Moment, Timeline, by_thread};
use crate::profile::{Module, Rate, ThreadId, Unit};
use crate::query::Selection;
use crate::text::{Text, hex};
use crate::views::commands::Commands;

const VERSION: u32 = 54;
/// A wait as long as the run becomes about this many samples.
const PIECES: u64 = 2000;
pub fn firefox(
    selection: &Selection<'_>,
    as_samples: bool,
    output: &mut dyn Write,
) -> io::Result<()> {
    let (profile, run) = (selection.profile, &selection.profile.recordings[0].run);
    let interval = match (profile.events[0].rate, profile.events[0].unit) {
        (Rate::Hertz(frequency), _) => 1e3 / frequency.max(1) as f64,
        (Rate::Period(period), Unit::Nanoseconds) => milliseconds(period.max(1)),
        _ => 1.0,
    };
    let meta = json!({
        "version": 24,
        "preprocessedProfileVersion": VERSION,
        "product": run.target.to_string(),
        "oscpu": format!("Linux {}", run.kernel),
        "importedFrom": format!("sampler, {}", Text::from(&selection.chosen().name)),
        "interval": interval,
        "startTime": milliseconds(profile.started()),
        "profilingStartTime": 0,
        "profilingEndTime": milliseconds(profile.elapsed()),
        "processType": 0,
        "stackwalk": 1,
        "symbolicated": true,
        "usesOnlyOneStackType": true,
        "sourceCodeIsNotOnSearchfox": true,
        "sampleUnits": { "time": "ms", "eventDelay": "ms", "threadCPUDelta": "ns" },
        "categories": CATEGORIES.map(|(_, name, color)| json!({
            "name": name,
            "color": color,
            "subcategories": ["Other"],
        })),
        "markerSchema": [{
            "name": "Span", "display": [
                "marker-chart",
                "marker-table",
                "timeline-overview",
            ], "tableLabel": "{marker.data.detail}",
            "chartLabel": "{marker.name} {marker.data.request}",
            "data": (["request", "error", "detail"].map(|key| json!({
                "key": key,
                "label": key,
                "format": "string",
                "searchable": true,
            }))),
        }, {
            "name": "Process", "display": ["marker-chart", "marker-table"],
            "tableLabel": "{marker.data.command}", "chartLabel": "{marker.data.command}",
            "data": (["command", "parent"].map(|key| json!({
                "key": key,
                "label": key,
                "format": "string",
                "searchable": true,
            }))),
        }],
    });
    let mut threads = by_thread(selection)?;
    let mut markers = Markers::of(selection).map_err(io::Error::other)?;
    let sampled: FxHashSet<_> = threads.iter().map(|&(thread, _)| thread).collect();
    let only_marked = markers
        .by_thread
        .keys()
        .filter(|thread| !sampled.contains(thread));
    threads.extend(only_marked.map(|&thread| (thread, Timeline::default())));
    // The profiler can't load a profile without threads.
    threads.extend((threads.is_empty() && !profile.threads.is_empty()).then(Default::default));
    markers.add_processes(threads.iter().map(|&(thread, _)| thread));
    let mut programs = FxHashMap::<_, BTreeSet<_>>::default();
    for &(thread, _) in &threads {
        programs
            .entry(profile.process_of(thread).pid)
            .or_default()
            .insert(profile.threads[thread.index()].process);
    }
    let step = ((interval * 1e6) as u64)
        .max(profile.elapsed() / PIECES)
        .max(1);
    let commands = Commands::of(profile);
    let write_thread = |(thread, mut timeline): (ThreadId, Timeline), output: &mut dyn Write| {
        if selection.chosen().rate == Rate::Measured && !as_samples {
            timeline = Timeline::sorted(timeline.iter().flat_map(|moment| pieces(moment, step)));
        }
        // Two programs that one pid ran in turn would otherwise be taken for one.
        let pid = profile.process_of(thread).pid;
        let pid = match programs[&pid]
            .range(..profile.threads[thread.index()].process)
            .count()
        {
            0 => pid.to_string(),
            earlier => format!("{pid}.{earlier}"),
        };
        let mut tables = Tables::default();
        writeln!(output)?;
        json::object(output, |object| {
            object.field("pid", pid)?;
            object.object("markers", |table| {
                markers.write(thread, |text| tables.string(text), table)
            })?;
            object.object("samples", |table| {
                tables.samples(selection, &timeline, as_samples, table)
            })?;
            let label = commands.label(profile.threads[thread.index()].process);
            tables.finish(selection, thread, &label, object)
        })
    };
    json::object(output, |file| {
        file.field("meta", meta)?;
        file.list("libs", profile.modules.iter().map(library))?;
        file.list_with("threads", threads.into_iter(), write_thread)
    })?;
    writeln!(output)
}

/// The profiler takes a sample for a point in time, so a range within a long wait would show
/// nothing.
fn pieces(moment: Moment, step: u64) -> impl Iterator<Item = Moment> {
    let step = step.max(moment.weight / PIECES);
    (0..moment.weight)
        .step_by(step as usize)
        .map(move |offset| Moment {
            time: moment.time.saturating_add(offset),
            weight: step.min(moment.weight - offset),
            ..moment
        })
}

fn library(module: &Module) -> Value {
    // Breakpad reads the first 16 bytes of a build id as a GUID, whose first three fields are
    // little-endian.
    let mut guid = module.build_id.clone();
    guid.resize(16, 0);
    [0..4, 4..6, 6..8]
        .into_iter()
        .for_each(|field| guid[field].reverse());
    let (name, path) = (module.name().to_string(), module.path.to_string());
    json!({
        "name": name, "debugName": name, "path": path, "debugPath": path, "arch": null,
        "breakpadId": hex(&guid).to_uppercase() + "0", "codeId": hex(&module.build_id),
    })
}
