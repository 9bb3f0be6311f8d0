//! Makes or finds the memory that is shared with a recorder. `docs/markers.md` describes it, and
//! `sampler.h` does the same.

use std::ffi::{c_char, c_int, c_long, c_ulong, c_void};
use std::fs::File;
use std::io::{Read, Write};
use std::mem::size_of_val;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::ptr::{from_ref, null_mut};
use std::sync::atomic::Ordering::*;

use crate::layout::{self, Header, Private, Shared, FIRST_RING, MAGIC, PAGE, SIZE, STRIDE};

extern "C" {
    fn clock_gettime(clock: c_int, time: *mut [c_long; 2]) -> c_int;
    fn fcntl(file: c_int, command: c_int, ...) -> c_int;
    pub fn flock(file: c_int, operation: c_int) -> c_int;
    fn getrlimit(resource: c_int, limits: *mut [c_ulong; 2]) -> c_int;
    fn madvise(address: *mut c_void, size: usize, advice: c_int) -> c_int;
    fn memfd_create(name: *const c_char, flags: c_int) -> c_int;
    fn mmap(
        address: *mut c_void,
        size: usize,
        protection: c_int,
        flags: c_int,
        file: c_int,
        offset: c_long,
    ) -> *mut c_void;
    fn mremap(address: *mut c_void, size: usize, new_size: usize, flags: c_int, ...)
        -> *mut c_void;
    fn munmap(address: *mut c_void, size: usize) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
}

#[inline]
pub fn now() -> u64 {
    const MONOTONIC: c_int = 1;
    let mut time = [0; 2];
    // SAFETY: the call fills in two longs.
    unsafe { clock_gettime(MONOTONIC, &mut time) };
    time[0] as u64 * 1_000_000_000 + time[1] as u64
}

pub fn thread_id() -> i32 {
    // SAFETY: gettid takes no arguments.
    unsafe {
        syscall(if cfg!(target_arch = "x86_64") {
            186
        } else {
            178
        }) as i32
    }
}

pub fn pause() {
    std::thread::sleep(std::time::Duration::from_micros(100));
}

/// `sampler record` starts its command with a timer slack one above the usual.
pub fn expects_recorder() -> bool {
    const GET_TIMERSLACK: c_int = 30;
    // SAFETY: the request takes no pointer.
    unsafe {
        prctl(GET_TIMERSLACK, 0_usize, 0_usize, 0_usize, 0_usize) == layout::TIMER_SLACK as c_int
    }
}

/// The start of a mapping that is never unmapped.
#[derive(Clone, Copy)]
pub struct Memory(pub *mut u8);

impl Memory {
    /// The one that another library of this process has made. Nothing here allocates, so an
    /// allocator can mark too.
    pub fn find(mut maps: &File) -> Option<Self> {
        let header = |line: &str| {
            let (range, rest) = line.split_once(' ')?;
            let (start, end) = range.split_once('-')?;
            let (start, end) = (
                usize::from_str_radix(start, 16).ok()?,
                usize::from_str_radix(end, 16).ok()?,
            );
            let (name, _deleted) = rest
                .strip_prefix("rw-s 00000000 ")?
                .split_once(" /memfd:")?
                .1
                .split_once(' ')?;
            let is_ours = name.as_bytes() == layout::NAME.to_bytes();
            let found = (is_ours && end - start == FIRST_RING).then_some(Self(start as *mut u8));
            // Some copies of `sampler.h` map theirs before they fill it in.
            found.filter(|found| found.shared().header.magic.load(Acquire) == MAGIC)
        };
        let (mut piece, mut line, mut length) = ([0; 1024], [0; 128], 0);
        loop {
            let count = maps.read(&mut piece).ok().filter(|&count| count > 0)?;
            for &byte in &piece[..count] {
                if byte == b'\n' {
                    let text = std::str::from_utf8(&line[..std::mem::take(&mut length)]);
                    if let Some(found) = text.ok().and_then(header) {
                        return Some(found);
                    }
                } else if length < line.len() {
                    line[length] = byte;
                    length += 1;
                }
            }
        }
    }

    /// Mapping the file is the last step, as a fork, another library or a recorder may use it from
    /// then on.
    fn map(mut file: &File) -> Option<Self> {
        const ADD_SEALS: c_int = 1033;
        const SEAL_SHRINK_GROW: c_int = 7;
        const LOCK_SHARED: c_int = 1;
        const READ_WRITE: c_int = 3;
        const PRIVATE_ANONYMOUS: c_int = 0x22;
        const SHARED_FIXED: c_int = 0x11;
        const WIPE_ON_FORK: c_int = 18;
        file.set_len(SIZE as u64).ok()?;
        let header = Header {
            magic: MAGIC.into(),
            version: u64::from(layout::VERSION).into(),
            is_on: 1.into(),
            deadline: (now() + layout::UNSEEN_TIME).into(),
            ..Header::default()
        };
        // SAFETY: the header is all words and ours alone, and every mapping that changes is the one
        // made here.
        unsafe {
            file.write_all(std::slice::from_raw_parts(
                from_ref(&header).cast(),
                size_of_val(&header),
            ))
            .ok()?;
            flock(file.as_raw_fd(), LOCK_SHARED);
            fcntl(file.as_raw_fd(), ADD_SEALS, SEAL_SHRINK_GROW);
            let start = Some(mmap(
                null_mut(),
                FIRST_RING + PAGE,
                READ_WRITE,
                PRIVATE_ANONYMOUS,
                -1,
                0,
            ))
            .filter(|&start| start as isize != -1)?;
            if madvise(start.add(FIRST_RING), PAGE, WIPE_ON_FORK) == 0
                && mmap(
                    start,
                    FIRST_RING,
                    READ_WRITE,
                    SHARED_FIXED,
                    file.as_raw_fd(),
                    0,
                ) == start
            {
                return Some(Self(start.cast()));
            }
            munmap(start, FIRST_RING + PAGE);
            None
        }
    }

    pub fn create() -> Option<Self> {
        const FILE_SIZE_LIMIT: c_int = 1;
        const CLOEXEC_AND_SEALING: c_int = 3;
        const DUPFD_CLOEXEC: c_int = 1030;
        const SET_NAME: c_int = 15;
        const GET_NAME: c_int = 16;
        let (mut limits, mut name) = ([0; 2], [0_u8; 16]);
        // SAFETY: each pointer is to as many bytes as its call uses, and each descriptor is new.
        unsafe {
            getrlimit(FILE_SIZE_LIMIT, &mut limits);
            let own = |file: c_int| (file >= 0).then(|| File::from_raw_fd(file));
            let low = (limits[0] >= SIZE as c_ulong)
                .then(|| own(memfd_create(layout::NAME.as_ptr(), CLOEXEC_AND_SEALING)))??;
            let file = own(fcntl(low.as_raw_fd(), DUPFD_CLOEXEC, 200)).unwrap_or(low);
            let memory = Self::map(&file)?;
            // A recorder finds the memory by this descriptor.
            let _ = file.into_raw_fd();
            // A recorder hears of every change of a thread's name.
            prctl(GET_NAME, name.as_mut_ptr(), 0_usize, 0_usize, 0_usize);
            prctl(
                SET_NAME,
                layout::ANNOUNCEMENT.as_ptr(),
                0_usize,
                0_usize,
                0_usize,
            );
            prctl(SET_NAME, name.as_ptr(), 0_usize, 0_usize, 0_usize);
            Some(memory)
        }
    }

    #[inline]
    pub fn shared(self) -> &'static Shared {
        // SAFETY: the header is mapped for good, and is all atomics.
        unsafe { &*self.0.cast() }
    }

    #[inline]
    pub fn private(self) -> &'static Private {
        // SAFETY: that page follows the header, is mapped for good, and is all atomics.
        unsafe { &*self.0.add(FIRST_RING).cast() }
    }

    /// The program may have closed the file, so a ring is mapped by duplicating the header and
    /// dropping what lies before it.
    pub fn open_ring(self, index: usize) -> Option<*mut u8> {
        const MAY_MOVE: c_int = 1;
        let (known, offset) = (
            self.private().ring_addresses.get(index)?,
            layout::ring_offset(index),
        );
        // SAFETY: only the new mapping is cut.
        unsafe {
            if known.load(Relaxed) == 0 {
                let copy = Some(mremap(self.0.cast(), 0, offset + STRIDE, MAY_MOVE))
                    .filter(|&copy| copy as isize != -1)?;
                munmap(copy, offset);
                known.store(copy.add(offset) as u64, Relaxed);
            }
            Some(known.load(Relaxed) as *mut u8)
        }
    }
}
