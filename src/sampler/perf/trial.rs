//! Tries a counter on the recorder itself. Some virtual PMUs accept every event and never
//! interrupt.

use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;

use super::counters::Prepared;
use super::ring::Ring;
use crate::machine;
use crate::sampler::syscalls::{Counter, Scope};

/// In cycles: a working counter fires within a tenth of a millisecond.
pub const PERIOD: u64 = 100_000;

/// In CPU time. A counter that has to share gets its turn within a few of the kernel's ticks.
const TRIAL_TIME: Duration = Duration::from_millis(30);

/// False also where it can't be tried.
pub fn is_silent(parts: &[Prepared]) -> bool {
    // A thread of its own can be pinned to a CPU without a trace.
    let outcome = std::thread::scope(|scope| {
        std::thread::Builder::new()
            .spawn_scoped(scope, || fires(parts))
            .ok()?
            .join()
            .ok()?
    });
    outcome == Some(false)
}

fn fires(parts: &[Prepared]) -> Option<bool> {
    let (us, here) = (Pid::from_raw(0), sched_getcpu().ok()?);
    let allowed = sched_getaffinity(us).ok()?;
    let places = parts
        .iter()
        .flat_map(|part| part.cpus.iter().map(move |&cpu| (part, cpu as usize)));
    let (part, cpu) = places
        .filter(|&(_, cpu)| allowed.is_set(cpu) == Ok(true))
        .min_by_key(|&(_, cpu)| cpu != here)?;
    let mut only = CpuSet::new();
    only.set(cpu)
        .and_then(|()| sched_setaffinity(us, &only))
        .ok()?;

    let counter = Counter::open(part.attributes, Scope::Task(0), cpu as u32).ok()?;
    let mut ring = Ring::map(&counter, machine::page_size()).ok()?;
    counter.set_enabled(true).ok()?;
    let used = || {
        clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID)
            .ok()
            .map(Duration::from)
    };
    let limit = used()? + TRIAL_TIME;
    while used()? < limit {
        // An ordinary user's counter only counts outside the kernel.
        (0..20_000).for_each(|step| _ = std::hint::black_box(step));
        ring.acquire();
        if ring.peek().is_some() {
            return Some(true);
        }
    }
    Some(false)
}
