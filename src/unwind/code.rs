//! What a walk asks of the sampled process's code, and the steps that it makes of the answers.

use super::row::Rule;
use super::rules::Rules;
use super::study::{Lead, Study};
use crate::address::RuntimeAddress;
use crate::profile::FrameId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CodeAddress {
    /// The instruction that was about to run.
    Interrupted(RuntimeAddress),
    /// The instruction after a call. The frame is at the call, one byte earlier.
    Return(RuntimeAddress),
}

impl CodeAddress {
    /// An address inside the instruction that the frame is at, and whether that is a call.
    #[inline]
    pub fn inside(self) -> (RuntimeAddress, bool) {
        match self {
            Self::Interrupted(address) => (address, false),
            Self::Return(address) => (RuntimeAddress(address.0.wrapping_sub(1)), true),
        }
    }
}

/// What is known of one address, in the form that is cached.
#[derive(Clone, Copy, Debug)]
pub struct Site {
    pub frame: FrameId,
    /// The same number for every site of one function.
    pub function: u32,
    pub rule: Rule,
}

/// The code of the sampled process, as it was at the time of the sample.
pub trait Code {
    /// `None` if nothing executable is mapped there.
    fn site(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Site>;
    /// A rule for a frame that is normally found through the frame pointer, when that isn't known.
    fn rule_from_sp(&mut self, _address: CodeAddress, _rules: &mut Rules) -> Option<Rule> {
        None
    }
    /// The frame that stands for callers that a chain of frame pointers skipped.
    fn gap(&mut self) -> Option<FrameId> {
        None
    }

    /// Where the call that ends at `return_address` leads, if that is fixed.
    fn call_target(&mut self, _return_address: RuntimeAddress) -> Option<RuntimeAddress> {
        None
    }

    /// Whether the function at `entry` can run twice in quick succession under different callers:
    /// it calls itself, or it is a stub that the function behind it calls too.
    fn is_reentered(&mut self, _entry: RuntimeAddress) -> bool {
        false
    }

    /// `None` outside the files that could be read.
    fn study(&mut self, _address: CodeAddress, _rules: &mut Rules) -> Option<Study> {
        None
    }

    /// Whether the process put the code there itself.
    fn is_generated(&self, _address: CodeAddress) -> bool {
        false
    }

    /// Where the instructions of generated code lead, if they can be read and followed.
    fn lead(&mut self, _address: CodeAddress, _rules: &mut Rules) -> Option<Lead> {
        None
    }

    /// The bits that a user address can have. The others may hold a signature.
    fn address_mask(&self) -> u64;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub frame: FrameId,
    pub function: u32,
    /// With `function`, identifies this activation of it. 0 is unknown.
    pub cfa: u64,
}
