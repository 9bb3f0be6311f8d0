//! Tells the routines of assembly code from the labels inside them.
//!
//! An assembler gives both the same kind of symbol, unless the author states a type or a size. So
//! this goes by names, by unwind entries, and by how control gets there.

use std::cell::RefCell;
use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::address::LinkAddress;
use crate::arch::Arch;
use crate::elf::instructions::{self, Flow};
use crate::elf::{Image, Linker, Symbol};

/// The most code that is read after one symbol, and the most symbols that are taken together.
const LONGEST_PIECE: u64 = 1 << 20;
const MOST_PIECES: usize = 1 << 16;
/// How far from a local symbol its callers are looked for. They are in its object file.
const REACH: usize = 1 << 20;

#[derive(Default)]
pub struct Routines {
    /// By the start of a symbol without a size: the extent of its routine.
    extents: RefCell<FxHashMap<LinkAddress, Range<LinkAddress>>>,
}

/// The code from one symbol up to the next.
struct Piece<'a> {
    symbol: Symbol<'a>,
    jumps: Vec<LinkAddress>,
    has_indirect_jump: bool,
    /// Control can run past its end.
    falls_through: bool,
}

impl Routines {
    /// The routine that `symbol` of `table`, which has no size, is a part of. `image` has the code.
    pub fn around<'a>(&self, table: &'a Image, image: &Image, symbol: Symbol<'a>) -> Symbol<'a> {
        if !self.extents.borrow().contains_key(&symbol.range.start) {
            self.divide(table, image, &neighbours(table, &symbol));
        }
        let routine = self
            .extents
            .borrow()
            .get(&symbol.range.start)
            .and_then(|range| {
                Some(Symbol {
                    range: range.clone(),
                    ..table.symbol(range.start)?
                })
            });
        routine.unwrap_or(symbol)
    }

    fn divide(&self, table: &Image, image: &Image, symbols: &[Symbol<'_>]) {
        let mut extents = self.extents.borrow_mut();
        if !table.has_symbol_table() {
            let reached = |it: &Symbol<'_>| reached_end(image, &it.range).unwrap_or(it.range.end);
            let ranges = symbols.iter().map(|it| it.range.start..reached(it));
            return extents.extend(ranges.map(|range| (range.start, range)));
        }
        if !symbols.iter().skip(1).any(|symbol| symbol.is_label) {
            let whole = symbols.iter().map(|it| (it.range.start, it.range.clone()));
            return extents.extend(whole);
        }
        let mut pieces: Vec<_> = symbols.iter().map(|it| Piece::read(image, it)).collect();
        // mold makes a program's global symbols local, so what follows such a jump may be one.
        if table.linker() == Linker::Mold {
            pieces
                .iter_mut()
                .for_each(|it| it.has_indirect_jump = false);
        }
        let called = called(image, symbols).unwrap_or_default();
        let mut rest = &pieces[..];
        while let [first, ..] = rest {
            let (routine, after) = rest.split_at(routine_length(image, rest, &called));
            let end = routine.last().unwrap_or(first).symbol.range.end;
            for piece in routine {
                extents.insert(piece.symbol.range.start, first.symbol.range.start..end);
            }
            rest = after;
        }
    }
}

/// Where the code ends that the start of `range` leads to, unless a switch hides that. In a
/// stripped file, what follows is functions that have lost their symbols, as after musl's `setjmp`.
fn reached_end(image: &Image, range: &Range<LinkAddress>) -> Option<LinkAddress> {
    let (code, mut farthest) = (image.bytes_at(range.start)?, range.start);
    let code = &code[..code.len().min(LONGEST_PIECE as usize)];
    let all = instructions::decode_all(image.arch()?, code, range.start);
    for (instruction, _) in all.take_while(|(it, _)| it.next() <= range.end) {
        match instruction.flow {
            Flow::Jump(Some(target)) | Flow::Branch(target) if range.contains(&target) => {
                farthest = farthest.max(target);
            }
            Flow::Jump(None) if instruction.reference.is_none() => break,
            _ => {}
        }
        let stops = matches!(instruction.flow, Flow::Jump(_) | Flow::Return | Flow::Trap);
        if stops && instruction.next() > farthest {
            return Some(instruction.next());
        }
    }
    None
}

/// The symbols without a size that adjoin `symbol`, in order and with it.
fn neighbours<'a>(table: &'a Image, symbol: &Symbol<'a>) -> Vec<Symbol<'a>> {
    let before = |later: &Symbol<'a>| {
        let found = table.symbol(LinkAddress(later.range.start.0.checked_sub(1)?))?;
        (!found.is_sized && found.range.end == later.range.start).then_some(found)
    };
    let after = |earlier: &Symbol<'a>| {
        let found = table.symbol(earlier.range.end)?;
        (!found.is_sized && found.range.start == earlier.range.end).then_some(found)
    };
    let mut symbols: Vec<_> = std::iter::successors(Some(symbol.clone()), before)
        .take(MOST_PIECES)
        .collect();
    symbols.reverse();
    symbols.extend(std::iter::successors(after(symbol), after).take(MOST_PIECES));
    symbols
}

/// The addresses among `symbols` that the code around them calls.
fn called(image: &Image, symbols: &[Symbol<'_>]) -> Option<FxHashSet<LinkAddress>> {
    let (first, end) = (symbols.first()?.range.start, symbols.last()?.range.end);
    let (arch, (before, after)) = (image.arch()?, image.bytes_around(first)?);
    let back = before.len().min(REACH) & !3;
    let ahead = (end.0.saturating_sub(first.0) as usize).saturating_add(REACH);
    let start = first.plus(-(back as i64));
    let code = image
        .bytes_at(start)?
        .get(..back + ahead.min(after.len()))?;
    // It takes too long to decode everything, and a chance match with a symbol is very unlikely.
    let may_call = |&at: &usize| match arch {
        Arch::Aarch64 => at % 4 == 0 && code.get(at + 3).is_some_and(|top| top >> 2 == 0x25),
        Arch::X86_64 | Arch::X86 => code[at] == 0xe8,
    };
    let target =
        |at: usize| match instructions::decode(arch, &code[at..], start.plus(at as i64))?.flow {
            Flow::Call(target) => target.filter(|target| (first..end).contains(target)),
            _ => None,
        };
    Some(
        (0..code.len())
            .filter(may_call)
            .filter_map(target)
            .collect(),
    )
}

/// How many of `pieces` belong to the routine that starts with the first.
fn routine_length(image: &Image, pieces: &[Piece<'_>], called: &FxHashSet<LinkAddress>) -> usize {
    let (mut names, mut targets) = (FxHashSet::default(), FxHashSet::<LinkAddress>::default());
    // A jump from the routine to a later piece shows that all in between is part of it too.
    let (mut length, mut has_indirect_jump) = (1, false);
    for (index, pair) in pieces.windows(2).enumerate() {
        let (previous, next) = (&pair[0], &pair[1].symbol);
        names.insert(previous.symbol.name);
        if index < length {
            targets.extend(&previous.jumps);
            has_indirect_jump |= previous.has_indirect_jump;
        }
        let start = next.range.start;
        // nasm and yasm put the last ordinary label before a local one, as in `copy.loop`.
        let owner = next.name.split(|&byte| byte == b'.').next();
        let is_named_after = owner.is_some_and(|it| it != next.name && names.contains(it));
        let entry = image.unwind_entry(start).map(|entry| entry.range().start);
        let is_own_routine = entry == Some(start) || (called.contains(&start) && !is_named_after);
        if !next.is_label || is_own_routine {
            break;
        }
        let is_reached = (index < length && previous.falls_through)
            || targets.contains(&start)
            || has_indirect_jump;
        if is_named_after || is_reached || entry.is_some_and(|it| it < pieces[0].symbol.range.end) {
            for skipped in &pieces[length..=index] {
                targets.extend(&skipped.jumps);
            }
            length = index + 2;
        }
    }
    length
}

impl<'a> Piece<'a> {
    fn read(image: &Image, symbol: &Symbol<'a>) -> Self {
        let Range { start, end } = symbol.range;
        let mut piece = Self {
            symbol: symbol.clone(),
            jumps: Vec::new(),
            has_indirect_jump: false,
            falls_through: false,
        };
        let Some((arch, bytes)) = image.arch().zip(image.bytes_at(start)) else {
            return piece;
        };
        let length = end.0.saturating_sub(start.0).min(LONGEST_PIECE) as usize;
        let code = &bytes[..length.min(bytes.len())];
        piece.falls_through = !code.is_empty();
        for (instruction, _) in instructions::decode_all(arch, code, start) {
            match instruction.flow {
                Flow::Jump(Some(target)) | Flow::Branch(target) => piece.jumps.push(target),
                // One through a fixed slot is a tail call.
                Flow::Jump(None) => piece.has_indirect_jump |= instruction.reference.is_none(),
                _ => {}
            }
            piece.falls_through = match instruction.flow {
                Flow::Padding => piece.falls_through,
                Flow::Next | Flow::Call(_) | Flow::Branch(_) => true,
                Flow::Jump(_) | Flow::Return | Flow::Trap => false,
            };
        }
        piece
    }
}
