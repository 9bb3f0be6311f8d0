//! Gets at the bytes of images: files that someone else may truncate while we read them, and the
//! vDSO.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::OnceLock;

use memmap2::{Mmap, MmapOptions};
use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use procfs_core::FromBufRead;
use procfs_core::process::MemoryMaps;

use super::guarded::{self, Guarded};

static PAGE_SIZE: OnceLock<usize> = OnceLock::new();

/// A file's bytes, of which those that it loses read as zeros.
pub struct Mapping {
    /// It is dropped first: once the bytes are unmapped, their addresses may be anyone's.
    _guarded: Guarded,
    bytes: Mmap,
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

/// From `start` to the end.
pub fn map(file: &File, start: u64) -> io::Result<Mapping> {
    static GUARD: OnceLock<nix::Result<SigAction>> = OnceLock::new();
    let guard = GUARD.get_or_init(|| {
        PAGE_SIZE.get_or_init(crate::machine::page_size);
        let action = SigAction::new(
            SigHandler::SigAction(fill_with_zeros),
            SaFlags::SA_SIGINFO,
            SigSet::empty(),
        );
        // SAFETY: the handler takes no lock and allocates nothing. It only reads statics and makes
        // system calls.
        unsafe { sigaction(Signal::SIGBUS, &action) }
    });
    guard.as_ref().map_err(|&error| io::Error::from(error))?;
    // SAFETY: the bytes may change under us, but every parser treats them as arbitrary and checks
    // its bounds against the mapping's length, which is fixed. `Image::is_intact` says afterwards
    // whether the results can be believed.
    let bytes = unsafe { MmapOptions::new().offset(start).map(file) }?;
    let start = bytes.as_ptr().addr();
    Ok(Mapping {
        _guarded: Guarded::new(start..start + bytes.len()),
        bytes,
    })
}

/// Reading a page that a truncation took away raises SIGBUS. An image's reads as zeros instead, and
/// any other is fatal.
extern "C" fn fill_with_zeros(
    signal: libc::c_int,
    info: *mut libc::siginfo_t,
    _context: *mut libc::c_void,
) {
    let (size, errno) = (PAGE_SIZE.get().copied().unwrap_or(4096), Errno::last_raw());
    // SAFETY: the kernel passes a valid `siginfo_t`. The page that is replaced has no backing, so
    // nothing is lost, and it belongs to a `Mapping` that the interrupted code has borrowed, so no
    // other thread can unmap it meanwhile.
    unsafe {
        let address = (*info).si_addr() as usize;
        let is_ours = (*info).si_code == libc::BUS_ADRERR && guarded::contains(address);
        let page = (address & !(size - 1)) as *mut libc::c_void;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        if !is_ours || libc::mmap(page, size, libc::PROT_READ, flags, -1, 0) != page {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
    Errno::set_raw(errno);
}

/// The vDSO of this process. `/proc/self/mem` would do, but is closed to a binary that was given
/// capabilities.
pub fn own_vdso() -> Option<&'static [u8]> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    // procfs-core only gets this line, as it refuses the whole list if one path isn't UTF-8.
    let line = maps
        .split(|&byte| byte == b'\n')
        .find(|line| line.ends_with(b" [vdso]"))?;
    let (start, end) = MemoryMaps::from_buf_read(line).ok()?.iter().next()?.address;
    // SAFETY: the auxiliary vector confirms that this is the vDSO, which is readable, constant and
    // never unmapped.
    unsafe {
        (libc::getauxval(libc::AT_SYSINFO_EHDR) == start)
            .then(|| std::slice::from_raw_parts(start as *const u8, (end - start) as usize))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};

    use super::*;

    fn file_of_ones(pages: usize) -> File {
        let mut file = tempfile::tempfile().unwrap();
        file.write_all(&vec![1; pages * crate::machine::page_size()])
            .unwrap();
        file
    }

    /// Whether a fork dies of SIGBUS when it maps an empty file at `address`, without the guard,
    /// and reads it.
    fn is_fatal_at(address: *const u8) -> bool {
        let empty = file_of_ones(0);
        // SAFETY: the child only makes system calls and reads the page that it has mapped, and
        // never returns.
        unsafe {
            let ForkResult::Parent { child } = fork().unwrap() else {
                libc::prctl(libc::PR_SET_DUMPABLE, 0_usize);
                let flags = libc::MAP_SHARED
                    | if address.is_null() {
                        0
                    } else {
                        libc::MAP_FIXED
                    };
                let page = libc::mmap(
                    address.cast_mut().cast(),
                    1,
                    libc::PROT_READ,
                    flags,
                    empty.as_raw_fd(),
                    0,
                );
                libc::_exit(page.cast::<u8>().read_volatile().into())
            };
            matches!(
                waitpid(child, None),
                Ok(WaitStatus::Signaled(_, Signal::SIGBUS, _))
            )
        }
    }

    #[test]
    fn a_fault_outside_the_images_is_fatal() {
        let image = map(&file_of_ones(1), 0).unwrap();
        assert!(!is_fatal_at(image.as_ref().as_ptr()));
        assert!(is_fatal_at(std::ptr::null()));
    }

    #[test]
    fn a_fault_where_an_image_was_is_fatal() {
        // Another test may map an image of its own there. Mappings are placed from the top, so
        // hardly at this one's start.
        let sparse = file_of_ones(0);
        sparse.set_len(4 << 30).unwrap();
        let start = map(&sparse, 0).unwrap().as_ref().as_ptr();
        assert!(is_fatal_at(start));
    }

    #[test]
    fn truncated_pages_read_as_zeros_while_other_images_come_and_go() {
        let (page, bystander) = (crate::machine::page_size(), file_of_ones(1));
        let crowd: Vec<_> = (0..20_000).map(|_| map(&bystander, 0).unwrap()).collect();
        let truncate_and_read = || {
            for _ in 0..300 {
                let file = file_of_ones(3);
                let image = map(&file, 0).unwrap();
                file.set_len(page as u64).unwrap();
                assert_eq!(
                    [0, page, 3 * page - 1].map(|at| image.as_ref()[at]),
                    [1, 0, 0]
                );
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(truncate_and_read)));
        assert!(crowd.iter().all(|image| image.as_ref()[0] == 1));
    }
}
