//! One mapped ring: the kernel appends records at its head, and we consume them at its tail.
#![allow(unsafe_code)]

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::perf_event_mmap_page;

use crate::machine;
use crate::records::{HEADER_SIZE, record_size, record_time};

/// How much of a record is fetched ahead. The processor's own prefetcher takes over from there.
const PREFETCHED: usize = 1024;

/// A ring with less room than this may not fit a context switch and the report of a loss.
const BRIM: u64 = 256;

pub struct Ring {
    /// A page of control fields, then `size` bytes of records.
    mapping: MmapRaw,
    size: usize,
    /// Positions count bytes since the ring was made. The bytes from `tail` to `head` are ours to
    /// read.
    head: u64,
    tail: u64,
    /// The tail when the head was last read.
    earlier_tail: u64,
    was_full: bool,
    /// The position from which small records may have been dropped, if the head has got there.
    brim: u64,
}

impl Ring {
    /// `size` is a power of two, and at least a page.
    pub fn map(event: impl AsFd, size: usize) -> io::Result<Self> {
        let mapping = MmapOptions::new()
            .len(machine::page_size() + size)
            .map_raw(event.as_fd().as_raw_fd())?;
        Ok(Self {
            mapping,
            size,
            head: 0,
            tail: 0,
            earlier_tail: 0,
            was_full: false,
            brim: size as u64 - BRIM,
        })
    }

    fn control(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: both callers pass the offset of an aligned `u64` in the control page, which lives
        // as long as `self`.
        unsafe { AtomicU64::from_ptr(self.mapping.as_mut_ptr().add(offset).cast()) }
    }

    /// Takes note of the records that the kernel has finished writing.
    pub fn acquire(&mut self) {
        let head = self
            .control(offset_of!(perf_event_mmap_page, data_head))
            .load(Ordering::Acquire);
        if std::mem::replace(&mut self.head, head) != head {
            self.was_full =
                head.wrapping_sub(self.earlier_tail) + u64::from(u16::MAX) > self.size as u64;
        }
        self.earlier_tail = self.tail;
    }

    /// The kernel reports a loss along with the next record that fits. Whether one may still be
    /// untold.
    pub fn may_hide_loss(&self) -> bool {
        self.was_full
    }

    /// Whether the next record is among the last that fitted. It says so once for each time that
    /// the ring was full, which is long before the kernel does.
    pub fn reaches_brim(&mut self) -> bool {
        let is_there = self.tail >= self.brim;
        if is_there {
            self.brim = u64::MAX;
        }
        is_there
    }

    /// Gives the space of the consumed records back. Their borrows have ended, since this takes
    /// `&mut self`.
    pub fn release(&mut self) {
        self.control(offset_of!(perf_event_mmap_page, data_tail))
            .store(self.tail, Ordering::SeqCst);
        let head = self.control(offset_of!(perf_event_mmap_page, data_head));
        if head.load(Ordering::SeqCst) <= self.brim {
            self.brim = self.tail + self.size as u64 - BRIM;
        }
    }

    /// `length` bytes at `skip` past the tail: the part before the ring's end, and the part that
    /// wrapped around.
    fn bytes(&self, skip: usize, length: usize) -> Option<[&[u8]; 2]> {
        if (skip + length) as u64 > self.head.wrapping_sub(self.tail).min(self.size as u64) {
            return None;
        }
        let start = (self.tail as usize).wrapping_add(skip) & (self.size - 1);
        let first = length.min(self.size - start);
        // SAFETY: both parts lie within the mapping, and between tail and head, where the kernel
        // doesn't write.
        unsafe {
            let data = self.mapping.as_ptr().add(self.mapping.len() - self.size);
            Some([
                std::slice::from_raw_parts(data.add(start), first),
                std::slice::from_raw_parts(data, length - first),
            ])
        }
    }

    /// Records and their fields are aligned to 8 bytes, so a word never wraps.
    fn word(&self, skip: usize) -> Option<[u8; 8]> {
        self.bytes(skip, 8)?[0].try_into().ok()
    }

    /// The time of the next record.
    pub fn peek(&self) -> Option<u64> {
        self.word(record_time(self.word(0)?))
            .map(u64::from_le_bytes)
    }

    /// Another CPU wrote the records, far apart, and each field says where the next is. Samples are
    /// mostly of one size, so this asks early for the start of the next, and for its end, which
    /// says how much of its stack is filled.
    fn prefetch_after(&self, size: usize) {
        for skip in (size..size + size.min(PREFETCHED))
            .step_by(64)
            .chain([2 * size - 8, 2 * size + 32])
        {
            let Some([_line, _]) = self.bytes(skip, 1) else {
                return;
            };
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch has no effect that a program can see.
            unsafe {
                std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(
                    _line.as_ptr().cast(),
                );
            }
        }
    }

    /// Passes the next record to `read` and consumes it. One that wraps is joined in `scratch`.
    pub fn take(&mut self, scratch: &mut Vec<u8>, read: impl FnOnce(&[u8])) {
        let size = self.word(0).map_or(0, record_size);
        match self.bytes(0, size).filter(|_| size >= HEADER_SIZE) {
            Some([whole, []]) => {
                self.prefetch_after(size);
                read(whole);
            }
            Some([first, second]) => {
                scratch.clear();
                scratch.extend_from_slice(first);
                scratch.extend_from_slice(second);
                read(scratch);
            }
            None => return self.tail = self.head,
        }
        self.tail += size as u64;
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    /// A task record of `words` words, with its time third from the end.
    fn record(words: u64, time: u64) -> Vec<u8> {
        let word = |index| match index {
            0 => 4 | (8 * words) << 48,
            _ if index == words - 3 => time,
            _ => index,
        };
        (0..words).map(word).flat_map(u64::to_le_bytes).collect()
    }

    #[test]
    fn a_record_that_wraps_is_joined_and_its_space_is_held_until_release() {
        let page = machine::page_size();
        let file = tempfile::tempfile().unwrap();
        file.set_len(2 * page as u64).unwrap();
        let mut ring = Ring::map(&file, page).unwrap();
        let (mut head, mut scratch) = (0, Vec::new());
        for time in 0..20 {
            let bytes = record(page as u64 / 24, time);
            for (index, byte) in bytes.iter().enumerate() {
                file.write_all_at(&[*byte], (page + (head + index) % page) as u64)
                    .unwrap();
            }
            assert_eq!(
                ring.peek(),
                None,
                "nothing is visible before the head moves"
            );
            ring.control(offset_of!(perf_event_mmap_page, data_head))
                .store((head + bytes.len()) as u64, Ordering::Release);
            ring.acquire();
            assert_eq!(ring.peek(), Some(time));
            let mut taken = Vec::new();
            ring.take(&mut scratch, |record| taken = record.to_vec());
            assert_eq!(taken, bytes);
            let released = |ring: &Ring| {
                ring.control(offset_of!(perf_event_mmap_page, data_tail))
                    .load(Ordering::Acquire)
            };
            assert_eq!(released(&ring), head as u64);
            ring.release();
            head += bytes.len();
            assert_eq!(released(&ring), head as u64);
        }
        assert!(!scratch.is_empty(), "no record wrapped");
    }

    #[test]
    fn the_brim_is_reached_once_for_each_time_that_the_ring_was_full() {
        let page = machine::page_size();
        let file = tempfile::tempfile().unwrap();
        file.set_len(2 * page as u64).unwrap();
        let (mut ring, bytes) = (Ring::map(&file, page).unwrap(), record(8, 1));
        for at in (page..2 * page).step_by(bytes.len()) {
            file.write_all_at(&bytes, at as u64).unwrap();
        }
        let mut head = 0;
        for (written, brims) in [
            (page / 2, 0),
            (page, 1),
            (page / 2, 0),
            (page, 1),
            (page, 1),
        ] {
            head += written as u64;
            ring.control(offset_of!(perf_event_mmap_page, data_head))
                .store(head, Ordering::Release);
            ring.acquire();
            let mut reached = 0;
            while ring.peek().is_some() {
                reached += u32::from(ring.reaches_brim());
                ring.take(&mut Vec::new(), |_| {});
            }
            ring.release();
            assert_eq!(reached, brims, "up to {head}");
        }
    }
}
