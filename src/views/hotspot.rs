//! The hotspot view: self and total cost by function, source file or line.

use super::costs::{self, Costs, Row};
use super::shape::{By, Shape, Sort};
use super::table::{Style, Table, short_place};
use crate::profile::{FileId, FunctionId, Location, ModuleId, ModuleKind};
use crate::query::{Selection, Stack};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Spot {
    Function(FunctionId),
    File(ModuleId, Option<FileId>),
    Line(FunctionId, Option<FileId>, u32),
}

impl Spot {
    fn function(self) -> Option<FunctionId> {
        match self {
            Self::Function(function) | Self::Line(function, ..) => Some(function),
            Self::File(..) => None,
        }
    }

    /// A function's is where it is defined.
    fn source(self, selection: &Selection<'_>) -> (Option<FileId>, u32) {
        match self {
            Self::Function(id) => selection
                .function(id)
                .map_or((None, 0), |function| (function.file, function.line)),
            Self::File(_, file) => (file, 0),
            Self::Line(_, file, line) => (file, line),
        }
    }
}

/// The one with the most self cost among those that have code to show.
pub fn hottest(selection: &Selection<'_>) -> Option<FunctionId> {
    let mut costs = Costs::new(selection);
    selection.stacks.for_each(|stack| {
        costs.add(
            stack.key.event,
            stack.cost,
            stack.path.last().map(|step| step.function),
            [],
        );
    });
    let rows = costs.sorted(Sort::Own);
    let kind = |id| Some(selection.module(selection.function(id)?.module).kind);
    let ids = || rows.iter().map(|row| row.key);
    (ids().find(|&id| kind(id) == Some(ModuleKind::File)))
        .or_else(|| ids().find(|&id| kind(id).is_some()))
}

pub fn hotspots(selection: &Selection<'_>, shape: &Shape) -> Table {
    if !shape.keys.is_empty() {
        return super::sort_keys::grouped(selection, shape);
    }
    let spot = |&Location {
                    function,
                    file,
                    line,
                }: &Location| match (shape.by, selection.function(function)) {
        (By::Line, _) => Spot::Line(function, file, line),
        (By::File, Some(function)) => Spot::File(function.module, file),
        // A frame that marks a cut has no file, and keeps a row of its own.
        (By::Function | By::Name, _) | (By::File, None) => Spot::Function(function),
    };
    let mut costs = Costs::new(selection);
    let mut add = |stack: &Stack<'_>, passes_through: &[Location]| {
        costs.add(
            stack.key.event,
            stack.cost,
            stack.path.last().map(spot),
            passes_through.iter().map(spot),
        );
    };
    if shape.self_only && !selection.filters.mine && selection.filters.hide.is_empty() {
        selection.stacks.for_each_leaf(|stack| add(stack, &[]));
    } else {
        selection
            .stacks
            .for_each_of_every_event(|stack| add(stack, stack.path));
    }
    let rows = costs.shown(shape);
    let function = |row: &Row<Spot>| row.key.function().map(|function| selection.name(function));
    let module = |row: &Row<Spot>| match row.key {
        Spot::File(module, _) => Some(selection.module(module).name()),
        Spot::Function(function) | Spot::Line(function, ..) => selection.module_name(function),
    };
    let file = |row: &Row<Spot>| {
        row.key
            .source(selection)
            .0
            .map(|file| &selection.profile.files[file.index()].path)
    };
    let line = |row: &Row<Spot>| row.key.source(selection).1;
    let place = |row: &Row<Spot>| short_place(file(row), line(row));
    let title = match shape.by {
        By::Function | By::Name => "Hotspots",
        By::File => "Hotspots by file",
        By::Line => "Hotspots by line",
    };
    costs::table(
        title,
        &rows,
        (selection, shape),
        !shape.self_only,
        |table| {
            let table = table
                .function_field("function", selection, |row| row.key.function())
                .field("module", module)
                .field("file", file)
                .field("line", |row| Some(line(row)).filter(|&line| line != 0));
            match shape.by {
                By::Function | By::Name => table
                    .column("Function", Style::Name, function)
                    .column("Module", Style::Aside, module)
                    .column("Source", Style::Aside, place),
                By::File => table
                    .column("File", Style::Name, |row| {
                        file(row)
                            .or(function(row))
                            .cloned()
                            .unwrap_or_else(|| "[no source]".into())
                    })
                    .column("Module", Style::Aside, module),
                By::Line => table
                    .column("Line", Style::Name, |row| {
                        place(row).unwrap_or_else(|| "[no source]".into())
                    })
                    .column("Function", Style::Name, function)
                    .column("Module", Style::Aside, module),
            }
        },
    )
}
