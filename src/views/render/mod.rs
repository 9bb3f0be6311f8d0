//! Writes a report as aligned text, JSON or CSV.

mod data;
mod text;

use std::io::{self, Write};

pub use data::write_json;
pub use text::{Screen, bar, write_findings, write_table};

use super::report::Report;
pub use super::table::{Builder, Style};
use crate::choice::{Choice, Choices};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Table,
    Json,
    Csv,
}

impl Choices for Format {
    fn choices() -> Vec<Choice<Self>> {
        vec![
            Choice {
                aliases: &["text"],
                ..Choice::new(Self::Table, "table", "")
            },
            Choice::new(Self::Json, "json", ""),
            Choice::new(Self::Csv, "csv", ""),
        ]
    }
}

pub fn write(
    report: &Report,
    format: Format,
    screen: Screen,
    output: &mut dyn Write,
) -> io::Result<()> {
    match format {
        Format::Table => text::write(report, screen, output),
        Format::Json => data::json(report, output),
        Format::Csv => data::csv(&report.tables[0], true, output),
    }
}

/// For one of several reports that follow each other in time, after `earlier` others. In JSON each
/// is a line, and CSV has one header for all.
pub fn write_in_series(
    report: &Report,
    earlier: usize,
    format: Format,
    screen: Screen,
    output: &mut dyn Write,
) -> io::Result<()> {
    match format {
        Format::Table => {
            write!(output, "{}", if earlier > 0 { "\n" } else { "" })?;
            text::write(report, screen, output)
        }
        Format::Json => data::json_line(report, output),
        Format::Csv => data::csv(&report.tables[0], earlier == 0, output),
    }
}
