//! How busy a run was as a whole, by what its counters and the kernel's accounts say.

use crate::profile::{Engine, Profile, Rate, Recording, Unit, Usage};
use crate::query::Selection;

/// A shorter run is mostly the start of a process.
const LEAST_TIME: u64 = 100_000_000;

/// An event that follows tasks is enabled while they run.
fn cpu_time_of(recording: &Recording) -> Option<u64> {
    let first = recording.progress.counts.first();
    first
        .filter(|_| recording.run.follows_tasks)
        .map(|count| count.wanted)
}

fn sum(profile: &Profile, figure: impl Fn(&Recording) -> Option<u64>) -> Option<u64> {
    let mut figures = profile.recordings.iter().map(figure);
    figures.try_fold(0_u64, |sum, figure| Some(sum.saturating_add(figure?)))
}

/// The time for which sampling was on.
pub fn sampled_time(profile: &Profile) -> u64 {
    let paused = profile
        .recordings
        .iter()
        .filter_map(|it| it.progress.paused)
        .max();
    profile.elapsed().saturating_sub(paused.unwrap_or(0))
}

/// The CPU time of all the tasks, and how many CPUs that kept busy.
pub fn cpu_time(profile: &Profile) -> Option<(u64, f64)> {
    let time = sum(profile, cpu_time_of)?;
    Some((time, time as f64 / sampled_time(profile).max(1) as f64))
}

/// Whether the chosen event stands for time on a CPU.
pub fn is_cpu_time(selection: &Selection<'_>) -> bool {
    let event = selection.chosen();
    event.rate != Rate::Measured
        && (event.unit == Unit::Nanoseconds || event.name.split(':').next() == Some("cycles"))
}

/// The percentage of the run for which it was on a CPU, if that is under half.
pub fn hardly_ran(profile: &Profile) -> Option<f64> {
    // The counters of a setuid program end at its exec, and so does its life.
    let lived = profile
        .lives
        .iter()
        .map(|life| profile.span_of(life).end)
        .max()?;
    let sampled = sum(profile, |it| {
        Some(it.progress.elapsed.saturating_sub(it.progress.paused?))
    })?;
    let share = crate::units::percent(sum(profile, cpu_time_of)?, sampled);
    (share < 50.0 && sampled >= LEAST_TIME && lived >= profile.elapsed() / 2).then_some(share)
}

pub fn usage(profile: &Profile) -> Usage {
    let each = profile
        .recordings
        .iter()
        .map(|recording| recording.progress.usage);
    each.fold(Usage::ZERO, |sum, usage| {
        sum.zip(usage, u64::saturating_add)
    })
}

/// Whether the kernel's own code has no samples.
pub fn lacks_kernel(profile: &Profile) -> bool {
    let mut runs = profile.recordings.iter().map(|recording| &recording.run);
    runs.any(|run| run.kernel_refused || run.engine == Engine::Timer)
}
