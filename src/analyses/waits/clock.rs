//! Accounts for every nanosecond of one thread's life as running, blocked or preempted.
//!
//! Context switches give the exact times. A blocked wait gets the stack that was read during it.
//! Running and preempted time go to the stack of the thread's next sample, which is right on
//! average, because both strike where it computes. That fails where samples can't strike, as in the
//! kernel for an ordinary user, so there a sample's reach is limited.
//!
//! Of the short waits only some are caught, and the longer ones more often. So they are a fair
//! sample only of the waits of about their own length, and each stands for those of its thread that
//! are missed soon after it.

use crate::profile::{CauseId, StackId, Wait};

/// Like parts are gathered for this many nanoseconds, so that the file grows with time and not with
/// the number of switches.
const WINDOW: u64 = 20_000_000;
/// For how long a wait that was caught stands for others.
const EXAMPLE_LIFETIME: u64 = 50_000_000;
/// Waits are alike if their lengths have the same highest bit. From 4 ms on, one that was missed is
/// no accident.
const LENGTHS: usize = 22;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub stack: StackId,
    pub cause: CauseId,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Running,
    Preempted,
    /// With what was found, once it has been.
    Blocked(Option<Place>),
    /// A wait that was missed, with the place of one like it.
    BlockedLike(Place),
}

/// Some of the thread's time, ready to become a row.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Part {
    pub activity: Activity,
    pub start: u64,
    pub duration: u64,
    /// How many markers came before it.
    epoch: u32,
    count: u32,
    longest: u64,
}

/// What is known of where a thread was during some of its running or preempted time.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    /// Its next sample.
    Sample,
    /// One sample is missing before that one, so the thread was probably in something that it
    /// called.
    Nearby,
    None,
}

impl Part {
    pub fn wait(&self, cause: CauseId) -> Wait {
        Wait {
            cause,
            count: self.count,
            longest: self.longest,
        }
    }
}

#[derive(Clone, Copy)]
struct State {
    activity: Activity,
    began: u64,
    /// Up to when it is in the parts.
    accounted: u64,
}

/// A short wait that was caught.
#[derive(Clone, Copy)]
struct Example {
    place: Place,
    ended: u64,
}

#[derive(Default)]
pub struct ThreadClock {
    state: Option<State>,
    blocked: Vec<Part>,
    /// Running and preempted.
    runnable: Vec<Part>,
    epoch: u32,
    /// By length: the latest.
    examples: Vec<Option<Example>>,
    pub last_stack: Option<StackId>,
}

impl State {
    fn since(activity: Activity, time: u64) -> Self {
        Self {
            activity,
            began: time,
            accounted: time,
        }
    }

    /// What isn't accounted for, up to `time`.
    fn part(self, time: u64, epoch: u32) -> Part {
        let Self {
            activity,
            began,
            accounted: start,
        } = self;
        Part {
            activity,
            start,
            duration: time - start,
            epoch,
            count: u32::from(start == began),
            longest: time - began,
        }
    }
}

impl ThreadClock {
    /// `None` is a state that isn't known: the thread has ended, or sampling is off.
    pub fn enter(&mut self, activity: Option<Activity>, time: u64) {
        if let Some(ending) = &mut self.state
            && let Activity::Blocked(found) = ending.activity
            && let length @ ..LENGTHS = time.saturating_sub(ending.began).max(1).ilog2() as usize
        {
            self.examples.resize(LENGTHS, None);
            match (found, self.examples[length]) {
                (Some(place), _) => self.examples[length] = Some(Example { place, ended: time }),
                (None, Some(Example { place, ended })) if time < ended + EXAMPLE_LIFETIME => {
                    ending.activity = Activity::BlockedLike(place);
                }
                (None, _) => {}
            }
        }
        self.catch_up(time);
        self.state = activity.map(|activity| State::since(activity, time));
    }

    /// The thread is on a CPU at `time`. If we hadn't seen it get there, it has run since
    /// `known_since`.
    pub fn is_running(&mut self, time: u64, known_since: u64) {
        match self.state {
            Some(State {
                activity: Activity::Running,
                ..
            }) => {}
            None => self.state = Some(State::since(Activity::Running, known_since.min(time))),
            Some(_) => self.enter(Some(Activity::Running), time),
        }
    }

    /// `is_rough` says that the switches are only placed to within a tick. The last sample before a
    /// wait can then seem to come after its start.
    pub fn sampled(&mut self, time: u64, known_since: u64, is_rough: bool) {
        let activity = self.state.map(|state| state.activity);
        if !(is_rough && matches!(activity, Some(Activity::Blocked(_)))) {
            self.is_running(time, known_since);
            self.catch_up(time);
        }
    }

    pub fn found(&mut self, place: Place) {
        if let Some(State {
            activity: Activity::Blocked(found),
            ..
        }) = &mut self.state
        {
            *found = Some(place);
        }
    }

    /// Accounts for the present activity up to `time`.
    pub fn catch_up(&mut self, time: u64) {
        let Some(state) = self.state.as_mut().filter(|state| state.accounted < time) else {
            return;
        };
        let new = state.part(time, self.epoch);
        state.accounted = time;
        let is_runnable = matches!(new.activity, Activity::Running | Activity::Preempted);
        let parts = if is_runnable {
            &mut self.runnable
        } else {
            &mut self.blocked
        };
        // A long wait keeps its own start.
        let is_open = |part: &&mut Part| {
            part.epoch == new.epoch
                && new.start < part.start.saturating_add(WINDOW)
                && new.duration < WINDOW
        };
        match parts
            .iter_mut()
            .rev()
            .take_while(is_open)
            .find(|part| part.activity == new.activity)
        {
            Some(part) => {
                part.duration += new.duration;
                part.count += new.count;
                part.longest = part.longest.max(new.longest);
            }
            None => parts.push(new),
        }
    }

    /// Keeps the time before a marker apart from the time after it, so that every part lies within
    /// one span.
    pub fn seal(&mut self, time: u64) {
        if let Some(State {
            activity: Activity::Running,
            ..
        }) = self.state
        {
            self.catch_up(time);
        }
        self.epoch = self.epoch.wrapping_add(1);
    }

    /// The wait that the thread is in, without a length, if its place is known.
    pub fn present_wait(&self) -> Option<Part> {
        let state = self
            .state
            .filter(|state| matches!(state.activity, Activity::Blocked(Some(_))))?;
        Some(state.part(state.accounted, 0))
    }

    /// Translates the places that it holds, once no blocked time is left to take.
    pub fn carry_places(&mut self, mut carry: impl FnMut(Place) -> Option<Place>) {
        if let Some(State {
            activity: Activity::Blocked(place),
            ..
        }) = &mut self.state
        {
            *place = place.and_then(&mut carry);
        }
        for example in &mut self.examples {
            *example = example.and_then(|example| {
                Some(Example {
                    place: carry(example.place)?,
                    ..example
                })
            });
        }
    }

    /// The blocked time that has been gathered for long enough by `time`.
    pub fn take_blocked(&mut self, time: u64) -> impl Iterator<Item = Part> {
        self.blocked
            .extract_if(.., move |part| part.start.saturating_add(WINDOW) <= time)
    }

    /// The running time that no sample has claimed yet.
    pub fn unclaimed(&self) -> u64 {
        self.runnable
            .iter()
            .filter(|part| part.activity == Activity::Running)
            .map(|part| part.duration)
            .sum()
    }

    /// The running and preempted time. A sample at its end stands for `reach` of the running.
    pub fn take_runnable(&mut self, reach: u64) -> impl Iterator<Item = (Part, Evidence)> {
        let running = self.unclaimed();
        let (mut excess, doubt) = match running.saturating_mul(2).checked_div(reach) {
            Some(..3) => (0, Evidence::Sample),
            Some(..5) => (running - reach, Evidence::Nearby),
            _ => (running - reach, Evidence::None),
        };
        self.runnable.drain(..).flat_map(move |part| {
            let is_running = part.activity == Activity::Running;
            let doubted = if is_running || excess == 0 {
                excess.min(part.duration)
            } else {
                part.duration
            };
            excess -= if is_running { doubted } else { 0 };
            let rest = Part {
                start: part.start + doubted,
                duration: part.duration - doubted,
                ..part
            };
            [
                (
                    Part {
                        duration: doubted,
                        ..part
                    },
                    doubt,
                ),
                (rest, Evidence::Sample),
            ]
            .into_iter()
            .filter(|(part, _)| part.duration > 0)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_missed_wait_borrows_only_from_a_recent_one_of_its_own_length() {
        let (mut clock, place) = (
            ThreadClock::default(),
            Place {
                stack: StackId(40),
                cause: CauseId(0),
            },
        );
        for (start, length) in [
            (1000, 70),
            (2000, 100),
            (3000, 300),
            (4000 + EXAMPLE_LIFETIME, 80),
        ] {
            clock.enter(Some(Activity::Blocked(None)), start);
            if start == 1000 {
                clock.found(place);
            }
            clock.enter(Some(Activity::Running), start + length);
        }
        let parts: Vec<_> = clock
            .take_blocked(u64::MAX)
            .map(|part| (part.activity, part.duration))
            .collect();
        assert_eq!(
            parts,
            [
                (Activity::Blocked(Some(place)), 70),
                (Activity::BlockedLike(place), 100),
                (Activity::Blocked(None), 300),
                (Activity::Blocked(None), 80)
            ]
        );
    }

    #[test]
    fn a_sample_ends_a_wait_only_where_the_switches_are_exact() {
        let blocked = |is_rough| {
            let mut clock = ThreadClock::default();
            clock.enter(Some(Activity::Blocked(None)), 100);
            clock.sampled(110, 0, is_rough);
            clock.enter(Some(Activity::Running), 900);
            let parts = clock.take_blocked(u64::MAX);
            parts.map(|part| part.duration).sum::<u64>()
        };
        assert_eq!([blocked(false), blocked(true)], [10, 800]);
    }

    #[test]
    fn a_sample_claims_only_what_it_can_stand_for() {
        let taken = |running: u64, reach| {
            let mut clock = ThreadClock::default();
            clock.enter(Some(Activity::Running), 100);
            clock.catch_up(100 + running);
            clock
                .take_runnable(reach)
                .map(|(part, evidence)| (part.start, part.duration, evidence))
                .collect::<Vec<_>>()
        };
        assert_eq!(taken(14, 10), [(100, 14, Evidence::Sample)]);
        assert_eq!(
            taken(20, 10),
            [(100, 10, Evidence::Nearby), (110, 10, Evidence::Sample)]
        );
        assert_eq!(
            taken(500, 10),
            [(100, 490, Evidence::None), (590, 10, Evidence::Sample)]
        );
        assert_eq!(taken(500, u64::MAX), [(100, 500, Evidence::Sample)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn the_parts_add_up_and_each_wait_counts_once(steps in prop::collection::vec(
            (0..5_u8, 1..3 * WINDOW),
            0..40,
        )) {
            let (mut clock, mut time, mut parts, mut waits) =
                (ThreadClock::default(), 5, Vec::new(), 0);
            clock.enter(Some(Activity::Running), time);
            for (step, pause) in steps {
                time += pause;
                match step {
                    0 => clock.is_running(time, 0),
                    1 | 2 => clock.enter(
                        Some(if step == 1 {
                            Activity::Preempted
                        } else {
                            Activity::Blocked(None)
                        }),
                        time,
                    ),
                    3 => clock.found(Place {
                        stack: StackId(40),
                        cause: CauseId(0),
                    }),
                    _ => clock.catch_up(time),
                }
                waits += u32::from(step == 1 || step == 2);
                parts.extend(clock.take_blocked(time));
            }
            clock.enter(None, time + 1);
            parts.extend(clock.take_blocked(u64::MAX));
            parts.extend(clock.take_runnable(WINDOW).map(|(part, _)| part));
            prop_assert_eq!(
                parts.iter().map(|part| part.duration).sum::<u64>(),
                time + 1 - 5
            );
            prop_assert_eq!(
                parts
                    .iter()
                    .filter(|part| part.activity != Activity::Running)
                    .map(|part| part.count)
                    .sum::<u32>(),
                waits
            );
        }
    }
}
