//! Finds the marked programs among those that are sampled, and merges their markers into the stream
//! of inputs.

mod buffer;
mod memory;

use std::collections::VecDeque;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use sampler_markers::layout::{self, Owner, PATH_PREFIX, TIMER_SLACK};

use self::buffer::{Buffer, Drained, Written};
use self::memory::Memory;
use super::proc;
use crate::machine::{self, UNKNOWN_CPU};
use crate::records::{Input, Map, Marker, Record, Stamp};

#[cfg(any(test, fuzzing))]
pub use self::buffer::drain_noise;

pub const ANNOUNCEMENT: &[u8] = layout::ANNOUNCEMENT.to_bytes();
/// Bounds the time that a round keeps the kernel's rings waiting.
const MOST_A_ROUND: usize = 200_000;

struct Program {
    memory: Memory,
    buffer: Buffer,
    pid: i32,
    /// How far its clock is ahead of the kernel's, in a time namespace.
    clock_offset: i64,
    /// Only in a pid namespace of its own: our numbers for its threads.
    outer: Option<FxHashMap<Owner, Option<Owner>>>,
}

#[derive(Default)]
pub struct Markers {
    /// The whole machine is recorded, and with it the commands of other recorders.
    pub is_system_wide: bool,
    programs: Vec<Program>,
    is_on: bool,
    is_busy: bool,
    /// In time order.
    waiting: VecDeque<Input<'static>>,
    /// The threads that ended before the last round began, and during it.
    ended: [FxHashSet<Owner>; 2],
    /// The first marker of each thread that has written any, since they were last asked for.
    writers: FxHashMap<i32, Stamp>,
    next_sweep: u64,
    problems: FxHashSet<String>,
}

/// Whether a mapping is of a marked program's memory, in any version.
pub fn is_memory(map: &Map) -> bool {
    map.path.bytes().starts_with(PATH_PREFIX.as_bytes())
}

impl Program {
    fn outer(&mut self, inner: Owner) -> Option<Owner> {
        let Some(known) = &mut self.outer else {
            return Some(inner);
        };
        if known.len() > 4096 {
            return known.get(&inner).copied().flatten();
        }
        *known.entry(inner).or_insert_with(|| {
            let mut threads = proc::family(&[self.pid]).into_iter().flat_map(|pid| {
                proc::threads_of(pid)
                    .into_iter()
                    .map(move |tid| Owner { pid, tid })
            });
            threads.find(|thread| proc::inner_ids(thread.tid).last() == Some(&inner.tid))
        })
    }
}

impl Markers {
    /// How soon the next round should come.
    pub fn tick(&self) -> Option<Duration> {
        (self.is_on && !self.programs.is_empty())
            .then(|| Duration::from_millis(if self.is_busy { 1 } else { 5 }))
    }

    /// For a process that was running before we came.
    pub fn attach(&mut self, pid: i32) {
        if proc::mappings(pid).memfds.iter().any(is_memory) {
            self.adopt(pid, pid, true);
        }
    }

    /// Markers have one reader, and the recorder that launched a program comes first.
    fn has_own_recorder(&self, Stamp { pid, tid, .. }: Stamp) -> bool {
        let slack = || {
            std::fs::read_to_string(format!("/proc/{tid}/timerslack_ns"))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        self.is_system_wide && slack() == Some(TIMER_SLACK) && !proc::is_our_descendant(pid)
    }

    fn adopt(&mut self, pid: i32, tid: i32, is_old: bool) {
        let clock_offset = machine::clock_offset(tid);
        let now = machine::monotonic_now().wrapping_add_signed(clock_offset);
        let memories = Memory::of_process(tid);
        // An old process may be a fork, whose memory we have through its parent.
        if memories.is_empty() && (!is_old || self.programs.is_empty()) {
            self.complain(
                pid,
                "it had ended, closed their descriptor or forbidden reading it",
            );
        }
        for found in memories {
            let problem = match found {
                Ok(memory)
                    if self
                        .programs
                        .iter()
                        .any(|known| known.memory.inode == memory.inode) =>
                {
                    continue;
                }
                Ok(memory) => match Buffer::adopt(memory.view(), now, is_old) {
                    Some(buffer) => {
                        let outer = (proc::inner_ids(tid).len() > 1).then(FxHashMap::default);
                        let mut program = Program {
                            memory,
                            buffer,
                            pid,
                            clock_offset,
                            outer,
                        };
                        let is_gone = |Owner { pid, tid }| {
                            !std::path::Path::new(&format!("/proc/{pid}/task/{tid}")).exists()
                        };
                        program.buffer.release(program.memory.view(), |owner| {
                            program.outer.is_none() && is_gone(owner)
                        });
                        let was_on = Buffer::steer(program.memory.view(), self.is_on, now);
                        self.programs.push(program);
                        if was_on || is_old || !self.is_on {
                            continue;
                        }
                        "its first ones came before the recorder could answer".to_owned()
                    }
                    None => "another recorder is reading them".to_owned(),
                },
                Err(version) => format!("it has layout {version}, which needs a newer sampler"),
            };
            self.complain(pid, &problem);
        }
    }

    /// A service that keeps starting workers would have the same problem without end.
    fn complain(&mut self, pid: i32, problem: &str) {
        if self.problems.insert(problem.to_owned()) {
            let text =
                format!("markers are missing of pid {pid}, and perhaps of others: {problem}");
            self.waiting.push_front(Input {
                stamp: Stamp::default(),
                record: Record::MarkerProblem(text.into()),
            });
        }
    }

    pub fn set_on(&mut self, is_on: bool) {
        self.begin_round();
        self.is_on = is_on;
        self.begin_round();
    }

    /// Reads the markers up to a moment, and returns it. The kernel's records have to be read up to
    /// the same.
    pub fn begin_round(&mut self) -> u64 {
        let (now, mut drained) = (machine::monotonic_now(), Drained::default());
        self.ended = [std::mem::take(&mut self.ended[1]), FxHashSet::default()];
        let (is_sweep, mut inputs) = (now > self.next_sweep, Vec::new());
        self.next_sweep = if is_sweep {
            now + 100_000_000
        } else {
            self.next_sweep
        };
        self.programs.retain_mut(|program| {
            let (is_abandoned, view) = (
                is_sweep && program.memory.is_abandoned(),
                program.memory.view(),
            );
            let clock_offset = program.clock_offset;
            let theirs = |time: u64| time.wrapping_add_signed(clock_offset);
            let was_on = Buffer::steer(view, self.is_on, theirs(now));
            program.buffer.drain(
                view,
                theirs(if is_abandoned {
                    machine::monotonic_now()
                } else {
                    now
                }),
                MOST_A_ROUND,
                &mut drained,
            );
            if was_on != self.is_on {
                let gap = |owner| Written {
                    time: theirs(now),
                    owner,
                    marker: Marker::total_gap(),
                };
                drained.markers.extend(Buffer::owners(view).map(gap));
            }
            for Written {
                time,
                owner: inner,
                marker,
            } in drained.markers.drain(..)
            {
                match program.outer(inner) {
                    Some(Owner { pid, tid }) => inputs.push(Input {
                        stamp: Stamp {
                            time: time.wrapping_add_signed(-clock_offset),
                            pid,
                            tid,
                            cpu: UNKNOWN_CPU,
                        },
                        record: Record::Marker(marker),
                    }),
                    None => drained.dropped += 1,
                }
            }
            let outer = |inner| {
                program
                    .outer
                    .as_ref()
                    .map_or(Some(inner), |known| *known.get(&inner)?)
            };
            program.buffer.release(program.memory.view(), |inner| {
                outer(inner).is_some_and(|owner| self.ended[0].contains(&owner))
            });
            program.outer.iter_mut().for_each(|known| {
                known.retain(|_, owner| owner.is_none_or(|owner| !self.ended[0].contains(&owner)))
            });
            !is_abandoned
        });
        inputs.sort_by_key(|input| input.stamp.time);
        for same in inputs.chunk_by(|one, other| one.stamp.tid == other.stamp.tid) {
            self.writers
                .entry(same[0].stamp.tid)
                .or_insert(same[0].stamp);
        }
        inputs.extend((drained.dropped > 0).then(|| Input {
            stamp: Stamp::default(),
            record: Record::LostMarkers(drained.dropped),
        }));
        self.waiting.extend(inputs);
        self.is_busy = drained.is_busy;
        now
    }

    /// Passes an input on, after the markers that came before it.
    pub fn pass(&mut self, input: Input<'_>, accept: &mut impl FnMut(Input<'_>)) {
        while let Some(earlier) = self
            .waiting
            .pop_front_if(|marker| marker.stamp.time < input.stamp.time)
        {
            accept(earlier);
        }
        match &input.record {
            Record::Name { name, exec: false }
                if name.bytes() == ANNOUNCEMENT && !self.has_own_recorder(input.stamp) =>
            {
                self.adopt(input.stamp.pid, input.stamp.tid, false)
            }
            Record::Exit if !self.programs.is_empty() => {
                _ = self.ended[1].insert(Owner {
                    pid: input.stamp.pid,
                    tid: input.stamp.tid,
                })
            }
            _ => {}
        }
        accept(input);
    }

    pub fn take_writers(&mut self) -> Vec<Stamp> {
        self.writers.drain().map(|(_, stamp)| stamp).collect()
    }

    /// Passes on the markers up to `horizon`, before which nothing else will come.
    pub fn end_round(&mut self, horizon: u64, mut accept: impl FnMut(Input<'_>)) {
        while let Some(marker) = self
            .waiting
            .pop_front_if(|marker| marker.stamp.time <= horizon)
        {
            accept(marker);
        }
    }
}

impl Drop for Markers {
    fn drop(&mut self) {
        self.programs
            .iter()
            .for_each(|program| Buffer::leave(program.memory.view()));
    }
}
