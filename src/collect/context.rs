//! What the analyses share: the tasks, their code, the unwinder, and the segment that rows go to.

use super::modules::Modules;
use super::output::Output;
use super::segment::Segment;
use super::settings::Settings;
use super::tasks::Tasks;
use super::unwinder::{Scope, Unwinder};
use crate::address::RuntimeAddress;
use crate::profile::{Cut, Ending, Placeholder, ProcessRow, StackId, ThreadId};
use crate::records::{Sample, Stamp};
use crate::text::Text;

pub struct Context {
    pub settings: Settings,
    pub tasks: Tasks,
    pub modules: Modules,
    pub segment: Segment,
    pub output: Output,
    pub(super) unwinder: Unwinder,
}

impl Context {
    /// Whether `--process` keeps it.
    pub fn is_wanted(&mut self, pid: i32) -> bool {
        self.tasks.process(pid).is_wanted(&self.settings.processes)
    }

    /// What [`Segment::process`] takes, in this segment and later ones.
    pub fn process_row(&mut self, pid: i32) -> ProcessRow {
        self.tasks.process(pid).row()
    }

    /// `None` for a thread that isn't wanted.
    pub fn thread(&mut self, stamp: Stamp) -> Option<ThreadId> {
        let (process, chosen) = (self.tasks.process(stamp.pid), &self.settings.threads);
        (process.is_wanted(&self.settings.processes)
            && (chosen.is_empty() || chosen.contains(&stamp.tid)))
        .then(|| process.thread(stamp.tid, &mut self.segment).0)
    }

    /// Unwinds. `None` for a sample that isn't wanted.
    pub fn stack_of(&mut self, stamp: Stamp, sample: &Sample<'_>) -> Option<(ThreadId, StackId)> {
        let process = self.tasks.process(stamp.pid);
        if !process.is_wanted(&self.settings.processes) || self.output.is_full() {
            return None;
        }
        process.follow_moved_code(stamp, &self.modules, &mut self.segment);
        let scope = Scope {
            settings: &self.settings,
            process,
            modules: &mut self.modules,
            segment: &mut self.segment,
        };
        Some(self.unwinder.stack_of(stamp, sample, scope))
    }

    /// A stack that ends in a placeholder: on top of `callers`, or alone.
    pub fn placeholder(&mut self, callers: Option<StackId>, placeholder: Placeholder) -> StackId {
        let frame = self
            .modules
            .placeholder_frame(placeholder, &mut self.segment);
        self.segment.stacks.push(
            callers.unwrap_or(Ending::Cut(Cut::NotRecorded).root()),
            frame,
        )
    }

    /// The name of a process's variable, like `table_lock` or `server+0x40`.
    pub fn variable(&mut self, pid: i32, address: RuntimeAddress) -> Option<Text> {
        self.tasks.process(pid).space.variable(address)
    }

    /// Gives a stack of the segment before an id in this one. `None` if its code has gone.
    pub fn carry(&mut self, previous: &Segment, pid: i32, stack: StackId) -> Option<StackId> {
        let (root, frames) = previous.stacks.frames_of(stack);
        frames.into_iter().try_fold(root, |parent, frame| {
            let (frame, module) = previous.code_of(frame);
            let frame = if frame.version != 0 {
                let now = self.settings.origin + self.segment.progress.elapsed;
                let generated = self.tasks.process(pid).generated.as_mut()?;
                generated.frame(RuntimeAddress(frame.address), now, &mut self.segment)
            } else {
                let module = module?;
                let id = self.segment.module(&module);
                self.segment.frame(&module, id, frame.address)
            };
            Some(self.segment.stacks.push(parent, frame))
        })
    }

    /// The collector does this after each input. So must an analysis that pushes a great many rows
    /// for one.
    pub fn write_if_full(&mut self) {
        self.output.watch(&mut self.segment);
    }
}
