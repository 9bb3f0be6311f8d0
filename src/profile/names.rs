//! The names of frames: functions, files, lines and inline chains.

use rustc_hash::FxHashMap;

use super::{FileId, FrameId, FunctionId, ModuleId};
use crate::text::Text;

/// Two functions are the same when all of this is, but for the signature.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub module: ModuleId,
    pub name: Text,
    /// Where it is defined; line 0 is unknown.
    pub file: Option<FileId>,
    pub line: u32,
    /// Tells apart namesakes that have no debug information: overloads, and statics of different
    /// files.
    pub variant: u32,
    /// False when the name is only a module and an offset.
    pub named: bool,
    pub particulars: Particulars,
}

/// What is only shown of a function to tell it from its namesakes. Empty and 0 are unknown.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Particulars {
    pub kind: FunctionKind,
    /// Like `(int) const`. An inlined copy can lack what the function's symbol says.
    pub signature: Text,
    /// Only where namesakes can share a line.
    pub column: u32,
    /// The source file of a static function, as a symbol table names it.
    pub unit: Text,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum FunctionKind {
    #[default]
    Plain,
    /// Its file and line are only those of its first code.
    Undeclared,
    /// The body of an OpenMP construct.
    Region,
    /// It was recorded in format 1, whose namesakes have nothing to be told apart by.
    Unexamined,
}

/// A function's name as people see it, where that isn't just the stored one.
#[derive(Clone)]
pub struct Label {
    pub(super) name: Text,
    /// With its detail.
    pub(super) whole: Text,
}

impl Label {
    pub fn new(name: &Text, detail: &[u8]) -> Self {
        Self {
            name: name.clone(),
            whole: [name.bytes(), detail].concat().into(),
        }
    }
}

#[derive(Default)]
pub(super) struct Labels {
    pub by_function: FxHashMap<FunctionId, Label>,
    /// They were decided together with those of other profiles.
    pub are_shared: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SourceFile {
    pub path: Text,
    /// Absent when the file wasn't there to be read, or was already newer than its binary.
    pub fingerprint: Option<Fingerprint>,
}

/// Enough to notice that a source file has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    pub size: u64,
    pub checksum: u32,
}

impl Fingerprint {
    pub fn of(content: &[u8]) -> Self {
        Self {
            size: content.len() as u64,
            checksum: crc32fast::hash(content),
        }
    }
}

/// One level of a frame's inline chain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Location {
    pub function: FunctionId,
    pub file: Option<FileId>,
    /// 0 is unknown.
    pub line: u32,
}

/// Where a module's names came from.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NameSource {
    /// For people: `DWARF`, `symbol table`, or why there is nothing.
    pub description: String,
    pub has_lines: bool,
    /// What went wrong on the way: a stale debug file, damaged DWARF.
    pub problems: Vec<String>,
}

/// Names for some frames. They replace any that those frames had.
#[derive(Clone, Debug, Default)]
pub struct Names {
    pub files: Vec<SourceFile>,
    pub functions: Vec<Function>,
    pub sources: Vec<(ModuleId, NameSource)>,
    pub chains: Vec<Chain>,
    /// Those of all the chains, one after the other.
    pub locations: Vec<Location>,
}

/// A frame, and how many locations its inline chain has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chain {
    pub frame: FrameId,
    pub depth: u32,
    pub callee: Option<Callee>,
}

/// The function that a frame calls, where the address of its code doesn't tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Callee {
    /// What that code goes by.
    pub code: FunctionId,
    pub called: FunctionId,
    /// The code's lines and inlined functions are those of the function that was called.
    pub has_its_lines: bool,
}

impl Names {
    /// `chain` is innermost first.
    pub fn push(&mut self, frame: FrameId, chain: &[Location]) {
        self.chains.push(Chain {
            frame,
            depth: chain.len() as u32,
            callee: None,
        });
        self.locations.extend(chain);
    }

    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.sources.is_empty()
    }
}
