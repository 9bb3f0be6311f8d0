//! `sampler export`

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{console, output, reading};
use crate::query::{Apart, Selection};
use crate::text::os_text;
use crate::views::{self, Shows, export};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    /// One line for each stack, for flame graph tools
    #[value(alias = "collapsed")]
    Folded,
    /// For `go tool pprof`, Pyroscope, Parca and profile-guided builds; it has every event
    Pprof,
    /// For the Firefox Profiler
    Firefox,
    /// For speedscope
    Speedscope,
}

/// Write the profile in another tool's format
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sampler export --format folded > stacks.txt
  sampler export --format pprof -o profile.pb.gz
  sampler export --format firefox -o profile.json.gz")]
pub struct Flags {
    /// The format to write
    #[arg(long, value_enum, ignore_case = true)]
    format: Format,
    /// Give each stack's number of samples instead of its weight
    #[arg(long)]
    samples: bool,
    /// The file to write, gzipped if it ends in .gz [default: stdout; in a terminal, profile.*
    /// unless folded]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    reading: reading::Flags,
}

pub fn run(flags: Flags) -> Result<()> {
    let default = match flags.format {
        Format::Pprof if io::stdout().is_terminal() => "profile.pb.gz",
        Format::Firefox if io::stdout().is_terminal() => "profile.json.gz",
        Format::Speedscope if io::stdout().is_terminal() => "profile.speedscope.json",
        _ => "-",
    };
    let (path, profile) = (
        flags.output.as_deref().unwrap_or(Path::new(default)),
        flags.reading.open()?,
    );
    let apart = if flags.format == Format::Pprof {
        Apart::Threads
    } else {
        Apart::Nothing
    };
    let selection = Selection::new(&profile, &flags.reading.filters(), apart)?;
    let write = |output: &mut dyn Write| match flags.format {
        Format::Folded => export::folded(&selection, flags.samples, output),
        Format::Pprof => export::pprof(&selection, flags.samples, output),
        Format::Firefox => export::firefox(&selection, flags.samples, output),
        Format::Speedscope => export::speedscope(&selection, flags.samples, output),
    };
    output::to_path(path, |output| {
        if flags.format != Format::Pprof
            && path.extension().is_none_or(|extension| extension != "gz")
        {
            return write(output);
        }
        let mut packer = io::BufWriter::new(flate2::write::GzEncoder::new(
            output,
            flate2::Compression::default(),
        ));
        write(&mut packer)?;
        packer.into_inner()?.finish().map(drop)
    })?;
    console::advise(&views::advise(&selection, Shows::STACKS));
    let is_firefox = flags.format == Format::Firefox;
    let secrets = views::about_secrets(&profile, "the export", is_firefox);
    let has_commands = is_firefox && profile.lives.iter().any(|life| life.words().count() > 1);
    match secrets.filter(|_| flags.format != Format::Folded) {
        Some(warning) => console::advise(&[warning]),
        None if has_commands => console::note(
            "the export holds command lines, which can have secrets; --no-command-lines leaves them out",
        ),
        None => {}
    }
    if flags.output.is_none() && default != "-" {
        console::say(&format!("Wrote {}.", os_text(path)));
    }
    Ok(())
}
