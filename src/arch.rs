//! The instruction sets we know, and how each numbers its registers.

/// Room for the DWARF numbers of every general register, and the program counter, on any
/// architecture here.
pub const REGISTERS: usize = 33;

/// A register's DWARF number.
pub type Register = u8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    X86,
    Aarch64,
}

impl Default for Arch {
    fn default() -> Self {
        Self::HOST
    }
}

impl Arch {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") {
        Self::Aarch64
    } else {
        Self::X86_64
    };

    /// We know no 32-bit Arm, whose files have no rules for us anyway.
    pub const fn in_32_bit_mode(self) -> Self {
        if let Self::X86_64 = self {
            Self::X86
        } else {
            self
        }
    }

    /// The size of a pointer in bytes.
    pub const fn word(self) -> u8 {
        match self {
            Self::X86 => 4,
            Self::X86_64 | Self::Aarch64 => 8,
        }
    }

    pub const fn sp(self) -> Register {
        match self {
            Self::X86_64 => 7,
            Self::X86 => 4,
            Self::Aarch64 => 31,
        }
    }

    pub const fn fp(self) -> Register {
        match self {
            Self::X86_64 => 6,
            Self::X86 => 5,
            Self::Aarch64 => 29,
        }
    }

    pub const fn pc(self) -> Register {
        match self {
            Self::X86_64 => 16,
            Self::X86 => 8,
            Self::Aarch64 => 32,
        }
    }

    /// The register in which a call leaves its return address, where it isn't pushed.
    pub const fn link(self) -> Option<Register> {
        match self {
            Self::Aarch64 => Some(30),
            Self::X86_64 | Self::X86 => None,
        }
    }

    /// The registers that a function must hand back to its caller unchanged.
    pub const fn callee_saved(self) -> &'static [Register] {
        match self {
            Self::X86_64 => &[3, 6, 12, 13, 14, 15],
            Self::X86 => &[3, 5, 6, 7],
            Self::Aarch64 => &[19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29],
        }
    }

    /// The `sample_regs_user` mask that asks for every general register.
    pub const fn perf_mask(self) -> u64 {
        match self {
            Self::X86_64 => 0x00ff_01ff,
            Self::X86 => 0x01ff,
            Self::Aarch64 => (1 << 33) - 1,
        }
    }

    /// Translates a bit of that mask, as `asm/perf_regs.h` numbers them.
    pub fn register_from_perf(self, bit: u32) -> Option<Register> {
        match (self, bit) {
            (Self::X86_64, 0..=8) => Some([0, 3, 2, 1, 4, 5, 6, 7, 16][bit as usize]),
            (Self::X86_64, 16..=23) => Some(bit as u8 - 8),
            (Self::X86, 0..=8) => Some([0, 3, 1, 2, 6, 7, 5, 4, 8][bit as usize]),
            (Self::Aarch64, 0..=32) => Some(bit as u8),
            _ => None,
        }
    }
}
