//! Everything that changes in one module, worked out once and then fitted to wherever its stubs
//! find room.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxHashMap;

use super::choices::Choices;
use super::coverage::{Level, Obstacle};
use super::functions::Functions;
use super::patcher::{Patch, Patcher};
use super::stubs::{Place, Stubs};
use super::survey::Survey;
use crate::address::LinkAddress;
use crate::elf::Image;

/// The loader calls this around every change to its list of modules, for debuggers.
const LOADER_HOOK: &[u8] = b"_dl_debug_state";
/// Patches this close are applied together. A short jump and its island always are.
const NEAR: i64 = 8192;

pub struct Plan {
    pub image: Arc<Image>,
    pub level: Level,
    /// Sorted.
    pub counted: Vec<LinkAddress>,
    pub skipped: Vec<(LinkAddress, Obstacle)>,
    pub(super) functions: Functions,
    /// The functions that can make a tail call which isn't counted as one.
    pub(super) leaky: BTreeSet<LinkAddress>,
    pub(super) stubs: Stubs,
    /// Sorted.
    patches: Vec<(LinkAddress, Patch)>,
    slot_names: OnceLock<FxHashMap<LinkAddress, Vec<u8>>>,
}

impl Plan {
    /// A plan that changes nothing.
    pub fn empty(image: Arc<Image>) -> Self {
        let (counted, skipped, functions, leaky, patches, slot_names) = Default::default();
        Self {
            image,
            level: Level::Minimal,
            counted,
            skipped,
            functions,
            leaky,
            stubs: Stubs::new(),
            patches,
            slot_names,
        }
    }

    pub fn new(image: Arc<Image>, debug_file: Option<&Image>, level: Level) -> Self {
        let symbols: Vec<_> = image
            .code_symbols()
            .chain(debug_file.into_iter().flat_map(Image::code_symbols))
            .collect();
        let survey = Survey::of(&image, &symbols);
        let functions = Functions::of(&image, &symbols, &survey, level);
        let loader_hook = symbols
            .iter()
            .find(|symbol| symbol.name == LOADER_HOOK)
            .map(|symbol| symbol.start);
        let choices = Choices::make(&image, &survey, &functions, loader_hook);
        let (counted, skipped) = (choices.counted.clone(), choices.skipped.clone());
        let Patcher {
            stubs,
            patches,
            leaky,
            ..
        } = Patcher::run(&image, &survey, &functions, choices);
        Self {
            image: image.clone(),
            level,
            counted,
            skipped,
            functions,
            leaky,
            stubs,
            patches,
            slot_names: OnceLock::new(),
        }
    }

    /// The function that each slot of the global offset table leads to.
    pub(super) fn slot_names(&self) -> &FxHashMap<LinkAddress, Vec<u8>> {
        self.slot_names.get_or_init(|| {
            self.image
                .slot_targets()
                .into_iter()
                .map(|(slot, name)| (slot, name.to_vec()))
                .collect()
        })
    }

    pub fn stubs_size(&self) -> u64 {
        self.stubs.code.len() as u64
    }

    pub fn place(&self, offset: u64) -> Option<Place> {
        let places = &self.stubs.places;
        places[..places.partition_point(|&(start, _)| u64::from(start) <= offset)]
            .last()
            .map(|&(_, place)| place)
    }

    /// The addresses that the stubs have to be within 2 GB of.
    pub fn reach(&self) -> Range<LinkAddress> {
        let all = || {
            self.stubs
                .links
                .iter()
                .map(|link| link.to)
                .chain(self.patches.iter().map(|&(address, _)| address))
        };
        all().min().unwrap_or_default()..all().max().unwrap_or_default()
    }

    /// Whether a patch covers this byte.
    pub fn changes(&self, address: LinkAddress) -> bool {
        let earlier = &self.patches[..self.patches.partition_point(|&(at, _)| at <= address)];
        earlier.last().is_some_and(|&(at, patch)| {
            address.0 - at.0 < if let Patch::Byte(_) = patch { 1 } else { 4 }
        })
    }

    /// The stretches of the module that change.
    pub fn changed(&self) -> impl Iterator<Item = Range<LinkAddress>> {
        let end = |&(address, patch): &(LinkAddress, Patch)| {
            address.plus(if let Patch::Byte(_) = patch { 1 } else { 4 })
        };
        let is_near = |a: &(LinkAddress, Patch), b: &(LinkAddress, Patch)| {
            b.0 < a.0.plus(NEAR)
                && self
                    .image
                    .bytes_at(a.0)
                    .is_some_and(|rest| b.0.0 - a.0.0 < rest.len() as u64)
        };
        self.patches
            .chunk_by(is_near)
            .map(move |run| run[0].0..end(&run[run.len() - 1]))
    }

    pub fn original(&self, range: &Range<LinkAddress>) -> &[u8] {
        self.image
            .bytes_at(range.start)
            .and_then(|rest| rest.get(..(range.end.0 - range.start.0) as usize))
            .unwrap_or_default()
    }

    /// The stubs as they have to be at `home`, followed by each changed stretch.
    pub fn render(&self, home: LinkAddress) -> Vec<u8> {
        let distance =
            |to: LinkAddress, end: LinkAddress| (to.0.wrapping_sub(end.0) as u32).to_le_bytes();
        let mut bytes = self.stubs.code.clone();
        for link in &self.stubs.links {
            bytes[link.at as usize..][..4]
                .copy_from_slice(&distance(link.to, home.plus(link.end.into())));
        }
        let mut patches = self.patches.iter().peekable();
        for range in self.changed() {
            let start = bytes.len();
            bytes.extend_from_slice(self.original(&range));
            bytes.resize(start + (range.end.0 - range.start.0) as usize, 0);
            while let Some(&(address, patch)) =
                patches.next_if(|(address, _)| range.contains(address))
            {
                let rest = &mut bytes[start + (address.0 - range.start.0) as usize..];
                match patch {
                    Patch::Byte(byte) => rest[0] = byte,
                    Patch::Distance(to) => {
                        rest[..4].copy_from_slice(&distance(home.plus(to.into()), address.plus(4)))
                    }
                }
            }
        }
        bytes
    }
}
