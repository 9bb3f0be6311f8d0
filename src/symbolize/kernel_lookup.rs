//! Asks the running kernel for the name of one address, as its own `%pS` prints it.
//!
//! `/proc/kallsyms` can only be read from its start, and printing all of it is an eighth of what a
//! short recording costs. With privilege, from Linux 5.13 on, a BPF program can call the kernel's
//! `snprintf` instead. It is attached to nothing, and only runs when we ask.
#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::libc;
use procfs_core::FromRead;
use procfs_core::process::Status;

use crate::cursor::Cursor;

/// From `linux/bpf.h`.
const MAP_CREATE: u32 = 0;
const MAP_LOOKUP_ELEM: u32 = 1;
const MAP_UPDATE_ELEM: u32 = 2;
const PROG_LOAD: u32 = 5;
const PROG_RUN: u32 = 10;
const MAP_FREEZE: u32 = 22;
const MAP_TYPE_ARRAY: u64 = 2;
const PROG_TYPE_RAW_TRACEPOINT: u64 = 17;
const F_RDONLY_PROG: u64 = 1 << 7;
const PSEUDO_MAP_VALUE: u8 = 2;
const FUNC_SNPRINTF: i32 = 165;

const FORMAT: &[u8] = b"%pS\0";
/// Room for the longest name of a symbol and of a module.
const ANSWER_SIZE: usize = 640;

pub struct Lookup {
    program: OwnedFd,
    answer: OwnedFd,
}

/// `attributes` is the start of a `union bpf_attr`, with its 32-bit fields in pairs.
///
/// # Safety
///
/// Each address in it must be of memory that the command may use as it does.
unsafe fn bpf(command: u32, attributes: &mut [u64]) -> Option<i32> {
    // SAFETY: the kernel stays within the size that it is given, and the caller vouches for the
    // rest.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_mut_ptr(),
            size_of_val(attributes),
        )
    };
    (result >= 0).then_some(result as i32)
}

/// An array of one value, whose key is a 32-bit zero.
fn cell(size: usize, flags: u64) -> Option<OwnedFd> {
    // SAFETY: there is no address, and the result is a new descriptor.
    unsafe {
        Some(OwnedFd::from_raw_fd(bpf(
            MAP_CREATE,
            &mut [MAP_TYPE_ARRAY | 4 << 32, size as u64 | 1 << 32, flags],
        )?))
    }
}

fn number(descriptor: &OwnedFd) -> u64 {
    descriptor.as_raw_fd() as u64
}

fn address_of<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

/// `snprintf(answer, ANSWER_SIZE, format, &argument, 8)`
fn instructions(answer: &OwnedFd, format: &OwnedFd) -> [u64; 12] {
    let encode = |operation: u8, to: u8, from: u8, offset: i16, value: i32| {
        u64::from(operation)
            | u64::from(to | from << 4) << 8
            | u64::from(offset as u16) << 16
            | (value as u64) << 32
    };
    [
        encode(0x79, 2, 1, 0, 0),   // r2 = the argument
        encode(0x7b, 10, 2, -8, 0), // store it on the stack
        encode(0x18, 1, PSEUDO_MAP_VALUE, 0, answer.as_raw_fd()), // r1 = answer
        0,
        encode(0xb7, 2, 0, 0, ANSWER_SIZE as i32), // r2 = its size
        encode(0x18, 3, PSEUDO_MAP_VALUE, 0, format.as_raw_fd()), // r3 = format
        0,
        encode(0xbf, 4, 10, 0, 0),            // r4 = the stack
        encode(0x07, 4, 0, 0, -8),            // r4 -= 8
        encode(0xb7, 5, 0, 0, 8),             // r5 = 8
        encode(0x85, 0, 0, 0, FUNC_SNPRINTF), // call
        encode(0x95, 0, 0, 0, 0),             // return its result
    ]
}

impl Lookup {
    /// `None` if the system doesn't allow it. A seccomp filter might kill us for trying.
    pub fn new() -> Option<Self> {
        Status::from_file("/proc/self/status")
            .ok()?
            .seccomp
            .filter(|&mode| mode == 0)?;
        let (answer, format) = (cell(ANSWER_SIZE, 0)?, cell(FORMAT.len(), F_RDONLY_PROG)?);
        // The kernel keeps `snprintf` for programs under a licence that is compatible with its own.
        let (code, licence) = (instructions(&answer, &format), c"Dual MIT/GPL");
        let kind_and_length = PROG_TYPE_RAW_TRACEPOINT | (code.len() as u64) << 32;
        // SAFETY: the kernel only reads a key, a value of the cell's size, the code and a C string.
        // It gives a new descriptor.
        let program = unsafe {
            bpf(
                MAP_UPDATE_ELEM,
                &mut [number(&format), address_of(&0_u32), address_of(FORMAT)],
            )?;
            bpf(MAP_FREEZE, &mut [number(&format)])?;
            OwnedFd::from_raw_fd(bpf(
                PROG_LOAD,
                &mut [kind_and_length, address_of(&code), address_of(licence)],
            )?)
        };
        Some(Self { program, answer })
    }

    /// Like `vfs_read+0x1c/0x330` or `xfs_iget+0x8/0x9a0 [xfs]`, and only a number for an address
    /// without a name.
    pub fn describe(&self, address: u64) -> Option<Vec<u8>> {
        let (mut text, mut run) = (
            [0_u8; ANSWER_SIZE],
            [number(&self.program), 0, 0, 0, 0, 8, address_of(&address)],
        );
        // SAFETY: the kernel reads the argument and a key, and writes a value of the cell's size.
        unsafe {
            bpf(PROG_RUN, &mut run)?;
            bpf(
                MAP_LOOKUP_ELEM,
                &mut [
                    number(&self.answer),
                    address_of(&0_u32),
                    text.as_mut_ptr().expose_provenance() as u64,
                ],
            )?;
        }
        // The program's result comes back beside its descriptor. After an error, the text is that
        // of the last run.
        (run[0] as i64 >> 32 > 0).then(|| Cursor(&text).c_string().to_vec())
    }
}
