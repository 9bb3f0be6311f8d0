//! Samples, and the columns that store them.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::columns::{deltas, same_length, sums};
use super::{CauseId, StackId, ThreadId, Wait};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sample {
    /// Nanoseconds since the run started.
    pub time: u64,
    /// The sample's period, in its event's unit.
    pub weight: u64,
    pub thread: ThreadId,
    pub stack: StackId,
    pub cpu: u32,
    pub event: u16,
    pub wait: Option<Wait>,
}

impl Sample {
    pub fn cause(&self) -> Option<CauseId> {
        self.wait.map(|wait| wait.cause)
    }
}

/// The content of one chunk.
#[derive(Debug, Default, PartialEq)]
pub struct Samples(pub Vec<Sample>);

#[derive(Serialize, Deserialize)]
struct Columns {
    times: Vec<i64>,
    weights: Vec<i64>,
    threads: Vec<ThreadId>,
    /// Odd: a new highest id, as twice its distance from the last such, less one. Even: twice the id.
    stacks: Vec<u64>,
    cpus: Vec<u32>,
    events: Vec<u16>,
    /// Empty if no sample has one.
    waits: Vec<Option<Wait>>,
}

impl Serialize for Samples {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let samples = || self.0.iter();
        let mut highest = 0;
        let stack = |sample: &Sample| match u64::from(sample.stack.0) {
            id if id > highest => 2 * (id - std::mem::replace(&mut highest, id)) - 1,
            id => 2 * id,
        };
        let columns = Columns {
            times: deltas(samples().map(|sample| sample.time)),
            weights: deltas(samples().map(|sample| sample.weight)),
            threads: samples().map(|sample| sample.thread).collect(),
            stacks: samples().map(stack).collect(),
            cpus: samples().map(|sample| sample.cpu).collect(),
            events: samples().map(|sample| sample.event).collect(),
            waits: if samples().any(|sample| sample.wait.is_some()) {
                samples().map(|sample| sample.wait).collect()
            } else {
                Vec::new()
            },
        };
        columns.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Samples {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let Columns { times, weights, threads, stacks, cpus, events, waits } = Columns::deserialize(deserializer)?;
        same_length(&[times.len(), weights.len(), threads.len(), stacks.len(), cpus.len(), events.len()])?;
        let mut highest = 0_u32;
        let mut samples = Vec::with_capacity(times.len());
        for (index, (time, weight)) in sums(times).zip(sums(weights)).enumerate() {
            let half = stacks[index].div_ceil(2) as u32;
            let is_new = stacks[index] % 2 == 1;
            highest = highest.wrapping_add(if is_new { half } else { 0 });
            let stack = StackId(if is_new { highest } else { half });
            samples.push(Sample {
                time,
                weight,
                thread: threads[index],
                stack,
                cpu: cpus[index],
                event: events[index],
                wait: waits.get(index).copied().flatten(),
            });
        }
        Ok(Self(samples))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn samples_survive_their_columns(rows: Vec<(u64, u64, u32, u32, u32, u16)>) {
            let sample = |(time, weight, thread, stack, cpu, event)| {
                Sample { time, weight, thread: ThreadId(thread), stack: StackId(stack), cpu, event, wait: (event % 2 == 0).then_some(Wait { cause: super::super::CauseId(cpu), count: thread, longest: time }) }
            };
            let samples = Samples(rows.into_iter().map(sample).collect());
            let bytes = postcard::to_stdvec(&samples).unwrap();
            prop_assert_eq!(postcard::from_bytes::<Samples>(&bytes).unwrap(), samples);
        }
    }
}
