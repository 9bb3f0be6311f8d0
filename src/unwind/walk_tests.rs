//! Walks over stacks that are laid out by hand, in the registers of the machine that runs the
//! tests.

use proptest::prelude::*;

use super::super::row::{Cfa, Row, Source};
use super::*;
use crate::arch::Arch;
use crate::profile::FrameId;
use crate::unwind::{Rules, Site};

const ARCH: Arch = Arch::HOST;
const SP: u64 = 0x7000;

/// Code in which the function at each address has the row of that index.
struct Rows(Vec<Row>);

impl Code for Rows {
    fn site(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Site> {
        let (CodeAddress::Interrupted(address) | CodeAddress::Return(address)) = address;
        let rule = rules.intern(ARCH, self.0.get(address.0 as usize)?.clone());
        Some(Site {
            frame: FrameId(address.0 as u32),
            function: address.0 as u32,
            rule,
        })
    }

    fn address_mask(&self) -> u64 {
        0xffff
    }
}

fn row(base: u8, size: i64, saved: &[(u8, i64)]) -> Row {
    let saved = saved
        .iter()
        .map(|&(register, slot)| (register, Source::Saved(slot)))
        .collect();
    Row::new(ARCH, Cfa::Register(base, size), Source::Saved(-8), saved)
}

fn root() -> Row {
    Row {
        return_address: Source::Undefined,
        ..row(ARCH.sp(), 8, &[])
    }
}

/// Starts in function 0 with the frame pointer at `fp`. `chain` is the kernel's.
fn walk(rows: Vec<Row>, fp: u64, stack: &[u64], chain: &[u64]) -> (Vec<u32>, Ending) {
    let value = |bit| match ARCH.register_from_perf(bit) {
        Some(register) if register == ARCH.sp() => SP,
        Some(register) if register == ARCH.fp() => fp,
        _ => 0,
    };
    let registers: Vec<_> = (0..64)
        .filter(|bit| ARCH.perf_mask() >> bit & 1 == 1)
        .map(|bit| value(bit).to_le_bytes())
        .collect();
    let stack: Vec<_> = stack.iter().flat_map(|word| word.to_le_bytes()).collect();
    let marker = perf_event_open_sys::bindings::PERF_CONTEXT_USER;
    let chain: Vec<_> = [marker]
        .iter()
        .chain(chain)
        .map(|word| word.to_le_bytes())
        .collect();
    let (registers, chain) = (Words(&registers), Words(&chain));
    let sample = Sample {
        registers,
        register_mask: ARCH.perf_mask(),
        stack: &stack,
        stack_is_full: true,
        chain,
        ..Sample::default()
    };
    let mut walker = Walker::default();
    let walk = walker.walk(&sample, StackMode::Dwarf, &mut Rows(rows));
    (
        walk.steps.iter().map(|step| step.frame.0).collect(),
        walk.ending,
    )
}

#[test]
fn only_a_declared_root_completes_a_stack() {
    let rows = || vec![row(ARCH.sp(), 16, &[]), row(ARCH.sp(), 8, &[]), root()];
    assert_eq!(
        walk(rows(), 0, &[9, 1, 2, 1], &[]),
        (vec![0, 1, 2], Ending::Complete)
    );
    assert_eq!(
        walk(rows(), 0, &[9, 1], &[]),
        (vec![0, 1], Ending::Cut(Cut::TooDeep))
    );
    assert_eq!(
        walk(rows(), 0, &[9, 1, 77], &[]),
        (vec![0, 1], Ending::Cut(Cut::BadReturnAddress))
    );
}

#[test]
fn a_signature_is_stripped_from_a_return_address() {
    assert_eq!(
        walk(
            vec![row(ARCH.sp(), 8, &[]), root()],
            0,
            &[0x2a00_0000_0000_0001],
            &[]
        ),
        (vec![0, 1], Ending::Complete)
    );
}

#[test]
fn a_slot_that_was_popped_means_the_live_register() {
    // Function 0 is at its `ret`, but its table still says that the frame pointer is saved.
    let rows = vec![
        row(ARCH.sp(), 8, &[(ARCH.fp(), -16)]),
        row(ARCH.fp(), 16, &[(ARCH.fp(), -16)]),
        root(),
    ];
    assert_eq!(
        walk(rows, SP + 24, &[1, 9, 9, 0, 2], &[]),
        (vec![0, 1, 2], Ending::Complete)
    );
}

#[test]
fn a_register_saved_on_the_fast_path_is_there_for_the_slow_one() {
    // Function 2 keeps its frame in a callee-saved register, as the loader's lazy binding does.
    // Function 0 saved it.
    let other = ARCH.callee_saved()[0];
    let rows = vec![
        row(ARCH.sp(), 16, &[(other, -16)]),
        row(ARCH.sp(), 8, &[]),
        row(other, 8, &[]),
        root(),
    ];
    assert_eq!(
        walk(rows, 0, &[SP + 40, 1, 2, 9, 9, 3], &[]),
        (vec![0, 1, 2, 3], Ending::Complete)
    );
}

#[test]
fn the_kernels_chain_is_used_only_while_every_frame_has_a_frame_pointer() {
    let framed = || row(ARCH.fp(), 16, &[(ARCH.fp(), -16)]);
    let (stack, chain) = ([SP + 0x1000, 1], [0, 1, 2, 3]);
    assert_eq!(
        walk(
            vec![framed(), framed(), framed(), root()],
            SP,
            &stack,
            &chain
        ),
        (vec![0, 1, 2, 3], Ending::Complete)
    );
    let without = vec![framed(), framed(), row(ARCH.sp(), 32, &[]), root()];
    assert_eq!(
        walk(without, SP, &stack, &chain),
        (vec![0, 1], Ending::Cut(Cut::TooDeep))
    );
}

proptest! {
    #![proptest_config(crate::seeded())]
    #[test]
    fn any_rules_on_any_stack_end_and_only_a_root_is_complete(
        shapes in prop::collection::vec(
            (0..33_u8, -16..48_i64, any::<bool>(), prop::option::of(any::<Vec<u8>>())),
            1..4,
        ),
        stack in prop::collection::vec(prop_oneof![0..5_u64, SP..SP + 64], 0..16),
        fp in SP..SP + 64,
    ) {
        let shaped =
            |(base, size, is_signal_frame, expression): (u8, i64, bool, Option<Vec<u8>>)| {
                let plain = row(
                    [ARCH.sp(), ARCH.fp(), base][usize::from(base % 3)],
                    size,
                    &[(ARCH.fp(), -16)],
                );
                Row {
                    is_signal_frame,
                    cfa: expression
                        .map_or(plain.cfa.clone(), |bytes| Cfa::Expression(bytes.into())),
                    ..plain
                }
            };
        let rows: Vec<_> = shapes.into_iter().map(shaped).chain([root()]).collect();
        let (frames, ending) = walk(rows.clone(), fp, &stack, &[]);
        prop_assert_eq!(
            matches!(ending, Ending::Cut(_)),
            frames.last() != Some(&(rows.len() as u32 - 1))
        );
    }
}
