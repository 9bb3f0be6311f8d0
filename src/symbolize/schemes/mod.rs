//! The naming schemes of the languages that no library demangles.

pub mod ada;
pub mod dlang;
pub mod ocaml;
