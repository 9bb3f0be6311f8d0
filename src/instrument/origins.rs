//! The two tables that follow a module's stubs, by which `signals.s` moves a signal's context from
//! a stub to the module and back.
//!
//! A *step* covers the stubs from its offset to the next step's. An exact one says that registers
//! and stack are as they would be at an address of the module. Any other says how to get to another
//! offset, from where the thread could go on just as well: what to undo, and where to. A *lead*
//! goes the other way, from an address of the module that isn't what it was.
//!
//! A row of either is a key and a target of 32 bits, and an amount and actions of 16.
#![cfg_attr(
    not(target_arch = "x86_64"),
    allow(dead_code, reason = "only the assembly uses some of these")
)]

use crate::address::LinkAddress;

pub const ROW_SIZE: usize = 12;

/// The actions of a step, in the order that they are taken. After them the amount is added to rsp.
///
/// The target is an address of the module.
pub const EXACT: u16 = 1;
/// r10 and rax are in the routine's frame.
pub const SAVED_MORE: u16 = 2;
pub const FLAGS_IN_AX: u16 = 4;
pub const RAX_ON_TOP: u16 = 8;
/// The six registers that every routine saves are in its frame.
pub const SAVED: u16 = 16;
/// The target is a distance back from the routine's return address.
pub const RETURNS: u16 = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum LeadKind {
    /// A jump in the padding, which no unwind table describes.
    Island,
    /// An instruction whose bytes may have been overwritten.
    Displaced,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lead {
    pub from: LinkAddress,
    pub kind: LeadKind,
    /// An offset in the stubs.
    pub to: u32,
    /// A jump into the stubs nearby, which shows that the module is still there.
    pub witness: LinkAddress,
}

/// How to take back the start of something that a stub does in several instructions.
#[derive(Clone, Copy)]
pub struct Undo {
    /// The offset of its first.
    pub start: u32,
    /// How far the stack pointer has been lowered.
    pub depth: u16,
    pub is_rax_on_top: bool,
}

#[derive(Clone, Copy)]
pub enum Step {
    Exact(LinkAddress),
    Undo(Undo),
}

#[derive(Default)]
pub struct Origins {
    /// Sorted by their offset in the stubs.
    pub steps: Vec<(u32, Step)>,
    pub leads: Vec<Lead>,
}

pub struct Tables {
    /// The addresses in them are counted from here.
    pub base: LinkAddress,
    pub steps: Vec<u8>,
    pub leads: Vec<u8>,
    /// All leads start within this many bytes of the base.
    pub leads_span: u32,
}

fn row(key: u32, target: u32, amount: u16, actions: u16) -> [u8; ROW_SIZE] {
    let ([a, b, c, d], [e, f, g, h]) = (key.to_le_bytes(), target.to_le_bytes());
    let ([i, j], [k, l]) = (amount.to_le_bytes(), actions.to_le_bytes());
    [a, b, c, d, e, f, g, h, i, j, k, l]
}

impl Origins {
    /// `None` if there are no stubs.
    pub fn tables(mut self) -> Option<Tables> {
        let origins = self.steps.iter().filter_map(|(_, step)| match step {
            Step::Exact(origin) => Some(*origin),
            Step::Undo(_) => None,
        });
        let base = origins
            .chain(self.leads.iter().map(|lead| lead.from))
            .min()?;
        let relative = |address: LinkAddress| (address.0 - base.0) as u32;
        let step = |&(offset, step): &(u32, Step)| match step {
            Step::Exact(origin) => row(offset, relative(origin), 0, EXACT),
            Step::Undo(undo) => {
                let actions = if undo.is_rax_on_top { RAX_ON_TOP } else { 0 };
                row(offset, undo.start, undo.depth, actions)
            }
        };
        let lead = |lead: &Lead| {
            let key = relative(lead.from) << 1 | lead.kind as u32;
            let to_witness = lead.witness.0.wrapping_sub(lead.from.0) as u16;
            row(key, lead.to, to_witness, 0)
        };
        self.leads.sort_unstable();
        let last = self.leads.last();
        Some(Tables {
            base,
            steps: self
                .steps
                .iter()
                .map(step)
                .collect::<Vec<_>>()
                .into_flattened(),
            leads: self
                .leads
                .iter()
                .map(lead)
                .collect::<Vec<_>>()
                .into_flattened(),
            leads_span: last.map_or(0, |lead| relative(lead.from).saturating_add(1)),
        })
    }
}
