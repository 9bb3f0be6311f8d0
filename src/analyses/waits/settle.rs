//! Turns a wait that has ended into parts, once all that can be known of it has come in.

use super::blame::{self, Found, Inquiry, State};
use super::clock::{Activity, Part, Place, WINDOW};
use super::history::Culprit;
use super::objects;
use super::parts::{place_of_wait, preempted};
use super::threads::Threads;
use crate::collect::Context;
use crate::profile::{Blame, CauseId, Doing, Engine, Placeholder, WaitKind};
use crate::sampler::Quotas;
use crate::text::Text;

/// A short wait is followed at one instant in each so many nanoseconds.
const STEP: u64 = 1_000_000;
/// A shorter wait for a CPU isn't worth asking a cgroup about.
pub const LEAST_THROTTLE: u64 = 1_000_000;

pub struct Settler<'a> {
    pub threads: &'a mut Threads,
    pub active: &'a [i32],
    pub quotas: &'a mut Quotas,
    pub context: &'a mut Context,
    pub now: u64,
}

impl Settler<'_> {
    fn inquiry(&self) -> Inquiry<'_> {
        let settings = &self.context.settings;
        Inquiry {
            threads: self.threads,
            active: self.active,
            is_rough: settings.run.engine == Engine::Timer,
            sees_all: settings.threads.is_empty(),
            now: self.now,
        }
    }

    /// The earliest of a thread's that isn't settled.
    pub fn settle(&mut self, tid: i32) -> Option<()> {
        let history = &self.threads.get(&tid)?.history;
        let at = history.waits.len() - history.unsettled;
        let wait = history.waits.get(at)?;
        let mut suspects = self.threads[&tid].suspects;
        let culprits = self.inquiry().culprits(tid, wait, &mut suspects);
        let [mut blocked, mut queued] = wait.ended.part.split_at(wait.woke());
        if let Some(name) = self.child_name(blocked.activity, culprits.first()) {
            let cause = self.context.segment.cause(objects::child(name));
            if let Activity::Blocked(Some(place)) | Activity::BlockedLike(place) =
                &mut blocked.activity
            {
                place.cause = cause;
            }
        }
        let mut parts = Vec::new();
        let starts = || {
            culprits
                .iter()
                .skip(1)
                .map(|culprit| culprit.since.clamp(blocked.start, blocked.end()))
        };
        let stretches = std::iter::zip(
            [blocked.start].into_iter().chain(starts()),
            starts().chain([blocked.end()]),
        );
        for (index, (start, end)) in stretches
            .enumerate()
            .filter(|(_, (start, end))| start < end)
        {
            self.divide(
                tid,
                blocked.between(start, end),
                culprits.get(index).copied(),
                &mut parts,
            );
        }

        let thread = self.threads.get_mut(&tid)?;
        (thread.history.waits[at].culprits, thread.suspects) = (culprits, suspects);
        thread.history.unsettled -= 1;
        if queued.duration > 0 {
            let stretch = queued.start..queued.end();
            let is_throttled = queued.duration >= LEAST_THROTTLE
                && self.quotas.explains(thread.pid, stretch.clone());
            let Place { stack, .. } = place_of_wait(blocked.activity, self.context);
            queued.activity = Activity::Blocked(Some(Place {
                stack,
                cause: preempted(is_throttled, self.context),
            }));
            thread.busy[1].add(thread.id, stretch, &mut self.context.segment);
            parts.push(queued);
        }
        if !thread.is_kernels {
            parts.into_iter().for_each(|part| thread.clock.add(part));
        }
        Some(())
    }

    fn child_name(&self, activity: Activity, culprit: Option<&Culprit>) -> Option<Text> {
        let cause = self
            .context
            .segment
            .cause_of(blame::place_of(activity)?.cause);
        let child = self
            .threads
            .get(&culprit?.tid)
            .filter(|_| cause.kind == WaitKind::Child)?;
        self.context.tasks.process_name(child.pid).cloned()
    }

    fn divide(&mut self, tid: i32, part: Part, culprit: Option<Culprit>, parts: &mut Vec<Part>) {
        let Some(culprit) = culprit else {
            return parts.push(part);
        };
        if part.longest >= WINDOW {
            let thread = self.threads.get(&culprit.tid).and_then(|thread| thread.id);
            let blame = thread.map(|thread| Blame {
                thread,
                is_inferred: culprit.is_inferred,
                doing: None,
            });
            let mut whole = part;
            whole.blame = blame;
            return parts.push(whole);
        }
        let (steps, stretch) = (part.duration.div_ceil(STEP), part.start..part.end());
        let cause = blame::place_of(part.activity).map_or(CauseId(u32::MAX), |place| place.cause);
        for step in 0..steps {
            let [start, end] =
                [step, step + 1].map(|step| part.start + part.duration * step / steps);
            // The low bits of a time are as good as random, and the middle would always miss what
            // comes at the start or the end.
            let instant = start + (start ^ end).wrapping_mul(0x9e37_79b9_7f4a_7c15) % (end - start);
            let found = self
                .inquiry()
                .follow(tid, culprit, instant, stretch.clone());
            let mut piece = part.between(start, end);
            piece.blame = found.and_then(|found| self.describe(found, cause));
            parts.push(piece);
        }
    }

    fn describe(
        &mut self,
        Found {
            tid,
            thread,
            is_inferred,
            state,
        }: Found,
        awaited: CauseId,
    ) -> Option<Blame> {
        let doing = match state {
            State::Blocked(activity) => {
                let Place { stack, cause } = place_of_wait(activity, self.context);
                Doing {
                    stack,
                    cause: Some(cause),
                }
            }
            State::Running(sample) | State::Preempted(sample) => {
                let is_running = matches!(state, State::Running(_));
                let culprit = self.threads.get_mut(&tid)?;
                let stack = sample
                    .filter(|_| !is_running)
                    .or_else(|| blame::stack_meanwhile(culprit, awaited, sample));
                Doing {
                    stack: stack.unwrap_or_else(|| {
                        self.context.placeholder(None, Placeholder::NeverSampled)
                    }),
                    cause: (!is_running).then(|| preempted(false, self.context)),
                }
            }
        };
        Some(Blame {
            thread,
            is_inferred,
            doing: Some(doing),
        })
    }
}
