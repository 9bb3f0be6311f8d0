//! Finds the waits that are only for work to come, and would swamp everything else.
//!
//! A wait for a lock, a barrier, a disk, a CPU or another task's end never is. Any other is if its
//! thread hardly ever has work, or is one of a pool that waits at the top of its loop. But a place
//! where a thread holds others up never is, whichever thread waits there.

use rustc_hash::{FxHashMap, FxHashSet};

use super::manners::{Manner, Manners};
use crate::profile::{CauseId, Doing, ProcessId, Profile, Sample, StackId, ThreadId, WaitKind};
use crate::units::percent;

/// In percent of the run: a thread hardly has work if it waits for that long, and runs for less
/// than that.
const LEAST_WAITING: f64 = 80.0;
const MOST_RUNNING: f64 = 5.0;
/// In percent of its time. At shutdown every idle thread holds up its join for a moment.
const LEAST_HOLD_UP: f64 = 5.0;
/// The top of a loop is at most this many of the program's functions deep.
const LOOP_DEPTH: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Place {
    pub thread: ThreadId,
    pub stack: StackId,
    pub cause: CauseId,
}

#[derive(Default)]
struct Waited {
    time: u64,
    /// By culprit.
    blamed: FxHashMap<ThreadId, u64>,
    /// By where that was waiting itself, for short waits.
    held_up_at: FxHashMap<StackId, u64>,
}

pub struct Sums {
    /// By thread.
    running: Vec<u64>,
    places: FxHashMap<Place, Waited>,
}

fn add(sum: &mut u64, weight: u64) {
    *sum = sum.saturating_add(weight);
}

impl Sums {
    pub fn new(profile: &Profile) -> Self {
        Self {
            running: vec![0; profile.threads.len()],
            places: FxHashMap::default(),
        }
    }

    pub fn add(&mut self, sample: &Sample, place: Option<Place>) {
        let Some(place) = place else {
            return add(&mut self.running[sample.thread.index()], sample.weight);
        };
        let waited = self.places.entry(place).or_default();
        add(&mut waited.time, sample.weight);
        if let Some(blame) = sample.wait.and_then(|wait| wait.blame) {
            add(
                waited.blamed.entry(blame.thread).or_default(),
                sample.weight,
            );
            if let Some(Doing {
                stack,
                cause: Some(_),
            }) = blame.doing
            {
                add(waited.held_up_at.entry(stack).or_default(), sample.weight);
            }
        }
    }

    pub fn places(&self) -> impl Iterator<Item = &Place> {
        self.places.keys()
    }
}

pub struct Judge {
    sums: Sums,
    manners: FxHashMap<Place, Manner>,
    /// With whether it is a pool's.
    idle: FxHashMap<Place, bool>,
    /// By stack: for how long it held up a join, and anything else.
    hold_ups: FxHashMap<StackId, [u64; 2]>,
}

/// By process: whether what its main thread waits for is what the program waits for. That doesn't
/// hold for a server's forked helpers, nor for the parent that only looks after them.
fn leading_processes(profile: &Profile) -> Vec<bool> {
    let lives = || profile.lives.iter();
    let names: FxHashSet<_> = lives()
        .map(|life| (life.recording, life.pid, &life.name))
        .collect();
    let pids: FxHashSet<_> = lives().map(|life| (life.recording, life.pid)).collect();
    let parents: FxHashSet<_> = lives().map(|life| (life.recording, life.ppid)).collect();
    let leads = |index| match profile.life_of(ProcessId::new(index)) {
        None => true,
        Some(life) if !profile.recordings[life.recording].run.follows_tasks => false,
        Some(life) if life.start > 0 => !names.contains(&(life.recording, life.ppid, &life.name)),
        Some(life) => {
            !pids.contains(&(life.recording, life.ppid))
                && !parents.contains(&(life.recording, life.pid))
        }
    };
    (0..profile.processes.len()).map(leads).collect()
}

impl Judge {
    pub fn new(profile: &Profile, sums: Sums) -> Self {
        let (tell, mut known) = (Manners::new(profile), FxHashMap::default());
        let mut manner_of = |place: &Place| {
            *known
                .entry((place.stack, place.cause))
                .or_insert_with(|| tell.of(place.stack, place.cause))
        };
        let manners: FxHashMap<_, _> = sums
            .places()
            .map(|place| (*place, manner_of(place)))
            .collect();

        // By thread: all its time, that spent waiting for work, and that on locks of unknown
        // holders.
        let mut times: Vec<_> = sums
            .running
            .iter()
            .map(|&running| [running, 0, 0])
            .collect();
        let mut companies = FxHashMap::<_, Vec<_>>::default();
        for (place, waited) in &sums.places {
            let ([all, for_work, on_unknown], manner) =
                (&mut times[place.thread.index()], manners[place]);
            add(all, waited.time);
            add(
                for_work,
                if manner.may_be_for_work() {
                    waited.time
                } else {
                    0
                },
            );
            if profile.causes[place.cause.index()].kind == WaitKind::Lock
                && waited.blamed.is_empty()
            {
                add(on_unknown, waited.time);
            }
            companies.entry(place.stack).or_default().push(place.thread);
        }
        companies.values_mut().for_each(|threads| {
            threads.sort_unstable();
            threads.dedup();
        });
        let (run, leads) = (
            times.iter().map(|&[all, ..]| all).max().unwrap_or(0),
            leading_processes(profile),
        );
        let process_of = |thread: ThreadId| profile.threads[thread.index()].process.index();
        let is_main = |thread: ThreadId| {
            profile.threads[thread.index()].tid == profile.process_of(thread).pid
        };
        let is_leader = |thread: ThreadId| is_main(thread) && leads[process_of(thread)];
        let sits = |thread: ThreadId| {
            percent(times[thread.index()][1], run) >= LEAST_WAITING
                && percent(sums.running[thread.index()], run) < MOST_RUNNING
        };
        // If a main thread waits for one of the others and all of those sit, one is the reason.
        let (mut is_explained, mut has_work) = (vec![false; profile.processes.len()], false);
        for thread in (0..profile.threads.len()).map(ThreadId::new) {
            let [all, _, on_unknown] = times[thread.index()];
            is_explained[process_of(thread)] |= if is_leader(thread) {
                percent(on_unknown, run) <= 90.0
            } else {
                is_main(thread) || !sits(thread)
            };
            has_work |= is_leader(thread) || (all > 0 && !sits(thread));
        }
        let is_of_a_pool = |place: &Place, waited: &Waited| {
            let company = &companies[&place.stack];
            let among_them = waited
                .blamed
                .iter()
                .filter(|(culprit, _)| company.binary_search(culprit).is_ok());
            manners[place] == Manner::Pool
                || (manners[place] == Manner::Event
                    && company.len() > 1
                    && !is_main(place.thread)
                    && (1..=LOOP_DEPTH).contains(&tell.own_depth(place.stack))
                    && among_them.fold(0, |sum: u64, (_, &time)| sum.saturating_add(time))
                        < waited.time / 2)
        };
        let judge = |(place, waited): (&Place, &Waited)| {
            let is_pool = is_of_a_pool(place, waited);
            let is_idle = is_pool
                || (manners[place].may_be_for_work()
                    && sits(place.thread)
                    && is_explained[process_of(place.thread)]);
            (is_idle && has_work && !is_leader(place.thread)).then_some((*place, is_pool))
        };
        let idle = sums.places.iter().filter_map(judge).collect();
        Self {
            sums,
            manners,
            idle,
            hold_ups: FxHashMap::default(),
        }
    }

    pub fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// As far as is known before the hold-ups are.
    pub fn is_idle(&self, place: &Place) -> bool {
        self.idle.contains_key(place)
    }

    pub fn note_hold_up(&mut self, waiter: Place, doing: Doing, weight: u64) {
        if doing.cause.is_some() {
            let is_join = self.manners[&waiter] == Manner::Join;
            add(
                &mut self.hold_ups.entry(doing.stack).or_default()[usize::from(!is_join)],
                weight,
            );
        }
    }

    pub fn finish(mut self) -> FxHashSet<Place> {
        let places = std::mem::take(&mut self.sums.places);
        for (&place, waited) in &places {
            for (&stack, &weight) in waited
                .held_up_at
                .iter()
                .filter(|_| !self.idle.contains_key(&place))
                .collect::<Vec<_>>()
            {
                self.note_hold_up(
                    place,
                    Doing {
                        stack,
                        cause: Some(place.cause),
                    },
                    weight,
                );
            }
        }
        let stays_idle = |(place, is_pool): (Place, bool)| {
            let [joins, others] = self.hold_ups.get(&place.stack).copied().unwrap_or_default();
            // A server's main thread joins its pool for as long as that lives.
            let hold_up = others.saturating_add(if is_pool { 0 } else { joins });
            (percent(hold_up, places[&place].time) < LEAST_HOLD_UP).then_some(place)
        };
        self.idle
            .iter()
            .map(|(&place, &is_pool)| (place, is_pool))
            .filter_map(stays_idle)
            .collect()
    }
}
