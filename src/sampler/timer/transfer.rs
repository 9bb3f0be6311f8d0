//! Finishes a read or a write that our stop cut short.
//!
//! Alone, a blocking write returns when all of it is done, and so does a read of `/dev/zero`.
//! Programs rely on that. So the thread makes further calls for the rest, and then gets its
//! registers back, with the sum as the result.

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::FileTypeExt;

use nix::libc::{self, c_long};

use super::registers::{Call, Hidden, Position, Registers, Subject};
use super::signals::PendingSignals;
use super::tracee::{Stop, Tracee};
use crate::address::RuntimeAddress;
use crate::records::Words;
use crate::sampler::{proc, syscalls};
use crate::text::os_text;

/// No call moves more bytes, or takes more buffers.
const LARGEST_TRANSFER: u64 = 0x7fff_f000;
const MOST_BUFFERS: u64 = 1024;
/// A device that makes up its bytes looks for signals after each page.
const PAGE: u64 = 4096;

/// What a call is known to do in full, unless a signal comes.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// From a device that makes up its bytes.
    Read,
    Write,
    Send {
        flags: u64,
    },
    Receive {
        flags: u64,
    },
    Random,
    SendFile,
    CopyFile,
}

#[derive(Clone, Copy)]
struct Buffer {
    address: u64,
    length: u64,
}

pub struct Transfer {
    kind: Kind,
    arguments: [u64; 6],
    /// As the first call left them.
    registers: Registers,
    done: u64,
    left: VecDeque<Buffer>,
    is_in_call: bool,
}

fn read_words(tid: i32, address: u64, count: u64) -> Option<Vec<u64>> {
    let mut buffer = Vec::new();
    let bytes = proc::read_memory(
        tid,
        RuntimeAddress(address),
        8 * count as usize,
        &mut buffer,
    )
    .ok()?;
    Some(Words(bytes.as_chunks().0).iter().collect())
        .filter(|words: &Vec<_>| words.len() as u64 == count)
}

/// The kind of a call, and all that it was asked to move.
fn describe(
    tid: i32,
    Call {
        number, arguments, ..
    }: Call,
) -> Option<(Kind, Vec<Buffer>)> {
    let [_, second, third, fourth, fifth, _] = arguments;
    let one = |address, length| Some(vec![Buffer { address, length }]);
    let vector = |address, count: u64| {
        let words = read_words(tid, address, 2 * count.min(MOST_BUFFERS))?;
        Some(
            words
                .as_chunks()
                .0
                .iter()
                .map(|&[address, length]| Buffer { address, length })
                .collect(),
        )
    };
    // A `msghdr` starts with a name and its length.
    let message = || read_words(tid, second, 4).and_then(|header| vector(header[2], header[3]));
    let waits_for_all =
        |flags: u64| flags as i32 & (libc::MSG_WAITALL | libc::MSG_PEEK) == libc::MSG_WAITALL;
    Some(match number {
        libc::SYS_read | libc::SYS_pread64 => (Kind::Read, one(second, third)?),
        libc::SYS_readv => (Kind::Read, vector(second, third)?),
        libc::SYS_write => (Kind::Write, one(second, third)?),
        libc::SYS_writev => (Kind::Write, vector(second, third)?),
        libc::SYS_sendto => (Kind::Send { flags: fourth }, one(second, third)?),
        libc::SYS_sendmsg => (Kind::Send { flags: third }, message()?),
        libc::SYS_recvfrom if waits_for_all(fourth) => {
            (Kind::Receive { flags: fourth }, one(second, third)?)
        }
        libc::SYS_recvmsg if waits_for_all(third) => (Kind::Receive { flags: third }, message()?),
        libc::SYS_getrandom => (Kind::Random, one(0, second)?),
        libc::SYS_sendfile => (Kind::SendFile, one(0, fourth)?),
        libc::SYS_copy_file_range => (Kind::CopyFile, one(0, fifth)?),
        _ => return None,
    })
}

impl Kind {
    /// Of a call that moved only `bytes`.
    fn subject(self, bytes: u64) -> Subject {
        match self {
            Self::Read if bytes.is_multiple_of(PAGE) => Subject::ReadableInPages,
            Self::Random => Subject::Unknown,
            Self::Read | Self::CopyFile => Subject::Readable,
            Self::Write => Subject::WritableStream,
            Self::SendFile => Subject::Writable,
            Self::Send { .. } | Self::Receive { .. } => Subject::Socket,
        }
    }

    /// Whether a short result was probably our doing, if the call was on one of `suspects`.
    fn was_cut(self, tid: i32, bytes: u64, suspects: &[u64]) -> bool {
        let is_whole = |&descriptor: &u64| self.is_whole_on(tid, descriptor);
        match self {
            Self::Read => bytes.is_multiple_of(PAGE) && suspects.iter().any(is_whole),
            // The end of a file makes these short too.
            Self::SendFile | Self::CopyFile => false,
            Self::Random | Self::Write | Self::Send { .. } | Self::Receive { .. } => {
                suspects.iter().all(is_whole)
            }
        }
    }

    /// Otherwise a part is an ordinary result, which the program has to expect.
    fn is_whole_on(self, tid: i32, descriptor: u64) -> bool {
        let link = format!("/proc/{tid}/fd/{}", descriptor as i32);
        let kind = || fs::metadata(&link).ok().map(|found| found.file_type());
        let blocks = |flags: u64| {
            flags as i32 & libc::MSG_DONTWAIT == 0
                && proc::descriptor_flags(tid, descriptor as i32)
                    .is_some_and(|flags| flags & libc::O_NONBLOCK == 0)
        };
        match self {
            Self::Random | Self::CopyFile => true,
            Self::Read => fs::read_link(&link).is_ok_and(|path| {
                ["/dev/zero", "/dev/urandom", "/dev/random", "/dev/full"]
                    .contains(&&*os_text(path).decoded())
            }),
            Self::Write => {
                blocks(0)
                    && kind().is_some_and(|kind| {
                        kind.is_fifo() || kind.is_socket() || kind.is_char_device()
                    })
            }
            Self::SendFile => blocks(0) && kind().is_some_and(|kind| !kind.is_fifo()),
            Self::Send { flags } => blocks(flags),
            Self::Receive { flags } => blocks(flags) && syscalls::is_stream_socket(link.as_ref()),
        }
    }
}

struct NextCall {
    number: c_long,
    arguments: [u64; 6],
    /// The bytes that it asks to move.
    length: u64,
}

impl Transfer {
    /// Sets the thread up for its next call, if it needs one.
    pub fn begin(
        tracee: Tracee,
        stop: Stop,
        registers: &Registers,
        call: Call,
    ) -> Result<Option<Self>, Hidden> {
        let Some((kind, buffers)) = (call.result > 0)
            .then(|| describe(tracee.0, call))
            .flatten()
        else {
            return Ok(None);
        };
        let wanted = buffers
            .iter()
            .map(|buffer| buffer.length)
            .fold(0, u64::saturating_add);
        if call.result as u64 >= wanted.min(LARGEST_TRANSFER) {
            return Ok(None);
        }
        let first =
            match registers.first_argument(tracee, call, kind.subject(call.result as u64), None) {
                Ok(Some(first)) if kind.is_whole_on(tracee.0, first) => first,
                Err(hidden) if kind.was_cut(tracee.0, call.result as u64, &hidden.suspects) => {
                    return Err(hidden);
                }
                _ => return Ok(None),
            };
        if PendingSignals::for_thread(tracee.0, stop.signal()) == PendingSignals::Real {
            return Ok(None);
        }
        let mut arguments = call.arguments;
        arguments[0] = first;
        let mut transfer = Self {
            kind,
            arguments,
            registers: *registers,
            done: 0,
            left: buffers.into(),
            is_in_call: false,
        };
        transfer.count(call.result as u64);
        Ok(transfer.call(tracee).map(|()| transfer))
    }

    fn count(&mut self, mut bytes: u64) {
        self.done += bytes;
        while let Some(whole) = self.left.pop_front_if(|buffer| buffer.length <= bytes) {
            bytes -= whole.length;
        }
        if let Some(part) = self.left.front_mut() {
            *part = Buffer {
                address: part.address.wrapping_add(bytes),
                length: part.length - bytes,
            };
        }
    }

    /// `None` if nothing is left.
    fn next_call(&self) -> Option<NextCall> {
        let Buffer { address, length } = *self.left.front()?;
        let length = Some(length.min(LARGEST_TRANSFER.saturating_sub(self.done)))
            .filter(|&length| length > 0)?;
        let [first, second, third, fourth, _, sixth] = self.arguments;
        let (number, arguments) = match self.kind {
            Kind::Read => (libc::SYS_read, [first, address, length, 0, 0, 0]),
            Kind::Write => (libc::SYS_write, [first, address, length, 0, 0, 0]),
            Kind::Send { flags } => (
                libc::SYS_sendto,
                [
                    first,
                    address,
                    length,
                    flags & !(libc::MSG_FASTOPEN as u64),
                    0,
                    0,
                ],
            ),
            Kind::Receive { flags } => (libc::SYS_recvfrom, [first, address, length, flags, 0, 0]),
            Kind::Random => (
                libc::SYS_getrandom,
                [first + address, length, third, 0, 0, 0],
            ),
            // The kernel has moved the offsets on.
            Kind::SendFile => (libc::SYS_sendfile, [first, second, third, length, 0, 0]),
            Kind::CopyFile => (
                libc::SYS_copy_file_range,
                [first, second, third, fourth, length, sixth],
            ),
        };
        Some(NextCall {
            number,
            arguments,
            length,
        })
    }

    fn call(&mut self, tracee: Tracee) -> Option<()> {
        let NextCall {
            number, arguments, ..
        } = self.next_call()?;
        self.registers
            .call_at(tracee, self.registers.call_address(), number, arguments);
        Some(())
    }

    /// `None` once the thread has its registers back.
    pub fn advance(
        mut self: Box<Self>,
        tracee: Tracee,
        stop: Stop,
        must_end: bool,
    ) -> Option<Box<Self>> {
        let pending_signals = || PendingSignals::for_thread(tracee.0, stop.signal());
        let goes_on = match stop {
            Stop::Call if !std::mem::replace(&mut self.is_in_call, true) => true,
            Stop::Call => {
                self.is_in_call = false;
                let result = Registers::read(tracee).map_or(0, |registers| registers.result());
                let is_whole = self
                    .next_call()
                    .is_some_and(|call| result as u64 == call.length);
                let is_failure = result <= 0 && !Position::is_interruption(result);
                self.count(result.max(0) as u64);
                let wants_more = self.next_call().is_some() && !is_failure && !must_end;
                wants_more
                    && pending_signals()
                        == if is_whole {
                            PendingSignals::None
                        } else {
                            PendingSignals::Ignored
                        }
                    && self.call(tracee).is_some()
            }
            Stop::Interrupt | Stop::Signal(_) => {
                !must_end && pending_signals() != PendingSignals::Real
            }
            Stop::Group | Stop::Exec | Stop::Ended => false,
        };
        if !goes_on {
            self.registers.restore(tracee, self.done);
        }
        goes_on.then_some(self)
    }
}
