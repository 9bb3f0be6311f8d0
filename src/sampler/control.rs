//! The socket through which `sampler control` steers a recorder.
//!
//! Its abstract name is made from the recording's device and inode, so it leaves nothing behind and
//! follows renames. Anyone can connect to such a name, so each side checks who the other is.

use std::fs::{File, Metadata};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use super::seccomp;
use crate::choice::{Choice, Choices};
use crate::text::{Text, os_text};
use crate::untrusted;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Request {
    Pause,
    Resume,
    Stop,
    Status,
}

/// The names are also what goes over the socket.
impl Choices for Request {
    fn choices() -> Vec<Choice<Self>> {
        vec![
            Choice::new(Self::Pause, "pause", "Stop sampling for now"),
            Choice::new(Self::Resume, "resume", "Start sampling, or go on"),
            Choice::new(
                Self::Stop,
                "stop",
                "Finish the file; a launched command runs on",
            ),
            Choice::new(Self::Status, "status", "Say what the recorder is doing"),
        ]
    }
}

fn address(recording: &Metadata) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("sampler/{}/{}", recording.dev(), recording.ino()))
}

fn peer_is_among(stream: &UnixStream, uids: &[u32]) -> bool {
    getsockopt(stream, PeerCredentials).is_ok_and(|peer| uids.contains(&peer.uid()))
}

/// Requests are read on a thread of their own, so that a slow client can't hold up the rings.
pub struct Server {
    requests: mpsc::Receiver<(Request, UnixStream)>,
    wakeup: Arc<EventFd>,
}

impl Server {
    pub fn start(recording: &File) -> io::Result<Self> {
        if !seccomp::are_allowed_to_us(seccomp::LISTENING) {
            return Err(io::Error::other("a seccomp filter forbids it"));
        }
        let recording = recording.metadata()?;
        let listener = UnixListener::bind_addr(&address(&recording)?)?;
        let allowed = [0, recording.uid(), nix::unistd::geteuid().as_raw()];
        let wakeup = Arc::new(EventFd::from_flags(
            EfdFlags::EFD_NONBLOCK | EfdFlags::EFD_CLOEXEC,
        )?);
        let ((sender, requests), waker) = (mpsc::sync_channel(4), wakeup.clone());
        std::thread::Builder::new()
            .name("control".into())
            .spawn(move || {
                for stream in listener
                    .incoming()
                    .map_while(Result::ok)
                    .filter(|stream| peer_is_among(stream, &allowed))
                {
                    let mut line = String::new();
                    let _ = stream.set_read_timeout(Some(Duration::from_secs(1)));
                    let _ = BufReader::new((&stream).take(16)).read_line(&mut line);
                    let Some(request) = Request::named(line.trim()) else {
                        continue;
                    };
                    if sender.send((request, stream)).is_err() || waker.write(1).is_err() {
                        return;
                    }
                }
            })?;
        Ok(Self { requests, wakeup })
    }

    /// `act` carries out each request that has come, and words the answer.
    pub(super) fn serve(&self, mut act: impl FnMut(Request) -> String) {
        let _ = self.wakeup.read();
        for (request, mut stream) in self.requests.try_iter() {
            let _ = stream.write_all(act(request).as_bytes());
        }
    }
}

impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.wakeup.as_fd()
    }
}

/// Gives the recorder's answer. After `Stop`, it returns when the file is finished.
pub fn send(path: &Path, request: Request) -> Result<Text> {
    let name = os_text(path);
    let not_yours = || {
        format!(
            "only the owner of {name} can steer its recorder\nhint: run this as that user, or \
             under sudo"
        )
    };
    let file = match untrusted::open_regular(path) {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => bail!(not_yours()),
        Err(error) => {
            bail!("can't open {name}: {error}\nhint: name the file that is being recorded with -i")
        }
        Ok(file) => file,
    };
    let recording = file.metadata()?;
    if ![0, recording.uid()].contains(&nix::unistd::geteuid().as_raw()) {
        bail!(not_yours());
    }
    let nobody = || {
        format!("no recorder is writing {name}\nhint: name the file that is being recorded with -i")
    };
    let stream = UnixStream::connect_addr(&address(&recording)?)
        .ok()
        .filter(|stream| peer_is_among(stream, &[0, recording.uid()]));
    let mut stream = stream.with_context(nobody)?;
    stream.set_read_timeout(Some(Duration::from_secs(10)))?;
    let word = Request::choices()
        .into_iter()
        .find(|choice| choice.value == request)
        .map_or("", |choice| choice.name);
    let mut answer = Vec::new();
    let outcome = stream
        .write_all(format!("{word}\n").as_bytes())
        .and_then(|()| (&stream).take(1024).read_to_end(&mut answer));
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
            bail!(
                "the recorder of {name} doesn't answer\nhint: if it is suspended, continue it \
                 with `fg` or `kill -CONT`"
            )
        }
        _ if answer.is_empty() => bail!(nobody()),
        _ if request == Request::Stop => drop(file.lock_shared()),
        _ => {}
    }
    Ok(answer.into())
}
