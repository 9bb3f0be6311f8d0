//! The counted calls that the filters keep.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::filters::Filters;
use crate::analyses::calls::{Calls, Edge};
use crate::profile::{FunctionId, ProcessId, Profile};

pub struct Counts<'a> {
    profile: &'a Profile,
    pub recorded: &'a Calls,
    edges: Option<Vec<Edge>>,
}

impl<'a> Counts<'a> {
    /// `keeps_module` is by module.
    pub(super) fn new(profile: &'a Profile, filters: &Filters, keeps_module: &[bool]) -> Self {
        let recorded = Calls::of(profile);
        let edges = (!recorded.is_empty() && filters.suit_counts()).then(|| {
            let keeps_process: Vec<_> = profile
                .processes
                .iter()
                .map(|process| filters.keeps_process(process))
                .collect();
            let is_kept = |edge: &&Edge| {
                filters
                    .run
                    .as_ref()
                    .is_none_or(|run| run.contains(&edge.time))
                    && keeps_process[edge.process.index()]
                    && keeps_module[profile.frames[edge.callee.index()].module.index()]
            };
            recorded.edges.iter().filter(is_kept).copied().collect()
        });
        Self {
            profile,
            recorded,
            edges,
        }
    }

    /// `None` if there are no counts, or if they can't follow the filters.
    pub fn edges(&self) -> Option<&[Edge]> {
        self.edges.as_deref()
    }

    pub fn is_counted(&self, process: ProcessId) -> bool {
        self.recorded.processes.contains(&process)
    }

    /// Empty where [`Self::edges`] is `None`.
    pub fn by<K: Eq + Hash>(&self, key: impl Fn(&Edge) -> Option<K>) -> FxHashMap<K, u64> {
        let mut sums = FxHashMap::<K, u64>::default();
        for (key, count) in self
            .edges()
            .into_iter()
            .flatten()
            .filter_map(|edge| Some((key(edge)?, edge.count)))
        {
            let sum = sums.entry(key).or_default();
            *sum = sum.saturating_add(count);
        }
        sums
    }

    pub fn by_function(&self) -> FxHashMap<FunctionId, u64> {
        self.by(|edge| self.profile.physical_function(edge.callee))
    }
}
