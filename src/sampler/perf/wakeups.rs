//! The scheduler's own word on who wakes whom, for a user who may trace the kernel.

use perf_event_open_sys::bindings::{self as sys, perf_event_attr};

use super::counters::Abilities;
use crate::cursor::Cursor;
use crate::records::{Clue, Input, Record, Stamp, WakeContext};
use crate::sampler::event::Tracepoints;
use crate::sampler::proc;
use crate::sampler::refusal::Facts;

/// Unlike `sched_wakeup`, it fires on the CPU of the thread that does the waking.
const TRACEPOINT: &str = "sched:sched_waking";

/// Of the byte `common_flags`.
const FLAGS_AT: usize = 2;
const IN_INTERRUPT: u8 = 0x08 | 0x40;
const IN_SOFT_INTERRUPT: u8 = 0x10;

#[derive(Clone, Copy)]
pub struct Wakeups {
    pub attributes: perf_event_attr,
    tid_at: usize,
}

impl Wakeups {
    /// The tracepoint knows tasks only by their ids in the first pid namespace.
    pub fn find(abilities: Abilities) -> Option<Self> {
        let facts = Facts::gather();
        let may_read_fields = facts.is_privileged() || facts.paranoid? < 0;
        (abilities.kernel && may_read_fields && !proc::is_in_pid_namespace()).then_some(())?;
        let tracepoints = Tracepoints::of_this_machine().ok()?;
        let mut attributes = abilities.switches();
        attributes.set_context_switch(0);
        attributes.set_exclude_kernel(0);
        (attributes.type_, attributes.config) =
            (sys::PERF_TYPE_TRACEPOINT, tracepoints.id(TRACEPOINT).ok()?);
        attributes.sample_type |= u64::from(sys::PERF_SAMPLE_RAW);
        attributes.__bindgen_anon_1.sample_period = 1;
        Some(Self {
            attributes,
            tid_at: tracepoints.offset(TRACEPOINT, "pid")?,
        })
    }

    /// `None` for any record but a sample.
    pub fn parse(&self, bytes: &[u8]) -> Option<Input<'static>> {
        let mut fields = Cursor(bytes);
        (fields.u32()? == sys::PERF_RECORD_SAMPLE).then_some(())?;
        // The rest of the header, the id and the address.
        fields.take(20)?;
        let stamp = Stamp {
            pid: fields.u32()? as i32,
            tid: fields.u32()? as i32,
            time: fields.u64()?,
            cpu: fields.u32()?,
        };
        let raw = fields.0.get(8..)?;
        let context = match *raw.get(FLAGS_AT)? {
            flags if flags & IN_INTERRUPT != 0 => WakeContext::Interrupt,
            flags if flags & IN_SOFT_INTERRUPT != 0 => WakeContext::SoftInterrupt,
            _ => WakeContext::Task,
        };
        let tid = Cursor(raw.get(self.tid_at..)?).u32()? as i32;
        Some(Input {
            stamp,
            record: Record::Clue(Clue::Wakes { tid, context }),
        })
    }
}
