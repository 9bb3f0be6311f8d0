//! Looks at where a blocked thread waits, and with `--wall` keeps each thread's timeline.

use super::{Targets, Thread};
use crate::machine;
use crate::records::{Record, Stamp};
use crate::sampler::timer::reorder::ReorderQueue;
use crate::sampler::timer::task::Activity;
use crate::sampler::timer::timeline::{Observation, Timeline};
use crate::sampler::{blocked, proc};

/// Where the timeline of the thread with that stamp sends its switches.
pub fn emitter(queue: &mut ReorderQueue, stamp: Stamp) -> impl FnMut(u64, Record<'static>) {
    move |time, record| queue.push(Stamp { time, ..stamp }, record)
}

impl Targets {
    pub(super) fn found_blocked(&mut self, tid: i32, pid: i32) {
        if cfg!(target_arch = "aarch64") && self.is_on {
            self.threads.entry(tid).and_modify(|thread| {
                thread.last_wait = proc::system_call(tid).or(thread.last_wait)
            });
        }
        if !self.is_wall || !self.is_on {
            return;
        }
        self.update_usage(tid);
        self.settle(tid, Some(true));
        // A wait is looked at once, and a young process may have loaded its libraries since.
        let mappings = self.processes.get(&pid).map(|process| &process.mappings);
        if mappings.is_some_and(|mappings| mappings.is_stale && mappings.has_other_code(tid)) {
            self.read_mappings(tid, true);
        }
        // The stack has to come after the mappings that name it, and before the wait's end.
        let time = machine::monotonic_now();
        let look = blocked::look(pid, tid, &mut self.buffer);
        // A look only counts if the thread didn't run while it lasted.
        let is_sound = self.update_usage(tid) == Some(false);
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        match look.filter(|_| is_sound) {
            Some(look) => {
                thread.stay(time);
                let stamp = Stamp {
                    time,
                    ..thread.stamp
                };
                self.queue.push(stamp, Record::Blocked(Box::new(look)));
            }
            None => thread.quiet = 0,
        }
    }

    fn observe(&self, tid: i32, is_blocked: Option<bool>) -> Option<Observation> {
        let thread = self.threads.get(&tid)?;
        let is_blocked =
            is_blocked.or_else(|| Some(thread.files.state()?.activity == Activity::Blocked))?;
        let waits = proc::status_field(tid, "voluntary_ctxt_switches")?
            .parse()
            .ok()?;
        Some(Observation {
            time: machine::monotonic_now(),
            usage: thread.usage,
            waits,
            is_blocked,
        })
    }

    /// From a thread's birth, or else from now.
    pub(super) fn begin_timeline(&mut self, tid: i32, born: Option<u64>) {
        let is_wanted = self.is_wall && self.is_on;
        let first = is_wanted.then(|| {
            born.map(|time| Observation {
                time,
                ..Observation::default()
            })
            .or_else(|| self.observe(tid, None))
        });
        let Some(thread) = self.threads.get_mut(&tid) else {
            return;
        };
        let mut emit = emitter(&mut self.queue, thread.stamp);
        (thread.timeline, thread.quiet) = (
            first
                .flatten()
                .map(|first| Timeline::begin(first, &mut emit)),
            0,
        );
    }

    /// Accounts for a thread's time up to now. `is_blocked` is asked if it isn't given.
    pub(super) fn settle(&mut self, tid: i32, is_blocked: Option<bool>) {
        let has_timeline = self
            .threads
            .get(&tid)
            .is_some_and(|thread| thread.timeline.is_some());
        let Some(now) = has_timeline
            .then(|| self.observe(tid, is_blocked))
            .flatten()
        else {
            return;
        };
        let Some(Thread {
            stamp,
            timeline: Some(timeline),
            ..
        }) = self.threads.get_mut(&tid)
        else {
            return;
        };
        log::trace!("thread {tid} has come to {now:?}");
        timeline.advance(now, &mut emitter(&mut self.queue, *stamp));
    }

    /// Accounts for the old program's time.
    pub(super) fn settle_before_exec(&mut self, tid: i32) {
        if let Some(Thread {
            stamp,
            usage,
            timeline: Some(timeline),
            ..
        }) = self.threads.get_mut(&tid)
        {
            let mut emit = emitter(&mut self.queue, *stamp);
            timeline.advance_as_far_as_known(machine::monotonic_now(), *usage, &mut emit);
        }
    }

    /// We have stopped the thread.
    pub fn found_stopped(&mut self, tid: i32) {
        self.update_usage(tid);
        if let Some(thread) = self.threads.get_mut(&tid) {
            thread.turns_at_stop = Some(thread.usage.turns);
            thread.timeline.iter_mut().for_each(Timeline::discount_stop);
        }
        self.settle(tid, Some(false));
    }
}
