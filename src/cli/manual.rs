//! `sampler completions` and `sampler man`, both made from the definitions of the flags.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::CommandFactory;

use super::{Cli, output};
use crate::text::os_text;

/// Print a script that completes commands and flags in a shell
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sampler completions bash > ~/.local/share/bash-completion/completions/sampler
  sampler completions fish > ~/.config/fish/completions/sampler.fish")]
pub struct Completions {
    /// The shell to write it for
    #[arg(value_enum, ignore_case = true)]
    shell: clap_complete::Shell,
}

/// Write a man page for each command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sampler man ~/.local/share/man/man1 && man sampler-record")]
pub struct Man {
    /// The folder to write them to
    folder: PathBuf,
}

pub fn completions(flags: Completions) -> Result<()> {
    // The generator panics if it can't write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut Cli::command(), "sampler", &mut script);
    output::to_stdout(|output| output.write_all(&script))
}

pub fn man(Man { folder }: Man) -> Result<()> {
    let written = std::fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), &folder));
    written.map_err(|error| {
        anyhow!(
            "can't write to {}: {error}\nhint: name a folder of your own",
            os_text(&folder)
        )
    })
}
