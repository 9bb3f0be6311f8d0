//! The parameter list that a C++ linker name has, and that [`super::demangle`] leaves out.

use super::demangle::{cpp_with, overload};
use crate::elf::without_clone_suffix;
use crate::shorten::parameters_of;
use crate::text::Text;

/// The start of a longer list is enough for people, and a function's variant tells the rest.
const LONGEST_SIGNATURE: usize = 200;

/// Like `(int, char*) const`. Empty for any other language.
pub fn signature(symbol: &[u8]) -> Text {
    let symbol = without_clone_suffix(symbol);
    let whole = str::from_utf8(symbol)
        .ok()
        .filter(|_| overload(symbol) != 0);
    let whole = whole.and_then(|name| cpp_with(name, cpp_demangle::DemangleOptions::new()));
    let whole = whole.unwrap_or_default();
    let Some(signature) = parameters_of(&whole) else {
        return Text::default();
    };
    let signature = signature
        .replace("std::__cxx11::", "std::")
        .replace("std::__1::", "std::")
        .replace(
            "std::basic_string<char, std::char_traits<char>, std::allocator<char> >",
            "std::string",
        );
    match signature.floor_char_boundary(LONGEST_SIGNATURE) {
        end if end < signature.len() => format!("{}…)", &signature[..end]).into(),
        // It calls the plain destructor, and then frees the object.
        _ if symbol.ends_with(b"D0Ev") && whole.contains('~') => "() [deleting]".into(),
        _ => signature.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cpp_functions_have_one() {
        let cases = [
            ("_Z3puti", "(int)"),
            ("_ZNK2ns4Type6methodEid.isra.0.cold", "(int, double) const"),
            ("_Z3maxIiET_S0_S0_", "(int, int)"),
            ("_Z3runPFviE", "(void (*)(int))"),
            ("_ZN1AclEv", "()"),
            ("_ZN1AD0Ev", "() [deleting]"),
            (
                "_Z3putRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE",
                "(std::string const&)",
            ),
            ("_ZN5names6crunch17h0123456789abcdefE", ""),
            ("work", ""),
        ];
        for (symbol, wanted) in cases {
            assert_eq!(signature(symbol.as_bytes()).to_string(), wanted);
        }
    }
}
