//! Connects the thread that drains the rings to the one that collects, through a queue of bounded size.
//!
//! Collecting opens files and may wait for the disk. Draining only copies, so it never falls behind the kernel for that.

use std::io::{self, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};

use super::collector::Collector;
use super::output::{Output, Written};
use super::{Gauges, Settings};
use crate::machine;
use crate::pattern::Pattern;
use crate::profile::{Count, Writer};
use crate::records::{Batch, Input, Marker, Record};
use crate::sampler::{CallCounter, CallNews, CallOptions, Sink};
use crate::units::{counted, show_size};

/// Samples that would take the queue past this are dropped and counted as lost. Task records may take twice as much,
/// and markers half.
const QUEUE_BYTES: usize = 128 << 20;

/// A batch is handed over at this size, while it is still in the cache.
const BATCH_BYTES: usize = 256 << 10;

/// With the time that a record can spend in its ring, this keeps the file less than a second behind.
const FLUSH_NANOSECONDS: u64 = 700_000_000;

/// With room for the record that fills it.
fn new_batch() -> Batch {
    Batch::with_capacity(BATCH_BYTES + (128 << 10))
}

enum Message {
    /// With the time at which it was sent.
    Inputs(Batch, u64),
    Calls(CallNews),
    NextRun(u64),
    Finish(u64, Vec<Count>),
}

pub struct Pipeline<W> {
    batch: Batch,
    /// Of task records, of samples and of markers.
    dropped: [u64; 3],
    /// The threads whose last marker was dropped.
    interrupted: rustc_hash::FxHashSet<i32>,
    queued: Arc<AtomicUsize>,
    queue: mpsc::Sender<Message>,
    /// Emptied batches come back to be used again.
    spares: mpsc::Receiver<Batch>,
    gauges: Arc<Gauges>,
    pub counter: Option<CallCounter>,
    collecting: JoinHandle<()>,
    written: Written<W>,
}

impl<W: Write + Send + 'static> Pipeline<W> {
    pub fn start(writer: Writer<W>, settings: Settings, gauges: Arc<Gauges>) -> io::Result<Self> {
        let (output, written) = Output::start(writer, &settings, gauges.clone())?;
        let ((queue, messages), (returns, spares)) = (mpsc::channel(), mpsc::sync_channel(16));
        let queued = Arc::new(AtomicUsize::new(0));
        let backlog = queued.clone();
        let collecting = Builder::new().name("collect".into()).spawn(move || {
            let mut flushed = settings.origin.0;
            let mut collector = Collector::new(settings, output);
            for message in messages {
                match message {
                    Message::Calls(news) => collector.counting.accept(news, &mut collector.output),
                    Message::NextRun(now) => collector.next_run(now),
                    Message::Finish(now, counts) => return collector.finish(now, counts),
                    Message::Inputs(mut batch, now) => {
                        let size = batch.size();
                        batch.drain(|input| collector.accept(input));
                        backlog.fetch_sub(size, Relaxed);
                        let _ = returns.try_send(batch);
                        if now.saturating_sub(flushed) >= FLUSH_NANOSECONDS {
                            collector.flush(now);
                            flushed = now;
                        }
                    }
                }
            }
        })?;
        Ok(Self {
            batch: new_batch(),
            dropped: [0; 3],
            interrupted: Default::default(),
            queued,
            queue,
            spares,
            gauges,
            counter: None,
            collecting,
            written,
        })
    }

    /// `processes` are those of `--process`.
    pub fn count_calls(
        &mut self,
        options: CallOptions,
        processes: Vec<Pattern>,
        is_counting: bool,
    ) -> anyhow::Result<()> {
        let queue = self.queue.clone();
        self.counter = Some(CallCounter::start(options, processes, is_counting, move |news| {
            drop(queue.send(Message::Calls(news)))
        })?);
        Ok(())
    }

    /// What follows belongs to another run of the command.
    pub fn next_run(&mut self) {
        self.end_round();
        self.counter.iter().for_each(|counter| counter.harvest(None));
        let _ = self.queue.send(Message::NextRun(machine::monotonic_now()));
    }

    /// Waits until everything is named and written. `ended` is when sampling did.
    pub fn finish(mut self, ended: u64, counts: Vec<Count>) -> io::Result<Writer<W>> {
        self.end_round();
        self.counter.take().into_iter().for_each(CallCounter::finish);
        let _ = self.queue.send(Message::Finish(ended, counts));
        let crashed = |_| io::Error::other("the recorder crashed");
        self.collecting.join().map_err(crashed)?;
        self.written.join().map_err(crashed)?
    }
}

impl<W> Sink for Pipeline<W> {
    fn accept(&mut self, input: Input<'_>) {
        let (kind, limit) = match input.record {
            Record::Sample(_) => (1, QUEUE_BYTES),
            Record::Marker(_) => (2, QUEUE_BYTES / 2),
            _ => (0, 2 * QUEUE_BYTES),
        };
        if self.queued.load(Relaxed) > limit {
            self.interrupted.extend((kind == 2).then_some(input.stamp.tid));
            return self.dropped[kind] += 1;
        }
        if kind == 2 && !self.interrupted.is_empty() && self.interrupted.remove(&input.stamp.tid) {
            self.batch.push(Input { stamp: input.stamp, record: Record::Marker(Marker::total_gap()) });
        }
        self.batch.push(input);
        if self.batch.size() >= BATCH_BYTES {
            self.end_round();
        }
    }

    fn end_round(&mut self) {
        if let [tasks, samples, markers] = std::mem::take(&mut self.dropped)
            && tasks + samples + markers > 0
        {
            for record in [Record::LostTaskRecords(tasks), Record::LostSamples(samples), Record::LostMarkers(markers)] {
                self.batch.push(Input { stamp: Default::default(), record });
            }
        }
        let batch = std::mem::replace(&mut self.batch, self.spares.try_recv().unwrap_or_else(|_| new_batch()));
        self.queued.fetch_add(batch.size(), Relaxed);
        if self.queue.send(Message::Inputs(batch, machine::monotonic_now())).is_err() {
            self.gauges.wants_stop.store(true, Relaxed);
        }
    }

    fn wants_stop(&self) -> bool {
        self.gauges.wants_stop.load(Relaxed)
    }

    fn set_paused(&mut self, is_paused: bool) {
        if self.gauges.is_paused.swap(is_paused, Relaxed) != is_paused {
            self.counter.iter().for_each(|counter| counter.harvest(Some(!is_paused)));
        }
    }

    fn progress(&self) -> String {
        self.gauges.describe()
    }
}

impl Gauges {
    pub fn describe(&self) -> String {
        let (samples, size) = (counted(self.samples.load(Relaxed), "sample"), show_size(self.bytes.load(Relaxed)));
        match self.lost.load(Relaxed) {
            0 => format!("{samples}, {size}"),
            lost => format!("{samples}, {} lost, {size}", crate::units::show_count(lost)),
        }
    }
}
