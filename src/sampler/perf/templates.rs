//! The events to open for each task, and the room that they need in the rings.

use super::budget::{Demand, LARGEST_STACK, Plan};
use super::choice::{self, Chosen, DEFAULT_RATE};
use super::counters::{self, Abilities, Prepared};
use super::rings::Lane;
use super::wakeups::Wakeups;
use crate::machine;
use crate::profile::{Event, StackMode, Unit};
use crate::records::Layout;
use crate::sampler::options::{Options, Target};
use crate::sampler::refusal::Facts;

/// With frame pointers, enough stack to get out of a leaf function that keeps none.
const LEAF_STACK: u64 = 512;

/// The tracker, the switches, the wake-ups, or one core type's form of a sampled event.
pub struct Template {
    pub prepared: Prepared,
    pub lane: Lane,
    pub layout: Layout,
    pub group: Option<usize>,
    /// Only for the event that reports them.
    pub wakeups: Option<Wakeups>,
}

/// `events` are the sampled ones. Of the default, all but the first are companions.
pub fn demand(events: &[Event], options: &Options, cpus: usize) -> Demand {
    let (main, companions) = events.split_at(if options.events.is_empty() {
        1
    } else {
        events.len()
    });
    Demand {
        page: machine::page_size() as u64,
        cpus: cpus as u64,
        lockable: Facts::gather().lockable(cpus as u64),
        samples_a_second: main.iter().map(choice::expected_rate).sum(),
        companions_a_second: companions.iter().map(choice::expected_rate).sum(),
        stack: match options.stacks {
            StackMode::Dwarf => LARGEST_STACK,
            StackMode::FramePointers => LEAF_STACK,
            StackMode::None => 0,
        },
        ring: options.ring_size,
        has_switches: options.wall,
    }
}

/// How much of each stack a recording without flags would copy.
pub fn default_stack_copy(cpus: usize) -> u64 {
    let event = Event {
        name: String::new(),
        unit: Unit::Count,
        rate: DEFAULT_RATE,
        precision: None,
    };
    demand(&[event], &Options::default(), cpus).plan().stack
}

/// The tracker comes first.
pub fn list(
    chosen: Vec<Chosen>,
    abilities: Abilities,
    plan: Plan,
    online: &[u32],
    target: &Target,
    options: &Options,
) -> Vec<Template> {
    let everywhere = |attributes, lane| Template {
        layout: counters::layout(&attributes, 0, None),
        prepared: Prepared {
            attributes,
            cpus: online.to_vec(),
        },
        lane,
        group: None,
        wakeups: None,
    };
    let mut templates = vec![everywhere(abilities.tracker(), Lane::Tasks)];
    for (
        index,
        Chosen {
            event,
            parts,
            is_companion,
            group,
        },
    ) in chosen.into_iter().enumerate()
    {
        for mut prepared in parts {
            prepared.attributes.sample_stack_user = if is_companion {
                plan.companion_stack
            } else {
                plan.stack
            } as u32;
            let layout = counters::layout(&prepared.attributes, index as u16, Some(event.rate));
            templates.push(Template {
                prepared,
                lane: Lane::Samples,
                layout,
                group,
                wakeups: None,
            });
        }
    }
    templates.extend(
        options
            .wall
            .then(|| everywhere(abilities.switches(), Lane::Switches)),
    );
    let wakeups = options.wall.then(|| Wakeups::find(abilities)).flatten();
    templates.extend(wakeups.map(|found| Template {
        wakeups,
        ..everywhere(found.attributes, Lane::Switches)
    }));
    let is_launched = matches!(target, Target::Launched(_));
    for Template { prepared, lane, .. } in &mut templates {
        let is_inherited = options.threads.is_empty() || *lane == Lane::Tasks;
        prepared
            .attributes
            .set_inherit((target.follows_tasks() && is_inherited).into());
        prepared.attributes.set_enable_on_exec(
            (is_launched && (options.from_exec || *lane == Lane::Tasks)).into(),
        );
    }
    templates
}

/// The time between two samples of the first event, unless those strike wherever a thread runs.
pub fn sample_reach(event: &Event, templates: &[Template]) -> Option<u64> {
    let attributes = &templates
        .iter()
        .find(|template| template.lane == Lane::Samples)?
        .prepared
        .attributes;
    let is_clock = event.unit == Unit::Nanoseconds;
    let is_everywhere = (is_clock || event.name == "cycles")
        && attributes.exclude_kernel() + attributes.exclude_user() == 0;
    // Only a clock keeps its rate exactly.
    (!is_everywhere)
        .then(|| 1_000_000_000 / choice::expected_rate(event) * if is_clock { 1 } else { 2 })
}
