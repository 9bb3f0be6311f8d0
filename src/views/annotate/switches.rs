//! Finds where the indirect jumps of a function lead, by reading the tables that it refers to.

use std::collections::{BTreeMap, BTreeSet};

use crate::address::LinkAddress;
use crate::elf::Image;
use crate::elf::instructions::{Flow, Instruction};

/// So many entries in a row may lead out of the function, as to its cold part.
const MOST_STRAYS: usize = 8;

/// The cases of each indirect jump that has a table. `code` is the whole function, in order.
pub fn cases(image: &Image, code: &[Instruction]) -> BTreeMap<LinkAddress, Vec<LinkAddress>> {
    let data = |instruction: &Instruction| {
        instruction
            .table
            .or(instruction.reference)
            .filter(|&at| !image.is_code(at))
    };
    let referred: BTreeSet<_> = code.iter().filter_map(data).collect();
    let read = |&table: &LinkAddress| {
        let room = referred
            .range(table.plus(1)..)
            .next()
            .map_or(usize::MAX, |next| (next.0 - table.0) as usize);
        let bytes = image
            .bytes_at(table)
            .map(|bytes| &bytes[..bytes.len().min(room)])?;
        let relative = bytes
            .as_chunks()
            .0
            .iter()
            .map(|entry| table.plus(i32::from_le_bytes(*entry).into()));
        let absolute = bytes
            .as_chunks()
            .0
            .iter()
            .map(|entry| LinkAddress(u64::from_le_bytes(*entry)));
        Some((
            table,
            targets(image, code, relative).or_else(|| targets(image, code, absolute))?,
        ))
    };
    let is_switch = |instruction: &&Instruction| {
        instruction.flow == Flow::Jump(None) && instruction.reference.is_none()
    };
    let tables: BTreeMap<_, _> = referred.iter().filter_map(read).collect();
    let own_table = |jump: &Instruction| {
        let before = code[..code.partition_point(|other| other.address < jump.address)]
            .iter()
            .rev();
        let block = [jump]
            .into_iter()
            .chain(before.take_while(|other| other.flow == Flow::Next));
        block
            .filter_map(data)
            .find(|table| tables.contains_key(table))
    };
    let jumps: Vec<_> = code
        .iter()
        .filter(is_switch)
        .map(|jump| (jump.address, own_table(jump)))
        .collect();
    // In a loop, a table's address is loaded once, far from its jump.
    let hoisted = tables
        .iter()
        .filter(|&(&table, _)| jumps.iter().all(|&(_, own)| own != Some(table)));
    let hoisted: Vec<_> = hoisted.flat_map(|(_, targets)| targets).copied().collect();
    jumps
        .iter()
        .map(|&(jump, own)| (jump, own.map_or(&hoisted, |table| &tables[&table]).clone()))
        .collect()
}

/// Nothing says how long a table is. It ends with the first entry that can't be a case.
fn targets(
    image: &Image,
    code: &[Instruction],
    entries: impl Iterator<Item = LinkAddress>,
) -> Option<Vec<LinkAddress>> {
    let (extent, mut found, mut strays) =
        (code.first()?.address..code.last()?.next(), Vec::new(), 0);
    for target in entries {
        if code
            .binary_search_by_key(&target, |instruction| instruction.address)
            .is_ok()
        {
            strays = 0;
            found.push(target);
        } else if extent.contains(&target) || !image.is_code(target) || strays == MOST_STRAYS {
            break;
        } else {
            strays += 1;
        }
    }
    Some(found).filter(|found| found.len() > 1)
}
