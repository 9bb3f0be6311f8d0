//! Merges stacks into a tree of functions.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::Selection;
use super::tally::Cost;
use crate::profile::FunctionId;

#[derive(Clone, Copy, Default)]
pub struct Layout {
    /// Start from the sampled function, and go up to its callers.
    pub reverse: bool,
    /// Put the process's name above each stack's root.
    pub with_process: bool,
    /// End the stack of a wait in a frame that says what it was for.
    pub with_waits: bool,
    /// Leave out what lies between two calls of one function.
    pub fold_recursion: bool,
}

pub struct Branch {
    pub function: FunctionId,
    /// The stacks that end here.
    pub ending: Cost,
    /// The stacks that pass through.
    pub total: Cost,
    parent: u32,
}

/// The root, at index 0, stands for everything.
pub struct CallTree(Vec<Branch>);

/// A branch, as a walk from the top meets it.
pub struct Visit<'a> {
    pub branch: &'a Branch,
    pub depth: usize,
    /// No sibling comes after it.
    pub is_last: bool,
    /// It has no sibling at all.
    pub is_only: bool,
    /// The weight of its children that are too small to be visited.
    pub pruned: u64,
}

impl CallTree {
    pub fn new(selection: &Selection<'_>, layout: Layout) -> Self {
        let branch = |function, parent| Branch { function, ending: Cost::default(), total: Cost::default(), parent };
        let mut branches = vec![branch(FunctionId(0), 0)];
        let mut children = FxHashMap::default();
        // The last stack's branches. The next mostly starts the same, which saves looking those up.
        let (mut last, mut functions) = (Vec::<(FunctionId, u32)>::new(), Vec::new());
        selection.for_each_stack(|stack| {
            let process = selection.profile.threads[stack.key.thread.index()].process;
            functions.clear();
            functions.extend(layout.with_process.then(|| selection.steps.process_label(process)));
            for step in stack.path {
                if layout.fold_recursion {
                    functions.truncate(functions.iter().position(|&it| it == step.function).unwrap_or(usize::MAX));
                }
                functions.push(step.function);
            }
            functions
                .extend(stack.key.cause.filter(|_| layout.with_waits).map(|cause| selection.steps.wait_label(cause)));
            if layout.reverse {
                functions.reverse();
            }
            last.truncate(
                std::iter::zip(&last, &functions).take_while(|((known, _), function)| known == *function).count(),
            );
            let mut at = last.last().map_or(0, |&(_, index)| index);
            for &function in &functions[last.len()..] {
                at = *children.entry((at, function)).or_insert_with(|| {
                    branches.push(branch(function, at));
                    branches.len() as u32 - 1
                });
                last.push((function, at));
            }
            branches[at as usize].ending += stack.cost;
        });
        for index in (0..branches.len()).rev() {
            let Branch { ending, parent, .. } = branches[index];
            branches[index].total += ending;
            let total = branches[index].total;
            if index > 0 {
                branches[parent as usize].total += total;
            }
        }
        Self(branches)
    }

    /// Visits each branch of at least `least` weight, before its children and the costliest first.
    pub fn walk<'a>(&'a self, least: u64, mut visit: impl FnMut(Visit<'a>)) {
        let mut kept: Vec<_> = (1..self.0.len()).filter(|&index| self.0[index].total.weight >= least).collect();
        kept.sort_unstable_by_key(|&index| {
            (self.0[index].parent, Reverse(self.0[index].total.weight), self.0[index].function)
        });
        let children = |parent: usize| {
            let start = kept.partition_point(|&index| (self.0[index].parent as usize) < parent);
            &kept[start
                ..start + kept[start..].iter().take_while(|&&index| self.0[index].parent as usize == parent).count()]
        };
        let mut open = vec![(children(0), children(0).len())];
        while let Some((siblings, count)) = open.last_mut() {
            let Some(&index) = siblings.split_off_first() else {
                open.pop();
                continue;
            };
            let (branch, below) = (&self.0[index], children(index));
            let shown =
                below.iter().fold(branch.ending.weight, |sum, &child| sum.saturating_add(self.0[child].total.weight));
            let (is_last, is_only) = (siblings.is_empty(), *count == 1);
            visit(Visit {
                branch,
                depth: open.len() - 1,
                is_last,
                is_only,
                pruned: branch.total.weight.saturating_sub(shown),
            });
            open.push((below, below.len()));
        }
    }

    /// The branches, from the top, of the stack that costs most.
    pub fn costliest_stack(&self) -> Vec<&Branch> {
        let end = (1..self.0.len()).rev().max_by_key(|&index| self.0[index].ending.weight);
        let climb = std::iter::successors(end, |&index| Some(self.0[index].parent as usize).filter(|&above| above > 0));
        let mut branches: Vec<_> = climb.map(|index| &self.0[index]).collect();
        branches.reverse();
        branches
    }

    /// How many branches there are, without the root.
    pub fn size(&self) -> usize {
        self.0.len() - 1
    }
}
