//! Reads how long threads have waited for a CPU, soon after they wake.
//!
//! A switch only says when a thread got its CPU, and not when it was woken. `schedstat` has the sum
//! of the times in between, and anyone may read it.

use std::time::{Duration, Instant};

use procfs_core::FromRead;
use procfs_core::process::Schedstat;
use rustc_hash::FxHashMap;

use crate::machine;
use crate::records::{Clue, Input, Record, Stamp};

/// In nanoseconds. After a wait this long, a reading of its own gives the moment of its wake-up.
const LONG_WAIT: u64 = 300_000;
/// Shorter ones share a reading that comes this often.
const INTERVAL: u64 = 8_000_000;
/// The most time that one round spends reading.
const BUDGET: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Thread {
    blocked_at: Option<u64>,
    read_at: u64,
    is_due: bool,
    /// A reading that the records have yet to catch up with.
    held: Option<Input<'static>>,
}

#[derive(Default)]
pub struct Queueing {
    threads: FxHashMap<i32, Thread>,
    /// Those that have woken since their last reading, and those whose readings are held.
    woken: FxHashMap<i32, Stamp>,
    holding: Vec<i32>,
}

impl Queueing {
    /// Sees each input before it is passed on.
    #[inline]
    pub fn follow(
        &mut self,
        &Input { stamp, ref record }: &Input<'_>,
        accept: &mut impl FnMut(Input<'_>),
    ) {
        if !matches!(
            record,
            Record::SwitchIn | Record::SwitchOut { .. } | Record::Exit
        ) {
            return;
        }
        let thread = self.threads.entry(stamp.tid).or_default();
        (thread.held.take_if(|held| held.stamp.time <= stamp.time))
            .into_iter()
            .for_each(accept);
        match record {
            Record::Exit => _ = self.threads.remove(&stamp.tid),
            Record::SwitchOut {
                is_preempted: false,
            } => {
                thread.blocked_at = Some(stamp.time);
                // The first reading is the one that the others count from.
                if thread.read_at == 0 {
                    self.woken.insert(stamp.tid, stamp);
                }
            }
            _ => {
                if let Some(began) = thread.blocked_at.take() {
                    thread.is_due |= stamp.time.saturating_sub(began) >= LONG_WAIT;
                    self.woken.insert(stamp.tid, stamp);
                }
            }
        }
    }

    /// Passes on the last round's readings, and takes new ones.
    pub fn end_round(&mut self, accept: &mut impl FnMut(Input<'_>)) {
        for tid in self.holding.drain(..) {
            (self
                .threads
                .get_mut(&tid)
                .and_then(|thread| thread.held.take()))
            .into_iter()
            .for_each(&mut *accept);
        }
        let (start, now) = (Instant::now(), machine::monotonic_now());
        self.woken.retain(|&tid, &mut stamp| {
            let Some(thread) = self.threads.get_mut(&tid) else {
                return false;
            };
            if !(thread.is_due || now >= thread.read_at + INTERVAL) || start.elapsed() > BUDGET {
                return true;
            }
            let sums = Schedstat::from_file(format!("/proc/{}/task/{tid}/schedstat", stamp.pid));
            (thread.read_at, thread.is_due) = (machine::monotonic_now(), false);
            // A kernel that keeps no such sums gives zeros.
            thread.held = sums.ok().filter(|sums| sums.pcount > 0).map(|sums| Input {
                stamp: Stamp {
                    time: thread.read_at,
                    ..stamp
                },
                record: Record::Clue(Clue::Queued(sums.run_delay)),
            });
            self.holding.push(tid);
            false
        });
    }
}
