//! Plain settings in, the sums that they keep out. Every view, export and page starts from a
//! [`Selection`].

mod busy;
mod chains;
mod counts;
mod filters;
mod functions;
mod idle;
mod manners;
mod marked;
mod mismatches;
mod ownership;
mod quality;
mod sample_filter;
mod selection;
mod stacks;
mod steps;
mod tally;
mod time_range;
mod unsampled;
mod waiters;
mod waiting;

pub use filters::{Filters, Inline};
pub use functions::{function_labels, matching};
pub use manners::{Manner, Manners};
pub use marked::Marked;
pub use mismatches::{nearest, unmatched};
pub use ownership::{is_installed, is_runtime, is_system_source};
pub use quality::ModuleSamples;
pub use selection::Selection;
pub use stacks::Stack;
pub use steps::Item;
pub use tally::{Apart, Cost, Key};
pub use time_range::TimeRange;
pub use unsampled::Unsampled;
pub use waiters::{Waiter, Waiters};
