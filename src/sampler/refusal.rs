//! Explains why the system refuses something, and what would unlock it.

use std::fs;

use nix::errno::Errno;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::proc;
use super::syscalls::GROUP_MISFIT;
use crate::machine;
use crate::text::os_text;

pub const CAP_IPC_LOCK: u32 = 14;
pub const CAP_SYS_PTRACE: u32 = 19;
pub const CAP_SYS_ADMIN: u32 = 21;
pub const CAP_PERFMON: u32 = 38;

/// The settings that decide what `perf_event_open` and `ptrace` allow.
#[derive(Clone, Debug, Default)]
pub struct Facts {
    /// `None` if the kernel has no perf events.
    pub paranoid: Option<i64>,
    /// Those that count: a user namespace's don't.
    capabilities: u64,
    pub has_seccomp_filter: bool,
    /// Linux has it since 5.8, and some older kernels of distributions too.
    knows_cap_perfmon: bool,
    /// Yama's setting, or 0.
    pub ptrace_scope: i64,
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
        let capabilities = proc::Status::read("self").and_then(|status| status.bits("CapEff"));
        Self {
            paranoid: machine::kernel_setting("perf_event_paranoid"),
            capabilities: capabilities.filter(|_| !is_in_user_namespace).unwrap_or(0),
            has_seccomp_filter: proc::status_field("self", "Seccomp")
                .is_some_and(|mode| mode != "0"),
            knows_cap_perfmon: machine::kernel_setting("cap_last_cap")
                .is_none_or(|last| last >= CAP_PERFMON.into()),
            ptrace_scope: machine::kernel_setting("yama/ptrace_scope").unwrap_or(0),
            memlock: getrlimit(Resource::RLIMIT_MEMLOCK)
                .ok()
                .map(|(soft, _)| soft)
                .filter(|&soft| soft != RLIM_INFINITY),
            lockable_each_cpu: machine::kernel_setting("perf_event_mlock_kb")
                .map_or(516, |kb| kb.max(0) as u64)
                << 10,
            executable: std::env::current_exe()
                .map_or("sampler".to_owned(), |path| os_text(path).to_string()),
        }
    }

    /// For a process that Yama has been found not to protect.
    pub fn without_yama(self) -> Self {
        Self {
            ptrace_scope: 0,
            ..self
        }
    }

    pub fn has(&self, capability: u32) -> bool {
        self.capabilities >> capability & 1 == 1
    }

    /// Debian's and Ubuntu's levels above 2 yield only to CAP_SYS_ADMIN on some of their kernels.
    pub fn is_privileged(&self) -> bool {
        self.has(CAP_SYS_ADMIN)
            || (self.has(CAP_PERFMON) && self.paranoid.is_some_and(|level| level <= 2))
    }

    /// How much memory all the rings together may have. `None` is unlimited.
    pub fn lockable(&self, cpus: u64) -> Option<u64> {
        let is_limited = !self.has(CAP_IPC_LOCK) && self.paranoid.is_some_and(|level| level >= 0);
        self.memlock
            .filter(|_| is_limited)
            .map(|memlock| memlock.saturating_add(cpus.saturating_mul(self.lockable_each_cpu)))
    }
}

#[derive(Clone)]
pub struct Refusal {
    pub cause: String,
    pub fix: String,
}

impl Refusal {
    pub fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            fix: fix.into(),
        }
    }

    /// An error's text, where `what` says what failed.
    pub fn after(&self, what: &str) -> String {
        format!("{what}: {}\nhint: {}", self.cause, self.fix)
    }
}

/// The cause of a refusal, and on a second line its fix.
pub fn explain(errno: Errno, reach: Reach, facts: &Facts) -> String {
    let what = match reach {
        Reach::OwnProcesses => "perf_event_open was refused".to_owned(),
        Reach::Kernel => "can't sample the kernel".to_owned(),
        Reach::Machine => "can't sample the whole machine".to_owned(),
        Reach::Process(pid) => format!("can't attach to process {pid}"),
    };
    diagnose(errno, reach, facts).after(&what)
}

pub fn of_cgroup(path: &std::path::Path, cause: impl std::fmt::Display) -> anyhow::Error {
    anyhow::anyhow!(
        "can't open the cgroup {}: {cause}\nhint: name a folder of the cgroup2 mount, as in \
         /sys/fs/cgroup/system.slice",
        os_text(path)
    )
}

/// Why `perf_event_open` failed.
pub fn diagnose(errno: Errno, reach: Reach, facts: &Facts) -> Refusal {
    let highest_level = match reach {
        Reach::OwnProcesses | Reach::Process(_) => 2,
        Reach::Kernel => 1,
        Reach::Machine => 0,
    };
    let capability = if facts.knows_cap_perfmon {
        "PERFMON"
    } else {
        "SYS_ADMIN"
    };
    let seccomp = Refusal::new(
        "a seccomp filter blocks the system call",
        format!(
            "in Docker, add `--cap-add {capability}` or `--security-opt seccomp=unconfined`; \
             under systemd, allow it in SystemCallFilter"
        ),
    );
    match (errno, facts.paranoid) {
        // The kernel's own checks answer EACCES. A filter usually answers one of these.
        (Errno::EPERM | Errno::ENOSYS, Some(_)) if facts.has_seccomp_filter => seccomp,
        (Errno::ENOSYS, _) => Refusal::new(
            "this kernel has no perf events",
            "use a kernel built with CONFIG_PERF_EVENTS, outside any sandbox that emulates one",
        ),
        (Errno::EACCES | Errno::EPERM, Some(level))
            if level > highest_level && !facts.is_privileged() =>
        {
            let sysctl = format!("sudo sysctl kernel.perf_event_paranoid={highest_level}");
            let other = if level > 2 || !facts.knows_cap_perfmon {
                "run sampler under sudo".to_owned()
            } else {
                format!("`sudo setcap cap_perfmon+ep {}`", facts.executable)
            };
            Refusal::new(
                format!(
                    "kernel.perf_event_paranoid is {level}, and this needs {highest_level} or less"
                ),
                format!("`{sysctl}`, or {other}"),
            )
        }
        (Errno::EACCES | Errno::EPERM, _)
            if matches!(reach, Reach::Process(_)) && !facts.is_privileged() =>
        {
            Refusal::new(
                "it belongs to another user, or has changed its privileges",
                "run sampler under sudo",
            )
        }
        (Errno::EACCES | Errno::EPERM, _) if facts.has_seccomp_filter => seccomp,
        (Errno::EACCES | Errno::EPERM, _) => Refusal::new(
            "a security policy forbids it",
            "look for SELinux, AppArmor or lockdown denials in `sudo dmesg`",
        ),
        (Errno::EMFILE | Errno::ENFILE, _) => Refusal::new(
            "each thread needs descriptors for each CPU, and they ran out",
            "raise the hard limit with `sudo prlimit --nofile=1048576 --pid $$`, or use --all",
        ),
        (GROUP_MISFIT, _) => Refusal::new(
            "the events of a group don't fit on this CPU's counters together",
            "make the group smaller, or leave out its braces",
        ),
        (Errno::EINVAL | Errno::E2BIG, _) => {
            Refusal::new("the kernel rejects our settings", "use Linux 5.4 or later")
        }
        (other, _) => Refusal::new(
            other.desc(),
            "`sampler doctor` says what can be recorded here",
        ),
    }
}

/// Why another process's thread can't be stopped and read, as the timer engine needs.
pub fn diagnose_tracing(pid: i32, is_our_child: bool, facts: &Facts) -> Refusal {
    let is_capable = facts.has(CAP_SYS_PTRACE);
    let owner = |pid: &str| proc::status_field(pid, "Uid");
    let tracer = proc::status_field(pid, "TracerPid").filter(|tracer| tracer != "0");
    let sysctl = |level| {
        format!("`sudo sysctl kernel.yama.ptrace_scope={level}`, or run sampler under sudo")
    };
    match (tracer, facts.ptrace_scope) {
        (Some(tracer), _) => Refusal::new(
            format!("process {tracer} is tracing it already"),
            "detach that debugger",
        ),
        (_, 3..) => Refusal::new(
            "kernel.yama.ptrace_scope=3 forbids all tracing",
            "reboot with a lower setting",
        ),
        _ if !is_capable && owner(&pid.to_string()) != owner("self") => Refusal::new(
            "it belongs to another user, or has changed its privileges",
            "run sampler under sudo",
        ),
        (_, 2) if !is_capable => Refusal::new(
            "kernel.yama.ptrace_scope=2 keeps tracing for root",
            sysctl(u8::from(is_our_child)),
        ),
        (_, 1) if !is_capable && !is_our_child => Refusal::new(
            "kernel.yama.ptrace_scope=1 forbids tracing a process that sampler didn't start",
            format!(
                "start it with `sampler record -- COMMAND`; or {}",
                sysctl(0)
            ),
        ),
        _ if is_our_child => Refusal::new(
            "a seccomp filter or a security policy forbids ptrace",
            "in Docker, add `--cap-add SYS_PTRACE`; under systemd, allow @debug in \
             SystemCallFilter",
        ),
        _ => Refusal::new(
            "it has made itself unreadable, or a seccomp filter or a security policy forbids \
             ptrace",
            "start it with `sampler record -- COMMAND`, or run sampler under sudo; in Docker, add \
             `--cap-add SYS_PTRACE`",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn advice(
        errno: Errno,
        reach: Reach,
        paranoid: i64,
        capability: Option<u32>,
        has_seccomp_filter: bool,
    ) -> String {
        let capabilities = capability.map_or(0, |bit| 1 << bit);
        let facts = Facts {
            paranoid: Some(paranoid),
            capabilities,
            has_seccomp_filter,
            knows_cap_perfmon: true,
            ..Facts::default()
        };
        explain(errno, reach, &facts)
    }

    #[test]
    fn a_kernel_without_cap_perfmon_is_not_told_of_it() {
        let facts = Facts {
            paranoid: Some(2),
            has_seccomp_filter: true,
            ..Facts::default()
        };
        for (errno, fix) in [
            (Errno::EACCES, "under sudo"),
            (Errno::EPERM, "--cap-add SYS_ADMIN"),
        ] {
            let text = explain(errno, Reach::Machine, &facts);
            assert!(
                text.contains(fix) && !text.to_lowercase().contains("perfmon"),
                "{text}"
            );
        }
    }

    #[test]
    fn yama_is_only_blamed_where_it_applies() {
        let fix = |ptrace_scope, is_our_child| {
            let refusal = diagnose_tracing(
                std::process::id() as i32,
                is_our_child,
                &Facts {
                    ptrace_scope,
                    ..Facts::default()
                },
            );
            refusal.after("")
        };
        assert!(
            fix(1, false).contains("sampler record -- COMMAND")
                && fix(1, false).contains("ptrace_scope=0")
        );
        assert!(fix(2, true).contains("ptrace_scope=1`") && fix(3, true).contains("reboot"));
        assert!(!fix(1, true).contains("yama") && !fix(0, false).contains("yama"));
    }

    #[test]
    fn each_cause_gets_its_own_fix() {
        for level in [3, 4] {
            let text = advice(
                Errno::EACCES,
                Reach::OwnProcesses,
                level,
                Some(CAP_PERFMON),
                false,
            );
            assert!(
                text.contains(&format!("is {level}"))
                    && text.contains("paranoid=2")
                    && !text.contains("setcap"),
                "{text}"
            );
        }
        assert!(
            advice(Errno::EACCES, Reach::Machine, 2, None, true)
                .contains("paranoid=0`, or `sudo setcap cap_perfmon")
        );
        assert!(advice(Errno::EACCES, Reach::Kernel, 2, None, false).contains("paranoid=1"));
        assert!(advice(Errno::EACCES, Reach::Process(7), 2, None, false).contains("another user"));
        assert!(
            advice(Errno::EACCES, Reach::Machine, 2, Some(CAP_PERFMON), false)
                .contains("security policy")
        );
        let filtered = advice(Errno::EPERM, Reach::OwnProcesses, 4, None, true);
        assert!(
            filtered.contains("seccomp") && !filtered.contains("sysctl"),
            "{filtered}"
        );
    }
}
