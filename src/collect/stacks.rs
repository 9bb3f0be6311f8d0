//! Gives each distinct stack an id, as a node of a prefix tree.

use rustc_hash::FxHashMap;

use super::output::Output;
use crate::profile::{Ending, FrameId, Node, StackId};

#[derive(Clone, Copy, Default)]
struct Links {
    /// Most nodes have one child, made right after them, so following it stays in the cache. Id 0 means none.
    first_child: (FrameId, StackId),
    mark: u64,
}

pub struct StackTree {
    /// By stack id.
    links: Vec<Links>,
    later_children: FxHashMap<(StackId, FrameId), StackId>,
}

impl Default for StackTree {
    fn default() -> Self {
        Self { links: vec![Links::default(); Ending::ROOTS], later_children: FxHashMap::default() }
    }
}

impl StackTree {
    /// The stack that is `parent` with `frame` on top.
    #[inline]
    pub fn push(&mut self, parent: StackId, frame: FrameId, output: &mut Output) -> StackId {
        let node = Node { parent, frame: Some(frame) };
        match self.links[parent.index()].first_child {
            (_, StackId(0)) => {
                let child = add(&mut self.links, node, output);
                self.links[parent.index()].first_child = (frame, child);
                child
            }
            (first, child) if first == frame => child,
            _ => *self.later_children.entry((parent, frame)).or_insert_with(|| add(&mut self.links, node, output)),
        }
    }

    /// A new id for the frames of `parent`.
    pub fn anchor(&mut self, parent: StackId, output: &mut Output) -> StackId {
        add(&mut self.links, Node { parent, frame: None }, output)
    }

    /// Leaves a number on a node. Returns whether it differs from the one that was there.
    pub fn mark(&mut self, stack: StackId, mark: u64) -> bool {
        std::mem::replace(&mut self.links[stack.index()].mark, mark) != mark
    }
}

fn add(links: &mut Vec<Links>, node: Node, output: &mut Output) -> StackId {
    links.push(Links::default());
    output.node(node)
}
