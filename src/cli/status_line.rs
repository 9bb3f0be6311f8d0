//! The live status, on the terminal's last line.
//!
//! That line is taken out of the scrolling region, and the cursor is put back after each update, so
//! the command's own output scrolls above it untouched. The line gives way to a program that takes
//! the terminal over.

use std::io::{self, Write};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use nix::sys::termios::{LocalFlags, tcgetattr};
use nix::unistd::{getpgrp, tcgetpgrp};

use super::console;
use crate::collect::Status;
use crate::views::render::Screen;

const REFRESH: Duration = Duration::from_millis(250);

/// The row that is reserved, if one is.
static ROW: Mutex<Option<u16>> = Mutex::new(None);

pub struct StatusLine {
    stop: Option<mpsc::Sender<()>>,
    thread: Option<JoinHandle<()>>,
}

impl StatusLine {
    /// Draws from its own thread, because a write to a terminal can block.
    pub fn start(status: Arc<Status>) -> Option<Self> {
        console::is_capable_terminal(&io::stderr()).then_some(())?;
        let ((stop, stopped), started) = (mpsc::channel(), Instant::now());
        let thread = std::thread::Builder::new()
            .name("status".into())
            .spawn(move || {
                while stopped.recv_timeout(REFRESH) == Err(mpsc::RecvTimeoutError::Timeout) {
                    let state = if status.is_paused.load(Relaxed) {
                        "paused"
                    } else {
                        "recording"
                    };
                    let seconds = started.elapsed().as_secs();
                    draw(&format!(
                        " sampler: {state}  {}:{:02}  {}  (Ctrl-C ends) ",
                        seconds / 60,
                        seconds % 60,
                        status.describe()
                    ));
                }
                clear();
            });
        Some(Self {
            stop: Some(stop),
            thread: thread.ok(),
        })
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.stop.take();
        self.thread.take().map(JoinHandle::join);
    }
}

/// The terminal's height, if we are in the foreground and it is being used line by line.
fn usable_rows() -> Option<u16> {
    let is_line_mode = tcgetattr(io::stderr())
        .is_ok_and(|settings| settings.local_flags.contains(LocalFlags::ICANON));
    let is_background = tcgetpgrp(io::stderr()).is_ok_and(|foreground| foreground != getpgrp());
    let rows = terminal_size::terminal_size_of(io::stderr()).map(|(_, height)| height.0);
    rows.filter(|&rows| rows > 2 && is_line_mode && !is_background)
}

fn draw(text: &str) {
    let rows = usable_rows();
    if ROW.lock().is_ok_and(|row| *row != rows) {
        clear();
    }
    let (Some(rows), Ok(mut row)) = (rows, ROW.lock()) else {
        return;
    };
    // Going down and up again scrolls if the cursor is on the last line, and keeps its column.
    let reserve = if row.replace(rows).is_none() {
        "\x0b\x1b[A"
    } else {
        ""
    };
    let screen = console::screen_of(&io::stderr());
    let text = screen.paint(
        anstyle::Style::new().invert(),
        &Screen {
            width: screen.width.map(|width| width - 1),
            ..screen
        }
        .fit(text),
    );
    let _ = io::stderr().write_all(
        format!(
            "{reserve}\x1b7\x1b[1;{}r\x1b[{rows};1H\x1b[2K{text}\x1b8",
            rows - 1
        )
        .as_bytes(),
    );
}

/// Gives the line back.
pub fn clear() {
    if let Some(row) = ROW.lock().ok().and_then(|mut row| row.take()) {
        let _ = io::stderr().write_all(format!("\x1b7\x1b[r\x1b[{row};1H\x1b[2K\x1b8").as_bytes());
    }
}
