//! What to say of code without names or lines. The remedy depends on who built it.

use std::cmp::Reverse;

use indexmap::IndexMap;

use super::advice::Advice;
use crate::profile::{Module, ModuleKind};
use crate::query::{ModuleSamples, Selection, is_installed};
use crate::text::printable;
use crate::units::{percent, show_share};

/// In percent of the samples.
const LEAST_UNNAMED: f64 = 1.0;
const LEAST_WITHOUT_LINES: f64 = 5.0;

fn remedy(selection: &Selection<'_>, index: usize) -> &'static str {
    let (profile, module) = (selection.profile, &selection.profile.modules[index]);
    let is_rust = || {
        let mut functions = profile
            .functions
            .iter()
            .filter(|it| it.module.index() == index);
        module.path.decoded().contains("/target/")
            || functions.any(|it| it.name.bytes().starts_with(b"std::rt::"))
    };
    match module {
        Module {
            kind: ModuleKind::Jit,
            ..
        } => {
            "have the runtime write a perf map: node --perf-basic-prof, python -X perf, or for \
             Java `record --java-options always`, with --kill or `jcmd PID Compiler.perfmap` if \
             it outlives the recording"
        }
        _ if module.kind != ModuleKind::File => "`sampler report --view module` says why",
        Module {
            is_copy: true,
            build_id,
            ..
        } if build_id.is_empty() => {
            "its file was gone, and memory only has the exported names; keep the file while it \
             runs, or record as root"
        }
        Module { is_copy: true, .. } => {
            "its file was gone, and memory only has the exported names; supply a copy of the file \
             with --symbols"
        }
        _ if is_installed(module) => {
            "install the distribution's debug package, or set DEBUGINFOD_URLS; neither needs a new \
             recording"
        }
        _ if is_rust() => {
            "build with CARGO_PROFILE_RELEASE_DEBUG=true, or supply debug files with --symbols"
        }
        _ => "build with -g, or supply debug files with --symbols or DEBUGINFOD_URLS",
    }
}

/// Without `shows_lines`, lines are only missed in code that the user built.
pub fn advise(selection: &Selection<'_>, shows_lines: bool, advice: &mut Vec<Advice>) {
    let (profile, quality, samples) = (
        selection.profile,
        &selection.quality,
        selection.total().samples,
    );
    let mut order: Vec<_> = (0..profile.modules.len()).collect();
    order.sort_by_key(|&index| {
        Reverse((quality.modules[index].unnamed, quality.modules[index].all))
    });
    let by_remedy = |is_affected: &dyn Fn(usize) -> bool| {
        let mut groups = IndexMap::<_, Vec<_>>::new();
        for index in order.iter().copied().filter(|&index| is_affected(index)) {
            groups
                .entry(remedy(selection, index))
                .or_default()
                .push(index);
        }
        groups
    };
    let names = |modules: &[usize]| {
        let names = modules
            .iter()
            .take(3)
            .map(|&index| profile.modules[index].name().to_string());
        Vec::from_iter(names).join(", ") + if modules.len() > 3 { " and others" } else { "" }
    };
    // With --mine, that time goes to a caller.
    let is_shown = |index: usize| !selection.filters.mine || !profile.modules[index].is_library();
    let mut told = Vec::new();
    for (remedy, modules) in
        by_remedy(&|index| quality.modules[index].unnamed > 0 && is_shown(index))
    {
        let unnamed = modules
            .iter()
            .map(|&index| quality.modules[index].unnamed)
            .sum();
        if percent(unnamed, samples) >= LEAST_UNNAMED {
            let (share, names) = (show_share(unnamed, samples), names(&modules));
            advice.push(Advice::Warning(format!(
                "{share} of samples are in code without names ({names}); {remedy}"
            )));
            told.extend(modules);
        }
    }
    let lacks_lines = |index: usize| {
        let (module, ModuleSamples { all, .. }) = (&profile.modules[index], quality.modules[index]);
        module.kind == ModuleKind::File
            && !profile.name_sources[index]
                .as_ref()
                .is_some_and(|source| source.has_lines)
            && percent(all, samples) >= LEAST_WITHOUT_LINES
            && (shows_lines || !is_installed(module))
            && is_shown(index)
            && !told.contains(&index)
    };
    for (remedy, modules) in by_remedy(&lacks_lines) {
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
