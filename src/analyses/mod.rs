//! The kinds of data that a recording holds. Each owns its state, its streams and what it loads.

pub mod calls;
pub mod marks;
pub mod samples;
pub mod unsampled;
pub mod waits;

use anyhow::Result;

use crate::collect::{Analysis, Settings};
use crate::profile::{Profile, SampleStream};

pub struct Kind {
    /// `None` if this recording has no use for it.
    pub start: fn(&Settings) -> Option<Box<dyn Analysis>>,
    /// All those that it writes.
    pub streams: &'static [&'static str],
    /// The one of them whose rows are costs on stacks.
    pub samples: Option<SampleStream>,
    /// Adds to a profile what is needed without reading the streams again.
    pub load: fn(&mut Profile) -> Result<()>,
    /// Whether a stretch of time can be read without the segments around it.
    pub is_local: bool,
}

pub const KINDS: [Kind; 5] = [
    samples::KIND,
    unsampled::KIND,
    waits::KIND,
    calls::KIND,
    marks::KIND,
];

pub fn start(settings: &Settings) -> Vec<Box<dyn Analysis>> {
    KINDS
        .iter()
        .filter_map(|kind| (kind.start)(settings))
        .collect()
}
