//! `sampler dump`, for those who work on sampler. What it prints can change at any time.

use std::path::PathBuf;

use anyhow::Result;

use super::reading::DEFAULT_RECORDING;
use super::{input, output};
use crate::store;
use crate::symbolize::Search;

/// List the segments, chunks and columns of a recording
#[derive(clap::Parser)]
#[command(bin_name = "sampler dump")]
pub struct Flags {
    #[arg(default_value = DEFAULT_RECORDING)]
    file: PathBuf,
    /// Also print every row
    #[arg(long)]
    rows: bool,
}

pub fn run(flags: Flags) -> Result<()> {
    let file = input::open_stored(&flags.file, Search::default())?;
    output::to_stdout(|output| store::dump(&file, flags.rows, output))
}
