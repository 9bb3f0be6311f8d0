//! The model of a recording, and the file that stores it. `docs/file-format.md` describes the bytes.

mod calls;
mod chunk;
mod columns;
mod destination;
mod load;
mod marks;
mod model;
mod names;
mod samples;
mod stacks;
mod stream;
#[cfg(test)]
pub mod testing;
mod waits;

pub use calls::{Calls, Coverage, Edge, Level, Obstacle, Overhead};
pub use chunk::{Chunk, Writer};
pub use destination::{Destination, give_to_sudo_user, is_recording};
pub use load::{MOST_EVENTS, Profile, Recording};
pub use marks::{Mark, MarkFacts, Marks};
pub use model::*;
pub use names::{Fingerprint, Function, Location, NameSource, Names, SourceFile};
pub use samples::{Sample, Samples};
pub use stacks::{Cut, Ending, Node, Verdict};
pub use waits::{Cause, Placeholder, Wait, WaitKind};
