//! Reaches every thread of processes that are running, and go on making more.

use anyhow::{Result, bail};
use nix::errno::Errno;
use rustc_hash::FxHashSet;

use super::Perf;
use crate::records::{Batch, Input, Record, Stamp};
use crate::sampler::options::Options;
use crate::sampler::refusal::{self, Facts, Reach};
use crate::sampler::syscalls::Scope;
use crate::sampler::{command_line, proc};

/// How often to look again for threads that appeared while we were attaching.
const MOST_RESCANS: usize = 8;

impl Perf {
    /// Opens the events on every thread of the processes and their descendants. Threads that start
    /// meanwhile inherit them if their creator had been reached, and are found by the next scan if
    /// not.
    pub(super) fn attach(
        &mut self,
        roots: &[i32],
        options: &Options,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let (mut covered, mut processes, mut denied) =
            (FxHashSet::default(), Vec::new(), FxHashSet::default());
        let mut early = Batch::default();
        for scan in 0..MOST_RESCANS {
            processes = proc::family(roots);
            let mut threads: Vec<_> = processes
                .iter()
                .flat_map(|&pid| proc::threads_of(pid).into_iter().map(move |tid| (pid, tid)))
                .collect();
            // Only a thread that was born after its creator had been reached is sure to have
            // inherited everything.
            self.read_rings(crate::machine::monotonic_now(), |input| {
                if let Record::Fork { .. } = input.record {
                    covered.insert(input.stamp.tid);
                }
                early.push(input);
            });
            threads.retain(|&(_, tid)| covered.insert(tid));
            if threads.is_empty() {
                break;
            }
            if scan > 0 {
                self.first_reporters.get_or_insert_default();
            }
            for (pid, tid) in threads {
                let scope = Scope::Task(tid);
                match self.open_on(scope, options.samples_thread(tid).then_some(scope)) {
                    Ok(()) | Err(Errno::ESRCH) => {}
                    Err(Errno::EACCES | Errno::EPERM) if !roots.contains(&pid) => {
                        denied.insert(pid);
                    }
                    Err(errno) => bail!(refusal::explain(
                        errno,
                        Reach::Process(pid),
                        &Facts::gather()
                    )),
                }
            }
        }
        if !denied.is_empty() {
            notes.push(format!(
                "{} descendants belong to another user and are left out; sudo includes them",
                denied.len()
            ));
        }
        // `/proc` is read last, and so knows better than the records so far.
        early.drain(|input| self.backlog.push(input));
        self.describe(&processes);
        Ok(())
    }

    pub(super) fn describe(&mut self, processes: &[i32]) {
        for &pid in processes {
            proc::describe(pid, |input| self.backlog.push(input));
            let stamp = Stamp {
                pid,
                tid: pid,
                ..Stamp::default()
            };
            self.backlog.push(Input {
                stamp,
                record: command_line::describe(pid),
            });
        }
    }
}
