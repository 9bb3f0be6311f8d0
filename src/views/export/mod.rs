//! Writes a profile in the formats of other tools.

mod cpu_time;
mod firefox;
mod folded;
mod json;
mod pprof;
mod script;
mod speedscope;
mod timeline;

pub use firefox::firefox;
pub use folded::folded;
pub use pprof::pprof;
pub use script::script;
pub use speedscope::speedscope;
