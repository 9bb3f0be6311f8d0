//! The frames in one process's generated code, which get their names when its runtime gets round to giving them.

use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use rustc_hash::FxHashMap;

use super::locate;
use super::output::Output;
use super::past::Past;
use crate::address::RuntimeAddress;
use crate::profile::{FrameId, ModuleId};
use crate::records::{Map, Stamp};
use crate::sampler::status_field;
use crate::symbolize::{Forebear, GeneratedCode, JitHome};
use crate::text::Text;
use crate::untrusted;
use crate::unwind::{Rules, Site};

/// The files are looked at again when samples are this many nanoseconds newer than the last look.
const FRESHNESS: u64 = 2_000_000;

struct Sighting {
    frame: FrameId,
    address: RuntimeAddress,
    time: u64,
    /// The name that the recording has for it.
    name: Option<Text>,
}

pub struct Generated {
    code: GeneratedCode,
    root: std::path::PathBuf,
    uid: Option<u32>,
    fresh_until: u64,
    sites: FxHashMap<RuntimeAddress, Site>,
    module: Option<ModuleId>,
    sightings: Vec<Sighting>,
    /// How many sightings and entries there were when names were last given out.
    published: (usize, usize),
}

impl Generated {
    /// `started` is when the process began, in nanoseconds since 1970.
    pub fn new(Stamp { pid, tid, .. }: Stamp, started: i64, past: Option<&Past>) -> Self {
        if let Some(past) = past {
            return Self::at(past.jit_home(pid), "/".into());
        }
        let root = crate::sampler::root_of(tid);
        let flags = nix::libc::O_PATH | nix::libc::O_DIRECTORY | nix::libc::O_NOFOLLOW;
        let tmp = (root != Path::new("/"))
            .then(|| File::options().read(true).custom_flags(flags).open(root.join("tmp")).ok())
            .flatten();
        let number = |field, pick: fn(&str) -> Option<&str>| pick(&status_field(tid, field)?)?.parse::<u32>().ok();
        let inner_pid = number("NStgid", |pids| pids.split_whitespace().last()).map_or(pid, |pid| pid as i32);
        let uid =
            number("Uid", |uids| uids.split_whitespace().nth(3)).unwrap_or_else(|| nix::unistd::geteuid().as_raw());
        let clock_offset = crate::machine::clock_offset(tid);
        Self::at(
            JitHome { tmp, pid: inner_pid, uid: Some(uid), clock_offset, started: started - locate::CLOCK_SLACK },
            root,
        )
    }

    fn at(home: JitHome, root: std::path::PathBuf) -> Self {
        Self {
            root,
            uid: home.uid,
            code: GeneratedCode::new(home),
            fresh_until: 0,
            sites: FxHashMap::default(),
            module: None,
            sightings: Vec::new(),
            published: (0, 0),
        }
    }

    pub fn as_forebear(&self) -> Forebear {
        self.code.as_forebear()
    }

    pub fn inherit(&mut self, forebear: Forebear) {
        self.code.inherit(forebear);
    }

    pub fn is_dump(map: &Map) -> bool {
        let name = map.path.base_name();
        name.bytes().starts_with(b"jit-") && name.bytes().ends_with(b".dump")
    }

    pub fn use_dump(&mut self, map: &Map) {
        let path = untrusted::under(&self.root, map.path.as_path());
        let is_its_own = |file: &File| file.metadata().is_ok_and(|found| self.uid.is_none_or(|uid| found.uid() == uid));
        if let Some(file) = untrusted::open_unlinked(&path).ok().filter(is_its_own) {
            self.code.use_dump(file);
        }
    }

    pub fn site(
        &mut self,
        address: RuntimeAddress,
        time: u64,
        module: ModuleId,
        rules: &mut Rules,
        output: &mut Output,
    ) -> Site {
        if time > self.fresh_until
            || (time > self.fresh_until.saturating_sub(FRESHNESS) && !self.sites.contains_key(&address))
        {
            let now = crate::machine::monotonic_now();
            self.code.refresh(now);
            self.fresh_until = now + FRESHNESS;
        }
        while let Some(reused) = self.code.take_reused(time) {
            self.sites.retain(|address, _| !reused.contains(address));
        }
        *self.sites.entry(address).or_insert_with(|| {
            let frame = output.frame_named_later(module, address.0);
            self.module = Some(module);
            self.sightings.push(Sighting { frame, address, time, name: None });
            let (name, start, end) = self
                .code
                .at(address, time)
                .map_or((&[][..], 0, 0), |entry| (entry.name.bytes(), entry.range.start.0, entry.range.end.0));
            Site { frame, function: frame.0, rule: rules.for_generated_code(name, address.0 - start, end - start) }
        })
    }

    /// Gives names to the new frames, and better ones to the old if the runtime has said more.
    pub fn publish(&mut self, output: &mut Output) {
        let Some(module) = self.module else { return };
        self.code.refresh(crate::machine::monotonic_now());
        let (first_new, entries) =
            std::mem::replace(&mut self.published, (self.sightings.len(), self.code.entry_count()));
        let first = if entries == self.code.entry_count() { first_new } else { 0 };
        let mut names = Vec::new();
        for (index, sighting) in self.sightings.iter_mut().enumerate().skip(first) {
            let name = self.code.at(sighting.address, sighting.time).map(|entry| &entry.name);
            if index >= first_new || name != sighting.name.as_ref() {
                sighting.name = name.cloned();
                names.push((sighting.frame, sighting.name.clone()));
            }
        }
        output.name_generated(module, names);
    }
}
