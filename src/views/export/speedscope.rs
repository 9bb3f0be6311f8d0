//! speedscope's JSON, as its `file-format-schema.json` defines it: a profile for each thread, with
//! the samples in order.

use std::io::{self, Write};

use indexmap::IndexSet;
use rustc_hash::FxBuildHasher;
use serde::Serialize;
use serde_json::json;

use super::json::{self, Object};
use super::timeline::{Moment, Timeline, by_thread};
use crate::profile::{FunctionId, ThreadId, Unit};
use crate::query::Selection;

type Functions = IndexSet<FunctionId, FxBuildHasher>;

#[derive(Serialize)]
struct Frame {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
}

pub fn speedscope(
    selection: &Selection<'_>,
    as_samples: bool,
    output: &mut dyn Write,
) -> io::Result<()> {
    let (threads, mut functions) = (by_thread(selection)?, Functions::default());
    json::object(output, |file| {
        file.fields(json!({
            "$schema": "https://www.speedscope.app/file-format-schema.json",
            "name": selection.profile.recordings[0].run.target.to_string(),
            "exporter": concat!("sampler@", env!("CARGO_PKG_VERSION")),
        }))?;
        file.list_with("profiles", threads.iter(), |(thread, timeline), output| {
            json::object(output, |object| {
                profile(
                    selection,
                    *thread,
                    timeline,
                    as_samples,
                    &mut functions,
                    object,
                )
            })
        })?;
        file.object("shared", |shared| {
            shared.list("frames", functions.iter().map(|&id| frame(selection, id)))
        })
    })?;
    writeln!(output)
}

fn profile(
    selection: &Selection<'_>,
    id: ThreadId,
    timeline: &Timeline,
    as_samples: bool,
    functions: &mut Functions,
    object: &mut Object<'_>,
) -> io::Result<()> {
    let (thread, process) = (
        &selection.profile.threads[id.index()],
        selection.profile.process_of(id),
    );
    let weights = || {
        timeline
            .iter()
            .map(|moment| if as_samples { 1 } else { moment.weight })
    };
    let is_time = !as_samples && selection.chosen().unit == Unit::Nanoseconds;
    object.fields(json!({
        "type": "sampled",
        "name": format!(
            "{} (pid {}): {} (tid {})",
            process.name,
            process.pid,
            thread.name,
            thread.tid,
        ),
        "unit": if is_time { "nanoseconds" } else { "none" },
        "startValue": 0,
        "endValue": weights().fold(0, u64::saturating_add),
    }))?;
    let stack = |Moment { stack, cause, .. }| {
        let steps = selection
            .stacks
            .items(stack, cause)
            .into_iter()
            .flat_map(|item| selection.stacks.steps.of(item));
        Vec::from_iter(steps.map(|step| functions.insert_full(step.function).0))
    };
    object.list("samples", timeline.iter().map(stack))?;
    object.list("weights", weights())
}

fn frame(selection: &Selection<'_>, id: FunctionId) -> Frame {
    let function = selection.function(id);
    let file = function
        .and_then(|function| function.file)
        .map(|file| &selection.profile.files[file.index()].path);
    Frame {
        name: selection.name(id).to_string(),
        file: file
            .or_else(|| Some(&selection.module(function?.module).path))
            .map(ToString::to_string),
        line: function
            .map(|function| function.line)
            .filter(|&line| line > 0),
    }
}
