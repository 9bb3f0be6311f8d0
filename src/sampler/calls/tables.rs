//! The tables of counters that are in use, and the reading of what each has gained.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::modules::Module;
use super::{AGENT_NAME, CallUpdate, Counts, locked};
use crate::instrument::routines::Reason;
use crate::instrument::table::{self, SLOT_SIZE, Slot};
use crate::instrument::{self, Placed};
use crate::machine;
use crate::profile::Process;
use crate::sampler::proc;

/// It serves one program, from its exec on, and that program's forks.
pub struct Table {
    pub number: u32,
    pub file: File,
    /// The address of each process's own memory.
    pub home: u64,
    pub is_wanted: bool,
    /// The first is empty.
    pub layouts: Mutex<Vec<Vec<Placed>>>,
    /// By number: those that any of its layouts may have. They stay open for as long as it does.
    pub modules: Mutex<BTreeMap<u32, Arc<Module>>>,
    first: Process,
    size: u64,
    seen: Mutex<Seen>,
}

/// A table as it was last read.
#[derive(Default)]
struct Seen {
    /// By slot.
    counts: Vec<u64>,
    missed: u64,
}

pub struct Tables {
    /// Holding this keeps harvests in order.
    live: Mutex<Vec<Arc<Table>>>,
    /// Whether calls are being kept. It only changes while `live` is held.
    is_counting: AtomicBool,
    count: AtomicU32,
}

impl Table {
    /// A layout's number. A library that is loaded over and over makes no new ones.
    pub fn remember(&self, layout: Vec<Placed>) -> u64 {
        let summary = |placed: &Placed| {
            (
                placed.module,
                placed.code.start,
                placed.stubs,
                placed.is_loaded,
            )
        };
        let mut layouts = locked(&self.layouts);
        let known = layouts
            .iter()
            .rev()
            .take(64)
            .position(|known| known.iter().map(summary).eq(layout.iter().map(summary)));
        layouts.extend(known.is_none().then_some(layout));
        (layouts.len() - 1 - known.unwrap_or(0)) as u64
    }

    /// A filter is only worth a word once it has cost something.
    fn report_confinement(&self, unheard: u64, slots: &[Slot], deliver: &dyn Fn(CallUpdate)) {
        let (name, was_unheard) = (&self.first.name, |reason: Reason| {
            unheard >> reason as u8 & 1 == 1
        });
        let say = |loss: String| {
            deliver(CallUpdate::Problem(format!(
                "{loss}: a seccomp filter may forbid the system calls of counting"
            )));
        };
        if was_unheard(Reason::Loading) && self.is_wanted {
            say(format!(
                "the calls of libraries that {name} loads aren't all counted"
            ));
        }
        if was_unheard(Reason::Executing) {
            say(format!(
                "a program that {name} starts is sampled, but its calls aren't counted"
            ));
        }
        if slots.iter().any(|slot| slot.pid < 0) {
            say(format!(
                "the calls of some forks of {name} are counted as its own"
            ));
        }
    }

    fn harvest(&self, is_kept: bool, deliver: &dyn Fn(CallUpdate)) {
        let (mut first, mut slots) = ([0; SLOT_SIZE], Vec::new());
        let table::Header {
            used,
            missed,
            unheard,
        } = self
            .file
            .read_exact_at(&mut first, 0)
            .map(|()| table::header(&first))
            .unwrap_or_default();
        let (end, mut buffer) = (
            used.saturating_add(SLOT_SIZE as u64).min(self.size),
            Vec::new(),
        );
        for offset in (SLOT_SIZE as u64..end).step_by(1 << 20) {
            buffer.resize((end - offset).min(1 << 20) as usize, 0);
            let _ = self.file.read_exact_at(&mut buffer, offset);
            slots.extend(buffer.as_chunks().0.iter().map(table::slot));
        }
        self.report_confinement(unheard, &slots, deliver);
        let (edges, mut gains) = (
            instrument::edges(&slots, &locked(&self.layouts)),
            BTreeMap::<_, u64>::new(),
        );
        let Seen {
            counts,
            missed: missed_before,
        } = &mut *locked(&self.seen);
        counts.resize(slots.len().max(counts.len()), 0);
        for ((slot, edge), seen) in slots.iter().zip(edges).zip(counts) {
            if let Some(edge) = edge.filter(|_| slot.count > *seen) {
                let gain = gains.entry(edge).or_default();
                *gain = gain.saturating_add(slot.count - std::mem::replace(seen, slot.count));
            }
        }
        let missed = missed.saturating_sub(std::mem::replace(missed_before, missed));
        if is_kept && (missed > 0 || !gains.is_empty()) {
            let (table, first, time) = (self.number, self.first.clone(), machine::monotonic_now());
            deliver(CallUpdate::Counts(Counts {
                table,
                first,
                time,
                edges: gains.into_iter().collect(),
                missed,
            }));
        }
    }
}

impl Tables {
    pub fn new(is_counting: bool) -> Self {
        Self {
            live: Mutex::default(),
            is_counting: is_counting.into(),
            count: AtomicU32::new(0),
        }
    }

    pub fn is_counting(&self) -> bool {
        self.is_counting.load(Relaxed)
    }

    /// Only the slots that are used take memory.
    pub fn create(&self, first: Process, is_wanted: bool, size: u64) -> std::io::Result<Table> {
        let file = File::from(memfd_create(
            "sampler-counters",
            MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
        )?);
        file.set_len(size)?;
        fcntl(
            &file,
            FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW),
        )?;
        let (number, layouts) = (
            self.count.fetch_add(1, Relaxed),
            Mutex::new(vec![Vec::new()]),
        );
        Ok(Table {
            number,
            file,
            home: 0,
            is_wanted,
            layouts,
            modules: Mutex::default(),
            first,
            size,
            seen: Mutex::default(),
        })
    }

    /// It has to be mapped already.
    pub fn add(&self, table: Arc<Table>) {
        locked(&self.live).push(table);
    }

    pub fn of(&self, tid: i32) -> Option<Arc<Table>> {
        let number = proc::mappings(tid)
            .code
            .iter()
            .find_map(|map| map.numbered(AGENT_NAME))?;
        locked(&self.live)
            .iter()
            .find(|table| table.number == number)
            .cloned()
    }

    pub fn harvest_all(&self, counts_from_now: Option<bool>, deliver: &dyn Fn(CallUpdate)) {
        let tables = locked(&self.live);
        tables
            .iter()
            .for_each(|table| table.harvest(self.is_counting(), deliver));
        self.is_counting
            .store(counts_from_now.unwrap_or(self.is_counting()), Relaxed);
    }

    /// Reads the tables that no process maps any more for the last time. Only those can be sealed
    /// against writing.
    pub fn sweep(&self, deliver: &dyn Fn(CallUpdate)) {
        let mut tables = locked(&self.live);
        let abandoned = tables.extract_if(.., |table| {
            fcntl(&table.file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_WRITE)).is_ok()
        });
        for table in abandoned {
            table.harvest(self.is_counting(), deliver);
            deliver(CallUpdate::TableClosed(table.number));
        }
    }
}
