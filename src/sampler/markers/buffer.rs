//! Reads the rings of one marked program and its forks. Nothing in them is trusted. `docs/markers.md` has the layout.

use std::sync::atomic::{AtomicU64, Ordering::*};

use crate::records::{MARKER_HEADER, Marker};

const RINGS: usize = 1024;
const RING_SIZE: u64 = 1 << 20;
const PAGE: usize = 1 << 16;
const FIRST_RING: usize = 3 * PAGE;
const STRIDE: usize = RING_SIZE as usize + PAGE;
pub const SIZE: usize = FIRST_RING + RINGS * STRIDE;

/// The words of the header, which the rings' own follow.
const IS_ON: usize = 2;
const IS_SEEN: usize = 3;
const DEADLINE: usize = 4;
const RINGS_USED: usize = 5;
const UNPLACED: usize = 6;
const READER: usize = 7;
const HEADER_WORDS: usize = 16;
const OWNER: usize = 0;
const HEAD: usize = 1;
const DROPPED: usize = 2;
const TAIL: usize = 8;

/// A program switches its markers off when it hasn't heard from us for this long.
const PROMISE: u64 = 3_000_000_000;

/// A pid and a tid, as the program knows them.
pub type Owner = (i32, i32);

#[derive(Default)]
pub struct Buffer {
    /// By ring: how far it has been read, and the drops that it had counted by then.
    read: Vec<(u64, u64)>,
    unplaced: u64,
}

#[derive(Default)]
pub struct Drained {
    pub markers: Vec<(u64, Owner, Marker)>,
    pub dropped: u64,
    /// Some ring is filling quickly.
    pub is_busy: bool,
}

fn ring(words: &[AtomicU64], index: usize) -> &[AtomicU64] {
    &words[HEADER_WORDS * (1 + index)..][..HEADER_WORDS]
}

fn used(words: &[AtomicU64]) -> usize {
    words[RINGS_USED].load(Acquire).min(RINGS as u64) as usize
}

fn owner(ring: &[AtomicU64]) -> Owner {
    let both = ring[OWNER].load(Acquire);
    ((both >> 32) as i32, both as i32)
}

impl Buffer {
    /// `None` while another recorder reads it. With `is_old`, what the rings hold is from before our time.
    pub fn adopt(words: &[AtomicU64], now: u64, is_old: bool) -> Option<Self> {
        let (reader, us) = (words[READER].load(Acquire), u64::from(std::process::id()));
        let is_free = reader == 0 || reader == us || words[DEADLINE].load(Relaxed) < now;
        words[READER].compare_exchange(if is_free { reader } else { 0 }, us, AcqRel, Relaxed).ok()?;
        let position = |index| {
            let ring = ring(words, index);
            ring[TAIL].store(ring[HEAD].load(Acquire), Release);
            (ring[TAIL].load(Relaxed), ring[DROPPED].load(Relaxed))
        };
        Some(if is_old || reader != 0 {
            Self { read: (0..used(words)).map(position).collect(), unplaced: words[UNPLACED].load(Relaxed) }
        } else {
            Self::default()
        })
    }

    /// Says whether markers were on until now.
    pub fn steer(words: &[AtomicU64], is_on: bool, now: u64) -> bool {
        words[DEADLINE].store(now + PROMISE, Relaxed);
        let was_on = words[IS_ON].swap(is_on.into(), AcqRel) != 0;
        words[IS_SEEN].store(1, Release);
        was_on
    }

    pub fn leave(words: &[AtomicU64]) {
        words[IS_ON].store(0, Relaxed);
        words[READER].store(0, Release);
    }

    pub fn owners(words: &[AtomicU64]) -> impl Iterator<Item = Owner> {
        (0..used(words)).map(|index| owner(ring(words, index))).filter(|&owner| owner != (0, 0))
    }

    /// Takes the markers from before `horizon`, up to about `most` in all. A later one may depend on another ring's.
    pub fn drain(&mut self, words: &[AtomicU64], horizon: u64, most: usize, into: &mut Drained) {
        let gain = |seen: &mut u64, now: u64| now.wrapping_sub(std::mem::replace(seen, now)).min(1 << 32);
        into.dropped += gain(&mut self.unplaced, words[UNPLACED].load(Relaxed));
        self.read.resize(used(words).max(self.read.len()), (0, 0));
        let mut record = Vec::new();
        for (index, (tail, dropped)) in self.read.iter_mut().enumerate() {
            let (ring, data) = (ring(words, index), &words[(FIRST_RING + index * STRIDE) / 8..][..STRIDE / 8]);
            let (head, owner) = (ring[HEAD].load(Acquire), owner(ring));
            into.dropped += gain(dropped, ring[DROPPED].load(Relaxed));
            into.is_busy |= head.wrapping_sub(*tail) > RING_SIZE / 32;
            while *tail != head && into.markers.len() < most {
                let bytes = || {
                    data[(*tail % RING_SIZE) as usize / 8..].iter().flat_map(|word| word.load(Relaxed).to_le_bytes())
                };
                record.clear();
                record.extend(bytes().take(MARKER_HEADER));
                let is_sound = |&(time, size): &(u64, usize)| {
                    (size as u64..=RING_SIZE).contains(&head.wrapping_sub(*tail)) && time < horizon + PROMISE
                };
                let Some((time, size)) = record.first_chunk().and_then(Marker::frame).filter(is_sound) else {
                    into.markers.push((horizon, owner, Marker::total_gap()));
                    (into.dropped, *tail) = (into.dropped + 1, head);
                    break;
                };
                if time >= horizon {
                    break;
                }
                record.extend(bytes().take(size).skip(MARKER_HEADER));
                into.markers.extend(Marker::parse(&record).map(|marker| (time, owner, marker)));
                *tail = tail.wrapping_add(size as u64);
            }
            ring[TAIL].store(*tail, Release);
        }
    }

    /// Lets other threads have the rings of those that have ended, once they are empty.
    pub fn release(&mut self, words: &[AtomicU64], has_ended: impl Fn(Owner) -> bool) {
        for (index, (tail, dropped)) in self.read.iter_mut().enumerate() {
            let ring = ring(words, index);
            if owner(ring) != (0, 0) && ring[HEAD].load(Acquire) == *tail && has_ended(owner(ring)) {
                // Starting from the top again keeps to the pages that are in memory already.
                (*tail, *dropped) = (0, 0);
                ring.iter().rev().for_each(|word| word.store(0, Release));
            }
        }
    }
}

/// Drains two rings whose headers and first records are `noise`.
#[cfg(any(test, fuzzing))]
pub fn drain_noise(noise: &[u64]) -> Drained {
    static MEMORY: std::sync::LazyLock<std::sync::Mutex<Vec<AtomicU64>>> = std::sync::LazyLock::new(|| {
        (0..(FIRST_RING + 2 * STRIDE) / 8).map(|_| AtomicU64::new(0)).collect::<Vec<_>>().into()
    });
    let (words, mut drained, mut buffer) = (MEMORY.lock().unwrap(), Drained::default(), Buffer::default());
    let places = [16 + HEAD, 32 + HEAD, 16 + DROPPED, UNPLACED].into_iter().chain(FIRST_RING / 8..).take(400);
    places.zip(noise.iter().chain(std::iter::repeat(&0))).for_each(|(at, &word)| words[at].store(word, Relaxed));
    words[RINGS_USED].store(2, Relaxed);
    (0..2).for_each(|_| buffer.drain(&words, 1000, 100, &mut drained));
    drained
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_later_kind_is_skipped_and_a_later_time_waits() {
        let records = [5, 1 | 2 << 16, 0, u64::from_le_bytes(*b"hi______"), 6, 99, 0, 7, 2, 0, 2000, 2, 0];
        let drained = drain_noise(&[&[8 * 13, 0, 3, 0], &records[..]].concat());
        let found: Vec<_> = drained
            .markers
            .iter()
            .map(|(time, _, marker)| format!("{time} {:?} {}", marker.kind, marker.texts[0]))
            .collect();
        assert_eq!((found, drained.dropped), (vec!["5 Begin hi".to_owned(), "7 End ".to_owned()], 3));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn garbage_yields_a_bounded_number_of_markers(noise in prop::collection::vec(prop_oneof![0..200_u64, any::<u64>()], 0..60)) {
            prop_assert!(drain_noise(&noise).markers.len() <= 22);
        }
    }
}
