//! Gets at the bytes of images: files that someone else may truncate while we read them, and the vDSO.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::OnceLock;

use memmap2::Mmap;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static PAGE_SIZE: OnceLock<usize> = OnceLock::new();

pub fn map(file: &File) -> io::Result<Mmap> {
    static GUARD: OnceLock<nix::Result<SigAction>> = OnceLock::new();
    let guard = GUARD.get_or_init(|| {
        PAGE_SIZE.get_or_init(crate::machine::page_size);
        let action = SigAction::new(SigHandler::SigAction(fill_with_zeros), SaFlags::SA_SIGINFO, SigSet::empty());
        // SAFETY: the handler only reads an initialised static and makes system calls.
        unsafe { sigaction(Signal::SIGBUS, &action) }
    });
    guard.as_ref().map_err(|&error| io::Error::from(error))?;
    // SAFETY: the bytes may change under us, but every parser treats them as arbitrary and checks its bounds against
    // the mapping's length, which is fixed. `Image::is_intact` says afterwards whether the results can be believed.
    unsafe { Mmap::map(file) }
}

/// Reading a page that a truncation took away raises SIGBUS. It reads as zeros instead.
extern "C" fn fill_with_zeros(signal: libc::c_int, info: *mut libc::siginfo_t, _context: *mut libc::c_void) {
    let size = PAGE_SIZE.get().copied().unwrap_or(4096);
    // SAFETY: the kernel passes a valid `siginfo_t`. The page that is replaced has no backing, so nothing is lost.
    unsafe {
        let page = ((*info).si_addr() as usize & !(size - 1)) as *mut libc::c_void;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        if (*info).si_code != libc::BUS_ADRERR || libc::mmap(page, size, libc::PROT_READ, flags, -1, 0) != page {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}

/// The vDSO of this process. `/proc/self/mem` would do, but is closed to a binary that was given capabilities.
pub fn own_vdso() -> Option<&'static [u8]> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let line = str::from_utf8(maps.split(|&byte| byte == b'\n').find(|line| line.ends_with(b" [vdso]"))?).ok()?;
    let (start, end) = line.split(' ').next()?.split_once('-')?;
    let (start, end) = (usize::from_str_radix(start, 16).ok()?, usize::from_str_radix(end, 16).ok()?);
    // SAFETY: the auxiliary vector confirms that this is the vDSO, which is readable, constant and never unmapped.
    unsafe {
        (libc::getauxval(libc::AT_SYSINFO_EHDR) == start as u64)
            .then(|| std::slice::from_raw_parts(start as *const u8, end - start))
    }
}
