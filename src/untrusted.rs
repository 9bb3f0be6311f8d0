//! Opens files whose names and contents are chosen by someone else.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::libc;

/// Opens a regular file, and nothing else: a FIFO would hang us, and merely opening a device can
/// act on it.
pub fn open_regular(path: &Path) -> io::Result<File> {
    open_with(path, 0)
}

/// Like [`open_regular`], for a file in a shared folder, where anyone can plant a link.
pub fn open_unlinked(path: &Path) -> io::Result<File> {
    open_with(path, libc::O_NOFOLLOW)
}

fn open_with(path: &Path, flags: i32) -> io::Result<File> {
    let check = |found: fs::Metadata| {
        found
            .is_file()
            .then_some(())
            .ok_or_else(|| io::Error::other("not a regular file"))
    };
    check(fs::metadata(path)?)?;
    let file = File::options()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY | flags)
        .open(path)?;
    check(file.metadata()?)?;
    Ok(file)
}

/// Reads as much as the file says it holds, which for the endless files of `/proc` is nothing.
pub fn read_bounded(file: &File, limit: u64) -> io::Result<Vec<u8>> {
    let size = file.metadata()?.len();
    if size > limit {
        return Err(io::Error::other("too large"));
    }
    let mut content = Vec::with_capacity(size as usize);
    file.take(size).read_to_end(&mut content)?;
    Ok(content)
}

/// Refuses to write through a link or a FIFO that another user has put where our output goes.
pub fn check_not_planted(path: &Path) -> anyhow::Result<()> {
    use std::os::unix::fs::{FileTypeExt, MetadataExt};
    let is_ours = |owner: u32| {
        [0, nix::unistd::geteuid().as_raw()].contains(&owner)
            || std::env::var("SUDO_UID").is_ok_and(|user| user == owner.to_string())
    };
    match fs::symlink_metadata(path) {
        Ok(found)
            if (found.is_symlink() || found.file_type().is_fifo()) && !is_ours(found.uid()) =>
        {
            anyhow::bail!(
                "{} is a link or a pipe of another user\nhint: remove it, or choose another place \
                 with -o",
                crate::text::os_text(path)
            )
        }
        _ => Ok(()),
    }
}

/// `path` as seen from inside `root`.
pub fn under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}
