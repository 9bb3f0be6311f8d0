//! Settles which events are sampled, and how often.

use anyhow::{Result, anyhow};

use super::Options;
use super::counters::{Abilities, Prepared, Probe};
use super::diagnosis::{self, Facts};
use super::event::{Catalog, EventSpec};
use crate::arch::Arch;
use crate::machine;
use crate::profile::{Event, Rate, Unit};
use crate::units::show_count;

/// Out of step with anything that happens every millisecond.
const DEFAULT_RATE: Rate = Rate::Hertz(997);

/// Samples a second on a busy CPU. For a period of anything but time, that can only be guessed.
pub fn expected_rate(event: &Event) -> u64 {
    match (event.rate, event.unit) {
        (Rate::Hertz(frequency), _) => frequency,
        (Rate::Measured, _) => 0,
        (Rate::Period(period), Unit::Nanoseconds) => 1_000_000_000 / period.max(1),
        (Rate::Period(period), Unit::Count) => {
            (3_000_000_000 / period.max(1)).min(if event.precision.is_some() { 100_000 } else { 20_000 })
        }
    }
    .max(1)
}

/// Only the default may fall back to another event.
pub fn choose_events(
    options: &Options,
    abilities: Abilities,
    cpus: &[u32],
    probe: Probe<'_>,
    notes: &mut Vec<String>,
) -> Result<Vec<(Event, Vec<Prepared>)>> {
    let prepare = |spec: &EventSpec, notes: &mut Vec<String>| {
        let rate = choose_rate(spec, options, notes);
        let parts = abilities.prepare(spec, rate, options.stacks, cpus, probe)?;
        // Arm's driver accepts any precision, and has none.
        let precision = parts
            .iter()
            .map(|part| if Arch::HOST == Arch::Aarch64 { 0 } else { part.attributes.precise_ip() as u8 })
            .min()
            .filter(|_| spec.is_hardware());
        Ok((Event { name: spec.name.clone(), unit: spec.unit(), rate, precision }, parts))
    };
    let explained = |spec: &EventSpec, errno| anyhow!(diagnosis::explain_event(spec, errno, &Facts::gather()));
    if !options.events.is_empty() {
        return options
            .events
            .iter()
            .map(|spec| prepare(spec, notes).map_err(|errno| explained(spec, errno)))
            .collect();
    }
    let defaults = Catalog::of_this_machine()
        .parse(&["cycles,instructions,cpu-clock".to_owned()])
        .map_err(|error| anyhow!(error))?;
    match prepare(&defaults[0], &mut Vec::new()) {
        Ok(_) => Ok(defaults[..2].iter().filter_map(|spec| prepare(spec, notes).ok()).collect()),
        Err(_) => Ok(vec![prepare(&defaults[2], notes).map_err(|errno| explained(&defaults[2], errno))?]),
    }
}

fn choose_rate(spec: &EventSpec, options: &Options, notes: &mut Vec<String>) -> Rate {
    let from_interval = options.interval.map(|interval| match (interval.as_nanos() as u64, spec.unit()) {
        (nanoseconds, Unit::Nanoseconds) => Rate::Period(nanoseconds),
        (nanoseconds, Unit::Count) => Rate::Hertz((1e9 / nanoseconds as f64).round().max(1.0) as u64),
    });
    let rate = spec.rate.or(options.rate).or(from_interval).unwrap_or(DEFAULT_RATE);
    let setting = machine::kernel_setting("perf_event_max_sample_rate").map_or(100_000, |cap| cap.max(1) as u64);
    // The kernel's timer never fires more often than every 10 µs, whatever period it reports.
    let cap = if spec.unit() == Unit::Nanoseconds { setting.min(100_000) } else { setting };
    let capped = match rate {
        Rate::Hertz(frequency) => Rate::Hertz(frequency.min(cap)),
        Rate::Period(period) if spec.unit() == Unit::Nanoseconds => Rate::Period(period.max(1_000_000_000 / cap)),
        Rate::Period(_) | Rate::Measured => rate,
    };
    if capped != rate {
        notes.push(format!(
            "sampling {} at {} Hz, the most that the kernel allows (kernel.perf_event_max_sample_rate)",
            spec.name,
            show_count(cap)
        ));
    }
    capped
}
