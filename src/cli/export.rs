//! `sampler export`

use std::path::PathBuf;

use anyhow::Result;

use super::{console, reading, sink};
use crate::views::{self, Apart, Selection};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    /// One line for each stack, for flame graph tools
    #[value(alias = "collapsed")]
    Folded,
}

/// Write the profile in another tool's format
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sampler export --format folded -o stacks.txt")]
pub struct Flags {
    /// The format to write
    #[arg(long, value_enum, ignore_case = true)]
    format: Format,
    /// Give each stack's number of samples instead of its weight
    #[arg(long)]
    samples: bool,
    /// The file to write; - is stdout
    #[arg(short, long, value_name = "FILE", default_value = "-")]
    output: PathBuf,
    #[command(flatten)]
    reading: reading::Flags,
}

pub fn run(flags: Flags) -> Result<()> {
    let profile = flags.reading.open()?;
    let selection = Selection::new(&profile, &flags.reading.filters(), Apart::Nothing)?;
    sink::to_path(&flags.output, |output| match flags.format {
        Format::Folded => views::folded(&selection, flags.samples, output),
    })?;
    console::advise(&views::advise(&selection, false));
    Ok(())
}
