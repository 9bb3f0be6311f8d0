//! Finds the callers of an interpreter, for its traces: they run an unknown way below its frame.
//!
//! It isn't enough that a word looks like a return address. Slots that a frame hasn't written still
//! hold those of earlier calls, often as a whole chain up to the root.

use super::code::{Code, CodeAddress};
use super::evaluate::Missing;
use super::row::Rule;
use super::rules::Rules;
use super::skid;
use super::step::{Position, Stepper};
use crate::address::RuntimeAddress;

/// How far LuaJIT gets below the return address in its interpreter's frame: a trace spills up to
/// 1 KB, and leaving one saves every register.
const DEEPEST_TRACE: u64 = 1536;

/// How many callers a return address must lead to, at the least, before it counts.
const SHORTEST_CHAIN: usize = 6;

pub fn is_interpreter(address: CodeAddress, code: &mut impl Code, rules: &mut Rules) -> bool {
    code.study(address, rules)
        .is_some_and(|study| study.is_interpreter)
}

/// The caller of the interpreter at `inside`, for code that runs some way below its frame.
///
/// That is the nearest return address with callers of its own, if it follows a call into the
/// interpreter. Every other such address within reach must be in its chain, or be shown to be
/// stale.
pub fn above_interpreter<'a>(
    stepper: &mut Stepper,
    at: Position<'a>,
    inside: CodeAddress,
    code: &mut impl Code,
) -> Option<Position<'a>> {
    if !is_interpreter(inside, code, &mut stepper.rules) {
        return None;
    }
    let interpreter = code.site(inside, &mut stepper.rules)?;
    let Rule::Simple(frame) = interpreter.rule else {
        return None;
    };
    let (mask, end) = (code.address_mask(), at.sp.checked_add(DEEPEST_TRACE)?);
    let below_slot = i64::from(frame.cfa_offset) + i64::from(frame.return_slot);
    let mut found: Option<Chain<'a>> = None;
    for slot in (at.sp..end).step_by(at.arch.word().into()) {
        let Some(word) = at.memory.read(slot) else {
            break;
        };
        let address = CodeAddress::Return(RuntimeAddress(word & mask));
        let Some(study) = code.study(address, &mut stepper.rules) else {
            continue;
        };
        let mut start = Position {
            sp: slot.wrapping_sub(below_slot as u64),
            ..at
        };
        start.registers.forget();
        let Ok(caller) = stepper.tried(start, interpreter.rule, mask) else {
            continue;
        };
        let is_settled = found.as_ref().is_some_and(|chain| {
            let is_there =
                |link: &Link| link.cfa == caller.sp && link.function == interpreter.function;
            !study.calls_interpreter || chain.links.iter().any(is_there)
        });
        if is_settled {
            continue;
        }
        let chain = Chain::from(stepper, caller, interpreter.function, end, code);
        let chain = chain.filter(|chain| study.calls_interpreter || !chain.ends_in_generated);
        match (&found, chain) {
            (_, None) => {}
            (Some(nearest), Some(rival)) if nearest.refutes(&rival, code, &mut stepper.rules) => {}
            (None, chain) if study.calls_interpreter && start.sp >= at.sp => found = chain,
            _ => return None,
        }
    }
    Some(found?.first)
}

/// A return address on the stack, and what the tables say of its callers.
struct Chain<'a> {
    first: Position<'a>,
    /// From the interpreter's frame up.
    links: Vec<Link>,
    ends_in_generated: bool,
}

struct Link {
    function: u32,
    cfa: u64,
    returns_to: CodeAddress,
}

impl Link {
    fn new(function: u32, caller: &Position<'_>) -> Self {
        Self {
            function,
            cfa: caller.sp,
            returns_to: caller.address,
        }
    }
}

impl<'a> Chain<'a> {
    /// Follows it to a root, or at least past `end`. `None` if it breaks before that.
    fn from(
        stepper: &mut Stepper,
        first: Position<'a>,
        interpreter: u32,
        end: u64,
        code: &mut impl Code,
    ) -> Option<Self> {
        let mut chain = Self {
            first,
            links: vec![Link::new(interpreter, &first)],
            ends_in_generated: false,
        };
        let mut at = first;
        for length in 0..DEEPEST_TRACE as usize {
            chain.ends_in_generated = code.is_generated(at.address);
            if chain.ends_in_generated {
                break;
            }
            let site = code.site(at.address, &mut stepper.rules)?;
            match site.rule {
                Rule::NotAReturnAddress => return None,
                Rule::Root | Rule::Guess | Rule::Unknown => break,
                _ if length >= SHORTEST_CHAIN && at.sp > end => break,
                Rule::Simple(_) | Rule::General(_) => {}
            }
            let caller = match stepper.tried(at, site.rule, code.address_mask()) {
                Ok(caller) => caller,
                Err(Missing::Memory(wanted)) if wanted > at.sp => break,
                Err(_) => return None,
            };
            // That is how musl's main thread ends on aarch64, and many a coroutine.
            if caller.address == CodeAddress::Return(RuntimeAddress(0)) && length > 0 {
                break;
            }
            chain.links.push(Link::new(site.function, &caller));
            at = caller;
        }
        Some(chain)
    }

    /// Whether the call at which the two chains meet goes to this one's function, and not the
    /// other's.
    fn refutes(&self, rival: &Self, code: &mut impl Code, rules: &mut Rules) -> bool {
        let meeting = self
            .links
            .iter()
            .find_map(|own| Some((own, rival.links.iter().find(|other| other.cfa == own.cfa)?)));
        meeting.is_some_and(|(own, other)| {
            let CodeAddress::Return(address) = own.returns_to else {
                return false;
            };
            own.function != other.function && skid::calls(address, own.function, code, rules)
        })
    }
}
