//! Follows code that a program moves onto other memory at the same addresses, as for huge pages.
//!
//! Each function whose bytes are still those of its file keeps its module.

use std::ops::Range;

use super::modules::Modules;
use super::space::{AddressSpace, Mapping};
use crate::address::{LinkAddress, RuntimeAddress};
use crate::elf::Image;
use crate::instrument::Plan;
use crate::machine;
use crate::records::{Map, Stamp};
use crate::sampler::{Memory, living_thread};

/// The memory may be executable before it is filled, and nothing reports the filling. So samples
/// have it compared again, after this many nanoseconds and then twice as many each time.
const FIRST_PAUSE: u64 = 250_000;
const MOST_COMPARISONS: u32 = 14;

/// Past this many stretches that differ, the rest of a mapping counts as different too.
const MOST_DIFFERENCES: usize = 4096;

#[derive(Clone, Default)]
pub struct MovedCode {
    /// The code that other memory has replaced, and that hasn't been found in that.
    missing: AddressSpace,
    is_private: bool,
    comparisons: u32,
    due_at: u64,
    was_read: bool,
}

impl MovedCode {
    /// A file of its own has been mapped there.
    pub fn forget(&mut self, range: Range<RuntimeAddress>) {
        if !self.missing.is_empty() {
            self.missing.remove(range);
        }
    }

    pub fn is_missing_any(&self, range: Range<RuntimeAddress>) -> bool {
        self.missing.within(range).next().is_some()
    }

    /// `map` has taken the place of these mappings of modules.
    pub fn note(&mut self, map: &Map, replaced: Vec<Mapping>) {
        for mapping in replaced.iter().flat_map(Mapping::code_parts) {
            self.missing.insert(mapping);
            (self.comparisons, self.was_read) = (0, false);
        }
        self.is_private = map.is_private();
    }

    #[inline]
    pub fn is_due(&self, time: u64) -> bool {
        !self.missing.is_empty() && time >= self.due_at
    }

    /// Gives up if the memory could never be read, with a warning that says so.
    pub fn take_problem(&mut self) -> Option<String> {
        let mut all = self.missing.within(AddressSpace::EVERYWHERE);
        let mapping = all.next().filter(|_| !self.was_read)?;
        drop(all);
        self.missing = AddressSpace::default();
        let name = mapping.backing.module()?.borrow().open.description.name();
        Some(format!(
            "code of {name} was moved to other memory, and has no names there: the process ended \
             before that could be checked, or its memory may not be read"
        ))
    }

    /// Takes the missing code within `range` that the memory has now.
    pub fn take_found(
        &mut self,
        stamp: Stamp,
        range: Range<RuntimeAddress>,
        modules: &Modules,
    ) -> Vec<Mapping> {
        let tid = living_thread(stamp.pid, stamp.tid);
        let Some(memory) = tid.and_then(|tid| Memory::open(tid).ok()) else {
            self.due_at = if self.was_read { u64::MAX } else { 0 };
            return Vec::new();
        };
        let mut found = Vec::new();
        for mapping in self.missing.within(range) {
            let Some(module) = mapping.backing.module().map(|module| module.borrow()) else {
                continue;
            };
            if let Some(binary) = module.binary().filter(|binary| binary.image.is_intact()) {
                let comparison = Comparison {
                    mapping: &mapping,
                    image: &binary.image,
                    plan: modules.plan_of(&module.open.description),
                    memory: &memory,
                    is_private: self.is_private,
                };
                found.extend(comparison.same().into_iter().map(|range| Mapping {
                    since: stamp.time,
                    ..mapping.within(range)
                }));
            }
        }
        // One that has ended meanwhile reads as empty.
        self.was_read |= !found.is_empty() || living_thread(stamp.pid, stamp.tid).is_some();
        for mapping in &found {
            self.missing.remove(mapping.start..mapping.end);
        }
        self.due_at = stamp.time + (FIRST_PAUSE << self.comparisons);
        self.comparisons += 1;
        if self.comparisons == MOST_COMPARISONS {
            *self = Self::default();
        }
        found
    }
}

struct Comparison<'a> {
    mapping: &'a Mapping,
    image: &'a Image,
    /// What `--calls` has changed in it.
    plan: Option<&'a Plan>,
    memory: &'a Memory,
    is_private: bool,
}

impl Comparison<'_> {
    fn same(&self) -> Vec<Range<RuntimeAddress>> {
        let Mapping { start, end, .. } = *self.mapping;
        let (size, mut differing) = (machine::page_size() as u64, Vec::new());
        let (mut buffer, mut at) = (vec![0; size as usize], start);
        while at < end {
            if differing.len() >= MOST_DIFFERENCES {
                differing.push(at..end);
                break;
            }
            let rest = at..RuntimeAddress((at.0 / size + 1) * size).min(end);
            at = rest.end;
            if let Some(mut range) = self.first_difference(rest, &mut buffer) {
                at = range.end;
                while let Some(last) = differing.pop_if(|last| last.end >= range.start) {
                    range.start = range.start.min(last.start);
                }
                differing.push(range);
            }
        }
        let (mut same, mut from) = (Vec::new(), start);
        for range in differing.into_iter().chain([end..end]) {
            same.extend((from < range.start).then_some(from..range.start));
            from = range.end;
        }
        same
    }

    /// The first function that differs within this part of a page, or else all of that.
    fn first_difference(
        &self,
        part: Range<RuntimeAddress>,
        buffer: &mut [u8],
    ) -> Option<Range<RuntimeAddress>> {
        let buffer = &mut buffer[..(part.end.0 - part.start.0) as usize];
        let offset = self.mapping.offset_of(part.start);
        let file = self.image.bytes().get(offset.0 as usize..).unwrap_or(&[]);
        let file = &file[..file.len().min(buffer.len())];
        // Zeros match memory that is still empty, and may get any code.
        if file.iter().all(|&byte| byte == 0)
            || (self.is_private && !self.memory.is_filled(part.start))
            || self.memory.read(part.start, buffer).len() < file.len()
        {
            return Some(part);
        }
        if buffer.starts_with(file) {
            return None;
        }
        let linked = |index: usize| {
            let address = RuntimeAddress(part.start.0 + index as u64);
            self.image.link_address(self.mapping.offset_of(address))
        };
        let is_ours = |address: LinkAddress| self.plan.is_some_and(|plan| plan.changes(address));
        let index = (0..file.len())
            .find(|&index| file[index] != buffer[index] && !linked(index).is_some_and(is_ours))?;
        let entry = |address| Some((address, self.image.unwind_entry(address)?));
        let Some((address, entry)) = linked(index).and_then(entry) else {
            return Some(part);
        };
        let (function, at) = (entry.range(), part.start.0 + index as u64);
        let start = at.saturating_sub(address.0.saturating_sub(function.start.0));
        let end = at.saturating_add(function.end.0.saturating_sub(address.0).max(1));
        Some(RuntimeAddress(start)..RuntimeAddress(end))
    }
}
