//! How to get from one frame to its caller: the full description, and its reduction for the usual
//! case.

use crate::arch::{Arch, Register};

/// A row of an unwind table, whatever it was derived from. The CFA is the caller's stack pointer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Row {
    pub cfa: Cfa,
    pub return_address: Source,
    /// Where the caller's registers are. The others still hold their values.
    pub registers: Vec<(Register, Source)>,
    /// The caller didn't call: it was interrupted.
    pub is_signal_frame: bool,
    /// The frame pointer points at this frame's saved frame pointer and return address.
    pub is_framed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Cfa {
    Register(Register, i64),
    Expression(Box<[u8]>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Source {
    Undefined,
    /// In memory, at this offset from the CFA.
    Saved(i64),
    /// The CFA plus this.
    Value(i64),
    Register(Register),
    SavedAtExpression(Box<[u8]>),
    ValueOfExpression(Box<[u8]>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowId(pub(super) u32);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Simple(Simple),
    /// Needs registers other than the stack and frame pointers, or an expression.
    General(RowId),
    /// Nothing describes this code. The frame pointer may.
    Guess,
    /// The code couldn't even be read.
    Unknown,
    Root,
    /// No call precedes this address, so the step that produced it was wrong.
    NotAReturnAddress,
}

/// A row that needs only the stack pointer and the frame pointer. Nearly all are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simple {
    pub(super) row: RowId,
    pub(super) cfa_offset: i32,
    /// Offsets from the CFA. 0 means that the frame pointer wasn't saved.
    pub(super) return_slot: i16,
    pub(super) fp_slot: i16,
    pub(super) from_fp: bool,
    pub(super) is_framed: bool,
}

impl Rule {
    /// The rule for the same frame, once something has moved the stack pointer down by `depth`.
    pub fn lowered(self, depth: u16) -> Self {
        match self {
            Self::Simple(simple) if !simple.from_fp => Self::Simple(Simple {
                cfa_offset: simple.cfa_offset.saturating_add(depth.into()),
                ..simple
            }),
            Self::General(_) if depth > 0 => Self::Unknown,
            same => same,
        }
    }
}

impl Row {
    /// A row for compiled code, which shows by its shape whether it keeps a frame pointer.
    pub fn new(
        arch: Arch,
        cfa: Cfa,
        return_address: Source,
        registers: Vec<(Register, Source)>,
    ) -> Self {
        let mut row = Self {
            cfa,
            return_address,
            registers,
            is_signal_frame: false,
            is_framed: false,
        };
        let saves_pair = matches!(
            (row.source(arch.fp()), &row.return_address),
            (Some(&Source::Saved(fp)), &Source::Saved(ra)) if fp.wrapping_add(arch.word().into()) == ra
        );
        // On x86, rbp is often pushed first only to be used for something else. On aarch64 the pair
        // means a frame.
        row.is_framed = saves_pair
            && (arch == Arch::Aarch64
                || row.cfa == Cfa::Register(arch.fp(), 2 * i64::from(arch.word())));
        row
    }

    fn source(&self, register: Register) -> Option<&Source> {
        self.registers
            .iter()
            .find(|(number, _)| *number == register)
            .map(|(_, source)| source)
    }

    pub(super) fn simplified(&self, arch: Arch, row: RowId) -> Option<Simple> {
        let slot = |source: &Source| match *source {
            Source::Saved(offset @ ..0) => i16::try_from(offset).ok(),
            _ => None,
        };
        let Cfa::Register(base, offset) = self.cfa else {
            return None;
        };
        let is_plain = |(number, source): &(_, _)| {
            *number != arch.sp() && matches!(source, Source::Saved(_) | Source::Undefined)
        };
        if self.is_signal_frame
            || (base != arch.sp() && base != arch.fp())
            || !self.registers.iter().all(is_plain)
        {
            return None;
        }
        Some(Simple {
            row,
            cfa_offset: offset.try_into().ok()?,
            return_slot: slot(&self.return_address)?,
            fp_slot: self.source(arch.fp()).map_or(Some(0), slot)?,
            from_fp: base == arch.fp(),
            is_framed: self.is_framed,
        })
    }
}
