//! Filters a profile, aggregates it, and renders the result.

pub mod annotate;
mod call_graph;
mod call_tree;
mod calls;
mod costs;
pub mod diff;
pub mod export;
mod filter;
mod flamegraph;
mod groups;
mod hotspot;
mod idle;
mod marks;
mod origin;
pub mod page;
mod quality;
pub mod render;
mod selection;
mod steps;
mod summary;
mod table;
mod tally;
#[cfg(test)]
mod tests;
mod time_range;
mod tree;
mod waits;

pub use calls::problems as call_problems;
pub use filter::{Filters, Inline, unmatched};
pub use flamegraph::{differential, flamegraph};

pub use hotspot::By;
pub use quality::{Advice, about_recordings, advise, verdict};
pub use selection::Selection;
pub use table::{Report, Shape, Sort};
pub use tally::Apart;
pub use time_range::TimeRange;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum View {
    /// The run, then the top of the other views
    Summary,
    /// Each program run by a pid
    #[value(alias = "processes")]
    Process,
    /// Each thread
    #[value(alias = "threads")]
    Thread,
    /// Each CPU
    #[value(alias = "cpus")]
    Cpu,
    /// Each executable and library, the kernel, the vDSO and generated code
    #[value(alias = "modules")]
    Module,
    /// Each function, or with --by each source file or line
    #[value(alias = "hotspots")]
    Hotspot,
    /// The call tree, top-down or with --reverse bottom-up
    Tree,
    /// Each caller and callee of --function
    Callers,
    /// Each place where one function calls another
    #[value(alias = "call-sites")]
    CallSite,
    /// Each step of the costliest call sequence
    CriticalPath,
    /// Each kind, object and function of waiting; needs `record --wall`
    Waits,
    /// Each counted function, with its calls and their cost; needs `record --calls`
    Calls,
    /// Each name of a span that the program marked; with --span also its durations
    #[value(alias = "span")]
    Spans,
    /// Each point that the program marked, with the time to the next
    #[value(alias = "point")]
    Points,
    /// Each request, the slowest first; with --request its steps
    #[value(alias = "request")]
    Requests,
}

impl View {
    pub fn apart(self) -> Apart {
        match self {
            Self::Summary | Self::Thread => Apart::Threads,
            Self::Cpu => Apart::Cpus,
            _ => Apart::Nothing,
        }
    }

    pub fn build(self, selection: &Selection<'_>, shape: &Shape) -> anyhow::Result<Report> {
        let (name, table) = match self {
            Self::Summary => return Ok(summary::summary(selection, shape)),
            Self::Spans => return marks::spans(selection, selection.marked()?, shape),
            Self::Points => return Ok(marks::points(selection, selection.marked()?, shape)),
            Self::Requests => return marks::requests(selection, selection.marked()?, shape),
            Self::Process => ("process", groups::processes(selection, shape)),
            Self::Thread => ("thread", groups::threads(selection, shape)),
            Self::Cpu => ("cpu", groups::cpus(selection, shape)),
            Self::Module => ("module", groups::modules(selection, shape)),
            Self::Hotspot => ("hotspot", hotspot::hotspots(selection, shape)),
            Self::Tree => ("tree", tree::tree(selection, shape)),
            Self::Callers => ("callers", call_graph::callers(selection, shape)),
            Self::CallSite => ("call-site", call_graph::call_sites(selection, shape)),
            Self::CriticalPath => ("critical-path", call_graph::critical_path(selection, shape)),
            Self::Calls if shape.uncalled => ("calls", calls::uncalled(selection, shape)),
            Self::Calls if shape.skipped => ("calls", calls::skipped(selection, shape)),
            Self::Calls => ("calls", calls::calls(selection, shape)),
            Self::Waits => ("waits", waits::waits(selection, shape)),
        };
        Ok(Report::of(name, selection, table))
    }
}
