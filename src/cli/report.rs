//! `sampler report`

use std::ffi::OsStr;
use std::io;
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PossibleValue, TypedValueParser};

use super::choose::choose;
use super::{WrongCall, console, output, reading};
use crate::analyses::calls::Calls;
use crate::choice::Choices;
use crate::pattern::Pattern;
use crate::views::render::{self, Format};
use crate::views::{Answer, By, Query, Shape, Sort, SortKey, View};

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
    /// What the hotspots are grouped by; name joins processes or threads of one name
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
    /// The order of the rows; or perf's keys to group them by, as in comm,dso,symbol
    #[arg(short = 's', long, value_parser = OrderParser, ignore_case = true, default_value = "self")]
    sort: Order,
    /// Show at most N rows; 0 shows all [default: 25 in a terminal, otherwise all]
    #[arg(short = 'n', long, value_name = "N")]
    limit: Option<usize>,
    /// Leave smaller branches out of a tree [default: 0.5 in a table, otherwise 0]
    #[arg(long, value_name = "PERCENT", value_parser = parse_percent)]
    min_percent: Option<f64>,
    #[command(flatten)]
    reading: reading::Flags,
    /// perf's spellings of -i, of --sort total, and of hotspots without their totals
    #[arg(hide = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    #[arg(long, hide = true, overrides_with = "no_children")]
    children: bool,
    #[arg(long, hide = true)]
    no_children: bool,
}

#[derive(Clone, Default)]
struct Order {
    sort: Sort,
    keys: Vec<SortKey>,
}

/// Lists only our own values.
#[derive(Clone)]
struct OrderParser;

impl TypedValueParser for OrderParser {
    type Value = Order;

    fn parse_ref(
        &self,
        command: &clap::Command,
        flag: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Order, clap::Error> {
        let parse = |text: &str| {
            let mut order = Order::default();
            // perf's `overhead` is the order that the rows have anyway.
            for word in text
                .split(',')
                .map(str::trim)
                .filter(|&word| word != "overhead")
            {
                match (Sort::named(word), SortKey::named(word)) {
                    (Some(sort), _) => order.sort = sort,
                    (_, Some(key)) => order
                        .keys
                        .extend((!order.keys.contains(&key)).then_some(key)),
                    (None, None) => {
                        let [sorts, keys] = [Sort::names(), SortKey::names()];
                        return Err(format!("write one of {sorts}; or any of perf's {keys}"));
                    }
                }
            }
            Ok(order)
        };
        parse.parse_ref(command, flag, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(
            Vec::from_iter(choose::<Sort>().possible_values()?).into_iter(),
        ))
    }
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
        let owners: [(bool, &str, &[&str]); 11] = [
            (self.by.is_some_and(|by| by != By::Name), "by", &["hotspot"]),
            (self.by == Some(By::Name), "by name", &["process", "thread"]),
            (self.reverse, "reverse", &["tree"]),
            (
                !self.function.is_empty(),
                "function",
                &["callers", "call-site"],
            ),
            (self.uncalled, "uncalled", &["calls"]),
            (self.skipped, "skipped", &["calls"]),
            (self.sort.sort == Sort::Calls, "sort calls", &["calls"]),
            (
                !self.sort.keys.is_empty(),
                "sort with perf's keys",
                &["hotspot"],
            ),
            (self.sort.sort == Sort::Max, "sort max", &["waits", "blame"]),
            (self.sum, "sum", &["points"]),
            (
                self.min_percent.is_some(),
                "min-percent",
                &["tree", "process-tree"],
            ),
        ];
        let mut given = owners
            .into_iter()
            .filter_map(|(is_given, flag, owners)| is_given.then_some((flag, owners)));
        let is_perfs = self.reading.stdio || self.children || self.no_children;
        let usual = if is_perfs { "hotspot" } else { "summary" };
        let view = self.view.unwrap_or_else(|| {
            View::called(given.clone().next().map_or(usual, |(_, owners)| owners[0]))
        });
        match given.find(|&(_, owners)| !owners.contains(&view.name)) {
            Some((flag, owners)) => Err(WrongCall(format!(
                "--{flag} doesn't apply to this view\nhint: use it with --view {}",
                owners.join(" or ")
            ))),
            None if view.name == "callers" && self.function.is_empty() => Err(WrongCall(
                "the callers view is of one function\nhint: name it with --function".to_owned(),
            )),
            None => Ok(view),
        }
    }
}

pub fn run(mut flags: Flags) -> Result<()> {
    flags.reading.input.append(&mut flags.files);
    let (view, screen, for_people) = (
        flags.view()?,
        console::screen_of(&io::stdout()),
        flags.format == Format::Table,
    );
    let fills_screen = for_people && screen.width.is_some() && view.is_ranking;
    let shape = Shape {
        for_people,
        sort: if flags.children {
            Sort::Total
        } else {
            flags.sort.sort
        },
        keys: flags.sort.keys,
        input_flags: flags.reading.input_flags(),
        is_brief: false,
        keeps_idle: flags.reading.filters().keeps_idle(),
        limit: flags
            .limit
            .map(|limit| if limit == 0 { usize::MAX } else { limit })
            .or(fills_screen.then_some(SCREENFUL)),
        by: flags.by.unwrap_or_default(),
        self_only: flags.no_children && for_people,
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
