//! Makes a stack of a sample that has only the kernel's chain of frame pointers, as `perf record
//! -g` leaves it.
//!
//! Such a chain silently skips the caller of each function that keeps no frame pointer. Where the
//! binaries are at hand their tables tell which those are, and a gap is marked. Where they aren't,
//! the stack can't be called complete.

use super::code::{Code, CodeAddress, Site, Step};
use super::row::Rule;
use super::rules::Rules;
use super::skid;
use crate::address::RuntimeAddress;
use crate::profile::{Cut, Ending};
use crate::records::Sample;

fn step(
    Site {
        frame, function, ..
    }: Site,
) -> Step {
    Step {
        frame,
        function,
        cfa: 0,
    }
}

pub fn walk(
    sample: &Sample<'_>,
    rules: &mut Rules,
    code: &mut impl Code,
    steps: &mut Vec<Step>,
) -> Ending {
    let first = sample.user_chain().iter().next().map(RuntimeAddress);
    let Some(leaf) = code.site(
        CodeAddress::Interrupted(first.filter(|_| sample.in_kernel).unwrap_or(sample.ip)),
        rules,
    ) else {
        return Ending::Cut(if first.is_some() {
            Cut::UnknownCode
        } else {
            Cut::NotRecorded
        });
    };
    steps.push(step(leaf));
    let Some(first) = first else {
        return Ending::Cut(Cut::NotRecorded);
    };
    // A precise event has an address of its own, and the chain is from a little later.
    match code.site(CodeAddress::Interrupted(first), rules) {
        Some(site) if site.function == leaf.function || leaf.rule == Rule::Unknown => {
            follow(sample, site.rule, rules, code, steps, |_| {})
        }
        Some(site) => {
            let mut addresses = vec![Some(first)];
            steps[0] = step(site);
            let ending = follow(sample, site.rule, rules, code, steps, |address| {
                addresses.push(address)
            });
            skid::graft(step(leaf), steps, &addresses, code, rules);
            ending
        }
        None => Ending::Cut(Cut::NoFramePointer),
    }
}

/// Adds the callers of the one step, whose rule is `rule`. `note` hears each one's return address,
/// or `None` for a gap.
fn follow(
    sample: &Sample<'_>,
    mut rule: Rule,
    rules: &mut Rules,
    code: &mut impl Code,
    steps: &mut Vec<Step>,
    mut note: impl FnMut(Option<RuntimeAddress>),
) -> Ending {
    let mask = code.address_mask();
    let mut chain = sample
        .user_chain()
        .iter()
        .skip(1)
        .map(|address| RuntimeAddress(address & mask));
    // After a gap the frame pointer may have held anything, until a function that keeps one shows
    // that it didn't.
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
            break if sample.chain.0.len() >= 127 {
                Cut::TooDeep
            } else {
                Cut::NoFramePointer
            };
        };
        let site = code.site(CodeAddress::Return(next), rules);
        let Some(site) = site.filter(|site| site.rule != Rule::NotAReturnAddress) else {
            break Cut::NoFramePointer;
        };
        let is_sure = is_framed != Some(false) && trusted == steps.len();
        if let Some(frame) = (is_framed == Some(false)).then(|| code.gap()).flatten() {
            steps.push(Step {
                frame,
                function: frame.0,
                cfa: 0,
            });
            note(None);
        }
        steps.push(step(site));
        note(Some(next));
        rule = site.rule;
        if is_sure || rules.is_framed(rule) != Some(false) {
            trusted = steps.len();
        }
    };
    steps.truncate(trusted);
    Ending::Cut(if ending == Ending::Inferred && reason != Cut::TooDeep {
        Cut::NoUnwindTable
    } else {
        reason
    })
}
