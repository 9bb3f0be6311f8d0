//! Makes a stack of a sample that has only the kernel's chain of frame pointers, as `perf record -g` leaves it.
//!
//! Such a chain silently skips the caller of each function that keeps no frame pointer. Where the binaries are at hand
//! their tables tell which those are, and a gap is marked. Where they aren't, the stack can't be called complete.

use super::walk::{Code, CodeAddress, Site, Step};
use super::{Rule, Rules};
use crate::address::RuntimeAddress;
use crate::profile::{Cut, Ending};
use crate::records::Sample;

pub fn walk(sample: &Sample<'_>, rules: &mut Rules, code: &mut impl Code, steps: &mut Vec<Step>) -> Ending {
    let step = |Site { frame, function, .. }| Step { frame, function, cfa: 0 };
    let mut chain = sample.user_chain().iter().map(RuntimeAddress);
    let first = chain.next();
    let Some(leaf) =
        code.site(CodeAddress::Interrupted(first.filter(|_| sample.in_kernel).unwrap_or(sample.ip)), rules)
    else {
        return Ending::Cut(if first.is_some() { Cut::UnknownCode } else { Cut::NotRecorded });
    };
    steps.push(step(leaf));
    let Some(first) = first else { return Ending::Cut(Cut::NotRecorded) };
    // A precise event has an address of its own, and the chain is from a little later.
    let mut rule = match code.site(CodeAddress::Interrupted(first), rules) {
        Some(site) if site.function == leaf.function || leaf.rule == Rule::Unknown => site.rule,
        _ => return Ending::Cut(Cut::NoFramePointer),
    };
    // After a gap the frame pointer may have held anything, until a function that keeps one shows that it didn't.
    let (mut trusted, mut ending) = (steps.len(), Ending::Complete);
    let reason = loop {
        let is_framed = rules.is_framed(rule);
        match rule {
            Rule::Root if trusted == steps.len() => return ending,
            Rule::Root => break Cut::NoFramePointer,
            Rule::Guess | Rule::Unknown => ending = Ending::Inferred,
            _ => {}
        }
        let Some(next) = chain.next() else {
            // The kernel stops after `perf_event_max_stack` entries, 127 by default.
            break if sample.chain.0.len() >= 127 { Cut::TooDeep } else { Cut::NoFramePointer };
        };
        let site = code.site(CodeAddress::Return(RuntimeAddress(next.0 & code.address_mask())), rules);
        let Some(site) = site.filter(|site| site.rule != Rule::NotAReturnAddress) else { break Cut::NoFramePointer };
        let is_sure = is_framed != Some(false) && trusted == steps.len();
        if is_framed == Some(false) {
            steps.extend(code.gap().map(|frame| Step { frame, function: frame.0, cfa: 0 }));
        }
        steps.push(step(site));
        rule = site.rule;
        if is_sure || rules.is_framed(rule) != Some(false) {
            trusted = steps.len();
        }
    };
    steps.truncate(trusted);
    Ending::Cut(if ending == Ending::Inferred && reason != Cut::TooDeep { Cut::NoUnwindTable } else { reason })
}
