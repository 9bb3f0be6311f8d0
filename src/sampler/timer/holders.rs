//! Takes a CPU from the program at the instant of a tick, until its thread has been asked to stop.
//!
//! A request to stop is a flag and then an interrupt, which takes up to 15 µs to reach another CPU
//! of a virtual machine. A thread that makes a system call meanwhile sees the flag first. So a call
//! of half a microsecond, made every ten, got 80% of the samples. A timer on the thread's own CPU
//! has no such pull, and a thread that it has preempted stops just where it was. That costs about
//! half as much again, so it is only done while samples land in system calls.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use std::thread::Thread;
use std::time::Duration;

use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};
use nix::unistd::Pid;
use rustc_hash::FxHashMap;

use super::schedule::Schedule;
use crate::machine::monotonic_now;
use crate::sampler::syscalls;

// These are in nanoseconds.
/// The CPUs are taken one after the other, at about the pace at which the tracer gets to them.
const STAGGER: u64 = 30_000;
/// How long the tracer waits for a holder. Linux 6.6 to 6.11 let a thread that has just woken run
/// on.
const LATENESS: u64 = 250_000;
const LONGEST_HOLD: u64 = 100_000;
/// The first holder comes once the tracer is usually awake and has looked at every thread, or after
/// this.
const LONGEST_LEAD: u64 = 400_000;

// These are in ticks.
const WANTED_FOR: u64 = 256;
/// A CPU is held for this long after the program was last found on it.
const USED_FOR: u64 = 64;

/// What a holder and the tracer tell each other.
#[derive(Default)]
struct Mailbox {
    /// The last tick for which it is to stay about, and how long after each tick it comes.
    until: AtomicU64,
    delay: AtomicU64,
    /// When it will come next. Of its last hold: when that was due, and when it came and left.
    due: AtomicU64,
    taken_after: AtomicU64,
    came: AtomicU64,
    left: AtomicU64,
    /// When the tracer last was ready for it.
    ready: AtomicU64,
    /// The tracer has no more use for a hold that was due by this time.
    released: AtomicU64,
}

impl Mailbox {
    /// `alarm` is what the holder sleeps on.
    fn come_at(&self, due: u64, alarm: &TimerFd) -> nix::Result<()> {
        self.due.store(due, Relaxed);
        let left = Duration::from_nanos(due.saturating_sub(monotonic_now()).max(1));
        alarm.set(Expiration::OneShot(left.into()), TimerSetTimeFlags::empty())
    }
}

/// Ends a holder, in place of a tick.
const STOP: u64 = u64::MAX;

struct Holder {
    mailbox: Arc<Mailbox>,
    alarm: Arc<TimerFd>,
    thread: Thread,
}

pub struct Holders {
    schedule: Schedule,
    /// By CPU. `None` if the thread couldn't be started.
    holders: FxHashMap<u32, Option<Holder>>,
    /// By CPU: the last tick that found the program there.
    used: FxHashMap<u32, u64>,
    wanted_until: u64,
    lead: u64,
    /// Those of the next tick, in order.
    engaged: Vec<u32>,
    /// Where the tracer is. It holds that CPU itself.
    tracer_cpu: Arc<AtomicU32>,
}

impl Holders {
    pub fn new(schedule: Schedule) -> Self {
        let (holders, used, engaged, tracer_cpu) = Default::default();
        Self {
            schedule,
            holders,
            used,
            wanted_until: 0,
            lead: LONGEST_LEAD / 2,
            engaged,
            tracer_cpu,
        }
    }

    /// Each holder keeps to the schedule that it was started with.
    pub fn reschedule(&mut self, schedule: Schedule) {
        self.schedule = schedule;
        self.holders.clear();
    }

    pub fn note_sample(&mut self, tick: u64, cpu: u32, is_in_call: bool) {
        self.used.insert(cpu, tick);
        if is_in_call {
            self.wanted_until = tick + WANTED_FOR;
        }
    }

    /// The tracer has looked at every thread. It aims to be ready in time for nine ticks of ten.
    pub fn note_ready(&mut self, tick: u64) {
        let step = self.lead / 128 + 200;
        let is_late = monotonic_now() > self.schedule.time_of(tick) + self.lead;
        let lead = if is_late {
            self.lead + 9 * step
        } else {
            self.lead.saturating_sub(step)
        };
        self.lead = lead.min(LONGEST_LEAD).min(self.schedule.period / 8);
    }

    pub fn note_tracer_cpu(&self, cpu: u32) {
        self.tracer_cpu.store(cpu, Relaxed);
    }

    /// Settles which CPUs are held at `tick`.
    pub fn engage(&mut self, tick: u64) {
        self.used.retain(|_, last| *last + USED_FOR >= tick);
        let most = self.schedule.period / 8 / STAGGER;
        let is_wanted = self.are_wanted(tick);
        self.engaged.clear();
        self.engaged.extend(self.used.keys().filter(|_| is_wanted));
        self.engaged.sort_unstable();
        self.engaged.truncate(most as usize);
        for (index, &cpu) in (0..).zip(&self.engaged) {
            let start = || start(cpu, self.schedule, self.tracer_cpu.clone());
            let Some(Holder {
                mailbox, thread, ..
            }) = self.holders.entry(cpu).or_insert_with(start)
            else {
                continue;
            };
            mailbox.delay.store(self.lead + index * STAGGER, Relaxed);
            // It goes to sleep for the next tick before we get here.
            mailbox.until.store(tick + 1, Release);
            thread.unpark();
        }
    }

    /// The other CPUs that are to be held at `tick`.
    pub fn expected(&self, our_cpu: u32, tick: u64) -> Vec<u32> {
        self.note_tracer_cpu(our_cpu);
        // If this CPU's holder woke only to leave, it would preempt the program for nothing. That
        // count of preemptions is also what tells a thread that we have displaced from one that has
        // just woken.
        if let Some(Some(Holder { mailbox, alarm, .. })) = self.holders.get(&our_cpu) {
            let _ = mailbox.come_at(
                self.schedule.time_of(tick + 1) + mailbox.delay.load(Relaxed),
                alarm,
            );
        }
        self.engaged
            .iter()
            .copied()
            .filter(|&cpu| cpu != our_cpu)
            .collect()
    }

    pub fn are_wanted(&self, tick: u64) -> bool {
        tick <= self.wanted_until
    }

    /// Waits for one of the expected holders.
    pub fn hold(&self, cpu: u32, tick: u64) -> Result<Hold, Miss> {
        let mailbox = &self
            .holders
            .get(&cpu)
            .and_then(Option::as_ref)
            .ok_or(Miss::Holder)?
            .mailbox;
        mailbox.ready.store(monotonic_now(), Release);
        // Dropping this also tells a holder that is late not to stay.
        let mut hold = Hold {
            mailbox: mailbox.clone(),
            taken: 0..0,
        };
        while mailbox.came.load(Acquire) < self.schedule.time_of(tick) {
            match mailbox.due.load(Relaxed) {
                due if due >= self.schedule.time_of(tick + 1) => return Err(Miss::Tracer),
                due if monotonic_now() > due + LATENESS => return Err(Miss::Holder),
                _ => std::hint::spin_loop(),
            }
        }
        hold.taken = mailbox.taken_after.load(Relaxed)..mailbox.came.load(Relaxed);
        if mailbox.left.load(Acquire) >= hold.taken.end {
            Err(Miss::Tracer)
        } else {
            Ok(hold)
        }
    }
}

/// Who was too late.
pub enum Miss {
    Holder,
    Tracer,
}

/// The CPU is given back when this is dropped.
pub struct Hold {
    mailbox: Arc<Mailbox>,
    /// When it was taken: no earlier, and no later.
    pub taken: Range<u64>,
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.mailbox.released.store(monotonic_now(), Release);
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.mailbox.until.store(STOP, Release);
        self.thread.unpark();
    }
}

fn start(cpu: u32, schedule: Schedule, tracer_cpu: Arc<AtomicU32>) -> Option<Holder> {
    let mailbox = Arc::new(Mailbox::default());
    let alarm = Arc::new(TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC).ok()?);
    let theirs = (mailbox.clone(), alarm.clone());
    let thread = std::thread::Builder::new()
        .name("hold".into())
        .spawn(move || keep_holding(cpu, schedule, &theirs.0, &theirs.1, &tracer_cpu));
    Some(Holder {
        mailbox,
        alarm,
        thread: thread.ok()?.thread().clone(),
    })
}

fn keep_holding(
    cpu: u32,
    schedule: Schedule,
    mailbox: &Mailbox,
    alarm: &TimerFd,
    tracer_cpu: &AtomicU32,
) -> nix::Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu as usize)
        .and_then(|()| sched_setaffinity(Pid::from_raw(0), &only))?;
    syscalls::wake_promptly();
    loop {
        let tick = schedule.next_after(monotonic_now());
        match mailbox.until.load(Acquire) {
            STOP => return Ok(()),
            until if until < tick => {
                mailbox.due.store(0, Relaxed);
                std::thread::park();
                continue;
            }
            _ => {}
        }
        let mut due = schedule.time_of(tick) + mailbox.delay.load(Relaxed);
        let has_come = loop {
            mailbox.come_at(due, alarm).and_then(|()| alarm.wait())?;
            // The tracer may have put us off to a later tick.
            due = mailbox.due.load(Relaxed);
            let next = schedule.next_after(due);
            let (start, end) = (
                schedule.time_of(next.saturating_sub(1)),
                schedule.time_of(next),
            );
            let is_wanted = (next..STOP).contains(&mailbox.until.load(Acquire))
                && tracer_cpu.load(Relaxed) != cpu;
            let is_awaited = mailbox.ready.load(Acquire) >= start;
            // On a crowded host, the tracer's idle CPU can take a millisecond to wake.
            let later = 2 * monotonic_now() - start + STAGGER;
            if !is_wanted || is_awaited || later >= end {
                break is_wanted && is_awaited;
            }
            due = later;
        };
        if !has_come {
            continue;
        }
        let came = monotonic_now();
        mailbox.taken_after.store(due, Relaxed);
        mailbox.came.store(came, Release);
        while mailbox.released.load(Acquire) < due && monotonic_now() < came + LONGEST_HOLD {
            std::hint::spin_loop();
        }
        mailbox.left.store(monotonic_now(), Release);
    }
}
