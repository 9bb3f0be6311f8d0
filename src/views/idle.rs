//! Finds the threads that sat idle for the whole run, whose waits would swamp everything else.

use anyhow::Result;

use crate::profile::{Event, Profile, ThreadId};

/// A thread is idle if it was there for nine tenths of the run, ran for under a thousandth of it, and spent that in
/// waits of half the run or of a second. A main thread never is: where it waits is what the program waits for.
pub fn idle_threads(profile: &Profile) -> Result<Vec<bool>> {
    // The time on a CPU, the time waiting, and the longest wait.
    let mut times = vec![(0_u64, 0_u64, 0_u64); profile.threads.len()];
    if let Some(wall) = Event::find_measured(&profile.events, Event::WALL) {
        profile.for_each_sample(0, 1, |sample| {
            let (running, waiting, longest) = &mut times[sample.thread.index()];
            match sample.wait {
                _ if sample.event != wall => {}
                None => *running = running.saturating_add(sample.weight),
                Some(wait) => {
                    (*waiting, *longest) = (waiting.saturating_add(sample.weight), wait.longest.max(*longest))
                }
            }
        })?;
    }
    let run = times.iter().map(|(running, waiting, _)| running.saturating_add(*waiting)).max().unwrap_or(0);
    let is_idle = |(index, &(running, waiting, longest)): (usize, &(u64, u64, u64))| {
        let is_main = profile.threads[index].tid == profile.process_of(ThreadId::new(index)).pid;
        !is_main
            && waiting > run / 10 * 9
            && running < (run / 1000).max(1_000_000)
            && longest >= (run / 2).min(990_000_000)
    };
    Ok(times.iter().enumerate().map(is_idle).collect())
}
