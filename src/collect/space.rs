//! The executable mappings of one process.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::loaded::SharedModule;
use crate::address::{FileOffset, RuntimeAddress};
use crate::text::Text;

/// What is mapped.
#[derive(Clone)]
pub enum Backing {
    Module(SharedModule),
    /// Memory that the process filled with code itself.
    Generated,
    /// Our own code: the stubs of the module with this number, and the agent.
    Stubs(u32),
    Agent,
}

impl Backing {
    pub fn module(&self) -> Option<&SharedModule> {
        match self {
            Self::Module(module) => Some(module),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub struct Mapping {
    pub start: RuntimeAddress,
    pub end: RuntimeAddress,
    pub offset: FileOffset,
    /// The time of its record.
    pub since: u64,
    pub backing: Backing,
}

impl Mapping {
    pub fn offset_of(&self, address: RuntimeAddress) -> FileOffset {
        FileOffset(self.offset.0.wrapping_add(address.0 - self.start.0))
    }

    /// Its part in a range that it overlaps.
    pub fn within(&self, range: Range<RuntimeAddress>) -> Self {
        let start = self.start.max(range.start);
        Self {
            start,
            end: self.end.min(range.end),
            offset: self.offset_of(start),
            ..self.clone()
        }
    }

    /// Its parts that have its module's executable segments.
    pub fn code_parts(&self) -> Vec<Self> {
        let module = self.backing.module().map(|module| module.borrow());
        let image = module.as_ref().and_then(|module| module.image());
        let origin = self.start.0.wrapping_sub(self.offset.0);
        let address = |offset| RuntimeAddress(origin.wrapping_add(offset));
        let segments = image.into_iter().flat_map(|image| image.code_segments());
        segments
            .map(|(_, offsets)| address(offsets.start)..address(offsets.end))
            .filter(|range| range.start.max(self.start) < range.end.min(self.end))
            .map(|range| self.within(range))
            .collect()
    }
}

/// Sorted, and never overlapping. The kernel doesn't report unmapping, so a mapping stays until
/// another covers it.
#[derive(Clone, Default)]
pub struct AddressSpace {
    mappings: Vec<Mapping>,
    version: u64,
}

impl AddressSpace {
    pub const EVERYWHERE: Range<RuntimeAddress> = RuntimeAddress(0)..RuntimeAddress(u64::MAX);

    /// Two spaces of one version have the same mappings.
    pub fn version(&self) -> u64 {
        self.version
    }

    fn change(&mut self) {
        static VERSIONS: AtomicU64 = AtomicU64::new(1);
        self.version = VERSIONS.fetch_add(1, Relaxed);
    }

    pub fn retain(&mut self, is_kept: impl FnMut(&Mapping) -> bool) {
        self.change();
        self.mappings.retain(is_kept);
    }

    pub fn count(&self) -> usize {
        self.mappings.len()
    }

    pub fn insert(&mut self, new: Mapping) {
        self.replace(new.start..new.end, Some(new));
    }

    pub fn remove(&mut self, range: Range<RuntimeAddress>) {
        self.replace(range, None);
    }

    fn overlapping(&self, range: &Range<RuntimeAddress>) -> Range<usize> {
        let first = self.mappings.partition_point(|old| old.end <= range.start);
        let end = self.mappings.partition_point(|old| old.start < range.end);
        first..end.max(first)
    }

    fn replace(&mut self, range: Range<RuntimeAddress>, new: Option<Mapping>) {
        self.change();
        let overlapped = self.overlapping(&range);
        let old = &self.mappings[overlapped.clone()];
        let before = old
            .first()
            .filter(|old| old.start < range.start)
            .map(|old| old.within(old.start..range.start));
        let after = old
            .last()
            .filter(|old| old.end > range.end)
            .map(|old| old.within(range.end..old.end));
        self.mappings
            .splice(overlapped, [before, new, after].into_iter().flatten());
    }

    /// The parts of the mappings that lie in `range`.
    pub fn within(&self, range: Range<RuntimeAddress>) -> impl Iterator<Item = Mapping> {
        let overlapping = self.mappings[self.overlapping(&range)].iter();
        overlapping.map(move |mapping| mapping.within(range.clone()))
    }

    pub fn is_empty(&self) -> bool {
        self.mappings.is_empty()
    }

    pub fn find(&self, address: RuntimeAddress) -> Option<&Mapping> {
        self.mappings
            .get(
                self.mappings
                    .partition_point(|mapping| mapping.end <= address),
            )
            .filter(|mapping| mapping.start <= address)
    }

    /// Only code is tracked, and a module's variables come after its code.
    pub fn variable(&self, address: RuntimeAddress) -> Option<Text> {
        let below = self.mappings[..self
            .mappings
            .partition_point(|mapping| mapping.start <= address)]
            .last()?;
        let Backing::Module(module) = &below.backing else {
            return None;
        };
        module.borrow_mut().variable(
            below.offset,
            below.end.0 - below.start.0,
            address.0 - below.start.0,
        )
    }

    /// All the bits that an address in this process can have. Arm keeps a return address's
    /// signature in the others.
    pub fn address_mask(&self) -> u64 {
        self.mappings.last().map_or(u64::MAX, |highest| {
            u64::MAX >> (highest.end.0 - 1).leading_zeros().min(32)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn each_address_belongs_to_the_last_mapping_that_covered_it(ranges in prop::collection::vec((0..60_u64, 1..20_u64), 0..12)) {
            let (mut space, mut expected) = (AddressSpace::default(), [None; 80]);
            for (index, (start, length)) in ranges.into_iter().enumerate() {
                let (since, offset, backing) = (index as u64, FileOffset(1000), Backing::Generated);
                space.insert(Mapping {
                    start: RuntimeAddress(start),
                    end: RuntimeAddress(start + length),
                    offset,
                    since,
                    backing,
                });
                (0..length).for_each(|at| {
                    expected[(start + at) as usize] = Some((since, FileOffset(1000 + at)))
                });
            }
            for (address, expected) in (0..).map(RuntimeAddress).zip(expected) {
                prop_assert_eq!(
                    space
                        .find(address)
                        .map(|mapping| (mapping.since, mapping.offset_of(address))),
                    expected
                );
            }
        }
    }
}
