//! Opens the very file that a process mapped, even if that is in a container or has been deleted
//! since.

use std::cell::LazyCell;
use std::fmt::Display;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::elf::{Image, Member, head_checksum};
use crate::machine;
use crate::records::{FileIdentity, Map, Stamp};
use crate::sampler::root_of;
use crate::symbolize::Binary;
use crate::text::Text;
use crate::untrusted::{open_regular, under};

/// File times come from a coarser clock than ours, which may also be adjusted a little.
pub const CLOCK_SLACK: i64 = 20_000_000;

/// Why there is no image, worded for the user.
pub enum Miss {
    /// The file is something else.
    NoImage(String),
    Unreachable(String),
}

/// The file of one mapping.
pub struct Wanted<'a> {
    pub stamp: Stamp,
    pub map: &'a Map,
    /// In nanoseconds since 1970.
    mapped_at: Option<i64>,
    root: PathBuf,
}

/// What to make of a file that may be the one.
#[derive(Clone, Copy)]
struct Care {
    /// It was found under the mapping's path, as the process sees that.
    is_by_name: bool,
    checks_head: bool,
    searches_archive: bool,
}

impl<'a> Wanted<'a> {
    pub fn new(stamp: Stamp, map: &'a Map, mapped_at: Option<i64>) -> Self {
        Self {
            stamp,
            map,
            mapped_at,
            root: root_of(stamp.tid),
        }
    }

    pub fn open_by_path(&self, searches_archive: bool) -> Result<Arc<Image>, Miss> {
        let (tid, map, path) = (self.stamp.tid, self.map, self.map.plain_path());
        let end = map.start.0.wrapping_add(map.length);
        let candidates = [
            under(&self.root, path.as_path()),
            format!("/proc/{tid}/exe").into(),
            format!("/proc/{tid}/map_files/{:x}-{end:x}", map.start.0).into(),
            path.as_path().to_owned(),
        ];
        first_of(candidates.iter().enumerate().map(|(index, candidate)| {
            let care = Care {
                is_by_name: index == 0,
                checks_head: false,
                searches_archive,
            };
            self.open(candidate, care)
        }))
    }

    pub fn open_any(&self, candidates: impl Iterator<Item = PathBuf>) -> Result<Arc<Image>, Miss> {
        let care = Care {
            is_by_name: false,
            checks_head: true,
            searches_archive: true,
        };
        first_of(candidates.map(|candidate| self.open(&candidate, care)))
    }

    pub fn binary(&self, image: Arc<Image>) -> Binary {
        let suffix = image.member().map(Member::suffix).unwrap_or_default();
        let path = Text::from([self.map.plain_path().bytes(), suffix.bytes()].concat());
        let binary = Binary::new(image, path.as_path().to_owned(), self.root.clone());
        binary.meet_in(self.root.clone());
        binary
    }

    fn open(&self, candidate: &Path, care: Care) -> Result<Arc<Image>, Miss> {
        let map = self.map;
        let unreadable = |problem: &dyn Display| format!("the file couldn't be read: {problem}");
        let file =
            open_regular(candidate).map_err(|error| Miss::Unreachable(unreadable(&error)))?;
        let whole = LazyCell::new(|| Image::from_file(&file, candidate).map(Arc::new));
        let is_same = match &map.identity {
            FileIdentity::BuildId(id) => whole.as_ref().is_ok_and(|image| image.build_id() == id),
            &FileIdentity::Inode { inode, .. } => file
                .metadata()
                .is_ok_and(|found| self.has_inode(&found, inode, care.is_by_name)),
            FileIdentity::Unknown => false,
        };
        let has_head = |image: &Arc<Image>| head_checksum(image.bytes()) == map.head;
        if !is_same || (care.checks_head && map.head.is_some() && !whole.iter().any(has_head)) {
            let reason = "the file was replaced before it could be read";
            return Err(Miss::Unreachable(reason.to_owned()));
        }
        let is_whole = whole.iter().any(|it| it.explains(map.offset, map.length));
        let member = (!is_whole && care.searches_archive)
            .then(|| Image::member_at(&file, candidate, map.offset, map.length));
        match member.flatten() {
            Some(member) => Ok(Arc::new(member)),
            None => (*whole)
                .clone()
                .map_err(|problem| Miss::NoImage(unreadable(&problem))),
        }
    }

    fn has_inode(&self, found: &Metadata, inode: u64, is_by_name: bool) -> bool {
        let predates = |time: i64| {
            let mapped_at = self.mapped_at?;
            Some(time <= mapped_at.saturating_add(CLOCK_SLACK))
        };
        let changed = machine::changed(found);
        let is_rewritten =
            predates(changed) == Some(false) && predates(machine::modified(found)) == Some(false);
        // On overlayfs the kernel may report the inode of the layer below. A file untouched since
        // is still the one.
        let is_untouched = || {
            is_by_name
                && !self.map.is_deleted()
                && predates(changed.saturating_add(2 * CLOCK_SLACK)) == Some(true)
                && is_visible(self.stamp.tid)
        };
        (found.ino() == inode && !is_rewritten) || is_untouched()
    }
}

/// What the first attempt that reached the file found, or else why the first of all didn't.
fn first_of(attempts: impl Iterator<Item = Result<Arc<Image>, Miss>>) -> Result<Arc<Image>, Miss> {
    let mut first = None;
    for attempt in attempts {
        match attempt {
            Err(Miss::Unreachable(reason)) => _ = first.get_or_insert(reason),
            found => return found,
        }
    }
    Err(Miss::Unreachable(first.unwrap_or_default()))
}

/// Once a thread has gone, we can't tell whether its paths meant the same as ours.
fn is_visible(tid: i32) -> bool {
    Path::new(&format!("/proc/{tid}/root")).exists()
}

/// The vDSO is no file. Every 64-bit process has the same as we do; a 32-bit one's has to be read
/// from its memory.
pub fn read_vdso(tid: i32, map: &Map) -> Result<Binary, String> {
    let range = map.start.0..map.start.0.saturating_add(map.length);
    if map.start.0 >> 32 == 0 {
        Binary::vdso(&tid.to_string(), range)
    } else {
        Binary::own_vdso()
    }
}
