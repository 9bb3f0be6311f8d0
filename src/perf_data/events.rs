//! Turns perf's events into ours, under the names that `sampler record` would have given them.

use perf_event_open_sys::bindings as sys;

use super::attributes::{Attributes, Flag};
use crate::profile::{Event, Rate, Unit};
use crate::records::event_names;
use crate::text::Text;

/// Gives each of `attributes` the position of its event in the result. `command` is perf's own
/// command line.
pub fn list(attributes: &mut [Attributes], command: &[Text]) -> Vec<Event> {
    let has_others = attributes.iter().any(|one| !one.is_dummy());
    // Beside each event, its name before numbering and the types of core that it has been seen on.
    let mut events = Vec::<(Event, String, Vec<Option<String>>)>::new();
    for one in attributes
        .iter_mut()
        .filter(|one| !(one.is_dummy() && has_others))
    {
        let (name, core) = name(one, command);
        let is_twin = |cores: &[Option<String>]| {
            core.is_some() && !cores.contains(&core) && !cores.contains(&None)
        };
        let twin = events
            .iter()
            .position(|(_, known, cores)| *known == name && is_twin(cores));
        let index = twin.unwrap_or_else(|| {
            let numbered = match events.iter().filter(|(_, known, _)| *known == name).count() {
                0 => name.clone(),
                earlier => format!("{name}#{}", earlier + 1),
            };
            events.push((describe(one, numbered), name, Vec::new()));
            events.len() - 1
        });
        events[index].2.push(core);
        one.layout.event = index as u16;
    }
    events.into_iter().map(|(event, ..)| event).collect()
}

fn describe(attributes: &Attributes, name: String) -> Event {
    let is_software = attributes.kind == sys::PERF_TYPE_SOFTWARE;
    let is_clock = is_software && attributes.config <= sys::PERF_COUNT_SW_TASK_CLOCK.into();
    let precision = u8::from(attributes.has(Flag::PreciseLow))
        + 2 * u8::from(attributes.has(Flag::PreciseHigh));
    Event {
        name,
        unit: if is_clock {
            Unit::Nanoseconds
        } else {
            Unit::Count
        },
        rate: if attributes.has(Flag::Frequency) {
            Rate::Hertz
        } else {
            Rate::Period
        }(attributes.layout.period),
        precision: (!is_software && attributes.kind != sys::PERF_TYPE_TRACEPOINT)
            .then_some(precision),
    }
}

/// The name, and on a hybrid machine the type of core.
fn name(attributes: &Attributes, command: &[Text]) -> (String, Option<String>) {
    let Some(spelt) = attributes
        .name
        .as_ref()
        .map(Text::decoded)
        .filter(|name| !name.is_empty())
    else {
        let core = attributes.config >> sys::PERF_PMU_TYPE_SHIFT;
        return (
            event_names::name(attributes.kind, attributes.config),
            (core > 0).then(|| core.to_string()),
        );
    };
    let (bare, modifiers, core) = split(&spelt);
    // perf adds modifiers of its own, as in `cycles:ppp` for the default event.
    let ending = [':', '/', '}'].map(|before| format!("{before}{modifiers}"));
    let is_typed = |word: &Text| {
        word.decoded()
            .split(',')
            .any(|item| ending.iter().any(|end| item.ends_with(end)))
    };
    let name = event_names::canonical(&bare).map_or(bare, str::to_owned);
    (
        if !modifiers.is_empty() && command.iter().any(is_typed) {
            format!("{name}:{modifiers}")
        } else {
            name
        },
        core,
    )
}

/// Into the name without terms, the modifiers, and the PMU if that is one type of core.
fn split(spelt: &str) -> (String, &str, Option<String>) {
    fn without_modifiers(text: &str) -> (&str, &str) {
        let are_modifiers =
            |(_, end): &(&str, &str)| end.chars().all(|letter| "ukhIGHpPSDWebR".contains(letter));
        text.rsplit_once(':')
            .filter(are_modifiers)
            .unwrap_or((text, ""))
    }
    let Some((pmu, (terms, after))) = spelt
        .split_once('/')
        .and_then(|(pmu, rest)| Some((pmu, rest.rsplit_once('/')?)))
    else {
        let (name, modifiers) = without_modifiers(spelt);
        return (name.to_owned(), modifiers, None);
    };
    let (first, inner) = without_modifiers(terms.split(',').next().unwrap_or(terms));
    let modifiers = if after.is_empty() {
        inner
    } else {
        after.trim_start_matches(':')
    };
    let is_core = pmu.starts_with("cpu_") || pmu.starts_with("armv") || pmu.starts_with("apple_");
    match () {
        () if event_names::find(pmu).is_some() || pmu.contains(':') => {
            (pmu.to_owned(), modifiers, None)
        }
        () if is_core && !first.contains('=') && !first.is_empty() => {
            (first.to_owned(), modifiers, Some(pmu.to_owned()))
        }
        () => (format!("{pmu}/{terms}/"), modifiers, None),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(spellings: &[&str], command: &str) -> Vec<String> {
        let named = |name: &&str| {
            let mut attributes = Attributes::default();
            attributes.name = Some((*name).into());
            attributes
        };
        let mut attributes: Vec<_> = spellings.iter().map(named).collect();
        let command: Vec<Text> = command.split(' ').map(Into::into).collect();
        list(&mut attributes, &command)
            .into_iter()
            .map(|event| event.name)
            .collect()
    }

    #[test]
    fn only_what_the_user_typed_stays_in_a_name() {
        assert_eq!(
            names(
                &["cpu_core/cycles:ppp/", "cpu_atom/cycles/P"],
                "perf record"
            ),
            ["cycles"]
        );
        assert_eq!(
            names(
                &["cycles:u", "cycles:k"],
                "perf record -e cycles:u,cycles:k"
            ),
            ["cycles:u", "cycles:k"]
        );
        assert_eq!(
            names(&["faults/period=1/", "page-faults:H"], ""),
            ["page-faults", "page-faults#2"]
        );
        assert_eq!(
            names(&["sched:sched_switch", "cpu/event=0xc0/u", ""], ""),
            ["sched:sched_switch", "cpu/event=0xc0/", "cycles"]
        );
    }
}
