//! What the program said of itself: its spans, requests and points.

mod points;
mod requests;
mod spans;

pub use self::points::points;
pub use self::requests::requests;
pub use self::spans::{costs, spans};
use super::advice::Advice;
use super::report::Report;
use super::table::Table;
use crate::analyses::marks::MarkFacts;
use crate::profile::Profile;
use crate::query::Selection;
use crate::text::Text;
use crate::units::{counted, show_nanoseconds};

pub fn describe(profile: &Profile) -> Option<String> {
    let facts = Some(MarkFacts::of(profile)).filter(|facts| facts.count > 0)?;
    let cost = facts.cost.map(|cost| {
        format!(
            ", at {} each: {} in all",
            show_nanoseconds(cost),
            show_nanoseconds(cost.saturating_mul(facts.count))
        )
    });
    Some(counted(facts.count, "marker") + &cost.unwrap_or_default())
}

pub fn to_json(profile: &Profile) -> serde_json::Value {
    let facts = MarkFacts::of(profile);
    serde_json::json!({ "count": facts.count, "dropped": facts.dropped, "cost": facts.cost })
}

pub fn advise(profile: &Profile) -> impl Iterator<Item = Advice> {
    let facts = MarkFacts::of(profile);
    let dropped = (facts.dropped > 0).then(|| {
        format!(
            "{} dropped because a buffer was full or damaged, so some spans are missing; mark \
             less often",
            counted(facts.dropped, "marker")
        )
    });
    facts
        .problems
        .iter()
        .map(Text::to_string)
        .chain(dropped)
        .map(Advice::Warning)
}

/// A view of markers says what they cost, or how to get some.
fn report(view: &str, selection: &Selection<'_>, table: Table) -> Report {
    let (title, mut report) = (table.title.clone(), Report::of(view, selection, table));
    report.tables[0].title = title;
    report.set("markers", to_json(selection.profile));
    let none = || {
        "none were recorded; they need sampler.h or the crate sampler-markers, and no low `ulimit \
         -f` or `-v`"
            .to_owned()
    };
    report
        .facts
        .push(("Markers", describe(selection.profile).unwrap_or_else(none)));
    report
}
