//! Tells the signals that would have interrupted a thread anyway from those that only reach it
//! while it is traced. An ignored signal is normally dropped as it is sent.

use nix::libc::{self, c_int};

use crate::sampler::proc::Status;

const IGNORED_BY_DEFAULT: [c_int; 4] = [libc::SIGCHLD, libc::SIGURG, libc::SIGWINCH, libc::SIGCONT];

/// Those that a stopped thread is about to get.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PendingSignals {
    None,
    Ignored,
    Real,
}

fn bit(signal: c_int) -> u64 {
    1_u64.checked_shl((signal - 1) as u32).unwrap_or(0)
}

impl PendingSignals {
    /// `stopped_by` is a signal that has left the queue already, or 0.
    pub fn for_thread(tid: i32, stopped_by: c_int) -> Self {
        let Some(status) = Status::read(tid) else {
            return Self::Real;
        };
        let set = |name| status.bits(name).unwrap_or(0);
        let pending_signals = (set("SigPnd") | set("ShdPnd")) & !set("SigBlk") | bit(stopped_by);
        let ignored =
            set("SigIgn") | IGNORED_BY_DEFAULT.map(bit).iter().sum::<u64>() & !set("SigCgt");
        match pending_signals {
            0 => Self::None,
            _ if pending_signals & !ignored == 0 => Self::Ignored,
            _ => Self::Real,
        }
    }
}
