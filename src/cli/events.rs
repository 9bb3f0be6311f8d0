//! `sampler events`

use std::io;

use anyhow::{Result, bail};

use super::choose::choose;
use super::{console, output};
use crate::sampler::{Catalog, Support};
use crate::views::render::{self, Builder, Format, Style};
use crate::views::{Report, Shape};

/// List the events, and whether this machine can sample each
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sampler events cache\n  sampler events sched:")]
pub struct Flags {
    /// Only those whose name or kind has this in it, tracepoints included
    word: Option<String>,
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
    let word = match flags.word.as_deref().map(str::to_lowercase) {
        Some(word) if word == "hw" => Some("hardware".to_owned()),
        Some(word) if word == "sw" => Some("software".to_owned()),
        word => word.map(|word| word.trim_matches('*').to_owned()),
    };
    let is_wanted = |name: &str, kind: &str| {
        let has =
            |word: &String| name.to_lowercase().contains(word) || kind.eq_ignore_ascii_case(word);
        word.as_ref().is_none_or(has)
    };
    let mut rows: Vec<_> = catalog
        .listing()
        .into_iter()
        .filter(|(name, kind)| is_wanted(name, kind))
        .map(|(name, kind)| (is_supported(&name), name, kind))
        .collect();
    // There are thousands, and trying one takes tens of milliseconds.
    let tracepoints = word.as_ref().map(|_| catalog.tracepoints());
    for name in tracepoints
        .iter()
        .flatten()
        .flatten()
        .filter(|name| is_wanted(name, "tracepoint"))
    {
        rows.push((support.has_tracepoint(name), name.clone(), "tracepoint"));
    }
    if let Some(word) = word.as_deref().filter(|_| rows.is_empty()) {
        let why = tracepoints.and_then(Result::err).map_or(
            "\nhint: `sampler events` lists the others".to_owned(),
            |why| format!(", and {why}"),
        );
        bail!("no event has `{word}` in its name{why}");
    }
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
    if word.is_none() && !rows.iter().any(|(is_supported, ..)| *is_supported) {
        console::warn("nothing can be sampled here; `sampler doctor` says why");
    }
    Ok(())
}
