//! Asks about running processes: their state and memory, and what the kernel would have reported
//! since they began.
//!
//! procfs-core parses what it can. It has nothing for `fdinfo`, `environ` or `auxv`, and each other
//! parser here says why it exists.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, IoSliceMut, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;

use crate::address::{FileOffset, RuntimeAddress};
use crate::pattern::Pattern;
use crate::records::{FileIdentity, Input, Map, Record, Stamp, Words};
use crate::text::{Text, os_text};

fn numbers_in(folder: &str) -> Vec<i32> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok())
        .collect()
}

pub fn all_processes() -> Vec<i32> {
    numbers_in("/proc")
}

pub fn threads_of(pid: i32) -> Vec<i32> {
    numbers_in(&format!("/proc/{pid}/task"))
}

/// `/proc/PID/status`. The process's name is in there too, and needn't be UTF-8.
///
/// procfs-core refuses such a name, and is too slow for the timer engine, which asks for a field
/// while a thread is stopped.
pub struct Status(Vec<u8>);

impl Status {
    pub fn read(pid: impl std::fmt::Display) -> Option<Self> {
        // The file claims to be empty, so it would be read in tiny steps.
        let mut bytes = Vec::with_capacity(4096);
        File::open(format!("/proc/{pid}/status"))
            .ok()?
            .take(1 << 20)
            .read_to_end(&mut bytes)
            .ok()?;
        Some(Self(bytes))
    }

    pub fn field(&self, name: &str) -> Option<String> {
        let mut lines = self.0.split(|&byte| byte == b'\n');
        let value =
            lines.find_map(|line| line.strip_prefix(name.as_bytes())?.strip_prefix(b":"))?;
        Some(String::from_utf8_lossy(value).trim().to_owned())
    }

    /// A set of signals or capabilities.
    pub fn bits(&self, name: &str) -> Option<u64> {
        u64::from_str_radix(&self.field(name)?, 16).ok()
    }
}

pub fn status_field(pid: impl std::fmt::Display, name: &str) -> Option<String> {
    Status::read(pid)?.field(name)
}

pub fn parent_of(pid: i32) -> Option<i32> {
    status_field(pid, "PPid")?.parse().ok()
}

pub fn task_name(pid: i32, tid: i32) -> Option<Text> {
    let line = fs::read(format!("/proc/{pid}/task/{tid}/comm")).ok()?;
    Some(line.strip_suffix(b"\n").unwrap_or(&line).into())
}

/// Those that `open` was given, such as `O_NONBLOCK`.
pub fn descriptor_flags(tid: i32, descriptor: i32) -> Option<i32> {
    let info = fs::read_to_string(format!("/proc/{tid}/fdinfo/{descriptor}")).ok()?;
    i32::from_str_radix(
        info.lines()
            .find_map(|line| line.strip_prefix("flags:"))?
            .trim(),
        8,
    )
    .ok()
}

/// A variable's values in the environment that a program started with, which may have it more than
/// once.
pub fn environment_values(pid: i32, name: &str) -> Vec<Text> {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let settings = environment.split(|&byte| byte == 0);
    settings
        .filter_map(|setting| {
            Some(
                setting
                    .strip_prefix(name.as_bytes())?
                    .strip_prefix(b"=")?
                    .into(),
            )
        })
        .collect()
}

/// An entry of a 64-bit program's auxiliary vector, such as `AT_EXECFN`.
pub fn auxiliary_value(tid: i32, wanted: u64) -> Option<u64> {
    let vector = fs::read(format!("/proc/{tid}/auxv")).ok()?;
    let words: Vec<_> = Words(vector.as_chunks().0).iter().collect();
    words
        .as_chunks()
        .0
        .iter()
        .find_map(|&[kind, value]| (kind == wanted).then_some(value))
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SystemCall {
    pub number: nix::libc::c_long,
    pub arguments: [u64; 6],
    pub sp: u64,
    pub pc: u64,
}

/// Where a blocked or stopped thread entered the kernel.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KernelEntry {
    Call(SystemCall),
    /// By a fault or an interrupt.
    Other {
        sp: u64,
        pc: u64,
    },
}

impl KernelEntry {
    /// For a task named as under `/proc`. `None` if it is running.
    pub fn read(task: impl std::fmt::Display) -> io::Result<Option<Self>> {
        Ok(Self::parse(&fs::read_to_string(format!(
            "/proc/{task}/syscall"
        ))?))
    }

    /// Outside a call the number is -1 and there are no arguments, which procfs-core refuses.
    fn parse(line: &str) -> Option<Self> {
        let (number, rest) = line.split_once(' ')?;
        let words = rest
            .split_whitespace()
            .map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        Some(match words.collect::<Option<Vec<_>>>()?[..] {
            [sp, pc] => Self::Other { sp, pc },
            [ref arguments @ .., sp, pc] => Self::Call(SystemCall {
                number: number.parse().ok()?,
                arguments: arguments.try_into().ok()?,
                sp,
                pc,
            }),
            _ => return None,
        })
    }
}

/// The one that a thread is blocked or stopped in.
pub fn system_call(tid: i32) -> Option<SystemCall> {
    match KernelEntry::read(tid).ok()?? {
        KernelEntry::Call(call) => Some(call),
        KernelEntry::Other { .. } => None,
    }
}

/// Whether running the file would change the user or the group, or grant capabilities.
pub fn gains_privilege(path: &Path) -> bool {
    let changes_ids = nix::libc::S_ISUID | nix::libc::S_ISGID;
    fs::metadata(path).is_ok_and(|found| found.is_file() && found.mode() & changes_ids != 0)
        || super::syscalls::has_capabilities(path)
}

/// In a pid namespace without a `/proc` of its own, every number would lead to some other process.
pub fn check_is_ours() -> Result<()> {
    let is_ours = fs::read_link("/proc/self")
        .is_ok_and(|link| link == Path::new(&std::process::id().to_string()));
    ensure!(
        is_ours,
        "/proc is missing, or shows another pid namespace than the recorder's\nhint: mount one, \
         as `unshare --mount-proc` does"
    );
    Ok(())
}

/// Each thread of a target takes some. Gives what puts the limit back, for a command that is yet to
/// be forked.
pub fn allow_most_descriptors() -> impl FnOnce() {
    let limits = getrlimit(Resource::RLIMIT_NOFILE);
    let set = |soft, hard| _ = setrlimit(Resource::RLIMIT_NOFILE, soft, hard);
    limits.into_iter().for_each(|(_, hard)| set(hard, hard));
    move || limits.into_iter().for_each(|(soft, hard)| set(soft, hard))
}

pub fn is_in_pid_namespace() -> bool {
    /// `PROC_PID_INIT_INO`
    const FIRST: u64 = 0xefff_fffc;
    fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() != FIRST)
}

/// A thread's number in each pid namespace from ours down to its own.
pub fn inner_ids(tid: i32) -> Vec<i32> {
    status_field(tid, "NSpid")
        .unwrap_or_default()
        .split_whitespace()
        .filter_map(|id| id.parse().ok())
        .collect()
}

/// A process lives until its last thread ends, even if its first is long a zombie.
pub fn is_alive(pid: i32) -> bool {
    status_field(pid, "State")
        .is_some_and(|state| !state.starts_with(['Z', 'X']) || threads_of(pid).len() > 1)
}

/// The processes that these pids, or tids, belong to.
pub fn processes_of(ids: &[u32]) -> Result<Vec<i32>> {
    let process = |id| {
        status_field(id, "Tgid")
            .and_then(|pid| pid.parse().ok())
            .filter(|&pid| is_alive(pid))
    };
    let missing =
        |id| format!("there is no running process {id}\nhint: `pgrep NAME` finds a program's pid");
    let pids = ids
        .iter()
        .map(|&id| process(id).with_context(|| missing(id)))
        .collect::<Result<BTreeSet<_>>>()?;
    Ok(pids.into_iter().collect())
}

/// Those whose name matches, or the file of whose program does. The recorder is left out.
pub fn processes_named(patterns: &[Pattern]) -> Vec<i32> {
    let is_named = |&pid: &i32| {
        let names = [
            task_name(pid, pid),
            fs::read_link(format!("/proc/{pid}/exe"))
                .ok()
                .map(|path| os_text(path).base_name()),
        ];
        let matches = |name: &Text| patterns.iter().any(|pattern| pattern.matches_task(name));
        pid as u32 != std::process::id() && names.iter().flatten().any(matches) && is_alive(pid)
    };
    all_processes().into_iter().filter(is_named).collect()
}

/// `roots` and every process below them, parents first. The recorder is left out, as it is when
/// attached to its shell.
pub fn family(roots: &[i32]) -> Vec<i32> {
    let others = all_processes()
        .into_iter()
        .filter(|&pid| pid as u32 != std::process::id() && !roots.contains(&pid));
    let mut others: Vec<(i32, i32)> = others
        .filter_map(|pid| Some((pid, parent_of(pid)?)))
        .collect();
    let mut family = roots.to_vec();
    let mut next = 0;
    while let Some(&parent) = family.get(next) {
        family.extend(
            others
                .extract_if(.., |(_, its_parent)| *its_parent == parent)
                .map(|(pid, _)| pid),
        );
        next += 1;
    }
    family
}

pub fn is_our_descendant(pid: i32) -> bool {
    std::iter::successors(Some(pid), |&pid| parent_of(pid))
        .any(|ancestor| ancestor as u32 == std::process::id())
}

/// A thread's root folder, as a path that we can use while it lives: `/` if it sees the files that
/// we see.
pub fn root_of(tid: i32) -> PathBuf {
    let view = |task: &str| {
        let identity = |path| {
            fs::metadata(format!("/proc/{task}/{path}"))
                .ok()
                .map(|found| (found.dev(), found.ino()))
        };
        identity("ns/mnt").zip(identity("root"))
    };
    match view(&tid.to_string()) {
        Some(theirs) if Some(theirs) != view("self") => format!("/proc/{tid}/root").into(),
        _ => "/".into(),
    }
}

#[derive(Default)]
pub struct Mappings {
    /// All of them, sorted.
    pub used: Vec<std::ops::Range<u64>>,
    pub code: Vec<Map>,
    /// Those of memfds that hold no code.
    pub memfds: Vec<Map>,
    /// Those of the start of a deleted file or a memfd, code or not.
    pub deleted_heads: Vec<Map>,
}

fn read_mappings(tid: i32, mut accept: impl FnMut(Map, bool)) {
    let mut maps = Vec::with_capacity(16 << 10);
    let _ = File::open(format!("/proc/{tid}/maps"))
        .and_then(|file| file.take(u64::MAX).read_to_end(&mut maps));
    for (map, is_code) in maps.split(|&byte| byte == b'\n').filter_map(mapping) {
        accept(map, is_code);
    }
}

/// Sorted, and with those that hold no code.
pub fn all_mappings(tid: i32) -> Vec<Map> {
    let mut all = Vec::new();
    read_mappings(tid, |map, _| all.push(map));
    all
}

pub fn mappings(tid: i32) -> Mappings {
    let mut found = Mappings::default();
    read_mappings(tid, |map, is_code| {
        found.used.push(map.start.0..map.start.0 + map.length);
        if map.offset.0 == 0 && map.is_deleted() && !map.is_anonymous() {
            found.deleted_heads.push(map.clone());
        }
        if is_code {
            found.code.push(map);
        } else if map.path.bytes().starts_with(b"/memfd:") {
            found.memfds.push(map);
        }
    });
    found
}

/// Up to `most` bytes of a thread's memory, as far as it can be read from `start` on. The thread
/// isn't stopped.
pub fn read_memory(
    tid: i32,
    start: RuntimeAddress,
    most: usize,
    buffer: &mut Vec<u8>,
) -> nix::Result<&[u8]> {
    buffer.resize(most, 0);
    // Only whole pieces are promised, so each is a page.
    let (start, page) = (start.0 as usize, crate::machine::page_size());
    let bound = |index: usize| (start / page + index).saturating_mul(page).max(start);
    let pieces: Vec<_> = (0..=most.div_ceil(page))
        .map(|index| RemoteIoVec {
            base: bound(index),
            len: bound(index + 1) - bound(index),
        })
        .collect();
    let length = match process_vm_readv(Pid::from_raw(tid), &mut [IoSliceMut::new(buffer)], &pieces)
    {
        // Older seccomp profiles of Docker allow ptrace, but not this call.
        Err(Errno::EPERM | Errno::ENOSYS) => {
            let memory = File::open(format!("/proc/{tid}/mem")).map_err(|_| Errno::EPERM)?;
            memory
                .read_at(buffer, start as u64)
                .map_err(|_| Errno::EFAULT)?
        }
        outcome => outcome?,
    };
    Ok(&buffer[..length])
}

/// The records that describe a running process, stamped with time 0.
pub fn describe(pid: i32, mut accept: impl FnMut(Input<'static>)) {
    let mut emit = |tid, record| {
        accept(Input {
            stamp: Stamp {
                time: 0,
                pid,
                tid,
                cpu: 0,
            },
            record,
        })
    };
    let name = |tid| task_name(pid, tid);
    let Some(process_name) = name(pid) else {
        return;
    };
    emit(
        pid,
        Record::Name {
            name: process_name,
            exec: true,
        },
    );
    let threads = threads_of(pid);
    for (tid, name) in threads.iter().filter_map(|&tid| Some((tid, name(tid)?))) {
        emit(tid, Record::Name { name, exec: false });
    }
    // A main thread that has exited has no mappings, so ask the threads in turn.
    if let Some((tid, maps)) = threads
        .iter()
        .map(|&tid| (tid, mappings(tid)))
        .find(|(_, maps)| !maps.used.is_empty())
    {
        maps.code
            .into_iter()
            .for_each(|map| emit(tid, Record::Map(Box::new(map))));
    }
}

/// `START-END PERMISSIONS OFFSET MAJOR:MINOR INODE   PATH`, where the path is the rest of the line.
/// Also says if it is code.
///
/// procfs-core refuses the whole list if one path isn't UTF-8, and changes or panics on some
/// others.
fn mapping(line: &[u8]) -> Option<(Map, bool)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut field = || str::from_utf8(fields.next()?).ok();
    let (range, permissions, offset, device, inode) =
        (field()?, field()?, field()?, field()?, field()?);
    let hexadecimal = |digits| u64::from_str_radix(digits, 16).ok();
    let pair = |text, separator| {
        str::split_once(text, separator).and_then(|(a, b)| hexadecimal(a).zip(hexadecimal(b)))
    };
    let ((start, end), (major, minor)) = (pair(range, '-')?, pair(device, ':')?);
    let mut path = Vec::new();
    let mut rest = fields.next().unwrap_or_default().trim_ascii_start();
    while let Some((&byte, after)) = rest.split_first() {
        // A newline is the one character that the kernel escapes here.
        let (byte, after) = rest
            .strip_prefix(b"\\012")
            .map_or((byte, after), |after| (b'\n', after));
        path.push(byte);
        rest = after;
    }
    let map = Map {
        start: RuntimeAddress(start),
        length: end.checked_sub(start)?,
        offset: FileOffset(hexadecimal(offset)?),
        path: if path.is_empty() {
            "//anon".into()
        } else {
            path.into()
        },
        identity: FileIdentity::Inode {
            device: (major as u32, minor as u32),
            inode: inode.parse().ok()?,
            generation: 0,
        },
        head: None,
    };
    Some((map, permissions.contains('x')))
}

#[cfg(test)]
mod tests {
    use procfs_core::FromRead;
    use procfs_core::process::{self as library, MMapPath, MemoryMaps};

    use super::*;

    #[test]
    fn a_status_with_a_name_that_is_not_utf8_is_read_here_but_not_by_procfs() {
        let rename_and_read = || {
            let tid = nix::unistd::gettid();
            assert!(library::Status::from_file(format!("/proc/{tid}/status")).is_ok());
            nix::sys::prctl::set_name(c"caf\xe9) 1").unwrap();
            assert!(library::Status::from_file(format!("/proc/{tid}/status")).is_err());
            assert_eq!(
                status_field(tid, "Tgid"),
                Some(std::process::id().to_string())
            );
            // Its parser of `stat`, which we use, copes.
            assert_eq!(
                library::Stat::from_file(format!("/proc/{tid}/stat"))
                    .unwrap()
                    .state,
                'R'
            );
        };
        std::thread::spawn(rename_and_read).join().unwrap();
    }

    #[test]
    fn odd_paths_are_read_here_but_not_by_procfs() {
        for path in [&b"/caf\xe9"[..], b"/ends with a space ", b"/SYSV.so"] {
            let line = [b"7f00-7fff r-xp 00002000 fe:01 42       ", path].concat();
            assert_eq!(mapping(&line).unwrap().0.path.bytes(), path);
            let theirs = std::panic::catch_unwind(|| {
                Some(MemoryMaps::from_read(&line[..]).ok()?.0.pop()?.pathname)
            });
            assert_ne!(
                theirs.ok().flatten(),
                Some(MMapPath::Path(Text::from(path).as_path().into()))
            );
        }
    }

    #[test]
    fn a_thread_outside_a_call_is_read_here_but_not_by_procfs() {
        let outside = "-1 0x7ff0 0x401000\n";
        assert_eq!(
            KernelEntry::parse(outside),
            Some(KernelEntry::Other {
                sp: 0x7ff0,
                pc: 0x40_1000
            })
        );
        assert!(library::Syscall::from_read(outside.as_bytes()).is_err());
        let call = SystemCall {
            number: 202,
            arguments: [1, 2, 3, 4, 5, 10],
            sp: 0x7ff0,
            pc: 0x40_1000,
        };
        assert_eq!(
            KernelEntry::parse("202 0x1 0x2 0x3 0x4 0x5 0xa 0x7ff0 0x401000\n"),
            Some(KernelEntry::Call(call))
        );
        assert_eq!(
            ["running\n", "0 0x1 0x2 0x3\n", ""].map(KernelEntry::parse),
            [None; 3]
        );
    }

    #[test]
    fn the_environment_and_the_auxiliary_vector_are_searched_by_key() {
        let us = std::process::id() as i32;
        assert_eq!(
            environment_values(us, "PATH"),
            [crate::text::os_text(std::env::var_os("PATH").unwrap())]
        );
        assert_eq!(environment_values(us, "PAT"), []);
        assert_eq!(
            auxiliary_value(us, nix::libc::AT_PAGESZ),
            Some(crate::machine::page_size() as u64)
        );
    }

    #[test]
    fn a_path_is_the_rest_of_the_line() {
        let map = mapping(b"7f00-7fff r-xp 00002000 fe:01 42       /my dir/a\\012b\xff (deleted)")
            .unwrap()
            .0;
        assert_eq!(
            (map.start.0, map.length, map.offset.0),
            (0x7f00, 0xff, 0x2000)
        );
        assert_eq!(map.path.bytes(), b"/my dir/a\nb\xff (deleted)");
        assert_eq!(
            map.identity,
            FileIdentity::Inode {
                device: (0xfe, 1),
                inode: 42,
                generation: 0
            }
        );
        assert_eq!(
            mapping(b"7f00-7fff rwxp 00000000 00:00 0 ")
                .unwrap()
                .0
                .path
                .bytes(),
            b"//anon"
        );
        assert_eq!(
            mapping(b"7f00-7fff rw-p 00000000 00:00 0 [heap]").map(|(_, is_code)| is_code),
            Some(false)
        );
    }
}
