//! What to say of time that a recording knows to have passed, but can't explain.

use super::activity;
use super::advice::Advice;
use super::quality::sum;
use crate::analyses::waits::LostSwitches;
use crate::profile::{Placeholder, Profile, Unit};
use crate::query::Selection;
use crate::text::printable;
use crate::units::{show_count, show_nanoseconds, show_share};

/// The most nanoseconds for which a counter runs, and can't fire, around a context switch.
const LOST_AT_A_SWITCH: u64 = 10_000;

/// Most programs spend a little in the kernel, and the row says enough of that.
pub fn about_unsampled(selection: &Selection<'_>) -> Option<Advice> {
    let unsampled = selection
        .unsampled
        .filter(|it| it.is_large && it.weight >= it.counted / 10)?;
    let (profile, event) = (selection.profile, selection.chosen());
    let mut runs = profile.recordings.iter().map(|recording| &recording.run);
    let cause = if sum(profile, |it| it.progress.lost.max(it.progress.throttled)) > 0 {
        "samples were lost or throttled"
    } else if event.unit == Unit::Nanoseconds && runs.any(|run| run.kernel_refused) {
        "it ran in the kernel, which `sampler doctor` says how to include, or in tasks too short to \
         sample"
    } else if activity::usage(profile).switches > Some(unsampled.weight / LOST_AT_A_SWITCH) {
        "it went to switching between threads, where no sample can strike"
    } else {
        "it ran in tasks too short to sample; a higher -F catches more of them"
    };
    let place = if unsampled.is_kept {
        format!("tables show it as {}", Placeholder::NotSampled.name())
    } else {
        "the filters leave it out".to_owned()
    };
    let text = format!(
        "{} of the run's {} has no samples, and {place}: {cause}",
        show_share(unsampled.weight, unsampled.counted),
        printable(&event.name)
    );
    Some(if unsampled.weight >= unsampled.counted / 4 {
        Advice::Warning(text)
    } else {
        Advice::Note(text)
    })
}

pub fn about_switches(profile: &Profile) -> Option<Advice> {
    let &LostSwitches { count, gap } = profile.get();
    let count = match count {
        0 if gap == 0 => return None,
        0 => "some".to_owned(),
        count => show_count(count),
    };
    Some(Advice::Warning(format!(
        "{count} context switches were lost because the recorder fell behind, so wait and wall \
         leave out {} of the run, in which no thread's state is known; record on a quieter machine",
        show_nanoseconds(gap)
    )))
}
