//! Finds the target's new threads and processes. The kernel hands out ids in order and says which
//! was the last, so only the ids since the last tick have to be looked at.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crate::sampler::proc;

/// With more new ids than this, listing the family is cheaper.
const MOST_IDS: i32 = 1024;

/// An id exists a moment before its task does, and longer on a busy machine. So one without a task
/// is tried again this many ticks after it was handed out.
const RETRIES: [u32; 5] = [1, 3, 12, 50, 400];

/// How often the family is listed where the ids can't be followed.
const TICKS_A_LISTING: u32 = 8;

/// Where a thread belongs.
#[derive(Clone, Copy)]
pub struct Parentage {
    pub pid: i32,
    pub parent: i32,
}

/// An id whose task hasn't been seen yet.
struct Missing {
    id: i32,
    /// The tick that found it.
    since: u32,
}

pub struct Discovery {
    pub roots: Vec<i32>,
    /// For a launched command: the recorder's children that aren't its orphans.
    commands: Option<&'static [i32]>,
    /// It ends with the last id in our pid namespace.
    counter: Option<File>,
    last_id: Option<i32>,
    tick: u32,
    /// The ids to try again.
    missing: Vec<Missing>,
}

impl Discovery {
    pub fn of_running(roots: Vec<i32>) -> Self {
        // Some containers fake the second.
        let counter = File::open("/proc/sys/kernel/ns_last_pid")
            .or_else(|_| File::open("/proc/loadavg"))
            .ok();
        Self {
            roots,
            commands: None,
            counter,
            last_id: None,
            tick: 0,
            missing: Vec::new(),
        }
    }

    /// It has no descendants yet, so none can be older than this.
    pub fn of_command(pid: i32, commands: &'static [i32]) -> Self {
        let discovery = Self {
            commands: Some(commands),
            ..Self::of_running(vec![pid])
        };
        Self {
            last_id: discovery.read_counter(),
            missing: vec![Missing { id: pid, since: 0 }],
            ..discovery
        }
    }

    pub fn is_launched(&self) -> bool {
        self.commands.is_some()
    }

    /// Whether it is for someone else to take this task's status.
    pub fn is_command(&self, pid: i32) -> bool {
        self.commands
            .is_some_and(|commands| commands.contains(&pid))
    }

    /// Either file ends with the id, and procfs-core only knows `loadavg`.
    fn read_counter(&self) -> Option<i32> {
        let mut line = [0; 128];
        let length = self.counter.as_ref()?.read_at(&mut line, 0).ok()?;
        str::from_utf8(&line[..length])
            .ok()?
            .split_whitespace()
            .last()?
            .parse()
            .ok()
    }

    /// The threads that may be new, parents first, whether or not they are the target's.
    pub fn new_tasks(&mut self) -> Vec<(i32, Parentage)> {
        let (tick, latest) = (self.tick, self.read_counter());
        self.tick = self.tick.wrapping_add(1);
        let mut found = Vec::new();
        match (std::mem::replace(&mut self.last_id, latest), latest) {
            (Some(earlier), Some(latest)) if (0..=MOST_IDS).contains(&(latest - earlier)) => {
                self.missing
                    .extend((earlier + 1..=latest).map(|id| Missing { id, since: tick }));
            }
            (_, None) if tick % TICKS_A_LISTING != 0 => {}
            _ => found = self.everyone(),
        }
        self.missing.retain(|&Missing { id, since }| {
            let age = tick.wrapping_sub(since);
            let parentage = (age == 0 || RETRIES.contains(&age))
                .then(|| parentage_of(id))
                .flatten();
            found.extend(parentage.map(|parentage| (id, parentage)));
            parentage.is_none() && age < RETRIES[RETRIES.len() - 1]
        });
        found
    }

    fn everyone(&self) -> Vec<(i32, Parentage)> {
        let roots = if self.is_launched() {
            vec![std::process::id() as i32]
        } else {
            self.roots.clone()
        };
        let threads = proc::family(&roots).into_iter().flat_map(proc::threads_of);
        threads
            .filter_map(|tid| Some((tid, parentage_of(tid)?)))
            .collect()
    }

    /// Whether a process is the target's although its parent isn't.
    pub fn is_root_or_orphan(&self, Parentage { pid, parent }: Parentage) -> bool {
        self.roots.contains(&pid)
            || (self.is_launched() && parent as u32 == std::process::id() && !self.is_command(pid))
    }
}

pub fn parentage_of(tid: i32) -> Option<Parentage> {
    let status = proc::Status::read(tid)?;
    Some(Parentage {
        pid: status.field("Tgid")?.parse().ok()?,
        parent: status.field("PPid")?.parse().ok()?,
    })
}
