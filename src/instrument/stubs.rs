//! Writes the machine code of a module's stubs, and remembers what each part of it stands for.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction};

use super::origins::{Origins, Step, Undo};
use super::routines::{self, ROUTINE_CALL_SIZE, Routine};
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
    /// In a hook.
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

/// The header's distances are counted from the start of the stubs.
fn header_link(at: u32, to: LinkAddress) -> Link {
    Link { at, end: 0, to }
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
    pub origins: Origins,
}

impl Stubs {
    pub fn new() -> Self {
        Self {
            code: routines::preamble(),
            places: vec![
                (
                    0,
                    Place::Counting {
                        depth: RED_ZONE + 8,
                    },
                ),
                (Routine::Loading as u32, Place::SettingUp),
            ],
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

    /// At the next instruction, all is as it would be at `origin`.
    fn stand_for(&mut self, origin: LinkAddress) {
        self.origins.steps.push((self.end(), Step::Exact(origin)));
    }

    /// From the next instruction on, what began at `start` has to be taken back.
    fn in_the_midst(&mut self, start: u32, depth: u16, is_rax_on_top: bool) {
        let undo = Undo {
            start,
            depth,
            is_rax_on_top,
        };
        self.origins.steps.push((self.end(), Step::Undo(undo)));
    }

    fn call_routine(&mut self, routine: Routine, origin: LinkAddress, place: fn(u16) -> Place) {
        let start = self.end();
        self.stand_for(origin);
        self.put(place(0), &SKIP_RED_ZONE);
        self.in_the_midst(start, RED_ZONE, false);
        self.put_local(place(RED_ZONE), &[CALL], routine as u32);
        debug_assert_eq!(self.end() - start, ROUTINE_CALL_SIZE);
    }

    /// `routine` is one of the two that count.
    pub fn count(&mut self, routine: Routine, callee: LinkAddress, jump: Option<LinkAddress>) {
        self.call_routine(routine, callee, |depth| Place::Counting { depth });
        self.probes.push(Probe {
            key: self.end(),
            callee,
            jump,
        });
    }

    /// A way into a function's copy for one tail call. Returns where it starts.
    pub fn tail_call(&mut self, callee: LinkAddress, jump: LinkAddress, copy: u32) -> u32 {
        let start = self.end();
        self.count(Routine::CountChecked, callee, Some(jump));
        self.stand_for(callee);
        self.put_local(Place::Counting { depth: 0 }, &[JUMP], copy);
        start
    }

    /// Goes on in the module. Returns where that jump is.
    pub fn leave(&mut self, to: LinkAddress) -> u32 {
        self.stand_for(to);
        let link = self.put_linked(Place::Moved { from: to, depth: 0 }, &[JUMP], to);
        self.links.push(link);
        link.at - 1
    }

    /// Takes the place of the first instruction of the trampoline for signals.
    pub fn leave_handler(&mut self, trampoline: LinkAddress) {
        let place = Place::Moved {
            from: trampoline,
            depth: 0,
        };
        self.stand_for(trampoline);
        // lea r11, [rip + trampoline]; jmp [rip + pointer]
        let link = self.put_linked(place, &[0x4c, 0x8d, 0x1d], trampoline);
        self.put_local(place, &[0xff, 0x25], routines::LEAVE_POINTER);
        self.links
            .extend([link, header_link(routines::RESTORER, trampoline)]);
    }

    /// Copies whole instructions, each after its hook, and then goes on after them. With `onward`
    /// the copy goes past those that moved, up to a system call and its hook.
    pub fn copy(
        &mut self,
        image: &Image,
        moved: &Range<LinkAddress>,
        onward: Option<LinkAddress>,
        hooks: &BTreeMap<LinkAddress, Routine>,
    ) {
        let end = onward.unwrap_or(moved.end);
        let hook = |stubs: &mut Self, address| {
            if let Some(&routine) = hooks.get(&address) {
                stubs.call_routine(routine, address, |_| Place::SettingUp);
            }
        };
        let (mut decoder, mut goes_on) = (survey::decoder(image, moved.start), true);
        while decoder.ip() < end.0 {
            let instruction = decoder.decode();
            let from = LinkAddress(instruction.ip());
            let bytes = &image.bytes_at(from).unwrap_or_default()[..instruction.len()];
            let offsets = decoder.get_constant_offsets(&instruction);
            self.copies
                .extend((from < moved.end).then_some((from, self.end())));
            hook(self, from);
            self.stand_for(from);
            let displacement = offsets
                .has_displacement()
                .then(|| offsets.displacement_offset());
            self.relocate(&instruction, bytes, displacement);
            goes_on = !survey::never_goes_on(&instruction)
                && instruction.mnemonic() != iced_x86::Mnemonic::Call;
        }
        if goes_on {
            onward.into_iter().for_each(|call| hook(self, call));
            self.leave(end);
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
        let start = self.end();
        self.put(place(0), &[CALL, 1, 0, 0, 0, 0xcc]);
        self.in_the_midst(start, 8, false);
        self.put(place(8), &[0x50]);
        self.in_the_midst(start, 16, true);
        let link = self.put_linked(place(16), &[0x48, 0x8d, 0x05], LinkAddress(call.next_ip()));
        self.links.push(link);
        self.put(place(16), &[0x48, 0x89, 0x44, 0x24, 0x08, 0x58]);
        self.in_the_midst(start, 8, false);
        place(8)
    }

    /// Ends the code, and adds the tables for signals.
    pub fn finish(&mut self) {
        let Some(tables) = std::mem::take(&mut self.origins).tables() else {
            return;
        };
        let steps = self.end();
        self.code.extend(routines::preamble_steps());
        self.code.extend(tables.steps);
        let leads = self.end();
        self.code.extend(tables.leads);
        for (at, value) in [
            (routines::STEPS, steps),
            (routines::LEADS, leads),
            (routines::LEADS_END, self.end()),
            (routines::LEADS_SPAN, tables.leads_span),
        ] {
            self.code[at as usize..][..4].copy_from_slice(&value.to_le_bytes());
        }
        self.links.push(header_link(routines::BASE, tables.base));
    }

    pub fn copy_of(&self, address: LinkAddress) -> Option<u32> {
        self.copies
            .binary_search_by_key(&address, |&(from, _)| from)
            .ok()
            .map(|index| self.copies[index].1)
    }
}
