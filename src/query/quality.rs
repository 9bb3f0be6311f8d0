//! Counts how many of the kept samples have whole stacks and names.

use super::tally::Cost;
use crate::profile::{Cut, FrameId, Placeholder, Profile, Verdict};

/// Of the chosen event.
pub struct Quality {
    pub complete: u64,
    pub recovered: u64,
    /// By reason.
    pub cut: [u64; Cut::ALL.len()],
    /// By the module of the sampled instruction.
    pub modules: Vec<ModuleSamples>,
    /// The weight that ends in each placeholder.
    pub placeholders: [u64; Placeholder::ALL.len()],
}

#[derive(Clone, Copy, Default)]
pub struct ModuleSamples {
    pub all: u64,
    /// Those in code without a name.
    pub unnamed: u64,
}

impl Quality {
    pub(super) fn new(profile: &Profile) -> Self {
        let (complete, recovered, cut, placeholders) = Default::default();
        Self {
            complete,
            recovered,
            cut,
            modules: vec![ModuleSamples::default(); profile.modules.len()],
            placeholders,
        }
    }

    pub(super) fn count(&mut self, profile: &Profile, leaf: FrameId, verdict: Verdict, cost: Cost) {
        let (samples, frame) = (cost.samples, profile.frames[leaf.index()]);
        if let Some(weight) = self
            .placeholders
            .get_mut(frame.address as usize)
            .filter(|_| profile.is_placeholder(leaf))
        {
            *weight = weight.saturating_add(cost.weight);
        }
        *match verdict {
            Verdict::Complete => &mut self.complete,
            Verdict::Recovered => &mut self.recovered,
            Verdict::Cut(cut) => &mut self.cut[cut as usize],
        } += samples;
        let module = &mut self.modules[frame.module.index()];
        module.all += samples;
        if !profile.is_named(leaf) {
            module.unnamed += samples;
        }
    }

    pub fn unresolved(&self) -> u64 {
        self.modules.iter().map(|module| module.unnamed).sum()
    }
}
