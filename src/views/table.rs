//! What a view yields: tables that can be rendered for people or for programs.

use serde_json::{Map, Value, json};

use super::selection::show_weight;
use super::{By, Selection};
use crate::pattern::Pattern;
use crate::profile::Unit;
use crate::text::{Text, printable};
use crate::units::counted;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Sort {
    /// By the cost of the row itself
    #[default]
    #[value(name = "self")]
    Own,
    /// By its cost with everything it calls
    Total,
    /// By the number of calls, in the calls view
    Calls,
}

/// How a view should arrange its rows.
#[derive(Clone, Default)]
pub struct Shape {
    /// Whether the result is for reading, and not for JSON or CSV.
    pub for_people: bool,
    pub sort: Sort,
    pub limit: Option<usize>,
    pub by: By,
    /// Leave total costs out of the hotspots, which spares walking every stack.
    pub self_only: bool,
    pub reverse: bool,
    /// The calls view lists these functions instead.
    pub uncalled: bool,
    pub skipped: bool,
    /// The points view sums the passes through each point.
    pub sum: bool,
    /// The subject of the callers view.
    pub function: Vec<Pattern>,
    /// Smaller branches of a tree are left out.
    pub min_percent: f64,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    Null,
    Text(Text),
    /// A name after a prefix that is never shortened.
    Indented(String, Text),
    Integer(i128),
    Real(f64),
    Flag(bool),
    /// Keys and their values.
    Pairs(Vec<(Text, Text)>),
}

/// As `key=value, key=value`.
pub fn join_pairs(pairs: &[(Text, Text)]) -> String {
    pairs.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
}

macro_rules! cells {
    ($($type:ty => $make:expr),* $(,)?) => {$(
        impl From<$type> for Cell {
            fn from(value: $type) -> Self {
                $make(value)
            }
        }
    )*};
}

cells! {
    Text => Cell::Text,
    &Text => |text: &Text| Cell::Text(text.clone()),
    &str => |text: &str| Cell::Text(text.into()),
    String => |text: String| Cell::Text(text.into()),
    u64 => |number: u64| Cell::Integer(number.into()),
    u32 => |number: u32| Cell::Integer(number.into()),
    i32 => |number: i32| Cell::Integer(number.into()),
    f64 => Cell::Real,
    bool => Cell::Flag,
}

impl<T: Into<Cell>> From<Option<T>> for Cell {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// How people see a column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Style {
    /// The row's subject: the last to be shortened.
    Name,
    /// Shown dimmed, and the first to be shortened or dropped.
    Aside,
    /// Never shortened.
    Plain,
    /// A number that names something, like a pid.
    Id,
    /// A count that is never rounded.
    Exact,
    Weight(Unit),
    Percent,
    Ratio,
    /// A percentage drawn to scale.
    Bar,
}

pub struct Column {
    /// A heading for people, or a field's name for programs.
    pub name: String,
    pub style: Style,
    pub cells: Vec<Cell>,
}

#[derive(Default)]
pub struct Table {
    pub title: String,
    pub columns: Vec<Column>,
    /// Says what was left out.
    pub footer: Option<String>,
}

impl Table {
    pub fn height(&self) -> usize {
        self.columns.first().map_or(0, |column| column.cells.len())
    }
}

/// A view declares its columns for people and its fields for programs. Only those that are wanted get computed.
pub struct Builder<'a, R> {
    rows: &'a [R],
    for_people: bool,
    table: Table,
}

impl<'a, R> Builder<'a, R> {
    pub fn new(title: &str, rows: &'a [R], shape: &Shape) -> Self {
        let (rows, left_out) = rows.split_at(shape.limit.unwrap_or(usize::MAX).min(rows.len()));
        let footer = (!left_out.is_empty())
            .then(|| format!("{} not shown; --limit 0 shows all", counted(left_out.len() as u64, "more row")));
        Self {
            rows,
            for_people: shape.for_people,
            table: Table { title: title.to_owned(), columns: Vec::new(), footer },
        }
    }

    fn add<C: Into<Cell>>(mut self, is_wanted: bool, name: &str, style: Style, cell: impl Fn(&'a R) -> C) -> Self {
        if is_wanted {
            self.table.columns.push(Column {
                name: name.to_owned(),
                style,
                cells: self.rows.iter().map(|row| cell(row).into()).collect(),
            });
        }
        self
    }

    pub fn column<C: Into<Cell>>(self, heading: &str, style: Style, cell: impl Fn(&'a R) -> C) -> Self {
        let is_wanted = self.for_people;
        self.add(is_wanted, heading, style, cell)
    }

    pub fn field<C: Into<Cell>>(self, name: &str, cell: impl Fn(&'a R) -> C) -> Self {
        let is_wanted = !self.for_people;
        self.add(is_wanted, name, Style::Plain, cell)
    }

    pub fn both<C: Into<Cell>>(self, name: &str, heading: &str, style: Style, cell: impl Fn(&'a R) -> C) -> Self {
        let name = if self.for_people { heading } else { name };
        self.add(true, name, style, cell)
    }

    pub fn finish(self) -> Table {
        self.table
    }
}

/// A command's whole answer. Programs get the first table, as `rows`.
pub struct Report {
    /// The JSON fields that come before the rows.
    pub header: Map<String, Value>,
    /// For people, before the tables: labels and their values.
    pub facts: Vec<(&'static str, String)>,
    pub tables: Vec<Table>,
}

impl Report {
    /// A report that isn't about a recording.
    pub fn plain(view: &str, table: Table) -> Self {
        let header = [("schema", json!(1)), ("view", json!(view))].map(|(name, value)| (name.to_owned(), value));
        Self { header: header.into_iter().collect(), facts: Vec::new(), tables: vec![table] }
    }

    pub fn of(view: &str, selection: &Selection<'_>, mut table: Table) -> Self {
        let (event, total) = (selection.chosen(), selection.total());
        let (samples, weight) = (counted(total.samples, "sample"), show_weight(total.weight, event.unit));
        table.title += &format!(": {samples} of {}, {weight} in all", printable(&event.name));
        let mut report = Self::plain(view, table);
        report.set("event", json!(event.name));
        report.set("unit", json!(unit_name(event.unit)));
        report.set("samples", json!(total.samples));
        report.set("weight", json!(total.weight));
        report.set("quality", selection.quality.to_json(selection.profile));
        report
    }

    pub fn set(&mut self, field: &str, value: Value) {
        self.header.insert(field.to_owned(), value);
    }
}

pub fn unit_name(unit: Unit) -> &'static str {
    match unit {
        Unit::Nanoseconds => "nanoseconds",
        Unit::Count => "count",
    }
}
