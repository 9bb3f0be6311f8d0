//! The frames in one process's generated code, which get their names when its runtime gets round to
//! giving them.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use super::locate;
use super::recorded_machine::RecordedMachine;
use super::segment::Segment;
use crate::address::RuntimeAddress;
use crate::machine;
use crate::profile::{Frame, FrameId};
use crate::records::{Map, Stamp};
use crate::sampler::{descriptors, living_thread, status_field};
use crate::symbolize::{GeneratedCode, JitHome, MapOwner};
use crate::text::Text;
use crate::untrusted;
use crate::unwind::{Rules, Site};

/// The files are looked at again when samples are this many nanoseconds newer than the last look.
const REFRESH_INTERVAL: u64 = 2_000_000;

/// How many frames without a name a process carries into the next segment. The newest are kept.
const MOST_UNNAMED: usize = 100_000;

/// The code that was at an address when it was first sampled.
struct JitFrame {
    address: RuntimeAddress,
    time: u64,
    version: u32,
    /// The number of the entry that named it, and that name.
    name: Option<(u64, Text)>,
    /// The segment has it, but not its name.
    is_due: bool,
}

pub struct Generated {
    code: GeneratedCode,
    root: PathBuf,
    uid: Option<u32>,
    fresh_until: u64,
    /// Those of this segment, and those of earlier ones that still lack a name: a JVM gives none
    /// until it ends.
    frames: Vec<JitFrame>,
    /// The position in `frames` of the code that is at each address now.
    current: FxHashMap<RuntimeAddress, usize>,
    sites: FxHashMap<RuntimeAddress, Site>,
    /// How many entries had been read when names were last given out.
    entries_seen: u64,
    has_due: bool,
}

impl Generated {
    /// `started` is when the process began, in nanoseconds since 1970.
    pub fn new(
        stamp: Stamp,
        started: i64,
        recorded: Option<&RecordedMachine>,
        ancestors: &[MapOwner],
    ) -> Self {
        let (home, root) = match recorded {
            Some(recorded) => (recorded.jit_home(stamp.pid), "/".into()),
            None => {
                let root = crate::sampler::root_of(stamp.tid);
                (live_home(stamp, started, &root), root)
            }
        };
        let (uid, mut code) = (home.uid, GeneratedCode::new(home));
        ancestors
            .iter()
            .for_each(|&ancestor| code.inherit(ancestor));
        let (frames, current, sites) = Default::default();
        Self {
            code,
            root,
            uid,
            fresh_until: 0,
            frames,
            current,
            sites,
            entries_seen: 0,
            has_due: false,
        }
    }

    pub fn owner(&self) -> MapOwner {
        self.code.owner()
    }

    pub fn is_dump(map: &Map) -> bool {
        let name = map.path.base_name();
        name.bytes().starts_with(b"jit-") && name.bytes().ends_with(b".dump")
    }

    pub fn use_dump(&mut self, map: &Map) {
        let path = untrusted::under(&self.root, map.path.as_path());
        let is_its_own = |file: &File| {
            file.metadata()
                .is_ok_and(|found| self.uid.is_none_or(|uid| found.uid() == uid))
        };
        if let Some(file) = untrusted::open_unlinked(&path).ok().filter(is_its_own) {
            self.code.use_dump(file);
        }
    }

    pub fn site(
        &mut self,
        address: RuntimeAddress,
        time: u64,
        rules: &mut Rules,
        segment: &mut Segment,
    ) -> Site {
        let is_new = || !self.sites.contains_key(&address);
        if time > self.fresh_until
            || (time > self.fresh_until.saturating_sub(REFRESH_INTERVAL) && is_new())
        {
            let now = machine::monotonic_now();
            self.code.refresh(now);
            self.fresh_until = now + REFRESH_INTERVAL;
        }
        self.forget_reused(time);
        if let Some(site) = self.sites.get(&address) {
            return *site;
        }
        let frame = self.frame(address, time, segment);
        let rule = match self.code.at(address, time) {
            Some(entry) => {
                let (start, end) = (entry.range.start.0, entry.range.end.0);
                rules.for_generated_code(entry.name.bytes(), address.0 - start, end - start)
            }
            None => rules.for_generated_code(&[], address.0, 0),
        };
        *self.sites.entry(address).or_insert(Site {
            frame,
            function: frame.0,
            rule,
        })
    }

    fn forget_reused(&mut self, time: u64) {
        let reused = self.code.take_reused(time);
        if !reused.is_empty() {
            self.sites.retain(|address, _| !reused.contains(*address));
            self.current.retain(|address, _| !reused.contains(*address));
        }
    }

    pub fn frame(&mut self, address: RuntimeAddress, time: u64, segment: &mut Segment) -> FrameId {
        static VERSIONS: AtomicU32 = AtomicU32::new(1);
        let index = *self.current.entry(address).or_insert_with(|| {
            let version = VERSIONS.fetch_add(1, Relaxed);
            self.frames.push(JitFrame {
                address,
                time,
                version,
                name: None,
                is_due: true,
            });
            self.frames.len() - 1
        });
        (self.frames[index].is_due, self.has_due) = (true, true);
        let module = segment.generated_module();
        segment.frame_named_later(Frame {
            module,
            address: address.0,
            version: self.frames[index].version,
        })
    }

    /// Gives names to the new frames, and better ones to the old if the runtime has said more. No
    /// sample from before `latest` will come.
    pub fn publish(&mut self, latest: u64, segment: &mut Segment) {
        if self.frames.is_empty() {
            return;
        }
        self.code.refresh(machine::monotonic_now());
        let has_new_entries = std::mem::replace(&mut self.entries_seen, self.code.entries_read())
            != self.entries_seen;
        if !std::mem::take(&mut self.has_due) && !has_new_entries {
            return;
        }
        let mut named = Vec::new();
        for frame in self
            .frames
            .iter_mut()
            .filter(|frame| frame.is_due || has_new_entries)
        {
            // The entry that gave a name may have been dropped since, and only a later one can
            // overrule it.
            let found = self.code.at(frame.address, frame.time);
            let named_entry = found.filter(|entry| !entry.name.bytes().is_empty());
            let better = named_entry.filter(|entry| {
                frame
                    .name
                    .as_ref()
                    .is_none_or(|(number, _)| entry.number > *number && entry.since <= frame.time)
            });
            if let Some(entry) = better {
                frame.name = Some((entry.number, entry.name.clone()));
            }
            if std::mem::take(&mut frame.is_due) || better.is_some() {
                named.push(&*frame);
            }
        }
        if !named.is_empty() {
            let module = segment.generated_module();
            let with_id = |&JitFrame {
                               address,
                               version,
                               ref name,
                               ..
                           }: &JitFrame| {
                let frame = segment.frame_named_later(Frame {
                    module,
                    address: address.0,
                    version,
                });
                (frame, name.as_ref().map(|(_, name)| name.clone()))
            };
            let names: Vec<_> = named.into_iter().map(with_id).collect();
            segment.name_generated(module, &names);
        }
        self.forget_reused(latest);
        self.code.forget_replaced(latest);
    }

    /// Like [`Self::publish`], for the last time.
    pub fn finish(&mut self, latest: u64, segment: &mut Segment) {
        if !self.frames.is_empty() {
            self.code.refresh(machine::monotonic_now());
            self.code.finish(has_open);
            self.publish(latest, segment);
        }
    }

    pub fn forget_ids(&mut self) {
        let mut kept = Vec::new();
        self.sites = FxHashMap::default();
        for (index, frame) in std::mem::take(&mut self.frames).into_iter().enumerate() {
            let is_current = self.current.get(&frame.address) == Some(&index);
            if is_current && frame.name.is_none() {
                kept.push(frame);
            }
        }
        kept.drain(..kept.len().saturating_sub(MOST_UNNAMED));
        self.current = kept
            .iter()
            .enumerate()
            .map(|(index, frame)| (frame.address, index))
            .collect();
        self.frames = kept;
    }
}

/// Whether a process has a file of this name open, or that can't be ruled out.
fn has_open(pid: i32, name: &str) -> bool {
    living_thread(pid, pid).is_some_and(|tid| {
        descriptors(tid).is_none_or(|mut all| {
            all.any(|descriptor| descriptor.target.base_name().bytes() == name.as_bytes())
        })
    })
}

fn live_home(Stamp { pid, tid, .. }: Stamp, started: i64, root: &Path) -> JitHome {
    let flags = nix::libc::O_PATH | nix::libc::O_DIRECTORY | nix::libc::O_NOFOLLOW;
    let open_tmp = || {
        File::options()
            .read(true)
            .custom_flags(flags)
            .open(root.join("tmp"))
            .ok()
    };
    let number = |field, pick: fn(&str) -> Option<&str>| {
        pick(&status_field(tid, field)?)?.parse::<u32>().ok()
    };
    let uid = number("Uid", |uids| uids.split_whitespace().nth(3));
    JitHome {
        tmp: (root != Path::new("/")).then(open_tmp).flatten(),
        pid: number("NStgid", |pids| pids.split_whitespace().last()).map_or(pid, |pid| pid as i32),
        outer_pid: pid,
        uid: Some(uid.unwrap_or_else(|| nix::unistd::geteuid().as_raw())),
        clock_offset: machine::clock_offset(tid),
        started: started - locate::CLOCK_SLACK,
    }
}
