//! `sampler import`

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::input::{self, Input};
use super::reading::{self, DEFAULT_RECORDING};
use super::{WrongCall, closing};
use crate::store::Destination;
use crate::text::os_text;

/// Turn a perf.data file into a small recording, with stacks unwound and names resolved
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sampler import perf.data
  perf record -g -o - ./app | sampler import -")]
pub struct Flags {
    /// perf's recording; - is stdin
    #[arg(value_name = "PERF_DATA", default_value = "perf.data")]
    input: PathBuf,
    /// The file to write; - is stdout
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_RECORDING)]
    output: PathBuf,
    /// Also look for binaries and debug files here
    #[arg(long, value_name = "DIR")]
    symbols: Vec<PathBuf>,
    /// No closing summary
    #[arg(short, long)]
    quiet: bool,
}

pub fn run(flags: Flags) -> Result<()> {
    let is_piped = flags.output == Path::new("-");
    if is_piped && std::io::IsTerminal::is_terminal(&std::io::stdout()) {
        return Err(WrongCall(
            "a recording isn't text\nhint: give -o a file, or redirect stdout".to_owned(),
        )
        .into());
    }
    let Input::Perf(import) = input::open(&flags.input, reading::search(&flags.symbols)?)? else {
        bail!(
            "{} is not a perf.data file\nhint: name one that `perf record` wrote; sampler's own \
             need no import",
            os_text(&flags.input)
        );
    };
    let mut destination = if is_piped {
        Destination::scratch()
    } else {
        Destination::claim(&flags.output)
    }?;
    input::convert(&flags.input, *import, destination.file())?;
    destination.commit()?;
    let (name, search) = (os_text(&flags.output), reading::search(&flags.symbols)?);
    if let Some((profile, size)) = closing::complete(destination.file(), &name, search)? {
        match flags.quiet || is_piped {
            true => closing::warn(&profile)?,
            false => {
                let written = closing::Written {
                    verb: "Imported",
                    path: Some(&flags.output),
                    size,
                    fallback: None,
                };
                closing::summarize(&profile, &written)?
            }
        }
    }
    if is_piped {
        std::io::Seek::rewind(&mut destination.file())?;
        super::output::to_stdout(|output| {
            std::io::copy(&mut destination.file(), output).map(drop)
        })?;
    }
    Ok(())
}
