//! The rings of every CPU, and their merging into one stream in time order.
//!
//! A round reads the clock, then every ring's head, and takes only the records stamped before that
//! moment. Whatever such a record depends on (the fork, exec or mmap that came before it, on any
//! CPU) was published before it was stamped, and so is in the same round or an earlier one. Nothing
//! else has to be held back.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use nix::errno::Errno;
use perf_event_open_sys::bindings::perf_event_attr;

use super::budget::{Demand, Plan};
use super::counters;
use super::ring::Ring;
use crate::records::Record;
use crate::sampler::gaps::SwitchLoss;
use crate::sampler::syscalls::{Counter, Scope};
use crate::units::show_size;

/// Task records have a ring of their own, so that a flood of samples can't cost a mapping.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lane {
    Tasks,
    Samples,
    Switches,
}

impl Lane {
    pub fn loss(self, count: u64) -> Record<'static> {
        match self {
            Self::Tasks => Record::LostTaskRecords(count),
            Self::Samples => Record::LostSamples(count),
            Self::Switches => SwitchLoss::Count(count).record(),
        }
    }
}

pub enum Drained<'a> {
    Record(Lane, &'a [u8]),
    /// From this time until the end of the round, some may be missing.
    SwitchesOverflow {
        time: u64,
    },
}

struct CpuRing {
    lane: Lane,
    cpu: u32,
    /// An idle event on the recorder itself, so that the ring outlives any thread that writes to
    /// it.
    owner: Counter,
    ring: Ring,
}

pub struct Rings {
    /// Task rings first: they win a tie.
    rings: Vec<CpuRing>,
    scratch: Vec<u8>,
    queue: BinaryHeap<Reverse<(u64, usize)>>,
}

pub enum RingError {
    Open(Errno),
    Map(io::Error),
}

impl RingError {
    pub fn explain(self, refused: impl FnOnce(Errno) -> anyhow::Error) -> anyhow::Error {
        match self {
            Self::Open(errno) => refused(errno),
            Self::Map(error) => anyhow::anyhow!(
                "can't map even the smallest rings: {error}\nhint: this user's lockable memory is \
                 used up; end other profilers, or raise `ulimit -l` or kernel.perf_event_mlock_kb"
            ),
        }
    }
}

impl Rings {
    /// The largest rings that the kernel grants.
    pub fn map_within(
        demand: &Demand,
        cpus: &[u32],
        sampled: &[u32],
        notes: &mut Vec<String>,
    ) -> Result<(Self, Plan), RingError> {
        let first = demand.plan();
        let mut plan = first;
        let rings = loop {
            match Self::map(counters::dummy(), cpus, sampled, plan) {
                Ok(rings) => break rings,
                Err(error @ RingError::Map(_)) => plan = demand.halved(plan).ok_or(error)?,
                Err(error) => return Err(error),
            }
        };
        let remedy = if demand.ring.is_some() && plan == first {
            "a larger --ring-size"
        } else {
            "a higher `ulimit -l`"
        };
        if plan.stack < demand.stack {
            let (ring, stack) = (show_size(plan.sample_ring), show_size(plan.stack));
            notes.push(format!(
                "with rings of {ring}, only {stack} of each stack is copied; {remedy} allows more"
            ));
        } else if plan != first {
            notes.push(format!(
                "lockable memory only allows rings of {}; {remedy} allows more",
                show_size(plan.sample_ring)
            ));
        }
        Ok((rings, plan))
    }

    /// `owner` describes a dummy event with the same clock as those that will write here.
    fn map(
        owner: perf_event_attr,
        cpus: &[u32],
        sampled_cpus: &[u32],
        plan: Plan,
    ) -> Result<Self, RingError> {
        // A mapping is reported at once, so that its file can be opened before the program deletes
        // it.
        let tasks = cpus
            .iter()
            .map(|&cpu| (Lane::Tasks, cpu, plan.task_ring, 1));
        let samples = sampled_cpus
            .iter()
            .map(|&cpu| (Lane::Samples, cpu, plan.sample_ring, plan.sample_ring / 4));
        let switches = cpus
            .iter()
            .filter(|_| plan.switch_ring > 0)
            .map(|&cpu| (Lane::Switches, cpu, plan.switch_ring, plan.switch_ring / 4));
        let rings = tasks
            .chain(samples)
            .chain(switches)
            .map(|(lane, cpu, size, watermark)| {
                let mut attributes = owner;
                attributes.set_watermark(1);
                attributes.__bindgen_anon_2.wakeup_watermark = watermark as u32;
                let counter =
                    Counter::open(attributes, Scope::Task(0), cpu).map_err(RingError::Open)?;
                let ring = Ring::map(&counter, size as usize).map_err(RingError::Map)?;
                Ok(CpuRing {
                    lane,
                    cpu,
                    owner: counter,
                    ring,
                })
            });
        Ok(Self {
            rings: rings.collect::<Result<_, _>>()?,
            scratch: Vec::new(),
            queue: BinaryHeap::new(),
        })
    }

    pub fn connect(&self, counter: &Counter, lane: Lane, cpu: u32) -> Result<(), Errno> {
        let found = self
            .rings
            .iter()
            .find(|one| one.lane == lane && one.cpu == cpu)
            .ok_or(Errno::ENODEV)?;
        counter.write_to(&found.owner)
    }

    pub fn may_hide_loss(&self, lane: Lane) -> bool {
        self.rings
            .iter()
            .any(|one| one.lane == lane && one.ring.may_hide_loss())
    }

    /// These become readable when their ring wants draining.
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.rings.iter().map(|one| one.owner.as_fd())
    }

    /// One round. `horizon` is a moment that has passed, or `u64::MAX` once nothing more is being
    /// written.
    pub fn drain(&mut self, horizon: u64, mut accept: impl FnMut(Drained<'_>)) {
        let next = |ring: &Ring, index| {
            ring.peek()
                .filter(|&time| time < horizon)
                .map(|time| Reverse((time, index)))
        };
        for (index, CpuRing { ring, .. }) in self.rings.iter_mut().enumerate() {
            ring.acquire();
            self.queue.extend(next(ring, index));
        }
        while let Some(Reverse((time, index))) = self.queue.pop() {
            let CpuRing { lane, ring, .. } = &mut self.rings[index];
            if *lane == Lane::Switches && ring.reaches_brim() {
                accept(Drained::SwitchesOverflow { time });
            }
            ring.take(&mut self.scratch, |bytes| {
                accept(Drained::Record(*lane, bytes))
            });
            match next(ring, index) {
                Some(entry) => self.queue.push(entry),
                None => ring.release(),
            }
        }
    }
}
