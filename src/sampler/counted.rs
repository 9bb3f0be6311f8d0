//! Sets what the counters counted beside what their samples stand for.

use std::sync::Arc;

use super::accounting::machine_stats;
use super::options::Options;
use super::source::Setup;
use crate::profile::{Count, Engine, Unit};
use crate::records::{Data, Input, Record, Stamp};

/// One event's totals for a run that has ended.
#[derive(Clone, Copy)]
pub struct Counted {
    pub event: u16,
    pub counted: u64,
    /// The weight of the samples that the engine delivered, of any process.
    pub sampled: u64,
}

/// The machine's CPU time so far, in ticks.
#[derive(Clone, Copy)]
struct MachineTime {
    busy: u64,
    stolen: u64,
}

impl MachineTime {
    fn now() -> Option<Self> {
        let time = machine_stats()?.total;
        let interrupts = time.irq.unwrap_or(0) + time.softirq.unwrap_or(0);
        Some(Self {
            busy: time.user + time.nice + time.system + interrupts,
            stolen: time.steal?,
        })
    }

    /// The share of the time since then that a virtual machine's host took from its busy CPUs.
    fn stolen_share(self) -> Option<f64> {
        let now = Self::now()?;
        let stolen = now.stolen.checked_sub(self.stolen)?;
        Some(stolen as f64 / (stolen + now.busy.checked_sub(self.busy)?).max(1) as f64)
    }
}

struct EventSum {
    sampled: u64,
    /// A clock counts all of a task's time, even if it is asked for samples of one mode.
    is_comparable: bool,
    /// perf's clocks go on while the host has the CPU, which is no work of the program's.
    counts_stolen_time: bool,
}

pub struct SampleSums {
    events: Vec<EventSum>,
    start: Option<MachineTime>,
}

impl SampleSums {
    pub fn new(setup: &Setup, options: &Options) -> Self {
        let events = setup.events.iter().enumerate().map(|(index, event)| {
            let is_clock = event.unit == Unit::Nanoseconds;
            let modes = options.events.get(index).and_then(|spec| spec.modes);
            EventSum {
                sampled: 0,
                is_comparable: !is_clock || modes.is_none_or(|modes| modes.user && modes.kernel),
                counts_stolen_time: is_clock && setup.engine == Engine::Perf,
            }
        });
        let events: Vec<_> = events.collect();
        let needs_machine = events.iter().any(|event| event.counts_stolen_time);
        Self {
            start: needs_machine.then(MachineTime::now).flatten(),
            events,
        }
    }

    #[inline]
    pub fn follow(&mut self, input: &Input<'_>) {
        let (event, period) = match input.record {
            Record::Sample(ref sample) => (sample.event, sample.period),
            Record::Stackless { event, period, .. } => (event, period),
            _ => return,
        };
        if let Some(sum) = self.events.get_mut(usize::from(event)) {
            sum.sampled = sum.sampled.saturating_add(period);
        }
    }

    pub fn finish(self, counts: &[Count], time: u64, mut accept: impl FnMut(Input<'_>)) {
        let stolen = self.start.and_then(MachineTime::stolen_share);
        for (event, (sum, count)) in std::iter::zip(self.events, counts).enumerate() {
            let stolen = stolen.filter(|_| sum.counts_stolen_time).unwrap_or(0.0);
            let totals = Counted {
                event: event as u16,
                counted: count.value - (count.value as f64 * stolen) as u64,
                sampled: sum.sampled,
            };
            if sum.is_comparable {
                accept(Input {
                    stamp: Stamp {
                        time,
                        ..Stamp::default()
                    },
                    record: Record::Data(Data(Arc::new(totals))),
                });
            }
        }
    }
}
