//! The source keeps to the layers of `docs/architecture.md`, and has no cycle among a folder's
//! files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// Any other module is a single file, and below all of these.
const LAYERS: [&str; 16] = [
    "format",
    "records",
    "elf",
    "profile",
    "unwind",
    "symbolize",
    "instrument",
    "sampler",
    "perf_data",
    "collect",
    "analyses",
    "store",
    "query",
    "views",
    "cli",
    "fuzz",
];

/// By their paths under `src/`, without comments and tests.
fn sources() -> BTreeMap<PathBuf, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let read = |path: PathBuf| {
        let text = std::fs::read_to_string(&path).unwrap();
        let code = text
            .split("#[cfg(test)]\nmod tests {")
            .next()
            .unwrap()
            .lines();
        let code = code.filter(|line| !line.trim_start().starts_with("//"));
        (
            path.strip_prefix(&root).unwrap().to_owned(),
            code.collect::<Vec<_>>().join("\n"),
        )
    };
    let paths = glob::glob(&format!(
        "{}/**/*.rs",
        glob::Pattern::escape(root.to_str().unwrap())
    ))
    .unwrap();
    let is_for_tests = |path: &PathBuf| {
        ["tests.rs", "testing.rs", "agreement.rs"]
            .iter()
            .any(|end| path.to_str().unwrap().ends_with(end))
    };
    let sources: BTreeMap<_, _> = paths
        .map(Result::unwrap)
        .filter(|path| !is_for_tests(path))
        .map(read)
        .collect();
    assert!(sources.len() > 200);
    sources
}

/// The names that follow `prefix`, each of those in `prefix{a, b::c}` too.
fn names_after<'a>(code: &'a str, prefix: &str) -> BTreeSet<&'a str> {
    let word = |text: &'a str| {
        text.trim_start()
            .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
            .next()
            .unwrap()
    };
    let names = |(at, _)| {
        let rest: &str = &code[at + prefix.len()..];
        rest.strip_prefix('{').map_or(vec![word(rest)], |list| {
            list.split('}')
                .next()
                .unwrap()
                .split(',')
                .map(word)
                .collect()
        })
    };
    code.match_indices(prefix)
        .flat_map(names)
        .filter(|name| !name.is_empty())
        .collect()
}

#[test]
fn a_module_uses_only_the_layers_below_it_and_only_the_command_line_uses_clap() {
    let layer = |module: &str| LAYERS.iter().position(|layer| *layer == module);
    for (path, code) in sources() {
        let own = path
            .with_extension("")
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .to_owned();
        for used in names_after(&code, "crate::") {
            assert!(layer(used) <= layer(&own), "{} uses {used}", path.display());
        }
        assert!(
            own == "cli" || !code.contains("clap"),
            "{} uses clap",
            path.display()
        );
    }
}

#[test]
fn the_files_of_a_folder_form_no_cycle() {
    let sources = sources();
    let mut uses = BTreeMap::<PathBuf, BTreeSet<PathBuf>>::new();
    // The files of `elf/` are parts of one type, which holds an index of each.
    for (path, code) in sources
        .iter()
        .filter(|(path, _)| path.iter().count() > 1 && !path.starts_with("elf"))
    {
        // A file is a sibling of the others in its folder, and through that folder of those further
        // up.
        let module = if path.ends_with("mod.rs") {
            path.parent().unwrap().to_owned()
        } else {
            path.with_extension("")
        };
        for own in module.ancestors().filter(|own| own.iter().count() > 1) {
            let folder = own.parent().unwrap();
            let mut names = names_after(
                code,
                &format!("crate::{}::", folder.to_str().unwrap().replace('/', "::")),
            );
            names.extend(if own == module {
                names_after(code, "super::")
            } else {
                BTreeSet::new()
            });
            let index = &sources[&folder.join("mod.rs")];
            let siblings = index
                .lines()
                .filter_map(|line| line.split_once("mod ")?.1.strip_suffix(';'));
            let is_used = |sibling: &&str| {
                let exports = index
                    .split("pub use ")
                    .skip(1)
                    .map(|rest| rest.split(';').next().unwrap());
                let mut exported =
                    exports.flat_map(|export| names_after(export, &format!("{sibling}::")));
                names.contains(sibling) || exported.any(|name| names.contains(name))
            };
            let used = siblings
                .filter(is_used)
                .map(|sibling| folder.join(sibling))
                .filter(|used| used != own);
            uses.entry(own.to_owned()).or_default().extend(used);
        }
    }
    assert!(uses[Path::new("views/hotspot")].contains(Path::new("views/table")));
    // What uses nothing, or is used by nothing, is in no cycle.
    let mut count = 0;
    while std::mem::replace(&mut count, uses.len()) != count {
        let (left, used): (Vec<_>, Vec<_>) = (
            uses.keys().cloned().collect(),
            uses.values().flatten().cloned().collect(),
        );
        uses.values_mut()
            .for_each(|others| others.retain(|other| left.contains(other)));
        uses.retain(|own, others| !others.is_empty() && used.contains(own));
    }
    assert!(uses.is_empty(), "{uses:#?}");
}
