//! What a view yields: tables that can be rendered for people or for programs.

use rustc_hash::FxHashSet;

use super::shape::Shape;
use crate::profile::{FunctionId, Unit};
use crate::query::Selection;
use crate::text::{Text, printable};
use crate::units::{counted, show_magnitude, show_nanoseconds};

#[derive(Clone, Debug, PartialEq)]
pub enum Cell {
    Null,
    Text(Text),
    /// A name after a prefix that is never shortened.
    Indented(String, Text),
    /// A text, and a brief form for where it doesn't fit. Both follow a prefix, as above.
    Abridged {
        prefix: String,
        whole: Text,
        brief: Text,
    },
    Integer(i128),
    Real(f64),
    Flag(bool),
    /// Keys and their values.
    Pairs(Vec<(Text, Text)>),
}

impl Cell {
    /// A text whose end says least, unlike a name's.
    pub fn prose(text: String) -> Self {
        Self::Abridged {
            prefix: String::new(),
            whole: text.as_str().into(),
            brief: text.into(),
        }
    }
}

/// As `key=value, key=value`.
pub fn join_pairs(pairs: &[(Text, Text)]) -> String {
    pairs
        .iter()
        .map(|(key, value)| format!("{key}={value}"))
        .collect::<Vec<_>>()
        .join(", ")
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
    /// A text that is a drawing. It is dropped, but never shortened.
    Chart,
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

/// A view declares its columns for people and its fields for programs. Only those that are wanted
/// get computed.
pub struct Builder<'a, R> {
    rows: &'a [R],
    for_people: bool,
    table: Table,
    /// The positions of the fields that are named after an event.
    events: Vec<usize>,
    /// Fields that follow all the others, so that those keep their positions in CSV.
    last: Vec<Column>,
}

impl<'a, R> Builder<'a, R> {
    pub fn new(title: &str, rows: &'a [R], shape: &Shape) -> Self {
        let (rows, left_out) = rows.split_at(shape.limit.unwrap_or(usize::MAX).min(rows.len()));
        let footer = (!left_out.is_empty()).then(|| {
            format!(
                "{} not shown; --limit 0 shows all",
                counted(left_out.len() as u64, "more row")
            )
        });
        Self {
            rows,
            for_people: shape.for_people,
            table: Table {
                title: title.to_owned(),
                columns: Vec::new(),
                footer,
            },
            events: Vec::new(),
            last: Vec::new(),
        }
    }

    fn add<C: Into<Cell>>(
        mut self,
        is_wanted: bool,
        name: &str,
        style: Style,
        cell: impl Fn(&'a R) -> C,
    ) -> Self {
        if is_wanted {
            self.table.columns.push(Column {
                name: name.to_owned(),
                style,
                cells: self.rows.iter().map(|row| cell(row).into()).collect(),
            });
        }
        self
    }

    pub fn column<C: Into<Cell>>(
        self,
        heading: &str,
        style: Style,
        cell: impl Fn(&'a R) -> C,
    ) -> Self {
        let is_wanted = self.for_people;
        self.add(is_wanted, heading, style, cell)
    }

    pub fn field<C: Into<Cell>>(self, name: &str, cell: impl Fn(&'a R) -> C) -> Self {
        let is_wanted = !self.for_people;
        self.add(is_wanted, name, Style::Plain, cell)
    }

    pub fn both<C: Into<Cell>>(
        self,
        name: &str,
        heading: &str,
        style: Style,
        cell: impl Fn(&'a R) -> C,
    ) -> Self {
        let name = if self.for_people { heading } else { name };
        self.add(true, name, style, cell)
    }

    pub fn last_field<C: Into<Cell>>(mut self, name: &str, cell: impl Fn(&'a R) -> C) -> Self {
        let before = self.table.columns.len();
        self = self.field(name, cell);
        self.last.extend(self.table.columns.drain(before..));
        self
    }

    /// A function's bare name, and in `detail` or `NAME_detail` what tells it from its namesakes.
    pub fn function_field<F: Into<Option<FunctionId>>>(
        self,
        name: &str,
        selection: &Selection<'_>,
        id: impl Fn(&'a R) -> F,
    ) -> Self {
        let detail = match name {
            "function" => "detail".to_owned(),
            _ => format!("{name}_detail"),
        };
        self.field(name, |row| Some(selection.bare_name(id(row).into()?)))
            .last_field(&detail, |row| selection.detail(id(row).into()?))
    }

    /// Like [`Self::both`] for a function.
    pub fn function(
        self,
        name: &str,
        heading: &str,
        selection: &Selection<'_>,
        id: impl Fn(&'a R) -> FunctionId,
    ) -> Self {
        self.column(heading, Style::Name, |row| selection.name(id(row)))
            .function_field(name, selection, id)
    }

    /// Like [`Self::both`] for an event, which the user may have given any name.
    pub fn event<C: Into<Cell>>(
        mut self,
        name: &str,
        style: Style,
        cell: impl Fn(&'a R) -> C,
    ) -> Self {
        self.events.push(self.table.columns.len());
        self.both(name, &printable(name), style, cell)
    }

    pub fn finish(mut self) -> Table {
        if !self.for_people {
            self.table.columns.append(&mut self.last);
            self.tell_fields_apart();
        }
        self.table
    }

    /// The view's own fields keep their names, and an event that has one of them becomes
    /// `event:NAME`. Any other repeat is numbered.
    fn tell_fields_apart(&mut self) {
        let columns = &mut self.table.columns;
        let own: FxHashSet<_> = (0..columns.len())
            .filter(|index| self.events.binary_search(index).is_err())
            .map(|index| columns[index].name.clone())
            .collect();
        let (mut taken, mut renamed) = (FxHashSet::default(), Vec::new());
        for (index, column) in columns.iter_mut().enumerate() {
            if own.contains(&column.name) && self.events.binary_search(&index).is_ok() {
                column.name.insert_str(0, "event:");
                renamed.push(column);
            } else if !taken.insert(column.name.clone()) {
                renamed.push(column);
            }
        }
        for column in renamed {
            let (name, mut repeats) = (column.name.clone(), 1);
            while !taken.insert(column.name.clone()) {
                repeats += 1;
                column.name = format!("{name}#{repeats}");
            }
        }
    }
}

pub fn unit_name(unit: Unit) -> &'static str {
    match unit {
        Unit::Nanoseconds => "nanoseconds",
        Unit::Count => "count",
    }
}

pub fn show_weight(weight: u64, unit: Unit) -> String {
    match unit {
        Unit::Nanoseconds => show_nanoseconds(weight),
        Unit::Count => show_magnitude(weight),
    }
}

/// `name.c:12`, or as much of that as is known.
pub fn short_place(file: Option<&Text>, line: u32) -> Option<Text> {
    let name = file?.base_name();
    Some(match line {
        0 => name,
        _ => [name.bytes(), format!(":{line}").as_bytes()]
            .concat()
            .into(),
    })
}
