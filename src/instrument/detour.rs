//! Finds a safe way to take over one function's entry.
//!
//! The patch is a jump of five bytes. Where those can't be had, it is a jump of two to an island:
//! five unused bytes nearby. Every jump that lands among the moved instructions is sent to their
//! copies, so a loop is never taken for a call.

use std::ops::Range;

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};
use smallvec::SmallVec;

use super::coverage::Obstacle;
use super::survey::{self, Jump, REACH, Span, Survey};
use crate::address::LinkAddress;
use crate::elf::Image;

pub const LONG_JUMP: i64 = 5;
const SHORT_JUMP: i64 = 2;
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

pub struct Detour {
    pub entry: LinkAddress,
    /// The instructions that move. They start after any `endbr64`, which has to stay where calls
    /// arrive.
    pub moved: Range<LinkAddress>,
    /// For a short patch.
    pub island: Option<LinkAddress>,
    /// The jumps from elsewhere that have to be redirected, the short ones each with an island.
    pub jumps: SmallVec<[(Jump, Option<LinkAddress>); 1]>,
}

/// The padding that is still free, sorted.
pub struct Islands(Vec<Range<LinkAddress>>);

impl Islands {
    /// A function that is shorter than its patch keeps the padding after it.
    pub fn new(image: &Image, survey: &Survey) -> Self {
        let free = |padding: &Range<LinkAddress>| {
            let entry = survey.spans[survey.span_at(padding.start)?].range.start;
            Some(padding.start.max(head(image, entry).plus(LONG_JUMP))..padding.end)
        };
        Self(
            survey
                .padding
                .iter()
                .filter_map(free)
                .filter(|range| !range.is_empty())
                .collect(),
        )
    }

    /// An island that a short jump ending at `from` can reach.
    pub fn take(&mut self, from: LinkAddress) -> Option<LinkAddress> {
        let first = self
            .0
            .partition_point(|range| range.end.0 + 128 < from.0 + LONG_JUMP as u64);
        let mut near = self.0[first..]
            .iter_mut()
            .take_while(|range| range.end.plus(-LONG_JUMP) <= from.plus(127));
        let range = near.find(|range| range.start.plus(LONG_JUMP) <= range.end)?;
        range.end = range.end.plus(-LONG_JUMP);
        Some(range.end)
    }

    pub fn add(&mut self, range: Range<LinkAddress>) {
        self.0.insert(
            self.0.partition_point(|known| known.end <= range.start),
            range,
        );
    }

    /// In the reverse order of taking.
    fn give_back(&mut self, island: LinkAddress) {
        let index = self.0.partition_point(|range| range.end < island);
        self.0[index].end = island.plus(LONG_JUMP);
    }
}

pub fn head(image: &Image, entry: LinkAddress) -> LinkAddress {
    entry.plus(
        if image
            .bytes_at(entry)
            .is_some_and(|code| code.starts_with(&ENDBR64))
        {
            4
        } else {
            0
        },
    )
}

pub struct Subject<'a> {
    pub image: &'a Image,
    pub survey: &'a Survey,
    pub span: &'a Span,
    /// Whether an address belongs to the same function.
    pub is_own: &'a dyn Fn(LinkAddress) -> bool,
}

impl Subject<'_> {
    pub fn detour(&self, islands: &mut Islands) -> Result<Detour, Obstacle> {
        let Span {
            range,
            is_misaligned,
            switches_to_start,
            ..
        } = self.span;
        if *is_misaligned || *switches_to_start {
            return Err(Obstacle::JumpedInto);
        }
        let start = head(self.image, range.start);
        // Moving a whole loop takes its jumps along.
        let loops = self
            .survey
            .jumps_into(&(range.start..start.plus(LONG_JUMP)))
            .iter();
        let loop_end = loops
            .filter(|jump| jump.is_short && range.contains(&jump.from))
            .map(|jump| jump.end)
            .max();
        let ways = [(LONG_JUMP, None), (SHORT_JUMP, None)]
            .into_iter()
            .chain(loop_end.map(|end| (LONG_JUMP, Some(end))));
        let (mut options, mut obstacle) = (SmallVec::<[_; 3]>::new(), None);
        for (length, until) in ways {
            match self.consider(start, length, until) {
                Ok((0, detour)) => return Ok(detour),
                Ok(option) => options.push(option),
                Err(found) => obstacle = obstacle.or(Some(found)),
            }
        }
        options.sort_by_key(|(cost, _)| *cost);
        let found = options
            .into_iter()
            .find_map(|(_, detour)| settle(detour, islands));
        found.ok_or(obstacle.unwrap_or(Obstacle::JumpedInto))
    }

    /// Moves more of a function than its own patch needs, so that the bytes after the patch can be
    /// islands for its neighbours. Unoptimised code has no padding.
    pub fn widened(&self, islands: &mut Islands) -> Option<Detour> {
        let start = head(self.image, self.span.range.start);
        let free = |count: i64| {
            self.consider(start, count * LONG_JUMP, None)
                .ok()
                .filter(|(cost, _)| *cost == 0)
        };
        let (_, detour) = [4, 3, 2]
            .into_iter()
            .find_map(free)
            .filter(|(_, it)| it.moved.end >= start.plus(2 * LONG_JUMP))?;
        islands.add(start.plus(LONG_JUMP)..detour.moved.end);
        Some(detour)
    }

    /// With a cost: each island counts, and more so a call that has to be imitated. Islands are
    /// only marked as wanted.
    fn consider(
        &self,
        start: LinkAddress,
        length: i64,
        until: Option<LinkAddress>,
    ) -> Result<(usize, Detour), Obstacle> {
        let (entry, patch_end) = (self.span.range.start, start.plus(length));
        let padding = &self.survey.padding[self
            .survey
            .padding
            .partition_point(|padding| padding.end <= start)..];
        let padding = padding
            .first()
            .filter(|padding| padding.end == self.span.range.end);
        let code_end = padding
            .map(|padding| padding.start)
            .or(self.span.stated_end)
            .unwrap_or(self.span.range.end);
        let room = if padding.is_some() {
            self.span.range.end
        } else {
            code_end.min(self.span.range.end)
        };
        if patch_end > room {
            return Err(Obstacle::TooShort);
        }
        let (goal, mut decoder) = (
            until.unwrap_or(patch_end).max(patch_end).min(code_end),
            survey::decoder(self.image, start),
        );
        let (mut starts, mut is_dead, mut has_call) =
            (SmallVec::<[LinkAddress; 8]>::new(), false, false);
        while decoder.ip() < goal.0 {
            let instruction = decoder.decode();
            let at = LinkAddress(instruction.ip());
            // A call returns to what follows it, and only a table of switches or of handlers leads
            // to dead code.
            is_dead &= self.survey.jumps_into(&(at..at.plus(1))).is_empty();
            if has_call || (is_dead && !survey::is_filler(&instruction)) {
                return Err(Obstacle::JumpedInto);
            }
            if !can_move(&instruction) || instruction.next_ip() > room.min(entry.plus(REACH)).0 {
                return Err(Obstacle::Unmovable);
            }
            has_call = instruction.mnemonic() == Mnemonic::Call;
            is_dead |= survey::never_goes_on(&instruction);
            starts.push(at);
        }
        let moved = start..LinkAddress(decoder.ip());
        if self.survey.is_pinned(&(start.plus(1)..moved.end)) || starts.is_empty() {
            return Err(Obstacle::JumpedInto);
        }
        let mut jumps = SmallVec::<[(Jump, Option<LinkAddress>); 1]>::new();
        for jump in self.survey.jumps_into(&(entry..moved.end)) {
            let is_entering = jump.to == entry || jump.to == start;
            if !is_entering && !starts.contains(&jump.to) {
                return Err(Obstacle::JumpedInto);
            }
            if !moved.contains(&jump.from) && (!is_entering || (self.is_own)(jump.from)) {
                let wanted = jump.is_short.then_some(jump.end);
                jumps.push(
                    self.survey
                        .can_rewrite(jump)
                        .then_some((*jump, wanted))
                        .ok_or(Obstacle::JumpedInto)?,
                );
            }
        }
        let island = (length == SHORT_JUMP).then_some(patch_end);
        let cost = jumps
            .iter()
            .map(|(_, island)| island)
            .chain([&island])
            .flatten()
            .count()
            + 2 * usize::from(has_call);
        Ok((
            cost,
            Detour {
                entry,
                moved,
                island,
                jumps,
            },
        ))
    }
}

/// Replaces the end of each short jump with an island near it, if there are enough for all.
fn settle(mut detour: Detour, islands: &mut Islands) -> Option<Detour> {
    let mut taken = Vec::new();
    for wanted in detour
        .jumps
        .iter_mut()
        .map(|(_, island)| island)
        .chain([&mut detour.island])
        .flatten()
    {
        let Some(island) = islands.take(*wanted) else {
            taken
                .into_iter()
                .rev()
                .for_each(|island| islands.give_back(island));
            return None;
        };
        *wanted = island;
        taken.push(island);
    }
    Some(detour)
}

/// A thread can be cancelled in a system call, and a trap's handler may look at its address, so
/// those stay in place.
pub fn can_move(instruction: &Instruction) -> bool {
    let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
    match instruction.flow_control() {
        _ if instruction.is_invalid() || instruction.memory_base() == Register::EIP => false,
        FlowControl::Next | FlowControl::Return | FlowControl::IndirectBranch => true,
        FlowControl::UnconditionalBranch => is_direct,
        FlowControl::ConditionalBranch => instruction.is_jcc_short_or_near(),
        FlowControl::Call => is_direct && instruction.near_branch_target() != instruction.next_ip(),
        FlowControl::IndirectCall => {
            instruction.code() == Code::Call_rm64
                && ![instruction.memory_base(), instruction.op0_register()].contains(&Register::RSP)
        }
        FlowControl::Exception | FlowControl::Interrupt | FlowControl::XbeginXabortXend => {
            survey::is_filler(instruction)
        }
    }
}
