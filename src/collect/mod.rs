//! Owns the pipeline from inputs to file: follows tasks and their mappings over time, unwinds, names and writes.

mod calls;
mod clock;
mod code;
pub mod collector;
mod generated;
mod import;
mod locate;
mod marks;
mod modules;
pub mod output;
mod past;
mod pipeline;
mod recover;
mod space;
mod stacks;
mod switches;
mod tasks;
mod wall;

pub use collector::Settings;
pub use import::{Import, import};
pub use output::Gauges;
pub use pipeline::Pipeline;
