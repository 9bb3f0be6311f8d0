//! A request that a thread stop, and what its answer says of where the thread was at the tick.

use std::ops::Range;

use super::task::Usage;

/// The most nanoseconds from a timer's expiry to its thread's first instruction, on a CPU that is
/// awake.
const PROMPT_WAKEUP: u64 = 80_000;

#[derive(Debug)]
pub struct Request {
    pub tick: u64,
    /// How many ticks its sample stands for.
    pub ticks: u64,
    pub time: u64,
    pub usage: Usage,
    /// When one of our threads took the CPU that it was last on, if one did: no earlier, and no
    /// later.
    pub displaced: Option<Range<u64>>,
    /// It can only stop once the tracer sleeps.
    pub shares_our_cpu: bool,
}

impl Request {
    /// Whether the thread was running at the tick. Otherwise it was waiting for a CPU, mostly at
    /// the end of a system call that took none of its time.
    pub fn was_running(
        &self,
        stopped: Usage,
        now: u64,
        was_preempted: impl FnOnce() -> bool,
    ) -> bool {
        let queued = stopped.queued.saturating_sub(self.usage.queued);
        let has_queued_since = |time: &Range<u64>| {
            (self.time.saturating_sub(time.end)..=now.saturating_sub(time.start)).contains(&queued)
        };
        stopped.turns == self.usage.turns
            || (self.displaced.as_ref().is_some_and(has_queued_since) && was_preempted())
    }

    /// An idle CPU of a virtual machine can wake late, and then for our timer and the program's at
    /// once.
    pub fn was_on_time(&self) -> bool {
        self.displaced
            .as_ref()
            .is_some_and(|time| time.end.saturating_sub(time.start) < PROMPT_WAKEUP)
    }

    /// How many more ticks the thread has run through, in a system call that nothing interrupts.
    pub fn later_ticks(&self, usage: Usage, now: u64, tick: u64) -> u64 {
        let share = usage.running.saturating_sub(self.usage.running) as f64
            / now.saturating_sub(self.time).max(1) as f64;
        (tick.saturating_sub(self.tick) as f64 * share.min(1.0)).round() as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_thread_that_we_took_the_cpu_from_may_have_queued() {
        let was_running = |displaced, turns, queued, was_preempted| {
            let request = Request {
                tick: 0,
                ticks: 1,
                time: 1_020_000,
                usage: Usage::default(),
                displaced,
                shares_our_cpu: false,
            };
            request.was_running(
                Usage {
                    running: 0,
                    queued,
                    turns,
                },
                1_050_000,
                || was_preempted,
            )
        };
        assert!(
            was_running(None, 0, 0, false)
                && was_running(Some(990_000..1_000_000), 1, 45_000, true)
        );
        assert!(
            !was_running(None, 1, 45_000, true),
            "it was waiting for another CPU"
        );
        assert!(
            !was_running(Some(990_000..1_000_000), 1, 900_000, true),
            "it was waiting before we came"
        );
        assert!(
            !was_running(Some(990_000..1_000_000), 1, 5_000, true),
            "it woke after we came"
        );
        assert!(
            !was_running(Some(990_000..1_000_000), 1, 45_000, false),
            "it woke as we came"
        );
    }
}
