//! Rows of any streams, on their way into one chunk.

use std::any::{Any, TypeId};

use super::builder::ChunkBuilder;
use super::row::Row;

trait AnyRows: Any + Send {
    fn encode(&mut self, chunk: &mut ChunkBuilder<'_>);
}

impl<R: Row> AnyRows for Vec<R> {
    fn encode(&mut self, chunk: &mut ChunkBuilder<'_>) {
        chunk.add(self);
    }
}

struct Stream {
    row_type: TypeId,
    rows: Box<dyn AnyRows>,
}

#[derive(Default)]
pub struct Content {
    streams: Vec<Stream>,
}

impl Content {
    fn rows<R: Row>(&mut self) -> &mut Vec<R> {
        let row_type = TypeId::of::<R>();
        let index = self
            .streams
            .iter()
            .position(|stream| stream.row_type == row_type)
            .unwrap_or_else(|| {
                self.streams.push(Stream {
                    row_type,
                    rows: Box::new(Vec::<R>::new()),
                });
                self.streams.len() - 1
            });
        (&mut *self.streams[index].rows as &mut dyn Any)
            .downcast_mut()
            .expect("the stream was found by its type")
    }

    pub fn push<R: Row>(&mut self, row: R) {
        self.rows().push(row);
    }

    pub fn extend<R: Row>(&mut self, rows: impl IntoIterator<Item = R>) {
        let rows = Vec::from_iter(rows);
        if rows.is_empty() {
            return;
        }
        match self.rows() {
            earlier if earlier.is_empty() => *earlier = rows,
            earlier => earlier.extend(rows),
        }
    }

    pub fn take<R: Row>(&mut self) -> Vec<R> {
        std::mem::take(self.rows())
    }

    pub fn is_empty(&self) -> bool {
        self.streams.is_empty()
    }

    pub(super) fn encode(mut self, chunk: &mut ChunkBuilder<'_>) {
        self.streams
            .iter_mut()
            .for_each(|stream| stream.rows.encode(chunk));
    }
}
