//! What is missing from a report or doubtful in it, each with its remedy.

use super::advice::{Advice, Shows};
use super::quality::sum;
use super::{activity, missing_names};
use crate::profile::{Cut, Engine, Imported, Rate, StackMode, Unit};
use crate::query::Selection;
use crate::text::{os_text, printable};
use crate::units::{counted, percent, show_share};

/// With fewer, a row of 50% is uncertain by more than 10 points either way.
const ENOUGH_SAMPLES: u64 = 100;

/// In percent. What touches less than this changes no conclusion.
const LEAST_SHARE: f64 = 1.0;
const LEAST_KERNEL: f64 = 10.0;

pub fn advise(selection: &Selection<'_>, shows: Shows) -> Vec<Advice> {
    let mut advice = Vec::from_iter(selection.warnings.iter().cloned().map(Advice::Warning));
    let (profile, event) = (selection.profile, selection.chosen());
    let shows_waits = shows.waits || event.rate == Rate::Measured;
    advice.extend(about_recordings(selection));
    if shows.samples {
        advice.extend(
            super::missing_time::about_unsampled(selection).or_else(|| about_kernel(selection)),
        );
        advice.extend(about_amount(selection, shows));
    }
    if shows.callers {
        about_stacks(selection, &mut advice);
    }
    if shows.names {
        missing_names::advise(selection, shows.lines, &mut advice);
    }
    if shows_waits || shows.findings {
        advice.extend(super::missing_time::about_switches(profile));
    }
    if shows_waits {
        advice.extend(super::waits_advice::advise(selection, shows.blame));
    }
    advice.extend(super::calls::problems(profile));
    if shows.calls {
        super::calls::advise(selection, &mut advice);
    }
    if shows.markers || selection.filters.uses_marks() {
        advice.extend(super::marks::advise(profile));
    }
    if shows.lines && event.precision.is_some_and(|precision| precision < 2) {
        advice.push(Advice::Note(format!(
            "{} is not precise, so skid may blame a line just after the one that caused it; `-e \
             cycles:P --stacks fp` is, on CPUs that can",
            printable(&event.name)
        )));
    }
    advice
}

/// Of a program that mostly waited, more samples would tell no more.
fn about_amount(selection: &Selection<'_>, shows: Shows) -> Option<Advice> {
    let (event, total) = (selection.chosen(), selection.total());
    let (name, samples) = (printable(&event.name), total.whole_samples());
    let is_exact = matches!(event.rate, Rate::Period(1) | Rate::Measured);
    let waited =
        activity::hardly_ran(selection.profile).filter(|_| activity::is_cpu_time(selection));
    let remedy = match (waited, selection.wait_event()) {
        _ if selection.has_samples
            && (total.samples == 0 || samples >= ENOUGH_SAMPLES || is_exact) =>
        {
            return None;
        }
        (Some(_), _) if shows.findings => return None,
        (Some(_), Some(_)) => "it mostly waited: `sampler report --view waits` shows where",
        (Some(_), None) => "it mostly waited: `sampler record --wall` shows where",
        (None, _) if is_exact => "it never happened while sampling was on",
        (None, _) if selection.has_samples => "run for longer, or sample more often with -F",
        (None, _) => {
            "the program used too little of it, or is setuid; run it for longer, or sample more often with -F"
        }
    };
    Some(Advice::Warning(match selection.has_samples {
        true => format!(
            "only {}, too few to trust the percentages; {remedy}",
            counted(
                samples,
                if total.runts > 0 {
                    "whole sample"
                } else {
                    "sample"
                }
            )
        ),
        false => format!("there are no samples of {name}: {remedy}"),
    }))
}

/// Only if the kernel's share is large, or unknown.
fn about_kernel(selection: &Selection<'_>) -> Option<Advice> {
    let (profile, event) = (selection.profile, selection.chosen());
    let usage = activity::usage(profile);
    // A clock counts the kernel's time even where it can't sample it.
    let is_accounted = selection.unsampled.is_some() && event.unit == Unit::Nanoseconds;
    let is_timer = profile
        .recordings
        .iter()
        .any(|it| it.run.engine == Engine::Timer);
    let share = match usage.kernel_percent() {
        _ if !activity::lacks_kernel(profile) || event.rate == Rate::Measured => return None,
        _ if !is_timer
            && (is_accounted
                || !(activity::is_cpu_time(selection) || event.precision.is_some())) =>
        {
            return None;
        }
        Some(share) if share < LEAST_KERNEL || usage.kernel_time < Some(50_000_000) => return None,
        share => share.map_or(String::new(), |share| {
            format!(" ({share:.0}% of the run's)")
        }),
    };
    Some(Advice::Note(match is_timer {
        true => format!(
            "sampled with a timer, so time in the kernel{share} goes to its caller, with no kernel frames"
        ),
        false => format!(
            "time in the kernel{share} is left out; `sampler doctor` says how to include it"
        ),
    }))
}

pub fn about_recordings(selection: &Selection<'_>) -> Vec<Advice> {
    let (profile, mut advice) = (selection.profile, Vec::new());
    for (index, recording) in profile.recordings.iter().enumerate() {
        let (path, skipped) = (
            os_text(&recording.path),
            Vec::from_iter(profile.skipped_in(index)),
        );
        if !skipped.is_empty() {
            advice.push(Advice::Warning(format!(
                "{path} has data that this version doesn't know, and leaves out: {}; sampler {} \
                 or later reads it",
                printable(&skipped.join(", ")),
                printable(&recording.run.recorder)
            )));
        }
        if let Some(offset) = recording.damaged_at {
            advice.push(Advice::Warning(format!(
                "{path} is damaged at byte {offset}, and only what comes before is shown; record \
                 again for the rest"
            )));
        } else if !recording.progress.finished {
            advice.push(Advice::Warning(format!(
                "{path} is unfinished: it is still being recorded, or its recorder was killed or \
                 ran out of space"
            )));
        }
        advice.extend(
            recording
                .caveats
                .iter()
                .map(|text| Advice::Warning(text.to_string())),
        );
        if let Some(Imported { is_whole, skipped }) = &recording.progress.imported {
            advice.extend((!is_whole).then(|| {
                Advice::Warning(format!(
                    "{path}: perf's file is unfinished, truncated or damaged, and was read up to \
                     its last whole record"
                ))
            }));
            advice.extend((!skipped.is_empty()).then(|| {
                Advice::Note(format!(
                    "{path}: skipped {}",
                    printable(&skipped.join(", "))
                ))
            }));
        }
        for (event, scale) in recording
            .run
            .events
            .iter()
            .zip(&recording.progress.counts)
            .filter_map(|(event, count)| Some((event, count.scale()?)))
        {
            let (name, share) = (printable(&event.name), 100.0 / scale);
            advice.push(Advice::Warning(format!(
                "{name} was multiplexed: it had a counter {share:.0}% of the time, and is scaled \
                 up to match; record fewer events at once"
            )));
        }
    }
    if let lost @ 1.. = sum(profile, |recording| recording.progress.lost) {
        let text = format!(
            "{} lost because the recorder fell behind; lower -F, or raise --ring-size",
            counted(lost, "sample")
        );
        advice.push(Advice::Warning(text));
    }
    if let lost @ 1.. = sum(profile, |recording| recording.progress.lost_task_records) {
        let text = format!(
            "{} about mappings and threads lost, so some names may be missing or wrong; record on \
             a quieter machine",
            counted(lost, "record")
        );
        advice.push(Advice::Warning(text));
    }
    if let throttled @ 1.. = sum(profile, |recording| recording.progress.throttled) {
        advice.push(Advice::Warning(format!(
            "the kernel throttled sampling {}, so some samples were never taken; lower -F",
            counted(throttled, "time")
        )));
    }
    let skipped = sum(profile, |recording| {
        recording
            .progress
            .counts
            .iter()
            .map(|count| count.skipped)
            .fold(0, u64::saturating_add)
    });
    if percent(
        skipped,
        selection.totals.iter().map(|cost| cost.samples).sum(),
    ) >= 2.0 * LEAST_SHARE
        && selection.warnings.is_empty()
    {
        advice.push(Advice::Note(format!(
            "the kernel skipped {}, as it does when its timer runs late; lower -F",
            counted(skipped, "sample")
        )));
    }
    advice
}

fn about_stacks(selection: &Selection<'_>, advice: &mut Vec<Advice>) {
    let (quality, samples) = (&selection.quality, selection.total().samples);
    let reasons = Cut::ALL
        .into_iter()
        .filter(|&cut| cut != Cut::NotRecorded)
        .map(|cut| (quality.cut[cut as usize], cut));
    let cut: u64 = reasons.clone().map(|(count, _)| count).sum();
    let Some((most, reason)) = reasons
        .max_by_key(|&(count, _)| count)
        .filter(|_| percent(cut, samples) >= LEAST_SHARE)
    else {
        return;
    };
    let used_frame_pointers = selection
        .profile
        .recordings
        .iter()
        .any(|recording| recording.run.stacks == StackMode::FramePointers);
    let is_imported = selection
        .profile
        .recordings
        .iter()
        .any(|recording| recording.progress.imported.is_some());
    let remedy = match reason {
        Cut::Skid => {
            "precision makes a sample's instruction older than its stack, so these callers may be \
             wrong; record without :p, as in `-e cycles`"
        }
        Cut::NoUnwindTable if is_imported => {
            "supply the binaries that ran with --symbols or `perf archive`"
        }
        _ if is_imported && used_frame_pointers => {
            "record with `perf record --call-graph dwarf`, or with sampler"
        }
        Cut::TooDeep if is_imported => {
            "have perf copy more with `--call-graph dwarf,65528`, or record with sampler"
        }
        _ if used_frame_pointers => {
            "use --stacks dwarf, or build everything with -fno-omit-frame-pointer"
        }
        Cut::TooDeep | Cut::Unreadable => "a longer run or a higher -F recovers more of them",
        Cut::OtherStack => "as for a coroutine, only the callers on the current stack are known",
        Cut::UnknownCode => "their mappings were not reported",
        _ => "build that code with unwind tables, or run generated code with frame pointers",
    };
    let mostly = if most < cut { "mostly " } else { "" };
    advice.push(Advice::Warning(format!(
        "{} of stacks are cut ({mostly}{}); {remedy}",
        show_share(cut, samples),
        reason.reason()
    )));
}
