//! Interns one thread's stacks, and recovers the callers of those that were cut off.
//!
//! Every walk shows who called each function activation on it, where an activation is a function
//! together with the address of its frame. When the thread or the segment ends, a cut stack is
//! joined to a root if, from its outermost activation up, every step was only ever seen with one
//! caller. Deciding any earlier could miss a second caller that is yet to be seen.
//!
//! Above a very large frame no sample ever reaches, and a caller that goes deep at once is in none.
//! So while stacks are cut we also look at the live stack, a little after the sample. That counts
//! as evidence only if every sample from then until after the look shows the same activation.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};

use super::stacks::{Shape, StackTree};
use crate::profile::{Cut, Ending, FrameId, StackId};
use crate::unwind::{Step, Walk};

/// The least time between two looks at one thread's stack, in nanoseconds.
const LOOK_INTERVAL: u64 = 10_000_000;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Activation {
    function: u32,
    cfa: u64,
}

fn activation(step: &Step) -> Activation {
    Activation {
        function: step.function,
        cfa: step.cfa,
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Caller {
    /// The activation is the root of its stack.
    Nobody,
    One(Step),
    Several,
}

#[derive(Default)]
pub struct ThreadStacks {
    /// The last walk, root first, with the stack up to each step. The next one mostly starts the
    /// same.
    last: Vec<(Step, StackId)>,
    last_root: StackId,
    /// Most threads never have a cut stack. Until one does, a walk whose frames are as large as
    /// they were the first time is only noted by its last node and that frame's address. `regular`
    /// is how much of `last` is like that.
    folded: FxHashSet<(StackId, u64)>,
    regular: usize,
    was_truncated: bool,
    callers: FxHashMap<Activation, Caller>,
    anchors: FxHashMap<(Activation, StackId), StackId>,

    /// The steps of the last look, leaf first, until samples have confirmed or doubted it.
    look: Vec<Step>,
    looked_at: u64,
}

/// The outermost activation of a walk that ran out of stack bytes.
fn truncated(walk: &Walk<'_>) -> Option<Activation> {
    let is_short = matches!(
        walk.ending,
        Ending::Cut(Cut::TooDeep | Cut::Unreadable | Cut::OtherStack)
    );
    walk.steps
        .last()
        .filter(|outermost| is_short && outermost.cfa != 0)
        .map(activation)
}

impl ThreadStacks {
    /// The id of a walk with `kernel_frames`, outermost first, on top.
    pub fn intern(
        &mut self,
        walk: &Walk<'_>,
        kernel_frames: &[FrameId],
        tree: &mut StackTree,
    ) -> StackId {
        let (root, outermost) = (walk.ending.root(), truncated(walk));
        if outermost.is_some() && !std::mem::replace(&mut self.was_truncated, true) {
            self.unfold(tree);
        }
        let shared = std::iter::zip(&self.last, walk.steps.iter().rev())
            .take_while(|((last, _), step)| last == *step)
            .count();
        self.last
            .truncate(if std::mem::replace(&mut self.last_root, root) == root {
                shared
            } else {
                0
            });
        let known = self.last.len();
        self.regular = self.regular.min(known);
        for step in walk.steps.iter().rev().skip(known) {
            let (above, parent) = self
                .last
                .last()
                .map_or((None, root), |&(caller, parent)| (Some(caller), parent));
            let stack = tree.push(parent, step.frame);
            let distance = above.map_or(Some(0), |caller| {
                u32::try_from(caller.cfa.checked_sub(step.cfa)?).ok()
            });
            let shape = distance.map(|distance| Shape {
                function: step.function,
                distance,
            });
            if !self.was_truncated
                && self.regular == self.last.len()
                && shape.is_some_and(|shape| tree.has_shape(stack, shape))
            {
                self.regular += 1;
            } else {
                self.observe(step, above, root);
            }
            self.last.push((*step, stack));
        }
        if let Some(&(step, stack)) = self.last[known.min(self.regular)..self.regular].last() {
            self.folded.insert((stack, step.cfa));
        }
        let user_part = self.last.last().map_or(root, |&(_, stack)| stack);
        let stack = kernel_frames
            .iter()
            .fold(user_part, |parent, &frame| tree.push(parent, frame));
        let Some(outermost) = outermost else {
            return stack;
        };
        *self
            .anchors
            .entry((outermost, stack))
            .or_insert_with(|| tree.anchor(stack))
    }

    /// Spells out the walks that were only noted by their ends.
    fn unfold(&mut self, tree: &StackTree) {
        let mut done = FxHashSet::default();
        for (mut stack, mut cfa) in std::mem::take(&mut self.folded) {
            while let Some((parent, frame, Shape { function, distance })) =
                tree.shaped(stack).filter(|_| done.insert((stack, cfa)))
            {
                let step = Step {
                    frame,
                    function,
                    cfa,
                };
                (stack, cfa) = (parent, cfa + u64::from(distance));
                self.observe(
                    &step,
                    tree.shaped(parent).map(|(_, frame, shape)| Step {
                        frame,
                        function: shape.function,
                        cfa,
                    }),
                    parent,
                );
            }
        }
    }

    /// Without a step `above`, this one was the last of a walk that ended in `root`.
    fn observe(&mut self, step: &Step, above: Option<Step>, root: StackId) {
        let is_root = root == Ending::Complete.root() || root == Ending::Inferred.root();
        if let Some(caller) = above
            .map(Caller::One)
            .or(is_root.then_some(Caller::Nobody))
            .filter(|_| step.cfa != 0)
        {
            let known = self.callers.entry(activation(step)).or_insert(caller);
            if *known != caller {
                *known = Caller::Several;
            }
        }
    }

    /// Weighs the last look against a walk sampled at `time`, and says whether that walk calls for
    /// a new one.
    pub fn wants_look(&mut self, walk: &Walk<'_>, time: u64) -> bool {
        if let Some(lowest) = self.look.first().map(activation) {
            if !walk.steps.iter().any(|step| activation(step) == lowest) {
                self.look.clear();
            } else if time > self.looked_at {
                let look = std::mem::take(&mut self.look);
                for (index, step) in look.iter().enumerate() {
                    self.observe(step, look.get(index + 1).copied(), Ending::Complete.root());
                }
            }
        }
        let is_open = |outermost| self.callers.get(&outermost) != Some(&Caller::Several);
        truncated(walk)
            .filter(|_| time > self.looked_at + LOOK_INTERVAL)
            .is_some_and(is_open)
    }

    /// Notes what the live stack held at `time`, if it could be read.
    pub fn note_look(&mut self, walk: Option<Walk<'_>>, time: u64) {
        let whole = walk.filter(|walk| !matches!(walk.ending, Ending::Cut(_)));
        (self.look, self.looked_at) = (whole.map_or(Vec::new(), |walk| walk.steps.to_vec()), time);
    }

    /// About how many bytes the evidence takes. A hash table is half empty after it has grown.
    pub fn memory(&self) -> usize {
        let folded = self.folded.len() * size_of::<(StackId, u64)>();
        let callers = self.callers.len() * size_of::<(Activation, Caller)>();
        2 * (folded + callers + self.anchors.len() * size_of::<((Activation, StackId), StackId)>())
    }

    pub fn finish(self, tree: &mut StackTree) {
        let mut anchors: Vec<_> = self
            .anchors
            .iter()
            .map(|(&(activation, _), &anchor)| (anchor, activation))
            .collect();
        anchors.sort_unstable();
        // The stack of each activation's callers, or `None` where the evidence runs out or
        // disagrees.
        let mut solved = FxHashMap::<Activation, Option<StackId>>::default();
        for (anchor, mut at) in anchors {
            let mut below = Vec::new();
            let mut callers = loop {
                // An activation counts as unsolvable until it is solved, which also ends any cycle.
                match (solved.entry(at), self.callers.get(&at)) {
                    (Entry::Occupied(known), _) => break *known.get(),
                    (Entry::Vacant(slot), Some(Caller::Nobody)) => {
                        break *slot.insert(Some(Ending::Complete.root()));
                    }
                    (Entry::Vacant(slot), Some(Caller::One(caller))) => {
                        slot.insert(None);
                        below.push((at, caller.frame));
                        at = activation(caller);
                    }
                    (Entry::Vacant(_), Some(Caller::Several) | None) => break None,
                }
            };
            for (activation, caller) in below.into_iter().rev() {
                callers = callers.map(|parent| tree.push(parent, caller));
                solved.insert(activation, callers);
            }
            callers
                .into_iter()
                .for_each(|callers| tree.join(anchor, callers));
        }
    }
}
