//! The thread that ticks: it stops the threads that are on a CPU, samples them and lets them go.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::eventfd::{EfdFlags, EventFd};
use rustc_hash::FxHashMap;

use super::alarm::Alarm;
use super::family::{Family, Look};
use super::registers::{Position, Registers};
use super::resume::{self, Errand, Outcome};
use super::snapshot::Snapshot;
use super::task::Usage;
use super::tracee::{self, Stop, Tracee};
use crate::machine::monotonic_now;
use crate::profile::StackMode;
use crate::records::{Record, Stackless, Stamp};
use crate::sampler::refusal::{self, Facts};
use crate::sampler::{proc, syscalls};

// These are in nanoseconds.
/// The longest between two looks at the threads: at any rate, and with `--wall`.
const LOOKS: u64 = 10_000_000;
const WALL_LOOKS: u64 = 1_000_000;
/// A thread on another CPU stops within about this long. Sleeping meanwhile would keep it waiting for us.
const SPIN: u64 = 40_000;
/// From the timer's interrupt to our first instruction.
const WAKING: u64 = 40_000;
/// At the end: how long a transfer may go on, and how long anything else is waited for.
const LAST_TRANSFERS: u64 = 1_000_000_000;
const LAST_STOPS: u64 = 1_300_000_000;

/// Another tracer may have a thread for a moment, as that of `--calls` does.
const TOLERATED_REFUSALS: u32 = 3;
/// After this many restarts of one call in a row, the thread is left alone for longer and longer.
const TOLERATED_RESTARTS: u32 = 3;

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Waiting,
    Ticking,
    Over,
}

pub struct Shared {
    family: Mutex<Family>,
    phase: AtomicU8,
    /// It rings when the inputs want fetching.
    pub bell: EventFd,
}

impl Shared {
    pub fn new(family: Family) -> nix::Result<Self> {
        let bell = EventFd::from_flags(EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC)?;
        Ok(Self { family: Mutex::new(family), phase: AtomicU8::new(Phase::Waiting as u8), bell })
    }

    pub fn family(&self) -> MutexGuard<'_, Family> {
        self.family.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn phase(&self) -> Phase {
        [Phase::Waiting, Phase::Ticking, Phase::Over][usize::from(self.phase.load(Relaxed))]
    }

    /// Says whether that is a change.
    pub fn advance(&self, phase: Phase) -> bool {
        self.phase.fetch_max(phase as u8, Relaxed) < phase as u8
    }
}

/// When we woke to take samples, and where.
#[derive(Clone, Copy)]
struct Tick {
    /// It counts periods.
    number: u64,
    woke: u64,
    cpu: u32,
}

/// A thread that has been asked to stop.
struct Request {
    tick: Tick,
    time: u64,
    usage: Usage,
    /// Its CPU is ours, so we may have taken that from it.
    is_local: bool,
    /// How many ticks its sample stands for.
    ticks: u64,
}

impl Request {
    /// Whether the thread was running at the tick. Otherwise it was waiting for a CPU, mostly at the end
    /// of a system call that took none of its time.
    fn was_running(&self, stopped: Usage, now: u64) -> bool {
        let queued = stopped.queued.saturating_sub(self.usage.queued);
        let since_we_woke = self.time - self.tick.woke..=now - self.tick.woke + WAKING;
        stopped.turns == self.usage.turns || (self.is_local && since_we_woke.contains(&queued))
    }

    /// How many more ticks the thread has run through, in a system call that nothing interrupts.
    fn later_ticks(&self, usage: Usage, now: u64, tick: u64) -> u64 {
        let share = usage.running.saturating_sub(self.usage.running) as f64 / (now - self.time).max(1) as f64;
        (tick.saturating_sub(self.tick.number) as f64 * share.min(1.0)).round() as u64
    }
}

enum Hold {
    Asked(Request),
    /// It has been sampled, and is finishing what our stop cut short.
    Busy(Errand, Request, Option<Arc<Snapshot>>),
}

/// How sampling has gone for one thread.
#[derive(Default)]
struct History {
    last_tick: Option<u64>,
    refusals: u32,
    /// Where its last call was restarted, and how often in a row.
    restarts: ((u64, u64), u32),
    resting_until: u64,
}

pub struct Tracer {
    shared: Arc<Shared>,
    period: u64,
    stacks: StackMode,
    held: FxHashMap<i32, Hold>,
    histories: FxHashMap<i32, History>,
    tick: u64,
    /// The recording is over, and transfers have had their time.
    is_late: bool,
}

impl Tracer {
    pub fn new(shared: Arc<Shared>, period: u64, stacks: StackMode) -> Self {
        Self {
            shared,
            period,
            stacks,
            held: FxHashMap::default(),
            histories: FxHashMap::default(),
            tick: 0,
            is_late: false,
        }
    }

    pub fn run(mut self) {
        syscalls::wake_promptly();
        // With slack, our timer would fire along with the program's, and find it just awake.
        let _ = nix::sys::prctl::set_timerslack(1);
        let shared = self.shared.clone();
        let alarm = match Alarm::new() {
            Ok(alarm) => alarm,
            Err(errno) => {
                return shared.family().warn("", || format!("there are no samples: no timer could be had ({errno})"));
            }
        };
        while shared.phase() == Phase::Waiting {
            std::thread::park();
        }
        let looks = if shared.family().is_wall { WALL_LOOKS } else { LOOKS };
        // One tick falls somewhere in each period, so that they can't keep in step with the program.
        let (origin, period) = (monotonic_now(), self.period);
        let mut random = fastrand::Rng::with_seed(origin);
        let mut next_sample = origin + random.u64(..period);
        while shared.phase() == Phase::Ticking {
            let woke = monotonic_now();
            let is_sampling = woke >= next_sample;
            if is_sampling {
                self.tick = (woke - origin) / period;
                next_sample = origin + (self.tick + 1) * period + random.u64(..=period / 4 * 3);
            }
            self.look_around(woke, is_sampling);
            // With very many threads, we take at most half of a CPU.
            let now = monotonic_now();
            self.serve_until(next_sample.min(woke + looks).max(now + (now - woke)), &alarm);
        }
        self.let_all_go(&alarm);
    }

    fn look_around(&mut self, woke: u64, is_sampling: bool) {
        let shared = self.shared.clone();
        let family = &mut *shared.family();
        let tick = Tick { number: self.tick, woke, cpu: nix::sched::sched_getcpu().unwrap_or(0) as u32 };
        family.take_census(woke);
        for tid in family.tids() {
            if matches!(self.held.get(&tid), Some(Hold::Asked(_))) && family.has_thread_alive(tid) {
                continue;
            }
            let look = family.look(tid, woke);
            if !is_sampling || matches!(look, Look::Skipped) {
                continue;
            }
            let history = self.histories.entry(tid).or_default();
            if tick.number < history.resting_until || self.held.contains_key(&tid) {
                continue;
            }
            let ticks = history.last_tick.replace(tick.number).map_or(1, |last| tick.number.saturating_sub(last));
            if matches!(look, Look::Runnable) && family.is_on {
                self.ask(family, tid, tick, ticks);
            }
        }
        if self.histories.len() > 2 * family.threads.len() {
            self.histories.retain(|tid, _| family.threads.contains_key(tid));
        }
        if family.outbox.is_urgent() {
            let _ = shared.bell.write(1);
        }
    }

    fn ask(&mut self, family: &mut Family, tid: i32, tick: Tick, ticks: u64) {
        let Some(thread) = family.threads.get_mut(&tid) else { return };
        let history = self.histories.entry(tid).or_default();
        let Ok(tracee) = Tracee::seize(tid) else {
            history.refusals += 1;
            if history.refusals > TOLERATED_REFUSALS {
                let (stamp, period) = (thread.stamp, thread.meter.weigh(self.period, ticks));
                family.outbox.push(stamp, Record::Stackless { event: 0, period, reason: Stackless::Forbidden });
                family.warn("refused", || refused(stamp));
            }
            return;
        };
        tracee.interrupt();
        history.refusals = 0;
        let is_local = thread.stamp.cpu == tick.cpu;
        self.held
            .insert(tid, Hold::Asked(Request { tick, time: monotonic_now(), usage: thread.usage, is_local, ticks }));
        // A thread that has stopped shouldn't wait for the rest of the tick.
        while let Ok(Some((tracee, stop))) = tracee::next_stop(false) {
            if !self.serve(family, tracee, stop) {
                break;
            }
        }
    }

    fn is_worth_spinning(&self, now: u64) -> bool {
        let mut fresh = self.held.values().filter_map(|hold| match hold {
            Hold::Asked(request) if now < request.time + SPIN => Some(request),
            _ => None,
        });
        fresh.next().is_some_and(|first| !first.is_local && fresh.all(|request| !request.is_local))
    }

    fn serve_until(&mut self, deadline: u64, alarm: &Alarm) {
        let shared = self.shared.clone();
        loop {
            let now = monotonic_now();
            let left = Duration::from_nanos(deadline.saturating_sub(now));
            let stop = match tracee::next_stop(false) {
                Ok(None) if self.is_worth_spinning(now) => continue,
                Ok(None) if !left.is_zero() => alarm.within(left, || tracee::next_stop(true)),
                other => other,
            };
            match stop {
                Ok(Some((tracee, stop))) if self.serve(&mut shared.family(), tracee, stop) => continue,
                _ if left.is_zero() => return,
                // The command has ended, and hides the other stops until its status has been taken.
                Ok(Some(_)) => std::thread::sleep(Duration::from_micros(100)),
                Err(Errno::ECHILD) => {
                    self.held.clear();
                    return std::thread::sleep(left);
                }
                Ok(None) | Err(_) => {}
            }
        }
    }

    /// False for the one stop that isn't ours to end.
    fn serve(&mut self, family: &mut Family, tracee: Tracee, stop: Stop) -> bool {
        let tid = tracee.0;
        if stop == Stop::Exec && tracee.former_id() != tid {
            self.held.remove(&tracee.former_id());
        }
        match (self.held.remove(&tid), stop) {
            (hold, Stop::Ended) => {
                if let Some(Hold::Asked(request)) = hold {
                    self.sample_ending(family, tid, &request);
                }
                return !family.census.is_command(tid) && syscalls::reap(tid);
            }
            (Some(Hold::Busy(errand, request, snapshot)), _) => match errand.advance(tracee, stop, self.is_late) {
                Some(errand) => _ = self.held.insert(tid, Hold::Busy(errand, request, snapshot)),
                None => {
                    family.update_usage(tid);
                    snapshot.iter().for_each(|snapshot| self.repeat(family, tid, &request, snapshot));
                }
            },
            (Some(Hold::Asked(request)), _) => self.sample(family, tracee, stop, request),
            (None, _) => tracee.detach(stop.signal()),
        }
        true
    }

    fn sample(&mut self, family: &mut Family, tracee: Tracee, stop: Stop, mut request: Request) {
        let (tid, stopped_by) = (tracee.0, monotonic_now());
        let Some(registers) = Registers::read(tracee).filter(|_| stop != Stop::Group) else {
            return tracee.detach(stop.signal());
        };
        let position = registers.position(tracee);
        family.found_stopped(tid);
        let usage = family.threads.get(&tid).map(|thread| thread.usage).filter(|_| family.is_on);
        let was_running = usage.is_some_and(|usage| request.was_running(usage, stopped_by));
        let is_wanted = was_running || usage.is_some_and(|usage| request.later_ticks(usage, stopped_by, self.tick) > 0);
        let snapshot = is_wanted.then(|| self.copy(family, tid, &registers, position, stop)).flatten();

        let last_wait = family.threads.get(&tid).and_then(|thread| thread.last_wait);
        let outcome = resume::release(tracee, stop, &registers, position, last_wait);
        if let (Some(snapshot), Some(thread)) = (&snapshot, family.threads.get_mut(&tid)) {
            if was_running {
                let weight = thread.meter.weigh(self.period, request.ticks);
                family.outbox.push_sample(Stamp { time: monotonic_now(), ..thread.stamp }, snapshot, weight);
            }
            self.repeat(family, tid, &request, snapshot);
        }
        self.note_restart(tid, &registers, was_running && matches!(outcome, Outcome::Restarted));
        match outcome {
            Outcome::Busy(errand) => {
                (request.tick.number, request.time) = (self.tick, monotonic_now());
                request.usage = usage.unwrap_or(request.usage);
                self.held.insert(tid, Hold::Busy(errand, request, snapshot));
            }
            Outcome::Disturbed => family.warn("disturbed", || resume::DISTURBED.to_owned()),
            Outcome::Restarted | Outcome::Untouched => {}
        }
    }

    fn copy(
        &self,
        family: &mut Family,
        tid: i32,
        registers: &Registers,
        position: Position,
        stop: Stop,
    ) -> Option<Arc<Snapshot>> {
        let (pid, sp) = (family.threads.get(&tid)?.stamp.pid, registers.sp());
        if stop == Stop::Exec || !family.processes.get(&pid)?.mappings.has_code_at(registers.pc()) {
            family.read_mappings(tid);
        }
        let process = family.processes.get(&pid)?;
        // Above a main thread's frames lie its arguments and its environment.
        let first_sp = process.program.map(|program| program.first_sp + 16).filter(|&end| tid == pid && end > sp);
        let end = first_sp.into_iter().chain(process.mappings.end_above(sp)).min();
        Some(Arc::new(Snapshot::take(tid, registers, position != Position::InProgram, self.stacks, end)))
    }

    /// Gives the ticks that fell into one long system call a sample each.
    fn repeat(&mut self, family: &mut Family, tid: i32, request: &Request, snapshot: &Arc<Snapshot>) {
        let Some(thread) = family.threads.get_mut(&tid).filter(|_| family.is_on) else { return };
        let now = monotonic_now();
        for _ in 0..request.later_ticks(thread.usage, now, self.tick) {
            let weight = thread.meter.weigh(self.period, 1);
            family.outbox.push_sample(Stamp { time: now, ..thread.stamp }, snapshot, weight);
        }
    }

    /// A task that has begun to exit can't be stopped any more, and may still have much to free.
    fn sample_ending(&mut self, family: &mut Family, tid: i32, request: &Request) {
        family.update_usage(tid);
        let Some(thread) = family.threads.get_mut(&tid).filter(|_| family.is_on) else { return };
        let now = monotonic_now();
        for _ in 0..=request.later_ticks(thread.usage, now, self.tick) {
            let record =
                Record::Stackless { event: 0, period: thread.meter.weigh(self.period, 1), reason: Stackless::Exiting };
            family.outbox.push(Stamp { time: now, ..thread.stamp }, record);
        }
    }

    /// A call that starts from nothing each time, as `fallocate` can, would never end between two ticks.
    fn note_restart(&mut self, tid: i32, registers: &Registers, is_restarted: bool) {
        let (history, place) = (self.histories.entry(tid).or_default(), (registers.pc(), registers.sp()));
        let count = if history.restarts.0 == place { history.restarts.1 + 1 } else { 1 };
        history.restarts = if is_restarted { (place, count) } else { Default::default() };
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
            self.held.retain(|&tid, _| shared.family().has_thread_alive(tid));
            if self.held.is_empty() {
                return;
            }
            if monotonic_now() > start + LAST_TRANSFERS && !self.is_late {
                self.is_late = true;
                self.held.keys().for_each(|&tid| Tracee(tid).interrupt());
            }
            self.serve_until(monotonic_now() + WALL_LOOKS, alarm);
        }
    }
}

fn refused(Stamp { pid, tid, .. }: Stamp) -> String {
    let name = proc::task_name(pid, pid).unwrap_or_default();
    let refusal = refusal::diagnose_tracing(tid, false, &Facts::gather().without_yama());
    format!("the time of {name} (pid {pid}), and perhaps of others, has no stacks: {}; {}", refusal.cause, refusal.fix)
}
