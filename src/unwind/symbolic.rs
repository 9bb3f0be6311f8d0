//! Runs machine code symbolically, with each register's value expressed in terms of the registers
//! at the start.
//!
//! Paths with the fewest calls are tried first, because the code after a call that never returns
//! belongs to something else.

use std::borrow::Cow;
use std::collections::VecDeque;

use rustc_hash::FxHashSet;

use crate::address::LinkAddress;
use crate::arch::{Arch, REGISTERS, Register};
use crate::elf::Image;
use crate::elf::instructions::{self, Flow, Instruction, Move};

/// How many instructions one search may look at.
const BUDGET: usize = 8192;

/// What a scan needs to know of the code.
pub trait Listing {
    /// At least one instruction's worth, where there is code.
    fn bytes_at(&self, address: LinkAddress) -> Option<Cow<'_, [u8]>>;
    /// Up to `most` bytes of the code that ends at `address`.
    fn bytes_before(&self, address: LinkAddress, most: usize) -> Cow<'_, [u8]>;
    /// Whether a function is known to start here.
    fn is_entry(&self, _address: LinkAddress) -> bool {
        false
    }
    /// Whether this is in the PLT.
    fn is_stub(&self, _address: LinkAddress) -> bool {
        false
    }
    /// Whether this is the PLT's code for lazy binding, which hands the loader two words above the
    /// return address.
    fn is_lazy_binding(&self, _address: LinkAddress) -> bool {
        false
    }
}

/// A register's value at the start, plus an offset.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub base: Register,
    pub offset: i64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Value {
    Unknown,
    At(Place),
    /// What memory held at that place at the start.
    Loaded(Place),
    /// That register's value at the start, plus an unknown amount.
    Near(Register),
}

impl Value {
    pub fn original(base: Register) -> Self {
        Self::At(Place { base, offset: 0 })
    }

    /// The register that it was computed from, without a load.
    pub fn origin(self) -> Option<Register> {
        match self {
            Self::At(Place { base, .. }) | Self::Near(base) => Some(base),
            Self::Unknown | Self::Loaded(_) => None,
        }
    }
}

/// A call that a path has gone past, as if it returned.
#[derive(Clone, Copy)]
pub struct Call {
    pub sp: Option<Place>,
    pub target: Option<LinkAddress>,
}

#[derive(Clone, Copy)]
struct Store {
    place: Place,
    value: Value,
}

#[derive(Clone)]
pub struct State {
    registers: [Value; REGISTERS],
    stores: Vec<Store>,
    pub calls: Vec<Call>,
}

impl State {
    pub fn value(&self, register: Register) -> Value {
        self.registers[usize::from(register)]
    }

    pub fn place(&self, register: Register, offset: i64) -> Option<Place> {
        let Value::At(start) = self.value(register) else {
            return None;
        };
        Some(Place {
            offset: start.offset.wrapping_add(offset),
            ..start
        })
    }

    /// How far `register` is from where the stack pointer started.
    pub fn on_stack(&self, arch: Arch, register: Register) -> Option<i64> {
        let place = self.place(register, 0)?;
        (place.base == arch.sp()).then_some(place.offset)
    }

    pub fn load(&self, place: Place) -> Value {
        self.stores
            .iter()
            .rfind(|store| store.place == place)
            .map_or(Value::Loaded(place), |store| store.value)
    }

    /// Where the value that `register` started with was saved, from where the stack pointer did.
    pub fn slot_of(&self, arch: Arch, register: Register) -> Option<i64> {
        self.stores
            .iter()
            .find(|store| store.place.base == arch.sp() && store.value == Value::original(register))
            .map(|store| store.place.offset)
    }

    /// Where the return address is that a call pushed just before the start. V8's builtins move
    /// it, to put more arguments above it.
    pub fn return_slot(&self, arch: Arch) -> Option<i64> {
        let first = Place {
            base: arch.sp(),
            offset: 0,
        };
        let mut places = std::iter::once(first).chain(self.stores.iter().map(|it| it.place));
        let slot =
            places.find(|&it| it.base == first.base && self.load(it) == Value::Loaded(first));
        Some(slot?.offset)
    }

    fn near(&self, register: Register) -> Value {
        self.value(register)
            .origin()
            .map_or(Value::Unknown, Value::Near)
    }

    fn apply(&mut self, change: Move) {
        let (register, value) = match change {
            Move::Set {
                to,
                from,
                offset: 0,
            } => (to, self.registers[usize::from(from)]),
            Move::Set { to, from, offset } => (
                to,
                self.place(from, offset).map_or(self.near(from), Value::At),
            ),
            Move::Shift { to, from } => (to, self.near(from)),
            Move::Load { to, base, offset } => (
                to,
                self.place(base, offset)
                    .map_or(Value::Unknown, |at| self.load(at)),
            ),
            Move::Clobber(register) => (register, Value::Unknown),
            Move::Store { from, base, offset } => {
                let value = self.registers[usize::from(from)];
                return self
                    .stores
                    .extend(self.place(base, offset).map(|place| Store { place, value }));
            }
        };
        self.registers[usize::from(register)] = value;
    }
}

/// Calls `arrived` before each instruction that can be reached from `start`, until it has an
/// answer.
pub fn search<T>(
    arch: Arch,
    code: &impl Listing,
    start: LinkAddress,
    mut arrived: impl FnMut(&Instruction, &State) -> Option<T>,
) -> Option<T> {
    let registers = std::array::from_fn(|register| Value::original(register as Register));
    let mut paths = VecDeque::from([(
        start,
        State {
            registers,
            stores: Vec::new(),
            calls: Vec::new(),
        },
    )]);
    let mut seen = FxHashSet::default();
    while let Some((address, mut state)) = paths.pop_front().filter(|_| seen.len() < BUDGET) {
        let Some(bytes) = code.bytes_at(address).filter(|_| seen.insert(address)) else {
            continue;
        };
        let Some(instruction) = instructions::decode(arch, &bytes, address) else {
            continue;
        };
        if let Some(answer) = arrived(&instruction, &state) {
            return Some(answer);
        }
        instructions::moves(arch, &bytes)
            .into_iter()
            .for_each(|change| state.apply(change));
        let next = instruction.next();
        match instruction.flow {
            Flow::Next => paths.push_front((next, state)),
            Flow::Jump(Some(target)) => paths.push_front((target, state)),
            Flow::Branch(target) => {
                paths.push_front((target, state.clone()));
                paths.push_front((next, state));
            }
            Flow::Padding | Flow::Call(_) if code.is_entry(next) => {}
            Flow::Padding => paths.push_front((next, state)),
            Flow::Call(target) => {
                let sp = state.place(arch.sp(), 0);
                state.calls.push(Call { sp, target });
                let lost = (0..REGISTERS as Register)
                    .filter(|r| *r != arch.sp() && !arch.callee_saved().contains(r));
                lost.for_each(|register| state.apply(Move::Clobber(register)));
                paths.push_back((next, state));
            }
            Flow::Jump(None) | Flow::Return | Flow::Trap => {}
        }
    }
    None
}

/// The bytes that a call pushes.
pub fn pushed(arch: Arch) -> i64 {
    if arch.link().is_some() {
        0
    } else {
        arch.word().into()
    }
}

/// Where the call that ends at `return_address` leads, if that is fixed.
pub fn call_target(
    arch: Arch,
    code: &impl Listing,
    return_address: LinkAddress,
) -> Option<LinkAddress> {
    let start = return_address.plus(if arch == Arch::Aarch64 { -4 } else { -5 });
    let call = instructions::decode(arch, &code.bytes_at(start)?, start)?;
    match call.flow {
        Flow::Call(target) if call.next() == return_address => target,
        _ => None,
    }
}

impl Listing for Image {
    fn bytes_at(&self, address: LinkAddress) -> Option<Cow<'_, [u8]>> {
        Image::bytes_at(self, address).map(Cow::Borrowed)
    }

    fn bytes_before(&self, address: LinkAddress, most: usize) -> Cow<'_, [u8]> {
        let (before, _) = self.bytes_around(address).unwrap_or_default();
        Cow::Borrowed(&before[before.len().saturating_sub(most)..])
    }

    fn is_entry(&self, address: LinkAddress) -> bool {
        self.symbol(address)
            .is_some_and(|symbol| symbol.is_sized && symbol.range.start == address)
            || self
                .unwind_entry(address)
                .is_some_and(|entry| entry.range().start == address)
    }

    fn is_stub(&self, address: LinkAddress) -> bool {
        self.stub(address).is_some()
    }

    fn is_lazy_binding(&self, address: LinkAddress) -> bool {
        self.has_section(".dynamic")
            && self
                .stub(address)
                .is_some_and(|(start, target)| target.is_none() && address.0 - start.0 < 32)
    }
}

/// Code that starts at address 0, and has neither symbols nor tables.
#[cfg(test)]
pub struct Bytes(pub Vec<u8>);

#[cfg(test)]
impl Bytes {
    pub fn of_words(words: &[u32]) -> Self {
        Self(words.iter().flat_map(|word| word.to_le_bytes()).collect())
    }
}

#[cfg(test)]
impl Listing for Bytes {
    fn bytes_at(&self, address: LinkAddress) -> Option<Cow<'_, [u8]>> {
        self.0.get(address.0 as usize..).map(Cow::Borrowed)
    }

    fn bytes_before(&self, address: LinkAddress, most: usize) -> Cow<'_, [u8]> {
        let end = address.0 as usize;
        Cow::Borrowed(&self.0[end.saturating_sub(most)..end])
    }
}
