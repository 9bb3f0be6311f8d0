//! Finds the code of a run that is over, and perhaps was on another machine. A file that may not
//! match is only used if the user points to it.

use std::cell::LazyCell;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use nix::sys::stat::{major, minor};

use super::locate::CLOCK_SLACK;
use crate::elf::Image;
use crate::perf_data::{ClockPair, Features};
use crate::profile::{Module, ModuleKind};
use crate::records::{FileIdentity, Map};
use crate::symbolize::{Binary, JitHome, RecordedKernel, Search};
use crate::text::Text;
use crate::text::os_text;
use crate::{machine, sampler, untrusted};

pub struct RecordedMachine {
    search: Search,
    features: Features,
    /// When the recording was last written, in nanoseconds since 1970, and by whom.
    written: i64,
    owner: u32,
    /// One moment by the calendar and on the records' clock, supposing that they are from this
    /// boot.
    clocks: LazyCell<Option<ClockPair>>,
    pub kernel: RecordedKernel,
}

impl RecordedMachine {
    pub fn new(
        search: Search,
        features: Features,
        has_default_clock: bool,
        written: u64,
        owner: u32,
    ) -> Self {
        let read: fn() -> _ = || {
            sampler::perf_clock_now().map(|clock| ClockPair {
                calendar: machine::calendar_now(),
                clock,
            })
        };
        let clocks = LazyCell::new(if has_default_clock { read } else { || None });
        let mut machine = Self {
            search,
            features,
            written: written as i64,
            owner,
            clocks,
            kernel: RecordedKernel::default(),
        };
        machine.kernel.is_our_release =
            machine.is_same(|system| system.release(), &machine.features.release) == Some(true);
        machine
    }

    /// Whether the recording machine was like this one in some respect, if that is known.
    fn is_same(
        &self,
        ours: fn(&nix::sys::utsname::UtsName) -> &std::ffi::OsStr,
        theirs: &Option<Text>,
    ) -> Option<bool> {
        Some(os_text(ours(&nix::sys::utsname::uname().ok()?)) == *theirs.as_ref()?)
    }

    fn is_our_host(&self) -> Option<bool> {
        self.is_same(|system| system.nodename(), &self.features.host)
    }

    /// `time` is that of the mapping's record. The error is the reason, worded for the user.
    pub fn open(&self, map: &Map, time: u64) -> Result<Binary, String> {
        let module = Module {
            path: map.plain_path(),
            ..Module::special(ModuleKind::UnreadFile)
        };
        self.open_verified(map, time)
            .or_else(|reason| match map.identity {
                FileIdentity::BuildId(_) => Err(reason),
                _ => self
                    .search
                    .on_trust(&module, |image| image.has_mapping(map.offset, map.length))
                    .unwrap_or(Err(reason)),
            })
    }

    fn open_verified(&self, map: &Map, time: u64) -> Result<Binary, String> {
        let path = map.plain_path();
        let is_vdso = path.bytes() == b"[vdso]";
        match &map.identity {
            FileIdentity::BuildId(id) => {
                let own = is_vdso
                    .then(Binary::own_vdso)
                    .and_then(Result::ok)
                    .filter(|own| own.image.build_id() == id);
                let module = Module {
                    path,
                    build_id: id.clone(),
                    ..Module::special(ModuleKind::File)
                };
                own.map_or_else(|| self.search.code_and_names(&module), Ok)
            }
            _ if is_vdso => {
                let is_ours = self.features.release.is_none() || self.kernel.is_our_release;
                let is_ours = is_ours
                    && self.is_our_host() != Some(false)
                    && self.is_since_boot()
                    && map.start.0 >> 32 != 0;
                if is_ours {
                    Binary::own_vdso()
                } else {
                    Err("it is from another kernel".to_owned())
                }
            }
            &FileIdentity::Inode {
                device,
                inode,
                generation,
            } => {
                let file = untrusted::open_regular(path.as_path())
                    .map_err(|error| format!("{path} can't be read: {error}"))?;
                if !self.is_unchanged(&file, device, inode, generation, time) {
                    return Err(format!(
                        "{path} is not the file that ran, or it can't be shown to be; record with \
                         --buildid-mmap, or vouch for it with --symbols"
                    ));
                }
                Ok(Binary::new(
                    Arc::new(Image::from_file(&file, path.as_path())?),
                    path.as_path().to_owned(),
                    "/".into(),
                ))
            }
            FileIdentity::Unknown => Err("perf noted no build id, so no file can be shown to be \
                                          the one that ran; --symbols vouches for one"
                .to_owned()),
        }
    }

    /// A rebuilt file often gets the number of the one that it replaces, but never its generation.
    fn is_unchanged(
        &self,
        file: &File,
        device: (u32, u32),
        inode: u64,
        generation: u64,
        time: u64,
    ) -> bool {
        let Ok(found) = file.metadata() else {
            return false;
        };
        // The kernel reports the device that lies under an overlay or a btrfs volume.
        let is_here = (major(found.dev()) as u32, minor(found.dev()) as u32) == device
            || self.is_our_host() == Some(true);
        let is_reused = generation != 0
            && sampler::inode_generation(file).is_some_and(|now| now != generation as u32);
        let written = machine::modified(&found).min(machine::changed(&found));
        is_here
            && found.ino() == inode
            && !is_reused
            // perf's cache makes a link to the file when it has finished, which counts as a change.
            && machine::changed(&found) <= self.written.saturating_add(CLOCK_SLACK)
            && written <= self.latest(time).saturating_add(CLOCK_SLACK)
    }

    /// The latest that a record can be from, by the calendar. A pipe or a copy says nothing of that
    /// by its own age. Reckoning with the wrong boot, or across a suspension, only gives a later
    /// time.
    fn latest(&self, time: u64) -> i64 {
        /// NTP steers the calendar by at most one part in this many.
        const DRIFT: u64 = 2000;
        let by_clock = self
            .features
            .clock
            .or(*self.clocks)
            .filter(|_| time != 0)
            .map(|ClockPair { calendar, clock }| {
                calendar
                    .wrapping_add(time)
                    .wrapping_sub(clock)
                    .saturating_add(time.abs_diff(clock) / DRIFT) as i64
            });
        by_clock.map_or(self.written, |latest| latest.min(self.written))
    }

    fn is_since_boot(&self) -> bool {
        self.written >= machine::calendar_now().saturating_sub(machine::monotonic_now()) as i64
    }

    /// A pid only leads to the right perf map on the same machine, before it has been started
    /// again.
    pub fn jit_home(&self, pid: i32) -> JitHome {
        let is_here = self.is_our_host() != Some(false) && self.is_since_boot();
        // Root may have recorded anyone, and the file doesn't say whose a process was.
        let uid = Some(self.owner).filter(|&owner| owner != 0);
        JitHome {
            tmp: None,
            pid,
            outer_pid: pid,
            uid,
            started: if is_here { 0 } else { i64::MAX },
            clock_offset: 0,
        }
    }
}
