//! An ELF image, opened once: its identity, segments, symbols, unwind entries and instructions.

mod archive;
mod cfi;
mod copied;
mod go;
mod guarded;
mod headers;
mod image;
pub mod instructions;
mod layout;
mod linker;
mod mapping;
mod plt;
mod references;
mod symbols;
mod units;
mod unused;

pub use cfi::{Entry, Slice};
pub use copied::Copied;
pub use go::GoFunction;
pub use image::{HEAD, Image, Member, head_checksum};
pub use linker::Linker;
pub use symbols::{CodeSymbol, Symbol, without_clone_suffix};
pub use unused::Unused;
