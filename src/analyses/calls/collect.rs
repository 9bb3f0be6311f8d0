//! Puts what the tables of counters have gained into the recording's terms.

use std::collections::VecDeque;
use std::sync::Arc;

use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};

use super::streams::{
    CallLoss, CountedFunction, CountedModule, CountedProcess, Edge, SkippedFunction,
};
use crate::collect::{Analysis, Context, OpenModule, Sampled, Segment, Settings, new_serial};
use crate::instrument::{Level, Plan, Spot};
use crate::machine;
use crate::profile::{FrameId, ModuleId, ProcessId, ProcessRow};
use crate::records::{Data, Input, MOST_LAG, Record};
use crate::sampler::{AGENT_NAME, CallUpdate, Counts};

pub fn start(_: &Settings) -> Option<Box<dyn Analysis>> {
    Some(Box::<Counting>::default())
}

struct Planned {
    module: Arc<OpenModule>,
    plan: Arc<Plan>,
    /// Once this segment has it.
    id: Option<ModuleId>,
}

#[derive(Default)]
struct Counting {
    planned: FxHashMap<u32, Planned>,
    /// By pid: the number of the table that its calls are counted in.
    tables: FxHashMap<i32, u32>,
    /// By table and pid. `None` is a process that `--process` leaves out.
    processes: FxHashMap<u32, FxHashMap<i32, Option<ProcessRow>>>,
    /// Those that this segment has as counted.
    counted: FxHashSet<ProcessId>,
    /// Updates overtake the records that announce their processes, so each waits for those up to
    /// its time.
    waiting: VecDeque<(u64, Arc<CallUpdate>)>,
    problems: IndexSet<String>,
}

impl Counting {
    fn receive(&mut self, update: Arc<CallUpdate>, context: &mut Context) {
        match &*update {
            CallUpdate::Module {
                number,
                binary,
                plan,
            } => {
                let module = Arc::new(OpenModule::of_binary(binary.clone()));
                context
                    .modules
                    .add_stubs(*number, module.clone(), plan.clone());
                let mut planned = Planned {
                    module,
                    plan: plan.clone(),
                    id: None,
                };
                if plan.level != Level::Minimal {
                    planned.id(&mut context.segment);
                }
                self.planned.insert(*number, planned);
            }
            CallUpdate::Problem(text) if self.problems.insert(text.clone()) => {
                context.segment.push(CallLoss {
                    missed: 0,
                    problem: Some(text.clone()),
                });
            }
            CallUpdate::Problem(_) => {}
            CallUpdate::Counts(counts) => self.waiting.push_back((counts.time, update.clone())),
            CallUpdate::TableClosed(_) | CallUpdate::ModuleClosed(_) => {
                self.waiting.push_back((machine::monotonic_now(), update));
            }
        }
    }

    /// No record from before `horizon` will come.
    fn catch_up(&mut self, horizon: u64, context: &mut Context) {
        while let Some((_, update)) = self.waiting.pop_front_if(|(time, _)| *time < horizon) {
            match *update {
                CallUpdate::Counts(ref counts) => self.write(counts, context),
                CallUpdate::TableClosed(table) => drop(self.processes.remove(&table)),
                CallUpdate::ModuleClosed(number) => {
                    self.planned.remove(&number);
                    context.modules.remove_stubs(number);
                }
                CallUpdate::Module { .. } | CallUpdate::Problem(_) => {}
            }
        }
    }

    fn add_process(&mut self, table: u32, pid: i32, context: &mut Context) {
        let row = context.is_wanted(pid).then(|| context.process_row(pid));
        if let Some(row) = &row {
            process_id(row, &mut self.counted, &mut context.segment);
        }
        self.tables.insert(pid, table);
        self.processes.entry(table).or_default().insert(pid, row);
    }

    fn write(&mut self, counts: &Counts, context: &mut Context) {
        if counts.missed > 0 {
            context.segment.push(CallLoss {
                missed: counts.missed,
                problem: None,
            });
        }
        let processes = self.processes.entry(counts.table).or_default();
        // No tick of the timer engine may have met a short program.
        let unseen = || {
            Some(ProcessRow {
                serial: new_serial(),
                process: counts.first.clone(),
            })
        };
        let first = processes
            .entry(counts.first.pid)
            .or_insert_with(unseen)
            .clone();
        let time = context.segment.time(counts.time);
        for &(ref edge, count) in &counts.edges {
            // A fork in a pid namespace of its own only knows its number there, and counts for its
            // ancestor.
            let Some(row) = processes.get(&edge.pid).unwrap_or(&first) else {
                continue;
            };
            let Context {
                segment, modules, ..
            } = context;
            let mut frame = |spot| frame_of(&mut self.planned, spot, segment);
            let (caller, Some(callee)) = (edge.caller.and_then(&mut frame), frame(edge.callee))
            else {
                continue;
            };
            let caller = caller.unwrap_or_else(|| modules.unknown_frame(segment));
            let process = process_id(row, &mut self.counted, segment);
            segment.push(Edge {
                time,
                process,
                caller,
                callee,
                is_tail: edge.is_tail,
                count,
            });
            context.write_if_full();
        }
    }
}

fn process_id(
    row: &ProcessRow,
    counted: &mut FxHashSet<ProcessId>,
    segment: &mut Segment,
) -> ProcessId {
    let id = segment.process(row);
    if counted.insert(id) {
        segment.push(CountedProcess(id));
    }
    id
}

fn frame_of(
    planned: &mut FxHashMap<u32, Planned>,
    (number, address): Spot,
    segment: &mut Segment,
) -> Option<FrameId> {
    let planned = planned.get_mut(&number)?;
    let id = planned.id(segment);
    Some(segment.frame(&planned.module, id, address.0))
}

impl Planned {
    /// A segment that has the module also says which of its functions are counted.
    fn id(&mut self, segment: &mut Segment) -> ModuleId {
        *self.id.get_or_insert_with(|| {
            let (
                module,
                Plan {
                    level,
                    counted,
                    skipped,
                    ..
                },
            ) = (segment.module(&self.module), &*self.plan);
            if *level != Level::Minimal {
                segment.push(CountedModule {
                    module,
                    level: *level,
                    counted: counted.len() as u32,
                    skipped: skipped.len() as u32,
                });
                counted
                    .iter()
                    .for_each(|entry| segment.push(CountedFunction(entry.0)));
                for &(entry, obstacle) in skipped {
                    let frame = segment.frame(&self.module, module, entry.0);
                    segment.push(SkippedFunction { frame, obstacle });
                }
            }
            module
        })
    }
}

impl Analysis for Counting {
    fn accept(&mut self, &Input { stamp, ref record }: &Input<'_>, context: &mut Context) {
        self.catch_up(stamp.time, context);
        let table = match *record {
            Record::Data(Data(ref data)) => {
                return data
                    .clone()
                    .downcast()
                    .into_iter()
                    .for_each(|update| self.receive(update, context));
            }
            Record::Map(ref map) => map.numbered(AGENT_NAME),
            Record::Fork { parent_pid, .. } if parent_pid != stamp.pid => {
                self.tables.remove(&stamp.pid);
                self.tables.get(&parent_pid).copied()
            }
            Record::Name { exec: true, .. } => {
                self.tables.remove(&stamp.pid);
                None
            }
            _ => None,
        };
        table
            .into_iter()
            .for_each(|table| self.add_process(table, stamp.pid, context));
    }

    fn sampled(&mut self, sample: &Sampled, context: &mut Context) {
        self.catch_up(sample.stamp.time, context);
    }

    fn flush(&mut self, now: u64, context: &mut Context) {
        self.catch_up(now.saturating_sub(3 * MOST_LAG), context);
        self.tables.retain(|&pid, _| context.tasks.has_process(pid));
    }

    fn open_segment(&mut self, _: &Segment, context: &mut Context) {
        self.counted.clear();
        self.planned
            .values_mut()
            .for_each(|planned| planned.id = None);
        self.problems.iter().for_each(|text| {
            context.segment.push(CallLoss {
                missed: 0,
                problem: Some(text.clone()),
            })
        });
    }

    fn finish(&mut self, context: &mut Context) {
        self.catch_up(u64::MAX, context);
    }
}
