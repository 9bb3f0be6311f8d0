//! The part of the collector that gives each marker its thread.

use super::collector::Collector;
use crate::records::{MarkKind, Marker, Stamp};

/// The measurements of a marker's cost that are kept from one chunk.
const MOST_COSTS: usize = 256;

impl Collector {
    /// A program can write any pid and any time, and shares its memory with forks that we may not be following.
    pub(super) fn mark(&mut self, stamp: Stamp, marker: Marker) {
        let Some(process) = self.tasks.with_thread(stamp) else { return };
        if !process.is_wanted(&self.settings.processes) || self.output.is_full() || stamp.time < self.settings.origin.0
        {
            return;
        }
        let (id, thread) = process.sampled_thread(stamp, &mut self.output);
        let last = thread.last_mark.replace((marker.kind, stamp.time));
        if marker.kind != MarkKind::Nothing {
            thread.clock.seal(stamp.time);
            self.output.mark(stamp.time - self.settings.origin.0, id, marker);
        } else if let (Some((MarkKind::Nothing, before)), ..MOST_COSTS) = (last, self.output.marks.costs.len()) {
            self.output.marks.costs.push(stamp.time.saturating_sub(before).try_into().unwrap_or(u32::MAX));
        }
    }

    /// Ends what a thread leaves open.
    pub(super) fn end_marks(&mut self, stamp: Stamp) {
        if self.tasks.with_thread(stamp).is_some_and(|process| process.has_marked(stamp.tid)) {
            self.mark(stamp, Marker::total_gap());
        }
    }
}
