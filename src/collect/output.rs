//! The collector's end of the naming and writing threads, and the limits on what goes there.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{Builder, JoinHandle};

use super::naming::{self, Job};
use super::segment::{Segment, Unnamed};
use super::settings::Settings;
use super::status::Status;
use super::writing::{Message, Sink, Writer};
use crate::format::{Content, Row};
use crate::profile::{Frame, Progress, SegmentHeader, write_progress};

/// The buffer is written out at this size at the latest, which keeps every chunk within the
/// format's limit.
const LARGEST_BUFFER: u64 = 16 << 20;

pub struct Output {
    header: SegmentHeader,
    samples_left: u64,
    buffer_size: usize,
    max_size: u64,
    status: Arc<Status>,
    writer: mpsc::SyncSender<Message>,
    namer: mpsc::Sender<Job>,
    /// Hears when the segment before this one has all its names.
    previous_is_named: Option<mpsc::Receiver<()>>,
    writing: JoinHandle<io::Result<()>>,
}

impl Output {
    pub fn start(
        sink: Box<dyn Sink>,
        settings: &Settings,
        status: Arc<Status>,
    ) -> io::Result<Self> {
        let header = SegmentHeader::first_of(settings.run.clone());
        let first = Writer::new(sink, header.content(), status.clone())?;
        let ((writer, messages), (namer, jobs)) = (mpsc::sync_channel(16), mpsc::channel());
        let named = writer.clone();
        Builder::new()
            .name("name".into())
            .stack_size(64 << 20)
            .spawn(move || naming::run(jobs, &named))?;
        let max_size = settings.max_size.unwrap_or(u64::MAX);
        Ok(Self {
            header,
            samples_left: settings.max_samples.unwrap_or(u64::MAX),
            // Small steps let the estimate of the file's size be corrected before it reaches the
            // limit.
            buffer_size: settings.buffer_size.min(LARGEST_BUFFER).min(max_size) as usize,
            max_size,
            status,
            writer,
            namer,
            previous_is_named: None,
            writing: Builder::new()
                .name("write".into())
                .spawn(move || first.run(messages))?,
        })
    }

    pub(super) fn status(&self) -> &Arc<Status> {
        &self.status
    }

    /// Whether a limit has been reached, so that no more samples are wanted.
    pub fn is_full(&self) -> bool {
        self.samples_left == 0
    }

    pub(super) fn count_sample(&mut self, event: u16) {
        self.samples_left -= u64::from(event == 0);
        self.status
            .samples
            .store(self.status.samples.load(Relaxed) + 1, Relaxed);
    }

    /// Asks for the recording to stop at a limit, and writes the buffer when it is full.
    #[inline]
    pub(super) fn watch(&mut self, segment: &mut Segment) {
        let expected = || {
            self.status.bytes.load(Relaxed)
                + self.status.in_flight.load(Relaxed)
                + segment.buffered_size()
        };
        if self.is_full() || (self.max_size != u64::MAX && expected() >= self.max_size) {
            self.samples_left = 0;
            self.status.wants_stop.store(true, Relaxed);
        }
        if segment.buffered_memory() >= self.buffer_size {
            self.write(segment, false);
        }
    }

    /// This waits when the sink does. After an error the writer is gone, and what is sent is
    /// dropped.
    pub(super) fn write(&mut self, segment: &mut Segment, with_status: bool) {
        let mut chunk = segment.take_chunk();
        if with_status {
            write_progress(segment.progress.clone(), &mut chunk.content);
        }
        if !chunk.content.is_empty() {
            self.status.in_flight.fetch_add(chunk.stored_size, Relaxed);
            let _ = self.writer.send(Message::Rows {
                content: chunk.content,
                estimate: chunk.stored_size,
            });
        }
        // The frames' chunk is on its way, so their names can't get ahead of it.
        for (id, Unnamed { module, frames }) in chunk.unnamed {
            self.status
                .in_flight
                .fetch_add(Frame::STORED_SIZE * frames.len() as u64, Relaxed);
            chunk.jobs.extend(Job::frames(&module, id, &frames));
        }
        if !chunk.jobs.is_empty() {
            chunk
                .jobs
                .into_iter()
                .for_each(|job| drop(self.namer.send(job)));
            self.flush_names();
        }
    }

    /// Also makes the naming thread let go of the modules that have been closed. If that thread has
    /// crashed, the recording stops.
    pub(super) fn flush_names(&self) {
        if self.namer.send(Job::Flush).is_err() {
            self.status.wants_stop.store(true, Relaxed);
        }
    }

    /// All of the segment before has been written.
    pub(super) fn open_segment(&mut self, start: u64) {
        let (reached, is_named) = mpsc::channel();
        let _ = self
            .previous_is_named
            .replace(is_named)
            .map(|earlier| earlier.recv());
        self.header = self.header.next(start);
        let _ = self
            .writer
            .send(Message::OpenSegment(self.header.content()));
        let _ = self.namer.send(Job::CloseSegment(reached));
        self.flush_names();
    }

    /// Waits until everything is named and written, and gives the sink's first error.
    pub(super) fn finish(self, progress: Progress) -> io::Result<()> {
        // The last status goes by way of the naming thread, so that a finished file has all its
        // names.
        let mut status = Content::default();
        write_progress(progress, &mut status);
        let _ = self.namer.send(Job::Finish(status));
        drop(self.writer);
        self.writing
            .join()
            .map_err(|_| io::Error::other("the recorder crashed"))?
    }
}
