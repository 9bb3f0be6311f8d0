//! The kernel's tracepoints, as tracefs lists them.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use super::pmu::names_in;
use crate::pattern::Pattern;
use crate::sampler::syscalls::mount_privately;

/// Where tracefs is mounted, and where older systems have it.
pub const MOUNTS: [&str; 2] = ["/sys/kernel/tracing", "/sys/kernel/debug/tracing"];

pub struct Tracepoints {
    /// The folder `events`.
    folder: PathBuf,
    /// Keeps a mount of our own.
    _mount: Option<fs::File>,
}

impl Tracepoints {
    pub fn of_this_machine() -> Result<Self, String> {
        Self::find(&MOUNTS.map(PathBuf::from))
    }

    /// The error says why there are none, and ends with a hint.
    pub fn find(mounts: &[PathBuf]) -> Result<Self, String> {
        let mut forbidden = None;
        for mount in mounts {
            let folder = mount.join("events");
            match fs::read_dir(&folder) {
                Ok(_) => {
                    return Ok(Self {
                        folder,
                        _mount: None,
                    });
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    forbidden.get_or_insert(mount);
                }
                Err(_) => {}
            }
        }
        let mount = (mounts == MOUNTS.map(PathBuf::from)).then(|| mount_privately(c"tracefs"));
        if let Some(mount) = mount.flatten() {
            let folder = format!("/proc/self/fd/{}/events", mount.as_raw_fd()).into();
            return Ok(Self {
                folder,
                _mount: Some(mount),
            });
        }
        Err(match forbidden {
            Some(mount) => needs_privilege(mount),
            None => format!(
                "tracepoints need privilege, and tracefs isn't mounted\nhint: run sampler under sudo; \
                 a container also needs CAP_SYS_ADMIN, or the host's `mount -t tracefs none {}`",
                MOUNTS[0]
            ),
        })
    }

    /// Those that match, as `subsystem:name`. Either part may be a glob.
    pub fn matching(&self, subsystem: &str, name: &str) -> Vec<String> {
        let folders_in = |folder: &Path, pattern| {
            let (mut names, pattern) = (names_in(folder), Pattern::new(pattern));
            names.retain(|name| pattern.matches(&name.into()) && folder.join(name).is_dir());
            names
        };
        let of_subsystem = |subsystem: String| {
            let names = folders_in(&self.folder.join(&subsystem), name);
            names
                .into_iter()
                .map(move |name| format!("{subsystem}:{name}"))
        };
        let subsystems = folders_in(&self.folder, subsystem);
        subsystems.into_iter().flat_map(of_subsystem).collect()
    }

    /// Where a field is in a tracepoint's raw data.
    pub fn offset(&self, name: &str, field: &str) -> Option<usize> {
        let format =
            fs::read_to_string(self.folder.join(name.replace(':', "/")).join("format")).ok()?;
        let (_, rest) = format.split_once(&format!(" {field};\toffset:"))?;
        rest.split(';').next()?.parse().ok()
    }

    /// What `perf_event_open` knows one of those by.
    pub fn id(&self, name: &str) -> Result<u64, String> {
        match fs::read_to_string(self.folder.join(name.replace(':', "/")).join("id")) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                Err(needs_privilege(&self.folder))
            }
            text => text
                .ok()
                .and_then(|id| id.trim().parse().ok())
                .ok_or_else(|| {
                    format!("perf events can't use {name}\nhint: choose another tracepoint")
                }),
        }
    }
}

fn needs_privilege(folder: &Path) -> String {
    format!(
        "tracepoints need privilege: this user may not read {}\nhint: run sampler under sudo; \
         `record --wall` and `stat` show waits and switches without it",
        folder.display()
    )
}
