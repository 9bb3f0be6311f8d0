//! Drives each thread's clock with its switches, its samples and what it was found blocked in.

use std::collections::VecDeque;

use super::busy::BusyRun;
use super::clock::{Activity, Ended, Part, Place};
use super::history::{Culprit, DEPTH, History, PastWait, Wake};
use super::losses::LostSwitches;
use super::objects::{self, Object};
use super::parts::PartWriter;
use super::settle::{LEAST_THROTTLE, Settler};
use super::threads::{Thread, Threads};
use super::wakers::{Circle, Wakers};
use crate::arch::Arch;
use crate::collect::{Analysis, Context, Sampled, Segment, Settings};
use crate::machine::UNKNOWN_CPU;
use crate::profile::{Cause, Engine, Event, Placeholder, StackId};
use crate::records::{Blocked, Clue, Input, MOST_LAG, MarkKind, Record, Sample, Stamp, Words};
use crate::sampler::{Endpoints, Quotas, SwitchLoss};

/// A wait is settled this many nanoseconds after its end. By then its thread's time in the run
/// queue has been read, and its culprit's last sample has come.
const HOLD: u64 = 25_000_000;

/// A thread can be woken this long before it has left its CPU.
const LEAVING: u64 = 20_000;

pub fn start(settings: &Settings) -> Option<Box<dyn Analysis>> {
    let wall = Event::find_measured(&settings.run.events, Event::WALL)?;
    Some(Box::new(Waits {
        wall,
        us: std::process::id() as i32,
        ..Waits::default()
    }))
}

#[derive(Default)]
struct Waits {
    /// The index of the event `wall`.
    wall: u16,
    us: i32,
    is_on: bool,
    /// How many gaps in the switches are open. The rings and the queue can each have one.
    gaps: u32,
    /// When either of those last changed.
    changed_at: u64,
    /// The time of the latest switch, and up to when the grid has been told that all were seen.
    latest: u64,
    watched_until: u64,
    threads: Threads,
    /// Those that have lately been on a CPU, and when that was last checked.
    active: Vec<i32>,
    pruned_at: u64,
    /// The end and the thread of each wait that has yet to be settled, in order.
    unsettled: VecDeque<(u64, i32)>,
    endpoints: Endpoints,
    quotas: Quotas,
}

impl Waits {
    /// Since when every switch has been seen, if they are being seen.
    fn on_since(&self) -> Option<u64> {
        (self.is_on && self.gaps == 0).then_some(self.changed_at)
    }

    fn note_watched(&mut self, time: u64, context: &mut Context) {
        if let Some(since) = self.on_since() {
            let mut run = BusyRun::default();
            run.add(
                None,
                since.max(self.watched_until)..time,
                &mut context.segment,
            );
            run.write(&mut context.segment);
            self.watched_until = self.watched_until.max(time);
        }
    }

    /// From here on, each thread's state is unknown until it is seen again.
    fn start_over(&mut self, time: u64, context: &mut Context) {
        for stamp in every_thread(time, context) {
            self.enter(None, stamp, context);
        }
        self.note_watched(time, context);
        self.write_all(context);
        for tid in Vec::from_iter(self.threads.keys().copied()) {
            self.write(tid, context, |thread, writer| {
                writer.write_runnable(&mut thread.clock);
                thread.history.interrupt();
            });
        }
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

    /// `None` unless switches are being seen, and the thread is wanted.
    fn thread(&mut self, stamp: Stamp, context: &mut Context) -> Option<&mut Thread> {
        // On a whole machine, the recorder's own switches aren't followed.
        let is_ours = !context.settings.run.follows_tasks && stamp.pid == self.us;
        if self.on_since().is_none()
            || is_ours
            || stamp.pid <= 0
            || context.tasks.has_exited(stamp.pid, stamp.tid)
        {
            return None;
        }
        let id = context.thread(stamp)?;
        let thread = self.threads.entry(stamp.tid).or_default();
        if thread.id != Some(id) {
            (thread.pid, thread.id, thread.has_exited) = (stamp.pid, Some(id), false);
            thread.ppid = context.tasks.parent_of(stamp.pid);
            thread.is_kernels =
                !context.settings.run.follows_tasks && context.tasks.is_kernels(stamp.pid);
        }
        if stamp.cpu != UNKNOWN_CPU {
            thread.cpu = stamp.cpu;
        }
        Some(thread)
    }

    fn write(
        &mut self,
        tid: i32,
        context: &mut Context,
        act: impl FnOnce(&mut Thread, &mut PartWriter<'_>),
    ) {
        if let Some(thread) = self.threads.get_mut(&tid)
            && let Some(id) = thread.id
        {
            let (cpu, wall) = (thread.cpu, self.wall);
            act(
                thread,
                &mut PartWriter {
                    thread: id,
                    cpu,
                    wall,
                    context,
                },
            );
        }
    }

    /// `None` is a state that isn't known.
    fn enter(&mut self, activity: Option<Activity>, stamp: Stamp, context: &mut Context) {
        let Stamp { pid, tid, time, .. } = stamp;
        let Some(present) = self
            .thread(stamp, context)
            .map(|thread| thread.clock.present())
        else {
            return;
        };
        let is_throttled = present.is_some_and(|(activity, since)| {
            activity == Activity::Preempted
                && time >= since + LEAST_THROTTLE
                && self.quotas.explains(pid, since..time)
        });
        if activity.is_some_and(|next| next != Activity::Running) {
            self.quotas.watch(pid, time);
        }
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        if is_throttled {
            thread.clock.is_throttled();
        }
        let ended = thread.clock.enter(activity, time);
        if [activity, present.map(|(it, _)| it)].contains(&Some(Activity::Running))
            && thread.active_at.replace(time).is_none()
        {
            self.active.push(tid);
        }
        if let Some(Ended { part, .. }) = ended {
            match part.activity {
                Activity::Running => thread.history.add_run(part.began..time.max(part.began)),
                Activity::Preempted | Activity::Throttled => {
                    thread.history.preempted += part.longest
                }
                Activity::Blocked(_) | Activity::BlockedLike(_) => {}
            }
        }
        self.account(tid, ended, activity.is_some(), context);
        if present.is_some_and(|(it, _)| it.is_blocked()) {
            self.threads
                .entry(tid)
                .and_modify(|thread| thread.holders.clear());
        }
        self.latest = self.latest.max(time);
        self.settle_until(self.latest.saturating_sub(HOLD), context);
    }

    /// Takes what a thread's clock gave back.
    fn account(&mut self, tid: i32, ended: Option<Ended>, was_woken: bool, context: &mut Context) {
        let (Some(thread), Some(ended @ Ended { part, .. })) = (self.threads.get_mut(&tid), ended)
        else {
            return;
        };
        if !part.activity.is_blocked() {
            return thread.busy[0].add(thread.id, part.start..part.end(), &mut context.segment);
        }
        let wake = thread
            .wake
            .take()
            .filter(|wake| was_woken && wake.time + LEAVING >= part.began);
        let delay = wake.map_or(0, |wake| {
            part.end().saturating_sub(wake.time).min(part.duration)
        });
        thread.history.add_wait(PastWait {
            ended,
            was_woken,
            wake,
            delay,
            delay_bounds: delay..if wake.is_some() { delay } else { part.duration },
            culprits: thread.holders.clone(),
        });
        self.unsettled.push_back((part.end(), tid));
    }

    /// The thread is on a CPU. If we hadn't seen it get there, it has run since switches are seen.
    fn is_running(&mut self, stamp: Stamp, context: &mut Context) {
        let since = self.on_since().unwrap_or(stamp.time).min(stamp.time);
        match self
            .thread(stamp, context)
            .map(|thread| thread.clock.present())
        {
            Some(None) => self.enter(
                Some(Activity::Running),
                Stamp {
                    time: since,
                    ..stamp
                },
                context,
            ),
            Some(Some((Activity::Running, _))) | None => {}
            Some(Some(_)) => self.enter(Some(Activity::Running), stamp, context),
        }
    }

    fn settle_until(&mut self, time: u64, context: &mut Context) {
        while let Some((end, tid)) = self.unsettled.pop_front_if(|(end, _)| *end <= time) {
            let (threads, active, quotas) = (&mut self.threads, &self.active, &mut self.quotas);
            Settler {
                threads,
                active,
                quotas,
                context,
                now: self.latest.min(end + HOLD),
            }
            .settle(tid);
            self.write(tid, context, |thread, writer| {
                // The row that says so has to be in the same chunk as the wait's own.
                let is_over = thread.open.take_if(|start| *start < end).is_some();
                writer.write_blocked(&mut thread.clock, if is_over { u64::MAX } else { end });
                if is_over {
                    writer.write_over();
                }
            });
        }
        if self.latest > self.pruned_at + DEPTH {
            self.pruned_at = self.latest;
            self.active.retain(|tid| {
                let Some(thread) = self.threads.get_mut(tid) else {
                    return false;
                };
                let is_running = matches!(thread.clock.present(), Some((Activity::Running, _)));
                thread
                    .active_at
                    .take_if(|time| !is_running && *time + 2 * DEPTH < self.latest);
                thread.active_at.is_some()
            });
        }
    }

    /// Leaves nothing that has ended unwritten, but for running time that waits for its sample.
    fn write_all(&mut self, context: &mut Context) {
        self.settle_until(u64::MAX, context);
        for tid in Vec::from_iter(self.threads.keys().copied()) {
            self.write(tid, context, |thread, writer| {
                writer.write_blocked(&mut thread.clock, u64::MAX);
                thread
                    .busy
                    .iter_mut()
                    .for_each(|run| run.write(&mut writer.context.segment));
            });
        }
    }

    fn blocked(&mut self, stamp: Stamp, blocked: &Blocked, context: &mut Context) {
        if self
            .thread(stamp, context)
            .is_none_or(|thread| thread.is_kernels)
        {
            return;
        }
        let (stack, cause, wakers, holder) = match blocked {
            Blocked::Forbidden => (
                context.placeholder(None, Placeholder::Forbidden),
                Cause::default(),
                Wakers::default(),
                None,
            ),
            Blocked::At {
                sp,
                pc,
                stack,
                awaited,
                timeout,
            } => {
                let Some(stack) = unwind(stamp, [sp.0, pc.0], stack, context) else {
                    return;
                };
                let Object {
                    cause,
                    circle,
                    holder,
                } = objects::identify(awaited, stamp, &self.threads, &mut self.endpoints, context);
                (
                    stack,
                    cause,
                    Wakers {
                        circle,
                        timeout: *timeout,
                    },
                    holder,
                )
            }
        };
        let place = Place {
            stack,
            cause: context.segment.cause(cause),
        };
        self.threads.entry(stamp.tid).and_modify(|thread| {
            thread.clock.found(place, wakers);
            if let Circle::Users(lock) = wakers.circle {
                thread.uses(lock);
            }
        });
        holder
            .into_iter()
            .for_each(|holder| self.follow(Clue::Holder(holder), stamp));
    }

    fn follow(&mut self, clue: Clue, Stamp { tid, time, .. }: Stamp) {
        let subject = if let Clue::Wakes { tid, .. } = clue {
            tid
        } else {
            tid
        };
        let Some(thread) = self.threads.get_mut(&subject) else {
            return;
        };
        match clue {
            Clue::Wakes { context, .. } => thread.wake = Some(Wake { time, tid, context }),
            Clue::Queued(total) => thread.history.read_queued(time, total),
            Clue::Holder(tid) if thread.clock.present_wait().is_some() => {
                thread.holders.push(Culprit {
                    since: time,
                    tid,
                    is_inferred: false,
                });
            }
            Clue::Holder(_) => {}
        }
    }

    /// Accounts for what a thread has done so far of what it is doing.
    fn cut(&mut self, stamp: Stamp, context: &mut Context) {
        let ended = self
            .thread(stamp, context)
            .and_then(|thread| thread.clock.cut(stamp.time));
        self.account(stamp.tid, ended, false, context);
    }
}

/// The timer engine tells of a stretch's switches once that is over, and places them only roughly.
/// So nothing else may move a thread's clock: what seems to be running may turn out to have queued.
fn has_late_switches(context: &Context) -> bool {
    context.settings.run.engine == Engine::Timer
}

fn every_thread(time: u64, context: &Context) -> Vec<Stamp> {
    let living = context.tasks.living().into_iter();
    living
        .map(|(pid, tid)| Stamp {
            time,
            pid,
            tid,
            cpu: UNKNOWN_CPU,
        })
        .collect()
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
            &Record::Clue(clue) => self.follow(clue, stamp),
            Record::Name { exec: true, .. } if has_late_switches(context) => {}
            Record::SwitchIn | Record::Name { exec: true, .. } => {
                self.enter(Some(Activity::Running), stamp, context)
            }
            Record::Fork { .. } => {
                if let Some(thread) = self
                    .thread(stamp, context)
                    .filter(|it| it.history.unsettled == 0)
                {
                    (thread.history, thread.ended) = (History::newborn(stamp.time), None);
                }
                self.enter(Some(Activity::Preempted), stamp, context);
            }
            &Record::SwitchOut { is_preempted } => {
                let activity = if is_preempted {
                    Activity::Preempted
                } else {
                    Activity::Blocked(None)
                };
                self.is_running(stamp, context);
                self.enter(Some(activity), stamp, context);
            }
            Record::Marker(marker) if marker.kind != MarkKind::Nothing => {
                let present = self
                    .threads
                    .get(&stamp.tid)
                    .and_then(|thread| thread.clock.present());
                if let Some((Activity::Running, _)) = present {
                    self.cut(stamp, context);
                }
                self.threads
                    .entry(stamp.tid)
                    .and_modify(|thread| thread.clock.seal());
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
        if event != 0 {
            return;
        }
        let Some(present) = self
            .thread(stamp, context)
            .map(|thread| thread.clock.present())
        else {
            return;
        };
        let is_off_cpu = present.is_some_and(|(activity, _)| activity != Activity::Running);
        if !(is_off_cpu && has_late_switches(context)) {
            self.is_running(stamp, context);
            self.cut(stamp, context);
        }
        self.write(stamp.tid, context, |thread, writer| {
            thread.history.add_sample(stamp.time, stack);
            thread.clock.last_stack = Some(stack);
            writer.write_runnable(&mut thread.clock);
        });
    }

    /// It may still be blamed, and its last waits have yet to be settled.
    fn thread_ends(&mut self, stamp: Stamp, is_exec: bool, context: &mut Context) {
        if !(is_exec && has_late_switches(context)) {
            self.enter(None, stamp, context);
        }
        if is_exec {
            // They are of the program that is ending.
            let last = self.unsettled.iter().rfind(|&&(_, tid)| tid == stamp.tid);
            if let Some(&(end, _)) = last {
                self.settle_until(end, context);
            }
        }
        self.write(stamp.tid, context, |thread, writer| {
            writer.write_blocked(&mut thread.clock, u64::MAX);
            writer.write_runnable(&mut thread.clock);
            (thread.ended, thread.has_exited) = (Some(stamp.time), !is_exec);
            thread.clock.forget_places();
        });
    }

    fn flush(&mut self, now: u64, context: &mut Context) {
        let caught_up = self.latest.max(now.saturating_sub(MOST_LAG));
        self.settle_until(caught_up.saturating_sub(HOLD), context);
        for stamp in every_thread(caught_up, context) {
            let present = self
                .thread(stamp, context)
                .and_then(|thread| thread.clock.present());
            if matches!(present, Some((Activity::Running, _))) && !has_late_switches(context) {
                self.cut(stamp, context);
            }
        }
        self.note_watched(caught_up, context);
        for tid in Vec::from_iter(self.threads.keys().copied()) {
            self.write(tid, context, |thread, writer| {
                writer.write_blocked(&mut thread.clock, now);
                writer.write_unsampled(&mut thread.clock);
                thread
                    .busy
                    .iter_mut()
                    .for_each(|run| run.write(&mut writer.context.segment));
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
                    thread.open = Some(part.start);
                }
            });
        }
        self.threads.retain(|_, thread| {
            thread.history.unsettled > 0
                || !thread.has_exited
                || thread
                    .ended
                    .is_some_and(|time| time + 2 * DEPTH > caught_up)
        });
    }

    fn close_segment(&mut self, now: u64, context: &mut Context) {
        for stamp in every_thread(now.saturating_sub(MOST_LAG), context) {
            let wait = self
                .thread(stamp, context)
                .and_then(|thread| thread.clock.present_wait());
            if wait.is_some_and(|part| part.start < stamp.time) {
                self.cut(stamp, context);
            }
        }
        self.write_all(context);
        for tid in Vec::from_iter(self.threads.keys().copied()) {
            self.write(tid, context, |thread, writer| {
                if thread.open.take().is_some() {
                    writer.write_over();
                }
            });
        }
    }

    fn open_segment(&mut self, previous: &Segment, context: &mut Context) {
        self.threads
            .retain(|&tid, thread| !thread.has_exited && context.tasks.has_thread(thread.pid, tid));
        for (
            &tid,
            Thread {
                pid,
                id,
                clock,
                history,
                ..
            },
        ) in &mut self.threads
        {
            *id = context.thread(Stamp {
                pid: *pid,
                tid,
                ..Stamp::default()
            });
            history.forget_ids();
            clock.last_stack = clock
                .last_stack
                .and_then(|stack| context.carry(previous, *pid, stack));
            clock.carry_places(|Place { stack, cause }| {
                let stack = context.carry(previous, *pid, stack)?;
                Some(Place {
                    stack,
                    cause: context.segment.cause(previous.cause_of(cause).clone()),
                })
            });
        }
    }

    fn finish(&mut self, context: &mut Context) {
        self.write_all(context);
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
