//! What the kernel counts of every task anyway, and tells without perf events.

use std::fs;
use std::path::Path;
use std::time::Duration;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::time::{clock_getcpuclockid, clock_gettime};
use nix::unistd::Pid;
use procfs_core::process::{Schedstat, Stat};
use procfs_core::{ExplicitSystemInfo, FromRead, FromReadSI, KernelStats};
use rustc_hash::FxHashMap;

use super::options::Target;
use super::proc;
use crate::profile::Usage;

/// The nanoseconds of `USER_HZ`, the unit of times under `/proc`.
const TICK: u64 = 10_000_000;

pub struct Accounting<'a> {
    target: &'a Target,
    /// If there are any, only these count.
    threads: &'a [i32],
    /// By tid: its switches when it was last seen. `/proc` has no sum that outlasts a thread.
    switches: FxHashMap<i32, u64>,
    first: Usage,
    latest: Usage,
}

impl<'a> Accounting<'a> {
    pub fn start(target: &'a Target, threads: &'a [i32]) -> Self {
        let mut accounting = Self {
            target,
            threads,
            switches: FxHashMap::default(),
            first: Usage::default(),
            latest: Usage::default(),
        };
        accounting.first = accounting.now(true);
        accounting.latest = accounting.first;
        accounting
    }

    pub(super) fn is_of_launch(&self) -> bool {
        matches!(self.target, Target::Launched(_))
    }

    /// Since the start. A process that has gone unseen counts once its parent has waited for it.
    pub fn read(&mut self) -> Usage {
        // The sums fall when a process ends without one of ours waiting for it.
        self.latest = self.now(false).zip(self.latest, u64::max);
        self.latest.zip(self.first, u64::saturating_sub)
    }

    fn now(&mut self, is_first: bool) -> Usage {
        match self.target {
            &Target::Launched(pid) => {
                let living = match () {
                    () if is_first => vec![pid],
                    () if proc::parent_of(pid) == Some(std::process::id() as i32) => {
                        proc::family(&[pid])
                    }
                    () => Vec::new(),
                };
                // Those that we have waited for are no longer among the threads.
                self.switches.clear();
                self.of_processes(&living)
                    .zip(of_ended_children(), u64::saturating_add)
            }
            Target::Processes(pids) if self.threads.is_empty() => {
                self.of_processes(&proc::family(pids))
            }
            Target::Processes(_) => {
                let each = self.threads.iter().filter_map(|&tid| of_thread(tid));
                self.with_switches(each, self.threads)
            }
            Target::Machine(cpus) => of_machine(cpus.as_deref()).unwrap_or_default(),
            Target::Cgroup(path) => of_cgroup(path),
        }
    }

    fn of_processes(&mut self, pids: &[i32]) -> Usage {
        let threads: Vec<_> = pids.iter().flat_map(|&pid| proc::threads_of(pid)).collect();
        self.with_switches(pids.iter().filter_map(|&pid| of_process(pid)), &threads)
    }

    fn with_switches(&mut self, parts: impl Iterator<Item = Usage>, threads: &[i32]) -> Usage {
        let of_thread = |&tid: &i32| {
            let status = proc::Status::read(tid)?;
            let count = |name| status.field(name)?.parse::<u64>().ok();
            let switches = count("voluntary_ctxt_switches")? + count("nonvoluntary_ctxt_switches")?;
            Some((tid, switches))
        };
        self.switches.extend(threads.iter().filter_map(of_thread));
        Usage {
            switches: Some(self.switches.values().sum()),
            ..parts.fold(Usage::ZERO, |sum, part| sum.zip(part, u64::saturating_add))
        }
    }
}

fn of_ended_children() -> Usage {
    let Ok(used) = getrusage(UsageWho::RUSAGE_CHILDREN) else {
        return Usage::default();
    };
    let [user, kernel] =
        [used.user_time(), used.system_time()].map(|time| time.num_nanoseconds() as u64);
    let switches = used.voluntary_context_switches() + used.involuntary_context_switches();
    Usage {
        clock: Some(user + kernel),
        user_time: Some(user),
        kernel_time: Some(kernel),
        minor_faults: Some(used.minor_page_faults() as u64),
        major_faults: Some(used.major_page_faults() as u64),
        switches: Some(switches as u64),
    }
}

/// With the children that it has waited for.
fn of_process(pid: i32) -> Option<Usage> {
    let stat = Stat::from_file(format!("/proc/{pid}/stat")).ok()?;
    let (user, kernel) = (stat.cutime as u64 * TICK, stat.cstime as u64 * TICK);
    let exact = clock_getcpuclockid(Pid::from_raw(pid)).and_then(clock_gettime);
    let own = exact.map_or((stat.utime + stat.stime) * TICK, |time| {
        Duration::from(time).as_nanos() as u64
    });
    Some(Usage {
        clock: Some(own + user + kernel),
        user_time: Some(stat.utime * TICK + user),
        kernel_time: Some(stat.stime * TICK + kernel),
        minor_faults: Some(stat.minflt + stat.cminflt),
        major_faults: Some(stat.majflt + stat.cmajflt),
        switches: None,
    })
}

fn of_thread(tid: i32) -> Option<Usage> {
    let stat = Stat::from_file(format!("/proc/{tid}/task/{tid}/stat")).ok()?;
    let exact = Schedstat::from_file(format!("/proc/{tid}/task/{tid}/schedstat"));
    Some(Usage {
        clock: Some(exact.map_or((stat.utime + stat.stime) * TICK, |it| it.sum_exec_runtime)),
        user_time: Some(stat.utime * TICK),
        kernel_time: Some(stat.stime * TICK),
        minor_faults: Some(stat.minflt),
        major_faults: Some(stat.majflt),
        switches: None,
    })
}

/// What procfs-core wants to know to parse the files that we give it.
pub(super) const SYSTEM: ExplicitSystemInfo = ExplicitSystemInfo {
    boot_time_secs: 0,
    ticks_per_second: 1_000_000_000 / TICK,
    page_size: 4096,
    is_little_endian: true,
};

pub(super) fn machine_stats() -> Option<KernelStats> {
    KernelStats::from_file("/proc/stat", &SYSTEM).ok()
}

/// The clock has idle time too, as perf's does. Only times are known for each CPU.
fn of_machine(chosen: Option<&[u32]>) -> Option<Usage> {
    let (stats, online) = (machine_stats()?, super::cpus::online().ok()?);
    let (mut user, mut kernel, mut rest) = (0, 0, 0);
    for (cpu, time) in std::iter::zip(online, &stats.cpu_time) {
        if chosen.is_none_or(|chosen| chosen.contains(&cpu)) {
            user += time.user + time.nice;
            kernel += time.system + time.irq.unwrap_or(0) + time.softirq.unwrap_or(0);
            rest += time.idle + time.iowait.unwrap_or(0) + time.steal.unwrap_or(0);
        }
    }
    let of_all = Usage {
        switches: Some(stats.ctxt),
        ..faults_in(Path::new("/proc/vmstat"))
    };
    Some(Usage {
        clock: Some((user + kernel + rest) * TICK),
        user_time: Some(user * TICK),
        kernel_time: Some(kernel * TICK),
        ..chosen.map_or(of_all, |_| Usage::default())
    })
}

fn of_cgroup(folder: &Path) -> Usage {
    let names = ["usage_usec", "user_usec", "system_usec"];
    let [clock, user_time, kernel_time] =
        numbers_in(&folder.join("cpu.stat"), names).map(|time| Some(time? * 1000));
    Usage {
        clock,
        user_time,
        kernel_time,
        ..faults_in(&folder.join("memory.stat"))
    }
}

fn faults_in(file: &Path) -> Usage {
    let [all, major_faults] = numbers_in(file, ["pgfault", "pgmajfault"]);
    Usage {
        minor_faults: all
            .zip(major_faults)
            .map(|(all, major)| all.saturating_sub(major)),
        major_faults,
        ..Usage::default()
    }
}

/// From a file with a name and a number on each line.
pub(super) fn numbers_in<const N: usize>(file: &Path, names: [&str; N]) -> [Option<u64>; N] {
    let text = fs::read_to_string(file).unwrap_or_default();
    names.map(|name| {
        let mut pairs = text.lines().filter_map(|line| line.split_once(' '));
        pairs.find(|&(key, _)| key == name)?.1.parse().ok()
    })
}
