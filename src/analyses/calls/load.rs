//! The counted calls of a whole profile.

use std::ops::Range;

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};

use super::streams::{
    self, CallLoss, CountedFunction, CountedModule, CountedProcess, Edge, SkippedFunction,
};
use crate::format::Blocks;
use crate::instrument::Level;
use crate::profile::{Frame, ModuleId, ProcessId, Profile, SegmentIds};

/// Which functions of a module were counted.
pub struct Coverage {
    pub level: Level,
    /// Their addresses.
    pub counted: Vec<u64>,
    pub skipped: Vec<SkippedFunction>,
}

#[derive(Default)]
pub struct Calls {
    pub processes: IndexSet<ProcessId>,
    pub modules: IndexMap<ModuleId, Coverage>,
    pub edges: Vec<Edge>,
    /// The calls that found their table full.
    pub missed: u64,
    pub problems: IndexSet<String>,
}

/// The frames of the entries of all counted functions. A profile only has them if they are asked
/// for.
#[derive(Default)]
struct Entries(Range<usize>);

impl Calls {
    pub fn of(profile: &Profile) -> &Self {
        profile.get()
    }

    pub fn is_empty(&self) -> bool {
        self.processes.len() + self.modules.len() + self.edges.len() + self.problems.len() == 0
            && self.missed == 0
    }

    pub fn counted_functions(&self) -> u64 {
        self.modules
            .values()
            .map(|coverage| coverage.counted.len() as u64)
            .sum()
    }

    /// Those that had to be left alone.
    pub fn skipped_functions(&self) -> u64 {
        self.modules
            .values()
            .map(|coverage| coverage.skipped.len() as u64)
            .sum()
    }

    /// The new frames have no names yet.
    pub fn add_entry_frames(profile: &mut Profile) {
        let of_module = |(&module, coverage): (&ModuleId, &Coverage)| {
            Vec::from_iter(coverage.counted.iter().map(|&address| Frame {
                module,
                address,
                version: 0,
            }))
        };
        let (frames, first) = (
            Vec::from_iter(Self::of(profile).modules.iter().flat_map(of_module)),
            profile.frames.len(),
        );
        frames
            .into_iter()
            .for_each(|frame| _ = profile.add_frame(frame));
        profile.insert(Entries(first..profile.frames.len()));
    }

    /// Those that [`Self::add_entry_frames`] has made.
    pub fn entry_frames(profile: &Profile) -> Range<usize> {
        profile.get::<Entries>().0.clone()
    }

    /// `None` if the chunk makes no sense.
    fn add(&mut self, blocks: &mut Blocks<'_>, ids: &SegmentIds) -> Option<()> {
        for CountedProcess(process) in blocks.take()? {
            self.processes.insert(ids.process(process)?);
        }
        let mut addresses = blocks
            .take()?
            .into_iter()
            .map(|CountedFunction(address)| address);
        let mut functions = blocks.take::<SkippedFunction>()?.into_iter();
        for CountedModule {
            module,
            level,
            counted,
            skipped,
        } in blocks.take()?
        {
            let counted = addresses.by_ref().take(counted as usize).collect();
            let translate = |function: SkippedFunction| {
                Some(SkippedFunction {
                    frame: ids.frame(function.frame)?,
                    ..function
                })
            };
            let skipped = functions
                .by_ref()
                .take(skipped as usize)
                .map(translate)
                .collect::<Option<_>>()?;
            self.modules.entry(ids.module(module)?).or_insert(Coverage {
                level,
                counted,
                skipped,
            });
        }
        for edge in blocks.take::<Edge>()? {
            let (caller, callee) = (ids.frame(edge.caller)?, ids.frame(edge.callee)?);
            self.edges.push(Edge {
                process: ids.process(edge.process)?,
                caller,
                callee,
                ..edge
            });
        }
        for CallLoss { missed, problem } in blocks.take()? {
            self.missed = self.missed.saturating_add(missed);
            self.problems.extend(problem);
        }
        Some(())
    }
}

pub fn load(profile: &mut Profile) -> Result<()> {
    let mut calls = Calls::default();
    profile.for_each_chunk(&streams::ALL, |blocks, ids, _| calls.add(blocks, ids))?;
    for edge in &mut calls.edges {
        edge.callee = profile.as_called_from(edge.caller, edge.callee);
    }
    profile.insert(calls);
    profile.insert(Entries::default());
    Ok(())
}
