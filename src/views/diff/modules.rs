//! Gives a module one name in the recordings of two builds.

use std::collections::{BTreeMap, BTreeSet};

use crate::profile::{ModuleKind, Profile};
use crate::text::Text;

/// From old names of modules to new ones.
pub struct ModuleNames(BTreeMap<Text, Text>);

impl ModuleNames {
    /// If each side has just one executable that the other lacks, they are two builds of one
    /// program. The same goes for two versions of a library, like `libz.so.1.2` and `libz.so.1.3`.
    /// A library that is unpacked under a new name in each run is known by its build id.
    pub fn new(sides: [Vec<&Profile>; 2]) -> Self {
        let [mut old, mut new] = sides.map(|profiles| {
            let files = profiles
                .iter()
                .flat_map(|profile| &profile.modules)
                .filter(|module| module.kind == ModuleKind::File);
            files
                .map(|module| (without_hash(&module.name()), &module.build_id))
                .collect::<BTreeMap<_, _>>()
        });
        let mut copies = BTreeMap::<_, Vec<&Text>>::new();
        for (name, build_id) in old.iter().chain(&new) {
            if !build_id.is_empty() && old.contains_key(name) != new.contains_key(name) {
                copies.entry(build_id).or_default().push(name);
            }
        }
        let mut names = BTreeMap::new();
        for copies in copies.into_values() {
            if let [first, .., last] = copies[..]
                && old.contains_key(first)
                && new.contains_key(last)
            {
                names.extend(copies.iter().map(|&name| (name.clone(), last.clone())));
            }
        }
        old.retain(|name, _| !names.contains_key(name));
        new.retain(|name, _| !names.contains_key(name));
        let [old, new] = [old, new].map(|side| side.into_keys().collect::<BTreeSet<_>>());
        let mut families = BTreeMap::<_, [Vec<&Text>; 2]>::new();
        for name in old.symmetric_difference(&new) {
            let stem = name
                .decoded()
                .split_once(".so")
                .map(|(stem, _)| stem.to_owned());
            families.entry(stem).or_default()[usize::from(new.contains(name))].push(name);
        }
        let pairs = families
            .into_values()
            .filter(|sides| sides.iter().all(|names| names.len() == 1));
        names.extend(pairs.map(|[old, new]| (old[0].clone(), new[0].clone())));
        Self(names)
    }

    pub fn of(&self, name: &Text) -> Text {
        let name = without_hash(name);
        self.0.get(&name).cloned().unwrap_or(name)
    }
}

/// `app` for Cargo's `app-0123456789abcdef`, and `libapp.so` for `libapp-0123456789abcdef.so`.
fn without_hash(name: &Text) -> Text {
    let name = name.decoded();
    let (stem, extension) = name.split_at(name.find(".so").unwrap_or(name.len()));
    let bare = stem
        .rsplit_once('-')
        .filter(|(_, hash)| hash.len() == 16 && hash.bytes().all(|byte| byte.is_ascii_hexdigit()));
    [bare.map_or(stem, |(bare, _)| bare), extension]
        .concat()
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_cargos_hash_is_removed() {
        let bare = |name: &str| without_hash(&name.into()).to_string();
        assert_eq!(
            [
                bare("my-app-0123456789abcdef"),
                bare("libstd-0123456789abcdef.so")
            ],
            ["my-app", "libstd.so"]
        );
        assert_eq!(
            [bare("ld-linux-x86-64.so.2"), bare("my-app")],
            ["ld-linux-x86-64.so.2", "my-app"]
        );
    }
}
