//! What a running process holds, as seen from outside: its descriptors and its memory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::proc;
use crate::address::RuntimeAddress;
use crate::machine;
use crate::text::{Text, os_text};

/// A thread through which the process can be looked at: `tid`, unless that has ended.
pub fn living_thread(pid: i32, tid: i32) -> Option<i32> {
    let is_living = |tid: &i32| {
        let program = fs::read_link(format!("/proc/{tid}/exe"));
        !program.is_err_and(|error| error.kind() != io::ErrorKind::PermissionDenied)
    };
    Some(tid)
        .filter(is_living)
        .or_else(|| proc::threads_of(pid).into_iter().find(is_living))
}

pub struct Descriptor {
    /// Opening this opens the file anew.
    pub link: PathBuf,
    /// What the kernel calls the file.
    pub target: Text,
}

/// The highest first. `None` if we may not look.
pub fn descriptors(tid: i32) -> Option<impl Iterator<Item = Descriptor>> {
    let entries = fs::read_dir(format!("/proc/{tid}/fd")).ok()?;
    let links: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    Some(links.into_iter().rev().filter_map(|link| {
        let target = os_text(fs::read_link(&link).ok()?);
        Some(Descriptor { link, target })
    }))
}

/// It stays that of one program, whatever becomes of the thread that it was opened through. Unlike
/// [`proc::read_memory`], it reads pages that the program itself can't.
pub struct Memory {
    bytes: File,
    pages: Option<File>,
}

impl Memory {
    pub fn open(tid: i32) -> io::Result<Self> {
        Ok(Self {
            bytes: File::open(format!("/proc/{tid}/mem"))?,
            pages: File::open(format!("/proc/{tid}/pagemap")).ok(),
        })
    }

    /// Fills as much of `buffer` as can be read, and gives that part.
    pub fn read<'a>(&self, start: RuntimeAddress, buffer: &'a mut [u8]) -> &'a [u8] {
        let mut filled = 0;
        while let Ok(length @ 1..) = self
            .bytes
            .read_at(&mut buffer[filled..], start.0.wrapping_add(filled as u64))
        {
            filled += length;
        }
        &buffer[..filled]
    }

    /// Whether the page at `address` is private memory that has been touched, or that can't be
    /// ruled out. Reading any other would fault it in, which can cost the program a huge page.
    pub fn is_filled(&self, address: RuntimeAddress) -> bool {
        const PRESENT_OR_SWAPPED: u64 = 3 << 62;
        const SHARED: u64 = 1 << 61;
        let (mut entry, index) = ([0; 8], address.0 / machine::page_size() as u64);
        let pages = self.pages.as_ref();
        let is_known =
            pages.is_some_and(|pages| pages.read_exact_at(&mut entry, index * 8).is_ok());
        let entry = u64::from_ne_bytes(entry);
        !is_known || (entry & PRESENT_OR_SWAPPED != 0 && entry & SHARED == 0)
    }
}
