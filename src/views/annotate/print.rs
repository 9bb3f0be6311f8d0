//! Writes an annotation for people, or as JSON.

use std::io::{self, Write};

use serde_json::{Value, json};

use super::Annotation;
use crate::query::{Cost, Selection};
use crate::shorten::wrap;
use crate::text::printable;
use crate::units::{counted, percent};
use crate::views::render::{self, Screen, bar};
use crate::views::report::Report;
use crate::views::table::short_place;
use crate::views::table::{Table, show_weight};

/// Percentages are of the function's own cost, except that those which include callees are of its
/// total.
pub fn write_json(
    annotation: &Annotation,
    selection: &Selection<'_>,
    output: &mut dyn Write,
) -> io::Result<()> {
    let Annotation {
        function,
        own,
        total,
        ..
    } = *annotation;
    let with_cost = |mut object: Value, prefix: &str, cost: Cost, whole: Cost| {
        object[format!("{prefix}samples")] = json!(cost.samples);
        object[format!("{prefix}weight")] = json!(cost.weight);
        object[format!("{prefix}percent")] = json!(percent(cost.weight, whole.weight));
        object
    };
    let lines = annotation.lines.iter().map(|line| {
        let (file, text) = (
            selection.profile.files[line.file.index()].path.decoded(),
            line.text.as_ref().map(|text| text.decoded()),
        );
        let object = json!({
            "file": file,
            "line": Some(line.number).filter(|&number| number != 0),
            "text": text,
        });
        with_cost(
            with_cost(object, "", line.own, own),
            "total_",
            line.total,
            total,
        )
    });
    let blocks = annotation.blocks.iter().map(|block| {
        let instructions = block.instructions.iter().map(|instruction| {
            let (file, line) = instruction
                .source
                .as_ref()
                .map(|(file, line)| (file.decoded(), line))
                .unzip();
            let object = json!({
                "address": format!("{:#x}", instruction.address.0),
                "text": instruction.text,
                "file": file,
                "line": line,
            });
            with_cost(object, "", instruction.cost, own)
        });
        let mut object = with_cost(
            json!({ "address": format!("{:#x}", block.address.0), "loop_depth": block.loop_depth }),
            "",
            block.cost,
            own,
        );
        object["instructions"] = instructions.collect();
        object
    });
    let mut object = Value::Object(Report::of("annotate", selection, Table::default()).header);
    object["function"] = json!(selection.bare_name(function).decoded());
    object["detail"] = json!(selection.detail(function).as_ref().map(|it| it.decoded()));
    object["module"] = json!(
        selection
            .module_name(function)
            .as_ref()
            .map(|name| name.decoded())
    );
    object = with_cost(
        with_cost(object, "", own, selection.total()),
        "total_",
        total,
        selection.total(),
    );
    object["lines"] = lines.collect();
    object["blocks"] = blocks.collect();
    render::write_json(&object, output)?;
    writeln!(output)
}

fn share(cost: Cost, whole: Cost) -> String {
    if cost.samples == 0 {
        " ".repeat(6)
    } else {
        format!("{:5.1}%", percent(cost.weight, whole.weight))
    }
}

pub fn write_text(
    annotation: &Annotation,
    selection: &Selection<'_>,
    screen: Screen,
    output: &mut dyn Write,
) -> io::Result<()> {
    let Annotation {
        function,
        own,
        total,
        ..
    } = *annotation;
    let (event, whole) = (selection.chosen(), selection.total().weight);
    let title = format!(
        "{} in {}",
        selection.name(function),
        selection.module_name(function).unwrap_or_default()
    );
    writeln!(
        output,
        "{}",
        screen.paint(Screen::BOLD, &screen.fit(&title))
    )?;
    let (samples, weight) = (
        counted(own.samples, "sample"),
        show_weight(own.weight, event.unit),
    );
    let (own_share, total_share) = (percent(own.weight, whole), percent(total.weight, whole));
    let costs = format!(
        "{samples} of {}, {weight}: {own_share:.1}% of {}, {total_share:.1}% with callees",
        printable(&event.name),
        selection
            .describe_part()
            .unwrap_or_else(|| "the profile".to_owned())
    );
    for line in wrap(&costs, screen.width.unwrap_or(usize::MAX)) {
        writeln!(output, "{line}")?;
    }
    let mut row = |heat: Option<Cost>, text: String| {
        let gauge = heat.map_or(String::new(), |cost| {
            format!(
                "{} {:10} ",
                share(cost, own),
                bar(percent(cost.weight, own.weight))
            )
        });
        let rest = Screen {
            width: screen
                .width
                .map(|width| width.saturating_sub(gauge.chars().count())),
            ..screen
        }
        .fit(&text);
        let style = if heat.is_some() {
            anstyle::Style::new()
        } else {
            Screen::DIM
        };
        writeln!(
            output,
            "{}{}",
            screen.paint(Screen::HEAT, &gauge),
            screen.paint(style, rest.trim_end())
        )
    };
    for file in annotation.lines.chunk_by(|a, b| a.file == b.file) {
        row(None, String::new())?;
        row(
            None,
            format!(
                "  Self             Total   Line  {}",
                selection.profile.files[file[0].file.index()].path
            ),
        )?;
        for (index, line) in file.iter().enumerate() {
            if index > 0 && file[index - 1].number + 1 != line.number && line.text.is_some() {
                row(None, format!("{:>31}", "⋮"))?;
            }
            let text = match &line.text {
                Some(text) => printable(&text.decoded().replace('\t', "    ")).into_owned(),
                None if line.number == 0 => "(code that the compiler gave no line)".to_owned(),
                None => String::new(),
            };
            let number = if line.number == 0 {
                String::new()
            } else {
                line.number.to_string()
            };
            row(
                Some(line.own),
                format!("{} {number:>6}  {text}", share(line.total, total)),
            )?;
        }
    }
    for block in &annotation.blocks {
        let (depth, address) = (block.loop_depth as usize, block.address.0);
        let role = if block.starts_loop { "  loop" } else { "" };
        let cost = if block.cost.samples == 0 {
            String::new()
        } else {
            format!("  {}", share(block.cost, own).trim_start())
        };
        let rails = "│".repeat(depth.saturating_sub(block.starts_loop.into()))
            + if block.starts_loop { "╭" } else { "" };
        row(
            None,
            if depth == 0 || block.starts_loop {
                String::new()
            } else {
                format!("{:18}{rails}", "")
            },
        )?;
        row(
            None,
            format!(
                "{:18}{rails}{}block {address:#x}{cost}{role}",
                "",
                if depth > 0 { " " } else { "" }
            ),
        )?;
        let mut last_source = None;
        for instruction in &block.instructions {
            let is_new = std::mem::replace(&mut last_source, instruction.source.as_ref())
                != instruction.source.as_ref();
            let source = instruction
                .source
                .as_ref()
                .filter(|_| is_new)
                .and_then(|(file, line)| short_place(Some(file), *line));
            let source = source.map_or(String::new(), |source| format!("  ; {source}"));
            row(
                Some(instruction.cost),
                format!(
                    "{}  {:x}  {:36}{source}",
                    "│".repeat(depth),
                    instruction.address.0,
                    instruction.text
                ),
            )?;
        }
    }
    Ok(())
}
