//! Makes processes recognisable: by what their command lines have that their namesakes' don't.

use rustc_hash::{FxHashMap, FxHashSet};

use super::advice::Advice;
use super::table::Cell;
use crate::profile::{Life, ProcessId, Profile};
use crate::shorten::cut;
use crate::text::Text;

/// Arguments that take no more bytes than this are all shown.
const SHORT: usize = 32;
/// The most columns of a brief form.
const LONGEST: usize = 72;
const GAP: &[u8] = "…".as_bytes();

/// By a process's name: how many have a command line, and in how many of those each word is.
pub struct Commands<'a> {
    profile: &'a Profile,
    namesakes: FxHashMap<&'a Text, (usize, FxHashMap<&'a [u8], usize>)>,
}

impl<'a> Commands<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let mut namesakes = FxHashMap::<_, (usize, FxHashMap<_, _>)>::default();
        for life in profile.lives.iter().filter(|life| life.words().count() > 1) {
            let (count, words) = namesakes.entry(&life.name).or_default();
            *count += 1;
            for word in life.words().collect::<FxHashSet<_>>() {
                *words.entry(word).or_default() += 1;
            }
        }
        Self { profile, namesakes }
    }

    /// A title, or the name and the arguments that tell most.
    pub fn brief(&self, life: &Life) -> Text {
        let words: Vec<_> = life.words().collect();
        let (arguments, (count, uses)) = match (&words[..], self.namesakes.get(&life.name)) {
            ([only], _) if !only.starts_with(b"/") && only.contains(&b' ') => return only.into(),
            ([_, arguments @ ..], Some(namesakes)) => (arguments, namesakes),
            _ => return life.name.clone(),
        };
        // A library's sources may be compiled twice, and a temporary file says nothing.
        let is_rare = |word: &[u8]| {
            uses.get(word)
                .is_some_and(|uses| uses < count && *uses <= 2.max(count / 8))
        };
        let is_operand = |word: &[u8]| !word.starts_with(b"-") && !word.starts_with(b"/tmp/cc");
        let length: usize = arguments.iter().map(|word| word.len() + 1).sum();
        type Test<'a> = &'a dyn Fn(&[u8]) -> bool;
        let tests: [Test<'_>; 4] = [
            &|_| length <= SHORT,
            &|word| is_rare(word) && is_operand(word),
            &is_rare,
            &|_| true,
        ];
        let keeps = tests
            .into_iter()
            .find(|test| arguments.iter().any(|word| test(word)));
        let is_whole = arguments
            .iter()
            .all(|word| keeps.is_some_and(|keeps| keeps(word)));
        let (mut brief, mut seen) = (vec![life.name.bytes()], FxHashSet::default());
        for &word in arguments {
            let is_path = word.starts_with(b"/") && !word.contains(&b' ');
            let short = word
                .rsplit(|&byte| byte == b'/')
                .next()
                .filter(|_| is_path)
                .unwrap_or(word);
            let base = word.rsplit(|&byte| byte == b'/').next().unwrap_or(word);
            if is_whole || (keeps.is_some_and(|keeps| keeps(word)) && seen.insert(base)) {
                brief.push(short);
            } else if brief.last() != Some(&GAP) {
                brief.push(GAP);
            }
        }
        cut(&Text::from(brief.join(&b' ')).to_string(), LONGEST).into()
    }

    pub fn label(&self, process: ProcessId) -> Text {
        let name = || self.profile.processes[process.index()].name.clone();
        self.profile
            .life_of(process)
            .map_or_else(name, |life| self.brief(life))
    }

    /// An extract has only the brief form, even where it is piped.
    pub fn cell(&self, prefix: String, life: &Life, is_brief: bool) -> Cell {
        let brief = self.brief(life);
        let whole = life.command_line().filter(|_| !is_brief);
        Cell::Abridged {
            prefix,
            whole: whole.unwrap_or_else(|| brief.clone()),
            brief,
        }
    }
}

/// Whether a command line looks as if it had a password or a key in it.
fn has_secret(line: &str) -> bool {
    const NAMES: [&str; 7] = [
        "password", "passwd", "secret", "token", "api-key", "api_key", "apikey",
    ];
    let line = line.to_lowercase();
    line.split([' ', '\0']).any(|word| {
        let (name, has_value) = word
            .split_once('=')
            .map_or((word, word.starts_with("--")), |(name, _)| (name, true));
        let login = word
            .split_once("://")
            .and_then(|(_, rest)| rest.split('/').next()?.split_once('@'));
        (has_value && NAMES.iter().any(|known| name.ends_with(known)))
            || word == "bearer"
            || login.is_some_and(|(login, _)| login.contains(':'))
    })
}

/// What to tell someone who is about to hand `what` on. `has_all` says that it holds each
/// process's command line, and not only the target's.
pub fn about_secrets(profile: &Profile, what: &str, has_all: bool) -> Option<Advice> {
    let targets = profile
        .recordings
        .iter()
        .map(|recording| &recording.run.target);
    let lives = profile
        .lives
        .iter()
        .filter(|_| has_all)
        .map(|life| &life.command);
    targets
        .chain(lives)
        .any(|line| has_secret(&line.decoded()))
        .then(|| {
            Advice::Warning(format!(
                "{what} holds a command line that seems to have a password or a key in it; \
             --no-command-lines leaves them out"
            ))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn namesakes_are_told_apart_by_their_own_operands() {
        let life = |line: &str| Life {
            name: line
                .split([' ', ':'])
                .next()
                .unwrap()
                .rsplit('/')
                .next()
                .unwrap()
                .into(),
            command: if line.contains(':') {
                line.into()
            } else {
                line.replace(' ', "\0").into()
            },
            ..Life::default()
        };
        let flags = "/usr/lib/gcc/cc1plus -quiet -imultiarch x86_64-linux-gnu -D_GNU_SOURCE";
        let mut profile = Profile::default();
        profile.lives = [
            &format!("{flags} src/heavy.cc -dumpbase heavy.cc -DONE -o /tmp/ccA.s"),
            &format!("{flags} /home/me/light.cc -dumpbase light.cc -o /tmp/ccB.s"),
            "/usr/bin/make -j 2",
            "postgres: checkpointer",
            "/usr/bin/top",
        ]
        .map(life)
        .into();
        let commands = Commands::of(&profile);
        assert_eq!(
            Vec::from_iter(
                profile
                    .lives
                    .iter()
                    .map(|life| commands.brief(life).to_string())
            ),
            [
                "cc1plus … src/heavy.cc …",
                "cc1plus … light.cc …",
                "make -j 2",
                "postgres: checkpointer",
                "top"
            ]
        );
    }

    #[test]
    fn secrets_are_told_from_files_about_them() {
        for line in [
            "mysql --password=x",
            "app --api-key abc",
            "psql postgres://me:x@db/a",
            "env A_TOKEN=1",
        ] {
            assert!(has_secret(line), "{line}");
        }
        for line in [
            "cc token.c -o token",
            "curl https://a.b/c@d:e",
            "app --max-tokens=5",
            "git clone ssh://git@a/b",
        ] {
            assert!(!has_secret(line), "{line}");
        }
    }
}
