//! The few things that stand out in a profile, each with the command that digs deeper.

mod overheads;

use rustc_hash::FxHashMap;

use super::commands::Commands;
use super::report::Finding;
use super::{activity, process_tree, waits};
use crate::profile::{Cause, Event, ThreadId};
use crate::query::{Manner, Selection};
use crate::shorten::cut;
use crate::units::{counted, percent, show_nanoseconds};

/// With fewer, a share is too uncertain to be called a finding.
const LEAST_SAMPLES: u64 = 100;
/// In percent of the CPU time.
const ONE_THREAD: f64 = 80.0;
/// So many processes that start and end make a build.
const LEAST_OF_A_BUILD: usize = 8;

pub struct Findings {
    pub list: Vec<Finding>,
    /// The waits should be shown first.
    pub leads_with_waits: bool,
}

fn add<K: std::hash::Hash + Eq>(sums: &mut FxHashMap<K, u64>, key: K, weight: u64) {
    let sum = sums.entry(key).or_default();
    *sum = sum.saturating_add(weight);
}

/// The heaviest first.
fn ranked<K: Copy + Ord>(sums: &FxHashMap<K, u64>) -> Vec<(K, u64)> {
    let mut ranked = Vec::from_iter(sums.iter().map(|(&key, &weight)| (key, weight)));
    ranked.sort_by_key(|&(key, weight)| (std::cmp::Reverse(weight), key));
    ranked
}

struct Finder<'a> {
    selection: &'a Selection<'a>,
    input_flags: &'a str,
}

impl Finder<'_> {
    fn report(&self, flags: &str) -> String {
        format!(
            "sampler report{} {flags}{}",
            self.input_flags,
            self.selection.filters.as_flags()
        )
    }

    fn record(&self, flags: &str) -> String {
        let run = &self.selection.profile.recordings[0].run;
        let command =
            Some(run.target.to_string()).filter(|command| (1..=60).contains(&command.len()));
        let target = match run.attach_flags() {
            Some(flags) if run.follows_tasks && flags.len() <= 40 => flags,
            Some(_) => "--pid PID".to_owned(),
            None => format!("-- {}", command.as_deref().unwrap_or("COMMAND")),
        };
        format!("sampler record {flags} {target}")
    }

    /// By thread, of one event.
    fn weights(&self, event: u16) -> FxHashMap<ThreadId, u64> {
        let mut weights = FxHashMap::default();
        let entries = self.selection.stacks.entries().iter();
        entries
            .filter(|(key, _)| key.event == event)
            .for_each(|(key, cost)| add(&mut weights, key.thread, cost.weight));
        weights
    }

    /// For most of the time nothing ran, or the threads queued for locks for longer than they ran.
    fn measured_waiting(&self) -> Option<Finding> {
        let selection = self.selection;
        let (wall, wait) = (
            Event::find_measured(&selection.profile.events, Event::WALL)?,
            selection.wait_event()?,
        );
        let [all, waiting] = [wall, wait].map(|event| selection.totals[usize::from(event)].weight);
        let (running, elapsed) = (
            all.saturating_sub(waiting),
            self.weights(wall).into_values().max()?,
        );
        let rows = waits::main_rows(selection);
        let sum = |is_counted: &dyn Fn(&waits::Row<'_>) -> bool| {
            let counted = rows.iter().filter(|row| is_counted(row));
            counted.fold(0, |sum: u64, row| sum.saturating_add(row.cost.weight))
        };
        let is_contended =
            |row: &waits::Row<'_>| row.manner == Manner::Mutex || row.is_for_a_lock(selection);
        let throttled = sum(&|row| {
            row.object
                .is_some_and(|it| it.bytes() == Cause::QUOTA.as_bytes())
        });
        let top = match () {
            () if sum(&is_contended) > running => rows.iter().find(|row| is_contended(row))?,
            () if running < elapsed / 2 || throttled > elapsed / 4 => rows.first()?,
            () => return None,
        };
        let time = show_nanoseconds(top.cost.weight);
        let summed = if top.cost.weight > elapsed {
            ", summed over threads"
        } else {
            ""
        };
        let text = match (top.place(selection), top.object) {
            (None, None) => format!(
                "Mostly waiting for a CPU: it was ready to run for {time}{summed}, but had none."
            ),
            (None, Some(_)) => format!("Held back by its cgroup's CPU quota for {time}{summed}."),
            (Some(place), object) => {
                let object = object.map_or(String::new(), |object| {
                    format!(" {}", cut(&object.to_string(), 40))
                });
                let what = if top.is_for_a_lock(selection) {
                    String::new()
                } else {
                    format!(" ({}{object})", top.kind.name())
                };
                format!(
                    "Mostly waiting: {time} in {}{what}{summed}.",
                    cut(&place, 100)
                )
            }
        };
        let view = if matches!(top.manner, Manner::Mutex | Manner::Barrier | Manner::Join) {
            "blame"
        } else {
            "waits"
        };
        Some(Finding {
            text,
            next: self.report(&format!("--view {view}")),
        })
    }

    fn unmeasured_waiting(&self) -> Option<Finding> {
        let share = activity::hardly_ran(self.selection.profile)?;
        (self.selection.wait_event().is_none() && self.selection.filters.keeps_all_work()).then(
            || Finding {
                text: format!(
                    "Mostly waiting: {:.0}% of the run was off a CPU, which samples don't see.",
                    (100.0 - share).floor()
                ),
                next: self.record("--wall"),
            },
        )
    }

    /// Only of a process that has other threads to do the work.
    fn one_thread(&self) -> Option<Finding> {
        let (profile, whole) = (self.selection.profile, self.selection.total().weight);
        let threads = ranked(&self.weights(self.selection.event));
        let &(top, weight) = threads.first()?;
        let thread = &profile.threads[top.index()];
        let is_helper = |&&(other, weight): &&(ThreadId, u64)| {
            profile.threads[other.index()].process == thread.process
                && percent(weight, whole) >= 1.0
        };
        // One of two is often a main thread that only joins the other.
        let count = profile
            .life_of(thread.process)
            .map_or(0, |life| u64::from(life.threads));
        let working = threads.iter().filter(is_helper).count() as u64;
        let is_asked_for = !self.selection.filters.keeps_all_work();
        (percent(weight, whole) >= ONE_THREAD && (count > 2 || working > 1) && !is_asked_for).then(
            || Finding {
                text: format!(
                    "Mostly on one thread: {} (tid {}) has {:.0}% of the CPU time, of {}.",
                    thread.name,
                    thread.tid,
                    percent(weight, whole).floor(),
                    counted(count.max(working), "thread")
                ),
                next: self.report(&match self.selection.wait_event() {
                    Some(_) => "--view parallelism".to_owned(),
                    None => format!("--view tree --tid {}", thread.tid),
                }),
            },
        )
    }

    fn build(&self) -> Option<Finding> {
        let profile = self.selection.profile;
        let is_whole = |life: &&crate::profile::Life| life.start > 0 && life.end.is_some();
        if profile.lives.iter().filter(is_whole).count() < LEAST_OF_A_BUILD
            || profile.runs().len() > 1
            || !self.selection.filters.keeps_all_work()
        {
            return None;
        }
        let nodes = process_tree::nodes(self.selection);
        let longest = nodes.iter().max_by_key(|node| node.held_up)?;
        // In a server the root itself lasts longest, and waits on nothing.
        let time = longest.held_up.filter(|_| {
            !std::ptr::eq(longest, &nodes[0]) && profile.recordings[0].run.follows_tasks
        })?;
        let text = format!(
            "{} ran. The longest step of the chain that it waited on took {}: {}",
            counted(nodes.len() as u64, "process"),
            show_nanoseconds(time),
            Commands::of(profile).brief(longest.life)
        );
        Some(Finding {
            text,
            next: self.report("--view process-tree"),
        })
    }
}

impl Findings {
    /// `selection` keeps threads apart.
    pub fn of(selection: &Selection<'_>, input_flags: &str) -> Self {
        let finder = Finder {
            selection,
            input_flags,
        };
        let mut list = Vec::from_iter(finder.measured_waiting());
        let leads_with_waits = !list.is_empty();
        list.extend(finder.unmeasured_waiting());
        list.extend(finder.build());
        if activity::is_cpu_time(selection) {
            if selection.total().whole_samples() >= LEAST_SAMPLES {
                list.extend(finder.spinning());
                list.extend(finder.overheads());
                list.extend(finder.one_thread());
            }
            list.extend(finder.unsampled_kernel());
        }
        list.truncate(3);
        Self {
            list,
            leads_with_waits,
        }
    }
}
