//! Starts a command as it would have started alone, holding it back until its events are open.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsString, c_char};
use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::libc;
use nix::sys::signal::{SigHandler, Signal, kill, signal};
use nix::unistd::{self, ForkResult, Pid, Uid, User};
use sampler_markers::layout::TIMER_SLACK;

use super::{Signals, proc};
use crate::text::{Text, os_text};

/// How long `--kill` waits for SIGTERM to work.
const GRACE: Duration = Duration::from_secs(2);

/// Before `main`, Rust ignores SIGPIPE and opens `/dev/null` on any closed standard descriptor. The
/// command must get neither change, so this notes how things were: bits 0 to 2 for the closed
/// descriptors, and bit 3 for the signal.
static INHERITED: AtomicU8 = AtomicU8::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_INHERITED: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: both calls only ask, and `action` is a whole structure for the answer.
        let (closed, action) = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(libc::SIGPIPE, std::ptr::null(), &mut action);
            (
                (0..3)
                    .map(|fd| u8::from(libc::fcntl(fd, libc::F_GETFD) < 0) << fd)
                    .sum::<u8>(),
                action,
            )
        };
        INHERITED.store(
            closed | u8::from(action.sa_sigaction == libc::SIG_IGN) << 3,
            Ordering::Relaxed,
        );
    }
    note
};

pub struct Command {
    pub arguments: Vec<OsString>,
    /// Variables to set.
    pub environment: Vec<(OsString, OsString)>,
    /// A name or a uid.
    pub user: Option<String>,
    /// Whether its markers should wait for a recorder.
    pub is_recorded: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("can't find the command {0}\nhint: {1}")]
    NotFound(Text, String),
    #[error("can't run {0}: {1}\nhint: {2}")]
    CannotRun(Text, &'static str, String),
}

pub struct Child {
    pid: Pid,
    program: Text,
    /// A 1 here lets the child exec. Anything else, or the pipe's end, makes it leave.
    gate: Option<File>,
    /// Closes when the exec works, and carries errno when it doesn't.
    report: File,
    status: Option<u8>,
}

fn find_user(name: &str) -> Result<(User, Vec<unistd::Gid>)> {
    let by_number = || User::from_uid(Uid::from_raw(name.parse().ok()?)).ok()?;
    let user = User::from_name(name).ok().flatten().or_else(by_number);
    let user = user.with_context(|| {
        format!(
            "there is no user {}\nhint: give --user a name or uid from `getent passwd`",
            Text::from(name)
        )
    })?;
    if !unistd::geteuid().is_root() && user.uid != unistd::geteuid() {
        return Err(anyhow!(
            "only root can run a command as {}\nhint: run sampler under sudo",
            user.name
        ));
    }
    let groups = unistd::getgrouplist(&CString::new(user.name.as_str())?, user.gid)?;
    Ok((user, groups))
}

/// Strings as `exec` takes them. nix's wrapper makes this array itself, on the heap, which a fork
/// must not use.
struct ExecArray {
    /// Into `strings`, and then null.
    pointers: Vec<*const c_char>,
    strings: Vec<CString>,
}

impl ExecArray {
    fn new(strings: impl Iterator<Item = Vec<u8>>) -> Result<Self> {
        let strings = strings.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let pointers = strings
            .iter()
            .map(|string| string.as_ptr())
            .chain([std::ptr::null()])
            .collect();
        Ok(Self { pointers, strings })
    }
}

impl Child {
    /// Forks a child that waits for `release`. Other threads may be running.
    pub fn hold(command: &Command, signals: &Signals) -> Result<Self> {
        /// A child forked in between would keep another's end of `report` open, and stall that
        /// one's `release`.
        static FORKING: Mutex<()> = Mutex::new(());
        let user = command
            .user
            .as_deref()
            .map(find_user)
            .transpose()?
            .filter(|_| unistd::geteuid().is_root());
        let mut changes = command.environment.clone();
        if let Some((user, _)) = &user {
            let values = [
                ("HOME", user.dir.as_os_str()),
                ("USER", user.name.as_ref()),
                ("LOGNAME", user.name.as_ref()),
            ];
            changes.extend(values.map(|(name, value)| (name.into(), value.to_owned())));
        }
        let kept = std::env::vars_os()
            .filter(|(name, _)| changes.iter().all(|(changed, _)| changed != name));
        let variables = kept.chain(changes.iter().cloned());
        let environment = ExecArray::new(
            variables.map(|(name, value)| [name.into_vec(), value.into_vec()].join(&b'=')),
        )?;
        let arguments =
            ExecArray::new(command.arguments.iter().map(|word| word.clone().into_vec()))?;
        let program = arguments
            .strings
            .first()
            .context("there is no command to run")?;
        let _forking = FORKING.lock().unwrap_or_else(PoisonError::into_inner);
        let pipe = || {
            unistd::pipe2(OFlag::O_CLOEXEC)
                .map(|(read, write)| (File::from(read), File::from(write)))
        };
        let ((mut gate_exit, gate), (report, mut report_entry)) = (pipe()?, pipe()?);
        // SAFETY: the child only makes system calls, on what was prepared above. It takes no lock,
        // doesn't use the heap, and never returns.
        match unsafe { unistd::fork() }.context("can't start a process")? {
            ForkResult::Parent { child } => {
                // SAFETY: this installs no handler. An ignored SIGCHLD, if we inherited one, would
                // discard the status.
                unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
                Ok(Self {
                    pid: child,
                    program: os_text(&command.arguments[0]),
                    gate: Some(gate),
                    report,
                    status: None,
                })
            }
            ForkResult::Child => {
                drop(gate);
                let mut verdict = [0];
                if gate_exit.read_exact(&mut verdict).is_ok() && verdict == [1] {
                    if command.is_recorded {
                        expect_recorder();
                    }
                    let Err(errno) =
                        become_command(program, &arguments, &environment, user.as_ref(), signals);
                    let _ = report_entry.write_all(&(errno as i32).to_ne_bytes());
                }
                // SAFETY: leaves without running the destructors of the parent's state.
                unsafe { libc::_exit(125) }
            }
        }
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw()
    }

    /// Lets the command start, and returns once it has.
    pub fn release(&mut self) -> Result<(), LaunchError> {
        let _ = self.gate.take().map(|mut gate| gate.write_all(&[1]));
        let mut errno = [0; 4];
        if self.report.read_exact(&mut errno).is_err() {
            return Ok(());
        }
        self.reap(0);
        let (program, errno) = (
            self.program.clone(),
            Errno::from_raw(i32::from_ne_bytes(errno)),
        );
        let (is_path, exists) = (program.bytes().contains(&b'/'), program.as_path().exists());
        Err(match errno {
            Errno::ENOENT if is_path && exists => LaunchError::NotFound(
                program,
                "the file is there, but the interpreter or loader that it names is not".to_owned(),
            ),
            Errno::ENOENT if exists => LaunchError::NotFound(
                program.clone(),
                format!("for the one in this folder, write ./{program}"),
            ),
            Errno::ENOENT | Errno::ENOTDIR => {
                LaunchError::NotFound(program, "check the spelling, and PATH".to_owned())
            }
            _ if program.as_path().is_dir() => LaunchError::CannotRun(
                program,
                "it is a folder",
                "name the program inside it".to_owned(),
            ),
            Errno::EACCES => LaunchError::CannotRun(
                program.clone(),
                errno.desc(),
                format!("`chmod +x {program}`, if it is a program"),
            ),
            _ => LaunchError::CannotRun(
                program,
                errno.desc(),
                "check that it runs without sampler".to_owned(),
            ),
        })
    }

    /// The command's status as a shell gives it, once it has ended.
    pub fn poll(&mut self) -> Option<u8> {
        self.reap(libc::WNOHANG)
    }

    /// nix's `waitpid` fails when a real-time signal killed the child.
    fn reap(&mut self, flags: i32) -> Option<u8> {
        // While another of our threads traces the child, its stops are reported here too, and must
        // be left for that one.
        while self.status.is_none() && !self.has_ended(flags) {
            if flags == libc::WNOHANG {
                return None;
            }
            std::thread::yield_now();
        }
        let mut status = 0;
        // SAFETY: the call writes one `int` through the pointer.
        if self.status.is_none() && unsafe { libc::waitpid(self.pid(), &mut status, flags) } > 0 {
            self.status = Some(if libc::WIFSIGNALED(status) {
                128 + libc::WTERMSIG(status)
            } else {
                libc::WEXITSTATUS(status)
            } as u8);
        }
        self.status
    }

    fn has_ended(&self, flags: i32) -> bool {
        // SAFETY: the call fills in one `siginfo_t`, for which zeros are a valid value.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let is_gone = libc::waitid(
                libc::P_PID,
                self.pid() as u32,
                &mut info,
                libc::WEXITED | libc::WNOWAIT | flags,
            ) < 0;
            is_gone
                || matches!(
                    info.si_code,
                    libc::CLD_EXITED | libc::CLD_KILLED | libc::CLD_DUMPED
                )
        }
    }

    /// Waits for the command to end, passing on the signals that are meant for it.
    pub fn wait(&mut self, signals: &Signals) -> u8 {
        loop {
            if let Some(status) = self.poll() {
                return status;
            }
            signals.wait();
            signals.handle(Some(self.pid()));
        }
    }

    /// Ends the command and its descendants: politely, and then not. `known` has those that `/proc`
    /// may no longer list as such.
    pub fn terminate(&mut self, known: &[i32]) {
        let mut roots = known.to_vec();
        roots.retain(|&pid| pid != self.pid() && proc::is_alive(pid));
        roots.extend(self.poll().is_none().then_some(self.pid()));
        let mut family = proc::family(&roots);
        let send = |family: &[i32], signal| {
            family
                .iter()
                .for_each(|&pid| _ = kill(Pid::from_raw(pid), signal))
        };
        send(&family, Signal::SIGTERM);
        let start = Instant::now();
        while !family.is_empty() && start.elapsed() < GRACE {
            std::thread::sleep(Duration::from_millis(5));
            family.retain(|&pid| proc::is_alive(pid));
        }
        send(&family, Signal::SIGKILL);
        self.reap(0);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(mut gate) = self.gate.take() {
            let _ = gate.write_all(&[0]);
            self.reap(0);
        }
    }
}

/// Tells the markers so, by a timer slack that differs from the default by a nanosecond.
fn expect_recorder() {
    if nix::sys::prctl::get_timerslack().is_ok_and(|slack| slack as u64 == TIMER_SLACK - 1) {
        let _ = nix::sys::prctl::set_timerslack(TIMER_SLACK);
    }
}

/// Runs between the fork and the exec, so it must be async-signal-safe.
fn become_command(
    program: &CStr,
    arguments: &ExecArray,
    environment: &ExecArray,
    user: Option<&(User, Vec<unistd::Gid>)>,
    signals: &Signals,
) -> Result<std::convert::Infallible, Errno> {
    if let Some((user, groups)) = user {
        unistd::setgroups(groups)?;
        unistd::setgid(user.gid)?;
        unistd::setuid(user.uid)?;
    }
    let inherited = INHERITED.load(Ordering::Relaxed);
    // SAFETY: this installs no handler, and nothing in this process uses the standard descriptors
    // again.
    unsafe {
        signal(
            Signal::SIGPIPE,
            if inherited >> 3 == 1 {
                SigHandler::SigIgn
            } else {
                SigHandler::SigDfl
            },
        )?;
        (0..3)
            .filter(|fd| inherited >> fd & 1 == 1)
            .for_each(|fd| _ = libc::close(fd));
    }
    signals.restore();
    // SAFETY: both arrays hold live C strings and end with null. glibc and musl search `PATH` on
    // the stack.
    unsafe {
        libc::execvpe(
            program.as_ptr(),
            arguments.pointers.as_ptr(),
            environment.pointers.as_ptr(),
        )
    };
    Err(Errno::last())
}
