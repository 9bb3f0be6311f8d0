//! Connects the thread that drains the rings to the one that collects, through a queue of bounded
//! size.
//!
//! Collecting opens files and may wait for the disk. Draining only copies, so it never falls behind
//! the kernel for that.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};

use rustc_hash::FxHashSet;

use super::analysis::StartAnalyses;
use super::collector::Collector;
use super::output::Output;
use super::settings::Settings;
use super::status::Status;
use crate::machine;
use crate::profile::Progress;
use crate::records::{Batch, Data, Input, MOST_LAG, Marker, Record, Stamp};
use crate::sampler::{Consumer, SwitchLoss};

/// Samples that would take the queue past this are dropped and counted as lost. Task records may
/// take twice as much, and markers half.
const QUEUE_BYTES: usize = 128 << 20;

/// A batch is handed over at this size, while it is still in the cache.
const BATCH_BYTES: usize = 256 << 10;

/// With the time that a record can spend in its ring, this keeps the file less than a second
/// behind.
const FLUSH_NANOSECONDS: u64 = 700_000_000;

/// With room for the record that fills it.
fn new_batch() -> Batch {
    Batch::with_capacity(BATCH_BYTES + (128 << 10))
}

enum Message {
    Inputs { batch: Batch, sent_at: u64 },
    Data(Data),
    NextRun { start: u64 },
    Finish { ended: u64, totals: Box<Progress> },
}

/// What didn't fit in the queue during this round.
#[derive(Default, PartialEq)]
struct Dropped {
    task_records: u64,
    samples: u64,
    markers: u64,
    switches: u64,
}

pub struct Pipeline {
    batch: Batch,
    dropped: Dropped,
    /// The threads whose last marker was dropped.
    interrupted: FxHashSet<i32>,
    /// Whether the last context switch was.
    is_in_gap: bool,
    queued: Arc<AtomicUsize>,
    queue: mpsc::Sender<Message>,
    /// Emptied batches come back to be used again.
    spares: mpsc::Receiver<Batch>,
    status: Arc<Status>,
    collecting: JoinHandle<io::Result<()>>,
}

fn crashed() -> io::Error {
    io::Error::other("the recorder crashed")
}

impl Pipeline {
    pub fn start(settings: Settings, output: Output, analyses: StartAnalyses) -> io::Result<Self> {
        let ((queue, messages), (returns, spares)) = (mpsc::channel(), mpsc::sync_channel(16));
        let (queued, status) = (Arc::new(AtomicUsize::new(0)), output.status().clone());
        let backlog = queued.clone();
        let collecting = Builder::new().name("collect".into()).spawn(move || {
            let mut flushed = settings.origin;
            let mut collector = Collector::new(settings, output, analyses);
            for message in messages {
                match message {
                    Message::Data(data) => collector.accept(&Input {
                        stamp: Stamp::default(),
                        record: Record::Data(data),
                    }),
                    Message::NextRun { start } => collector.next_run(start),
                    Message::Finish { ended, totals } => {
                        return collector.finish(ended, *totals);
                    }
                    Message::Inputs { mut batch, sent_at } => {
                        let size = batch.size();
                        batch.drain(|input| collector.accept(&input));
                        backlog.fetch_sub(size, Relaxed);
                        let _ = returns.try_send(batch);
                        collector.release_files(sent_at.saturating_sub(MOST_LAG));
                        if sent_at.saturating_sub(flushed) >= FLUSH_NANOSECONDS
                            || collector.is_overfull(sent_at)
                        {
                            collector.flush(sent_at);
                            flushed = sent_at;
                        }
                    }
                }
            }
            Err(crashed())
        })?;
        let (dropped, interrupted) = Default::default();
        Ok(Self {
            batch: new_batch(),
            dropped,
            interrupted,
            is_in_gap: false,
            queued,
            queue,
            spares,
            status,
            collecting,
        })
    }

    /// For a source with threads of its own. What it sends is never dropped, and can overtake the
    /// rings' records.
    pub fn side_entrance(&self) -> impl Fn(Data) + Send + Sync + use<> {
        let queue = self.queue.clone();
        move |data| drop(queue.send(Message::Data(data)))
    }

    /// What follows belongs to another run of the command.
    pub fn next_run(&mut self) {
        self.end_round();
        let _ = self.queue.send(Message::NextRun {
            start: machine::monotonic_now(),
        });
    }

    /// Waits until everything is named and written. `ended` is when sampling did.
    pub fn finish(mut self, ended: u64, totals: Progress) -> io::Result<()> {
        self.end_round();
        let _ = self.queue.send(Message::Finish {
            ended,
            totals: Box::new(totals),
        });
        self.collecting.join().map_err(|_| crashed())?
    }
}

impl Consumer for Pipeline {
    fn accept(&mut self, input: Input<'_>) {
        let is_marker = matches!(input.record, Record::Marker(_));
        let is_switch = matches!(input.record, Record::SwitchIn | Record::SwitchOut { .. });
        let (dropped, limit) = match input.record {
            _ if is_switch => (&mut self.dropped.switches, 2 * QUEUE_BYTES),
            // Without them a wait only lacks its culprit.
            Record::Clue(_) if self.queued.load(Relaxed) > QUEUE_BYTES => return,
            // These are few, and say what to make of the others.
            Record::Sampling(_) | Record::Data(_) => (&mut self.dropped.task_records, usize::MAX),
            Record::Sample(_) => (&mut self.dropped.samples, QUEUE_BYTES),
            Record::Marker(_) => (&mut self.dropped.markers, QUEUE_BYTES / 2),
            _ => (&mut self.dropped.task_records, 2 * QUEUE_BYTES),
        };
        let is_dropped = self.queued.load(Relaxed) > limit;
        if is_switch && std::mem::replace(&mut self.is_in_gap, is_dropped) != is_dropped {
            let edge = if is_dropped {
                SwitchLoss::GapOpens
            } else {
                SwitchLoss::GapCloses
            };
            self.batch.push(edge.at(input.stamp.time));
        }
        if is_dropped {
            self.interrupted
                .extend(is_marker.then_some(input.stamp.tid));
            return *dropped += 1;
        }
        if is_marker && !self.interrupted.is_empty() && self.interrupted.remove(&input.stamp.tid) {
            self.batch.push(Input {
                stamp: input.stamp,
                record: Record::Marker(Marker::total_gap()),
            });
        }
        self.batch.push(input);
        if self.batch.size() >= BATCH_BYTES {
            self.end_round();
        }
    }

    fn end_round(&mut self) {
        if self.dropped != Dropped::default() {
            let Dropped {
                task_records,
                samples,
                markers,
                switches,
            } = std::mem::take(&mut self.dropped);
            log::debug!(
                "the queue is full: dropped {samples} samples, {markers} markers, {switches} \
                 switches and {task_records} others"
            );
            for record in [
                Record::LostTaskRecords(task_records),
                Record::LostSamples(samples),
                Record::LostMarkers(markers),
                SwitchLoss::Count(switches).record(),
            ] {
                self.batch.push(Input {
                    stamp: Stamp::default(),
                    record,
                });
            }
        }
        let batch = std::mem::replace(
            &mut self.batch,
            self.spares.try_recv().unwrap_or_else(|_| new_batch()),
        );
        self.queued.fetch_add(batch.size(), Relaxed);
        if self
            .queue
            .send(Message::Inputs {
                batch,
                sent_at: machine::monotonic_now(),
            })
            .is_err()
        {
            self.status.wants_stop.store(true, Relaxed);
        }
    }

    fn wants_stop(&self) -> bool {
        self.status.wants_stop.load(Relaxed)
    }

    fn set_paused(&mut self, is_paused: bool) {
        self.status.is_paused.store(is_paused, Relaxed);
    }

    fn progress(&self) -> String {
        self.status.describe()
    }
}
