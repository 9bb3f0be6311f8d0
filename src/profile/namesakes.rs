//! Decides what follows the name of a function that shares it with others of its module: just
//! enough to tell them apart. Every view, export and filter takes that from here.

use std::hash::Hash;

use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::merged::Profile;
use super::model::{FrameId, FunctionId};
use super::names::{Function, FunctionKind, Label, Labels, SourceFile};
use crate::text::Text;

/// A longer parameter list says less than a place in the source does.
const LONGEST_SIGNATURE: usize = 60;

/// What may tell a function from the others of its name. Empty and 0 are unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Namesake<'a> {
    pub is_region: bool,
    pub signature: &'a [u8],
    pub path: &'a [u8],
    pub line: u32,
    pub column: u32,

    pub variant: u32,
}

impl<'a> Namesake<'a> {
    pub fn of(function: &'a Function, files: &'a [SourceFile]) -> Self {
        let particulars = &function.particulars;
        let path = function
            .file
            .map_or(&particulars.unit, |file| &files[file.index()].path);
        Self {
            is_region: particulars.kind == FunctionKind::Region,
            signature: particulars.signature.bytes(),
            path: path.bytes(),
            line: function.line,
            column: particulars.column,

            variant: function.variant,
        }
    }
}

impl Profile {
    /// Those that some frame has. Names that were replaced by better ones stay in the table.
    pub fn functions_in_use(&self) -> impl Iterator<Item = FunctionId> {
        let mut is_used = vec![false; self.functions.len()];
        let locations = (0..self.frames.len()).flat_map(|at| self.locations(FrameId::new(at)));
        locations.for_each(|location| is_used[location.function.index()] = true);
        (0..is_used.len())
            .filter(move |&at| is_used[at])
            .map(FunctionId::new)
    }

    /// The name that people see.
    pub fn label(&self, id: FunctionId) -> &Text {
        let label = self.labels().by_function.get(&id);
        label.map_or(&self.function(id).name, |it| &it.whole)
    }

    /// The label without its detail.
    pub fn bare_name(&self, id: FunctionId) -> &Text {
        let label = self.labels().by_function.get(&id);
        label.map_or(&self.function(id).name, |it| &it.name)
    }

    /// Like `(int)` or ` [a.c:12]`.
    pub fn detail(&self, id: FunctionId) -> Option<Text> {
        let Label { name, whole } = self.labels().by_function.get(&id)?;
        (name != whole).then(|| whole.bytes()[name.bytes().len()..].into())
    }

    /// Takes labels that were decided together with those of other profiles.
    pub fn relabel(&mut self, by_function: FxHashMap<FunctionId, Label>) {
        self.labels = Labels {
            by_function,
            are_shared: true,
        }
        .into();
    }

    pub fn is_relabelled(&self) -> bool {
        self.labels().are_shared
    }

    fn labels(&self) -> &Labels {
        self.labels.get_or_init(|| {
            let kind = |id| self.function(id).particulars.kind;
            let key = |&id: &FunctionId| (self.function(id).module, &self.function(id).name);
            let mut ids: Vec<_> = self.functions_in_use().collect();
            let mut counts = FxHashMap::with_capacity_and_hasher(ids.len(), FxBuildHasher);
            ids.iter()
                .for_each(|id| *counts.entry(key(id)).or_insert(0_u32) += 1);
            ids.retain(|id| match kind(*id) {
                FunctionKind::Unexamined => false,
                FunctionKind::Region => true,
                FunctionKind::Plain | FunctionKind::Undeclared => counts[&key(id)] > 1,
            });
            let mut labels = Labels::default();
            for ids in grouped(ids, key) {
                let namesake = |&id| Namesake::of(self.function(id), &self.files);
                let group: Vec<_> = ids.iter().map(namesake).collect();
                for (id, detail) in ids.into_iter().zip(details(&group)) {
                    labels
                        .by_function
                        .insert(id, Label::new(&self.function(id).name, &detail));
                }
            }
            labels
        })
    }
}

/// `solve` for the compilers' `solve._omp_fn.0`, `solve.omp_outlined.2` and `solve..omp_par`.
pub fn without_region_number(name: &[u8]) -> Option<&[u8]> {
    let marks = [&b"._omp_fn."[..], b".omp_outlined", b"..omp_par"];
    let starts_mark = |&at: &usize| marks.iter().any(|mark| name[at..].starts_with(mark));
    let mut dots = (1..name.len()).filter(|&at| name[at] == b'.');
    dots.find(starts_mark).map(|end| &name[..end])
}

/// The items that have the same key, in the order of their first appearance.
pub fn grouped<T, K: Hash + Eq>(
    items: impl IntoIterator<Item = T>,
    key: impl Fn(&T) -> K,
) -> Vec<Vec<T>> {
    let (mut groups, mut positions) = (Vec::<Vec<T>>::new(), FxHashMap::default());
    for item in items {
        let at = *positions.entry(key(&item)).or_insert_with(|| {
            groups.push(Vec::new());
            groups.len() - 1
        });
        groups[at].push(item);
    }
    groups
}

/// For each function of one name, what to append to it. No two get the same.
pub fn details(group: &[Namesake<'_>]) -> Vec<Vec<u8>> {
    let mut details = vec![Vec::new(); group.len()];
    for kind in grouped(0..group.len(), |&at| group[at].is_region) {
        let members: Vec<_> = kind.iter().map(|&at| group[at]).collect();
        let by_signature = signatures_help(&members);
        let signature = |at: usize| {
            if by_signature {
                group[at].signature
            } else {
                &[]
            }
        };
        for class in grouped(kind, |&at| signature(at)) {
            let members: Vec<_> = class.iter().map(|&at| group[at]).collect();
            // Beside `put(int)`, a plain `put` would seem to be all of them.
            let wants_line = members[0].is_region || by_signature && signature(class[0]).is_empty();
            let places = if wants_line || class.len() > 1 {
                places(&members, wants_line)
            } else {
                vec![Vec::new()]
            };
            for (at, mut words) in class.into_iter().zip(places) {
                if group[at].is_region {
                    words.insert(0, b"OpenMP".to_vec());
                }
                details[at] = signature(at).to_vec();
                if !words.is_empty() {
                    details[at].extend([b" [", &words.join(&b' ')[..], b"]"].concat());
                }
            }
        }
    }
    details
}

fn signatures_help(members: &[Namesake<'_>]) -> bool {
    let known = || {
        members
            .iter()
            .map(|it| it.signature)
            .filter(|it| !it.is_empty())
    };
    let places: FxHashSet<_> = members
        .iter()
        .filter(|it| it.line > 0)
        .map(|it| (it.path, it.line))
        .collect();
    let is_brief = !members[0].is_region && known().all(|it| it.len() <= LONGEST_SIGNATURE);
    known().collect::<FxHashSet<_>>().len() > 1 && (is_brief || places.len() < members.len())
}

/// The words of each: as much of `folder/file:line:column` as it takes, and a number where that
/// isn't enough.
fn places(members: &[Namesake<'_>], wants_line: bool) -> Vec<Vec<Vec<u8>>> {
    let tails = path_tails(members.iter().map(|it| it.path));
    let mut places = vec![Vec::new(); members.len()];
    for in_file in grouped(0..members.len(), |&at| members[at].path) {
        let shows_line = wants_line || in_file.len() > 1;
        for on_line in grouped(in_file, |&at| members[at].line) {
            let spots = grouped(on_line, |&at| members[at].column);
            let shows_column = spots.len() > 1;
            for mut tied in spots {
                let first = members[tied[0]];
                let mut place = tails[first.path].to_vec();
                if shows_line && first.line > 0 {
                    place.extend(format!(":{}", first.line).bytes());
                }
                if shows_column && first.column > 0 {
                    place.extend(format!(":{}", first.column).bytes());
                }
                tied.sort_by_key(|&at| members[at].variant);
                let shows_number = tied.len() > 1;
                for (at, number) in tied.into_iter().zip(1..) {
                    places[at].extend((!place.is_empty()).then(|| place.clone()));
                    places[at].extend(shows_number.then(|| format!("#{number}").into_bytes()));
                }
            }
        }
    }
    places
}

/// The last `count` parts of a path.
pub fn path_tail(path: &[u8], count: usize) -> &[u8] {
    let mut slashes = (0..path.len()).rev().filter(|&at| path[at] == b'/');
    slashes
        .nth(count.saturating_sub(1))
        .map_or(path, |at| &path[at + 1..])
}

/// For each path, the shortest end of it that no other has.
fn path_tails<'a>(paths: impl Iterator<Item = &'a [u8]>) -> FxHashMap<&'a [u8], &'a [u8]> {
    const MOST_PARTS: usize = 16;
    let mut tails: FxHashMap<_, _> = paths.map(|path| (path, path)).collect();
    let mut open: Vec<_> = tails.keys().copied().collect();
    for count in 1..=MOST_PARTS {
        for alike in grouped(std::mem::take(&mut open), |&path| path_tail(path, count)) {
            match alike[..] {
                [only] => tails.extend([(only, path_tail(only, count))]),
                _ => open.extend(alike),
            }
        }
    }
    tails
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn at(signature: &'static str, path: &'static str, line: u32) -> Namesake<'static> {
        Namesake {
            signature: signature.as_bytes(),
            path: path.as_bytes(),
            line,
            ..Namesake::default()
        }
    }

    fn shown(group: &[Namesake<'_>]) -> Vec<String> {
        let details = details(group).into_iter();
        details.map(|it| String::from_utf8(it).unwrap()).collect()
    }

    #[test]
    fn each_gets_no_more_than_it_needs() {
        assert_eq!(
            shown(&[
                at("(int)", "/s/a.cc", 1),
                at("(char)", "/s/a.cc", 2),
                at("(char)", "/s/b.cc", 2),
                at("", "/s/a.cc", 9),
            ]),
            ["(int)", "(char) [a.cc]", "(char) [b.cc]", " [a.cc:9]"]
        );
        let column = |column| Namesake {
            column,
            ..at("()", "/s/a.c", 7)
        };
        assert_eq!(
            shown(&[
                at("()", "/s/x/util.c", 1),
                at("()", "/s/y/util.c", 1),
                at("()", "/s/a.c", 3),
                column(5),
                column(20),
            ]),
            [
                " [x/util.c]",
                " [y/util.c]",
                " [a.c:3]",
                " [a.c:7:5]",
                " [a.c:7:20]"
            ]
        );
        assert_eq!(shown(&[at("", "", 0); 2]), [" [#1]", " [#2]"]);
    }

    #[test]
    fn long_parameter_lists_give_way_to_lines() {
        let long = "(std::map<std::string, std::vector<std::pair<int, long> > > const&, int)";
        assert_eq!(
            shown(&[at(long, "a.cc", 1), at("()", "a.cc", 2)]),
            [" [a.cc:1]", " [a.cc:2]"]
        );
        assert_eq!(shown(&[at(long, "", 0), at("()", "", 0)]), [long, "()"]);
    }

    #[test]
    fn a_region_is_marked_even_when_alone_and_its_function_is_not() {
        let region = |path, line| Namesake {
            is_region: true,

            ..at("(int)", path, line)
        };
        assert_eq!(
            shown(&[at("(int)", "/s/a.cc", 1), region("/s/a.cc", 3)]),
            ["", " [OpenMP a.cc:3]"]
        );
        assert_eq!(shown(&[region("", 0)]), [" [OpenMP]"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn no_two_get_the_same(
            parts in prop::collection::vec(
                (
                    any::<bool>(),
                    prop::sample::select(vec!["", "()", "(int)"]),
                    prop::sample::select(vec!["", "a.c", "/a.c", "x/a.c", "/x/a.c", "b.c"]),
                    [0..3_u32, 0..3],
                ),
                1..9,
            ),
        ) {
            let group: Vec<_> = parts
                .into_iter()
                .map(|(is_region, signature, path, [line, column])| Namesake {
                    is_region,
                    column: column * line.min(1),
                    ..at(signature, path, line)
                })
                .collect();
            let details = shown(&group);
            let distinct: FxHashSet<_> = details.iter().collect();
            prop_assert_eq!(distinct.len(), group.len(), "{:?}", details);
        }
    }
}
