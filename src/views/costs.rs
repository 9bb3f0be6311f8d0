//! Sums self and total cost by any key, and gives every such table the same cost columns.

use std::cmp::Reverse;
use std::hash::Hash;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};

use super::shape::{Shape, Sort};
use super::table::{Builder, Style, Table};
use crate::profile::{Event, Rate, Unit};
use crate::query::{Cost, Selection};
use crate::text::printable;
use crate::units::percent;

/// A ratio of two estimates with fewer samples each would be uncertain by more than half.
pub const ENOUGH_FOR_A_RATIO: u64 = 30;

/// In percent.
pub const LEAST_IN_AN_EXTRACT: f64 = 0.5;

pub struct Row<K> {
    pub key: K,
    /// Self cost, by event.
    own: SmallVec<[Cost; 2]>,
    /// Of the chosen event, with callees.
    pub total: Cost,
    /// The time suspended, with callees.
    pub total_wait: u64,
    /// The last stack that was added to `total`, so that recursion counts once.
    last_stack: usize,
}

pub struct Costs<'a, K> {
    selection: &'a Selection<'a>,
    wait_event: Option<u16>,
    rows: Vec<Row<K>>,
    index: FxHashMap<K, usize>,
    /// The key and row last seen at each depth. Neighbouring stacks mostly agree, which saves the
    /// lookup.
    recent: Vec<(K, usize)>,
    stacks: usize,
}

impl<'a, K: Copy + Ord + Hash> Costs<'a, K> {
    pub fn new(selection: &'a Selection<'a>) -> Self {
        Self {
            selection,
            wait_event: selection.wait_event(),
            rows: Vec::new(),
            index: FxHashMap::default(),
            recent: Vec::new(),
            stacks: 0,
        }
    }

    fn row(&mut self, key: K) -> usize {
        *self.index.entry(key).or_insert_with(|| {
            self.rows.push(Row {
                key,
                own: smallvec![Cost::default(); self.selection.totals.len()],
                total: Cost::default(),
                total_wait: 0,
                last_stack: 0,
            });
            self.rows.len() - 1
        })
    }

    /// Gives `key` a row, even if it has no cost.
    pub fn include(&mut self, key: K) {
        self.row(key);
    }

    /// Charges one stack: to `own` as self cost, and once to each of `passes_through` as total
    /// cost.
    pub fn add(
        &mut self,
        event: u16,
        cost: Cost,
        own: Option<K>,
        passes_through: impl IntoIterator<Item = K>,
    ) {
        if let Some(own) = own {
            let at = self.row(own);
            self.rows[at].own[usize::from(event)] += cost;
        }
        let (is_chosen, is_wait) = (
            event == self.selection.event,
            Some(event) == self.wait_event,
        );
        if !is_chosen && !is_wait {
            return;
        }
        self.stacks += 1;
        let stack = self.stacks;
        for (depth, key) in passes_through.into_iter().enumerate() {
            if self
                .recent
                .get(depth)
                .is_none_or(|(recent, _)| *recent != key)
            {
                let found = (key, self.row(key));
                self.recent.resize(self.recent.len().max(depth + 1), found);
                self.recent[depth] = found;
            }
            let row = &mut self.rows[self.recent[depth].1];
            if std::mem::replace(&mut row.last_stack, stack) != stack {
                row.total += if is_chosen { cost } else { Cost::default() };
                row.total_wait =
                    row.total_wait
                        .saturating_add(if is_wait { cost.weight } else { 0 });
            }
        }
    }

    pub fn sorted(mut self, sort: Sort) -> Vec<Row<K>> {
        let event = usize::from(self.selection.event);
        self.rows.sort_unstable_by_key(|row| match sort {
            Sort::Own | Sort::Calls | Sort::Max => (
                Reverse((row.own[event].weight, row.total.weight, row.total_wait)),
                row.key,
            ),
            Sort::Total => (
                Reverse((row.total.weight, row.own[event].weight, row.total_wait)),
                row.key,
            ),
        });
        self.rows
    }

    /// Sorted. An extract keeps only the rows that matter.
    pub fn shown(self, shape: &Shape) -> Vec<Row<K>> {
        let (selection, mut rows) = (self.selection, self.sorted(shape.sort));
        if shape.is_brief && shape.sort != Sort::Total {
            let share = |row: &Row<K>| percent(row.own(selection).weight, selection.total().weight);
            // Where all is spread thin, the top still says so.
            let least = rows
                .first()
                .map_or(0.0, |top| share(top) / 4.0)
                .min(LEAST_IN_AN_EXTRACT);
            rows.retain(|row| share(row) >= least && share(row) > 0.0);
        }
        rows
    }
}

impl<K> Row<K> {
    pub fn own(&self, selection: &Selection<'_>) -> Cost {
        self.own[usize::from(selection.event)]
    }
}

/// The heading of a column of weights.
pub fn weight_heading(selection: &Selection<'_>) -> String {
    let is_time = |event: &&Event| event.unit == Unit::Nanoseconds && event.rate != Rate::Measured;
    let (event, clocks) = (
        selection.chosen(),
        selection.profile.events.iter().filter(is_time).count(),
    );
    match event.name.as_str() {
        _ if is_time(&event) && clocks == 1 && selection.wait_event().is_some() => {
            "CPU time".to_owned()
        }
        _ if is_time(&event) && clocks == 1 => "Time".to_owned(),
        name => printable(name).into_owned(),
    }
}

/// The columns that show one cost of each row.
pub fn gauge<'a, R>(
    builder: Builder<'a, R>,
    heading: &str,
    selection: &Selection<'_>,
    cost: impl Fn(&R) -> Cost,
) -> Builder<'a, R> {
    let whole = selection.total().weight;
    builder
        .column(heading, Style::Percent, |row| {
            percent(cost(row).weight, whole)
        })
        .column("", Style::Bar, |row| percent(cost(row).weight, whole))
        .column(
            &weight_heading(selection),
            Style::Weight(selection.chosen().unit),
            |row| cost(row).weight,
        )
}

/// The fields that every row of costs ends with.
pub fn cost_fields<'a, R>(
    builder: Builder<'a, R>,
    selection: &Selection<'_>,
    costs: impl Fn(&R) -> (Cost, Cost),
) -> Builder<'a, R> {
    let whole = selection.total().weight;
    builder
        .field("samples", |row| costs(row).0.samples)
        .field("weight", |row| costs(row).0.weight)
        .field("percent", |row| percent(costs(row).0.weight, whole))
        .field("total_samples", |row| costs(row).1.samples)
        .field("total_weight", |row| costs(row).1.weight)
        .field("total_percent", |row| percent(costs(row).1.weight, whole))
}

/// Builds a table of costs around the columns and fields that `identify` adds. `has_total` is false
/// where a row calls nothing, so that its total is its self cost.
pub fn table<'a, K>(
    title: &str,
    rows: &'a [Row<K>],
    (selection, shape): (&Selection<'_>, &Shape),
    has_total: bool,
    identify: impl FnOnce(Builder<'a, Row<K>>) -> Builder<'a, Row<K>>,
) -> Table {
    let (events, whole) = (&selection.profile.events, selection.total().weight);
    let by_total = has_total && shape.sort == Sort::Total;
    let first = |row: &Row<K>| if by_total { row.total } else { row.own(selection) }.weight;
    let second = |row: &Row<K>| if by_total { row.own(selection) } else { row.total }.weight;
    let headings = if by_total {
        ["Total", "Self"]
    } else {
        [if has_total { "Self" } else { "Share" }, "Total"]
    };
    let has_waits = selection.wait_event().is_some();
    let mut builder = Builder::new(title, rows, shape)
        .column(headings[0], Style::Percent, |row| {
            percent(first(row), whole)
        })
        .column("", Style::Bar, |row| percent(first(row), whole))
        .column(
            &weight_heading(selection),
            Style::Weight(selection.chosen().unit),
            first,
        );
    if has_total {
        builder = builder.column(headings[1], Style::Percent, |row| {
            percent(second(row), whole)
        });
    }
    let ratios = ratios(events);
    let more_events = |mut builder: Builder<'a, Row<K>>| {
        for (index, event) in events.iter().enumerate().filter(|_| events.len() > 1) {
            let (style, weight) = (Style::Weight(event.unit), |row: &Row<K>| {
                row.own[index].weight
            });
            let is_in_a_ratio = ratios.iter().any(|ratio| ratio.divisor == index);
            let says_nothing = index == usize::from(selection.event)
                || selection.totals[index].samples == 0
                || (shape.is_brief && is_in_a_ratio);
            builder = match event.rate {
                Rate::Measured => builder.field(&event.name, weight),
                _ if shape.for_people && says_nothing => builder,
                _ => builder.event(&event.name, style, weight),
            };
        }
        if has_total && has_waits {
            builder = builder.field("total_wait", |row| row.total_wait);
        }
        if has_total && has_waits && !shape.is_brief && selection.chosen().rate != Rate::Measured {
            let style = Style::Weight(Unit::Nanoseconds);
            // Every function is preempted for a moment now and then.
            let least_wait = Event::find_measured(events, Event::WALL)
                .map_or(0, |wall| selection.totals[usize::from(wall)].weight / 1000);
            builder = builder.column("Waiting", style, |row| {
                Some(row.total_wait).filter(|&wait| wait > least_wait)
            });
        }
        for ratio in &ratios {
            builder = builder.both(&ratio.field, &ratio.heading, ratio.style, |row| {
                ratio.of(&row.own)
            });
        }
        builder
    };
    if shape.for_people {
        return identify(more_events(builder)).finish();
    }
    more_events(cost_fields(identify(builder), selection, |row| {
        (row.own(selection), row.total)
    }))
    .finish()
}

/// A figure derived from two events.
pub struct Ratio {
    field: String,
    pub heading: String,
    pub style: Style,
    pub dividend: usize,
    pub divisor: usize,
}

impl Ratio {
    /// `None` when there are too few samples to say.
    pub fn of(&self, costs: &[Cost]) -> Option<f64> {
        let (dividend, divisor) = (costs[self.dividend], costs[self.divisor]);
        (dividend.whole_samples().min(divisor.whole_samples()) >= ENOUGH_FOR_A_RATIO)
            .then(|| self.between(dividend.weight, divisor.weight))?
    }

    pub fn between(&self, dividend: u64, divisor: u64) -> Option<f64> {
        (divisor > 0).then(|| {
            dividend as f64 / divisor as f64
                * if self.style == Style::Percent {
                    100.0
                } else {
                    1.0
                }
        })
    }
}

/// CPI and miss rates, for the pairs of events that were recorded in the same modes.
pub fn ratios(events: &[Event]) -> Vec<Ratio> {
    let split = |event: &Event| {
        let (name, modifiers) = event.name.split_once(':').unwrap_or((&event.name, ""));
        (name.to_lowercase(), modifiers.replace(['p', 'P'], ""))
    };
    let ratio = |(dividend, event)| {
        let (name, modes) = split(event);
        let (divisor, field, heading) = match (name.as_str(), name.strip_suffix("-misses")) {
            ("cycles", _) => (
                "instructions".to_owned(),
                "cpi".to_owned(),
                "CPI".to_owned(),
            ),
            (_, Some(subject)) => {
                let accesses = match subject {
                    "cache" => "cache-references".to_owned(),
                    _ => format!(
                        "{subject}{}",
                        if subject.ends_with("ch") { "es" } else { "s" }
                    ),
                };
                (
                    accesses,
                    format!("{}_miss_percent", subject.replace('-', "_")),
                    format!("{subject} miss"),
                )
            }
            _ => return None,
        };
        let divisor = events
            .iter()
            .position(|other| split(other) == (divisor.clone(), modes.clone()))?;
        let suffix = if modes.is_empty() {
            modes
        } else {
            format!(":{modes}")
        };
        let style = if name == "cycles" {
            Style::Ratio
        } else {
            Style::Percent
        };
        Some(Ratio {
            field: field + &suffix,
            heading: printable(&(heading + &suffix)).into_owned(),
            style,
            dividend,
            divisor,
        })
    };
    events.iter().enumerate().filter_map(ratio).collect()
}
