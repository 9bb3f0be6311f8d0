//! The thread that ticks: it stops the threads that are on a CPU, samples them and lets them go.

use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::alarm::Alarm;
use super::holders::{Holders, Miss};
use super::registers::{Position, Registers};
use super::request::Request;
use super::resume::{self, Outcome, PendingWork};
use super::schedule::{Pace, Schedule};
use super::shared::{Phase, Shared};
use super::snapshot::Snapshot;
use super::targets::{Look, Targets};
use super::tracee::{self, Stop, Tracee};
use crate::machine::monotonic_now;
use crate::profile::StackMode;
use crate::records::{Record, Stackless, Stamp};
use crate::sampler::refusal::{self, Facts};
use crate::sampler::{proc, syscalls};

// These are in nanoseconds.
/// The longest between two looks at the threads: at any rate, and with `--wall`.
const POLL_INTERVAL: u64 = 10_000_000;
const WALL_POLL_INTERVAL: u64 = 1_000_000;
/// A thread on another CPU stops within about this long. Sleeping meanwhile would keep it waiting
/// for us.
const SPIN: u64 = 60_000;
/// At the end: how long a transfer may go on, and how long anything else is waited for.
const LAST_TRANSFERS: u64 = 1_000_000_000;
const LAST_STOPS: u64 = 1_300_000_000;

/// Another tracer may have a thread for a moment, as that of `--calls` does.
const TOLERATED_REFUSALS: u32 = 3;
const TOLERATED_MISSES: u32 = 6;
/// After this many restarts of one call in a row, the thread is left alone for longer and longer.
const TOLERATED_RESTARTS: u32 = 3;

/// A CPU that one of our threads has, and when it took that: no earlier, and no later.
struct Taken {
    cpu: u32,
    time: std::ops::Range<u64>,
}

enum Held {
    Asked(Request),
    /// It has been sampled, and is finishing what our stop cut short.
    Busy(PendingWork, Request, Option<Arc<Snapshot>>),
}

/// How sampling has gone for one thread.
#[derive(Default)]
struct History {
    last_tick: Option<u64>,
    refusals: u32,
    /// How often it had been preempted by the end of its last stop, while samples land in system
    /// calls.
    preemptions: Option<u64>,
    /// Where its last call was restarted, and how often in a row.
    restarts: ((u64, u64), u32),
    resting_until: u64,
}

pub struct Tracer {
    shared: Arc<Shared>,
    period: u64,
    stacks: StackMode,
    holders: Holders,
    /// How often in a row a holder has failed to take its CPU from a thread.
    unheld: u32,
    held: FxHashMap<i32, Held>,
    histories: FxHashMap<i32, History>,
    tick: u64,
    /// Since the last tick.
    samples: u64,
    /// The recording is over, and transfers have had their time.
    is_late: bool,
}

impl Tracer {
    /// Ticks until the recording is over.
    pub fn run(shared: Arc<Shared>, period: u64, stacks: StackMode) {
        syscalls::wake_promptly();
        // With slack, our timer would fire along with the program's, and find it just awake.
        let _ = nix::sys::prctl::set_timerslack(1);
        let alarm = match Alarm::new() {
            Ok(alarm) => alarm,
            Err(errno) => {
                return shared.targets().warn("", || {
                    format!("there are no samples: no timer could be had ({errno})")
                });
            }
        };
        while shared.phase() == Phase::Waiting {
            std::thread::park();
        }
        let (schedule, (held, histories)) = (
            Schedule {
                origin: monotonic_now(),
                first: 0,
                period,
            },
            Default::default(),
        );
        let mut tracer = Self {
            shared,
            period,
            stacks,
            holders: Holders::new(schedule),
            unheld: 0,
            held,
            histories,
            tick: 0,
            samples: 0,
            is_late: false,
        };
        tracer.keep_ticking(schedule, &alarm);
        tracer.let_all_go(&alarm);
    }

    fn keep_ticking(&mut self, mut schedule: Schedule, alarm: &Alarm) {
        let shared = self.shared.clone();
        let looks = if shared.targets().is_wall {
            WALL_POLL_INTERVAL
        } else {
            POLL_INTERVAL
        };
        let (mut next_tick, mut pace) = (0, Pace::new(self.period));
        while shared.phase() == Phase::Ticking {
            let woke = monotonic_now();
            let is_tick = woke >= schedule.time_of(next_tick);
            if is_tick {
                next_tick = schedule.next_after(woke);
                self.tick = next_tick - 1;
            }
            self.look_around(
                &mut shared.targets(),
                woke,
                schedule.time_of(self.tick),
                is_tick,
            );
            if is_tick {
                self.period =
                    pace.period_after(shared.targets().cpu_time, std::mem::take(&mut self.samples));
                if self.period != schedule.period {
                    schedule = Schedule {
                        origin: monotonic_now() + self.period / 4,
                        first: next_tick,
                        period: self.period,
                    };
                    self.holders.reschedule(schedule);
                }
                self.holders.engage(next_tick);
            }
            let (now, due) = (monotonic_now(), schedule.time_of(next_tick));
            // A mere look mustn't make the tick late. With very many threads, we take at most half
            // of a CPU.
            let next = if woke + looks + looks / 4 < due {
                woke + looks
            } else {
                due
            };
            self.serve_until(next.max(now + (now - woke)), alarm);
        }
    }

    fn look_around(&mut self, targets: &mut Targets, woke: u64, due: u64, is_tick: bool) {
        let ours = Taken {
            cpu: current_cpu(),
            time: due..woke,
        };
        targets.begin_tick(woke);
        let expected = if is_tick {
            self.holders.expected(ours.cpu, self.tick)
        } else {
            Vec::new()
        };
        let mut deferred = Vec::new();
        for tid in targets.tids() {
            let look = self.look(targets, tid);
            match expected
                .iter()
                .find(|&&cpu| targets.was_recently_on(tid, cpu))
            {
                Some(&cpu) => deferred.push((cpu, tid)),
                None if is_tick && self.ask(targets, tid, look, &ours, None) => {
                    _ = self.serve_ready(targets)
                }
                None => {}
            }
        }
        if is_tick {
            self.holders.note_ready(self.tick);
        }
        for cpu in expected {
            let hold = self.holders.hold(cpu, self.tick);
            let held = hold.as_ref().ok().map(|hold| Taken {
                cpu,
                time: hold.taken.clone(),
            });
            for &(_, tid) in deferred.iter().filter(|(its_cpu, _)| *its_cpu == cpu) {
                let look = self.look(targets, tid);
                match (&hold, &look) {
                    (Ok(_), Look::Runnable) => self.unheld = 0,
                    (Err(Miss::Holder), Look::Runnable) => self.unheld += 1,
                    _ => {}
                }
                // A sample less is better than one that leans, unless holding doesn't work here at
                // all.
                if hold.is_ok() || self.unheld > TOLERATED_MISSES {
                    self.ask(targets, tid, look, &ours, held.as_ref());
                } else {
                    log::trace!("CPU {cpu} wasn't held at tick {}: {look:?}", self.tick);
                }
            }
            drop(hold);
            self.serve_ready(targets);
        }
        while self.is_worth_spinning() && self.serve_ready(targets) {}
        targets.read_due_mappings(woke);
        if self.histories.len() > 2 * targets.threads.len() {
            self.histories
                .retain(|tid, _| targets.threads.contains_key(tid));
        }
        if targets.queue.is_urgent() {
            let _ = self.shared.wakeup.write(1);
        }
    }

    fn look(&self, targets: &mut Targets, tid: i32) -> Look {
        let is_asked = matches!(self.held.get(&tid), Some(Held::Asked(_)));
        if is_asked && targets.has_thread_alive(tid) {
            Look::Skipped
        } else {
            targets.look(tid)
        }
    }

    /// Asks a thread to stop if it may be running, and says whether it did.
    fn ask(
        &mut self,
        targets: &mut Targets,
        tid: i32,
        look: Look,
        ours: &Taken,
        held: Option<&Taken>,
    ) -> bool {
        let history = self.histories.entry(tid).or_default();
        if matches!(look, Look::Skipped)
            || self.tick < history.resting_until
            || self.held.contains_key(&tid)
        {
            return false;
        }
        let ticks = history
            .last_tick
            .replace(self.tick)
            .map_or(1, |last| self.tick.saturating_sub(last));
        let is_wanted = matches!(look, Look::Runnable) && targets.is_on;
        let Some(thread) = targets.threads.get_mut(&tid).filter(|_| is_wanted) else {
            return false;
        };
        // Another stop would take its next turn too, and on a crowded CPU it might never get on.
        if thread.is_queued_since_stop() {
            return false;
        }
        let Ok(tracee) = Tracee::seize(tid) else {
            history.refusals += 1;
            if history.refusals > TOLERATED_REFUSALS {
                let (stamp, period) = (
                    Stamp {
                        time: monotonic_now(),
                        ..thread.stamp
                    },
                    thread.meter.weigh(self.period, ticks),
                );
                targets.queue.push(
                    stamp,
                    Record::Stackless {
                        event: 0,
                        period,
                        reason: Stackless::Forbidden,
                    },
                );
                targets.warn("refused", || refused(stamp));
            }
            return false;
        };
        tracee.interrupt();
        history.refusals = 0;
        let request = Request {
            tick: self.tick,
            ticks,
            time: monotonic_now(),
            usage: thread.usage,
            displaced: held
                .into_iter()
                .chain([ours])
                .find(|taken| taken.cpu == thread.stamp.cpu)
                .map(|taken| taken.time.clone()),
            shares_our_cpu: ours.cpu == thread.stamp.cpu,
        };
        self.held.insert(tid, Held::Asked(request));
        true
    }

    /// A thread that has stopped shouldn't wait for the rest of the tick. False if there is no use
    /// in asking again.
    fn serve_ready(&mut self, targets: &mut Targets) -> bool {
        loop {
            match tracee::next_stop(false) {
                Ok(Some((tracee, stop))) if self.serve(targets, tracee, stop) => {}
                outcome => return outcome == Ok(None),
            }
        }
    }

    fn is_worth_spinning(&self) -> bool {
        let now = monotonic_now();
        let mut fresh = self.held.values().filter_map(|held| match held {
            Held::Asked(request) if now < request.time + SPIN => Some(request.shares_our_cpu),
            _ => None,
        });
        fresh.next() == Some(false) && fresh.all(|shares_our_cpu| !shares_our_cpu)
    }

    fn serve_until(&mut self, deadline: u64, alarm: &Alarm) {
        let shared = self.shared.clone();
        let left = || Duration::from_nanos(deadline.saturating_sub(monotonic_now()));
        self.holders.note_tracer_cpu(current_cpu());
        if !self.held.is_empty() {
            alarm.within(left(), || {
                while !self.held.is_empty() && !left().is_zero() {
                    match tracee::next_stop(true) {
                        Ok(Some((tracee, stop)))
                            if self.serve(&mut shared.targets(), tracee, stop) => {}
                        // The command has ended, and hides the other stops until its status has
                        // been taken.
                        Ok(Some(_)) => std::thread::sleep(Duration::from_micros(100)),
                        Err(Errno::ECHILD) => self.held.clear(),
                        Ok(None) | Err(_) => {}
                    }
                }
            });
            self.holders.note_tracer_cpu(current_cpu());
        }
        std::thread::sleep(left());
    }

    /// False for the one stop that isn't ours to end.
    fn serve(&mut self, targets: &mut Targets, tracee: Tracee, stop: Stop) -> bool {
        let tid = tracee.0;
        if stop == Stop::Exec && tracee.former_id() != tid {
            self.held.remove(&tracee.former_id());
        }
        match (self.held.remove(&tid), stop) {
            (held, Stop::Ended) => {
                if let Some(Held::Asked(request)) = held {
                    self.sample_ending(targets, tid, &request);
                }
                return !targets.discovery.is_command(tid) && syscalls::reap(tid);
            }
            (Some(Held::Busy(pending, request, snapshot)), _) => {
                match pending.advance(tracee, stop, self.is_late) {
                    Some(pending) => {
                        _ = self
                            .held
                            .insert(tid, Held::Busy(pending, request, snapshot))
                    }
                    None => {
                        targets.update_usage(tid);
                        snapshot
                            .iter()
                            .for_each(|snapshot| self.repeat(targets, tid, &request, snapshot));
                    }
                }
            }
            (Some(Held::Asked(request)), _) => self.sample(targets, tracee, stop, request),
            (None, _) => tracee.detach(stop.signal()),
        }
        true
    }

    fn sample(&mut self, targets: &mut Targets, tracee: Tracee, stop: Stop, mut request: Request) {
        let (tid, stopped_by) = (tracee.0, monotonic_now());
        let Some(registers) = Registers::read(tracee).filter(|_| stop != Stop::Group) else {
            return tracee.detach(stop.signal());
        };
        let position = registers.position(tracee);
        targets.found_stopped(tid);
        let usage = targets
            .threads
            .get(&tid)
            .map(|thread| thread.usage)
            .filter(|_| targets.is_on);
        let preemptions = || {
            proc::status_field(tid, "nonvoluntary_ctxt_switches")?
                .parse()
                .ok()
        };
        // Our timer's interrupt also ends the sleeps that are about due, so a thread that has
        // queued since we took its CPU may just have woken. This has to be asked before we can
        // preempt it again.
        let earlier = self
            .histories
            .get(&tid)
            .and_then(|history| history.preemptions);
        let was_preempted = || {
            position == Position::InProgram || (request.was_on_time() && preemptions() > earlier)
        };
        let was_running =
            usage.is_some_and(|usage| request.was_running(usage, stopped_by, was_preempted));
        let is_wanted = was_running
            || usage.is_some_and(|usage| request.later_ticks(usage, stopped_by, self.tick) > 0);
        let snapshot = is_wanted
            .then(|| self.copy(targets, tid, &registers, position, stop))
            .flatten();

        let last_wait = targets
            .threads
            .get(&tid)
            .and_then(|thread| thread.last_wait);
        let outcome = resume::release(tracee, stop, &registers, position, last_wait);
        let is_counting = position != Position::InProgram || self.holders.are_wanted(self.tick);
        self.histories.entry(tid).or_default().preemptions =
            is_counting.then(preemptions).flatten();
        log::trace!(
            "thread {tid} stopped {position:?}, was running: {was_running}, {usage:?} after \
             {request:?}"
        );
        snapshot
            .iter()
            .for_each(|snapshot| targets.check_mappings(tid, snapshot, false));
        if let (Some(snapshot), Some(thread)) = (&snapshot, targets.threads.get_mut(&tid)) {
            if was_running {
                self.samples += 1;
                self.holders
                    .note_sample(self.tick, thread.stamp.cpu, snapshot.is_in_call);
                let weight = thread.meter.weigh(self.period, request.ticks);
                targets.queue.push_sample(
                    Stamp {
                        time: monotonic_now(),
                        ..thread.stamp
                    },
                    snapshot,
                    weight,
                );
            }
            self.repeat(targets, tid, &request, snapshot);
        }
        self.note_restart(
            tid,
            &registers,
            was_running && matches!(outcome, Outcome::Restarted),
        );
        match outcome {
            Outcome::Busy(pending) => {
                (request.tick, request.time) = (self.tick, monotonic_now());
                request.usage = usage.unwrap_or(request.usage);
                self.held
                    .insert(tid, Held::Busy(pending, request, snapshot));
            }
            Outcome::Disturbed => targets.warn("disturbed", || resume::DISTURBED.to_owned()),
            Outcome::Restarted | Outcome::Untouched => {}
        }
    }

    fn copy(
        &self,
        targets: &mut Targets,
        tid: i32,
        registers: &Registers,
        position: Position,
        stop: Stop,
    ) -> Option<Arc<Snapshot>> {
        let (pid, sp) = (targets.threads.get(&tid)?.stamp.pid, registers.sp());
        if stop == Stop::Exec
            || !targets
                .processes
                .get(&pid)?
                .mappings
                .has_code_at(registers.pc())
        {
            targets.read_mappings(tid, true);
        }
        let process = targets.processes.get(&pid)?;
        // Above a main thread's frames lie its arguments and its environment.
        let first_sp = process
            .program
            .map(|program| program.first_sp + 16)
            .filter(|&end| tid == pid && end > sp);
        let end = first_sp
            .into_iter()
            .chain(process.mappings.end_above(sp))
            .min();
        let snapshot = Snapshot::take(
            tid,
            registers,
            position != Position::InProgram,
            self.stacks,
            end,
        );
        targets.check_mappings(tid, &snapshot, true);
        Some(Arc::new(snapshot))
    }

    /// Gives the ticks that fell into one long system call a sample each.
    fn repeat(
        &mut self,
        targets: &mut Targets,
        tid: i32,
        request: &Request,
        snapshot: &Arc<Snapshot>,
    ) {
        let Some(thread) = targets.threads.get_mut(&tid).filter(|_| targets.is_on) else {
            return;
        };
        let now = monotonic_now();
        for _ in 0..request.later_ticks(thread.usage, now, self.tick) {
            self.samples += 1;
            let weight = thread.meter.weigh(self.period, 1);
            targets.queue.push_sample(
                Stamp {
                    time: now,
                    ..thread.stamp
                },
                snapshot,
                weight,
            );
        }
    }

    /// A task that has begun to exit can't be stopped any more, and may still have much to free.
    fn sample_ending(&mut self, targets: &mut Targets, tid: i32, request: &Request) {
        targets.update_usage(tid);
        let Some(thread) = targets.threads.get_mut(&tid).filter(|_| targets.is_on) else {
            return;
        };
        let now = monotonic_now();
        for _ in 0..=request.later_ticks(thread.usage, now, self.tick) {
            let record = Record::Stackless {
                event: 0,
                period: thread.meter.weigh(self.period, 1),
                reason: Stackless::Exiting,
            };
            targets.queue.push(
                Stamp {
                    time: now,
                    ..thread.stamp
                },
                record,
            );
        }
    }

    /// A call that starts from nothing each time, as `fallocate` can, would never end between two
    /// ticks.
    fn note_restart(&mut self, tid: i32, registers: &Registers, is_restarted: bool) {
        let (history, place) = (
            self.histories.entry(tid).or_default(),
            (registers.pc(), registers.sp()),
        );
        let count = if history.restarts.0 == place {
            history.restarts.1 + 1
        } else {
            1
        };
        history.restarts = if is_restarted {
            (place, count)
        } else {
            Default::default()
        };
        history.last_tick = Some(self.tick);
        if let Some(excess) = history.restarts.1.checked_sub(TOLERATED_RESTARTS) {
            history.resting_until = self.tick.saturating_add(1 << excess.min(16));
        }
    }

    /// Whatever is still held when this thread ends is let go by the kernel.
    fn let_all_go(&mut self, alarm: &Alarm) {
        let start = monotonic_now();
        while monotonic_now() < start + LAST_STOPS {
            let shared = self.shared.clone();
            self.held
                .retain(|&tid, _| shared.targets().has_thread_alive(tid));
            if self.held.is_empty() {
                return;
            }
            if monotonic_now() > start + LAST_TRANSFERS && !self.is_late {
                self.is_late = true;
                self.held.keys().for_each(|&tid| Tracee(tid).interrupt());
            }
            self.serve_until(monotonic_now() + WALL_POLL_INTERVAL, alarm);
        }
    }
}

fn current_cpu() -> u32 {
    nix::sched::sched_getcpu().unwrap_or(0) as u32
}

fn refused(Stamp { pid, tid, .. }: Stamp) -> String {
    let name = proc::task_name(pid, pid).unwrap_or_default();
    let refusal = refusal::diagnose_tracing(tid, false, &Facts::gather().without_yama());
    format!(
        "the time of {name} (pid {pid}), and perhaps of others, has no stacks: {}; {}",
        refusal.cause, refusal.fix
    )
}
