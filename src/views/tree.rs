//! The tree view: the call tree as rows, top-down or bottom-up.

use super::call_tree::{CallTree, Layout};
use super::costs::{cost_fields, gauge};
use super::shape::Shape;
use super::table::{Builder, Cell, Style, Table};
use crate::profile::FunctionId;
use crate::query::{Cost, Selection};
use crate::units::{counted, percent};

struct Row {
    function: FunctionId,
    depth: usize,
    own: Cost,
    total: Cost,
    /// The lines that lead to it.
    guide: String,
}

pub fn tree(selection: &Selection<'_>, shape: &Shape) -> Table {
    let tree = CallTree::new(
        selection,
        Layout {
            reverse: shape.reverse,
            ..Layout::default()
        },
    );
    let whole = selection.total().weight;
    let (mut rows, mut guides) = (Vec::new(), Vec::<&str>::new());
    tree.walk(
        (whole as f64 * shape.min_percent / 100.0).ceil() as u64,
        |visit| {
            // Real stacks are too deep to indent at every call, so only a fork does.
            let (own_guide, guide_below) = match visit {
                _ if visit.depth == 0 => ("", ""),
                _ if visit.is_only => ("↳", ""),
                _ if visit.is_last => ("└ ", "  "),
                _ => ("├ ", "│ "),
            };
            guides.truncate(visit.depth);
            let guide = if shape.for_people {
                guides.concat() + own_guide
            } else {
                String::new()
            };
            guides.push(guide_below);
            let own = match shape.reverse {
                false => visit.branch.ending,
                true if visit.depth == 0 => visit.branch.total,
                true => Cost::default(),
            };
            rows.push(Row {
                function: visit.branch.function,
                depth: visit.depth,
                own,
                total: visit.branch.total,
                guide,
            });
        },
    );
    let title = if shape.reverse {
        "Callers of each hotspot"
    } else {
        "Call tree"
    };
    let builder = gauge(
        Builder::new(title, &rows, shape),
        "Total",
        selection,
        |row| row.total,
    )
    .column("Self", Style::Percent, |row| {
        (row.own != Cost::default()).then(|| percent(row.own.weight, whole))
    })
    .column("Function", Style::Name, |row| {
        Cell::Indented(row.guide.clone(), selection.name(row.function).clone())
    })
    .function_field("function", selection, |row| row.function)
    .both("module", "Module", Style::Aside, |row| {
        selection.module_name(row.function)
    })
    .field("depth", |row| row.depth as u64);
    let mut table = cost_fields(builder, selection, |row| (row.own, row.total)).finish();
    if let (None, small @ 1..) = (&table.footer, tree.size() - rows.len()) {
        table.footer = Some(format!(
            "{} under {}% not shown; --min-percent 0 shows all",
            counted(small as u64, "row"),
            shape.min_percent
        ));
    }
    table
}
