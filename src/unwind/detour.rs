//! Finds a way round a step that fails: past a wrong table, and through generated code that keeps
//! no frame pointer.

use super::code::{Code, CodeAddress};
use super::endings::LastFrame;
use super::evaluate::Missing;
use super::row::Rule;
use super::rules::Rules;
use super::step::{Position, Stepper};
use super::study::Lead;
use super::traces::{above_interpreter, is_interpreter};
use crate::address::RuntimeAddress;

/// For one walk.
#[derive(Default)]
pub struct Detours {
    /// Some generated code keeps no frame pointer, so the register proves nothing about the rest.
    lacks_frame_pointers: bool,
}

/// Whether a frame pointer has led from generated code at `last` to compiled code at `at`, but the
/// instructions lead elsewhere. Code that leaves the register alone passes for its caller.
pub fn contradicts_guess(
    last: LastFrame,
    at: &Position<'_>,
    code: &mut impl Code,
    rules: &mut Rules,
) -> bool {
    let (CodeAddress::Interrupted(caller) | CodeAddress::Return(caller)) = at.address;
    let caller = CodeAddress::Return(RuntimeAddress(caller.0 & code.address_mask()));
    if !code.is_generated(last.address)
        || !code
            .study(caller, rules)
            .is_some_and(|study| study.has_table)
    {
        return false;
    }
    match code.lead(last.address, rules) {
        Some(Lead::Returns(rule)) if rules.is_framed(rule) == Some(true) => false,
        Some(Lead::Returns(Rule::Simple(simple))) if !simple.from_fp => {
            last.sp.wrapping_add_signed(simple.cfa_offset.into()) != at.sp
        }
        Some(Lead::Returns(_)) => true,
        Some(Lead::Leaves(target)) => is_interpreter(CodeAddress::Interrupted(target), code, rules),
        None => false,
    }
}

fn is_return_address(address: CodeAddress, code: &mut impl Code, rules: &mut Rules) -> bool {
    code.is_generated(address)
        || code
            .site(address, rules)
            .is_some_and(|site| site.rule != Rule::NotAReturnAddress)
}

impl Detours {
    /// Moves `at` to its caller, or gives `None` if the step is left to `rule`. `follows_guess`
    /// says that a frame pointer has led here.
    #[cold]
    pub fn step(
        &mut self,
        stepper: &mut Stepper,
        at: &mut Position<'_>,
        rule: Rule,
        follows_guess: bool,
        code: &mut impl Code,
    ) -> Option<Result<(), Missing>> {
        stepper.catch_up(at);
        let caller = if rule == Rule::Guess && code.is_generated(at.address) {
            match through_generated(stepper, *at, follows_guess, code) {
                Some(caller) => {
                    let record = at.fp.wrapping_add(2 * u64::from(at.arch.word()));
                    self.lacks_frame_pointers |= caller.sp != record;
                    caller
                }
                None => return self.lacks_frame_pointers.then_some(Err(Missing::Register)),
            }
        } else {
            past_table(stepper, *at, rule, code)?
        };
        *at = caller;
        Some(Ok(()))
    }
}

fn through_generated<'a>(
    stepper: &mut Stepper,
    at: Position<'a>,
    follows_guess: bool,
    code: &mut impl Code,
) -> Option<Position<'a>> {
    match code.lead(at.address, &mut stepper.rules)? {
        Lead::Returns(rule) => {
            let caller = stepper.tried(at, rule, code.address_mask()).ok()?;
            // HotSpot's adapters move the stack pointer between a frame record and its caller.
            let is_unsure = follows_guess && code.is_generated(caller.address);
            (!is_unsure && is_return_address(caller.address, code, &mut stepper.rules))
                .then_some(caller)
        }
        Lead::Leaves(_) if follows_guess => None,
        Lead::Leaves(target) => {
            above_interpreter(stepper, at, CodeAddress::Interrupted(target), code)
        }
    }
}

/// If `rule` leads to no return address, follows the instructions instead.
fn past_table<'a>(
    stepper: &mut Stepper,
    at: Position<'a>,
    rule: Rule,
    code: &mut impl Code,
) -> Option<Position<'a>> {
    let mask = code.address_mask();
    let usual = stepper.tried(at, rule, mask).ok()?;
    if is_return_address(usual.address, code, &mut stepper.rules) {
        return None;
    }
    let study = code.study(at.address, &mut stepper.rules)?;
    if study.is_interpreter {
        return above_interpreter(stepper, at, at.address, code);
    }
    let correction = study.correction.filter(|_| !study.switches_stack)?;
    let caller = stepper.tried(at, correction, mask).ok()?;
    is_return_address(caller.address, code, &mut stepper.rules).then_some(caller)
}
