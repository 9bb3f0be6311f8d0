//! `sampler script`

use anyhow::Result;

use super::{console, output, reading};
use crate::query::{Apart, Selection};
use crate::views::{self, Shows, export};

/// Print each sample with its stack, as `perf script` does, for the tools that read that
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sampler script | stackcollapse-perf.pl | flamegraph.pl > graph.svg
  sampler script --event wall --thread worker")]
pub struct Flags {
    #[command(flatten)]
    reading: reading::Flags,
    /// What the Firefox Profiler's guide asks of perf. The pid is always there.
    #[arg(short = 'F', long = "fields", hide = true, value_parser = parse_fields)]
    _fields: Option<()>,
}

fn parse_fields(text: &str) -> Result<(), &'static str> {
    const PRINTED: &str = "comm pid tid cpu time period event ip sym dso";
    let is_printed = |field: &str| {
        PRINTED
            .split(' ')
            .any(|it| Some(it) == field.strip_prefix('+'))
    };
    (text.split(',').all(is_printed).then_some(()))
        .ok_or("the fields are always comm, pid, tid, cpu, time, period, event, ip, sym and dso; leave it out")
}

pub fn run(flags: Flags) -> Result<()> {
    let profile = flags.reading.open()?;
    let selection = Selection::new(&profile, &flags.reading.filters(), Apart::Nothing)?;
    output::to_stdout(|output| export::script(&selection, output))?;
    console::advise(&views::advise(&selection, Shows::STACKS));
    Ok(())
}
