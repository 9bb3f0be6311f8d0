//! Adds each process's command line to its records, and later its titles.
//!
//! `/proc` is ahead of the records, so a reading is held until they have caught up with it. If
//! they then show an exec, it may be of the wrong program, and is dropped.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::trim::stack_pointer;
use crate::machine;
use crate::records::{Input, Record, Stamp};
use crate::sampler::command_line::{self, Schedule};
use crate::text::Text;

/// In nanoseconds since a fork: by then a server's child has taken its title.
const SETTLED: u64 = 20_000_000;

struct Reading {
    /// When it was over.
    time: u64,
    arguments: Text,
}

#[derive(Default)]
struct Process {
    schedule: Schedule,
    held: Option<Reading>,
    /// It has started a program whose command line we have yet to get.
    is_unknown: bool,
}

#[derive(Default)]
pub struct Commands {
    processes: FxHashMap<i32, Process>,
    /// Those to read when the round ends, and those whose readings are held.
    wanted: Vec<i32>,
    holding: Vec<i32>,
    /// A child that never runs for long has no sample to have its title read at.
    forks: VecDeque<Stamp>,
}

fn command(pid: i32, time: u64, arguments: Text) -> Input<'static> {
    Input {
        stamp: Stamp {
            time,
            pid,
            tid: pid,
            cpu: 0,
        },
        record: Record::Command {
            arguments,
            parent: None,
        },
    }
}

impl Commands {
    /// Sees each input before it is passed on, and before its stack is trimmed.
    #[inline]
    pub fn follow(
        &mut self,
        Input { stamp, record }: &Input<'_>,
        accept: &mut impl FnMut(Input<'_>),
    ) {
        let (pid, is_main) = (stamp.pid, stamp.pid == stamp.tid);
        match record {
            _ if pid <= 0 => {}
            Record::Name { exec: true, .. } => {
                let new = Process {
                    is_unknown: true,
                    ..Process::default()
                };
                let held = self.processes.insert(pid, new).and_then(|it| it.held);
                if let Some(held) = held.filter(|held| held.time < stamp.time) {
                    accept(command(pid, held.time, held.arguments));
                }
                self.wanted.push(pid);
            }
            Record::Fork { .. } if is_main => {
                self.processes.insert(pid, Process::default());
                self.forks.push_back(*stamp);
            }
            Record::Exit if is_main => {
                if let Some(held) = self.processes.remove(&pid).and_then(|it| it.held) {
                    accept(command(pid, held.time.min(stamp.time), held.arguments));
                }
            }
            Record::Sample(_) | Record::Map(_) | Record::SwitchOut { .. } => {
                let process = self.processes.entry(pid).or_default();
                if let Record::Sample(sample) = record
                    && process.is_unknown
                    && process.held.is_none()
                    && is_main
                    && !sample.in_kernel
                    && let Some(sp) = stack_pointer(sample)
                    && let Some(arguments) = command_line::arguments_on_stack(sp, sample.stack)
                {
                    process.is_unknown = false;
                    accept(command(pid, stamp.time, arguments));
                }
                if process.schedule.is_due(stamp.time) && self.wanted.last() != Some(&pid) {
                    self.wanted.push(pid);
                }
            }
            _ => {}
        }
    }

    /// Every input from before `horizon` has been seen.
    pub fn end_round(&mut self, horizon: u64, accept: &mut impl FnMut(Input<'_>)) {
        self.holding.retain(|&pid| {
            let Some(process) = self.processes.get_mut(&pid) else {
                return false;
            };
            if let Some(held) = process.held.take_if(|held| held.time < horizon) {
                process.is_unknown = false;
                accept(command(pid, held.time, held.arguments));
            }
            process.held.is_some()
        });
        while let Some(fork) = self
            .forks
            .pop_front_if(|fork| fork.time.saturating_add(SETTLED) < horizon)
        {
            self.wanted.push(fork.pid);
        }
        self.wanted.sort_unstable();
        self.wanted.dedup();
        for pid in self.wanted.drain(..) {
            let Entry::Occupied(mut entry) = self.processes.entry(pid) else {
                continue;
            };
            let (arguments, time) = (command_line::arguments_of(pid), machine::monotonic_now());
            let process = entry.get_mut();
            // In the middle of an exec there is none yet. Its next mapping brings it back here.
            if arguments.is_some() || !process.is_unknown {
                process.schedule.note_reading(time);
            }
            match arguments {
                Some(arguments) => {
                    process.held = Some(Reading { time, arguments });
                    self.holding.push(pid);
                }
                // On a whole machine, a task is still sampled after its exit.
                None if !process.is_unknown && process.held.is_none() => _ = entry.remove(),
                None => {}
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_counts_only_if_it_was_over_before_the_next_exec() {
        for (next_exec, count) in [(1, 0), (u64::MAX, 1)] {
            let (mut commands, mut passed, pid) =
                (Commands::default(), 0, std::process::id() as i32);
            let exec = |time| Input {
                stamp: Stamp {
                    time,
                    pid,
                    tid: pid,
                    cpu: 0,
                },
                record: Record::Name {
                    name: "app".into(),
                    exec: true,
                },
            };
            let mut accept = |_: Input<'_>| passed += 1;
            commands.follow(&exec(0), &mut accept);
            commands.end_round(1, &mut accept);
            commands.follow(&exec(next_exec), &mut accept);
            assert_eq!(passed, count);
        }
    }
}
