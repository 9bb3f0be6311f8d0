//! Writes a report as aligned text, JSON or CSV.

mod data;
mod shorten;
mod text;

use std::io::{self, Write};

pub use data::write_json;
pub use shorten::shorten;
pub use text::{Screen, bar, write_table};

use super::Report;
pub use super::table::{Builder, Style};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    #[value(alias = "text")]
    Table,
    Json,
    Csv,
}

pub fn write(report: &Report, format: Format, screen: Screen, output: &mut dyn Write) -> io::Result<()> {
    match format {
        Format::Table => text::write(report, screen, output),
        Format::Json => data::json(report, output),
        Format::Csv => data::csv(&report.tables[0], output),
    }
}
