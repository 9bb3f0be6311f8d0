//! `sampler report`

use std::io;

use anyhow::Result;

use super::choose::choose;
use super::{WrongCall, console, output, reading};
use crate::analyses::calls::Calls;
use crate::pattern::Pattern;
use crate::views::render::{self, Format};
use crate::views::{Answer, By, Query, Shape, Sort, View};

/// How many rows a terminal gets unless the user says otherwise.
pub const SCREENFUL: usize = 25;

/// Show where the samples went
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sampler report --view hotspot --by line
  sampler report --view tree --focus parse --time 2s..5s
  sampler report --view module --format json")]
pub struct Flags {
    /// What each row stands for [default: summary]
    #[arg(long, value_parser = choose::<View>(), ignore_case = true)]
    view: Option<View>,
    /// What the hotspot view groups by [default: function]
    #[arg(long, value_parser = choose::<By>(), ignore_case = true)]
    by: Option<By>,
    /// Turn the tree bottom-up: each hotspot, then its callers
    #[arg(long)]
    reverse: bool,
    /// The subject of the callers view; it also narrows the call sites
    #[arg(long, value_name = "NAME")]
    function: Vec<Pattern>,
    /// List the counted functions that were never called
    #[arg(long, conflicts_with = "skipped")]
    uncalled: bool,
    /// List the functions that couldn't be counted, and why
    #[arg(long)]
    skipped: bool,
    /// Sum the passes through each point
    #[arg(long)]
    sum: bool,
    /// How to write the result
    #[arg(long, value_parser = choose::<Format>(), ignore_case = true, default_value = "table")]
    format: Format,
    /// The order of the rows
    #[arg(long, value_parser = choose::<Sort>(), ignore_case = true, default_value = "self")]
    sort: Sort,
    /// Show at most N rows; 0 shows all [default: 25 in a terminal, otherwise all]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Leave smaller branches out of the tree [default: 0.5 in a table, otherwise 0]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    min_percent: Option<f64>,
    #[command(flatten)]
    reading: reading::Flags,
}

pub fn parse_percent(text: &str) -> Result<f64, String> {
    let number = text.trim().trim_end_matches('%').trim().parse().ok();
    number
        .filter(|number: &f64| number.is_finite() && *number >= 0.0)
        .ok_or_else(|| "write a percentage like 0.5 or 10%".to_owned())
}

impl Flags {
    /// A flag that belongs to one view implies it.
    fn view(&self) -> Result<View, WrongCall> {
        let is_call_site = self.view.is_some_and(|view| view.name == "call-site");
        let owners = [
            (self.by.is_some(), "by", "hotspot"),
            (self.reverse, "reverse", "tree"),
            (
                !self.function.is_empty() && !is_call_site,
                "function",
                "callers",
            ),
            (self.uncalled, "uncalled", "calls"),
            (self.skipped, "skipped", "calls"),
            (self.sort == Sort::Calls, "sort calls", "calls"),
            (self.sum, "sum", "points"),
            (self.min_percent.is_some(), "min-percent", "tree"),
        ];
        let mut given = owners
            .into_iter()
            .filter_map(|(is_given, flag, owner)| is_given.then_some((flag, owner)));
        let view = self.view.unwrap_or_else(|| {
            View::called(given.clone().next().map_or("summary", |(_, owner)| owner))
        });
        match given.find(|&(_, owner)| owner != view.name) {
            Some((flag, owner)) => Err(WrongCall(format!(
                "--{flag} doesn't apply to this view\nhint: use it with --view {owner}"
            ))),
            None if view.name == "callers" && self.function.is_empty() => Err(WrongCall(
                "the callers view is of one function\nhint: name it with --function".to_owned(),
            )),
            None => Ok(view),
        }
    }
}

pub fn run(flags: Flags) -> Result<()> {
    let (view, screen, for_people) = (
        flags.view()?,
        console::screen_of(&io::stdout()),
        flags.format == Format::Table,
    );
    let fills_screen = for_people && screen.width.is_some() && view.is_ranking;
    let shape = Shape {
        for_people,
        sort: flags.sort,
        limit: flags
            .limit
            .map(|limit| if limit == 0 { usize::MAX } else { limit })
            .or(fills_screen.then_some(SCREENFUL)),
        by: flags.by.unwrap_or_default(),
        self_only: false,
        uncalled: flags.uncalled,
        skipped: flags.skipped,
        sum: flags.sum,
        reverse: flags.reverse,
        function: flags.function,
        min_percent: flags
            .min_percent
            .unwrap_or(if for_people { 0.5 } else { 0.0 }),
    };
    let mut profile = flags.reading.open()?;
    if flags.uncalled {
        Calls::add_entry_frames(&mut profile);
        profile = flags.reading.complete(profile)?;
    }
    let Answer { report, advice } = Query {
        view,
        filters: flags.reading.filters(),
        shape,
    }
    .answer(&profile)?;
    output::to_stdout(|output| render::write(&report, flags.format, screen, output))?;
    console::advise(&advice);
    Ok(())
}
