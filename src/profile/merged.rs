//! A profile: the tables and names of any number of segments, merged.
//!
//! Samples stay where they are stored, and are streamed each time that they are needed.

use std::any::Any;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;

use rustc_hash::FxHashMap;

use super::ids::SegmentIds;
use super::model::*;
use super::names::{Callee, Function, Labels, Location, NameSource, Names, SourceFile};
use super::{Cause, Life, Node, Sample, SampleBuffer, SegmentHeader, StoredSegment};
use crate::format::Blocks;
use crate::text::Text;

/// A stream whose rows are costs on stacks, and so appear in every view.
#[derive(Clone, Copy)]
pub struct SampleStream {
    pub name: &'static str,
    /// Adds one chunk's samples. `None` if they make no sense.
    pub read: fn(&mut Blocks<'_>, &SegmentIds, &Profile, &mut SampleBuffer<'_>) -> Option<()>,
}

#[derive(Default)]
pub struct Profile {
    pub recordings: Vec<Recording>,
    pub events: Vec<Event>,
    pub modules: Vec<Module>,
    /// By module.
    pub name_sources: Vec<Option<NameSource>>,
    pub processes: Vec<Process>,
    pub threads: Vec<Thread>,
    pub lives: Vec<Life>,
    /// By process: its position there.
    pub(super) life_of: FxHashMap<ProcessId, usize>,
    pub frames: Vec<Frame>,
    pub functions: Vec<Function>,
    pub files: Vec<SourceFile>,
    pub causes: Vec<Cause>,
    /// Those that no stream has as such, like a wait that was still going on when the file ended.
    pub derived_samples: Vec<Sample>,
    pub(super) segments: Vec<Segment>,
    pub(super) sample_streams: Vec<SampleStream>,
    pub(super) nodes: Vec<Node>,
    /// By stack id, less the roots: the root that each leads to.
    pub(super) roots: Vec<u8>,
    pub(super) joins: FxHashMap<StackId, StackId>,
    /// By event, once that has been asked.
    pub(super) usual_periods: OnceLock<Vec<u64>>,
    pub(super) labels: OnceLock<Labels>,
    /// By the caller's frame.
    pub(super) callees: FxHashMap<FrameId, Callee>,
    /// The frames that stand for another as one function's.
    pub(super) copies: FxHashMap<(FrameId, Callee), FrameId>,
    /// What each analysis has loaded.
    data: Vec<Box<dyn Any + Send + Sync>>,
    /// By frame: its part of `locations`.
    chains: Vec<Range<u32>>,
    locations: Vec<Location>,
    function_ids: FxHashMap<Function, FunctionId>,
    file_ids: FxHashMap<Text, FileId>,
}

pub(super) struct Segment {
    pub stored: StoredSegment,
    pub ids: SegmentIds,
    /// Its position in [`Profile::recordings`].
    pub recording: usize,
}

/// One of the runs that make up a profile.
pub struct Recording {
    /// The file of its first segment.
    pub path: PathBuf,
    pub run: Run,
    /// The header of its last segment.
    pub last_segment: SegmentHeader,
    pub progress: Progress,
    /// What the recorder knew to be missing.
    pub caveats: Vec<Text>,
    /// The offset of a damaged chunk, from which on nothing was read.
    pub damaged_at: Option<u64>,
    /// The profile's index for each of the run's events.
    pub events: Vec<u16>,
}

impl Recording {
    pub fn is_whole(&self) -> bool {
        let Progress {
            finished, imported, ..
        } = &self.progress;
        *finished
            && self.damaged_at.is_none()
            && imported.as_ref().is_none_or(|imported| imported.is_whole)
    }

    /// The counter's total for one of the profile's events, if this recording has it.
    pub fn count_of(&self, event: u16) -> Option<&Count> {
        self.progress
            .counts
            .get(self.events.iter().position(|&index| index == event)?)
    }
}

impl Profile {
    pub fn insert<T: Any + Send + Sync>(&mut self, data: T) {
        self.data.retain(|known| !known.is::<T>());
        self.data.push(Box::new(data));
    }

    /// What an analysis has loaded.
    pub fn get<T: Any>(&self) -> &T {
        self.data
            .iter()
            .find_map(|data| data.downcast_ref())
            .expect("every analysis loads its data")
    }

    /// The frame has no name yet.
    pub fn add_frame(&mut self, frame: Frame) -> FrameId {
        self.frames.push(frame);
        self.chains.push(0..0);
        FrameId::new(self.frames.len() - 1)
    }

    /// Takes in names that were resolved against this profile's own ids.
    pub fn add_names(&mut self, names: Names) {
        if !names.is_empty() {
            let modules = (0..self.modules.len()).map(ModuleId::new).collect();
            let frames = (0..self.frames.len()).map(FrameId::new).collect();
            self.merge_names(
                names,
                &mut SegmentIds {
                    modules,
                    frames,
                    ..SegmentIds::default()
                },
            );
            self.follow_callees();
            self.labels.take();
        }
    }

    /// `None` if the names refer to something that doesn't exist.
    pub(super) fn merge_names(&mut self, names: Names, ids: &mut SegmentIds) -> Option<()> {
        for file in names.files {
            ids.files
                .push(*self.file_ids.entry(file.path.clone()).or_insert_with(|| {
                    self.files.push(file);
                    FileId::new(self.files.len() - 1)
                }));
        }
        for function in names.functions {
            let function = Function {
                module: ids.module(function.module)?,
                file: ids.file(function.file)?,
                ..function
            };
            ids.functions.push(self.function_id(function));
        }
        for (module, source) in names.sources {
            let module = ids.module(module)?.index();
            // All runtimes share one module, and a segment only speaks of those that ran in it.
            let says_less = self.modules[module].kind == ModuleKind::Jit
                && source.description.starts_with("none");
            if !says_less || self.name_sources[module].is_none() {
                self.name_sources[module] = Some(source);
            }
        }
        let mut locations = names.locations.into_iter();
        for chain in names.chains {
            let (frame, start) = (ids.frame(chain.frame)?, self.locations.len());
            for _ in 0..chain.depth {
                let Location {
                    function,
                    file,
                    line,
                } = locations.next()?;
                let function = *ids.functions.get(function.index())?;
                self.locations.push(Location {
                    function,
                    file: ids.file(file)?,
                    line,
                });
            }
            let function = |id: FunctionId| ids.functions.get(id.index()).copied();
            match chain.callee {
                Some(callee) => self.callees.insert(
                    frame,
                    Callee {
                        code: function(callee.code)?,
                        called: function(callee.called)?,
                        ..callee
                    },
                ),
                None => self.callees.remove(&frame),
            };
            // Each segment names its frames again.
            if self.locations(frame) == &self.locations[start..] {
                self.locations.truncate(start);
            } else {
                self.chains[frame.index()] = start as u32..self.locations.len() as u32;
            }
        }
        Some(())
    }

    pub(super) fn function_id(&mut self, mut function: Function) -> FunctionId {
        let signature = std::mem::take(&mut function.particulars.signature);
        let id = *self
            .function_ids
            .entry(function)
            .or_insert_with_key(|function| {
                self.functions.push(function.clone());
                FunctionId::new(self.functions.len() - 1)
            });
        if !signature.bytes().is_empty() {
            self.functions[id.index()].particulars.signature = signature;
        }
        id
    }

    pub(super) fn set_chain(&mut self, frame: FrameId, chain: &[Location]) {
        let start = self.locations.len() as u32;
        self.locations.extend(chain);
        self.chains[frame.index()] = start..self.locations.len() as u32;
    }

    /// A frame's inline chain, innermost first. Empty until the frame has been named.
    pub fn locations(&self, frame: FrameId) -> &[Location] {
        let chain = &self.chains[frame.index()];
        &self.locations[chain.start as usize..chain.end as usize]
    }

    /// The function that exists in the binary, whatever was inlined at that address.
    pub fn physical_function(&self, frame: FrameId) -> Option<FunctionId> {
        self.locations(frame)
            .last()
            .map(|location| location.function)
    }

    pub fn is_named(&self, frame: FrameId) -> bool {
        self.physical_function(frame)
            .is_some_and(|function| self.function(function).named)
    }

    pub fn is_placeholder(&self, frame: FrameId) -> bool {
        self.modules[self.frames[frame.index()].module.index()].kind == ModuleKind::NoStack
    }

    pub fn function(&self, function: FunctionId) -> &Function {
        &self.functions[function.index()]
    }

    pub fn process_of(&self, thread: ThreadId) -> &Process {
        &self.processes[self.threads[thread.index()].process.index()]
    }

    pub fn life_of(&self, process: ProcessId) -> Option<&Life> {
        Some(&self.lives[*self.life_of.get(&process)?])
    }

    /// The part of a life that was recorded, since the profile's start.
    pub fn span_of(&self, life: &Life) -> Range<u64> {
        let Recording { run, progress, .. } = &self.recordings[life.recording];
        let [start, end] = [
            life.start,
            life.end.unwrap_or(progress.elapsed).max(life.start),
        ];
        let delay = run.started - self.started();
        start.saturating_add(delay)..end.saturating_add(delay)
    }

    /// Keeps only the programs' names, for what is handed to someone else.
    pub fn forget_command_lines(&mut self) {
        self.lives
            .iter_mut()
            .for_each(|life| life.command = Text::default());
        for Recording { run, .. } in &mut self.recordings {
            if run.attach_flags().is_none() {
                let mut words = run.target.bytes().split(|&byte| byte == b' ');
                run.target = words.next().unwrap_or_default().into();
            }
        }
    }

    /// When the earliest recording started, in nanoseconds since 1970.
    pub fn started(&self) -> u64 {
        self.recordings
            .iter()
            .map(|recording| recording.run.started)
            .min()
            .unwrap_or(0)
    }

    /// From the earliest start to the latest end.
    pub fn elapsed(&self) -> u64 {
        let end = |recording: &Recording| {
            recording
                .run
                .started
                .saturating_add(recording.progress.elapsed)
        };
        self.recordings.iter().map(end).max().unwrap_or(0) - self.started()
    }

    /// The stretch of time that each run of a single recording took.
    pub fn runs(&self) -> Vec<Range<u64>> {
        let later = self
            .recordings
            .iter()
            .flat_map(|recording| &recording.progress.later_runs)
            .copied();
        std::iter::zip(
            [0].into_iter().chain(later.clone()),
            later.chain([u64::MAX]),
        )
        .map(|(start, end)| start..end)
        .collect()
    }

    /// What one of the recordings holds that this version doesn't know, as far as it has been read.
    pub fn skipped_in(&self, recording: usize) -> std::collections::BTreeSet<String> {
        let segments = self
            .segments
            .iter()
            .filter(|segment| segment.recording == recording);
        segments
            .flat_map(|segment| segment.stored.skipped.list())
            .collect()
    }
}
