//! Names a program's phases and requests, so that the `sampler` profiler can show where each spent
//! its time.
//!
//! ```
//! let _request = sampler_markers::request("42");
//! {
//!     let _span = sampler_markers::span("query");
//!     sampler_markers::field("table", "users");
//! }
//! ```
//!
//! Without a recorder a marker costs a branch. Texts are copied, up to 255 bytes each. The guards
//! belong to one thread, so async code uses the feature `tracing` instead. Except on 64-bit Linux,
//! nothing here does anything.
#![deny(missing_docs)]

#[cfg(feature = "tracing")]
mod layer;
#[doc(hidden)]
pub mod layout;
#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
mod memory;
#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
mod ring;
#[cfg(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
))]
mod turn;

#[cfg(not(all(
    target_os = "linux",
    any(target_arch = "x86_64", target_arch = "aarch64")
)))]
mod ring {
    pub fn is_on() -> bool {
        false
    }

    pub fn mark(_: super::Kind, _: u64, _: &[u8], _: &[u8]) {}
}

use std::marker::PhantomData;

#[cfg(feature = "tracing")]
pub use layer::{layer, Layer};
use layout::Kind;

#[inline(always)]
fn mark(kind: Kind, first: &str, second: &str) {
    if ring::is_on() {
        ring::mark(kind, 0, first.as_bytes(), second.as_bytes());
    }
}

/// An open span, which ends when this is dropped.
#[must_use = "the span ends when this is dropped"]
#[derive(Debug)]
pub struct Span(PhantomData<*const ()>);

/// An open request, which ends when this is dropped.
#[must_use = "the request ends when this is dropped"]
#[derive(Debug)]
pub struct Request(PhantomData<*const ()>);

impl Drop for Span {
    #[inline]
    fn drop(&mut self) {
        mark(Kind::End, "", "");
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        mark(Kind::RequestEnd, "", "");
    }
}

/// Begins a span inside the one that is open on this thread.
#[inline]
pub fn span(name: &str) -> Span {
    mark(Kind::Begin, name, "");
    Span(PhantomData)
}

/// Begins a tree of spans under an id.
#[inline]
pub fn request(id: &str) -> Request {
    mark(Kind::RequestBegin, id, "");
    Request(PhantomData)
}

/// Adds data to the open span or request.
#[inline]
pub fn field(key: &str, value: &str) {
    mark(Kind::Field, key, value);
}

/// Says that the open span or request failed.
#[inline]
pub fn fail(reason: &str) {
    mark(Kind::Fail, reason, "");
}

/// A point that starts a new section.
#[inline]
pub fn section(name: &str) {
    mark(Kind::Section, name, "");
}

/// A point, whose time runs to this thread's next one.
#[inline]
pub fn point(name: &str) {
    mark(Kind::Point, name, "");
}

/// A point whose time is waiting, in a section of its own.
#[inline]
pub fn wait(name: &str) {
    mark(Kind::Wait, name, "");
}
