//! Keeps a command's orphans among the recorder's descendants, and reaps them as init would.
//!
//! That is how a daemon can be told from a stranger, and Yama only lets us trace our descendants.

use std::sync::OnceLock;
use std::time::Duration;

use super::{proc, syscalls};

/// The longest that an orphan stays a zombie.
const REAP_INTERVAL: Duration = Duration::from_millis(40);

static COMMANDS: OnceLock<Vec<i32>> = OnceLock::new();

/// The commands' descendants, if their orphans are adopted.
pub fn living() -> Vec<i32> {
    let (Some(commands), us) = (COMMANDS.get(), std::process::id() as i32) else {
        return Vec::new();
    };
    let mut family = proc::family(&[us]);
    family.retain(|pid| *pid != us && !commands.contains(pid));
    family
}

/// Every command has been forked by the first call. Their statuses are left for those who wait for
/// them.
pub fn adopt() -> &'static [i32] {
    COMMANDS.get_or_init(|| {
        let us = std::process::id() as i32;
        let mut commands = proc::family(&[us]);
        commands.retain(|&pid| proc::parent_of(pid) == Some(us));
        let spared = commands.clone();
        let reap = move || {
            loop {
                std::thread::sleep(REAP_INTERVAL);
                let is_orphan =
                    |pid: &i32| !spared.contains(pid) && proc::parent_of(*pid) == Some(us);
                while syscalls::first_ended_child()
                    .filter(is_orphan)
                    .is_some_and(syscalls::reap)
                {}
            }
        };
        if std::thread::Builder::new()
            .name("orphans".into())
            .spawn(reap)
            .is_ok()
        {
            let _ = nix::sys::prctl::set_child_subreaper(true);
        }
        commands
    })
}
