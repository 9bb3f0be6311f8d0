//! Labels the functions of all the recordings together, so that one label means the same code in
//! each. Rows, filters and the flame graph then only have to go by labels.

use rustc_hash::{FxHashMap, FxHashSet};

use super::generated::lasting_name;
use super::modules::ModuleNames;
use super::pairing::{Class, Member, classes};
use crate::profile::{
    FunctionId, Label, ModuleKind, Namesake, Profile, details, grouped, path_tail,
    without_region_number,
};
use crate::text::Text;

const SUM: &[u8] = b" [namesakes together]";

/// What the functions that may be the same have in common.
#[derive(PartialEq, Eq, Hash)]
struct Family<'a> {
    module: &'a Text,
    name: Text,
}

pub fn label_alike(old: &mut [Profile], new: &mut [Profile]) {
    let labels = labels(old, new);
    for (profile, labels) in old.iter_mut().chain(new).zip(labels) {
        profile.relabel(labels);
    }
}

/// By recording.
fn labels(old: &[Profile], new: &[Profile]) -> Vec<FxHashMap<FunctionId, Label>> {
    let profiles: Vec<_> = old.iter().chain(new).collect();
    let names = ModuleNames::new([old, new].map(|side| side.iter().collect()));
    let modules: Vec<Vec<_>> = profiles
        .iter()
        .map(|it| it.modules.iter().map(|it| names.of(&it.name())).collect())
        .collect();
    let generated = [old, new].map(generated_names);
    let name_of = |member: &Member<'_>| {
        let profile = profiles[member.recording];
        let name = &profile.function(member.id).name;
        if profile.modules[member.module.index()].kind == ModuleKind::Jit {
            let is_on_both_sides = generated.iter().all(|side| side.contains(name));
            lasting_name(&name.decoded(), is_on_both_sides).into()
        } else {
            name.clone()
        }
    };
    let mut families = FxHashMap::<Family<'_>, Vec<Member<'_>>>::default();
    for (recording, profile) in profiles.iter().enumerate() {
        for member in members(profile, recording, recording >= old.len()) {
            let name = name_of(&member);
            let family = Family {
                module: &modules[recording][member.module.index()],
                name: without_region_number(name.bytes()).map_or(name.clone(), Text::from),
            };
            families.entry(family).or_default().push(member);
        }
    }
    let mut labels = vec![FxHashMap::default(); profiles.len()];
    for (family, members) in families {
        // What is left of a made-up name stands for all that had it.
        let is_made_up =
            |it: &Member<'_>| name_of(it) != profiles[it.recording].function(it.id).name;
        let classes = if members.iter().any(is_made_up) {
            vec![Class {
                members,
                is_sum: false,
            }]
        } else {
            classes(members)
        };
        let class_name = |class: &Class<'_>| match class.members.iter().max_by_key(|it| it.is_new) {
            Some(latest) if !class.is_sum => name_of(latest),
            _ => family.name.clone(),
        };
        for alike in grouped(classes, class_name) {
            let shown: Vec<_> = alike.iter().map(as_shown).collect();
            for (class, mut detail) in alike.iter().zip(details(&shown)) {
                detail.extend(if class.is_sum { SUM } else { &[] });
                let label = Label::new(&class_name(class), &detail);
                for member in &class.members {
                    labels[member.recording].insert(member.id, label.clone());
                }
            }
        }
    }
    labels
}

fn generated_names(side: &[Profile]) -> FxHashSet<&Text> {
    let mut names = FxHashSet::default();
    for profile in side {
        let functions = profile.functions.iter();
        let generated =
            functions.filter(|it| profile.modules[it.module.index()].kind == ModuleKind::Jit);
        names.extend(generated.map(|it| &it.name));
    }
    names
}

fn members(profile: &Profile, recording: usize, is_new: bool) -> impl Iterator<Item = Member<'_>> {
    profile.functions_in_use().filter_map(move |id| {
        let function = Some(profile.function(id)).filter(|it| it.named)?;
        Some(Member {
            is_new,
            recording,
            module: function.module,
            id,
            kind: function.particulars.kind,
            namesake: Namesake::of(function, &profile.files),

            build_id: &profile.modules[function.module.index()].build_id,
            source: (function.file).and_then(|file| profile.files[file.index()].fingerprint),
        })
    })
}

/// A row goes by its place in the new build, if it has one.
fn as_shown<'a>(class: &Class<'a>) -> Namesake<'a> {
    let latest = class.members.iter().max_by_key(|it| it.is_new);
    let latest = latest.map(|it| it.namesake).unwrap_or_default();
    if !class.is_sum {
        return latest;
    }
    let common = |part: fn(&Namesake<'a>) -> &'a [u8]| {
        let is_common = (class.members.iter()).all(|it| part(&it.namesake) == part(&latest));
        if is_common { part(&latest) } else { &[] }
    };
    Namesake {
        is_region: latest.is_region,
        signature: common(|it| it.signature),
        path: common(|it| path_tail(it.path, 1)),
        ..Namesake::default()
    }
}
