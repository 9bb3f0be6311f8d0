//! What a unit's language means for the names of its functions.

use gimli::{AttributeValue, DwLang};

use super::files::Reader;
use crate::elf::without_clone_suffix;
use crate::symbolize::demangle::demangle;
use crate::symbolize::schemes::ada;
use crate::text::Text;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Language {
    /// Any other, whose symbols are taken to be as good as the names in DWARF.
    #[default]
    Plain,
    /// C and Go, where a name in DWARF is that of one function in a source file.
    Flat,
    Cpp,
    Assembly,
    Rust,
    Ada,
    Fortran,
    /// Its compilers encode names in ways of their own.
    Encoded,
}

impl Language {
    pub fn of(unit: gimli::UnitRef<'_, Reader<'_>>) -> Self {
        let root = unit.entry(unit.header.root_offset()).ok();
        match root.and_then(|root| root.attr_value(gimli::DW_AT_language)) {
            Some(AttributeValue::Language(language)) => Self::from_code(language),
            _ => Self::Plain,
        }
    }

    fn from_code(language: DwLang) -> Self {
        let name = language.static_string().unwrap_or_default();
        let name = name.trim_start_matches("DW_LANG_");
        match name.trim_end_matches(|it: char| it.is_ascii_digit()) {
            "Mips_Assembler" | "Assembly" => Self::Assembly,
            "C" | "Go" => Self::Flat,
            "C_plus_plus" | "C_plus_plus_" => Self::Cpp,
            "Rust" => Self::Rust,
            "Ada" => Self::Ada,
            "Fortran" => Self::Fortran,
            "Cobol" | "Crystal" | "D" | "Dylan" | "Haskell" | "Java" | "Julia" | "Kotlin"
            | "Modula" | "OCaml" | "Pascal" | "Swift" | "Zig" => Self::Encoded,
            _ => Self::Plain,
        }
    }

    pub fn has_scopes(self) -> bool {
        !matches!(self, Self::Flat | Self::Assembly)
    }

    /// GNAT writes a linker name, with all its scopes, where DWARF wants the source's.
    pub fn full_name(self, name: &Text) -> Option<Text> {
        (self == Self::Ada).then_some(())?;
        ada::demangle(&name.decoded()).map(Text::from)
    }

    /// Whether `name`, from DWARF, says more to a programmer than `symbol` does.
    pub fn prefers(self, name: &Text, symbol: &[u8]) -> bool {
        let symbol = without_clone_suffix(symbol);
        let is_encoded = match self {
            Self::Ada | Self::Encoded => true,
            // The other names were chosen with `bind(C)`.
            Self::Fortran => symbol.starts_with(b"_") || symbol.ends_with(b"_"),
            Self::Plain | Self::Flat | Self::Cpp | Self::Assembly | Self::Rust => false,
        };
        let is_readable = || {
            let name = name.decoded();
            let own = name.rsplit("::").next().unwrap_or_default();
            own.is_empty()
                || symbol
                    .strip_suffix(own.as_bytes())
                    .is_some_and(|scope| matches!(scope, [] | [.., b'.' | b':']))
        };
        is_encoded && demangle(symbol).bytes() == symbol && !is_readable()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dwarf_wins_over_a_symbol_that_nothing_decodes() {
        let cases = [
            (
                gimli::DW_LANG_Swift,
                "shop::grind",
                "$s4shop5grindyyF",
                true,
            ),
            (gimli::DW_LANG_Pascal83, "GRIND", "P$SHOP_$$_GRIND", true),
            (gimli::DW_LANG_Haskell, "go", "Main_zdwgo_info", true),
            (
                gimli::DW_LANG_Fortran08,
                "solver::relax",
                "solver_relax_",
                true,
            ),
            (gimli::DW_LANG_Fortran08, "solver::relax", "c_relax", false),
            (gimli::DW_LANG_D, "shop::exported", "exported", false),
            (gimli::DW_LANG_D, "grind", "_D4shop5grindFZv", false),
            (gimli::DW_LANG_C11, "__libc_malloc", "malloc", false),
        ];
        for (code, name, symbol, wins) in cases {
            let language = Language::from_code(code);
            assert_eq!(
                language.prefers(&name.into(), symbol.as_bytes()),
                wins,
                "{symbol}"
            );
        }
    }
}
