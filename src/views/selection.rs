//! The samples that the filters kept, summed by stack: what every view starts from.

use anyhow::{Result, bail};

use super::Filters;
use super::calls::Counts;
use super::filter::SampleFilter;
use super::idle::idle_threads;
use super::marks::Marked;
use super::quality::Quality;
use super::steps::{Item, Steps};
use super::tally::{Apart, Cost, Key, Tally};
use crate::profile::{CauseId, Sample, StackId, ThreadId};
use crate::profile::{Event, FrameId, Function, FunctionId, Location, Module, ModuleId, Profile, Unit};
use crate::text::{Text, printable};
use crate::units::{show_magnitude, show_nanoseconds};

pub struct Selection<'a> {
    pub profile: &'a Profile,
    /// The event that percentages and order come from.
    pub event: u16,
    /// By event.
    pub totals: Vec<Cost>,
    pub quality: Quality,
    /// About the filters.
    pub warnings: Vec<String>,
    /// Whether the chosen event had samples before filtering.
    pub has_samples: bool,
    /// How many threads' waits were set apart.
    pub idle: u64,
    pub(super) steps: Steps,
    pub(super) counts: Option<Counts>,
    /// By module.
    pub(super) keeps_module: Vec<bool>,
    entries: Vec<(Key, Cost)>,
    filter: SampleFilter,
    pub(super) recover: bool,
}

/// One distinct stack of one thread, and what was sampled there.
pub struct Stack<'a> {
    pub key: Key,
    pub cost: Cost,
    /// Leaf first.
    pub frames: &'a [FrameId],
    /// Root first, and never empty.
    pub path: &'a [Location],
}

impl<'a> Selection<'a> {
    pub fn new(profile: &'a Profile, filters: &Filters, apart: Apart) -> Result<Self> {
        let mut filter = filters.for_samples(profile);
        if !filters.keeps_idle() {
            filter.set_apart = idle_threads(profile)?;
        }
        if filters.uses_marks() {
            filter.marked = Marked::new(profile, filters)?.into();
        }
        let idle = filter.set_apart.iter().filter(|&&is_idle| is_idle).count() as u64;
        let Tally { mut entries, cpus, span, sampled_events } = Tally::of(profile, &filter, apart)?;
        let event = match &filters.event {
            Some(name) => find_event(&profile.events, name)?,
            None => sampled_events.iter().position(|&has_samples| has_samples).unwrap_or(0),
        };
        let keeps_module: Vec<_> = profile.modules.iter().map(|module| filters.keeps_module(module)).collect();
        let is_focus: Vec<_> = profile
            .functions
            .iter()
            .map(|it| filters.focus.iter().any(|pattern| pattern.matches_function(&it.name)))
            .collect();
        let recover = !filters.no_recover;
        let (mut totals, mut quality) = (vec![Cost::default(); profile.events.len()], Quality::new(profile));
        entries.retain(|&(key, cost)| {
            let mut frames = profile.frames_of(key.stack, recover).peekable();
            let in_focus =
                |frame: FrameId| profile.locations(frame).iter().any(|location| is_focus[location.function.index()]);
            let Some(&leaf) = frames.peek().filter(|leaf| keeps_module[profile.frames[leaf.index()].module.index()])
            else {
                return false;
            };
            if !filters.focus.is_empty() && !frames.any(in_focus) {
                return false;
            }
            totals[usize::from(key.event)] += cost;
            if usize::from(key.event) == event {
                quality.count(profile, leaf, profile.verdict(key.stack, recover), cost);
            }
            true
        });
        let has_samples = sampled_events[event];
        let mut warnings = filters.warnings(profile, &cpus, span);
        warnings.extend(filter.marked.get().into_iter().flat_map(|marked| marked.warnings()));
        if warnings.is_empty() && filters.uses_marks() && totals[event].samples == 0 {
            warnings.push(
                "no sample fell in those spans; a higher -F catches shorter ones, and `record --wall` their waiting"
                    .to_owned(),
            );
        } else if warnings.is_empty() && has_samples && totals[event].samples == 0 {
            warnings.push("no sample passes all the filters together; try them one at a time".to_owned());
        }
        Ok(Self {
            profile,
            event: event as u16,
            totals,
            quality,
            warnings,
            has_samples,
            idle,
            steps: Steps::new(profile, filters),
            counts: Counts::new(profile, filters),
            keeps_module,
            entries,
            filter,
            recover,
        })
    }

    pub(super) fn marked(&self) -> Result<&Marked> {
        if let Some(marked) = self.filter.marked.get() {
            return Ok(marked);
        }
        let marked = Marked::new(self.profile, &Filters::default())?;
        Ok(self.filter.marked.get_or_init(|| marked))
    }

    /// A span is kept whole if any of it passes the filters of tasks and time.
    pub(super) fn keeps_span(&self, marked: &Marked, index: usize) -> bool {
        let span = &marked.trace.spans[index];
        marked.is_kept[index] && self.filter.keeps_stretch(span.thread, span.start..span.end)
    }

    pub(super) fn keeps_point(&self, marked: &Marked, thread: ThreadId, time: u64) -> bool {
        self.filter.keeps_stretch(thread, time..time) && marked.keeps(thread, time)
    }

    pub fn chosen(&self) -> &Event {
        &self.profile.events[usize::from(self.event)]
    }

    /// The index of the event `wait`, in a recording made with `--wall`.
    pub fn wait_event(&self) -> Option<u16> {
        Event::find_measured(&self.profile.events, Event::WAIT)
    }

    pub fn total(&self) -> Cost {
        self.totals[usize::from(self.event)]
    }

    /// Visits the stacks of the chosen event.
    pub fn for_each_stack(&self, visit: impl FnMut(&Stack<'_>)) {
        self.visit(usize::MAX, |key| key.event == self.event, visit);
    }

    pub fn for_each_stack_of_every_event(&self, visit: impl FnMut(&Stack<'_>)) {
        self.visit(usize::MAX, |_| true, visit);
    }

    /// Much quicker, with only the sampled frame of each stack.
    pub fn for_each_leaf(&self, visit: impl FnMut(&Stack<'_>)) {
        self.visit(1, |_| true, visit);
    }

    fn visit(&self, depth: usize, wanted: impl Fn(&Key) -> bool, mut visit: impl FnMut(&Stack<'_>)) {
        let (mut frames, mut path, mut expanded) = (Vec::new(), Vec::new(), None);
        for &(key, cost) in self.entries.iter().filter(|(key, _)| wanted(key)) {
            if expanded.replace(key.stack) != Some(key.stack) {
                frames.clear();
                self.profile.frames_of(key.stack, self.recover).take(depth).for_each(|frame| frames.push(frame));
                self.steps.expand(&frames, self.profile.verdict(key.stack, self.recover), &mut path);
            }
            visit(&Stack { key, cost, frames: &frames, path: &path });
        }
    }

    /// Visits every sample that was kept, of any event, in no particular order.
    pub fn for_each_sample(&self, mut visit: impl FnMut(&Sample)) -> Result<()> {
        let mut is_kept = vec![false; self.entries.last().map_or(0, |(key, _)| key.stack.index() + 1)];
        self.entries.iter().for_each(|(key, _)| is_kept[key.stack.index()] = true);
        self.profile.for_each_sample(0, 1, |sample| {
            if let Some(weight) =
                self.filter.kept_weight(sample).filter(|_| is_kept.get(sample.stack.index()) == Some(&true))
            {
                visit(&Sample { weight, time: self.filter.kept_start(sample), ..*sample });
            }
        })
    }

    /// A stack frame by frame, root first, for the formats that keep addresses. A `cause` ends it with its label.
    pub fn items(&self, stack: StackId, cause: Option<CauseId>) -> Vec<Item> {
        self.steps.items(self.profile.frames_of(stack, self.recover), self.profile.verdict(stack, self.recover), cause)
    }

    /// The sums without their stacks, for views that don't need them.
    pub fn entries(&self) -> &[(Key, Cost)] {
        &self.entries
    }

    /// `None` for a frame that is no function.
    pub fn function(&self, id: FunctionId) -> Option<&'a Function> {
        self.profile.functions.get(id.index())
    }

    pub fn name(&self, id: FunctionId) -> &Text {
        self.steps.label(id).unwrap_or_else(|| &self.profile.function(id).name)
    }

    pub fn module(&self, id: ModuleId) -> &'a Module {
        &self.profile.modules[id.index()]
    }

    pub fn module_name(&self, function: FunctionId) -> Option<Text> {
        self.function(function).map(|function| self.module(function.module).name())
    }
}

/// An event also answers to its name without modifiers, if no other does.
fn find_event(events: &[Event], name: &str) -> Result<usize> {
    let bare: Vec<_> = (0..events.len())
        .filter(|&at| events[at].name.split(':').next().is_some_and(|bare| bare.eq_ignore_ascii_case(name)))
        .collect();
    match (events.iter().position(|event| event.name == name), &bare[..]) {
        (Some(exact), _) | (None, &[exact]) => Ok(exact),
        _ => {
            let names: Vec<_> = events.iter().map(|event| printable(&event.name)).collect();
            let remedy =
                if [Event::WAIT, Event::WALL].contains(&name) { "; `record --wall` adds wait and wall" } else { "" };
            bail!("the recording has no event `{}`\nhint: it has {}{remedy}", printable(name), names.join(", "))
        }
    }
}

pub fn show_weight(weight: u64, unit: Unit) -> String {
    match unit {
        Unit::Nanoseconds => show_nanoseconds(weight),
        Unit::Count => show_magnitude(weight),
    }
}
