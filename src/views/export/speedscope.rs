//! speedscope's JSON, as its `file-format-schema.json` defines it: a profile for each thread, with the samples in order.

use std::io::{self, Write};

use indexmap::IndexSet;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::profile::Unit;
use crate::views::Selection;
use crate::views::render::write_json;

#[derive(Serialize)]
struct File<'a> {
    #[serde(rename = "$schema")]
    schema: &'static str,
    name: String,
    exporter: &'static str,
    shared: Shared,
    profiles: Vec<Profile<'a>>,
}

#[derive(Serialize)]
struct Shared {
    frames: Vec<Frame>,
}

#[derive(Serialize)]
struct Frame {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Profile<'a> {
    r#type: &'static str,
    name: String,
    unit: &'static str,
    start_value: u64,
    end_value: u64,
    samples: Vec<&'a [usize]>,
    weights: Vec<u64>,
}

pub fn speedscope(selection: &Selection<'_>, as_samples: bool, output: &mut dyn Write) -> io::Result<()> {
    let (profile, threads) = (selection.profile, super::by_thread(selection)?);
    let (mut functions, mut stacks) = (IndexSet::new(), FxHashMap::<_, Vec<usize>>::default());
    for sample in threads.iter().flat_map(|(_, samples)| samples) {
        stacks.entry((sample.stack, sample.cause())).or_insert_with(|| {
            let steps =
                selection.items(sample.stack, sample.cause()).into_iter().flat_map(|item| selection.steps.of(item));
            steps.map(|step| functions.insert_full(step.function).0).collect()
        });
    }
    let is_time = !as_samples && selection.chosen().unit == Unit::Nanoseconds;
    let profiles = threads.iter().map(|(id, samples)| {
        let (thread, process) = (&profile.threads[id.index()], profile.process_of(*id));
        let weights: Vec<_> = samples.iter().map(|sample| if as_samples { 1 } else { sample.weight }).collect();
        Profile {
            r#type: "sampled",
            name: format!("{} (pid {}): {} (tid {})", process.name, process.pid, thread.name, thread.tid),
            unit: if is_time { "nanoseconds" } else { "none" },
            start_value: 0,
            end_value: weights.iter().copied().fold(0, u64::saturating_add),
            samples: samples.iter().map(|sample| stacks[&(sample.stack, sample.cause())].as_slice()).collect(),
            weights,
        }
    });
    let frames = functions.iter().map(|&id| {
        let function = selection.function(id);
        let file = function.and_then(|function| function.file).map(|file| profile.files[file.index()].path.to_string());
        Frame {
            name: selection.name(id).to_string(),
            file: file.or_else(|| Some(selection.module(function?.module).path.to_string())),
            line: function.map(|function| function.line).filter(|&line| line > 0),
        }
    });
    let file = File {
        schema: "https://www.speedscope.app/file-format-schema.json",
        name: profile.recordings[0].run.target.to_string(),
        exporter: concat!("sampler@", env!("CARGO_PKG_VERSION")),
        shared: Shared { frames: frames.collect() },
        profiles: profiles.collect(),
    };
    write_json(&file, output)?;
    writeln!(output)
}
