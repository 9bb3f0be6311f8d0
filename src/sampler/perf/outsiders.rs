//! Keeps the tasks of other pid namespaces apart. The kernel gives them all the pid of the idle
//! task.

use crate::records::{Input, Record, Stamp};
use crate::sampler::proc;

#[derive(Default)]
pub struct Outsiders {
    was_told: bool,
}

impl Outsiders {
    /// `None` in the first namespace, where every task has a pid.
    pub fn if_any() -> Option<Self> {
        proc::is_in_pid_namespace().then(Self::default)
    }

    pub fn pass(&mut self, Input { stamp, record }: Input<'_>, accept: &mut impl FnMut(Input<'_>)) {
        match &record {
            _ if stamp.pid != 0 => accept(Input { stamp, record }),
            Record::Sample(sample) if !sample.in_kernel || !sample.registers.is_empty() => {
                if !std::mem::replace(&mut self.was_told, true) {
                    accept(Input::caveat(
                        "tasks outside the recorder's pid namespace have no pids, names or stacks \
                         there, so they share one row, and their kernel threads count as idle; \
                         record on the host, or with Docker's --pid=host",
                    ));
                }
                accept(Input {
                    stamp: Stamp {
                        pid: Stamp::OUTSIDER,
                        tid: Stamp::OUTSIDER,
                        ..stamp
                    },
                    record,
                });
            }
            // All of theirs would land in one address space, and name each other's code.
            Record::Map(_) | Record::Name { .. } | Record::Fork { .. } | Record::Exit => {}
            _ => accept(Input { stamp, record }),
        }
    }
}
