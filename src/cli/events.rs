//! `sampler events`

use std::io;

use anyhow::Result;

use super::choose::choose;
use super::{console, output};
use crate::sampler::{Catalog, Support};
use crate::views::render::{self, Builder, Format, Style};
use crate::views::{Report, Shape};

/// List the events, and whether this machine can sample each
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sampler events | grep cache")]
pub struct Flags {
    /// How to write the result
    #[arg(long, value_parser = choose::<Format>(), ignore_case = true, default_value = "table")]
    format: Format,
}

pub fn run(flags: Flags) -> Result<()> {
    let (catalog, support) = (Catalog::of_this_machine(), Support::find());
    let is_supported = |name: &String| {
        catalog
            .parse(std::slice::from_ref(name))
            .is_ok_and(|events| support.has(&events[0]))
    };
    let mut rows: Vec<_> = catalog
        .listing()
        .into_iter()
        .map(|(name, kind)| (is_supported(&name), name, kind))
        .collect();
    rows.sort_by_key(|(is_supported, ..)| !is_supported);
    let table = Builder::new(
        "Events",
        &rows,
        &Shape {
            for_people: flags.format == Format::Table,
            ..Shape::default()
        },
    )
    .both("event", "Event", Style::Name, |(_, name, _)| name.as_str())
    .both(
        "supported",
        "Supported",
        Style::Plain,
        |(is_supported, ..)| *is_supported,
    )
    .both("kind", "Kind", Style::Aside, |(.., kind)| *kind)
    .finish();
    output::to_stdout(|output| {
        render::write(
            &Report::plain("events", table),
            flags.format,
            console::screen_of(&io::stdout()),
            output,
        )
    })?;
    if !rows.iter().any(|(is_supported, ..)| *is_supported) {
        console::warn("nothing can be sampled here; `sampler doctor` says why");
    }
    Ok(())
}
