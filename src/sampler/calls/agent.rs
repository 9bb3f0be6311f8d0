//! Our side of a conversation with the agent. It makes one system call at a time, so hanging up is
//! always safe.

use std::fs::File;
use std::io::{IoSlice, Read};
use std::os::fd::{AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{ControlMessage, MsgFlags, getsockopt, sendmsg, setsockopt, sockopt};
use nix::sys::time::TimeVal;

use crate::address::RuntimeAddress;
use crate::cursor::Cursor;
use crate::instrument::routines::{MESSAGE_SIZE, Reason};
use crate::sampler::proc;

/// Where a request's data starts.
const DATA: usize = 56;

pub struct Agent {
    connection: File,
    pub pid: i32,
    pub tid: i32,
    /// Where its code starts.
    pub address: u64,
    /// The system call that a hook is holding up, and its first arguments.
    pub hooked_call: libc::c_long,
    pub hooked_arguments: [u64; 3],
    /// Its descriptor of the connection, and where it keeps the message.
    socket: u64,
    buffer: u64,
    message: [u8; MESSAGE_SIZE],
}

impl Agent {
    pub fn greet(connection: OwnedFd) -> nix::Result<(Self, Reason)> {
        let pid = getsockopt(&connection, sockopt::PeerCredentials)?.pid();
        let mut agent = Self {
            connection: connection.into(),
            pid,
            tid: pid,
            address: 0,
            hooked_call: 0,
            hooked_arguments: [0; _],
            socket: 0,
            buffer: 0,
            message: [0; _],
        };
        // A stranger mustn't hold a thread for good. Our own agent may be stopped for as long as
        // its user likes.
        setsockopt(
            &agent.connection,
            sockopt::ReceiveTimeout,
            &TimeVal::new(10, 0),
        )?;
        agent.receive()?;
        setsockopt(
            &agent.connection,
            sockopt::ReceiveTimeout,
            &TimeVal::new(0, 0),
        )?;
        let [reason, inner_tid, socket, buffer, address] =
            [0, 8, 16, 24, 32].map(|at| agent.word(at));
        let reason = Reason::ALL
            .into_iter()
            .find(|&known| known as u64 == reason);
        // In a pid namespace of its own, the thread knows itself by another number.
        let is_it = |tid: &i32| {
            std::path::Path::new(&format!("/proc/{pid}/task/{tid}")).exists()
                && proc::inner_ids(*tid).last() == Some(&(inner_tid as i32))
        };
        let tid = Some(inner_tid as i32)
            .filter(is_it)
            .or_else(|| proc::threads_of(pid).into_iter().find(is_it));
        Ok((
            Self {
                tid: tid.ok_or(Errno::ESRCH)?,
                socket,
                buffer,
                address,
                hooked_call: (agent.word(40) as u32).into(),
                hooked_arguments: [48, 56, 64].map(|at| agent.word(at)),
                ..agent
            },
            reason.ok_or(Errno::EPROTO)?,
        ))
    }

    fn word(&self, at: usize) -> u64 {
        Cursor(&self.message[at..]).u64().unwrap_or(0)
    }

    fn receive(&mut self) -> nix::Result<()> {
        self.connection
            .read(&mut self.message)
            .ok()
            .filter(|&length| length == MESSAGE_SIZE)
            .map(drop)
            .ok_or(Errno::EPIPE)
    }

    fn send(&self, words: &[u64], control: &[ControlMessage<'_>]) -> nix::Result<()> {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
        sendmsg::<()>(
            self.connection.as_raw_fd(),
            &[IoSlice::new(&bytes)],
            control,
            MsgFlags::MSG_NOSIGNAL,
            None,
        )
        .map(drop)
    }

    fn ask(&self, number: libc::c_long, arguments: &[u64], data: &[u64]) -> nix::Result<()> {
        let mut words = [0; MESSAGE_SIZE / 8];
        words[0] = number as u64;
        words[1..][..arguments.len()].copy_from_slice(arguments);
        words[DATA / 8..][..data.len()].copy_from_slice(data);
        self.send(&words, &[])
    }

    fn answer(&mut self) -> nix::Result<u64> {
        self.receive()?;
        match self.word(0) as i64 {
            error @ -4095..0 => Err(Errno::from_raw(-error as i32)),
            value => Ok(value as u64),
        }
    }

    pub fn call(&mut self, number: libc::c_long, arguments: &[u64]) -> nix::Result<u64> {
        self.ask(number, arguments, &[])?;
        self.answer()
    }

    pub fn map(
        &mut self,
        address: u64,
        size: u64,
        protection: i32,
        flags: i32,
        file: Option<u64>,
    ) -> nix::Result<u64> {
        self.call(
            libc::SYS_mmap,
            &[
                address,
                size,
                protection as u64,
                flags as u64,
                file.unwrap_or(u64::MAX),
                0,
            ],
        )
    }

    pub fn store(&mut self, address: u64, words: &[u64]) -> nix::Result<()> {
        self.ask(
            libc::SYS_read,
            &[self.socket, address, size_of_val(words) as u64],
            &[],
        )?;
        self.send(words, &[])?;
        self.answer().map(drop)
    }

    /// Says what the filter that the thread is about to install forbids.
    pub fn forbid(&mut self, forbidden: u64) -> nix::Result<()> {
        self.store(self.buffer.wrapping_add(MESSAGE_SIZE as u64), &[forbidden])
    }

    pub fn read_word(&self, address: u64) -> nix::Result<u64> {
        let mut buffer = Vec::new();
        let bytes = proc::read_memory(self.tid, RuntimeAddress(address), 8, &mut buffer)?;
        Cursor(bytes).u64().ok_or(Errno::EFAULT)
    }

    pub fn has_bytes(&self, address: u64, expected: &[u8]) -> bool {
        const PIECE: usize = 1 << 20;
        let mut buffer = Vec::new();
        let mut pieces = expected
            .chunks(PIECE)
            .zip((address..).step_by(PIECE).map(RuntimeAddress));
        pieces.all(|(piece, address)| {
            proc::read_memory(self.tid, address, piece.len(), &mut buffer) == Ok(piece)
        })
    }

    /// The program has a descriptor of `file` for as long as `act` takes.
    pub fn with_file<T>(
        &mut self,
        file: &File,
        act: impl FnOnce(&mut Self, u64) -> nix::Result<T>,
    ) -> nix::Result<T> {
        // A `msghdr`, its `iovec`, a word to receive, and a `cmsghdr` with the descriptor.
        let [header, vector, word, control] =
            [0, 56, 72, 80].map(|offset| self.buffer.wrapping_add(DATA as u64 + offset));
        let data = [0, 0, vector, 1, control, 24, 0, word, 8];
        self.ask(
            libc::SYS_recvmsg,
            &[self.socket, header, libc::MSG_CMSG_CLOEXEC as u64],
            &data,
        )?;
        self.send(&[0], &[ControlMessage::ScmRights(&[file.as_raw_fd()])])?;
        self.answer()?;
        let descriptor = (self.word(DATA + 80) > 0)
            .then(|| self.word(DATA + 96) & 0xffff_ffff)
            .ok_or(Errno::EMFILE)?;
        let outcome = act(self, descriptor);
        self.call(libc::SYS_close, &[descriptor]).and(outcome)
    }
}
