//! What `sampler stat` shows: each event's count, scaled if it shared its counter, and ratios.

use distrs::StudentsT;
use serde_json::json;

use super::costs::ratios;
use super::report::Report;
use super::shape::Shape;
use super::table::{Builder, Style, unit_name};
use crate::profile::{Count, Event, Unit};
use crate::sampler::Totals;
use crate::units::{counted, percent, show_count, show_magnitude, show_nanoseconds};

#[derive(Clone, Copy)]
pub struct Counted<'a> {
    pub target: &'a str,
    pub events: &'a [Event],
    /// One for each run.
    pub runs: &'a [Totals],
    /// For an interval, when it ended.
    pub time: Option<u64>,
    /// The user chose the events, and so is shown those without a count too.
    pub are_named: bool,
    pub is_repeated: bool,
    pub is_user_only: bool,
    /// The clocks run on idle CPUs too.
    pub is_machine: bool,
}

/// The mean of some runs.
#[derive(Clone, Copy)]
struct Mean {
    value: f64,
    /// Half the width of its 95% interval, from two runs on.
    margin: Option<f64>,
}

impl Mean {
    /// `None` unless every run has a value.
    fn of(values: impl Iterator<Item = Option<f64>>) -> Option<Self> {
        let values: Vec<_> = values.collect::<Option<_>>()?;
        let count = values.len() as f64;
        let value = values.iter().sum::<f64>() / count;
        let squares: f64 = values.iter().map(|each| (each - value).powi(2)).sum();
        let margin = (count > 1.0)
            .then(|| StudentsT::ppf(0.975, count - 1.0) * (squares / (count - 1.0) / count).sqrt());
        Some(Self { value, margin })
    }

    fn rounded(self) -> u64 {
        self.value.round() as u64
    }

    fn low(self) -> Option<u64> {
        Some((self.value - self.margin?).floor() as u64)
    }

    fn high(self) -> Option<u64> {
        Some((self.value + self.margin?).ceil() as u64)
    }

    fn show_margin(self) -> Option<String> {
        let margin = self.margin.filter(|_| self.value > 0.0)?;
        Some(format!("± {:.1}%", 100.0 * margin / self.value))
    }
}

/// What would have been counted with a counter all the time. `None` if it never had one.
fn scaled(count: Count) -> Option<f64> {
    match count {
        Count {
            running, wanted, ..
        } if running >= wanted => Some(count.value as f64),
        Count { running: 0, .. } => None,
        Count {
            value,
            running,
            wanted,
            ..
        } => Some(value as f64 * wanted as f64 / running as f64),
    }
}

struct Row<'a> {
    event: &'a Event,
    count: Option<Mean>,
    /// `None` if it can't be counted here.
    running_percent: Option<f64>,
    ratio: Option<(f64, String)>,
}

impl Counted<'_> {
    fn mean(&self, figure: impl Fn(&Totals) -> Option<u64>) -> Option<Mean> {
        Mean::of(self.runs.iter().map(|run| Some(figure(run)? as f64)))
    }

    fn rows(&self) -> Vec<Row<'_>> {
        let row = |(index, event)| {
            let counts = || self.runs.iter().map(|run| run.counts[index]);
            let sum = counts().try_fold(Count::default(), |sum, count| Some(sum.plus(count?)));
            Row {
                event,
                count: Mean::of(counts().map(|count| scaled(count?))),
                running_percent: sum.map(|sum| match sum.running < sum.wanted {
                    true => percent(sum.running, sum.wanted),
                    false => 100.0,
                }),
                ratio: None,
            }
        };
        let mut rows: Vec<_> = self.events.iter().enumerate().map(row).collect();
        // Some virtual machines have counters that open and stand still.
        let is_still = |index: usize| {
            let stands = |count: Count| count.value == 0 && count.running > 0;
            self.events[index].name == "cycles"
                && self
                    .runs
                    .iter()
                    .all(|run| run.counts[index].is_some_and(stands))
        };
        if (0..rows.len()).any(is_still) {
            for row in rows.iter_mut().filter(|row| row.event.precision.is_some()) {
                (row.count, row.running_percent) = (None, None);
            }
        }
        self.add_ratios(&mut rows);
        rows
    }

    fn add_ratios(&self, rows: &mut [Row<'_>]) {
        let counts: Vec<_> = rows.iter().map(|row| Some(row.count?.value)).collect();
        let over = |dividend: Option<f64>, divisor: Option<f64>| {
            Some(dividend? / divisor.filter(|&divisor| divisor > 0.0)?)
        };
        let elapsed = self.mean(|run| Some(run.elapsed)).map(|mean| mean.value);
        for (row, &count) in std::iter::zip(&mut *rows, &counts) {
            let (factor, unit) = match row.event.unit {
                Unit::Nanoseconds if self.is_machine => (1.0, "CPUs, busy or idle"),
                Unit::Nanoseconds => (1.0, "CPUs busy"),
                Unit::Count => (1e9, "a second"),
            };
            row.ratio = over(count, elapsed).map(|ratio| (ratio * factor, unit.to_owned()));
        }
        for ratio in ratios(self.events) {
            let (dividend, divisor) = (counts[ratio.dividend], counts[ratio.divisor]);
            let (at, value, unit) = match ratio.style {
                Style::Percent => (
                    ratio.dividend,
                    over(dividend, divisor).map(|share| 100.0 * share),
                    format!("% of {}", self.events[ratio.divisor].name),
                ),
                _ => (
                    ratio.divisor,
                    over(divisor, dividend),
                    "a cycle (IPC)".to_owned(),
                ),
            };
            if let Some(value) = value {
                rows[at].ratio = Some((value, unit));
            }
        }
    }

    fn facts(&self, elapsed: Mean) -> Vec<(&'static str, String)> {
        let mut text = show_nanoseconds(elapsed.rounded());
        text.extend(elapsed.show_margin().map(|margin| format!(" {margin}")));
        let times = self
            .mean(|run| run.usage.user_time)
            .zip(self.mean(|run| run.usage.kernel_time));
        text.extend(times.map(|(user, kernel)| {
            let [user, kernel] = [user, kernel].map(|time| show_nanoseconds(time.rounded()));
            format!(", with {user} in user code and {kernel} in the kernel")
        }));
        let mut facts = vec![("Target", self.target.to_owned()), ("Elapsed", text)];
        facts.extend((self.runs.len() > 1).then(|| {
            let runs = counted(self.runs.len() as u64, "run");
            (
                "Repeated",
                format!("means of {runs}, with their 95% intervals"),
            )
        }));
        facts
    }

    pub fn report(&self, for_people: bool) -> Report {
        let mut rows = self.rows();
        rows.retain(|row| self.are_named || row.running_percent.is_some());
        let show = |row: &Row<'_>| match (row.count, row.event.unit) {
            (None, _) if row.running_percent.is_some() => "never had a counter".to_owned(),
            (None, _) => "not counted here".to_owned(),
            (Some(mean), Unit::Nanoseconds) => show_nanoseconds(mean.rounded()),
            (Some(mean), Unit::Count) => show_count(mean.rounded()),
        };
        let show_ratio = |row: &Row<'_>| {
            let (value, unit) = row.ratio.as_ref().filter(|(value, _)| *value > 0.0)?;
            let gap = if unit.starts_with('%') { "" } else { " " };
            Some(match value {
                ..100.0 => format!("{value:.2}{gap}{unit}"),
                _ => format!("{}{gap}{unit}", show_magnitude(value.round() as u64)),
            })
        };
        let shape = Shape {
            for_people,
            ..Shape::default()
        };
        let mut table = Builder::new("", &rows, &shape);
        if let Some(time) = self.time {
            table = (table.field("time", move |_| time)).column("Time", Style::Exact, |_| {
                format!("{:.3} s", time as f64 / 1e9)
            });
        }
        table = table
            .column("Count", Style::Exact, show)
            .column("", Style::Exact, |row| row.count?.show_margin())
            .both("event", "Event", Style::Name, |row| row.event.name.as_str())
            .column("Ratio", Style::Plain, show_ratio)
            .column("Scaled up from", Style::Plain, |row| {
                let share = row
                    .running_percent
                    .filter(|&share| 0.0 < share && share < 99.95)?;
                Some(format!("{share:.1}% of the time"))
            })
            .field("count", |row| row.count.map(Mean::rounded))
            .field("unit", |row| unit_name(row.event.unit))
            .field("running_percent", |row| row.running_percent);
        if self.is_repeated {
            table =
                (table.field("low", |row| row.count?.low())).field("high", |row| row.count?.high());
        }
        table = table
            .field("ratio", |row| row.ratio.as_ref().map(|(value, _)| *value))
            .field("ratio_unit", |row| {
                row.ratio.as_ref().map(|(_, unit)| unit.as_str())
            });

        let mut report = Report::plain("stat", table.finish());
        let elapsed = self.mean(|run| Some(run.elapsed));
        report.set("target", json!(self.target));
        report.set("elapsed", json!(elapsed.map(Mean::rounded)));
        if self.is_repeated {
            report.set("runs", json!(self.runs.len()));
            report.set("elapsed_low", json!(elapsed.and_then(Mean::low)));
            report.set("elapsed_high", json!(elapsed.and_then(Mean::high)));
        }
        report.set(
            "user_time",
            json!(self.mean(|run| run.usage.user_time).map(Mean::rounded)),
        );
        report.set(
            "kernel_time",
            json!(self.mean(|run| run.usage.kernel_time).map(Mean::rounded)),
        );
        report.set("user_only", json!(self.is_user_only));
        if let Some(elapsed) = elapsed.filter(|_| self.time.is_none()) {
            report.facts = self.facts(elapsed);
            let has_hardware = rows
                .iter()
                .any(|row| row.event.precision.is_some() && row.count.is_some());
            let remark = match has_hardware {
                true => self.is_user_only.then_some(
                    "count user code only; `sampler doctor` says how to include the kernel",
                ),
                false => (!self.are_named)
                    .then_some("none can be used here, so there is no IPC or miss rate"),
            };
            report
                .facts
                .extend(remark.map(|text| ("Counters", text.to_owned())));
        }
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::{Rate, Usage};
    use crate::views::render::{self, Format, Screen};

    fn rows(names: &[&str], runs: &[&[(u64, u64)]]) -> serde_json::Value {
        let event = |name: &&str| Event {
            name: (*name).to_owned(),
            unit: Unit::Count,
            rate: Rate::Measured,
            precision: Some(0),
        };
        let count = |&(value, running): &(u64, u64)| {
            Some(Count {
                value,
                running,
                wanted: 100,
                skipped: 0,
            })
        };
        let run = |counts: &&[(u64, u64)]| Totals {
            elapsed: 1_000_000_000,
            counts: counts.iter().map(count).collect(),
            usage: Usage::default(),
        };
        let counted = Counted {
            target: "",
            events: &Vec::from_iter(names.iter().map(event)),
            runs: &Vec::from_iter(runs.iter().map(run)),
            time: None,
            are_named: true,
            is_repeated: true,
            is_user_only: false,
            is_machine: false,
        };
        let mut text = Vec::new();
        render::write(
            &counted.report(false),
            Format::Json,
            Screen::default(),
            &mut text,
        )
        .unwrap();
        serde_json::from_slice::<serde_json::Value>(&text).unwrap()["rows"].take()
    }

    #[test]
    fn shared_counters_are_scaled_before_ratios_are_taken() {
        let names = [
            "cycles",
            "instructions",
            "branches",
            "branch-misses",
            "cache-misses",
        ];
        let rows = rows(
            &names,
            &[&[(1000, 100), (1000, 50), (100, 25), (20, 100), (0, 0)]],
        );
        let column =
            |field: &str| serde_json::Value::from_iter((0..5).map(|at| rows[at][field].clone()));
        assert_eq!(column("count"), json!([1000, 2000, 400, 20, null]));
        assert_eq!(
            column("running_percent"),
            json!([100.0, 50.0, 25.0, 100.0, 0.0])
        );
        assert_eq!(column("ratio"), json!([1000.0, 2.0, 400.0, 5.0, null]));
    }

    #[test]
    fn the_interval_of_repeated_runs_is_students() {
        // The standard error is 57.74, and t is 4.303 with two degrees of freedom.
        let row = rows(
            &["branches"],
            &[&[(900, 100)], &[(1000, 100)], &[(1100, 100)]],
        )[0]
        .take();
        assert_eq!(
            [&row["low"], &row["count"], &row["high"]],
            [751, 1000, 1249]
        );
    }
}
