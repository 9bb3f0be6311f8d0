//! The tables of one thread: its samples, and the stacks, frames, functions and strings that they
//! refer to.

use std::io;

use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::profile::{FunctionId, ModuleId, ThreadId, Unit};
use crate::query::{Item, Selection};
use crate::text::Text;
use crate::views::export::cpu_time::CpuClock;
use crate::views::export::json::Object;
use crate::views::export::timeline::{Moment, Timeline};
use crate::views::origin::Origin;

/// The profiler wants a grey one, for what has none.
pub const CATEGORIES: [(Origin, &str, &str); 6] = [
    (Origin::Gap, "Other", "grey"),
    (Origin::Program, "Program", "orange"),
    (Origin::Library, "Libraries", "green"),
    (Origin::Kernel, "Kernel", "blue"),
    (Origin::Generated, "Generated", "purple"),
    (Origin::Wait, "Waiting", "magenta"),
];

pub fn milliseconds(nanoseconds: u64) -> f64 {
    nanoseconds as f64 / 1e6
}

#[derive(Default)]
pub struct Tables {
    strings: IndexSet<String>,
    resources: IndexSet<ModuleId>,
    functions: IndexSet<FunctionId>,
    /// An item, and the depth of inlining in it.
    frames: IndexSet<(Item, usize)>,
    /// A prefix and a frame.
    stacks: IndexSet<(Option<usize>, usize)>,
}

impl Tables {
    pub fn string(&mut self, text: &Text) -> usize {
        self.strings.insert_full(text.to_string()).0
    }

    fn stack(&mut self, selection: &Selection<'_>, moment: Moment) -> Option<usize> {
        let items = selection
            .stacks
            .items(moment.stack, moment.cause)
            .into_iter();
        let frames = items.flat_map(|item| {
            (0..selection.stacks.steps.of(item).len()).map(move |depth| (item, depth))
        });
        frames.fold(None, |prefix, frame| {
            Some(
                self.stacks
                    .insert_full((prefix, self.frames.insert_full(frame).0))
                    .0,
            )
        })
    }

    pub fn samples(
        &mut self,
        selection: &Selection<'_>,
        timeline: &Timeline,
        as_samples: bool,
        table: &mut Object<'_>,
    ) -> io::Result<()> {
        let mut known = FxHashMap::default();
        let stack = |moment: Moment| {
            *known
                .entry((moment.stack, moment.cause))
                .or_insert_with(|| self.stack(selection, moment))
        };
        table.field("length", timeline.count)?;
        table.list("stack", timeline.iter().map(stack))?;
        table.list(
            "time",
            timeline.iter().map(|moment| milliseconds(moment.time)),
        )?;
        // The profiler knows no weights but samples, time and bytes.
        let clock = CpuClock::of(selection, selection.event);
        let is_time = selection.chosen().unit == Unit::Nanoseconds || clock.is_some();
        let time = |moment: Moment| clock.map_or(moment.weight, |clock| clock.time(moment.weight));
        if is_time {
            let running = |moment: Moment| {
                if moment.cause.is_some() {
                    0
                } else {
                    time(moment)
                }
            };
            table.list("threadCPUDelta", timeline.iter().map(running))?;
        }
        table.field(
            "weightType",
            if is_time && !as_samples {
                "tracing-ms"
            } else {
                "samples"
            },
        )?;
        if as_samples {
            return table.field("weight", ());
        }
        // In periods, the counts of a hardware event are the numbers of samples that they are shown
        // as.
        let is_hardware = selection.chosen().precision.is_some();
        let period = if is_hardware {
            selection.total().weight / selection.total().whole_samples().max(1)
        } else {
            1
        };
        let weight = |moment: Moment| {
            if is_time {
                milliseconds(time(moment))
            } else {
                moment.weight as f64 / period.max(1) as f64
            }
        };
        table.list("weight", timeline.iter().map(weight))
    }

    /// Writes the rest of a thread.
    pub fn finish(
        mut self,
        selection: &Selection<'_>,
        id: ThreadId,
        label: &Text,
        object: &mut Object<'_>,
    ) -> io::Result<()> {
        let (thread, process) = (
            &selection.profile.threads[id.index()],
            selection.profile.process_of(id),
        );
        object.object("stackTable", |table| {
            table.field("length", self.stacks.len())?;
            table.list("prefix", self.stacks.iter().map(|(prefix, _)| prefix))?;
            table.list("frame", self.stacks.iter().map(|(_, frame)| frame))
        })?;
        let life = selection.profile.life_of(thread.process);
        let span = life.map(|life| selection.profile.span_of(life));
        let start = milliseconds(span.as_ref().map_or(0, |span| span.start));
        let end = span.filter(|_| life.is_some_and(|life| life.end.is_some()));
        let end = end.map(|span| milliseconds(span.end));
        object.fields(json!({
            "name": thread.name.to_string(),
            "tid": thread.tid,
            "isMainThread": thread.tid == process.pid,
            "processName": label.to_string(),
            "processType": "default",
            "processStartupTime": start,
            "processShutdownTime": end,
            "registerTime": start,
            "unregisterTime": end,
            "pausedRanges": [],
            "nativeSymbols": {
                "length": 0,
                "address": [],
                "functionSize": [],
                "libIndex": [],
                "name": [],
            },
        }))?;
        object.field("frameTable", self.frame_table(selection))?;
        object.field("funcTable", self.function_table(selection))?;
        object.field("resourceTable", self.resource_table(selection))?;
        object.list("stringArray", self.strings.iter())
    }

    fn frame_table(&mut self, selection: &Selection<'_>) -> Value {
        let steps: Vec<_> = self
            .frames
            .iter()
            .map(|&(item, depth)| selection.stacks.steps.of(item)[depth])
            .collect();
        // The profiler keeps addresses in 32 bits.
        let address = |(item, _): &(Item, usize)| {
            item.frame()
                .and_then(|frame| {
                    i32::try_from(selection.profile.frames[frame.index()].address).ok()
                })
                .unwrap_or(-1)
        };
        let category = |function| {
            CATEGORIES
                .iter()
                .position(|(origin, ..)| *origin == Origin::of(selection, function))
        };
        let categories: Value = steps
            .iter()
            .map(|step| category(step.function).unwrap_or(0))
            .collect();
        let functions: Value = steps
            .iter()
            .map(|step| self.functions.insert_full(step.function).0)
            .collect();
        let lines: Value = steps
            .iter()
            .map(|step| Some(step.line).filter(|&line| line > 0))
            .collect();
        let (length, nothing) = (steps.len(), vec![(); steps.len()]);
        json!({
            "length": length,
            "address": self.frames.iter().map(address).collect::<Value>(),
            "inlineDepth": self.frames.iter().map(|(_, depth)| *depth).collect::<Value>(),
            "category": categories,
            "subcategory": vec![0; length],
            "func": functions,
            "line": lines,
            "column": nothing, "nativeSymbol": nothing, "innerWindowID": nothing,
        })
    }

    fn function_table(&mut self, selection: &Selection<'_>) -> Value {
        let (mut names, mut resources, mut files, mut lines) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for id in std::mem::take(&mut self.functions) {
            let function = selection.function(id);
            names.push(self.string(selection.name(id)));
            resources.push(function.map_or(-1, |function| {
                self.resources.insert_full(function.module).0 as i64
            }));
            files.push(
                function
                    .and_then(|it| it.file)
                    .map(|file| self.string(&selection.profile.files[file.index()].path)),
            );
            lines.push(
                function
                    .map(|function| function.line)
                    .filter(|&line| line > 0),
            );
        }
        let length = names.len();
        json!({
            "length": length,
            "name": names,
            "resource": resources,
            "fileName": files,
            "lineNumber": lines,
            "columnNumber": vec![(); length],
            "isJS": vec![false; length],
            "relevantForJS": vec![false; length],
        })
    }

    fn resource_table(&mut self, selection: &Selection<'_>) -> Value {
        const LIBRARY: u8 = 1;
        let modules = std::mem::take(&mut self.resources);
        let names: Value = modules
            .iter()
            .map(|&module| self.string(&selection.module(module).name()))
            .collect();
        json!({
            "length": modules.len(),
            "lib": modules.iter().map(|module| module.0).collect::<Value>(),
            "name": names,
            "host": vec![(); modules.len()],
            "type": vec![LIBRARY; modules.len()],
        })
    }
}
