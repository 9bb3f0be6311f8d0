//! Puts counted calls into the recording's terms, and shows the unwinder what the stubs stand for.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::modules::{self, Modules};
use super::output::Output;
use crate::address::FileOffset;
use crate::instrument::{self, Place, Plan, Spot};
use crate::profile::{self, Coverage, FrameId, Level, Module, Overhead, ProcessId};
use crate::sampler::CallNews;
use crate::symbolize::Binary;
use crate::unwind::{Rule, Rules, Site};

/// Keeps a chunk far below the format's limit.
const EDGES_A_READING: usize = 200_000;

struct Planned {
    module: Module,
    binary: Arc<Binary>,
    plan: Arc<Plan>,
}

struct Reading {
    table: u32,
    first: profile::Process,
    time: u64,
    edges: Vec<(instrument::Edge, u64)>,
}

#[derive(Default)]
pub struct Counting {
    planned: FxHashMap<u32, Planned>,
    /// By table and pid. `None` is a process that `--process` leaves out.
    processes: FxHashMap<(u32, i32), Option<ProcessId>>,
    /// Counts can overtake the records that announce their process, so they wait for one flush.
    waiting: [Vec<Reading>; 2],
    frames: FxHashMap<Spot, FrameId>,
    problems: FxHashSet<String>,
}

impl Counting {
    pub fn accept(&mut self, news: CallNews, output: &mut Output) {
        match news {
            CallNews::Module(number, binary, plan) => {
                let module = modules::describe(&binary);
                if plan.level != Level::Minimal {
                    let id = output.module(&module, Ok(binary.clone()));
                    let skipped =
                        plan.skipped.iter().map(|&(entry, obstacle)| (output.frame(id, entry.0), obstacle)).collect();
                    output.calls.modules.push(Coverage::new(
                        id,
                        plan.level,
                        plan.counted.iter().map(|entry| entry.0),
                        skipped,
                    ));
                }
                self.planned.insert(number, Planned { module, binary, plan });
            }
            CallNews::Counts { table, first, time, edges, missed } => {
                output.calls.missed = output.calls.missed.saturating_add(missed);
                self.waiting[1].push(Reading { table, first, time, edges });
            }
            CallNews::Problem(text) => output.calls.problems.extend(self.problems.insert(text.clone()).then_some(text)),
        }
    }

    pub fn add_process(&mut self, table: u32, pid: i32, id: Option<ProcessId>, output: &mut Output) {
        self.processes.insert((table, pid), id);
        output.calls.processes.extend(id);
    }

    /// `origin` is the start of the run.
    pub fn flush(&mut self, origin: u64, is_last: bool, modules: &mut Modules, output: &mut Output) {
        let [old, new] = std::mem::take(&mut self.waiting);
        let is_announced = |reading: &Reading| {
            reading.edges.iter().all(|(edge, _)| self.processes.contains_key(&(reading.table, edge.pid)))
        };
        let (ready, early): (Vec<_>, _) = new.into_iter().partition(|reading| is_last || is_announced(reading));
        self.waiting[0] = early;
        for Reading { table, first, time, edges } in old.into_iter().chain(ready) {
            // No tick of the timer engine may have met a short program.
            let of_first = *self.processes.entry((table, first.pid)).or_insert_with(|| {
                let id = output.process(first);
                output.calls.processes.push(id);
                Some(id)
            });
            for edges in edges.chunks(EDGES_A_READING) {
                let edge = |&(instrument::Edge { pid, caller, callee, is_tail }, count): &(instrument::Edge, u64)| {
                    // A fork in a pid namespace of its own only knows its number there, and counts for its ancestor.
                    let process = self.processes.get(&(table, pid)).copied().unwrap_or(of_first)?;
                    let caller = caller
                        .and_then(|spot| self.frame(spot, output))
                        .unwrap_or_else(|| modules.unknown_frame(output));
                    Some(profile::Edge { process, caller, callee: self.frame(callee, output)?, is_tail, count })
                };
                let edges = edges.iter().filter_map(edge).collect();
                output.add_calls(time.saturating_sub(origin), edges);
            }
        }
    }

    fn frame(&mut self, spot: Spot, output: &mut Output) -> Option<FrameId> {
        let Planned { module, binary, .. } = self.planned.get(&spot.0)?;
        Some(*self.frames.entry(spot).or_insert_with(|| {
            let module = output.module(module, Ok(binary.clone()));
            output.frame(module, spot.1.0)
        }))
    }

    /// Counting takes the place of the function that is being entered, right below its caller.
    pub fn site(
        &self,
        number: u32,
        offset: FileOffset,
        modules: &mut Modules,
        rules: &mut Rules,
        output: &mut Output,
    ) -> Option<Site> {
        let Planned { module, binary, plan } = self.planned.get(&number)?;
        Some(match plan.place(offset.0)? {
            Place::Counting { depth } => {
                modules.overhead_site(Overhead::Counting, rules.on_entry().lowered(depth), output)
            }
            Place::SettingUp => modules.overhead_site(Overhead::SettingUp, Rule::Root, output),
            Place::Moved { from, depth } => {
                let index = modules.index_of(module, binary);
                let site = modules.site(index, plan.image.file_offset(from)?, false, rules, output)?;
                Site { rule: site.rule.lowered(depth), ..site }
            }
        })
    }
}
