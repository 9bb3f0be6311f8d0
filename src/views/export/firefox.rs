//! The Firefox Profiler's processed format. The profiler upgrades every old version when it loads one, so ours is fixed.
//!
//! The crate `fxprof-processed-profile` writes this format too, but without lines or inlined frames.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::cpu_time::CpuClock;
use crate::profile::{FunctionId, Module, ModuleId, Rate, Sample, ThreadId, Unit};
use crate::records::MarkKind;
use crate::text::{Text, hex};
use crate::views::Selection;
use crate::views::origin::Origin;
use crate::views::render::write_json;
use crate::views::steps::Item;

const VERSION: u32 = 54;
/// A wait as long as the run becomes about this many samples.
const PIECES: u64 = 2000;
/// The profiler wants a grey one, for what has none.
const CATEGORIES: [(Origin, &str, &str); 6] = [
    (Origin::Gap, "Other", "grey"),
    (Origin::Program, "Program", "orange"),
    (Origin::Library, "Libraries", "green"),
    (Origin::Kernel, "Kernel", "blue"),
    (Origin::Generated, "Generated", "purple"),
    (Origin::Wait, "Waiting", "magenta"),
];

fn milliseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e6
}

pub fn firefox(selection: &Selection<'_>, as_samples: bool, output: &mut dyn Write) -> io::Result<()> {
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
        "categories": CATEGORIES.map(|(_, name, color)| json!({ "name": name, "color": color, "subcategories": ["Other"] })),
        "markerSchema": [{
            "name": "Span", "display": ["marker-chart", "marker-table", "timeline-overview"], "tableLabel": "{marker.data.detail}",
            "chartLabel": "{marker.name} {marker.data.request}",
            "data": (["request", "error", "detail"].map(|key| json!({ "key": key, "label": key, "format": "string", "searchable": true }))),
        }],
    });
    write!(output, "{{\"meta\":")?;
    write_json(&meta, output)?;
    write!(output, ",\"libs\":")?;
    write_json(&profile.modules.iter().map(library).collect::<Vec<_>>(), output)?;
    write!(output, ",\"threads\":[")?;
    let (mut threads, mut markers) = (super::by_thread(selection)?, markers(selection).map_err(io::Error::other)?);
    let sampled: rustc_hash::FxHashSet<_> = threads.iter().map(|&(thread, _)| thread).collect();
    threads.extend(markers.keys().filter(|thread| !sampled.contains(thread)).map(|&thread| (thread, Vec::new())));
    // The profiler can't load a profile without threads.
    threads.extend((threads.is_empty() && !profile.threads.is_empty()).then(|| (ThreadId(0), Vec::new())));
    let mut programs = FxHashMap::<_, BTreeSet<_>>::default();
    for &(thread, _) in &threads {
        programs.entry(profile.process_of(thread).pid).or_default().insert(profile.threads[thread.index()].process);
    }
    let step = ((interval * 1e6) as u64).max(profile.elapsed() / PIECES).max(1);
    for (index, (thread, mut samples)) in threads.into_iter().enumerate() {
        if selection.chosen().rate == Rate::Measured && !as_samples {
            samples = samples.iter().flat_map(|sample| pieces(sample, step)).collect();
            samples.sort_by_key(|sample| sample.time);
        }
        // Two programs that one pid ran in turn would otherwise be taken for one.
        let pid = profile.process_of(thread).pid;
        let pid = match programs[&pid].range(..profile.threads[thread.index()].process).count() {
            0 => pid.to_string(),
            earlier => format!("{pid}.{earlier}"),
        };
        write!(output, "{}", if index > 0 { ",\n" } else { "\n" })?;
        let mut tables = Tables::default();
        let markers = tables.marker_table(markers.remove(&thread).unwrap_or_default());
        let mut thread = tables.thread(selection, thread, &samples, markers, as_samples);
        thread["pid"] = pid.into();
        write_json(&thread, output)?;
    }
    writeln!(output, "]}}")
}

/// The profiler takes a sample for a point in time, so a range within a long wait would show nothing.
fn pieces(sample: &Sample, step: u64) -> impl Iterator<Item = Sample> {
    let step = step.max(sample.weight / PIECES);
    (0..sample.weight).step_by(step as usize).map(move |offset| Sample {
        time: sample.time.saturating_add(offset),
        weight: step.min(sample.weight - offset),
        ..*sample
    })
}

/// A span, or without an end a point.
struct Marker<'a> {
    name: &'a Text,
    start: u64,
    end: Option<u64>,
    data: Value,
}

fn markers<'a>(selection: &'a Selection<'_>) -> anyhow::Result<BTreeMap<ThreadId, Vec<Marker<'a>>>> {
    let (marked, mut by_thread) = (selection.marked()?, BTreeMap::<_, Vec<_>>::new());
    let trace = &marked.trace;
    for (index, span) in trace.spans.iter().enumerate().filter(|&(index, _)| selection.keeps_span(marked, index)) {
        let fields: Vec<_> = trace.fields(index).into_iter().map(|(key, value)| (key.clone(), value.clone())).collect();
        let mut data = json!({ "type": "Span", "detail": crate::views::table::join_pairs(&fields) });
        for (key, text) in [("request", span.request), ("error", span.failure)]
            .into_iter()
            .filter_map(|(key, text)| Some((key, text?)))
        {
            data[key] = trace.text(text).to_string().into();
        }
        by_thread.entry(span.thread).or_default().push(Marker {
            name: trace.label(span),
            start: span.start,
            end: Some(span.end),
            data,
        });
    }
    for point in trace
        .points
        .iter()
        .filter(|point| point.kind != MarkKind::Gap && selection.keeps_point(marked, point.thread, point.time))
    {
        by_thread.entry(point.thread).or_default().push(Marker {
            name: trace.text(point.name),
            start: point.time,
            end: None,
            data: Value::Null,
        });
    }
    Ok(by_thread)
}

fn library(module: &Module) -> Value {
    // Breakpad reads the first 16 bytes of a build id as a GUID, whose first three fields are little-endian.
    let mut guid = module.build_id.clone();
    guid.resize(16, 0);
    [0..4, 4..6, 6..8].into_iter().for_each(|field| guid[field].reverse());
    let (name, path) = (module.name().to_string(), module.path.to_string());
    json!({
        "name": name, "debugName": name, "path": path, "debugPath": path, "arch": null,
        "breakpadId": hex(&guid).to_uppercase() + "0", "codeId": hex(&module.build_id),
    })
}

/// Each thread has its own.
#[derive(Default)]
struct Tables {
    strings: IndexSet<String>,
    resources: IndexSet<ModuleId>,
    functions: IndexSet<FunctionId>,
    /// An item, and the depth of inlining in it.
    frames: IndexSet<(Item, usize)>,
    /// A prefix and a frame.
    stacks: IndexSet<(Option<usize>, usize)>,
}

impl Tables {
    fn string(&mut self, text: &Text) -> usize {
        self.strings.insert_full(text.to_string()).0
    }

    fn stack(&mut self, selection: &Selection<'_>, sample: &Sample) -> Option<usize> {
        let items = selection.items(sample.stack, sample.cause()).into_iter();
        let frames = items.flat_map(|item| (0..selection.steps.of(item).len()).map(move |depth| (item, depth)));
        frames.fold(None, |prefix, frame| Some(self.stacks.insert_full((prefix, self.frames.insert_full(frame).0)).0))
    }

    fn marker_table(&mut self, markers: Vec<Marker<'_>>) -> Value {
        json!({
            "length": markers.len(),
            "category": vec![0; markers.len()],
            "name": markers.iter().map(|marker| self.string(marker.name)).collect::<Value>(),
            "phase": markers.iter().map(|marker| u8::from(marker.end.is_some())).collect::<Value>(),
            "startTime": markers.iter().map(|marker| milliseconds(marker.start)).collect::<Value>(),
            "endTime": markers.iter().map(|marker| marker.end.map(milliseconds)).collect::<Value>(),
            "data": markers.into_iter().map(|marker| marker.data).collect::<Value>(),
        })
    }

    fn thread(
        mut self,
        selection: &Selection<'_>,
        id: ThreadId,
        samples: &[Sample],
        markers: Value,
        as_samples: bool,
    ) -> Value {
        let (profile, mut known) = (selection.profile, FxHashMap::default());
        let stack = |sample: &Sample| {
            *known.entry((sample.stack, sample.cause())).or_insert_with(|| self.stack(selection, sample))
        };
        // In periods, the counts of a hardware event are the numbers of samples that they are shown as.
        let is_hardware = selection.chosen().precision.is_some();
        let period = if is_hardware { selection.total().weight / selection.total().whole_samples().max(1) } else { 1 };
        let period = period.max(1) as f64;
        let mut table = json!({
            "length": samples.len(),
            "stack": samples.iter().map(stack).collect::<Value>(),
            "time": samples.iter().map(|sample| milliseconds(sample.time)).collect::<Value>(),
            "weightType": "samples",
            "weight": (!as_samples).then(|| samples.iter().map(|sample| sample.weight as f64 / period).collect::<Value>()),
        });
        // The profiler knows no weights but samples, time and bytes.
        let clock = CpuClock::of(selection, selection.event);
        if selection.chosen().unit == Unit::Nanoseconds || clock.is_some() {
            let time = |sample: &Sample| clock.map_or(sample.weight, |clock| clock.time(sample.weight));
            let running = |sample: &Sample| if sample.wait.is_some() { 0 } else { time(sample) };
            table["threadCPUDelta"] = samples.iter().map(running).collect();
            if !as_samples {
                table["weightType"] = "tracing-ms".into();
                table["weight"] = samples.iter().map(|sample| milliseconds(time(sample))).collect();
            }
        }
        let (thread, process) = (&profile.threads[id.index()], profile.process_of(id));
        let (prefixes, frames): (Vec<_>, Vec<_>) = self.stacks.iter().copied().unzip();
        json!({
            "name": thread.name.to_string(),
            "tid": thread.tid,

            "isMainThread": thread.tid == process.pid,
            "processName": process.name.to_string(),
            "processType": "default",
            "processStartupTime": 0,
            "processShutdownTime": null,
            "registerTime": 0,
            "unregisterTime": null,
            "pausedRanges": [],
            "samples": table,
            "markers": markers,
            "stackTable": { "length": frames.len(), "prefix": prefixes, "frame": frames },
            "frameTable": self.frame_table(selection),
            "funcTable": self.function_table(selection),
            "resourceTable": self.resource_table(selection),
            "nativeSymbols": { "length": 0, "address": [], "functionSize": [], "libIndex": [], "name": [] },
            "stringArray": self.strings.into_iter().collect::<Value>(),
        })
    }

    fn frame_table(&mut self, selection: &Selection<'_>) -> Value {
        let steps: Vec<_> = self.frames.iter().map(|&(item, depth)| selection.steps.of(item)[depth]).collect();
        // The profiler keeps addresses in 32 bits.
        let address = |(item, _): &(Item, usize)| {
            item.frame()
                .and_then(|frame| i32::try_from(selection.profile.frames[frame.index()].address).ok())
                .unwrap_or(-1)
        };
        let category = |function| CATEGORIES.iter().position(|(origin, ..)| *origin == Origin::of(selection, function));
        let (length, nothing) = (steps.len(), vec![(); steps.len()]);
        json!({
            "length": length,
            "address": self.frames.iter().map(address).collect::<Value>(),
            "inlineDepth": self.frames.iter().map(|(_, depth)| *depth).collect::<Value>(),
            "category": steps.iter().map(|step| category(step.function).unwrap_or(0)).collect::<Value>(),
            "subcategory": vec![0; length],
            "func": steps.iter().map(|step| self.functions.insert_full(step.function).0).collect::<Value>(),
            "line": steps.iter().map(|step| Some(step.line).filter(|&line| line > 0)).collect::<Value>(),
            "column": nothing, "nativeSymbol": nothing, "innerWindowID": nothing,
        })
    }

    fn function_table(&mut self, selection: &Selection<'_>) -> Value {
        let (mut names, mut resources, mut files, mut lines) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for id in std::mem::take(&mut self.functions) {
            let function = selection.function(id);
            names.push(self.string(selection.name(id)));
            resources.push(function.map_or(-1, |function| self.resources.insert_full(function.module).0 as i64));
            files.push(
                function.and_then(|it| it.file).map(|file| self.string(&selection.profile.files[file.index()].path)),
            );
            lines.push(function.map(|function| function.line).filter(|&line| line > 0));
        }
        let length = names.len();
        json!({
            "length": length, "name": names, "resource": resources, "fileName": files, "lineNumber": lines,
            "columnNumber": vec![(); length], "isJS": vec![false; length], "relevantForJS": vec![false; length],
        })
    }

    fn resource_table(&mut self, selection: &Selection<'_>) -> Value {
        const LIBRARY: u8 = 1;
        let modules = std::mem::take(&mut self.resources);
        json!({
            "length": modules.len(),
            "lib": modules.iter().map(|module| module.0).collect::<Value>(),
            "name": modules.iter().map(|&module| self.string(&selection.module(module).name())).collect::<Value>(),
            "host": vec![(); modules.len()],
            "type": vec![LIBRARY; modules.len()],
        })
    }
}
