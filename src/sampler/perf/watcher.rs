//! Follows context switches, and looks once at each thread that is blocked when a round ends.
//!
//! A look only counts if the thread didn't run while it lasted. The next records tell, so it is
//! held until then.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::pace::Pace;
use super::queueing::Queueing;
use crate::address::RuntimeAddress;
use crate::machine;
use crate::records::{Awaited, Blocked, Clue, Futex, Input, Record, Stamp};
use crate::sampler::gaps::SwitchLoss;
use crate::sampler::{blocked, proc};

/// The most time that one round spends looking, so that the rings aren't neglected.
const BUDGET: Duration = Duration::from_millis(2);

/// The holders of more mutexes than this aren't followed.
const MOST_MUTEXES: usize = 64;

/// One that a thread is waiting for.
struct Mutex {
    found_at: u64,
    /// With the time when its holder last changed.
    waiter: Stamp,
    address: RuntimeAddress,
    holder: i32,
    read_at: u64,
}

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
    /// The processes whose families are recorded. `None` is the whole machine.
    roots: Option<Vec<i32>>,
    /// When each blocked thread that hasn't been looked at switched out, and those threads in
    /// order.
    unseen: FxHashMap<i32, Stamp>,
    queue: VecDeque<Stamp>,
    last_blocked: Option<Stamp>,
    looks: FxHashMap<i32, Look>,
    buffer: Vec<u8>,
    /// By the thread that waits.
    mutexes: FxHashMap<i32, Mutex>,
    /// Needed beside the scheduler's wake-ups too, which miss those by unrecorded tasks and timers.
    queueing: Queueing,
    pace: Pace,
    us: i32,
}

impl Watcher {
    pub fn new(roots: Option<Vec<i32>>) -> Self {
        Self {
            roots,
            us: std::process::id() as i32,
            ..Self::default()
        }
    }

    pub fn tick(&self) -> Duration {
        self.pace.tick()
    }

    /// Records for the threads that were waiting when sampling came on. `now` is when it did.
    pub fn already_blocked(&self, now: u64) -> Vec<Input<'static>> {
        let threads = (self
            .roots
            .as_deref()
            .map_or_else(proc::all_processes, proc::family))
        .into_iter()
        .filter(|&pid| pid != self.us)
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
        // On a whole machine: a CPU that goes idle, and the rounds of the recorder itself.
        let is_switch = matches!(input.record, Record::SwitchIn | Record::SwitchOut { .. });
        if is_switch && self.roots.is_none() && (stamp.pid <= 0 || stamp.pid == self.us) {
            return;
        }
        self.queueing.follow(&input, accept);
        if matches!(input.record, Record::Exit) {
            self.pace.forget(stamp.tid);
        }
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
                self.pace.count_wait();
                self.unseen.insert(stamp.tid, stamp);
                self.queue.push_back(stamp);
                self.last_blocked = Some(stamp);
            }
            Record::SwitchIn | Record::SwitchOut { .. } | Record::Exit => {
                self.unseen.remove(&stamp.tid);
                // Like a look, it is of a later wait if that wait had begun by then.
                if self
                    .mutexes
                    .get(&stamp.tid)
                    .is_some_and(|it| it.found_at <= stamp.time)
                {
                    self.mutexes.remove(&stamp.tid);
                }
                if let Some(look) = take_look().filter(|look| look.stamp.time < stamp.time) {
                    accept(look.into_input());
                }
            }
            Record::Sampling(is_on) => {
                // A switch that would have spoilt one may have gone unseen.
                if is_on {
                    self.looks.clear();
                }
                self.unseen.clear();
                self.mutexes.clear();
                self.last_blocked = None;
            }
            // Nothing can vouch for the looks any more.
            ref record if SwitchLoss::of(record) == Some(SwitchLoss::GapOpens) => {
                self.looks.clear()
            }
            _ => {}
        }
        accept(input);
    }

    /// A mutex can change hands many times during one wait. One that has long had the same holder
    /// is read less often.
    fn follow_holders(&mut self, now: u64, accept: &mut impl FnMut(Input<'_>)) {
        let mut found = FxHashMap::default();
        for Mutex {
            waiter,
            address,
            holder,
            read_at,
            ..
        } in self.mutexes.values_mut()
        {
            if now.saturating_sub(*read_at) < read_at.saturating_sub(waiter.time) / 32 {
                continue;
            }
            let read = || blocked::holder_of(waiter.tid, *address);
            let present = *found.entry((waiter.pid, *address)).or_insert_with(read);
            *read_at = now;
            if let Some(next) = present.filter(|next| next != holder && *next != waiter.tid) {
                (*holder, waiter.time) = (next, now);
                accept(Input {
                    stamp: *waiter,
                    record: Record::Clue(Clue::Holder(next)),
                });
            }
        }
    }

    /// A busy thread leaves its CPU to us only for microseconds, and is ready to run again long
    /// before the rings are drained. So one of them gets a look before that.
    pub fn begin_round(&mut self) {
        if let Some(stamp) = self.last_blocked.take().filter(|_| self.pace.is_busy()) {
            self.look_at(stamp);
        }
    }

    /// The threads that were looked at before `horizon` haven't run since. Passes those looks on,
    /// and takes new ones.
    pub fn end_round(&mut self, horizon: u64, accept: &mut impl FnMut(Input<'_>)) {
        self.looks
            .extract_if(|_, look| look.stamp.time <= horizon)
            .for_each(|(_, look)| accept(look.into_input()));
        self.queueing.end_round(accept);
        let now = machine::monotonic_now();
        self.pace.end_round(now);
        self.follow_holders(now, accept);
        self.queue
            .retain(|stamp| self.unseen.get(&stamp.tid) == Some(stamp));
        let start = Instant::now();
        // The newest first: a wait that has lasted a while will probably still be there next time.
        while let Some(stamp) = self.queue.pop_back_if(|_| start.elapsed() < BUDGET) {
            self.unseen.remove(&stamp.tid);
            self.look_at(stamp);
        }
    }

    fn look_at(&mut self, stamp: Stamp) {
        let Entry::Vacant(entry) = self.looks.entry(stamp.tid) else {
            return;
        };
        let began = machine::monotonic_now();
        let Some(found) = blocked::look(stamp.pid, stamp.tid, &mut self.buffer) else {
            return;
        };
        let at = |time| Stamp { time, ..stamp };
        let stamp = at(machine::monotonic_now());
        self.pace.note(stamp.tid, &found);
        if let Blocked::At {
            awaited:
                Awaited::Futex(Futex {
                    address,
                    holder: Some(holder),
                    ..
                }),
            ..
        } = found
            && self.mutexes.len() < MOST_MUTEXES
        {
            let mutex = Mutex {
                found_at: began,
                waiter: at(began),
                address,
                holder,
                read_at: began,
            };
            self.mutexes.insert(stamp.tid, mutex);
        }
        entry.insert(Look {
            began,
            stamp,
            found,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_is_held_until_the_records_have_caught_up_with_it() {
        let (mut watcher, mut passed) = (Watcher::default(), Vec::new());
        let look = Look {
            began: 90,
            stamp: Stamp {
                time: 100,
                ..Stamp::default()
            },
            found: Blocked::Forbidden,
        };
        watcher.looks.insert(0, look);
        for horizon in [80, 99, 100, 120] {
            watcher.end_round(horizon, &mut |_| passed.push(horizon));
        }
        assert_eq!(passed, [100]);
    }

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
            watcher.end_round(200, &mut accept);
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
