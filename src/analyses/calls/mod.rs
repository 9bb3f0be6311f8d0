//! Counted calls: how often each call site called each function.

mod collect;
mod load;
pub mod streams;

pub use load::{Calls, Coverage};
pub use streams::Edge;

use super::Kind;

pub const KIND: Kind = Kind {
    start: collect::start,
    streams: &streams::ALL,
    samples: None,
    load: load::load,
    // A count is of all the time since the one before.
    is_local: false,
};
