//! Knows the outermost frames that no table declares by their instructions: a program's start-up
//! code, and the child's side of `clone`.

use std::ops::Range;

use super::symbolic::Listing;
use super::{entries, scan};
use crate::address::LinkAddress;
use crate::arch::Arch;
use crate::elf::instructions::{self, Flow, Move};

/// How far the child's code reaches after the system call, and how far before it its number is set.
const LONGEST_CHILD: usize = 48;
const LONGEST_SET_UP: usize = 64;

/// The loader's `_start` has no table, and neither has musl's. It is the straight run of code at
/// the `entry` point. musl's ends in a call, which the next function follows at once; and older
/// linkers give a library its first function for an entry point.
pub fn is_start_up_code(
    arch: Arch,
    code: &impl Listing,
    entry: LinkAddress,
    address: LinkAddress,
) -> bool {
    let is_near = entry.0 != 0 && address.0.wrapping_sub(entry.0) < 256;
    let Some(bytes) = code.bytes_at(entry).filter(|_| is_near) else {
        return false;
    };
    let is_straight = instructions::decode_all(arch, &bytes, entry)
        .take_while(|(instruction, _)| instruction.next() <= address)
        .all(|(instruction, _)| match instruction.flow {
            Flow::Jump(_) | Flow::Return | Flow::Trap => false,
            Flow::Call(_) => {
                let next = instruction.next();
                !code.is_entry(next) && !entries::behaves_as_entry(arch, code, next)
            }
            Flow::Next | Flow::Padding | Flow::Branch(_) => true,
        });
    is_straight && scan::calls_until_return(arch, code, entry).is_none()
}

/// The code after a `clone` that starts a thread.
#[derive(Debug, PartialEq)]
pub struct AfterClone {
    /// Both threads run this, until they branch on the result.
    pub shared: Range<LinkAddress>,
    /// The new thread calls its function from here, and exits.
    pub child: Range<LinkAddress>,
}

fn system_call(arch: Arch) -> &'static [u8] {
    match arch {
        Arch::X86_64 => &[0x0f, 0x05],
        Arch::X86 => &[0xcd, 0x80],
        Arch::Aarch64 => &[0x01, 0x00, 0x00, 0xd4],
    }
}

/// The instructions that choose `clone` or `clone3`.
fn clone_numbers(arch: Arch) -> &'static [&'static [u8]] {
    match arch {
        // mov al, N; mov eax, N
        Arch::X86_64 => &[&[0xb0, 56], &[0xb8, 56, 0, 0, 0], &[0xb8, 0xb3, 1, 0, 0]],
        Arch::X86 => &[&[0xb0, 120], &[0xb8, 120, 0, 0, 0], &[0xb8, 0xb3, 1, 0, 0]],
        // mov x8, #220; mov x8, #435
        Arch::Aarch64 => &[&[0x88, 0x1b, 0x80, 0xd2], &[0x68, 0x36, 0x80, 0xd2]],
    }
}

/// The `clone` that is shortly before `address`, if there is one.
pub fn clone_before(arch: Arch, code: &impl Listing, address: LinkAddress) -> Option<AfterClone> {
    let (call, before) = (system_call(arch), code.bytes_before(address, LONGEST_CHILD));
    let mut distances = (before.windows(call.len()).rev().zip(0_i64..))
        .filter_map(|(bytes, distance)| (bytes == call).then_some(distance));
    distances.find_map(|distance| after_clone(arch, code, address.plus(-distance)))
}

/// `start` follows a system call.
fn after_clone(arch: Arch, code: &impl Listing, start: LinkAddress) -> Option<AfterClone> {
    let set_up = code.bytes_before(start, LONGEST_SET_UP);
    let is_set = |number: &&[u8]| set_up.windows(number.len()).any(|bytes| bytes == *number);
    if !clone_numbers(arch).iter().any(is_set) {
        return None;
    }
    let bytes = code.bytes_at(start)?;
    // glibc first branches on an error.
    for (instruction, _) in instructions::decode_all(arch, &bytes, start).take(3) {
        let sides = match instruction.flow {
            Flow::Next => continue,
            Flow::Branch(target) => [instruction.next(), target],
            _ => break,
        };
        if let Some(child) = sides.into_iter().find_map(|it| child_at(arch, code, it)) {
            let shared = start..instruction.next();
            return Some(AfterClone { shared, child });
        }
    }
    None
}

/// A child with a stack of its own clears the frame pointer or pops its arguments, calls through a
/// register, and ends in a system call. One that goes on in a copy of its parent's frames doesn't.
fn child_at(arch: Arch, code: &impl Listing, start: LinkAddress) -> Option<Range<LinkAddress>> {
    let starts_afresh = |change: Move| match change {
        Move::Set { to, from, offset } => to == arch.sp() && from == to && offset > 0,
        Move::Clobber(register) => register == arch.fp(),
        _ => false,
    };
    let (bytes, mut is_fresh, mut has_called) = (code.bytes_at(start)?, false, false);
    for (instruction, bytes) in instructions::decode_all(arch, &bytes, start).take(12) {
        match instruction.flow {
            _ if bytes == system_call(arch) => {
                return has_called.then_some(start..instruction.next());
            }
            Flow::Call(None) if is_fresh => has_called = true,
            Flow::Next => {
                is_fresh |= instructions::moves(arch, bytes)
                    .into_iter()
                    .any(starts_afresh);
            }
            _ => break,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::super::symbolic::Bytes;
    use super::*;

    fn range(start: u64, end: u64) -> Range<LinkAddress> {
        LinkAddress(start)..LinkAddress(end)
    }

    #[test]
    fn only_the_child_of_a_clone_with_a_new_stack_is_a_root() {
        let code = |number, [first, second, third]: [u8; 3]| {
            Bytes(vec![
                0xb0, number, //          0: mov al, NUMBER
                0x0f, 0x05, //            2: syscall
                0x85, 0xc0, //            4: test eax, eax
                0x75, 0x0a, //            6: jnz 18
                first, second, third, //  8
                0x41, 0xff, 0xd1, //     11: call r9
                0xb0, 60, //             14: mov al, SYS_exit
                0x0f, 0x05, //           16: syscall
                0xc3, //                 18: ret
            ])
        };
        let found = |code| clone_before(Arch::X86_64, &code, LinkAddress(13));
        // xor ebp, ebp; pop rdi. Or: mov rdi, rbx
        let (fresh, same) = ([0x31, 0xed, 0x5f], [0x48, 0x89, 0xdf]);
        let (shared, child) = (range(4, 8), range(8, 18));
        assert_eq!(found(code(56, fresh)), Some(AfterClone { shared, child }));
        assert_eq!(found(code(56, same)), None);
        assert_eq!(found(code(57, fresh)), None, "fork");
    }

    #[test]
    fn the_child_may_be_behind_a_second_branch() {
        let code = Bytes(vec![
            0xb0, 56, //    0: mov al, SYS_clone
            0x0f, 0x05, //  2: syscall
            0x85, 0xc0, //  4: test eax, eax
            0x7c, 0x02, //  6: jl 10
            0x74, 0x01, //  8: je 11
            0xc3, //       10: ret
            0x31, 0xed, // 11: xor ebp, ebp
            0xff, 0xd2, // 13: call rdx
            0x0f, 0x05, // 15: syscall
        ]);
        let (shared, child) = (range(4, 10), range(11, 17));
        assert_eq!(
            clone_before(Arch::X86_64, &code, LinkAddress(4)),
            Some(AfterClone { shared, child })
        );
    }

    #[test]
    fn on_aarch64_the_child_is_behind_the_branch() {
        let code = Bytes::of_words(&[
            0xd280_1b88, //  0: mov x8, #220
            0xd400_0001, //  4: svc #0
            0xb400_0040, //  8: cbz x0, 16
            0xd65f_03c0, // 12: ret
            0xa8c1_03e1, // 16: ldp x1, x0, [sp], #16
            0xd63f_0020, // 20: blr x1
            0xd280_0ba8, // 24: mov x8, #93
            0xd400_0001, // 28: svc #0
        ]);
        let (shared, child) = (range(8, 12), range(16, 32));
        assert_eq!(
            clone_before(Arch::Aarch64, &code, LinkAddress(23)),
            Some(AfterClone { shared, child })
        );
    }

    #[test]
    fn start_up_code_ends_where_a_function_begins() {
        let code = Bytes(vec![
            0x90, //                          0: nop
            0x31, 0xed, //                    1: xor ebp, ebp
            0x48, 0x83, 0xe4, 0xf0, //        3: and rsp, -16
            0xe8, 0x00, 0x10, 0x00, 0x00, //  7: call elsewhere
            0x48, 0xff, 0xcf, //             12: dec rdi
            0xc3, //                         15: ret
        ]);
        let is_root = |entry, address| {
            is_start_up_code(
                Arch::X86_64,
                &code,
                LinkAddress(entry),
                LinkAddress(address),
            )
        };
        assert!(is_root(1, 11));
        assert!(!is_root(1, 12));
        assert!(!is_root(12, 12), "a library's first function");
    }
}
