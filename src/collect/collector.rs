//! Turns inputs, in time order, into the content of a recording.

use std::rc::Rc;

use super::calls::Counting;
use super::code::{ProcessCode, RecentCallers};
use super::generated::Generated;
use super::modules::Modules;
use super::output::Output;
use super::space::{Backing, Mapping};
use super::tasks::Tasks;
use super::wall::Wall;
use crate::address::RuntimeAddress;
use crate::machine;
use crate::pattern::Pattern;
use crate::profile::{self, Cut, Ending, FrameId, Placeholder, StackId, StackMode, ThreadId};
use crate::records::{Input, Map, Record, Sample, Stackless, Stamp};
use crate::sampler::AGENT_NAME;
use crate::sampler::STUBS_NAME;
use crate::sampler::read_memory;
use crate::unwind::{Step, Walk, Walker};

#[derive(Clone, Default)]
pub struct Settings {
    pub stacks: StackMode,
    /// The start of the run: on the records' clock, and in nanoseconds since 1970.
    pub origin: (u64, u64),
    /// Keep only these processes, if there are any.
    pub processes: Vec<Pattern>,
    pub buffer_size: u64,
    /// Of the first event.
    pub max_samples: Option<u64>,
    pub max_size: Option<u64>,
    /// The index of the event `wait`, if there is one.
    pub wait_event: Option<u16>,
    /// The running time that one sample stands for, if a thread can also run where it gets none.
    pub sample_reach: Option<u64>,
}

impl Settings {
    /// `None` for the time 0 of what happened before the recording.
    pub(super) fn calendar_time(&self, time: u64) -> Option<i64> {
        (time != 0).then(|| self.origin.1.wrapping_add(time).wrapping_sub(self.origin.0) as i64)
    }
}

/// The most of a live stack that is read.
const LIVE_STACK: usize = 2 << 20;

pub struct Collector {
    pub(super) settings: Settings,
    pub(super) tasks: Tasks,
    pub(super) modules: Modules,
    pub(super) wall: Option<Wall>,
    pub(super) counting: Counting,
    walker: Walker,
    recent: RecentCallers,
    pub output: Output,
    kernel_frames: Vec<FrameId>,
    live_stack: Vec<u8>,
    latest: u64,
}

impl Collector {
    pub fn new(settings: Settings, output: Output) -> Self {
        Self {
            wall: settings.wait_event.map(|event| Wall::new(event, settings.origin.0, settings.sample_reach)),
            settings,
            tasks: Tasks::default(),
            modules: Modules::new(),
            counting: Default::default(),
            walker: Walker::default(),
            recent: RecentCallers::default(),
            output,
            kernel_frames: Vec::new(),
            live_stack: Vec::new(),
            latest: 0,
        }
    }

    pub fn accept(&mut self, Input { stamp, record }: Input<'_>) {
        self.latest = self.latest.max(stamp.time);
        match record {
            Record::Marker(marker) => return self.mark(stamp, marker),
            Record::Exit | Record::Name { exec: true, .. } => self.end_marks(stamp),
            _ => {}
        }
        self.before(stamp, &record);
        match &record {
            Record::Sample(sample) => self.sample(stamp, sample),
            &Record::Stackless { event, period, reason } => self.stackless(stamp, event, period, reason),
            Record::Seen => self.tasks.see(stamp),
            Record::Caveat(text) => self.output.caveat(text.clone()),
            Record::Map(map) => self.map(stamp, map),
            Record::Name { name, exec: true } => self.tasks.exec(stamp, name.clone(), &mut self.output),
            Record::Name { name, exec: false } => self.tasks.rename(stamp, name.clone(), &mut self.output),
            &Record::Fork { parent_pid, parent_tid } => {
                self.tasks.fork(stamp, parent_pid, parent_tid, &mut self.output);
                if stamp.pid != parent_pid {
                    self.note_table(stamp.pid);
                }
            }
            Record::Program(name) => self.tasks.program(stamp, name.clone(), &mut self.output),
            Record::KernelMap(map) => self.modules.past.iter_mut().for_each(|past| past.kernel.add_map(map)),
            Record::KernelSymbol { start, length, name } => {
                self.modules
                    .past
                    .iter_mut()
                    .for_each(|past| past.kernel.add_symbol(*start, (*length).into(), name.clone()));
            }
            Record::Exit => self.tasks.exit(stamp),
            &Record::LostSamples(count) => self.output.lose_samples(count),
            Record::LostTaskRecords(count) => self.output.progress.lost_task_records += count,
            Record::Throttled => self.output.progress.throttled += 1,
            Record::LostMarkers(count) => self.output.marks.dropped = self.output.marks.dropped.saturating_add(*count),
            Record::MarkerProblem(text) => self.output.marks.problems.push(text.clone()),
            Record::Marker(_)
            | Record::SwitchIn
            | Record::SwitchOut { .. }
            | Record::Blocked(_)
            | Record::Sampling(_) => {}
        }
        self.after(stamp, &record);
    }

    /// Another run of the command begins.
    pub fn next_run(&mut self, now: u64) {
        self.output.progress.later_runs.push(now.saturating_sub(self.settings.origin.0));
    }

    fn note_table(&mut self, pid: i32) {
        let (process, _) = self.tasks.process(pid);
        if let Some(table) = process.table {
            let id = process.is_wanted(&self.settings.processes).then(|| process.id(pid, &mut self.output));
            self.counting.add_process(table, pid, id, &mut self.output);
        }
    }

    fn map(&mut self, stamp: Stamp, map: &Map) {
        let Some(end) = map.start.0.checked_add(map.length).filter(|&end| end > map.start.0 && end >> 63 == 0) else {
            return;
        };
        let table = map.numbered(AGENT_NAME);
        if table.is_some() {
            self.tasks.process(stamp.pid).0.table = table;
            self.note_table(stamp.pid);
        }
        let (process, _) = self.tasks.process(stamp.pid);
        let is_dump = Generated::is_dump(map);
        let backing = if let Some(ours) = table.map(|_| Backing::Agent).or(map.numbered(STUBS_NAME).map(Backing::Stubs))
        {
            ours
        } else if is_dump {
            Backing::Generated
        } else {
            self.modules.load(stamp, map, self.settings.calendar_time(stamp.time))
        };
        if backing == Backing::Generated {
            let generated = process.open_generated(stamp, &self.settings, self.modules.past.as_deref());
            if is_dump {
                return generated.use_dump(map);
            }
        }
        process.complete_name(map.plain_path().base_name(), &mut self.output);
        Rc::make_mut(&mut process.space).insert(Mapping {
            start: map.start,
            end: RuntimeAddress(end),
            offset: map.offset,
            backing,
        });
    }

    fn sample(&mut self, stamp: Stamp, sample: &Sample<'_>) {
        let Some((thread, stack)) = self.stack_of(stamp, sample) else { return };
        self.keep(stamp, thread, stack, sample.event, sample.period);
    }

    fn stackless(&mut self, stamp: Stamp, event: u16, weight: u64, reason: Stackless) {
        let (process, tree) = self.tasks.process(stamp.pid);
        if !process.is_wanted(&self.settings.processes) || self.output.is_full() {
            return;
        }
        let placeholder = match reason {
            Stackless::Forbidden => Placeholder::Forbidden,
            Stackless::Exiting => Placeholder::Exiting,
        };
        let frame = self.modules.placeholder_frame(placeholder, &mut self.output);
        let stack = tree.push(Ending::Cut(Cut::NotRecorded).root(), frame, &mut self.output);
        let (thread, _) = process.sampled_thread(stamp, &mut self.output);
        self.keep(stamp, thread, stack, event, weight);
    }

    fn keep(&mut self, stamp: Stamp, thread: ThreadId, stack: StackId, event: u16, weight: u64) {
        let time = stamp.time.saturating_sub(self.settings.origin.0);
        self.output.sample(profile::Sample { time, weight, thread, stack, cpu: stamp.cpu, event, wait: None });
        if event == 0 {
            self.sampled(stamp, stack);
        }
    }

    /// `None` for a sample that isn't wanted.
    pub(super) fn stack_of(&mut self, stamp: Stamp, sample: &Sample<'_>) -> Option<(ThreadId, StackId)> {
        let Self { settings, tasks, modules, walker, output, kernel_frames, live_stack, recent, counting, .. } = self;
        let (process, tree) = tasks.process(stamp.pid);
        if !process.is_wanted(&settings.processes) || output.is_full() {
            return None;
        }
        kernel_frames.clear();
        if sample.in_kernel {
            // The chain starts with the interrupted instruction, of which a precise event's own address is the truer.
            let callers = sample.kernel_chain().iter().skip(1).rev().map(|address| address.wrapping_sub(1));
            kernel_frames.extend(
                callers.chain([sample.ip.0]).map(|address| modules.kernel_frame(RuntimeAddress(address), output)),
            );
        }
        if !process.forebears.is_empty() {
            process.open_generated(stamp, settings, modules.past.as_deref());
        }
        let (generated, is_live) = (process.generated.as_deref_mut(), modules.past.is_none());
        let mut code =
            ProcessCode { space: &process.space, generated, modules, output, counting, time: stamp.time, recent };
        let unknown;
        let walk = match walker.walk(sample, settings.stacks, &mut code) {
            walk if !walk.steps.is_empty() => {
                process.is_starting = false;
                walk
            }
            // perf can leave out either half of a stack, or both.
            Walk { steps, ending: ending @ Ending::Cut(Cut::NotRecorded) }
                if sample.in_kernel && (sample.chain.is_empty() || !(is_live || process.space.is_empty())) =>
            {
                Walk { steps, ending }
            }
            // A kernel thread has no user stack, and neither has a task that is changing programs or ending.
            Walk { steps, .. }
                if sample.in_kernel
                    && ((sample.registers.is_empty() && sample.user_chain().is_empty())
                        || process.is_starting
                        || process.space.is_empty()) =>
            {
                Walk { steps, ending: Ending::Complete }
            }
            Walk { ending, .. } => {
                unknown = [Step { frame: modules.unknown_frame(output), function: 0, cfa: 0 }];
                Walk { steps: &unknown, ending }
            }
        };
        let (thread_id, thread) = process.sampled_thread(stamp, output);
        let stack = thread.stacks.intern(&walk, kernel_frames, tree, output);
        if is_live && thread.stacks.wants_look(&walk, stamp.time) {
            let live = walker
                .stranded_at()
                .and_then(|start| read_memory(stamp.tid, start, LIVE_STACK, live_stack).ok())
                .unwrap_or_default();
            let generated = process.generated.as_deref_mut();
            let mut code =
                ProcessCode { space: &process.space, generated, modules, output, counting, time: stamp.time, recent };
            let look = walker.resume(live, &mut code);
            process.sampled_thread(stamp, output).1.stacks.note_look(look, machine::monotonic_now());
        }
        Some((thread_id, stack))
    }

    /// Only walks a sample's stack, for the benchmarks. Returns the number of frames.
    pub fn unwind(&mut self, stamp: Stamp, sample: &Sample<'_>) -> usize {
        let (space, modules, output) = (&*self.tasks.process(stamp.pid).0.space, &mut self.modules, &mut self.output);
        let mut code = ProcessCode {
            space,
            generated: None,
            modules,
            output,
            counting: &self.counting,
            time: stamp.time,
            recent: &mut self.recent,
        };
        self.walker.walk(sample, self.settings.stacks, &mut code).steps.len()
    }

    /// Writes out what has gathered. `now` is on the records' clock.
    pub fn flush(&mut self, now: u64) {
        self.flush_waits(now);
        self.counting.flush(self.settings.origin.0, false, &mut self.modules, &mut self.output);
        self.tasks.tidy(self.latest, &mut self.output);
        self.output.progress.elapsed = now.saturating_sub(self.settings.origin.0);
        self.output.flush_with_progress();
    }

    pub fn finish(mut self, now: u64, counts: Vec<profile::Count>) {
        self.counting.flush(self.settings.origin.0, true, &mut self.modules, &mut self.output);
        self.tasks.finish(&mut self.output);
        self.output.progress.elapsed = now.saturating_sub(self.settings.origin.0);
        self.output.finish(counts);
    }
}
