//! What the filters keep of a profile: what every view starts from.

use anyhow::{Result, bail};

use super::counts::Counts;
use super::filters::Filters;
use super::mismatches;
use super::quality::Quality;
use super::sample_filter::SampleFilter;
use super::stacks::Stacks;
use super::tally::{Apart, Cost, Tally};
use super::unsampled::{self, Unsampled};
use super::waiters::Waiters;
use crate::profile::{Event, Function, FunctionId, Module, ModuleId, Profile, Sample};
use crate::text::{Text, printable};
use crate::units::show_share;

pub struct Selection<'a> {
    pub profile: &'a Profile,
    /// The event that percentages and order come from.
    pub event: u16,
    /// Whether it had samples before filtering.
    pub has_samples: bool,
    /// Its samples' weight before that.
    pub whole: u64,
    pub filters: Filters,
    /// How many threads have waits that were set apart as idle.
    pub idle_threads: u64,
    /// By event.
    pub totals: Vec<Cost>,
    pub quality: Quality,
    /// Of the chosen event. `None` if the recording doesn't say.
    pub unsampled: Option<Unsampled>,
    /// About the filters.
    pub warnings: Vec<String>,
    pub filter: SampleFilter<'a>,
    /// By module.
    pub keeps_module: Vec<bool>,
    pub stacks: Stacks<'a>,
    pub calls: Counts<'a>,
}

impl<'a> Selection<'a> {
    pub fn new(profile: &'a Profile, filters: &Filters, apart: Apart) -> Result<Self> {
        let filter = SampleFilter::new(profile, filters)?;
        let Tally {
            mut entries,
            cpus,
            span,
            wholes,
            idle_threads,
        } = Tally::of(profile, &filter, apart)?;
        unsampled::add_rows(profile, filters, apart, &mut entries);
        let event = match &filters.event {
            Some(name) => find_event(&profile.events, name)?,
            None => wholes.iter().position(Option::is_some).unwrap_or(0),
        };
        let keeps_module: Vec<_> = profile
            .modules
            .iter()
            .map(|module| filters.keeps_module(module))
            .collect();
        let (stacks, quality) = Stacks::new(profile, filters, &keeps_module, event as u16, entries);
        let mut totals = vec![Cost::default(); profile.events.len()];
        stacks
            .entries()
            .iter()
            .for_each(|&(key, cost)| totals[usize::from(key.event)] += cost);
        let has_samples = wholes[event].is_some();
        let mut warnings = mismatches::warnings(filters, profile, &cpus, span);
        warnings.extend(filter.span_warnings());
        if warnings.is_empty() && totals[event].samples == 0 {
            warnings.extend(
                mismatches::why_nothing_is_left(filters, profile, has_samples).map(str::to_owned),
            );
        }
        let calls = Counts::new(profile, filters, &keeps_module);
        Ok(Self {
            profile,
            event: event as u16,
            has_samples,
            whole: wholes[event].unwrap_or(0),
            filters: filters.clone(),
            idle_threads: idle_threads.len() as u64,
            totals,
            quality,
            unsampled: Unsampled::of(profile, filters, event as u16),
            warnings,
            filter,
            keeps_module,
            stacks,
            calls,
        })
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

    pub fn waiters(&self) -> Waiters<'a> {
        Waiters::new(self.profile, &self.stacks, &self.filter.waiting)
    }

    /// What the percentages are of, if the filters leave anything out.
    pub fn describe_part(&self) -> Option<String> {
        let shown = |it: Unsampled| if it.is_large { it.weight } else { 0 };
        let whole = self.whole.saturating_add(self.unsampled.map_or(0, shown));
        let part = self.total().weight;
        (!self.filters.keeps_all_work() && part > 0).then(|| {
            format!(
                "the {} of the run's {} that{} keeps",
                show_share(part.min(whole), whole),
                printable(&self.chosen().name),
                self.filters.as_flags()
            )
        })
    }

    /// Visits every sample that was kept, of any event, in no particular order.
    pub fn for_each_sample(&self, mut visit: impl FnMut(&Sample)) -> Result<()> {
        let mut is_kept = vec![false; self.profile.stack_count()];
        self.stacks
            .entries()
            .iter()
            .for_each(|(key, _)| is_kept[key.stack.index()] = true);
        self.profile.for_each_sample(0, 1, |sample| {
            if let Some(weight) = self
                .filter
                .kept_weight(sample)
                .filter(|_| is_kept[sample.stack.index()])
            {
                visit(&Sample {
                    weight,
                    time: self.filter.kept_start(sample),
                    wait: self.filter.kept_wait(sample),
                    ..*sample
                });
            }
        })
    }

    /// `None` for a frame that is no function.
    pub fn function(&self, id: FunctionId) -> Option<&'a Function> {
        self.profile.functions.get(id.index())
    }

    /// With what tells it from its namesakes.
    pub fn name(&self, id: FunctionId) -> &Text {
        let label = self.stacks.steps.label(id);
        label.unwrap_or_else(|| self.profile.label(id))
    }

    /// The first part of the name.
    pub fn bare_name(&self, id: FunctionId) -> &Text {
        let label = self.stacks.steps.label(id);
        label.unwrap_or_else(|| self.profile.bare_name(id))
    }

    /// The rest of it.
    pub fn detail(&self, id: FunctionId) -> Option<Text> {
        self.profile.detail(id)
    }

    pub fn module(&self, id: ModuleId) -> &'a Module {
        &self.profile.modules[id.index()]
    }

    pub fn module_name(&self, function: FunctionId) -> Option<Text> {
        self.function(function)
            .map(|function| self.module(function.module).name())
    }
}

/// An event also answers to its name without modifiers, if no other does.
fn find_event(events: &[Event], name: &str) -> Result<usize> {
    let bare: Vec<_> = (0..events.len())
        .filter(|&at| {
            events[at]
                .name
                .split(':')
                .next()
                .is_some_and(|bare| bare.eq_ignore_ascii_case(name))
        })
        .collect();
    match (
        events.iter().position(|event| event.name == name),
        &bare[..],
    ) {
        (Some(exact), _) | (None, &[exact]) => Ok(exact),
        _ => {
            let names: Vec<_> = events.iter().map(|event| printable(&event.name)).collect();
            let remedy = if [Event::WAIT, Event::WALL].contains(&name) {
                "; `record --wall` adds wait and wall"
            } else {
                ""
            };
            bail!(
                "the recording has no event `{}`\nhint: it has {}{remedy}",
                printable(name),
                names.join(", ")
            )
        }
    }
}
