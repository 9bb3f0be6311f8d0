//! Makes up one thread's context switches from the scheduler's sums, for `--wall`.
//!
//! Whenever the thread is found off its CPU, the sums say exactly how long it has run and queued
//! since the last time, and how often it has blocked. The rest of that time was waiting. Only the
//! order within such a stretch is a guess, and a stretch is a millisecond or two.

use super::task::Usage;
use crate::records::Record;

/// More waits than this in one stretch are shown as fewer, longer ones.
const MOST_WAITS: u64 = 256;

/// Less than this between two samples is what taking them costs, in nanoseconds.
const LEAST_PREEMPTION: u64 = 150_000;

/// A thread as it was found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    pub time: u64,
    pub usage: Usage,
    /// How often it has blocked.
    pub waits: u64,
    pub is_blocked: bool,
}

pub struct Timeline {
    last: Observation,
    /// It was still in the same wait, or still in the run queue, at this time.
    quiet_until: u64,
}

impl Timeline {
    pub fn begin(first: Observation, emit: &mut impl FnMut(u64, Record<'static>)) -> Self {
        emit(first.time, Record::SwitchIn);
        if first.is_blocked {
            emit(
                first.time,
                Record::SwitchOut {
                    is_preempted: false,
                },
            );
        }
        Self {
            last: first,
            quiet_until: first.time,
        }
    }

    /// It hasn't run since it was last found.
    pub fn stay(&mut self, now: u64) {
        self.quiet_until = now;
    }

    /// Stopping a thread counts as one of its waits, and shouldn't.
    pub fn discount_stop(&mut self) {
        self.last.waits += 1;
    }

    /// The thread has gone, and its last sums with it.
    pub fn end(self, emit: &mut impl FnMut(u64, Record<'static>)) {
        if !self.last.is_blocked && self.quiet_until > self.last.time {
            emit(self.last.time, Record::SwitchOut { is_preempted: true });
            emit(self.quiet_until, Record::SwitchIn);
        }
    }

    /// For a thread that has run, and may be in the run queue now. The sums only have that time
    /// once it is over, so whatever they don't explain is left for the next stretch.
    pub fn advance_as_far_as_known(
        &mut self,
        now: u64,
        usage: Usage,
        emit: &mut impl FnMut(u64, Record<'static>),
    ) {
        let last = self.last;
        let queued = usage.queued.saturating_sub(last.usage.queued);
        let running = usage.running.saturating_sub(last.usage.running);
        let time = now.min(self.quiet_until.max(last.time + queued) + running);
        let known = Observation {
            time,
            usage,
            waits: last.waits,
            is_blocked: false,
        };
        self.advance(known, emit);
        emit(time, Record::SwitchIn);
    }

    pub fn advance(&mut self, now: Observation, emit: &mut impl FnMut(u64, Record<'static>)) {
        let last = std::mem::replace(&mut self.last, now);
        let elapsed = now.time.saturating_sub(last.time);
        let running = now
            .usage
            .running
            .saturating_sub(last.usage.running)
            .min(elapsed);
        let mut queued = now
            .usage
            .queued
            .saturating_sub(last.usage.queued)
            .min(elapsed - running);
        let new_waits = now
            .waits
            .saturating_sub(last.waits)
            .clamp(now.is_blocked.into(), MOST_WAITS);
        let waits = new_waits + u64::from(last.is_blocked);
        if waits == 0 {
            queued = elapsed - running;
        }
        let blocked = elapsed - running - queued;
        let known = if last.is_blocked {
            self.quiet_until.saturating_sub(last.time).min(blocked)
        } else {
            0
        };
        let runs = new_waits + u64::from(!now.is_blocked);
        // A wait that was found at either end is, on average, half over by then.
        let halves = 2 * waits - u64::from(last.is_blocked) - u64::from(now.is_blocked);
        let half = (blocked - known) / halves.max(1);

        let mut time = last.time + if last.is_blocked { known + half } else { 0 };
        for run in 0..runs {
            let has_woken = run > 0 || last.is_blocked;
            if queued >= LEAST_PREEMPTION {
                if has_woken {
                    emit(time, Record::SwitchIn);
                }
                emit(time, Record::SwitchOut { is_preempted: true });
                emit(time + queued / runs, Record::SwitchIn);
            } else if has_woken {
                emit(time + queued / runs, Record::SwitchIn);
            }
            time += (queued + running) / runs;
            if run < new_waits {
                emit(
                    time,
                    Record::SwitchOut {
                        is_preempted: false,
                    },
                );
                time += 2 * half;
            }
        }
        self.quiet_until = now.time;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_exec_that_is_noticed_in_the_run_queue_makes_no_wait_of_it() {
        const MS: u64 = 1_000_000;
        let usage = |running, queued| Usage {
            running: running * MS,
            queued: queued * MS,
            turns: 0,
        };
        let mut records = Vec::new();
        let mut emit = |time, record| records.push((time / MS, record));
        let mut timeline = Timeline::begin(Observation::default(), &mut emit);
        timeline.advance_as_far_as_known(300 * MS, usage(4, 150), &mut emit);
        let stopped = Observation {
            time: 606 * MS,
            usage: usage(4, 600),
            waits: 1,
            is_blocked: false,
        };
        timeline.advance(stopped, &mut emit);
        let sum = |is_preempted| -> u64 {
            let spans = records.windows(2);
            let own = spans.filter(|pair| pair[0].1 == Record::SwitchOut { is_preempted });
            own.map(|pair| pair[1].0 - pair[0].0).sum()
        };
        assert_eq!([sum(true), sum(false)], [600, 2]);
    }

    #[test]
    fn a_thread_that_goes_unobserved_keeps_the_time_that_it_was_seen_in_the_queue() {
        let mut records = Vec::new();
        let mut timeline = Timeline::begin(Observation::default(), &mut |_, _| {});
        timeline.stay(400);
        timeline.end(&mut |time, record| records.push((time, record)));
        let preempted = Record::SwitchOut { is_preempted: true };
        assert_eq!(records, [(0, preempted), (400, Record::SwitchIn)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn the_switches_come_in_order_and_give_back_the_sums(
            stretches in prop::collection::vec(
                (1..9_u64, 1..9_u64, 1..9_u64, 0..4_u64, any::<bool>()),
                1..12,
            ),
        ) {
            const MS: u64 = 1_000_000;
            let (mut records, mut now, mut blocked) = (Vec::new(), Observation::default(), 0);
            let mut emit = |time, record| records.push((time, record));
            let mut timeline = Timeline::begin(now, &mut emit);
            for (running, queued, waiting, waits, is_blocked) in stretches {
                let waits = waits.max(is_blocked.into());
                let waiting = if waits > 0 || now.is_blocked {
                    waiting * MS
                } else {
                    0
                };
                let usage = Usage {
                    running: now.usage.running + running * MS,
                    queued: now.usage.queued + queued * MS,
                    turns: 0,
                };
                timeline.stay(now.time + waiting / 3);
                now = Observation {
                    time: now.time + (running + queued) * MS + waiting,
                    usage,
                    waits: now.waits + waits,
                    is_blocked,
                };
                blocked += waiting;
                timeline.advance(now, &mut emit);
            }
            prop_assert!(
                records
                    .iter()
                    .map(|(time, _)| *time)
                    .chain([now.time])
                    .is_sorted()
            );
            let ends = records
                .iter()
                .skip(1)
                .map(|(time, _)| *time)
                .chain([now.time]);
            let spans: Vec<_> = records
                .iter()
                .zip(ends)
                .map(|((start, record), end)| (record, end - start))
                .collect();
            let of = |kind: Record<'static>| {
                spans
                    .iter()
                    .filter(move |(record, _)| **record == kind)
                    .map(|(_, length)| *length)
            };
            let [waits, preemptions] =
                [false, true].map(|is_preempted| of(Record::SwitchOut { is_preempted }));
            prop_assert_eq!(waits.clone().count() as u64, now.waits);
            for (found, wanted) in [
                (of(Record::SwitchIn).sum::<u64>(), now.usage.running),
                (preemptions.sum(), now.usage.queued),
                (waits.sum(), blocked),
            ] {
                prop_assert!(found.abs_diff(wanted) < 1000, "{found} for {wanted}");
            }
        }
    }
}
