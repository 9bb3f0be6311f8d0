//! Turns a selection into tables, trees, pictures and other tools' formats.

mod activity;
mod advice;
pub mod annotate;
mod call_graph;
mod call_tree;
mod callers;
mod calls;
mod catalog;
mod commands;
mod costs;
pub mod diff;
pub mod export;
mod findings;
mod flamegraph;
mod groups;
mod hotspot;
mod marks;
mod missing_names;
mod missing_time;
mod origin;
pub mod page;
mod process_tree;
mod quality;
pub mod render;
mod report;
mod shape;
mod shortcomings;
mod sort_keys;
pub mod stat;
mod summary;
mod table;
#[cfg(test)]
mod tests;
mod tree;
mod waits;

pub use advice::{Advice, Shows};
pub use calls::problems as call_problems;
pub use catalog::{Answer, Query, View};
pub use commands::about_secrets;
pub use findings::Findings;
pub use flamegraph::{differential, flamegraph};
pub use quality::verdict;
pub use report::Report;
pub use shape::{By, Shape, Sort, SortKey};
pub use shortcomings::{about_recordings, advise};
pub use summary::extracts;
