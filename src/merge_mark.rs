//! The mark on the name of code that a compiler or linker has made several functions share.

use crate::text::Text;

const START: &[u8] = b" [merged";
pub const BARE: &str = " [merged]";

/// Names are listed while together they take no more than this, and the rest are counted.
const LONGEST_LIST: usize = 60;

/// Like `audit [merged with render, zap]`, or without `others` `audit [merged]`.
pub fn marked(name: &Text, others: &[Text]) -> Text {
    let mut length = 0;
    let fits = |other: &&Text| {
        length += other.bytes().len() + 2;
        length <= LONGEST_LIST
    };
    let listed: Vec<_> = others.iter().take_while(fits).map(Text::bytes).collect();
    let (before, after) = match (listed.len(), others.len() - listed.len()) {
        (0, 0) => ("", String::new()),
        (0, 1) => (" with ", "another".to_owned()),
        (0, rest) => (" with ", format!("{rest} others")),
        (_, 0) => (" with ", String::new()),
        (_, rest) => (" with ", format!(" and {rest} more")),
    };
    let list = listed.join(&b", "[..]);
    [
        name.bytes(),
        START,
        before.as_bytes(),
        &list,
        after.as_bytes(),
        b"]",
    ]
    .concat()
    .into()
}

/// `None` for a name without the mark.
pub fn unmarked(name: &Text) -> Option<Text> {
    let name = name.bytes().strip_suffix(b"]")?;
    let at = name.windows(START.len()).position(|it| it == START)?;
    Some(name[..at].into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mark_stays_short_and_comes_off_again() {
        let long = "x".repeat(70);
        let cases: [(&[&str], _); 5] = [
            (&[], "f[] [merged]"),
            (&["g", "h"], "f[] [merged with g, h]"),
            (&["g", &long, "h"], "f[] [merged with g and 2 more]"),
            (&[&long], "f[] [merged with another]"),
            (&[&long, &long], "f[] [merged with 2 others]"),
        ];
        for (others, wanted) in cases {
            let others: Vec<_> = others.iter().map(|&it| it.into()).collect();
            let name = marked(&"f[]".into(), &others);
            assert_eq!(name.to_string(), wanted);
            assert_eq!(unmarked(&name), Some("f[]".into()));
        }
        assert_eq!(unmarked(&"operator[]".into()), None);
    }
}
