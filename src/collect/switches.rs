//! The part of the collector that drives the threads' clocks, for `--wall`.

use super::clock::{Activity, ThreadClock};
use super::collector::Collector;
use super::wall::{self, Books, Wall};
use crate::arch::Arch;
use crate::machine::UNKNOWN_CPU;
use crate::profile::{Placeholder, StackId, WaitKind};
use crate::records::{Blocked, Record, Sample, Stamp, Words};

/// How far the records can lag behind the time at which their batch was sent, in nanoseconds.
const LAG: u64 = 100_000_000;

impl Collector {
    /// Does nothing unless waits are being recorded, and the thread is wanted.
    fn with_clock(&mut self, stamp: Stamp, act: impl FnOnce(&mut Wall, &mut ThreadClock, &mut Books<'_>)) {
        let Some(wall) = self.wall.as_mut().filter(|wall| wall.on_since.is_some()) else { return };
        let (process, tree) = self.tasks.process(stamp.pid);
        if process.is_wanted(&self.settings.processes) {
            let (id, thread) = process.sampled_thread(stamp, &mut self.output);
            thread.cpu = if stamp.cpu == UNKNOWN_CPU { thread.cpu } else { stamp.cpu };
            act(
                wall,
                &mut thread.clock,
                &mut Books { thread: id, cpu: thread.cpu, tree, modules: &mut self.modules, output: &mut self.output },
            );
        }
    }

    fn with_every_clock(
        &mut self,
        only: Option<i32>,
        time: u64,
        act: impl Fn(&mut Wall, &mut ThreadClock, &mut Books<'_>),
    ) {
        if self.wall.is_some() {
            for (pid, tid) in self.tasks.living(only) {
                self.with_clock(Stamp { time, pid, tid, cpu: UNKNOWN_CPU }, &act);
            }
        }
    }

    /// Closes the books of the threads that `record` is about to end.
    pub(super) fn before(&mut self, stamp: Stamp, record: &Record<'_>) {
        let close = |wall: &mut Wall, clock: &mut ThreadClock, books: &mut Books<'_>| {
            clock.enter(None, stamp.time);
            wall.write_blocked(clock, u64::MAX, books);
            wall.write_runnable(clock, books);
        };
        match record {
            Record::Exit => self.with_clock(stamp, close),
            Record::Name { exec: true, .. } => self.with_every_clock(Some(stamp.pid), stamp.time, close),
            Record::Sampling(false) => self.with_every_clock(None, stamp.time, close),
            _ => {}
        }
    }

    pub(super) fn after(&mut self, stamp: Stamp, record: &Record<'_>) {
        let Some(wall) = &mut self.wall else { return };
        let activity = match record {
            &Record::Sampling(is_on) => return wall.on_since = is_on.then_some(stamp.time),
            Record::Blocked(blocked) => return self.blocked(stamp, blocked),
            Record::SwitchIn | Record::Name { exec: true, .. } => Activity::Running,
            Record::Fork { .. } | Record::SwitchOut { is_preempted: true } => Activity::Preempted,
            Record::SwitchOut { is_preempted: false } => Activity::Blocked(None),
            _ => return,
        };
        self.with_clock(stamp, |wall, clock, books| {
            if let Record::SwitchOut { .. } = record {
                clock.is_running(stamp.time, wall.on_since.unwrap_or(stamp.time));
            }
            clock.enter(Some(activity), stamp.time);
            wall.write_blocked(clock, stamp.time, books);
        });
    }

    /// The thread was sampled on a CPU.
    pub(super) fn sampled(&mut self, stamp: Stamp, stack: StackId) {
        self.with_clock(stamp, |wall, clock, books| {
            clock.is_running(stamp.time, wall.on_since.unwrap_or(stamp.time));
            clock.catch_up(stamp.time);
            clock.last_stack = Some(stack);
            wall.write_runnable(clock, books);
        });
    }

    fn blocked(&mut self, stamp: Stamp, blocked: &Blocked) {
        let (stack, (kind, object)) = match blocked {
            Blocked::Forbidden => (None, (WaitKind::Other, None)),
            Blocked::At { sp, pc, stack, awaited } => {
                // In the order of perf's bits, the stack pointer comes before the program counter everywhere.
                let is_given = |bit: &u32| {
                    [Some(Arch::HOST.sp()), Some(Arch::HOST.pc())].contains(&Arch::HOST.register_from_perf(*bit))
                };
                let (register_mask, values) =
                    ((0..64).filter(is_given).map(|bit| 1 << bit).sum(), [sp.0, pc.0].map(u64::to_le_bytes));
                let arch = if (sp.0 | pc.0) >> 32 == 0 { Arch::HOST.in_32_bit_mode() } else { Arch::HOST };
                let sample =
                    Sample { ip: *pc, registers: Words(&values), register_mask, arch, stack, ..Sample::default() };
                let Some((_, stack)) = self.stack_of(stamp, &sample) else { return };
                (Some(stack), wall::describe(awaited, &self.tasks.process(stamp.pid).0.space, &mut self.modules))
            }
        };
        self.with_clock(stamp, |wall, clock, books| {
            let stack = stack.unwrap_or_else(|| books.placeholder(Placeholder::Forbidden));
            clock.found(stack, wall.cause(kind, object, books.output));
        });
    }

    pub(super) fn flush_waits(&mut self, now: u64) {
        self.with_every_clock(None, now, |wall, clock, books| {
            clock.catch_up_if_found(now.saturating_sub(LAG));
            wall.write_blocked(clock, now, books);
            wall.write_unsampled(clock, books);
        });
    }
}
