//! A command's whole answer: its tables, and what is said about them.

use serde_json::{Map, Value, json};

use super::quality;
use super::table::{Table, show_weight, unit_name};
use crate::profile::Rate;
use crate::query::Selection;
use crate::text::printable;
use crate::units::counted;

/// Programs get the first table, as `rows`.
pub struct Report {
    /// The JSON fields that come before the rows.
    pub header: Map<String, Value>,
    /// For people, before the tables: labels and their values.
    pub facts: Vec<(&'static str, String)>,
    pub findings: Vec<Finding>,
    pub tables: Vec<Table>,
    /// Like `facts`, after the tables.
    pub last_facts: Vec<(&'static str, String)>,
}

/// What stands out in a profile, in a sentence. Both texts are safe to print.
pub struct Finding {
    pub text: String,
    /// The command that digs deeper.
    pub next: String,
}

impl Report {
    /// A report that isn't about a recording.
    pub fn plain(view: &str, table: Table) -> Self {
        let header = [("schema", json!(1)), ("view", json!(view))]
            .map(|(name, value)| (name.to_owned(), value));
        Self {
            header: header.into_iter().collect(),
            facts: Vec::new(),
            findings: Vec::new(),
            tables: vec![table],
            last_facts: Vec::new(),
        }
    }

    pub fn of(view: &str, selection: &Selection<'_>, mut table: Table) -> Self {
        let (event, total) = (selection.chosen(), selection.total());
        let (samples, weight) = (
            counted(total.samples, "sample"),
            show_weight(total.weight, event.unit),
        );
        let name = printable(&event.name);
        table.title += &match event.rate {
            // Its samples are only the rows that it is stored in.
            Rate::Measured => format!(": {weight} of {name} time"),
            _ => format!(": {samples} of {name}, {weight} in all"),
        };
        let mut report = Self::plain(view, table);
        let part = selection.describe_part();
        report
            .facts
            .extend(part.map(|part| ("Filtered", format!("percentages are of {part}"))));
        report.set("event", json!(event.name));
        report.set("unit", json!(unit_name(event.unit)));
        report.set("samples", json!(total.samples));
        report.set("weight", json!(total.weight));
        report.set("quality", quality::to_json(selection));
        report
    }

    pub fn set(&mut self, field: &str, value: Value) {
        self.header.insert(field.to_owned(), value);
    }
}
