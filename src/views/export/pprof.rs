//! pprof's protocol buffer, as `proto/profile.proto` in google/pprof defines it.

use std::io::{self, Write};

use indexmap::IndexSet;
use prost::Message;

use super::cpu_time::CpuClock;
use crate::profile::{self, Event, FileId, FunctionId, ModuleId, ModuleKind, Rate, Unit};
use crate::query::{Cost, Item, Key, Selection};
use crate::text::{Text, hex};
use crate::views::quality;
use crate::views::table::unit_name;

const CPU: &str = "cpu";

/// The samples are written one at a time, as the field with this tag, ahead of the rest of the
/// message.
const SAMPLE_TAG: u32 = 2;

#[derive(Message)]
struct Profile {
    #[prost(message, repeated, tag = "1")]
    sample_types: Vec<ValueType>,
    #[prost(message, repeated, tag = "3")]
    mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = "4")]
    locations: Vec<Location>,
    #[prost(message, repeated, tag = "5")]
    functions: Vec<Function>,
    #[prost(string, repeated, tag = "6")]
    strings: Vec<String>,
    #[prost(uint64, tag = "9")]
    started: u64,
    #[prost(uint64, tag = "10")]
    elapsed: u64,
    #[prost(message, optional, tag = "11")]
    period_type: Option<ValueType>,
    #[prost(uint64, tag = "12")]
    period: u64,
    #[prost(uint64, repeated, tag = "13")]
    comments: Vec<u64>,
    #[prost(uint64, tag = "14")]
    default_sample_type: u64,
}

/// Here and below, text is a position in the table of strings. On the wire, `uint64` is `int64`
/// without negatives.
#[derive(Message)]
struct ValueType {
    #[prost(uint64)]
    name: u64,
    #[prost(uint64)]
    unit: u64,
}

#[derive(Message)]
struct Sample {
    /// Leaf first.
    #[prost(uint64, repeated)]
    locations: Vec<u64>,
    #[prost(uint64, repeated)]
    values: Vec<u64>,
    #[prost(message, repeated)]
    labels: Vec<Label>,
}

#[derive(Message)]
struct Label {
    #[prost(uint64)]
    key: u64,
    #[prost(uint64)]
    text: u64,
}

#[derive(Message)]
struct Mapping {
    #[prost(uint64)]
    id: u64,
    #[prost(uint64, tag = "3")]
    limit: u64,
    #[prost(uint64, tag = "5")]
    path: u64,
    #[prost(uint64)]
    build_id: u64,
    #[prost(bool)]
    has_functions: bool,
    #[prost(bool)]
    has_files: bool,
    #[prost(bool)]
    has_lines: bool,
    #[prost(bool)]
    has_inlines: bool,
}

#[derive(Message)]
struct Location {
    #[prost(uint64)]
    id: u64,
    #[prost(uint64)]
    mapping: u64,
    #[prost(uint64)]
    address: u64,
    /// Innermost first.
    #[prost(message, repeated)]
    lines: Vec<Line>,
}

#[derive(Message)]
struct Line {
    #[prost(uint64)]
    function: u64,
    #[prost(uint64)]
    line: u64,
}

/// It has no `system_name`, which would make pprof demangle the name a second time.
#[derive(Message)]
struct Function {
    #[prost(uint64)]
    id: u64,
    #[prost(uint64)]
    name: u64,
    #[prost(uint64, tag = "4")]
    file: u64,
    #[prost(uint64)]
    start_line: u64,
}

struct Strings(IndexSet<String>);

impl Strings {
    fn add(&mut self, text: impl ToString) -> u64 {
        self.0.insert_full(text.to_string()).0 as u64
    }

    fn value_type(&mut self, name: &str, unit: Unit) -> ValueType {
        ValueType {
            name: self.add(Text::from(name)),
            unit: self.add(unit_name(unit)),
        }
    }
}

/// Ids count from 1.
fn id<T: std::hash::Hash + Eq>(set: &mut IndexSet<T>, item: T) -> u64 {
    set.insert_full(item).0 as u64 + 1
}

/// The first value of each sample is its number of whole samples of the chosen event. The events'
/// weights follow, and then the CPU time, by whose name Pyroscope and Parca know a CPU profile.
pub fn pprof(
    selection: &Selection<'_>,
    as_samples: bool,
    output: &mut dyn Write,
) -> io::Result<()> {
    let (profile, chosen) = (selection.profile, selection.chosen());
    let (mut strings, mut items) = (Strings([String::new()].into()), IndexSet::new());
    let clock =
        CpuClock::best(selection).filter(|_| profile.events.iter().all(|event| event.name != CPU));
    write_samples(selection, clock, &mut items, &mut strings, output)?;
    let (mut modules, mut functions) = (modules(selection), IndexSet::new());
    let location = |(&item, number): (&Item, u64)| {
        let frame = item.frame().map(|frame| profile.frames[frame.index()]);
        let line = |step: &profile::Location| Line {
            function: id(&mut functions, (step.function, step.file)),
            line: step.line.into(),
        };
        Location {
            id: number,
            mapping: frame.map_or(0, |frame| id(&mut modules, frame.module)),
            address: frame.map_or(0, |frame| frame.address),
            lines: selection
                .stacks
                .steps
                .of(item)
                .iter()
                .rev()
                .map(line)
                .collect(),
        }
    };
    let locations: Vec<_> = items.iter().zip(1..).map(location).collect();
    let mut mappings: Vec<_> = modules
        .iter()
        .zip(1..)
        .map(|(&module, id)| mapping(selection, module, id, &mut strings))
        .collect();
    for location in locations.iter().filter(|location| location.mapping > 0) {
        let limit = &mut mappings[location.mapping as usize - 1].limit;
        *limit = location.address.saturating_add(1).max(*limit);
    }
    let function = |(&(function, file), id): (&(FunctionId, Option<FileId>), u64)| Function {
        id,
        name: strings.add(selection.name(function)),
        file: file.map_or(0, |file| strings.add(&profile.files[file.index()].path)),
        start_line: selection
            .function(function)
            .filter(|it| it.file == file)
            .map_or(0, |it| it.line.into()),
    };
    let functions = functions.iter().zip(1..).map(function).collect();
    let types = [("samples", Unit::Count)].into_iter().chain(
        profile
            .events
            .iter()
            .map(|event| (&*event.name, event.unit)),
    );
    let types = types.chain(clock.map(|_| (CPU, Unit::Nanoseconds)));
    let (period_type, period) = match (
        clock.filter(|clock| clock.event == selection.event),
        period(chosen, selection),
    ) {
        (Some(clock), period) => (
            strings.value_type(CPU, Unit::Nanoseconds),
            clock.time(period),
        ),
        (None, period) => (strings.value_type(&chosen.name, chosen.unit), period),
    };
    let message = Profile {
        sample_types: types
            .map(|(name, unit)| strings.value_type(name, unit))
            .collect(),
        period_type: Some(period_type),
        period,
        comments: vec![
            strings.add(&profile.recordings[0].run.target),
            strings.add(quality::verdict(selection)),
        ],
        default_sample_type: strings.add(Text::from(if as_samples {
            "samples"
        } else {
            &chosen.name
        })),
        started: profile.started(),
        elapsed: profile.elapsed(),
        mappings,
        locations,
        functions,
        strings: strings.0.into_iter().collect(),
    };
    output.write_all(&message.encode_to_vec())
}

fn period(event: &Event, selection: &Selection<'_>) -> u64 {
    match event.rate {
        Rate::Period(period) => period,
        _ => selection
            .total()
            .weight
            .checked_div(selection.total().whole_samples())
            .unwrap_or(1),
    }
}

fn write_samples(
    selection: &Selection<'_>,
    clock: Option<CpuClock>,
    items: &mut IndexSet<Item>,
    strings: &mut Strings,
    output: &mut dyn Write,
) -> io::Result<()> {
    let profile = selection.profile;
    let mut sample = |same: &[(Key, Cost)]| {
        let (key, mut values) = (same[0].0, vec![0; 1 + profile.events.len()]);
        for (key, cost) in same {
            values[0] += if key.event == selection.event {
                cost.whole_samples()
            } else {
                0
            };
            values[1 + usize::from(key.event)] = cost.weight.min(i64::MAX as u64);
        }
        values.extend(clock.map(|clock| {
            clock
                .time(values[1 + usize::from(clock.event)])
                .min(i64::MAX as u64)
        }));
        let (thread, process) = (
            &profile.threads[key.thread.index()],
            profile.process_of(key.thread),
        );
        // Only text can be matched by `-tagfocus` everywhere, and kept as a label by the continuous
        // profilers.
        let mut labels = vec![
            ("pid", process.pid.to_string()),
            ("process", process.name.to_string()),
            ("tid", thread.tid.to_string()),
            ("thread", thread.name.to_string()),
        ];
        if let Some(cause) = key.cause.map(|cause| &profile.causes[cause.index()]) {
            labels.push(("wait", cause.kind.name().to_owned()));
            labels.extend(
                cause
                    .object
                    .as_ref()
                    .map(|object| ("object", object.to_string())),
            );
        }
        let shown = selection
            .stacks
            .items(key.stack, None)
            .into_iter()
            .filter(|&item| !selection.stacks.steps.of(item).is_empty());
        Sample {
            locations: shown.rev().map(|item| id(items, item)).collect(),
            labels: labels
                .into_iter()
                .map(|(key, text)| Label {
                    key: strings.add(key),
                    text: strings.add(text),
                })
                .collect(),
            values,
        }
    };
    let mut entries = selection.stacks.entries().to_vec();
    entries.sort_by_key(|(key, _)| (key.stack, key.thread, key.cause));
    let mut bytes = Vec::new();
    for same in entries
        .chunk_by(|(a, _), (b, _)| (a.stack, a.thread, a.cause) == (b.stack, b.thread, b.cause))
    {
        bytes.clear();
        prost::encoding::message::encode(SAMPLE_TAG, &sample(same), &mut bytes);
        output.write_all(&bytes)?;
    }
    Ok(())
}

/// pprof takes the first mapping for the program.
fn modules(selection: &Selection<'_>) -> IndexSet<ModuleId> {
    let profile = selection.profile;
    let mut weights = vec![0_u64; profile.processes.len()];
    for (key, cost) in selection
        .stacks
        .entries()
        .iter()
        .filter(|(key, _)| key.event == selection.event)
    {
        let weight = &mut weights[profile.threads[key.thread.index()].process.index()];
        *weight = weight.saturating_add(cost.weight);
    }
    let busiest = std::iter::zip(weights, &profile.processes)
        .max_by_key(|(weight, _)| *weight)
        .map(|(_, it)| &it.name);
    let programs = profile
        .modules
        .iter()
        .enumerate()
        .filter(|(_, it)| it.kind == ModuleKind::File && !it.is_library());
    let main = programs.min_by_key(|(_, module)| Some(&module.name()) != busiest);
    main.map(|(index, _)| ModuleId::new(index))
        .into_iter()
        .collect()
}

/// It starts at 0, because the addresses are link-time ones. Claiming every kind of name keeps
/// pprof from looking again.
fn mapping(selection: &Selection<'_>, module: ModuleId, id: u64, strings: &mut Strings) -> Mapping {
    let module = selection.module(module);
    Mapping {
        id,
        limit: 1,
        path: strings.add(&module.path),
        build_id: if module.kind == ModuleKind::Kernel {
            0
        } else {
            strings.add(hex(&module.build_id))
        },
        has_functions: true,
        has_files: true,
        has_lines: true,
        has_inlines: true,
    }
}
