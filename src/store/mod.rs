//! Where segments are kept: writes them to a file, finds them there again, and makes a profile of
//! them.

mod destination;
mod dump;
mod file_sink;
mod format1;
mod format2;
mod late_names;
mod pipe;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustc_hash::FxHashSet;

pub use self::destination::{Destination, give_to_sudo_user};
pub use self::dump::dump;
pub use self::file_sink::FileSink;
pub use self::late_names::append_names;
pub use self::pipe::{Interrupted, PatientWriter};
use crate::analyses::KINDS;
use crate::format::chunk;
use crate::profile::{
    HEADER_STREAMS, Loader, MOST_EVENTS, Profile, StoredFile, StoredSegment, TABLE_STREAMS,
};
use crate::text::os_text;

/// Checks every chunk, and reads only what says what each segment is.
pub fn open(path: &Path, file: File) -> Result<StoredFile> {
    let scan = || {
        let mut stored = StoredFile {
            path: path.to_owned(),
            segments: Vec::new(),
            damaged_at: None,
        };
        match chunk::version(&file)? {
            ..=1 => format1::scan(file, &mut stored)?,
            _ => format2::scan(file, &mut stored)?,
        }
        if stored.segments.is_empty() {
            bail!(
                "the recording is damaged or cut short at its very start\nhint: record again, or \
                 use an intact copy"
            );
        }
        Ok(stored)
    };
    scan().with_context(|| format!("can't read {}", os_text(path)))
}

/// Reads one whole file.
pub fn read(path: &Path, file: File) -> Result<Profile> {
    load(vec![open(path, file)?], |_, _| Vec::new())
}

/// Merges files into one profile.
///
/// `times` is given when the profile starts, since 1970, and how long it lasts. It says which
/// stretches of that will be looked at; none means all. Segments that those don't need are left
/// unread.
pub fn load(
    files: Vec<StoredFile>,
    times: impl FnOnce(u64, u64) -> Vec<Range<u64>>,
) -> Result<Profile> {
    let segments = || files.iter().flat_map(|file| &file.segments);
    let events = segments().flat_map(|segment| &segment.header.run.events);
    if FxHashSet::from_iter(events.map(|event| &event.name)).len() > MOST_EVENTS {
        bail!(
            "the recordings have more than {MOST_EVENTS} events in all\nhint: read fewer of them at once"
        );
    }
    segments().for_each(note_unknown_streams);
    let started = segments()
        .map(|segment| segment.header.run.started)
        .min()
        .unwrap_or(0);
    let stretch = |segment: &StoredSegment| {
        let (delay, progress) = (
            segment.header.run.started - started,
            segment.progress.as_ref()?,
        );
        Some(progress.start.saturating_add(delay)..progress.elapsed.saturating_add(delay))
    };
    let times = times(
        started,
        segments()
            .filter_map(stretch)
            .map(|stretch| stretch.end)
            .max()
            .unwrap_or(0),
    );
    let overlaps = |stretch: Range<u64>| {
        times
            .iter()
            .any(|time| time.start <= stretch.end && stretch.start < time.end)
    };
    let can_skip = segments().all(is_local) && segments().filter_map(stretch).any(overlaps);
    let mut loader = Loader::default();
    for file in files {
        // The samples of an unfinished segment go on past its last status.
        let last = file.segments.last().map(|segment| segment.header.number);
        let is_unfinished = |segment: &StoredSegment| {
            Some(segment.header.number) == last
                && !segment
                    .progress
                    .as_ref()
                    .is_some_and(|progress| progress.finished)
        };
        loader.add(file, |segment| {
            !can_skip || is_unfinished(segment) || stretch(segment).is_none_or(overlaps)
        });
    }
    let mut profile = loader.finish(KINDS.iter().filter_map(|kind| kind.samples).collect());
    KINDS
        .iter()
        .try_for_each(|kind| (kind.load)(&mut profile))?;
    Ok(profile)
}

fn is_local(segment: &StoredSegment) -> bool {
    KINDS
        .iter()
        .all(|kind| kind.is_local || segment.chunks_with(kind.streams).is_empty())
}

fn note_unknown_streams(segment: &StoredSegment) {
    let is_known = |name: &str| {
        let of_kinds = KINDS.iter().flat_map(|kind| kind.streams);
        HEADER_STREAMS
            .iter()
            .chain(&TABLE_STREAMS)
            .chain(of_kinds)
            .any(|known| *known == name)
    };
    for name in segment.chunks.keys().filter(|name| !is_known(name)) {
        segment.skipped.note(format!("the stream {name}"));
    }
}
