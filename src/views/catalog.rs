//! The views of `report`, as the rows of one table, and the query that runs one of them.

use anyhow::{Result, bail};

use super::advice::{Advice, Shows};
use super::report::Report;
use super::shape::{By, Shape};
use super::table::Table;
use super::{
    blame, call_graph, callers, calls, groups, hotspot, marks, parallelism, process_tree,
    shortcomings, sort_keys, summary, tree, waits,
};
use crate::analyses::calls::Calls;
use crate::choice::{Choice, Choices};
use crate::profile::{Event, Profile};
use crate::query::{Apart, Filters, Selection, unmatched};

#[derive(Clone, Copy)]
enum Build {
    Table(fn(&Selection<'_>, &Shape) -> Table),
    /// For a view with facts or fields of its own.
    Report(fn(&Selection<'_>, &Shape) -> Result<Report>),
}

#[derive(Clone, Copy)]
pub struct View {
    pub name: &'static str,
    aliases: &'static [&'static str],
    help: &'static str,
    build: Build,
    apart: Apart,
    shows: Shows,
    /// The event that it shows unless told otherwise.
    event: Option<&'static str>,
    /// It has a row for each thread or process, so an idle one hides nothing.
    shows_idle: bool,
    /// Its rows are a ranking, of which the top is enough for a terminal.
    pub is_ranking: bool,
}

impl PartialEq for View {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

const fn view(
    name: &'static str,
    aliases: &'static [&'static str],
    help: &'static str,
    build: Build,
) -> View {
    View {
        name,
        aliases,
        help,
        build,
        apart: Apart::Nothing,
        shows: Shows::STACKS,
        event: None,
        shows_idle: false,
        is_ranking: true,
    }
}

#[rustfmt::skip]
static VIEWS: [View; 18] = [
    View { apart: Apart::Threads, shows: Shows::OVERVIEW, is_ranking: false, ..view("summary", &[],
        "What stands out, then the top of the other views",
        Build::Report(summary::summary)) },
    View { shows: Shows::TASKS, shows_idle: true, ..view("process", &["processes"],
        "Each program run by a pid, or with --by name each name",
        Build::Table(groups::processes)) },
    View { shows: Shows::NOTHING, shows_idle: true, is_ranking: false, ..view("process-tree", &[],
        "Which process started which and when, and the chain that a build waited on",
        Build::Report(process_tree::process_tree)) },
    View { apart: Apart::Threads, shows: Shows::TASKS, shows_idle: true, ..view("thread", &["threads"],
        "Each thread, or with --by name each name",
        Build::Table(groups::threads)) },
    View { apart: Apart::Cpus, shows: Shows::TASKS, ..view("cpu", &["cpus"],
        "Each CPU",
        Build::Table(groups::cpus)) },
    view("module", &["modules"],
        "Each executable and library, the kernel, the vDSO and generated code",
        Build::Table(groups::modules)),
    view("hotspot", &["hotspots"],
        "Each function, or with --by each source file or line",
        Build::Table(hotspot::hotspots)),
    View { is_ranking: false, ..view("tree", &[],
        "The call tree, top-down or with --reverse bottom-up",
        Build::Table(tree::tree)) },
    View { shows: Shows::CALLS, is_ranking: false, ..view("callers", &[],
        "Each caller and callee of --function",
        Build::Table(callers::callers)) },
    View { shows: Shows::CALLS, ..view("call-site", &["call-sites"],
        "Each place where one function calls another",
        Build::Table(call_graph::call_sites)) },
    View { shows: Shows::CALLS, is_ranking: false, ..view("critical-path", &[],
        "Each step of the costliest call sequence",
        Build::Table(call_graph::critical_path)) },
    View { event: Some(Event::WAIT), ..view("waits", &[],
        "Each kind, object and function of waiting; needs `record --wall`",
        Build::Table(waits::waits)) },
    View { event: Some(Event::WAIT), shows: Shows::BLAME, shows_idle: true, ..view("blame", &[],
        "Who made each thread wait, and what that one was doing; needs `record --wall`",
        Build::Report(blame::blame)) },
    View { apart: Apart::Threads, shows_idle: true, is_ranking: false, ..view("parallelism", &[],
        "For how long 0, 1, 2… threads were busy, and the serial hotspots; needs `record --wall`",
        Build::Report(parallelism::parallelism)) },
    View { shows: Shows::CALLS, ..view("calls", &[],
        "Each counted function, with its calls and their cost; needs `record --calls`",
        Build::Table(calls::calls)) },
    View { shows: Shows::MARKERS, ..view("spans", &["span"],
        "Each name of a span that the program marked; with --span also its durations",
        Build::Report(marks::spans)) },
    View { shows: Shows::MARKERS, ..view("points", &["point"],
        "Each point that the program marked, with the time to the next",
        Build::Report(marks::points)) },
    View { shows: Shows::MARKERS, ..view("requests", &["request"],
        "Each request, the slowest first; with --request its steps",
        Build::Report(marks::requests)) },
];

impl Choices for View {
    fn choices() -> Vec<Choice<Self>> {
        VIEWS
            .iter()
            .map(|&view| Choice {
                aliases: view.aliases,
                ..Choice::new(view, view.name, view.help)
            })
            .collect()
    }
}

impl View {
    /// For a name that is written in the code.
    pub fn called(name: &str) -> Self {
        Self::named(name).expect("there is a view of this name")
    }

    pub fn build(self, selection: &Selection<'_>, shape: &Shape) -> Result<Report> {
        match self.build {
            Build::Table(build) => Ok(Report::of(self.name, selection, build(selection, shape))),
            Build::Report(build) => build(selection, shape),
        }
    }
}

/// All that decides a report, whoever asks for it.
pub struct Query {
    pub view: View,
    pub filters: Filters,
    pub shape: Shape,
}

pub struct Answer {
    pub report: Report,
    pub advice: Vec<Advice>,
}

impl Query {
    pub fn select<'a>(&self, profile: &'a Profile) -> Result<Selection<'a>> {
        let Self {
            view,
            filters,
            shape,
        } = self;
        if view.name == "calls" && Calls::of(profile).is_empty() {
            bail!(
                "the recording has no call counts\nhint: make one with `sampler record --calls -- \
                 COMMAND`, where any --process matches a program"
            );
        }
        let event = filters.event.clone().or(view.event.map(str::to_owned));
        let filters = Filters {
            event,
            with_idle: filters.with_idle || view.shows_idle,
            ..filters.clone()
        };
        let apart = match &shape.keys[..] {
            [] => view.apart,
            keys => sort_keys::apart(keys),
        };
        let mut selection = Selection::new(profile, &filters, apart)?;
        selection
            .warnings
            .extend(unmatched("function", &shape.function, profile));
        if view.name == "callers" {
            let warning = callers::namesakes_warning(&selection, shape);
            selection.warnings.extend(warning);
        }
        Ok(selection)
    }

    pub fn answer(&self, profile: &Profile) -> Result<Answer> {
        let selection = self.select(profile)?;
        let report = self.view.build(&selection, &self.shape)?;
        let shows = Shows {
            lines: matches!(self.shape.by, By::Line | By::File),
            waits: report
                .tables
                .first()
                .is_some_and(|table| table.title == "Waits"),
            findings: self.view.shows.findings && self.shape.for_people,
            ..self.view.shows
        };
        Ok(Answer {
            report,
            advice: shortcomings::advise(&selection, shows),
        })
    }
}
