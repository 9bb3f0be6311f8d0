//! Adds names to a recording that is finished.

use std::fs::File;
use std::io::{self, Write};

use crate::format::{Content, Encoder};
use crate::profile::{FrameId, Names, Profile};

/// `profile` is that of `file` alone, and `names` use its ids. They go into a segment without
/// samples, whose frames a reader finds to be those of the earlier ones.
pub fn append_names(mut file: &File, profile: &Profile, mut names: Names) -> io::Result<()> {
    let Some(recording) = profile.recordings.last() else {
        return Ok(());
    };
    let mut content = Content::default();
    content.extend(profile.modules.iter().cloned());
    for (index, chain) in names.chains.iter_mut().enumerate() {
        content
            .push(profile.frames[std::mem::replace(&mut chain.frame, FrameId::new(index)).index()]);
    }
    names.write(&mut content);
    let (mut encoder, header) = (
        Encoder::new()?,
        recording.last_segment.next(recording.progress.elapsed),
    );
    file.write_all(
        &[
            encoder.open_segment(header.content())?,
            encoder.continue_segment(content)?,
        ]
        .concat(),
    )
}
