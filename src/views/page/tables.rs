//! Everything on a page that isn't a sample: the run, its quality, and the tables that samples
//! refer to.

use anyhow::Result;
use serde_json::{Value, json};

use super::Wanted;
use super::code::Code;
use super::samples::Packed;
use crate::profile::{Event, Function, FunctionId, Life, ModuleId, ProcessId, Thread};
use crate::query::{Item, Selection};
use crate::shorten::shorten;
use crate::views::advice::Advice;
use crate::views::commands::Commands;
use crate::views::costs::{ENOUGH_FOR_A_RATIO, Ratio, ratios};
use crate::views::findings::Findings;
use crate::views::origin::Origin;
use crate::views::table::{Style, unit_name};
use crate::views::{activity, call_graph, quality, summary};

/// A longer name is also given in a form without its generic arguments, for tables and the flame
/// graph.
const LONGEST_NAME: usize = 72;

/// What is said of the profile as a whole.
pub struct Remarks<'a> {
    pub findings: Findings,
    pub advice: &'a [Advice],
}

/// `web/profile.js` has the type of each part.
pub fn describe(
    selection: &Selection<'_>,
    Remarks { findings, advice }: &Remarks<'_>,
    wanted: &Wanted<'_>,
    packed: &Packed,
    code: &Code,
    spans: Value,
) -> Result<Value> {
    let profile = selection.profile;
    let waiters = selection.waiters();
    // Only the functions that passed the filters are named, because the page may be handed to
    // someone else.
    let mut functions = indexmap::IndexSet::new();
    let item = |&item: &Item| {
        let frame = item.frame().map(|frame| profile.frames[frame.index()]);
        let steps = selection.stacks.steps.of(item).into_iter();
        let steps = steps.flat_map(|step| {
            [
                json!(functions.insert_full(step.function).0),
                json!(step.file.map_or(-1, |file| i64::from(file.0))),
                json!(step.line),
            ]
        });
        // A kernel address is too large for a JavaScript number, and has no disassembly to be
        // matched with.
        let address = frame
            .map(|frame| frame.address)
            .filter(|address| address >> 53 == 0);
        let is_named = item.frame().is_none_or(|frame| profile.is_named(frame));
        json!([
            frame.map(|frame| frame.module),
            address,
            steps.collect::<Value>(),
            is_named
        ])
    };
    let items: Value = packed.items.iter().map(item).collect();
    let mut edges: Vec<_> = selection
        .calls
        .by(|edge| {
            call_graph::ends_of(selection, edge)
                .map(|(site, callee)| (edge.process, site.function, callee))
        })
        .into_iter()
        .collect();
    edges.sort_unstable();
    let edge = |((process, caller, callee), count)| {
        json!([
            process,
            functions.insert_full(caller).0,
            functions.insert_full(callee).0,
            count
        ])
    };
    let edges = selection
        .calls
        .edges()
        .map(|_| edges.into_iter().map(edge).collect::<Value>());
    let function = |&id: &FunctionId| {
        let function: Option<&Function> = selection.function(id);
        let name = selection.name(id).to_string();
        let cause = selection
            .stacks
            .steps
            .cause_of(id)
            .map(|cause| &profile.causes[cause.index()]);
        json!({
            "name": name,
            "short": Some(shorten(&name, LONGEST_NAME)).filter(|short| *short != name),
            "isCut": selection.stacks.steps.is_cut(id),
            "module": function.map(|it| it.module),
            "file": function.and_then(|it| it.file),
            "line": function.map_or(0, |it| it.line),
            "origin": Origin::of(selection, id).name(),
            "isRuntime": waiters.manners.is_runtime.get(id.index()) != Some(&false),
            "isGeneric": waiters.is_generic(id),
            "wait": cause.map(|it| json!({
                "kind": it.kind.name(),
                "object": it.object.as_ref().map(ToString::to_string),
            })),
            "code": code.functions.get(&id),
        })
    };
    let module = |index| {
        let (module, source) = (
            selection.module(ModuleId::new(index)),
            profile.name_sources[index].as_ref(),
        );
        json!({
            "name": module.name().to_string(),
            "path": module.path.to_string(),
            "names": source.map_or("", |it| &it.description),
        })
    };
    let thread = |thread: &Thread| {
        json!({
            "process": thread.process,
            "tid": thread.tid,
            "name": thread.name.to_string(),
        })
    };
    let commands = Commands::of(profile);
    let process = |index| {
        let (id, process) = (ProcessId::new(index), &profile.processes[index]);
        let life = profile
            .life_of(id)
            .filter(|_| selection.filters.keeps_process(process));
        let span = life.map(|life| profile.span_of(life));
        json!({
            "pid": process.pid,
            "name": process.name.to_string(),
            "label": life.map_or_else(|| process.name.clone(), |life| commands.brief(life)).to_string(),
            "command": life.and_then(Life::command_line).map(|line| line.to_string()),
            "ppid": life.map(|life| life.ppid).filter(|&pid| pid > 0),
            "start": span.as_ref().map(|span| span.start),
            "elapsed": span.map(|span| span.end - span.start),
        })
    };
    let mut facts = summary::facts(selection);
    facts.extend(
        selection
            .describe_part()
            .map(|part| ("Filtered", format!("this page has {part}"))),
    );
    let ratio = |ratio: Ratio| {
        let is_percent = ratio.style == Style::Percent;
        json!({
            "name": ratio.heading,
            "dividend": ratio.dividend,
            "divisor": ratio.divisor,
            "isPercent": is_percent,
            "least": ENOUGH_FOR_A_RATIO,
        })
    };
    Ok(json!({
        "target": profile.recordings[0].run.target.to_string(),
        "elapsed": profile.elapsed(),
        "busyCpus": activity::cpu_time(profile).map(|(_, cpus)| cpus),
        "facts": facts,
        "findings": findings.list.iter().map(|it| json!({ "text": it.text, "next": it.next })).collect::<Value>(),
        "leadsWithWaits": findings.leads_with_waits,
        "quality": quality::to_json(selection),
        "advice": advice.iter().map(|it| json!({
            "text": it.text(),
            "isWarning": matches!(it, Advice::Warning(_)),
        })).collect::<Value>(),
        "event": selection.event,
        "events": profile.events.iter().map(|it| json!({
            "name": crate::text::printable(&it.name),
            "unit": unit_name(it.unit),
        })).collect::<Value>(),
        "runtLimits": profile.runt_limits(),
        "waitEvent": selection.wait_event(),
        "wallEvent": Event::find_measured(&profile.events, Event::WALL),
        "ratios": ratios(&profile.events).into_iter().map(ratio).collect::<Value>(),
        "processes": (0..profile.processes.len()).map(process).collect::<Value>(),
        "threads": profile.threads.iter().map(thread).collect::<Value>(),
        "modules": (0..profile.modules.len()).map(module).collect::<Value>(),
        "files": profile.files.iter().map(|file| file.path.to_string()).collect::<Value>(),
        "functions": functions.iter().map(function).collect::<Value>(),
        "items": items,
        "edges": edges,
        "packedSpans": spans,
        "texts": code.texts,
        "withSource": wanted.sources.map(|_| code.with_source),
        "unsampled": packed.unsampled,
        "stalls": packed.stalls,
        "nodeCount": packed.nodes,
        "sampleCount": packed.samples,
    }))
}
