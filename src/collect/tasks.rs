//! Follows processes and threads through fork, exec, rename and exit.

use std::collections::VecDeque;
use std::rc::Rc;

use nix::errno::Errno;
use nix::unistd::Pid;
use rustc_hash::FxHashMap;

use super::lifetime::Lifetime;
use super::process::{Process, Thread};
use super::segment::Segment;
use super::settings::Settings;
use crate::records::Stamp;
use crate::text::Text;

/// On a whole machine, a task is still sampled for a moment after its exit is reported. It is kept
/// for this many nanoseconds, and its mappings, which it gives up first, for this many.
const EXIT_GRACE: u64 = 1_000_000_000;
const UNMAP_GRACE: u64 = 10_000_000;

/// A fork that is going to exec has done so after this many nanoseconds.
const FORK_GRACE: u64 = 200_000_000;

#[derive(Default)]
pub struct Tasks {
    processes: FxHashMap<i32, Process>,
    /// The exits after which a process had no thread that we know of.
    last_exits: VecDeque<Stamp>,
}

impl Tasks {
    /// A process that was never announced is made up, so that its samples still have a row.
    #[inline]
    pub(super) fn process(&mut self, pid: i32) -> &mut Process {
        let name = || match pid {
            0 => "[idle]",
            -1 => "[exiting]",
            Stamp::OUTSIDER => "[outside this pid namespace]",
            _ => "[unknown]",
        };
        self.processes
            .entry(pid)
            .or_insert_with(|| Process::new(pid, name().into()))
    }

    pub fn has_process(&self, pid: i32) -> bool {
        self.processes.contains_key(&pid)
    }

    fn thread(&self, pid: i32, tid: i32) -> Option<&Thread> {
        self.processes.get(&pid)?.threads.get(&tid)
    }

    pub fn thread_name(&self, pid: i32, tid: i32) -> Option<&Text> {
        Some(&self.thread(pid, tid)?.name)
    }

    pub fn process_name(&self, pid: i32) -> Option<&Text> {
        Some(&self.processes.get(&pid)?.name)
    }

    /// 0 if it isn't known.
    pub fn parent_of(&self, pid: i32) -> i32 {
        self.processes
            .get(&pid)
            .map_or(0, |process| process.lifetime.ppid)
    }

    /// Whether it is one of the kernel's threads, which have no code of their own.
    pub fn is_kernels(&self, pid: i32) -> bool {
        self.processes.get(&pid).is_some_and(|it| {
            it.space.count() == 0 && !it.is_starting && (pid == 2 || it.lifetime.ppid == 2)
        })
    }

    /// Those that haven't ended.
    pub fn pids(&self) -> Vec<i32> {
        let living = self
            .processes
            .iter()
            .filter(|(_, it)| it.threads.values().any(|thread| thread.exited.is_none()));
        living.map(|(&pid, _)| pid).filter(|&pid| pid > 0).collect()
    }

    /// Whether it has been announced. It may have just exited.
    pub fn has_thread(&self, pid: i32, tid: i32) -> bool {
        self.thread(pid, tid).is_some()
    }

    pub fn has_exited(&self, pid: i32, tid: i32) -> bool {
        self.thread(pid, tid)
            .is_some_and(|thread| thread.exited.is_some())
    }

    pub(super) fn living_threads_of(&self, pid: i32) -> Vec<i32> {
        let threads = self
            .processes
            .get(&pid)
            .into_iter()
            .flat_map(|process| &process.threads);
        threads
            .filter(|(_, thread)| thread.exited.is_none())
            .map(|(&tid, _)| tid)
            .collect()
    }

    /// The pid and tid of each thread that hasn't exited.
    pub fn living(&self) -> Vec<(i32, i32)> {
        let threads = |&pid: &i32| {
            self.living_threads_of(pid)
                .into_iter()
                .map(move |tid| (pid, tid))
        };
        self.processes.keys().flat_map(threads).collect()
    }

    fn replace(
        &mut self,
        stamp: Stamp,
        mut process: Process,
        thread_name: Text,
        segment: &mut Segment,
    ) {
        process.threads.insert(stamp.tid, Thread::new(thread_name));
        process.lifetime.threads = 1;
        if let Some(mut earlier) = self.processes.insert(stamp.pid, process) {
            earlier.finish(stamp.time, segment);
            earlier.close_segment(stamp.time, segment);
        }
    }

    pub(super) fn fork(
        &mut self,
        stamp: Stamp,
        parent_pid: i32,
        parent_tid: i32,
        settings: &Settings,
        segment: &mut Segment,
    ) {
        if stamp.pid != parent_pid {
            self.end_life(stamp, settings, segment);
        }
        let parent = self.process(parent_pid);
        let name = parent
            .threads
            .get(&parent_tid)
            .map_or(&parent.name, |thread| &thread.name)
            .clone();
        if stamp.pid != parent_pid {
            let mut child = parent.inherited_by(stamp.pid, parent.name.clone(), stamp.time);
            child.lifetime = parent.lifetime.forked(parent_pid, stamp.time);
            return self.replace(stamp, child, name, segment);
        }
        parent.lifetime.threads = parent.lifetime.threads.saturating_add(1);
        if let Some(earlier) = parent.threads.insert(stamp.tid, Thread::new(name)) {
            earlier.stacks.finish(&mut segment.stacks);
        }
    }

    /// Comes before a pid starts another program, or goes to another process. Gives the life of
    /// that program. A fork that did nothing but exec has none of its own.
    fn end_life(&mut self, stamp: Stamp, settings: &Settings, segment: &mut Segment) -> Lifetime {
        let Some(process) = self.processes.get_mut(&stamp.pid) else {
            let mut first = Lifetime::default().next(stamp.time);
            first.ppid = settings.launcher.unwrap_or(0);
            return first;
        };
        let life = &process.lifetime;
        let has_ended = process
            .threads
            .values()
            .all(|thread| thread.exited.is_some());
        if life.is_fork && !life.is_written() && !process.is_recorded() && !has_ended {
            return life.next(life.began);
        }
        process.write_life(Some(stamp.time), settings, segment);
        process.lifetime.next(stamp.time)
    }

    pub(super) fn set_command(&mut self, pid: i32, arguments: Option<&Text>, parent: Option<i32>) {
        if let Some(Process { lifetime, .. }) = self.processes.get_mut(&pid) {
            lifetime.ppid = parent
                .filter(|_| lifetime.ppid == 0)
                .unwrap_or(lifetime.ppid);
            arguments
                .into_iter()
                .for_each(|arguments| lifetime.set_command(arguments));
        }
    }

    /// A fork that may be about to exec is left for the next time, unless this is the last.
    pub(super) fn write_lives(&mut self, now: u64, settings: &Settings, segment: &mut Segment) {
        for process in self.processes.values_mut() {
            let life = &process.lifetime;
            if !life.is_fork || process.is_recorded() || life.began.saturating_add(FORK_GRACE) < now
            {
                process.write_life(None, settings, segment);
            }
        }
    }

    pub(super) fn exec(
        &mut self,
        stamp: Stamp,
        name: Text,
        settings: &Settings,
        segment: &mut Segment,
    ) {
        let mut process = Process::new(stamp.pid, name.clone());
        process.lifetime = self.end_life(stamp, settings, segment);
        process.forked_at = self
            .processes
            .get(&stamp.pid)
            .map_or(stamp.time, |earlier| earlier.forked_at);
        process.is_starting = stamp.time != 0;
        self.replace(stamp, process, name, segment);
    }

    /// The mappings stay, because this may be no exec. If it is one, the new program's cover them.
    pub(super) fn program(
        &mut self,
        stamp: Stamp,
        name: Text,
        settings: &Settings,
        segment: &mut Segment,
    ) {
        let process = self.process(stamp.pid);
        if !process.is_recorded() || process.name == name {
            process.rename(name.clone(), segment);
            return process.rename_thread(stamp.tid, name, segment);
        }
        let mut next = process.inherited_by(stamp.pid, name.clone(), process.forked_at);
        next.lifetime = self.end_life(stamp, settings, segment);
        self.replace(stamp, next, name, segment);
    }

    pub(super) fn rename(&mut self, stamp: Stamp, name: Text, segment: &mut Segment) {
        let process = self.process(stamp.pid);
        // That is how a thread whose creation wasn't seen is announced.
        let is_new = !process.threads.contains_key(&stamp.tid);
        process.lifetime.threads = process.lifetime.threads.saturating_add(is_new.into());
        process.rename_thread(stamp.tid, name, segment);
    }

    pub(super) fn see(&mut self, stamp: Stamp) {
        let process = self.process(stamp.pid);
        process
            .threads
            .entry(stamp.tid)
            .or_insert_with(|| Thread::new(process.name.clone()));
    }

    pub(super) fn exit(&mut self, stamp: Stamp) {
        let Some(process) = self.processes.get_mut(&stamp.pid) else {
            return;
        };
        if let Some(thread) = process.threads.get_mut(&stamp.tid) {
            thread.exited = Some(stamp.time);
        }
        if process
            .threads
            .values()
            .all(|thread| thread.exited.is_some())
        {
            self.last_exits.push_back(stamp);
        }
    }

    /// Drops the mappings of the processes that have ended, well before the processes themselves.
    pub(super) fn unmap_ended(&mut self, now: u64, is_live: bool) {
        // It may have threads that we haven't met, and only the kernel can rule that out.
        let is_gone = |pid| {
            is_live
                && pid > 0
                && nix::sys::signal::kill(Pid::from_raw(pid), None) == Err(Errno::ESRCH)
        };
        self.last_exits.retain(|&Stamp { pid, time, .. }| {
            let Some(process) = self
                .processes
                .get_mut(&pid)
                .filter(|process| process.forked_at <= time)
            else {
                return false;
            };
            let has_ended = |thread: &Thread| thread.exited.is_some();
            if time.saturating_add(UNMAP_GRACE) < now
                && process.threads.values().all(has_ended)
                && is_gone(pid)
            {
                process.space = Rc::default();
                return false;
            }
            time.saturating_add(EXIT_GRACE) >= now
        });
    }

    /// Lets go of the tasks that ended a while before `latest`, and names the generated code of the
    /// others.
    pub(super) fn tidy(&mut self, latest: u64, segment: &mut Segment) {
        let is_gone = |thread: &Thread| {
            thread
                .exited
                .is_some_and(|exited| exited.saturating_add(EXIT_GRACE) < latest)
        };
        self.processes.retain(|_, process| {
            let count = process.threads.len();
            let gone = process.threads.extract_if(|_, thread| is_gone(thread));
            gone.for_each(|(_, thread)| thread.stacks.finish(&mut segment.stacks));
            let is_kept = count == 0 || !process.threads.is_empty();
            if !is_kept {
                process.finish(latest, segment);
            } else if let Some(generated) = &mut process.generated {
                generated.publish(latest, segment);
            }
            is_kept
        });
    }

    /// About how much memory the evidence for recovering stacks takes.
    pub(super) fn recovery_memory(&self) -> usize {
        self.processes
            .values()
            .flat_map(|process| process.threads.values())
            .map(|thread| thread.stacks.memory())
            .sum()
    }

    /// The recording has ended.
    pub(super) fn finish(&mut self, latest: u64, segment: &mut Segment) {
        for process in self.processes.values_mut() {
            process.finish(latest, segment);
            process.close_segment(latest, segment);
        }
    }

    pub(super) fn close_segment(&mut self, latest: u64, segment: &mut Segment) {
        self.processes
            .values_mut()
            .for_each(|process| process.close_segment(latest, segment));
    }
}
