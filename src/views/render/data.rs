//! JSON and CSV. Both have the same fields, and neither can steer the terminal that it is printed
//! to.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::Value;
use serde_json::ser::Formatter;

use crate::text::{is_hazardous, printable_except};
use crate::views::report::Report;
use crate::views::table::{Cell, Table};

/// JSON only demands that C0 controls be escaped. This escapes the other hazardous characters as
/// well.
struct EscapingFormatter;

impl Formatter for EscapingFormatter {
    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        output: &mut W,
        fragment: &str,
    ) -> io::Result<()> {
        for part in fragment.split_inclusive(is_hazardous) {
            match part.chars().next_back().filter(|&last| is_hazardous(last)) {
                Some(last) => write!(
                    output,
                    "{}\\u{:04x}",
                    &part[..part.len() - last.len_utf8()],
                    u32::from(last)
                )?,
                None => output.write_all(part.as_bytes())?,
            }
        }
        Ok(())
    }
}

pub fn write_json(value: &impl Serialize, output: &mut dyn Write) -> io::Result<()> {
    Ok(value.serialize(&mut serde_json::Serializer::with_formatter(
        output,
        EscapingFormatter,
    ))?)
}

/// Digits beyond these are noise, and make the output harder to read.
fn rounded(number: f64) -> f64 {
    (number * 1e6).round() / 1e6
}

impl Serialize for Cell {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Null => serializer.serialize_none(),
            Self::Text(text) | Self::Indented(_, text) | Self::Abridged { whole: text, .. } => {
                serializer.serialize_str(&text.decoded())
            }
            Self::Integer(number) => serializer.serialize_i128(*number),
            Self::Real(number) => serializer.serialize_f64(rounded(*number)),
            Self::Pairs(pairs) => serializer.collect_map(
                pairs
                    .iter()
                    .map(|(key, value)| (key.decoded(), value.decoded())),
            ),
            Self::Flag(flag) => serializer.serialize_bool(*flag),
        }
    }
}

struct Row<'a>(&'a Table, usize);

impl Serialize for Row<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(
            self.0
                .columns
                .iter()
                .map(|column| (&column.name, &column.cells[self.1])),
        )
    }
}

/// Each top-level field and each row has a line of its own.
pub fn json(report: &Report, output: &mut dyn Write) -> io::Result<()> {
    writeln!(output, "{{")?;
    for (name, value) in &report.header {
        write!(output, "  {}: ", Value::from(name.as_str()))?;
        write_json(value, output)?;
        writeln!(output, ",")?;
    }
    write!(output, "  \"rows\": [")?;
    for index in 0..report.tables[0].height() {
        write!(output, "{}\n    ", if index > 0 { "," } else { "" })?;
        write_json(&Row(&report.tables[0], index), output)?;
    }
    writeln!(output, "\n  ]\n}}")
}

pub fn json_line(report: &Report, output: &mut dyn Write) -> io::Result<()> {
    let (mut document, table) = (report.header.clone(), &report.tables[0]);
    let rows = Vec::from_iter((0..table.height()).map(|index| Row(table, index)));
    document.insert("rows".to_owned(), serde_json::to_value(rows)?);
    write_json(&document, output)?;
    writeln!(output)
}

/// A spreadsheet runs text that starts like a formula, unless a quote comes first.
fn inert(text: &str) -> String {
    let quote = if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        "'"
    } else {
        ""
    };
    format!("{quote}{}", printable_except(text, &['\t']))
}

pub fn csv(table: &Table, with_header: bool, output: &mut dyn Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(output);
    let plain_error = |error: csv::Error| match error.into_kind() {
        csv::ErrorKind::Io(error) => error,
        other => io::Error::other(format!("{other:?}")),
    };
    if with_header {
        writer
            .write_record(table.columns.iter().map(|column| inert(&column.name)))
            .map_err(plain_error)?;
    }
    for index in 0..table.height() {
        let fields = table
            .columns
            .iter()
            .map(|column| match &column.cells[index] {
                Cell::Null => String::new(),
                Cell::Text(text) | Cell::Indented(_, text) | Cell::Abridged { whole: text, .. } => {
                    inert(&text.decoded())
                }
                Cell::Integer(number) => number.to_string(),
                Cell::Real(number) => rounded(*number).to_string(),
                Cell::Pairs(pairs) => inert(&crate::views::table::join_pairs(pairs)),
                Cell::Flag(flag) => flag.to_string(),
            });
        writer.write_record(fields).map_err(plain_error)?;
    }
    writer.flush()
}
