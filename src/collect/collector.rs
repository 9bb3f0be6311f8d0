//! Takes inputs in time order to the tasks and the analyses, and decides when a segment ends.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use indexmap::IndexSet;

use super::analysis::{Analysis, Sampled, StartAnalyses};
use super::context::Context;
use super::modules::Modules;
use super::output::Output;
use super::recorded_machine::RecordedMachine;
use super::segment::Segment;
use super::settings::{SEGMENT_SIZE, Settings};
use super::tasks::Tasks;
use super::unwinder::{Scope, Unwinder};
use crate::profile::{Caveat, Placeholder, Progress};
use crate::records::{Input, MOST_LAG, Record, Sample, Stackless, Stamp};
use crate::text::Text;

/// The least time between two searches for modules that are no longer used, in nanoseconds.
const RELEASE_INTERVAL: u64 = 5_000_000;

/// The same between two sums of a segment's memory. Deep coroutines fill one within a flush.
const WEIGHING_INTERVAL: u64 = 50_000_000;

pub struct Collector {
    context: Context,
    analyses: Vec<Box<dyn Analysis>>,
    /// Every segment repeats them.
    caveats: IndexSet<Text>,
    /// The time of the latest input.
    latest: u64,
    released_at: u64,
    weighed_at: u64,
}

impl Collector {
    pub fn new(settings: Settings, output: Output, start: StartAnalyses) -> Self {
        Self::with_modules(Modules::new(None), settings, output, start)
    }

    pub(super) fn for_import(
        machine: RecordedMachine,
        settings: Settings,
        output: Output,
        start: StartAnalyses,
    ) -> Self {
        Self::with_modules(Modules::new(Some(machine)), settings, output, start)
    }

    fn with_modules(
        modules: Modules,
        settings: Settings,
        output: Output,
        start: StartAnalyses,
    ) -> Self {
        let (analyses, segment) = (start(&settings), Segment::first(settings.origin));
        let context = Context {
            settings,
            tasks: Tasks::default(),
            modules,
            segment,
            output,
            unwinder: Unwinder::default(),
        };
        Self {
            context,
            analyses,
            caveats: IndexSet::new(),
            latest: 0,
            released_at: 0,
            weighed_at: 0,
        }
    }

    fn each(&mut self, mut act: impl FnMut(&mut dyn Analysis, &mut Context)) {
        self.analyses
            .iter_mut()
            .for_each(|analysis| act(&mut **analysis, &mut self.context));
    }

    pub fn accept(&mut self, input: &Input<'_>) {
        let stamp = input.stamp;
        self.latest = self.latest.max(stamp.time);
        match input.record {
            Record::Sample(ref sample) => {
                if let Some((thread, stack)) = self.context.stack_of(stamp, sample) {
                    self.sampled(Sampled {
                        stamp,
                        thread,
                        stack,
                        event: sample.event,
                        weight: sample.period,
                    });
                }
            }
            Record::Stackless {
                event,
                period,
                reason,
            } => self.stackless(stamp, event, period, reason),
            _ => {
                self.end_threads(input);
                self.follow(input);
                self.each(|analysis, context| analysis.accept(input, context));
            }
        }
        self.context.write_if_full();
    }

    fn sampled(&mut self, sample: Sampled) {
        self.context.output.count_sample(sample.event);
        self.each(|analysis, context| analysis.sampled(&sample, context));
    }

    fn stackless(&mut self, stamp: Stamp, event: u16, weight: u64, reason: Stackless) {
        if self.context.output.is_full() {
            return;
        }
        let Some(thread) = self.context.thread(stamp) else {
            return;
        };
        let placeholder = match reason {
            Stackless::Forbidden => Placeholder::Forbidden,
            Stackless::Exiting => Placeholder::Exiting,
        };
        let stack = self.context.placeholder(None, placeholder);
        self.sampled(Sampled {
            stamp,
            thread,
            stack,
            event,
            weight,
        });
    }

    fn end_threads(&mut self, &Input { stamp, ref record }: &Input<'_>) {
        let ending = match record {
            Record::Exit => vec![stamp.tid],
            Record::Name { exec: true, .. } => self.context.tasks.living_threads_of(stamp.pid),
            _ => return,
        };
        for tid in ending {
            let is_exec = *record != Record::Exit && tid == stamp.tid;
            self.each(|analysis, context| {
                analysis.thread_ends(Stamp { tid, ..stamp }, is_exec, context)
            });
        }
    }

    /// Keeps up with tasks, mappings and losses.
    fn follow(&mut self, &Input { stamp, ref record }: &Input<'_>) {
        let Context {
            settings,
            tasks,
            modules,
            segment,
            output,
            ..
        } = &mut self.context;
        let recorded_kernel = modules.recorded.as_mut().map(|machine| &mut machine.kernel);
        match record {
            Record::Seen => tasks.see(stamp),
            Record::Map(map) => tasks
                .process(stamp.pid)
                .map(stamp, map, settings, modules, segment),
            Record::Name { name, exec: true } => tasks.exec(stamp, name.clone(), settings, segment),
            Record::Name { name, exec: false } => tasks.rename(stamp, name.clone(), segment),
            Record::Program(name) => tasks.program(stamp, name.clone(), settings, segment),
            Record::Command { arguments, parent } => {
                let is_kept = !settings.without_commands && !arguments.bytes().is_empty();
                tasks.set_command(stamp.pid, is_kept.then_some(arguments), *parent);
            }
            &Record::Fork {
                parent_pid,
                parent_tid,
            } => tasks.fork(stamp, parent_pid, parent_tid, settings, segment),
            Record::Exit => tasks.exit(stamp),
            Record::KernelMap(map) => recorded_kernel
                .into_iter()
                .for_each(|kernel| kernel.add_map(map)),
            Record::KernelSymbol {
                start,
                length,
                name,
            } => {
                recorded_kernel
                    .into_iter()
                    .for_each(|kernel| kernel.add_symbol(*start, (*length).into(), name.clone()));
            }
            Record::Caveat(text) if self.caveats.insert(text.clone()) => {
                segment.push(Caveat(text.clone()))
            }
            &Record::LostSamples(count) if !output.is_full() => {
                segment.progress.lost = segment.progress.lost.saturating_add(count);
                output.status().lost.fetch_add(count, Relaxed);
            }
            &Record::LostTaskRecords(count) => {
                segment.progress.lost_task_records =
                    segment.progress.lost_task_records.saturating_add(count);
            }
            Record::Throttled => segment.progress.throttled += 1,
            _ => {}
        }
    }

    /// Another run of the command begins.
    pub fn next_run(&mut self, now: u64) {
        let start = self.context.segment.time(now);
        self.context.segment.progress.later_runs.push(start);
    }

    /// Only walks a sample's stack, for the benchmarks. Gives the number of frames.
    pub fn count_frames(&mut self, stamp: Stamp, sample: &Sample<'_>) -> usize {
        let Context {
            settings,
            tasks,
            modules,
            segment,
            unwinder,
            ..
        } = &mut self.context;
        unwinder.count_frames(
            stamp,
            sample,
            Scope {
                settings,
                process: tasks.process(stamp.pid),
                modules,
                segment,
            },
        )
    }

    /// Lets go of the files that no process has any more. No input from before `horizon` will come.
    pub fn release_files(&mut self, horizon: u64) {
        let now = horizon.max(self.latest);
        if now < self.released_at.saturating_add(RELEASE_INTERVAL) {
            return;
        }
        self.released_at = now;
        let Context {
            tasks,
            modules,
            segment,
            output,
            ..
        } = &mut self.context;
        tasks.unmap_ended(now, modules.is_live());
        if modules.close_unused(now) {
            if segment.has_unnamed_frames() {
                output.write(segment, false);
            }
            output.flush_names();
        }
    }

    /// Whether the segment is too large to wait for the next flush.
    pub fn is_overfull(&mut self, now: u64) -> bool {
        if now < self.weighed_at.saturating_add(WEIGHING_INTERVAL) {
            return false;
        }
        self.weighed_at = now;
        self.segment_memory() > self.context.settings.segment_size.max(SEGMENT_SIZE)
    }

    fn segment_memory(&self) -> usize {
        self.context.segment.memory() + self.context.tasks.recovery_memory()
    }

    /// Writes out what has gathered. `now` is on the records' clock.
    pub fn flush(&mut self, now: u64) {
        let Context {
            settings,
            tasks,
            segment,
            ..
        } = &mut self.context;
        let latest = self.latest.max(now.saturating_sub(MOST_LAG));
        tasks.write_lives(latest, settings, segment);
        tasks.tidy(latest, segment);
        segment.progress.elapsed = now.saturating_sub(settings.origin);
        let (stacks, memory) = (segment.stacks.count(), self.segment_memory());
        if memory > self.context.settings.segment_size {
            log::debug!("closing a segment of {stacks} stacks, which takes {memory} bytes");
            self.next_segment(now);
            let Context {
                settings,
                tasks,
                segment,
                ..
            } = &mut self.context;
            tasks.write_lives(latest, settings, segment);
            crate::sampler::return_free_memory();
        }
        self.each(|analysis, context| analysis.flush(now, context));
        self.context.output.write(&mut self.context.segment, true);
    }

    fn next_segment(&mut self, now: u64) {
        self.each(|analysis, context| analysis.close_segment(now, context));
        let Context {
            tasks,
            modules,
            segment,
            output,
            unwinder,
            ..
        } = &mut self.context;
        tasks.close_segment(self.latest, segment);
        output.write(segment, true);
        output.open_segment(segment.progress.elapsed);
        let previous = std::mem::replace(segment, segment.following());
        modules.forget_ids();
        unwinder.forget_ids();
        self.caveats
            .iter()
            .for_each(|text| segment.push(Caveat(text.clone())));
        self.each(|analysis, context| analysis.open_segment(&previous, context));
    }

    /// Waits until everything is named and written. `ended` is when sampling did, and `totals` has
    /// what only the source knows.
    pub fn finish(mut self, ended: u64, totals: Progress) -> io::Result<()> {
        self.each(|analysis, context| analysis.finish(context));
        let Context {
            settings,
            mut tasks,
            mut segment,
            mut output,
            ..
        } = self.context;
        tasks.write_lives(u64::MAX, &settings, &mut segment);
        tasks.finish(self.latest, &mut segment);
        segment.progress.elapsed = ended.saturating_sub(settings.origin);
        output.write(&mut segment, true);
        output.finish(Progress {
            finished: true,
            counts: totals.counts,
            imported: totals.imported,
            paused: totals.paused,
            usage: totals.usage,
            ..std::mem::take(&mut segment.progress)
        })
    }
}
