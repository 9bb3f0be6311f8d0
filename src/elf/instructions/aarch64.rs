//! aarch64 instructions. Their fixed fields make the few that matter to an unwinder easy to match
//! by mask.

use smallvec::smallvec;
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::InstDecoder;

use super::{Flow, Instruction, Move, Moves};
use crate::address::LinkAddress;
use crate::cursor::Cursor;

/// As a base or in an addition this is sp; as data it is the zero register.
const SP: u8 = 31;

fn signed(word: u32, low: u32, width: u32) -> i64 {
    i64::from((word << (32 - low - width)) as i32 >> (32 - width))
}

pub fn decode(bytes: &[u8], address: LinkAddress) -> Option<Instruction> {
    let word = Cursor(bytes).u32()?;
    let target = |low, width| address.plus(4 * signed(word, low, width));
    let flow = match word {
        0xd503_201f => Flow::Padding,
        _ if word >> 26 == 0b10_0101 => Flow::Call(Some(target(0, 26))),
        _ if word >> 26 == 0b00_0101 => Flow::Jump(Some(target(0, 26))),
        // b.cond; cbz and cbnz; tbz and tbnz
        _ if word >> 24 == 0x54 || word & 0x7e00_0000 == 0x3400_0000 => Flow::Branch(target(5, 19)),
        _ if word & 0x7e00_0000 == 0x3600_0000 => Flow::Branch(target(5, 14)),
        // br, blr and ret, each with its authenticating forms
        _ if word & 0xfeff_0000 == 0xd61f_0000 => Flow::Jump(None),
        _ if word & 0xfeff_0000 == 0xd63f_0000 => Flow::Call(None),
        _ if word & 0xffff_0000 == 0xd65f_0000 => Flow::Return,
        // udf, brk
        _ if word >> 16 == 0 || word & 0xffe0_001f == 0xd420_0000 => Flow::Trap,
        _ => Flow::Next,
    };
    Some(Instruction {
        address,
        length: 4,
        flow,
        reference: None,
        table: None,
    })
}

pub fn moves(bytes: &[u8]) -> Moves {
    let Some(word) = Cursor(bytes).u32() else {
        return Moves::new();
    };
    let field = |low: u32| (word >> low & 31) as u8;
    let (first, base) = (field(0), field(5));
    let clobber = || {
        (first != SP)
            .then_some(Move::Clobber(first))
            .into_iter()
            .collect()
    };
    match word {
        // add and sub of an immediate, 64-bit, without flags
        _ if word & 0xbf80_0000 == 0x9100_0000 => {
            let amount = i64::from(word >> 10 & 0xfff) << (12 * (word >> 22 & 1));
            smallvec![Move::Set {
                to: first,
                from: base,
                offset: if word >> 30 & 1 == 1 { -amount } else { amount }
            }]
        }
        // mov between registers
        _ if word & 0xffe0_ffe0 == 0xaa00_03e0 && first != SP && field(16) != SP => {
            smallvec![Move::Set {
                to: first,
                from: field(16),
                offset: 0
            }]
        }
        // ldp and stp
        _ if word & 0x3a00_0000 == 0x2800_0000 => {
            let size = if word >> 26 & 1 == 1 {
                4 << (word >> 30)
            } else {
                4 << (word >> 31)
            };
            let indexing = [
                Indexing::Offset,
                Indexing::After,
                Indexing::Offset,
                Indexing::Before,
            ][(word >> 23 & 3) as usize];
            transfer(
                word,
                &[first, field(10)],
                size,
                size * signed(word, 15, 7),
                indexing,
            )
        }
        // ldr and str: with a scaled offset, and with a plain one
        _ if word & 0x3b00_0000 == 0x3900_0000 => transfer(
            word,
            &[first],
            1 << (word >> 30),
            i64::from(word >> 10 & 0xfff) << (word >> 30),
            Indexing::Offset,
        ),
        _ if word & 0x3b20_0000 == 0x3800_0000 => {
            let indexing = [
                Indexing::Offset,
                Indexing::After,
                Indexing::Offset,
                Indexing::Before,
            ][(word >> 10 & 3) as usize];
            transfer(
                word,
                &[first],
                1 << (word >> 30),
                signed(word, 12, 9),
                indexing,
            )
        }
        // The forms that can write sp: add and sub of an extended register, and `and` with an
        // immediate.
        _ if word & 0x3fe0_0000 == 0x0b20_0000 || word & 0x7f80_0000 == 0x1200_0000 => {
            smallvec![Move::Shift {
                to: first,
                from: base
            }]
        }
        // Other loads into a general register, and other data processing.
        _ if word & 0x0e40_0000 == 0x0840_0000 => clobber(),
        _ if word & 0x1c00_0000 == 0x1000_0000 || word & 0x0e00_0000 == 0x0a00_0000 => clobber(),
        _ => Moves::new(),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Indexing {
    Offset,
    Before,
    After,
}

fn transfer(word: u32, registers: &[u8], size: i64, amount: i64, indexing: Indexing) -> Moves {
    let (base, is_general, is_load) = (
        (word >> 5 & 31) as u8,
        word >> 26 & 1 == 0,
        word >> 22 & 1 == 1,
    );
    let start = if indexing == Indexing::After {
        0
    } else {
        amount
    };
    let places = registers
        .iter()
        .zip([start, start + size])
        .filter(|&(&register, _)| is_general && register != SP);
    let mut moves: Moves = places
        .filter_map(|(&register, offset)| match (is_load, size) {
            (true, 8) => Some(Move::Load {
                to: register,
                base,
                offset,
            }),
            (true, _) => Some(Move::Clobber(register)),
            (false, 8) => Some(Move::Store {
                from: register,
                base,
                offset,
            }),
            (false, _) => None,
        })
        .collect();
    if indexing != Indexing::Offset {
        moves.push(Move::Set {
            to: base,
            from: base,
            offset: amount,
        });
    }
    moves
}

pub fn text(bytes: &[u8], address: LinkAddress) -> String {
    let Ok(instruction) = InstDecoder::default().decode(&mut U8Reader::new(bytes)) else {
        return format!(".inst {:#010x}", Cursor(bytes).u32().unwrap_or_default());
    };
    let text = instruction.to_string();
    // The decoder writes a target as `$+0x10`, from the instruction or, for adrp, from its page.
    let absolute = text.split_once('$').and_then(|(start, distance)| {
        let origin = if start.starts_with("adrp") {
            LinkAddress(address.0 & !0xfff)
        } else {
            address
        };
        Some(format!(
            "{start}{:#x}",
            origin
                .plus(i64::from_str_radix(&distance.replace("0x", ""), 16).ok()?)
                .0
        ))
    });
    absolute.unwrap_or(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn targets_are_absolute() {
        let at = LinkAddress(0x1000);
        let (call, branch) = (0x97ff_fffc_u32.to_le_bytes(), 0x5400_0041_u32.to_le_bytes());
        assert_eq!(
            decode(&call, at).unwrap().flow,
            Flow::Call(Some(LinkAddress(0xff0)))
        );
        assert_eq!(
            decode(&branch, at).unwrap().flow,
            Flow::Branch(LinkAddress(0x1008))
        );
        assert_eq!(
            [text(&call, at), text(&branch, at)],
            ["bl 0xff0", "b.ne 0x1008"]
        );
    }
}
