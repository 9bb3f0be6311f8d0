//! The recorder's main loop: drains the rings, and starts, pauses and stops sampling.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::descendants::describe_left_running;
use super::meanwhile::meanwhile;
use super::signals::Asked;
use super::{CallCounter, Child, Request, Server, Session, Signals, proc};
use crate::profile::Count;
use crate::records::Input;
use crate::units::show_nanoseconds;

/// The longest that a record waits in its ring.
const TICK: Duration = Duration::from_millis(100);

/// How long a command may take to wind up after a signal that we passed on, and still be sampled.
const WIND_UP: Duration = Duration::from_secs(1);

/// How long descendants may outlive the program without a word, as the end of a pipe does.
const STRAGGLING: Duration = Duration::from_millis(100);

/// How often they are looked for.
const DESCENDANTS_TICK: Duration = Duration::from_millis(10);

/// Where inputs go. It must never keep the loop waiting.
pub trait Consumer {
    fn accept(&mut self, input: Input<'_>);
    /// The inputs so far are all there are for now.
    fn end_round(&mut self);
    /// It has reached a limit, or can't go on.
    fn wants_stop(&self) -> bool;
    fn set_paused(&mut self, is_paused: bool);
    /// How much has been recorded, in words.
    fn progress(&self) -> String;
}

#[derive(Default)]
pub struct Limits {
    pub delay: Option<Duration>,
    /// Time spent paused doesn't count.
    pub duration: Option<Duration>,
    pub starts_paused: bool,
    /// The run ends when these processes have.
    pub attached: Vec<i32>,
    pub descendants: OnDescendants,
}

/// What to do about those that outlive the command or the attached processes.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum OnDescendants {
    /// The command only says how long to sample something else.
    #[default]
    Ignore,
    Tell,
    Wait,
}

/// What steers a run, and what is steered along with its session.
#[derive(Clone, Copy)]
pub struct Controls<'a> {
    pub limits: &'a Limits,
    pub signals: &'a Signals,
    pub server: Option<&'a Server>,
    pub counter: Option<&'a CallCounter>,
    /// Tells the user why the recording goes on.
    pub note: fn(&str),
}

pub struct Finished {
    pub ended: Ended,
    /// Each event's total.
    pub counts: Vec<Count>,
    /// For how long sampling was off.
    pub paused: Duration,
    /// The target's processes that were still there.
    pub living: Vec<i32>,
    /// What the recording says of them, if it ended by itself.
    pub left_running: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ended {
    /// The command or the attached processes ended.
    ByItself,
    BySignal,
    /// A limit was reached, or `sampler control stop` said so.
    Early,
}

/// How long sampling has been on.
struct Stopwatch<'a> {
    total: Duration,
    since: Option<Instant>,
    was_off: bool,
    counter: Option<&'a CallCounter>,
}

impl Stopwatch<'_> {
    fn elapsed(&self) -> Duration {
        self.total + self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn switch(&mut self, on: bool, session: &mut Session, consumer: &mut impl Consumer) {
        if on == self.since.is_some() {
            return;
        }
        session.set_sampling(on);
        consumer.set_paused(!on);
        (self.total, self.since) = (self.elapsed(), on.then(Instant::now));
        if let Some(counter) = self.counter.filter(|counter| counter.is_counting() != on) {
            // Large tables of counters take longer to read than the rings can wait.
            let drain = || {
                session.drain(|input| consumer.accept(input));
                consumer.end_round();
            };
            meanwhile(|| counter.harvest(Some(on)), drain);
        }
    }
}

fn living_in(session: &mut Session, limits: &Limits, consumer: &mut impl Consumer) -> Vec<i32> {
    match limits.descendants {
        OnDescendants::Ignore => Vec::new(),
        OnDescendants::Tell | OnDescendants::Wait => session.living(|input| consumer.accept(input)),
    }
}

/// Samples until there is a reason to stop.
pub fn run(
    mut session: Session,
    mut child: Option<&mut Child>,
    Controls {
        limits,
        signals,
        server: control,
        counter,
        note,
    }: Controls<'_>,
    consumer: &mut impl Consumer,
) -> Result<Finished> {
    const RING: u64 = 0;
    const OTHER: u64 = 1;
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    let others = [signals.as_fd()]
        .into_iter()
        .chain(control.map(AsFd::as_fd))
        .map(|descriptor| (descriptor, OTHER));
    for (descriptor, tag) in session
        .descriptors()
        .into_iter()
        .map(|descriptor| (descriptor, RING))
        .chain(others)
    {
        epoll.add(descriptor, EpollEvent::new(EpollFlags::EPOLLIN, tag))?;
    }
    let mut ready = vec![EpollEvent::empty(); session.descriptors().len() + 2];
    let mut stopwatch = Stopwatch {
        total: Duration::ZERO,
        since: None,
        was_off: false,
        counter,
    };
    let began = Instant::now();
    let mut start_at =
        (!limits.starts_paused).then(|| Instant::now() + limits.delay.unwrap_or_default());
    let (mut stop_at, mut next_check, mut handed_over) = (None, Instant::now(), Instant::now());
    // Whether a signal has come, when to say that recording goes on, and when the target ended.
    let (mut is_interrupted, mut note_at, mut gone_at) = (false, None, None::<Instant>);
    let mut living = Vec::new();
    if start_at.is_none_or(|at| at > Instant::now()) {
        consumer.set_paused(true);
        stopwatch.was_off = true;
        counter
            .into_iter()
            .for_each(|counter| counter.harvest(Some(false)));
    }
    let ended = loop {
        let now = Instant::now();
        if start_at.take_if(|at| *at <= now).is_some() {
            stopwatch.switch(true, &mut session, consumer);
        }
        let left = limits
            .duration
            .filter(|_| stopwatch.since.is_some())
            .map(|limit| limit.saturating_sub(stopwatch.elapsed()));
        if left == Some(Duration::ZERO) || consumer.wants_stop() {
            break Ended::Early;
        }
        if stop_at.is_some_and(|at| at <= now) {
            break Ended::BySignal;
        }
        if note_at.take_if(|at| *at <= now).is_some() {
            note("the command goes on after that key, and so does recording; Ctrl-C ends it");
        }
        if gone_at.is_none() && now >= next_check {
            next_check = now + TICK;
            if !limits.attached.is_empty()
                && !limits.attached.iter().any(|&pid| proc::is_alive(pid))
            {
                (gone_at, next_check) = (Some(now), now);
            }
        }
        if let Some(gone_at) = gone_at.filter(|_| now >= next_check) {
            let has_waited = now - gone_at >= STRAGGLING;
            living = living_in(&mut session, limits, consumer);
            if living.is_empty() || (limits.descendants == OnDescendants::Tell && has_waited) {
                break Ended::ByItself;
            }
            next_check = now + if has_waited { TICK } else { DESCENDANTS_TICK };
        }
        let deadlines = [start_at, stop_at, gone_at.and(Some(next_check))];
        let deadlines = deadlines.into_iter().flatten().map(|at| at - now);
        let timeout = deadlines
            .chain(left)
            .chain(session.tick())
            .fold(TICK, Duration::min);
        let count = epoll
            .wait(&mut ready, timeout.as_micros().div_ceil(1000) as u16)
            .unwrap_or(0);
        session.drain(|input| consumer.accept(input));
        // Waking the collector at every look would cost more than the looks.
        if count > 0 || handed_over.elapsed() > TICK / 5 {
            consumer.end_round();
            handed_over = Instant::now();
        }
        if ready[..count].iter().all(|event| event.data() == RING) {
            continue;
        }
        let asked = signals.handle(child.as_deref().map(Child::pid));
        let soon = Instant::now() + WIND_UP;
        match asked {
            Asked::Nothing => {}
            Asked::ByKey => note_at = Some(soon),
            Asked::End if child.is_some() && !is_interrupted => stop_at = Some(soon),
            Asked::End => stop_at = Some(now),
        }
        is_interrupted |= asked != Asked::Nothing;
        if child.take_if(|child| child.poll().is_some()).is_some() {
            if is_interrupted {
                break Ended::BySignal;
            }
            (gone_at, next_check) = (Some(Instant::now()), now);
        }
        let mut is_stopped = false;
        control.iter().for_each(|server| {
            server.serve(|request| {
                log::debug!("asked to {request:?}");
                is_stopped |= request == Request::Stop;
                stopwatch.was_off |= request == Request::Pause;
                if request != Request::Status {
                    start_at = None;
                    stopwatch.switch(request == Request::Resume, &mut session, consumer);
                }
                let state = match (stopwatch.since, start_at) {
                    _ if is_stopped => "stopped",
                    (Some(_), _) => "recording",
                    (None, Some(_)) => "waiting for its delay",
                    (None, None) => "paused",
                };
                format!(
                    "{state}: sampled for {}, {}",
                    show_nanoseconds(stopwatch.elapsed().as_nanos() as u64),
                    consumer.progress()
                )
            });
        });
        if is_stopped {
            break Ended::Early;
        }
    };
    let paused = stopwatch
        .was_off
        .then(|| began.elapsed().saturating_sub(stopwatch.elapsed()));
    if ended != Ended::ByItself {
        living = living_in(&mut session, limits, consumer);
    }
    let left_running = describe_left_running(&living).filter(|_| ended == Ended::ByItself);
    if let Some(text) = &left_running {
        consumer.accept(Input::caveat(text.as_str()));
    }
    Ok(Finished {
        ended,
        paused: paused.unwrap_or_default(),
        counts: session.finish(|input| consumer.accept(input)),
        living,
        left_running,
    })
}
