//! Decodes machine code: where control goes, what happens to the registers, and how it reads.

mod aarch64;
mod x86;

use smallvec::SmallVec;

use crate::address::LinkAddress;
use crate::arch::{Arch, Register};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Instruction {
    pub address: LinkAddress,
    pub length: u8,
    pub flow: Flow,
    /// The fixed address of its memory operand, if it has one.
    pub reference: Option<LinkAddress>,
    /// The fixed address that its memory operand indexes from, if it does.
    pub table: Option<LinkAddress>,
}

impl Instruction {
    pub fn covers(&self, address: LinkAddress) -> bool {
        (self.address..self.next()).contains(&address)
    }

    pub fn next(&self) -> LinkAddress {
        self.address.plus(self.length.into())
    }
}

/// A target is `None` when it is only known at run time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flow {
    Next,
    Padding,
    Call(Option<LinkAddress>),
    Jump(Option<LinkAddress>),
    /// Either jumps or goes on.
    Branch(LinkAddress),
    Return,
    /// Never goes on: a breakpoint, a halt, or no instruction at all.
    Trap,
}

/// What an instruction does to the general registers, as far as an unwinder cares. Calls and
/// returns have none.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Move {
    /// `to = from + offset`
    Set {
        to: Register,
        from: Register,
        offset: i64,
    },
    /// `to = [base + offset]`
    Load {
        to: Register,
        base: Register,
        offset: i64,
    },
    /// `[base + offset] = from`
    Store {
        from: Register,
        base: Register,
        offset: i64,
    },
    /// `to = from`, rounded or moved by an amount that is only known at run time
    Shift {
        to: Register,
        from: Register,
    },
    Clobber(Register),
}

pub type Moves = SmallVec<[Move; 4]>;

/// The instruction at the start of `bytes`.
pub fn decode(arch: Arch, bytes: &[u8], address: LinkAddress) -> Option<Instruction> {
    match arch {
        Arch::Aarch64 => aarch64::decode(bytes, address),
        Arch::X86_64 | Arch::X86 => x86::decode(arch, bytes, address),
    }
}

/// Each instruction in turn, with its bytes.
pub fn decode_all(
    arch: Arch,
    mut bytes: &[u8],
    mut address: LinkAddress,
) -> impl Iterator<Item = (Instruction, &[u8])> {
    std::iter::from_fn(move || {
        let instruction = decode(arch, bytes, address)?;
        address = instruction.next();
        Some((
            instruction,
            bytes.split_off(..usize::from(instruction.length))?,
        ))
    })
}

pub fn moves(arch: Arch, bytes: &[u8]) -> Moves {
    match arch {
        Arch::Aarch64 => aarch64::moves(bytes),
        Arch::X86_64 | Arch::X86 => x86::moves(arch, bytes),
    }
}

/// Assembly text, with jump targets as absolute addresses.
pub fn text(arch: Arch, bytes: &[u8], address: LinkAddress) -> String {
    match arch {
        Arch::Aarch64 => aarch64::text(bytes, address),
        Arch::X86_64 | Arch::X86 => x86::text(arch, bytes, address),
    }
}

/// Whether `bytes` can end in a call, as the bytes before a true return address do.
pub fn ends_in_call(arch: Arch, bytes: &[u8]) -> bool {
    match arch {
        Arch::Aarch64 => bytes.last_chunk::<4>().is_some_and(|last| {
            matches!(
                aarch64::decode(last, LinkAddress(0)),
                Some(Instruction {
                    flow: Flow::Call(_),
                    ..
                })
            )
        }),
        Arch::X86_64 | Arch::X86 => x86::ends_in_call(bytes),
    }
}
