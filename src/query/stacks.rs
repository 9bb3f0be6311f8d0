//! The sums by stack that the filters keep, and the ways to go through them.

use super::filters::Filters;
use super::functions::matching;
use super::quality::Quality;
use super::steps::{Item, Steps};
use super::tally::{Cost, Key};
use crate::profile::{CauseId, FrameId, Location, Profile, StackId};

/// One distinct stack of one thread, and what was sampled there.
pub struct Stack<'a> {
    pub key: Key,
    pub cost: Cost,
    /// Leaf first.
    pub frames: &'a [FrameId],
    /// Root first, and never empty.
    pub path: &'a [Location],
}

pub struct Stacks<'a> {
    profile: &'a Profile,
    pub steps: Steps,
    /// In the order of their stacks.
    entries: Vec<(Key, Cost)>,
    chosen_event: u16,
    /// Whether a cut stack gets the callers that it was joined to.
    pub recover: bool,
}

impl<'a> Stacks<'a> {
    /// Keeps the entries that pass `--module` and `--focus`. `keeps_module` is by module.
    pub(super) fn new(
        profile: &'a Profile,
        filters: &Filters,
        keeps_module: &[bool],
        chosen_event: u16,
        mut entries: Vec<(Key, Cost)>,
    ) -> (Self, Quality) {
        let is_focus = matching(profile, &filters.focus);
        let in_focus = |frame| {
            profile
                .locations(frame)
                .iter()
                .any(|location| is_focus[location.function.index()])
        };
        let (recover, mut quality) = (!filters.no_recover, Quality::new(profile));
        entries.retain(|&(key, cost)| {
            let mut frames = profile.frames_of(key.stack, recover).peekable();
            let leaf = frames
                .peek()
                .copied()
                .filter(|leaf| keeps_module[profile.frames[leaf.index()].module.index()]);
            let Some(leaf) = leaf.filter(|_| filters.focus.is_empty() || frames.any(in_focus))
            else {
                return false;
            };
            if key.event == chosen_event {
                quality.count(profile, leaf, profile.verdict(key.stack, recover), cost);
            }
            true
        });
        (
            Self {
                profile,
                steps: Steps::new(profile, filters),
                entries,
                chosen_event,
                recover,
            },
            quality,
        )
    }

    /// Root first, and never empty.
    pub fn path_of(&self, stack: StackId) -> Vec<Location> {
        let (frames, mut path) = (
            Vec::from_iter(self.profile.frames_of(stack, self.recover)),
            Vec::new(),
        );
        self.steps.expand(
            &frames,
            self.profile.verdict(stack, self.recover),
            &mut path,
        );
        path
    }

    /// The position among `frames` of the one that has the self cost: the first that is shown.
    pub fn charged(&self, frames: &[FrameId]) -> usize {
        let is_shown = |&frame: &FrameId| !self.steps.of_frame(frame).is_empty();
        frames.iter().position(is_shown).unwrap_or(0)
    }

    /// The sums without their stacks, for views that don't need them.
    pub fn entries(&self) -> &[(Key, Cost)] {
        &self.entries
    }

    /// Visits the stacks of the chosen event.
    pub fn for_each(&self, visit: impl FnMut(&Stack<'_>)) {
        self.visit(usize::MAX, |key| key.event == self.chosen_event, visit);
    }

    pub fn for_each_of_every_event(&self, visit: impl FnMut(&Stack<'_>)) {
        self.visit(usize::MAX, |_| true, visit);
    }

    /// Much quicker, with only the sampled frame of each stack.
    pub fn for_each_leaf(&self, visit: impl FnMut(&Stack<'_>)) {
        self.visit(1, |_| true, visit);
    }

    fn visit(
        &self,
        depth: usize,
        wanted: impl Fn(&Key) -> bool,
        mut visit: impl FnMut(&Stack<'_>),
    ) {
        let (mut frames, mut path, mut expanded) = (Vec::new(), Vec::new(), None);
        for &(key, cost) in self.entries.iter().filter(|(key, _)| wanted(key)) {
            if expanded.replace(key.stack) != Some(key.stack) {
                frames.clear();
                self.profile
                    .frames_of(key.stack, self.recover)
                    .take(depth)
                    .for_each(|frame| frames.push(frame));
                self.steps.expand(
                    &frames,
                    self.profile.verdict(key.stack, self.recover),
                    &mut path,
                );
            }
            visit(&Stack {
                key,
                cost,
                frames: &frames,
                path: &path,
            });
        }
    }

    /// A stack frame by frame, root first, for the formats that keep addresses. A `cause` ends it
    /// with its label.
    pub fn items(&self, stack: StackId, cause: Option<CauseId>) -> Vec<Item> {
        self.steps.items(
            self.profile.frames_of(stack, self.recover),
            self.profile.verdict(stack, self.recover),
            cause,
        )
    }
}
