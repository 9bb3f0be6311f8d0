//! Reads line numbers from `.stab`, the debug format before DWARF.

use std::rc::Rc;

use super::dwarf::Place;
use crate::address::LinkAddress;
use crate::cursor::Cursor;
use crate::elf::Image;
use crate::text::{Text, os_text};

/// The header of a unit: its value is the size of that unit's strings.
const N_UNDF: u8 = 0x00;
const N_FUN: u8 = 0x24;
const N_SLINE: u8 = 0x44;
const N_SO: u8 = 0x64;
const N_SOL: u8 = 0x84;

/// Each row holds up to the next; `None` starts a gap.
pub struct Stabs(Vec<(LinkAddress, Option<Place>)>);

impl Stabs {
    pub fn read(image: &Image) -> Option<Self> {
        let (entries, strings) = (
            image.section(".stab").ok()?,
            image.section(".stabstr").ok()?,
        );
        let (mut unit_strings, mut next_strings) = (0, 0);
        let (mut folder, mut file, mut function) = (Text::default(), None, LinkAddress(0));
        let mut rows = Vec::new();
        for entry in entries.as_chunks::<12>().0 {
            let mut fields = Cursor(entry);
            let (name, kind, _other, line, value) = (
                fields.u32()?,
                fields.u8()?,
                fields.u8()?,
                fields.u16()?,
                fields.u32()?,
            );
            let name = Cursor::at(&strings, unit_strings + u64::from(name))
                .filter(|_| name != 0)
                .map_or(&[][..], |mut at| at.c_string());
            match kind {
                N_UNDF => {
                    (unit_strings, next_strings) = (next_strings, next_strings + u64::from(value))
                }
                N_SO if name.is_empty() => {
                    folder = Text::default();
                    rows.push((LinkAddress(value.into()), None));
                }
                N_SO if name.ends_with(b"/") => folder = name.into(),
                N_SO | N_SOL => {
                    file = Some(Rc::new(os_text(
                        folder.as_path().join(Text::from(name).as_path()),
                    )))
                }
                N_FUN if name.is_empty() => rows.push((function.plus(value.into()), None)),
                N_FUN => function = LinkAddress(value.into()),
                // In ELF, a line's address counts from the start of its function.
                N_SLINE => rows.push((
                    function.plus(value.into()),
                    file.clone().map(|file| (file, line.into())),
                )),
                _ => {}
            }
        }
        rows.sort_by_key(|(address, place)| (*address, place.is_some()));
        (!rows.is_empty()).then_some(Self(rows))
    }

    pub fn line(&self, address: LinkAddress) -> Option<Place> {
        self.0[..self.0.partition_point(|(start, _)| *start <= address)]
            .last()?
            .1
            .clone()
    }
}
