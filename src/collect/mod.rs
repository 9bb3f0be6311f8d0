//! Owns the pipeline from inputs to file: follows tasks and their mappings over time, unwinds, names and writes.

mod code;
pub mod collector;
mod generated;
mod locate;
mod modules;
pub mod output;
mod pipeline;
mod recover;
mod space;
mod stacks;
mod tasks;

pub use collector::Settings;
pub use output::Gauges;
pub use pipeline::Pipeline;
