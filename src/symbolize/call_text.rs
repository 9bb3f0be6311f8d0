//! Reads from Rust source which function a call names.
//!
//! When rustc merges two private functions, one is gone from the binary without a trace, and its
//! callers call the other. Only the source at the call still has its name.

pub struct SourceText {
    text: String,
    line_starts: Vec<usize>,
}

fn is_in_name(letter: char) -> bool {
    letter.is_alphanumeric() || letter == '_'
}

impl SourceText {
    pub fn new(text: String) -> Self {
        let later = text.match_indices('\n').map(|(at, _)| at + 1);
        let line_starts = [0].into_iter().chain(later).collect();
        Self { text, line_starts }
    }

    /// `draw` where `shapes::draw(`, `draw::<T>(` or the method's `draw(` starts. Both numbers
    /// count from 1.
    pub fn callee_at(&self, line: u32, column: u32) -> Option<&str> {
        let start = *self.line_starts.get(line.checked_sub(1)? as usize)?;
        let line = self.text[start..].lines().next()?;
        let (at, _) = line.char_indices().nth(column.checked_sub(1)? as usize)?;
        let (before, call) = line.split_at(at);
        let (path, after) = call.split_at(call.find(|it| !is_in_name(it) && it != ':')?);
        let path = match after.strip_prefix('<') {
            // The arguments may be those of a type, with the function still to come.
            Some(rest) => path
                .strip_suffix("::")
                .filter(|_| rest.split('(').next().is_some_and(|it| it.ends_with('>')))?,
            None => after.starts_with('(').then_some(path)?,
        };
        let name = path.rsplit("::").next().filter(|name| !name.is_empty());
        name.filter(|_| !before.ends_with(is_in_name))
    }

    /// The lines on which a function of this name starts.
    pub fn definitions(&self, name: &str) -> Vec<u32> {
        let start = format!("fn {name}");
        let found = self.text.match_indices(&start).map(|(at, _)| at);
        found
            .filter(|at| self.text[at + start.len()..].starts_with(['(', '<']))
            .map(|at| self.line_starts.partition_point(|&start| start <= at) as u32)
            .collect()
    }
}

/// The last part of a function's name, if that is how the source must spell a call of it. The
/// standard library and its traits are also called by operators, loops and the end of a scope.
pub fn spelling(function: &str) -> Option<&str> {
    let is_implicit = ["core::", "alloc::", "std::"].iter().any(|library| {
        function.trim_start_matches('<').starts_with(library)
            || function.contains(&format!(" as {library}"))
            || function.contains(&format!("<impl {library}"))
    });
    let bare = match function.ends_with('>') {
        true => function.split("::<").next()?,
        false => function,
    };
    // `Type::<T>::method::<U>` has been cut too early, to the name of its type.
    let is_name =
        |name: &&str| name.starts_with(char::is_lowercase) && name.chars().all(is_in_name);
    bare.rsplit("::")
        .next()
        .filter(is_name)
        .filter(|_| !is_implicit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_is_read_from_its_start() {
        let text =
            "fn draw<T>() {}\nlet é = a::draw(x.go(), f::<u8>(), V::<u8>::new(), say!(), n);";
        let source = SourceText::new(text.to_owned());
        let at = |column| source.callee_at(2, column);
        assert_eq!([9, 19, 25].map(at), [Some("draw"), Some("go"), Some("f")]);
        assert_eq!([0, 13, 17, 36, 52, 60, 999].map(at), [None; 7]);
        assert_eq!(source.callee_at(3, 1), None);
        assert_eq!(source.definitions("draw"), [1]);
        assert!(source.definitions("dra").is_empty());
    }

    #[test]
    fn only_what_is_called_by_name_has_a_spelling() {
        let cases = [
            ("shop::audit", Some("audit")),
            ("shop::audit::<shop::Cart>", Some("audit")),
            ("<shop::Cart as shop::Check>::audit", Some("audit")),
            ("<shop::Cart as core::ops::deref::Deref>::deref", None),
            ("core::ptr::drop_in_place<shop::Cart>", None),
            ("shop::main::{{closure}}", None),
        ];
        for (function, name) in cases {
            assert_eq!(spelling(function), name, "{function}");
        }
    }
}
