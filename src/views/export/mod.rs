//! Writes a profile in the formats of other tools.

mod cpu_time;
mod firefox;
mod folded;
mod pprof;
mod speedscope;

pub use firefox::firefox;
pub use folded::folded;
pub use pprof::pprof;
pub use speedscope::speedscope;

use super::Selection;
use crate::profile::{Sample, ThreadId};

/// The chosen event's samples in time order, for each thread that has any. The costliest thread comes first.
fn by_thread(selection: &Selection<'_>) -> std::io::Result<Vec<(ThreadId, Vec<Sample>)>> {
    let mut threads: Vec<_> =
        (0..selection.profile.threads.len()).map(|index| (ThreadId::new(index), Vec::new())).collect();
    let keep = |sample: &Sample| {
        if sample.event == selection.event {
            threads[sample.thread.index()].1.push(*sample);
        }
    };
    selection.for_each_sample(keep).map_err(std::io::Error::other)?;
    threads.retain(|(_, samples)| !samples.is_empty());
    threads.iter_mut().for_each(|(_, samples)| samples.sort_by_key(|sample| sample.time));
    threads.sort_by_cached_key(|(_, samples)| {
        std::cmp::Reverse(samples.iter().map(|it| u128::from(it.weight)).sum::<u128>())
    });
    Ok(threads)
}
