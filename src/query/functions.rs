//! Finds the functions that a typed name means, with whatever follows it to pick one namesake.

use std::collections::BTreeSet;

use super::filters::matches_module;
use crate::pattern::Pattern;
use crate::profile::{FunctionId, Namesake, Profile, without_region_number};
use crate::text::Text;

/// By function: whether any of the patterns means it.
pub fn matching(profile: &Profile, patterns: &[Pattern]) -> Vec<bool> {
    let selectors: Vec<_> = patterns.iter().map(|it| Selector::new(it, 2)).collect();
    (0..profile.functions.len())
        .map(FunctionId::new)
        .map(|id| selectors.iter().any(|it| it.matches(profile, id)))
        .collect()
}

/// What could have been typed.
pub fn function_labels(profile: &Profile) -> BTreeSet<Text> {
    let ids = profile.functions_in_use();
    ids.map(|id| profile.label(id).clone()).collect()
}

struct Selector {
    whole: Pattern,
    /// If it ends in ` [a.c:12]` or ` [libz.so]`.
    bracket: Option<Box<Bracket>>,
}

struct Bracket {
    before: Selector,
    inside: Pattern,
}

impl Selector {
    fn new(pattern: &Pattern, most_brackets: u32) -> Self {
        let bracket = || {
            let (before, inside) = pattern.literal().strip_suffix(']')?.rsplit_once(" [")?;
            Some(Box::new(Bracket {
                before: Self::new(&Pattern::new(before), most_brackets.checked_sub(1)?),
                inside: Pattern::new(inside),
            }))
        };
        Self {
            whole: pattern.clone(),
            bracket: bracket(),
        }
    }

    /// Parameters, a file and a module are understood even where no namesake makes them show, so
    /// that one command works on every recording.
    fn matches(&self, profile: &Profile, id: FunctionId) -> bool {
        let function = profile.function(id);
        let is_named = |pattern: &Pattern| {
            pattern.matches_function(&function.name)
                || pattern.literal().as_bytes() == profile.bare_name(id).bytes()
                || without_region_number(function.name.bytes())
                    .is_some_and(|owner| pattern.matches_function(&owner.into()))
        };
        // The `*` of a parameter's type is no glob.
        let is_named_with = |end: &Text| {
            let typed = self.whole.literal();
            !end.bytes().is_empty()
                && (typed.strip_suffix(&*end.decoded()))
                    .or_else(|| typed.strip_suffix(&end.to_string()))
                    .is_some_and(|name| is_named(&Pattern::new(name)))
        };
        let has_more = self.whole.literal().contains(['(', '[']);
        is_named(&self.whole)
            || has_more && profile.detail(id).is_some_and(|it| is_named_with(&it))
            || has_more && is_named_with(&function.particulars.signature)
            || self.bracket.as_ref().is_some_and(|bracket| {
                bracket.before.matches(profile, id)
                    && (matches_module(&bracket.inside, &profile.modules[function.module.index()])
                        || is_at(profile, id, bracket.inside.literal()))
            })
    }
}

/// `place` is the end of a path, with or without `:LINE`.
fn is_at(profile: &Profile, id: FunctionId, place: &str) -> bool {
    let function = Namesake::of(profile.function(id), &profile.files);
    let is_in = |file: &str| {
        let before = function.path.strip_suffix(file.as_bytes());
        !file.is_empty() && before.is_some_and(|it| it.is_empty() || it.ends_with(b"/"))
    };
    // In a comparison one line can be two functions' in turn, so only the label counts there.
    let on_line = place
        .strip_suffix(&format!(":{}", function.line))
        .filter(|_| !profile.is_relabelled());
    is_in(place) || on_line.is_some_and(is_in)
}
