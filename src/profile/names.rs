//! The names of frames: functions, files, lines and inline chains.

use serde::{Deserialize, Serialize};

use super::{FileId, FrameId, FunctionId, ModuleId};
use crate::text::Text;

/// Two functions are the same when all of this is.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Function {
    pub module: ModuleId,
    pub name: Text,
    /// Where it is defined; line 0 is unknown.
    pub file: Option<FileId>,
    pub line: u32,
    /// Tells apart namesakes that have no debug information: overloads, and statics of different files.
    pub variant: u32,
    /// False when the name is only a module and an offset.
    pub named: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceFile {
    pub path: Text,
    /// Absent when the file wasn't there to be read, or was already newer than its binary.
    pub fingerprint: Option<Fingerprint>,
}

/// Enough to notice that a source file has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint {
    size: u64,
    checksum: u32,
}

impl Fingerprint {
    pub fn of(content: &[u8]) -> Self {
        Self { size: content.len() as u64, checksum: crc32fast::hash(content) }
    }
}

/// One level of a frame's inline chain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Location {
    pub function: FunctionId,
    pub file: Option<FileId>,
    /// 0 is unknown.
    pub line: u32,
}

/// Where a module's names came from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NameSource {
    /// For people: `DWARF`, `symbol table`, or why there is nothing.
    pub description: String,
    pub has_lines: bool,
    /// What went wrong on the way: a stale debug file, damaged DWARF.
    pub problems: Vec<String>,
}

/// Names for some frames. They replace any that those frames had.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Names {
    /// The ids of files and functions count from zero again, as they do when another resolver takes over.
    pub restarts: bool,
    pub files: Vec<SourceFile>,
    pub functions: Vec<Function>,
    pub sources: Vec<(ModuleId, NameSource)>,
    frames: Vec<FrameId>,
    /// How many entries of the three columns below each frame has.
    depths: Vec<u32>,
    location_functions: Vec<i32>,
    location_files: Vec<u32>,
    location_lines: Vec<i32>,
    #[serde(skip)]
    last: (u32, u32),
}

impl Names {
    /// `chain` is innermost first.
    pub fn push(&mut self, frame: FrameId, chain: &[Location]) {
        self.frames.push(frame);
        self.depths.push(chain.len() as u32);
        for location in chain {
            self.location_functions.push(location.function.0.wrapping_sub(self.last.0) as i32);
            self.location_files.push(location.file.map_or(0, |file| file.0 + 1));
            self.location_lines.push(location.line.wrapping_sub(self.last.1) as i32);
            self.last = (location.function.0, location.line);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty() && self.sources.is_empty()
    }

    /// Each frame with the length of its chain.
    pub(super) fn frames(&self) -> impl Iterator<Item = (FrameId, u32)> {
        self.frames.iter().copied().zip(self.depths.iter().copied())
    }

    /// All the chains, one after the other.
    pub(super) fn locations(&self) -> impl Iterator<Item = Location> {
        let columns = self.location_functions.iter().zip(&self.location_files).zip(&self.location_lines);
        columns.scan((0_u32, 0_u32), |last, ((&function, &file), &line)| {
            *last = (last.0.wrapping_add_signed(function), last.1.wrapping_add_signed(line));
            Some(Location { function: FunctionId(last.0), file: file.checked_sub(1).map(FileId), line: last.1 })
        })
    }
}
