//! Merges the tables of segments into one profile.
//!
//! A task, a frame or a stack that several segments of a run have becomes one entry, so a profile
//! grows with what is distinct, and not with the length of the run.

use std::path::Path;

use rustc_hash::FxHashMap;

use super::ids::SegmentIds;
use super::merged::{Profile, Recording, SampleStream, Segment};
use super::model::*;
use super::tables::{
    Caveat, NamesRestart, ProcessName, ProcessRow, TABLE_STREAMS, ThreadName, ThreadRow,
};
use super::{
    Cause, Children, Ending, Join, Life, LifeRow, Names, Node, SegmentHeader, StoredFile,
    StoredSegment,
};
use crate::format::{Blocks, Row, Skipped};

#[derive(Default)]
pub struct Loader {
    profile: Profile,
    modules: FxHashMap<Module, ModuleId>,
    causes: FxHashMap<Cause, CauseId>,
    events: FxHashMap<String, u16>,
    run: RunEntries,
}

/// What the latest run has put into the profile.
#[derive(Default)]
struct RunEntries {
    /// By serial number.
    processes: FxHashMap<u64, ProcessId>,
    threads: FxHashMap<u64, ThreadId>,
    lives: FxHashMap<u64, usize>,
    first_frame: usize,
    first_node: usize,
    /// Most runs have one segment, and never need this.
    index: Option<Index>,
}

#[derive(Default)]
struct Index {
    frames: FxHashMap<Frame, FrameId>,
    stacks: Children,
}

impl Loader {
    /// Of a segment that isn't wanted, only the status and the tasks count.
    pub fn add(&mut self, file: StoredFile, is_wanted: impl Fn(&StoredSegment) -> bool) {
        let mut damaged_at = file.damaged_at;
        for mut segment in file.segments {
            self.add_run(&file.path, &segment);
            // A runtime may name its code long after it ran.
            let has_generated_code = self.modules.contains_key(&Module::special(ModuleKind::Jit));
            if !is_wanted(&segment) && !has_generated_code {
                log::debug!("skipping segment {}", segment.header.number);
                self.add_only_tasks(&segment);
                continue;
            }
            let mut ids = SegmentIds::default();
            let is_nonsense = |&offset: &u64| {
                let blocks = segment.blocks(offset);
                blocks
                    .and_then(|mut blocks| self.add_tables(&mut blocks, &mut ids, &segment.skipped))
                    .is_none()
            };
            let nonsense = segment
                .chunks_with(&TABLE_STREAMS)
                .into_iter()
                .find(is_nonsense);
            if let Some(end) = nonsense {
                segment
                    .chunks
                    .values_mut()
                    .for_each(|offsets| offsets.retain(|&offset| offset < end));
            }
            let recording = self.profile.recordings.len() - 1;
            self.profile.segments.push(Segment {
                stored: segment,
                ids,
                recording,
            });
            if nonsense.is_some() {
                damaged_at = nonsense;
                break;
            }
        }
        if let Some(recording) = self.profile.recordings.last_mut() {
            recording.damaged_at = recording.damaged_at.or(damaged_at);
        }
    }

    /// A task goes by its last name, whichever stretch is looked at.
    fn add_only_tasks(&mut self, segment: &StoredSegment) -> Option<()> {
        let (streams, mut ids) = (
            [
                ProcessRow::STREAM,
                ThreadRow::STREAM,
                ProcessName::STREAM,
                ThreadName::STREAM,
                LifeRow::STREAM,
            ],
            SegmentIds::default(),
        );
        segment
            .chunks_with(&streams)
            .into_iter()
            .try_for_each(|offset| self.add_tasks(&mut segment.blocks(offset)?, &mut ids))
    }

    pub fn finish(mut self, sample_streams: Vec<SampleStream>) -> Profile {
        self.end_run();
        let mut profile = self.profile;
        let started = profile.started();
        for Segment { ids, recording, .. } in &mut profile.segments {
            let recording = &profile.recordings[*recording];
            ids.events.clone_from(&recording.events);
            ids.scales = recording.progress.counts.iter().map(Count::scale).collect();
            ids.delay = recording.run.started - started;
        }
        profile.sample_streams = sample_streams;
        profile.follow_callees();
        profile
    }

    /// Gives the latest run's processes their lives.
    fn end_run(&mut self) {
        let Profile { lives, life_of, .. } = &mut self.profile;
        for (serial, index) in self.run.lives.drain() {
            lives[index].process = self.run.processes.get(&serial).copied();
            life_of.extend(lives[index].process.map(|process| (process, index)));
        }
    }

    /// Goes on with the latest recording, if this is a later segment of it.
    fn add_run(&mut self, path: &Path, segment: &StoredSegment) {
        let (header, profile) = (&segment.header, &mut self.profile);
        let is_continued = |recording: &&mut Recording| {
            let SegmentHeader { run_id, number, .. } = recording.last_segment;
            run_id == header.run_id
                && number < header.number
                && recording.run.events == header.run.events
        };
        if let Some(recording) = profile.recordings.last_mut().filter(is_continued) {
            recording.last_segment = header.clone();
            if let Some(progress) = &segment.progress {
                recording.progress = recording.progress.followed_by(progress);
            }
            self.run.index = self
                .run
                .index
                .take()
                .or_else(|| Some(self.run.index_of(profile)));
            return;
        }
        self.end_run();
        let profile = &mut self.profile;
        let index_of = |event: &Event| {
            *self.events.entry(event.name.clone()).or_insert_with(|| {
                profile.events.push(event.clone());
                (profile.events.len() - 1) as u16
            })
        };
        let events = header.run.events.iter().map(index_of).collect();
        profile.recordings.push(Recording {
            path: path.to_owned(),
            run: header.run.clone(),
            last_segment: header.clone(),
            progress: segment.progress.clone().unwrap_or_default(),
            caveats: Vec::new(),
            damaged_at: None,
            events,
        });
        self.run = RunEntries {
            first_frame: profile.frames.len(),
            first_node: profile.nodes.len(),
            ..Default::default()
        };
    }

    /// `None` if the chunk makes no sense.
    fn add_tables(
        &mut self,
        blocks: &mut Blocks<'_>,
        ids: &mut SegmentIds,
        skipped: &Skipped,
    ) -> Option<()> {
        let profile = &mut self.profile;
        for module in blocks.take::<Module>()? {
            ids.modules
                .push(*self.modules.entry(module).or_insert_with_key(|module| {
                    profile.modules.push(module.clone());
                    profile.name_sources.push(None);
                    ModuleId::new(profile.modules.len() - 1)
                }));
        }
        for cause in blocks.take::<Cause>()? {
            ids.causes
                .push(*self.causes.entry(cause).or_insert_with_key(|cause| {
                    profile.causes.push(cause.clone());
                    CauseId::new(profile.causes.len() - 1)
                }));
        }
        let caveats = &mut profile.recordings.last_mut()?.caveats;
        for Caveat(text) in blocks.take()? {
            caveats.extend((!caveats.iter().take(100).any(|known| *known == text)).then_some(text));
        }
        self.add_tasks(blocks, ids)?;
        self.add_stacks(blocks, ids, skipped)?;
        if !blocks.take::<NamesRestart>()?.is_empty() {
            ids.files.clear();
            ids.functions.clear();
        }
        self.profile.merge_names(Names::read(blocks)?, ids)
    }

    fn add_tasks(&mut self, blocks: &mut Blocks<'_>, ids: &mut SegmentIds) -> Option<()> {
        let Profile {
            processes,
            threads,
            lives,
            recordings,
            ..
        } = &mut self.profile;
        for ProcessRow { serial, process } in blocks.take()? {
            let new = ProcessId::new(processes.len());
            let id = if serial == 0 {
                new
            } else {
                *self.run.processes.entry(serial).or_insert(new)
            };
            put(processes, id.index(), process);
            ids.processes.push(id);
        }
        for ThreadRow { serial, thread } in blocks.take()? {
            let (new, process) = (ThreadId::new(threads.len()), ids.process(thread.process)?);
            let id = if serial == 0 {
                new
            } else {
                *self.run.threads.entry(serial).or_insert(new)
            };
            put(threads, id.index(), Thread { process, ..thread });
            ids.threads.push(id);
        }
        for ProcessName { process, name } in blocks.take()? {
            processes[ids.process(process)?.index()].name = name;
        }
        for ThreadName { thread, name } in blocks.take()? {
            threads[ids.thread(thread)?.index()].name = name;
        }
        for LifeRow { serial, mut life } in blocks.take()? {
            let index = *self.run.lives.entry(serial).or_insert(lives.len());
            if let Some(known) = lives
                .get_mut(index)
                .filter(|_| life.command.bytes().is_empty())
            {
                life.command = std::mem::take(&mut known.command);
            }
            let recording = recordings.len().checked_sub(1)?;
            put(lives, index, Life { recording, ..life });
        }
        Some(())
    }

    fn add_stacks(
        &mut self,
        blocks: &mut Blocks<'_>,
        ids: &mut SegmentIds,
        skipped: &Skipped,
    ) -> Option<()> {
        let profile = &mut self.profile;
        for frame in blocks.take::<Frame>()? {
            let frame = Frame {
                module: ids.module(frame.module)?,
                ..frame
            };
            ids.frames.push(match &mut self.run.index {
                Some(index) => *index
                    .frames
                    .entry(frame)
                    .or_insert_with(|| profile.add_frame(frame)),
                None => profile.add_frame(frame),
            });
        }
        let nodes = blocks.take::<Node>()?;
        ids.stacks.reserve(nodes.len());
        profile.nodes.reserve(nodes.len());
        for node in nodes {
            // A parent always comes before its child, so the tree has no cycle.
            let parent = ids.stack(node.parent)?;
            if (Ending::KNOWN_ROOTS..Ending::ROOTS).contains(&parent.index()) {
                skipped.note(format!("the reason {} for which a stack is cut", parent.0));
            }
            let frame = node
                .frame
                .map_or(Some(None), |frame| ids.frame(frame).map(Some))?;
            let mut add = || profile.add_node(Node { parent, frame });
            ids.stacks.push(match (&mut self.run.index, frame) {
                (Some(index), Some(frame)) => index.stacks.find_or_add(parent, frame, add),
                _ => add(),
            });
        }
        for Join { anchor, callers } in blocks.take()? {
            profile
                .joins
                .insert(ids.stack(anchor)?, ids.stack(callers)?);
        }
        Some(())
    }
}

/// Replaces an entry, or adds the next.
fn put<T>(table: &mut Vec<T>, index: usize, entry: T) {
    match table.get_mut(index) {
        Some(known) => *known = entry,
        None => table.push(entry),
    }
}

impl RunEntries {
    fn index_of(&self, profile: &Profile) -> Index {
        let frames = profile.frames.iter().enumerate().skip(self.first_frame);
        let mut index = Index {
            frames: frames
                .map(|(at, &frame)| (frame, FrameId::new(at)))
                .collect(),
            ..Index::default()
        };
        for (at, node) in profile.nodes.iter().enumerate().skip(self.first_node) {
            if let Some(frame) = node.frame {
                index
                    .stacks
                    .find_or_add(node.parent, frame, || StackId::new(Ending::ROOTS + at));
            }
        }
        index
    }
}
