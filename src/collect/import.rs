//! Turns a perf.data file into a recording. Unlike a live run it can wait for the collector, so nothing is dropped.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Result, anyhow};

use super::collector::{Collector, Settings};
use super::output::{Gauges, Output};
use super::past::Past;
use crate::perf_data::{Description, Reader, Source};
use crate::profile::{Chunk, Writer};
use crate::symbolize::Search;

/// How many inputs come between two flushes, which also let go of the tasks that have ended.
const FLUSH_INPUTS: u64 = 200_000;

pub struct Import {
    pub source: Source,
    /// When the file was last written, in nanoseconds since 1970, and its owner.
    pub written: u64,
    pub owner: u32,
    pub search: Search,
}

/// `progress` hears how many bytes have been read, and of how many if that is known.
pub fn import(import: Import, file: File, mut progress: impl FnMut(u64, Option<u64>)) -> Result<Writer<File>> {
    let cannot_write =
        |error| anyhow!("can't write the recording: {error}\nhint: free some space, or choose another place");
    let (mut reader, Description { run, origin, has_default_clock, features }) =
        Reader::open(import.source, import.written)?;
    let settings =
        Settings { stacks: run.stacks, origin: (origin, run.started), buffer_size: 4 << 20, ..Settings::default() };
    let mut writer = Writer::new(file).map_err(cannot_write)?;
    writer.write(&Chunk::Run(run)).map_err(cannot_write)?;
    let gauges = Arc::new(Gauges::default());
    let (output, written) = Output::start(writer, &settings, gauges.clone())?;
    let mut collector = Collector::new(settings, output);
    collector.modules.past =
        Some(Box::new(Past::new(import.search, features, has_default_clock, import.written, import.owner)));
    let (mut count, mut latest) = (0_u64, origin);
    while reader.advance(|input| {
        (count, latest) = (count + 1, latest.max(input.stamp.time));
        collector.accept(input);
        // Most addresses turn up early, and a flush lets the naming thread start on them.
        if count % FLUSH_INPUTS == 0 || (count >= 256 && count.is_power_of_two()) {
            collector.flush(latest);
        }
    })? && !gauges.wants_stop.load(std::sync::atomic::Ordering::Relaxed)
    {
        let (read, size) = reader.progress();
        progress(read, size);
    }
    collector.output.progress.imported = Some(reader.finish());
    collector.finish(latest, Vec::new());
    written.join().map_err(|_| anyhow!("the import crashed"))?.map_err(cannot_write)
}
