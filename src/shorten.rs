//! Shortens a name to a width, giving up its least telling parts first.

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::merge_mark::{BARE, unmarked};

const NARROWEST_WITH_DETAIL: usize = 16;

/// Generic arguments go first, innermost first; then leading namespaces or folders; and only then
/// the end.
pub fn shorten(name: &str, width: usize) -> String {
    let fits = |text: &String| text.width() <= width;
    if name.width() <= width {
        return name.to_owned();
    }
    // The others' names are the least telling part, and the mark is kept for as long as it can be.
    if let Some(own) = unmarked(&name.into()) {
        return match width.checked_sub(2 * BARE.len()) {
            Some(_) => shorten(&own.decoded(), width - BARE.len()) + BARE,
            None => cut(&(shorten(&own.decoded(), width) + BARE), width),
        };
    }
    // What tells it from its namesakes may take half of the room.
    let (own, detail) = name.split_at(without_detail(name).len());
    if !own.is_empty() && !detail.is_empty() && width >= NARROWEST_WITH_DETAIL {
        let room = width.saturating_sub(own.width()).max(width / 2);
        let mut folded = (0..4).rev().map(|depth| fold_generics(detail, depth));
        let detail = folded.find(|it| it.width() <= room);
        let detail = detail.unwrap_or_else(|| cut(&fold_generics(&name[own.len()..], 0), room));
        return shorten(own, width - detail.width()) + &detail;
    }
    if let Some(fitting) = (0..4)
        .rev()
        .map(|depth| fold_generics(name, depth))
        .find(fits)
    {
        return fitting;
    }
    let name = fold_generics(name, 0);
    let tails = segment_starts(&name)
        .into_iter()
        .map(|start| format!("…{}", &name[start..]));
    let shortest = tails.clone().next_back().unwrap_or_else(|| name.clone());
    tails
        .clone()
        .find(fits)
        .unwrap_or_else(|| cut(&shortest, width))
}

/// Breaks a text into lines at its spaces. A word that is wider than a line is cut.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines = Vec::<String>::new();
    for word in text.split(' ') {
        match lines
            .last_mut()
            .filter(|line| line.width() + word.width() < width)
        {
            Some(line) => line.extend([" ", word]),
            None => lines.push(cut(word, width)),
        }
    }
    lines
}

/// The `(int) const` of `Box::get(int) const`.
pub fn parameters_of(name: &str) -> Option<&str> {
    let end = name.rfind(')')?;
    let is_qualifier = |word| matches!(word, "const" | "volatile" | "&" | "&&");
    name[end + 1..]
        .split_whitespace()
        .all(is_qualifier)
        .then_some(())?;
    let mut depth = 0;
    let start = name[..=end].rfind(|character| {
        depth += i32::from(character == ')') - i32::from(character == '(');
        depth == 0
    })?;
    Some(&name[start..]).filter(|_| !name[..start].ends_with("operator"))
}

/// `put` for `put(int) [a.cc]`.
fn without_detail(name: &str) -> &str {
    let bracket = name.strip_suffix(']').and_then(|it| it.rsplit_once(" ["));
    let name = bracket.map_or(name, |(before, _)| before);
    &name[..name.len() - parameters_of(name).map_or(0, str::len)]
}

pub fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let mut used = 1;
    let fitting = text.chars().take_while(|character| {
        used += character.width().unwrap_or(0);
        used <= width
    });
    fitting.chain(['…']).collect()
}

/// Replaces what is inside more than `depth` angle brackets with `…`. The `<` that starts `<Type as
/// Trait>::method` or belongs to an operator isn't one of them.
fn fold_generics(name: &str, depth: usize) -> String {
    let (mut folded, mut level) = (String::new(), 0);
    for (at, character) in name.char_indices() {
        let before = &name[..at];
        let is_operator = before
            .trim_end_matches(['<', '>', '=', '-'])
            .ends_with("operator");
        if character == '>' && level > 0 && !before.ends_with('-') && !is_operator {
            level -= 1;
        }
        if level <= depth {
            folded.push(character);
        }
        if character == '<' && at > 0 && !is_operator {
            level += 1;
            if level == depth + 1 {
                folded.push('…');
            }
        }
    }
    folded
}

/// Where each `::` or `/` is, except those that would leave only a closure's placeholder or generic
/// arguments.
fn segment_starts(name: &str) -> Vec<usize> {
    let is_telling = |rest: &str| !rest.starts_with(['{', '<']) && !rest.starts_with("operator");
    let starts = name.match_indices("::").chain(name.match_indices('/'));
    let mut starts: Vec<_> = starts
        .filter(|(at, separator)| *at > 0 && is_telling(&name[at + separator.len()..]))
        .map(|(at, _)| at)
        .collect();
    starts.sort_unstable();
    starts
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn merged_code_keeps_its_own_name_and_a_mark() {
        let name = "shop::audit [merged with shop::render]";
        assert_eq!(shorten(name, 30), "shop::audit [merged]");
        assert_eq!(shorten(name, 18), "…::audit [merged]");
    }

    #[test]
    fn what_tells_namesakes_apart_is_kept() {
        let lambda = "app::server::serve::{lambda}::operator() [serve.cc:12]";
        assert_eq!(
            shorten(lambda, 46),
            "…::serve::{lambda}::operator() [serve.cc:12]"
        );
        let overload = "app::Table::put(std::vector<std::pair<int, long> >, int) const";
        assert_eq!(
            shorten(overload, 45),
            "app::Table::put(std::vector<…>, int) const"
        );
        assert_eq!(parameters_of("A::operator()"), None);
    }

    #[test]
    fn the_least_telling_parts_go_first() {
        let name =
            "std::vector<std::pair<int, long>, std::allocator<std::pair<int, long>>>::push_back";
        assert_eq!(
            shorten(name, 60),
            "std::vector<std::pair<…>, std::allocator<…>>::push_back"
        );
        assert_eq!(shorten(name, 30), "std::vector<…>::push_back");
        assert_eq!(shorten(name, 23), "…::vector<…>::push_back");
        assert_eq!(shorten(name, 8), "…::push…");
        assert_eq!(
            shorten("app::server::handle::{{closure}}", 24),
            "…::handle::{{closure}}"
        );
        assert_eq!(
            shorten("<a::Type<u8, u16> as b::Trait>::run", 32),
            "<a::Type<…> as b::Trait>::run"
        );
        assert_eq!(shorten("/home/user/project/src/main.c", 14), "…/src/main.c");
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn the_result_always_fits(
            name in "(a|::|<|>|/|operator|世|->|\\{|\\(|\\)| \\[|\\]){0,30}",
            width in 1..40_usize,
        ) {
            prop_assert!(shorten(&name, width).width() <= width);
        }
    }
}
