//! Turns the parts of one thread's time into rows.

use super::clock::{Activity, Evidence, Part, Place, ThreadClock};
use super::streams::{OpenWait, WaitRow, Waited};
use crate::analyses::samples::SampleRow;
use crate::collect::Context;
use crate::profile::{Cause, CauseId, Placeholder, StackId, ThreadId, Wait, WaitKind};

pub struct PartWriter<'a> {
    pub thread: ThreadId,
    pub cpu: u32,
    /// The index of the event `wall`.
    pub wall: u16,
    pub context: &'a mut Context,
}

impl PartWriter<'_> {
    /// The most running time that one sample stands for.
    fn reach(&self) -> u64 {
        self.context.settings.sample_reach.unwrap_or(u64::MAX)
    }

    /// Writes the blocked time that is due by `time`.
    pub fn write_blocked(&mut self, clock: &mut ThreadClock, time: u64) {
        clock
            .take_blocked(time)
            .for_each(|part| self.write(part, None, Evidence::None));
    }

    /// Gives the running and preempted time so far to the stack of the thread's latest sample.
    pub fn write_runnable(&mut self, clock: &mut ThreadClock) {
        let stack = clock.last_stack;
        clock
            .take_runnable(self.reach())
            .for_each(|(part, evidence)| self.write(part, stack, evidence));
    }

    /// Writes the running time of a thread whose samples stay away, so that it doesn't pile up.
    pub fn write_unsampled(&mut self, clock: &mut ThreadClock) {
        if clock.unclaimed() / 4 > self.reach() {
            clock
                .take_runnable(0)
                .for_each(|(part, _)| self.write(part, None, Evidence::None));
        }
    }

    pub fn write_open(&mut self, part: Part, place: Place) {
        let so_far = self.wait_row(part, place);
        self.context.segment.push(OpenWait {
            so_far,
            is_over: false,
        });
    }

    pub fn write_over(&mut self) {
        self.context.segment.push(OpenWait::over(self.thread));
    }

    fn wait_row(&mut self, part: Part, Place { stack, cause }: Place) -> WaitRow {
        let began = self.context.segment.since_start(part.began);
        WaitRow::from(Waited {
            start: self.context.segment.time(part.start),
            length: part.duration,
            thread: self.thread,
            stack,
            cpu: self.cpu,
            wait: Wait {
                began,
                ..part.wait(cause)
            },
        })
    }

    fn runnable_stack(&mut self, sampled: Option<StackId>, evidence: Evidence) -> StackId {
        match (sampled, evidence) {
            (Some(stack), Evidence::Sample) => stack,
            (None, Evidence::Sample) => self.context.placeholder(None, Placeholder::NeverSampled),
            (callers, Evidence::Nearby) => {
                self.context.placeholder(callers, Placeholder::Unsampled)
            }
            (_, Evidence::None) => self.context.placeholder(None, Placeholder::Unsampled),
        }
    }

    fn write(&mut self, part: Part, sampled: Option<StackId>, evidence: Evidence) {
        let place = match part.activity {
            Activity::Running => {
                let (stack, time) = (
                    self.runnable_stack(sampled, evidence),
                    self.context.segment.time(part.start),
                );
                let (weight, thread, cpu, event) =
                    (part.duration, self.thread, self.cpu, self.wall);
                return self.context.segment.push(SampleRow {
                    time,
                    weight,
                    thread,
                    stack,
                    cpu,
                    event,
                });
            }
            Activity::Preempted | Activity::Throttled => Place {
                stack: self.runnable_stack(sampled, evidence),
                cause: preempted(part.activity == Activity::Throttled, self.context),
            },
            blocked => place_of_wait(blocked, self.context),
        };
        let row = self.wait_row(part, place);
        self.context.segment.push(row);
    }
}

pub fn preempted(is_throttled: bool, context: &mut Context) -> CauseId {
    let object = is_throttled.then(|| Cause::QUOTA.into());
    context.segment.cause(Cause {
        kind: WaitKind::Preempted,
        object,
    })
}

/// With a frame that says so, if it was missed.
pub fn place_of_wait(activity: Activity, context: &mut Context) -> Place {
    match activity {
        Activity::Blocked(Some(place)) => place,
        Activity::BlockedLike(place) => Place {
            stack: context.placeholder(Some(place.stack), Placeholder::TooShort),
            ..place
        },
        _ => Place {
            stack: context.placeholder(None, Placeholder::TooShort),
            cause: context.segment.cause(Cause::default()),
        },
    }
}
