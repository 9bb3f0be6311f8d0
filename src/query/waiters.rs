//! Which of a stack's functions a wait is put down to.
//!
//! That is the innermost outside the runtime. But a program may have one function through which it
//! waits for events of every kind, and then that function's caller says what for.

use rustc_hash::FxHashMap;

use super::manners::{Manner, Manners};
use super::stacks::Stacks;
use super::waiting::Waiting;
use crate::profile::{FunctionId, Location, Profile};

pub struct Waiters<'a> {
    pub manners: Manners<'a>,
    /// By function: whether waits for events come to it from several callers.
    is_generic: Vec<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Waiter {
    pub function: FunctionId,
    /// The generic function that it waited in, if it did.
    pub via: Option<FunctionId>,
}

impl<'a> Waiters<'a> {
    pub fn new(profile: &'a Profile, stacks: &Stacks<'_>, waiting: &Waiting) -> Self {
        let mut waiters = Self {
            manners: Manners::new(profile),
            is_generic: vec![false; profile.functions.len()],
        };
        let events = waiting
            .places
            .iter()
            .filter(|&&(stack, cause)| waiters.manners.of(stack, cause) == Manner::Event);
        let mut chains: Vec<Vec<_>> = events
            .map(|&(stack, _)| waiters.own(&stacks.path_of(stack)).collect())
            .collect();
        // Each round takes the innermost function off the chains in which that one is generic.
        while !chains.is_empty() {
            let mut first_callers = FxHashMap::default();
            for chain in &chains {
                if let [function, caller, ..] = chain[..] {
                    waiters.is_generic[function.index()] |=
                        *first_callers.entry(function).or_insert(caller) != caller;
                }
            }
            chains.retain(|chain| chain.len() > 1 && waiters.is_generic[chain[0].index()]);
            chains.iter_mut().for_each(|chain| _ = chain.remove(0));
        }
        waiters
    }

    /// Innermost first.
    pub fn own(&self, path: &[Location]) -> impl Iterator<Item = FunctionId> {
        let functions = path.iter().rev().map(|step| step.function);
        functions.filter(|function| self.manners.is_runtime.get(function.index()) == Some(&false))
    }

    pub fn is_generic(&self, function: FunctionId) -> bool {
        self.is_generic.get(function.index()) == Some(&true)
    }

    /// For a thread that isn't blocked. `path` is never empty.
    pub fn innermost(&self, path: &[Location]) -> FunctionId {
        self.own(path)
            .next()
            .unwrap_or(path[path.len() - 1].function)
    }

    pub fn of(&self, path: &[Location]) -> Waiter {
        let innermost = self.innermost(path);
        let function = self
            .own(path)
            .find(|&function| !self.is_generic(function))
            .unwrap_or(innermost);
        Waiter {
            function,
            via: Some(innermost).filter(|&via| via != function),
        }
    }
}
