//! Explains what this user may record here, and what would unlock the rest.

use std::fs;

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::counters::{self, Abilities};
use super::event::{Catalog, EventSpec};
use super::syscalls::Scope;
use super::{proc, session};
use crate::text::os_text;
use crate::units::show_size;
use crate::{machine, symbolize};

const CAP_IPC_LOCK: u32 = 14;
const CAP_SYS_PTRACE: u32 = 19;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_PERFMON: u32 = 38;

/// The settings that decide what `perf_event_open` allows.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// `None` if the kernel has no perf events.
    paranoid: Option<i64>,
    /// Those that count: a user namespace's don't.
    capabilities: u64,
    has_seccomp_filter: bool,
    /// `None` is unlimited.
    memlock: Option<u64>,
    lockable_each_cpu: u64,
    executable: String,
}

/// What was asked for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reach {
    OwnProcesses,
    Kernel,
    Machine,
    Process(i32),
}

impl Facts {
    pub fn gather() -> Self {
        let is_in_user_namespace =
            fs::read_to_string("/proc/self/uid_map").is_ok_and(|map| !map.contains("4294967295"));
        let capabilities = proc::status_field("self", "CapEff").and_then(|bits| u64::from_str_radix(&bits, 16).ok());
        Self {
            paranoid: machine::kernel_setting("perf_event_paranoid"),
            capabilities: capabilities.filter(|_| !is_in_user_namespace).unwrap_or(0),
            has_seccomp_filter: proc::status_field("self", "Seccomp").is_some_and(|mode| mode != "0"),
            memlock: getrlimit(Resource::RLIMIT_MEMLOCK)
                .ok()
                .map(|(soft, _)| soft)
                .filter(|&soft| soft != RLIM_INFINITY),
            lockable_each_cpu: machine::kernel_setting("perf_event_mlock_kb").map_or(516, |kb| kb.max(0) as u64) << 10,
            executable: std::env::current_exe().map_or("sampler".to_owned(), |path| os_text(path).to_string()),
        }
    }

    fn has(&self, capability: u32) -> bool {
        self.capabilities >> capability & 1 == 1
    }

    /// Debian's and Ubuntu's levels above 2 yield only to CAP_SYS_ADMIN on some of their kernels.
    fn is_privileged(&self) -> bool {
        self.has(CAP_SYS_ADMIN) || (self.has(CAP_PERFMON) && self.paranoid.is_some_and(|level| level <= 2))
    }

    /// How much memory all the rings together may have. `None` is unlimited.
    pub fn lockable(&self, cpus: u64) -> Option<u64> {
        let is_limited = !self.has(CAP_IPC_LOCK) && self.paranoid.is_some_and(|level| level >= 0);
        self.memlock
            .filter(|_| is_limited)
            .map(|memlock| memlock.saturating_add(cpus.saturating_mul(self.lockable_each_cpu)))
    }
}

/// The cause of a refusal, and on a second line its fix.
pub fn explain(errno: Errno, reach: Reach, facts: &Facts) -> String {
    let (cause, fix) = cause_and_fix(errno, reach, facts);
    let what = match reach {
        Reach::OwnProcesses => "perf_event_open was refused".to_owned(),
        Reach::Kernel => "can't sample the kernel".to_owned(),
        Reach::Machine => "can't sample the whole machine".to_owned(),
        Reach::Process(pid) => format!("can't attach to process {pid}"),
    };
    format!("{what}: {cause}\nhint: {fix}")
}

fn cause_and_fix(errno: Errno, reach: Reach, facts: &Facts) -> (String, String) {
    let highest_level = match reach {
        Reach::OwnProcesses | Reach::Process(_) => 2,
        Reach::Kernel => 1,
        Reach::Machine => 0,
    };
    let pair = |cause: &str, fix: &str| (cause.to_owned(), fix.to_owned());
    let seccomp = pair(
        "a seccomp filter blocks the system call",
        "in Docker, add `--cap-add PERFMON` or `--security-opt seccomp=unconfined`; under systemd, allow it in SystemCallFilter",
    );
    match (errno, facts.paranoid) {
        // The kernel's own checks answer EACCES. A filter usually answers one of these.
        (Errno::EPERM | Errno::ENOSYS, Some(_)) if facts.has_seccomp_filter => seccomp,
        (Errno::ENOSYS, _) => pair(
            "this kernel has no perf events",
            "use a kernel built with CONFIG_PERF_EVENTS, outside any sandbox that emulates one",
        ),
        (Errno::EACCES | Errno::EPERM, Some(level)) if level > highest_level && !facts.is_privileged() => {
            let sysctl = format!("sudo sysctl kernel.perf_event_paranoid={highest_level}");
            let other = if level > 2 {
                "run sampler under sudo".to_owned()
            } else {
                format!("`sudo setcap cap_perfmon+ep {}`", facts.executable)
            };
            (
                format!("kernel.perf_event_paranoid is {level}, and this needs {highest_level} or less"),
                format!("`{sysctl}`, or {other}"),
            )
        }
        (Errno::EACCES | Errno::EPERM, _) if matches!(reach, Reach::Process(_)) && !facts.is_privileged() => {
            pair("it belongs to another user, or has changed its privileges", "run sampler under sudo")
        }
        (Errno::EACCES | Errno::EPERM, _) if facts.has_seccomp_filter => seccomp,
        (Errno::EACCES | Errno::EPERM, _) => {
            pair("a security policy forbids it", "look for SELinux, AppArmor or lockdown denials in `sudo dmesg`")
        }
        (Errno::EMFILE | Errno::ENFILE, _) => pair(
            "each thread needs descriptors for each CPU, and they ran out",
            "raise the hard limit with `sudo prlimit --nofile=1048576 --pid $$`, or use --all",
        ),
        (Errno::EINVAL | Errno::E2BIG, _) => pair("the kernel rejects our settings", "use Linux 5.4 or later"),
        (other, _) => pair(other.desc(), "`sampler doctor` says what can be recorded here"),
    }
}

pub fn explain_event(event: &EventSpec, errno: Errno, facts: &Facts) -> String {
    let name = &event.name;
    match errno {
        Errno::EACCES | Errno::EPERM => {
            let reach = if event.modes.is_some_and(|modes| modes.kernel) { Reach::Kernel } else { Reach::Machine };
            let (cause, fix) = cause_and_fix(errno, reach, facts);
            format!("can't sample {name}: {cause}\nhint: {fix}")
        }
        _ if event.precision.is_some() => {
            format!(
                "{name} is not supported on this machine at that precision\nhint: without :p, the highest precision on offer is used"
            )
        }
        _ => format!(
            "{name} is not supported on this machine ({})\nhint: `sampler events` lists the events that are",
            errno.desc()
        ),
    }
}

/// One line of `sampler doctor`.
pub struct Finding {
    pub check: &'static str,
    pub detail: String,
    /// `None` when all is well.
    pub fix: Option<String>,
}

/// Tries each thing that a recording can need.
pub fn examine() -> Vec<Finding> {
    let facts = Facts::gather();
    let cpus = session::online_cpus().unwrap_or_else(|_| vec![0]);
    let finding = |check, outcome: Result<String, (String, String)>| match outcome {
        Ok(detail) => Finding { check, detail, fix: None },
        Err((detail, fix)) => Finding { check, detail, fix: Some(fix) },
    };
    let level = facts.paranoid.map_or("unknown".to_owned(), |level| level.to_string());
    let allowed = |outcome: Result<(), Errno>, reach| {
        let by_capability = facts.is_privileged().then(|| "allowed by this user's capabilities".to_owned());
        let detail = by_capability.unwrap_or_else(|| format!("allowed at kernel.perf_event_paranoid={level}"));
        outcome.map(|()| detail).map_err(|errno| cause_and_fix(errno, reach, &facts))
    };
    let own = Abilities::find(&counters::probe_in(Scope::Task(0)), cpus[0]);
    let kernel = own.and_then(|abilities| abilities.kernel.then_some(()).ok_or(Errno::EACCES));
    let machine = counters::probe_in(Scope::Everyone)(counters::dummy(), cpus[0]);
    let cycles = Catalog::of_this_machine()
        .parse(&["cycles".to_owned()])
        .map_or(Err(Errno::ENOENT), |events| session::is_supported(&events[0]));
    let counters = match (own, cycles) {
        (_, Ok(())) => Ok("cycles can be sampled; `sampler events` lists the rest".to_owned()),
        (Err(errno), _) => Err(cause_and_fix(errno, Reach::OwnProcesses, &facts)),
        (Ok(_), Err(_)) => Err((
            "none, so cpu-clock is sampled instead".to_owned(),
            "use bare metal, or a virtual machine that exposes the PMU (QEMU: `-cpu host`)".to_owned(),
        )),
    };
    let names =
        symbolize::kernel_names_are_visible().then(|| "/proc/kallsyms is readable".to_owned()).ok_or_else(|| {
            (
                "/proc/kallsyms hides its addresses".to_owned(),
                "`sudo sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1`".to_owned(),
            )
        });
    let memory = match facts.lockable(cpus.len() as u64).map(|total| total / cpus.len() as u64) {
        None => Ok("unlimited".to_owned()),
        Some(each) if each > 1 << 20 => Ok(format!("{} for each CPU", show_size(each))),
        Some(each) => Err((
            format!("{} for each CPU, so less of each stack is copied", show_size(each)),
            "`sudo sysctl kernel.perf_event_mlock_kb=8192`".to_owned(),
        )),
    };
    let waits = match (machine::kernel_setting("yama/ptrace_scope").unwrap_or(0), facts.has(CAP_SYS_PTRACE)) {
        (..=0, _) | (1 | 2, true) => Ok("--wall can read them, on launch and on attach".to_owned()),
        (3.., _) => Err((
            "kernel.yama.ptrace_scope=3 forbids reading them".to_owned(),
            "reboot with a lower setting".to_owned(),
        )),
        (scope, _) => Err((
            format!(
                "kernel.yama.ptrace_scope={scope} forbids reading them{}",
                if scope == 1 { " on attach" } else { "" }
            ),
            "`sudo sysctl kernel.yama.ptrace_scope=0`, or run sampler under sudo".to_owned(),
        )),
    };
    let held = [(CAP_SYS_ADMIN, "CAP_SYS_ADMIN"), (CAP_PERFMON, "CAP_PERFMON"), (CAP_IPC_LOCK, "CAP_IPC_LOCK")];
    let held: Vec<_> = held.iter().filter(|(capability, _)| facts.has(*capability)).map(|(_, name)| *name).collect();
    let seccomp = match own {
        Err(errno @ (Errno::EPERM | Errno::ENOSYS)) if facts.has_seccomp_filter => {
            Err(cause_and_fix(errno, Reach::OwnProcesses, &facts))
        }
        _ => Ok(if facts.has_seccomp_filter { "a filter is set" } else { "no filter" }.to_owned()),
    };
    vec![
        finding("your own programs", allowed(own.map(drop), Reach::OwnProcesses)),
        finding("time in the kernel", allowed(kernel, Reach::Kernel)),
        finding("kernel names", names),
        finding("the whole machine", allowed(machine, Reach::Machine)),
        finding("hardware counters", counters),
        finding("stacks of waits", waits),
        finding("locked memory", memory),
        finding("paranoid level", Ok(format!("kernel.perf_event_paranoid={level}"))),
        finding("capabilities", Ok(if held.is_empty() { "none".to_owned() } else { held.join(", ") })),
        finding("seccomp", seccomp),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice(errno: Errno, reach: Reach, paranoid: i64, capability: Option<u32>, has_seccomp_filter: bool) -> String {
        let capabilities = capability.map_or(0, |bit| 1 << bit);
        explain(errno, reach, &Facts { paranoid: Some(paranoid), capabilities, has_seccomp_filter, ..Facts::default() })
    }

    #[test]
    fn each_cause_gets_its_own_fix() {
        for level in [3, 4] {
            let text = advice(Errno::EACCES, Reach::OwnProcesses, level, Some(CAP_PERFMON), false);
            assert!(
                text.contains(&format!("is {level}")) && text.contains("paranoid=2") && !text.contains("setcap"),
                "{text}"
            );
        }
        assert!(
            advice(Errno::EACCES, Reach::Machine, 2, None, true).contains("paranoid=0`, or `sudo setcap cap_perfmon")
        );
        assert!(advice(Errno::EACCES, Reach::Kernel, 2, None, false).contains("paranoid=1"));
        assert!(advice(Errno::EACCES, Reach::Process(7), 2, None, false).contains("another user"));
        assert!(advice(Errno::EACCES, Reach::Machine, 2, Some(CAP_PERFMON), false).contains("security policy"));
        let filtered = advice(Errno::EPERM, Reach::OwnProcesses, 4, None, true);
        assert!(filtered.contains("seccomp") && !filtered.contains("sysctl"), "{filtered}");
    }
}
