//! How far a report can be trusted, in a line and as JSON.

use serde_json::{Value, json};

use crate::analyses::waits::LostSwitches;
use crate::profile::{Cut, Profile, Recording};
use crate::query::Selection;
use crate::units::{show_count, show_share};

pub fn to_json(selection: &Selection<'_>) -> Value {
    let (profile, quality, calls) = (
        selection.profile,
        &selection.quality,
        selection.calls.recorded,
    );
    json!({
        "finished": profile.recordings.iter().all(Recording::is_whole),
        "lost": sum(profile, |recording| recording.progress.lost),
        "lost_switches": profile.get::<LostSwitches>().count,
        "unsampled": selection.unsampled.map(|unsampled| unsampled.weight),
        "throttled": sum(profile, |recording| recording.progress.throttled),
        "unresolved": quality.unresolved(),
        "stacks": {
            "complete": quality.complete,
            "recovered": quality.recovered,
            "cut": quality.cut.iter().sum::<u64>(),
        },
        "functions": { "counted": calls.counted_functions(), "skipped": calls.skipped_functions() },
    })
}

pub fn sum(profile: &Profile, field: impl Fn(&Recording) -> u64) -> u64 {
    profile
        .recordings
        .iter()
        .map(field)
        .fold(0, u64::saturating_add)
}

/// One line, like `99.8% of stacks complete, 100% of samples named, none lost`.
pub fn verdict(selection: &Selection<'_>) -> String {
    let (quality, samples) = (&selection.quality, selection.total().samples);
    let stacks = match quality.recovered {
        _ if quality.cut[Cut::NotRecorded as usize] == samples => "no stacks".to_owned(),
        0 => format!(
            "{} of stacks complete",
            show_share(quality.complete, samples)
        ),
        recovered => format!(
            "{} of stacks complete and {} recovered",
            show_share(quality.complete, samples),
            show_share(recovered, samples)
        ),
    };
    let lost = match sum(selection.profile, |recording| recording.progress.lost) {
        0 => "none".to_owned(),
        lost => show_count(lost),
    };
    let unsampled = selection.unsampled.filter(|it| it.is_large);
    let unsampled = unsampled.map_or(String::new(), |it| {
        format!(
            "; {} of the run not sampled",
            show_share(it.weight, it.counted)
        )
    });
    format!(
        "{stacks}, {} of samples named, {lost} lost{unsampled}",
        show_share(samples - quality.unresolved(), samples)
    )
}
