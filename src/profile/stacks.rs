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
}

impl Cut {
    /// In the order of their ids in the file.
    pub const ALL: [Self; 8] = [
        Self::TooDeep,
        Self::Unreadable,
        Self::OtherStack,
        Self::NoUnwindTable,
        Self::BadReturnAddress,
        Self::UnknownCode,
        Self::NoFramePointer,
        Self::NotRecorded,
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
    /// Replaces `frames` with a stack's, leaf first. Without `recover`, what was inferred counts as cut.
    pub fn frames_of(&self, stack: StackId, recover: bool, frames: &mut Vec<FrameId>) -> Verdict {
        frames.clear();
        let ending = self.climb(stack, frames);
        match (ending, self.joins.get(&stack)) {
            (Ending::Cut(_), Some(&callers)) if recover => match self.climb(callers, frames) {
                Ending::Cut(cut) => Verdict::Cut(cut),
                Ending::Complete | Ending::Inferred => Verdict::Recovered,
            },
            (Ending::Complete, _) => Verdict::Complete,
            (Ending::Inferred, _) if recover => Verdict::Recovered,
            (Ending::Inferred, _) => Verdict::Cut(Cut::NoUnwindTable),
            (Ending::Cut(Cut::NoFramePointer), _) if self.reaches_entry_point(frames) => Verdict::Complete,
            (Ending::Cut(cut), _) => Verdict::Cut(cut),
        }
    }

    fn node(&self, stack: StackId) -> Option<&Node> {
        self.nodes.get(stack.index().checked_sub(Ending::ROOTS)?)
    }

    fn climb(&self, mut stack: StackId, frames: &mut Vec<FrameId>) -> Ending {
        while let Some(node) = self.node(stack) {
            frames.extend(node.frame);
            stack = node.parent;
        }
        Ending::of_root(stack)
    }

    /// libc is often built without frame pointers, so a chain of them ends just above `main`, with nothing missing.
    fn reaches_entry_point(&self, frames: &[FrameId]) -> bool {
        frames.iter().rev().take(2).filter_map(|&frame| self.locations(frame).last()).any(|location| {
            let name = &self.function(location.function).name;
            ENTRY_POINTS.iter().any(|entry| entry.as_bytes() == name.bytes())
        })
    }
}
