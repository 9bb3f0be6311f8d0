//! The pieces of generated code that a runtime has named, by address and over time.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use crate::address::RuntimeAddress;
use crate::text::Text;

/// For one process. Past it, the older half is forgotten, and its code has no names.
const MOST_ENTRIES: usize = if cfg!(test) { 1000 } else { 4 << 20 };
const LONGEST_NAME: usize = 1024;

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub range: Range<RuntimeAddress>,
    /// Empty while its line in a map is unfinished.
    pub name: Text,
    /// When the code appeared. A map doesn't say, so this is the last time that we looked and
    /// didn't find it.
    pub since: u64,
    /// How many were added before it.
    pub number: u64,
}

/// Finds an entry again: its start and its number.
pub type Key = (RuntimeAddress, u64);

/// A set of addresses, as the end of each run of them by its start.
#[derive(Default)]
pub struct Ranges(BTreeMap<RuntimeAddress, RuntimeAddress>);

impl Ranges {
    fn insert(&mut self, Range { mut start, mut end }: Range<RuntimeAddress>) {
        while let Some((&first, &last)) = self
            .0
            .range(..=end)
            .next_back()
            .filter(|&(_, &last)| last >= start)
        {
            self.0.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        self.0.insert(start, end);
    }

    fn end_of_run(&self, address: RuntimeAddress) -> Option<RuntimeAddress> {
        self.0
            .range(..=address)
            .next_back()
            .map(|(_, &end)| end)
            .filter(|&end| address < end)
    }

    pub fn contains(&self, address: RuntimeAddress) -> bool {
        self.end_of_run(address).is_some()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[derive(Default)]
pub struct Entries {
    all: BTreeMap<Key, Entry>,
    added: u64,
    named_later: u64,
    longest: u64,
    /// Memory that new code took over, and when.
    reused: VecDeque<(u64, Range<RuntimeAddress>)>,
    /// How many were left when those that had been replaced were last dropped.
    left: usize,
    /// Code that appeared by then may have been forgotten although it was in use.
    forgotten_until: Option<u64>,
}

impl Entries {
    fn overlapping(&self, range: Range<RuntimeAddress>) -> impl Iterator<Item = &Entry> {
        let from = RuntimeAddress(range.start.0.saturating_sub(self.longest));
        let near = self.all.range((from, 0)..(range.end, 0)).rev().take(4096);
        near.map(|(_, entry)| entry)
            .filter(move |entry| entry.range.end > range.start)
    }

    /// `None` if that says nothing new.
    pub fn add(&mut self, start: u64, size: u64, name: &[u8], since: u64) -> Option<Key> {
        let end = start.checked_add(size).filter(|_| size > 0)?;
        let (range, name) = (
            RuntimeAddress(start)..RuntimeAddress(end),
            &name[..name.len().min(LONGEST_NAME)],
        );
        match self
            .overlapping(range.clone())
            .max_by_key(|entry| entry.number)
        {
            Some(latest) if latest.range == range && latest.name.bytes() == name => return None,
            None if self.forgotten_until.is_none() => {}
            _ => self.reused.push_back((since, range.clone())),
        }
        self.longest = self.longest.max(size);
        let key = (range.start, self.added);
        self.all.insert(
            key,
            Entry {
                range,
                name: name.into(),
                since,
                number: self.added,
            },
        );
        self.added += 1;
        if self.all.len() > MOST_ENTRIES {
            self.forget_older_half();
        }
        Some(key)
    }

    /// For one that was added without a name.
    pub fn name(&mut self, key: Key, name: &[u8]) {
        if let Some(entry) = self.all.get_mut(&key) {
            entry.name = name[..name.len().min(LONGEST_NAME)].into();
            self.named_later += 1;
        }
    }

    fn forget_older_half(&mut self) {
        let first = self.added - MOST_ENTRIES as u64 / 2;
        let forgotten = self.all.extract_if(.., |_, entry| entry.number < first);
        self.forgotten_until = forgotten
            .map(|(_, entry)| entry.since)
            .max()
            .max(self.forgotten_until);
        if let Some(excess @ 1..) = self.reused.len().checked_sub(MOST_ENTRIES) {
            let since = self
                .reused
                .drain(..excess)
                .map(|(since, _)| since)
                .max()
                .unwrap_or(0);
            self.reused
                .push_front((since, RuntimeAddress(0)..RuntimeAddress(u64::MAX)));
        }
    }

    /// Drops the entries that later ones had wholly covered by `time`, once their number has
    /// doubled.
    pub fn forget_replaced(&mut self, time: u64) {
        if self.all.len() < 2 * self.left + MOST_ENTRIES.min(4096) / 4 {
            return;
        }
        let mut newest_first: Vec<_> = self.all.keys().copied().collect();
        newest_first.sort_unstable_by_key(|&(_, number)| std::cmp::Reverse(number));
        let mut covered = Ranges::default();
        for key in newest_first {
            let Entry { range, since, .. } = &self.all[&key];
            if covered
                .end_of_run(range.start)
                .is_some_and(|end| end >= range.end)
            {
                self.all.remove(&key);
            } else if *since <= time {
                covered.insert(range.clone());
            }
        }
        self.left = self.all.len();
    }

    /// The latest that had appeared by `time`; failing that, the first to be reported afterwards.
    pub fn at(&self, address: RuntimeAddress, time: u64) -> Option<&Entry> {
        let covering = self.overlapping(address..RuntimeAddress(address.0.saturating_add(1)));
        let rank = |entry: &&Entry| {
            if entry.since <= time {
                (true, entry.number)
            } else {
                (false, !entry.number)
            }
        };
        covering
            .max_by_key(rank)
            .filter(|entry| entry.since <= time || self.forgotten_until.is_none())
    }

    pub fn take_reused(&mut self, time: u64) -> Ranges {
        let mut ranges = Ranges::default();
        while let Some((_, range)) = self.reused.pop_front_if(|(since, _)| *since <= time) {
            ranges.insert(range);
        }
        ranges
    }

    pub fn count_changes(&self) -> u64 {
        self.added + self.named_later
    }

    #[cfg(test)]
    pub fn iter(&self) -> impl Iterator<Item = &Entry> {
        self.all.values()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name_at(entries: &Entries, address: u64, time: u64) -> Option<String> {
        entries
            .at(RuntimeAddress(address), time)
            .map(|entry| entry.name.to_string())
    }

    #[test]
    fn past_the_limit_a_name_is_right_or_missing_and_never_stale() {
        let (mut entries, count) = (Entries::default(), 3 * MOST_ENTRIES as u64);
        for time in 0..count {
            entries.add(time % 100 * 16, 16, format!("f{time}").as_bytes(), time);
        }
        assert_eq!(
            name_at(&entries, 99 * 16, count),
            Some(format!("f{}", count - 1))
        );
        assert_eq!(name_at(&entries, 0, 5), None);
        assert!(entries.iter().count() <= MOST_ENTRIES);
    }

    #[test]
    fn only_the_code_that_is_still_there_is_kept() {
        let mut entries = Entries::default();
        entries.add(0x9000, 16, b"early and hot", 0);
        for time in 1..10 * MOST_ENTRIES as u64 {
            entries.add(time % 50 * 16, 16, format!("f{time}").as_bytes(), time);
            entries.forget_replaced(time.saturating_sub(10));
            assert_eq!(
                name_at(&entries, 0x9000, time).as_deref(),
                Some("early and hot")
            );
            if let Some(earlier @ 1..) = time.checked_sub(5) {
                assert_eq!(
                    name_at(&entries, earlier % 50 * 16, earlier),
                    Some(format!("f{earlier}"))
                );
            }
        }
    }
}
