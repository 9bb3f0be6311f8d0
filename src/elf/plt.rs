//! Names the stubs of the procedure linkage table after the relocations of the slots they jump
//! through.

use object::elf;
use rustc_hash::FxHashMap;

use super::Image;
use super::headers::Section;
use super::instructions::{self, Flow};
use crate::address::LinkAddress;
use crate::arch::Arch;
use crate::cursor::Cursor;

pub(super) struct Stub {
    start: LinkAddress,
    target: Option<Vec<u8>>,
}

fn is_plt(section: &Section) -> bool {
    section.is_executable && (section.name.starts_with(b".plt") || section.name == b".iplt")
}

impl Image {
    /// For an address in a PLT: where its stub starts, and the function it leads to. The code that
    /// the stubs share for lazy binding leads to none.
    pub fn stub(&self, address: LinkAddress) -> Option<(LinkAddress, Option<&[u8]>)> {
        self.headers
            .sections
            .iter()
            .find(|section| is_plt(section) && section.contains(address))?;
        let stubs = self.stubs.get_or_init(|| self.read_stubs());
        let stub = stubs[..stubs.partition_point(|stub| stub.start <= address)].last()?;
        Some((stub.start, stub.target.as_deref()))
    }

    /// Every linker lays the table out differently, so decode it instead of assuming a size for
    /// each entry.
    fn read_stubs(&self) -> Vec<Stub> {
        let Some(arch) = self.arch() else {
            return Vec::new();
        };
        let (slots, mut stubs) = (self.slot_targets(), Vec::new());
        for section in self
            .headers
            .sections
            .iter()
            .filter(|section| is_plt(section))
        {
            stubs.push(Stub {
                start: LinkAddress(section.address),
                target: None,
            });
            let (mut start, mut slot) = (None, None);
            for (instruction, bytes) in
                instructions::decode_all(arch, self.raw(section), LinkAddress(section.address))
            {
                if !matches!(instruction.flow, Flow::Padding | Flow::Trap) {
                    start.get_or_insert(instruction.address);
                }
                slot = self
                    .slot_after(arch, bytes, instruction.address, slot)
                    .or(instruction.reference);
                if let Flow::Jump(_) = instruction.flow {
                    let target = slot.take().and_then(|slot| slots.get(&slot));
                    stubs.extend(start.take().zip(target).map(|(start, name)| Stub {
                        start,
                        target: Some(name.to_vec()),
                    }));
                }
            }
        }
        stubs.sort_by_key(|stub| stub.start);
        stubs
    }

    /// Follows the slot's address where one instruction doesn't state it.
    fn slot_after(
        &self,
        arch: Arch,
        bytes: &[u8],
        at: LinkAddress,
        so_far: Option<LinkAddress>,
    ) -> Option<LinkAddress> {
        match (arch, bytes) {
            // jmp *offset(%ebx), where ebx holds the address of the table.
            (Arch::X86, [0xff, 0xa3, offset @ ..]) => {
                let table = self
                    .find_section(".got.plt")
                    .or(self.find_section(".got"))?;
                Some(LinkAddress(table.address).plus((Cursor(offset).u32()? as i32).into()))
            }
            (Arch::Aarch64, _) => match Cursor(bytes).u32()? {
                adrp if adrp & 0x9f00_0000 == 0x9000_0000 => {
                    let pages = ((adrp >> 5 & 0x7ffff) << 13 | (adrp >> 29 & 3) << 11) as i32 >> 11;
                    Some(LinkAddress(at.0 & !0xfff).plus(i64::from(pages) << 12))
                }
                ldr if ldr & 0xffc0_0000 == 0xf940_0000 => {
                    Some(so_far?.plus(i64::from(ldr >> 10 & 0xfff) * 8))
                }
                _ => so_far,
            },
            _ => None,
        }
    }

    /// The function that each slot of the global offset table is filled with.
    pub fn slot_targets(&self) -> FxHashMap<LinkAddress, &[u8]> {
        let word = |fields: &mut Cursor<'_>| {
            if self.headers.is_64_bit {
                fields.u64()
            } else {
                fields.u32().map(u64::from)
            }
        };
        let tables: Vec<_> = self
            .headers
            .sections
            .iter()
            .filter(|section| section.name.starts_with(b".got"))
            .collect();
        let mut slots = FxHashMap::default();
        let relocations = self
            .headers
            .sections
            .iter()
            .filter(|section| matches!(section.kind, elf::SHT_RELA | elf::SHT_REL));
        for section in relocations.filter(|section| section.is_loaded) {
            let mut fields = Cursor(self.raw(section));
            while let Some((slot, info)) = word(&mut fields).map(LinkAddress).zip(word(&mut fields))
            {
                let addend = if section.kind == elf::SHT_RELA {
                    word(&mut fields)
                } else {
                    None
                };
                if !tables.iter().any(|table| table.contains(slot)) {
                    continue;
                }
                let name = match (info >> if self.headers.is_64_bit { 32 } else { 8 }) as usize {
                    // An indirect function has no symbol here, only the address of its resolver,
                    // which bears its name.
                    0 => addend
                        .or_else(|| word(&mut Cursor(self.bytes_at(slot)?)))
                        .and_then(|resolver| Some(self.symbol(LinkAddress(resolver))?.name)),
                    index => self
                        .headers
                        .sections
                        .get(section.link)
                        .and_then(|table| self.symbol_name(table, index)),
                };
                slots.extend(name.map(|name| (slot, name)));
            }
        }
        slots
    }
}
