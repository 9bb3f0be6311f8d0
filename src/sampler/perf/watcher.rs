//! Follows context switches, and looks once at each thread that is blocked when a round ends.
//!
//! A look only counts if the thread didn't run while it lasted. The next records tell, so it is
//! held until then.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::machine;
use crate::records::{Blocked, Input, Record, Stamp};
use crate::sampler::gaps::SwitchLoss;
use crate::sampler::{blocked, proc};

/// The most time that one round spends looking, so that the rings aren't neglected.
const BUDGET: Duration = Duration::from_millis(2);

struct Look {
    began: u64,
    /// Has the time when it was over.
    stamp: Stamp,
    found: Blocked,
}

impl Look {
    fn into_input(self) -> Input<'static> {
        Input {
            stamp: self.stamp,
            record: Record::Blocked(Box::new(self.found)),
        }
    }
}

#[derive(Default)]
pub struct Watcher {
    /// The processes whose families are recorded.
    roots: Vec<i32>,
    /// When each blocked thread that hasn't been looked at switched out, and those threads in
    /// order.
    unseen: FxHashMap<i32, Stamp>,
    queue: VecDeque<Stamp>,
    looks: FxHashMap<i32, Look>,
    buffer: Vec<u8>,
}

impl Watcher {
    pub fn new(roots: Vec<i32>) -> Self {
        Self {
            roots,
            ..Self::default()
        }
    }

    /// Records for the threads that were waiting when sampling came on. `now` is a moment before it
    /// did.
    pub fn already_blocked(&self, now: u64) -> Vec<Input<'static>> {
        let threads = proc::family(&self.roots)
            .into_iter()
            .flat_map(|pid| proc::threads_of(pid).into_iter().map(move |tid| (pid, tid)));
        let blocked = threads.filter(|(_, tid)| {
            proc::status_field(tid, "State")
                .is_some_and(|state| state.starts_with(['S', 'D', 'T', 't']))
        });
        blocked
            .map(|(pid, tid)| Input {
                stamp: Stamp {
                    time: now,
                    pid,
                    tid,
                    cpu: 0,
                },
                record: Record::SwitchOut {
                    is_preempted: false,
                },
            })
            .collect()
    }

    /// Passes an input on, after the look that it vouches for, if there is one.
    pub fn pass(&mut self, input: Input<'_>, accept: &mut impl FnMut(Input<'_>)) {
        let stamp = input.stamp;
        // A busy thread has often gone on to another wait by the time that we look, which is as
        // good.
        let mut take_look = || match self.looks.entry(stamp.tid) {
            Entry::Occupied(look) if look.get().began <= stamp.time => Some(look.remove()),
            _ => None,
        };
        match input.record {
            Record::SwitchOut {
                is_preempted: false,
            } => {
                take_look();
                self.unseen.insert(stamp.tid, stamp);
                self.queue.push_back(stamp);
            }
            Record::SwitchIn | Record::SwitchOut { .. } | Record::Exit => {
                self.unseen.remove(&stamp.tid);
                if let Some(look) = take_look().filter(|look| look.stamp.time < stamp.time) {
                    accept(look.into_input());
                }
            }
            Record::Sampling(false) => self.unseen.clear(),
            // Nothing can vouch for the looks any more.
            ref record if SwitchLoss::of(record) == Some(SwitchLoss::GapOpens) => {
                self.looks.clear()
            }
            _ => {}
        }
        accept(input);
    }

    /// The threads of the last round's looks haven't run since. Passes those on, and takes new
    /// ones.
    pub fn end_round(&mut self, accept: &mut impl FnMut(Input<'_>)) {
        self.looks
            .drain()
            .for_each(|(_, look)| accept(look.into_input()));
        self.queue
            .retain(|stamp| self.unseen.get(&stamp.tid) == Some(stamp));
        let start = Instant::now();
        // The newest first: a wait that has lasted a while will probably still be there next time.
        while let Some(stamp) = self.queue.pop_back_if(|_| start.elapsed() < BUDGET) {
            self.unseen.remove(&stamp.tid);
            let began = machine::monotonic_now();
            if let Some(found) = blocked::look(stamp.pid, stamp.tid, &mut self.buffer) {
                let stamp = Stamp {
                    time: machine::monotonic_now(),
                    ..stamp
                };
                self.looks.insert(
                    stamp.tid,
                    Look {
                        began,
                        stamp,
                        found,
                    },
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_counts_only_if_it_was_over_before_the_thread_ran() {
        for (woke_at, counts) in [(95, false), (101, true)] {
            let (mut watcher, mut passed) = (Watcher::default(), Vec::new());
            let stamp = |time| Stamp {
                time,
                pid: 1,
                tid: 1,
                cpu: 0,
            };
            watcher.looks.insert(
                1,
                Look {
                    began: 90,
                    stamp: stamp(100),
                    found: Blocked::Forbidden,
                },
            );
            let mut accept =
                |input: Input<'_>| passed.push(matches!(input.record, Record::Blocked(_)));
            watcher.pass(
                Input {
                    stamp: stamp(woke_at),
                    record: Record::SwitchIn,
                },
                &mut accept,
            );
            watcher.end_round(&mut accept);
            assert_eq!(
                passed,
                if counts {
                    vec![true, false]
                } else {
                    vec![false]
                }
            );
        }
    }
}
