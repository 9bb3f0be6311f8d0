//! Reads the streams that a profile leaves where they are stored.

use anyhow::{Result, anyhow};

use super::merged::{Profile, Segment};
use super::{Progress, Sample, SampleBuffer, SegmentIds};
use crate::format::Blocks;
use crate::text::os_text;

impl Profile {
    fn read_chunk(
        &self,
        segment: &Segment,
        offset: u64,
        read: impl FnOnce(&mut Blocks<'_>) -> Option<()>,
    ) -> Result<()> {
        segment
            .stored
            .blocks(offset)
            .and_then(|mut blocks| read(&mut blocks))
            .ok_or_else(|| {
                let path = os_text(&self.recordings[segment.recording].path);
                anyhow!(
                    "{path} is damaged at byte {offset}\nhint: record again, or use an intact copy"
                )
            })
    }

    fn chunks_with<'a>(&'a self, streams: &'a [&str]) -> impl Iterator<Item = (&'a Segment, u64)> {
        let of_segment = |segment: &'a Segment| {
            segment
                .stored
                .chunks_with(streams)
                .into_iter()
                .map(move |at| (segment, at))
        };
        self.segments.iter().flat_map(of_segment)
    }

    /// Visits the chunks that have rows of these streams, in order, each with its segment's ids and
    /// last status. `visit` gives `None` for one that makes no sense.
    pub fn for_each_chunk(
        &self,
        streams: &[&str],
        mut visit: impl FnMut(&mut Blocks<'_>, &SegmentIds, Option<&Progress>) -> Option<()>,
    ) -> Result<()> {
        self.chunks_with(streams).try_for_each(|(segment, offset)| {
            self.read_chunk(segment, offset, |blocks| {
                visit(blocks, &segment.ids, segment.stored.progress.as_ref())
            })
        })
    }

    fn sample_stream_names(&self) -> Vec<&'static str> {
        self.sample_streams
            .iter()
            .map(|stream| stream.name)
            .collect()
    }

    pub fn sample_chunk_count(&self) -> usize {
        self.chunks_with(&self.sample_stream_names()).count()
    }

    /// Visits the samples of every `step`th chunk from `first` on, so that threads can share the
    /// work.
    pub fn for_each_sample(
        &self,
        first: usize,
        step: usize,
        mut visit: impl FnMut(&Sample),
    ) -> Result<()> {
        let mut visit_all = |samples: &[Sample]| samples.iter().for_each(&mut visit);
        let (names, mut samples) = (
            self.sample_stream_names(),
            SampleBuffer::new(&mut visit_all),
        );
        for (segment, offset) in self.chunks_with(&names).skip(first).step_by(step) {
            self.read_chunk(segment, offset, |blocks| {
                self.sample_streams
                    .iter()
                    .try_for_each(|stream| (stream.read)(blocks, &segment.ids, self, &mut samples))
            })?;
            samples.flush();
        }
        if first == 0 {
            self.derived_samples.iter().for_each(visit);
        }
        Ok(())
    }
}
