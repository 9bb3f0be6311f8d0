//! Expands frames into the functions that a stack shows, according to `--inline`, `--hide` and
//! `--mine`.

use std::ops::Range;

use super::filters::{Filters, Inline};
use super::functions::matching;
use super::ownership::{is_system_library, is_system_source, own_functions};
use crate::profile::{
    CauseId, Cut, FrameId, FunctionId, Location, ModuleKind, ProcessId, Profile, Verdict,
};
use crate::text::Text;

/// Function ids go on past the profile's own, for the frames that are no function: see
/// [`Steps::label`].
pub struct Steps {
    /// By frame: its part of `steps`, outermost first.
    ranges: Vec<Range<u32>>,
    steps: Vec<Location>,
    first_label: usize,
    labels: Vec<Text>,
    /// By process.
    process_labels: Vec<FunctionId>,
    /// The label of the first cause of waiting. The others follow it.
    first_wait: usize,
}

const HIDDEN: usize = Cut::ALL.len();

/// A frame of a stack, or a label that stands in one.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Item {
    Frame(FrameId),
    Label(FunctionId),
}

impl Item {
    pub fn frame(self) -> Option<FrameId> {
        if let Self::Frame(frame) = self {
            Some(frame)
        } else {
            None
        }
    }
}

impl Steps {
    pub fn new(profile: &Profile, filters: &Filters) -> Self {
        let is_system: Vec<_> = profile
            .files
            .iter()
            .map(|file| is_system_source(&file.path))
            .collect();
        let is_system_module: Vec<_> = profile.modules.iter().map(is_system_library).collect();
        let mut is_hidden = matching(profile, &filters.hide);
        if filters.mine {
            let functions = std::iter::zip(&profile.functions, own_functions(profile));
            for (is_hidden, (function, is_own)) in std::iter::zip(&mut is_hidden, functions) {
                // A placeholder says that the caller isn't known for sure.
                *is_hidden |=
                    !is_own && profile.modules[function.module.index()].kind != ModuleKind::NoStack;
            }
        }
        let mut steps = Vec::new();
        let expand = |frame| {
            let start = steps.len() as u32;
            let shown = profile
                .locations(FrameId::new(frame))
                .iter()
                .rev()
                .enumerate()
                .filter(|&(depth, location)| {
                    let is_own = || {
                        let function = profile.function(location.function);
                        let file = function.file.or(location.file);
                        !is_system_module[function.module.index()]
                            && !file.is_some_and(|file| is_system[file.index()])
                    };
                    let is_shown = depth == 0
                        || filters.inline == Inline::All
                        || (filters.inline == Inline::Own && is_own());
                    is_shown && !is_hidden[location.function.index()]
                });
            steps.extend(shown.map(|(_, location)| *location));
            start..steps.len() as u32
        };
        let ranges = (0..profile.frames.len()).map(expand).collect();
        let first_label = profile.functions.len();
        let mut labels: Vec<Text> = Cut::ALL
            .iter()
            .map(|cut| format!("[cut: {}]", cut.reason()).into())
            .chain([if filters.mine {
                "[not your code]"
            } else {
                "[hidden]"
            }
            .into()])
            .collect();
        let mut known = rustc_hash::FxHashMap::default();
        let process_labels = profile.processes.iter().map(|process| {
            *known.entry(&process.name).or_insert_with(|| {
                labels.push(process.name.clone());
                FunctionId::new(first_label + labels.len() - 1)
            })
        });
        let (process_labels, first_wait) = (process_labels.collect(), first_label + labels.len());
        labels.extend(profile.causes.iter().map(|cause| {
            let object = cause
                .object
                .as_ref()
                .map_or(String::new(), |object| format!(" {}", object.decoded()));
            format!("[wait: {}{object}]", cause.kind.name()).into()
        }));
        Self {
            ranges,
            steps,
            first_label,
            process_labels,
            first_wait,
            labels,
        }
    }

    /// Replaces `path` with the steps of `frames`, root first. It is never empty.
    pub fn expand(&self, frames: &[FrameId], verdict: Verdict, path: &mut Vec<Location>) {
        let label = |function| Location {
            function,
            file: None,
            line: 0,
        };
        path.clear();
        path.extend(self.cut_label(verdict).map(label));
        let start = path.len();
        for &frame in frames.iter().rev() {
            self.of_frame(frame)
                .iter()
                .for_each(|step| path.push(*step));
        }
        if path.len() == start {
            path.push(label(self.hidden_label()));
        }
    }

    /// Like [`Self::expand`], but leaves each frame whole. `frames` is leaf first.
    pub fn items(
        &self,
        frames: impl Iterator<Item = FrameId>,
        verdict: Verdict,
        cause: Option<CauseId>,
    ) -> Vec<Item> {
        let mut items: Vec<_> = frames.map(Item::Frame).collect();
        let hidden = items
            .iter()
            .all(|&item| self.of(item).is_empty())
            .then(|| self.hidden_label());
        items.extend(self.cut_label(verdict).map(Item::Label));
        items.reverse();
        items.extend(
            hidden
                .into_iter()
                .chain(cause.map(|cause| self.wait_label(cause)))
                .map(Item::Label),
        );
        items
    }

    /// Outermost first. Empty for a frame that is hidden.
    pub fn of(&self, item: Item) -> smallvec::SmallVec<[Location; 4]> {
        match item {
            Item::Label(function) => smallvec::smallvec![Location {
                function,
                file: None,
                line: 0
            }],
            Item::Frame(frame) => self.of_frame(frame).into(),
        }
    }

    pub fn of_frame(&self, frame: FrameId) -> &[Location] {
        let range = &self.ranges[frame.index()];
        &self.steps[range.start as usize..range.end as usize]
    }

    pub fn cut_label(&self, verdict: Verdict) -> Option<FunctionId> {
        if let Verdict::Cut(cut) = verdict {
            Some(FunctionId::new(self.first_label + cut as usize))
        } else {
            None
        }
    }

    /// Stands for a stack whose frames are all hidden.
    pub fn hidden_label(&self) -> FunctionId {
        FunctionId::new(self.first_label + HIDDEN)
    }

    pub fn cause_of(&self, id: FunctionId) -> Option<CauseId> {
        id.index().checked_sub(self.first_wait).map(CauseId::new)
    }

    /// The text of a frame that marks a cut, stands for what was hidden, or names a process.
    pub fn label(&self, id: FunctionId) -> Option<&Text> {
        self.labels.get(id.index().checked_sub(self.first_label)?)
    }

    pub fn is_cut(&self, id: FunctionId) -> bool {
        (self.first_label..self.first_label + HIDDEN).contains(&id.index())
    }

    pub fn is_process(&self, id: FunctionId) -> bool {
        id.index() > self.first_label + HIDDEN && !self.is_wait(id)
    }

    pub fn is_wait(&self, id: FunctionId) -> bool {
        id.index() >= self.first_wait
    }

    pub fn wait_label(&self, cause: CauseId) -> FunctionId {
        FunctionId::new(self.first_wait + cause.index())
    }

    pub fn process_label(&self, process: ProcessId) -> FunctionId {
        self.process_labels[process.index()]
    }
}
