//! Plans the patches that count a module's calls, and reads what they counted. Nothing here touches
//! a process.
//!
//! A function's first instructions give way to a jump. Its stub bumps a counter for the pair of
//! stub and return address, runs those instructions, and jumps back. No return address ever leads
//! into a stub, and no signal handler sees one.

mod choices;
mod coverage;
mod detour;
mod edges;
mod functions;
mod level;
mod origins;
mod patcher;
mod plan;
pub mod routines;
mod stubs;
mod survey;
mod system_calls;
pub mod table;

pub use coverage::{Level, Obstacle};
pub use edges::{Edge, Placed, Spot, edges};
pub use level::{Levels, parse_levels, refusal};
pub use plan::Plan;
pub use stubs::Place;
