//! Knows which of the target's processes are still there, by their forks and exits.
//!
//! A daemon's parent is init, so `/proc` can't tell it from a stranger.

use rustc_hash::FxHashMap;

use super::{orphans, proc};
use crate::records::{Input, Record};
use crate::text::Text;
use crate::units::counted;

/// By tid: the process of each thread that hasn't been seen to exit.
#[derive(Default)]
pub struct Descendants(FxHashMap<i32, i32>);

impl Descendants {
    #[inline]
    pub fn follow(&mut self, Input { stamp, record }: &Input<'_>) {
        match record {
            Record::Fork { .. } | Record::Name { .. } | Record::Seen if stamp.pid > 0 => {
                self.0.insert(stamp.tid, stamp.pid);
            }
            Record::Exit => _ = self.0.remove(&stamp.tid),
            _ => {}
        }
    }

    /// Sorted. An exit can be lost, so the kernel has the last word.
    pub fn living(&mut self) -> Vec<i32> {
        let mut pids: Vec<_> = self.0.values().copied().chain(orphans::living()).collect();
        pids.sort_unstable();
        pids.dedup();
        pids.retain(|&pid| proc::is_alive(pid));
        self.0.retain(|_, pid| pids.binary_search(pid).is_ok());
        pids
    }
}

/// What to say of those that outlive a recording. `None` if there are none.
pub fn describe_left_running(pids: &[i32]) -> Option<String> {
    let &first = pids.first()?;
    let name = proc::task_name(first, first).unwrap_or_else(|| Text::from("a process"));
    let others = match pids.len() as u64 - 1 {
        0 => " was".to_owned(),
        count => format!(" and {} were", counted(count, "other")),
    };
    Some(format!(
        "{name} (pid {first}){others} still running when the program ended, as a daemon would \
         be, so later work is missing; `record --wait-all` goes on until every descendant has ended"
    ))
}
