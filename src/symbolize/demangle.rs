//! Turns a linker's name for a function into the programmer's, without hash or parameter list.

use std::fmt::{self, Write};

use super::schemes::{dlang, ocaml};
use crate::elf::without_clone_suffix;
use crate::text::Text;

/// A short symbol can expand exponentially. Past this, the raw name is the more useful one.
const LONGEST_NAME: usize = 16 << 10;

struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > LONGEST_NAME {
            Err(fmt::Error)
        } else {
            Ok(())
        }
    }
}

pub fn is_mangled(name: &[u8]) -> bool {
    name.starts_with(b"_Z") || name.starts_with(b"_R") || has_scheme(name)
}

pub fn is_rust(symbol: &[u8]) -> bool {
    str::from_utf8(symbol).is_ok_and(|name| rustc_demangle::try_demangle(name).is_ok())
}

/// Whether it is a name of D or OCaml.
fn has_scheme(symbol: &[u8]) -> bool {
    str::from_utf8(symbol).is_ok_and(|name| by_scheme(name).is_some())
}

fn by_scheme(name: &str) -> Option<String> {
    dlang::demangle(name).or_else(|| ocaml::demangle(name))
}

pub fn demangle(symbol: &[u8]) -> Text {
    let symbol = without_clone_suffix(symbol);
    let demangled = str::from_utf8(symbol).ok().and_then(|name| {
        rust(name)
            .or_else(|| cpp(name))
            .or_else(|| fortran(name))
            .or_else(|| by_scheme(name))
    });
    // glibc gives its internal alias of a function this prefix.
    demangled.map_or_else(
        || symbol.strip_prefix(b"__GI_").unwrap_or(symbol).into(),
        Text::from,
    )
}

/// Tells apart the overloads of C++ and D and the namesakes of OCaml, whose demangled names are the
/// same. Rust's copies of a generic function stay together.
pub fn overload(symbol: &[u8]) -> u32 {
    let symbol = without_clone_suffix(symbol);
    if (symbol.starts_with(b"_Z") && !is_rust(symbol)) || has_scheme(symbol) {
        crc32fast::hash(symbol)
    } else {
        0
    }
}

/// Tells apart the static functions of one name, which GCC numbers when it links them together, and
/// the closures of a Rust function, whose symbols differ only in their hash.
pub fn namesake(symbol: &[u8]) -> u32 {
    const CLOSURE: &[u8] = b"$u7b$$u7b$closure$u7d$$u7d$17h";
    if symbol.windows(CLOSURE.len()).any(|it| it == CLOSURE) {
        return crc32fast::hash(without_clone_suffix(symbol));
    }
    let number = || {
        str::from_utf8(symbol)
            .ok()?
            .split_once(".lto_priv.")?
            .1
            .split('.')
            .next()?
            .parse()
            .ok()
    };
    number().unwrap_or(0)
}

fn rust(name: &str) -> Option<String> {
    let mut text = Bounded(String::new());
    let demangled = rustc_demangle::try_demangle(name)
        .ok()
        .filter(|_| is_mangled(name.as_bytes()))?;
    write!(text, "{demangled:#}").ok()?;
    Some(text.0)
}

fn cpp(name: &str) -> Option<String> {
    cpp_with(name, cpp_demangle::DemangleOptions::new().no_params())
}

pub fn cpp_with(name: &str, options: cpp_demangle::DemangleOptions) -> Option<String> {
    name.starts_with("_Z").then_some(())?;
    let symbol = cpp_demangle::Symbol::new_with_options(
        name,
        &cpp_demangle::ParseOptions::default().recursion_limit(256),
    )
    .ok()?;
    let options = options.no_return_type().recursion_limit(320);
    let mut text = Bounded(String::new());
    symbol.structured_demangle(&mut text, &options).ok()?;
    Some(text.0.replace("[abi:cxx11]", ""))
}

/// gfortran writes `__module_MOD_procedure`, and flang `_QMmodulePprocedure`.
fn fortran(name: &str) -> Option<String> {
    let gfortran = || name.strip_prefix("__")?.split_once("_MOD_");
    let (module, procedure) = gfortran().or_else(|| name.strip_prefix("_QM")?.split_once('P'))?;
    // Fortran ignores case, and both compilers lower it.
    let is_name = |part: &str| !part.is_empty() && !part.contains(|c: char| c.is_ascii_uppercase());
    (is_name(module) && is_name(procedure)).then(|| format!("{module}::{procedure}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_hash_parameters_and_suffix() {
        let cases = [
            (
                "_ZN5names6crunch17h0123456789abcdefE.llvm.42",
                "names::crunch",
            ),
            (
                "_RINvCs1234_5names6crunchAhj4_EB2_",
                "names::crunch::<[u8; 4]>",
            ),
            ("_ZNK2ns4Type6methodEid.isra.0.cold", "ns::Type::method"),
            (
                "_ZNKSt8functionIFviEEclEi",
                "std::function<void (int)>::operator()",
            ),
            ("_Z3maxIiET_S0_S0_", "max<int>"),
            ("_Z4nameB5cxx11v", "name"),
            ("__solver_MOD_relax", "solver::relax"),
            ("__GI_strtok", "strtok"),
            ("BN_MOD_exp", "BN_MOD_exp"),
            ("_Zebra", "_Zebra"),
        ];
        for (symbol, name) in cases {
            assert_eq!(demangle(symbol.as_bytes()).to_string(), name);
        }
    }

    #[test]
    fn a_name_that_explodes_stays_raw() {
        // Each template takes the one before it twice.
        let mut symbol = "_Z1f1AIiiE".to_owned();
        for previous in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ".chars() {
            symbol += &format!("S_IS{previous}_S{previous}_E");
        }
        let symbol = symbol
            .replace("_Z1f1A", "_ZN1BI1A")
            .replace("_ZN1BI", "_Z1fI")
            + "Evv";
        assert_eq!(demangle(symbol.as_bytes()).to_string(), symbol);
    }

    #[test]
    fn overloads_differ_and_rust_instances_do_not() {
        assert_ne!(overload(b"_Z1fi"), overload(b"_Z1fd"));
        assert_eq!(overload(b"_Z1fi"), overload(b"_Z1fi.cold"));
        assert_eq!(overload(b"_Z1fi"), overload(b"_Z1fi.warm"));
        assert_eq!(
            [&b"work"[..], b"work.lto_priv.1", b"work.lto_priv.1.cold"].map(namesake),
            [0, 1, 1]
        );
        assert_eq!(
            overload(b"_ZN1a1b17h0123456789abcdefE"),
            overload(b"_ZN1a1b17h1123456789abcdefE")
        );
    }
}
