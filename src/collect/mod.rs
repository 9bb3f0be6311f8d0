//! Turns inputs into segments: follows tasks and their mappings, unwinds, names, and feeds a sink.
//!
//! What becomes of an input is up to the analyses, which this knows only by their trait.

mod analysis;
mod code;
mod collector;
mod context;
mod copy;
mod finder;
mod generated;
mod generated_bytes;
mod import;
mod lifetime;
mod loaded;
mod locate;
mod modules;
mod moved;
mod naming;
mod output;
mod pipeline;
mod process;
mod recorded_machine;
mod recover;
mod segment;
mod settings;
mod space;
mod stacks;
mod status;
mod surroundings;
mod tasks;
mod unwinder;
mod writing;

pub use analysis::{Analysis, Sampled, StartAnalyses};
pub use collector::Collector;
pub use context::Context;
pub use import::{Import, import};
pub use naming::OpenModule;
pub use output::Output;
pub use pipeline::Pipeline;
pub use process::new_serial;
pub use segment::Segment;
pub use settings::Settings;
pub use status::Status;
pub use writing::Sink;
