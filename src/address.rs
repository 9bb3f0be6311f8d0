//! The three kinds of code address, kept apart by the type checker.

/// An address in a running process or in the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RuntimeAddress(pub u64);

/// An address as the linker assigned it: what symbols, DWARF and unwind tables use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LinkAddress(pub u64);

/// A position in an ELF file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FileOffset(pub u64);

impl LinkAddress {
    /// Wraps around, because the operands come from files that may be damaged.
    pub fn plus(self, bytes: i64) -> Self {
        Self(self.0.wrapping_add_signed(bytes))
    }
}
