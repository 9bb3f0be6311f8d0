//! Opens and maps the memory that a marked program shares. It can change at any time, so it is only
//! ever read as atomics.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use memmap2::MmapRaw;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use sampler_markers::layout::{FIRST_RING, PATH_PREFIX, SIZE, VERSION};

use super::buffer::View;
use crate::text::os_text;

pub struct Memory {
    file: File,
    mapping: MmapRaw,
    pub inode: u64,
}

/// The version in the name of the file that a link under `/proc` leads to, if that is a marked
/// program's.
fn version(link: &Path) -> Option<u32> {
    os_text(fs::read_link(link).ok()?)
        .decoded()
        .strip_prefix(PATH_PREFIX)?
        .strip_suffix(" (deleted)")?
        .parse()
        .ok()
}

impl Memory {
    /// Each that a process has. An error is the version of one that we can't read.
    pub fn of_process(tid: i32) -> Vec<Result<Self, u32>> {
        let links = fs::read_dir(format!("/proc/{tid}/fd"))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let open = |link: std::path::PathBuf| match version(&link)? {
            VERSION => Self::open(&link).map(Ok),
            later => Some(Err(later)),
        };
        links.filter_map(open).collect()
    }

    /// The process can swap its descriptor for any file, so the file is pinned before it is checked
    /// and opened to write.
    fn open(link: &Path) -> Option<Self> {
        let pinned = File::options()
            .read(true)
            .custom_flags(nix::libc::O_PATH)
            .open(link)
            .ok()?;
        let (own_link, found) = (
            format!("/proc/self/fd/{}", pinned.as_raw_fd()),
            pinned.metadata().ok()?,
        );
        version(own_link.as_ref()).filter(|_| found.is_file() && found.len() == SIZE as u64)?;
        let file = File::options().read(true).write(true).open(own_link).ok()?;
        let seals = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS).ok()?);
        let mapping = seals
            .contains(SealFlag::F_SEAL_SHRINK)
            .then(|| MmapRaw::map_raw(&file))?
            .ok()?;
        (mapping.len() == SIZE).then_some(Self {
            file,
            mapping,
            inode: found.ino(),
        })
    }

    pub fn view(&self) -> View<'_> {
        let start = self.mapping.as_ptr();
        // SAFETY: the mapping is aligned, has `SIZE` bytes, lives as long as `self`, and is of a
        // file that can't shrink. Both parts are all atomics.
        unsafe {
            let ring_words =
                std::slice::from_raw_parts(start.add(FIRST_RING).cast(), (SIZE - FIRST_RING) / 8);
            View {
                shared: &*start.cast(),
                ring_words,
            }
        }
    }

    /// The program's lock lasts for as long as it or any fork has the memory mapped.
    pub fn is_abandoned(&self) -> bool {
        self.file.try_lock().is_ok()
    }
}
