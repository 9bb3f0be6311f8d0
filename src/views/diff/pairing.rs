//! Works out which of the functions of one name, in the recordings of two builds, are the same.
//!
//! Lines move, and a recording only knows the functions that it sampled. So namesakes are split by
//! one kind of evidence after another, each only where it is sound. Those that remain together are
//! compared as their sum, which is never wrong.

use std::collections::BTreeSet;

use crate::profile::{
    Fingerprint, FunctionId, FunctionKind, ModuleId, Namesake, grouped, path_tail,
};

/// Among more, two sides can well have sampled as many namesakes and yet not the same ones.
const MOST_PAIRED_BY_ORDER: usize = 4;

/// A function of one recording.
#[derive(Clone, Copy, Default)]
pub struct Member<'a> {
    pub is_new: bool,
    /// Its position among the recordings of both sides.
    pub recording: usize,
    pub module: ModuleId,
    pub id: FunctionId,
    pub kind: FunctionKind,
    pub namesake: Namesake<'a>,
    pub build_id: &'a [u8],
    pub source: Option<Fingerprint>,
}

/// The members that make one row.
pub struct Class<'a> {
    pub members: Vec<Member<'a>>,
    /// They are several functions that can't be paired.
    pub is_sum: bool,
}

/// `None` where its evidence is missing or unsound.
type Step = for<'a> fn(&[Member<'a>]) -> Option<Vec<Class<'a>>>;

const STEPS: [Step; 6] = [
    by_kind,
    by_signature,
    by_file,
    by_line_of_one_source,
    by_order,
    by_variant,
];

pub fn classes(members: Vec<Member<'_>>) -> Vec<Class<'_>> {
    let mut classes = vec![Class {
        members,
        is_sum: false,
    }];
    let is_examined = |it: &Member<'_>| it.kind != FunctionKind::Unexamined;
    if !classes[0].members.iter().all(is_examined) {
        return classes;
    }
    for step in STEPS {
        for class in std::mem::take(&mut classes) {
            let may_split = !class.is_sum && class.members.len() > 1;
            match may_split.then(|| step(&class.members)).flatten() {
                Some(parts) => classes.extend(parts),
                None => classes.push(class),
            }
        }
    }
    for class in &mut classes {
        class.is_sum |= has_namesakes(&class.members);
    }
    classes
}

/// Whether `key` differs between two members of one module of one recording.
fn varies_in_a_module<'a, K: PartialEq>(
    members: &[Member<'a>],
    key: impl Fn(&Member<'a>) -> K,
) -> bool {
    grouped(members, |it| (it.recording, it.module))
        .iter()
        .any(|module| module.iter().any(|it| key(it) != key(module[0])))
}

fn has_namesakes(members: &[Member<'_>]) -> bool {
    varies_in_a_module(members, |it| it.id)
}

fn split<'a, K: std::hash::Hash + Eq>(
    members: &[Member<'a>],
    key: impl Fn(&Member<'a>) -> K,
) -> Vec<Class<'a>> {
    let class = |members| Class {
        members,
        is_sum: false,
    };
    let groups = grouped(members.iter().copied(), key);
    groups.into_iter().map(class).collect()
}

fn has_both_sides(members: &[Member<'_>]) -> bool {
    members.iter().any(|it| it.is_new) && members.iter().any(|it| !it.is_new)
}

/// If each side has some without a partner, those may be the same under another key.
fn sum_leftovers(classes: Vec<Class<'_>>) -> Vec<Class<'_>> {
    let (mut classes, lonely): (Vec<_>, Vec<_>) = classes
        .into_iter()
        .partition(|class| has_both_sides(&class.members));
    let members: Vec<_> = lonely.iter().flat_map(|it| &it.members).copied().collect();
    if has_both_sides(&members) {
        classes.push(Class {
            members,
            is_sum: true,
        });
    } else {
        classes.extend(lonely);
    }
    classes
}

fn by_kind<'a>(members: &[Member<'a>]) -> Option<Vec<Class<'a>>> {
    Some(split(members, |it| it.namesake.is_region))
}

/// A function without namesakes may change its parameters and stay the same.
fn by_signature<'a>(members: &[Member<'a>]) -> Option<Vec<Class<'a>>> {
    let signature = |it: &Member<'a>| it.namesake.signature;
    let are_known = members.iter().all(|it| !signature(it).is_empty());
    (are_known && varies_in_a_module(members, signature)).then(|| split(members, signature))
}

/// The builds may be in different folders, so only as much of a path counts as has to.
fn by_file<'a>(members: &[Member<'a>]) -> Option<Vec<Class<'a>>> {
    varies_in_a_module(members, |it| it.namesake.path).then_some(())?;
    let tells_apart = |&count: &usize| {
        let classes = split(members, |it| path_tail(it.namesake.path, count));
        let is_mixed =
            |class: &Class<'_>| varies_in_a_module(&class.members, |it| it.namesake.path);
        !classes.iter().any(is_mixed)
    };
    let count = (1..16).find(tells_apart).unwrap_or(usize::MAX);
    let classes = split(members, |it| path_tail(it.namesake.path, count));
    Some(sum_leftovers(classes))
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Spot {
    line: u32,
    column: u32,
}

fn spot(member: &Member<'_>) -> Spot {
    Spot {
        line: member.namesake.line,
        column: member.namesake.column,
    }
}

/// Those of the old side and of the new in order, if all are known and there are some to tell
/// apart.
fn spots(members: &[Member<'_>]) -> Option<[Vec<Spot>; 2]> {
    let of_side = |is_new| {
        let side = members.iter().filter(|it| it.is_new == is_new);
        Vec::from_iter(side.map(spot).collect::<BTreeSet<_>>())
    };
    // A region is shown with its line even when alone.
    let are_several = members[0].namesake.is_region || varies_in_a_module(members, spot);
    (are_several && members.iter().all(|it| it.namesake.line > 0))
        .then(|| [false, true].map(of_side))
}

fn is_one_build(members: &[Member<'_>]) -> bool {
    let first = members[0].build_id;
    !has_both_sides(members) || !first.is_empty() && members.iter().all(|it| it.build_id == first)
}

fn by_line_of_one_source<'a>(members: &[Member<'a>]) -> Option<Vec<Class<'a>>> {
    spots(members)?;
    let source = members[0].source;
    let is_one_source = source.is_some() && members.iter().all(|it| it.source == source);
    (is_one_source || is_one_build(members)).then_some(())?;
    let classes = split(members, spot);
    // The first line that has code depends on what the compiler left of a function.
    let is_rough = members.iter().any(|it| it.kind == FunctionKind::Undeclared);
    Some(if is_rough {
        sum_leftovers(classes)
    } else {
        classes
    })
}

/// Pairs the first with the first and so on, if both sides have as many, in the same columns.
fn by_order<'a>(members: &[Member<'a>]) -> Option<Vec<Class<'a>>> {
    let sides @ [old, new] = &spots(members)?;
    let columns = |side: &[Spot]| side.iter().map(|it| it.column).collect::<Vec<_>>();
    // Nothing is known of a script's text, so other lines may just be other functions.
    let is_edited = members.iter().any(|it| it.source != members[0].source);
    let is_sound = old == new || is_edited && old.len() <= MOST_PAIRED_BY_ORDER;
    let position = |it: &Member<'a>| sides[usize::from(it.is_new)].binary_search(&spot(it));
    (is_sound && columns(old) == columns(new)).then(|| split(members, position))
}

/// A variant can be the position of an object file, which another build needn't keep.
fn by_variant<'a>(members: &[Member<'a>]) -> Option<Vec<Class<'a>>> {
    has_namesakes(members).then_some(())?;
    let classes = split(members, |it| it.namesake.variant);
    let is_sound = is_one_build(members) || classes.iter().all(|it| has_both_sides(&it.members));
    (is_sound && !classes.iter().any(|it| has_namesakes(&it.members))).then_some(classes)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Its id stands for the function that it truly is.
    fn at(id: u32, path: &'static str, line: u32) -> Member<'static> {
        Member {
            id: FunctionId(id),

            namesake: Namesake {
                path: path.as_bytes(),
                line,
                ..Namesake::default()
            },
            ..Member::default()
        }
    }

    /// In that version of `a.cc`.
    fn edited(checksum: u32, id: u32, line: u32) -> Member<'static> {
        Member {
            source: Some(Fingerprint { size: 1, checksum }),
            ..at(id, "a.cc", line)
        }
    }

    /// Each row as the ids of its old and its new members.
    fn rows(old: &[Member<'static>], new: &[Member<'static>]) -> Vec<String> {
        let new = new.iter().map(|&it| Member {
            is_new: true,
            recording: 1,
            ..it
        });
        let row = |class: Class<'_>| {
            let [old, new] = [false, true].map(|is_new| {
                let side = class.members.iter().filter(|it| it.is_new == is_new);
                side.map(|it| it.id.0.to_string()).collect::<String>()
            });
            format!("{old}>{new}{}", if class.is_sum { " sum" } else { "" })
        };
        let classes = classes(old.iter().copied().chain(new).collect());
        let mut rows: Vec<_> = classes.into_iter().map(row).collect();
        rows.sort();
        rows
    }

    #[test]
    fn lines_count_in_one_source_and_their_order_after_an_edit() {
        let old = [edited(0, 1, 10), edited(0, 2, 11)];
        assert_eq!(rows(&old, &old[1..]), ["1>", "2>2"]);
        assert_eq!(
            rows(&old, &[edited(1, 1, 11), edited(1, 2, 14)]),
            ["1>1", "2>2"]
        );
        assert_eq!(rows(&old, &[edited(1, 1, 11)]), ["12>1 sum"]);
    }

    #[test]
    fn files_pair_across_folders() {
        let old = [at(1, "/old/x/u.c", 1), at(2, "/old/y/u.c", 1)];
        assert_eq!(rows(&old, &[at(2, "/new/y/u.c", 9)]), ["1>", "2>2"]);
        assert_eq!(rows(&old, &[at(2, "/new/z/v.c", 1)]), ["12>2 sum"]);
        assert_eq!(rows(&old[..1], &[at(1, "/new/v.c", 5)]), ["1>1"]);
    }

    #[test]
    fn a_scripts_functions_pair_by_line_only_while_nothing_has_moved() {
        let script = |id, line| at(id, "a.js", line);
        let old = [script(1, 3), script(2, 4)];
        assert_eq!(rows(&old, &old), ["1>1", "2>2"]);
        assert_eq!(rows(&old, &[script(2, 4), script(3, 5)]), ["12>23 sum"]);
    }
}
