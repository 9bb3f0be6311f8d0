//! Carries out the choices: writes the stubs, and lists the bytes of the module that change.

use std::collections::{BTreeMap, BTreeSet};

use super::choices::Choices;
use super::detour::{Detour, LONG_JUMP};
use super::functions::Functions;
use super::origins::{Lead, LeadKind};
use super::routines::Routine;
use super::stubs::{JUMP, Stubs};
use super::survey::Survey;
use crate::address::LinkAddress;
use crate::elf::Image;

const SHORT_JUMP: u8 = 0xeb;

/// What is written at an address of the module.
#[derive(Clone, Copy)]
pub enum Patch {
    Byte(u8),
    /// The distance to this offset in the stubs.
    Distance(u32),
}

pub struct Patcher<'a> {
    survey: &'a Survey,
    functions: &'a Functions,
    pub stubs: Stubs,
    pub patches: Vec<(LinkAddress, Patch)>,
    /// The functions that can make a tail call which isn't counted as one.
    pub leaky: BTreeSet<LinkAddress>,
    /// By function.
    bypasses: BTreeMap<LinkAddress, Bypass>,
}

/// Offsets in the stubs.
struct Bypass {
    start: u32,
    /// Where the stub goes on after counting.
    onward: u32,
}

impl<'a> Patcher<'a> {
    pub fn run(
        image: &Image,
        survey: &'a Survey,
        functions: &'a Functions,
        mut choices: Choices,
    ) -> Self {
        let (patches, leaky, bypasses) = Default::default();
        let mut patcher = Self {
            survey,
            functions,
            stubs: Stubs::new(),
            patches,
            leaky,
            bypasses,
        };
        for detour in &choices.detours {
            patcher.divert(image, &choices, detour);
        }
        patcher.redirect_calls(&choices);
        patcher.redirect_jumps(&mut choices);
        patcher.stubs.finish();
        patcher
            .patches
            .sort_unstable_by_key(|&(address, _)| address);
        patcher
    }

    fn divert(&mut self, image: &Image, choices: &Choices, detour: &Detour) {
        let Detour {
            entry,
            ref moved,
            island,
            ..
        } = *detour;
        let (opcode, length) = if island.is_some() {
            (SHORT_JUMP, 2)
        } else {
            (JUMP, LONG_JUMP)
        };
        self.patches.push((moved.start, Patch::Byte(opcode)));
        self.aim(moved.start.plus(length), island, self.stubs.end());
        if choices.trampoline == Some(entry) {
            return self.stubs.leave_handler(entry);
        }
        if choices.counted.binary_search(&entry).is_ok() && !choices.bypassed.contains(&entry) {
            let routine = if image.unwind_entry(entry).is_some() {
                Routine::Count
            } else {
                Routine::CountChecked
            };
            self.stubs.count(routine, entry, None);
        }
        let (first, onward) = (self.stubs.copies.len(), choices.onward.get(&moved.end));
        self.stubs
            .copy(image, moved, onward.copied(), &choices.hooks);
        let displaced = self.stubs.copies.iter().skip(first + 1);
        self.stubs
            .origins
            .leads
            .extend(displaced.map(|&(from, to)| Lead {
                from,
                kind: LeadKind::Displaced,
                to,
                witness: island.unwrap_or(moved.start),
            }));
    }

    /// Aims the jump or call that ends at `end`, through an island if it is short.
    fn aim(&mut self, end: LinkAddress, island: Option<LinkAddress>, to: u32) {
        let Some(island) = island else {
            return self.patches.push((end.plus(-4), Patch::Distance(to)));
        };
        self.stubs.origins.leads.push(Lead {
            from: island,
            kind: LeadKind::Island,
            to,
            witness: island,
        });
        let distance = Patch::Byte(island.0.wrapping_sub(end.0) as u8);
        self.patches.extend([
            (end.plus(-1), distance),
            (island, Patch::Byte(JUMP)),
            (island.plus(1), Patch::Distance(to)),
        ]);
    }

    fn redirect_calls(&mut self, choices: &Choices) {
        for &entry in &choices.bypassed {
            let start = self.stubs.end();
            self.stubs.count(Routine::Count, entry, None);
            self.bypasses.insert(
                entry,
                Bypass {
                    start,
                    onward: self.stubs.leave(entry),
                },
            );
            for call in self
                .survey
                .calls_of(entry)
                .iter()
                .filter(|call| choices.detour_at(call.from).is_none())
            {
                self.aim(call.end, None, start);
            }
        }
        for link in std::mem::take(&mut self.stubs.loose_calls) {
            match self.bypasses.get(&link.to) {
                Some(&Bypass { start, .. }) => self.stubs.aim(link, start),
                None => self.stubs.links.push(link),
            }
        }
    }

    fn redirect_jumps(&mut self, choices: &mut Choices) {
        let (survey, mut done) = (self.survey, BTreeSet::new());
        for (from, link) in std::mem::take(&mut self.stubs.loose_jumps) {
            match self.destination(choices, from, link.to) {
                Some(offset) => {
                    self.stubs.aim(link, offset);
                    done.insert(from);
                }
                None => self.stubs.links.push(link),
            }
        }
        let mut jumps: Vec<_> = choices
            .detours
            .iter()
            .flat_map(|detour| detour.jumps.iter().copied())
            .collect();
        jumps.retain(|(jump, _)| choices.detour_at(jump.from).is_none());
        let required: BTreeSet<_> = jumps.iter().map(|(jump, _)| jump.from).collect();
        // A tail call that can't be redirected is still counted, at the function's entry.
        for jump in choices
            .counted
            .iter()
            .flat_map(|&entry| survey.jumps_into(&(entry..entry.plus(1))))
        {
            if choices.detour_at(jump.from).is_none()
                && !required.contains(&jump.from)
                && survey.can_rewrite(jump)
            {
                let island = if jump.is_short {
                    choices.islands.take(jump.end).map(Some)
                } else {
                    Some(None)
                };
                jumps.extend(island.map(|island| (*jump, island)));
            }
        }
        for (jump, island) in jumps {
            if let Some(offset) = self.destination(choices, jump.from, jump.to) {
                self.aim(jump.end, island, offset);
                done.insert(jump.from);
            }
        }

        let owner = |address| {
            survey
                .span_at(address)
                .map(|index| survey.spans[index].range.start)
        };
        let family = |address| {
            owner(address).map(|start| self.functions.parents.get(&start).copied().unwrap_or(start))
        };
        let leaving = survey
            .spans
            .iter()
            .flat_map(|span| survey.jumps_into(&(span.range.start..span.range.start.plus(1))));
        let leaving = leaving
            .filter(|jump| !done.contains(&jump.from) && family(jump.from) != family(jump.to));
        self.leaky = leaving
            .flat_map(|jump| [owner(jump.from), family(jump.from)])
            .flatten()
            .collect();
        self.leaky.extend(
            survey
                .spans
                .iter()
                .filter(|span| span.jumps_blindly || span.jumps_to_plt)
                .map(|span| span.range.start),
        );
    }

    /// Where in the stubs a jump has to go instead, if anywhere.
    fn destination(
        &mut self,
        choices: &Choices,
        from: LinkAddress,
        to: LinkAddress,
    ) -> Option<u32> {
        let is_foreign = |entry| !self.functions.holds(self.survey, entry, from);
        if let Some(&Bypass { onward, .. }) = self.bypasses.get(&to) {
            return is_foreign(to).then(|| self.stubs.tail_call(to, from, onward));
        }
        let Detour { entry, moved, .. } = choices.detour_at(to)?;
        let copy = self.stubs.copy_of(to.max(moved.start))?;
        let is_call =
            to <= moved.start && choices.counted.binary_search(entry).is_ok() && is_foreign(*entry);
        Some(if is_call {
            self.stubs.tail_call(*entry, from, copy)
        } else {
            copy
        })
    }
}
