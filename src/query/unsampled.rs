//! Adds what was counted but never sampled to a selection, where its filters allow that.

use super::filters::Filters;
use super::tally::{Apart, Cost, Key};
use crate::analyses::unsampled::{Remainder, Remainders};
use crate::machine::UNKNOWN_CPU;
use crate::profile::Profile;

/// Of one event, in the runs that were chosen.
#[derive(Clone, Copy, Default)]
pub struct Unsampled {
    pub weight: u64,
    /// With what was sampled.
    pub counted: u64,
    /// Whether a run had enough of it for a row.
    pub is_large: bool,
    /// Whether the filters keep it. They don't if they ask where or when something ran.
    pub is_kept: bool,
    /// What they keep of it that has no row, and so isn't in the selection's total.
    pub without_row: u64,
}

fn of_run<'a>(profile: &'a Profile, filters: &'a Filters) -> impl Iterator<Item = &'a Remainder> {
    let all = profile.get::<Remainders>().0.iter();
    all.filter(|it| {
        filters
            .run
            .as_ref()
            .is_none_or(|run| run.contains(&it.time))
    })
}

impl Unsampled {
    /// `None` if the recording doesn't say.
    pub(super) fn of(profile: &Profile, filters: &Filters, event: u16) -> Option<Self> {
        let (mut sum, is_kept) = (None::<Self>, filters.keeps_all_work());
        for remainder in of_run(profile, filters).filter(|it| it.event == event) {
            let sum = sum.get_or_insert_default();
            sum.weight = sum.weight.saturating_add(remainder.weight);
            sum.counted = sum.counted.saturating_add(remainder.counted);
            sum.is_large |= remainder.stack.is_some();
            sum.is_kept = is_kept;
            if is_kept && remainder.stack.is_none() {
                sum.without_row = sum.without_row.saturating_add(remainder.weight);
            }
        }
        sum
    }
}

/// Each is a weight without a sample. `entries` stay in order.
pub(super) fn add_rows(
    profile: &Profile,
    filters: &Filters,
    apart: Apart,
    entries: &mut Vec<(Key, Cost)>,
) {
    for remainder in of_run(profile, filters).filter(|_| filters.keeps_all_work()) {
        let Some((thread, stack)) = remainder.thread.zip(remainder.stack) else {
            continue;
        };
        let key = Key {
            stack,
            thread,
            cpu: if apart.has_cpus() { UNKNOWN_CPU } else { 0 },
            event: remainder.event,
            cause: None,
            is_idle: false,
        };
        let cost = Cost {
            weight: remainder.weight,
            ..Cost::default()
        };
        match entries.binary_search_by_key(&key, |&(key, _)| key) {
            Ok(at) => entries[at].1 += cost,
            Err(at) => entries.insert(at, (key, cost)),
        }
    }
}
