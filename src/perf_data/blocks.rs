//! Cuts records out of blocks of bytes. A record keeps its block alive, so waiting for its turn
//! costs no copy.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;

use super::kind;
use crate::records::{ByteOrder, HEADER_SIZE};

/// The size of all the blocks that are alive.
pub type Memory = Rc<Cell<usize>>;

struct Block(Vec<u8>, Memory);

impl Drop for Block {
    fn drop(&mut self) {
        self.1.set(self.1.get() - self.0.capacity());
    }
}

pub struct Raw {
    pub kind: u32,
    pub misc: u16,
    block: Rc<Block>,
    range: Range<u32>,
}

impl Raw {
    /// With its header.
    pub fn bytes(&self) -> &[u8] {
        &self.block.0[self.range.start as usize..self.range.end as usize]
    }

    pub fn body(&self) -> &[u8] {
        &self.bytes()[HEADER_SIZE..]
    }
}

pub enum Cut {
    Record(Raw),
    NeedsMore,
    Garbage,
}

pub struct Cutter {
    block: Rc<Block>,
    at: usize,
}

impl Cutter {
    pub fn new(memory: Memory) -> Self {
        Self {
            block: Rc::new(Block(Vec::new(), memory)),
            at: 0,
        }
    }

    pub fn rest(&self) -> &[u8] {
        &self.block.0[self.at..]
    }

    pub fn cut(&mut self, order: ByteOrder) -> Cut {
        let mut header = order.read(self.rest());
        let (Some(kind), Some(misc), Some(size)) =
            (header.u32(), header.u16(), header.u16().map(usize::from))
        else {
            return Cut::NeedsMore;
        };
        if size < HEADER_SIZE || !(1..kind::IMPLAUSIBLE).contains(&kind) {
            return Cut::Garbage;
        }
        if size > self.rest().len() {
            return Cut::NeedsMore;
        }
        self.at += size;
        Cut::Record(Raw {
            kind,
            misc,
            block: self.block.clone(),
            range: (self.at - size) as u32..self.at as u32,
        })
    }

    /// Returns how many of the bytes are still to come.
    pub fn skip(&mut self, count: u64) -> u64 {
        let here = count.min(self.rest().len() as u64);
        self.at += here as usize;
        count - here
    }

    /// Starts a new block with what is left of this one, and up to `room` bytes that `fill`
    /// appends.
    pub fn refill<T>(&mut self, room: usize, fill: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let mut bytes = Vec::with_capacity(self.rest().len() + room);
        bytes.extend_from_slice(self.rest());
        let (outcome, memory) = (fill(&mut bytes), self.block.1.clone());
        memory.set(memory.get() + bytes.capacity());
        (self.block, self.at) = (Rc::new(Block(bytes, memory)), 0);
        outcome
    }
}
