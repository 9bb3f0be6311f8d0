//! The perf engine: opens events on a target, and reads what they write to their rings.

mod attach;
mod budget;
mod choice;
mod clock;
mod commands;
mod counters;
mod counting;
mod fine;
mod outsiders;
mod pace;
mod queueing;
mod ring;
mod rings;
mod short_tasks;
mod templates;
mod totals;
mod trial;
mod trim;
mod wakeups;
mod watcher;

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::errno::Errno;
use rustc_hash::FxHashMap;

pub use self::budget::LARGEST_STACK;
pub use self::choice::{Chooser, Unusable, machine_allowed, own_tasks_allowed};
pub use self::clock::perf_clock_now;
use self::commands::Commands;
pub use self::counting::{Counters, Opener};
use self::outsiders::Outsiders;
use self::rings::{Drained, Lane, Rings};
use self::short_tasks::ShortTasks;
use self::templates::Template;
pub use self::templates::default_stack_copy;
use self::trim::Trimmer;
use self::watcher::Watcher;
use super::cpus::{self, Hotplug};
use super::gaps::SwitchLoss;
use super::meanwhile::meanwhile;
use super::options::{Options, Target};
use super::proc;
use super::refusal::{self, Facts, Reach};
use super::source::{Accept, Setup, Source};
use super::syscalls::{Counter, Scope};
use crate::machine;
use crate::profile::{Count, Event, Rate};
use crate::records::{self, Batch, Input, Record, Stamp};

struct Open {
    counter: Counter,
    template: usize,
    scope: Scope,
}

/// In the records of context switches.
#[derive(Clone, Copy, PartialEq)]
enum Gap {
    None,
    Open,
    /// It closes unless the rings are found full once more.
    Closing,
}

pub struct Perf {
    events: Vec<Event>,
    rings: Rings,
    templates: Vec<Template>,
    open: Vec<Open>,
    /// The template of each open event, by the id in its records.
    ids: FxHashMap<u64, usize>,
    /// Only when a thread may have been both inherited and attached to: which id speaks for a
    /// thread, CPU and template.
    first_reporters: Option<FxHashMap<(i32, u32, usize), u64>>,
    /// By event: the weight of the samples that a second id reported, and so counted twice.
    counted_twice: Vec<u64>,
    short_tasks: Option<ShortTasks>,
    /// The events that it has asked for, by id.
    fine: FxHashMap<u64, Counter>,
    gap: Gap,
    /// What happened before the first drain.
    backlog: Batch,
    trimmer: Trimmer,
    commands: Commands,
    /// The losses that the rings have reported, by lane.
    reported_loss: [u64; 3],
    watcher: Option<Watcher>,
    /// `None` where the user chose the CPUs.
    hotplug: Option<Hotplug>,
    outsiders: Option<Outsiders>,
    is_on: bool,
}

fn refused(errno: Errno, target: &Target) -> anyhow::Error {
    let reach = if target.follows_tasks() {
        Reach::OwnProcesses
    } else {
        Reach::Machine
    };
    anyhow!(refusal::explain(errno, reach, &Facts::gather()))
}

impl Perf {
    pub fn open(target: &Target, options: &Options) -> Result<(Self, Setup)> {
        let online = cpus::online()?;
        let sampled = cpus::of_target(target, &online)?;
        let scope = if target.follows_tasks() {
            Scope::Task(0)
        } else {
            Scope::Everyone
        };
        let chooser =
            Chooser::new(scope, sampled.clone()).map_err(|errno| refused(errno, target))?;
        let mut setup = Setup::default();
        let chosen = chooser.choose(options, &mut setup)?;

        let demand = templates::demand(&setup.events, options, online.len());
        let (rings, plan) = Rings::map_within(&demand, &online, &sampled, &mut setup.notes)
            .map_err(|error| error.explain(|errno| refused(errno, target)))?;
        let mut backlog = Batch::default();
        for text in chosen.iter().filter_map(|event| event.caveat(&sampled)) {
            backlog.push(Input::caveat(text));
        }
        let templates = templates::list(chosen, chooser.abilities, plan, &online, target, options);
        setup.sample_reach = templates::sample_reach(&setup.events[0], &templates);
        setup
            .events
            .extend(options.wall.then(Event::waits).into_iter().flatten());

        let watcher = options.wall.then(|| {
            let roots = match target {
                Target::Launched(pid) => Some(vec![*pid]),
                Target::Processes(pids) => Some(pids.clone()),
                Target::Machine(_) | Target::Cgroup(_) => None,
            };
            Watcher::new(roots)
        });
        let has_chosen_cpus = matches!(target, Target::Machine(Some(_)));
        let mut perf = Self {
            events: setup.events.clone(),
            rings,
            templates,
            open: Vec::new(),
            ids: FxHashMap::default(),
            first_reporters: None,
            counted_twice: vec![0; setup.events.len()],
            short_tasks: ShortTasks::new(&setup.events, machine::monotonic_now())
                .filter(|_| target.follows_tasks() && options.threads.is_empty())
                .filter(|_| options.events.iter().all(|event| event.group.is_none())),
            fine: FxHashMap::default(),
            gap: Gap::None,
            backlog,
            trimmer: Trimmer::default(),
            commands: Commands::default(),
            reported_loss: [0; 3],
            watcher,
            hotplug: (!has_chosen_cpus).then(|| Hotplug::new(online, !target.follows_tasks())),
            outsiders: (!target.follows_tasks()).then(Outsiders::if_any).flatten(),
            is_on: options.samples_whole_run(target),
        };
        match target {
            Target::Launched(pid) => perf
                .open_on(Scope::Task(*pid), Some(Scope::Task(*pid)))
                .map_err(|errno| refused(errno, target))?,
            Target::Processes(pids) => perf.attach(pids, options, &mut setup.notes)?,
            Target::Machine(_) => perf
                .open_on(scope, Some(scope))
                .map_err(|errno| refused(errno, target))?,
            Target::Cgroup(path) => perf.open_on_cgroup(path, target)?,
        }
        if !target.follows_tasks() {
            perf.describe(&proc::all_processes());
        }
        Ok((perf, setup))
    }

    fn open_on_cgroup(&mut self, path: &Path, target: &Target) -> Result<()> {
        let folder = File::open(path).map_err(|error| refusal::of_cgroup(path, error))?;
        // A process can map its code before it joins the group, so every process is tracked.
        self.open_on(Scope::Everyone, Some(Scope::Cgroup(folder.as_raw_fd())))
            .map_err(|errno| match errno {
                Errno::EBADF | Errno::ENOENT | Errno::EINVAL => {
                    refusal::of_cgroup(path, "it is not a cgroup that can be sampled")
                }
                other => refused(other, target),
            })
    }

    /// Without a scope to sample, only mappings and tasks are followed.
    fn open_on(&mut self, tracked: Scope, sampled: Option<Scope>) -> Result<(), Errno> {
        // By group and CPU: its position in `open`.
        let mut leaders = FxHashMap::<_, usize>::default();
        // The tracker comes last, so that a child whose fork it reports has inherited everything
        // else.
        for index in (1..self.templates.len()).chain([0]) {
            let Template {
                prepared,
                lane,
                group,
                wakeups,
                ..
            } = &self.templates[index];
            let Some(scope) = (*lane == Lane::Tasks).then_some(tracked).or(sampled) else {
                continue;
            };
            for &cpu in &prepared.cpus {
                let leader =
                    group.map(|group| *leaders.entry((group, cpu)).or_insert(self.open.len()));
                let leader = leader.and_then(|at| Some(&self.open.get(at)?.counter));
                let counter = match Counter::open_in(leader, prepared.attributes, scope, Some(cpu))
                {
                    // Lockdown and security modules forbid it even to root.
                    Err(Errno::EPERM | Errno::EACCES) if wakeups.is_some() => break,
                    outcome => outcome?,
                };
                self.rings.connect(&counter, *lane, cpu)?;
                self.ids.insert(counter.id()?, index);
                if *lane == Lane::Tasks && prepared.attributes.enable_on_exec() == 0 {
                    counter.set_enabled(true)?;
                }
                self.open.push(Open {
                    counter,
                    template: index,
                    scope,
                });
            }
        }
        Ok(())
    }

    fn read_rings(&mut self, horizon: u64, mut accept: impl FnMut(Input<'_>)) {
        self.rings.drain(horizon, |drained| {
            let (lane, bytes) = match drained {
                Drained::Record(lane, bytes) => (lane, bytes),
                Drained::SwitchesOverflow { time } => {
                    if std::mem::replace(&mut self.gap, Gap::Open) == Gap::None {
                        accept(SwitchLoss::GapOpens.at(time));
                    }
                    return;
                }
            };
            let Some((id, &template)) =
                records::event_id(bytes).and_then(|id| Some((id, self.ids.get(&id)?)))
            else {
                return;
            };
            if let Some(input) = self.templates[template]
                .wakeups
                .and_then(|it| it.parse(bytes))
            {
                return accept(input);
            }
            let Some(mut input) = self.templates[template].layout.parse(bytes) else {
                return;
            };
            let is_fine = self.fine.contains_key(&id);
            if let Record::LostSamples(count) = input.record {
                self.reported_loss[lane as usize] += count;
                input.record = lane.loss(count);
            } else if let Some(first_reporters) = self.first_reporters.as_mut().filter(|_| !is_fine)
            {
                let reporter = match input.record {
                    Record::Fork { parent_tid, .. } => parent_tid,
                    _ => input.stamp.tid,
                };
                if *first_reporters
                    .entry((reporter, input.stamp.cpu, template))
                    .or_insert(id)
                    != id
                {
                    if let Record::Sample(sample) = &input.record {
                        self.counted_twice[usize::from(sample.event)] += sample.period;
                    }
                    return;
                }
                if input.record == Record::Exit {
                    first_reporters.retain(|&(tid, ..), _| tid != reporter);
                }
            }
            self.commands.follow(&input, &mut accept);
            if let Some(short_tasks) = &mut self.short_tasks
                && !short_tasks.keeps(&mut input, is_fine)
            {
                return;
            }
            self.trimmer.trim(&mut input);
            match &mut self.outsiders {
                Some(outsiders) => outsiders.pass(input, &mut accept),
                None => accept(input),
            }
        });
    }

    fn read_into_backlog(&mut self, horizon: u64) {
        let mut backlog = std::mem::take(&mut self.backlog);
        self.read_rings(horizon, |input| backlog.push(input));
        self.backlog = backlog;
    }

    /// Adds the threads that were waiting at `time` to the backlog, and then what has happened
    /// since. Asking thousands of them takes longer than the rings can wait.
    fn list_blocked(&mut self, time: u64) {
        let Some(watcher) = self.watcher.take() else {
            return;
        };
        let mut since = Batch::default();
        let blocked = meanwhile(
            || watcher.already_blocked(time),
            || self.read_rings(machine::monotonic_now(), |input| since.push(input)),
        );
        blocked
            .into_iter()
            .for_each(|input| self.backlog.push(input));
        since.drain(|input| self.backlog.push(input));
        self.watcher = Some(watcher);
    }

    /// The rings have room again. What the threads are doing is found out as on a resume.
    fn close_gap(&mut self) {
        let now = machine::monotonic_now();
        self.gap = Gap::Closing;
        self.read_into_backlog(now);
        if self.gap == Gap::Closing {
            self.gap = Gap::None;
            self.backlog.push(SwitchLoss::GapCloses.at(now));
            if self.is_on {
                self.list_blocked(now);
            }
        }
    }

    fn round(&mut self, horizon: u64, mut accept: Accept<'_>) {
        let mut watcher = self.watcher.take();
        let mut pass = |input: Input<'_>| match &mut watcher {
            Some(watcher) => watcher.pass(input, &mut accept),
            None => accept(input),
        };
        self.backlog.drain(&mut pass);
        self.read_rings(horizon, &mut pass);
        self.commands.end_round(horizon, &mut pass);
        watcher
            .iter_mut()
            .for_each(|watcher| watcher.end_round(horizon, &mut accept));
        self.watcher = watcher;
        if let Some(text) = self
            .hotplug
            .as_mut()
            .and_then(|hotplug| hotplug.check(horizon))
        {
            accept(Input::caveat(text));
        }
    }
}

impl Source for Perf {
    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.rings.descriptors().collect()
    }

    fn tick(&self) -> Option<Duration> {
        self.watcher
            .as_ref()
            .filter(|_| self.is_on)
            .map(Watcher::tick)
    }

    fn set_sampling(&mut self, enabled: bool) {
        let before = machine::monotonic_now();
        for open in self
            .open
            .iter()
            .filter(|open| self.templates[open.template].lane != Lane::Tasks)
            // A group starts when its leader does, which was opened first.
            .rev()
        {
            // This only fails for an event whose CPU has gone.
            let _ = open.counter.set_enabled(enabled);
        }
        let was_on = std::mem::replace(&mut self.is_on, enabled);
        if self.watcher.is_some() {
            // The events change one by one, and in between some CPUs' switches go unseen.
            let time = if enabled && !was_on {
                machine::monotonic_now()
            } else {
                before
            };
            // Unless an exec has turned them on already, the records so far are of the old state.
            if enabled != was_on {
                self.read_into_backlog(time);
            }
            self.backlog.push(Input {
                stamp: Stamp {
                    time,
                    ..Stamp::default()
                },
                record: Record::Sampling(enabled),
            });
            if enabled {
                self.list_blocked(time);
            }
        }
        if !self.fine.is_empty() {
            // Their records can only be read while they are open.
            self.read_into_backlog(machine::monotonic_now());
        }
        if let Some(change) = self.short_tasks.as_mut().map(ShortTasks::close) {
            self.change_fine_events(change);
        }
    }

    fn drain(&mut self, now: u64, accept: Accept<'_>) -> u64 {
        self.watcher.iter_mut().for_each(Watcher::begin_round);
        self.round(now, accept);
        if self.gap == Gap::Open {
            self.close_gap();
        }
        let short_tasks = self.short_tasks.as_mut().filter(|_| self.is_on);
        if let Some(change) = short_tasks.and_then(ShortTasks::judge) {
            self.change_fine_events(change);
        }
        now
    }

    fn finish(mut self: Box<Self>, accept: Accept<'_>) -> Vec<Count> {
        self.round(u64::MAX, accept);
        let readings = self.open.iter().filter_map(|open| {
            Some((
                &self.templates[open.template],
                open.scope,
                open.counter.read().ok()?,
            ))
        });
        let readings: Vec<_> = readings.collect();
        let count = |(index, event): (usize, &Event)| {
            let is_its = |template: &Template| {
                template.lane == Lane::Samples && usize::from(template.layout.event) == index
            };
            let cpus: usize = self
                .templates
                .iter()
                .filter(|part| is_its(part))
                .map(|part| part.prepared.cpus.len())
                .sum();
            let is_partial = cpus < self.templates[0].prepared.cpus.len()
                && self.templates[0].prepared.attributes.inherit() == 1;
            let its = readings
                .iter()
                .filter(|(template, ..)| is_its(template))
                .map(|&(_, scope, reading)| (scope, reading));
            let count = totals::add_up(its, event.precision.is_some() && !is_partial);
            Count {
                value: count.value.saturating_sub(self.counted_twice[index]),
                ..count
            }
        };
        let mut counts: Vec<_> = self
            .events
            .iter()
            .enumerate()
            .filter(|(_, event)| event.rate != Rate::Measured)
            .map(count)
            .collect();
        // The counters know of every sample that went missing. Those that no full ring explains
        // were never taken.
        let mut lost = self.reported_loss;
        for lane in [Lane::Tasks, Lane::Samples, Lane::Switches]
            .into_iter()
            .filter(|&lane| self.rings.may_hide_loss(lane))
        {
            let missing: u64 = readings
                .iter()
                .filter(|(template, ..)| template.lane == lane)
                .map(|(.., reading)| reading.lost)
                .sum();
            let untold = missing.saturating_sub(lost[lane as usize]);
            lost[lane as usize] += untold;
            accept(Input {
                stamp: Default::default(),
                record: lane.loss(untold),
            });
        }
        for count in &mut counts {
            let explained = count.skipped.min(lost[Lane::Samples as usize]);
            count.skipped -= explained;
            lost[Lane::Samples as usize] -= explained;
        }
        counts
    }
}
