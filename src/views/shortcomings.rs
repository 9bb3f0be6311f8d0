//! What is missing from a report or doubtful in it, each with its remedy.

use super::advice::Advice;
use super::quality::{share, sum};
use crate::profile::{
    Cut, Engine, Frame, Imported, Module, ModuleKind, Placeholder, Rate, StackMode,
};
use crate::query::{ModuleSamples, Selection};
use crate::text::{os_text, printable};
use crate::units::{counted, percent};

/// With fewer, a row of 50% is uncertain by more than 10 points either way.
const ENOUGH_SAMPLES: u64 = 100;

const DEBUG_INFO_REMEDY: &str = "build with -g (Rust: CARGO_PROFILE_RELEASE_DEBUG=true), or \
                                 supply debug files with --symbols or DEBUGINFOD_URLS";

fn debug_info_remedy(module: &Module) -> &'static str {
    match (module.is_copy, module.build_id.is_empty()) {
        (false, _) => DEBUG_INFO_REMEDY,
        (true, false) => {
            "its file was gone, and memory only has the exported names; supply a copy of the file \
             with --symbols"
        }
        (true, true) => {
            "its file was gone, and memory only has the exported names; keep the file while it \
             runs, or record as root"
        }
    }
}

/// `is_by_line` says that the report blames single lines or instructions.
pub fn advise(selection: &Selection<'_>, is_by_line: bool) -> Vec<Advice> {
    let mut advice: Vec<_> = selection
        .warnings
        .iter()
        .cloned()
        .map(Advice::Warning)
        .collect();
    advice.extend(about_recordings(selection));
    advice.extend(super::missing_time::advise(selection));
    about_stacks(selection, &mut advice);
    about_names(selection, &mut advice);
    about_waits(selection, &mut advice);
    advice.extend(super::calls::problems(selection.profile));
    super::calls::advise(selection, &mut advice);
    advice.extend(super::marks::advise(selection.profile));
    let (event, samples) = (selection.chosen(), selection.total().whole_samples());
    let name = printable(&event.name);
    if !selection.has_samples {
        let why = "the program used too little of it while sampling was on, or is setuid";
        advice.push(Advice::Warning(format!(
            "there are no samples of {name}: {why}; run it for longer, or sample more often with \
             -F"
        )));
    } else if selection.total().samples > 0
        && samples < ENOUGH_SAMPLES
        && !matches!(event.rate, Rate::Period(1) | Rate::Measured)
    {
        let text = format!(
            "only {}, too few to trust the percentages; run for longer, or sample more often with \
             -F",
            counted(
                samples,
                if selection.total().runts > 0 {
                    "whole sample"
                } else {
                    "sample"
                }
            )
        );
        advice.push(Advice::Warning(text));
    }
    if is_by_line && event.precision.is_some_and(|precision| precision < 2) {
        advice.push(Advice::Note(format!(
            "{name} is not precise, so skid may blame a line just after the one that caused it; \
             `-e cycles:P --stacks fp` is, on CPUs that can"
        )));
    }
    advice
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
    ) >= 0.1
        && selection.warnings.is_empty()
    {
        advice.push(Advice::Note(format!(
            "the kernel skipped {}, as it does when its timer runs late; lower -F",
            counted(skipped, "sample")
        )));
    }
    if profile
        .recordings
        .iter()
        .any(|recording| recording.run.kernel_refused)
        && selection.chosen().rate != Rate::Measured
    {
        advice.push(Advice::Note(
            "time in the kernel is left out; `sampler doctor` says how to include it".to_owned(),
        ));
    }
    if profile
        .recordings
        .iter()
        .any(|recording| recording.run.engine == Engine::Timer)
    {
        advice.push(Advice::Note(format!(
            "sampled with a timer: {}",
            Engine::TIMER_LACKS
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
    let Some((most, reason)) = reasons.max_by_key(|&(count, _)| count).filter(|_| cut > 0) else {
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
    advice.push(Advice::sized(
        cut,
        samples,
        format!(
            "{} of stacks are cut ({mostly}{}); {remedy}",
            share(cut, samples),
            reason.reason()
        ),
    ));
}

fn about_waits(selection: &Selection<'_>, advice: &mut Vec<Advice>) {
    let profile = selection.profile;
    if let idle @ 1.. = selection.filter.idle_count() {
        let threads = counted(idle, "thread");
        advice.push(Advice::Note(format!(
            "the waits of {threads} that sat idle for the whole run are set apart; --idle \
             includes them"
        )));
    }
    let whole = selection.total().weight;
    for (placeholder, explanation) in [
        (
            Placeholder::TooShort,
            "was in waits too short to catch: their sum is exact, but their kinds, counts and \
             stacks are estimated",
        ),
        (
            Placeholder::Unsampled,
            "ran where it wasn't sampled, as in the kernel, and has no stack of its own; `sampler \
             doctor` says how to include the kernel",
        ),
    ] {
        let part = selection.quality.placeholders[placeholder as usize];
        advice.extend(
            (percent(part, whole) >= 2.0).then(|| {
                Advice::Note(format!("{} of this time {explanation}", share(part, whole)))
            }),
        );
    }
    let is_forbidden = |frame: &Frame| {
        profile.modules[frame.module.index()].kind == ModuleKind::NoStack
            && frame.address == Placeholder::Forbidden as u64
    };
    if selection.wait_event().is_some() && profile.frames.iter().any(is_forbidden) {
        advice.push(Advice::Warning(
            "the system forbade reading the stacks of some waits; their durations are exact, and \
             `sampler doctor` says how to get the rest"
                .to_owned(),
        ));
    }
}

fn about_names(selection: &Selection<'_>, advice: &mut Vec<Advice>) {
    let (profile, quality, samples) = (
        selection.profile,
        &selection.quality,
        selection.total().samples,
    );
    let mut order: Vec<_> = (0..profile.modules.len()).collect();
    let names = |modules: &[usize]| {
        let names: Vec<_> = modules
            .iter()
            .take(3)
            .map(|&index| profile.modules[index].name().to_string())
            .collect();
        names.join(", ") + if modules.len() > 3 { " and others" } else { "" }
    };
    order.sort_by_key(|&index| std::cmp::Reverse(quality.modules[index].unnamed));
    let mut by_remedy = indexmap::IndexMap::<_, Vec<_>>::new();
    for index in order
        .iter()
        .copied()
        .filter(|&index| quality.modules[index].unnamed > 0)
    {
        let remedy = match profile.modules[index].kind {
            ModuleKind::File => debug_info_remedy(&profile.modules[index]),
            ModuleKind::Jit => {
                "have the runtime write a perf map: node --perf-basic-prof, python -X perf, or for \
                 Java `record --java-options always`, with --kill or `jcmd PID Compiler.perfmap` \
                 if it outlives the recording"
            }
            ModuleKind::Kernel
            | ModuleKind::UnreadFile
            | ModuleKind::Vdso
            | ModuleKind::Unknown
            | ModuleKind::NoStack
            | ModuleKind::Instrumentation => "`sampler report --view module` says why",
        };
        by_remedy.entry(remedy).or_default().push(index);
    }
    for (remedy, modules) in by_remedy {
        let unnamed = modules
            .iter()
            .map(|&index| quality.modules[index].unnamed)
            .sum();
        let text = format!(
            "{} of samples are in code without names ({}); {remedy}",
            share(unnamed, samples),
            names(&modules)
        );
        advice.push(Advice::sized(unnamed, samples, text));
    }
    let lacks_lines = |&index: &usize| {
        let ModuleSamples { all, unnamed } = quality.modules[index];
        let has_lines = profile.name_sources[index]
            .as_ref()
            .is_some_and(|source| source.has_lines);
        profile.modules[index].kind == ModuleKind::File
            && !has_lines
            && unnamed == 0
            && percent(all, samples) >= 5.0
    };
    let mut without_lines = indexmap::IndexMap::<_, Vec<_>>::new();
    for index in order.iter().copied().filter(lacks_lines) {
        let remedy = debug_info_remedy(&profile.modules[index]);
        without_lines.entry(remedy).or_default().push(index);
    }
    for (remedy, modules) in without_lines {
        advice.push(Advice::Note(format!(
            "no source lines or inlined functions for {}; {remedy}",
            names(&modules)
        )));
    }
    for (module, source) in profile.modules.iter().zip(&profile.name_sources) {
        let problems = source.iter().flat_map(|source| &source.problems);
        advice.extend(
            problems.map(|problem| {
                Advice::Warning(format!("{}: {}", module.name(), printable(problem)))
            }),
        );
    }
}
