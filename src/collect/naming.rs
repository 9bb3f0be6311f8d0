//! The thread that names frames. It keeps a module's debug information for as long as the module is
//! open.

use std::sync::{Arc, Weak, mpsc};

use rustc_hash::FxHashMap;

use super::writing::Message;
use crate::format::{Content, Row};
use crate::profile::{Frame, FrameId, Module, ModuleId, ModuleKind};
use crate::symbolize::{Binary, ModuleNamer, RecordedKernel, Search, Symbolizer};
use crate::text::{Text, os_text};

/// How many frames are named between two chunks of names.
const FRAMES_A_CHUNK: usize = 16_384;

/// A module, and where its names come from. Its file stays mapped until the last holder lets go.
pub struct OpenModule {
    pub description: Module,
    /// Or the reason that there is none.
    pub binary: Result<Arc<Binary>, String>,
    /// For an import, in place of the running kernel.
    pub(super) recorded_kernel: Option<RecordedKernel>,
}

impl OpenModule {
    pub(super) fn new(description: Module, binary: Result<Arc<Binary>, String>) -> Self {
        Self {
            description,
            binary,
            recorded_kernel: None,
        }
    }

    pub fn of_binary(binary: Arc<Binary>) -> Self {
        let found = binary.image.metadata();
        let checksum = (binary.image.checksum()).filter(|_| binary.image.build_id().is_empty());
        let description = Module {
            kind: ModuleKind::File,
            path: os_text(&binary.path),
            build_id: binary.image.build_id().to_vec(),
            size: found.map_or(0, std::fs::Metadata::len),
            modified: found.map_or(0, crate::machine::modified),
            checksum: checksum.unwrap_or(0),
            is_copy: binary.image.is_copy(),
        };
        Self::new(description, Ok(binary))
    }

    fn namer(&self, search: &Search) -> ModuleNamer {
        match self.recorded_kernel.clone() {
            Some(kernel) => ModuleNamer::of_recorded_kernel(self.description.clone(), kernel),
            None => ModuleNamer::new(self.description.clone(), self.binary.clone(), search),
        }
    }
}

pub enum Job {
    Frames {
        module: Arc<OpenModule>,
        id: ModuleId,
        frames: Vec<(FrameId, u64)>,
    },
    Generated {
        id: ModuleId,
        names: Vec<(FrameId, Option<Text>)>,
    },
    /// Write the names so far, and let go of the modules that have been closed.
    Flush,
    /// What follows belongs to the next segment. The sender is told when that has been reached.
    CloseSegment(mpsc::Sender<()>),
    /// With the last status.
    Finish(Content),
}

impl Job {
    pub fn frames(
        module: &Arc<OpenModule>,
        id: ModuleId,
        frames: &[(FrameId, u64)],
    ) -> impl Iterator<Item = Self> {
        frames
            .chunks(FRAMES_A_CHUNK)
            .map(move |frames| Self::Frames {
                module: module.clone(),
                id,
                frames: frames.to_vec(),
            })
    }

    pub fn generated(
        id: ModuleId,
        names: &[(FrameId, Option<Text>)],
    ) -> impl Iterator<Item = Self> {
        names
            .chunks(FRAMES_A_CHUNK)
            .map(move |names| Self::Generated {
                id,
                names: names.to_vec(),
            })
    }
}

struct Known {
    module: Weak<OpenModule>,
    namer: ModuleNamer,
}

/// The queue needs no bound of its own: an address passes through it once a segment, and the
/// collector gets at most one segment ahead.
pub fn run(jobs: mpsc::Receiver<Job>, writer: &mpsc::SyncSender<Message>) {
    let mut symbolizer = Symbolizer::new(Search::default());
    let mut known = FxHashMap::<*const OpenModule, Known>::default();
    let (mut count, mut estimate) = (0, 0);
    for job in jobs {
        match job {
            Job::Frames { module, id, frames } => {
                let open = || Known {
                    module: Arc::downgrade(&module),
                    namer: module.namer(symbolizer.search()),
                };
                let Known { namer, .. } = known.entry(Arc::as_ptr(&module)).or_insert_with(open);
                symbolizer.name_frames(namer, id, &frames, |_| false);
                count += frames.len();
                estimate += Frame::STORED_SIZE * frames.len() as u64;
            }
            Job::Generated { id, names } => {
                symbolizer.name_generated(id, &names);
                count += names.len();
            }
            Job::Flush => {
                known.retain(|_, known| known.module.strong_count() > 0);
                count = FRAMES_A_CHUNK;
            }
            Job::CloseSegment(reached) => {
                symbolizer = Symbolizer::new(Search::default());
                let _ = writer.send(Message::CloseSegment);
                let _ = reached.send(());
            }
            Job::Finish(status) => {
                let _ = writer.send(Message::Finish(status));
                // The process is about to end, and taking parsed DWARF apart would only delay that.
                return if cfg!(fuzzing) {
                    drop(known)
                } else {
                    std::mem::forget((known, symbolizer))
                };
            }
        }
        if count >= FRAMES_A_CHUNK {
            let (names, mut content) = (symbolizer.take(), Content::default());
            names.write(&mut content);
            if !content.is_empty() && writer.send(Message::Names { content, estimate }).is_err() {
                return;
            }
            (count, estimate) = (0, 0);
        }
    }
}
