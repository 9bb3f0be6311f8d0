//! Parses perf's event syntax: `NAME[/TERMS/][:MODIFIERS]`, `PMU/TERMS/[MODIFIERS]`,
//! `SUBSYSTEM:TRACEPOINT` and `{GROUP}[:MODIFIERS]`, separated by commas.

use perf_event_open_sys::bindings as sys;

use super::pmu::Pmu;
use super::tracepoints::Tracepoints;
use super::{Catalog, Encoding, EventSpec, Modes, Precision};
use crate::profile::Rate;
use crate::records::event_names;
use crate::text::printable;
use crate::units::parse_count;

/// Each sampled event takes room in the rings, and a column.
const MOST_SAMPLED: usize = 64;
/// Enough for every system call.
const MOST_COUNTED: usize = 1024;

/// All of perf's, of which only some are taken.
const MODIFIERS: &str = "ukhIGHpPSDWebR";

/// The terms that say how to sample, and not what.
#[derive(Default)]
struct Settings {
    rate: Option<Rate>,
    name: Option<String>,
}

impl Catalog {
    /// Parses every list that the user gave. An error ends with a hint.
    pub fn parse(&self, lists: &[String]) -> Result<Vec<EventSpec>, String> {
        self.parse_at_most(MOST_SAMPLED, lists)
    }

    /// Like [`Self::parse`], for events that are only counted.
    pub fn parse_counted(&self, lists: &[String]) -> Result<Vec<EventSpec>, String> {
        self.parse_at_most(MOST_COUNTED, lists)
    }

    fn parse_at_most(&self, most: usize, lists: &[String]) -> Result<Vec<EventSpec>, String> {
        let mut events = Vec::new();
        let mut names = Vec::new();
        for (position, text) in lists.iter().flat_map(|list| split(list)).enumerate() {
            for mut event in self.item(&text, position)? {
                names.push(event.name.clone());
                if let repeats @ 2.. = names.iter().filter(|name| **name == event.name).count() {
                    event.name += &format!("#{repeats}");
                }
                events.push(event);
                if events.len() > most {
                    return Err(format!(
                        "more than {most} events\nhint: take them in several runs"
                    ));
                }
            }
        }
        if events.is_empty() {
            return Err(
                "the list of events is empty\nhint: `sampler events` lists the names".to_owned(),
            );
        }
        Ok(events)
    }

    /// An event or a group, at this position of the lists.
    fn item(&self, text: &str, position: usize) -> Result<Vec<EventSpec>, String> {
        let about = |text: &str, problem| format!("event `{}`: {problem}", printable(text));
        let Some((members, modifiers)) = text.strip_prefix('{').and_then(|it| it.split_once('}'))
        else {
            return self
                .events(text, "")
                .map_err(|problem| about(text, problem));
        };
        let mut events = Vec::new();
        for member in split(members) {
            let found = self.events(&member, modifiers.trim_start_matches(':'));
            events.extend(found.map_err(|problem| about(&member, problem))?);
        }
        events
            .iter_mut()
            .for_each(|event| event.group = Some(position));
        Ok(events)
    }

    /// Several for a glob of tracepoints. `shared` are the modifiers of its group.
    fn events(&self, text: &str, shared: &str) -> Result<Vec<EventSpec>, String> {
        if text.contains(['{', '}']) {
            return Err(
                "its braces don't match\nhint: write a group as in '{cycles,instructions}', \
                        in quotes for the shell"
                    .to_owned(),
            );
        }
        let (head, terms, modifiers) = match text.splitn(3, '/').collect::<Vec<_>>()[..] {
            [head, terms, modifiers] => (head, terms, modifiers),
            [_, _] => {
                return Err(
                    "a closing `/` is missing\nhint: write terms as in `cpu/event=0xc0/`"
                        .to_owned(),
                );
            }
            _ => (text, "", ""),
        };
        let (head, early_modifiers) = head.split_once(':').unwrap_or((head, ""));
        let (second, rest) = early_modifiers
            .split_once(':')
            .unwrap_or((early_modifiers, ""));
        let is_tracepoint = event_names::find(head).is_none()
            && second.contains(|letter| !MODIFIERS.contains(letter));
        let early_modifiers = if is_tracepoint { rest } else { early_modifiers };
        let modifiers = [early_modifiers, modifiers.trim_start_matches(':'), shared].concat();
        let mut settings = Settings::default();
        let mut own_terms = Vec::new();
        for term in terms.split(',').filter(|term| !term.is_empty()) {
            match term
                .split_once('=')
                .map(|(key, value)| (key.to_lowercase(), value))
            {
                Some((key, value)) if key == "period" => {
                    settings.rate = Some(Rate::Period(positive(value)?))
                }
                Some((key, value)) if key == "freq" => {
                    settings.rate = Some(Rate::Hertz(positive(value)?))
                }
                Some((key, value)) if key == "name" => {
                    settings.name = Some(printable(value.trim_matches('\'')).into_owned())
                }
                _ => own_terms.push(term),
            }
        }
        let found = match (is_tracepoint, own_terms.first()) {
            (true, Some(term)) => return Err(no_such_term(term)),
            (true, None) => self.tracepoints_named(head, second)?,
            (false, _) => vec![self.encode(head, &own_terms)?],
        };
        let (modes, precision) = parse_modifiers(&modifiers)?;
        let event = |(name, encodings)| EventSpec {
            name: settings.name.clone().unwrap_or_else(|| match &*modifiers {
                "" => name,
                modifiers => format!("{name}:{modifiers}"),
            }),
            encodings,
            modes,
            precision,
            rate: settings.rate,
            group: None,
        };
        Ok(found.into_iter().map(event).collect())
    }

    fn tracepoints_named(
        &self,
        subsystem: &str,
        name: &str,
    ) -> Result<Vec<(String, Vec<Encoding>)>, String> {
        let tracepoints = Tracepoints::find(&self.mounts)?;
        let names = tracepoints.matching(subsystem, name);
        if names.is_empty() {
            let all = tracepoints.matching("*", "*").into_iter();
            let near = nearest(&format!("{subsystem}:{name}"), all);
            return Err(format!(
                "no such tracepoint\nhint: {}`sampler events tracepoint` lists them",
                near.map_or(String::new(), |near| format!("did you mean `{near}`? "))
            ));
        }
        let encode = |name: String| {
            let encoding = Encoding {
                kind: sys::PERF_TYPE_TRACEPOINT,
                config: [tracepoints.id(&name)?, 0, 0, 0],
                ..Encoding::default()
            };
            Ok((name, vec![encoding]))
        };
        names.into_iter().map(encode).collect()
    }

    fn encode(&self, head: &str, terms: &[&str]) -> Result<(String, Vec<Encoding>), String> {
        if let Some((kind, config)) = event_names::find(head) {
            if let Some(term) = terms.first() {
                return Err(no_such_term(term));
            }
            return Ok((
                event_names::canonical(head).unwrap_or(head).to_owned(),
                self.generic(kind, config, self.cores()),
            ));
        }
        let is_named = |pmu: &&Pmu| {
            pmu.name.eq_ignore_ascii_case(head) || (pmu.is_core && head.eq_ignore_ascii_case("cpu"))
        };
        let named: Vec<_> = self.pmus.iter().filter(is_named).collect();
        if !named.is_empty() && !terms.is_empty() {
            let name = format!("{head}/{}/", terms.join(","));
            if let [only] = terms
                && let Some((kind, config)) = event_names::find(only).filter(|_| {
                    named
                        .iter()
                        .all(|pmu| pmu.is_core && pmu.event(only).is_none())
                })
            {
                return Ok((name, self.generic(kind, config, named.into_iter())));
            }
            return Ok((
                name,
                named
                    .iter()
                    .map(|pmu| with_terms(pmu, terms))
                    .collect::<Result<_, _>>()?,
            ));
        }
        let terms = [&[head], terms].concat();
        let owners: Vec<_> = self
            .pmus
            .iter()
            .filter(|pmu| pmu.event(head).is_some())
            .map(|pmu| with_terms(pmu, &terms))
            .collect();
        if owners.is_empty() {
            return Err(self.unknown(head, terms.len() > 1));
        }
        Ok((
            head.to_owned(),
            owners.into_iter().collect::<Result<_, _>>()?,
        ))
    }

    fn unknown(&self, head: &str, has_terms: bool) -> String {
        let listed = self
            .listing()
            .into_iter()
            .map(|(name, _)| name.split('/').nth(1).unwrap_or(&name).to_owned());
        let lower = head.to_lowercase();
        match nearest(head, listed) {
            _ if lower == "cpu" && self.cores().count() == 0 => "this machine has no hardware \
                                                                 counters\nhint: use cpu-clock, \
                                                                 or a machine that exposes its PMU"
                .to_owned(),
            _ if lower == "stalls" => "there are two kinds\nhint: name stalled-cycles-frontend or \
                                       stalled-cycles-backend"
                .to_owned(),
            Some(near) => format!(
                "no such event\nhint: did you mean `{near}`? `sampler events` lists them all"
            ),
            None => {
                format!(
                    "no such {}\nhint: `sampler events` lists the names",
                    if has_terms { "PMU" } else { "event" }
                )
            }
        }
    }
}

fn no_such_term(term: &str) -> String {
    format!(
        "it has no term `{}`\nhint: it takes period=N, freq=HZ and name=TEXT",
        printable(term)
    )
}

fn nearest(typed: &str, names: impl Iterator<Item = String>) -> Option<String> {
    let typed = typed.to_lowercase();
    let score = |name: &str| strsim::normalized_damerau_levenshtein(&typed, &name.to_lowercase());
    let scored = names.map(|name| (score(&name), name));
    let best = scored.max_by(|a, b| a.0.total_cmp(&b.0));
    best.filter(|(score, _)| *score >= 0.55)
        .map(|(_, name)| name)
}

/// Commas between slashes belong to an event's terms, and those between braces to a group.
fn split(list: &str) -> Vec<String> {
    let (mut is_in_terms, mut is_in_group) = (false, false);
    let separates = |character| {
        is_in_terms ^= character == '/';
        is_in_group = character == '{' || (is_in_group && character != '}');
        character == ',' && !is_in_terms && !is_in_group
    };
    list.split(separates)
        .map(|item| item.split_whitespace().collect::<String>())
        .filter(|item| !item.is_empty())
        .collect()
}

fn number(text: &str) -> Option<u64> {
    match text.to_lowercase().strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok().or_else(|| parse_count(text).ok()),
    }
}

fn positive(text: &str) -> Result<u64, String> {
    let value = number(text).filter(|value| (1..1 << 62).contains(value));
    value.ok_or_else(|| {
        "a period or frequency is a number above zero\nhint: write period=1000 or freq=997"
            .to_owned()
    })
}

fn with_terms(pmu: &Pmu, terms: &[&str]) -> Result<Encoding, String> {
    let expanded: Vec<_> = terms
        .iter()
        .map(|term| pmu.event(term).unwrap_or_else(|| term.to_lowercase()))
        .collect();
    let terms: Vec<_> = expanded
        .iter()
        .flat_map(|terms| terms.trim().split(','))
        .map(|term| term.split_once('=').unwrap_or((term, "1")))
        .collect();
    let hint = || {
        format!(
            "hint: {} takes the terms {}",
            pmu.name,
            [pmu.term_names(), vec!["config".to_owned()]]
                .concat()
                .join(", ")
        )
    };
    let mut config = [0; 4];
    for &(key, value) in &terms {
        // A named event leaves a term open with `?`, for the user to fill in.
        if (value == "?"
            && terms
                .iter()
                .any(|&(other, value)| other == key && value != "?"))
            || key == "period"
        {
            continue;
        }
        let value = number(value)
            .ok_or_else(|| format!("{key} needs a number\nhint: write it as in {key}=0x1"))?;
        let outcome = pmu
            .set(key, value, &mut config)
            .unwrap_or_else(|| Err(format!("no event or term is called `{key}`")));
        outcome.map_err(|problem| format!("{}\n{}", printable(&problem), hint()))?;
    }
    Ok(Encoding {
        kind: pmu.kind,
        config,
        cpus: pmu.cpus.clone(),
        readers: pmu.readers.clone(),
    })
}

fn parse_modifiers(text: &str) -> Result<(Option<Modes>, Precision), String> {
    let count = |letter| text.matches(letter).count();
    if count('S') > 0 {
        return Err(
            "the members of a group aren't read at its leader's samples\nhint: leave out \
                    the :S; each is then sampled, and reports give their ratios"
                .to_owned(),
        );
    }
    if text.contains(|letter| !"ukpP".contains(letter)) || count('p') > 3 {
        return Err(
            "unknown modifier\nhint: use :u for user code, :k for the kernel, and :p to :ppp for \
             precision"
                .to_owned(),
        );
    }
    let modes = Modes {
        user: count('u') > 0,
        kernel: count('k') > 0,
    };
    let precision = if count('P') > 0 {
        Precision::Highest
    } else {
        Precision::Level(count('p') as u8)
    };
    Ok(((modes.user || modes.kernel).then_some(modes), precision))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;

    use super::*;

    const CORE: [(&str, &str); 5] = [
        ("format/event", "config:0-7,32-35\n"),
        ("format/umask", "config:8-15\n"),
        ("format/inv", "config:23\n"),
        ("format/ldlat", "config1:0-15\n"),
        ("events/mem-loads", "event=0xcd,umask=0x1,ldlat=3\n"),
    ];

    /// A machine with these core PMUs: name, type and CPUs.
    fn machine(cores: &[(&str, &str, Option<&str>)]) -> (tempfile::TempDir, Catalog) {
        let root = tempfile::tempdir().unwrap();
        for (name, kind, cpus) in cores {
            for (file, content) in CORE
                .into_iter()
                .chain([("type", *kind)])
                .chain(cpus.map(|cpus| ("cpus", cpus)))
            {
                let path = root.path().join(name).join(file);
                fs::create_dir_all(path.parent().unwrap()).unwrap();
                fs::write(path, content).unwrap();
            }
        }
        let catalog = Catalog::read(root.path());
        (root, catalog)
    }

    fn parse(list: &str) -> Result<Vec<EventSpec>, String> {
        machine(&[("cpu", "4\n", None)]).1.parse(&[list.to_owned()])
    }

    fn numbers(text: &str) -> (u32, u64, u64) {
        let encoding = parse(text).unwrap().remove(0).encodings.remove(0);
        (encoding.kind, encoding.config[0], encoding.config[1])
    }

    #[test]
    fn spellings_give_the_kernels_numbers() {
        assert_eq!(
            [
                numbers("clockticks"),
                numbers("Instructions-Retired"),
                numbers("faults")
            ],
            [(0, 0, 0), (0, 1, 0), (1, 2, 0)]
        );
        assert_eq!(
            [numbers("L1-dcache-load-misses"), numbers("LLC-stores")],
            [(3, 0x10000, 0), (3, 0x102, 0)]
        );
        assert_eq!(
            [numbers("branch-misses"), numbers("branch-load-misses")],
            [(0, 5, 0), (3, 0x10005, 0)]
        );
        assert_eq!(numbers("r01c2"), (4, 0x1c2, 0));
        assert_eq!(
            numbers("cpu/event=0x1c0, umask=2,inv/"),
            (4, 0x1_0080_02c0, 0)
        );
        assert_eq!(
            [numbers("mem-loads"), numbers("cpu/mem-loads,ldlat=30/")],
            [(4, 0x1cd, 3), (4, 0x1cd, 30)]
        );
    }

    #[test]
    fn names_keep_modifiers_and_lose_rates() {
        let events =
            parse("page-faults/period=1/, cycles:upp,cpu/event=0xc0,freq=99/k,page-faults")
                .unwrap();
        let names: Vec<_> = events.iter().map(|event| event.name.as_str()).collect();
        assert_eq!(
            names,
            [
                "page-faults",
                "cycles:upp",
                "cpu/event=0xc0/:k",
                "page-faults#2"
            ]
        );
        assert_eq!(
            (events[0].rate, events[2].rate),
            (Some(Rate::Period(1)), Some(Rate::Hertz(99)))
        );
        assert_eq!(
            (events[1].modes, events[1].precision),
            (
                Some(Modes {
                    user: true,
                    kernel: false
                }),
                Precision::Level(2)
            )
        );
        assert_eq!(
            parse("cycles,cycles:P")
                .unwrap()
                .iter()
                .map(|event| event.precision)
                .collect::<Vec<_>>(),
            [Precision::Level(0), Precision::Highest]
        );
    }

    #[test]
    fn a_hybrid_machine_samples_every_core_type_under_one_name() {
        let (_root, catalog) = machine(&[
            ("cpu_atom", "10", Some("4-5\n")),
            ("cpu_core", "4", Some("0-3\n")),
        ]);
        let encodings = |text: &str| {
            let encodings = catalog
                .parse(&[text.to_owned()])
                .unwrap()
                .remove(0)
                .encodings;
            encodings
                .into_iter()
                .map(|encoding| (encoding.kind, encoding.config[0], encoding.cpus.unwrap()))
                .collect::<Vec<_>>()
        };
        assert_eq!(
            encodings("instructions"),
            [
                (0, 10 << 32 | 1, vec![4, 5]),
                (0, 4 << 32 | 1, vec![0, 1, 2, 3])
            ]
        );
        assert_eq!(encodings("cpu/event=0xc0/"), encodings("rc0"));
        assert_eq!(encodings("cpu_atom/cycles/"), [(0, 10 << 32, vec![4, 5])]);
    }

    #[test]
    fn a_group_shares_its_modifiers_and_keeps_commas_of_terms() {
        let events = parse("cs,{cycles:p, cpu/event=1,umask=2/}:u,{branches,branch-misses}");
        let events = events.unwrap();
        let found: Vec<_> = events.iter().map(|it| (&*it.name, it.group)).collect();
        let wanted = [
            ("context-switches", None),
            ("cycles:pu", Some(1)),
            ("cpu/event=1,umask=2/:u", Some(1)),
            ("branches", Some(2)),
            ("branch-misses", Some(2)),
        ];
        assert_eq!(found, wanted);
    }

    #[test]
    fn tracepoints_are_found_by_name_and_by_glob() {
        let (root, mut catalog) = machine(&[]);
        catalog.mounts = vec![root.path().join("tracing")];
        let parse = |text: &str| catalog.parse(&[text.to_owned()]);
        assert!(
            parse("sched:sched_switch")
                .unwrap_err()
                .contains("mount -t tracefs")
        );
        for (name, id) in [
            ("sched/sched_switch", "300\n"),
            ("sched/sched_waking", "1\n"),
        ] {
            let folder = root.path().join("tracing/events").join(name);
            fs::create_dir_all(&folder).unwrap();
            fs::write(folder.join("id"), id).unwrap();
            fs::write(folder.with_file_name("enable"), "0").unwrap();
        }
        let events = parse("sched:*,sched:sched_switch:k/period=5/").unwrap();
        let found: Vec<_> = (events.iter())
            .map(|it| (&*it.name, it.encodings[0].config[0], it.rate))
            .collect();
        let wanted = [
            ("sched:sched_switch", 300, None),
            ("sched:sched_waking", 1, None),
            ("sched:sched_switch:k", 300, Some(Rate::Period(5))),
        ];
        assert_eq!(found, wanted);
        // The id 1 is also that of task-clock.
        assert!(events[1].unit() == crate::profile::Unit::Count && !events[1].is_hardware());
        let error = parse("sched:sched_swich").unwrap_err();
        assert!(
            error.contains("did you mean `sched:sched_switch`"),
            "{error}"
        );
    }

    #[test]
    fn mistakes_are_explained() {
        for (text, advice) in [
            ("cache-mises", "did you mean `cache-misses`"),
            ("cpu/evnt=1/", "takes the terms event, inv, ldlat, umask"),
            ("cpu/umask=256/", "8 bits"),
            ("cpu/event=1", "closing `/`"),
            ("cycles:x", "unknown modifier"),
            ("cycles/period=0/", "above zero"),
            (",", "empty"),
            ("{cycles,instructions", "braces"),
            ("{cycles,instructions}:S", "leave out the :S"),
            ("cache-mises:u", "did you mean `cache-misses`"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(advice), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn every_refusal_has_a_hint(text in "(cpu|cycles|r|/|,|:|=|u|p|0x|1|period|event|LLC|-|miss|\\{|\\}|é|\\.\\.){0,9}") {
            prop_assert!(parse(&text).map_or_else(
                |error| error.contains("\nhint: "),
                |events| !events.is_empty()
            ));
        }
    }
}
