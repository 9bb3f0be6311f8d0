//! Stacks, stored as a prefix tree whose roots say how each walk ended.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::{FrameId, StackId};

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
    /// A precise event's callers are those of a moment later, and nothing shows that they still
    /// fit.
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
    /// It reached the root, but by a step that no table vouches for, such as the frame pointer of
    /// generated code.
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

    /// The roots that this version knows are below this.
    pub const KNOWN_ROOTS: usize = 2 + Cut::ALL.len();

    pub fn of_root(root: StackId) -> Self {
        match root.index() {
            0 => Self::Complete,
            1 => Self::Inferred,
            index => Self::Cut(
                Cut::ALL
                    .get(index - 2)
                    .copied()
                    .unwrap_or(Cut::NoUnwindTable),
            ),
        }
    }
}

/// A stack: `parent` with one more frame, or without one an anchor.
///
/// An anchor has the same frames as its cut parent. It gives the samples that were cut at one place
/// of one thread an id of their own, so that a join can later supply their callers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Node {
    pub parent: StackId,
    pub frame: Option<FrameId>,
}

/// An anchor, and the stack that was found to lead to it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Join {
    pub anchor: StackId,
    pub callers: StackId,
}

/// How far a stack can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Complete,
    Recovered,
    Cut(Cut),
}

/// Finds a stack by its parent and its last frame, or whatever else its steps are.
#[derive(Default)]
pub struct Children<Step = FrameId> {
    /// By parent. Most have one child, made right after them, so following it stays in the cache.
    first: Vec<(Step, StackId)>,
    later: FxHashMap<(StackId, Step), StackId>,
}

impl<Step: Copy + Eq + Hash> Children<Step> {
    /// `add` makes the stack if it is new.
    #[inline]
    pub fn find_or_add(
        &mut self,
        parent: StackId,
        frame: Step,
        add: impl FnOnce() -> StackId,
    ) -> StackId {
        // Id 0 is a root, and so nobody's child.
        const NONE: StackId = StackId(0);
        if parent.index() >= self.first.len() {
            self.first.resize(parent.index() + 1024, (frame, NONE));
        }
        match &mut self.first[parent.index()] {
            first @ (_, NONE) => {
                *first = (frame, add());
                first.1
            }
            &mut (known, child) if known == frame => child,
            _ => *self.later.entry((parent, frame)).or_insert_with(add),
        }
    }
}
