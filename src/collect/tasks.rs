//! Follows processes and threads through fork, exec, rename and exit.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::Settings;
use super::clock::ThreadClock;
use super::generated::Generated;
use super::output::Output;
use super::past::Past;
use super::recover::ThreadStacks;
use super::space::AddressSpace;
use super::stacks::StackTree;
use crate::pattern::{LONGEST_TASK_NAME, Pattern};
use crate::profile::{self, ProcessId, ThreadId};
use crate::records::{MarkKind, Stamp};
use crate::symbolize::Forebear;
use crate::text::Text;

const MOST_FOREBEARS: usize = 8;

/// On a whole machine, a task is still sampled for a moment after its exit is reported. It is kept for this long.
const AFTERLIFE: u64 = 1_000_000_000;

/// One program run by one pid.
#[derive(Default)]
pub struct Process {
    pub name: Text,
    /// Shared with the parent until either maps something.
    pub space: Rc<AddressSpace>,
    pub generated: Option<Box<Generated>>,
    /// The processes that it was forked from whose generated code it has, the earliest first.
    pub forebears: Vec<Forebear>,
    /// When it was forked, on the records' clock; 0 if that was before the recording.
    pub born: u64,
    /// Between an exec and the program's first instruction, the user registers still belong to the old program.
    pub is_starting: bool,
    /// The number of the table that its calls are counted in.
    pub table: Option<u32>,
    /// Whether `--process` keeps it, once that has been asked.
    is_wanted: Option<bool>,
    /// Given with its first sample.
    id: Option<ProcessId>,
    threads: FxHashMap<i32, Thread>,
}

#[derive(Default)]
pub struct Thread {
    pub stacks: ThreadStacks,
    pub clock: ThreadClock,
    pub last_mark: Option<(MarkKind, u64)>,
    /// Where it last ran.
    pub cpu: u32,
    name: Text,
    id: Option<ThreadId>,
    exited: Option<u64>,
}

impl Process {
    pub fn id(&mut self, pid: i32, output: &mut Output) -> ProcessId {
        *self.id.get_or_insert_with(|| output.process(profile::Process { pid, name: self.name.clone() }))
    }

    /// A thread's id in the recording, and its state.
    pub fn sampled_thread(&mut self, Stamp { pid, tid, .. }: Stamp, output: &mut Output) -> (ThreadId, &mut Thread) {
        let process = self.id(pid, output);
        let thread = self.threads.entry(tid).or_insert_with(|| Thread { name: self.name.clone(), ..Thread::default() });
        (
            *thread
                .id
                .get_or_insert_with(|| output.thread(profile::Thread { process, tid, name: thread.name.clone() })),
            thread,
        )
    }

    /// Most forks exec before they are sampled, so the maps are only opened when they are needed.
    pub fn open_generated(&mut self, stamp: Stamp, settings: &Settings, past: Option<&Past>) -> &mut Generated {
        self.generated.get_or_insert_with(|| {
            let mut generated = Generated::new(stamp, settings.calendar_time(self.born).unwrap_or(0), past);
            self.forebears.iter().for_each(|&forebear| generated.inherit(forebear));
            Box::new(generated)
        })
    }

    fn lineage(&self) -> Vec<Forebear> {
        let own = self.generated.as_deref().map(Generated::as_forebear);
        self.forebears[self.forebears.len().saturating_sub(MOST_FOREBEARS)..].iter().copied().chain(own).collect()
    }

    pub fn has_marked(&self, tid: i32) -> bool {
        self.threads.get(&tid).is_some_and(|thread| thread.last_mark.is_some())
    }

    pub fn is_wanted(&mut self, patterns: &[Pattern]) -> bool {
        *self.is_wanted.get_or_insert_with(|| {
            patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches_task(&self.name))
        })
    }

    /// Gives a name that the kernel cut short its full length, from the file name of the program.
    pub fn complete_name(&mut self, file_name: Text, output: &mut Output) {
        if self.name.bytes().len() == LONGEST_TASK_NAME
            && file_name.bytes().starts_with(self.name.bytes())
            && file_name != self.name
        {
            self.id.into_iter().for_each(|id| output.rename_process(id, file_name.clone()));
            (self.name, self.is_wanted) = (file_name, None);
        }
    }

    fn end(self, tree: &mut StackTree, output: &mut Output) {
        self.threads.into_values().for_each(|thread| thread.stacks.finish(tree, output));
        self.generated.into_iter().for_each(|mut generated| generated.publish(output));
    }
}

#[derive(Default)]
pub struct Tasks {
    processes: FxHashMap<i32, Process>,
    pub tree: StackTree,
}

impl Tasks {
    /// A process that was never announced is made up, so that its samples still have a row.
    pub fn process(&mut self, pid: i32) -> (&mut Process, &mut StackTree) {
        let name = || match pid {
            0 => "[idle]",
            -1 => "[exiting]",
            Stamp::OUTSIDER => "[outside this pid namespace]",
            _ => "[unknown]",
        };
        (
            self.processes.entry(pid).or_insert_with(|| Process { name: name().into(), ..Process::default() }),
            &mut self.tree,
        )
    }

    /// Only if both have been announced.
    pub fn with_thread(&mut self, Stamp { pid, tid, .. }: Stamp) -> Option<&mut Process> {
        self.processes.get_mut(&pid).filter(|process| process.threads.contains_key(&tid))
    }

    /// The pid and tid of each thread that hasn't exited, in one process or in all.
    pub fn living(&self, only: Option<i32>) -> Vec<(i32, i32)> {
        let threads = |(&pid, process): (&i32, &Process)| {
            process
                .threads
                .iter()
                .filter(|(_, thread)| thread.exited.is_none())
                .map(|(&tid, _)| (pid, tid))
                .collect::<Vec<_>>()
        };
        match only {
            Some(pid) => self.processes.get_key_value(&pid).map(threads).unwrap_or_default(),
            None => self.processes.iter().flat_map(threads).collect(),
        }
    }

    fn replace(&mut self, Stamp { pid, tid, .. }: Stamp, mut process: Process, thread_name: Text, output: &mut Output) {
        process.threads.insert(tid, Thread { name: thread_name, ..Thread::default() });
        if let Some(earlier) = self.processes.insert(pid, process) {
            earlier.end(&mut self.tree, output);
        }
    }

    pub fn fork(&mut self, stamp: Stamp, parent_pid: i32, parent_tid: i32, output: &mut Output) {
        let (parent, tree) = self.process(parent_pid);
        let name = parent.threads.get(&parent_tid).map_or(&parent.name, |thread| &thread.name).clone();
        if stamp.pid == parent_pid {
            let earlier = parent.threads.insert(stamp.tid, Thread { name, ..Thread::default() });
            earlier.into_iter().for_each(|thread| thread.stacks.finish(tree, output));
        } else {
            let child = Process {
                name: parent.name.clone(),
                table: parent.table,
                space: parent.space.clone(),
                forebears: parent.lineage(),
                born: stamp.time,
                ..Process::default()
            };
            self.replace(stamp, child, name, output);
        }
    }

    pub fn exec(&mut self, stamp: Stamp, name: Text, output: &mut Output) {
        let born = self.processes.get(&stamp.pid).map_or(stamp.time, |earlier| earlier.born);
        let process = Process { name: name.clone(), born, is_starting: stamp.time != 0, ..Process::default() };
        self.replace(stamp, process, name, output);
    }

    /// The mappings stay, because this may be no exec. If it is one, the new program's cover them.
    pub fn program(&mut self, stamp: Stamp, name: Text, output: &mut Output) {
        let (process, _) = self.process(stamp.pid);
        if process.id.is_none() || process.name == name {
            (process.name, process.is_wanted) = (name.clone(), None);
            return self.rename(stamp, name, output);
        }
        let (space, born, forebears) = (process.space.clone(), process.born, process.lineage());
        self.replace(stamp, Process { name: name.clone(), space, born, forebears, ..Process::default() }, name, output);
    }

    pub fn rename(&mut self, stamp: Stamp, name: Text, output: &mut Output) {
        let thread = self.process(stamp.pid).0.threads.entry(stamp.tid).or_default();
        thread.id.into_iter().for_each(|id| output.rename_thread(id, name.clone()));
        thread.name = name;
    }

    pub fn see(&mut self, stamp: Stamp) {
        let (process, _) = self.process(stamp.pid);
        process.threads.entry(stamp.tid).or_insert_with(|| Thread { name: process.name.clone(), ..Thread::default() });
    }

    pub fn exit(&mut self, stamp: Stamp) {
        if let Some(thread) = self.processes.get_mut(&stamp.pid).and_then(|process| process.threads.get_mut(&stamp.tid))
        {
            thread.exited = Some(stamp.time);
        }
    }

    /// Lets go of the tasks that ended a while before `now`, and names the generated code of the others.
    pub fn tidy(&mut self, now: u64, output: &mut Output) {
        let is_gone = |thread: &Thread| thread.exited.is_some_and(|exited| exited.saturating_add(AFTERLIFE) < now);
        let ended = self.processes.extract_if(|_, process| {
            let gone: Vec<_> = process.threads.extract_if(|_, thread| is_gone(thread)).collect();
            let has_ended = !gone.is_empty() && process.threads.is_empty();
            gone.into_iter().for_each(|(_, thread)| thread.stacks.finish(&mut self.tree, output));
            process.generated.iter_mut().for_each(|generated| generated.publish(output));
            has_ended
        });
        ended.for_each(drop);
    }

    pub fn finish(mut self, output: &mut Output) {
        self.processes.into_values().for_each(|process| process.end(&mut self.tree, output));
    }
}
