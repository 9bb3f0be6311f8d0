//! Stacks, stored as a prefix tree whose roots say how each walk ended.

use super::{FrameId, Profile, StackId};

/// Why a stack doesn't reach its root.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    TooDeep,
    Unreadable,
    OtherStack,
    NoUnwindTable,
    BadReturnAddress,
    UnknownCode,
    NoFramePointer,
    NotRecorded,
    /// A precise event's callers are those of a moment later, and nothing shows that they still fit.
    Skid,
}

impl Cut {
    /// In the order of their ids in the file.
    pub const ALL: [Self; 9] = [
        Self::TooDeep,
        Self::Unreadable,
        Self::OtherStack,
        Self::NoUnwindTable,
        Self::BadReturnAddress,
        Self::UnknownCode,
        Self::NoFramePointer,
        Self::NotRecorded,
        Self::Skid,
    ];

    pub fn reason(self) -> &'static str {
        match self {
            Self::TooDeep => "stack too deep",
            Self::Unreadable => "stack not readable",
            Self::OtherStack => "continues on another stack",
            Self::NoUnwindTable => "no unwind table",
            Self::BadReturnAddress => "bad return address",
            Self::UnknownCode => "unknown code",
            Self::NoFramePointer => "no frame pointer",
            Self::NotRecorded => "stacks not recorded",
            Self::Skid => "precise event",
        }
    }
}

/// How a walk ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Complete,
    /// It reached the root, but by a step that no table vouches for, such as the frame pointer of generated code.
    Inferred,
    Cut(Cut),
}

impl Ending {
    /// The stack ids below this are roots, with room for reasons to come.
    pub const ROOTS: usize = 32;

    pub fn root(self) -> StackId {
        StackId(match self {
            Self::Complete => 0,
            Self::Inferred => 1,
            Self::Cut(cut) => 2 + cut as u32,
        })
    }

    fn of_root(root: StackId) -> Self {
        match root.index() {
            0 => Self::Complete,
            1 => Self::Inferred,
            index => Self::Cut(Cut::ALL.get(index - 2).copied().unwrap_or(Cut::NoUnwindTable)),
        }
    }
}

/// A stack: `parent` with one more frame, or without one an anchor.
///
/// An anchor has the same frames as its cut parent. It gives the samples that were cut at one place of one thread an
/// id of their own, so that a join can later supply their callers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    pub parent: StackId,
    pub frame: Option<FrameId>,
}

/// How far a stack can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Complete,
    Recovered,
    Cut(Cut),
}

/// Functions that only the C runtime's start-up code calls.
const ENTRY_POINTS: [&str; 4] = ["main", "start_thread", "__libc_start_call_main", "__libc_start_main"];

impl Profile {
    /// Without `recover`, what was inferred counts as cut.
    pub fn verdict(&self, stack: StackId, recover: bool) -> Verdict {
        let joined = self.callers_of(stack, recover).map(|callers| Ending::of_root(self.root_of(callers)));
        match (joined, Ending::of_root(self.root_of(stack))) {
            (Some(Ending::Cut(cut)), _) => Verdict::Cut(cut),
            (Some(_), _) => Verdict::Recovered,
            (None, Ending::Complete) => Verdict::Complete,
            (None, Ending::Inferred) if recover => Verdict::Recovered,
            (None, Ending::Inferred) => Verdict::Cut(Cut::NoUnwindTable),
            (None, Ending::Cut(Cut::NoFramePointer)) if self.reaches_entry_point(stack) => {
                match self.frames_of(stack, false).any(|frame| self.is_placeholder(frame)) {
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
        let parts = [Some(stack), self.callers_of(stack, recover)].into_iter().flatten();
        parts.flat_map(|part| self.climb(part)).map(|(_, frame)| frame)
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
        self.node(stack).filter(|node| recover && node.frame.is_none()).and_then(|_| self.joins.get(&stack).copied())
    }

    fn node(&self, stack: StackId) -> Option<&Node> {
        self.nodes.get(stack.index().checked_sub(Ending::ROOTS)?)
    }

    pub(super) fn root_of(&self, stack: StackId) -> StackId {
        stack.index().checked_sub(Ending::ROOTS).map_or(stack, |node| StackId(self.roots[node].into()))
    }

    /// libc is often built without frame pointers, so a chain of them ends just above `main`, with nothing missing.
    fn reaches_entry_point(&self, stack: StackId) -> bool {
        let frames: Vec<_> = self.frames_of(stack, false).collect();
        frames.iter().rev().take(2).filter_map(|&frame| self.locations(frame).last()).any(|location| {
            let name = &self.function(location.function).name;
            ENTRY_POINTS.iter().any(|entry| entry.as_bytes() == name.bytes())
        })
    }
}
