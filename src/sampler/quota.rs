//! Tells whether a wait for a CPU was the doing of a cgroup's quota.
//!
//! The kernel adds to a group's throttled time as it lets the group run again. So a wait was the
//! quota's if that sum grew, by about the wait's length, from before its end until after.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};

use rustc_hash::FxHashMap;

use super::accounting::numbers_in;
use crate::machine;

/// In nanoseconds: how often a process's group is looked up, and a group's sum read.
const MEMBERSHIP_INTERVAL: u64 = 200_000_000;
const READING_INTERVAL: u64 = 10_000_000;
const KEPT_READINGS: usize = 64;
const MOST_PROCESSES: usize = 10_000;

#[derive(Default)]
pub struct Quotas {
    /// By pid: when it was looked up, and the nearest group above it that has a quota.
    members: FxHashMap<i32, (u64, Option<PathBuf>)>,
    /// When each was taken, and the nanoseconds that it gave.
    readings: FxHashMap<PathBuf, VecDeque<(u64, u64)>>,
}

fn limited_group(pid: i32) -> Option<PathBuf> {
    let groups = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let find = |is_it: &dyn Fn(&str) -> bool| {
        let mut entries = groups
            .lines()
            .filter_map(|line| line.split_once(':')?.1.split_once(':'));
        entries
            .find(|(controllers, _)| is_it(controllers))
            .map(|(_, path)| path)
    };
    let (mount, path, limit) =
        match find(&|controllers| controllers.split(',').any(|it| it == "cpu")) {
            Some(path) => ("/sys/fs/cgroup/cpu", path, "cpu.cfs_quota_us"),
            None => ("/sys/fs/cgroup", find(&str::is_empty)?, "cpu.max"),
        };
    let has_quota = |folder: &&Path| {
        fs::read(folder.join(limit)).is_ok_and(|text| text.first().is_some_and(u8::is_ascii_digit))
    };
    // In a container the mount may begin below the path's root.
    let folder = Path::new(mount).join(path.trim_start_matches('/'));
    let mut folders = folder
        .ancestors()
        .take_while(|folder| folder.starts_with(mount));
    folders.find(has_quota).map(Path::to_owned)
}

impl Quotas {
    /// The readings of a process's group, of which the last is from after `since`.
    fn readings(&mut self, pid: i32, since: u64) -> Option<&VecDeque<(u64, u64)>> {
        if self.members.len() > MOST_PROCESSES {
            *self = Self::default();
        }
        let (checked, group) = self.members.entry(pid).or_default();
        if *checked == 0 || since > *checked + MEMBERSHIP_INTERVAL {
            (*checked, *group) = (since.max(1), limited_group(pid).or(group.take()));
        }
        let group = group.as_ref()?;
        let readings = self.readings.entry(group.clone()).or_default();
        if readings.back().is_none_or(|&(time, _)| time < since) {
            let now = machine::monotonic_now();
            let [microseconds, nanoseconds] = numbers_in(
                &group.join("cpu.stat"),
                ["throttled_usec", "throttled_time"],
            );
            readings.extend(
                nanoseconds
                    .or(microseconds.map(|time| time * 1000))
                    .map(|sum| (now, sum)),
            );
            readings.drain(..readings.len().saturating_sub(KEPT_READINGS));
        }
        Some(readings)
    }

    /// One of its threads has lost its CPU at this time.
    pub fn watch(&mut self, pid: i32, time: u64) {
        self.readings(pid, time.saturating_sub(READING_INTERVAL));
    }

    pub fn explains(&mut self, pid: i32, wait: std::ops::Range<u64>) -> bool {
        let mut growth = || {
            let readings = self.readings(pid, wait.end)?;
            let after = readings.partition_point(|&(time, _)| time < wait.end);
            // A thread gets its CPU a moment after its group does.
            let before =
                readings.partition_point(|&(time, _)| time < wait.start.midpoint(wait.end));
            let earlier = readings.get(before.checked_sub(1)?)?.1;
            Some(readings.get(after)?.1.saturating_sub(earlier))
        };
        growth().is_some_and(|growth| growth >= (wait.end - wait.start) / 2)
    }
}
