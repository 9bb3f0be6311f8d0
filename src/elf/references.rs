//! Finds an instruction that takes a function's address or calls it, without decoding all the code.

use super::Image;
use crate::address::LinkAddress;
use crate::arch::Arch;

/// How far from the function to look, in turn. A static function's users are in its object file.
const REACHES: [usize; 2] = [32 << 10, 2 << 20];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reference {
    /// Inside the instruction.
    pub from: LinkAddress,
    /// As opposed to taking the address.
    pub is_call: bool,
}

impl Image {
    /// One that takes the address is preferred to a call near it.
    pub fn reference_to(&self, target: LinkAddress) -> Option<Reference> {
        let (arch, (before, _)) = (self.arch()?, self.bytes_around(target)?);
        REACHES.into_iter().find_map(|reach| {
            let back = before.len().min(reach) & !3;
            let start = target.plus(-(back as i64));
            let code = self.bytes_at(start)?;
            let code = &code[..code.len().min(back + reach)];
            let found = match arch {
                Arch::Aarch64 => in_aarch64(code, start, target),
                Arch::X86_64 | Arch::X86 => in_x86(code, start, target),
            };
            let in_code = found.into_iter().filter(|it| self.is_code(it.from));
            in_code.min_by_key(|it| it.is_call)
        })
    }
}

fn in_x86(code: &[u8], start: LinkAddress, target: LinkAddress) -> Vec<Reference> {
    let reference = |(at, bytes): (usize, &[u8])| {
        let (opcode, operand) = bytes.split_last_chunk::<4>()?;
        let (from, operand) = (start.plus(at as i64 + 2), i32::from_le_bytes(*operand));
        let is_relative = from.plus(4 + i64::from(operand)) == target;
        let is_call = match *opcode {
            // lea REG, [rip + target]
            [0x8d, mode] if is_relative && mode & 0xc7 == 5 => false,
            // mov REG, target; push target
            [_, 0xb8..=0xbf | 0x68] if u64::from(operand as u32) == target.0 => false,
            // call; jmp
            [_, 0xe8 | 0xe9] if is_relative => true,
            _ => return None,
        };
        Some(Reference { from, is_call })
    };
    code.windows(6).enumerate().filter_map(reference).collect()
}

fn in_aarch64(code: &[u8], start: LinkAddress, target: LinkAddress) -> Vec<Reference> {
    // By register: the page that an adrp last put there.
    let mut pages = [None; 32];
    let reference = |(index, word): (usize, &[u8; 4])| {
        let (from, word) = (start.plus(4 * index as i64), u32::from_le_bytes(*word));
        let field = |lowest: u32, bits: u32| (word >> lowest) & ((1 << bits) - 1);
        let signed =
            |value: u32, bits: u32| i64::from((value << (32 - bits)) as i32 >> (32 - bits));
        let offset = signed(field(5, 19) << 2 | field(29, 2), 21);
        let (reached, is_call) = match word {
            // adrp
            _ if word & 0x9f00_0000 == 0x9000_0000 => {
                pages[field(0, 5) as usize] = Some(LinkAddress(from.0 & !0xfff).plus(offset << 12));
                return None;
            }
            // adr
            _ if word & 0x9f00_0000 == 0x1000_0000 => (from.plus(offset), false),
            // add REG, REG, #immediate
            _ if word & 0xffc0_0000 == 0x9100_0000 => (
                pages[field(5, 5) as usize]?.plus(field(10, 12).into()),
                false,
            ),
            // b; bl
            _ if word & 0x7c00_0000 == 0x1400_0000 => {
                (from.plus(4 * signed(field(0, 26), 26)), true)
            }
            _ => return None,
        };
        (reached == target).then_some(Reference { from, is_call })
    };
    let words = code.as_chunks().0.iter();
    words.enumerate().filter_map(reference).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(found: Vec<Reference>) -> Vec<(u64, bool)> {
        found.iter().map(|it| (it.from.0, it.is_call)).collect()
    }

    #[test]
    fn x86_takes_an_address_relative_or_absolute() {
        let code = [
            &[0x48, 0x8d, 0x15, 0xf9, 0x0f, 0, 0][..], // 1000: lea rdx, [rip + 0xff9]
            &[0xba, 0x00, 0x20, 0, 0],                 // 1007: mov edx, 0x2000
            &[0xe8, 0xef, 0x0f, 0, 0],                 // 100c: call 0x2000
            &[0xe8, 0xef, 0x0f, 0, 0],                 // 1011: call 0x2005
        ];
        assert_eq!(
            parts(in_x86(
                &code.concat(),
                LinkAddress(0x1000),
                LinkAddress(0x2000)
            )),
            [(0x1003, false), (0x1008, false), (0x100d, true)]
        );
    }

    #[test]
    fn aarch64_takes_it_in_two_steps_or_one() {
        let code = [
            0xb000_0002_u32, // 1000: adrp x2, 0x2000
            0x9100_4062,     // 1004: add x2, x3, #0x10
            0x9100_4042,     // 1008: add x2, x2, #0x10
            0x1000_8022,     // 100c: adr x2, 0x2010
            0x9400_0400,     // 1010: bl 0x2010
        ];
        let code = code.map(u32::to_le_bytes).concat();
        assert_eq!(
            parts(in_aarch64(&code, LinkAddress(0x1000), LinkAddress(0x2010))),
            [(0x1008, false), (0x100c, false), (0x1010, true)]
        );
    }
}
