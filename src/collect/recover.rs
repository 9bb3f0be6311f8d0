//! Interns one thread's stacks, and recovers the callers of those that were cut off.
//!
//! Every walk shows who called each function activation on it, where an activation is a function together with the
//! address of its frame. When the thread ends, a cut stack is joined to a root if, from its outermost activation up,
//! every step was only ever seen with one caller. Deciding any earlier could miss a second caller that is yet to be seen.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::output::Output;
use super::stacks::StackTree;
use crate::profile::{Cut, Ending, FrameId, Node, StackId};
use crate::unwind::{Step, Walk};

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
}

impl ThreadStacks {
    /// The id of a walk with `kernel_frames`, outermost first, on top.
    pub fn intern(
        &mut self,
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
            if let Some(caller) = caller.filter(|_| step.cfa != 0) {
                self.callers
                    .entry(activation(step))
                    .and_modify(|known| *known = if *known == caller { caller } else { Caller::Several })
                    .or_insert(caller);
            }
            self.last.push((*step, tree.push(parent, step.frame, output)));
        }
        let user_part = self.last.last().map_or(root, |&(_, stack)| stack);
        let stack = kernel_frames.iter().fold(user_part, |parent, &frame| tree.push(parent, frame, output));
        match (walk.ending, walk.steps.last()) {
            (Ending::Cut(Cut::TooDeep | Cut::Unreadable | Cut::OtherStack), Some(outermost)) if outermost.cfa != 0 => {
                *self
                    .anchors
                    .entry((activation(outermost), stack))
                    .or_insert_with(|| output.node(Node { parent: stack, frame: None }))
            }
            _ => stack,
        }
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
