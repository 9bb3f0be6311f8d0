//! Where threads wait and for what, measured from their context switches: the events `wait` and
//! `wall`.

mod blame;
mod busy;
mod clock;
mod collect;
mod history;
mod losses;
mod objects;
mod parts;
mod settle;
mod streams;
mod suspects;
mod threads;
mod wakers;

pub use busy::{TICK as BUSY_TICK, for_each_busy};
pub use losses::LostSwitches;
pub use streams::{WaitRow, Waited};

use super::Kind;
use crate::format::Row;
use crate::profile::SampleStream;

pub const KIND: Kind = Kind {
    start: collect::start,
    streams: &[
        WaitRow::STREAM,
        streams::OpenWait::STREAM,
        LostSwitches::STREAM,
        busy::BusyRow::STREAM,
    ],
    samples: Some(SampleStream {
        name: WaitRow::STREAM,
        read: streams::read,
    }),
    load: |profile| streams::load_open_waits(profile).and_then(|()| losses::load(profile)),
    // Whether a wait is idle is judged by the whole run.
    is_local: false,
};
