//! Opens the very file that a process mapped, even if that is in a container or has been deleted
//! since.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use crate::elf::Image;
use crate::machine;
use crate::records::{FileIdentity, Map};
use crate::sampler::root_of;
use crate::symbolize::Binary;
use crate::untrusted::under;

/// File times come from a coarser clock than ours, which may also be adjusted a little.
pub const CLOCK_SLACK: i64 = 20_000_000;

/// `mapped_at` is in nanoseconds since 1970. The error is the reason, worded for the user.
pub fn open_mapped(tid: i32, map: &Map, mapped_at: Option<i64>) -> Result<Binary, String> {
    let (root, path) = (root_of(tid), map.plain_path());
    let is_same = |image: &Image, is_by_name: bool| match (&map.identity, image.metadata()) {
        (FileIdentity::BuildId(id), _) => image.build_id() == id,
        (FileIdentity::Inode { inode, .. }, Some(found)) => {
            let predates = |time: i64| {
                mapped_at.map(|mapped_at| time <= mapped_at.saturating_add(CLOCK_SLACK))
            };
            let changed = machine::changed(found);
            let is_rewritten = predates(changed) == Some(false)
                && predates(machine::modified(found)) == Some(false);
            // On overlayfs the kernel may report the inode of the layer below. A file untouched
            // since is still the one.
            let is_untouched = is_by_name
                && path == map.path
                && predates(changed.saturating_add(2 * CLOCK_SLACK)) == Some(true);
            (found.ino() == *inode && !is_rewritten) || is_untouched
        }
        _ => false,
    };
    let candidates = [
        under(&root, path.as_path()),
        format!("/proc/{tid}/exe").into(),
        format!(
            "/proc/{tid}/map_files/{:x}-{:x}",
            map.start.0,
            map.start.0.wrapping_add(map.length)
        )
        .into(),
        path.as_path().to_owned(),
    ];
    let mut reason = None;
    for (index, candidate) in candidates.iter().enumerate() {
        match Image::open(candidate) {
            Ok(image) if is_same(&image, index == 0 && is_visible(tid)) => {
                let binary = Binary::new(Arc::new(image), path.as_path().to_owned(), root.clone());
                binary.meet_in(root);
                return Ok(binary);
            }
            Ok(_) => {
                reason.get_or_insert("the file was replaced before it could be read".to_owned())
            }
            Err(problem) => reason.get_or_insert(format!("the file couldn't be read: {problem}")),
        };
    }
    Err(reason.unwrap_or_default())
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
