//! The few things that stand out in a profile, each with the command that digs deeper.

use rustc_hash::FxHashMap;

use super::commands::Commands;
use super::report::Finding;
use super::{activity, process_tree, waits};
use crate::profile::{Cause, Engine, Event, Function, FunctionId, ModuleKind, Profile, ThreadId};
use crate::query::{Manner, Manners, Selection, is_runtime};
use crate::shorten::{cut, shorten};
use crate::text::quoted;
use crate::units::{counted, percent, show_magnitude, show_nanoseconds};

/// With fewer, a share is too uncertain to be called a finding.
const LEAST_SAMPLES: u64 = 100;
/// In percent of the CPU time.
const LEAST_OVERHEAD: f64 = 25.0;
/// The same for one that has the top hotspot, which then needs explaining.
const LEAST_AT_THE_TOP: f64 = 5.0;
const LEAST_SPINNING: f64 = 15.0;
const ONE_THREAD: f64 = 80.0;
/// Where the kernel isn't sampled, faults or switches are worth naming if it has one for every so
/// many nanoseconds of its time. That is two or three times what one costs on a virtual machine.
const TIME_OF_A_FAULT: u64 = 10_000;
const TIME_OF_A_SWITCH: u64 = 25_000;
/// So many processes that start and end make a build.
const LEAST_OF_A_BUILD: usize = 8;
/// An overhead is looked for among this many frames from the leaf.
const REACH: usize = 40;

pub struct Findings {
    pub list: Vec<Finding>,
    /// The waits should be shown first.
    pub leads_with_waits: bool,
}

/// What a program pays for without meaning to.
#[derive(Clone, Copy, PartialEq)]
enum Overhead {
    Faults,
    Scheduler,
    Allocator,
}

impl Overhead {
    /// A fault inside the allocator is a fault.
    const ALL: [Self; 3] = [Self::Faults, Self::Scheduler, Self::Allocator];

    fn of(profile: &Profile, function: &Function) -> Option<Self> {
        const FAULTS: &str =
            "asm_exc_page_fault exc_page_fault page_fault do_page_fault do_mem_abort";
        const SCHEDULER: &str = "schedule __schedule finish_task_switch do_sched_yield try_to_wake_up \
                                 wake_up_q __wake_up __wake_up_sync_key __wake_up_common_lock";
        const ALLOCATOR: &str = "malloc calloc realloc free cfree memalign posix_memalign aligned_alloc \
                                 _int_malloc _int_free __rust_alloc __rust_dealloc __rust_realloc runtime.mallocgc";
        const PREFIXES: [&str; 8] = [
            "operator new",
            "operator delete",
            "__libc_malloc",
            "__libc_free",
            "je_",
            "_rjem_",
            "mi_malloc",
            "tcmalloc::",
        ];
        let (name, module) = (
            function.name.decoded(),
            &profile.modules[function.module.index()],
        );
        let is_in = |names: &str| names.split_whitespace().any(|known| known == name);
        let is_allocators = || {
            ["libjemalloc", "libtcmalloc", "libmimalloc"]
                .iter()
                .any(|it| module.name().decoded().starts_with(it))
        };
        match module.kind {
            ModuleKind::Kernel if is_in(FAULTS) => Some(Self::Faults),
            ModuleKind::Kernel => is_in(SCHEDULER).then_some(Self::Scheduler),
            _ => (is_in(ALLOCATOR)
                || PREFIXES.iter().any(|it| name.starts_with(it))
                || is_allocators())
            .then_some(Self::Allocator),
        }
    }
}

/// The weight of one overhead.
#[derive(Default)]
struct Paid {
    weight: u64,
    /// By the outermost function of its own, and by the program's function that called that.
    entries: FxHashMap<FunctionId, u64>,
    callers: FxHashMap<FunctionId, u64>,
    leaves: FxHashMap<FunctionId, u64>,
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

/// `Mostly` is only said of more than half.
fn much(share: f64) -> &'static str {
    if share > 50.0 { "Mostly" } else { "Largely" }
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

    fn name(&self, function: FunctionId) -> String {
        shorten(&self.selection.name(function).to_string(), 60)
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

    /// In the order of [`Overhead::ALL`], and the weight of the top hotspot.
    fn paid(&self) -> ([Paid; 3], u64) {
        let (profile, stacks) = (self.selection.profile, &self.selection.stacks);
        let overheads: Vec<_> = profile
            .functions
            .iter()
            .map(|it| Overhead::of(profile, it))
            .collect();
        let (mut paid, mut leaves) = (<[Paid; 3]>::default(), FxHashMap::default());
        let (mut functions, mut is_own) = (Vec::new(), FxHashMap::default());
        for &(key, cost) in stacks
            .entries()
            .iter()
            .filter(|(key, _)| key.event == self.selection.event)
        {
            let frames = profile.frames_of(key.stack, stacks.recover).take(REACH);
            functions.clear();
            functions.extend(
                frames
                    .flat_map(|frame| profile.locations(frame))
                    .map(|it| it.function),
            );
            let Some(&leaf) = functions
                .first()
                .filter(|_| profile.process_of(key.thread).pid != 0)
            else {
                continue;
            };
            // What has no samples is no hotspot.
            add(
                &mut leaves,
                leaf,
                if cost.samples > 0 { cost.weight } else { 0 },
            );
            let outermost = |overhead| {
                functions
                    .iter()
                    .rposition(|id| overheads[id.index()] == Some(overhead))
            };
            let Some((overhead, at)) = Overhead::ALL
                .into_iter()
                .find_map(|it| Some((it, outermost(it)?)))
            else {
                continue;
            };
            let paid = &mut paid[overhead as usize];
            paid.weight = paid.weight.saturating_add(cost.weight);
            add(&mut paid.entries, functions[at], cost.weight);
            add(&mut paid.leaves, leaf, cost.weight);
            let mut callers = functions[at + 1..].iter().copied();
            if let Some(caller) =
                callers.find(|&id| *is_own.entry(id).or_insert_with(|| !is_runtime(profile, id)))
            {
                add(&mut paid.callers, caller, cost.weight);
            }
        }
        (paid, leaves.into_values().max().unwrap_or(0))
    }

    fn overheads(&self) -> Vec<Finding> {
        let ((paid, hottest), whole) = (self.paid(), self.selection.total().weight);
        let describe = |(overhead, paid): (Overhead, &Paid)| {
            let (share, &(leaf, own)) =
                (percent(paid.weight, whole), ranked(&paid.leaves).first()?);
            let is_at_the_top = overhead == Overhead::Scheduler && own >= hottest / 10 * 9;
            if share
                < if is_at_the_top {
                    LEAST_AT_THE_TOP
                } else {
                    LEAST_OVERHEAD
                }
            {
                return None;
            }
            let caller = ranked(&paid.callers)
                .into_iter()
                .next()
                .filter(|&(_, weight)| weight > paid.weight / 2);
            let caller = caller.map_or(String::new(), |(id, _)| {
                format!(", most of it for {}", self.name(id))
            });
            let entries = ranked(&paid.entries)
                .into_iter()
                .take(3)
                .filter(|&(_, weight)| weight >= paid.weight / 20);
            let focus = |(id, _)| {
                format!(
                    " --focus {}",
                    quoted(&self.selection.bare_name(id).to_string().into())
                )
            };
            let callers = self.report(&format!(
                "--view hotspot --mine{}",
                entries.map(focus).collect::<String>()
            ));
            let (place, explanation, next) = match overhead {
                Overhead::Allocator => ("the allocator", caller, callers),
                Overhead::Faults => ("page faults", caller, callers),
                Overhead::Scheduler => (
                    "the scheduler",
                    format!(
                        " goes to switching threads and waking them, as in {}: they block often",
                        self.name(leaf)
                    ),
                    self.about_waits(),
                ),
            };
            let text = match share < LEAST_OVERHEAD {
                true => format!(
                    "The top function is the scheduler's: {share:.0}% of the CPU time{explanation}."
                ),
                false => format!(
                    "{} in {place}: {share:.0}% of the CPU time{explanation}.",
                    much(share)
                ),
            };
            Some(Finding { text, next })
        };
        std::iter::zip(Overhead::ALL, &paid)
            .filter_map(describe)
            .collect()
    }

    fn spinning(&self) -> Option<Finding> {
        let selection = self.selection;
        let manners = Manners::new(selection.profile);
        let entries = selection
            .stacks
            .entries()
            .iter()
            .filter(|(key, _)| key.event == selection.event && manners.is_spinning(key.stack));
        let share = percent(
            entries.fold(0, |sum: u64, (_, cost)| sum.saturating_add(cost.weight)),
            selection.total().weight,
        );
        (share >= LEAST_SPINNING).then(|| Finding {
            text: format!("{} spinning: {share:.0}% of the CPU time is threads at a barrier, or in search of work.", much(share)),
            next: selection.wait_event().map_or_else(|| self.record("--wall"), |_| self.report("--view parallelism")),
        })
    }

    fn about_waits(&self) -> String {
        self.selection
            .wait_event()
            .map_or_else(|| self.record("--wall"), |_| self.report("--view waits"))
    }

    /// Without samples of the kernel, its accounts still tell what it was busy with.
    fn unsampled_kernel(&self) -> Option<Finding> {
        let profile = self.selection.profile;
        let usage = activity::usage(profile);
        let (share, time) = (usage.kernel_percent()?, usage.kernel_time?);
        if share < LEAST_OVERHEAD
            || time < 50_000_000
            || !activity::lacks_kernel(profile)
            || !self.selection.filters.keeps_all_work()
        {
            return None;
        }
        let (faults, switches) = (usage.faults()?, usage.switches?);
        let reaches = [
            faults.saturating_mul(TIME_OF_A_FAULT),
            switches.saturating_mul(TIME_OF_A_SWITCH),
        ];
        let (what, count, next) = match (reaches, profile.recordings[0].run.engine) {
            _ if reaches.iter().all(|&reach| reach < time) => return None,
            ([of_faults, of_switches], _) if of_switches > of_faults => (
                "whose scheduler switches threads",
                switches,
                self.about_waits(),
            ),
            (_, Engine::Perf) => (
                "which handles a page fault",
                faults,
                self.record("-e page-faults"),
            ),
            (_, Engine::Timer) => (
                "which handles a page fault",
                faults,
                self.report("--view hotspot --mine"),
            ),
        };
        let text = format!(
            "{} in the kernel ({share:.0}% of the CPU time), {what} {} times: once in {} of its time.",
            much(share),
            show_magnitude(count),
            show_nanoseconds(time / count)
        );
        Some(Finding { text, next })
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
