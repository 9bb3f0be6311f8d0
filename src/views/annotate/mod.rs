//! One function's source lines and instructions, each with its cost.

mod blocks;
mod loops;
mod print;
mod source;
mod switches;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

pub use self::blocks::{Block, disassemble};
pub use self::print::{write_json, write_text};
use self::source::Line;
pub use self::source::{SourceMap, Sources};
use super::advice::Advice;
use super::hotspot::hottest;
use super::table::short_place;
use crate::address::LinkAddress;
use crate::pattern::Pattern;
use crate::profile::{FileId, FrameId, FunctionId};
use crate::query::{Cost, Item, Selection, function_labels, matching, nearest};
use crate::symbolize::{Listing, Search};
use crate::units::counted;

pub struct Annotation {
    function: FunctionId,
    /// The samples in the function's own instructions, with those of what was inlined into it.
    own: Cost,
    /// With its callees too.
    total: Cost,
    lines: Vec<Line>,
    blocks: Vec<Block>,
    /// Why source or code is missing.
    pub advice: Vec<Advice>,
}

/// The self and total cost of each line.
type LineCosts = BTreeMap<(FileId, u32), (Cost, Cost)>;

#[derive(Default)]
pub struct Usage {
    pub own: Cost,
    pub total: Cost,
    pub lines: LineCosts,
    /// The cost of each sampled instruction. A call that was only ever a caller is here at no cost.
    pub addresses: BTreeMap<LinkAddress, Cost>,
}

pub struct Request<'a> {
    /// `None` is the top hotspot.
    pub function: Option<&'a Pattern>,
    /// Which of several candidates, from 1.
    pub nth: Option<usize>,
    pub sources: &'a [SourceMap],
    pub wants_code: bool,
}

pub fn annotate(
    selection: &Selection<'_>,
    request: &Request<'_>,
    search: &Search,
) -> Result<Annotation> {
    let (id, usage) = choose(selection, request)?;
    let (function, mut advice) = (selection.profile.function(id), Vec::new());
    let module = selection.module(function.module);
    let lines =
        Sources::new(request.sources).lines(selection.profile, function, &usage.lines, &mut advice);
    let mut blocks = Vec::new();
    if request.wants_code || lines.is_empty() {
        match Listing::open(module, search) {
            Ok(mut listing) => {
                blocks = blocks::disassemble(&mut listing, &function.name, &usage.addresses)
            }
            Err(reason) => advice.push(Advice::Warning(format!(
                "no disassembly: {reason}; --symbols can supply the build that ran"
            ))),
        }
    } else if let (true, Err(reason)) = (module.size > 0, search.binary(module)) {
        advice.push(Advice::Note(format!(
            "{reason}; the costs are those of the build that ran"
        )));
    }
    Ok(Annotation {
        function: id,
        own: usage.own,
        total: usage.total,
        lines,
        blocks,
        advice,
    })
}

fn choose(selection: &Selection<'_>, request: &Request<'_>) -> Result<(FunctionId, Usage)> {
    let profile = selection.profile;
    let Some(pattern) = request.function else {
        let top = hottest(selection);
        let is_top = (0..profile.functions.len()).map(|index| top == Some(FunctionId::new(index)));
        return usages(selection, &Vec::from_iter(is_top))
            .pop_first()
            .context("no function has samples\nhint: `sampler report` says what was recorded");
    };
    let matches = matching(profile, std::slice::from_ref(pattern));
    let mut candidates: Vec<_> = usages(selection, &matches).into_iter().collect();
    let is_exact = |id| {
        [selection.name(id), selection.bare_name(id)]
            .iter()
            .any(|name| name.to_string() == pattern.to_string())
    };
    if candidates.iter().any(|&(id, _)| is_exact(id)) {
        candidates.retain(|&(id, _)| is_exact(id));
    }
    candidates.sort_by_key(|(_, usage)| std::cmp::Reverse((usage.own.weight, usage.total.weight)));
    match (candidates.len(), request.nth) {
        (0, _) => {
            bail!(
                "no function with samples matches `{pattern}`\nhint: there is: {}",
                nearest(pattern, function_labels(profile))
            )
        }
        (1, None) => Ok(candidates.remove(0)),
        (count, Some(nth)) if (1..=count).contains(&nth) => Ok(candidates.remove(nth - 1)),
        (count, _) => {
            let describe = |(index, (id, usage)): (usize, &(FunctionId, Usage))| {
                let function = profile.function(*id);
                let place = short_place(
                    function.file.map(|file| &profile.files[file.index()].path),
                    function.line,
                );
                let place = place.map_or(String::new(), |place| format!(", {place}"));
                let module = selection.module(function.module).name();
                format!(
                    "\n  {}. {} ({module}{place}), {}",
                    index + 1,
                    selection.name(*id),
                    counted(usage.own.samples, "sample")
                )
            };
            let list: String = candidates
                .iter()
                .enumerate()
                .take(20)
                .map(describe)
                .collect();
            bail!(
                "`{pattern}` matches {}:{list}\nhint: give more of the name, or pick one with \
                 --nth",
                counted(count as u64, "function")
            )
        }
    }
}

/// Which lines and instructions of each shown function were sampled, without walking a stack for
/// each. The self costs mix the events, and the total costs are left out.
pub fn usages_in_any_event(
    selection: &Selection<'_>,
    frames: impl Iterator<Item = FrameId>,
) -> BTreeMap<FunctionId, Usage> {
    let (mut usages, mut own) = (
        BTreeMap::<_, Usage>::new(),
        vec![Cost::default(); selection.profile.frames.len()],
    );
    selection
        .stacks
        .for_each_leaf(|stack| own[stack.frames[0].index()] += stack.cost);
    for frame in frames {
        for step in selection.stacks.steps.of(Item::Frame(frame)) {
            let usage = usages.entry(step.function).or_default();
            usage.own += own[frame.index()];
            *usage
                .addresses
                .entry(address_of(selection, frame))
                .or_default() += own[frame.index()];
            usage.lines.extend(
                step.file
                    .map(|file| ((file, step.line), Default::default())),
            );
        }
    }
    usages
}

/// Whatever `--inline` says, a function is found wherever it was inlined.
fn usages(selection: &Selection<'_>, matches: &[bool]) -> BTreeMap<FunctionId, Usage> {
    let profile = selection.profile;
    let (mut usages, mut seen) = (BTreeMap::<_, Usage>::new(), Vec::new());
    selection.stacks.for_each(|stack| {
        seen.clear();
        let charged = if selection.filters.mine {
            selection.stacks.charged(stack.frames)
        } else {
            0
        };
        for (depth, &frame) in stack.frames.iter().enumerate() {
            // A function inlined into itself is charged to its outermost line, like any other
            // inlined code.
            let mut in_frame = Vec::new();
            for location in profile
                .locations(frame)
                .iter()
                .rev()
                .filter(|location| matches[location.function.index()])
            {
                if in_frame.contains(&location.function) {
                    continue;
                }
                in_frame.push(location.function);
                let usage = usages.entry(location.function).or_default();
                let own = if depth == charged {
                    stack.cost
                } else {
                    Cost::default()
                };
                usage.own += own;
                *usage
                    .addresses
                    .entry(address_of(selection, frame))
                    .or_default() += own;
                if !seen
                    .iter()
                    .any(|(function, _)| *function == location.function)
                {
                    usage.total += stack.cost;
                }
                let line = location.file.map(|file| (file, location.line));
                if !seen.contains(&(location.function, line)) {
                    seen.push((location.function, line));
                    if let Some((line_own, line_total)) =
                        line.map(|line| usage.lines.entry(line).or_default())
                    {
                        *line_own += own;
                        *line_total += stack.cost;
                    }
                }
            }
        }
    });
    usages
}

fn address_of(selection: &Selection<'_>, frame: FrameId) -> LinkAddress {
    LinkAddress(selection.profile.frames[frame.index()].address)
}
