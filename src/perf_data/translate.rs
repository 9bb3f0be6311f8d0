//! Turns perf's records into the inputs that live recording would have yielded.

use perf_event_open_sys::bindings as sys;
use rustc_hash::FxHashMap;

use super::attributes::{Attributes, Flag};
use super::features::Features;
use super::queue::Waiting;
use super::skipped::Skipped;
use crate::address::RuntimeAddress;
use crate::records::{ByteOrder, FileIdentity, Input, Record, Sample, Words};

#[derive(Clone, Copy, Default)]
pub struct Lost {
    /// By the rings.
    pub reported: u64,
    /// By the counters at the end, which includes those.
    pub counted: u64,
}

#[derive(Default)]
pub struct Translator {
    pub attributes: Vec<Attributes>,
    /// Which of those each id belongs to.
    pub ids: FxHashMap<u64, u32>,
    pub features: Features,
    pub skipped: Skipped,
    /// The last value read of each counter, and where it counts each thread apart, of each thread.
    readings: FxHashMap<(u64, i32), u64>,
    pub lost: Lost,
    chain: Vec<[u8; 8]>,
}

impl Translator {
    pub fn translate(
        &mut self,
        Waiting {
            time,
            attributes,
            record: raw,
        }: &Waiting,
        accept: &mut impl FnMut(Input<'_>),
    ) {
        let attributes = &self.attributes[*attributes as usize];
        let Some(Input { mut stamp, record }) = attributes.layout.parse(raw.bytes()) else {
            return self.skipped.malformed += 1;
        };
        // What perf found in `/proc` when it started has no time.
        let is_synthetic = stamp.time == 0 && attributes.layout.is_timed();
        stamp.time = *time;
        let misc = u32::from(raw.misc);
        let mode = misc & sys::PERF_RECORD_MISC_CPUMODE_MASK;
        let is_host = mode <= sys::PERF_RECORD_MISC_USER;
        let record = match record {
            Record::Sample(mut sample) => {
                if attributes.layout.order == ByteOrder::Big {
                    self.chain.clear();
                    self.chain.extend(sample.chain.iter().map(u64::to_be_bytes));
                    sample.chain = Words(&self.chain);
                }
                if !sample.registers.is_empty()
                    && self.features.arch(sample.register_mask).is_none()
                {
                    self.skipped.foreign_stacks += 1;
                    (sample.registers, sample.stack) = (Words(&[]), &[]);
                }
                if !is_host {
                    sample = Sample {
                        event: sample.event,
                        period: sample.period,
                        ip: RuntimeAddress(0),
                        ..Sample::default()
                    };
                }
                if !attributes.layout.has(sys::PERF_SAMPLE_READ) {
                    let is_weighed = attributes.layout.has(sys::PERF_SAMPLE_PERIOD)
                        || !attributes.has(Flag::Frequency);
                    let period = if is_weighed { sample.period } else { 1 };
                    return accept(Input {
                        stamp,
                        record: Record::Sample(Sample { period, ..sample }),
                    });
                }
                // One sample stands for every member of its group, each weighed by how far its
                // counter has moved.
                let thread = if attributes.has(Flag::Inherit) {
                    stamp.tid
                } else {
                    0
                };
                for (id, value) in attributes.layout.readings(raw.bytes()) {
                    let member = id.map_or(Some(attributes), |id| {
                        Some(&self.attributes[*self.ids.get(&id)? as usize])
                    });
                    let Some(member) = member else {
                        self.skipped.of_unknown_events += 1;
                        continue;
                    };
                    let before = self
                        .readings
                        .insert((id.unwrap_or(0), thread), value)
                        .unwrap_or(0);
                    if let period @ 1.. = value.checked_sub(before).unwrap_or(value) {
                        accept(Input {
                            stamp,
                            record: Record::Sample(Sample {
                                event: member.layout.event,
                                period,
                                ..sample
                            }),
                        });
                    }
                }
                return;
            }
            Record::Map(_) if !is_host || misc & sys::PERF_RECORD_MISC_MMAP_DATA != 0 => return,
            Record::Map(mut map) => {
                let is_kernel = mode == sys::PERF_RECORD_MISC_KERNEL;
                let is_core = is_kernel && map.path.bytes().starts_with(b"[kernel.kallsyms]");
                let listed = self.features.build_id(&if is_core {
                    "[kernel.kallsyms]".into()
                } else {
                    map.path.clone()
                });
                if let Some(id) =
                    listed.filter(|_| !matches!(map.identity, FileIdentity::BuildId(_)))
                {
                    map.identity = FileIdentity::BuildId(id.to_vec());
                }
                if is_kernel {
                    Record::KernelMap(map)
                } else {
                    Record::Map(map)
                }
            }
            // The mappings that follow are the process's own, and it may have had some already.
            Record::Fork { .. } if is_synthetic || misc & sys::PERF_RECORD_MISC_FORK_EXEC != 0 => {
                return;
            }
            Record::Name { name, exec: false }
                if stamp.pid == stamp.tid
                    && (is_synthetic
                        || !self.attributes.iter().any(|one| one.has(Flag::MarksExec))) =>
            {
                Record::Program(name)
            }
            Record::LostSamples(count)
                if raw.kind == sys::PERF_RECORD_LOST_SAMPLES && is_synthetic =>
            {
                return self.lost.counted = self.lost.counted.saturating_add(count);
            }
            Record::LostSamples(count) => {
                self.lost.reported = self.lost.reported.saturating_add(count);
                Record::LostSamples(count)
            }
            other => other,
        };
        accept(Input { stamp, record });
    }
}

/// Whether [`Translator::translate`] has a use for the kernel's records of this kind.
pub fn is_used(kind: u32) -> bool {
    use sys::*;
    matches!(
        kind,
        PERF_RECORD_SAMPLE
            | PERF_RECORD_MMAP
            | PERF_RECORD_MMAP2
            | PERF_RECORD_COMM
            | PERF_RECORD_FORK
            | PERF_RECORD_EXIT
            | PERF_RECORD_LOST
            | PERF_RECORD_LOST_SAMPLES
            | PERF_RECORD_THROTTLE
            | PERF_RECORD_KSYMBOL
    )
}
