//! Writes to a named pipe, and stops waiting for its reader when the user does.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use nix::libc;
use nix::poll::{PollFd, PollFlags, poll};

/// How long a reader may take nothing, once the user has asked for the end.
const PATIENCE_MILLISECONDS: u16 = 1000;

/// Says whether the user has asked for the end.
pub type Interrupted = Arc<dyn Fn() -> bool + Send + Sync>;

/// Waits for a reader, and calls `on_waiting` if none comes at once.
pub fn open(path: &Path, is_interrupted: &Interrupted, on_waiting: impl Fn()) -> io::Result<File> {
    let mut tries = 0;
    loop {
        let mut options = File::options();
        match options
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(path)
        {
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => tries += 1,
            opened => return opened,
        }
        if is_interrupted() {
            return Err(io::Error::new(ErrorKind::TimedOut, "nothing reads it"));
        }
        if tries == 50 {
            on_waiting();
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// For any other file, this is a plain writer.
pub struct PatientWriter {
    pub file: File,
    pub is_interrupted: Interrupted,
}

impl Write for PatientWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match self.file.write(bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                written => return written,
            }
            let mut pipe = [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)];
            if poll(&mut pipe, PATIENCE_MILLISECONDS) == Ok(0) && (self.is_interrupted)() {
                return Err(io::Error::new(ErrorKind::TimedOut, "nothing reads it"));
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
