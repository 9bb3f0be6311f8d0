//! Merges stacks into a tree of functions.

use std::cmp::Reverse;

use crate::profile::{Children, FunctionId, StackId};
use crate::query::{Cost, Key, Selection};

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

/// A tree that is being built.
struct TreeBuilder<'a> {
    selection: &'a Selection<'a>,
    layout: Layout,
    branches: Vec<Branch>,
    children: Children<FunctionId>,
}

impl TreeBuilder<'_> {
    fn child(&mut self, parent: u32, function: FunctionId) -> u32 {
        let add = || {
            self.branches.push(Branch {
                function,
                ending: Cost::default(),
                total: Cost::default(),
                parent,
            });
            StackId::new(self.branches.len() - 1)
        };
        self.children.find_or_add(StackId(parent), function, add).0
    }

    /// The labels that the layout puts above and below a stack.
    fn labels(&self, key: Key) -> [Option<FunctionId>; 2] {
        let (profile, steps, layout) = (
            self.selection.profile,
            &self.selection.stacks.steps,
            self.layout,
        );
        [
            layout
                .with_process
                .then(|| steps.process_label(profile.threads[key.thread.index()].process)),
            key.cause
                .filter(|_| layout.with_waits)
                .map(|cause| steps.wait_label(cause)),
        ]
    }

    /// Spells out each stack, which any layout allows.
    fn add_paths(&mut self) {
        // The last stack's branches. The next mostly starts the same, which saves looking those up.
        let (mut last, mut functions) = (Vec::<(FunctionId, u32)>::new(), Vec::new());
        self.selection.stacks.for_each(|stack| {
            let [process, wait] = self.labels(stack.key);
            functions.clear();
            functions.extend(process);
            for step in stack.path {
                if self.layout.fold_recursion {
                    functions.truncate(
                        functions
                            .iter()
                            .position(|&it| it == step.function)
                            .unwrap_or(usize::MAX),
                    );
                }
                functions.push(step.function);
            }
            functions.extend(wait);
            if self.layout.reverse {
                functions.reverse();
            }
            last.truncate(
                std::iter::zip(&last, &functions)
                    .take_while(|((known, _), function)| known == *function)
                    .count(),
            );
            let mut at = last.last().map_or(0, |&(_, index)| index);
            for &function in &functions[last.len()..] {
                at = self.child(at, function);
                last.push((function, at));
            }
            self.branches[at as usize].ending += stack.cost;
        });
    }

    /// From the top down, stacks that start alike start with the same branches. So this places each
    /// node of the recording's own tree about once, however many stacks pass through it.
    fn add_nodes(&mut self) {
        let selection @ &Selection { profile, event, .. } = self.selection;
        let (steps, recover) = (&selection.stacks.steps, selection.stacks.recover);
        // By stack: the branch that it last started from, and the one that it led to.
        let (mut placed, mut new) = (vec![(u32::MAX, 0); profile.stack_count()], Vec::new());
        for &(key, cost) in selection
            .stacks
            .entries()
            .iter()
            .filter(|(key, _)| key.event == event)
        {
            let ([process, wait], cut) = (
                self.labels(key),
                steps.cut_label(profile.verdict(key.stack, recover)),
            );
            let top = process
                .into_iter()
                .chain(cut)
                .fold(0, |at, label| self.child(at, label));
            let mut at = top;
            for part in profile
                .callers_of(key.stack, recover)
                .into_iter()
                .chain([key.stack])
            {
                let start = at;
                for (stack, frame) in profile.climb(part) {
                    if placed[stack.index()].0 == start {
                        at = placed[stack.index()].1;
                        break;
                    }
                    new.push((stack, frame));
                }
                while let Some((stack, frame)) = new.pop() {
                    at = steps
                        .of_frame(frame)
                        .iter()
                        .fold(at, |at, step| self.child(at, step.function));
                    placed[stack.index()] = (start, at);
                }
            }
            let below = (at == top)
                .then(|| steps.hidden_label())
                .into_iter()
                .chain(wait);
            let end = below.fold(at, |at, label| self.child(at, label));
            self.branches[end as usize].ending += cost;
        }
    }
}

impl CallTree {
    pub fn new(selection: &Selection<'_>, layout: Layout) -> Self {
        let add = if layout.reverse || layout.fold_recursion {
            TreeBuilder::add_paths
        } else {
            TreeBuilder::add_nodes
        };
        Self::grown(selection, layout, add)
    }

    fn grown<'a>(
        selection: &'a Selection<'a>,
        layout: Layout,
        add: fn(&mut TreeBuilder<'a>),
    ) -> Self {
        let root = Branch {
            function: FunctionId(0),
            ending: Cost::default(),
            total: Cost::default(),
            parent: 0,
        };
        let mut builder = TreeBuilder {
            selection,
            layout,
            branches: vec![root],
            children: Children::default(),
        };
        add(&mut builder);
        let mut branches = builder.branches;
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
        let mut kept: Vec<_> = (1..self.0.len())
            .filter(|&index| self.0[index].total.weight >= least)
            .collect();
        kept.sort_unstable_by_key(|&index| {
            (
                self.0[index].parent,
                Reverse(self.0[index].total.weight),
                self.0[index].function,
            )
        });
        let children = |parent: usize| {
            let start = kept.partition_point(|&index| (self.0[index].parent as usize) < parent);
            &kept[start
                ..start
                    + kept[start..]
                        .iter()
                        .take_while(|&&index| self.0[index].parent as usize == parent)
                        .count()]
        };
        let mut open = vec![(children(0), children(0).len())];
        while let Some((siblings, count)) = open.last_mut() {
            let Some(&index) = siblings.split_off_first() else {
                open.pop();
                continue;
            };
            let (branch, below) = (&self.0[index], children(index));
            let shown = below.iter().fold(branch.ending.weight, |sum, &child| {
                sum.saturating_add(self.0[child].total.weight)
            });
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
        let end = (1..self.0.len())
            .rev()
            .max_by_key(|&index| self.0[index].ending.weight);
        let climb = std::iter::successors(end, |&index| {
            Some(self.0[index].parent as usize).filter(|&above| above > 0)
        });
        let mut branches: Vec<_> = climb.map(|index| &self.0[index]).collect();
        branches.reverse();
        branches
    }

    /// How many branches there are, without the root.
    pub fn size(&self) -> usize {
        self.0.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::profile::Cut;
    use crate::query::{Apart, Filters};
    use crate::store::testing::Draft;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn placing_nodes_gives_the_same_tree_as_spelling_stacks_out(
            stacks in prop::collection::vec(
                (
                    prop::collection::vec(
                        prop::sample::select(vec!["a:1", "a:2", "b:1>c:1", "c:2"]),
                        1..6,
                    ),
                    0..4,
                ),
                1..20,
            ),
            hidden in prop::sample::select(vec!["a", "c", "none"]),
            with_process: bool,
        ) {
            let mut draft = Draft::new(&["cpu-clock"]);
            for (stack, kind) in &stacks {
                draft.add("main", 0, (*kind < 2).then_some(Cut::TooDeep), stack, 1);
                if *kind == 0 {
                    draft.join_last(&stacks[0].0);
                }
            }
            let (profile, filters) = (
                draft.open(),
                Filters {
                    hide: vec![hidden.parse().unwrap()],
                    ..Filters::default()
                },
            );
            let selection = Selection::new(&profile, &filters, Apart::Nothing).unwrap();
            let [quick, plain] = [TreeBuilder::add_nodes, TreeBuilder::add_paths].map(|add| {
                let tree = CallTree::grown(
                    &selection,
                    Layout {
                        with_process,
                        ..Layout::default()
                    },
                    add,
                );
                tree.0
                    .iter()
                    .map(|branch| (branch.parent, branch.function, branch.total))
                    .collect::<Vec<_>>()
            });
            prop_assert_eq!(quick, plain);
        }
    }
}
