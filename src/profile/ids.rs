//! Translates what one segment says into the terms of the profile that it is part of.

use super::{CauseId, Ending, FileId, FrameId, FunctionId, ModuleId, ProcessId, StackId, ThreadId};

/// A lookup gives `None` for an id that the segment never defined.
#[derive(Default)]
pub struct SegmentIds {
    pub(super) modules: Vec<ModuleId>,
    pub(super) processes: Vec<ProcessId>,
    pub(super) threads: Vec<ThreadId>,
    pub(super) frames: Vec<FrameId>,
    /// Without the roots, which are the same everywhere.
    pub(super) stacks: Vec<StackId>,
    pub(super) causes: Vec<CauseId>,
    pub(super) files: Vec<FileId>,
    pub(super) functions: Vec<FunctionId>,
    pub(super) events: Vec<u16>,
    /// By the segment's event: what to multiply by, if it had to share its counter.
    pub(super) scales: Vec<Option<f64>>,
    /// From the start of the profile to that of the segment's run.
    pub(super) delay: u64,
}

impl SegmentIds {
    pub fn module(&self, id: ModuleId) -> Option<ModuleId> {
        self.modules.get(id.index()).copied()
    }

    pub fn process(&self, id: ProcessId) -> Option<ProcessId> {
        self.processes.get(id.index()).copied()
    }

    #[inline]
    pub fn thread(&self, id: ThreadId) -> Option<ThreadId> {
        self.threads.get(id.index()).copied()
    }

    #[inline]
    pub fn frame(&self, id: FrameId) -> Option<FrameId> {
        self.frames.get(id.index()).copied()
    }

    #[inline]
    pub fn stack(&self, id: StackId) -> Option<StackId> {
        id.index()
            .checked_sub(Ending::ROOTS)
            .map_or(Some(id), |node| self.stacks.get(node).copied())
    }

    pub fn cause(&self, id: CauseId) -> Option<CauseId> {
        self.causes.get(id.index()).copied()
    }

    pub(super) fn file(&self, id: Option<FileId>) -> Option<Option<FileId>> {
        id.map_or(Some(None), |id| {
            self.files.get(id.index()).copied().map(Some)
        })
    }

    #[inline]
    pub fn event(&self, event: u16) -> Option<u16> {
        self.events.get(usize::from(event)).copied()
    }

    #[inline]
    pub fn weight(&self, event: u16, weight: u64) -> u64 {
        let scale = self.scales.get(usize::from(event)).copied().flatten();
        scale.map_or(weight, |scale| (weight as f64 * scale) as u64)
    }

    #[inline]
    pub fn time(&self, time: u64) -> u64 {
        time.saturating_add(self.delay)
    }
}
