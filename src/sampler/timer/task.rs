//! Reads what the scheduler knows of one thread. The files stay open, which makes a look cheap and
//! ties it to that thread even if its number is used again.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use procfs_core::FromRead;
use procfs_core::process::{Schedstat, Stat, StatFlags};

use crate::text::Text;

/// Exact while the thread is off its CPU. Otherwise `running` lags by up to one of the kernel's
/// ticks.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub running: u64,
    /// Nanoseconds spent ready but without a CPU, up to when it last got one.
    pub queued: u64,
    /// How often it has got a CPU.
    pub turns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    /// On a CPU, or ready for one.
    Runnable,
    Blocked,
    Ended,
}

/// Where the kernel put a program's code and stack. An exec changes that.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Program {
    code: (u64, u64),
    /// The stack pointer at its first instruction.
    pub first_sp: u64,
}

pub struct State {
    pub name: Text,
    pub activity: Activity,
    pub cpu: u32,
    pub faults: u64,
    /// `None` while the kernel is loading one, or taking it down.
    pub program: Option<Program>,
    /// It still runs its parent's program.
    pub is_fork: bool,
}

pub struct TaskFiles {
    schedstat: File,
    stat: File,
}

fn read<'a>(file: &File, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
    let length = file.read_at(buffer, 0).ok()?;
    Some(&buffer[..length])
}

impl TaskFiles {
    pub fn open(pid: i32, tid: i32) -> io::Result<Self> {
        let open = |name| File::open(format!("/proc/{pid}/task/{tid}/{name}"));
        Ok(Self {
            schedstat: open("schedstat")?,
            stat: open("stat")?,
        })
    }

    /// Here and below, `None` if the thread is gone.
    pub fn usage(&self) -> Option<Usage> {
        let found = Schedstat::from_read(read(&self.schedstat, &mut [0; 80])?).ok()?;
        Some(Usage {
            running: found.sum_exec_runtime,
            queued: found.run_delay,
            turns: found.pcount,
        })
    }

    pub fn state(&self) -> Option<State> {
        let mut buffer = [0; 1280];
        let line = read(&self.stat, &mut buffer)?;
        let found = Stat::from_read(line).ok()?;
        // The parser's copy of the name has lost what isn't UTF-8.
        let name = line.iter().position(|&byte| byte == b'(')? + 1
            ..line.iter().rposition(|&byte| byte == b')')?;
        let program = Program {
            code: (found.startcode, found.endcode),
            first_sp: found.startstack,
        };
        Some(State {
            name: line.get(name)?.into(),
            activity: match found.state {
                'R' => Activity::Runnable,
                'Z' | 'X' => Activity::Ended,
                _ => Activity::Blocked,
            },
            cpu: found.processor.unwrap_or(0) as u32,
            faults: found.minflt.wrapping_add(found.majflt),
            program: (found.startcode != 0 && found.endcode != 0).then_some(program),
            is_fork: found.flags & StatFlags::PF_FORKNOEXEC.bits() != 0,
        })
    }
}
