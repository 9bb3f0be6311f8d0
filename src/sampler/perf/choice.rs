//! Settles which events are sampled, and how often.

use std::cell::OnceCell;

use anyhow::{Result, anyhow};
use nix::errno::Errno;

use super::counters::{self, Abilities, Prepared};
use super::trial;
use crate::arch::Arch;
use crate::machine;
use crate::profile::{Event, Rate, StackMode, Unit};
use crate::sampler::cpus;
use crate::sampler::event::{Catalog, EventSpec, Precision};
use crate::sampler::options::Options;
use crate::sampler::refusal::{self, Facts, Reach, Refusal};
use crate::sampler::source::Setup;
use crate::sampler::syscalls::Scope;
use crate::units::{show_count, show_list};

/// Out of step with anything that happens every millisecond.
pub const DEFAULT_RATE: Rate = Rate::Hertz(997);

/// Samples a second on a busy CPU. For a period of anything but time, that can only be guessed.
pub fn expected_rate(event: &Event) -> u64 {
    match (event.rate, event.unit) {
        (Rate::Hertz(frequency), _) => frequency,
        (Rate::Measured, _) => 0,
        (Rate::Period(period), Unit::Nanoseconds) => 1_000_000_000 / period.max(1),
        (Rate::Period(period), Unit::Count) => {
            (3_000_000_000 / period.max(1)).min(if event.precision.is_some() {
                100_000
            } else {
                20_000
            })
        }
    }
    .max(1)
}

fn allowed(scope: Scope) -> Result<(), Errno> {
    Abilities::find(
        &counters::probe_in(scope),
        cpus::online().map_err(|_| Errno::ENODEV)?[0],
    )
    .map(drop)
}

/// Whether this user may have perf events at all.
pub fn own_tasks_allowed() -> Result<(), Errno> {
    allowed(Scope::Task(0))
}

pub fn machine_allowed() -> Result<(), Errno> {
    allowed(Scope::Everyone)
}

/// Why an event can't be sampled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unusable {
    Refused(Errno),
    /// It opens, but the PMU delivers no samples, as in some virtual machines.
    Silent,
    /// It opens, but only happens in the kernel, which is left out.
    InKernel,
    /// It is counted for a whole package of cores, and so for no task.
    Shared,
}

impl Unusable {
    /// `verb` is what was to be done with it.
    pub fn explain(self, verb: &str, event: &EventSpec, options: &Options) -> String {
        let (name, facts) = (&event.name, Facts::gather());
        let with_kernel = event.modes.map(|modes| modes.kernel);
        let refusal = match self {
            Self::Refused(errno @ (Errno::EACCES | Errno::EPERM)) => refusal::diagnose(
                errno,
                if with_kernel == Some(true) {
                    Reach::Kernel
                } else {
                    Reach::Machine
                },
                &facts,
            ),
            Self::InKernel if with_kernel == Some(false) => Refusal::new(
                "it only happens in the kernel, which :u leaves out",
                "drop the :u",
            ),
            Self::InKernel => {
                let Refusal { cause, fix } =
                    refusal::diagnose(Errno::EACCES, Reach::Kernel, &facts);
                let cause = format!("it only happens in the kernel, and {cause}");
                match options.wall {
                    true => Refusal::new(cause, format!("leave it out, or {fix}")),
                    false => Refusal::new(
                        cause,
                        format!("{fix}; `record --wall` has every wait without either"),
                    ),
                }
            }
            Self::Refused(_) if event.precision != Precision::Level(0) => {
                return format!(
                    "{name} is not supported on this machine at that precision\nhint: leave out \
                     the :p, or write :P for the highest on offer"
                );
            }
            Self::Refused(errno) => {
                return format!(
                    "{name} is not supported on this machine ({})\nhint: `sampler events` lists \
                     the events that are",
                    errno.desc()
                );
            }
            Self::Shared => {
                Refusal::new("all the cores of a package share its counter", "add --all")
            }
            Self::Silent => {
                return format!(
                    "{name} is not supported on this machine: its counters open, but never \
                     deliver a sample\nhint: use cpu-clock, or a machine whose PMU works"
                );
            }
        };
        refusal.after(&format!("can't {verb} {name}"))
    }
}

pub struct Chosen {
    pub event: Event,
    /// One for each type of core that has it.
    pub parts: Vec<Prepared>,
    /// It is only there for a ratio to the first event.
    pub is_companion: bool,
    /// See [`EventSpec::group`].
    pub group: Option<usize>,
}

impl Chosen {
    /// What to say if some of `cpus` lack the event.
    pub fn caveat(&self, cpus: &[u32]) -> Option<String> {
        let is_lacking = |cpu: &u32| !self.parts.iter().any(|part| part.cpus.contains(cpu));
        let lacking: Vec<_> = cpus.iter().copied().filter(is_lacking).collect();
        (!lacking.is_empty()).then(|| {
            let (name, lacking) = (&self.event.name, show_list(&lacking));
            format!(
                "{name} isn't counted on CPU {lacking}, so its figures and ratios leave out what \
                 ran there; `taskset` keeps a program on the others"
            )
        })
    }
}

/// Finds out by trying what this kernel, this PMU and this user allow.
pub struct Chooser {
    pub(super) abilities: Abilities,
    scope: Scope,
    cpus: Vec<u32>,
    catalog: Catalog,
    is_silent: OnceCell<bool>,
}

impl Chooser {
    /// The error is the refusal of even the plainest event.
    pub(super) fn new(scope: Scope, cpus: Vec<u32>) -> Result<Self, Errno> {
        let abilities = Abilities::find(&counters::probe_in(scope), cpus[0])?;
        Ok(Self {
            abilities,
            scope,
            cpus,
            catalog: Catalog::of_this_machine(),
            is_silent: OnceCell::new(),
        })
    }

    pub fn for_own_tasks() -> Result<Self, Errno> {
        Self::new(Scope::Task(0), cpus::online().map_err(|_| Errno::ENODEV)?)
    }

    pub fn samples_kernel(&self) -> bool {
        self.abilities.kernel
    }

    pub fn check(&self, event: &EventSpec) -> Result<(), Unusable> {
        self.prepare(event, Rate::Period(1 << 20), StackMode::Dwarf)
            .map(drop)
    }

    fn open(
        &self,
        event: &EventSpec,
        rate: Rate,
        stacks: StackMode,
    ) -> Result<Vec<Prepared>, Errno> {
        self.abilities.prepare(
            event,
            rate,
            stacks,
            &self.cpus,
            &counters::probe_in(self.scope),
        )
    }

    /// A rare event can't be tried, so `cycles` speaks for the PMU.
    fn is_silent(&self) -> bool {
        *self.is_silent.get_or_init(|| {
            let open = |cycles| {
                self.open(&cycles, Rate::Period(trial::PERIOD), StackMode::None)
                    .ok()
            };
            EventSpec::named("cycles", &self.catalog)
                .and_then(open)
                .is_some_and(|parts| trial::is_silent(&parts))
        })
    }

    fn prepare(
        &self,
        event: &EventSpec,
        rate: Rate,
        stacks: StackMode,
    ) -> Result<Vec<Prepared>, Unusable> {
        let parts = self.open(event, rate, stacks).map_err(Unusable::Refused)?;
        if event.is_in_kernel() && parts[0].attributes.exclude_kernel() == 1 {
            return Err(Unusable::InKernel);
        }
        if event.is_of_cores() && self.is_silent() {
            Err(Unusable::Silent)
        } else {
            Ok(parts)
        }
    }

    fn choose_one(
        &self,
        spec: &EventSpec,
        options: &Options,
        notes: &mut Vec<String>,
    ) -> Result<Chosen, Unusable> {
        let usual = if spec.is_tracepoint() {
            Rate::Period(1)
        } else {
            DEFAULT_RATE
        };
        let wanted = options.rate_of(spec).unwrap_or(usual);
        let (rate, cap) = capped(wanted, spec.unit());
        let parts = self.prepare(spec, rate, options.stacks)?;
        if rate != wanted && wanted != Options::HIGHEST_RATE {
            notes.push(format!(
                "sampling {} at {} Hz, the most that the kernel allows \
                 (kernel.perf_event_max_sample_rate)",
                spec.name,
                show_count(cap)
            ));
        }
        // Arm's driver accepts any precision, and has none.
        let level = |part: &Prepared| {
            if Arch::HOST == Arch::Aarch64 {
                0
            } else {
                part.attributes.precise_ip() as u8
            }
        };
        let precision = parts.iter().map(level).min().filter(|_| spec.is_hardware());
        Ok(Chosen {
            event: Event {
                name: spec.name.clone(),
                unit: spec.unit(),
                rate,
                precision,
            },
            parts,
            is_companion: false,
            group: spec.group,
        })
    }

    fn choose_named(
        &self,
        spec: &EventSpec,
        options: &Options,
        notes: &mut Vec<String>,
    ) -> Result<Chosen> {
        self.choose_one(spec, options, notes)
            .map_err(|reason| anyhow!(reason.explain("sample", spec, options)))
    }

    /// Only the default may fall back to another event.
    fn choose_default(&self, options: &Options, setup: &mut Setup) -> Result<Vec<Chosen>> {
        let specs = self
            .catalog
            .parse(&["cycles,instructions,cpu-clock".to_owned()])
            .map_err(|error| anyhow!(error))?;
        let lack = match self.choose_one(&specs[0], options, &mut setup.notes) {
            Ok(cycles) => {
                let instructions = self.choose_one(&specs[1], options, &mut setup.notes).ok();
                let companion = instructions.map(|instructions| Chosen {
                    is_companion: true,
                    ..instructions
                });
                return Ok([cycles].into_iter().chain(companion).collect());
            }
            Err(Unusable::Silent) => "the hardware counters here never fire",
            Err(_) => "no hardware counters here",
        };
        setup.fallback = Some(format!("{lack}, so cpu-clock was sampled"));
        Ok(vec![self.choose_named(
            &specs[2],
            options,
            &mut setup.notes,
        )?])
    }

    pub(super) fn choose(&self, options: &Options, setup: &mut Setup) -> Result<Vec<Chosen>> {
        let chosen = match &options.events[..] {
            [] => self.choose_default(options, setup)?,
            named => named
                .iter()
                .map(|spec| self.choose_named(spec, options, &mut setup.notes))
                .collect::<Result<_>>()?,
        };
        setup.events = chosen.iter().map(|chosen| chosen.event.clone()).collect();
        setup.kernel_refused = !self.abilities.kernel
            && (options.events.is_empty()
                || options.events.iter().any(|event| event.modes.is_none()));
        Ok(chosen)
    }
}

/// The rate that the kernel allows, and its limit in hertz.
fn capped(rate: Rate, unit: Unit) -> (Rate, u64) {
    let setting = machine::kernel_setting("perf_event_max_sample_rate")
        .map_or(100_000, |cap| cap.max(1) as u64);
    // The kernel's timer never fires more often than every 10 µs, whatever period it reports.
    let cap = if unit == Unit::Nanoseconds {
        setting.min(100_000)
    } else {
        setting
    };
    let capped = match rate {
        Rate::Hertz(frequency) => Rate::Hertz(frequency.min(cap)),
        Rate::Period(period) if unit == Unit::Nanoseconds => {
            Rate::Period(period.max(1_000_000_000 / cap))
        }
        Rate::Period(_) | Rate::Measured => rate,
    };
    (capped, cap)
}
