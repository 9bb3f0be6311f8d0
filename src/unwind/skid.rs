//! Joins a precise event's instruction to its stack.
//!
//! PEBS and IBS note the instruction at once, but the registers, the stack and the chain of frame
//! pointers are those of the interrupt, some instructions later. The thread may have pushed, called
//! or returned since. A caller is only believed if its call leads to the sampled function.

use super::code::{Code, CodeAddress, Step};
use super::rules::Rules;
use crate::address::RuntimeAddress;
use crate::profile::{Cut, Ending};

/// How far the thread is taken to have got after a return, in bytes.
const LONGEST_SKID: u64 = 96;
/// How many calls it may have made.
const DEEPEST_SKID: usize = 4;

pub fn calls(
    return_address: RuntimeAddress,
    function: u32,
    code: &mut impl Code,
    rules: &mut Rules,
) -> bool {
    let target = code.call_target(return_address);
    target
        .and_then(|target| code.site(CodeAddress::Interrupted(target), rules))
        .is_some_and(|site| site.function == function)
}

/// Whether the call before `return_address` is known to go to a function other than this one.
pub fn calls_another(
    return_address: RuntimeAddress,
    function: u32,
    code: &mut impl Code,
    rules: &mut Rules,
) -> bool {
    code.call_target(return_address)
        .is_some_and(|target| !code.is_reentered(target))
        && !calls(return_address, function, code, rules)
}

/// A return address that an earlier call left on the stack fits too, but the one above it seldom
/// does.
fn fits(
    steps: &[Step],
    [first, second]: [Option<RuntimeAddress>; 2],
    code: &mut impl Code,
    rules: &mut Rules,
) -> bool {
    let is_direct = first.is_some_and(|address| calls(address, steps[0].function, code, rules));
    let is_contradicted = second
        .zip(steps.get(1))
        .is_some_and(|(address, caller)| calls_another(address, caller.function, code, rules));
    is_direct
        && !is_contradicted
        && !first
            .and_then(|address| code.call_target(address))
            .is_some_and(|entry| code.is_reentered(entry))
}

/// For a walk with unwind tables, whose first step paired the old instruction with the new
/// registers. `returns` are its first return addresses.
pub fn judge(
    steps: &mut Vec<Step>,
    returns: [Option<RuntimeAddress>; 2],
    ending: Ending,
    code: &mut impl Code,
    rules: &mut Rules,
) -> Ending {
    if steps.is_empty() {
        return ending;
    }
    let has_failed = matches!(ending, Ending::Cut(Cut::BadReturnAddress | Cut::OtherStack));
    if !has_failed && fits(steps, returns, code, rules) {
        return ending;
    }
    // Callers that lead to a root are mostly right, and worth showing under the mark.
    if let Ending::Cut(_) = ending {
        steps.truncate(1);
    }
    // They are no evidence for recovering other stacks.
    steps.iter_mut().for_each(|step| step.cfa = 0);
    Ending::Cut(Cut::Skid)
}

/// Puts `leaf` on a chain that starts in another function. `addresses` has where each of `steps`
/// is, and `None` for a gap.
pub fn graft(
    leaf: Step,
    steps: &mut Vec<Step>,
    addresses: &[Option<RuntimeAddress>],
    code: &mut impl Code,
    rules: &mut Rules,
) {
    // The thread has gone on into callees. The chain has the function itself, or at least its
    // caller.
    for index in 1..steps.len().min(2 * DEEPEST_SKID) {
        let Some(address) = addresses[index] else {
            continue;
        };
        let is_itself = steps[index].function == leaf.function;
        if is_itself || calls(address, leaf.function, code, rules) {
            steps.splice(..index + usize::from(is_itself), [leaf]);
            return;
        }
    }
    // It has returned, and is a little past the call.
    let now = addresses[0].unwrap_or_default();
    let mut behind =
        (0..=LONGEST_SKID).map(|distance| RuntimeAddress(now.0.wrapping_sub(distance)));
    let call = behind.find(|&address| calls(address, leaf.function, code, rules));
    let site = call.and_then(|address| code.site(CodeAddress::Return(address), rules));
    let between = match site.filter(|site| site.function == steps[0].function) {
        Some(site) => Some(Step {
            frame: site.frame,
            ..steps[0]
        }),
        // The first of the chain may be the caller, or another of its callees.
        None if addresses.get(1) == Some(&None) => None,
        None => code.gap().map(|frame| Step {
            frame,
            function: frame.0,
            cfa: 0,
        }),
    };
    steps.splice(..1, [leaf].into_iter().chain(between));
}
