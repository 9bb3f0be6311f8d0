//! Turns the spans of `tracing` into markers. They carry their own ids, so a task can move between
//! threads.

use std::fmt::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tracing_core::field::{Field, Visit};
use tracing_core::span::{Attributes, Id, Record};
use tracing_core::{Event, Level, Subscriber};
use tracing_subscriber::layer::Context;
use tracing_subscriber::registry::LookupSpan;

use crate::layout::{Kind, LONGEST_TEXT};
use crate::ring;

/// See [`layer`].
#[derive(Debug, Default)]
pub struct Layer {
    unnamed_requests: AtomicU64,
}

/// A layer that makes a marker of every span.
///
/// ```
/// use tracing_subscriber::prelude::*;
/// tracing_subscriber::registry().with(sampler_markers::layer()).init();
/// ```
///
/// A span with a field `request_id` or `request.id` is a request. So is a root span with `request`
/// in its name, which is given a number. A field `error`, or an event at the level `ERROR`, marks
/// its span as failed.
pub fn layer() -> Layer {
    Layer::default()
}

/// As much of a text as a marker holds, without allocating. Formatting stops when it is full.
struct Excerpt([u8; LONGEST_TEXT], usize);

impl Write for Excerpt {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let length = text.len().min(self.0.len() - self.1);
        self.0[self.1..][..length].copy_from_slice(&text.as_bytes()[..length]);
        self.1 += length;
        if length == text.len() {
            Ok(())
        } else {
            Err(fmt::Error)
        }
    }
}

impl Excerpt {
    fn of(text: fmt::Arguments<'_>) -> Self {
        let mut excerpt = Self([0; LONGEST_TEXT], 0);
        let _ = excerpt.write_fmt(text);
        excerpt
    }

    fn bytes(&self) -> &[u8] {
        &self.0[..self.1]
    }
}

struct Visitor<F>(F);

impl<F: FnMut(&str, fmt::Arguments<'_>)> Visit for Visitor<F> {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0(field.name(), format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.0(field.name(), format_args!("{value:?}"));
    }
}

fn fields_of(id: &Id) -> impl Visit {
    let id = id.into_u64();
    Visitor(move |key: &str, value: fmt::Arguments<'_>| {
        let value = Excerpt::of(value);
        match key {
            "request_id" | "request.id" => ring::mark(Kind::Identify, id, value.bytes(), &[]),
            "error" => ring::mark(Kind::Fail, id, value.bytes(), &[]),
            _ => ring::mark(Kind::Field, id, key.as_bytes(), value.bytes()),
        }
    })
}

fn step(kind: Kind, id: &Id) {
    if ring::is_on() {
        ring::mark(kind, id.into_u64(), &[], &[]);
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S> for Layer {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        if !ring::is_on() {
            return;
        }
        let (name, parent) = (
            attributes.metadata().name(),
            context
                .span(id)
                .and_then(|span| Some(span.parent()?.id().into_u64())),
        );
        ring::mark(
            Kind::Open,
            id.into_u64(),
            name.as_bytes(),
            &parent.unwrap_or(0).to_le_bytes(),
        );
        if parent.is_none() && name.contains("request") {
            let number = self.unnamed_requests.fetch_add(1, Relaxed) + 1;
            ring::mark(
                Kind::Identify,
                id.into_u64(),
                Excerpt::of(format_args!("{name}-{number}")).bytes(),
                &[],
            );
        }
        attributes.record(&mut fields_of(id));
    }

    fn on_record(&self, id: &Id, values: &Record<'_>, _: Context<'_, S>) {
        if ring::is_on() {
            values.record(&mut fields_of(id));
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let is_error = ring::is_on() && *event.metadata().level() == Level::ERROR;
        let Some(span) = is_error.then(|| context.event_span(event)).flatten() else {
            return;
        };
        let mut reason = Excerpt([0; LONGEST_TEXT], 0);
        event.record(&mut Visitor(|key: &str, value: fmt::Arguments<'_>| {
            let gap = if reason.1 == 0 { "" } else { ", " };
            let _ = if matches!(key, "message" | "error") {
                write!(reason, "{gap}{value}")
            } else {
                write!(reason, "{gap}{key}={value}")
            };
        }));
        ring::mark(Kind::Fail, span.id().into_u64(), reason.bytes(), &[]);
    }

    fn on_enter(&self, id: &Id, _: Context<'_, S>) {
        step(Kind::Enter, id);
    }

    fn on_exit(&self, id: &Id, _: Context<'_, S>) {
        step(Kind::Exit, id);
    }

    fn on_close(&self, id: Id, _: Context<'_, S>) {
        step(Kind::Close, &id);
    }
}
