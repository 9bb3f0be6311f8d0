//! What a recording says about counted calls.

use serde::{Deserialize, Serialize};

use super::columns::{deltas, sums};
use super::{FrameId, ModuleId, ProcessId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Level {
    AllFunctions,
    Exports,
    Minimal,
}

impl Level {
    pub const ALL: [Self; 3] = [Self::AllFunctions, Self::Exports, Self::Minimal];

    pub fn name(self) -> &'static str {
        match self {
            Self::AllFunctions => "all-functions",
            Self::Exports => "exports",
            Self::Minimal => "minimal",
        }
    }
}

/// Why a function was left alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Obstacle {
    TooShort,
    JumpedInto,
    Unmovable,
}

impl Obstacle {
    pub fn reason(self) -> &'static str {
        match self {
            Self::TooShort => "it is shorter than a jump, with no padding near",
            Self::JumpedInto => "other code jumps into its first bytes",
            Self::Unmovable => "its first instructions can't be moved",
        }
    }
}

/// The frames of the module `[instrumentation]`, by address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Overhead {
    Counting,
    SettingUp,
}

impl Overhead {
    pub fn name(address: u64) -> &'static str {
        if address == Self::Counting as u64 { "[instrumentation overhead]" } else { "[instrumentation set-up]" }
    }
}

/// Which functions of a module were counted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Coverage {
    pub module: ModuleId,
    pub level: Level,
    /// Differences between addresses. Most are never called, so they have no frames and no names.
    counted: Vec<i64>,
    pub skipped: Vec<(FrameId, Obstacle)>,
}

impl Coverage {
    pub fn new(
        module: ModuleId,
        level: Level,
        counted: impl Iterator<Item = u64>,
        skipped: Vec<(FrameId, Obstacle)>,
    ) -> Self {
        Self { module, level, counted: deltas(counted), skipped }
    }

    pub fn count(&self) -> usize {
        self.counted.len()
    }

    pub fn counted(&self) -> impl Iterator<Item = u64> {
        sums(self.counted.clone())
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Edge {
    pub process: ProcessId,
    /// Inside the call or the jump.
    pub caller: FrameId,
    /// The function's entry.
    pub callee: FrameId,
    /// `None` when it can't be told.
    pub is_tail: Option<bool>,
    pub count: u64,
}

/// Each chunk adds to those before it.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Calls {
    /// The processes that are counted, whether or not they call anything.
    pub processes: Vec<ProcessId>,
    pub modules: Vec<Coverage>,
    /// The calls since the last reading of a table, with the time of this one.
    pub readings: Vec<(u64, Vec<Edge>)>,
    /// The calls that found their table full.
    pub missed: u64,
    pub problems: Vec<String>,
}

impl Calls {
    pub fn is_empty(&self) -> bool {
        self.processes.len() + self.modules.len() + self.readings.len() + self.problems.len() == 0 && self.missed == 0
    }

    /// Takes in a chunk whose ids are translated by these functions. `None` if one of those doesn't exist.
    pub(super) fn absorb(
        &mut self,
        mut chunk: Self,
        process: impl Fn(ProcessId) -> Option<ProcessId>,
        module: impl Fn(ModuleId) -> Option<ModuleId>,
        frame: impl Fn(FrameId) -> Option<FrameId>,
    ) -> Option<()> {
        for id in &mut chunk.processes {
            *id = process(*id)?;
        }
        for coverage in &mut chunk.modules {
            coverage.module = module(coverage.module)?;
            coverage.skipped.iter_mut().try_for_each(|(id, _)| frame(*id).map(|found| *id = found))?;
        }
        for edge in chunk.readings.iter_mut().flat_map(|(_, edges)| edges) {
            (edge.process, edge.caller, edge.callee) =
                (process(edge.process)?, frame(edge.caller)?, frame(edge.callee)?);
        }
        chunk.modules.retain(|new| self.modules.iter().all(|known| known.module != new.module));
        self.processes.extend(chunk.processes);
        self.modules.extend(chunk.modules);
        self.readings.extend(chunk.readings);
        self.problems.extend(chunk.problems);
        self.missed = self.missed.saturating_add(chunk.missed);
        Some(())
    }
}
