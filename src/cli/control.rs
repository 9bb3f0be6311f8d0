//! `sampler control`

use std::path::PathBuf;

use anyhow::Result;

use super::choose::choose;
use super::output;
use super::reading::DEFAULT_RECORDING;
use crate::sampler::{self, Request};

/// Pause, resume or stop a running recorder
#[derive(clap::Args)]
#[command(
    after_help = "Example:\n  sampler record --paused -- ./server &\n  sampler control resume; \
                  ./load-test; sampler control stop"
)]
pub struct Flags {
    /// What to ask of it
    #[arg(value_parser = choose::<Request>(), ignore_case = true)]
    action: Request,
    /// The file that the recorder is writing
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_RECORDING)]
    input: PathBuf,
}

pub fn run(flags: Flags) -> Result<()> {
    let answer = sampler::send(&flags.input, flags.action)?;
    output::to_stdout(|output| writeln!(output, "{answer}"))
}
