//! Finds who made a thread wait, and for a short wait what that one was doing.
//!
//! A mutex's holder, a joined thread, a named child and the scheduler's wake-ups are certain.
//! Otherwise the waker was on a CPU at the moment of the wake-up, and is among those who can end
//! such a wait. If that leaves one thread, it is the one. If it leaves more, nobody is named.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use super::clock::{Activity, Place};
use super::history::{Culprit, DEPTH, PastWait};
use super::suspects::Suspects;
use super::threads::{Thread, Threads};
use super::wakers::Circle;
use crate::profile::{CauseId, StackId, ThreadId};
use crate::records::WakeContext;

/// In nanoseconds. A thread enters an idle CPU's queue only once that has woken, and by then its
/// waker may have left its own.
const WAKING: u64 = 150_000;
/// It can be this much earlier or later, though seldom.
const DOUBT: [u64; 2] = [1_500_000, 300_000];
/// The timer engine places switches only this well.
const ROUGHNESS: u64 = 6_000_000;
/// A parent is woken as late as this after its child's exit is reported: first its memory is freed.
const TEARDOWN: u64 = 100_000_000;
/// With more threads at work than this, only the waits that were caught are worth a search.
const MOST_ACTIVE: usize = 64;
const LONGEST_CHAIN: usize = 16;

pub struct Inquiry<'a> {
    pub threads: &'a Threads,
    /// Those that have run lately, and those that have lately exited or made an exec.
    pub active: &'a [i32],
    pub is_rough: bool,
    /// Whether every thread that shares memory with a recorded one is recorded too.
    pub sees_all: bool,
    pub now: u64,
}

/// The end of a chain of waits, at one instant.
pub struct Found {
    pub tid: i32,
    pub thread: ThreadId,
    pub is_inferred: bool,
    pub state: State,
}

pub enum State {
    /// With its sample from during the wait, if it has one.
    Running(Option<StackId>),
    Preempted(Option<StackId>),
    Blocked(Activity),
}

impl Inquiry<'_> {
    fn is_in(&self, circle: Circle, waiter: &Thread, other: &Thread) -> bool {
        match circle {
            Circle::Siblings | Circle::Users(_) => other.pid == waiter.pid,
            Circle::Anyone => !other.is_kernels,
            Circle::Processes(pids) => {
                let is_peer = |pid| pid > 0 && pids.contains(&pid);
                is_peer(other.pid) || is_peer(other.ppid)
            }
            Circle::Unknown | Circle::Nobody | Circle::Thread(_) | Circle::Child(_) => false,
        }
    }

    /// When its waker can have been at work. `None` if that is too long ago to know who was.
    fn window(&self, wait: &PastWait) -> Option<Range<u64>> {
        let (part, slack) = (wait.ended.part, if self.is_rough { ROUGHNESS } else { 0 });
        let bounds = if self.is_rough {
            0..0
        } else {
            wait.delay_bounds.clone()
        };
        let start = (part.end() - bounds.end)
            .saturating_sub(WAKING + slack)
            .max(part.began);
        (start + DEPTH >= self.now).then(|| start..part.end() - bounds.start + slack)
    }

    fn only_one_running(&self, tid: i32, wait: &PastWait, suspects: &mut Suspects) -> Option<i32> {
        let (waiter, window) = (&self.threads[&tid], self.window(wait)?);
        let is_estimate = matches!(wait.ended.part.activity, Activity::BlockedLike(_));
        if !self.sees_all || (is_estimate && self.active.len() > MOST_ACTIVE) {
            return None;
        }
        let (part, circle) = (wait.ended.part, wait.ended.wakers.circle);
        let wider = window.start.saturating_sub(DOUBT[0]).max(part.began)
            ..(window.end + DOUBT[1]).min(part.end()).max(window.end);
        let others = self.active.iter().filter(|other| **other != tid);
        let mut around: SmallVec<[_; 8]> = others
            .filter_map(|other| Some((*other, self.threads.get(other)?)))
            .filter(|(_, it)| self.is_in(circle, waiter, it) && it.ran_within(&wider))
            .collect();
        if let Circle::Users(lock) = circle
            && around.iter().any(|(_, it)| it.locks.contains(&lock))
        {
            around.retain(|(_, it)| it.locks.contains(&lock));
        }
        let near = around.iter().filter(|(_, it)| it.ran_within(&window));
        let near: SmallVec<[_; 8]> = near.map(|(other, _)| *other).collect();
        suspects.judge(&near, around.len())
    }

    /// The child whose end came last before the wake-up.
    fn last_child(&self, tid: i32, wait: &PastWait) -> Option<i32> {
        let (parent, part) = (self.threads[&tid].pid, wait.ended.part);
        let slack = if self.is_rough { ROUGHNESS } else { 0 };
        let stretch =
            part.began
                .max(part.end().saturating_sub(TEARDOWN + wait.delay))
                .saturating_sub(WAKING)..=part.end() - wait.delay_bounds.start + slack;
        let ended = |&other: &i32| {
            let thread = self
                .threads
                .get(&other)
                .filter(|it| it.ppid == parent && it.pid == other)?;
            let time = thread.ended?;
            // An exit comes before an exec, which only ends a `vfork`.
            stretch
                .contains(&time)
                .then_some((thread.has_exited, time, other))
        };
        self.active
            .iter()
            .filter_map(ended)
            .max()
            .map(|(.., child)| child)
    }

    /// For a wait of `tid`'s that has ended.
    pub fn culprits(
        &self,
        tid: i32,
        wait: &PastWait,
        suspects: &mut Suspects,
    ) -> SmallVec<[Culprit; 1]> {
        let (part, wakers) = (wait.ended.part, wait.ended.wakers);
        let is_known = |other: &i32| {
            *other != tid && self.threads.get(other).is_some_and(|it| it.id.is_some())
        };
        let mut holders = wait.culprits.clone();
        holders.retain(|holder| is_known(&holder.tid) && holder.since < wait.woke());
        if !holders.is_empty() {
            return holders;
        }
        let certain = |tid| Some((tid, false));
        let found = match (wakers.circle, wait.wake) {
            (Circle::Nobody, _) => None,
            (Circle::Thread(other) | Circle::Child(Some(other)), _) => certain(other),
            // Its last thread may not be the one that did its work.
            (Circle::Child(None), Some(wake)) if wake.context == WakeContext::Task => {
                let child = self
                    .threads
                    .get(&wake.tid)
                    .filter(|it| it.ppid == self.threads[&tid].pid);
                child.and_then(|child| certain(child.pid))
            }
            (_, Some(wake)) if wake.context == WakeContext::Task => certain(wake.tid),
            (circle @ Circle::Processes(_), Some(wake))
                if wake.context == WakeContext::SoftInterrupt =>
            {
                let sender = self
                    .threads
                    .get(&wake.tid)
                    .filter(|it| self.is_in(circle, &self.threads[&tid], it));
                sender.and(certain(wake.tid))
            }
            (_, Some(_)) => None,
            _ if !wait.was_woken
                || wakers.may_have_timed_out(part.began, part.end() - wait.delay_bounds.start) =>
            {
                None
            }
            (Circle::Child(None), None) => self.last_child(tid, wait).map(|child| (child, true)),
            (_, None) => self
                .only_one_running(tid, wait, suspects)
                .map(|other| (other, true)),
        };
        match found.filter(|(other, _)| is_known(other)) {
            Some((tid, is_inferred)) => smallvec![Culprit {
                since: part.start,
                tid,
                is_inferred
            }],
            None => SmallVec::new(),
        }
    }

    /// Follows the waits from `culprit` on, as they were at `time`. `stretch` is when it was the
    /// culprit of `waiter`.
    pub fn follow(
        &self,
        waiter: i32,
        mut culprit: Culprit,
        time: u64,
        mut stretch: Range<u64>,
    ) -> Option<Found> {
        let (mut chain, mut is_inferred): (SmallVec<[i32; 4]>, _) = (smallvec![waiter], false);
        loop {
            let thread = self.threads.get(&culprit.tid)?;
            is_inferred |= culprit.is_inferred;
            chain.push(culprit.tid);
            let sample = || thread.history.sample_near(time, &stretch);
            let state = match (thread.history.wait_at(time), thread.clock.present()) {
                (Some((wait, _)), _) if time >= wait.woke() => {
                    State::Preempted(place_of(wait.ended.part.activity).map(|it| it.stack))
                }
                (Some((wait, is_settled)), _) => {
                    let next = wait
                        .culprit_at(time)
                        .filter(|next| !chain.contains(&next.tid));
                    if let Some(next) = next.filter(|_| is_settled && chain.len() < LONGEST_CHAIN) {
                        stretch = stretch.start.max(next.since)..stretch.end.min(wait.woke());
                        culprit = next;
                        continue;
                    }
                    State::Blocked(wait.ended.part.activity)
                }
                (None, Some((activity, since))) if activity.is_blocked() && since <= time => {
                    State::Blocked(activity)
                }
                _ if thread.ran_within(&(time..time)) => State::Running(sample()),
                _ => State::Preempted(sample()),
            };
            return Some(Found {
                tid: culprit.tid,
                thread: thread.id?,
                is_inferred,
                state,
            });
        }
    }
}

pub fn place_of(activity: Activity) -> Option<Place> {
    match activity {
        Activity::Blocked(place) => place,
        Activity::BlockedLike(place) => Some(place),
        Activity::Running | Activity::Preempted | Activity::Throttled => None,
    }
}

/// The stack of a thread that others wait for, with `cause`. Samples strike evenly, so the last one
/// that fell within such a wait stands for the waits that have none.
pub fn stack_meanwhile(
    thread: &mut Thread,
    cause: CauseId,
    sample: Option<StackId>,
) -> Option<StackId> {
    let examples = &mut thread.history.examples;
    let known = examples.iter().position(|&(known, _)| known == cause);
    let stack = sample.or(known.map(|at| examples[at].1))?;
    match known {
        Some(at) => examples[at].1 = stack,
        None if examples.len() < MOST_ACTIVE => examples.push((cause, stack)),
        None => examples[cause.index() % MOST_ACTIVE] = (cause, stack),
    }
    Some(stack)
}
