//! Tells why a walk can't go on, where that is no fault: it is at a root that nothing declares, or
//! at a switch of stacks.

use super::code::{Code, CodeAddress};
use super::machine::Memory;
use super::row::Rule;
use super::rules::Rules;
use super::step::Position;
use crate::address::RuntimeAddress;

/// A stack that goes on has another return address within so many bytes, but for a huge frame.
const USUAL_FRAME: u64 = 4 << 10;

/// The kernel gives a program no more than this for its arguments and environment.
const MOST_ARGUMENTS: u64 = 8 << 20;

/// The outermost frame that the walk has reached.
#[derive(Clone, Copy)]
pub struct LastFrame {
    pub address: CodeAddress,
    pub sp: u64,
    /// The step from it trusted the frame pointer.
    pub is_guessed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Finding {
    Root,
    Switch,
}

/// The step from `last` has led to `at`, which is no return address.
pub fn at_bad_address(
    last: LastFrame,
    at: &Position<'_>,
    code: &mut impl Code,
    rules: &mut Rules,
) -> Option<Finding> {
    let study = code.study(last.address, rules)?;
    if last.is_guessed || study.switches_stack {
        return at_lost_frame(last, at, code, rules);
    }
    if !study.is_confirmed {
        return None;
    }
    // The step is right, so no call made this frame, unless it has been overwritten. A coroutine's
    // first frame gets 0, a function to end in, or whatever is at the top of its stack.
    let is_null = at.address == CodeAddress::Return(RuntimeAddress(0));
    if is_null && holds_arguments(at.memory, at.sp) {
        return Some(Finding::Root);
    }
    let is_planted = is_null || code.site(at.address, rules).is_some();
    (is_planted || is_top(at.memory, at.sp, code, rules)).then_some(Finding::Switch)
}

/// No step from `last` could be made.
pub fn at_lost_frame(
    last: LastFrame,
    at: &Position<'_>,
    code: &mut impl Code,
    rules: &mut Rules,
) -> Option<Finding> {
    let study = code.study(last.address, rules)?;
    // Code that calls, can't return and has nothing above it is what starts a coroutine.
    let may_be_trampoline = last.is_guessed && matches!(last.address, CodeAddress::Return(_));
    (study.switches_stack || (may_be_trampoline && is_top(at.memory, last.sp, code, rules)))
        .then_some(Finding::Switch)
}

/// The step from `last` needs the word at `wanted`. `is_full` says that the copy ended for lack of
/// room.
pub fn outside_copy(
    last: LastFrame,
    at: &Position<'_>,
    wanted: u64,
    is_full: bool,
    code: &mut impl Code,
    rules: &mut Rules,
) -> Option<Finding> {
    let end = at.memory.start.wrapping_add(at.memory.bytes.len() as u64);
    match wanted.wrapping_sub(end) {
        ..USUAL_FRAME if is_full => None,
        // A call would have touched that page.
        0 if !at.memory.bytes.is_empty() && !last.is_guessed => {
            let study = code.study(last.address, rules)?;
            (study.is_confirmed || study.switches_stack).then_some(Finding::Switch)
        }
        _ => at_lost_frame(last, at, code, rules),
    }
}

/// Whether the thread has only just been made, and not yet branched off its parent's path.
pub fn is_new_thread(at: &Position<'_>, code: &mut impl Code, rules: &mut Rules) -> bool {
    // Every architecture here has the result of a system call in its first register.
    at.registers.get(0) == Some(0)
        && code
            .study(at.address, rules)
            .is_some_and(|study| study.follows_clone)
}

/// Whether the kernel's `argc` and `argv` are at `sp`. On aarch64, musl gets from `_start` to the
/// function that calls `main` by jumps, so that function's return address is 0 and its frame is
/// right below them.
fn holds_arguments(memory: Memory<'_>, sp: u64) -> bool {
    let next = memory.read(sp.wrapping_add(memory.word.into()));
    memory.read(sp).zip(next).is_some_and(|(count, first)| {
        // A loader that is run as a command puts the count of what remains in place of its name.
        (1..MOST_ARGUMENTS).contains(&count)
            && ((1..MOST_ARGUMENTS).contains(&first.wrapping_sub(sp)) || first == count - 1)
    })
}

/// Whether no return address follows `sp`.
fn is_top(memory: Memory<'_>, sp: u64, code: &mut impl Code, rules: &mut Rules) -> bool {
    let mask = code.address_mask();
    let mut words = (0..USUAL_FRAME)
        .step_by(memory.word.into())
        .map_while(|offset| memory.read(sp.wrapping_add(offset)))
        .map(|word| CodeAddress::Return(RuntimeAddress(word & mask)));
    !words.any(|address| {
        code.is_generated(address)
            || code
                .site(address, rules)
                .is_some_and(|site| site.rule != Rule::NotAReturnAddress)
    })
}
