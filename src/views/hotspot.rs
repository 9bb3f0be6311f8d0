//! The hotspot view: self and total cost by function, source file or line.

use super::Selection;
use super::costs::{self, Costs, Row};
use super::table::{Shape, Style, Table};
use crate::profile::{FileId, FunctionId, Location, ModuleId};
use crate::text::Text;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum By {
    #[default]
    Function,
    File,
    Line,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Spot {
    function: Option<FunctionId>,
    module: Option<ModuleId>,
    file: Option<FileId>,
    line: u32,
}

/// `name.c:12`, or as much of that as is known.
pub fn short_place(file: Option<&Text>, line: u32) -> Option<Text> {
    let name = file?.base_name();
    Some(if line == 0 { name } else { [name.bytes(), format!(":{line}").as_bytes()].concat().into() })
}

pub fn hotspots(selection: &Selection<'_>, shape: &Shape) -> Table {
    let spot = |step: &Location| {
        let function = selection.function(step.function);
        let module = function.map(|function| function.module);
        let (file, line) = match shape.by {
            By::Function => function.map_or((None, 0), |function| (function.file, function.line)),
            By::File => (step.file, 0),
            By::Line => (step.file, step.line),
        };
        // A frame that marks a cut has no file, and keeps a row of its own.
        Spot { function: (shape.by != By::File || function.is_none()).then_some(step.function), module, file, line }
    };
    let mut costs = Costs::new(selection);
    selection.for_each_stack_of_every_event(|stack| {
        costs.add(stack.key.event, stack.cost, stack.path.last().map(spot), stack.path.iter().map(spot));
    });
    let rows = costs.sorted(shape.sort);
    let function = |row: &Row<Spot>| row.key.function.map(|function| selection.name(function));
    let module = |row: &Row<Spot>| row.key.module.map(|module| selection.module(module).name());
    let file = |row: &Row<Spot>| row.key.file.map(|file| &selection.profile.files[file.index()].path);
    let place = |row: &Row<Spot>| short_place(file(row), row.key.line);
    let title = match shape.by {
        By::Function => "Hotspots",
        By::File => "Hotspots by file",
        By::Line => "Hotspots by line",
    };
    costs::table(title, &rows, (selection, shape), true, |table| {
        let table = table
            .field("function", function)
            .field("module", module)
            .field("file", file)
            .field("line", |row| Some(row.key.line).filter(|&line| line != 0));
        match shape.by {
            By::Function => table
                .column("Function", Style::Name, function)
                .column("Module", Style::Aside, module)
                .column("Source", Style::Aside, place),
            By::File => table
                .column("File", Style::Name, |row| {
                    file(row).or(function(row)).cloned().unwrap_or_else(|| "[no source]".into())
                })
                .column("Module", Style::Aside, module),
            By::Line => table
                .column("Line", Style::Name, |row| place(row).unwrap_or_else(|| "[no source]".into()))
                .column("Function", Style::Name, function)
                .column("Module", Style::Aside, module),
        }
    })
}
