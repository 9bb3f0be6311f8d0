//! Rows for code that has no DWARF, but whose frames are known: signal trampolines, Go, and
//! CPython's trampolines.

use super::row::{Cfa, Row, Source};
use crate::address::LinkAddress;
use crate::arch::Arch;
use crate::elf::GoFunction;

/// The row for the `rt_sigreturn` trampoline that `code` starts with, if it does. musl's has no
/// table, and neither has the one in aarch64's vDSO. The offsets are those of the kernel's `struct
/// rt_sigframe`.
pub fn signal_return(arch: Arch, code: &[u8]) -> Option<Row> {
    // The slots of trapno and err come between eax and eip.
    const I386: [u8; 11] = [7, 6, 5, 4, 3, 2, 1, 0, 32, 32, 8];
    let (first_slot, order): (i64, Vec<u8>) = match (arch, code) {
        // mov $15, %rax; syscall
        (Arch::X86_64, [0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05, ..]) => (
            40,
            vec![8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16],
        ),
        // pop %eax; mov $119, %eax; int $0x80
        (Arch::X86, [0x58, 0xb8, 119, 0, 0, 0, 0xcd, 0x80, ..]) => (4 + 16, I386.into()),
        // mov $173, %eax; int $0x80
        (Arch::X86, [0xb8, 173, 0, 0, 0, 0xcd, 0x80, ..]) => (12 + 128 + 20 + 16, I386.into()),
        // mov x8, #139; svc #0
        (Arch::Aarch64, [0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4, ..]) => {
            (128 + 176 + 8, (0..=32).collect())
        }
        _ => return None,
    };
    let mut registers: Vec<_> = order
        .into_iter()
        .zip(
            (first_slot..)
                .step_by(arch.word().into())
                .map(Source::Saved),
        )
        .collect();
    let (_, return_address) = registers.pop()?;
    Some(Row {
        cfa: Cfa::Register(arch.sp(), 0),
        return_address,
        registers,
        is_signal_frame: true,
        is_framed: false,
    })
}

/// Where the instructions of that trampoline start, and where it ends.
pub fn signal_return_offsets(arch: Arch) -> [i64; 3] {
    if arch == Arch::Aarch64 {
        [0, 4, 8]
    } else {
        [0, 7, 9]
    }
}

/// Whether `code` is x86 glibc's `__start_context`, which `makecontext` plants as a coroutine's
/// outermost return address. Its table doesn't say that it is a root.
pub fn is_context_root(arch: Arch, code: &[u8]) -> bool {
    let code = code
        .strip_prefix(&[0xf3, 0x0f, 0x1e])
        .and_then(|rest| rest.get(1..))
        .unwrap_or(code);
    // After any endbr: mov %rbx, %rsp, or lea (%esp,%ebx,4), %esp
    matches!(
        (arch, code),
        (Arch::X86_64, [0x48, 0x89, 0xdc, ..]) | (Arch::X86, [0x8d, 0x24, 0x9c, ..])
    )
}

pub fn go(arch: Arch, function: &GoFunction<'_>, address: LinkAddress) -> Option<Row> {
    // These two leave their goroutine for good, and start afresh on the thread's own stack.
    if function.is_outermost || matches!(function.name, b"runtime.mcall" | b"runtime.morestack") {
        return Some(Row::new(
            arch,
            Cfa::Register(arch.sp(), 0),
            Source::Undefined,
            Vec::new(),
        ));
    }
    let size = i64::from(function.frame_size(address)?);
    let (sp, fp) = (arch.sp(), arch.fp());
    let (cfa, return_address, saved_fp) = match (arch, size) {
        (Arch::X86_64, 0) => (Cfa::Register(sp, 8), Source::Saved(-8), None),
        (Arch::X86_64, _) if function.switches_stack => {
            (Cfa::Register(fp, 16), Source::Saved(-8), Some(-16))
        }
        (Arch::X86_64, _) => (Cfa::Register(sp, size + 8), Source::Saved(-8), Some(-16)),
        (Arch::Aarch64, 0) => (Cfa::Register(sp, 0), Source::Register(arch.link()?), None),
        (Arch::Aarch64, _) if function.switches_stack => (
            Cfa::Register(fp, size + 8),
            Source::Saved(-size),
            Some(-size - 8),
        ),
        (Arch::Aarch64, _) => (
            Cfa::Register(sp, size),
            Source::Saved(-size),
            Some(-size - 8),
        ),
        (Arch::X86, _) => return None,
    };
    Some(Row {
        cfa,
        return_address,
        registers: saved_fp
            .map(|slot| (fp, Source::Saved(slot)))
            .into_iter()
            .collect(),
        // The signal handler makes these look as if the interrupted code had called them.
        is_signal_frame: matches!(
            function.name,
            b"runtime.asyncPreempt" | b"runtime.sigpanic" | b"runtime.sigpanic0"
        ),
        is_framed: saved_fp.is_some(),
    })
}

/// The row at `offset` in a trampoline of `size` bytes, through which `python -X perf` calls each
/// Python function.
///
/// On x86-64, 3.12 and 3.13 use `sub $8, %rsp; call *%rcx; add $8, %rsp; ret`, perhaps after an
/// `endbr64`. That keeps no frame pointer. Every other version's does.
pub fn python_trampoline(arch: Arch, offset: u64, size: u64) -> Option<Row> {
    if arch != Arch::X86_64 || !matches!(size, 11 | 15) {
        return None;
    }
    let is_inside = (size - 7..size - 1).contains(&offset);
    Some(Row::new(
        arch,
        Cfa::Register(arch.sp(), if is_inside { 16 } else { 8 }),
        Source::Saved(-8),
        Vec::new(),
    ))
}
