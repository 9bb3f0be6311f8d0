//! Findings about CPU time that isn't the program's work: allocating, faults, switches, spinning.

use rustc_hash::FxHashMap;

use super::{Finder, add, ranked};
use crate::profile::{Engine, Function, FunctionId, ModuleKind, Profile};
use crate::query::{Manners, is_runtime};
use crate::shorten::shorten;
use crate::text::quoted;
use crate::units::{percent, show_magnitude, show_nanoseconds};
use crate::views::activity;
use crate::views::report::Finding;

/// In percent of the CPU time.
const LEAST_OVERHEAD: f64 = 25.0;
/// The same for one that has the top hotspot, which then needs explaining.
const LEAST_AT_THE_TOP: f64 = 5.0;
const LEAST_SPINNING: f64 = 15.0;
/// Where the kernel isn't sampled, faults or switches are worth naming if it has one for every so
/// many nanoseconds of its time. That is two or three times what one costs on a virtual machine.
const TIME_OF_A_FAULT: u64 = 10_000;
const TIME_OF_A_SWITCH: u64 = 25_000;
/// An overhead is looked for among this many frames from the leaf.
const REACH: usize = 40;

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

/// `Mostly` is only said of more than half.
fn much(share: f64) -> &'static str {
    if share > 50.0 { "Mostly" } else { "Largely" }
}

impl Finder<'_> {
    fn name(&self, function: FunctionId) -> String {
        shorten(&self.selection.name(function).to_string(), 60)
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

    pub(super) fn overheads(&self) -> Vec<Finding> {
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

    pub(super) fn spinning(&self) -> Option<Finding> {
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
    pub(super) fn unsampled_kernel(&self) -> Option<Finding> {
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
}
