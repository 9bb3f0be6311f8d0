//! Builds each event's attributes, finding out by trying what this kernel and this user are
//! allowed.

use nix::errno::Errno;
use nix::libc;
use perf_event_open_sys::bindings::{self as sys, perf_event_attr};

use crate::arch::Arch;
use crate::profile::{Rate, StackMode};
use crate::records::Layout;
use crate::sampler::event::{Encoding, EventSpec, Modes, Precision};
use crate::sampler::syscalls::{Counter, Scope};

/// The fields that every record starts or ends with. The rings rely on their positions.
const STAMP: u32 = sys::PERF_SAMPLE_IDENTIFIER
    | sys::PERF_SAMPLE_IP
    | sys::PERF_SAMPLE_TID
    | sys::PERF_SAMPLE_TIME
    | sys::PERF_SAMPLE_CPU;

/// Opens an event and closes it again. Tests stand in for older kernels here.
pub type Probe<'a> = &'a dyn Fn(perf_event_attr, u32) -> Result<(), Errno>;

pub fn probe_in(scope: Scope) -> impl Fn(perf_event_attr, u32) -> Result<(), Errno> {
    move |attributes, cpu| Counter::open(attributes, scope, cpu).map(drop)
}

/// An event that counts nothing, stamped like the others.
pub fn dummy() -> perf_event_attr {
    let mut attributes = perf_event_attr {
        type_: sys::PERF_TYPE_SOFTWARE,
        config: sys::PERF_COUNT_SW_DUMMY.into(),
        sample_type: STAMP.into(),
        read_format: (sys::PERF_FORMAT_TOTAL_TIME_ENABLED | sys::PERF_FORMAT_TOTAL_TIME_RUNNING)
            .into(),
        clockid: libc::CLOCK_MONOTONIC,
        ..Default::default()
    };
    attributes.set_disabled(1);
    attributes.set_exclude_kernel(1);
    attributes.set_exclude_hv(1);
    attributes.set_use_clockid(1);
    attributes.set_sample_id_all(1);
    attributes
}

/// What the kernel accepted of what we would like.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Abilities {
    pub kernel: bool,
    /// Linux 5.12: mappings carry their file's build id.
    build_ids: bool,
    /// Linux 6.0: an event can be asked how many records it lost, even if it never got to say so in
    /// its ring.
    lost_count: bool,
}

/// An event, ready to be opened on some of the CPUs.
#[derive(Clone)]
pub struct Prepared {
    pub attributes: perf_event_attr,
    pub cpus: Vec<u32>,
}

impl Abilities {
    /// The error is the refusal of even the plainest event.
    pub fn find(probe: Probe<'_>, cpu: u32) -> Result<Self, Errno> {
        let mut abilities = Self {
            kernel: true,
            build_ids: true,
            lost_count: true,
        };
        loop {
            let mut attributes = abilities.tracker();
            attributes.set_exclude_kernel((!abilities.kernel).into());
            match probe(attributes, cpu) {
                Ok(()) => return Ok(abilities),
                Err(Errno::EACCES | Errno::EPERM) if abilities.kernel => abilities.kernel = false,
                Err(Errno::EINVAL) if abilities.lost_count => abilities.lost_count = false,
                Err(Errno::EINVAL) if abilities.build_ids => abilities.build_ids = false,
                Err(refusal) => return Err(refusal),
            }
        }
    }

    fn base(&self) -> perf_event_attr {
        let mut attributes = dummy();
        attributes.read_format |= if self.lost_count {
            sys::PERF_FORMAT_LOST.into()
        } else {
            0
        };
        attributes
    }

    /// The event that reports mappings, names and tasks. It stays on while sampling is paused.
    pub fn tracker(&self) -> perf_event_attr {
        let mut attributes = self.base();
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_task(1);
        attributes.set_build_id(self.build_ids.into());
        attributes
    }

    /// The event that reports every context switch, which anyone may have for their own tasks.
    pub fn switches(&self) -> perf_event_attr {
        let mut attributes = self.base();
        attributes.set_context_switch(1);
        attributes
    }

    /// One entry for each type of core among `cpus` that has the event. The error is why none has.
    pub fn prepare(
        &self,
        event: &EventSpec,
        rate: Rate,
        stacks: StackMode,
        cpus: &[u32],
        probe: Probe<'_>,
    ) -> Result<Vec<Prepared>, Errno> {
        // Before Linux 6.6, Arm finds a generic event's PMU from its CPU, and refuses to be told.
        let without_pmu = |encoding: &Encoding| {
            let is_generic = matches!(
                encoding.kind,
                sys::PERF_TYPE_HARDWARE | sys::PERF_TYPE_HW_CACHE
            );
            let mut plain = encoding.clone();
            plain.config[0] &= if is_generic { 0xffff_ffff } else { u64::MAX };
            plain
        };
        self.prepare_as_encoded(event, rate, stacks, cpus, probe)
            .or_else(|refusal| {
                let plain = EventSpec {
                    encodings: event.encodings.iter().map(without_pmu).collect(),
                    ..event.clone()
                };
                if plain == *event {
                    Err(refusal)
                } else {
                    self.prepare_as_encoded(&plain, rate, stacks, cpus, probe)
                }
            })
    }

    fn prepare_as_encoded(
        &self,
        event: &EventSpec,
        rate: Rate,
        stacks: StackMode,
        cpus: &[u32],
        probe: Probe<'_>,
    ) -> Result<Vec<Prepared>, Errno> {
        let (mut prepared, mut refusal) = (Vec::new(), Errno::ENODEV);
        for encoding in &event.encodings {
            let cpus: Vec<_> = cpus
                .iter()
                .copied()
                .filter(|cpu| encoding.cpus.as_ref().is_none_or(|own| own.contains(cpu)))
                .collect();
            let Some(&cpu) = cpus.first() else { continue };
            let wanted = self.sampling(event, encoding, rate, stacks);
            let mut outcome = Err(Errno::ENOENT);
            for attributes in variants(wanted, event) {
                outcome = probe(attributes, cpu).map(|()| attributes);
                if outcome.is_ok() {
                    break;
                }
            }
            match outcome {
                Ok(attributes) => prepared.push(Prepared { attributes, cpus }),
                Err(
                    lack @ (Errno::ENOENT
                    | Errno::EINVAL
                    | Errno::EOPNOTSUPP
                    | Errno::ENXIO
                    | Errno::ENODEV),
                ) => refusal = lack,
                Err(other) => return Err(other),
            }
        }
        if prepared.is_empty() {
            Err(refusal)
        } else {
            Ok(prepared)
        }
    }

    fn sampling(
        &self,
        event: &EventSpec,
        encoding: &Encoding,
        rate: Rate,
        stacks: StackMode,
    ) -> perf_event_attr {
        let mut attributes = perf_event_attr {
            type_: encoding.kind,
            config: encoding.config[0],
            config3: encoding.config[3],
            ..self.base()
        };
        attributes.__bindgen_anon_3.config1 = encoding.config[1];
        attributes.__bindgen_anon_4.config2 = encoding.config[2];
        let Modes { user, kernel } = event.modes.unwrap_or(Modes {
            user: true,
            kernel: self.kernel,
        });
        attributes.set_exclude_user((!user).into());
        attributes.set_exclude_kernel((!kernel).into());
        // Recent kernels count asking for their part of the call chain as sampling them.
        attributes.set_exclude_callchain_kernel((!kernel).into());
        // Some PMUs can't exclude anything, so ask only when the kernel is excluded too.
        attributes.set_exclude_hv((!kernel).into());
        match rate {
            Rate::Hertz(frequency) => {
                attributes.set_freq(1);
                attributes.__bindgen_anon_1.sample_freq = frequency;
                attributes.sample_type |= u64::from(sys::PERF_SAMPLE_PERIOD);
            }
            // A software event that reports its period ignores a fixed one, and samples every
            // occurrence.
            Rate::Period(period) => {
                attributes.__bindgen_anon_1.sample_period = period;
                // Some tracepoints count nanoseconds, and would have a sample for each.
                if period == 1 && event.is_tracepoint() {
                    attributes.sample_type |= u64::from(sys::PERF_SAMPLE_PERIOD);
                }
            }
            Rate::Measured => {}
        }
        if stacks != StackMode::None {
            attributes.sample_type |= u64::from(
                sys::PERF_SAMPLE_CALLCHAIN
                    | sys::PERF_SAMPLE_REGS_USER
                    | sys::PERF_SAMPLE_STACK_USER,
            );
            attributes.sample_regs_user = Arch::HOST.perf_mask();
        }
        attributes
    }
}

/// The forms of one event to try, best first. They all count the same thing.
fn variants(wanted: perf_event_attr, event: &EventSpec) -> Vec<perf_event_attr> {
    let precisions = match event.precision {
        Precision::Level(chosen) => chosen..=chosen,
        Precision::Highest => 0..=if event.is_hardware() { 3 } else { 0 },
    };
    let mut forms = Vec::new();
    for precision in precisions.rev() {
        // Apple's PMU insists on leaving guests out, and some others can't.
        for excludes_guests in [false, true] {
            let mut attributes = wanted;
            attributes.set_precise_ip(precision.into());
            attributes.set_exclude_guest(excludes_guests.into());
            forms.push(attributes);
        }
    }
    forms
}

pub fn layout(attributes: &perf_event_attr, event: u16, rate: Option<Rate>) -> Layout {
    let period = if let Some(Rate::Period(period)) = rate {
        period
    } else {
        0
    };
    Layout {
        event,
        sample_type: attributes.sample_type,
        register_mask: attributes.sample_regs_user,
        period,
        is_precise: attributes.precise_ip() > 0 && attributes.type_ != sys::PERF_TYPE_SOFTWARE,
        ..Layout::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cycles(precision: Precision, encodings: Vec<Encoding>) -> EventSpec {
        EventSpec {
            name: "cycles".into(),
            encodings,
            modes: None,
            precision,
            rate: None,
            group: None,
        }
    }

    #[test]
    fn an_old_kernel_loses_new_attributes_in_turn() {
        let kernel = |has_build_ids: bool| {
            move |attributes: perf_event_attr, _| match attributes {
                _ if attributes.read_format & u64::from(sys::PERF_FORMAT_LOST) != 0 => {
                    Err(Errno::EINVAL)
                }
                _ if attributes.build_id() == 1 && !has_build_ids => Err(Errno::EINVAL),
                _ if attributes.exclude_kernel() == 0 => Err(Errno::EACCES),
                _ => Ok(()),
            }
        };
        assert_eq!(
            Abilities::find(&kernel(true), 0),
            Ok(Abilities {
                kernel: false,
                build_ids: true,
                lost_count: false
            })
        );
        assert_eq!(
            Abilities::find(&kernel(false), 0),
            Ok(Abilities {
                kernel: false,
                build_ids: false,
                lost_count: false
            })
        );
        assert_eq!(
            Abilities::find(&|_, _| Err(Errno::EACCES), 0),
            Err(Errno::EACCES)
        );
    }

    #[test]
    fn precision_is_only_asked_for_when_the_user_does() {
        let abilities = Abilities {
            kernel: true,
            build_ids: true,
            lost_count: true,
        };
        let probe = |attributes: perf_event_attr, cpu| match attributes.precise_ip() {
            precision if precision > u64::from(cpu) => Err(Errno::EOPNOTSUPP),
            _ => Ok(()),
        };
        let cores = || {
            [vec![0, 1], vec![2, 3]]
                .map(|cpus| Encoding {
                    cpus: Some(cpus),
                    ..Encoding::default()
                })
                .to_vec()
        };
        let prepare = |event| {
            abilities.prepare(
                &event,
                Rate::Hertz(997),
                StackMode::Dwarf,
                &[0, 1, 2],
                &probe,
            )
        };
        let found = |precision| {
            let parts = prepare(cycles(precision, cores()))?.into_iter();
            Ok(parts
                .map(|part| (part.attributes.precise_ip(), part.cpus))
                .collect::<Vec<_>>())
        };
        assert_eq!(
            found(Precision::Level(0)),
            Ok(vec![(0, vec![0, 1]), (0, vec![2])])
        );
        assert_eq!(
            found(Precision::Highest),
            Ok(vec![(0, vec![0, 1]), (2, vec![2])])
        );
        assert_eq!(
            found(Precision::Level(1)),
            Ok(vec![(1, vec![2])]),
            "only one type of core has it"
        );
        assert_eq!(found(Precision::Level(3)), Err(Errno::EOPNOTSUPP));
    }

    #[test]
    fn the_type_of_core_is_only_left_unsaid_where_the_kernel_refuses_every_one() {
        let abilities = Abilities {
            kernel: true,
            build_ids: true,
            lost_count: true,
        };
        let core = |(pmu, cpu): (u64, u32)| Encoding {
            config: [pmu << 32, 0, 0, 0],
            cpus: Some(vec![cpu]),
            ..Encoding::default()
        };
        let event = cycles(Precision::Level(0), [(8, 0), (9, 1)].map(core).to_vec());
        let pmus_with = |known: &[u64]| {
            let probe = |attributes: perf_event_attr, _| {
                if known.contains(&(attributes.config >> 32)) {
                    Ok(())
                } else {
                    Err(Errno::ENOENT)
                }
            };
            let parts = abilities
                .prepare(&event, Rate::Hertz(997), StackMode::None, &[0, 1], &probe)
                .unwrap();
            Vec::from_iter(parts.iter().map(|part| part.attributes.config >> 32))
        };
        assert_eq!(
            (pmus_with(&[0, 8, 9]), pmus_with(&[0, 8]), pmus_with(&[0])),
            (vec![8, 9], vec![8], vec![0, 0])
        );
    }
}
