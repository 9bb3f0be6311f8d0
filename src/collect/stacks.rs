//! Gives each distinct stack an id, as a node of a prefix tree.

use rustc_hash::FxHashMap;

use super::output::Output;
use crate::profile::{FrameId, Node, StackId};

#[derive(Default)]
pub struct StackTree(FxHashMap<(StackId, FrameId), StackId>);

impl StackTree {
    /// The stack that is `parent` with `frame` on top.
    pub fn push(&mut self, parent: StackId, frame: FrameId, output: &mut Output) -> StackId {
        *self.0.entry((parent, frame)).or_insert_with(|| output.node(Node { parent, frame: Some(frame) }))
    }
}
