//! Opens what `-i` names: a recording or a perf.data file, by its path or through a pipe.

use std::fs::{self, File};
use std::io::{self, IsTerminal, Read};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::console;
use crate::collect::{self, Import};
use crate::perf_data::{Source, is_perf_data, is_pipe_mode};
use crate::profile::StoredFile;
use crate::store::{self, Destination, FileSink};
use crate::symbolize::{Notice, Search};
use crate::text::os_text;
use crate::units::{percent, show_size};
use crate::views::render::bar;
use crate::{analyses, machine, untrusted};

pub enum Input {
    /// Or something that is neither, which reading it will tell.
    Recording(File),
    Perf(Box<Import>),
}

/// `search` is for the binaries of a perf.data file.
pub fn open(path: &Path, search: Search) -> Result<Input> {
    let (mut file, parts) = open_path(path)?;
    let found = file.metadata()?;
    let (written, owner) = match found.is_file() {
        true => (machine::modified(&found) as u64, found.uid()),
        false => (machine::calendar_now(), nix::unistd::geteuid().as_raw()),
    };
    let perf = |source| {
        Input::Perf(Box::new(Import {
            source,
            written,
            owner,
            search,
        }))
    };
    let mut start = [0; 16];
    if !found.is_file() {
        let length = io::copy(&mut (&file).take(16), &mut start.as_mut_slice())?;
        let mut whole = io::Cursor::new(start).take(length).chain(file);
        if is_pipe_mode(&start) {
            return Ok(perf(Source::Pipe(Box::new(whole))));
        }
        // The other formats are read out of order. Of anything else, the start is enough to say
        // that it is foreign.
        file = Destination::scratch()?.file().try_clone()?;
        let limit = if is_perf_data(&start) || start.starts_with(b"SAMPLER") {
            u64::MAX
        } else {
            length
        };
        io::copy(&mut whole.by_ref().take(limit), &mut file).map_err(|error| {
            anyhow!(
                "can't keep a copy of the input: {error}\nhint: set TMPDIR to a folder with more \
                 room"
            )
        })?;
    }
    file.read_at(&mut start, 0)?;
    Ok(if is_perf_data(&start) {
        perf(Source::File(file, parts))
    } else {
        Input::Recording(file)
    })
}

/// A perf.data file is converted first.
pub fn open_stored(path: &Path, search: Search) -> Result<StoredFile> {
    let file = match open(path, search)? {
        Input::Recording(file) => file,
        Input::Perf(import) => {
            let scratch = Destination::scratch()?;
            convert(path, *import, scratch.file())?;
            scratch.file().try_clone()?
        }
    };
    store::open(path, file)
}

/// With the other files of a folder that `perf record --threads` wrote.
fn open_path(path: &Path) -> Result<(File, Vec<File>)> {
    let name = os_text(path);
    if path == Path::new("-") {
        if io::stdin().is_terminal() {
            bail!(
                "- reads from a pipe, and stdin is a terminal\nhint: as in `perf record -o - \
                 ./app | sampler report -i -`"
            );
        }
        return Ok((io::stdin().as_fd().try_clone_to_owned()?.into(), Vec::new()));
    }
    if let Ok(file) = untrusted::open_regular(&path.join("data")) {
        let parts = (0..)
            .map_while(|number| untrusted::open_regular(&path.join(format!("data.{number}"))).ok());
        return Ok((file, parts.collect()));
    }
    // Without O_NONBLOCK, opening a FIFO would wait for a writer.
    let file = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path)
        .map_err(|error| {
            let hint = match error.kind() {
                io::ErrorKind::NotFound
                    if path.ends_with("sampler.data")
                        && fs::exists("perf.data").unwrap_or(false) =>
                {
                    "to read perf's recording, add `-i perf.data`".to_owned()
                }
                io::ErrorKind::NotFound => "record one with `sampler record -- COMMAND`, or name \
                                            another with -i"
                    .to_owned(),
                io::ErrorKind::PermissionDenied => {
                    format!("only its owner can read a recording; try `sudo chown $USER {name}`")
                }
                _ => "name another recording with -i".to_owned(),
            };
            anyhow!("can't open {name}: {error}\nhint: {hint}")
        })?;
    let kind = file.metadata()?.file_type();
    if !kind.is_file() && !kind.is_fifo() {
        bail!("{name} is not a regular file\nhint: give -i the file that `sampler record` wrote");
    }
    fcntl(&file, FcntlArg::F_SETFL(OFlag::empty()))?;
    Ok((file, Vec::new()))
}

/// Writes the recording to `file`, with a progress bar if that takes a while.
pub fn convert(path: &Path, import: Import, file: &File) -> Result<()> {
    let (name, mut next) = (os_text(path), Instant::now() + Duration::from_millis(200));
    let mut was_shown = false;
    let sink = FileSink::new(file.try_clone()?).map_err(|error| {
        anyhow!(
            "can't write the recording: {error}\nhint: free some space, or choose another place"
        )
    })?;
    let outcome = collect::import(import, analyses::start, Box::new(sink), |read, size| {
        if Instant::now() >= next {
            (next, was_shown) = (Instant::now() + Duration::from_millis(100), true);
            let share = size.map(|size| percent(read, size));
            let gauge = share.map_or(String::new(), |share| {
                format!("▕{:<10}▏ {share:3.0}%  ", bar(share))
            });
            console::announce(Notice::Progress(&format!(
                "{gauge}{} of {name} read",
                show_size(read)
            )));
        }
    });
    if was_shown {
        console::announce(Notice::Progress(""));
    }
    outcome.with_context(|| format!("can't import {name}"))
}
