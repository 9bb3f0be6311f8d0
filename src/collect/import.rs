//! Turns a perf.data file into a recording. Unlike a live run it can wait for the collector, so
//! nothing is dropped.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, anyhow};

use super::analysis::StartAnalyses;
use super::collector::Collector;
use super::output::Output;
use super::recorded_machine::RecordedMachine;
use super::settings::Settings;
use super::status::Status;
use super::writing::Sink;
use crate::perf_data::{Description, Reader, Source};
use crate::profile::Progress;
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
pub fn import(
    import: Import,
    analyses: StartAnalyses,
    sink: Box<dyn Sink>,
    mut progress: impl FnMut(u64, Option<u64>),
) -> Result<()> {
    let cannot_write = |error| {
        anyhow!(
            "can't write the recording: {error}\nhint: free some space, or choose another place"
        )
    };
    let (
        mut reader,
        Description {
            run,
            origin,
            has_default_clock,
            features,
        },
    ) = Reader::open(import.source, import.written)?;
    let settings = Settings {
        run,
        origin,
        buffer_size: 4 << 20,
        ..Settings::default()
    };
    let status = Arc::new(Status::default());
    let output = Output::start(sink, &settings, status.clone()).map_err(cannot_write)?;
    let machine = RecordedMachine::new(
        import.search,
        features,
        has_default_clock,
        import.written,
        import.owner,
    );
    let mut collector = Collector::for_import(machine, settings, output, analyses);
    let (mut count, mut latest) = (0_u64, origin);
    while reader.advance(|input| {
        (count, latest) = (count + 1, latest.max(input.stamp.time));
        collector.accept(&input);
        // Most addresses turn up early, and a flush lets the naming thread start on them.
        if count % FLUSH_INPUTS == 0 || (count >= 256 && count.is_power_of_two()) {
            collector.flush(latest);
            collector.release_files(latest);
        }
    })? && !status.wants_stop.load(Relaxed)
    {
        let (read, size) = reader.progress();
        progress(read, size);
    }
    let totals = Progress {
        imported: Some(reader.finish()),
        ..Progress::default()
    };
    collector.finish(latest, totals).map_err(cannot_write)
}
