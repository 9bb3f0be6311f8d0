//! GNAT's names: `shop__cart__grind__2` is `shop.cart.grind`.
//!
//! C has such names too, so the caller must know that the code is Ada.

const OPERATORS: [(&str, &str); 19] = [
    ("Oabs", "abs"),
    ("Oadd", "+"),
    ("Oand", "and"),
    ("Oconcat", "&"),
    ("Odivide", "/"),
    ("Oeq", "="),
    ("Oexpon", "**"),
    ("Oge", ">="),
    ("Ogt", ">"),
    ("Ole", "<="),
    ("Olt", "<"),
    ("Omod", "mod"),
    ("Omultiply", "*"),
    ("One", "/="),
    ("Onot", "not"),
    ("Oor", "or"),
    ("Orem", "rem"),
    ("Osubtract", "-"),
    ("Oxor", "xor"),
];

pub fn demangle(symbol: &str) -> Option<String> {
    // A library-level subprogram has a prefix, and a nested one a number after a dot.
    let name = symbol.strip_prefix("_ada_").unwrap_or(symbol);
    let is_number = |text: &str| text.bytes().all(|it| it.is_ascii_digit() || it == b'_');
    let name = match name.split_once('.') {
        Some((name, number)) => is_number(number).then_some(name)?,
        None => name,
    };
    name.starts_with(|first: char| first.is_ascii_lowercase())
        .then_some(())?;
    // `X` with any `b` and `n` only says that it is declared in a package's body.
    let name = match name.rsplit_once('X') {
        Some((name, marks)) if marks.bytes().all(|mark| b"bn".contains(&mark)) => name,
        _ => name,
    };
    let part = |part: &str| match OPERATORS.iter().find(|(word, _)| *word == part) {
        Some((_, operator)) => format!("\"{operator}\""),
        None => match part {
            "_elabb" => "'Elab_Body".to_owned(),
            "_elabs" => "'Elab_Spec".to_owned(),
            // The body of a task.
            _ => ["TKB", "TK"]
                .iter()
                .find_map(|suffix| part.strip_suffix(suffix))
                .unwrap_or(part)
                .to_owned(),
        },
    };
    let parts: Vec<_> = name
        .split("__")
        .filter(|part| !is_number(part))
        .map(part)
        .collect();
    Some(parts.join(".").replace(".'", "'"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_those_of_the_source() {
        let cases = [
            ("_ada_shop", Some("shop")),
            ("shop__cart__grind__2", Some("shop.cart.grind")),
            ("shop__total.3", Some("shop.total")),
            ("shop__cart__helperXn", Some("shop.cart.helper")),
            ("shop__Oadd", Some("shop.\"+\"")),
            ("shop__workerTKB", Some("shop.worker")),
            ("shop___elabb", Some("shop'Elab_Body")),
            ("__gnat_malloc", None),
        ];
        for (symbol, name) in cases {
            assert_eq!(demangle(symbol).as_deref(), name, "{symbol}");
        }
    }
}
