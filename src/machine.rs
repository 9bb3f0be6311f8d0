//! Small facts about the machine we run on, which every layer may ask for.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nix::time::{ClockId, clock_gettime};
use nix::unistd::{SysconfVar, sysconf};

/// Stands for a CPU that wasn't recorded.
pub const UNKNOWN_CPU: u32 = u32::MAX;

pub fn page_size() -> usize {
    sysconf(SysconfVar::PAGE_SIZE)
        .ok()
        .flatten()
        .map_or(4096, |size| size as usize)
}

/// Nanoseconds on the clock that stamps the kernel's records, which no time namespace shifts.
pub fn monotonic_now() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(|| clock_offset("self"));
    let offset = *OFFSET;
    let ours = clock_gettime(ClockId::CLOCK_MONOTONIC)
        .map_or(0, |now| Duration::from(now).as_nanos() as u64);
    ours.wrapping_add_signed(-offset)
}

/// How far a task's monotonic clock is ahead of the kernel's, in nanoseconds.
pub fn clock_offset(task: impl std::fmt::Display) -> i64 {
    /// `PROC_TIME_INIT_INO`
    const FIRST_NAMESPACE: u64 = 0xefff_fffa;
    // The file tells of the namespace of the task's children, which it may have made and not be in.
    if fs::metadata(format!("/proc/{task}/ns/time"))
        .is_ok_and(|namespace| namespace.ino() == FIRST_NAMESPACE)
    {
        return 0;
    }
    // procfs-core has no parser for it. The first line is `monotonic SECONDS NANOSECONDS`.
    let offsets = fs::read_to_string(format!("/proc/{task}/timens_offsets")).unwrap_or_default();
    let mut numbers = offsets
        .split_whitespace()
        .skip(1)
        .map(|number| number.parse::<i64>().unwrap_or(0));
    numbers
        .next()
        .unwrap_or(0)
        .saturating_mul(1_000_000_000)
        .saturating_add(numbers.next().unwrap_or(0))
}

/// Nanoseconds since 1970.
pub fn calendar_now() -> u64 {
    SystemTime::now()
        .duration_since(UNIX_EPOCH)
        .map_or(0, |since| since.as_nanos() as u64)
}

/// A file's modification time, in nanoseconds since 1970.
pub fn modified(metadata: &fs::Metadata) -> i64 {
    metadata
        .mtime()
        .saturating_mul(1_000_000_000)
        .saturating_add(metadata.mtime_nsec())
}

/// When a file's content or attributes last changed. Unlike the modification time, this can't be
/// set back.
pub fn changed(metadata: &fs::Metadata) -> i64 {
    metadata
        .ctime()
        .saturating_mul(1_000_000_000)
        .saturating_add(metadata.ctime_nsec())
}

/// A setting under `/proc/sys/kernel`.
pub fn kernel_setting(name: &str) -> Option<i64> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}"))
        .ok()?
        .trim()
        .parse()
        .ok()
}
