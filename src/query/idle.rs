//! Finds the threads that sat idle for the whole run, whose waits would swamp everything else.

use anyhow::Result;

use crate::profile::{Event, Profile, ThreadId, WaitKind};

#[derive(Clone, Copy, Default)]
struct Times {
    running: u64,
    waiting: u64,
    on_locks: u64,
    longest: u64,
}

/// A thread is idle if it was there for nine tenths of the run, ran for under a thousandth of it,
/// and spent that in waits of half the run or of a second. A main thread never is: where it waits
/// is what the program waits for. If that is a lock, as in a join, and all its other threads look
/// idle, then one of those is the reason.
pub fn idle_threads(profile: &Profile) -> Result<Vec<bool>> {
    let mut times = vec![Times::default(); profile.threads.len()];
    if let Some(wall) = Event::find_measured(&profile.events, Event::WALL) {
        profile.for_each_sample(0, 1, |sample| {
            let times = &mut times[sample.thread.index()];
            let add = |sum: &mut u64| *sum = sum.saturating_add(sample.weight);
            match sample.wait {
                _ if sample.event != wall => {}
                None => add(&mut times.running),
                Some(wait) => {
                    add(&mut times.waiting);
                    times.longest = times.longest.max(wait.longest);
                    if profile.causes[wait.cause.index()].kind == WaitKind::Lock {
                        add(&mut times.on_locks);
                    }
                }
            }
        })?;
    }
    let run = times
        .iter()
        .map(|times| times.running.saturating_add(times.waiting))
        .max()
        .unwrap_or(0);
    let (mut is_idle, mut is_explained) = (Vec::new(), vec![false; profile.processes.len()]);
    for (index, (thread, times)) in profile.threads.iter().zip(&times).enumerate() {
        let is_main = thread.tid == profile.process_of(ThreadId::new(index)).pid;
        let sat = times.waiting > run / 10 * 9
            && times.running < (run / 1000).max(1_000_000)
            && times.longest >= (run / 2).min(990_000_000);
        is_idle.push(sat && !is_main);
        is_explained[thread.process.index()] |= if is_main {
            times.on_locks <= run / 10 * 9
        } else {
            !sat
        };
    }
    Ok(std::iter::zip(is_idle, &profile.threads)
        .map(|(sat, thread)| sat && is_explained[thread.process.index()])
        .collect())
}
