//! Folded stacks: one line for each, with its frames from the root and then its weight.

use std::collections::BTreeMap;
use std::io::{self, Write};

use crate::query::Selection;
use crate::views::call_tree::{CallTree, Layout};

pub fn folded(
    selection: &Selection<'_>,
    as_samples: bool,
    output: &mut dyn Write,
) -> io::Result<()> {
    // Namesakes of different modules become one line here.
    let mut lines = BTreeMap::<String, u64>::new();
    let (mut line, mut lengths) = (String::new(), vec![0]);
    CallTree::new(
        selection,
        Layout {
            with_process: true,
            ..Layout::default()
        },
    )
    .walk(0, |visit| {
        lengths.truncate(visit.depth + 1);
        line.truncate(lengths[visit.depth]);
        let name = selection
            .name(visit.branch.function)
            .to_string()
            .replace(';', ":");
        line.extend([
            if visit.depth > 0 { ";" } else { "" },
            if name.trim().is_empty() {
                "[unnamed]"
            } else {
                &name
            },
        ]);
        lengths.push(line.len());
        let cost = visit.branch.ending;
        if cost.samples > 0 || (cost.weight > 0 && !as_samples) {
            let sum = lines.entry(line.clone()).or_default();
            *sum = sum.saturating_add(if as_samples {
                cost.samples
            } else {
                cost.weight
            });
        }
    });
    lines
        .iter()
        .try_for_each(|(stack, value)| writeln!(output, "{stack} {value}"))
}
