//! Copies from a stopped thread what the kernel would have put into a sample.

use perf_event_open_sys::bindings::PERF_CONTEXT_USER;

use super::registers::Registers;
use crate::address::RuntimeAddress;
use crate::arch::Arch;
use crate::profile::StackMode;
use crate::records::{Sample, Words};
use crate::sampler::proc;

const LARGEST_STACK: u64 = 64 << 10;
/// With frame pointers, enough to get out of a leaf function that keeps none, and to spare most
/// reads.
const SMALL_STACK: u64 = 4 << 10;
/// The kernel's own limit.
const LONGEST_CHAIN: usize = 127;

pub struct Snapshot {
    /// The thread was in a system call.
    pub is_in_call: bool,
    pc: u64,
    arch: Arch,
    registers: Vec<[u8; 8]>,
    chain: Vec<[u8; 8]>,
    stack: Vec<u8>,
    stack_is_full: bool,
}

impl Snapshot {
    /// `stack_end` is an address that no frame lies beyond, if one is known.
    pub fn take(
        tid: i32,
        registers: &Registers,
        is_in_call: bool,
        mode: StackMode,
        stack_end: Option<u64>,
    ) -> Self {
        let (pc, sp, arch) = (registers.pc(), registers.sp(), registers.arch());
        let (stack, chain) = Default::default();
        let mut snapshot = Self {
            is_in_call,
            pc,
            arch,
            registers: Vec::new(),
            chain,
            stack,
            stack_is_full: false,
        };
        let most = match mode {
            StackMode::Dwarf => LARGEST_STACK,
            StackMode::FramePointers => SMALL_STACK,
            StackMode::None => return snapshot,
        };
        let wanted = stack_end.map_or(most, |end| end.saturating_sub(sp).min(most));
        let filled = proc::read_memory(
            tid,
            RuntimeAddress(sp),
            wanted as usize,
            &mut snapshot.stack,
        );
        let filled = filled.map_or(0, <[u8]>::len);
        snapshot.stack.truncate(filled);
        snapshot.stack_is_full = filled as u64 == most;
        snapshot.registers = registers
            .in_perf_order()
            .into_iter()
            .map(u64::to_le_bytes)
            .collect();
        snapshot.follow_frame_pointers(tid, sp, registers.fp());
        snapshot
    }

    /// Only this crosses from Go's system stack to a goroutine's. The unwinder checks each step.
    fn follow_frame_pointers(&mut self, tid: i32, sp: u64, mut fp: u64) {
        let word = usize::from(self.arch.word());
        let record_at = |fp: u64, start: u64, bytes: &[u8]| {
            let record = bytes
                .get(fp.checked_sub(start)? as usize..)?
                .get(..2 * word)?;
            let value = |bytes: &[u8]| {
                bytes
                    .iter()
                    .rev()
                    .fold(0, |value, &byte| value << 8 | u64::from(byte))
            };
            Some((value(&record[..word]), value(&record[word..])))
        };
        self.chain = [PERF_CONTEXT_USER, self.pc].map(u64::to_le_bytes).into();
        let (mut elsewhere, mut bytes) = (0, Vec::new());
        while self.chain.len() <= LONGEST_CHAIN && fp >= 1 << 16 && fp.is_multiple_of(word as u64) {
            let record = record_at(fp, sp, &self.stack)
                .or_else(|| record_at(fp, elsewhere, &bytes))
                .or_else(|| {
                    let length = proc::read_memory(tid, RuntimeAddress(fp), 2048, &mut bytes)
                        .ok()?
                        .len();
                    bytes.truncate(length);
                    elsewhere = fp;
                    record_at(fp, elsewhere, &bytes)
                });
            let Some((next, return_address)) = record.filter(|&(_, address)| address >= 1 << 12)
            else {
                return;
            };
            self.chain.push(return_address.to_le_bytes());
            // Where the register holds other data, this might be any linked list, and cost a read
            // for each link.
            let leaps = next.wrapping_sub(fp) > LARGEST_STACK;
            if leaps && record_at(fp, sp, &self.stack).is_none() {
                return;
            }
            fp = next;
        }
    }

    /// All that may be the address of a frame's code.
    pub fn words(&self) -> impl Iterator<Item = u64> {
        let wide = [&self.registers[..], &self.chain, self.stack.as_chunks().0]
            .into_iter()
            .flat_map(|part| Words(part).iter());
        let narrow = if self.arch.word() == 4 {
            self.stack.as_chunks().0
        } else {
            &[]
        };
        wide.chain(narrow.iter().map(|word| u32::from_le_bytes(*word).into()))
            .chain([self.pc])
    }

    pub fn size(&self) -> usize {
        self.stack.capacity() + size_of::<Self>()
    }

    pub fn as_sample(&self, event: u16, period: u64) -> Sample<'_> {
        Sample {
            event,
            period,
            ip: RuntimeAddress(self.pc),
            chain: Words(&self.chain),
            registers: Words(&self.registers),
            register_mask: Arch::HOST.perf_mask(),
            arch: self.arch,
            stack: &self.stack,
            stack_is_full: self.stack_is_full,
            ..Sample::default()
        }
    }
}
