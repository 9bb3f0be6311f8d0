//! Tries each thing that a recording can need, for `sampler doctor` and `sampler events`.

use nix::errno::Errno;

use super::event::{Catalog, EventSpec};
use super::perf::{self, Chooser, LARGEST_STACK, Unusable};
use super::refusal::{
    self, CAP_IPC_LOCK, CAP_PERFMON, CAP_SYS_ADMIN, CAP_SYS_PTRACE, Facts, Reach, Refusal,
};
use super::{cpus, timer};
use crate::symbolize;
use crate::units::show_size;

/// Says which events this user can sample here.
pub enum Support {
    Perf(Chooser),
    Timer,
    Nothing,
}

impl Support {
    pub fn find() -> Self {
        match Chooser::for_own_tasks() {
            Ok(chooser) => Self::Perf(chooser),
            Err(_) if timer::try_launch().is_ok() => Self::Timer,
            Err(_) => Self::Nothing,
        }
    }

    pub fn has(&self, event: &EventSpec) -> bool {
        match self {
            Self::Perf(chooser) => chooser.check(event).is_ok(),
            Self::Timer => timer::has_event(event),
            Self::Nothing => false,
        }
    }

    /// For one that tracefs lists.
    pub fn has_tracepoint(&self, name: &str) -> bool {
        matches!(self, Self::Perf(chooser) if chooser.samples_kernel() || name.starts_with("syscalls:"))
    }
}

/// One line of `sampler doctor`.
pub struct Finding {
    pub check: &'static str,
    pub detail: String,
    /// `None` when all is well.
    pub fix: Option<String>,
}

type Outcome = Result<String, Refusal>;

pub fn examine() -> Vec<Finding> {
    let (facts, chooser) = (Facts::gather(), Chooser::for_own_tasks());
    let chooser = chooser.as_ref().map_err(|&errno| errno);
    let level = facts
        .paranoid
        .map_or("unknown".to_owned(), |level| level.to_string());
    let allowed = |outcome: Result<(), Errno>, reach| match outcome {
        Ok(()) if facts.is_privileged() => Ok("allowed by this user's capabilities".to_owned()),
        Ok(()) => Ok(format!("allowed at kernel.perf_event_paranoid={level}")),
        Err(errno) => Err(refusal::diagnose(errno, reach, &facts)),
    };
    let perf_events = allowed(chooser.map(drop), Reach::OwnProcesses);
    let own = perf_events
        .clone()
        .or_else(|refusal| match timer::try_launch() {
            Ok(()) => Ok("allowed, with a timer in place of perf events".to_owned()),
            Err(_) => Err(refusal),
        });
    let kernel =
        chooser.and_then(|chooser| chooser.samples_kernel().then_some(()).ok_or(Errno::EACCES));
    let seccomp = match chooser {
        Err(Errno::EPERM | Errno::ENOSYS) if facts.has_seccomp_filter => perf_events.clone(),
        _ => Ok(if facts.has_seccomp_filter {
            "a filter is set"
        } else {
            "no filter"
        }
        .to_owned()),
    };
    let outcomes = [
        ("your own programs", own),
        ("perf events", perf_events.clone()),
        ("time in the kernel", allowed(kernel, Reach::Kernel)),
        ("kernel names", kernel_names()),
        (
            "the whole machine",
            allowed(perf::machine_allowed(), Reach::Machine),
        ),
        ("hardware counters", chooser.map_or(perf_events, counters)),
        ("stacks of waits", waits(&facts)),
        ("locked memory", locked_memory(&facts)),
        (
            "paranoid level",
            Ok(format!("kernel.perf_event_paranoid={level}")),
        ),
        ("capabilities", Ok(capabilities(&facts))),
        ("seccomp", seccomp),
    ];
    let finding = |(check, outcome): (_, Outcome)| match outcome {
        Ok(detail) => Finding {
            check,
            detail,
            fix: None,
        },
        Err(Refusal { cause, fix }) => Finding {
            check,
            detail: cause,
            fix: Some(fix),
        },
    };
    outcomes.map(finding).into()
}

fn counters(chooser: &Chooser) -> Outcome {
    let lack = match EventSpec::named("cycles", &Catalog::of_this_machine())
        .map(|cycles| chooser.check(&cycles))
    {
        Some(Ok(())) => {
            return Ok("cycles can be sampled; `sampler events` lists the rest".to_owned());
        }
        Some(Err(Unusable::Silent)) => "they open but never fire",
        _ => "none",
    };
    Err(Refusal::new(
        format!("{lack}, so cpu-clock is sampled instead"),
        "use bare metal, or a virtual machine that exposes the PMU (QEMU: `-cpu host`)",
    ))
}

fn kernel_names() -> Outcome {
    if symbolize::kernel_names_are_visible() {
        return Ok("/proc/kallsyms is readable".to_owned());
    }
    Err(Refusal::new(
        "/proc/kallsyms hides its addresses",
        "`sudo sysctl kernel.kptr_restrict=0 kernel.perf_event_paranoid=1`",
    ))
}

fn locked_memory(facts: &Facts) -> Outcome {
    let cpus = cpus::online().map_or(1, |cpus| cpus.len());
    let Some(each) = facts
        .lockable(cpus as u64)
        .map(|total| show_size(total / cpus as u64))
    else {
        return Ok("unlimited".to_owned());
    };
    match perf::default_stack_copy(cpus) {
        LARGEST_STACK => Ok(format!("{each} for each CPU")),
        copied => Err(Refusal::new(
            format!(
                "{each} for each CPU, so only {} of each stack is copied",
                show_size(copied)
            ),
            "`sudo sysctl kernel.perf_event_mlock_kb=8192`",
        )),
    }
}

fn waits(facts: &Facts) -> Outcome {
    match (facts.ptrace_scope, facts.has(CAP_SYS_PTRACE)) {
        (..=0, _) | (1 | 2, true) => Ok("--wall can read them, on launch and on attach".to_owned()),
        (3.., _) => Err(Refusal::new(
            "kernel.yama.ptrace_scope=3 forbids reading them",
            "reboot with a lower setting",
        )),
        (scope, _) => Err(Refusal::new(
            format!(
                "kernel.yama.ptrace_scope={scope} forbids reading them{}",
                if scope == 1 { " on attach" } else { "" }
            ),
            "`sudo sysctl kernel.yama.ptrace_scope=0`, or run sampler under sudo",
        )),
    }
}

fn capabilities(facts: &Facts) -> String {
    let known = [
        (CAP_SYS_ADMIN, "CAP_SYS_ADMIN"),
        (CAP_PERFMON, "CAP_PERFMON"),
        (CAP_IPC_LOCK, "CAP_IPC_LOCK"),
    ];
    let held: Vec<_> = known
        .iter()
        .filter(|(capability, _)| facts.has(*capability))
        .map(|(_, name)| *name)
        .collect();
    if held.is_empty() {
        "none".to_owned()
    } else {
        held.join(", ")
    }
}
