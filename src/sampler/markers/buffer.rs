//! Reads the rings of one marked program and its forks. Nothing in them is trusted.
//! `docs/markers.md` has the layout.

use std::sync::atomic::{AtomicU64, Ordering::*};

use sampler_markers::layout::{Owner, RING_SIZE, RINGS, RecordHeader, Ring, STRIDE, Shared};

use crate::records::Marker;

/// A program switches its markers off when it hasn't heard from us for this long.
const LEASE: u64 = 3_000_000_000;

/// The memory that a program shares.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub shared: &'a Shared,
    /// From the first ring's bytes on.
    pub ring_words: &'a [AtomicU64],
}

#[derive(Default)]
pub struct Buffer {
    /// By ring.
    read: Vec<Progress>,
    /// The drops outside any ring that have been counted.
    unplaced: u64,
}

/// How far a ring has been read, and the drops that it had counted by then.
#[derive(Clone, Copy, Default)]
struct Progress {
    tail: u64,
    dropped: u64,
}

/// A marker, with its time and thread as the program knows them.
pub struct Written {
    pub time: u64,
    pub owner: Owner,
    pub marker: Marker,
}

#[derive(Default)]
pub struct Drained {
    pub markers: Vec<Written>,
    pub dropped: u64,
    /// Some ring is filling quickly.
    pub is_busy: bool,
}

impl<'a> View<'a> {
    fn used_rings(self) -> &'a [Ring] {
        &self.shared.rings[..self
            .shared
            .header
            .rings_used
            .load(Acquire)
            .min(RINGS as u64) as usize]
    }

    /// A ring's words, from a position to the end of the page after the ring.
    fn words_at(self, index: usize, position: u64) -> impl Iterator<Item = u64> {
        let words = &self.ring_words[index * STRIDE / 8..][..STRIDE / 8];
        words[(position % RING_SIZE) as usize / 8..]
            .iter()
            .map(|word| word.load(Relaxed))
    }
}

fn owner(ring: &Ring) -> Option<Owner> {
    Owner::from_word(ring.owner.load(Acquire))
}

impl Buffer {
    /// `None` while another recorder reads it. With `is_old`, what the rings hold is from before
    /// our time.
    pub fn adopt(view: View<'_>, now: u64, is_old: bool) -> Option<Self> {
        let header = &view.shared.header;
        let (reader, us) = (header.reader.load(Acquire), u64::from(std::process::id()));
        let is_free = reader == 0 || reader == us || header.deadline.load(Relaxed) < now;
        header
            .reader
            .compare_exchange(if is_free { reader } else { 0 }, us, AcqRel, Relaxed)
            .ok()?;
        let skip = |ring: &Ring| {
            ring.tail.store(ring.head.load(Acquire), Release);
            Progress {
                tail: ring.tail.load(Relaxed),
                dropped: ring.dropped.load(Relaxed),
            }
        };
        Some(if is_old || reader != 0 {
            Self {
                read: view.used_rings().iter().map(skip).collect(),
                unplaced: header.dropped.load(Relaxed),
            }
        } else {
            Self::default()
        })
    }

    /// Says whether markers were on until now.
    pub fn steer(view: View<'_>, is_on: bool, now: u64) -> bool {
        let header = &view.shared.header;
        header.deadline.store(now + LEASE, Relaxed);
        let was_on = header.is_on.swap(is_on.into(), AcqRel) != 0;
        header.is_seen.store(1, Release);
        was_on
    }

    pub fn leave(view: View<'_>) {
        view.shared.header.is_on.store(0, Relaxed);
        view.shared.header.reader.store(0, Release);
    }

    pub fn owners(view: View<'_>) -> impl Iterator<Item = Owner> {
        view.used_rings().iter().filter_map(owner)
    }

    /// Takes the markers from before `horizon`, up to about `most` in all. A later one may depend
    /// on another ring's.
    pub fn drain(&mut self, view: View<'_>, horizon: u64, most: usize, into: &mut Drained) {
        let gain =
            |seen: &mut u64, now: u64| now.wrapping_sub(std::mem::replace(seen, now)).min(1 << 32);
        into.dropped += gain(&mut self.unplaced, view.shared.header.dropped.load(Relaxed));
        self.read.resize(
            view.used_rings().len().max(self.read.len()),
            Progress::default(),
        );
        let mut texts = Vec::new();
        for (index, (Progress { tail, dropped }, ring)) in
            self.read.iter_mut().zip(&view.shared.rings).enumerate()
        {
            let (head, owner) = (
                ring.head.load(Acquire),
                owner(ring).unwrap_or(Owner { pid: 0, tid: 0 }),
            );
            into.dropped += gain(dropped, ring.dropped.load(Relaxed));
            into.is_busy |= head.wrapping_sub(*tail) > RING_SIZE / 32;
            while *tail != head && into.markers.len() < most {
                let mut words = view.words_at(index, *tail);
                let header =
                    RecordHeader::from_words(std::array::from_fn(|_| words.next().unwrap_or(0)));
                let (time, size) = (header.time, header.record_size());
                let is_whole = (size as u64..=RING_SIZE).contains(&head.wrapping_sub(*tail));
                if !(Marker::is_plausible(&header) && is_whole && time < horizon + LEASE) {
                    into.markers.push(Written {
                        time: horizon,
                        owner,
                        marker: Marker::total_gap(),
                    });
                    (into.dropped, *tail) = (into.dropped + 1, head);
                    break;
                }
                if time >= horizon {
                    break;
                }
                texts.clear();
                texts.extend(
                    words
                        .take((size - RecordHeader::SIZE) / 8)
                        .flat_map(u64::to_le_bytes),
                );
                into.markers
                    .extend(Marker::parse(&header, &texts).map(|marker| Written {
                        time,
                        owner,
                        marker,
                    }));
                *tail = tail.wrapping_add(size as u64);
            }
            ring.tail.store(*tail, Release);
        }
    }

    /// Lets other threads have the rings of those that have ended, once they are empty.
    pub fn release(&mut self, view: View<'_>, has_ended: impl Fn(Owner) -> bool) {
        for (progress, ring) in self.read.iter_mut().zip(&view.shared.rings) {
            if owner(ring)
                .is_some_and(|owner| ring.head.load(Acquire) == progress.tail && has_ended(owner))
            {
                // Starting from the top again keeps to the pages that are in memory already.
                *progress = Progress::default();
                let Ring {
                    owner,
                    head,
                    dropped,
                    pops,
                    pushes,
                    has_gap,
                    is_busy,
                    unused,
                    tail,
                    more_unused,
                } = ring;
                // The owner goes last, as that lets another thread take the ring.
                let words = [
                    tail, unused, is_busy, has_gap, pushes, pops, dropped, head, owner,
                ];
                more_unused
                    .iter()
                    .chain(words)
                    .for_each(|word| word.store(0, Release));
            }
        }
    }
}

/// Drains two rings whose headers and first records are `noise`.
#[cfg(any(test, fuzzing))]
pub fn drain_noise(noise: &[u64]) -> Drained {
    use std::sync::{LazyLock, Mutex};
    static WORDS: LazyLock<Mutex<Vec<AtomicU64>>> = LazyLock::new(|| {
        (0..2 * STRIDE / 8)
            .map(|_| AtomicU64::new(0))
            .collect::<Vec<_>>()
            .into()
    });
    let (ring_words, mut drained, mut buffer) =
        (WORDS.lock().unwrap(), Drained::default(), Buffer::default());
    let shared = Shared {
        header: Default::default(),
        rings: std::array::from_fn(|_| Ring::default()),
    };
    let Shared {
        header,
        rings: [first, second, ..],
    } = &shared;
    let places = [&first.head, &second.head, &first.dropped, &header.dropped]
        .into_iter()
        .chain(&*ring_words)
        .take(400);
    places
        .zip(noise.iter().chain(std::iter::repeat(&0)))
        .for_each(|(place, &word)| place.store(word, Relaxed));
    header.rings_used.store(2, Relaxed);
    (0..2).for_each(|_| {
        buffer.drain(
            View {
                shared: &shared,
                ring_words: &ring_words,
            },
            1000,
            100,
            &mut drained,
        )
    });
    drained
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_later_kind_is_skipped_and_a_later_time_waits() {
        let records = [
            5,
            1 | 2 << 16,
            0,
            u64::from_le_bytes(*b"hi______"),
            6,
            99,
            0,
            7,
            2,
            0,
            2000,
            2,
            0,
        ];
        let drained = drain_noise(&[&[8 * 13, 0, 3, 0], &records[..]].concat());
        let found: Vec<_> = drained
            .markers
            .iter()
            .map(|Written { time, marker, .. }| {
                format!("{time} {:?} {}", marker.kind, marker.texts[0])
            })
            .collect();
        assert_eq!(
            (found, drained.dropped),
            (vec!["5 Begin hi".to_owned(), "7 End ".to_owned()], 3)
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn garbage_yields_a_bounded_number_of_markers(noise in prop::collection::vec(
            prop_oneof![0..200_u64, any::<u64>()],
            0..60,
        )) {
            prop_assert!(drain_noise(&noise).markers.len() <= 22);
        }
    }
}
