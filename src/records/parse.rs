//! Turns a record's bytes into an [`Input`].

use perf_event_open_sys::bindings as sys;

use super::{FileIdentity, Input, Map, Record, Sample, Stamp, Words};
use crate::address::{FileOffset, RuntimeAddress};
use crate::cursor::Cursor;

pub const HEADER_SIZE: usize = 8;

/// The attributes of an event that decide which fields its records have.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    /// The event's position in the recording's list.
    pub event: u16,
    pub sample_type: u64,
    pub register_mask: u64,
    /// The weight of a sample that doesn't carry its own.
    pub period: u64,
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
    let at = if is_sample(record) { HEADER_SIZE } else { record.len().checked_sub(8)? };
    Cursor::at(record, at as u64)?.u64()
}

/// Where the time is in a record of this header, for events that sample identifier, ip, tid, time and CPU.
pub fn record_time(header: [u8; HEADER_SIZE]) -> usize {
    if is_sample(&header) { HEADER_SIZE + 24 } else { record_size(header).saturating_sub(24) }
}

impl Layout {
    /// `None` for a record that is malformed, or of a kind that says nothing we use.
    pub fn parse<'a>(&self, record: &'a [u8]) -> Option<Input<'a>> {
        let mut body = Cursor(record);
        let (kind, misc, _size) = (body.u32()?, u32::from(body.u16()?), body.u16()?);
        if kind == sys::PERF_RECORD_SAMPLE {
            return self.sample(misc, body);
        }
        let mut stamp = self.trailer(&mut body)?;
        let record = match kind {
            sys::PERF_RECORD_MMAP2 => {
                (stamp.pid, stamp.tid) = (body.u32()? as i32, body.u32()? as i32);
                Record::Map(Box::new(map(misc, body)?))
            }
            sys::PERF_RECORD_COMM => {
                (stamp.pid, stamp.tid) = (body.u32()? as i32, body.u32()? as i32);
                Record::Name { name: body.c_string().into(), exec: misc & sys::PERF_RECORD_MISC_COMM_EXEC != 0 }
            }
            sys::PERF_RECORD_FORK | sys::PERF_RECORD_EXIT => {
                let [pid, parent_pid, tid, parent_tid] =
                    [body.u32()?, body.u32()?, body.u32()?, body.u32()?].map(|id| id as i32);
                (stamp.pid, stamp.tid) = (pid, tid);
                if kind == sys::PERF_RECORD_FORK { Record::Fork { parent_pid, parent_tid } } else { Record::Exit }
            }
            sys::PERF_RECORD_LOST => {
                let (_id, count) = (body.u64()?, body.u64()?);
                Record::LostSamples(count)
            }
            sys::PERF_RECORD_LOST_SAMPLES => Record::LostSamples(body.u64()?),
            sys::PERF_RECORD_SWITCH if misc & sys::PERF_RECORD_MISC_SWITCH_OUT == 0 => Record::SwitchIn,
            sys::PERF_RECORD_SWITCH => {
                Record::SwitchOut { is_preempted: misc & sys::PERF_RECORD_MISC_SWITCH_OUT_PREEMPT != 0 }
            }
            sys::PERF_RECORD_THROTTLE => Record::Throttled,
            _ => return None,
        };
        Some(Input { stamp, record })
    }

    fn has(&self, field: u32) -> bool {
        self.sample_type & u64::from(field) != 0
    }

    /// Reads a field if the event has it. The outer `None` means that the record is too short.
    fn field(&self, field: u32, body: &mut Cursor<'_>) -> Option<Option<u64>> {
        if self.has(field) { body.u64().map(Some) } else { Some(None) }
    }

    fn task_and_time(&self, body: &mut Cursor<'_>) -> Option<Stamp> {
        let task = self.field(sys::PERF_SAMPLE_TID, body)?.unwrap_or(u64::MAX);
        let time = self.field(sys::PERF_SAMPLE_TIME, body)?.unwrap_or(0);
        Some(Stamp { time, pid: task as i32, tid: (task >> 32) as i32, cpu: 0 })
    }

    /// Takes the `sample_id` off the end of a record that isn't a sample.
    fn trailer(&self, body: &mut Cursor<'_>) -> Option<Stamp> {
        let fields = sys::PERF_SAMPLE_TID | sys::PERF_SAMPLE_TIME | sys::PERF_SAMPLE_CPU | sys::PERF_SAMPLE_IDENTIFIER;
        let size = 8 * (self.sample_type & u64::from(fields)).count_ones() as usize;
        let mut trailer = Cursor(body.0.split_off(body.0.len().checked_sub(size)?..)?);
        let stamp = self.task_and_time(&mut trailer)?;
        Some(Stamp { cpu: self.field(sys::PERF_SAMPLE_CPU, &mut trailer)?.unwrap_or(0) as u32, ..stamp })
    }

    fn sample<'a>(&self, misc: u32, mut body: Cursor<'a>) -> Option<Input<'a>> {
        let body = &mut body;
        self.field(sys::PERF_SAMPLE_IDENTIFIER, body)?;
        let ip = RuntimeAddress(self.field(sys::PERF_SAMPLE_IP, body)?.unwrap_or(0));
        let mut stamp = self.task_and_time(body)?;
        stamp.cpu = self.field(sys::PERF_SAMPLE_CPU, body)?.unwrap_or(0) as u32;
        let mut sample = Sample {
            event: self.event,
            period: self.field(sys::PERF_SAMPLE_PERIOD, body)?.unwrap_or(self.period),
            ip,
            in_kernel: misc & sys::PERF_RECORD_MISC_CPUMODE_MASK == sys::PERF_RECORD_MISC_KERNEL,
            register_mask: self.register_mask,
            ..Sample::default()
        };
        if let Some(length) = self.field(sys::PERF_SAMPLE_CALLCHAIN, body)? {
            sample.chain = words(body, length)?;
        }
        if let Some(abi @ 1..) = self.field(sys::PERF_SAMPLE_REGS_USER, body)? {
            sample.is_32_bit = abi == u64::from(sys::PERF_SAMPLE_REGS_ABI_32);
            sample.registers = words(body, self.register_mask.count_ones().into())?;
        }
        if let Some(reserved @ 1..) = self.field(sys::PERF_SAMPLE_STACK_USER, body)? {
            let (bytes, filled) = (body.take(reserved)?, body.u64()?);
            sample.stack = Cursor(bytes).take(filled)?;
            sample.stack_is_full = filled == reserved;
        }
        Some(Input { stamp, record: Record::Sample(sample) })
    }
}

fn words<'a>(body: &mut Cursor<'a>, count: u64) -> Option<Words<'a>> {
    Some(Words(body.take(count.checked_mul(8)?)?.as_chunks().0))
}

fn map(misc: u32, mut body: Cursor<'_>) -> Option<Map> {
    let (start, length, offset) = (RuntimeAddress(body.u64()?), body.u64()?, FileOffset(body.u64()?));
    let identity = if misc & sys::PERF_RECORD_MISC_MMAP_BUILD_ID != 0 {
        let ([length, ..], id) = (body.array::<4>()?, body.array::<20>()?);
        id.get(..length.into())
            .filter(|id| !id.is_empty())
            .map_or(FileIdentity::Unknown, |id| FileIdentity::BuildId(id.into()))
    } else {
        FileIdentity::Inode { device: (body.u32()?, body.u32()?), inode: body.u64()?, generation: body.u64()? }
    };
    let (_protection, _flags) = (body.u32()?, body.u32()?);
    Some(Map { start, length, offset, path: body.c_string().into(), identity })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LAYOUT: Layout = Layout {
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
    };

    fn record(kind: u32, misc: u32, body: &[u64]) -> Vec<u8> {
        let header = u64::from(kind) | u64::from(misc) << 32 | (8 + 8 * body.len() as u64) << 48;
        [header].iter().chain(body).flat_map(|word| word.to_le_bytes()).collect()
    }

    #[test]
    fn a_sample_keeps_only_the_filled_stack_and_splits_its_chain() {
        let (kernel, user) = (sys::PERF_CONTEXT_KERNEL, sys::PERF_CONTEXT_USER);
        let body = [77, 0xf0, 5 | 6 << 32, 900, 3, 5, kernel, 0xf0, 0xf1, user, 0x10, 2, 11, 12, 16, 0xaa, 0xbb, 8];
        let bytes = record(sys::PERF_RECORD_SAMPLE, sys::PERF_RECORD_MISC_KERNEL, &body);
        let Some(Input { stamp, record: Record::Sample(sample) }) = LAYOUT.parse(&bytes) else { panic!() };
        assert_eq!(stamp, Stamp { time: 900, pid: 5, tid: 6, cpu: 3 });
        assert_eq!((sample.period, sample.in_kernel, sample.stack_is_full), (1000, true, false));
        assert_eq!(sample.kernel_chain().iter().collect::<Vec<_>>(), [0xf0, 0xf1]);
        assert_eq!(sample.user_chain().iter().collect::<Vec<_>>(), [0x10]);
        assert_eq!(sample.stack, 0xaa_u64.to_le_bytes());
        assert_eq!(event_id(&bytes), Some(77));
        assert_eq!(Cursor(&bytes[record_time(bytes[..8].try_into().unwrap())..]).u64(), Some(900));
    }

    #[test]
    fn a_fork_is_stamped_with_the_child() {
        let bytes = record(sys::PERF_RECORD_FORK, 0, &[9 | 5 << 32, 9 | 6 << 32, 900, 5 | 6 << 32, 901, 1, 77]);
        let input = LAYOUT.parse(&bytes).unwrap();
        assert_eq!(input.stamp, Stamp { time: 901, pid: 9, tid: 9, cpu: 1 });
        assert_eq!(input.record, Record::Fork { parent_pid: 5, parent_tid: 6 });
        assert_eq!(Cursor(&bytes[record_time(bytes[..8].try_into().unwrap())..]).u64(), Some(901));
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
            if let Some(Input { record: Record::Sample(sample), .. }) = LAYOUT.parse(&bytes) {
                prop_assert!(sample.stack.len() + 8 * sample.chain.0.len() < bytes.len());
            }
        }
    }
}
