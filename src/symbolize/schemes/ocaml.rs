//! OCaml's linker names: `camlStdlib__List__map_482` is `Stdlib.List.map`.
//!
//! Up to 5.0 two underscores follow a module's name. Later a dot or a dollar does, and the
//! underscores only join a library to its modules.

pub fn demangle(symbol: &str) -> Option<String> {
    let name = symbol
        .strip_prefix("caml")
        .filter(|name| name.starts_with(|first: char| first.is_ascii_uppercase()))?;
    let (mut rest, mut path, mut parts) = (without_stamp(name), String::new(), 1);
    // A function's own name may have two underscores in it, and it never starts with a capital.
    let mut is_module = true;
    while let Some(letter) = rest.chars().next() {
        if let Some((escaped, after)) = escape(rest) {
            path.push(escaped);
            rest = after;
        } else if let Some(after) = rest
            .strip_prefix(['.', '$'])
            .or_else(|| rest.strip_prefix("__").filter(|_| is_module))
        {
            path.push('.');
            is_module = after.starts_with(|first: char| first.is_ascii_uppercase());
            (rest, parts) = (after, parts + 1);
        } else {
            path.push(letter);
            rest = &rest[letter.len_utf8()..];
        }
    }
    (parts > 1).then_some(path)
}

/// The compiler numbers each function. Flambda 2 gives it two numbers, and `_code`.
fn without_stamp(name: &str) -> &str {
    fn without_number(name: &str) -> Option<&str> {
        let (bare, number) = name.rsplit_once('_')?;
        number.parse::<u32>().is_ok().then_some(bare)
    }
    name.strip_suffix("_code")
        .and_then(|name| without_number(without_number(name)?))
        .or_else(|| without_number(name))
        .unwrap_or(name)
}

/// `$2b`, or `$$2b` where a dollar is the separator, is a `+`. No name starts with a digit.
fn escape(text: &str) -> Option<(char, &str)> {
    let code = text.strip_prefix("$$").or(text.strip_prefix('$'))?;
    let (digits, after) = code.split_at_checked(2)?;
    let letter = char::from(u8::from_str_radix(digits, 16).ok()?);
    letter.is_ascii_punctuation().then_some((letter, after))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_scheme_gives_the_same_path() {
        let cases = [
            ("camlShop__grind_81", Some("Shop.grind")),
            ("camlShop.grind_274", Some("Shop.grind")),
            ("camlShop$add_274", Some("Shop.add")),
            ("camlShop__grind_1_3_code", Some("Shop.grind")),
            ("camlStdlib__List__map_482", Some("Stdlib.List.map")),
            ("camlStdlib__List.map_482", Some("Stdlib.List.map")),
            ("camlShop__entry", Some("Shop.entry")),
            ("camlShop.sha_256_12", Some("Shop.sha_256")),
            ("camlShop__a__b_12", Some("Shop.a__b")),
            ("camlShop__$2b$2b_12", Some("Shop.++")),
            ("camlShop$$$2b$$2b_12", Some("Shop.++")),
            ("camlShop.go$27_12", Some("Shop.go'")),
            ("caml_call_gc", None),
            ("camlHelper", None),
        ];
        for (symbol, name) in cases {
            assert_eq!(demangle(symbol).as_deref(), name, "{symbol}");
        }
    }
}
