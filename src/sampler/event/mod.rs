//! Events as the user names them, and the numbers that the kernel knows them by.

mod parse;
mod pmu;
mod tracepoints;

use std::path::{Path, PathBuf};

use perf_event_open_sys::bindings as sys;

use self::pmu::Pmu;
pub use self::tracepoints::Tracepoints;
use crate::profile::{Rate, Unit};
use crate::records::event_names;

#[derive(Clone, Debug, PartialEq)]
pub struct EventSpec {
    /// As reports show it.
    pub name: String,
    /// One, or on a hybrid machine one for each type of core.
    pub encodings: Vec<Encoding>,
    /// `None` unless the user gave `:u` or `:k`.
    pub modes: Option<Modes>,
    pub precision: Precision,
    pub rate: Option<Rate>,
    /// Events with the same number were in one pair of braces, and are counted at the same moments.
    pub group: Option<usize>,
}

/// Without `:p` it is 0. PEBS and IBS give a program counter that is older than the registers and
/// the stack, and on some CPUs a precise event counts nothing, or has to share a single counter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Precision {
    Level(u8),
    Highest,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Modes {
    pub user: bool,
    pub kernel: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Encoding {
    pub kind: u32,
    pub config: [u64; 4],
    /// `None` is every CPU.
    pub cpus: Option<Vec<u32>>,
    /// See [`Pmu::readers`].
    pub readers: Option<Vec<u32>>,
}

impl EventSpec {
    /// One of the kernel's own events, as it is on this machine.
    pub fn named(name: &str, catalog: &Catalog) -> Option<Self> {
        catalog.parse(&[name.to_owned()]).ok()?.pop()
    }

    fn is_of_kind(&self, kind: u32) -> bool {
        self.encodings.iter().all(|encoding| encoding.kind == kind)
    }

    pub fn is_tracepoint(&self) -> bool {
        self.is_of_kind(sys::PERF_TYPE_TRACEPOINT)
    }

    pub fn is_hardware(&self) -> bool {
        !self.is_of_kind(sys::PERF_TYPE_SOFTWARE) && !self.is_tracepoint()
    }

    /// Which of the kernel's software events it is.
    pub fn software_number(&self) -> Option<u32> {
        let config = self.encodings.first()?.config[0];
        (self.is_of_kind(sys::PERF_TYPE_SOFTWARE)).then_some(config as u32)
    }

    /// Whether the CPU's own counters count it.
    pub fn is_of_cores(&self) -> bool {
        let kinds = [
            sys::PERF_TYPE_HARDWARE,
            sys::PERF_TYPE_HW_CACHE,
            sys::PERF_TYPE_RAW,
        ];
        self.encodings
            .iter()
            .all(|encoding| kinds.contains(&encoding.kind) || encoding.cpus.is_some())
    }

    /// Whether it only ever happens while the kernel runs.
    pub fn is_in_kernel(&self) -> bool {
        // The tracepoints of system calls fire with the user's registers.
        (self.is_tracepoint() && !self.name.starts_with("syscalls:"))
            || matches!(
                self.software_number(),
                Some(
                    sys::PERF_COUNT_SW_CONTEXT_SWITCHES
                        | sys::PERF_COUNT_SW_CPU_MIGRATIONS
                        | sys::PERF_COUNT_SW_CGROUP_SWITCHES
                )
            )
    }

    pub fn unit(&self) -> Unit {
        match self.software_number() {
            Some(sys::PERF_COUNT_SW_CPU_CLOCK | sys::PERF_COUNT_SW_TASK_CLOCK) => Unit::Nanoseconds,
            _ => Unit::Count,
        }
    }
}

/// The events that can be named on this machine. Whether one works is only known by trying it.
pub struct Catalog {
    pmus: Vec<Pmu>,
    /// Where tracefs may be.
    mounts: Vec<PathBuf>,
}

impl Catalog {
    pub fn of_this_machine() -> Self {
        Self::read(Path::new("/sys/bus/event_source/devices"))
    }

    fn read(devices: &Path) -> Self {
        Self {
            pmus: Pmu::read_all(devices),
            mounts: tracepoints::MOUNTS.map(PathBuf::from).into(),
        }
    }

    /// The error says why there are none.
    pub fn tracepoints(&self) -> Result<Vec<String>, String> {
        Ok(Tracepoints::find(&self.mounts)?.matching("*", "*"))
    }

    /// Each event's spelling and its kind.
    pub fn listing(&self) -> Vec<(String, &'static str)> {
        let described = self.pmus.iter().flat_map(|pmu| {
            pmu.event_names()
                .into_iter()
                .map(|name| format!("{}/{name}/", pmu.name))
        });
        event_names::listing()
            .chain(described.map(|name| (name, "PMU")))
            .collect()
    }

    fn cores(&self) -> impl Iterator<Item = &Pmu> {
        self.pmus.iter().filter(|pmu| pmu.is_core)
    }

    /// One of the kernel's own events, on each of `cores`. They only have to be named where there
    /// are several types.
    fn generic<'a>(
        &self,
        kind: u32,
        config: u64,
        cores: impl Iterator<Item = &'a Pmu>,
    ) -> Vec<Encoding> {
        if kind == sys::PERF_TYPE_SOFTWARE || self.cores().count() < 2 {
            return vec![Encoding {
                kind,
                config: [config, 0, 0, 0],
                ..Encoding::default()
            }];
        }
        let on_core = |pmu: &Pmu| {
            let (kind, config) = match kind {
                sys::PERF_TYPE_RAW => (pmu.kind, config),
                _ => (
                    kind,
                    config | u64::from(pmu.kind) << sys::PERF_PMU_TYPE_SHIFT,
                ),
            };
            Encoding {
                kind,
                config: [config, 0, 0, 0],
                cpus: pmu.cpus.clone(),
                readers: None,
            }
        };
        cores.map(on_core).collect()
    }
}
