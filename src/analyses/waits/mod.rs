//! Where threads wait and for what, measured from their context switches: the events `wait` and
//! `wall`.

mod clock;
mod collect;
mod losses;
mod parts;
mod streams;

pub use losses::LostSwitches;
pub use streams::WaitRow;

use super::Kind;
use crate::format::Row;
use crate::profile::SampleStream;

pub const KIND: Kind = Kind {
    start: collect::start,
    streams: &[
        WaitRow::STREAM,
        streams::OpenWait::STREAM,
        LostSwitches::STREAM,
    ],
    samples: Some(SampleStream {
        name: WaitRow::STREAM,
        read: streams::read,
    }),
    load: |profile| streams::load_open_waits(profile).and_then(|()| losses::load(profile)),
    // Whether a thread sat idle is judged by the whole run.
    is_local: false,
};
