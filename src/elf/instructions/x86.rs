//! x86 instructions, 64-bit and 32-bit.

use iced_x86::{
    Decoder, DecoderOptions, FlowControl, Formatter, InstructionInfoFactory, IntelFormatter,
    Mnemonic, OpAccess, OpKind,
};
use smallvec::smallvec;

use super::{Flow, Instruction, Move, Moves};
use crate::address::LinkAddress;
use crate::arch::{Arch, Register};

fn parse(arch: Arch, bytes: &[u8], address: LinkAddress) -> iced_x86::Instruction {
    Decoder::with_ip(
        u32::from(arch.word()) * 8,
        bytes,
        address.0,
        DecoderOptions::NONE,
    )
    .decode()
}

pub fn decode(arch: Arch, bytes: &[u8], address: LinkAddress) -> Option<Instruction> {
    bytes.first()?;
    let parsed = parse(arch, bytes, address);
    let target = LinkAddress(parsed.near_branch_target());
    let flow = match (parsed.mnemonic(), parsed.flow_control()) {
        (Mnemonic::Nop, _) => Flow::Padding,
        (Mnemonic::Int3 | Mnemonic::Hlt, _) | (_, FlowControl::Exception) => Flow::Trap,
        (Mnemonic::Call, _) if parsed.is_call_near() => Flow::Call(Some(target)),
        (Mnemonic::Call, _) => Flow::Call(None),
        (_, FlowControl::UnconditionalBranch) => Flow::Jump(Some(target)),
        (_, FlowControl::IndirectBranch) => Flow::Jump(None),
        (_, FlowControl::ConditionalBranch) => Flow::Branch(target),
        (_, FlowControl::Return) => Flow::Return,
        _ => Flow::Next,
    };
    let is_absolute = parsed.op_kinds().any(|kind| kind == OpKind::Memory)
        && [
            parsed.memory_base(),
            parsed.memory_index(),
            parsed.segment_prefix(),
        ] == [iced_x86::Register::None; 3];
    let reference = (is_absolute || parsed.is_ip_rel_memory_operand())
        .then(|| LinkAddress(parsed.memory_displacement64()));
    let is_indexed =
        parsed.memory_base() == iced_x86::Register::None && parsed.memory_index().is_gpr();
    let table = is_indexed.then(|| LinkAddress(parsed.memory_displacement64()));
    let length = if parsed.is_invalid() {
        1
    } else {
        parsed.len() as u8
    };
    Some(Instruction {
        address,
        length,
        flow,
        reference,
        table,
    })
}

/// The DWARF number of the general register that `register` is, or is a part of.
fn number(arch: Arch, register: iced_x86::Register) -> Option<Register> {
    let encoding = register
        .is_gpr()
        .then(|| register.full_register().number())?;
    Some(if arch == Arch::X86_64 && encoding < 8 {
        [0, 2, 1, 3, 7, 6, 4, 5][encoding]
    } else {
        encoding as u8
    })
}

pub fn moves(arch: Arch, bytes: &[u8]) -> Moves {
    let parsed = parse(arch, bytes, LinkAddress(0));
    if matches!(parsed.mnemonic(), Mnemonic::Call | Mnemonic::Ret) {
        return Moves::new();
    }
    let (sp, fp) = (arch.sp(), arch.fp());
    let whole = |register: iced_x86::Register| {
        number(arch, register).filter(|_| register.size() == usize::from(arch.word()))
    };
    let signed = |value: u64| {
        if arch == Arch::X86 {
            i64::from(value as i32)
        } else {
            value as i64
        }
    };
    let register = |operand| {
        whole(parsed.op_register(operand)).filter(|_| parsed.op_kind(operand) == OpKind::Register)
    };
    let memory = whole(parsed.memory_base())
        .filter(|_| {
            parsed.memory_index() == iced_x86::Register::None && !parsed.has_segment_prefix()
        })
        .map(|base| (base, signed(parsed.memory_displacement64())));
    let immediate = parsed.try_immediate(1).ok().map(signed);
    let step = |to, offset| Move::Set {
        to,
        from: to,
        offset,
    };
    let increment = parsed.stack_pointer_increment().into();
    match (
        parsed.mnemonic(),
        register(0),
        register(1),
        memory,
        immediate,
    ) {
        (Mnemonic::Push, Some(from), ..) => {
            smallvec![
                Move::Store {
                    from,
                    base: sp,
                    offset: increment
                },
                step(sp, increment)
            ]
        }
        (Mnemonic::Pop, Some(to), ..) if to != sp => {
            smallvec![
                Move::Load {
                    to,
                    base: sp,
                    offset: 0
                },
                step(sp, increment)
            ]
        }
        (Mnemonic::Leave, ..) => {
            smallvec![
                Move::Set {
                    to: sp,
                    from: fp,
                    offset: arch.word().into()
                },
                Move::Load {
                    to: fp,
                    base: fp,
                    offset: 0
                }
            ]
        }
        (Mnemonic::Mov, Some(to), Some(from), ..) => smallvec![Move::Set {
            to,
            from,
            offset: 0
        }],
        (Mnemonic::Mov, Some(to), None, Some((base, offset)), _) => {
            smallvec![Move::Load { to, base, offset }]
        }
        (Mnemonic::Mov, None, Some(from), Some((base, offset)), _) => {
            smallvec![Move::Store { from, base, offset }]
        }
        (Mnemonic::Lea, Some(to), _, Some((from, offset)), _) => {
            smallvec![Move::Set { to, from, offset }]
        }
        (Mnemonic::Add, Some(to), _, _, Some(amount)) => smallvec![step(to, amount)],
        (Mnemonic::Sub, Some(to), _, _, Some(amount)) => smallvec![step(to, -amount)],
        (Mnemonic::Add | Mnemonic::Sub | Mnemonic::And, Some(to), ..) => {
            smallvec![Move::Shift { to, from: to }]
        }
        (_, None, ..) if increment != 0 => smallvec![step(sp, increment)],
        _ => {
            let mut factory = InstructionInfoFactory::new();
            let used = factory.info(&parsed).used_registers().iter();
            let written =
                used.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
            written
                .filter_map(|used| number(arch, used.register()))
                .map(Move::Clobber)
                .collect()
        }
    }
}

pub fn text(arch: Arch, bytes: &[u8], address: LinkAddress) -> String {
    let mut formatter = IntelFormatter::new();
    let options = formatter.options_mut();
    options.set_hex_prefix("0x");
    options.set_hex_suffix("");
    options.set_uppercase_hex(false);
    options.set_branch_leading_zeros(false);
    options.set_show_branch_size(false);
    options.set_space_after_operand_separator(true);
    let mut text = String::new();
    formatter.format(&parse(arch, bytes, address), &mut text);
    text
}

/// `e8` and a displacement, or `ff /2` and the operand that its ModRM byte announces.
pub fn ends_in_call(bytes: &[u8]) -> bool {
    (2..=7)
        .filter_map(|length| bytes.get(bytes.len().checked_sub(length)?..))
        .any(|tail| match *tail {
            [0xe8, _, _, _, _] => true,
            [0xff, modrm, ref operand @ ..] if modrm >> 3 & 7 == 2 => {
                let (mode, has_index_byte) = (modrm >> 6, modrm & 7 == 4);
                let base = if has_index_byte {
                    operand.first().map_or(0, |index_byte| index_byte & 7)
                } else {
                    modrm & 7
                };
                let displacement = match mode {
                    0 if base == 5 => 4,
                    1 => 1,
                    2 => 4,
                    _ => 0,
                };
                operand.len() == usize::from(has_index_byte && mode != 3) + displacement
            }
            _ => false,
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_call_is_recognised() {
        let calls: [&[u8]; 7] = [
            &[0xe8, 1, 2, 3, 4],             // call rel32
            &[0x41, 0xff, 0xd4],             // call r12
            &[0xff, 0x15, 1, 2, 3, 4],       // call [rip+disp32]
            &[0xff, 0x50, 8],                // call [rax+8]
            &[0xff, 0x54, 0x24, 8],          // call [rsp+8]
            &[0xff, 0x14, 0xc5, 1, 2, 3, 4], // call [rax*8+disp32]
            &[0xff, 0x14, 0xd8],             // call [rax+rbx*8]
        ];
        for call in calls {
            let decoded = decode(Arch::X86_64, call, LinkAddress(0)).unwrap();
            assert!(
                matches!(decoded.flow, Flow::Call(_)) && usize::from(decoded.length) == call.len()
            );
            assert!(ends_in_call(call), "{call:x?}");
            assert!(!ends_in_call(&[call, &[0x90]].concat()), "{call:x?}");
        }
        assert!(!ends_in_call(&[0xff, 0xe0]), "jmp rax");
    }
}
