//! The timer engine: samples where perf events are refused, with nothing but `/proc` and ptrace.
//!
//! At each tick, every thread that is on a CPU is seized, stopped, copied and let go again. Between
//! samples the program isn't traced at all, so its signals, its children and its debuggers work as
//! ever, and nothing is put into it. `docs/timer-engine.md` has the reasons and the limits.

mod alarm;
mod discovery;
mod heads;
mod holders;
mod mappings;
mod meter;
mod registers;
mod reorder;
mod request;
mod resume;
mod schedule;
mod shared;
mod signals;
mod snapshot;
mod targets;
mod task;
mod timeline;
mod tracee;
mod tracer;
mod transfer;

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

use self::discovery::Discovery;
use self::shared::{Phase, Shared};
use self::targets::Targets;
use self::task::TaskFiles;
use self::tracer::Tracer;
use super::event::{EventSpec, Precision};
use super::options::{Options, Target};
use super::refusal::{self, Facts};
use super::source::{Accept, Setup, Source};
use super::{orphans, proc};
use crate::machine;
use crate::profile::{Count, Engine, Event, Rate, Unit};
use crate::records::Stamp;
use crate::units::show_count;

/// A sample costs its thread several times what the kernel's does.
const DEFAULT_RATE: Rate = Rate::Hertz(283);
const HIGHEST_HERTZ: u64 = 2000;

/// How often the inputs are fetched.
const DRAINING: Duration = Duration::from_millis(50);

pub fn has_event(event: &EventSpec) -> bool {
    event.unit() == Unit::Nanoseconds
        && event.modes.is_none_or(|modes| modes.user)
        && matches!(event.precision, Precision::Level(0) | Precision::Highest)
}

pub fn can_sample(target: &Target, options: &Options) -> bool {
    target.follows_tasks() && options.events.iter().all(has_event)
}

/// Whether a launched command could be sampled, found by trying.
pub fn try_launch() -> Result<()> {
    use std::process::{Command, Stdio};
    // It waits for a recording on its input, which never comes.
    let mut command = Command::new("/proc/self/exe");
    command
        .args(["report", "-i", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    let mut child = command.spawn()?;
    let outcome = check_access(child.id() as i32, true);
    child.kill().and_then(|()| child.wait())?;
    outcome
}

fn check_access(pid: i32, is_launched: bool) -> Result<()> {
    proc::check_is_ours()?;
    let what = if is_launched {
        "can't sample with a timer".to_owned()
    } else {
        format!("can't attach to process {pid}")
    };
    let is_alive = |&tid: &i32| {
        proc::status_field(tid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
    };
    let tid = proc::threads_of(pid)
        .into_iter()
        .find(is_alive)
        .unwrap_or(pid);
    if tracee::try_tracing(tid).is_err() {
        bail!(refusal::diagnose_tracing(tid, is_launched, &Facts::gather()).after(&what));
    }
    // The calling thread has had its turn on a CPU, so a count of none means that nothing is
    // counted.
    let us = std::process::id() as i32;
    if TaskFiles::open(us, us)
        .ok()
        .and_then(|files| files.usage())
        .is_none_or(|usage| usage.turns == 0)
    {
        bail!(
            "{what}: this kernel has no /proc/PID/schedstat\nhint: use one that is built with \
             CONFIG_SCHED_INFO"
        );
    }
    Ok(())
}

/// The events, which share one rate, and the nanoseconds between their samples.
fn choose_events(options: &Options, notes: &mut Vec<String>) -> (Vec<Event>, u64) {
    let named = options
        .events
        .iter()
        .find_map(|event| options.rate_of(event));
    let from_interval = options
        .interval
        .map(|interval| Rate::Period(interval.as_nanos() as u64));
    let mut rate = named
        .or(options.rate)
        .or(from_interval)
        .unwrap_or(DEFAULT_RATE);
    let period = |rate| match rate {
        Rate::Hertz(frequency) => 1_000_000_000 / frequency.max(1),
        Rate::Period(period) => period,
        Rate::Measured => u64::MAX,
    };
    if period(rate) < period(Rate::Hertz(HIGHEST_HERTZ)) {
        notes.extend((rate != Options::HIGHEST_RATE).then(|| {
            format!(
                "sampling at {} Hz, the most that the timer engine does",
                show_count(HIGHEST_HERTZ)
            )
        }));
        rate = Rate::Hertz(HIGHEST_HERTZ);
    }
    let event = |name: &str| Event {
        name: name.to_owned(),
        unit: Unit::Nanoseconds,
        rate,
        precision: None,
    };
    let mut events: Vec<_> = options
        .events
        .iter()
        .map(|spec| event(&spec.name))
        .collect();
    events.extend(events.is_empty().then(|| event("cpu-clock")));
    (events, period(rate))
}

/// The CPU time of all the descendants that have been waited for.
fn children_time() -> u64 {
    let used = getrusage(UsageWho::RUSAGE_CHILDREN);
    used.map_or(0, |used| {
        (used.user_time() + used.system_time()).num_nanoseconds() as u64
    })
}

pub struct Timer {
    shared: Arc<Shared>,
    tracing: Option<JoinHandle<()>>,
    /// By event: whether it counts the time in system calls.
    counts_kernel: Vec<bool>,
    /// Only while the kernel's sum can be used, which also has the processes that no tick met.
    children_time_before: Option<u64>,
    has_paused: bool,
}

impl Timer {
    pub fn open(target: &Target, options: &Options) -> Result<(Self, Setup)> {
        let instead = "hint: leave out --engine timer";
        if let Some(event) = options.events.iter().find(|event| !has_event(event)) {
            bail!(
                "the timer engine only samples time, and not {}\n{instead}",
                event.name
            );
        }
        let discovery = match target {
            Target::Launched(pid) => {
                check_access(*pid, true).map(|()| Discovery::of_command(*pid, orphans::adopt()))?
            }
            Target::Processes(pids) => {
                pids.iter().try_for_each(|&pid| check_access(pid, false))?;
                Discovery::of_running(pids.clone())
            }
            Target::Machine(_) | Target::Cgroup(_) => {
                bail!("the timer engine only samples a command or --pid\n{instead}")
            }
        };
        let mut setup = Setup {
            engine: Engine::Timer,
            ..Setup::default()
        };
        let period;
        (setup.events, period) = choose_events(options, &mut setup.notes);
        let counts_kernel = (0..setup.events.len())
            .map(|index| {
                options
                    .events
                    .get(index)
                    .and_then(|event| event.modes)
                    .is_none_or(|modes| modes.kernel)
            })
            .collect();
        setup
            .events
            .extend(options.wall.then(Event::waits).into_iter().flatten());

        let is_whole_run = options.samples_whole_run(target);
        let mut targets = Targets::new(discovery, options.wall, is_whole_run);
        targets.chosen.clone_from(&options.threads);
        let shared = Arc::new(Shared::new(targets)?);
        let (theirs, stacks) = (shared.clone(), options.stacks);
        let tracing = std::thread::Builder::new()
            .name("timer".into())
            .spawn(move || Tracer::run(theirs, period, stacks));
        let tracing = tracing
            .map_err(|error| anyhow!("can't start a thread: {error}\nhint: raise `ulimit -u`"))?;
        let children_time_before = is_whole_run.then(children_time);
        Ok((
            Self {
                shared,
                tracing: Some(tracing),
                counts_kernel,
                children_time_before,
                has_paused: false,
            },
            setup,
        ))
    }

    /// The first call comes when a launched command has made its exec.
    fn start(&self) {
        if self.shared.advance(Phase::Ticking) {
            self.tracing
                .iter()
                .for_each(|tracing| tracing.thread().unpark());
        }
    }

    fn stop(&mut self) {
        self.shared.advance(Phase::Over);
        if let Some(tracing) = self.tracing.take() {
            tracing.thread().unpark();
            let _ = tracing.join();
        }
    }

    fn deliver(&self, horizon: Option<u64>, accept: Accept<'_>) -> u64 {
        let _ = self.shared.wakeup.read();
        let (horizon, ready) = {
            let queue = &mut self.shared.targets().queue;
            let horizon = horizon.map_or(u64::MAX, |now| now.min(queue.horizon));
            (horizon, queue.take_before(horizon))
        };
        ready
            .into_iter()
            .for_each(|entry| entry.deliver(&self.counts_kernel, accept));
        horizon
    }
}

impl Source for Timer {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.shared.wakeup.as_fd()]
    }

    fn tick(&self) -> Option<Duration> {
        Some(if self.shared.phase() == Phase::Waiting {
            Duration::ZERO
        } else {
            DRAINING
        })
    }

    fn set_sampling(&mut self, is_on: bool) {
        self.children_time_before
            .take_if(|_| self.has_paused && is_on);
        self.has_paused |= !is_on;
        self.shared
            .targets()
            .set_on(is_on, machine::monotonic_now());
        self.start();
    }

    fn notice(&mut self, thread: Stamp) {
        self.shared.targets().notice(thread);
    }

    fn drain(&mut self, now: u64, accept: Accept<'_>) -> u64 {
        self.start();
        self.deliver(Some(now), accept)
    }

    fn finish(mut self: Box<Self>, accept: Accept<'_>) -> Vec<Count> {
        self.stop();
        self.deliver(None, accept);
        let targets = self.shared.targets();
        let waited_for = self
            .children_time_before
            .filter(|_| targets.ended_while_on());
        let time = targets
            .cpu_time
            .max(waited_for.map_or(0, |before| children_time().saturating_sub(before)));
        vec![
            Count {
                value: time,
                wanted: time,
                running: time,
                skipped: 0
            };
            self.counts_kernel.len()
        ]
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        self.stop();
    }
}
