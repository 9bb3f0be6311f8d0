//! Claims the path of a new recording without ever destroying an earlier file.

use std::fs::{self, File, FileType, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};

use super::pipe::{self, Interrupted};
use crate::format::chunk::is_recording;
use crate::text::os_text;

/// A locked, empty file. Dropping it before [`Destination::commit`] leaves everything as it was.
pub struct Destination {
    file: File,
    path: PathBuf,
    /// The file that we created, until it is committed.
    provisional: Option<PathBuf>,
    /// What is at `path` now, locked so that no second recorder replaces it too.
    earlier: Option<File>,
}

impl Destination {
    /// A pipe is waited for like any file, so signals must be able to end that.
    pub fn claim(path: &Path) -> Result<Self> {
        Self::claim_opening(path, |_| File::options().write(true).open(path))
    }

    /// For a caller that blocks signals. It has to write through a [`super::PatientWriter`].
    pub fn claim_patiently(
        path: &Path,
        is_interrupted: &Interrupted,
        note: fn(&str),
    ) -> Result<Self> {
        let waiting = || {
            note(&format!(
                "waiting for a reader of the pipe {}",
                os_text(path)
            ))
        };
        Self::claim_opening(path, |kind| match kind.is_fifo() {
            true => pipe::open(path, is_interrupted, waiting),
            false => File::options().write(true).open(path),
        })
    }

    /// `open_special` is for a pipe or a device.
    fn claim_opening(
        path: &Path,
        open_special: impl Fn(FileType) -> io::Result<File>,
    ) -> Result<Self> {
        crate::untrusted::check_not_planted(path)?;
        let name = os_text(path);
        let cannot_write = |error: io::Error| {
            anyhow!("can't write {name}: {error}\nhint: choose another place with -o")
        };
        match fs::metadata(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let file = create(path).map_err(cannot_write)?;
                Ok(Self {
                    file,
                    path: path.to_owned(),
                    provisional: Some(path.to_owned()),
                    earlier: None,
                })
            }
            Err(error) => Err(cannot_write(error)),
            Ok(found) if found.is_dir() => {
                bail!("{name} is a folder\nhint: name a file, as in `-o {name}/sampler.data`")
            }
            Ok(found) if !found.is_file() => {
                let file = open_special(found.file_type()).map_err(cannot_write)?;
                Ok(Self {
                    file,
                    path: path.to_owned(),
                    provisional: None,
                    earlier: None,
                })
            }
            Ok(found) => {
                // A link stays a link: the file behind it is the one that is replaced.
                let path = if path.is_symlink() {
                    path.canonicalize().map_err(cannot_write)?
                } else {
                    path.to_owned()
                };
                let earlier = lock_replaceable(&path)?;
                let old = with_suffix(&path, ".old");
                if found.len() > 0 && old.symlink_metadata().is_ok() {
                    lock_replaceable(&old)
                        .with_context(|| format!("can't keep {name} as {}", os_text(&old)))?;
                }
                let provisional = with_suffix(&path, &format!(".{}.new", std::process::id()));
                let file = create(&provisional).map_err(cannot_write)?;
                Ok(Self {
                    file,
                    path,
                    provisional: Some(provisional),
                    earlier: Some(earlier),
                })
            }
        }
    }

    /// A file without a name, for a recording that isn't kept.
    pub fn scratch() -> Result<Self> {
        let path = std::env::temp_dir().join(format!(
            "sampler-{}-{}",
            std::process::id(),
            crate::machine::calendar_now()
        ));
        let file = create(&path).and_then(|file| fs::remove_file(&path).map(|()| file));
        let file = file.map_err(|error| {
            anyhow!(
                "can't write {}: {error}\nhint: set TMPDIR to a writable folder",
                os_text(&path)
            )
        })?;
        Ok(Self {
            file,
            path,
            provisional: None,
            earlier: None,
        })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Puts the new file in place, and keeps the recording it replaces as `FILE.old`.
    pub fn commit(&mut self) -> Result<()> {
        if let (Some(earlier), Some(provisional)) = (&self.earlier, &self.provisional) {
            let failed = || format!("can't replace {}", os_text(&self.path));
            if earlier.metadata()?.len() > 0 {
                fs::rename(&self.path, with_suffix(&self.path, ".old")).with_context(failed)?;
            }
            fs::rename(provisional, &self.path).with_context(failed)?;
        }
        (self.earlier, self.provisional) = (None, None);
        Ok(())
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        // Copies of the descriptor share the lock, and may live on.
        let _ = self.file.unlock();
        if let Some(provisional) = &self.provisional {
            let _ = fs::remove_file(provisional);
        }
    }
}

/// Under `sudo`, a file that we create should belong to the user who ran it. Not every file system
/// has owners.
pub fn give_to_sudo_user(file: &File) {
    let number = |variable| std::env::var(variable).ok()?.parse().ok();
    if nix::unistd::geteuid().is_root() {
        let _ = fchown(file, number("SUDO_UID"), number("SUDO_GID"));
    }
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn create(path: &Path) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path)?;
    // Some file systems have no locks, and can hold a recording all the same.
    let _ = file.lock();
    give_to_sudo_user(&file);
    Ok(file)
}

/// Opens a file that is empty or a recording, and that nobody is writing.
fn lock_replaceable(path: &Path) -> Result<File> {
    let name = os_text(path);
    let elsewhere = "hint: choose another name with -o";
    let file = File::options()
        .read(true)
        .custom_flags(nix::libc::O_NONBLOCK)
        .open(path);
    let file = file.map_err(|error| {
        anyhow!("can't tell whether {name} is a recording: {error}\n{elsewhere}")
    })?;
    let locked_out = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    let found = file.metadata()?;
    if locked_out || !fs::metadata(path).is_ok_and(|now| now.ino() == found.ino()) {
        bail!(
            "{name} is still being recorded\n{elsewhere}, or end that recording with `sampler \
             control stop -i {name}`"
        );
    }
    if !found.is_file() || (found.len() > 0 && !is_recording(&file)) {
        bail!(
            "{name} exists and is not a recording, so it won't be replaced\n{elsewhere}, or move \
             that file away"
        );
    }
    Ok(file)
}
