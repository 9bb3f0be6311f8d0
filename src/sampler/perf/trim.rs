//! Leaves a main thread's arguments, environment and padding out of its samples. They are often
//! most of the copy.

use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustc_hash::FxHashMap;

use crate::arch::Arch;
use crate::records::{Input, Record, Sample};

/// Where each process's stack pointer was when its program began, once that has been asked.
#[derive(Default)]
pub struct Trimmer(FxHashMap<i32, u64>);

impl Trimmer {
    pub fn trim(&mut self, Input { stamp, record }: &mut Input<'_>) {
        match record {
            _ if stamp.pid != stamp.tid => {}
            Record::Name { exec: true, .. } | Record::Exit => _ = self.0.remove(&stamp.pid),
            // While the kernel loads a program, it hasn't settled that yet.
            Record::Sample(sample) if !sample.in_kernel || self.0.contains_key(&stamp.pid) => {
                let Some(sp) = stack_pointer(sample) else {
                    return;
                };
                let first = *self
                    .0
                    .entry(stamp.pid)
                    .or_insert_with(|| first_stack_pointer(stamp.pid).unwrap_or(0));
                if let Some(frames) = first
                    .checked_sub(sp)
                    .and_then(|length| sample.stack.get(..length as usize + 16))
                {
                    sample.stack = frames;
                }
            }
            _ => {}
        }
    }
}

pub fn stack_pointer(sample: &Sample<'_>) -> Option<u64> {
    let bit = (0..64).find(|&bit| Arch::HOST.register_from_perf(bit) == Some(Arch::HOST.sp()))?;
    sample
        .registers
        .iter()
        .nth((sample.register_mask & ((1 << bit) - 1)).count_ones() as usize)
}

fn first_stack_pointer(pid: i32) -> Option<u64> {
    Some(
        Stat::from_file(format!("/proc/{pid}/stat"))
            .ok()?
            .startstack,
    )
}
