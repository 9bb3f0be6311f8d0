//! Each thread's samples in time order, for the formats that list them all.
//!
//! They are kept packed, in a fraction of the bytes that they take in those formats.

use std::io;

use prost::encoding::{decode_varint, encode_varint};

use crate::profile::{CauseId, StackId, ThreadId};
use crate::query::Selection;

#[derive(Clone, Copy)]
pub struct Moment {
    pub time: u64,
    pub weight: u64,
    pub stack: StackId,
    /// Only for time spent waiting.
    pub cause: Option<CauseId>,
}

#[derive(Default)]
pub struct Timeline {
    pub count: usize,
    pub weight: u128,
    bytes: Vec<u8>,
    latest: u64,
    is_out_of_order: bool,
}

impl Timeline {
    fn push(
        &mut self,
        Moment {
            time,
            weight,
            stack,
            cause,
        }: Moment,
    ) {
        let cause = cause.map_or(0, |cause| u64::from(cause.0) + 1);
        for number in [
            time.wrapping_sub(self.latest),
            weight,
            stack.0.into(),
            cause,
        ] {
            encode_varint(number, &mut self.bytes);
        }
        self.is_out_of_order |= time < self.latest;
        (self.latest, self.count, self.weight) =
            (time, self.count + 1, self.weight + u128::from(weight));
    }

    pub fn iter(&self) -> impl Iterator<Item = Moment> {
        let (mut rest, mut time) = (self.bytes.as_slice(), 0_u64);
        (0..self.count).map(move |_| {
            let [delay, weight, stack, cause] =
                [(); 4].map(|()| decode_varint(&mut rest).unwrap_or_default());
            time = time.wrapping_add(delay);
            Moment {
                time,
                weight,
                stack: StackId(stack as u32),
                cause: cause.checked_sub(1).map(|id| CauseId(id as u32)),
            }
        })
    }

    pub fn sorted(moments: impl Iterator<Item = Moment>) -> Self {
        let (mut moments, mut timeline) = (Vec::from_iter(moments), Self::default());
        moments.sort_by_key(|moment| moment.time);
        moments.into_iter().for_each(|moment| timeline.push(moment));
        timeline
    }
}

/// Those of the chosen event, for each thread that has any. The costliest thread comes first.
pub fn by_thread(selection: &Selection<'_>) -> io::Result<Vec<(ThreadId, Timeline)>> {
    let empty = |index| (ThreadId::new(index), Timeline::default());
    let mut threads: Vec<_> = (0..selection.profile.threads.len()).map(empty).collect();
    let read = selection.for_each_sample(|sample| {
        if sample.event == selection.event {
            let moment = Moment {
                time: sample.time,
                weight: sample.weight,
                stack: sample.stack,
                cause: sample.cause(),
            };
            threads[sample.thread.index()].1.push(moment);
        }
    });
    read.map_err(io::Error::other)?;
    threads.retain(|(_, timeline)| timeline.count > 0);
    for (_, timeline) in threads
        .iter_mut()
        .filter(|(_, timeline)| timeline.is_out_of_order)
    {
        *timeline = Timeline::sorted(timeline.iter());
    }
    threads.sort_by_key(|(_, timeline)| std::cmp::Reverse(timeline.weight));
    Ok(threads)
}
