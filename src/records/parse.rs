//! Turns a record's bytes into an [`Input`].

use perf_event_open_sys::bindings as sys;

use super::*;
use crate::cursor::Cursor;
use crate::machine::UNKNOWN_CPU;

pub const HEADER_SIZE: usize = 8;

/// The fields that start a sample, one word each, in their order there.
const FIXED_FIELDS: [u32; 9] = [
    sys::PERF_SAMPLE_IDENTIFIER,
    sys::PERF_SAMPLE_IP,
    sys::PERF_SAMPLE_TID,
    sys::PERF_SAMPLE_TIME,
    sys::PERF_SAMPLE_ADDR,
    sys::PERF_SAMPLE_ID,
    sys::PERF_SAMPLE_STREAM_ID,
    sys::PERF_SAMPLE_CPU,
    sys::PERF_SAMPLE_PERIOD,
];

/// Those that end every other record.
const TRAILER_FIELDS: [u32; 6] = [
    sys::PERF_SAMPLE_TID,
    sys::PERF_SAMPLE_TIME,
    sys::PERF_SAMPLE_ID,
    sys::PERF_SAMPLE_STREAM_ID,
    sys::PERF_SAMPLE_CPU,
    sys::PERF_SAMPLE_IDENTIFIER,
];

/// The attributes of an event that decide which fields its records have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    /// The event's position in the recording's list.
    pub event: u16,
    pub order: ByteOrder,
    /// The kernel's.
    pub arch: Arch,
    pub sample_type: u64,
    pub read_format: u64,
    pub branch_format: u64,
    pub register_mask: u64,
    /// Without `sample_id_all`, only samples say when and where they were written.
    pub lacks_trailer: bool,
    /// The weight of a sample that doesn't carry its own.
    pub period: u64,
    pub is_precise: bool,
}

/// The size of the record that starts with this header.
pub fn record_size(header: [u8; HEADER_SIZE]) -> usize {
    usize::from(u16::from_le_bytes([header[6], header[7]]))
}

fn is_sample(record: &[u8]) -> bool {
    Cursor(record).u32() == Some(sys::PERF_RECORD_SAMPLE)
}

/// The id of the event that wrote a record, for events with `PERF_SAMPLE_IDENTIFIER`.
pub fn event_id(record: &[u8]) -> Option<u64> {
    let at = if is_sample(record) {
        HEADER_SIZE
    } else {
        record.len().checked_sub(8)?
    };
    Cursor::at(record, at as u64)?.u64()
}

/// Where the time is in a record of this header, for events that sample identifier, ip, tid, time
/// and CPU.
pub fn record_time(header: [u8; HEADER_SIZE]) -> usize {
    if is_sample(&header) {
        HEADER_SIZE + 24
    } else {
        record_size(header).saturating_sub(24)
    }
}

impl Layout {
    /// `None` for a record that is malformed, or of a kind that says nothing we use.
    pub fn parse<'a>(&self, record: &'a [u8]) -> Option<Input<'a>> {
        let mut body = self.order.read(record);
        let (kind, misc, _size) = (body.u32()?, u32::from(body.u16()?), body.u16()?);
        if kind == sys::PERF_RECORD_SAMPLE {
            return self.sample(misc, body);
        }
        let size = if self.lacks_trailer {
            0
        } else {
            self.size_of(&TRAILER_FIELDS)
        };
        let (own, trailer) = body.rest().split_at(body.rest().len().checked_sub(size)?);
        let (mut body, mut stamp) = (
            self.order.read(own),
            self.stamp(&mut self.order.read(trailer))
                .unwrap_or_default(),
        );
        let record = match kind {
            sys::PERF_RECORD_MMAP | sys::PERF_RECORD_MMAP2 => {
                (stamp.pid, stamp.tid) = (body.u32()? as i32, body.u32()? as i32);
                Record::Map(Box::new(map(kind, misc, body)?))
            }
            sys::PERF_RECORD_KSYMBOL => {
                let (start, length, _kind, flags) = (
                    RuntimeAddress(body.u64()?),
                    body.u32()?,
                    body.u16()?,
                    body.u16()?,
                );
                let is_removed = u32::from(flags) & sys::PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER != 0;
                Record::KernelSymbol {
                    start,
                    length: if is_removed { 0 } else { length },
                    name: body.c_string().into(),
                }
            }
            sys::PERF_RECORD_COMM => {
                (stamp.pid, stamp.tid) = (body.u32()? as i32, body.u32()? as i32);
                Record::Name {
                    name: body.c_string().into(),
                    exec: misc & sys::PERF_RECORD_MISC_COMM_EXEC != 0,
                }
            }
            sys::PERF_RECORD_FORK | sys::PERF_RECORD_EXIT => {
                let [pid, parent_pid, tid, parent_tid] =
                    [body.u32()?, body.u32()?, body.u32()?, body.u32()?].map(|id| id as i32);
                (stamp.pid, stamp.tid) = (pid, tid);
                if kind == sys::PERF_RECORD_FORK {
                    Record::Fork {
                        parent_pid,
                        parent_tid,
                    }
                } else {
                    Record::Exit
                }
            }
            sys::PERF_RECORD_LOST => {
                let (_id, count) = (body.u64()?, body.u64()?);
                Record::LostSamples(count)
            }
            sys::PERF_RECORD_LOST_SAMPLES => Record::LostSamples(body.u64()?),
            sys::PERF_RECORD_SWITCH | sys::PERF_RECORD_SWITCH_CPU_WIDE
                if misc & sys::PERF_RECORD_MISC_SWITCH_OUT == 0 =>
            {
                Record::SwitchIn
            }
            sys::PERF_RECORD_SWITCH | sys::PERF_RECORD_SWITCH_CPU_WIDE => Record::SwitchOut {
                is_preempted: misc & sys::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT != 0,
            },
            sys::PERF_RECORD_THROTTLE => Record::Throttled,
            _ => return None,
        };
        Some(Input { stamp, record })
    }

    pub fn has(&self, field: u32) -> bool {
        self.sample_type & u64::from(field) != 0
    }

    /// Whether every record has a time.
    pub fn is_timed(&self) -> bool {
        self.has(sys::PERF_SAMPLE_TIME) && !self.lacks_trailer
    }

    pub fn time(&self, record: &[u8]) -> Option<u64> {
        self.peek(sys::PERF_SAMPLE_TIME, record)
    }

    pub fn event_id(&self, record: &[u8]) -> Option<u64> {
        self.peek(sys::PERF_SAMPLE_IDENTIFIER, record)
            .or_else(|| self.peek(sys::PERF_SAMPLE_ID, record))
    }

    /// The value of each counter in a sample with `PERF_SAMPLE_READ`, and its id if the format has
    /// one.
    pub fn readings(&self, record: &[u8]) -> Vec<(Option<u64>, u64)> {
        let mut readings = Vec::new();
        let mut body = self.order.read(
            record
                .get(HEADER_SIZE + self.size_of(&FIXED_FIELDS)..)
                .unwrap_or_default(),
        );
        self.read_counters(&mut body, |id, value| readings.push((id, value)));
        readings
    }

    fn size_of(&self, fields: &[u32]) -> usize {
        8 * fields.iter().filter(|&&field| self.has(field)).count()
    }

    /// Reads one field without parsing the others.
    fn peek(&self, field: u32, record: &[u8]) -> Option<u64> {
        let position = |fields: &[u32]| {
            fields
                .iter()
                .position(|&known| known == field && self.has(field))
        };
        let at = match self.order.read(record).u32()? {
            sys::PERF_RECORD_SAMPLE => {
                HEADER_SIZE + self.size_of(&FIXED_FIELDS[..position(&FIXED_FIELDS)?])
            }
            _ if self.lacks_trailer => return None,
            _ => record
                .len()
                .checked_sub(self.size_of(&TRAILER_FIELDS[position(&TRAILER_FIELDS)?..]))?,
        };
        self.order.read(record.get(at..)?).u64()
    }

    /// Reads a field if the event has it. The outer `None` means that the record is too short.
    fn field(&self, field: u32, body: &mut Fields<'_>) -> Option<Option<u64>> {
        if self.has(field) {
            body.u64().map(Some)
        } else {
            Some(None)
        }
    }

    fn pair(&self, field: u32, body: &mut Fields<'_>) -> Option<Option<(u32, u32)>> {
        if self.has(field) {
            body.u32().zip(body.u32()).map(Some)
        } else {
            Some(None)
        }
    }

    fn task_and_time(&self, body: &mut Fields<'_>) -> Option<Stamp> {
        let (pid, tid) = self
            .pair(sys::PERF_SAMPLE_TID, body)?
            .unwrap_or((u32::MAX, u32::MAX));
        let time = self.field(sys::PERF_SAMPLE_TIME, body)?.unwrap_or(0);
        Some(Stamp {
            time,
            pid: pid as i32,
            tid: tid as i32,
            cpu: UNKNOWN_CPU,
        })
    }

    fn cpu(&self, body: &mut Fields<'_>) -> Option<u32> {
        body.take(self.size_of(&[sys::PERF_SAMPLE_ID, sys::PERF_SAMPLE_STREAM_ID]) as u64)?;
        Some(
            self.pair(sys::PERF_SAMPLE_CPU, body)?
                .map_or(UNKNOWN_CPU, |(cpu, _)| cpu),
        )
    }

    fn stamp(&self, trailer: &mut Fields<'_>) -> Option<Stamp> {
        let stamp = self.task_and_time(trailer)?;
        Some(Stamp {
            cpu: self.cpu(trailer)?,
            ..stamp
        })
    }

    /// A group has its size and times first, and then the members. A single counter has its value
    /// before the times.
    fn read_counters(
        &self,
        body: &mut Fields<'_>,
        mut visit: impl FnMut(Option<u64>, u64),
    ) -> Option<()> {
        let size = |parts: u32| 8 * u64::from((self.read_format & u64::from(parts)).count_ones());
        let (first, is_group) = (body.u64()?, size(sys::PERF_FORMAT_GROUP) > 0);
        body.take(size(
            sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING,
        ))?;
        for _ in 0..if is_group { first } else { 1 } {
            let value = if is_group { body.u64()? } else { first };
            visit(
                self.order.read(body.take(size(sys::PERF_FORMAT_ID))?).u64(),
                value,
            );
            body.take(size(sys::PERF_FORMAT_LOST))?;
        }
        Some(())
    }

    fn sample<'a>(&self, misc: u32, mut body: Fields<'a>) -> Option<Input<'a>> {
        let body = &mut body;
        self.field(sys::PERF_SAMPLE_IDENTIFIER, body)?;
        let ip = RuntimeAddress(self.field(sys::PERF_SAMPLE_IP, body)?.unwrap_or(0));
        let mut stamp = self.task_and_time(body)?;
        self.field(sys::PERF_SAMPLE_ADDR, body)?;
        stamp.cpu = self.cpu(body)?;
        let mut sample = Sample {
            event: self.event,
            period: self
                .field(sys::PERF_SAMPLE_PERIOD, body)?
                .unwrap_or(self.period),
            ip,
            in_kernel: misc & sys::PERF_RECORD_MISC_CPUMODE_MASK == sys::PERF_RECORD_MISC_KERNEL,
            // Arm's driver accepts any precision, and has none.
            is_precise: self.is_precise && self.arch != Arch::Aarch64,
            register_mask: self.register_mask,
            arch: self.arch,
            ..Sample::default()
        };
        if self.has(sys::PERF_SAMPLE_READ) {
            self.read_counters(body, |_, _| {})?;
        }
        if let Some(length) = self.field(sys::PERF_SAMPLE_CALLCHAIN, body)? {
            sample.chain = words(body, length)?;
        }
        if self.has(sys::PERF_SAMPLE_RAW) {
            let size = body.u32()?;
            body.take(size.into())?;
        }
        if let Some(count) = self.field(sys::PERF_SAMPLE_BRANCH_STACK, body)? {
            let has = |part: u32| u64::from(self.branch_format & u64::from(part) != 0);
            words(body, has(sys::PERF_SAMPLE_BRANCH_HW_INDEX))?;
            words(
                body,
                count.checked_mul(3 + has(sys::PERF_SAMPLE_BRANCH_COUNTERS))?,
            )?;
        }
        if let Some(abi @ 1..) = self.field(sys::PERF_SAMPLE_REGS_USER, body)? {
            sample.registers = words(body, self.register_mask.count_ones().into())?;
            if abi == u64::from(sys::PERF_SAMPLE_REGS_ABI_32) {
                sample.arch = self.arch.in_32_bit_mode();
            }
        }
        if let Some(reserved @ 1..) = self.field(sys::PERF_SAMPLE_STACK_USER, body)? {
            let (bytes, filled) = (body.take(reserved)?, body.u64()?);
            sample.stack = Cursor(bytes).take(filled)?;
            sample.stack_is_full = filled == reserved;
        }
        Some(Input {
            stamp,
            record: Record::Sample(sample),
        })
    }
}

fn words<'a>(body: &mut Fields<'a>, count: u64) -> Option<Words<'a>> {
    Some(Words(body.take(count.checked_mul(8)?)?.as_chunks().0))
}

fn map(kind: u32, misc: u32, mut body: Fields<'_>) -> Option<Map> {
    let (start, length, offset) = (
        RuntimeAddress(body.u64()?),
        body.u64()?,
        FileOffset(body.u64()?),
    );
    let identity = if kind == sys::PERF_RECORD_MMAP {
        FileIdentity::Unknown
    } else if misc & sys::PERF_RECORD_MISC_MMAP_BUILD_ID != 0 {
        let (length, id) = (body.take(4)?[0], body.take(20)?);
        id.get(..length.into())
            .filter(|id| !id.is_empty())
            .map_or(FileIdentity::Unknown, |id| FileIdentity::BuildId(id.into()))
    } else {
        FileIdentity::Inode {
            device: (body.u32()?, body.u32()?),
            inode: body.u64()?,
            generation: body.u64()?,
        }
    };
    let _protection_and_flags = body.take(if kind == sys::PERF_RECORD_MMAP { 0 } else { 8 })?;
    Some(Map {
        start,
        length,
        offset,
        path: body.c_string().into(),
        identity,
        head: None,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LAYOUT: Layout = Layout {
        order: ByteOrder::Little,
        arch: Arch::HOST,
        read_format: 0,
        branch_format: 0,
        lacks_trailer: false,
        event: 1,
        sample_type: (sys::PERF_SAMPLE_IDENTIFIER
            | sys::PERF_SAMPLE_IP
            | sys::PERF_SAMPLE_TID
            | sys::PERF_SAMPLE_TIME
            | sys::PERF_SAMPLE_CPU
            | sys::PERF_SAMPLE_CALLCHAIN
            | sys::PERF_SAMPLE_REGS_USER
            | sys::PERF_SAMPLE_STACK_USER) as u64,
        register_mask: 0b11,
        period: 1000,
        is_precise: false,
    };

    fn record(kind: u32, misc: u32, body: &[u64]) -> Vec<u8> {
        let header = u64::from(kind) | u64::from(misc) << 32 | (8 + 8 * body.len() as u64) << 48;
        [header]
            .iter()
            .chain(body)
            .flat_map(|word| word.to_le_bytes())
            .collect()
    }

    #[test]
    fn a_sample_keeps_only_the_filled_stack_and_splits_its_chain() {
        let (kernel, user) = (sys::PERF_CONTEXT_KERNEL, sys::PERF_CONTEXT_USER);
        let body = [
            77,
            0xf0,
            5 | 6 << 32,
            900,
            3,
            5,
            kernel,
            0xf0,
            0xf1,
            user,
            0x10,
            2,
            11,
            12,
            16,
            0xaa,
            0xbb,
            8,
        ];
        let bytes = record(sys::PERF_RECORD_SAMPLE, sys::PERF_RECORD_MISC_KERNEL, &body);
        let Some(Input {
            stamp,
            record: Record::Sample(sample),
        }) = LAYOUT.parse(&bytes)
        else {
            panic!()
        };
        assert_eq!(
            stamp,
            Stamp {
                time: 900,
                pid: 5,
                tid: 6,
                cpu: 3
            }
        );
        assert_eq!(
            (sample.period, sample.in_kernel, sample.stack_is_full),
            (1000, true, false)
        );
        assert_eq!(
            sample.kernel_chain().iter().collect::<Vec<_>>(),
            [0xf0, 0xf1]
        );
        assert_eq!(sample.user_chain().iter().collect::<Vec<_>>(), [0x10]);
        assert_eq!(sample.stack, 0xaa_u64.to_le_bytes());
        assert_eq!(event_id(&bytes), Some(77));
        assert_eq!(
            Cursor(&bytes[record_time(bytes[..8].try_into().unwrap())..]).u64(),
            Some(900)
        );
    }

    #[test]
    fn a_fork_is_stamped_with_the_child() {
        let bytes = record(
            sys::PERF_RECORD_FORK,
            0,
            &[9 | 5 << 32, 9 | 6 << 32, 900, 5 | 6 << 32, 901, 1, 77],
        );
        let input = LAYOUT.parse(&bytes).unwrap();
        assert_eq!(
            input.stamp,
            Stamp {
                time: 901,
                pid: 9,
                tid: 9,
                cpu: 1
            }
        );
        assert_eq!(
            input.record,
            Record::Fork {
                parent_pid: 5,
                parent_tid: 6
            }
        );
        assert_eq!(
            Cursor(&bytes[record_time(bytes[..8].try_into().unwrap())..]).u64(),
            Some(901)
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn what_is_parsed_lies_within_the_record(
            kind in 0..16_u32,
            misc: u16,
            body in prop::collection::vec(prop_oneof![0..24_u64, any::<u64>()], 0..40),
        ) {
            let bytes = record(kind, misc.into(), &body);
            if let Some(Input {
                record: Record::Sample(sample),
                ..
            }) = LAYOUT.parse(&bytes)
            {
                prop_assert!(sample.stack.len() + 8 * sample.chain.0.len() < bytes.len());
            }
        }
    }
}
