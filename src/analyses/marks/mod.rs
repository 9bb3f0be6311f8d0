//! What a program says of itself: the markers of its spans, requests and points.

mod collect;
mod load;
pub mod streams;
mod trace;

pub use load::MarkFacts;
pub use trace::{Span, Trace};

use super::Kind;

pub const KIND: Kind = Kind {
    start: collect::start,
    streams: &streams::ALL,
    samples: None,
    load: load::load,
    // A span can begin in one segment and end in another.
    is_local: false,
};
