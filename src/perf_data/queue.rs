//! Puts records in time order.
//!
//! perf copies each CPU's ring in turn, and marks the end of each round. A record of the next round
//! can be older than some of this one, but not than any of the round before. So those are released
//! when a round ends.

use std::collections::VecDeque;

use super::blocks::Raw;

pub struct Waiting {
    pub time: u64,
    /// Which of the attributes it belongs to.
    pub attributes: u32,
    pub record: Raw,
}

#[derive(Default)]
pub struct Queue {
    waiting: VecDeque<Waiting>,
    /// How many at the front have been released.
    released: usize,
    pub latest: u64,
    /// The earliest time other than the 0 of what perf found when it started.
    pub earliest: Option<u64>,
    latest_of_last_round: u64,
}

impl Queue {
    pub fn push(&mut self, waiting: Waiting) {
        if waiting.time != 0 {
            self.latest = self.latest.max(waiting.time);
            self.earliest = Some(
                self.earliest
                    .map_or(waiting.time, |earliest| earliest.min(waiting.time)),
            );
        }
        self.waiting.push_back(waiting);
    }

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    fn release(&mut self, count: impl FnOnce(&[Waiting]) -> usize) {
        let waiting = self.waiting.make_contiguous();
        waiting.sort_by_key(|waiting| waiting.time);
        self.released = count(waiting);
    }

    pub fn end_round(&mut self) {
        // The records of time 0 wait for the others, so that the first release knows when the
        // recording began.
        if let limit @ 1.. = std::mem::replace(&mut self.latest_of_last_round, self.latest) {
            self.release(|waiting| waiting.partition_point(|waiting| waiting.time <= limit));
        }
    }

    /// For files without rounds, which have no promise of order but mostly keep it.
    pub fn release_older_half(&mut self) {
        self.release(|waiting| waiting.len().div_ceil(2));
    }

    pub fn release_all(&mut self) {
        self.release(<[Waiting]>::len);
    }

    pub fn has_released(&self) -> bool {
        self.released > 0
    }

    pub fn pop(&mut self) -> Option<Waiting> {
        self.released = self.released.checked_sub(1)?;
        self.waiting.pop_front()
    }
}
