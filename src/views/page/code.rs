//! The source lines and disassembly that a page carries, for the costliest functions first.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::profile::{FileId, FrameId, FunctionId};
use crate::query::Selection;
use crate::symbolize::{Listing, Search};
use crate::views::advice::Advice;
use crate::views::annotate::{self, Block, SourceMap, Sources};

/// These keep the code of even a very large program to about 3 MB of the page.
const MOST_LINES: usize = 100_000;
const MOST_INSTRUCTIONS: usize = 150_000;

pub struct Wanted<'a> {
    /// Where else to look for source. `None` leaves it out.
    pub sources: Option<&'a [SourceMap]>,
    pub has_assembly: bool,
    /// Whether the waits of idle threads start out included.
    pub with_idle: bool,
}

#[derive(Default)]
pub struct Code {
    /// By file and line number.
    pub texts: BTreeMap<FileId, BTreeMap<u32, String>>,
    /// Each function's lines to show, its basic blocks, and why either is missing.
    pub functions: BTreeMap<FunctionId, Value>,
    pub with_source: usize,
}

pub fn gather(
    selection: &Selection<'_>,
    frames: impl Iterator<Item = FrameId>,
    wanted: &Wanted<'_>,
    search: &Search,
) -> Code {
    let profile = selection.profile;
    let mut usages: Vec<_> = annotate::usages_in_any_event(selection, frames)
        .into_iter()
        .collect();
    usages.sort_by_key(|(_, usage)| std::cmp::Reverse(usage.own.samples));
    let (mut code, mut listings) = (Code::default(), FxHashMap::default());
    let (mut sources, mut lines_used, mut instructions_used) =
        (wanted.sources.map(Sources::new), 0, 0);
    for (id, usage) in usages {
        let (function, mut advice, mut lines) = (profile.function(id), Vec::new(), Vec::new());
        let left_out = |what| {
            Advice::Note(format!(
                "the page has {what} only of costlier functions; `sampler annotate` has all"
            ))
        };
        match &mut sources {
            Some(sources) if lines_used < MOST_LINES => {
                lines = sources.lines(profile, function, &usage.lines, &mut advice)
            }
            Some(_) => advice.push(left_out("the source")),
            None => {}
        }
        lines.retain(|line| line.text.is_some());
        for line in &lines {
            let text = line
                .text
                .iter()
                .map(|text| crate::text::printable_except(&text.decoded(), &['\t']).into_owned())
                .collect();
            lines_used += usize::from(
                code.texts
                    .entry(line.file)
                    .or_default()
                    .insert(line.number, text)
                    .is_none(),
            );
        }
        code.with_source += usize::from(!lines.is_empty());
        let mut blocks = Vec::new();
        if wanted.has_assembly && usage.own.samples > 0 {
            match listings
                .entry(function.module)
                .or_insert_with(|| Listing::open(selection.module(function.module), search))
            {
                Ok(_) if instructions_used >= MOST_INSTRUCTIONS => {
                    advice.push(left_out("the assembly"))
                }
                Ok(listing) => {
                    blocks = annotate::disassemble(listing, &function.name, &usage.addresses)
                }
                Err(reason) => advice.push(Advice::Note(format!("no disassembly: {reason}"))),
            }
        }
        instructions_used += blocks
            .iter()
            .map(|block| block.instructions.len())
            .sum::<usize>();
        let runs = lines.chunk_by(|a, b| a.file == b.file && a.number + 1 == b.number);
        let entry = json!({
            "runs": runs.map(|run| json!([
                run[0].file,
                run[0].number,
                run.len(),
            ])).collect::<Value>(),
            "blocks": blocks.iter().map(block).collect::<Value>(),
            "notes": advice.iter().map(Advice::text).collect::<Value>(),
        });
        code.functions.insert(id, entry);
    }
    code
}

/// An instruction is its distance from the one before, its text, and its line.
fn block(block: &Block) -> Value {
    let instructions = block
        .instructions
        .iter()
        .scan(block.address, |last, instruction| {
            let distance = instruction.address.0 - std::mem::replace(last, instruction.address).0;
            Some(json!([
                distance,
                instruction.text,
                instruction.source.as_ref().map_or(0, |(_, line)| *line)
            ]))
        });
    json!({
        "address": block.address.0,
        "loops": block.loop_depth,
        "instructions": instructions.collect::<Value>(),
    })
}
