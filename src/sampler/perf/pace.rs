//! Decides how often to look at blocked threads. Each round takes a CPU from someone, and the more
//! the waits are alike, the better those that are caught stand for the others.

use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::address::RuntimeAddress;
use crate::records::{Awaited, Blocked};

/// A wait that is longer than this gets a stack.
const TICK: Duration = Duration::from_millis(1);

/// From so many waits a second on, rounds come this often.
const BUSY: (u64, Duration) = (5000, Duration::from_millis(5));
/// The same, while each thread keeps waiting at one place, as in an event loop.
const STEADY: (u64, Duration) = (500, Duration::from_millis(12));

/// In nanoseconds: how often the rate is measured.
const INTERVAL: u64 = 50_000_000;

/// A surprise undoes so many looks without one, and it takes that many to be steady.
const SURPRISE: u32 = 8;

#[derive(Default)]
pub struct Pace {
    /// How many waits have begun since this time.
    waits: u64,
    counted_from: u64,
    rate: u64,
    /// By thread: its stack pointer at the last look.
    places: FxHashMap<i32, RuntimeAddress>,
    repeats: u32,
}

impl Pace {
    pub fn tick(&self) -> Duration {
        match self.rate {
            rate if rate >= STEADY.0 && self.repeats >= SURPRISE => STEADY.1,
            rate if rate >= BUSY.0 => BUSY.1,
            _ => TICK,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.rate >= BUSY.0
    }

    pub fn count_wait(&mut self) {
        self.waits += 1;
    }

    pub fn forget(&mut self, tid: i32) {
        self.places.remove(&tid);
    }

    pub fn note(&mut self, tid: i32, found: &Blocked) {
        let Blocked::At { sp, awaited, .. } = found else {
            return;
        };
        // Who is to blame for a lock is found out from each wait.
        let is_lock = matches!(awaited, Awaited::Futex(_));
        self.repeats = match self.places.insert(tid, *sp) {
            None => self.repeats,
            Some(earlier) if earlier == *sp && !is_lock => (self.repeats + 1).min(4 * SURPRISE),
            Some(_) => self.repeats.saturating_sub(SURPRISE),
        };
    }

    pub fn end_round(&mut self, now: u64) {
        if now > self.counted_from + INTERVAL {
            let elapsed = now - std::mem::replace(&mut self.counted_from, now);
            self.rate = std::mem::take(&mut self.waits) * 1_000_000_000 / elapsed;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounds_are_rare_only_while_waits_are_many_and_alike() {
        let (mut pace, mut now) = (Pace::default(), 0);
        let mut second_of = |waits: u64, places: u64| {
            for wait in 0..waits {
                pace.count_wait();
                pace.note(
                    1,
                    &Blocked::At {
                        sp: RuntimeAddress(wait % places),
                        pc: RuntimeAddress(0),
                        stack: Vec::new(),
                        awaited: Awaited::Time,
                        timeout: Default::default(),
                    },
                );
            }
            now += 1_000_000_000;
            pace.end_round(now);
            pace.tick().as_millis()
        };
        let ticks = [(100, 1), (1000, 1), (1000, 2), (9000, 2)]
            .map(|(waits, places)| second_of(waits, places));
        assert_eq!(ticks, [1, 12, 1, 5]);
    }
}
