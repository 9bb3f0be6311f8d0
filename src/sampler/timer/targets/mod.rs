//! The target's threads and processes as the ticks find them, and the inputs that tell of them.

mod waits;

use rustc_hash::{FxHashMap, FxHashSet};

use self::waits::emitter;
use super::discovery::{self, Discovery, Parentage};
use super::mappings::Mappings;
use super::meter::Meter;
use super::reorder::ReorderQueue;
use super::snapshot::Snapshot;
use super::task::{Activity, Program, State, TaskFiles, Usage};
use super::timeline::Timeline;
use crate::machine;
use crate::records::{Input, Record, Stamp};
use crate::sampler::command_line::{self, Schedule};
use crate::sampler::markers;
use crate::sampler::proc::{self, SystemCall};
use crate::text::Text;

/// With `--wall`, inputs are held for this long, so that the switches can be put among the markers.
const SWITCH_LAG: u64 = 15_000_000;

/// With more threads than this, one that has sat still for so many ticks is only looked at now and
/// then.
const MANY_THREADS: usize = 64;
const DORMANT_AFTER: u32 = 200;
const DORMANT_TICKS: u32 = 16;

/// In looks.
const RECENT_LOOKS: u32 = 16;

pub struct Thread {
    /// With the CPU that it was last found on.
    pub stamp: Stamp,
    pub meter: Meter,
    pub usage: Usage,
    /// The last system call that it was found blocked in, where the kernel forgets an argument.
    pub last_wait: Option<SystemCall>,
    name: Text,
    files: TaskFiles,
    faults: u64,
    /// For how many looks it hasn't run.
    quiet: u32,
    /// Only with `--wall`, while sampling is on.
    timeline: Option<Timeline>,
    /// How often it had got a CPU when we last stopped it.
    turns_at_stop: Option<u64>,
}

impl Thread {
    /// Of a runnable thread: whether it has had no CPU since we let it go.
    pub fn is_queued_since_stop(&self) -> bool {
        self.turns_at_stop == Some(self.usage.turns)
    }

    fn stay(&mut self, now: u64) {
        if let Some(timeline) = &mut self.timeline {
            timeline.stay(now);
        }
    }
}

pub struct Process {
    pub program: Option<Program>,
    pub mappings: Mappings,
    threads: FxHashSet<i32>,
    /// The time of the record of its fork or its latest exec.
    announced: u64,
    command: Schedule,
}

/// What a look at a thread found.
#[derive(Debug)]
pub enum Look {
    Skipped,
    /// It has run since the last look, and may be on a CPU.
    Runnable,
    Other,
}

pub struct Targets {
    pub discovery: Discovery,
    pub threads: FxHashMap<i32, Thread>,
    pub processes: FxHashMap<i32, Process>,
    pub queue: ReorderQueue,
    /// Of all the threads, while sampling was on.
    pub cpu_time: u64,
    pub is_on: bool,
    pub is_wall: bool,
    /// If there are any, no other thread is followed.
    pub chosen: Vec<i32>,
    /// Whether the first tasks to be found have only run while sampling was on.
    is_whole_run: bool,
    has_ended_while_on: bool,
    /// Whatever is new was born after this. It is 0 for what ran before the recording.
    last_tick: u64,
    ticks: u32,
    told: FxHashSet<String>,
    buffer: Vec<u8>,
}

impl Targets {
    pub fn new(discovery: Discovery, is_wall: bool, is_whole_run: bool) -> Self {
        Self {
            last_tick: if discovery.is_launched() {
                machine::monotonic_now()
            } else {
                0
            },
            discovery,
            threads: FxHashMap::default(),
            processes: FxHashMap::default(),
            queue: ReorderQueue::default(),
            cpu_time: 0,
            is_on: false,
            is_wall,
            chosen: Vec::new(),
            is_whole_run,
            has_ended_while_on: false,
            ticks: 0,
            told: FxHashSet::default(),
            buffer: Vec::new(),
        }
    }

    pub fn ended_while_on(&self) -> bool {
        self.has_ended_while_on
    }

    pub fn has_thread_alive(&self, tid: i32) -> bool {
        let state = self
            .threads
            .get(&tid)
            .and_then(|thread| thread.files.state());
        state.is_some_and(|state| state.activity != Activity::Ended)
    }

    pub fn was_recently_on(&self, tid: i32, cpu: u32) -> bool {
        self.threads
            .get(&tid)
            .is_some_and(|thread| thread.stamp.cpu == cpu && thread.quiet < RECENT_LOOKS)
    }

    pub fn tids(&self) -> Vec<i32> {
        self.threads.keys().copied().collect()
    }

    /// Tells the user once for each `kind` of trouble.
    pub fn warn(&mut self, kind: &str, text: impl FnOnce() -> String) {
        if self.told.insert(kind.to_owned()) {
            let Input { stamp, record } = Input::caveat(text());
            self.queue.push(stamp, record);
        }
    }

    pub fn set_on(&mut self, is_on: bool, now: u64) {
        if is_on == self.is_on {
            return;
        }
        for tid in self.tids() {
            self.update_usage(tid);
            self.settle(tid, None);
        }
        self.is_on = is_on;
        self.has_ended_while_on =
            !is_on && !self.discovery.roots.iter().any(|&pid| proc::is_alive(pid));
        if self.is_wall {
            // A command that is sampled from its exec is found a moment later, and has run since.
            let is_first = is_on && self.is_whole_run && self.ticks == 0;
            let time = if is_first {
                self.last_tick
            } else {
                machine::monotonic_now().max(now)
            };
            self.queue.push(
                Stamp {
                    time,
                    ..Stamp::default()
                },
                Record::Sampling(is_on),
            );
        }
        for tid in self.tids() {
            self.begin_timeline(tid, None);
        }
    }

    /// Begins a tick, by finding the new tasks.
    pub fn begin_tick(&mut self, now: u64) {
        for (tid, parentage) in self.discovery.new_tasks() {
            self.adopt(tid, parentage, self.last_tick);
        }
        (self.last_tick, self.ticks) = (now, self.ticks.wrapping_add(1));
        self.queue.horizon = now.saturating_sub(if self.is_wall { SWITCH_LAG } else { 0 });
    }

    /// A thread that has written a marker must be announced, even if it came and went between two
    /// ticks.
    pub fn notice(&mut self, stamp: Stamp) {
        let Stamp { pid, tid, .. } = stamp;
        if self.threads.contains_key(&tid) || (self.ticks == 0 && !self.discovery.is_launched()) {
            return;
        }
        let born = stamp.time.min(self.last_tick);
        let parentage = discovery::parentage_of(tid).filter(|parentage| parentage.pid == pid);
        if parentage.is_some_and(|parentage| self.adopt(tid, parentage, born)) {
            return;
        }
        let is_ours = self.processes.contains_key(&pid) || self.discovery.is_launched();
        if is_ours {
            self.queue.push(
                Stamp {
                    time: born,
                    ..stamp
                },
                Record::Seen,
            );
            self.queue.push(
                Stamp {
                    time: machine::monotonic_now(),
                    ..stamp
                },
                Record::Exit,
            );
        }
    }

    /// Says whether the thread is followed from now on.
    fn adopt(&mut self, tid: i32, parentage: Parentage, born: u64) -> bool {
        let is_descendant = self.processes.contains_key(&parentage.parent)
            && parentage.pid as u32 != std::process::id();
        let is_new_process = !self.processes.contains_key(&parentage.pid);
        if self.threads.contains_key(&tid)
            || !(self.chosen.is_empty() || self.chosen.contains(&tid))
            || (is_new_process && !is_descendant && !self.discovery.is_root_or_orphan(parentage))
        {
            return false;
        }
        let files = match TaskFiles::open(parentage.pid, tid) {
            Ok(files) => files,
            Err(error) => {
                if error.raw_os_error() == Some(nix::libc::EMFILE) {
                    let text = "some threads aren't sampled, because descriptors ran out; raise \
                                `ulimit -Hn`";
                    self.warn(text, || text.to_owned());
                }
                return false;
            }
        };
        let Some(state) = files
            .state()
            .filter(|state| state.activity != Activity::Ended)
        else {
            return false;
        };
        // What it inherits has to be announced before it is, and an exec is only noticed after a
        // tick began.
        let creator = self.processes.get(if is_new_process {
            &parentage.parent
        } else {
            &parentage.pid
        });
        let born = born.max(creator.map_or(0, |creator| creator.announced));
        let stamp = Stamp {
            time: born,
            pid: parentage.pid,
            tid,
            cpu: state.cpu,
        };
        if is_new_process {
            self.add_process(stamp, parentage, &state);
        }
        self.processes
            .entry(parentage.pid)
            .and_modify(|process| _ = process.threads.insert(tid));
        self.queue.push(
            stamp,
            Record::Name {
                name: state.name.clone(),
                exec: false,
            },
        );
        // All that a newborn has run so far counts.
        let is_newborn = born != 0 && (self.ticks > 0 || self.is_whole_run);
        let usage = if is_newborn {
            Usage::default()
        } else {
            files.usage().unwrap_or_default()
        };
        let (meter, name) = (Meter::default(), state.name);
        self.threads.insert(
            tid,
            Thread {
                stamp,
                meter,
                usage,
                last_wait: None,
                name,
                files,
                faults: 0,
                quiet: 0,
                timeline: None,
                turns_at_stop: None,
            },
        );
        self.begin_timeline(tid, is_newborn.then_some(born));
        true
    }

    fn add_process(&mut self, stamp: Stamp, parentage: Parentage, state: &State) {
        let (leader, parent) = (
            Stamp {
                tid: parentage.pid,
                ..stamp
            },
            self.processes.get(&parentage.parent),
        );
        let forked_from = parent.filter(|_| stamp.time != 0);
        if forked_from.is_some() {
            self.queue.push(
                leader,
                Record::Fork {
                    parent_pid: parentage.parent,
                    parent_tid: parentage.parent,
                },
            );
        }
        let mut mappings = parent
            .map(|parent| parent.mappings.for_fork())
            .unwrap_or_default();
        // The parent may have made an exec since we last looked at it.
        if !state.is_fork || forked_from.is_none_or(|parent| parent.program != state.program) {
            let name =
                proc::task_name(parentage.pid, parentage.pid).unwrap_or_else(|| state.name.clone());
            self.queue.push(leader, Record::Name { name, exec: true });
        }
        mappings.is_stale = true;
        self.processes.insert(
            parentage.pid,
            Process {
                program: state.program,
                mappings,
                threads: FxHashSet::default(),
                announced: stamp.time,
                command: Schedule::default(),
            },
        );
        let (arguments, parent) = (
            Text::default(),
            Some(parentage.parent).filter(|&pid| pid > 0),
        );
        self.queue
            .push(leader, Record::Command { arguments, parent });
        self.read_command(stamp.tid, parentage.pid);
    }

    /// If that is due, and the process still runs the program that we know of.
    fn read_command(&mut self, tid: i32, pid: i32) {
        let time = machine::monotonic_now();
        let Some(process) = self
            .processes
            .get_mut(&pid)
            .filter(|it| it.command.is_due(time))
        else {
            return;
        };
        process.command.note_reading(time);
        let arguments = command_line::arguments_of(tid);
        let program = || TaskFiles::open(pid, tid).ok()?.state()?.program;
        if let Some(arguments) = arguments.filter(|_| program() == process.program) {
            let stamp = Stamp {
                time,
                pid,
                tid: pid,
                cpu: 0,
            };
            self.queue.push(
                stamp,
                Record::Command {
                    arguments,
                    parent: None,
                },
            );
        }
    }

    fn remove(&mut self, tid: i32, now: u64) {
        let Some(thread) = self.threads.remove(&tid) else {
            return;
        };
        let pid = thread.stamp.pid;
        if let Some(timeline) = thread.timeline {
            timeline.end(&mut emitter(&mut self.queue, thread.stamp));
        }
        self.queue.push(
            Stamp {
                time: now,
                ..thread.stamp
            },
            Record::Exit,
        );
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        process.threads.remove(&tid);
        if process.threads.is_empty() {
            // Its last thread may have started another since the last tick.
            self.adopt_threads_of(pid, now);
            if self
                .processes
                .get(&pid)
                .is_some_and(|process| process.threads.is_empty())
            {
                self.processes.remove(&pid);
            }
        }
    }

    fn adopt_threads_of(&mut self, pid: i32, born: u64) {
        for tid in proc::threads_of(pid) {
            self.adopt(tid, Parentage { pid, parent: 0 }, born);
        }
    }

    /// Says whether the thread has run since the last time. `None` if it is gone.
    pub fn update_usage(&mut self, tid: i32) -> Option<bool> {
        let thread = self.threads.get_mut(&tid)?;
        let usage = thread.files.usage()?;
        let earlier = std::mem::replace(&mut thread.usage, usage);
        if self.is_on {
            let gain = usage.running.saturating_sub(earlier.running);
            thread.meter.add(gain);
            self.cpu_time += gain;
        }
        Some(usage != earlier)
    }

    /// Brings what is known of a thread up to date. One that was runnable is asked for its state in
    /// any case: the sums of a thread that stays on its CPU only move at the kernel's ticks.
    pub fn look(&mut self, tid: i32) -> Look {
        let (has_many, ticks) = (self.threads.len() > MANY_THREADS, self.ticks);
        let Some(thread) = self.threads.get_mut(&tid) else {
            return Look::Skipped;
        };
        if has_many
            && thread.quiet >= DORMANT_AFTER
            && ticks.wrapping_add(tid as u32) % DORMANT_TICKS != 0
        {
            return Look::Skipped;
        }
        let (pid, now) = (thread.stamp.pid, machine::monotonic_now());
        let has_run = self.update_usage(tid);
        let Some(thread) = self.threads.get_mut(&tid) else {
            return Look::Skipped;
        };
        if has_run == Some(false) && thread.quiet > 0 {
            thread.quiet = thread.quiet.saturating_add(1);
            thread.stay(now);
            // Its creator may name it after it has fallen asleep.
            if thread.quiet.is_power_of_two() {
                self.read_state(tid);
            }
            return Look::Other;
        }
        let activity = self.read_state(tid).unwrap_or(Activity::Ended);
        let Some(thread) = self.threads.get_mut(&tid) else {
            return Look::Skipped;
        };
        thread.quiet = u32::from(activity == Activity::Blocked);
        if activity == Activity::Runnable && thread.is_queued_since_stop() {
            thread.stay(now);
        }
        self.read_command(tid, pid);
        match activity {
            Activity::Runnable => return Look::Runnable,
            Activity::Blocked => self.found_blocked(tid, pid),
            Activity::Ended => {
                self.update_usage(tid);
                self.settle(tid, Some(false));
                self.remove(tid, machine::monotonic_now());
            }
        }
        Look::Other
    }

    /// Notices a new name, and a new program.
    pub fn read_state(&mut self, tid: i32) -> Option<Activity> {
        let thread = self.threads.get_mut(&tid)?;
        let State {
            name,
            activity,
            cpu,
            faults,
            program,
            ..
        } = thread.files.state()?;
        thread.stamp.cpu = cpu;
        let process = self.processes.get_mut(&thread.stamp.pid)?;
        process.mappings.is_stale |= std::mem::replace(&mut thread.faults, faults) != faults;
        if program.is_some() && process.program != program && tid == thread.stamp.pid {
            (process.program, thread.name) = (program, name);
            self.note_exec(tid);
        } else if name != thread.name && name.bytes() != markers::ANNOUNCEMENT {
            thread.name = name.clone();
            self.queue.push(
                Stamp {
                    time: machine::monotonic_now(),
                    ..thread.stamp
                },
                Record::Name { name, exec: false },
            );
        }
        Some(activity)
    }

    fn note_exec(&mut self, pid: i32) {
        self.settle_before_exec(pid);
        let (Some(process), Some(thread)) = (self.processes.get_mut(&pid), self.threads.get(&pid))
        else {
            return;
        };
        let stamp = Stamp {
            time: machine::monotonic_now(),
            ..thread.stamp
        };
        self.queue.push(
            stamp,
            Record::Name {
                name: thread.name.clone(),
                exec: true,
            },
        );
        (process.mappings, process.announced) = (Mappings::default(), stamp.time);
        (process.mappings.is_stale, process.command) = (true, Schedule::default());
        // The exec has ended the old program's other threads, and the new one may have some
        // already.
        for other in process.threads.extract_if(|&tid| tid != pid) {
            self.threads.remove(&other);
        }
        self.adopt_threads_of(pid, stamp.time);
    }

    fn program_of(&self, pid: i32) -> Option<Program> {
        self.processes.get(&pid)?.program
    }

    pub fn read_due_mappings(&mut self, now: u64) {
        let due = self
            .processes
            .values()
            .filter(|process| process.mappings.is_due(now));
        for tid in due
            .filter_map(|process| process.threads.iter().next().copied())
            .collect::<Vec<_>>()
        {
            self.read_mappings(tid, true);
        }
    }

    /// An exec has to be told before the new program's code, but not before a sample from the old
    /// one.
    pub fn read_mappings(&mut self, tid: i32, may_have_execed: bool) {
        let Some(pid) = self.threads.get(&tid).map(|thread| thread.stamp.pid) else {
            return;
        };
        if may_have_execed {
            self.read_state(pid);
        } else if self
            .threads
            .get(&tid)
            .and_then(|thread| thread.files.state()?.program)
            != self.program_of(pid)
        {
            return;
        }
        let (Some(thread), Some(process)) = (self.threads.get(&tid), self.processes.get_mut(&pid))
        else {
            return;
        };
        if process.mappings.read(thread.stamp, &mut self.queue) {
            // The program announces its markers by taking a name for a moment, which no tick would
            // see.
            let stamp = Stamp {
                time: machine::monotonic_now(),
                ..thread.stamp
            };
            for name in [markers::ANNOUNCEMENT.into(), thread.name.clone()] {
                self.queue.push(stamp, Record::Name { name, exec: false });
            }
        }
    }

    /// Reads the mappings again if a sample shows that they are out of date. That is worth keeping
    /// the thread stopped for only in a process that changes them.
    pub fn check_mappings(&mut self, tid: i32, snapshot: &Snapshot, is_stopped: bool) {
        let process = self
            .threads
            .get(&tid)
            .and_then(|thread| self.processes.get(&thread.stamp.pid));
        let mappings = process
            .map(|process| &process.mappings)
            .filter(|mappings| mappings.is_stale && mappings.is_changeable == is_stopped);
        if mappings.is_some_and(|mappings| {
            mappings.has_grown(tid) || !mappings.are_current(tid, snapshot.words())
        }) {
            self.read_mappings(tid, is_stopped);
        }
    }
}
