//! Traces a thread through one exec, plants the bootstrap in its new program, and lets go.
//!
//! No register is ever changed, and no stop is taken from the kernel's queue. So if the recorder
//! dies at any point, the thread simply runs on, and a signal that had stopped it is still
//! delivered.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::libc;
use nix::sys::ptrace::{self, Options};
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::confinement::UNKNOWN_FILTER;
use super::{CallUpdate, Shared, locked};
use crate::address::RuntimeAddress;
use crate::cursor::Cursor;
use crate::elf::Image;
use crate::instrument::{self, routines};
use crate::records::Map;
use crate::sampler::{proc, seccomp};
use crate::text::{Text, os_text};
use crate::untrusted::under;

/// How many stops a signal's handler may take before the exec.
const HANDLER_STOPS: u32 = 200;

/// When to give up, if no exec succeeds.
#[derive(PartialEq)]
pub enum Until {
    FirstExec,
    /// For our own child, which tries each folder of `PATH`.
    Exit,
}

/// It belongs to the thread that seized it, and is let go when that ends.
pub struct Tracee(Pid);

impl Tracee {
    pub fn seize(tid: i32) -> nix::Result<Self> {
        let tid = Pid::from_raw(tid);
        let seize = || {
            ptrace::seize(
                tid,
                Options::PTRACE_O_TRACEEXEC | Options::PTRACE_O_TRACESYSGOOD,
            )
        };
        // The timer engine may have the thread for a sample.
        let is_ours = |tracer: String| Path::new(&format!("/proc/self/task/{tracer}")).exists();
        while seize().is_err() {
            if !proc::status_field(tid, "TracerPid").is_some_and(is_ours) {
                seize()?;
                break;
            }
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
        ptrace::interrupt(tid)?;
        next_stop()?;
        Ok(Self(tid))
    }

    /// `filters` is how many seccomp filters of the thread are known to be harmless.
    pub fn follow(self, until: Until, filters: u64, shared: &Shared) {
        let (mut tid, mut stops_in_exec, mut signal, mut patience) = (self.0, 0, None, 0_u32);
        let refuse = |program: Text, reason: &dyn std::fmt::Display| {
            (shared.deliver)(CallUpdate::Problem(format!(
                "{} is sampled, but its calls aren't counted: {reason}",
                program.base_name()
            )));
        };
        let lose_track = |tid: Pid| {
            let name = proc::status_field(tid, "Name").filter(|_| proc::is_alive(tid.as_raw()));
            let text = |name| {
                format!("the program that {name} starts isn't counted: a signal came between them")
            };
            name.into_iter()
                .for_each(|name| (shared.deliver)(CallUpdate::Problem(text(name))));
        };
        // Both the start and the end of each system call are a stop.
        while ptrace::syscall(tid, signal.take()).is_ok() {
            match next_stop() {
                Ok(WaitStatus::PtraceSyscall(_)) => {
                    match proc::system_call(tid.as_raw()).map(|call| (call.number, call.arguments))
                    {
                        Some((number @ (libc::SYS_execve | libc::SYS_execveat), arguments)) => {
                            stops_in_exec += 1;
                            if let Some(path) = program_path(tid, number, arguments)
                                .filter(|path| proc::gains_privilege(path))
                            {
                                refuse(os_text(path), &"tracing would take away its privileges");
                                break;
                            }
                            if stops_in_exec == 2 && until == Until::FirstExec {
                                break;
                            }
                        }
                        Some((libc::SYS_exit_group, _)) => break,
                        // At the end of a handler's `rt_sigreturn`, the thread is in no call.
                        None if patience > 0 => {}
                        None => break,
                        // Before a hooked exec come only the agent's last calls.
                        Some((libc::SYS_read | libc::SYS_close | libc::SYS_rt_sigprocmask, _)) => {}
                        Some(_) if until == Until::Exit => {}
                        Some(_) if patience > 1 => patience -= 1,
                        Some(_) => {
                            (patience == 1).then(|| lose_track(tid));
                            break;
                        }
                    }
                }
                // The thread has taken over its process's number.
                Ok(WaitStatus::PtraceEvent(pid, _, libc::PTRACE_EVENT_EXEC)) => {
                    tid = pid;
                    if let Err(error) = plant(pid, filters, shared) {
                        refuse(
                            fs::read_link(format!("/proc/{pid}/exe"))
                                .map(os_text)
                                .unwrap_or_default(),
                            &error,
                        );
                    }
                    break;
                }
                // The agent held it back while it talked to us, so this is common.
                Ok(WaitStatus::PtraceEvent(_, pending, 0)) => {
                    (signal, patience) = (Some(pending), HANDLER_STOPS)
                }
                Ok(WaitStatus::PtraceEvent(..)) => {
                    lose_track(tid);
                    break;
                }
                Ok(_) => return,
                Err(_) => return lose_track(tid),
            }
        }
        let _ = ptrace::detach(tid, None);
    }
}

fn next_stop() -> nix::Result<WaitStatus> {
    waitid(
        Id::All,
        WaitPidFlag::WEXITED
            | WaitPidFlag::WSTOPPED
            | WaitPidFlag::WNOWAIT
            | WaitPidFlag::__WALL
            | WaitPidFlag::__WNOTHREAD,
    )
}

fn program_path(tid: Pid, number: libc::c_long, [first, second, ..]: [u64; 6]) -> Option<PathBuf> {
    let (folder, name) = if number == libc::SYS_execve {
        (libc::AT_FDCWD, first)
    } else {
        (first as i32, second)
    };
    let mut buffer = Vec::new();
    let name = Text::from(
        Cursor(proc::read_memory(tid.as_raw(), RuntimeAddress(name), 4096, &mut buffer).ok()?)
            .c_string(),
    );
    let start = match folder {
        _ if name.as_path().is_absolute() => format!("/proc/{tid}/root"),
        libc::AT_FDCWD => format!("/proc/{tid}/cwd"),
        descriptor => format!("/proc/{tid}/fd/{descriptor}"),
    };
    Some(if name.bytes().is_empty() {
        start.into()
    } else {
        under(Path::new(&start), name.as_path())
    })
}

fn plant(pid: Pid, filters: u64, shared: &Shared) -> Result<()> {
    if seccomp::filters_of(pid) > filters {
        bail!(UNKNOWN_FILTER);
    }
    let image = Image::open(Path::new(&format!("/proc/{pid}/exe"))).map_err(anyhow::Error::msg)?;
    if let Some(reason) = instrument::refusal(&image) {
        bail!(reason);
    }
    let asks_for_shadow =
        |tunables: &Text| tunables.bytes().windows(6).any(|word| word == b"=SHSTK");
    if proc::environment_values(pid.as_raw(), "GLIBC_TUNABLES")
        .iter()
        .any(asks_for_shadow)
    {
        bail!("it runs with a shadow stack");
    }
    let proc::SystemCall { sp, pc: entry, .. } =
        proc::system_call(pid.as_raw()).context("its registers can't be read")?;
    let (start, bootstrap) = (
        entry.wrapping_sub(routines::BOOTSTRAP_LEAD),
        routines::bootstrap(),
    );
    let holds_it = |map: &Map| {
        map.start.0 <= start && start + bootstrap.len() as u64 <= map.start.0 + map.length
    };
    if !proc::mappings(pid.as_raw()).code.iter().any(holds_it) {
        bail!("there is no room at its entry point");
    }
    let memory = File::options()
        .write(true)
        .open(format!("/proc/{pid}/mem"))?;
    memory.write_all_at(&shared.agent, sp.wrapping_sub(routines::SCRATCH))?;
    memory
        .write_all_at(bootstrap, start)
        .context("the system doesn't let its code be changed")?;
    locked(&shared.expected).insert(pid.as_raw());
    Ok(())
}
