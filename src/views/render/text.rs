//! Tables for people: aligned, with bars and units, and fitted to the terminal.

use std::io::{self, Write};

use anstyle::AnsiColor;
use unicode_width::UnicodeWidthStr;

use crate::shorten::{cut, shorten, wrap};
use crate::views::report::{Finding, Report};
use crate::views::table::{Cell, Column, Style, Table, show_weight};

const BAR_WIDTH: usize = 10;

/// Without a terminal nothing is shortened, but one long name shouldn't push every other row's end
/// away.
const WIDEST_PADDING: usize = 60;

/// About what the other columns of a table of processes take.
const BESIDE_A_COMMAND: usize = 60;

/// Figures are dropped before the names of a table get less than this together.
const ROOM_FOR_NAMES: usize = 36;

#[derive(Clone, Copy, Debug, Default)]
pub struct Screen {
    /// `None` when the output isn't a terminal.
    pub width: Option<usize>,
    pub has_color: bool,
}

impl Screen {
    pub const BOLD: anstyle::Style = anstyle::Style::new().bold();
    pub const DIM: anstyle::Style = anstyle::Style::new().dimmed();
    pub const HEAT: anstyle::Style = AnsiColor::Yellow.on_default();

    pub fn paint(&self, style: anstyle::Style, text: &str) -> String {
        if self.has_color && !text.is_empty() {
            format!("{style}{text}{style:#}")
        } else {
            text.to_owned()
        }
    }

    /// Cuts a line that would wrap.
    pub fn fit(&self, text: &str) -> String {
        self.width
            .map_or_else(|| text.to_owned(), |width| cut(text, width))
    }
}

pub fn bar(percent: f64) -> String {
    let eighths = (percent.clamp(0.0, 100.0) / 100.0 * (8 * BAR_WIDTH) as f64).round() as usize;
    "█".repeat(eighths / 8) + ["", "▏", "▎", "▍", "▌", "▋", "▊", "▉"][eighths % 8]
}

/// A column's cells as text, each after a prefix that is kept whole.
struct ColumnText<'a> {
    heading: &'a str,
    style: Style,
    cells: Vec<(&'a str, String)>,
    /// Whether the end of a text says least, as in a command line.
    is_prose: bool,
    width: usize,
}

impl<'a> ColumnText<'a> {
    fn new(column: &'a Column, screen: Screen) -> Self {
        let text = |cell: &'a Cell| match (cell, column.style) {
            // Rows that stand for no task have a pid below 0.
            (Cell::Null, _) | (Cell::Integer(..0), Style::Id) => ("", String::new()),
            (Cell::Text(text), _) => ("", text.to_string()),
            (Cell::Indented(guide, text), _) => (guide.as_str(), text.to_string()),
            (
                Cell::Abridged {
                    prefix,
                    whole,
                    brief,
                },
                _,
            ) => {
                let whole = whole.to_string();
                let is_long =
                    |width: usize| prefix.width() + whole.width() + BESIDE_A_COMMAND > width;
                (
                    prefix.as_str(),
                    if screen.width.is_some_and(is_long) {
                        brief.to_string()
                    } else {
                        whole
                    },
                )
            }
            (&Cell::Integer(number), Style::Weight(unit)) => ("", show_weight(number as u64, unit)),
            (&Cell::Integer(number), Style::Exact) => ("", crate::units::show_count(number as u64)),
            (Cell::Integer(number), _) => ("", number.to_string()),
            (&Cell::Real(number), Style::Bar) => ("", bar(number)),
            (Cell::Real(number), Style::Percent) => ("", format!("{number:.1}%")),
            (Cell::Real(number), _) => ("", format!("{number:.2}")),
            (Cell::Pairs(pairs), _) => ("", crate::views::table::join_pairs(pairs)),
            (&Cell::Flag(flag), _) => ("", if flag { "yes" } else { "no" }.to_owned()),
        };
        let cells: Vec<_> = column.cells.iter().map(text).collect();
        let width = cells
            .iter()
            .map(|(prefix, text)| prefix.width() + text.width())
            .max()
            .unwrap_or(0);
        // A column with nothing in it is left out.
        Self {
            heading: &column.name,
            style: column.style,
            is_prose: column
                .cells
                .iter()
                .any(|cell| matches!(cell, Cell::Abridged { .. })),
            width: if width == 0 {
                0
            } else {
                width.max(column.name.width())
            },
            cells,
        }
    }

    fn cell(&self, prefix: &str, text: &str, screen: Screen, color: anstyle::Style) -> String {
        let (mut prefix, mut text) = (prefix.to_owned(), text.to_owned());
        if screen.width.is_some() && prefix.width() + text.width() > self.width {
            if let Some(excess @ 1..) = prefix.chars().count().checked_sub(self.width / 2) {
                prefix = ['…']
                    .into_iter()
                    .chain(prefix.chars().skip(excess + 1))
                    .collect();
            }
            let room = self.width.saturating_sub(prefix.width());
            text = if self.is_prose || (text.contains(", ") && self.style == Style::Aside) {
                cut(&text, room)
            } else {
                shorten(&text, room)
            };
        }
        let padding = " ".repeat(self.width.saturating_sub(prefix.width() + text.width()));
        let painted = screen.paint(Screen::DIM, &prefix) + &screen.paint(color, &text);
        if matches!(
            self.style,
            Style::Name | Style::Aside | Style::Plain | Style::Bar | Style::Chart
        ) {
            painted + &padding
        } else {
            padding + &painted
        }
    }
}

/// Narrows the asides, then the names; drops asides and the bar; narrows the names further; and at
/// last drops figures, whose headings it returns.
fn fit<'a>(columns: &mut Vec<ColumnText<'a>>, available: usize) -> Vec<&'a str> {
    let excess = |columns: &[ColumnText<'_>]| {
        columns
            .iter()
            .map(|column| column.width + 2)
            .sum::<usize>()
            .saturating_sub(available + 1)
    };
    let narrow = |columns: &mut [ColumnText<'_>], style, least| {
        for _ in 0..excess(columns) {
            let widest = columns
                .iter_mut()
                .filter(|column| column.style == style && column.width > least)
                .max_by_key(|column| column.width);
            let Some(widest) = widest else { break };
            widest.width -= 1;
        }
    };
    let natural: Vec<_> = columns
        .iter()
        .map(|column| (column.heading, column.width))
        .collect();
    loop {
        narrow(columns, Style::Aside, 24);
        narrow(columns, Style::Name, 48);
        narrow(columns, Style::Aside, 14);
        narrow(columns, Style::Name, 30);
        let last = |style| columns.iter().rposition(|column| column.style == style);
        let Some(dropped) = last(Style::Aside)
            .or(last(Style::Bar))
            .or(last(Style::Chart))
            .filter(|_| excess(columns) > 0)
        else {
            break;
        };
        columns.remove(dropped);
        for column in columns.iter_mut() {
            column.width = natural
                .iter()
                .find(|(heading, _)| *heading == column.heading)
                .map_or(column.width, |(_, width)| *width);
        }
    }
    let spare = |columns: &[ColumnText<'_>]| {
        let names = columns.iter().filter(|column| column.style == Style::Name);
        names
            .map(|column| column.width)
            .sum::<usize>()
            .saturating_sub(ROOM_FOR_NAMES)
    };
    let is_figure = |column: &ColumnText<'_>| {
        matches!(
            column.style,
            Style::Weight(_) | Style::Percent | Style::Ratio | Style::Exact
        )
    };
    let mut hidden = Vec::new();
    while excess(columns) > spare(columns)
        && let Some(last @ 2..) = columns.iter().rposition(is_figure)
    {
        hidden.insert(0, columns.remove(last).heading);
    }
    narrow(columns, Style::Name, 8);
    hidden
}

/// The headings and rows, without title and footer.
pub fn write_table(table: &Table, screen: Screen, output: &mut dyn Write) -> io::Result<()> {
    let mut columns: Vec<_> = table
        .columns
        .iter()
        .map(|column| ColumnText::new(column, screen))
        .filter(|column| column.width > 0)
        .collect();
    if screen.width.is_none() {
        columns
            .iter_mut()
            .for_each(|column| column.width = column.width.min(WIDEST_PADDING));
    }
    let hidden = screen
        .width
        .map_or(Vec::new(), |width| fit(&mut columns, width));
    let mut line = |cells: Vec<String>| writeln!(output, " {}", cells.join("  ").trim_end());
    if table.height() > 0 {
        line(
            columns
                .iter()
                .map(|column| column.cell("", column.heading, screen, Screen::DIM.underline()))
                .collect(),
        )?;
    }
    (0..table.height()).try_for_each(|row| {
        let cell = |column: &ColumnText<'_>| {
            let color = match column.style {
                Style::Bar | Style::Chart => Screen::HEAT,
                Style::Aside => Screen::DIM,
                _ => anstyle::Style::new(),
            };
            column.cell(column.cells[row].0, &column.cells[row].1, screen, color)
        };
        line(columns.iter().map(cell).collect())
    })?;
    let remark = format!(" … too narrow for: {}", hidden.join(", "));
    if hidden.is_empty() {
        Ok(())
    } else {
        writeln!(
            output,
            "{}",
            screen.paint(Screen::DIM, &screen.fit(&remark))
        )
    }
}

/// The command that digs deeper has a line of its own, and is never cut.
pub fn write_findings(
    findings: &[Finding],
    screen: Screen,
    output: &mut dyn Write,
) -> io::Result<()> {
    for Finding { text, next } in findings {
        for line in wrap(text, screen.width.unwrap_or(usize::MAX)) {
            writeln!(output, "{}", screen.paint(Screen::BOLD, &line))?;
        }
        writeln!(output, "  {} {next}", screen.paint(Screen::DIM, "see:"))?;
    }
    Ok(())
}

fn write_facts(facts: &[(&str, String)], screen: Screen, output: &mut dyn Write) -> io::Result<()> {
    for &(label, ref value) in facts {
        let room = screen
            .width
            .map_or(usize::MAX, |width| width.saturating_sub(10));
        // A command line can fill a screen.
        let lines = if label == "Target" {
            vec![cut(value, room)]
        } else {
            wrap(value, room)
        };
        for (index, line) in lines.iter().enumerate() {
            let label = if index == 0 { label } else { "" };
            writeln!(
                output,
                "{} {line}",
                screen.paint(Screen::BOLD, &format!("{label:9}"))
            )?;
        }
    }
    Ok(())
}

pub fn write(report: &Report, screen: Screen, output: &mut dyn Write) -> io::Result<()> {
    write_facts(&report.facts, screen, output)?;
    if !report.findings.is_empty() {
        writeln!(output)?;
        write_findings(&report.findings, screen, output)?;
    }
    let is_alone = report.facts.is_empty() && report.tables.len() == 1;
    let tables = report
        .tables
        .iter()
        .filter(|table| table.height() > 0 || is_alone);
    for (index, table) in tables.enumerate() {
        if index > 0 || !report.facts.is_empty() {
            writeln!(output)?;
        }
        if !table.title.is_empty() {
            writeln!(
                output,
                "{}",
                screen.paint(Screen::BOLD, &screen.fit(&table.title))
            )?;
        }
        write_table(table, screen, output)?;
        if let Some(footer) = &table.footer {
            writeln!(
                output,
                "{}",
                screen.paint(Screen::DIM, &screen.fit(&format!(" … {footer}")))
            )?;
        }
    }
    if !report.last_facts.is_empty() {
        writeln!(output)?;
    }
    write_facts(&report.last_facts, screen, output)
}
