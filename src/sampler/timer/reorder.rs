//! Holds inputs until none that is older can come. Much is only found out a tick after it happened.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::snapshot::Snapshot;
use crate::records::{Input, Record, Stamp};
use crate::sampler::source::Accept;

/// At this size the inputs want fetching, and at the second samples are dropped.
const WAKE_AT_BYTES: usize = 1 << 20;
const LARGEST: usize = 128 << 20;

enum Content {
    Record(Record<'static>),
    Sample {
        snapshot: Arc<Snapshot>,
        weight: u64,
    },
}

pub struct Entry {
    stamp: Stamp,
    content: Content,
}

#[derive(Default)]
pub struct ReorderQueue {
    /// By time, and then in order of arrival.
    entries: BTreeMap<(u64, u64), Entry>,
    arrivals: u64,
    bytes: usize,
    /// The time of the first mapping that is waiting. Its file should be opened before it is
    /// deleted.
    first_mapping: Option<u64>,
    /// What is older than this can go.
    pub horizon: u64,
}

impl ReorderQueue {
    fn insert(&mut self, stamp: Stamp, content: Content) {
        self.arrivals += 1;
        self.entries
            .insert((stamp.time, self.arrivals), Entry { stamp, content });
    }

    pub fn push(&mut self, stamp: Stamp, record: Record<'static>) {
        if let Record::Map(_) = record {
            self.first_mapping.get_or_insert(stamp.time);
        }
        self.insert(stamp, Content::Record(record));
    }

    pub fn push_sample(&mut self, stamp: Stamp, snapshot: &Arc<Snapshot>, weight: u64) {
        if self.bytes > LARGEST {
            return self.push(stamp, Record::LostSamples(1));
        }
        self.bytes += snapshot.size();
        self.insert(
            stamp,
            Content::Sample {
                snapshot: snapshot.clone(),
                weight,
            },
        );
    }

    pub fn is_urgent(&self) -> bool {
        self.bytes > WAKE_AT_BYTES || self.first_mapping.is_some_and(|time| time < self.horizon)
    }

    pub fn take_before(&mut self, time: u64) -> Vec<Entry> {
        let later = self.entries.split_off(&(time, 0));
        let ready = std::mem::replace(&mut self.entries, later);
        (self.bytes, self.first_mapping) = (0, None);
        for Entry { stamp, content } in self.entries.values() {
            match content {
                Content::Sample { snapshot, .. } => self.bytes += snapshot.size(),
                Content::Record(Record::Map(_)) => _ = self.first_mapping.get_or_insert(stamp.time),
                Content::Record(_) => {}
            }
        }
        ready.into_values().collect()
    }
}

impl Entry {
    /// A sample is one of each event. `counts_kernel` says for each whether system calls are part
    /// of it.
    pub fn deliver(self, counts_kernel: &[bool], accept: Accept<'_>) {
        let (stamp, events) = (self.stamp, (0..).zip(counts_kernel));
        match self.content {
            Content::Sample { snapshot, weight } => {
                for (event, _) in
                    events.filter(|&(_, &counts_kernel)| counts_kernel || !snapshot.is_in_call)
                {
                    accept(Input {
                        stamp,
                        record: Record::Sample(snapshot.as_sample(event, weight)),
                    });
                }
            }
            Content::Record(Record::Stackless { period, reason, .. }) => {
                events.for_each(|(event, _)| {
                    accept(Input {
                        stamp,
                        record: Record::Stackless {
                            event,
                            period,
                            reason,
                        },
                    })
                });
            }
            Content::Record(record) => accept(Input { stamp, record }),
        }
    }
}
