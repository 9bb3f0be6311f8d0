//! What the program said of itself: its spans, requests and points.

mod points;
mod requests;
mod spans;
mod trace;

use anyhow::Result;

pub use self::points::points;
pub use self::requests::requests;
pub use self::spans::{costs, spans};
pub use self::trace::{Span, Trace};
use super::filter::nearest;
use super::table::Table;
use super::{Advice, Filters, Report, Selection};
use crate::pattern::Pattern;
use crate::profile::{Profile, ThreadId};
use crate::text::Text;
use crate::units::{counted, show_nanoseconds};

/// A trace, with what `--span`, `--request` and `--slower-than` keep of it.
pub struct Marked {
    pub trace: Trace,
    /// By span. Whatever lies inside a span that was asked for is kept too.
    pub is_kept: Vec<bool>,
    pub is_filtered: bool,
    /// Those of `--span` and `--request`.
    pub names: Vec<Pattern>,
    pub ids: Vec<Pattern>,
    least: u64,
}

impl Marked {
    pub fn new(profile: &Profile, filters: &Filters) -> Result<Self> {
        let (trace, least) = (Trace::read(profile)?, filters.slower_than.unwrap_or(0));
        let matching = |patterns: &[Pattern]| -> Vec<_> {
            trace.texts.iter().map(|text| patterns.iter().any(|it| it.matches(text))).collect()
        };
        let (is_name, is_id) = (matching(&filters.spans), matching(&filters.requests));
        // Whether each lies in a span that was asked for, and in such a request.
        let wants_request = !filters.requests.is_empty() || (filters.spans.is_empty() && filters.slower_than.is_some());
        let mut inside = Vec::<[bool; 2]>::with_capacity(trace.spans.len());
        for span in &trace.spans {
            let [in_span, in_request] =
                span.parent.map_or([filters.spans.is_empty(), !wants_request], |parent| inside[parent as usize]);
            let is_slow = span.duration() > least || filters.slower_than.is_none();
            let is_request = span.request.is_some_and(|id| is_id[id as usize] || filters.requests.is_empty());
            inside.push([
                in_span || (is_slow && span.name.is_some_and(|name| is_name[name as usize])),
                in_request || (is_request && (is_slow || !filters.spans.is_empty())),
            ]);
        }
        let is_kept = inside.into_iter().map(|both| both == [true; 2]).collect();
        let (names, ids) = (filters.spans.clone(), filters.requests.clone());
        Ok(Self { trace, is_kept, is_filtered: filters.uses_marks(), names, ids, least })
    }

    pub fn keeps(&self, thread: ThreadId, time: u64) -> bool {
        !self.is_filtered || self.trace.span_at(thread, time).is_some_and(|span| self.is_kept[span])
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let mut check = |flag: &str, patterns: &[Pattern], field: fn(&Span) -> Option<u32>| {
            let present = || self.trace.spans.iter().filter_map(field).map(|text| self.trace.text(text));
            for pattern in patterns.iter().filter(|pattern| !present().any(|text| pattern.matches(text))) {
                let some = present().take(10_000).cloned().collect::<std::collections::BTreeSet<Text>>();
                warnings.push(format!("--{flag} {pattern} matches nothing; there is: {}", nearest(pattern, some)));
            }
        };
        check("span", &self.names, |span| span.name);
        check("request", &self.ids, |span| span.request);
        if self.is_filtered && warnings.is_empty() && !self.is_kept.contains(&true) {
            let (what, is_meant) =
                (if self.names.is_empty() { "request" } else { "span" }, |span: &&Span| self.is_subject(span));
            warnings.push(match self.trace.spans.iter().filter(is_meant).map(Span::duration).max() {
                Some(longest) if longest <= self.least => {
                    format!("--slower-than matches nothing; the slowest {what} took {}", show_nanoseconds(longest))
                }
                _ => format!("no {what} passes the filters"),
            });
        }
        warnings
    }

    /// Whether it is one of `--span`, or without that a request.
    pub fn is_subject(&self, span: &Span) -> bool {
        match span.name.filter(|_| !self.names.is_empty()) {
            Some(name) => self.names.iter().any(|pattern| pattern.matches(self.trace.text(name))),
            None => self.names.is_empty() && span.request.is_some(),
        }
    }
}

pub fn describe(profile: &Profile) -> Option<String> {
    let facts = Some(&profile.marks).filter(|facts| facts.count > 0)?;
    let cost = facts.cost().map(|cost| {
        format!(", at {} each: {} in all", show_nanoseconds(cost), show_nanoseconds(cost.saturating_mul(facts.count)))
    });
    Some(counted(facts.count, "marker") + &cost.unwrap_or_default())
}

pub fn to_json(profile: &Profile) -> serde_json::Value {
    serde_json::json!({ "count": profile.marks.count, "dropped": profile.marks.dropped, "cost": profile.marks.cost() })
}

pub fn advise(profile: &Profile) -> impl Iterator<Item = Advice> {
    let dropped = (profile.marks.dropped > 0).then(|| {
        format!(
            "{} dropped because a buffer was full or damaged, so some spans are missing; mark less often",
            counted(profile.marks.dropped, "marker")
        )
    });
    profile.marks.problems.iter().map(Text::to_string).chain(dropped).map(Advice::Warning)
}

/// A view of markers says what they cost, or how to get some.
fn report(view: &str, selection: &Selection<'_>, table: Table) -> Report {
    let (title, mut report) = (table.title.clone(), Report::of(view, selection, table));
    report.tables[0].title = title;
    report.set("markers", to_json(selection.profile));
    let none = || {
        "none were recorded; they need sampler.h or the crate sampler-markers, and no low `ulimit -f` or `-v`"
            .to_owned()
    };
    report.facts.push(("Markers", describe(selection.profile).unwrap_or_else(none)));
    report
}
