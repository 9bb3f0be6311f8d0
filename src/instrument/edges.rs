//! Works out who called whom from a table's slots.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::plan::Plan;
use super::stubs::Probe;
use super::table::Slot;
use crate::address::{LinkAddress, RuntimeAddress};
use crate::arch::Arch;
use crate::elf::instructions;

/// A module in one process.
#[derive(Clone)]
pub struct Placed {
    /// The plan's number.
    pub module: u32,
    pub plan: Arc<Plan>,
    pub code: Range<RuntimeAddress>,
    /// What its link-time addresses were moved by.
    pub bias: u64,
    /// They stay when the module goes, in case it comes back.
    pub stubs: Option<RuntimeAddress>,
    pub is_loaded: bool,
}

/// A plan's number, and an address in its module.
pub type Spot = (u32, LinkAddress);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Edge {
    pub pid: i32,
    /// Inside the call or the jump. `None` is code in no file.
    pub caller: Option<Spot>,
    pub callee: Spot,
    /// `None` when it can't be told.
    pub is_tail: Option<bool>,
}

impl Placed {
    fn probe(&self, key: RuntimeAddress) -> Option<&Probe> {
        let (offset, probes) = (
            u32::try_from(key.0.checked_sub(self.stubs?.0)?).ok()?,
            &self.plan.stubs.probes,
        );
        probes
            .binary_search_by_key(&offset, |probe| probe.key)
            .ok()
            .map(|index| &probes[index])
    }
}

/// Each slot's edge. There is none for a slot that is unfinished or damaged, or for a function's
/// call of its own rest.
pub fn edges(slots: &[Slot], layouts: &[Vec<Placed>]) -> Vec<Option<Edge>> {
    let callee = |slot: &Slot| {
        layouts
            .get(slot.layout as usize)?
            .iter()
            .find_map(|placed| Some((placed, placed.probe(slot.key)?)))
    };
    // By return address: the functions entered with it that may have passed it on unseen.
    let mut leaks = FxHashMap::<_, smallvec::SmallVec<[Spot; 2]>>::default();
    for (slot, (placed, probe)) in slots.iter().filter_map(|slot| Some((slot, callee(slot)?))) {
        if placed.plan.leaky.contains(&probe.callee) {
            leaks
                .entry((slot.pid, slot.return_address))
                .or_default()
                .push((placed.module, probe.callee));
        }
    }
    let edge = |slot: &Slot| {
        let (target, probe) = callee(slot)?;
        let (callee, inside) = (
            (target.module, probe.callee),
            RuntimeAddress(slot.return_address.0.wrapping_sub(1)),
        );
        let source = layouts[slot.layout as usize]
            .iter()
            .find(|placed| placed.is_loaded && placed.code.contains(&inside));
        let (caller, is_tail) = match (probe.jump, source) {
            (Some(jump), _) => (Some((target.module, jump)), Some(true)),
            (None, None) => (None, None),
            (None, Some(source)) => {
                let after = LinkAddress(slot.return_address.0.wrapping_sub(source.bias));
                let before = source
                    .plan
                    .image
                    .bytes_around(after.plus(-1))
                    .map_or(&[][..], |(before, _)| before);
                let last = source
                    .plan
                    .image
                    .bytes_at(after.plus(-1))
                    .map_or(0, |rest| rest[0]);
                let call = [&before[before.len().saturating_sub(7)..], &[last]].concat();
                let may_have_leaked = || {
                    leaks
                        .get(&(slot.pid, slot.return_address))
                        .is_some_and(|all| all.iter().any(|leak| *leak != callee))
                };
                let is_tail = calls_another(source, &call, after, target, probe.callee)
                    .or((!may_have_leaked()).then_some(false));
                // A signal handler returns to the start of a trampoline, which no call precedes.
                (
                    Some((
                        source.module,
                        after.plus(-i64::from(instructions::ends_in_call(Arch::X86_64, &call))),
                    )),
                    is_tail,
                )
            }
        };
        let parent = target
            .plan
            .functions
            .parents
            .get(&probe.callee)
            .and_then(|&parent| target.plan.image.unwind_entry(parent));
        let is_rest = parent.zip(caller).is_some_and(|(parent, (module, at))| {
            module == target.module && parent.range().contains(&at)
        });
        (!is_rest).then_some(Edge {
            pid: slot.pid,
            caller,
            callee,
            is_tail,
        })
    };
    slots.iter().map(edge).collect()
}

/// Whether the call that ends at `after` is of a function other than `callee`. `None` for a call
/// through a pointer.
fn calls_another(
    source: &Placed,
    call: &[u8],
    after: LinkAddress,
    target: &Placed,
    callee: LinkAddress,
) -> Option<bool> {
    let (image, (start, distance)) = (&source.plan.image, call.split_last_chunk()?);
    let aim = after.plus(i32::from_le_bytes(*distance).into());
    let name = match start {
        [.., 0xe8] if source.module == target.module && aim == callee => return Some(false),
        [.., 0xe8] => match image.stub(aim) {
            Some((_, name)) => name?,
            None => {
                return (image.is_code(aim)
                    && image
                        .unwind_entry(aim)
                        .is_none_or(|entry| entry.range().start == aim))
                .then_some(true);
            }
        },
        [.., 0xff, 0x15] => source.plan.slot_names().get(&aim)?,
        _ => return None,
    };
    Some(
        !target
            .plan
            .functions
            .names
            .contains(&(callee, crc32fast::hash(name))),
    )
}
