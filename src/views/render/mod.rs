//! Writes a report as aligned text, JSON or CSV.

mod data;
mod text;

use std::io::{self, Write};

pub use data::write_json;
pub use text::{Screen, bar, write_table};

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
        Format::Csv => data::csv(&report.tables[0], output),
    }
}
