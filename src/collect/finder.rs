//! Gets the image behind a mapping from the best place that has it: a path, a descriptor, or the
//! process's memory.

use std::sync::Arc;

use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::copy::{self, Failure, Resident};
use super::locate::{Miss, Wanted};
use crate::elf::Image;
use crate::machine;
use crate::records::{FileIdentity, Map, Stamp};
use crate::sampler::{all_mappings, descriptors, living_thread, parent_of, read_memory};
use crate::symbolize::Binary;
use crate::text::Text;

/// A runtime maps its generated code from a memfd thousands of times. After this many searches of
/// a file that found no image, they become ever rarer.
const FREE_MISSES: u32 = 8;
const MOST_MISSED: usize = 1024;

/// A copy that only its inode's number ties to the mapping. The next file can get that number, and
/// `/proc` doesn't show the generation that tells them apart.
struct Unproven {
    pid: i32,
    map: Map,
    copied_at: u64,
}

#[derive(Default)]
pub struct Finder {
    /// By pid and path.
    misses: FxHashMap<(i32, Text), u32>,
    unproven: Vec<Unproven>,
}

impl Finder {
    /// `copies` were made earlier for mappings of the same path and identity.
    pub fn find(&mut self, wanted: &Wanted<'_>, copies: &[Arc<Image>]) -> Result<Binary, Miss> {
        let (map, key) = (wanted.map, (wanted.stamp.pid, wanted.map.path.clone()));
        let misses = self.misses.get(&key).copied().unwrap_or(0);
        let is_elf = matches!(map.identity, FileIdentity::BuildId(_)) || map.head.is_some();
        let is_due = misses < FREE_MISSES || misses.is_power_of_two();
        let found = match wanted.open_by_path(is_due) {
            Err(Miss::Unreachable(reason)) if is_due || is_elf => {
                self.search_process(wanted, copies, reason)
            }
            Err(Miss::Unreachable(reason)) => Err(Miss::NoImage(reason)),
            found => found,
        };
        match &found {
            Ok(image) if image.explains(map.offset, map.length) => _ = self.misses.remove(&key),
            Err(Miss::Unreachable(_)) => {}
            _ => {
                if self.misses.len() >= MOST_MISSED {
                    self.misses.clear();
                }
                self.misses.insert(key, misses.saturating_add(1));
            }
        }
        found.map(|image| wanted.binary(image))
    }

    fn search_process(
        &mut self,
        wanted: &Wanted<'_>,
        copies: &[Arc<Image>],
        reason: String,
    ) -> Result<Arc<Image>, Miss> {
        let (Stamp { pid, tid, .. }, map) = (wanted.stamp, wanted.map);
        let tid = living_thread(pid, tid);
        // Listing the mappings can take milliseconds. A recorder that is behind would only fall
        // further behind, for each library that has gone already.
        let mapper = tid.filter(|&tid| is_mapped(tid, map));
        match tid.map(|tid| open_held(wanted, tid, mapper.is_some())) {
            Some(Err(Miss::Unreachable(_))) | None => {}
            Some(found) => return found,
        }
        let copied = match (&map.identity, copies.first()) {
            (FileIdentity::BuildId(_), Some(copy)) => Ok(copy.clone()),
            _ => mapper
                .ok_or(Failure::Gone)
                .and_then(|tid| self.copy(wanted.stamp, tid, map, copies)),
        };
        copied.map_err(|failure| match failure {
            Failure::NoImage => Miss::NoImage(format!("{reason}; what it maps is no ELF image")),
            Failure::Gone => Miss::Unreachable(format!(
                "{reason}; it was unmapped before it could be copied from memory"
            )),
            Failure::Unreadable(error) => {
                Miss::Unreachable(format!("{reason}; nor could the process's memory: {error}"))
            }
        })
    }

    fn copy(
        &mut self,
        stamp: Stamp,
        tid: i32,
        map: &Map,
        copies: &[Arc<Image>],
    ) -> Result<Arc<Image>, Failure> {
        let resident = Resident::find(tid, map)?;
        let image = match copies.iter().find(|copy| resident.is_build_of(copy)) {
            Some(copy) => copy.clone(),
            None => Arc::new(resident.copy(map)?),
        };
        if let FileIdentity::Inode {
            generation: 1.., ..
        } = map.identity
        {
            self.unproven.push(Unproven {
                pid: stamp.pid,
                map: map.clone(),
                copied_at: machine::monotonic_now(),
            });
        }
        Ok(image)
    }

    /// Whether this mapping shows that a copy was made too late, and is of its file instead.
    pub fn was_overtaken_by(&mut self, stamp: Stamp, map: &Map) -> bool {
        self.unproven.retain(|copy| copy.copied_at > stamp.time);
        self.unproven.iter().any(|copy| {
            copy.pid == stamp.pid
                && copy.map.overlaps(map)
                && copy.map.plain_path() == map.plain_path()
                && copy.map.identity != map.identity
        })
    }
}

/// Whether anything readable is there, or that can't be ruled out.
fn is_mapped(tid: i32, map: &Map) -> bool {
    read_memory(tid, map.start, 1, &mut Vec::new()) != Err(Errno::EFAULT)
}

/// Opens the file under the name that it has been given since, or through a descriptor.
fn open_held(wanted: &Wanted<'_>, tid: i32, is_mapped: bool) -> Result<Arc<Image>, Miss> {
    let listed = if is_mapped {
        all_mappings(tid)
    } else {
        Vec::new()
    };
    let now = copy::position_of(&listed, wanted.map).map(|index| &listed[index]);
    let renamed = now.filter(|now| !now.is_deleted());
    let paths = renamed.into_iter().map(|now| now.path.as_path().to_owned());
    // A process that was handed a memfd may have closed it, while its parent hasn't.
    let parent = std::iter::once_with(|| parent_of(tid)).flatten();
    let held = [tid].into_iter().chain(parent).filter_map(descriptors);
    let links = held
        .flatten()
        .filter(|descriptor| wanted.map.is_called(&descriptor.target))
        .map(|descriptor| descriptor.link);
    wanted.open_any(paths.chain(links))
}
