//! A warning for each filter that matches nothing, with what it could have matched.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;

use jiff::tz::TimeZone;

use super::filters::{Filters, allows, matches_module};
use super::functions::{function_labels, matching};
use crate::pattern::Pattern;
use crate::profile::{Event, Module, Profile};
use crate::shorten::shorten;
use crate::text::Text;
use crate::units::show_nanoseconds;

/// `cpus` are those with samples, and `span` is from the first sample to the last.
pub(super) fn warnings(
    filters: &Filters,
    profile: &Profile,
    cpus: &BTreeSet<u32>,
    span: Range<u64>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut numbers = |flag: &str, wanted: &[u32], present: BTreeSet<i64>| {
        if !allows(wanted, |&number| present.contains(&number.into())) {
            warnings.push(format!(
                "--{flag} {} matches nothing; there is: {}",
                some_of(wanted),
                some_of(&present)
            ));
        }
    };
    numbers(
        "pid",
        &filters.pids,
        profile
            .processes
            .iter()
            .map(|process| process.pid.into())
            .collect(),
    );
    numbers(
        "tid",
        &filters.tids,
        profile
            .threads
            .iter()
            .map(|thread| thread.tid.into())
            .collect(),
    );
    numbers(
        "cpu",
        &filters.cpus,
        cpus.iter().map(|&cpu| cpu.into()).collect(),
    );
    let mut names = |flag: &str,
                     patterns: &[Pattern],
                     matches: &dyn Fn(&Pattern) -> bool,
                     present: &dyn Fn() -> BTreeSet<Text>| {
        for pattern in patterns.iter().filter(|pattern| !matches(pattern)) {
            warnings.push(format!(
                "--{flag} {pattern} matches nothing; there is: {}",
                nearest(pattern, present())
            ));
        }
    };
    let (processes, threads) = (
        || profile.processes.iter().map(|it| &it.name),
        || profile.threads.iter().map(|it| &it.name),
    );
    names(
        "process",
        &filters.processes,
        &|pattern| processes().any(|name| pattern.matches_task(name)),
        &|| processes().cloned().collect(),
    );
    names(
        "thread",
        &filters.threads,
        &|pattern| threads().any(|name| pattern.matches_task(name)),
        &|| threads().cloned().collect(),
    );
    let has_module = |pattern: &Pattern| {
        profile
            .modules
            .iter()
            .any(|module| matches_module(pattern, module))
    };
    names("module", &filters.modules, &has_module, &|| {
        profile.modules.iter().map(Module::name).collect()
    });
    warnings.extend(unmatched("focus", &filters.focus, profile).chain(unmatched(
        "hide",
        &filters.hide,
        profile,
    )));
    if !allows(
        &filters.stretches(profile.started(), profile.elapsed()),
        |range| range.start < span.end && span.start < range.end,
    ) {
        let start = jiff::Timestamp::from_nanosecond(profile.started().into())
            .unwrap_or_default()
            .to_zoned_datetime(TimeZone::system());
        let (first, last) = (show_nanoseconds(span.start), show_nanoseconds(span.end));
        warnings.push(format!(
            "--time matches nothing; the samples are from {first} to {last} after the start at {}",
            start.strftime("%T")
        ));
    }
    warnings
}

/// For when each filter matches something, and yet no sample is left.
pub(super) fn why_nothing_is_left(
    filters: &Filters,
    profile: &Profile,
    has_samples: bool,
) -> Option<&'static str> {
    if filters.uses_marks() {
        return Some(match Event::find_measured(&profile.events, Event::WALL) {
            Some(_) => "no sample fell in those spans; `--event wall` has all of their time",
            None => {
                "no sample fell in those spans; a higher -F catches shorter ones, and `record --wall` \
             their waiting"
            }
        });
    }
    has_samples.then_some("no sample passes all the filters together; try them one at a time")
}

/// A warning for each of a flag's patterns that matches no function.
pub fn unmatched(
    flag: &str,
    patterns: &[Pattern],
    profile: &Profile,
) -> impl Iterator<Item = String> {
    let lonely = patterns
        .iter()
        .filter(|&pattern| !matching(profile, std::slice::from_ref(pattern)).contains(&true));
    lonely.map(move |pattern| {
        format!(
            "--{flag} {pattern} matches nothing; there is: {}",
            nearest(pattern, function_labels(profile))
        )
    })
}

/// The names that are most like what was typed come first.
pub fn nearest(pattern: &Pattern, names: BTreeSet<Text>) -> String {
    let typed = pattern.to_string();
    let last = typed.rsplit("::").next().unwrap_or_default();
    let mut names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    let likeness = |name: &str| {
        strsim::jaro_winkler(
            last,
            name.rsplit("::")
                .next()
                .filter(|last| last.len() < 200)
                .unwrap_or(""),
        )
    };
    names.sort_by_cached_key(|name| (!name.contains(&typed), (-1e6 * likeness(name)) as i64));
    some_of(names.iter().map(|name| shorten(name, 80)))
}

fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown = items
        .by_ref()
        .take(SHOWN)
        .map(|item| item.to_string())
        .collect::<Vec<_>>()
        .join(", ");
    match items.count() {
        0 if shown.is_empty() => "none".to_owned(),
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
