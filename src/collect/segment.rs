//! The segment that is being recorded: gives out its ids, and gathers the rows of its next chunk.

use std::sync::{Arc, Weak};

use indexmap::IndexSet;
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::naming::{Job, OpenModule};
use super::stacks::StackTree;
use crate::format::{Content, Row};
use crate::profile::*;
use crate::text::Text;

/// About what each takes in memory, with the indexes and caches that hold its id.
const NODE_MEMORY: usize = 48;
const FRAME_MEMORY: usize = 200;
const ENTRY_MEMORY: usize = 150;

/// A server meets new sockets and locks without end. Past this many, only their kind is kept.
const MOST_CAUSES: usize = 100_000;

#[derive(Default)]
pub struct Segment {
    pub progress: Progress,
    pub stacks: StackTree,
    origin: u64,
    module_ids: FxHashMap<Module, ModuleId>,
    /// By id: where its names come from, while that is open.
    modules: Vec<Weak<OpenModule>>,
    frames: IndexSet<Frame, FxBuildHasher>,
    causes: IndexSet<Cause, FxBuildHasher>,
    /// By serial number.
    processes: FxHashMap<u64, ProcessId>,
    threads: usize,
    chunks: u64,
    next: Chunk,
}

/// What has gathered since the last chunk.
#[derive(Default)]
pub struct Chunk {
    pub content: Content,
    /// An upper estimate of what the rows take in a file. Frames are counted with their names.
    pub stored_size: u64,
    pub unnamed: FxHashMap<ModuleId, Unnamed>,
    pub jobs: Vec<Job>,
    memory: usize,
    frames: Vec<Frame>,
}

pub struct Unnamed {
    pub module: Arc<OpenModule>,
    pub frames: Vec<(FrameId, u64)>,
}

impl Segment {
    /// `origin` is the start of the run, on the records' clock.
    pub(super) fn first(origin: u64) -> Self {
        Self {
            origin,
            ..Self::default()
        }
    }

    pub(super) fn following(&self) -> Self {
        let Progress {
            elapsed,
            ref later_runs,
            ..
        } = self.progress;
        let progress = Progress {
            start: elapsed,
            elapsed,
            later_runs: later_runs.clone(),
            ..Progress::default()
        };
        Self {
            progress,
            chunks: self.chunks,
            ..Self::first(self.origin)
        }
    }

    #[inline]
    pub fn push<R: Row>(&mut self, row: R) {
        self.next.memory += size_of::<R>();
        self.next.stored_size += R::STORED_SIZE;
        self.next.content.push(row);
    }

    /// For a row with a text of this length.
    pub fn push_with_text<R: Row>(&mut self, row: R, length: usize) {
        self.next.memory += length;
        self.push(row);
    }

    /// Changes whenever a chunk has been written, so a row can refer to another in the same.
    pub fn chunk_number(&self) -> u64 {
        self.chunks
    }

    /// A time on the records' clock, as a row has it. The segment's range is widened to hold it.
    #[inline]
    pub fn time(&mut self, time: u64) -> u64 {
        let time = time.saturating_sub(self.origin);
        self.progress.start = self.progress.start.min(time);
        time
    }

    /// The same for a time that says nothing of the segment's range.
    pub fn since_start(&self, time: u64) -> u64 {
        time.saturating_sub(self.origin)
    }

    pub fn module(&mut self, module: &Arc<OpenModule>) -> ModuleId {
        self.add_module(&module.description, Arc::downgrade(module))
    }

    pub(super) fn generated_module(&mut self) -> ModuleId {
        self.add_module(&Module::special(ModuleKind::Jit), Weak::new())
    }

    fn add_module(&mut self, description: &Module, open: Weak<OpenModule>) -> ModuleId {
        if let Some(&id) = self.module_ids.get(description) {
            return id;
        }
        let id = ModuleId::new(self.modules.len());
        self.module_ids.insert(description.clone(), id);
        self.modules.push(open);
        self.push_with_text(description.clone(), description.path.bytes().len());
        id
    }

    /// `id` is that of `module`.
    #[inline]
    pub fn frame(&mut self, module: &Arc<OpenModule>, id: ModuleId, address: u64) -> FrameId {
        let count = self.frames.len();
        let frame = self.frame_named_later(Frame {
            module: id,
            address,
            version: 0,
        });
        if frame.index() == count {
            // A file that was opened twice is named through one of the two, so that it is parsed
            // once.
            let first = &mut self.modules[id.index()];
            let unnamed = self.next.unnamed.entry(id).or_insert_with(|| {
                let module = first.upgrade().unwrap_or_else(|| module.clone());
                *first = Arc::downgrade(&module);
                Unnamed {
                    module,
                    frames: Vec::new(),
                }
            });
            unnamed.frames.push((frame, address));
        }
        frame
    }

    /// A frame for [`Self::name_generated`] to name.
    #[inline]
    pub(super) fn frame_named_later(&mut self, frame: Frame) -> FrameId {
        let (index, is_new) = self.frames.insert_full(frame);
        if is_new {
            self.next.frames.push(frame);
        }
        FrameId::new(index)
    }

    pub(super) fn name_generated(&mut self, module: ModuleId, names: &[(FrameId, Option<Text>)]) {
        self.next.jobs.extend(Job::generated(module, names));
    }

    /// A frame, and its module if that is still open.
    pub(super) fn code_of(&self, frame: FrameId) -> (Frame, Option<Arc<OpenModule>>) {
        let frame = self.frames[frame.index()];
        (frame, self.modules[frame.module.index()].upgrade())
    }

    pub fn process(&mut self, row: &ProcessRow) -> ProcessId {
        let next = ProcessId::new(self.processes.len());
        let id = *self.processes.entry(row.serial).or_insert(next);
        if id == next {
            self.push(row.clone());
        }
        id
    }

    pub fn thread(&mut self, row: ThreadRow) -> ThreadId {
        self.push(row);
        self.threads += 1;
        ThreadId::new(self.threads - 1)
    }

    pub fn cause(&mut self, mut cause: Cause) -> CauseId {
        if self.causes.len() >= MOST_CAUSES && !self.causes.contains(&cause) {
            cause.object = None;
        }
        let (index, is_new) = self.causes.insert_full(cause);
        if is_new {
            let cause = self.causes[index].clone();
            let length = cause
                .object
                .as_ref()
                .map_or(0, |object| object.bytes().len());
            self.push_with_text(cause, length);
        }
        CauseId::new(index)
    }

    pub fn cause_of(&self, id: CauseId) -> &Cause {
        &self.causes[id.index()]
    }

    /// About the memory that closing the segment would free.
    pub(super) fn memory(&self) -> usize {
        let entries = 2 * self.modules.len() + self.causes.len() + self.processes.len() / 4;
        self.stacks.count() * NODE_MEMORY
            + self.frames.len() * FRAME_MEMORY
            + entries * ENTRY_MEMORY
    }

    #[inline]
    pub(super) fn buffered_memory(&self) -> usize {
        self.next.memory
            + self.stacks.unwritten() * size_of::<Node>()
            + size_of_val(self.next.frames.as_slice())
    }

    /// An upper estimate of what the next chunk and its names will take in a file.
    #[inline]
    pub(super) fn buffered_size(&self) -> u64 {
        let (nodes, frames) = (
            self.stacks.unwritten() as u64,
            self.next.frames.len() as u64,
        );
        self.next.stored_size + nodes * Node::STORED_SIZE + frames * Frame::STORED_SIZE
    }

    pub(super) fn has_unnamed_frames(&self) -> bool {
        !self.next.unnamed.is_empty()
    }

    pub(super) fn take_chunk(&mut self) -> Chunk {
        let (mut chunk, (nodes, joins)) =
            (std::mem::take(&mut self.next), self.stacks.take_unwritten());
        chunk.stored_size += (nodes.len() + joins.len()) as u64 * Node::STORED_SIZE;
        chunk.content.extend(std::mem::take(&mut chunk.frames));
        chunk.content.extend(nodes);
        chunk.content.extend(joins);
        self.chunks += 1;
        chunk
    }
}
