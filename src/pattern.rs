//! Names that the user types to select things: matched whole, or as globs.

use std::convert::Infallible;
use std::fmt;
use std::str::FromStr;

use crate::merge_mark::unmarked;
use crate::text::{Text, printable};

/// The kernel cuts a task's name to this many bytes.
pub const LONGEST_TASK_NAME: usize = 15;

#[derive(Clone, Debug)]
pub struct Pattern {
    literal: String,
    glob: Option<glob::Pattern>,
}

impl Pattern {
    pub fn new(text: &str) -> Self {
        // A name in brackets, like `[kernel]`, is never a character class.
        let bracketed = text.starts_with('[') && text.ends_with(']');
        let is_glob = !bracketed && text.contains(['*', '?', '[']);
        Self {
            literal: text.to_owned(),
            glob: is_glob.then(|| glob::Pattern::new(text).ok()).flatten(),
        }
    }

    /// As it was typed.
    pub fn literal(&self) -> &str {
        &self.literal
    }

    pub fn matches(&self, name: &Text) -> bool {
        self.matches_str(&name.decoded()) || self.literal == name.to_string()
    }

    /// A process or a thread also matches by the name that the kernel cut short.
    pub fn matches_task(&self, name: &Text) -> bool {
        self.matches(name)
            || (name.bytes().len() == LONGEST_TASK_NAME
                && self.literal.as_bytes().starts_with(name.bytes()))
    }

    /// The literal comes first, so that `[kernel]` and `operator[]` mean themselves.
    fn matches_str(&self, name: &str) -> bool {
        name == self.literal || self.glob.as_ref().is_some_and(|glob| glob.matches(name))
    }

    /// A function also matches by its last path segments, with or without generic arguments
    /// and the mark of merged code.
    pub fn matches_function(&self, name: &Text) -> bool {
        match unmarked(name) {
            Some(own) => self.matches(name) || self.matches_own_name(&own),
            None => self.matches_own_name(name),
        }
    }

    fn matches_own_name(&self, name: &Text) -> bool {
        let by_segments = |name: &str| {
            self.matches_str(name)
                || ["::", "."].iter().any(|separator| {
                    let mut starts = name
                        .match_indices(separator)
                        .map(|(at, _)| at + separator.len());
                    starts.any(|start| self.matches_str(&name[start..]))
                })
        };
        let name = name.decoded();
        // `<Type as Trait>::method` is also `Type::method` and `Trait::method`.
        let as_method = |bare: &str| {
            let (implementer, rest) = bare.strip_prefix('<')?.split_once(" as ")?;
            let (implemented, method) = rest.split_once('>')?;
            Some(
                [implementer, implemented]
                    .iter()
                    .any(|owner| by_segments(&format!("{owner}{method}"))),
            )
        };
        let bare = name.contains('<').then(|| without_generics(&name));
        by_segments(&name)
            || bare.is_some_and(|bare| by_segments(&bare) || as_method(&bare) == Some(true))
    }
}

/// `Vec<u8>::push::<T>` becomes `Vec::push`. A leading `<Type as Trait>` is no argument list, and
/// stays.
fn without_generics(name: &str) -> String {
    let mut bare = String::new();
    let mut depth = 0_usize;
    let mut previous = ' ';
    for character in name.chars() {
        match character {
            '<' if depth > 0
                || !(bare.is_empty() || bare.trim_end_matches('<').ends_with("operator")) =>
            {
                depth += 1
            }
            '>' if depth > 0 && previous != '-' => {
                depth -= 1;
                if depth == 0 && bare.ends_with("::") {
                    bare.truncate(bare.len() - 2);
                }
            }
            _ if depth == 0 => bare.push(character),
            _ => {}
        }
        previous = character;
    }
    bare
}

impl FromStr for Pattern {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self::new(text))
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&printable(&self.literal))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pattern(text: &str) -> Pattern {
        text.parse().unwrap()
    }

    #[test]
    fn names_match_whole_or_as_globs() {
        assert!(pattern("spl*").matches(&"split".into()));
        assert!(!pattern("spl").matches(&"split".into()));
        assert!(pattern("[kernel]").matches(&"[kernel]".into()));
        assert!(!pattern("[kernel]").matches(&"k".into()));
        assert!(pattern("tokio-runtime-worker").matches_task(&"tokio-runtime-w".into()));
        assert!(!pattern("tokio-runtime-worker").matches_task(&"tokio".into()));
        assert!(pattern("rank[0-3]").matches(&"rank2".into()));
    }

    #[test]
    fn functions_match_by_their_last_segments() {
        let matches = |typed: &str, name: &str| pattern(typed).matches_function(&name.into());
        assert!(matches("relax", "solver::relax"));
        assert!(matches("Type::method", "ns::Type<int, ns::Other>::method"));
        assert!(matches("crunch", "names::crunch::<[u8; 4]>"));
        assert!(matches("operator<<", "ns::operator<<"));
        assert!(matches("grind", "main.grind"));
        assert!(
            ["Type::go", "b::Trait::go"]
                .iter()
                .all(|typed| matches(typed, "<a::Type<u8> as b::Trait<u8>>::go"))
        );
        assert!(!matches("lax", "solver::relax"));
        assert!(!matches("solver", "solver::relax"));
        assert!(!matches("Other", "sort<ns::Other>"));
    }
}
