//! `sampler flamegraph`

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::recorder::Plan;
use super::target::Subject;
use super::{console, output, reading};
use crate::profile::Event;
use crate::query::{Apart, Selection};
use crate::text::os_text;
use crate::views::{self, Shows};

/// Draw a flame graph, as an SVG that a browser can search and zoom
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sampler flamegraph                 Draw sampler.data
  sampler flamegraph -- ./app        Record and draw in one step")]
pub struct Flags {
    /// The file to write; - is stdout
    #[arg(short, long, value_name = "FILE", default_value = "flamegraph.svg")]
    output: PathBuf,
    /// Start from each hotspot, with its callers below it
    #[arg(long)]
    reverse: bool,
    /// Draw the waits, with the stack of the thread that caused each on top; needs `record --wall`
    #[arg(long, conflicts_with_all = ["reverse", "event"])]
    blame: bool,
    #[command(flatten)]
    reading: reading::Flags,
    /// Record this command first; the recording isn't kept
    #[arg(last = true, conflicts_with = "input")]
    command: Vec<OsString>,
}

pub fn run(flags: Flags) -> Result<()> {
    let mut filters = flags.reading.filters();
    let profile = if flags.command.is_empty() {
        flags.reading.open()?
    } else {
        output::check(&flags.output)?;
        let subject = Subject {
            command: flags.command,
            ..Subject::default()
        };
        let is_measured = |event: &String| [Event::WAIT, Event::WALL].contains(&event.as_str());
        let sampled = filters.event.clone().filter(|event| !is_measured(event));
        let mut plan = Plan::new(subject, sampled.as_slice())?;
        plan.options.wall = flags.blame || sampled != filters.event || !filters.busy.is_empty();
        let outcome = plan.record()?;
        if outcome.status != 0 {
            console::warn(&format!("the command ended with status {}", outcome.status));
        }
        flags.reading.complete(
            outcome
                .profile
                .context("the recording can't be read back")?,
        )?
    };
    filters.event = filters
        .event
        .or(flags.blame.then(|| Event::WAIT.to_owned()));
    let selection = Selection::new(&profile, &filters, Apart::Nothing)?;
    output::to_path(&flags.output, |output| match flags.blame {
        true => views::blame_graph(&selection, output),
        false => views::flamegraph(&selection, flags.reverse, output),
    })?;
    let shows = Shows {
        blame: flags.blame,
        ..Shows::STACKS
    };
    console::advise(&views::advise(&selection, shows));
    console::advise(views::about_secrets(&profile, "its title", false).as_slice());
    if flags.output != Path::new("-") {
        console::say(&format!(
            "Wrote {}. Open it in a browser: click to zoom, Ctrl-F to search.",
            os_text(&flags.output)
        ));
    }
    Ok(())
}
