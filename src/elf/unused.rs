//! How long an image stays open once no process has it.
//!
//! A compiler or a shell is soon run again, and parsing it anew would be slow. But a file that we
//! have mapped keeps its room on the disk, even after it has been deleted.

const MOST_KEPT: usize = 256;
const LONGEST_KEPT: u64 = 30_000_000_000;
const LONGEST_UNCHECKED: u64 = 500_000_000;

/// Times are in nanoseconds.
pub struct Unused {
    since: u64,
    next_check: u64,
}

impl Unused {
    pub fn since(now: u64) -> Self {
        Self {
            since: now,
            next_check: now,
        }
    }

    /// `rank` counts the unused images, from the newest. `is_deleted` is asked ever less often.
    pub fn is_worth_keeping(
        &mut self,
        now: u64,
        rank: usize,
        is_deleted: impl FnOnce() -> bool,
    ) -> bool {
        let (age, is_due) = (now.saturating_sub(self.since), now >= self.next_check);
        if is_due {
            self.next_check = now.saturating_add((age / 2).min(LONGEST_UNCHECKED));
        }
        rank <= MOST_KEPT && age < LONGEST_KEPT && !(is_due && is_deleted())
    }
}
