//! Accounts for every nanosecond of one thread's life as running, blocked or preempted.
//!
//! Context switches give the exact times. A blocked wait gets the stack that was read during it.
//! Running and preempted time go to the stack of the thread's next sample, which is right on
//! average, because both strike where it computes. That fails where samples can't strike, as in the
//! kernel for an ordinary user, so there a sample's reach is limited.
//!
//! Of the short waits only some are caught, and the longer ones more often. So they are a fair
//! sample only of the waits of about their own length, and each stands for those of its thread that
//! are missed soon after it. A thread that is caught at one place again and again is taken to have
//! its shorter waits there too.

use super::wakers::Wakers;
use crate::profile::{Blame, CauseId, StackId, Wait};

/// Like parts are gathered for this many nanoseconds, so that the file grows with time and not with
/// the number of switches.
pub const WINDOW: u64 = 20_000_000;
/// For how long a wait that was caught stands for others.
const EXAMPLE_LIFETIME: u64 = 50_000_000;
/// Waits are alike if their lengths have the same highest bit. From 8 ms on, one that was missed is
/// no accident.
const LENGTHS: usize = 23;
/// A place at which so many short waits in a row were caught stands for others for so long, and for
/// those whose lengths have up to so many bits less.
const HABIT: u32 = 3;
const HABIT_LIFETIME: u64 = 1_000_000_000;
const HABIT_REACH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub stack: StackId,
    pub cause: CauseId,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Running,
    Preempted,
    /// Ready to run, and held back by a cgroup's quota.
    Throttled,
    /// With what was found, once it has been.
    Blocked(Option<Place>),
    /// A wait that was missed, with the place of one like it.
    BlockedLike(Place),
}

impl Activity {
    pub fn is_blocked(self) -> bool {
        matches!(self, Self::Blocked(_) | Self::BlockedLike(_))
    }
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
    pub longest: u64,
    /// When the longest began.
    pub began: u64,
    pub blame: Option<Blame>,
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
            began: self.began,
            blame: self.blame,
        }
    }

    pub fn end(&self) -> u64 {
        self.start + self.duration
    }

    /// What lies between two times, of a part that is one wait.
    pub fn between(&self, start: u64, end: u64) -> Self {
        Self {
            start,
            duration: end - start,
            count: if start == self.start { self.count } else { 0 },
            ..*self
        }
    }

    /// Divides one wait at the moment of its wake-up. The second is its wait for a CPU.
    pub fn split_at(&self, woke: u64) -> [Self; 2] {
        let duration = self.end() - woke;
        [
            Self {
                longest: woke - self.began,
                ..self.between(self.start, woke)
            },
            Self {
                start: woke,
                began: woke,
                duration,
                longest: duration,
                count: 1,
                ..*self
            },
        ]
    }
}

#[derive(Clone, Copy)]
struct State {
    activity: Activity,
    wakers: Wakers,
    began: u64,
    /// Up to when it is in the parts.
    accounted: u64,
}

/// A short wait that was caught.
#[derive(Clone, Copy)]
struct Example {
    place: Place,
    wakers: Wakers,
    ended: u64,
}

#[derive(Clone, Copy)]
struct Habit {
    latest: Example,
    catches: u32,
    shortest: usize,
}

/// One thing that a thread did without a break, or what of that wasn't accounted for.
#[derive(Clone, Copy)]
pub struct Ended {
    pub part: Part,
    /// Only for a wait.
    pub wakers: Wakers,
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
    habit: Option<Habit>,
    pub last_stack: Option<StackId>,
}

impl State {
    fn since(activity: Activity, time: u64) -> Self {
        Self {
            activity,
            wakers: Wakers::default(),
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
            ..
        } = self;
        Part {
            activity,
            start,
            duration: time.saturating_sub(start),
            epoch,
            count: u32::from(start == began),
            longest: time.saturating_sub(began),
            began,
            blame: None,
        }
    }
}

impl ThreadClock {
    /// What it is doing, and since when.
    pub fn present(&self) -> Option<(Activity, u64)> {
        self.state.map(|state| (state.activity, state.began))
    }

    /// `None` is a state that isn't known: the thread has ended, or sampling is off.
    ///
    /// Gives what ended. If that is a wait, it is only accounted for once it has been
    /// [added](Self::add).
    pub fn enter(&mut self, activity: Option<Activity>, time: u64) -> Option<Ended> {
        self.compare_with_examples(time);
        let ended = self.cut(time);
        self.state = activity.map(|activity| State::since(activity, time));
        ended
    }

    /// The same for what has passed of the present activity, which goes on.
    pub fn cut(&mut self, time: u64) -> Option<Ended> {
        let state = self.state.as_mut()?;
        let ended = Ended {
            part: state.part(time, self.epoch),
            wakers: state.wakers,
        };
        state.accounted = state.accounted.max(time);
        if !ended.part.activity.is_blocked() {
            self.add(ended.part);
        }
        Some(ended)
    }

    /// Of the wait that is ending: one that was caught becomes an example, and one that was missed
    /// looks for one.
    fn compare_with_examples(&mut self, time: u64) {
        let Some(ending) = &mut self.state else {
            return;
        };
        let length = time.saturating_sub(ending.began).max(1).ilog2() as usize;
        let (Activity::Blocked(found), ..LENGTHS) = (ending.activity, length) else {
            return;
        };
        self.examples.resize(LENGTHS, None);
        if let Some(place) = found {
            let latest = Example {
                place,
                wakers: ending.wakers.of_another_wait(),
                ended: time,
            };
            let earlier = self.habit.filter(|habit| habit.latest.place == place);
            let (catches, shortest) = earlier.map_or((1, length), |it| {
                (it.catches.saturating_add(1), it.shortest.min(length))
            });
            (self.examples[length], self.habit) = (
                Some(latest),
                Some(Habit {
                    latest,
                    catches,
                    shortest,
                }),
            );
            return;
        }
        let habit = self.habit.filter(|habit| {
            habit.catches >= HABIT
                && length + HABIT_REACH >= habit.shortest
                && time < habit.latest.ended + HABIT_LIFETIME
        });
        let example =
            self.examples[length].filter(|example| time < example.ended + EXAMPLE_LIFETIME);
        if let Some(Example { place, wakers, .. }) = example.or(habit.map(|habit| habit.latest)) {
            // Among waits of several kinds, an estimate is too weak a ground to blame anyone on.
            let is_usual = habit.is_some_and(|habit| habit.latest.place == place);
            ending.activity = Activity::BlockedLike(place);
            ending.wakers = if is_usual { wakers } else { Wakers::default() };
        }
    }

    /// The present wait for a CPU turns out to be a cgroup's doing.
    pub fn is_throttled(&mut self) {
        self.state
            .iter_mut()
            .for_each(|state| state.activity = Activity::Throttled);
    }

    pub fn found(&mut self, place: Place, found_wakers: Wakers) {
        if let Some(State {
            activity: Activity::Blocked(found),
            wakers,
            ..
        }) = &mut self.state
        {
            (*found, *wakers) = (Some(place), found_wakers);
        }
    }

    pub fn add(&mut self, new: Part) {
        if new.duration == 0 {
            return;
        }
        let is_runnable = matches!(
            new.activity,
            Activity::Running | Activity::Preempted | Activity::Throttled
        );
        let parts = if is_runnable {
            &mut self.runnable
        } else {
            &mut self.blocked
        };
        // A long wait keeps its own start.
        let is_open = |part: &&mut Part| {
            part.epoch == new.epoch
                && new.start < part.start.saturating_add(WINDOW)
                && new.longest.max(part.longest) < WINDOW
        };
        match parts
            .iter_mut()
            .rev()
            .take_while(is_open)
            .find(|part| part.activity == new.activity && part.blame == new.blame)
        {
            Some(part) => {
                part.duration += new.duration;
                part.count += new.count;
                if new.longest > part.longest {
                    (part.longest, part.began) = (new.longest, new.began);
                }
            }
            None => parts.push(new),
        }
    }

    /// Keeps the time before a marker apart from the time after it, so that every part lies within
    /// one span.
    pub fn seal(&mut self) {
        self.epoch = self.epoch.wrapping_add(1);
    }

    /// The thread has ended, or runs another program.
    pub fn forget_places(&mut self) {
        (self.examples, self.habit, self.last_stack) = Default::default();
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
        let mut carry = |example: Example| {
            Some(Example {
                place: carry(example.place)?,
                ..example
            })
        };
        for example in &mut self.examples {
            *example = example.and_then(&mut carry);
        }
        self.habit = self.habit.and_then(|habit| {
            Some(Habit {
                latest: carry(habit.latest)?,
                ..habit
            })
        });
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

    const PLACE: Place = Place {
        stack: StackId(40),
        cause: CauseId(0),
    };

    /// What becomes of waits of these starts and lengths, of which the first few are caught.
    fn after_catching(caught: usize, waits: &[(u64, u64)]) -> Vec<Activity> {
        let mut clock = ThreadClock::default();
        let wait = |(index, &(start, length))| {
            clock.enter(Some(Activity::Blocked(None)), start);
            if index < caught {
                clock.found(PLACE, Wakers::default());
            }
            clock
                .enter(Some(Activity::Running), start + length)
                .unwrap()
                .part
                .activity
        };
        waits.iter().enumerate().map(wait).skip(caught).collect()
    }

    #[test]
    fn a_missed_wait_borrows_only_from_a_recent_one_of_its_own_length_or_from_a_habit() {
        let (like, missed) = (Activity::BlockedLike(PLACE), Activity::Blocked(None));
        let waits = [
            (1000, 70),
            (2000, 100),
            (3000, 300),
            (4000 + EXAMPLE_LIFETIME, 80),
        ];
        assert_eq!(after_catching(1, &waits), [like, missed, missed]);
        let waits = [
            (1000, 70),
            (2000, 70),
            (3000, 70),
            (4000, 300),
            (5000, 2),
            (4000 + HABIT_LIFETIME, 70),
        ];
        assert_eq!(after_catching(3, &waits), [like, missed, missed]);
    }

    #[test]
    fn a_sample_claims_only_what_it_can_stand_for() {
        let taken = |running: u64, reach| {
            let mut clock = ThreadClock::default();
            clock.enter(Some(Activity::Running), 100);
            clock.cut(100 + running);
            let parts = clock.take_runnable(reach);
            Vec::from_iter(parts.map(|(part, evidence)| (part.start, part.duration, evidence)))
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
        fn the_parts_add_up_and_each_wait_counts_once(
            steps in prop::collection::vec((0..5_usize, 1..3 * WINDOW), 0..40),
        ) {
            let (mut clock, mut time, mut parts, mut waits) =
                (ThreadClock::default(), 5, Vec::new(), 0);
            let activities = [Activity::Running, Activity::Preempted, Activity::Blocked(None)];
            let add_wait = |clock: &mut ThreadClock, ended: Option<Ended>| {
                if let Some(Ended { part, .. }) = ended.filter(|it| it.part.activity.is_blocked()) {
                    let middle = part.start + part.duration.div_ceil(2);
                    clock.add(part.between(part.start, middle));
                    clock.add(part.between(middle, part.end()));
                }
            };
            clock.enter(Some(Activity::Running), time);
            for (step, pause) in steps {
                time += pause;
                let ended = match activities.get(step) {
                    Some(&activity) => clock.enter(Some(activity), time),
                    None if step == 3 => clock.cut(time),
                    None => {
                        clock.found(PLACE, Wakers::default());
                        None
                    }
                };
                add_wait(&mut clock, ended);
                waits += u32::from(step == 1 || step == 2);
                parts.extend(clock.take_blocked(time));
            }
            let ended = clock.enter(None, time + 1);
            add_wait(&mut clock, ended);
            parts.extend(clock.take_blocked(u64::MAX));
            parts.extend(clock.take_runnable(WINDOW).map(|(part, _)| part));
            prop_assert_eq!(parts.iter().map(|part| part.duration).sum::<u64>(), time + 1 - 5);
            parts.retain(|part| part.activity != Activity::Running);
            prop_assert_eq!(parts.iter().map(|part| part.count).sum::<u32>(), waits);
        }
    }
}
