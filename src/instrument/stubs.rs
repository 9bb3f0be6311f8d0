//! Writes the machine code of a module's stubs, and remembers what each part of it stands for.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction};

use super::routines::{self, Reason};
use super::survey;
use crate::address::LinkAddress;
use crate::elf::Image;

/// The bytes below the stack pointer that the interrupted code may be using.
const RED_ZONE: u16 = 128;
/// lea rsp, [rsp - 128]
const SKIP_RED_ZONE: [u8; 5] = [0x48, 0x8d, 0x64, 0x24, 0x80];
pub const JUMP: u8 = 0xe9;
const CALL: u8 = 0xe8;

/// What a sample in a stub was doing. A depth is how far the stub has lowered the stack pointer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// On the way into a function.
    Counting { depth: u16 },
    /// Doing the work of the function's own instruction.
    Moved { from: LinkAddress, depth: u16 },
    /// Talking to the recorder.
    SettingUp,
}

/// A stub's call of the counting routine.
#[derive(Clone, Copy)]
pub struct Probe {
    /// Where that call returns to, which is the key of its counters.
    pub key: u32,
    pub callee: LinkAddress,
    /// The jump that leads here, if this stands for one tail call.
    pub jump: Option<LinkAddress>,
}

/// A distance of four bytes at `at`, counted from `end`.
#[derive(Clone, Copy)]
pub struct Link {
    pub at: u32,
    pub end: u32,
    pub to: LinkAddress,
}

#[derive(Default)]
pub struct Stubs {
    pub code: Vec<u8>,
    /// These two are sorted by their offset in `code`.
    pub places: Vec<(u32, Place)>,
    pub probes: Vec<Probe>,
    /// From the stubs to the module.
    pub links: Vec<Link>,
    /// The jumps among the moved instructions, each with its original address. They may lead to
    /// other stubs.
    pub loose_jumps: Vec<(LinkAddress, Link)>,
    pub loose_calls: Vec<Link>,
    /// Where each moved instruction is now, sorted.
    pub copies: Vec<(LinkAddress, u32)>,
}

impl Stubs {
    pub fn new() -> Self {
        Self {
            code: routines::counting().to_vec(),
            places: vec![(
                0,
                Place::Counting {
                    depth: RED_ZONE + 8,
                },
            )],
            ..Self::default()
        }
    }

    pub fn end(&self) -> u32 {
        self.code.len() as u32
    }

    fn put(&mut self, place: Place, bytes: &[u8]) {
        if self.places.last().is_none_or(|&(_, last)| last != place) {
            self.places.push((self.end(), place));
        }
        self.code.extend_from_slice(bytes);
    }

    /// An instruction that ends in a distance, which is left open.
    fn put_linked(&mut self, place: Place, start: &[u8], to: LinkAddress) -> Link {
        self.put(place, start);
        self.code.extend([0; 4]);
        Link {
            at: self.end() - 4,
            end: self.end(),
            to,
        }
    }

    fn put_local(&mut self, place: Place, start: &[u8], to: u32) {
        let link = self.put_linked(place, start, LinkAddress(0));
        self.aim(link, to);
    }

    pub fn aim(&mut self, Link { at, end, .. }: Link, to: u32) {
        self.code[at as usize..][..4].copy_from_slice(&to.wrapping_sub(end).to_le_bytes());
    }

    /// `routine` is one of the two that count.
    pub fn count(&mut self, routine: u32, callee: LinkAddress, jump: Option<LinkAddress>) {
        self.put(Place::Counting { depth: 0 }, &SKIP_RED_ZONE);
        self.put_local(Place::Counting { depth: RED_ZONE }, &[CALL], routine);
        self.probes.push(Probe {
            key: self.end(),
            callee,
            jump,
        });
    }

    /// A way into a function's copy for one tail call. Returns where it starts.
    pub fn tail_call(&mut self, callee: LinkAddress, jump: LinkAddress, copy: u32) -> u32 {
        let start = self.end();
        self.count(routines::COUNT_CHECKED, callee, Some(jump));
        self.put_local(Place::Counting { depth: 0 }, &[JUMP], copy);
        start
    }

    /// Goes on in the module. Returns where that jump is.
    pub fn leave(&mut self, to: LinkAddress) -> u32 {
        let link = self.put_linked(Place::Moved { from: to, depth: 0 }, &[JUMP], to);
        self.links.push(link);
        link.at - 1
    }

    /// Copies whole instructions, and then goes on after them. `hook` says before which of them to
    /// tell the recorder.
    pub fn copy(
        &mut self,
        image: &Image,
        moved: &Range<LinkAddress>,
        hook: impl Fn(LinkAddress) -> Option<Reason>,
    ) {
        let (mut decoder, mut goes_on) = (survey::decoder(image, moved.start), true);
        while decoder.ip() < moved.end.0 {
            let instruction = decoder.decode();
            let from = LinkAddress(instruction.ip());
            let bytes = &image.bytes_at(from).unwrap_or_default()[..instruction.len()];
            let offsets = decoder.get_constant_offsets(&instruction);
            self.copies.push((from, self.end()));
            if let Some(reason) = hook(from) {
                // push REASON; call [rip + agent]
                self.put(Place::SettingUp, &SKIP_RED_ZONE);
                self.put_local(
                    Place::SettingUp,
                    &[0x6a, reason as u8, 0xff, 0x15],
                    routines::AGENT_POINTER,
                );
            }
            let displacement = offsets
                .has_displacement()
                .then(|| offsets.displacement_offset());
            self.relocate(&instruction, bytes, displacement);
            goes_on = !survey::never_goes_on(&instruction)
                && instruction.mnemonic() != iced_x86::Mnemonic::Call;
        }
        if goes_on {
            self.leave(moved.end);
        }
    }

    fn relocate(&mut self, instruction: &Instruction, bytes: &[u8], displacement: Option<usize>) {
        let (from, target) = (
            LinkAddress(instruction.ip()),
            LinkAddress(instruction.near_branch_target()),
        );
        let (mut place, mut bytes) = (Place::Moved { from, depth: 0 }, bytes.to_vec());
        match instruction.flow_control() {
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                let conditional = [0x0f, 0x7f + instruction.condition_code() as u8];
                let link = self.put_linked(
                    place,
                    if instruction.is_jcc_short_or_near() {
                        &conditional
                    } else {
                        &[JUMP]
                    },
                    target,
                );
                return self.loose_jumps.push((from, link));
            }
            FlowControl::Call => {
                place = self.push_return_address(instruction);
                let link = self.put_linked(place, &[JUMP], target);
                return self.loose_calls.push(link);
            }
            FlowControl::IndirectCall => {
                // `ff /2` becomes `ff /4`. No prefix is ff.
                place = self.push_return_address(instruction);
                bytes
                    .iter_mut()
                    .skip_while(|byte| **byte != 0xff)
                    .skip(1)
                    .take(1)
                    .for_each(|modrm| *modrm ^= 6 << 3);
            }
            _ => {}
        }
        let start = self.end();
        self.put(place, &bytes);
        if let Some(offset) = displacement.filter(|_| instruction.is_ip_rel_memory_operand()) {
            self.links.push(Link {
                at: start + offset as u32,
                end: self.end(),
                to: LinkAddress(instruction.ip_rel_memory_address()),
            });
        }
    }

    /// Pushes what the original call would have. A real call comes first, or the CPU would
    /// mispredict every later return.
    fn push_return_address(&mut self, call: &Instruction) -> Place {
        let place = |depth| Place::Moved {
            from: LinkAddress(call.ip()),
            depth,
        };
        // call +1; int3; push rax; lea rax, [rip + return]; mov [rsp + 8], rax; pop rax
        self.put(place(0), &[CALL, 1, 0, 0, 0, 0xcc]);
        self.put(place(8), &[0x50]);
        let link = self.put_linked(place(16), &[0x48, 0x8d, 0x05], LinkAddress(call.next_ip()));
        self.links.push(link);
        self.put(place(16), &[0x48, 0x89, 0x44, 0x24, 0x08, 0x58]);
        place(8)
    }

    pub fn copy_of(&self, address: LinkAddress) -> Option<u32> {
        self.copies
            .binary_search_by_key(&address, |&(from, _)| from)
            .ok()
            .map(|index| self.copies[index].1)
    }
}
