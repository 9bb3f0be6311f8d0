//! Stores the long tables as columns of small numbers, which compress far better than rows.

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Each value less the one before it.
pub fn deltas(values: impl Iterator<Item = u64>) -> Vec<i64> {
    values.scan(0, |last, value| Some(value.wrapping_sub(std::mem::replace(last, value)) as i64)).collect()
}

/// The inverse of [`deltas`].
pub fn sums(deltas: Vec<i64>) -> impl Iterator<Item = u64> {
    deltas.into_iter().scan(0_u64, |sum, delta| {
        *sum = sum.wrapping_add_signed(delta);
        Some(*sum)
    })
}

pub fn same_length<E: Error>(lengths: &[usize]) -> Result<(), E> {
    if lengths.iter().all(|length| *length == lengths[0]) { Ok(()) } else { Err(E::custom("uneven columns")) }
}

pub mod frames {
    use super::*;
    use crate::profile::{Frame, ModuleId};

    pub fn serialize<S: Serializer>(frames: &[Frame], serializer: S) -> Result<S::Ok, S::Error> {
        let modules: Vec<_> = frames.iter().map(|frame| frame.module).collect();
        (modules, deltas(frames.iter().map(|frame| frame.address))).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Frame>, D::Error> {
        let (modules, addresses) = <(Vec<ModuleId>, Vec<i64>)>::deserialize(deserializer)?;
        same_length(&[modules.len(), addresses.len()])?;
        Ok(modules.into_iter().zip(sums(addresses)).map(|(module, address)| Frame { module, address }).collect())
    }
}

pub mod nodes {
    use super::*;
    use crate::profile::{FrameId, Node, StackId};

    /// A stack's new nodes follow each other, so most parents are one more than the parent before: those are 0.
    pub fn serialize<S: Serializer>(nodes: &[Node], serializer: S) -> Result<S::Ok, S::Error> {
        let mut highest = 0_u32;
        let parent = |node: &Node| {
            let code = highest.wrapping_add(1).wrapping_sub(node.parent.0) as i32;
            highest = node.parent.0.max(highest + 1);
            code
        };
        let parents: Vec<i32> = nodes.iter().map(parent).collect();
        let frames: Vec<u32> = nodes.iter().map(|node| node.frame.map_or(0, |frame| frame.0 + 1)).collect();
        (parents, frames).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Node>, D::Error> {
        let (parents, frames) = <(Vec<i32>, Vec<u32>)>::deserialize(deserializer)?;
        same_length(&[parents.len(), frames.len()])?;
        let mut highest = 0_u32;
        let node = |(code, frame): (i32, u32)| {
            let parent = highest.wrapping_add(1).wrapping_sub(code as u32);
            highest = parent.max(highest.wrapping_add(1));
            Node { parent: StackId(parent), frame: frame.checked_sub(1).map(FrameId) }
        };
        Ok(parents.into_iter().zip(frames).map(node).collect())
    }
}
