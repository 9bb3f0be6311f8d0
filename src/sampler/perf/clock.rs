//! Reads the clock that perf stamps its records with by default. No system call gives it, so a
//! record is made to.

use perf_event_open_sys::bindings::perf_event_attr;

use super::counters;
use super::ring::Ring;
use crate::machine::{self, UNKNOWN_CPU};
use crate::sampler::syscalls::{Counter, Scope};

/// `None` where this user may not open events.
pub fn perf_clock_now() -> Option<u64> {
    let mut attributes = perf_event_attr {
        clockid: 0,
        ..counters::dummy()
    };
    attributes.set_use_clockid(0);
    attributes.set_comm(1);
    let counter = Counter::open(attributes, Scope::Task(0), UNKNOWN_CPU).ok()?;
    let mut ring = Ring::map(&counter, machine::page_size()).ok()?;
    counter.set_enabled(true).ok()?;
    nix::sys::prctl::set_name(&nix::sys::prctl::get_name().ok()?).ok()?;
    ring.acquire();
    ring.peek()
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_advances_like_any_other_clock() {
        let before = super::perf_clock_now().unwrap();
        std::thread::sleep(std::time::Duration::from_millis(20));
        assert!(
            (19_000_000..60_000_000_000).contains(&(super::perf_clock_now().unwrap() - before))
        );
    }
}
