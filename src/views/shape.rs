//! How a view should arrange its rows, as plain settings.

use crate::choice::{Choice, Choices};
use crate::pattern::Pattern;

#[derive(Clone, Default)]
pub struct Shape {
    /// Whether the result is for reading, and not for JSON or CSV.
    pub for_people: bool,
    pub sort: Sort,
    pub limit: Option<usize>,
    pub by: By,
    /// Leave total costs out of the hotspots, which spares walking every stack.
    pub self_only: bool,
    pub reverse: bool,
    /// The calls view lists these functions instead.
    pub uncalled: bool,
    pub skipped: bool,
    /// The points view sums the passes through each point.
    pub sum: bool,
    /// The subject of the callers view.
    pub function: Vec<Pattern>,
    /// Smaller branches of a tree are left out.
    pub min_percent: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Sort {
    #[default]
    Own,
    Total,
    Calls,
}

impl Choices for Sort {
    fn choices() -> Vec<Choice<Self>> {
        vec![
            Choice::new(Self::Own, "self", "By the cost of the row itself"),
            Choice::new(Self::Total, "total", "By its cost with everything it calls"),
            Choice::new(
                Self::Calls,
                "calls",
                "By the number of calls, in the calls view",
            ),
        ]
    }
}

/// What the hotspot view groups by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum By {
    #[default]
    Function,
    File,
    Line,
}

impl Choices for By {
    fn choices() -> Vec<Choice<Self>> {
        vec![
            Choice::new(Self::Function, "function", ""),
            Choice::new(Self::File, "file", ""),
            Choice::new(Self::Line, "line", ""),
        ]
    }
}
