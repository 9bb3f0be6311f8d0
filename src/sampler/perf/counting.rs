//! Events that only count: no samples, and no rings.

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Result, anyhow, bail};
use nix::errno::Errno;
use rustc_hash::FxHashMap;

use super::choice::Unusable;
use super::counters::{self, Abilities, Prepared};
use super::totals;
use crate::profile::{Count, Rate, StackMode};
use crate::sampler::event::EventSpec;
use crate::sampler::options::{Options, Target};
use crate::sampler::refusal::{self, Facts, Reach};
use crate::sampler::syscalls::{Counter, Scope};
use crate::sampler::{cpus, proc};

/// How often to start over, if threads appear while their process is being attached to.
const MOST_ATTEMPTS: usize = 5;

/// One event's counters.
pub struct Counters {
    /// One for each type of core that has it.
    parts: Vec<Prepared>,
    group: Option<usize>,
    can_be_multiplexed: bool,
    open: Vec<(Scope, Counter)>,
}

impl Counters {
    pub fn read(&self) -> Count {
        let readings = self.open.iter();
        totals::add_up(
            readings.filter_map(|(scope, counter)| Some((*scope, counter.read().ok()?))),
            self.can_be_multiplexed,
        )
    }

    /// The members of a group come before its leader.
    pub fn enable(&self) {
        // This only fails for a CPU that has gone.
        (self.open.iter()).for_each(|(_, counter)| _ = counter.set_enabled(true));
    }
}

pub struct Opener<'a> {
    abilities: Abilities,
    target: &'a Target,
    cpus: Vec<u32>,
}

fn own_scope(target: &Target) -> Scope {
    if target.follows_tasks() {
        Scope::Task(0)
    } else {
        Scope::Everyone
    }
}

impl<'a> Opener<'a> {
    /// The inner error is the refusal of even the plainest event.
    pub fn new(target: &'a Target) -> Result<Result<Self, Errno>> {
        let cpus = cpus::of_target(target, &cpus::online()?)?;
        let abilities = Abilities::find(&counters::probe_in(own_scope(target)), cpus[0]);
        Ok(abilities.map(|abilities| Self {
            abilities,
            target,
            cpus,
        }))
    }

    pub fn counts_kernel(&self) -> bool {
        self.abilities.kernel
    }

    pub fn prepare(&self, event: &EventSpec, options: &Options) -> Result<Counters, Unusable> {
        let readers = event.encodings[0].readers.as_ref();
        if readers.is_some() && !matches!(self.target, Target::Machine(_)) {
            return Err(Unusable::Shared);
        }
        let probe = counters::probe_in(own_scope(self.target));
        // Closing a tracepoint takes the kernel tens of milliseconds.
        let probe = |attributes, cpu| match event.is_tracepoint() {
            true if self.abilities.kernel => Ok(()),
            _ => probe(attributes, cpu),
        };
        let cpus = readers.unwrap_or(&self.cpus);
        let mut parts = (self.abilities)
            .prepare(event, Rate::Measured, StackMode::None, cpus, &probe)
            .map_err(Unusable::Refused)?;
        if event.is_in_kernel() && parts[0].attributes.exclude_kernel() == 1 {
            return Err(Unusable::InKernel);
        }
        let is_inherited = self.target.follows_tasks() && options.threads.is_empty();
        for Prepared { attributes, .. } in &mut parts {
            attributes.set_inherit(is_inherited.into());
            attributes.set_enable_on_exec(matches!(self.target, Target::Launched(_)).into());
        }
        let covered: usize = parts.iter().map(|part| part.cpus.len()).sum();
        Ok(Counters {
            // One that some cores lack rightly rests while its task is on those.
            can_be_multiplexed: event.is_hardware()
                && (covered == cpus.len() || !self.target.follows_tasks()),
            parts,
            group: event.group,
            open: Vec::new(),
        })
    }

    /// The CPUs that lack an event.
    pub fn lacking(&self, counters: &Counters) -> Vec<u32> {
        let has = |cpu: &u32| counters.parts.iter().any(|part| part.cpus.contains(cpu));
        self.cpus.iter().copied().filter(|cpu| !has(cpu)).collect()
    }

    /// They start at a launched command's exec, and otherwise when they are enabled.
    pub fn open(&self, events: &mut [&mut Counters], options: &Options) -> Result<()> {
        let explain = |errno, reach| anyhow!(refusal::explain(errno, reach, &Facts::gather()));
        match self.target {
            &Target::Launched(pid) => open_on(Scope::Task(pid), events)
                .map_err(|errno| explain(errno, Reach::OwnProcesses)),
            Target::Processes(pids) => attach(pids, events, options),
            Target::Machine(_) => {
                open_on(Scope::Everyone, events).map_err(|errno| explain(errno, Reach::Machine))
            }
            Target::Cgroup(path) => {
                let folder = File::open(path).map_err(|error| refusal::of_cgroup(path, error))?;
                open_on(Scope::Cgroup(folder.as_raw_fd()), events).map_err(|errno| match errno {
                    Errno::EBADF | Errno::ENOENT | Errno::EINVAL => {
                        refusal::of_cgroup(path, "it is no cgroup")
                    }
                    other => explain(other, Reach::Machine),
                })
            }
        }
    }
}

/// Nothing says whether a thread that appears meanwhile has inherited counters, so opening more on
/// it could count it twice.
fn attach(roots: &[i32], events: &mut [&mut Counters], options: &Options) -> Result<()> {
    let threads = || {
        let of = |pid| proc::threads_of(pid).into_iter().map(move |tid| (pid, tid));
        let all = proc::family(roots).into_iter().flat_map(of);
        Vec::from_iter(all.filter(|&(_, tid)| options.samples_thread(tid)))
    };
    let mut listed = threads();
    for _ in 0..MOST_ATTEMPTS {
        events.iter_mut().for_each(|event| event.open.clear());
        for &(pid, tid) in &listed {
            match open_on(Scope::Task(tid), events) {
                Ok(()) | Err(Errno::ESRCH) => {}
                Err(Errno::EACCES | Errno::EPERM) if !roots.contains(&pid) => {}
                Err(errno) => bail!(refusal::explain(
                    errno,
                    Reach::Process(pid),
                    &Facts::gather()
                )),
            }
        }
        let before: rustc_hash::FxHashSet<_> = std::mem::replace(&mut listed, threads())
            .into_iter()
            .collect();
        if listed.iter().all(|thread| before.contains(thread)) {
            break;
        }
    }
    Ok(())
}

fn open_on(scope: Scope, events: &mut [&mut Counters]) -> Result<(), Errno> {
    // By group and the first CPU that it is for: the event, and the position among its counters.
    let mut leaders = FxHashMap::default();
    for index in 0..events.len() {
        for Prepared { attributes, cpus } in events[index].parts.clone() {
            let follows = matches!(scope, Scope::Task(_));
            for &cpu in if follows { &cpus[..1] } else { &cpus } {
                let own = (index, events[index].open.len());
                let leader = (events[index].group)
                    .map(|group| *leaders.entry((group, cpu)).or_insert(own))
                    .filter(|&leader| leader != own)
                    .map(|(event, at)| &events[event].open[at].1);
                let counter =
                    Counter::open_in(leader, attributes, scope, (!follows).then_some(cpu))?;
                events[index].open.push((scope, counter));
            }
        }
    }
    Ok(())
}
