//! When each process ran, what started it, and with which command line.

use super::ProcessId;
use crate::format::{Columns, Row};
use crate::text::{Text, quoted};

/// That of one program run by one pid. One that was never sampled has a life, but is no
/// [`super::Process`].
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Life {
    pub pid: i32,
    /// 0 if it isn't known.
    pub ppid: i32,
    pub name: Text,
    /// Its arguments with NULs between them, or the title that it gave itself. Empty if unknown.
    pub command: Text,
    /// Since its run started. It is 0 for a process that is older.
    pub start: u64,
    /// `None` if it outlived the recording.
    pub end: Option<u64>,
    /// How many it has had.
    pub threads: u32,
    /// These two aren't stored. The first is its position in [`super::Profile::recordings`].
    pub recording: usize,
    pub process: Option<ProcessId>,
}

impl Life {
    pub fn words(&self) -> impl Iterator<Item = &[u8]> {
        let bytes = self.command.bytes();
        bytes.split(|&byte| byte == 0).filter(|_| !bytes.is_empty())
    }

    /// As a shell would take it. A title stays as it is.
    pub fn command_line(&self) -> Option<Text> {
        let words = self.words().map(|word| quoted(&word.into()));
        match self.words().count() {
            0 => None,
            1 => Some(self.command.clone()),
            _ => Some(Vec::from_iter(words).join(" ").into()),
        }
    }
}

/// A later row of the same process replaces it, but for a command line that it leaves empty.
#[derive(Clone, Default)]
pub struct LifeRow {
    /// See [`super::ProcessRow::serial`].
    pub serial: u64,
    pub life: Life,
}

impl Row for LifeRow {
    const STREAM: &'static str = "lives";
    const STORED_SIZE: u64 = 60;

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("id", |row| &mut row.serial);
        columns.delta("pid", |row| &mut row.life.pid);
        columns.delta("parent", |row| &mut row.life.ppid);
        columns.text("name", |row| &mut row.life.name);
        columns.text("text", |row| &mut row.life.command);
        columns.delta("start", |row| &mut row.life.start);
        columns.delta("end", |row| &mut row.life.end);
        columns.plain("threads", |row| &mut row.life.threads);
    }
}
