//! Compares two sets of runs: the whole program, then each function's self cost.

mod estimate;
mod generated;
mod labels;
mod modules;
mod pairing;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use serde_json::json;

use self::estimate::{Estimate, Observation, Order, Verdict, estimate, risks};
pub use self::labels::label_alike;
use self::modules::ModuleNames;
use super::advice::Advice;
use super::report::Report;
use super::shape::Shape;
use super::table::{Builder, Style, show_weight, unit_name};
use crate::pattern::Pattern;
use crate::profile::{Event, FunctionId, Placeholder, Rate, StackMode, Unit};
use crate::query::{Cost, Selection, function_labels, matching, nearest};
use crate::text::{Text, printable};
use crate::units::counted;

/// A function as it is known across rebuilds.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    module: Text,
    name: Text,
    detail: Option<Text>,
}

/// A function with fewer samples on both sides together can't be shown to have changed, so it uses
/// up none of the risk.
const TESTABLE: f64 = 8.0;

pub struct Comparison {
    whole: Estimate,
    /// The total cost of `--function`.
    subject: Option<(String, Estimate)>,
    rows: Vec<(Key, Estimate)>,
    /// Of the functions that were counted on both sides.
    calls: BTreeMap<Key, CallChange>,
    pub advice: Vec<Advice>,
}

struct CallChange {
    /// In one run.
    means: [f64; 2],
    /// Of the self cost of one call.
    each: Estimate,
}

impl CallChange {
    /// Counts are exact, so they explain a change if they moved its way at all. The cost of a call
    /// needs evidence.
    fn cause(&self, verdict: Verdict) -> Option<&'static str> {
        let [old, new] = self.means;
        match (verdict, self.each.verdict == verdict) {
            (Verdict::Same, _) => None,
            (Verdict::Slower, true) if new > 1.1 * old => Some("more and slower calls"),
            (Verdict::Slower, false) if new > old => Some("more calls"),
            (Verdict::Slower, _) => Some("slower calls"),
            (Verdict::Faster, true) if old > 1.1 * new => Some("fewer and faster calls"),
            (Verdict::Faster, false) if old > new => Some("fewer calls"),
            (Verdict::Faster, _) => Some("faster calls"),
        }
    }
}

/// The weight by which one sample can be off. Measured time is exact but for its stacks, which are
/// as fine as the samples on a CPU and the looks at waits.
pub fn resolution(run: &Selection<'_>) -> f64 {
    let mean = |cost: Cost| cost.weight as f64 / cost.whole_samples().max(1) as f64;
    match (run.chosen().rate, run.profile.events[0].unit) {
        (Rate::Measured, Unit::Nanoseconds) => mean(run.totals[0]).max(1e6),
        (Rate::Measured, Unit::Count) => 1e6,
        _ => mean(Cost {
            weight: run.total().weight - run.quality.placeholders[Placeholder::NotSampled as usize],
            ..run.total()
        }),
    }
}

fn observation(run: &Selection<'_>, cost: Cost) -> Observation {
    let (weight, samples) = (
        cost.weight as f64,
        cost.whole_samples().max(cost.samples.min(1)) as f64,
    );
    // What was counted without a sample is known at least as well as if it had been sampled.
    let plain = if cost.samples == 0 {
        weight / resolution(run).max(1.0)
    } else {
        samples
    };
    // A long wait is one sample, but is known as well as this many would tell.
    let equal = || (weight / resolution(run)).powi(2) / samples.max(1.0);
    Observation {
        weight,
        samples: if run.chosen().rate == Rate::Measured {
            equal().max(samples)
        } else {
            plain
        },
    }
}

/// The whole program's cost includes what was counted without a sample, however little.
fn whole_cost(run: &Selection<'_>) -> Observation {
    let mut cost = run.total();
    cost += Cost {
        weight: run.unsampled.map_or(0, |unsampled| unsampled.without_row),
        ..Cost::default()
    };
    observation(run, cost)
}

fn self_costs(run: &Selection<'_>, renamed: &ModuleNames) -> BTreeMap<Key, Observation> {
    let mut by_id = BTreeMap::<FunctionId, Cost>::new();
    run.stacks.for_each(|stack| {
        stack
            .path
            .last()
            .into_iter()
            .for_each(|leaf| *by_id.entry(leaf.function).or_default() += stack.cost)
    });
    let mut costs = BTreeMap::<Key, Cost>::new();
    by_id
        .into_iter()
        .for_each(|(id, cost)| *costs.entry(key_of(run, id, renamed)).or_default() += cost);
    costs
        .into_iter()
        .map(|(key, cost)| (key, observation(run, cost)))
        .collect()
}

fn call_counts(run: &Selection<'_>, renamed: &ModuleNames) -> BTreeMap<Key, f64> {
    let mut counts = BTreeMap::new();
    run.calls.by_function().into_iter().for_each(|(id, calls)| {
        *counts.entry(key_of(run, id, renamed)).or_default() += calls as f64
    });
    counts
}

fn key_of(run: &Selection<'_>, id: FunctionId, renamed: &ModuleNames) -> Key {
    // Offsets mean nothing across builds.
    let is_named = run.function(id).is_none_or(|function| function.named);
    Key {
        module: renamed.of(&run.module_name(id).unwrap_or_default()),
        name: if is_named {
            run.bare_name(id).clone()
        } else {
            "[unnamed code]".into()
        },
        detail: run.detail(id),
    }
}

fn total_cost(run: &Selection<'_>, pattern: &Pattern) -> Observation {
    let matches = matching(run.profile, std::slice::from_ref(pattern));
    let mut cost = Cost::default();
    run.stacks.for_each(|stack| {
        if stack
            .frames
            .iter()
            .flat_map(|&frame| run.profile.locations(frame))
            .any(|location| matches[location.function.index()])
        {
            cost += stack.cost;
        }
    });
    observation(run, cost)
}

/// Of the sampled events that the runs would show by default, the first that all of them recorded.
pub fn shared_event(sides: [&[Selection<'_>]; 2]) -> Option<String> {
    let all = || sides.into_iter().flatten();
    let is_shared = |event: &&Event| {
        all().all(|run| run.profile.events.iter().any(|its| its.name == event.name))
    };
    let chosen = all()
        .map(Selection::chosen)
        .filter(|event| event.rate != Rate::Measured)
        .find(is_shared)?;
    all()
        .any(|run| run.chosen().name != chosen.name)
        .then(|| chosen.name.clone())
}

/// Each side has at least one run.
pub fn compare(sides: [&[Selection<'_>]; 2], function: Option<&Pattern>) -> Result<Comparison> {
    let all = || sides.into_iter().flatten();
    let event = &sides[0][0].chosen().name;
    if let Some(other) = all()
        .map(|run| &run.chosen().name)
        .find(|name| *name != event)
    {
        bail!(
            "the recordings are of unlike events, {} and {}\nhint: record both with the same \
             --event",
            printable(event),
            printable(other)
        );
    }
    if function.is_some()
        && all().any(|run| run.profile.recordings[0].run.stacks == StackMode::None)
    {
        bail!(
            "--function includes callees, and a recording has no stacks\nhint: record it without \
             `--stacks none`"
        );
    }
    let renamed = ModuleNames::new(sides.map(|runs| runs.iter().map(|run| run.profile).collect()));
    let costs = sides.map(|runs| {
        runs.iter()
            .map(|run| self_costs(run, &renamed))
            .collect::<Vec<_>>()
    });
    let keys: BTreeSet<_> = costs.iter().flatten().flat_map(BTreeMap::keys).collect();
    let observe = |key: &Key| {
        costs.each_ref().map(|runs| {
            runs.iter()
                .map(|run| run.get(key).copied().unwrap_or_default())
                .collect::<Vec<_>>()
        })
    };
    let observed: Vec<_> = keys
        .into_iter()
        .map(|key| (key.clone(), observe(key)))
        .collect();
    let testable = observed
        .iter()
        .filter(|(_, sides)| sides.iter().flatten().map(|run| run.samples).sum::<f64>() >= TESTABLE)
        .count();
    let (whole_risk, risk) = risks(testable);
    let [old, new] = sides.map(|runs| {
        runs.iter()
            .map(|run| run.profile.started())
            .collect::<Vec<_>>()
    });
    let order = Order::of(&old, &new);
    let counts = sides.map(|runs| {
        runs.iter()
            .map(|run| call_counts(run, &renamed))
            .collect::<Vec<_>>()
    });
    let call_change = |(key, observed): &(Key, [Vec<Observation>; 2])| {
        let [old, new] = counts.each_ref().map(|runs| {
            runs.iter()
                .map(|run| run.get(key).copied())
                .collect::<Option<Vec<_>>>()
        });
        let counts = [old?, new?];
        let per_call = |(run, calls): (&Observation, &f64)| Observation {
            weight: run.weight / calls,
            ..*run
        };
        let [old, new] = [0, 1].map(|side| {
            observed[side]
                .iter()
                .zip(&counts[side])
                .map(per_call)
                .collect::<Vec<_>>()
        });
        let means = counts.map(|runs| runs.iter().sum::<f64>() / runs.len() as f64);
        Some((
            key.clone(),
            CallChange {
                means,
                each: estimate(&old, &new, risk, order),
            },
        ))
    };
    let calls = observed.iter().filter_map(call_change).collect();
    let mut rows: Vec<_> = observed
        .into_iter()
        .map(|(key, [old, new])| (key, estimate(&old, &new, risk, order)))
        .collect();
    rows.sort_by(|(_, a), (_, b)| {
        (a.verdict == Verdict::Same)
            .cmp(&(b.verdict == Verdict::Same))
            .then((b.new - b.old).abs().total_cmp(&(a.new - a.old).abs()))
    });
    let of_all = |cost: &dyn Fn(&Selection<'_>) -> Observation, order| {
        let [old, new] = sides.map(|runs| runs.iter().map(cost).collect::<Vec<_>>());
        estimate(&old, &new, whole_risk, order)
    };
    let subject = function.map(|pattern| {
        (
            pattern.to_string(),
            of_all(&|run| total_cost(run, pattern), order),
        )
    });
    if let Some(pattern) = function.filter(|_| {
        subject
            .as_ref()
            .is_some_and(|(_, it)| it.old + it.new == 0.0)
    }) {
        let names = all().flat_map(|run| function_labels(run.profile)).collect();
        bail!(
            "no function with samples matches `{pattern}`\nhint: there is: {}",
            nearest(pattern, names)
        );
    }
    let mut advice = Vec::new();
    if sides.iter().all(|runs| runs.len() == 1) {
        advice.push(Advice::Note(
            "with one run a side, the intervals cover sampling error only; `record --repeat 5` \
             adds the variation between runs"
                .to_owned(),
        ));
    }
    let [whole, if_in_turns] = [order, Order::InTurns].map(|order| of_all(&whole_cost, order));
    if whole.verdict != if_in_turns.verdict {
        advice.push(Advice::Note(
            "the runs vary enough that a drift in the machine's speed could explain the change; \
             to tell, record old and new in turns, a file each, and give them to --old and --new"
                .to_owned(),
        ));
    }
    let has_kernel = |run: &Selection<'_>| !run.profile.recordings[0].run.kernel_refused;
    if all().any(|run| !run.calls.recorded.is_empty())
        && all().any(|run| run.calls.recorded.is_empty())
    {
        advice.push(Advice::Warning(
            "only some of the recordings pay for counting calls; make them all with --calls, or \
             none"
                .to_owned(),
        ));
    }
    if all().any(has_kernel) && !all().all(has_kernel) {
        advice.push(Advice::Warning(
            "only some of the recordings include time in the kernel; make them all as the same \
             user"
                .to_owned(),
        ));
    }
    Ok(Comparison {
        whole,
        subject,
        rows,
        calls,
        advice,
    })
}

fn verdict(estimate: &Estimate) -> &'static str {
    match estimate.verdict {
        Verdict::Slower => "slower",
        Verdict::Faster => "faster",
        Verdict::Same => "same",
    }
}

fn change(estimate: &Estimate) -> String {
    let absent = if estimate.new > 0.0 {
        "new"
    } else {
        "no samples"
    };
    estimate
        .change
        .map_or(absent.to_owned(), |[change, ..]| format!("{change:+.1}%"))
}

fn interval(estimate: &Estimate) -> Option<String> {
    estimate.change.map(|[_, low, high]| {
        if high > 9999.0 {
            format!("{low:+.0}% or more")
        } else {
            format!("{low:+.1}% to {high:+.1}%")
        }
    })
}

impl Comparison {
    /// Whether the function, or without one the whole program, is surely slower by more than
    /// `percent`.
    pub fn is_slower_than(&self, percent: f64) -> bool {
        let estimate = self
            .subject
            .as_ref()
            .map_or(&self.whole, |(_, estimate)| estimate);
        estimate.verdict == Verdict::Slower
            && estimate.change.is_none_or(|[_, low, _]| low > percent)
    }

    pub fn report(&self, sides: [&[Selection<'_>]; 2], shape: &Shape) -> Report {
        let event = sides[0][0].chosen();
        let part =
            |(_, estimate): &(Key, Estimate), at: usize| estimate.change.map(|change| change[at]);
        let table = Builder::new("Self cost of each function, in one run", &self.rows, shape)
            .column("Verdict", Style::Plain, |(_, estimate)| verdict(estimate))
            .column("Change", Style::Id, |(_, estimate)| change(estimate))
            .column("95% interval", Style::Id, |(_, estimate)| {
                interval(estimate)
            })
            .field("function", |(key, _)| &key.name)
            .last_field("detail", |(key, _)| key.detail.as_ref())
            .field("module", |(key, _)| &key.module)
            .both(
                "old_weight",
                "Old",
                Style::Weight(event.unit),
                |(_, estimate)| estimate.old.round() as u64,
            )
            .both(
                "new_weight",
                "New",
                Style::Weight(event.unit),
                |(_, estimate)| estimate.new.round() as u64,
            )
            .field("change_percent", |row| part(row, 0))
            .field("low", |row| part(row, 1))
            .field("high", |row| part(row, 2))
            .field("verdict", |(_, estimate)| verdict(estimate))
            .both("old_calls", "Old calls", Style::Exact, |(key, _)| {
                self.calls
                    .get(key)
                    .map(|calls| calls.means[0].round() as u64)
            })
            .both("new_calls", "New calls", Style::Exact, |(key, _)| {
                self.calls
                    .get(key)
                    .map(|calls| calls.means[1].round() as u64)
            })
            .both("cause", "Cause", Style::Plain, |(key, estimate)| {
                self.calls.get(key)?.cause(estimate.verdict)
            })
            .column("Function", Style::Name, |(key, _)| {
                let detail = key.detail.as_ref().map_or(&[][..], Text::bytes);
                Text::from([key.name.bytes(), detail].concat())
            })
            .column("Module", Style::Aside, |(key, _)| &key.module);
        let mut report = Report::plain("diff", table.finish());
        let as_json = |estimate: &Estimate| {
            let [change, low, high] = [0, 1, 2].map(|at| estimate.change.map(|change| change[at]));
            let (old, new) = (estimate.old.round() as u64, estimate.new.round() as u64);
            json!({
                "old_weight": old,
                "new_weight": new,
                "change_percent": change,
                "low": low,
                "high": high,
                "verdict": verdict(estimate),
            })
        };
        report.set("event", json!(event.name));
        report.set("unit", json!(unit_name(event.unit)));
        report.set(
            "runs",
            json!({ "old": sides[0].len(), "new": sides[1].len() }),
        );
        report.set("total", as_json(&self.whole));
        report.set(
            "function",
            json!(self.subject.as_ref().map(|(_, estimate)| as_json(estimate))),
        );
        let in_words = |estimate: &Estimate| {
            let [old, new] =
                [estimate.old, estimate.new].map(|weight| show_weight(weight as u64, event.unit));
            let interval = interval(estimate).map_or(String::new(), |interval| {
                format!(" (95% interval {interval})")
            });
            format!(
                "{}: {}{interval}, from {old} to {new}",
                verdict(estimate),
                change(estimate)
            )
        };
        let [old, new] = sides.map(|runs| counted(runs.len() as u64, "run"));
        report.facts = vec![("Program", in_words(&self.whole))];
        report
            .facts
            .extend(self.subject.iter().map(|(name, estimate)| {
                (
                    "Function",
                    format!("{name} with its callees is {}", in_words(estimate)),
                )
            }));
        report.facts.push((
            "Compared",
            format!("{} of {old} before and {new} after", printable(&event.name)),
        ));
        report
    }
}
