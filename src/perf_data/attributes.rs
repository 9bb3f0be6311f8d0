//! What perf asked of the kernel for one event: the parts of `perf_event_attr` that decide how its
//! records read.

use perf_event_open_sys::bindings as sys;

use crate::records::{ByteOrder, Layout};
use crate::text::Text;

/// The size of the first version, which didn't state it.
const FIRST_SIZE: u32 = 64;

/// Positions in the structure's field of flags.
#[derive(Clone, Copy)]
pub enum Flag {
    Inherit = 1,
    Frequency = 10,
    PreciseLow = 15,
    PreciseHigh = 16,
    StampsAll = 18,
    MarksExec = 24,
    UsesClock = 25,
}

#[derive(Clone, Debug, Default)]
pub struct Attributes {
    pub kind: u32,
    pub config: u64,
    /// Its `period` is a frequency if the flags say so.
    pub layout: Layout,
    /// One for each counter that was opened.
    pub ids: Vec<u64>,
    /// As perf spells it.
    pub name: Option<Text>,
    flags: [u8; 8],
}

impl Attributes {
    /// Also gives the bytes after the structure, whose own size counts: fields that it lacks are
    /// zero.
    pub fn parse(bytes: &[u8], order: ByteOrder) -> Option<(Self, &[u8])> {
        let mut fields = order.read(bytes);
        let (kind, size) = (fields.u32()?, fields.u32()?);
        let (own, rest) = bytes.split_at_checked(size.max(FIRST_SIZE) as usize)?;
        let word = |offset: usize| {
            own.get(offset..)
                .and_then(|rest| order.read(rest).u64())
                .unwrap_or(0)
        };
        // A big-endian compiler fills each byte of a bit field from the top.
        let flags: [u8; 8] = *own.get(40..)?.first_chunk()?;
        let flags = if order == ByteOrder::Big {
            flags.map(u8::reverse_bits)
        } else {
            flags
        };
        let layout = Layout {
            order,
            period: word(16),
            sample_type: word(24),
            read_format: word(32),
            branch_format: word(72),
            register_mask: word(80),
            ..Layout::default()
        };
        let mut attributes = Self {
            kind,
            config: word(8),
            layout,
            flags,
            ..Self::default()
        };
        attributes.layout.lacks_trailer = !attributes.has(Flag::StampsAll);
        // Every kind of event accepts a precision, and only those of a PMU have one.
        let is_of_pmu = ![
            sys::PERF_TYPE_SOFTWARE,
            sys::PERF_TYPE_TRACEPOINT,
            sys::PERF_TYPE_BREAKPOINT,
        ]
        .contains(&kind);
        attributes.layout.is_precise =
            is_of_pmu && (attributes.has(Flag::PreciseLow) || attributes.has(Flag::PreciseHigh));
        Some((attributes, rest))
    }

    pub fn has(&self, flag: Flag) -> bool {
        u64::from_le_bytes(self.flags) >> flag as u32 & 1 == 1
    }

    /// An event that only carries the records of tasks and mappings.
    pub fn is_dummy(&self) -> bool {
        (self.kind, self.config) == (sys::PERF_TYPE_SOFTWARE, sys::PERF_COUNT_SW_DUMMY.into())
    }
}

pub fn ids(bytes: &[u8], order: ByteOrder) -> Vec<u64> {
    let mut fields = order.read(bytes);
    std::iter::from_fn(|| fields.u64()).collect()
}
