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
//!
//! A loop that keeps in step with the samples passes that test although it had returned at the
//! look. Its old frames are still there then, under the return address of a later call. So where a
//! look shows a call site that goes to another function, by its code or in every sample, that site
//! gives way to any other of the same caller.

use std::collections::hash_map::Entry;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::stacks::{Shape, StackTree};
use crate::profile::{Cut, Ending, FrameId, StackId};
use crate::unwind::{LateStep, Step, Walk};

/// A site that calls more functions than this says nothing against another.
const MOST_CALLEES: usize = 8;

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
    /// Its call site gives way to any other in the same activation.
    Doubted(Step),
    /// At a call site that isn't known.
    Within(Activation),
    Several,
}

impl Caller {
    fn activation(self) -> Option<Activation> {
        match self {
            Self::One(step) | Self::Doubted(step) => Some(activation(&step)),
            Self::Within(caller) => Some(caller),
            Self::Nobody | Self::Several => None,
        }
    }

    fn and(self, other: Self) -> Self {
        let shared = self
            .activation()
            .filter(|&caller| Some(caller) == other.activation());
        match (self, other, shared) {
            _ if self == other => self,
            (Self::One(_), Self::One(_), _) | (.., None) => Self::Several,
            (Self::One(step), ..) | (_, Self::One(step), _) => Self::One(step),
            (.., Some(caller)) => Self::Within(caller),
        }
    }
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
    /// By call site: the functions that samples saw it call.
    callees: FxHashMap<FrameId, SmallVec<[u32; 2]>>,

    /// The steps of the last look, leaf first, until samples have confirmed or doubted it.
    look: Vec<LateStep>,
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
        if let Some(caller) = above {
            let callees = self.callees.entry(caller.frame).or_default();
            if callees.len() < MOST_CALLEES && !callees.contains(&step.function) {
                callees.push(step.function);
            }
            self.note_caller(step, Caller::One(caller));
        } else if root == Ending::Complete.root() || root == Ending::Inferred.root() {
            self.note_caller(step, Caller::Nobody);
        }
    }

    fn observe_in_look(&mut self, late: &LateStep, above: Option<Step>) {
        let calls_others = |callees: &SmallVec<[u32; 2]>| {
            callees.len() < MOST_CALLEES && !callees.contains(&late.step.function)
        };
        let caller = match above.map(|caller| (caller, self.callees.get(&caller.frame))) {
            None => Caller::Nobody,
            Some((caller, Some(callees))) if calls_others(callees) => Caller::Doubted(caller),
            Some((caller, None)) if late.is_called_as_another => Caller::Doubted(caller),
            Some((caller, _)) => Caller::One(caller),
        };
        self.note_caller(&late.step, caller);
    }

    fn note_caller(&mut self, step: &Step, caller: Caller) {
        if step.cfa != 0 {
            let known = self.callers.entry(activation(step)).or_insert(caller);
            *known = known.and(caller);
        }
    }

    /// Weighs the last look against a walk sampled at `time`, and says whether that walk calls for
    /// a new one.
    pub fn wants_look(&mut self, walk: &Walk<'_>, time: u64) -> bool {
        if let Some(lowest) = self.look.first().map(|late| activation(&late.step)) {
            if !walk.steps.iter().any(|step| activation(step) == lowest) {
                self.look.clear();
            } else if time > self.looked_at {
                let look = std::mem::take(&mut self.look);
                for (index, step) in look.iter().enumerate() {
                    self.observe_in_look(step, look.get(index + 1).map(|late| late.step));
                }
            }
        }
        let is_open = |outermost| self.callers.get(&outermost) != Some(&Caller::Several);
        truncated(walk)
            .filter(|_| time > self.looked_at + LOOK_INTERVAL)
            .is_some_and(is_open)
    }

    /// Notes what the live stack held at `time`.
    pub fn note_look(&mut self, look: Vec<LateStep>, time: u64) {
        (self.look, self.looked_at) = (look, time);
    }

    /// About how many bytes the evidence takes. A hash table is half empty after it has grown.
    pub fn memory(&self) -> usize {
        let folded = self.folded.len() * size_of::<(StackId, u64)>();
        let callers = self.callers.len() * size_of::<(Activation, Caller)>();
        let callees = self.callees.len() * size_of::<(FrameId, SmallVec<[u32; 2]>)>();
        2 * (folded
            + callers
            + callees
            + self.anchors.len() * size_of::<((Activation, StackId), StackId)>())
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
                    (Entry::Vacant(slot), Some(Caller::One(caller) | Caller::Doubted(caller))) => {
                        slot.insert(None);
                        below.push((at, caller.frame));
                        at = activation(caller);
                    }
                    (Entry::Vacant(_), Some(Caller::Within(_) | Caller::Several) | None) => {
                        break None;
                    }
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

#[cfg(test)]
mod tests {
    use super::*;

    const MAIN: u32 = 1;
    const DOWN: u32 = 2;
    const WORK: u32 = 3;

    /// `frame` is the call site, or the sampled instruction.
    fn step(function: u32, frame: u32, cfa: u64) -> Step {
        Step {
            frame: FrameId(frame),
            function,
            cfa,
        }
    }

    /// Whether a cut stack is recovered, when a look finds its outermost activation under `caller`.
    /// `down` calls itself at the frame 20, and `work` at 21.
    fn is_recovered_despite(caller: Step, is_called_as_another: bool) -> bool {
        let (mut stacks, mut tree) = (ThreadStacks::default(), StackTree::default());
        let (main, inner) = (step(MAIN, 10, 900), step(DOWN, 20, 700));
        let walk = |steps, ending| Walk { steps, ending };
        let whole = [
            step(WORK, 30, 600),
            step(DOWN, 21, 700),
            step(DOWN, 20, 800),
            main,
        ];
        let (cut, look) = (
            [step(WORK, 30, 500), step(DOWN, 21, 600), inner],
            [inner, caller, main],
        );
        stacks.intern(&walk(&whole, Ending::Complete), &[], &mut tree);
        let anchor = stacks.intern(&walk(&cut, Ending::Cut(Cut::TooDeep)), &[], &mut tree);
        stacks.note_look(
            look.map(|step| LateStep {
                step,
                is_called_as_another,
            })
            .into(),
            5,
        );
        stacks.wants_look(&walk(&cut, Ending::Cut(Cut::TooDeep)), 6);
        stacks.finish(&mut tree);
        tree.frames_of(anchor).0 == Ending::Inferred.root()
    }

    #[test]
    fn a_look_at_frames_that_had_returned_is_no_second_caller() {
        assert!(is_recovered_despite(step(DOWN, 21, 800), false));
        assert!(is_recovered_despite(step(DOWN, 22, 800), true));
        assert!(!is_recovered_despite(step(DOWN, 22, 800), false));
        assert!(!is_recovered_despite(step(MAIN, 11, 800), true));
        assert!(!is_recovered_despite(step(WORK, 21, 800), false));
    }
}
