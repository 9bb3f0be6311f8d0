//! Inputs copied out of the kernel's rings, on their way to another thread.

use super::{Blocked, Input, Record, Sample, Words};

/// Reusable storage: the variable parts of all samples share one allocation.
#[derive(Default)]
pub struct Batch {
    /// Each input without its borrowed parts, and their lengths in `bytes`.
    inputs: Vec<(Input<'static>, [usize; 3])>,
    bytes: Vec<u8>,
    /// The size of the stacks and texts that inputs own.
    owned: usize,
}

impl Batch {
    /// Growing would mean a system call, and so perhaps waiting for a lock that another thread
    /// holds.
    pub fn with_capacity(size: usize) -> Self {
        Self {
            inputs: Vec::with_capacity(size / size_of::<(Input<'_>, [usize; 3])>()),
            bytes: Vec::with_capacity(size),
            owned: 0,
        }
    }

    pub fn push(&mut self, Input { stamp, record }: Input<'_>) {
        let mut lengths = [0; 3];
        let record = match record {
            Record::Sample(sample) => {
                lengths = [
                    sample.chain.0.as_flattened(),
                    sample.registers.0.as_flattened(),
                    sample.stack,
                ]
                .map(|part| {
                    self.bytes.extend_from_slice(part);
                    part.len()
                });
                Record::Sample(sample.with_parts([&[], &[], &[]]))
            }
            Record::Map(map) => Record::Map(map),
            Record::Name { name, exec } => Record::Name { name, exec },
            Record::Fork {
                parent_pid,
                parent_tid,
            } => Record::Fork {
                parent_pid,
                parent_tid,
            },
            Record::Program(name) => Record::Program(name),
            Record::Command { arguments, parent } => {
                self.owned += arguments.bytes().len();
                Record::Command { arguments, parent }
            }
            Record::KernelMap(map) => Record::KernelMap(map),
            Record::KernelSymbol {
                start,
                length,
                name,
            } => Record::KernelSymbol {
                start,
                length,
                name,
            },
            Record::Exit => Record::Exit,
            Record::Seen => Record::Seen,
            Record::Caveat(text) => Record::Caveat(text),
            Record::Stackless {
                event,
                period,
                reason,
            } => Record::Stackless {
                event,
                period,
                reason,
            },
            Record::LostSamples(count) => Record::LostSamples(count),
            Record::LostTaskRecords(count) => Record::LostTaskRecords(count),
            Record::Throttled => Record::Throttled,
            Record::SwitchIn => Record::SwitchIn,
            Record::SwitchOut { is_preempted } => Record::SwitchOut { is_preempted },
            Record::Blocked(blocked) => {
                self.owned += if let Blocked::At { stack, .. } = &*blocked {
                    stack.len()
                } else {
                    0
                };
                Record::Blocked(blocked)
            }
            Record::Clue(clue) => Record::Clue(clue),
            Record::Sampling(is_on) => Record::Sampling(is_on),
            Record::Marker(marker) => {
                self.owned += marker
                    .texts
                    .iter()
                    .map(|text| text.bytes().len())
                    .sum::<usize>();
                Record::Marker(marker)
            }
            Record::LostMarkers(count) => Record::LostMarkers(count),
            Record::MarkerProblem(text) => Record::MarkerProblem(text),
            Record::Data(data) => Record::Data(data),
        };
        self.inputs.push((Input { stamp, record }, lengths));
    }

    pub fn iter(&self) -> impl Iterator<Item = Input<'_>> {
        let mut rest = self.bytes.as_slice();
        self.inputs
            .iter()
            .map(move |(Input { stamp, record }, lengths)| {
                let parts = lengths.map(|length| rest.split_off(..length).unwrap_or_default());
                let record = if let Record::Sample(sample) = record {
                    Record::Sample(sample.with_parts(parts))
                } else {
                    record.clone()
                };
                Input {
                    stamp: *stamp,
                    record,
                }
            })
    }

    /// Hands over every input in order, and leaves the batch empty.
    pub fn drain(&mut self, accept: impl FnMut(Input<'_>)) {
        self.iter().for_each(accept);
        self.inputs.clear();
        self.bytes.clear();
        self.owned = 0;
    }

    /// The memory in use.
    pub fn size(&self) -> usize {
        self.bytes.len() + self.owned + size_of_val(self.inputs.as_slice())
    }
}

impl Sample<'_> {
    fn with_parts<'b>(&self, [chain, registers, stack]: [&'b [u8]; 3]) -> Sample<'b> {
        let &Sample {
            event,
            period,
            ip,
            in_kernel,
            is_precise,
            register_mask,
            arch,
            stack_is_full,
            ..
        } = self;
        let (chain, registers) = (Words(chain.as_chunks().0), Words(registers.as_chunks().0));
        Sample {
            event,
            period,
            ip,
            in_kernel,
            is_precise,
            chain,
            registers,
            register_mask,
            arch,
            stack,
            stack_is_full,
        }
    }
}
