//! Keeps count of what an import leaves out, and puts it in words.

use std::collections::BTreeMap;

use perf_event_open_sys::bindings as sys;

use super::attributes::Attributes;
use super::kind;
use crate::units::counted;

#[derive(Default)]
pub struct Skipped {
    /// By kind.
    records: BTreeMap<u32, u64>,
    pub malformed: u64,
    pub of_unknown_events: u64,
    /// Samples whose registers belong to a machine that we can't unwind.
    pub foreign_stacks: u64,
}

impl Skipped {
    pub fn record(&mut self, kind: u32) {
        *self.records.entry(kind).or_default() += 1;
    }

    /// Each item completes "left out: ...".
    pub fn describe(&self, attributes: &[Attributes]) -> Vec<String> {
        let mut by_topic = BTreeMap::<_, u64>::new();
        for (topic, count) in self
            .records
            .iter()
            .filter_map(|(&kind, count)| Some((topic(kind)?, count)))
        {
            *by_topic.entry(topic).or_default() += count;
        }
        let mut items: Vec<_> = by_topic
            .into_iter()
            .map(|(topic, count)| format!("{} of {topic}", counted(count, "record")))
            .collect();
        let counts = [
            (self.malformed, "malformed record", ""),
            (self.of_unknown_events, "sample", " of undeclared events"),
            (
                self.foreign_stacks,
                "stack",
                " of an architecture that sampler can't unwind",
            ),
        ];
        items.extend(
            counts
                .iter()
                .filter(|(count, ..)| *count > 0)
                .map(|(count, noun, rest)| counted(*count, noun) + rest),
        );
        let fields = [
            (sys::PERF_SAMPLE_BRANCH_STACK, "the samples' branch stacks"),
            (sys::PERF_SAMPLE_RAW, "the samples' raw data"),
            (
                sys::PERF_SAMPLE_WEIGHT | sys::PERF_SAMPLE_WEIGHT_STRUCT,
                "the samples' latencies",
            ),
        ];
        let is_used = |field| attributes.iter().any(|one| one.layout.has(field));
        items.extend(
            fields
                .iter()
                .filter(|(field, _)| is_used(*field))
                .map(|(_, text)| (*text).to_owned()),
        );
        items
    }
}

/// `None` for perf's bookkeeping, which says nothing about the program.
fn topic(kind: u32) -> Option<String> {
    const DEFERRED_CHAIN: u32 = 22;
    let topic = match kind {
        sys::PERF_RECORD_SWITCH | sys::PERF_RECORD_SWITCH_CPU_WIDE => "context switches",
        sys::PERF_RECORD_AUX | kind::AUX_TRACE => "hardware traces",
        sys::PERF_RECORD_READ | 76 => "counter readings",
        DEFERRED_CHAIN => "deferred user stacks",
        ..DEFERRED_CHAIN | kind::ATTRIBUTES..=84 => return None,
        unknown => return Some(format!("the unknown type {unknown}")),
    };
    Some(topic.to_owned())
}
