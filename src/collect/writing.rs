//! The thread that packs rows into chunks and gives them to the sink, one whole segment after
//! another.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};

use super::status::Status;
use crate::format::{Content, Encoder};

/// Takes segments, chunk by chunk. It may be slow: what waits for it is bounded, and never the
/// drain.
pub trait Sink: Send {
    /// The segment before, if there was one, is complete.
    fn open_segment(&mut self, header: &[u8]) -> io::Result<()>;

    fn append(&mut self, chunk: &[u8]) -> io::Result<()>;
}

/// An estimate is what [`Status::in_flight`] was raised by.
pub enum Message {
    /// These two come from the collector.
    OpenSegment(Content),
    Rows {
        content: Content,
        estimate: u64,
    },
    /// These come from the naming thread, which may still be busy with the segment before.
    Names {
        content: Content,
        estimate: u64,
    },
    CloseSegment,
    Finish(Content),
}

pub struct Writer {
    sink: Box<dyn Sink>,
    encoder: Encoder,
    status: Arc<Status>,
}

impl Writer {
    /// Opens the first segment, so that a sink which doesn't work fails before anything is started.
    pub fn new(sink: Box<dyn Sink>, header: Content, status: Arc<Status>) -> io::Result<Self> {
        let mut writer = Self {
            sink,
            encoder: Encoder::new()?,
            status,
        };
        writer.write(Message::OpenSegment(header)).map(|()| writer)
    }

    pub fn run(mut self, messages: mpsc::Receiver<Message>) -> io::Result<()> {
        self.write_all(messages)
            .inspect_err(|_| self.status.wants_stop.store(true, Relaxed))
    }

    fn write_all(&mut self, messages: mpsc::Receiver<Message>) -> io::Result<()> {
        // The start of the next segment waits here for the last names of this one.
        let mut held = Vec::new();
        for message in messages {
            match message {
                Message::OpenSegment(_) => held.push(message),
                Message::Rows { .. } if !held.is_empty() => held.push(message),
                Message::CloseSegment => {
                    held.drain(..).try_for_each(|message| self.write(message))?
                }
                Message::Finish(_) => return self.write(message),
                Message::Rows { .. } | Message::Names { .. } => self.write(message)?,
            }
        }
        held.into_iter()
            .try_for_each(|message| self.write(message))?;
        Err(io::Error::other("the recorder crashed"))
    }

    fn write(&mut self, message: Message) -> io::Result<()> {
        let (content, estimate) = match message {
            Message::OpenSegment(header) => {
                let chunk = self.encoder.open_segment(header)?;
                self.status.bytes.fetch_add(chunk.len() as u64, Relaxed);
                return self.sink.open_segment(&chunk);
            }
            Message::Rows { content, estimate } | Message::Names { content, estimate } => {
                (content, estimate)
            }
            Message::Finish(content) => (content, 0),
            Message::CloseSegment => return Ok(()),
        };
        let chunk = self.encoder.continue_segment(content)?;
        self.sink.append(&chunk)?;
        self.status.bytes.fetch_add(chunk.len() as u64, Relaxed);
        self.status.in_flight.fetch_sub(estimate, Relaxed);
        Ok(())
    }
}
