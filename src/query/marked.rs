//! Which of a program's spans the filters keep.

use anyhow::Result;

use super::filters::Filters;
use super::mismatches::nearest;
use crate::analyses::marks::{Span, Trace};
use crate::pattern::Pattern;
use crate::profile::{Profile, ThreadId};
use crate::text::Text;
use crate::units::show_nanoseconds;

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

/// Whether a span lies in one that was asked for, and in such a request.
#[derive(Clone, Copy)]
struct Inside {
    span: bool,
    request: bool,
}

impl Marked {
    pub fn new(profile: &Profile, filters: &Filters) -> Result<Self> {
        let (trace, least) = (Trace::read(profile)?, filters.slower_than.unwrap_or(0));
        let matching = |patterns: &[Pattern]| -> Vec<_> {
            trace
                .texts
                .iter()
                .map(|text| patterns.iter().any(|it| it.matches(text)))
                .collect()
        };
        let (is_name, is_id) = (matching(&filters.spans), matching(&filters.requests));
        let wants_request = !filters.requests.is_empty()
            || (filters.spans.is_empty() && filters.slower_than.is_some());
        let mut inside = Vec::<Inside>::with_capacity(trace.spans.len());
        for span in &trace.spans {
            let outermost = Inside {
                span: filters.spans.is_empty(),
                request: !wants_request,
            };
            let around = span
                .parent
                .map_or(outermost, |parent| inside[parent as usize]);
            let is_slow = span.duration() > least || filters.slower_than.is_none();
            let is_request = span
                .request
                .is_some_and(|id| is_id[id as usize] || filters.requests.is_empty());
            inside.push(Inside {
                span: around.span
                    || (is_slow && span.name.is_some_and(|name| is_name[name as usize])),
                request: around.request || (is_request && (is_slow || !filters.spans.is_empty())),
            });
        }
        let is_kept = inside
            .into_iter()
            .map(|inside| inside.span && inside.request)
            .collect();
        let (names, ids) = (filters.spans.clone(), filters.requests.clone());
        Ok(Self {
            trace,
            is_kept,
            is_filtered: filters.uses_marks(),
            names,
            ids,
            least,
        })
    }

    pub fn keeps(&self, thread: ThreadId, time: u64) -> bool {
        !self.is_filtered
            || self
                .trace
                .span_at(thread, time)
                .is_some_and(|span| self.is_kept[span])
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let mut check = |flag: &str, patterns: &[Pattern], field: fn(&Span) -> Option<u32>| {
            let present = || {
                self.trace
                    .spans
                    .iter()
                    .filter_map(field)
                    .map(|text| self.trace.text(text))
            };
            for pattern in patterns
                .iter()
                .filter(|pattern| !present().any(|text| pattern.matches(text)))
            {
                let some = present()
                    .take(10_000)
                    .cloned()
                    .collect::<std::collections::BTreeSet<Text>>();
                warnings.push(format!(
                    "--{flag} {pattern} matches nothing; there is: {}",
                    nearest(pattern, some)
                ));
            }
        };
        check("span", &self.names, |span| span.name);
        check("request", &self.ids, |span| span.request);
        if self.is_filtered && warnings.is_empty() && !self.is_kept.contains(&true) {
            let (what, is_meant) = (
                if self.names.is_empty() {
                    "request"
                } else {
                    "span"
                },
                |span: &&Span| self.is_subject(span),
            );
            warnings.push(
                match self
                    .trace
                    .spans
                    .iter()
                    .filter(is_meant)
                    .map(Span::duration)
                    .max()
                {
                    Some(longest) if longest <= self.least => {
                        format!(
                            "--slower-than matches nothing; the slowest {what} took {}",
                            show_nanoseconds(longest)
                        )
                    }
                    _ => format!("no {what} passes the filters"),
                },
            );
        }
        warnings
    }

    /// Whether it is one of `--span`, or without that a request.
    pub fn is_subject(&self, span: &Span) -> bool {
        match span.name.filter(|_| !self.names.is_empty()) {
            Some(name) => self
                .names
                .iter()
                .any(|pattern| pattern.matches(self.trace.text(name))),
            None => self.names.is_empty() && span.request.is_some(),
        }
    }
}
