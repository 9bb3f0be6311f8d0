//! What the user asked to keep, and a warning for each filter that matches nothing.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::Range;

use jiff::tz::TimeZone;

use super::TimeRange;
use super::marks::Marked;
use crate::pattern::Pattern;
use crate::profile::{Module, Process, Profile, Rate, Sample, ThreadId};
use crate::text::Text;
use crate::units::show_nanoseconds;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Inline {
    /// Frames for your own inlined functions, but not for those of the standard library and system headers
    #[default]
    Own,
    /// A frame for every inlined function
    All,
    /// Only the functions that exist in the binary
    None,
}

/// An empty list keeps everything. Within a list any entry may match, and all the lists apply.
#[derive(Clone, Default)]
pub struct Filters {
    pub event: Option<String>,
    pub pids: Vec<u32>,
    pub processes: Vec<Pattern>,
    pub tids: Vec<u32>,
    pub threads: Vec<Pattern>,
    pub cpus: Vec<u32>,
    pub modules: Vec<Pattern>,
    pub times: Vec<TimeRange>,
    pub focus: Vec<Pattern>,
    pub hide: Vec<Pattern>,
    pub spans: Vec<Pattern>,
    pub requests: Vec<Pattern>,
    /// In nanoseconds.
    pub slower_than: Option<u64>,
    pub inline: Inline,
    pub no_recover: bool,
    /// Keep the waits of threads that sat idle for the whole run.
    pub with_idle: bool,
    /// One run of a repeated command.
    pub run: Option<Range<u64>>,
}

/// The filters that look at a sample, as opposed to its stack.
pub struct SampleFilter {
    threads: Vec<bool>,
    /// Sorted.
    cpus: Vec<u32>,
    times: Vec<Range<u64>>,
    run: Range<u64>,
    /// By event: whether a sample is a stretch of time that starts with it.
    is_measured: Vec<bool>,
    /// By thread: whether its waits are left out.
    pub set_apart: Vec<bool>,
    /// Read only when a filter or a view needs it.
    pub marked: std::sync::OnceLock<Marked>,
}

impl SampleFilter {
    pub fn keeps_stretch(&self, thread: ThreadId, stretch: Range<u64>) -> bool {
        let overlaps = |range: &Range<u64>| range.start <= stretch.end && stretch.start < range.end;
        self.threads[thread.index()] && self.run.contains(&stretch.start) && allows(&self.times, overlaps)
    }

    /// Where the part of a sample that was kept begins.
    pub fn kept_start(&self, sample: &Sample) -> u64 {
        let starts =
            self.times.iter().filter(|range| range.end > sample.time).map(|range| range.start.max(sample.time));
        starts.min().unwrap_or(sample.time)
    }

    pub fn end_of(&self, sample: &Sample) -> u64 {
        sample.time.saturating_add(if self.is_measured[usize::from(sample.event)] { sample.weight } else { 1 })
    }

    /// Measured time counts for as much of it as lies within `--time`.
    pub fn kept_weight(&self, sample: &Sample) -> Option<u64> {
        let is_kept = self.threads[sample.thread.index()]
            && (self.cpus.is_empty() || self.cpus.binary_search(&sample.cpu).is_ok())
            && self.run.contains(&sample.time)
            && self.marked.get().is_none_or(|marked| marked.keeps(sample.thread, sample.time))
            && !(sample.wait.is_some() && self.set_apart[sample.thread.index()]);
        if !is_kept || self.times.is_empty() {
            return is_kept.then_some(sample.weight);
        }
        if !self.is_measured[usize::from(sample.event)] {
            return self.times.iter().any(|range| range.contains(&sample.time)).then_some(sample.weight);
        }
        let end = self.end_of(sample);
        let overlaps = self.times.iter().map(|range| range.end.min(end).saturating_sub(range.start.max(sample.time)));
        Some(overlaps.fold(0, u64::saturating_add).min(sample.weight)).filter(|&weight| weight > 0)
    }
}

fn allows<T>(list: &[T], matches: impl Fn(&T) -> bool) -> bool {
    list.is_empty() || list.iter().any(matches)
}

fn matches_module(pattern: &Pattern, module: &Module) -> bool {
    pattern.matches(&module.name()) || pattern.matches(&module.path)
}

impl Filters {
    pub fn for_samples(&self, profile: &Profile) -> SampleFilter {
        let keeps_thread = |index| {
            let (thread, process) = (&profile.threads[index], profile.process_of(ThreadId::new(index)));
            self.keeps_process(process)
                && allows(&self.tids, |&tid| tid as i32 == thread.tid)
                && allows(&self.threads, |pattern| pattern.matches_task(&thread.name))
        };
        let times =
            self.times.iter().map(|range| range.resolve(profile.started(), profile.elapsed(), &TimeZone::system()));
        let mut cpus = self.cpus.clone();
        cpus.sort_unstable();
        SampleFilter {
            threads: (0..profile.threads.len()).map(keeps_thread).collect(),
            cpus,
            times: times.collect(),
            run: self.run.clone().unwrap_or(0..u64::MAX),
            is_measured: profile.events.iter().map(|event| event.rate == Rate::Measured).collect(),
            set_apart: vec![false; profile.threads.len()],
            marked: Default::default(),
        }
    }

    pub fn keeps_process(&self, process: &Process) -> bool {
        allows(&self.pids, |&pid| pid as i32 == process.pid)
            && allows(&self.processes, |pattern| pattern.matches_task(&process.name))
    }

    /// Calls are counted for a whole process and the whole run, and know nothing of stacks.
    pub fn suit_counts(&self) -> bool {
        self.tids.len() + self.threads.len() + self.cpus.len() + self.times.len() + self.focus.len() + self.hide.len()
            == 0
            && !self.uses_marks()
    }

    pub fn uses_marks(&self) -> bool {
        !self.spans.is_empty() || !self.requests.is_empty() || self.slower_than.is_some()
    }

    /// Whoever asks for a thread or a span wants its waits.
    pub fn keeps_idle(&self) -> bool {
        self.with_idle || !self.tids.is_empty() || !self.threads.is_empty() || self.uses_marks()
    }

    pub fn keeps_module(&self, module: &Module) -> bool {
        allows(&self.modules, |pattern| matches_module(pattern, module))
    }

    /// `cpus` are those with samples, and `span` is from the first sample to the last.
    pub fn warnings(&self, profile: &Profile, cpus: &BTreeSet<u32>, span: Range<u64>) -> Vec<String> {
        let mut warnings = Vec::new();
        let mut numbers = |flag: &str, wanted: &[u32], present: BTreeSet<i64>| {
            if !allows(wanted, |&number| present.contains(&number.into())) {
                warnings.push(format!("--{flag} {} matches nothing; there is: {}", some_of(wanted), some_of(&present)));
            }
        };
        numbers("pid", &self.pids, profile.processes.iter().map(|process| process.pid.into()).collect());
        numbers("tid", &self.tids, profile.threads.iter().map(|thread| thread.tid.into()).collect());
        numbers("cpu", &self.cpus, cpus.iter().map(|&cpu| cpu.into()).collect());
        let mut names = |flag: &str,
                         patterns: &[Pattern],
                         matches: &dyn Fn(&Pattern) -> bool,
                         present: &dyn Fn() -> BTreeSet<Text>| {
            for pattern in patterns.iter().filter(|pattern| !matches(pattern)) {
                warnings.push(format!("--{flag} {pattern} matches nothing; there is: {}", nearest(pattern, present())));
            }
        };
        let (processes, threads) =
            (|| profile.processes.iter().map(|it| &it.name), || profile.threads.iter().map(|it| &it.name));
        names("process", &self.processes, &|pattern| processes().any(|name| pattern.matches_task(name)), &|| {
            processes().cloned().collect()
        });
        names("thread", &self.threads, &|pattern| threads().any(|name| pattern.matches_task(name)), &|| {
            threads().cloned().collect()
        });
        let has_module = |pattern: &Pattern| profile.modules.iter().any(|module| matches_module(pattern, module));
        names("module", &self.modules, &has_module, &|| profile.modules.iter().map(Module::name).collect());
        warnings.extend(unmatched("focus", &self.focus, profile).chain(unmatched("hide", &self.hide, profile)));
        if !allows(&self.for_samples(profile).times, |range| range.start < span.end && span.start < range.end) {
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
}

/// A warning for each of a flag's patterns that matches no function.
pub fn unmatched(flag: &str, patterns: &[Pattern], profile: &Profile) -> impl Iterator<Item = String> {
    let names = || profile.functions.iter().map(|function| &function.name);
    let lonely = patterns.iter().filter(move |pattern| !names().any(|name| pattern.matches_function(name)));
    lonely.map(move |pattern| {
        format!("--{flag} {pattern} matches nothing; there is: {}", nearest(pattern, names().cloned().collect()))
    })
}

/// The names that are most like what was typed come first.
pub fn nearest(pattern: &Pattern, names: BTreeSet<Text>) -> String {
    let typed = pattern.to_string();
    let last = typed.rsplit("::").next().unwrap_or_default();
    let mut names: Vec<_> = names.into_iter().map(|name| name.to_string()).collect();
    let likeness =
        |name: &str| strsim::jaro_winkler(last, name.rsplit("::").next().filter(|last| last.len() < 200).unwrap_or(""));
    names.sort_by_cached_key(|name| (!name.contains(&typed), (-1e6 * likeness(name)) as i64));
    some_of(names.iter().map(|name| super::render::shorten(name, 80)))
}

fn some_of<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 8;
    let mut items = items.into_iter();
    let shown = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 if shown.is_empty() => "none".to_owned(),
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
