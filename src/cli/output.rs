//! Sends a command's result to stdout or to a file.

use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::path::Path;

use anyhow::{Result, anyhow, bail};

use crate::format::chunk::is_recording;
use crate::store::give_to_sudo_user;
use crate::text::os_text;
use crate::untrusted;

/// A reader that has seen enough and closed the pipe is no failure.
pub fn to_stdout(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let mut output = BufWriter::with_capacity(64 << 10, io::stdout().lock());
    match write(&mut output).and_then(|()| output.flush()) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            bail!("can't write the result: {error}\nhint: check where stdout leads")
        }
        _ => Ok(()),
    }
}

/// Refuses a path that would cost the user a recording, or that leads nowhere.
pub fn check(path: &Path) -> Result<()> {
    untrusted::check_not_planted(path)?;
    let name = os_text(path);
    let is_perf_data = |file: &File| {
        let mut start = [0; 8];
        std::os::unix::fs::FileExt::read_exact_at(file, &mut start, 0).is_ok()
            && crate::perf_data::is_perf_data(&start)
    };
    if untrusted::open_regular(path).is_ok_and(|file| is_recording(&file) || is_perf_data(&file)) {
        bail!(
            "{name} is a recording, so it won't be overwritten\nhint: -i names the recording to \
             read, and -o the file to write"
        );
    }
    if path.is_dir()
        || path
            .parent()
            .is_some_and(|folder| !folder.as_os_str().is_empty() && !folder.is_dir())
    {
        bail!(
            "can't write {name}: it is a folder, or its folder doesn't exist\nhint: choose \
             another place with -o"
        );
    }
    Ok(())
}

/// `-` is stdout. A file that is there already stays as it is unless the whole result could be
/// written.
pub fn to_path(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    if path == Path::new("-") {
        return to_stdout(write);
    }
    check(path)?;
    let fill = |file: File| {
        let mut output = BufWriter::with_capacity(64 << 10, file);
        write(&mut output).and_then(|()| output.flush())
    };
    let outcome = if fs::symlink_metadata(path).is_ok_and(|found| !found.is_file()) {
        File::create(path).and_then(fill)
    } else {
        let partial = path.with_added_extension(format!("{}.new", std::process::id()));
        let file = File::create_new(&partial).inspect(give_to_sudo_user);
        file.and_then(|file| {
            fill(file)
                .and_then(|()| fs::rename(&partial, path))
                .inspect_err(|_| drop(fs::remove_file(&partial)))
        })
    };
    match outcome {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(anyhow!(
            "can't write {}: {error}\nhint: choose another place with -o",
            os_text(path)
        )),
        _ => Ok(()),
    }
}
