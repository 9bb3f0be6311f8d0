//! Chooses an engine for a target, and merges the program's markers into what it yields.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use anyhow::{Result, bail};

use super::counted::SampleSums;
use super::descendants::Descendants;
use super::markers::Markers;
use super::options::{Options, Target};
use super::perf::{self, Perf};
use super::proc;
use super::refusal::{self, Facts, Reach};
use super::source::{Setup, Source};
use super::timer::{self, Timer};
use crate::machine;
use crate::profile::{Count, Engine, Event};
use crate::records::Input;

pub struct Session {
    pub setup: Setup,
    source: Box<dyn Source>,
    markers: Markers,
    sums: SampleSums,
    /// Only if the target is a tree of tasks.
    descendants: Option<Descendants>,
}

fn boxed((source, setup): (impl Source + 'static, Setup)) -> (Box<dyn Source>, Setup) {
    (Box::new(source), setup)
}

fn open_engine(target: &Target, options: &Options) -> Result<(Box<dyn Source>, Setup)> {
    let refused = match options.engine {
        Some(Engine::Timer) => return Timer::open(target, options).map(boxed),
        None if timer::can_sample(target, options) => perf::own_tasks_allowed().err(),
        None | Some(Engine::Perf) => None,
    };
    let Some(errno) = refused else {
        return Perf::open(target, options).map(boxed);
    };
    let refusal = refusal::diagnose(errno, Reach::OwnProcesses, &Facts::gather());
    match Timer::open(target, options) {
        Ok((timer, setup)) => {
            let fallback = format!(
                "perf events are refused ({}), so a timer took the samples",
                refusal.cause
            );
            Ok(boxed((
                timer,
                Setup {
                    fallback: Some(fallback),
                    ..setup
                },
            )))
        }
        Err(error) => bail!(
            "{error}\nhint: perf events would do instead, but {}: {}",
            refusal.cause,
            refusal.fix
        ),
    }
}

impl Session {
    pub fn open(target: &Target, options: &Options) -> Result<Self> {
        // Every command has been forked.
        let _ = proc::allow_most_descriptors();
        if !matches!(target, Target::Launched(_)) {
            proc::check_is_ours()?;
        }
        let (source, mut setup) = open_engine(target, options)?;
        Event::tell_apart(&mut setup.events);
        log::debug!(
            "the {} engine samples {:?}",
            setup.engine.name(),
            setup.events
        );
        let mut markers = Markers::default();
        markers.is_system_wide = !target.follows_tasks();
        let running = match target {
            Target::Launched(_) => Vec::new(),
            Target::Processes(pids) => proc::family(pids),
            Target::Machine(_) | Target::Cgroup(_) => proc::all_processes(),
        };
        running.into_iter().for_each(|pid| markers.attach(pid));
        Ok(Self {
            sums: SampleSums::new(&setup, options),
            descendants: target.follows_tasks().then(Descendants::default),
            setup,
            source,
            markers,
        })
    }

    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.source.descriptors()
    }

    /// How soon the next drain should come, whatever the descriptors say.
    pub fn tick(&self) -> Option<Duration> {
        self.source
            .tick()
            .into_iter()
            .chain(self.markers.tick())
            .min()
    }

    pub fn set_sampling(&mut self, is_on: bool) {
        self.source.set_sampling(is_on);
        self.markers.set_on(is_on);
    }

    /// Passes on what has happened since the last call, in time order.
    pub fn drain(&mut self, mut accept: impl FnMut(Input<'_>)) {
        let now = self.read_markers();
        let horizon = self.source.drain(now, &mut |input| {
            self.sums.follow(&input);
            if let Some(descendants) = &mut self.descendants {
                descendants.follow(&input);
            }
            self.markers.pass(input, &mut accept)
        });
        self.markers.end_round(horizon, accept);
    }

    /// The target's processes that are still there. It drains, to learn of the latest forks.
    pub fn living(&mut self, mut accept: impl FnMut(Input<'_>)) -> Vec<i32> {
        let mut look = || {
            self.drain(&mut accept);
            self.descendants
                .as_mut()
                .map_or_else(Vec::new, Descendants::living)
        };
        // The last one may have forked and ended between the drain and the look.
        Some(look())
            .filter(|pids| !pids.is_empty())
            .unwrap_or_else(look)
    }

    /// Stops sampling, passes on all that is left, and gives each event's exact total.
    pub fn finish(mut self, mut accept: impl FnMut(Input<'_>)) -> Vec<Count> {
        self.set_sampling(false);
        self.read_markers();
        let counts = self.source.finish(&mut |input| {
            self.sums.follow(&input);
            self.markers.pass(input, &mut accept)
        });
        self.markers.end_round(u64::MAX, &mut accept);
        self.sums.finish(&counts, machine::monotonic_now(), accept);
        counts
    }

    fn read_markers(&mut self) -> u64 {
        let now = self.markers.begin_round();
        self.markers
            .take_writers()
            .into_iter()
            .for_each(|thread| self.source.notice(thread));
        now
    }
}
