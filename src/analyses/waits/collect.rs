//! Drives each thread's clock with its switches, its samples and what it was found blocked in.

use rustc_hash::FxHashMap;

use super::clock::{Activity, Part, Place, ThreadClock};
use super::losses::LostSwitches;
use super::parts::PartWriter;
use crate::arch::Arch;
use crate::collect::{Analysis, Context, Sampled, Segment, Settings};
use crate::machine::UNKNOWN_CPU;
use crate::profile::{Cause, Engine, Event, Placeholder, StackId, WaitKind};
use crate::records::{Awaited, Blocked, Input, MOST_LAG, MarkKind, Record, Sample, Stamp, Words};
use crate::sampler::SwitchLoss;

pub fn start(settings: &Settings) -> Option<Box<dyn Analysis>> {
    let wall = Event::find_measured(&settings.run.events, Event::WALL)?;
    Some(Box::new(Waits {
        wall,
        is_on: false,
        gaps: 0,
        changed_at: 0,
        threads: FxHashMap::default(),
    }))
}

struct Waits {
    /// The index of the event `wall`.
    wall: u16,
    is_on: bool,
    /// How many gaps in the switches are open. The rings and the queue can each have one.
    gaps: u32,
    /// When either of those last changed.
    changed_at: u64,
    /// By pid and tid.
    threads: FxHashMap<(i32, i32), Thread>,
}

#[derive(Default)]
struct Thread {
    clock: ThreadClock,
    /// Where it last ran.
    cpu: u32,
    /// The wait that the segment has as open.
    open: Option<Part>,
}

impl Waits {
    /// Since when every switch has been seen, if they are being seen.
    fn on_since(&self) -> Option<u64> {
        (self.is_on && self.gaps == 0).then_some(self.changed_at)
    }

    /// From here on, each thread's state is unknown until it is seen again.
    fn start_over(&mut self, time: u64, context: &mut Context) {
        self.with_every_thread(time, context, |thread, writer| stop(thread, time, writer));
        if self.is_on && self.gaps > 0 {
            let gap = time.saturating_sub(self.changed_at);
            context.segment.push(LostSwitches { count: 0, gap });
        }
        self.changed_at = self.changed_at.max(time);
    }

    fn lost(&mut self, loss: SwitchLoss, time: u64, context: &mut Context) {
        let gaps = match loss {
            SwitchLoss::Count(0) => return,
            SwitchLoss::Count(count) => {
                return context.segment.push(LostSwitches { count, gap: 0 });
            }
            SwitchLoss::GapOpens => self.gaps + 1,
            SwitchLoss::GapCloses => self.gaps.saturating_sub(1),
        };
        self.start_over(time, context);
        self.gaps = gaps;
    }

    /// Does nothing unless switches are being seen, and the thread is wanted.
    fn with_thread(
        &mut self,
        stamp: Stamp,
        context: &mut Context,
        act: impl FnOnce(&mut Thread, &mut PartWriter<'_>),
    ) {
        if self.on_since().is_none() || context.tasks.has_exited(stamp.pid, stamp.tid) {
            return;
        }
        let Some(id) = context.thread(stamp) else {
            return;
        };
        let thread = self.threads.entry((stamp.pid, stamp.tid)).or_default();
        if stamp.cpu != UNKNOWN_CPU {
            thread.cpu = stamp.cpu;
        }
        let mut writer = PartWriter {
            thread: id,
            cpu: thread.cpu,
            wall: self.wall,
            context,
        };
        act(thread, &mut writer);
        if thread
            .open
            .take_if(|open| thread.clock.present_wait() != Some(*open))
            .is_some()
        {
            writer.write_blocked(&mut thread.clock, u64::MAX);
            writer.write_over();
        }
    }

    fn with_every_thread(
        &mut self,
        time: u64,
        context: &mut Context,
        act: impl Fn(&mut Thread, &mut PartWriter<'_>),
    ) {
        for (pid, tid) in context.tasks.living() {
            self.with_thread(
                Stamp {
                    time,
                    pid,
                    tid,
                    cpu: UNKNOWN_CPU,
                },
                context,
                &act,
            );
        }
    }

    fn enter(
        &mut self,
        activity: Activity,
        stamp: Stamp,
        was_running: bool,
        context: &mut Context,
    ) {
        let on_since = self.on_since().unwrap_or(stamp.time);
        self.with_thread(stamp, context, |Thread { clock, .. }, writer| {
            if was_running {
                clock.is_running(stamp.time, on_since);
            }
            clock.enter(Some(activity), stamp.time);
            writer.write_blocked(clock, stamp.time);
        });
    }

    fn blocked(&mut self, stamp: Stamp, blocked: &Blocked, context: &mut Context) {
        let (stack, cause) = match blocked {
            Blocked::Forbidden => (None, Cause::default()),
            Blocked::At {
                sp,
                pc,
                stack,
                awaited,
            } => {
                let Some(stack) = unwind(stamp, [sp.0, pc.0], stack, context) else {
                    return;
                };
                (Some(stack), cause_of(awaited, stamp.pid, context))
            }
        };
        self.with_thread(stamp, context, |thread, PartWriter { context, .. }| {
            let stack = stack.unwrap_or_else(|| context.placeholder(None, Placeholder::Forbidden));
            thread.clock.found(Place {
                stack,
                cause: context.segment.cause(cause),
            });
        });
    }
}

/// The thread has ended, or sampling has.
fn stop(thread: &mut Thread, time: u64, writer: &mut PartWriter<'_>) {
    thread.clock.enter(None, time);
    writer.write_blocked(&mut thread.clock, u64::MAX);
    writer.write_runnable(&mut thread.clock);
}

impl Analysis for Waits {
    fn accept(&mut self, &Input { stamp, ref record }: &Input<'_>, context: &mut Context) {
        match record {
            &Record::Sampling(is_on) => {
                self.start_over(stamp.time, context);
                self.is_on = is_on;
            }
            Record::Data(_) => {
                if let Some(loss) = SwitchLoss::of(record) {
                    self.lost(loss, stamp.time, context);
                }
            }
            Record::Blocked(blocked) => self.blocked(stamp, blocked, context),
            Record::SwitchIn | Record::Name { exec: true, .. } => {
                self.enter(Activity::Running, stamp, false, context)
            }
            Record::Fork { .. } => self.enter(Activity::Preempted, stamp, false, context),
            Record::SwitchOut { is_preempted: true } => {
                self.enter(Activity::Preempted, stamp, true, context)
            }
            Record::SwitchOut {
                is_preempted: false,
            } => self.enter(Activity::Blocked(None), stamp, true, context),
            Record::Marker(marker) if marker.kind != MarkKind::Nothing => {
                self.threads
                    .entry((stamp.pid, stamp.tid))
                    .and_modify(|thread| thread.clock.seal(stamp.time));
            }
            _ => {}
        }
    }

    fn sampled(
        &mut self,
        &Sampled {
            stamp,
            stack,
            event,
            ..
        }: &Sampled,
        context: &mut Context,
    ) {
        let Some(on_since) = self.on_since().filter(|_| event == 0) else {
            return;
        };
        let is_rough = context.settings.run.engine == Engine::Timer;
        self.with_thread(stamp, context, |Thread { clock, .. }, writer| {
            clock.sampled(stamp.time, on_since, is_rough);
            clock.last_stack = Some(stack);
            writer.write_runnable(clock);
        });
    }

    fn thread_ends(&mut self, stamp: Stamp, context: &mut Context) {
        self.with_thread(stamp, context, |thread, writer| {
            stop(thread, stamp.time, writer)
        });
        self.threads.remove(&(stamp.pid, stamp.tid));
    }

    fn flush(&mut self, now: u64, context: &mut Context) {
        self.with_every_thread(now, context, |thread, writer| {
            writer.write_blocked(&mut thread.clock, now);
            writer.write_unsampled(&mut thread.clock);
            let lasting = thread
                .clock
                .present_wait()
                .filter(|part| part.start <= now.saturating_sub(MOST_LAG));
            if let (
                None,
                Some(
                    part @ Part {
                        activity: Activity::Blocked(Some(place)),
                        ..
                    },
                ),
            ) = (thread.open, lasting)
            {
                writer.write_open(part, place);
                thread.open = Some(part);
            }
        });
    }

    fn close_segment(&mut self, now: u64, context: &mut Context) {
        self.with_every_thread(now, context, |thread, writer| {
            if thread.clock.present_wait().is_some() {
                thread.clock.catch_up(now.saturating_sub(MOST_LAG));
            }
            writer.write_blocked(&mut thread.clock, u64::MAX);
            if thread.open.take().is_some() {
                writer.write_over();
            }
        });
    }

    fn open_segment(&mut self, previous: &Segment, context: &mut Context) {
        self.threads
            .retain(|&(pid, tid), _| context.tasks.has_thread(pid, tid));
        for (&(pid, _), Thread { clock, .. }) in &mut self.threads {
            clock.last_stack = clock
                .last_stack
                .and_then(|stack| context.carry(previous, pid, stack));
            clock.carry_places(|Place { stack, cause }| {
                let stack = context.carry(previous, pid, stack)?;
                Some(Place {
                    stack,
                    cause: context.segment.cause(previous.cause_of(cause).clone()),
                })
            });
        }
    }
}

/// A blocked thread shows only its stack pointer and its program counter.
fn unwind(
    stamp: Stamp,
    [sp, pc]: [u64; 2],
    stack: &[u8],
    context: &mut Context,
) -> Option<StackId> {
    // In the order of perf's bits, the stack pointer comes before the program counter everywhere.
    let is_given = |bit: &u32| {
        [Some(Arch::HOST.sp()), Some(Arch::HOST.pc())]
            .contains(&Arch::HOST.register_from_perf(*bit))
    };
    let sample = Sample {
        ip: crate::address::RuntimeAddress(pc),
        registers: Words(&[sp, pc].map(u64::to_le_bytes)),
        register_mask: (0..64).filter(is_given).map(|bit| 1 << bit).sum(),
        arch: if (sp | pc) >> 32 == 0 {
            Arch::HOST.in_32_bit_mode()
        } else {
            Arch::HOST
        },
        stack,
        ..Sample::default()
    };
    context.stack_of(stamp, &sample).map(|(_, stack)| stack)
}

fn cause_of(awaited: &Awaited, pid: i32, context: &mut Context) -> Cause {
    let (kind, object) = match awaited {
        Awaited::Time => (WaitKind::Sleep, None),
        Awaited::Io(file) => (WaitKind::Io, file.clone()),
        &Awaited::Futex(address) => (
            WaitKind::Lock,
            context
                .variable(pid, address)
                .or_else(|| Some(format!("{:#x}", address.0).into())),
        ),
        Awaited::Lock(file) => (WaitKind::Lock, file.clone()),
        Awaited::Child(pid) => (WaitKind::Child, pid.map(|pid| format!("pid {pid}").into())),
        Awaited::Other(what) => (WaitKind::Other, what.clone()),
    };
    Cause { kind, object }
}
