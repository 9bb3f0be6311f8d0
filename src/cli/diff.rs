//! `sampler diff`

use std::io;
use std::path::PathBuf;

use anyhow::Result;

use super::choose::choose;
use super::reading::DEFAULT_RECORDING;
use super::report::{SCREENFUL, parse_percent};
use super::{WrongCall, console, output, reading};
use crate::pattern::Pattern;
use crate::profile::Profile;
use crate::query::{Apart, Filters, Selection};
use crate::views::render::{self, Format};
use crate::views::{self, Advice, Shape, diff};

const REGRESSED: u8 = 3;

/// Say whether a change helped, with error bars
#[derive(clap::Args)]
#[command(mut_arg("input", |input| input.hide(true)), after_help = "\
Examples:
  sampler diff                       Compare sampler.data.old with sampler.data
  sampler diff --old a1 a2 a3 --new b1 b2 b3 --fail-above 5%")]
pub struct Flags {
    /// The recording from before the change, and the one from after it
    #[arg(value_names = ["OLD", "NEW"], num_args = 2, conflicts_with_all = ["old", "new"])]
    pair: Vec<PathBuf>,
    /// Recordings from before the change
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "new")]
    old: Vec<PathBuf>,
    /// Recordings from after it
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "old")]
    new: Vec<PathBuf>,
    /// Exit with 3 if the program, or --function, is surely slower by more than this
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    fail_above: Option<f64>,
    /// Also compare this function with its callees
    #[arg(long, value_name = "NAME")]
    function: Option<Pattern>,
    /// Draw a differential flame graph
    #[arg(long, value_name = "FILE")]
    flamegraph: Option<PathBuf>,
    /// How to write the result
    #[arg(long, value_parser = choose::<Format>(), ignore_case = true, default_value = "table")]
    format: Format,
    /// Show at most N functions; 0 shows all [default: 25 in a terminal, otherwise all]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    #[command(flatten)]
    reading: reading::Flags,
}

/// Each file is a run, or with `--repeat` several.
fn runs<'a>(profiles: &'a [Profile], filters: &Filters) -> Result<Vec<Selection<'a>>> {
    let runs = profiles
        .iter()
        .flat_map(|profile| profile.runs().into_iter().map(move |run| (profile, run)));
    runs.map(|(profile, run)| {
        Selection::new(
            profile,
            &Filters {
                run: Some(run),
                ..filters.clone()
            },
            Apart::Nothing,
        )
    })
    .collect()
}

pub fn run(flags: Flags) -> Result<u8> {
    if !flags.reading.input.is_empty() {
        return Err(WrongCall(
            "diff has two sides\nhint: name them as OLD NEW, or with --old and --new".to_owned(),
        )
        .into());
    }
    let paths = match &flags.pair[..] {
        [old, new] => [vec![old.clone()], vec![new.clone()]],
        _ if flags.old.is_empty() => [
            format!("{DEFAULT_RECORDING}.old"),
            DEFAULT_RECORDING.to_owned(),
        ]
        .map(|path| vec![path.into()]),
        _ => [flags.old, flags.new],
    };
    let open = |paths: &[PathBuf]| {
        paths
            .chunks(1)
            .map(|path| flags.reading.open_these(path))
            .collect::<Result<Vec<_>>>()
    };
    let (mut old, mut new, filters) = (open(&paths[0])?, open(&paths[1])?, flags.reading.filters());
    diff::label_alike(&mut old, &mut new);
    let select = |filters| anyhow::Ok((runs(&old, filters)?, runs(&new, filters)?));
    let (old, new) = select(&filters)?;
    let shared = Filters {
        event: diff::shared_event([&old, &new]),
        ..filters.clone()
    };
    let (old, new) = if shared.event.is_some() && filters.event.is_none() {
        select(&shared)?
    } else {
        (old, new)
    };
    let sides = [&old[..], &new[..]];
    let comparison = diff::compare(sides, flags.function.as_ref())?;
    let (screen, for_people) = (
        console::screen_of(&io::stdout()),
        flags.format == Format::Table,
    );
    let limit = flags
        .limit
        .or((for_people && screen.width.is_some()).then_some(SCREENFUL))
        .filter(|&limit| limit > 0);
    let report = comparison.report(
        sides,
        &Shape {
            for_people,
            limit,
            ..Shape::default()
        },
    );
    output::to_stdout(|output| render::write(&report, flags.format, screen, output))?;
    if let Some(path) = &flags.flamegraph {
        output::to_path(path, |output| views::differential(sides, output))?;
    }
    // One run of each side speaks for the others.
    let mut advice = views::advise(&old[0], views::Shows::STACKS);
    advice.extend(
        views::advise(&new[0], views::Shows::STACKS)
            .into_iter()
            .filter(|item| !advice.contains(item))
            .collect::<Vec<_>>(),
    );
    advice.retain(|item| matches!(item, Advice::Warning(_)));
    console::advise(&advice);
    console::advise(&comparison.advice);
    Ok(
        match flags
            .fail_above
            .filter(|&percent| comparison.is_slower_than(percent))
        {
            Some(percent) => {
                console::warn(&format!("slower by more than {percent}%"));
                REGRESSED
            }
            None => 0,
        },
    )
}
