//! Applies a whole row to all the registers: the slow path.

use gimli::{EvaluationResult, LittleEndian, Location, Value};

use super::machine::{Memory, Registers};
use super::row::{Cfa, Row, Source};
use crate::arch::Arch;
use crate::elf::Slice;

/// Why a value couldn't be had.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Missing {
    /// It is at this address, outside the copy.
    Memory(u64),
    /// It depends on a register that was lost, or the rule makes no sense.
    Register,
}

/// A value to take for one address outside the copy.
#[derive(Clone, Copy)]
pub struct Assumption {
    pub address: u64,
    pub value: u64,
}

pub struct Frame<'a> {
    pub arch: Arch,
    pub registers: &'a Registers,
    pub memory: Memory<'a>,
    pub assumed: Option<Assumption>,
}

impl Frame<'_> {
    pub fn cfa(&self, row: &Row) -> Result<u64, Missing> {
        match &row.cfa {
            Cfa::Register(base, offset) => Ok(self.register(*base)?.wrapping_add_signed(*offset)),
            Cfa::Expression(expression) => self.evaluate(expression, None),
        }
    }

    /// The caller's registers, with its program counter.
    pub fn caller(&self, row: &Row, cfa: u64) -> Result<Registers, Missing> {
        // Scratch registers are kept too. A table only refers to one across a call where assembly
        // code preserves it.
        let mut caller = *self.registers;
        caller.set(self.arch.sp(), Some(cfa));
        for (register, source) in &row.registers {
            caller.set(*register, self.value(source, cfa, Some(*register)).ok());
        }
        caller.set(
            self.arch.pc(),
            Some(self.value(&row.return_address, cfa, self.arch.link())?),
        );
        Ok(caller)
    }

    /// `home` is the register that the value was saved from.
    fn value(&self, source: &Source, cfa: u64, home: Option<u8>) -> Result<u64, Missing> {
        let address = match source {
            Source::Undefined => return Err(Missing::Register),
            Source::Register(register) => return self.register(*register),
            Source::Value(offset) => return Ok(cfa.wrapping_add_signed(*offset)),
            Source::ValueOfExpression(expression) => return self.evaluate(expression, Some(cfa)),
            Source::Saved(offset) => cfa.wrapping_add_signed(*offset),
            Source::SavedAtExpression(expression) => self.evaluate(expression, Some(cfa))?,
        };
        // Compilers don't say when an epilogue pops a register, but then its slot is just below the
        // stack pointer.
        match home.filter(|_| {
            self.register(self.arch.sp())
                .is_ok_and(|sp| (1..=256).contains(&sp.wrapping_sub(address)))
        }) {
            Some(home) if self.memory.read(address).is_none() => self.register(home),
            _ => self.read(address),
        }
    }

    fn register(&self, register: u8) -> Result<u64, Missing> {
        self.registers.get(register).ok_or(Missing::Register)
    }

    fn read(&self, address: u64) -> Result<u64, Missing> {
        let assumed = || {
            self.assumed
                .filter(|word| word.address == address)
                .map(|word| word.value)
        };
        self.memory
            .read(address)
            .or_else(assumed)
            .ok_or(Missing::Memory(address))
    }

    fn evaluate(&self, expression: &[u8], initial: Option<u64>) -> Result<u64, Missing> {
        let encoding = gimli::Encoding {
            address_size: self.arch.word(),
            format: gimli::Format::Dwarf32,
            version: 4,
        };
        let mut evaluation =
            gimli::Expression(Slice::new(expression, LittleEndian)).evaluation(encoding);
        evaluation.set_max_iterations(256);
        if let Some(initial) = initial {
            evaluation.set_initial_value(initial);
        }
        let mut state = evaluation.evaluate();
        loop {
            state = match state.map_err(|_| Missing::Register)? {
                EvaluationResult::Complete => break,
                EvaluationResult::RequiresRegister { register, .. } => {
                    let value =
                        self.register(register.0.try_into().map_err(|_| Missing::Register)?)?;
                    evaluation.resume_with_register(Value::Generic(value))
                }
                EvaluationResult::RequiresMemory {
                    address,
                    size: size @ 1..=8,
                    ..
                } => evaluation.resume_with_memory(Value::Generic(
                    self.read(address)? & (u64::MAX >> (64 - 8 * size)),
                )),
                _ => return Err(Missing::Register),
            };
        }
        match evaluation.as_result() {
            [
                gimli::Piece {
                    location: Location::Address { address },
                    ..
                },
            ] => Ok(*address),
            _ => Err(Missing::Register),
        }
    }
}
