//! Gives each distinct stack an id, as a node of a prefix tree.

use rustc_hash::FxHashMap;

use super::output::Output;
use crate::profile::{Ending, FrameId, Node, StackId};

/// With these, a node and the address of its frame stand for a whole walk.
#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub parent: StackId,
    pub frame: FrameId,
    pub function: u32,
    /// From this frame's address up to its caller's.
    pub distance: u32,
}

#[derive(Clone, Copy, Default)]
struct Links {
    /// Most nodes have one child, made right after them, so following it stays in the cache. Id 0 means none.
    first_child: (FrameId, StackId),
    /// What the first walk through this node found there.
    shape: Option<Shape>,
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

    /// Whether a node has this shape. The first that is offered becomes its own.
    pub fn has_shape(&mut self, stack: StackId, shape: Shape) -> bool {
        *self.links[stack.index()].shape.get_or_insert(shape) == shape
    }

    pub fn shape(&self, stack: StackId) -> Option<Shape> {
        self.links[stack.index()].shape
    }
}

fn add(links: &mut Vec<Links>, node: Node, output: &mut Output) -> StackId {
    links.push(Links::default());
    output.node(node)
}
