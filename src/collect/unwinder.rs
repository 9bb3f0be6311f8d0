//! Turns a sample's registers and stack bytes into the id of a stack.

use super::code::{ProcessCode, RecentCallers, Studies};
use super::generated_bytes::GeneratedBytes;
use super::modules::Modules;
use super::process::Process;
use super::segment::Segment;
use super::settings::Settings;
use crate::address::RuntimeAddress;
use crate::machine;
use crate::profile::{Cut, Ending, FrameId, StackId, ThreadId};
use crate::records::{Sample, Stamp};
use crate::sampler::read_memory;
use crate::unwind::{Step, Walk, Walker};

/// The most of a live stack that is read.
const LIVE_STACK: usize = 2 << 20;

/// What a walk reads and adds to.
pub struct Scope<'a> {
    pub settings: &'a Settings,
    pub process: &'a mut Process,
    pub modules: &'a mut Modules,
    pub segment: &'a mut Segment,
}

impl Scope<'_> {
    fn code<'a>(&'a mut self, stamp: Stamp, caches: &'a mut Caches) -> ProcessCode<'a> {
        ProcessCode {
            space: &self.process.space,
            generated: self.process.generated.as_deref_mut(),
            modules: self.modules,
            segment: self.segment,
            stamp,
            recent: &mut caches.recent,
            studies: &mut caches.studies,
            bytes: &caches.bytes,
        }
    }
}

#[derive(Default)]
struct Caches {
    recent: RecentCallers,
    studies: Studies,
    bytes: GeneratedBytes,
}

#[derive(Default)]
pub struct Unwinder {
    walker: Walker,
    caches: Caches,
    /// Outermost first.
    kernel_frames: Vec<FrameId>,
    live_stack: Vec<u8>,
}

impl Unwinder {
    pub fn stack_of(
        &mut self,
        stamp: Stamp,
        sample: &Sample<'_>,
        mut scope: Scope<'_>,
    ) -> (ThreadId, StackId) {
        self.find_kernel_frames(sample, &mut scope);
        if !scope.process.ancestor_maps.is_empty() {
            scope
                .process
                .open_generated(stamp, scope.settings, scope.modules.recorded.as_deref());
        }
        let (is_live, mode) = (scope.modules.is_live(), scope.settings.run.stacks);
        let unknown;
        let mut walk = self
            .walker
            .walk(sample, mode, &mut scope.code(stamp, &mut self.caches));
        if !walk.steps.is_empty() {
            scope.process.is_starting = false;
        } else if let Some(ending) = kernel_only(sample, walk.ending, scope.process, is_live) {
            walk.ending = ending;
        } else {
            unknown = [Step {
                frame: scope.modules.unknown_frame(scope.segment),
                function: 0,
                cfa: 0,
            }];
            walk = Walk {
                steps: &unknown,
                ending: walk.ending,
            };
        }
        let (id, thread) = scope.process.thread(stamp.tid, scope.segment);
        let stack = thread
            .stacks
            .intern(&walk, &self.kernel_frames, &mut scope.segment.stacks);
        if is_live && thread.stacks.wants_look(&walk, stamp.time) {
            self.look_at_live_stack(stamp, scope);
        }
        (id, stack)
    }

    fn find_kernel_frames(&mut self, sample: &Sample<'_>, scope: &mut Scope<'_>) {
        self.kernel_frames.clear();
        if sample.in_kernel {
            // The chain starts with the interrupted instruction, of which a precise event's own
            // address is the truer.
            let callers = sample
                .kernel_chain()
                .iter()
                .skip(1)
                .rev()
                .map(|address| address.wrapping_sub(1));
            let frame = |address| {
                scope
                    .modules
                    .kernel_frame(RuntimeAddress(address), scope.segment)
            };
            self.kernel_frames
                .extend(callers.chain([sample.ip.0]).map(frame));
        }
    }

    fn look_at_live_stack(&mut self, stamp: Stamp, mut scope: Scope<'_>) {
        let (start, buffer) = (self.walker.truncated_at(), &mut self.live_stack);
        let live = start.and_then(|start| read_memory(stamp.tid, start, LIVE_STACK, buffer).ok());
        let look = self.walker.resume(
            live.unwrap_or_default(),
            &mut scope.code(stamp, &mut self.caches),
        );
        let (_, thread) = scope.process.thread(stamp.tid, scope.segment);
        thread.stacks.note_look(look, machine::monotonic_now());
    }

    /// Only walks, for the benchmarks. Gives the number of frames.
    pub fn count_frames(
        &mut self,
        stamp: Stamp,
        sample: &Sample<'_>,
        mut scope: Scope<'_>,
    ) -> usize {
        let mode = scope.settings.run.stacks;
        self.walker
            .walk(sample, mode, &mut scope.code(stamp, &mut self.caches))
            .steps
            .len()
    }

    pub fn forget_ids(&mut self) {
        self.caches.recent = RecentCallers::default();
        self.caches.studies = Studies::default();
    }
}

/// How a stack without user frames ends, if it is right that it has none.
fn kernel_only(
    sample: &Sample<'_>,
    ending: Ending,
    process: &Process,
    is_live: bool,
) -> Option<Ending> {
    let has_code = !process.space.is_empty();
    // perf can leave out either half of a stack, or both.
    let was_left_out = ending == Ending::Cut(Cut::NotRecorded)
        && (sample.chain.is_empty() || (!is_live && has_code));
    // A kernel thread has no user stack, and neither has a task that is changing programs or
    // ending.
    let has_none = (sample.registers.is_empty() && sample.user_chain().is_empty())
        || process.is_starting
        || !has_code;
    match sample.in_kernel {
        true if was_left_out => Some(ending),
        true if has_none => Some(Ending::Complete),
        _ => None,
    }
}
