//! Turns an event's weights into CPU time, for the tools that only know a CPU profile by that.

use crate::profile::{Event, Rate, Unit};
use crate::query::Selection;

/// An event that ticks steadily while a thread runs.
#[derive(Clone, Copy)]
pub struct CpuClock {
    pub event: u16,
    /// For each unit of its weight.
    nanoseconds: f64,
}

fn counts_cycles(event: &Event) -> bool {
    event
        .name
        .split([':', '#'])
        .next()
        .is_some_and(|name| ["cycles", "ref-cycles", "bus-cycles"].contains(&name))
}

impl CpuClock {
    /// `None` for any other event, and for cycles whose length nothing tells.
    pub fn of(selection: &Selection<'_>, index: u16) -> Option<Self> {
        let (profile, event) = (
            selection.profile,
            &selection.profile.events[usize::from(index)],
        );
        let nanoseconds = match (event.unit, event.rate) {
            (_, Rate::Measured) => None,
            (Unit::Nanoseconds, _) => Some(1.0),
            (Unit::Count, _) if !counts_cycles(event) => None,
            (Unit::Count, rate) => {
                // A counter of one mode stands still in the other, and a CPU's while that is idle.
                let is_steady = !event.name.contains(':')
                    && profile.recordings.iter().all(|recording| {
                        recording.run.follows_tasks && !recording.run.kernel_refused
                    });
                let counts = profile
                    .recordings
                    .iter()
                    .filter_map(|recording| recording.count_of(index));
                let (time, cycles) = counts.fold((0.0, 0.0), |sum, count| {
                    (sum.0 + count.running as f64, sum.1 + count.value as f64)
                });
                let counted = (cycles > 0.0).then(|| time / cycles);
                // The kernel sets the period to what the event counts in that much running time.
                let by_frequency = match (rate, profile.usual_period(index)) {
                    (Rate::Hertz(frequency @ 1..), period @ 1..) => {
                        Some(1e9 / frequency as f64 / period as f64)
                    }
                    _ => None,
                };
                counted.filter(|_| is_steady).or(by_frequency).or(counted)
            }
        };
        Some(Self {
            event: index,
            nanoseconds: nanoseconds?,
        })
    }

    /// The chosen event if it will do, and otherwise the first that will.
    pub fn best(selection: &Selection<'_>) -> Option<Self> {
        [selection.event]
            .into_iter()
            .chain(0..selection.profile.events.len() as u16)
            .find_map(|index| Self::of(selection, index))
    }

    pub fn time(self, weight: u64) -> u64 {
        (weight as f64 * self.nanoseconds).round() as u64
    }
}
