//! Follows a profile's stacks to their roots, and judges how far each can be trusted.

use super::{Cut, Ending, FrameId, Node, Profile, StackId, Verdict};

/// Functions that only the C runtime's start-up code calls.
const ENTRY_POINTS: [&str; 4] = [
    "main",
    "start_thread",
    "__libc_start_call_main",
    "__libc_start_main",
];

impl Profile {
    pub(super) fn add_node(&mut self, node: Node) -> StackId {
        let root = self.root_of(node.parent);
        // A stack with a placeholder in it is an estimate, however its walk ended.
        let is_estimate = root == Ending::Complete.root()
            && node.frame.is_some_and(|frame| self.is_placeholder(frame));
        self.roots.push(
            if is_estimate {
                Ending::Inferred.root()
            } else {
                root
            }
            .0 as u8,
        );
        self.nodes.push(node);
        StackId::new(self.stack_count() - 1)
    }

    /// Without `recover`, what was inferred counts as cut.
    pub fn verdict(&self, stack: StackId, recover: bool) -> Verdict {
        let joined = self
            .callers_of(stack, recover)
            .map(|callers| Ending::of_root(self.root_of(callers)));
        match (joined, Ending::of_root(self.root_of(stack))) {
            (Some(Ending::Cut(cut)), _) => Verdict::Cut(cut),
            (Some(_), _) => Verdict::Recovered,
            (None, Ending::Complete) => Verdict::Complete,
            (None, Ending::Inferred) if recover => Verdict::Recovered,
            (None, Ending::Inferred) => Verdict::Cut(Cut::NoUnwindTable),
            (None, Ending::Cut(Cut::NoFramePointer)) if self.reaches_entry_point(stack) => {
                match self
                    .frames_of(stack, false)
                    .any(|frame| self.is_placeholder(frame))
                {
                    false => Verdict::Complete,
                    true if recover => Verdict::Recovered,
                    true => Verdict::Cut(Cut::NoFramePointer),
                }
            }
            (None, Ending::Cut(cut)) => Verdict::Cut(cut),
        }
    }

    /// Leaf first.
    pub fn frames_of(&self, stack: StackId, recover: bool) -> impl Iterator<Item = FrameId> {
        let parts = [Some(stack), self.callers_of(stack, recover)]
            .into_iter()
            .flatten();
        parts
            .flat_map(|part| self.climb(part))
            .map(|(_, frame)| frame)
    }

    /// A stack and those that it extends, each with its last frame. This doesn't follow a join.
    pub fn climb(&self, stack: StackId) -> impl Iterator<Item = (StackId, FrameId)> {
        let with_node = |stack| Some((stack, self.node(stack)?));
        std::iter::successors(with_node(stack), move |(_, node)| with_node(node.parent))
            .filter_map(|(stack, node)| Some((stack, node.frame?)))
    }

    /// Every stack's id is below this.
    pub fn stack_count(&self) -> usize {
        Ending::ROOTS + self.nodes.len()
    }

    /// The stack that a cut one was joined to.
    pub fn callers_of(&self, stack: StackId, recover: bool) -> Option<StackId> {
        self.node(stack)
            .filter(|node| recover && node.frame.is_none())
            .and_then(|_| self.joins.get(&stack).copied())
    }

    fn node(&self, stack: StackId) -> Option<&Node> {
        self.nodes.get(stack.index().checked_sub(Ending::ROOTS)?)
    }

    fn root_of(&self, stack: StackId) -> StackId {
        stack
            .index()
            .checked_sub(Ending::ROOTS)
            .map_or(stack, |node| StackId(self.roots[node].into()))
    }

    /// libc is often built without frame pointers, so a chain of them ends just above `main`, with
    /// nothing missing.
    fn reaches_entry_point(&self, stack: StackId) -> bool {
        let frames: Vec<_> = self.frames_of(stack, false).collect();
        frames
            .iter()
            .rev()
            .take(2)
            .filter_map(|&frame| self.locations(frame).last())
            .any(|location| {
                let name = &self.function(location.function).name;
                ENTRY_POINTS
                    .iter()
                    .any(|entry| entry.as_bytes() == name.bytes())
            })
    }
}
