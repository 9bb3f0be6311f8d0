//! One program run by one pid: its threads, its mappings and its generated code.

use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::generated::Generated;
use super::lifetime::Lifetime;
use super::modules::{Loaded, Modules};
use super::moved::MovedCode;
use super::recorded_machine::RecordedMachine;
use super::recover::ThreadStacks;
use super::segment::Segment;
use super::settings::Settings;
use super::space::{AddressSpace, Backing};
use crate::address::RuntimeAddress;
use crate::machine;
use crate::pattern::{LONGEST_TASK_NAME, Pattern};
use crate::profile::{
    self, Caveat, Engine, Life, ProcessName, ProcessRow, ThreadId, ThreadName, ThreadRow,
};
use crate::records::{Map, Stamp};
use crate::sampler::{self, AGENT_NAME, STUBS_NAME};
use crate::symbolize::MapOwner;
use crate::text::Text;

const MOST_ANCESTOR_MAPS: usize = 8;

/// A process is asked what it still has mapped when its mappings have doubled, and grown by this
/// many.
const MAPPINGS_BETWEEN_CHECKS: usize = 256;
/// Or when it has mapped images of this size that only we may be keeping in existence.
const NAMELESS_BETWEEN_CHECKS: usize = 16 << 20;

#[derive(Default)]
pub struct Process {
    pub pid: i32,
    pub name: Text,
    /// Shared with the parent until either maps something.
    pub space: Rc<AddressSpace>,
    pub generated: Option<Box<Generated>>,
    /// The processes that it was forked from whose generated code it has, the earliest first.
    pub ancestor_maps: Vec<MapOwner>,
    /// When it was forked, on the records' clock; 0 if that was before the recording.
    pub forked_at: u64,
    /// Between an exec and the program's first instruction, the user registers still belong to the
    /// old program.
    pub is_starting: bool,
    pub threads: FxHashMap<i32, Thread>,
    /// Whether `--process` keeps it, once that has been asked.
    is_wanted: Option<bool>,
    pub lifetime: Lifetime,
    /// Given when it first appears in the recording.
    serial: Option<u64>,
    /// Whether it has more there than its life.
    is_recorded: bool,
    checked_mappings: usize,
    /// The size of the images without a name that it has mapped since.
    nameless_size: usize,
    listing: Option<Listing>,
    moved: MovedCode,
}

#[derive(Default)]
pub struct Thread {
    pub name: Text,
    pub stacks: ThreadStacks,
    pub exited: Option<u64>,
    serial: Option<u64>,
    id: Option<ThreadId>,
}

/// The mappings that `/proc` listed, which are ahead of the records.
struct Listing {
    while_read: Range<u64>,
    code: Vec<Range<u64>>,
    used: Vec<Range<u64>>,
}

/// For a process or a thread, in all the segments that have it. Never 0.
pub fn new_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

impl Thread {
    pub fn new(name: Text) -> Self {
        Self {
            name,
            ..Self::default()
        }
    }
}

impl Process {
    pub fn new(pid: i32, name: Text) -> Self {
        Self {
            pid,
            name,
            ..Self::default()
        }
    }

    /// Another that starts with this one's code.
    pub fn inherited_by(&self, pid: i32, name: Text, forked_at: u64) -> Self {
        let nearest =
            &self.ancestor_maps[self.ancestor_maps.len().saturating_sub(MOST_ANCESTOR_MAPS)..];
        let ancestor_maps = nearest
            .iter()
            .copied()
            .chain(self.generated.as_deref().map(Generated::owner))
            .collect();
        let checked_mappings = self.checked_mappings;
        Self {
            space: self.space.clone(),
            ancestor_maps,
            forked_at,
            checked_mappings,
            moved: self.moved.clone(),
            ..Self::new(pid, name)
        }
    }

    pub fn is_recorded(&self) -> bool {
        self.is_recorded
    }

    /// Brings its life in the segment up to date. `end` is when it was replaced, if it was. Of a
    /// whole machine's processes, only those with samples are told of.
    pub fn write_life(&mut self, end: Option<u64>, settings: &Settings, segment: &mut Segment) {
        let is_told = self.is_recorded
            || (settings.run.follows_tasks
                && self.lifetime.threads > 0
                && self.is_wanted(&settings.processes));
        if self.pid <= 0 || !is_told {
            return;
        }
        let mut exits = self.threads.values().map(|thread| thread.exited);
        let exited = exits.try_fold(None, |last: Option<u64>, exit| Some(last.max(Some(exit?))));
        let end = exited.flatten().or(end);
        let life = Life {
            pid: self.pid,
            name: self.name.clone(),
            ..Life::default()
        };
        let serial = *self.serial.get_or_insert_with(new_serial);
        self.lifetime.write(serial, life, end, segment);
    }

    pub fn row(&mut self) -> ProcessRow {
        self.is_recorded = true;
        let serial = *self.serial.get_or_insert_with(new_serial);
        ProcessRow {
            serial,
            process: profile::Process {
                pid: self.pid,
                name: self.name.clone(),
            },
        }
    }

    /// A thread's id in the segment, and its state.
    #[inline]
    pub fn thread(&mut self, tid: i32, segment: &mut Segment) -> (ThreadId, &mut Thread) {
        let thread = self
            .threads
            .entry(tid)
            .or_insert_with(|| Thread::new(self.name.clone()));
        let id = *thread.id.get_or_insert_with(|| {
            self.is_recorded = true;
            let serial = *self.serial.get_or_insert_with(new_serial);
            let process = profile::Process {
                pid: self.pid,
                name: self.name.clone(),
            };
            let process = segment.process(&ProcessRow { serial, process });
            let serial = *thread.serial.get_or_insert_with(new_serial);
            segment.thread(ThreadRow {
                serial,
                thread: profile::Thread {
                    process,
                    tid,
                    name: thread.name.clone(),
                },
            })
        });
        (id, thread)
    }

    pub fn rename_thread(&mut self, tid: i32, name: Text, segment: &mut Segment) {
        let thread = self.threads.entry(tid).or_default();
        thread.name = name.clone();
        if thread.serial.is_some() {
            let (thread, _) = self.thread(tid, segment);
            segment.push(ThreadName { thread, name });
        }
    }

    pub fn rename(&mut self, name: Text, segment: &mut Segment) {
        if self.is_recorded() && name != self.name {
            let process = segment.process(&self.row());
            segment.push(ProcessName {
                process,
                name: name.clone(),
            });
        }
        (self.name, self.is_wanted) = (name, None);
    }

    pub fn is_wanted(&mut self, patterns: &[Pattern]) -> bool {
        *self.is_wanted.get_or_insert_with(|| {
            patterns.is_empty()
                || patterns
                    .iter()
                    .any(|pattern| pattern.matches_task(&self.name))
        })
    }

    /// Most forks exec before they are sampled, so the maps are only opened when they are needed.
    pub fn open_generated(
        &mut self,
        stamp: Stamp,
        settings: &Settings,
        recorded: Option<&RecordedMachine>,
    ) -> &mut Generated {
        self.generated.get_or_insert_with(|| {
            let started = settings.calendar_time(self.forked_at).unwrap_or(0);
            Box::new(Generated::new(
                stamp,
                started,
                recorded,
                &self.ancestor_maps,
            ))
        })
    }

    pub fn map(
        &mut self,
        stamp: Stamp,
        map: &Map,
        settings: &Settings,
        modules: &mut Modules,
        segment: &mut Segment,
    ) {
        if map.length == 0 || map.end().0 >> 63 != 0 {
            return;
        }
        if modules.finder.was_overtaken_by(stamp, map) {
            let name = map.plain_path().base_name();
            segment.push(Caveat(
                format!(
                    "{name} was replaced before it could be copied from memory, so some of its \
                     names may be those of the next; link it with --build-id"
                )
                .into(),
            ));
        }
        let is_dump = Generated::is_dump(map);
        let loaded = match (map.numbered(AGENT_NAME), map.numbered(STUBS_NAME)) {
            (Some(_), _) => Loaded::certain(Backing::Agent),
            (_, Some(number)) => Loaded::certain(Backing::Stubs(number)),
            _ if is_dump => Loaded::certain(Backing::Generated),
            _ => modules.load(stamp, map, settings.calendar_time(stamp.time)),
        };
        if let Backing::Generated = loaded.backing {
            let generated = self.open_generated(stamp, settings, modules.recorded.as_deref());
            if is_dump {
                return generated.use_dump(map);
            }
        }
        // The kernel cuts a name short, and the program's file has the rest.
        let file_name = map.plain_path().base_name();
        if self.name.bytes().len() == LONGEST_TASK_NAME
            && file_name.bytes().starts_with(self.name.bytes())
        {
            self.rename(file_name, segment);
        }
        let range = map.start..map.end();
        if loaded.may_be_moved {
            let is_listed = stamp.time == 0 || settings.run.engine == Engine::Timer;
            let mut replaced: Vec<_> = self.space.within(range.clone()).collect();
            replaced.retain(|mapping| mapping.backing.module().is_some());
            if replaced.is_empty() && is_listed {
                replaced = modules.replaced_by(stamp, map);
            }
            self.moved.note(map, replaced);
        } else {
            self.moved.forget(range.clone());
        }
        if let Some(module) = loaded.backing.module()
            && let Some(image) = module.borrow().image()
            && image.checksum().is_some()
        {
            self.nameless_size = self.nameless_size.saturating_add(image.bytes().len());
        }
        Rc::make_mut(&mut self.space).insert(loaded.as_mapping(map, stamp.time));
        if loaded.starts_within(map) {
            for mapping in modules.further_members(stamp, map, loaded) {
                Rc::make_mut(&mut self.space).insert(mapping);
            }
        }
        if self.moved.is_missing_any(range.clone()) {
            self.restore_moved_code(stamp, range, modules);
        }
        if modules.is_live() {
            self.forget_unmapped(stamp);
        }
    }

    /// Comes before each sample is unwound.
    #[inline]
    pub fn follow_moved_code(&mut self, stamp: Stamp, modules: &Modules, segment: &mut Segment) {
        if self.moved.is_due(stamp.time) {
            self.restore_moved_code(stamp, AddressSpace::EVERYWHERE, modules);
            if let Some(problem) = self.moved.take_problem() {
                segment.push(Caveat(problem.into()));
            }
        }
    }

    #[cold]
    fn restore_moved_code(
        &mut self,
        stamp: Stamp,
        range: Range<RuntimeAddress>,
        modules: &Modules,
    ) {
        for mapping in self.moved.take_found(stamp, range, modules) {
            Rc::make_mut(&mut self.space).insert(mapping);
        }
    }

    /// The kernel doesn't report unmapping, and a plugin's address needn't ever be used again.
    fn forget_unmapped(&mut self, stamp: Stamp) {
        let is_due = |listing: &mut Listing| listing.while_read.end <= stamp.time;
        if let Some(Listing {
            while_read,
            code,
            used,
        }) = self.listing.take_if(is_due)
        {
            Rc::make_mut(&mut self.space).retain(|mapping| {
                // A runtime makes its code writable and executable in turn.
                let listed = if let Backing::Module(_) = mapping.backing {
                    &code
                } else {
                    &used
                };
                let next = listed.get(listed.partition_point(|range| range.end <= mapping.start.0));
                let is_listed = next.is_some_and(|range| range.start < mapping.end.0);
                is_listed || listed.is_empty() || mapping.since >= while_read.start
            });
            self.checked_mappings = self.space.count();
        } else if self.listing.is_none()
            && (self.space.count() > 2 * self.checked_mappings + MAPPINGS_BETWEEN_CHECKS
                || self.nameless_size > NAMELESS_BETWEEN_CHECKS)
        {
            self.nameless_size = 0;
            let (start, found) = (machine::monotonic_now(), sampler::mappings(stamp.tid));
            let code = found
                .code
                .iter()
                .map(|map| map.start.0..map.start.0.saturating_add(map.length))
                .collect();
            self.listing = Some(Listing {
                while_read: start..machine::monotonic_now(),
                code,
                used: found.used,
            });
        }
    }

    /// It or the recording has ended, so its generated code gets the last of its names.
    pub fn finish(&mut self, latest: u64, segment: &mut Segment) {
        if let Some(generated) = &mut self.generated {
            generated.finish(latest, segment);
        }
    }

    /// Joins its cut stacks, names its generated code, and forgets its ids. `latest` is the time of
    /// the latest input.
    pub fn close_segment(&mut self, latest: u64, segment: &mut Segment) {
        for thread in self.threads.values_mut() {
            std::mem::take(&mut thread.stacks).finish(&mut segment.stacks);
            thread.id = None;
        }
        self.lifetime.forget_segment();
        if let Some(generated) = &mut self.generated {
            generated.publish(latest, segment);
            generated.forget_ids();
        }
    }
}
