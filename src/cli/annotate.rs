//! `sampler annotate`

use std::io;

use anyhow::Result;

use super::{console, output, reading};
use crate::pattern::Pattern;
use crate::query::{Apart, Selection};
use crate::views::annotate::{self, Request};
use crate::views::{self, Shows};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    #[value(alias = "text")]
    Table,
    Json,
}

/// Show a function's source and instructions, with the cost of each
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sampler annotate parse_line
  sampler annotate Parser::next --asm
  sampler annotate libfoo.so+0x1a20")]
pub struct Flags {
    /// The function, by its name in the hotspot view or the last parts of that [default: the top
    /// one]
    function: Option<Pattern>,
    /// perf's way to name it
    #[arg(short, long, hide = true, conflicts_with = "function")]
    symbol: Option<Pattern>,
    /// Also show the disassembly, in basic blocks
    #[arg(long)]
    asm: bool,
    /// Which of several matching functions to show, as they are listed
    #[arg(long, value_name = "N")]
    nth: Option<usize>,
    /// How to write the result
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    format: Format,
    #[command(flatten)]
    reading: reading::Flags,
}

pub fn run(flags: Flags) -> Result<()> {
    let profile = flags.reading.open()?;
    let selection = Selection::new(&profile, &flags.reading.filters(), Apart::Nothing)?;
    let wants_code = flags.asm || flags.format == Format::Json;
    let request = Request {
        function: flags.function.as_ref().or(flags.symbol.as_ref()),
        nth: flags.nth,
        sources: &flags.reading.source,
        wants_code,
    };
    let annotation = annotate::annotate(&selection, &request, &flags.reading.search()?)?;
    output::to_stdout(|output| match flags.format {
        Format::Table => annotate::write_text(
            &annotation,
            &selection,
            console::screen_of(&io::stdout()),
            output,
        ),
        Format::Json => annotate::write_json(&annotation, &selection, output),
    })?;
    console::advise(&annotation.advice);
    console::advise(&views::advise(&selection, Shows::LINES));
    Ok(())
}
