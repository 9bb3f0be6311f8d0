//! Registers and stack bytes in; frames and the reason the walk ended out. Nothing here does I/O.
//!
//! [`Rules`] works out, once for each address, how to get from there to the caller. [`Walker`]
//! applies those rules.

mod builtin;
mod cfi;
mod chain;
mod code;
mod detour;
mod endings;
mod entries;
mod evaluate;
mod interpreter;
mod machine;
mod roots;
mod row;
mod rules;
mod scan;
mod skid;
mod step;
mod study;
mod symbolic;
mod traces;
mod walk;

pub use code::{Code, CodeAddress, Site, Step};
pub use row::Rule;
pub use rules::{KnownRows, Rules};
pub use study::{Lead, Study};
pub use symbolic::Listing;
pub use walk::{LateStep, Walk, Walker};
