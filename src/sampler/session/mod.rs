//! Opens the events on a target, and reads what they write.

mod attach;

use std::fs::{self, File};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use rustc_hash::FxHashMap;

use super::budget::{Demand, LARGEST_STACK, Plan};
use super::counters::{self, Abilities, Prepared};
use super::diagnosis::{self, Facts, Reach};
use super::event::EventSpec;
use super::markers::Markers;
use super::rings::{Lane, RingError, Rings};
use super::syscalls::{Counter, Scope};
use super::trim::Trimmer;
use super::watcher::Watcher;
use super::{choice, proc, totals};
use crate::machine;
use crate::profile::{Count, Event, Rate, StackMode, Unit};
use crate::records::{self, Batch, Input, Layout, Record, Stamp};
use crate::text::os_text;
use crate::units::{parse_list, show_size};

/// With frame pointers, enough stack to get out of a leaf function that keeps none.
const LEAF_STACK: u64 = 512;

pub enum Target {
    /// A child that has yet to exec.
    Launched(i32),
    Processes(Vec<i32>),
    /// With `Some`, only these CPUs.
    Machine(Option<Vec<u32>>),
    Cgroup(PathBuf),
}

#[derive(Default)]
pub struct Options {
    /// Empty for the default.
    pub events: Vec<EventSpec>,
    pub rate: Option<Rate>,
    pub interval: Option<Duration>,
    pub stacks: StackMode,
    pub ring_size: Option<u64>,
    /// Also record where threads wait.
    pub wall: bool,
    /// Whether a launched command is sampled from its first instruction.
    pub from_exec: bool,
}

/// One kind of event to open for each task: the tracker, or one core type's form of a sampled event.
struct Template {
    prepared: Prepared,
    lane: Lane,
    layout: Layout,
}

struct Open {
    counter: Counter,
    template: usize,
    scope: Scope,
}

pub struct Session {
    pub events: Vec<Event>,
    pub kernel_refused: bool,
    /// What had to be changed or left out, for the user to hear.
    pub notes: Vec<String>,
    rings: Rings,
    templates: Vec<Template>,
    open: Vec<Open>,
    /// The template of each open event, by the id in its records.
    ids: FxHashMap<u64, usize>,
    /// Only when a thread may have been both inherited and attached to: which id speaks for a thread, CPU and template.
    speakers: Option<FxHashMap<(i32, u32, usize), u64>>,
    /// What happened before the first drain.
    backlog: Batch,
    trimmer: Trimmer,
    /// The losses that the rings have reported, by lane.
    reported_loss: [u64; 3],
    watcher: Option<Watcher>,
    markers: Markers,
}

pub fn online_cpus() -> Result<Vec<u32>> {
    let list = fs::read_to_string("/sys/devices/system/cpu/online").ok().and_then(|list| parse_list(&list).ok());
    let from_stat = || {
        let stat = fs::read_to_string("/proc/stat").ok()?;
        Some(stat.lines().filter_map(|line| line.strip_prefix("cpu")?.split(' ').next()?.parse().ok()).collect())
    };
    let cpus = list.map(|list| list.0).or_else(from_stat).filter(|cpus: &Vec<_>| !cpus.is_empty());
    cpus.context("can't tell which CPUs are online\nhint: mount /proc and /sys")
}

/// Whether this user can sample an event here, found by trying.
pub fn is_supported(event: &EventSpec) -> Result<(), Errno> {
    let (cpus, probe) = (online_cpus().map_err(|_| Errno::ENODEV)?, counters::probe_in(Scope::Task(0)));
    Abilities::find(&probe, cpus[0])?.prepare(event, Rate::Period(1 << 20), StackMode::Dwarf, &cpus, &probe).map(drop)
}

impl Session {
    pub fn open(target: &Target, options: &Options) -> Result<Self> {
        if let Ok((_, highest)) = getrlimit(Resource::RLIMIT_NOFILE) {
            let _ = setrlimit(Resource::RLIMIT_NOFILE, highest, highest);
        }
        let online = online_cpus()?;
        let sampled = match target {
            Target::Machine(Some(chosen)) => match chosen.iter().find(|cpu| !online.contains(cpu)) {
                Some(cpu) => {
                    bail!("CPU {cpu} is not online\nhint: /sys/devices/system/cpu/online lists those that are")
                }
                None => chosen.clone(),
            },
            _ => online.clone(),
        };
        let (reach, probe_scope) = match target {
            Target::Launched(_) | Target::Processes(_) => (Reach::OwnProcesses, Scope::Task(0)),
            Target::Machine(_) | Target::Cgroup(_) => (Reach::Machine, Scope::Everyone),
        };
        let refused = |errno| anyhow!(diagnosis::explain(errno, reach, &Facts::gather()));
        let probe = counters::probe_in(probe_scope);
        let abilities = Abilities::find(&probe, online[0]).map_err(refused)?;
        let mut notes = Vec::new();
        let chosen = choice::choose_events(options, abilities, &sampled, &probe, &mut notes)?;

        let mut events: Vec<_> = chosen.iter().map(|(event, _)| event.clone()).collect();
        let demand = Demand {
            page: machine::page_size() as u64,
            cpus: online.len() as u64,
            lockable: Facts::gather().lockable(online.len() as u64),
            samples_a_second: events.iter().map(choice::expected_rate).sum(),
            stack: match options.stacks {
                StackMode::Dwarf => LARGEST_STACK,
                StackMode::FramePointers => LEAF_STACK,
                StackMode::None => 0,
            },
            ring: options.ring_size,
            has_switches: options.wall,
        };
        let (rings, plan) = map_rings(&demand, &online, &sampled, &mut notes).map_err(|error| match error {
            RingError::Open(errno) => refused(errno),
            RingError::Map(error) => anyhow!(
                "can't map even the smallest rings: {error}\nhint: this user's lockable memory is used up; end other \
                 profilers, or raise `ulimit -l` or kernel.perf_event_mlock_kb"
            ),
        })?;

        let tracker = Prepared { attributes: abilities.tracker(), cpus: online.clone() };
        let mut templates = vec![Template {
            layout: counters::layout(&tracker.attributes, 0, None),
            prepared: tracker,
            lane: Lane::Tasks,
        }];
        for (index, (event, parts)) in chosen.into_iter().enumerate() {
            for mut prepared in parts {
                prepared.attributes.sample_stack_user = plan.stack as u32;
                let layout = counters::layout(&prepared.attributes, index as u16, Some(event.rate));
                templates.push(Template { prepared, lane: Lane::Samples, layout });
            }
        }
        let watcher = match target {
            Target::Launched(pid) if options.wall => Some(Watcher::new(vec![*pid])),
            Target::Processes(pids) if options.wall => Some(Watcher::new(pids.clone())),
            _ => None,
        };
        if watcher.is_some() {
            let prepared = Prepared { attributes: abilities.switches(), cpus: online };
            templates.push(Template {
                layout: counters::layout(&prepared.attributes, 0, None),
                prepared,
                lane: Lane::Switches,
            });
            events.extend([Event::WAIT, Event::WALL].map(Event::measured));
        }
        let is_launched = matches!(target, Target::Launched(_));
        for Template { prepared, lane, .. } in &mut templates {
            prepared.attributes.set_inherit((reach == Reach::OwnProcesses).into());
            prepared.attributes.set_enable_on_exec((is_launched && (options.from_exec || *lane == Lane::Tasks)).into());
        }
        let (open, ids, speakers, trimmer, backlog, reported_loss) = Default::default();
        let kernel_refused = !abilities.kernel
            && (options.events.is_empty() || options.events.iter().any(|event| event.modes.is_none()));
        let mut session = Self {
            events,
            kernel_refused,
            notes,
            rings,
            templates,
            open,
            ids,
            speakers,
            trimmer,
            backlog,
            reported_loss,
            watcher,
            markers: Default::default(),
        };
        match target {
            Target::Launched(pid) => session.open_on(Scope::Task(*pid), Scope::Task(*pid)).map_err(refused)?,
            Target::Processes(pids) => session.attach(pids)?,
            Target::Machine(_) => session.open_on(Scope::Everyone, Scope::Everyone).map_err(refused)?,
            Target::Cgroup(path) => {
                let hint = "hint: name a folder of the cgroup2 mount, as in /sys/fs/cgroup/system.slice";
                let folder = File::open(path)
                    .map_err(|error| anyhow!("can't open the cgroup {}: {error}\n{hint}", os_text(path)))?;
                // A process can map its code before it joins the group, so every process is tracked.
                session.open_on(Scope::Everyone, Scope::Cgroup(folder.as_raw_fd())).map_err(|errno| match errno {
                    Errno::EBADF | Errno::ENOENT | Errno::EINVAL => {
                        anyhow!("{} is not a cgroup that can be sampled\n{hint}", os_text(path))
                    }
                    other => refused(other),
                })?;
            }
        }
        if reach == Reach::Machine {
            session.markers.sees_strangers = true;
            session.describe(&proc::all_processes());
        }
        Ok(session)
    }

    fn open_on(&mut self, tracked: Scope, sampled: Scope) -> Result<(), Errno> {
        // The tracker comes last, so that a child whose fork it reports has inherited everything else.
        for (index, Template { prepared, lane, .. }) in self.templates.iter().enumerate().rev() {
            let scope = if *lane == Lane::Tasks { tracked } else { sampled };
            for &cpu in &prepared.cpus {
                let counter = Counter::open(prepared.attributes, scope, cpu)?;
                self.rings.connect(&counter, *lane, cpu)?;
                self.ids.insert(counter.id()?, index);
                if *lane == Lane::Tasks && prepared.attributes.enable_on_exec() == 0 {
                    counter.set_enabled(true)?;
                }
                self.open.push(Open { counter, template: index, scope });
            }
        }
        Ok(())
    }

    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.descriptors()
    }

    /// How soon the rings of marked programs want draining.
    pub fn marker_tick(&self) -> Option<Duration> {
        self.markers.tick()
    }

    /// The time between two samples of the first event, unless those strike wherever a thread runs.
    pub fn sample_reach(&self) -> Option<u64> {
        let (event, attributes) = (self.events.first()?, &self.templates.get(1)?.prepared.attributes);
        let is_clock = event.unit == Unit::Nanoseconds;
        let is_everywhere =
            (is_clock || event.name == "cycles") && attributes.exclude_kernel() + attributes.exclude_user() == 0;
        // Only a clock keeps its rate exactly.
        (!is_everywhere).then(|| 1_000_000_000 / choice::expected_rate(event) * if is_clock { 1 } else { 2 })
    }

    pub fn watches_waits(&self) -> bool {
        self.watcher.is_some()
    }

    /// What this tells of the threads' states comes with the next drain.
    pub fn set_sampling(&mut self, enabled: bool) {
        let before = machine::monotonic_now();
        for open in self.open.iter().filter(|open| self.templates[open.template].lane != Lane::Tasks) {
            // This only fails for an event whose CPU has gone.
            let _ = open.counter.set_enabled(enabled);
        }
        self.markers.set_on(enabled);
        let Some(watcher) = &self.watcher else { return };
        let change = |time| Input { stamp: Stamp { time, ..Stamp::default() }, record: Record::Sampling(enabled) };
        let mut backlog = std::mem::take(&mut self.backlog);
        if enabled {
            [change(before)].into_iter().chain(watcher.already_blocked(before)).for_each(|input| backlog.push(input));
        } else {
            self.read_rings(u64::MAX, |input| backlog.push(input));
            backlog.push(change(machine::monotonic_now()));
        }
        self.backlog = backlog;
    }

    /// Passes on what has happened since the last call, in time order.
    pub fn drain(&mut self, accept: impl FnMut(Input<'_>)) {
        self.round(false, accept);
    }

    fn round(&mut self, is_last: bool, mut accept: impl FnMut(Input<'_>)) {
        let (mut watcher, mut markers) = (self.watcher.take(), std::mem::take(&mut self.markers));
        let horizon = markers.begin_round();
        let mut merge = |input: Input<'_>| markers.pass(input, &mut accept);
        let mut pass = |input: Input<'_>| match &mut watcher {
            Some(watcher) => watcher.pass(input, &mut merge),
            None => merge(input),
        };
        self.backlog.drain(&mut pass);
        self.read_rings(if is_last { u64::MAX } else { horizon }, pass);
        watcher.iter_mut().for_each(|watcher| watcher.end_round(&mut accept));
        markers.end_round(accept);
        (self.watcher, self.markers) = (watcher, markers);
    }

    /// Stops sampling, passes on all that is left, and gives each event's exact total.
    pub fn finish(mut self, mut accept: impl FnMut(Input<'_>)) -> Vec<Count> {
        self.set_sampling(false);
        self.round(true, &mut accept);
        let readings = self
            .open
            .iter()
            .filter_map(|open| Some((&self.templates[open.template], open.scope, open.counter.read().ok()?)));
        let readings: Vec<_> = readings.collect();
        let count = |(index, event): (usize, &Event)| {
            let is_its =
                |template: &Template| template.lane == Lane::Samples && usize::from(template.layout.event) == index;
            let cpus: usize =
                self.templates.iter().filter(|part| is_its(part)).map(|part| part.prepared.cpus.len()).sum();
            let is_partial =
                cpus < self.templates[0].prepared.cpus.len() && self.templates[0].prepared.attributes.inherit() == 1;
            let its =
                readings.iter().filter(|(template, ..)| is_its(template)).map(|&(_, scope, reading)| (scope, reading));
            totals::add_up(its, event.precision.is_some() && !is_partial)
        };
        let mut counts: Vec<_> =
            self.events.iter().enumerate().filter(|(_, event)| event.rate != Rate::Measured).map(count).collect();
        // The counters know of every sample that went missing. Those that no full ring explains were never taken.
        let mut lost = self.reported_loss;
        for lane in
            [Lane::Tasks, Lane::Samples, Lane::Switches].into_iter().filter(|&lane| self.rings.may_hide_loss(lane))
        {
            let missing: u64 =
                readings.iter().filter(|(template, ..)| template.lane == lane).map(|(.., reading)| reading.lost).sum();
            let untold = missing.saturating_sub(lost[lane as usize]);
            lost[lane as usize] += untold;
            accept(Input { stamp: Default::default(), record: lane.loss(untold) });
        }
        for count in &mut counts {
            let explained = count.skipped.min(lost[Lane::Samples as usize]);
            count.skipped -= explained;
            lost[Lane::Samples as usize] -= explained;
        }
        counts
    }

    fn read_rings(&mut self, horizon: u64, mut accept: impl FnMut(Input<'_>)) {
        self.rings.drain(horizon, |lane, bytes| {
            let Some((id, &template)) = records::event_id(bytes).and_then(|id| Some((id, self.ids.get(&id)?))) else {
                return;
            };
            let Some(mut input) = self.templates[template].layout.parse(bytes) else { return };
            if let Record::LostSamples(count) = input.record {
                self.reported_loss[lane as usize] += count;
                input.record = lane.loss(count);
            } else if let Some(speakers) = &mut self.speakers {
                let speaker = match input.record {
                    Record::Fork { parent_tid, .. } => parent_tid,
                    _ => input.stamp.tid,
                };
                if *speakers.entry((speaker, input.stamp.cpu, template)).or_insert(id) != id {
                    return;
                }
                if input.record == Record::Exit {
                    speakers.retain(|&(tid, ..), _| tid != speaker);
                }
            }
            self.trimmer.trim(&mut input);
            accept(input);
        });
    }
}

fn map_rings(
    demand: &Demand,
    cpus: &[u32],
    sampled: &[u32],
    notes: &mut Vec<String>,
) -> Result<(Rings, Plan), RingError> {
    let first = demand.plan();
    let mut plan = first;
    let rings = loop {
        match Rings::map(counters::dummy(), cpus, sampled, plan) {
            Ok(rings) => break rings,
            Err(error @ RingError::Map(_)) => plan = demand.halved(plan).ok_or(error)?,
            Err(error) => return Err(error),
        }
    };
    let remedy = if demand.ring.is_some() && plan == first { "a larger --ring-size" } else { "a higher `ulimit -l`" };
    if plan.stack < demand.stack {
        let (ring, stack) = (show_size(plan.sample_ring), show_size(plan.stack));
        notes.push(format!("with rings of {ring}, only {stack} of each stack is copied; {remedy} allows more"));
    } else if plan != first {
        notes.push(format!(
            "lockable memory only allows rings of {}; {remedy} allows more",
            show_size(plan.sample_ring)
        ));
    }
    Ok((rings, plan))
}
