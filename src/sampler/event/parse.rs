//! Parses perf's event syntax: `NAME[/TERMS/][:MODIFIERS]` and `PMU/TERMS/[MODIFIERS]`, separated
//! by commas.

use super::pmu::Pmu;
use super::{Catalog, Encoding, EventSpec, Modes, Precision};
use crate::profile::Rate;
use crate::records::event_names;
use crate::text::printable;
use crate::units::parse_count;

const MOST_EVENTS: usize = 64;

/// The terms that say how to sample, and not what.
#[derive(Default)]
struct Settings {
    rate: Option<Rate>,
    name: Option<String>,
}

impl Catalog {
    /// Parses every list that the user gave. An error ends with a hint.
    pub fn parse(&self, lists: &[String]) -> Result<Vec<EventSpec>, String> {
        let mut events = Vec::new();
        let mut names = Vec::new();
        for text in lists.iter().flat_map(|list| split(list)) {
            let mut event = self
                .event(&text)
                .map_err(|problem| format!("event `{}`: {problem}", printable(&text)))?;
            names.push(event.name.clone());
            if let repeats @ 2.. = names.iter().filter(|name| **name == event.name).count() {
                event.name += &format!("#{repeats}");
            }
            events.push(event);
            if events.len() > MOST_EVENTS {
                return Err(format!(
                    "more than {MOST_EVENTS} events\nhint: record them in several runs"
                ));
            }
        }
        if events.is_empty() {
            return Err(
                "the list of events is empty\nhint: `sampler events` lists the names".to_owned(),
            );
        }
        Ok(events)
    }

    fn event(&self, text: &str) -> Result<EventSpec, String> {
        if text.contains(['{', '}']) {
            return Err("groups aren't supported\nhint: list the events without braces".to_owned());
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
        let modifiers = [early_modifiers, modifiers.trim_start_matches(':')].concat();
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
        let (name, encodings) = self.encode(head, &own_terms)?;
        let (modes, precision) = parse_modifiers(&modifiers)?;
        let name = settings.name.unwrap_or_else(|| {
            if modifiers.is_empty() {
                name
            } else {
                format!("{name}:{modifiers}")
            }
        });
        Ok(EventSpec {
            name,
            encodings,
            modes,
            precision,
            rate: settings.rate,
        })
    }

    fn encode(&self, head: &str, terms: &[&str]) -> Result<(String, Vec<Encoding>), String> {
        if let Some((kind, config)) = event_names::find(head) {
            if let Some(term) = terms.first() {
                return Err(format!(
                    "it has no term `{term}`\nhint: it takes period=N, freq=HZ and name=TEXT"
                ));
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
        let scored = listed.map(|name| {
            (
                strsim::normalized_damerau_levenshtein(&lower, &name.to_lowercase()),
                name,
            )
        });
        match scored
            .filter(|(score, _)| *score >= 0.55)
            .max_by(|a, b| a.0.total_cmp(&b.0))
        {
            _ if lower == "cpu" && self.cores().count() == 0 => "this machine has no hardware \
                                                                 counters\nhint: use cpu-clock, \
                                                                 or a machine that exposes its PMU"
                .to_owned(),
            _ if lower == "stalls" => "there are two kinds\nhint: name stalled-cycles-frontend or \
                                       stalled-cycles-backend"
                .to_owned(),
            Some((_, near)) => format!(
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

/// Commas between slashes belong to an event's terms.
fn split(list: &str) -> Vec<String> {
    let mut is_inside = false;
    let separates = |character| {
        is_inside ^= character == '/';
        character == ',' && !is_inside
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
    })
}

fn parse_modifiers(text: &str) -> Result<(Option<Modes>, Precision), String> {
    let count = |letter| text.matches(letter).count();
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
    fn mistakes_are_explained() {
        for (text, advice) in [
            ("cache-mises", "did you mean `cache-misses`"),
            ("cpu/evnt=1/", "takes the terms event, inv, ldlat, umask"),
            ("cpu/umask=256/", "8 bits"),
            ("cpu/event=1", "closing `/`"),
            ("cycles:x", "unknown modifier"),
            ("cycles/period=0/", "above zero"),
            (",", "empty"),
        ] {
            let error = parse(text).unwrap_err();
            assert!(error.contains(advice), "{text}: {error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn every_refusal_has_a_hint(text in "(cpu|cycles|r|/|,|:|=|u|p|0x|1|period|event|LLC|-|miss|é|\\.\\.){0,9}") {
            prop_assert!(parse(&text).map_or_else(
                |error| error.contains("\nhint: "),
                |events| !events.is_empty()
            ));
        }
    }
}
