//! Keeps the recorder alive through the signals that are meant for its command, so that it can
//! finish the file.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use super::proc;

const ENDING: [Signal; 4] = [
    Signal::SIGINT,
    Signal::SIGTERM,
    Signal::SIGHUP,
    Signal::SIGQUIT,
];

/// What the pending signals ask for, the strongest last.
#[derive(Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub(super) enum Asked {
    Nothing,
    /// The first Ctrl-C or Ctrl-\. The command has had it too, and may handle it and go on.
    ByKey,
    End,
}

pub struct Signals {
    descriptor: SignalFd,
    original_mask: SigSet,
    /// Those that we were started to ignore, as under `nohup`.
    ignored: u64,
    /// Tidies the terminal when the user suspends us.
    before_suspend: fn(),
    has_had_key: AtomicBool,
    was_asked_to_end: Arc<AtomicBool>,
}

impl Signals {
    /// Threads that start later inherit the mask, so this comes first.
    pub fn block(before_suspend: fn()) -> nix::Result<Self> {
        // With SIGXFSZ blocked, a file that hits its limit fails like a full disk.
        let others = [
            Signal::SIGCHLD,
            Signal::SIGUSR1,
            Signal::SIGUSR2,
            Signal::SIGTSTP,
            Signal::SIGXFSZ,
        ];
        let set: SigSet = ENDING.into_iter().chain(others).collect();
        let ignored = proc::Status::read("self")
            .and_then(|status| status.bits("SigIgn"))
            .unwrap_or(0);
        let original_mask = set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let descriptor =
            SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
        Ok(Self {
            descriptor,
            original_mask,
            ignored,
            before_suspend,
            has_had_key: AtomicBool::new(false),
            was_asked_to_end: Arc::default(),
        })
    }

    /// For a thread that waits for something else: says whether a signal has asked for the end,
    /// even if nobody has read that signal yet.
    pub fn interruption(&self) -> impl Fn() -> bool + Send + Sync + use<> {
        let (was_asked, ignored) = (self.was_asked_to_end.clone(), self.ignored);
        let bit = |signal: Signal| 1_u64 << (signal as i32 - 1);
        let ending = ENDING.map(bit).iter().sum::<u64>() & !ignored | bit(Signal::SIGINT);
        move || {
            let pending = proc::Status::read("self").and_then(|status| status.bits("ShdPnd"));
            was_asked.load(Relaxed) || pending.unwrap_or(0) & ending != 0
        }
    }

    pub(super) fn restore(&self) {
        let _ = self.original_mask.thread_set_mask();
    }

    /// Lets Ctrl-C end the recorder, once it has nothing left to lose.
    pub fn unblock(&self) {
        self.handle(None);
        let _ = ENDING
            .into_iter()
            .chain([Signal::SIGTSTP])
            .collect::<SigSet>()
            .thread_unblock();
    }

    pub(super) fn wait(&self) {
        let _ = poll(
            &mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)],
            PollTimeout::NONE,
        );
    }

    /// Deals with the pending signals. `child` is the pid of a command that hasn't been reaped.
    pub(super) fn handle(&self, child: Option<i32>) -> Asked {
        let mut asked = Asked::Nothing;
        while let Ok(Some(info)) = self.descriptor.read_signal() {
            let Ok(signal) = Signal::try_from(info.ssi_signo as i32) else {
                continue;
            };
            let is_ignored = self.ignored >> (info.ssi_signo - 1) & 1 == 1;
            // The terminal signals the whole foreground group, so the command has had this one. A
            // hang-up is the exception: if we lead the session, it comes to us alone.
            let leads_session = nix::unistd::getsid(None) == Ok(nix::unistd::getpid());
            let has_reached_command =
                info.ssi_code == libc::SI_KERNEL && !(signal == Signal::SIGHUP && leads_session);
            match (signal, child) {
                (Signal::SIGCHLD | Signal::SIGXFSZ, _) => continue,
                (_, Some(child))
                    if !has_reached_command
                        && signal != Signal::SIGTSTP
                        && info.ssi_pid as i32 != child =>
                {
                    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(child), signal);
                }
                _ => {}
            }
            if signal == Signal::SIGTSTP && !is_ignored {
                (self.before_suspend)();
                let _ = raise(Signal::SIGSTOP);
            }
            // A shell starts its background jobs with SIGINT ignored, and scripts still stop them
            // with `kill -INT`.
            let is_ending = ENDING.contains(&signal)
                && (!is_ignored || (signal == Signal::SIGINT && info.ssi_code != libc::SI_KERNEL));
            let is_key = has_reached_command && signal != Signal::SIGHUP && child.is_some();
            asked = asked.max(match is_ending {
                false => Asked::Nothing,
                true if is_key && !self.has_had_key.swap(true, Relaxed) => Asked::ByKey,
                true => Asked::End,
            });
        }
        self.was_asked_to_end.fetch_or(asked == Asked::End, Relaxed);
        asked
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
