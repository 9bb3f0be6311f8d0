//! The sink that appends every segment to one file.

use std::io::{self, Write};

use crate::collect::Sink;
use crate::format::chunk;

pub struct FileSink<W>(W);

impl<W: Write> FileSink<W> {
    pub fn new(mut file: W) -> io::Result<Self> {
        file.write_all(&chunk::preamble(chunk::VERSION))
            .map(|()| Self(file))
    }
}

impl<W: Write + Send> Sink for FileSink<W> {
    fn open_segment(&mut self, header: &[u8]) -> io::Result<()> {
        self.append(header)
    }

    fn append(&mut self, chunk: &[u8]) -> io::Result<()> {
        self.0.write_all(chunk)
    }
}
