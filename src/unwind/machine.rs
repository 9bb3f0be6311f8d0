//! The registers and the stack memory that a sample captured.

use crate::arch::{Arch, REGISTERS, Register};
use crate::records::Sample;

/// Values by DWARF number. One that a step can't recover becomes unknown.
#[derive(Clone, Copy)]
pub struct Registers {
    values: [u64; REGISTERS],
    known: u64,
}

impl Registers {
    pub fn of(sample: &Sample<'_>, arch: Arch) -> Self {
        let mut registers = Self {
            values: [0; REGISTERS],
            known: 0,
        };
        let mut bits = sample.register_mask;
        for value in sample.registers.iter() {
            if let Some(register) = arch.register_from_perf(bits.trailing_zeros()) {
                registers.set(
                    register,
                    Some(if arch.word() == 4 {
                        value & 0xffff_ffff
                    } else {
                        value
                    }),
                );
            }
            bits &= bits.wrapping_sub(1);
        }
        registers
    }

    pub fn get(&self, register: Register) -> Option<u64> {
        self.values
            .get(usize::from(register))
            .copied()
            .filter(|_| self.known >> register & 1 == 1)
    }

    pub fn set(&mut self, register: Register, value: Option<u64>) {
        if let Some(slot) = self.values.get_mut(usize::from(register)) {
            *slot = value.unwrap_or(0);
            self.known = self.known & !(1 << register) | u64::from(value.is_some()) << register;
        }
    }

    pub fn forget(&mut self) {
        self.known = 0;
    }
}

/// The copy of the stack.
#[derive(Clone, Copy)]
pub struct Memory<'a> {
    pub start: u64,
    pub bytes: &'a [u8],
    pub word: u8,
}

impl Memory<'_> {
    #[inline]
    pub fn read(&self, address: u64) -> Option<u64> {
        let rest = self
            .bytes
            .get(address.wrapping_sub(self.start) as usize..)?;
        if self.word == 8 {
            rest.first_chunk().map(|bytes| u64::from_le_bytes(*bytes))
        } else {
            rest.first_chunk()
                .map(|bytes| u32::from_le_bytes(*bytes).into())
        }
    }
}
