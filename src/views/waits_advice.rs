//! What is left out of a report of waits, or only estimated in it.

use super::advice::Advice;
use crate::profile::{Cause, Placeholder};
use crate::query::{Key, Selection};
use crate::units::{counted, percent, show_share};

/// In percent.
const LEAST_SHARE: f64 = 2.0;

/// With `is_blame`, only the waits that another thread can cause are on show.
pub fn advise(selection: &Selection<'_>, is_blame: bool) -> Vec<Advice> {
    let (profile, mut advice) = (selection.profile, Vec::new());
    if let idle @ 1.. = selection.idle_threads {
        let threads = counted(idle, "thread");
        advice.push(Advice::Note(format!(
            "the waits of {threads} that sat idle, waiting for work, are set apart; --idle \
             includes them"
        )));
    }
    let cause = |key: &Key| Some(&profile.causes[key.cause?.index()]);
    let ends_in = |key: &Key, placeholder: Placeholder| {
        let leaf = profile.frames_of(key.stack, false).next();
        leaf.is_some_and(|leaf| {
            profile.is_placeholder(leaf)
                && profile.frames[leaf.index()].address == placeholder as u64
        })
    };
    let shown = selection.stacks.entries().iter().filter(|(key, _)| {
        key.event == selection.event
            && (!is_blame || cause(key).is_some_and(|it| it.kind.may_have_culprit()))
    });
    let sum = |is_counted: &dyn Fn(&Key) -> bool| {
        let counted = shown.clone().filter(|(key, _)| is_counted(key));
        counted.fold(0, |sum: u64, (_, cost)| sum.saturating_add(cost.weight))
    };
    let is_throttled = |key: &Key| {
        let object = cause(key).and_then(|it| it.object.as_ref());
        object.is_some_and(|it| it.bytes() == Cause::QUOTA.as_bytes())
    };
    let whole = sum(&|_| true);
    for (part, explanation) in [
        (
            sum(&is_throttled),
            "is a cgroup's CPU quota holding the program back; raise its cpu.max, or the \
             container's CPU limit",
        ),
        (
            sum(&|key| ends_in(key, Placeholder::TooShort)),
            "was in waits too short to catch: their sum is exact, but their kinds, counts and \
             stacks are estimated",
        ),
        (
            sum(&|key| ends_in(key, Placeholder::Unsampled)),
            "ran where it wasn't sampled, as in the kernel, and has no stack of its own; `sampler \
             doctor` says how to include the kernel",
        ),
    ] {
        advice.extend((percent(part, whole) >= LEAST_SHARE).then(|| {
            let share = show_share(part, whole);
            Advice::Note(format!("{share} of this time {explanation}"))
        }));
    }
    let mut entries = selection.stacks.entries().iter();
    if entries.any(|(key, _)| key.cause.is_some() && ends_in(key, Placeholder::Forbidden)) {
        advice.push(Advice::Warning(
            "the system forbade reading the stacks of some waits; their durations are exact, and \
             `sampler doctor` says how to get the rest"
                .to_owned(),
        ));
    }
    advice
}
