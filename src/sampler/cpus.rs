//! Which CPUs are online, now and as time goes by.

use std::fs;

use anyhow::{Context, Result, bail};

use super::options::Target;
use crate::units::{parse_list, show_list};

/// How often the list is read again, in nanoseconds.
const RECHECK: u64 = 200_000_000;

pub fn online() -> Result<Vec<u32>> {
    let list = fs::read_to_string("/sys/devices/system/cpu/online")
        .ok()
        .and_then(|list| parse_list(&list).ok());
    // procfs-core drops the CPUs' numbers, which have gaps when some are offline.
    let from_stat = || {
        let stat = fs::read_to_string("/proc/stat").ok()?;
        Some(
            stat.lines()
                .filter_map(|line| line.strip_prefix("cpu")?.split(' ').next()?.parse().ok())
                .collect(),
        )
    };
    let cpus = list
        .map(|list| list.0)
        .or_else(from_stat)
        .filter(|cpus: &Vec<_>| !cpus.is_empty());
    cpus.context("can't tell which CPUs are online\nhint: mount /proc and /sys")
}

/// Those of `online` that a target can run on.
pub fn of_target(target: &Target, online: &[u32]) -> Result<Vec<u32>> {
    let Target::Machine(Some(chosen)) = target else {
        return Ok(online.to_vec());
    };
    if let Some(cpu) = chosen.iter().find(|cpu| !online.contains(cpu)) {
        bail!("CPU {cpu} is not online\nhint: /sys/devices/system/cpu/online lists those that are");
    }
    Ok(chosen.clone())
}

/// Notices the CPUs that come online, and so have none of our events.
pub struct Hotplug {
    /// Those that have events, or have been reported.
    known: Vec<u32>,
    /// An event that watches a CPU ends when that goes offline. One that follows a task doesn't.
    watches_cpus: bool,
    next_check: u64,
}

impl Hotplug {
    pub fn new(online: Vec<u32>, watches_cpus: bool) -> Self {
        Self {
            known: online,
            watches_cpus,
            next_check: 0,
        }
    }

    /// What to tell the user, if there are new ones.
    pub fn check(&mut self, now: u64) -> Option<String> {
        if now < self.next_check {
            return None;
        }
        self.next_check = now.saturating_add(RECHECK);
        let online = online().ok()?;
        self.known
            .retain(|cpu| !self.watches_cpus || online.contains(cpu));
        let new: Vec<_> = online
            .into_iter()
            .filter(|cpu| !self.known.contains(cpu))
            .collect();
        self.known.extend(&new);
        (!new.is_empty()).then(|| {
            let cpus = show_list(&new);
            format!(
                "CPU {cpus} came online during the recording, and what ran there is missing; \
                 record again"
            )
        })
    }
}
