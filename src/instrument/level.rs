//! How much of each module is counted, and which runtimes must be left alone.

use super::coverage::Level;
use crate::arch::Arch;
use crate::elf::{CodeSymbol, Image};
use crate::pattern::Pattern;
use crate::text::Text;

/// Without what follows `.so` or a version's dash.
const RUNTIMES: [&str; 17] = [
    "ld",
    "libc",
    "libpthread",
    "libdl",
    "librt",
    "libstdc++",
    "libgcc_s",
    "libc++",
    "libc++abi",
    "libunwind",
    "libstd",
    "libgfortran",
    "libasan",
    "libtsan",
    "liblsan",
    "libubsan",
    "libclang_rt",
];

/// The user's choices. The last that matches a module holds.
#[derive(Clone, Debug, Default)]
pub struct Levels(pub Vec<(Pattern, Level)>);

pub fn parse_levels(text: &str) -> Result<Levels, String> {
    let choice = |item: &str| {
        let (module, level) = item.rsplit_once('=').unwrap_or(("*", item));
        let typed = level.trim().to_lowercase().replace('_', "-");
        let level = Level::ALL
            .into_iter()
            .find(|level| level.name() == typed || level.name() == format!("{typed}-functions"));
        Some((module.trim().parse().ok()?, level?))
    };
    let choices = text
        .split(',')
        .filter(|item| !item.trim().is_empty())
        .map(choice)
        .collect::<Option<_>>();
    choices.map(Levels).ok_or_else(|| {
        "write MODULE=LEVEL, where LEVEL is all-functions, exports or minimal".to_owned()
    })
}

/// A library's name before `.so`.
fn stem(name: &Text) -> Option<Text> {
    Some(name.decoded().split_once(".so")?.0.into())
}

/// `libc` for `libc-2.31.so` too, and `ld` for `ld-linux-x86-64.so.2`. But `libc-client.so` is a
/// library of its own.
fn family(name: &Text) -> Option<Text> {
    let stem = stem(name)?.to_string();
    let (first, rest) = stem.split_once(['-', '.']).unwrap_or((&stem, "0"));
    let is_variant = rest.starts_with(|first: char| first.is_ascii_digit())
        || rest.starts_with("musl")
        || ["ld", "libstd", "libclang_rt"].contains(&first);
    is_variant.then(|| first.into())
}

impl Levels {
    pub fn matches(pattern: &Pattern, path: &Text) -> bool {
        let name = path.base_name();
        [stem(&name), family(&name)]
            .iter()
            .flatten()
            .chain([path, &name])
            .any(|name| pattern.matches(name))
    }

    pub fn of(&self, path: &Text, has_symbols: bool) -> Level {
        match self
            .0
            .iter()
            .rfind(|(pattern, _)| Self::matches(pattern, path))
        {
            Some(&(_, level)) => level,
            None if family(&path.base_name())
                .is_some_and(|family| RUNTIMES.contains(&&*family.decoded())) =>
            {
                Level::Minimal
            }
            None if has_symbols => Level::AllFunctions,
            None => Level::Exports,
        }
    }
}

/// Why no byte of this module may change.
pub fn refusal(image: &Image) -> Option<&'static str> {
    const BY_SYMBOL: [(&[u8], &str); 5] = [
        (
            b"JVM_DefineClass",
            "the JVM recovers from faults by their address",
        ),
        (
            b"coreclr_initialize",
            ".NET's runtime copies and patches its own code",
        ),
        (
            b"mono_jit_init",
            "Mono's runtime has to know every address that it interrupts",
        ),
        (b"_ZN2v87Isolate8AllocateEv", "V8 copies its own code"),
        (
            b"BORINGSSL_integrity_test",
            "BoringSSL in FIPS mode checks its own code",
        ),
    ];
    let known = |symbol: CodeSymbol<'_>| {
        BY_SYMBOL
            .iter()
            .find(|(name, _)| *name == symbol.name)
            .map(|&(_, reason)| reason)
    };
    Some(match () {
        () if image.arch() != Some(Arch::X86_64) => "it isn't x86-64 code",
        () if image.is_go() => "Go's runtime has to know every address that it interrupts",
        () if image.has_text_relocations() => "the loader rewrites its code; build it with -fPIC",
        () => return image.code_symbols().find_map(known),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_choice_holds_and_runtimes_are_minimal_without_one() {
        let levels = parse_levels("lib*=Minimal, libc = exports ,/opt/*=all").unwrap();
        let paths = [
            "/lib/libc.so.6",
            "/lib/libz.so.1",
            "/opt/libz.so",
            "/lib/ld-linux-x86-64.so.2",
            "/bin/ld",
        ];
        assert_eq!(
            paths.map(|path| levels.of(&path.into(), true).name()),
            [
                "exports",
                "minimal",
                "all-functions",
                "minimal",
                "all-functions"
            ]
        );
        assert_eq!(
            Levels::default().of(&"libz.so.1".into(), false),
            Level::Exports
        );
        let level = |choices, path: &str| parse_levels(choices).unwrap().of(&path.into(), true);
        assert_eq!(
            [level("", "libc-client.so"), level("", "libc-2.31.so")],
            [Level::AllFunctions, Level::Minimal]
        );
        assert_eq!(
            level("libmy-plug=exports", "/lib/libmy-plug.so.1"),
            Level::Exports
        );
        assert!(parse_levels("libc=some").is_err());
    }
}
