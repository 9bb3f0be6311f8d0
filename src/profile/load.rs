//! Reads one or more recordings as one profile.
//!
//! Tables and names are loaded. Samples stay in the files, and are streamed each time they are needed.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail};
use rustc_hash::FxHashMap;

use super::chunk::{Flaw, MAGIC, MUST_UNDERSTAND, PREAMBLE_SIZE, Stored, VERSION, kind};
use super::*;
use crate::text::{Text, os_text};

/// perf can record every system call as an event of its own.
pub const MOST_EVENTS: usize = 1024;

#[derive(Default)]
pub struct Profile {
    pub recordings: Vec<Recording>,
    pub events: Vec<Event>,
    pub modules: Vec<Module>,
    /// By module.
    pub name_sources: Vec<Option<NameSource>>,
    pub processes: Vec<Process>,
    pub threads: Vec<Thread>,
    pub frames: Vec<Frame>,
    pub functions: Vec<Function>,
    pub files: Vec<SourceFile>,
    pub causes: Vec<Cause>,
    pub calls: Calls,
    pub marks: MarkFacts,
    /// The entries of all counted functions, once [`Self::add_counted_frames`] has made them.
    pub counted_frames: Range<usize>,
    pub(super) nodes: Vec<Node>,
    /// By stack id, less the roots: the root that each leads to.
    pub(super) roots: Vec<u8>,
    pub(super) joins: FxHashMap<StackId, StackId>,
    /// By event, once that has been asked.
    pub(super) usual_periods: OnceLock<Vec<u64>>,
    /// By frame: its part of `locations`.
    chains: Vec<Range<u32>>,
    locations: Vec<Location>,
    module_ids: FxHashMap<Module, ModuleId>,
    function_ids: FxHashMap<Function, FunctionId>,
    file_ids: FxHashMap<Text, FileId>,
}

/// One of the files that make up a profile.
pub struct Recording {
    pub path: PathBuf,
    pub run: Run,
    pub progress: Progress,
    pub engine: Engine,
    /// What the recorder knew to be missing.
    pub caveats: Vec<Text>,
    /// The offset of a damaged chunk, from which on nothing was read.
    pub damaged_at: Option<u64>,
    /// The profile's index for each of the run's events.
    pub events: Vec<u16>,
    pub(super) file: File,
    pub(super) sample_chunks: Vec<u64>,
    pub(super) mark_chunks: Vec<u64>,
    processes: Range<u32>,
    pub(super) threads: Range<u32>,
    nodes: Range<u32>,
    pub(super) causes: Range<u32>,
    names: NameIds,
}

/// Translates the ids in one stream of [`Names`] to the profile's.
#[derive(Default)]
struct NameIds {
    first_frame: u32,
    modules: Vec<ModuleId>,
    files: Vec<FileId>,
    functions: Vec<FunctionId>,
}

impl NameIds {
    fn file(&self, file: Option<FileId>) -> Option<Option<FileId>> {
        file.map_or(Some(None), |file| self.files.get(file.index()).copied().map(Some))
    }
}

pub(super) fn shifted(id: u32, range: &Range<u32>) -> Option<u32> {
    id.checked_add(range.start).filter(|id| *id < range.end)
}

impl Recording {
    pub fn is_whole(&self) -> bool {
        let Progress { finished, imported, .. } = &self.progress;
        *finished && self.damaged_at.is_none() && imported.as_ref().is_none_or(|imported| imported.is_whole)
    }

    /// The counter's total for one of the profile's events, if this recording has it.
    pub fn count_of(&self, event: u16) -> Option<&Count> {
        self.progress.counts.get(self.events.iter().position(|&index| index == event)?)
    }

    pub(super) fn stack(&self, stack: StackId) -> Option<StackId> {
        let roots = Ending::ROOTS as u32;
        stack.0.checked_sub(roots).map_or(Some(stack), |node| Some(StackId(shifted(node, &self.nodes)? + roots)))
    }
}

impl Profile {
    pub fn from_file(path: &Path, file: File) -> Result<Self> {
        let mut profile = Self::default();
        profile.add(path, file)?;
        Ok(profile)
    }

    pub fn add(&mut self, path: &Path, file: File) -> Result<()> {
        self.read(path, file).with_context(|| format!("can't read {}", os_text(path)))
    }

    fn read(&mut self, path: &Path, file: File) -> Result<()> {
        check_preamble(&file)?;
        let first = Stored::read(&file, PREAMBLE_SIZE).ok().filter(|chunk| chunk.kind == kind::RUN);
        let is_sound = |run: &Run| (1..=MOST_EVENTS).contains(&run.events.len());
        let Some((mut offset, run)) = first.and_then(|chunk| Some((chunk.end, chunk.decode().filter(is_sound)?)))
        else {
            bail!("the recording is damaged or cut short at its very start\nhint: record again, or use an intact copy");
        };
        let empty = |start: usize| start as u32..start as u32;
        let mut recording = Recording {
            path: path.to_owned(),
            events: run.events.iter().map(|event| self.event_index(event)).collect(),
            run,
            progress: Progress::default(),
            engine: Engine::default(),
            caveats: Vec::new(),
            damaged_at: None,
            file,
            sample_chunks: Vec::new(),
            mark_chunks: Vec::new(),
            processes: empty(self.processes.len()),
            threads: empty(self.threads.len()),
            nodes: empty(self.nodes.len()),
            causes: empty(self.causes.len()),
            names: NameIds { first_frame: self.frames.len() as u32, ..NameIds::default() },
        };
        loop {
            let next = match Stored::read(&recording.file, offset) {
                Ok(chunk) => self.add_chunk(&chunk, offset, &mut recording)?.map(|()| chunk.end),
                Err(Flaw::Short) => break,
                Err(Flaw::Damaged) => None,
                Err(Flaw::Io(error)) => return Err(error.into()),
            };
            let Some(next) = next else {
                recording.damaged_at = Some(offset);
                break;
            };
            offset = next;
        }
        self.recordings.push(recording);
        Ok(())
    }

    /// `None` if the chunk makes no sense.
    fn add_chunk(&mut self, chunk: &Stored, offset: u64, recording: &mut Recording) -> Result<Option<()>> {
        Ok(match chunk.kind {
            kind::TABLES => chunk.decode().and_then(|tables| self.add_tables(tables, recording)),
            kind::NAMES => chunk.decode().and_then(|names| self.merge_names(names, &mut recording.names)),
            kind::PROGRESS => chunk.decode().map(|progress| recording.progress = progress),
            kind::ENGINE => chunk.decode().map(|engine| recording.engine = engine),
            kind::CAVEAT => chunk.decode().map(|text| recording.caveats.push(text)),
            kind::CALLS => chunk.decode().and_then(|calls| {
                let frames = recording.names.first_frame..self.frames.len() as u32;
                self.calls.absorb(
                    calls,
                    |process| shifted(process.0, &recording.processes).map(ProcessId),
                    |module| recording.names.modules.get(module.index()).copied(),
                    |frame| shifted(frame.0, &frames).map(FrameId),
                )
            }),
            kind::MARKS => chunk.decode().map(|marks| {
                self.marks.add(marks);
                recording.mark_chunks.push(offset);
            }),
            kind::SAMPLES => {
                recording.sample_chunks.push(offset);
                Some(())
            }
            kind::RUN => None,
            unknown if unknown & MUST_UNDERSTAND == 0 => Some(()),
            unknown => bail!(
                "it holds data of a kind ({}) that this version doesn't know\nhint: read it with sampler {} or later",
                unknown & !MUST_UNDERSTAND,
                Text::from(&recording.run.recorder),
            ),
        })
    }

    fn event_index(&mut self, event: &Event) -> u16 {
        let known = self.events.iter().position(|known| known.name == event.name);
        known.unwrap_or_else(|| {
            self.events.push(event.clone());
            self.events.len() - 1
        }) as u16
    }

    fn add_tables(&mut self, tables: Tables, recording: &mut Recording) -> Option<()> {
        for module in tables.modules {
            let id = *self.module_ids.entry(module).or_insert_with_key(|module| {
                self.modules.push(module.clone());
                self.name_sources.push(None);
                ModuleId::new(self.modules.len() - 1)
            });
            recording.names.modules.push(id);
        }
        self.causes.extend(tables.causes);
        recording.causes.end = self.causes.len() as u32;
        self.processes.extend(tables.processes);
        recording.processes.end = self.processes.len() as u32;
        for thread in tables.threads {
            self.threads
                .push(Thread { process: ProcessId(shifted(thread.process.0, &recording.processes)?), ..thread });
            recording.threads.end += 1;
        }
        for (process, name) in tables.process_names {
            self.processes[shifted(process.0, &recording.processes)? as usize].name = name;
        }
        for (thread, name) in tables.thread_names {
            self.threads[shifted(thread.0, &recording.threads)? as usize].name = name;
        }
        for frame in tables.frames {
            self.frames.push(Frame { module: *recording.names.modules.get(frame.module.index())?, ..frame });
            self.chains.push(0..0);
        }
        let frames = recording.names.first_frame..self.frames.len() as u32;
        self.nodes.reserve(tables.nodes.len());
        for node in tables.nodes {
            let frame = node.frame.map_or(Some(None), |frame| shifted(frame.0, &frames).map(|id| Some(FrameId(id))))?;
            // A parent always comes before its child, so the tree has no cycle.
            let parent = recording.stack(node.parent)?;
            // A stack with a placeholder in it is an estimate, however its walk ended.
            let is_placeholder = |frame: FrameId| self.is_placeholder(frame);
            let root = Some(self.root_of(parent))
                .filter(|&root| root != Ending::Complete.root() || !frame.is_some_and(is_placeholder));
            self.roots.push(root.unwrap_or(Ending::Inferred.root()).0 as u8);
            self.nodes.push(Node { parent, frame });
            recording.nodes.end += 1;
        }
        for (anchor, callers) in tables.joins {
            self.joins.insert(recording.stack(anchor)?, recording.stack(callers)?);
        }
        Some(())
    }

    /// The new frames have no names yet.
    pub fn add_counted_frames(&mut self) {
        let first = self.frames.len();
        for coverage in &self.calls.modules {
            self.frames.extend(coverage.counted().map(|address| Frame { module: coverage.module, address }));
        }
        self.chains.resize(self.frames.len(), 0..0);
        self.counted_frames = first..self.frames.len();
    }

    /// Takes in names that were resolved against this profile's own ids.
    pub fn add_names(&mut self, names: Names) {
        let modules = (0..self.modules.len()).map(ModuleId::new).collect();
        self.merge_names(names, &mut NameIds { modules, ..NameIds::default() });
    }

    /// `None` if the names refer to something that doesn't exist.
    fn merge_names(&mut self, mut names: Names, ids: &mut NameIds) -> Option<()> {
        if names.restarts {
            ids.files.clear();
            ids.functions.clear();
        }
        for file in names.files.drain(..) {
            ids.files.push(*self.file_ids.entry(file.path.clone()).or_insert_with(|| {
                self.files.push(file);
                FileId::new(self.files.len() - 1)
            }));
        }
        for function in names.functions.drain(..) {
            let module = *ids.modules.get(function.module.index())?;
            let function = Function { module, file: ids.file(function.file)?, ..function };
            ids.functions.push(*self.function_ids.entry(function).or_insert_with_key(|function| {
                self.functions.push(function.clone());
                FunctionId::new(self.functions.len() - 1)
            }));
        }
        for (module, source) in names.sources.drain(..) {
            self.name_sources[ids.modules.get(module.index())?.index()] = Some(source);
        }
        let mut locations = names.locations();
        for (frame, depth) in names.frames() {
            let start = self.locations.len() as u32;
            for _ in 0..depth {
                let Location { function, file, line } = locations.next()?;
                let function = *ids.functions.get(function.index())?;
                self.locations.push(Location { function, file: ids.file(file)?, line });
            }
            *self.chains.get_mut(frame.0.checked_add(ids.first_frame)? as usize)? = start..self.locations.len() as u32;
        }
        Some(())
    }

    /// A frame's inline chain, innermost first. Empty until the frame has been named.
    pub fn locations(&self, frame: FrameId) -> &[Location] {
        let chain = &self.chains[frame.index()];
        &self.locations[chain.start as usize..chain.end as usize]
    }

    pub fn is_named(&self, frame: FrameId) -> bool {
        self.locations(frame).last().is_some_and(|location| self.function(location.function).named)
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

    /// When the earliest recording started, in nanoseconds since 1970.
    pub fn started(&self) -> u64 {
        self.recordings.iter().map(|recording| recording.run.started).min().unwrap_or(0)
    }

    /// From the earliest start to the latest end.
    pub fn elapsed(&self) -> u64 {
        let end = |recording: &Recording| recording.run.started.saturating_add(recording.progress.elapsed);
        self.recordings.iter().map(end).max().unwrap_or(0) - self.started()
    }

    /// The stretch of time that each run of a single recording took.
    pub fn runs(&self) -> Vec<Range<u64>> {
        let later = self.recordings.iter().flat_map(|recording| &recording.progress.later_runs).copied();
        std::iter::zip([0].into_iter().chain(later.clone()), later.chain([u64::MAX]))
            .map(|(start, end)| start..end)
            .collect()
    }
}

fn check_preamble(file: &File) -> Result<()> {
    let mut preamble = [0; PREAMBLE_SIZE as usize];
    let length = file.read_at(&mut preamble, 0)?;
    if length == 0 {
        bail!("the file is empty\nhint: record again with `sampler record -- COMMAND`");
    }
    let (magic, version) = preamble.split_at(MAGIC.len());
    if magic != MAGIC {
        bail!("it is not a sampler recording or a perf.data file\nhint: give -i the file that `sampler record` wrote");
    }
    match u32::from_le_bytes(version.try_into()?) {
        ..=VERSION => Ok(()),
        newer => bail!(
            "it has format version {newer}, and this sampler reads up to version {VERSION}\nhint: install a newer sampler"
        ),
    }
}
