//! Interns one thread's stacks, and recovers the callers of those that were cut off.
//!
//! Every walk shows who called each function activation on it, where an activation is a function together with the
//! address of its frame. When the thread ends, a cut stack is joined to a root if, from its outermost activation up,
//! every step was only ever seen with one caller. Deciding any earlier could miss a second caller that is yet to be seen.
//!
//! Above a very large frame no sample ever reaches. There we look at the live stack, a little after the sample. That
//! counts as evidence only if every sample from then until after the look shows the same activation.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::output::Output;
use super::stacks::StackTree;
use crate::profile::{Cut, Ending, FrameId, StackId, ThreadId};
use crate::unwind::{Step, Walk};

/// The least time between two looks at one thread's stack, in nanoseconds.
const LOOK_INTERVAL: u64 = 10_000_000;

type Activation = (u32, u64);

fn activation(step: &Step) -> Activation {
    (step.function, step.cfa)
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
    /// The last walk, root first, with the stack up to each step. The next one mostly starts the same.
    last: Vec<(Step, StackId)>,
    last_root: StackId,
    callers: FxHashMap<Activation, Caller>,
    anchors: FxHashMap<(Activation, StackId), StackId>,
    /// The activations that only looks have seen above. They are looked at again, in case there is another caller.
    looked_above: FxHashSet<Activation>,
    /// The steps of the last look, leaf first, until samples have confirmed or doubted it.
    look: Vec<Step>,
    looked_at: u64,
}

/// The outermost activation of a walk that ran out of stack bytes.
fn stranded(walk: &Walk<'_>) -> Option<Activation> {
    let is_short = matches!(walk.ending, Ending::Cut(Cut::TooDeep | Cut::Unreadable | Cut::OtherStack));
    walk.steps.last().filter(|outermost| is_short && outermost.cfa != 0).map(activation)
}

impl ThreadStacks {
    /// The id of a walk with `kernel_frames`, outermost first, on top.
    pub fn intern(
        &mut self,
        thread: ThreadId,
        walk: &Walk<'_>,
        kernel_frames: &[FrameId],
        tree: &mut StackTree,
        output: &mut Output,
    ) -> StackId {
        let root = walk.ending.root();
        let shared =
            std::iter::zip(&self.last, walk.steps.iter().rev()).take_while(|((last, _), step)| last == *step).count();
        self.last.truncate(if std::mem::replace(&mut self.last_root, root) == root { shared } else { 0 });
        for step in walk.steps.iter().rev().skip(self.last.len()) {
            let (caller, parent) = match self.last.last() {
                Some(&(caller, parent)) => (Some(Caller::One(caller)), parent),
                None => ((!matches!(walk.ending, Ending::Cut(_))).then_some(Caller::Nobody), root),
            };
            let stack = tree.push(parent, step.frame, output);
            // A node that is met again by the same thread at the same addresses has nothing new to tell.
            let place = FxBuildHasher.hash_one((thread, step.cfa, self.last.last().map(|(caller, _)| caller.cfa)));
            if let Some(caller) = caller.filter(|_| tree.mark(stack, place)) {
                self.observe(step, caller);
            }
            self.last.push((*step, stack));
        }
        let user_part = self.last.last().map_or(root, |&(_, stack)| stack);
        let stack = kernel_frames.iter().fold(user_part, |parent, &frame| tree.push(parent, frame, output));
        let Some(outermost) = stranded(walk) else { return stack };
        *self.anchors.entry((outermost, stack)).or_insert_with(|| tree.anchor(stack, output))
    }

    fn observe(&mut self, step: &Step, caller: Caller) {
        if step.cfa != 0 {
            let known = self.callers.entry(activation(step)).or_insert(caller);
            if *known != caller {
                *known = Caller::Several;
            }
        }
    }

    /// Weighs the last look against a walk sampled at `time`, and says whether that walk calls for a new one.
    pub fn wants_look(&mut self, walk: &Walk<'_>, time: u64) -> bool {
        if let Some(lowest) = self.look.first().map(activation) {
            if !walk.steps.iter().any(|step| activation(step) == lowest) {
                self.look.clear();
            } else if time > self.looked_at {
                let look = std::mem::take(&mut self.look);
                for (index, step) in look.iter().enumerate() {
                    self.observe(step, look.get(index + 1).copied().map_or(Caller::Nobody, Caller::One));
                }
                self.looked_above.extend(look.iter().map(activation));
            }
        }
        let is_open = |outermost| match self.callers.get(&outermost) {
            None => true,
            Some(Caller::Several) => false,
            Some(Caller::One(_) | Caller::Nobody) => self.looked_above.contains(&outermost),
        };
        stranded(walk).filter(|_| time > self.looked_at + LOOK_INTERVAL).is_some_and(is_open)
    }

    /// Notes what the live stack held at `time`, if it could be read.
    pub fn note_look(&mut self, walk: Option<Walk<'_>>, time: u64) {
        let whole = walk.filter(|walk| !matches!(walk.ending, Ending::Cut(_)));
        (self.look, self.looked_at) = (whole.map_or(Vec::new(), |walk| walk.steps.to_vec()), time);
    }

    pub fn finish(self, tree: &mut StackTree, output: &mut Output) {
        let mut anchors: Vec<_> = self.anchors.iter().map(|(&(activation, _), &anchor)| (anchor, activation)).collect();
        anchors.sort_unstable();
        // The stack of each activation's callers, or `None` where the evidence runs out or disagrees.
        let mut solved = FxHashMap::<Activation, Option<StackId>>::default();
        for (anchor, mut at) in anchors {
            let mut below = Vec::new();
            let mut callers = loop {
                // An activation counts as unsolvable until it is solved, which also ends any cycle.
                match (solved.entry(at), self.callers.get(&at)) {
                    (Entry::Occupied(known), _) => break *known.get(),
                    (Entry::Vacant(slot), Some(Caller::Nobody)) => break *slot.insert(Some(Ending::Complete.root())),
                    (Entry::Vacant(slot), Some(Caller::One(caller))) => {
                        slot.insert(None);
                        below.push((at, caller.frame));
                        at = activation(caller);
                    }
                    (Entry::Vacant(_), Some(Caller::Several) | None) => break None,
                }
            };
            for (activation, caller) in below.into_iter().rev() {
                callers = callers.map(|parent| tree.push(parent, caller, output));
                solved.insert(activation, callers);
            }
            callers.into_iter().for_each(|callers| output.join(anchor, callers));
        }
    }
}
