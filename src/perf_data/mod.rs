//! Yields the inputs of a recording that Linux perf made, in time order.
//!
//! The layouts are those of `tools/perf/Documentation/perf.data-file-format.txt` in the kernel's
//! tree.

mod attributes;
mod blocks;
mod events;
mod features;
mod header;
mod queue;
mod reader;
mod skipped;
mod stream;
#[cfg(test)]
pub mod tests;
mod translate;

pub use features::{ClockPair, Features};
pub use header::{Source, is_perf_data, is_pipe_mode};
pub use reader::{Description, Reader};

/// The kinds of record that perf itself writes. The kernel's come before the first.
mod kind {
    pub const ATTRIBUTES: u32 = 64;
    pub const EVENT_TYPE: u32 = 65;
    pub const TRACING_DATA: u32 = 66;
    pub const BUILD_ID: u32 = 67;
    pub const FINISHED_ROUND: u32 = 68;
    pub const AUX_TRACE: u32 = 71;
    pub const EVENT_UPDATE: u32 = 78;
    pub const FEATURE: u32 = 80;
    pub const COMPRESSED: u32 = 81;
    pub const COMPRESSED_ALIGNED: u32 = 83;
    /// No version of perf has come near this, so a record of such a kind is garbage.
    pub const IMPLAUSIBLE: u32 = 1 << 10;
}
