//! Gives each distinct stack an id, as a node of a prefix tree.

use rustc_hash::FxHashMap;

use crate::profile::{Children, Ending, FrameId, Join, Node, StackId};

/// What a walk found at a node. With it, the address of the node's frame stands for the whole walk.
#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub function: u32,
    /// From this frame's address up to its caller's.
    pub distance: u32,
}

struct Entry {
    node: Node,
    /// That of the first walk through it.
    shape: Option<Shape>,
}

#[derive(Default)]
pub struct StackTree {
    /// By stack id, less the roots.
    entries: Vec<Entry>,
    children: Children,
    joins: FxHashMap<StackId, StackId>,
    /// How many of the entries are in the segment's chunks.
    written: usize,
    new_joins: Vec<Join>,
}

fn add(entries: &mut Vec<Entry>, node: Node) -> StackId {
    entries.push(Entry { node, shape: None });
    StackId::new(Ending::ROOTS + entries.len() - 1)
}

impl StackTree {
    /// The stack that is `parent` with `frame` on top.
    #[inline]
    pub fn push(&mut self, parent: StackId, frame: FrameId) -> StackId {
        self.children.find_or_add(parent, frame, || {
            add(
                &mut self.entries,
                Node {
                    parent,
                    frame: Some(frame),
                },
            )
        })
    }

    /// A new id for the frames of `parent`.
    pub fn anchor(&mut self, parent: StackId) -> StackId {
        add(
            &mut self.entries,
            Node {
                parent,
                frame: None,
            },
        )
    }

    pub fn join(&mut self, anchor: StackId, callers: StackId) {
        self.joins.insert(anchor, callers);
        self.new_joins.push(Join { anchor, callers });
    }

    /// Whether a node has this shape. The first that is offered becomes its own.
    pub fn has_shape(&mut self, stack: StackId, shape: Shape) -> bool {
        *self.entries[stack.index() - Ending::ROOTS]
            .shape
            .get_or_insert(shape)
            == shape
    }

    fn entry(&self, stack: StackId) -> Option<&Entry> {
        self.entries.get(stack.index().checked_sub(Ending::ROOTS)?)
    }

    /// A stack's parent, last frame and shape, if it has all three.
    pub fn shaped(&self, stack: StackId) -> Option<(StackId, FrameId, Shape)> {
        let Entry { node, shape } = self.entry(stack)?;
        Some((node.parent, node.frame?, (*shape)?))
    }

    /// Its root, and its frames from there on. One that was joined has its callers, as inferred.
    pub fn frames_of(&self, stack: StackId) -> (StackId, Vec<FrameId>) {
        let (callers, mut frames, mut root) = (self.joins.get(&stack).copied(), Vec::new(), stack);
        for part in [stack].into_iter().chain(callers) {
            root = part;
            while let Some(Entry { node, .. }) = self.entry(root) {
                frames.extend(node.frame);
                root = node.parent;
            }
        }
        frames.reverse();
        (
            if callers.is_some() {
                Ending::Inferred.root()
            } else {
                root
            },
            frames,
        )
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn unwritten(&self) -> usize {
        self.entries.len() - self.written + self.new_joins.len()
    }

    pub fn take_unwritten(&mut self) -> (Vec<Node>, Vec<Join>) {
        let first = std::mem::replace(&mut self.written, self.entries.len());
        (
            self.entries[first..]
                .iter()
                .map(|entry| entry.node)
                .collect(),
            std::mem::take(&mut self.new_joins),
        )
    }
}
