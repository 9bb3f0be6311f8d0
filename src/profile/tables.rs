//! The streams of the tables that every kind of data refers to: tasks, code, stacks and names.
//!
//! An entry's id is its position among the segment's rows of its stream.

use super::{
    Callee, Cause, Chain, Fingerprint, Frame, FrameId, Function, FunctionId, FunctionKind, Join,
    LifeRow, Location, Module, ModuleId, ModuleKind, NameSource, Names, Node, Process, ProcessId,
    SourceFile, Thread, ThreadId, WaitKind,
};
use crate::format::{Blocks, Columns, Content, Encoding, Row};
use crate::text::Text;

pub const TABLE_STREAMS: [&str; 16] = [
    LifeRow::STREAM,
    Module::STREAM,
    ProcessRow::STREAM,
    ThreadRow::STREAM,
    ProcessName::STREAM,
    ThreadName::STREAM,
    Frame::STREAM,
    Node::STREAM,
    Join::STREAM,
    Cause::STREAM,
    Caveat::STREAM,
    FileRow::STREAM,
    Function::STREAM,
    SourceRow::STREAM,
    ChainRow::STREAM,
    Location::STREAM,
];

impl Row for Module {
    const STREAM: &'static str = "modules";

    fn columns(columns: &mut impl Columns<Self>) {
        let kinds = &[
            (ModuleKind::File, "file"),
            (ModuleKind::UnreadFile, "unread"),
            (ModuleKind::Vdso, "vdso"),
            (ModuleKind::Kernel, "kernel"),
            (ModuleKind::Jit, "jit"),
            (ModuleKind::Unknown, "unknown"),
            (ModuleKind::NoStack, "no_stack"),
            (ModuleKind::Instrumentation, "instrumentation"),
        ];
        columns.word("kind", kinds, |row| &mut row.kind);
        columns.text("path", |row| &mut row.path);
        columns.text("id", |row| &mut row.build_id);
        columns.plain("size", |row| &mut row.size);
        columns.delta("time", |row| &mut row.modified);
        columns.plain("copy", |row| &mut row.is_copy);
        columns.plain("crc", |row| &mut row.checksum);
    }
}

#[derive(Clone, Default)]
pub struct ProcessRow {
    /// The same in each segment of a run that has this process. 0 is none.
    pub serial: u64,
    pub process: Process,
}

impl Row for ProcessRow {
    const STREAM: &'static str = "processes";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("id", |row| &mut row.serial);
        columns.delta("pid", |row| &mut row.process.pid);
        columns.text("name", |row| &mut row.process.name);
    }
}

#[derive(Clone, Default)]
pub struct ThreadRow {
    /// As for a process.
    pub serial: u64,
    pub thread: Thread,
}

impl Row for ThreadRow {
    const STREAM: &'static str = "threads";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("id", |row| &mut row.serial);
        columns.delta("process", |row| &mut row.thread.process);
        columns.delta("tid", |row| &mut row.thread.tid);
        columns.text("name", |row| &mut row.thread.name);
    }
}

/// A new name for an earlier entry.
#[derive(Clone, Default)]
pub struct ProcessName {
    pub process: ProcessId,
    pub name: Text,
}

impl Row for ProcessName {
    const STREAM: &'static str = "process_names";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("process", |row| &mut row.process);
        columns.text("name", |row| &mut row.name);
    }
}

#[derive(Clone, Default)]
pub struct ThreadName {
    pub thread: ThreadId,
    pub name: Text,
}

impl Row for ThreadName {
    const STREAM: &'static str = "thread_names";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("thread", |row| &mut row.thread);
        columns.text("name", |row| &mut row.name);
    }
}

impl Row for Frame {
    const STREAM: &'static str = "frames";
    /// With its names.
    const STORED_SIZE: u64 = 40;

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("module", |row| &mut row.module);
        columns.delta("address", |row| &mut row.address);
        columns.number("version", Encoding::Rising, |row| &mut row.version);
    }
}

impl Row for Node {
    const STREAM: &'static str = "stacks";
    const STORED_SIZE: u64 = 3;

    fn columns(columns: &mut impl Columns<Self>) {
        columns.number("parent", Encoding::Parents, |row| &mut row.parent);
        columns.plain("frame", |row| &mut row.frame);
    }
}

impl Row for Join {
    const STREAM: &'static str = "joins";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("stack", |row| &mut row.anchor);
        columns.plain("callers", |row| &mut row.callers);
    }
}

impl Row for Cause {
    const STREAM: &'static str = "causes";

    fn columns(columns: &mut impl Columns<Self>) {
        let kinds = &[
            (WaitKind::Sleep, "sleep"),
            (WaitKind::Io, "io"),
            (WaitKind::Lock, "lock"),
            (WaitKind::Child, "child"),
            (WaitKind::Preempted, "preempted"),
            (WaitKind::Other, "other"),
        ];
        columns.word("kind", kinds, |row| &mut row.kind);
        columns.text("object", |row| &mut row.object);
    }
}

/// Something that the recorder found to be missing or doubtful, for every report to repeat.
#[derive(Clone, Default)]
pub struct Caveat(pub Text);

impl Row for Caveat {
    const STREAM: &'static str = "caveats";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.text("text", |row| &mut row.0);
    }
}

#[derive(Clone, Default)]
struct FileRow {
    path: Text,
    /// Only with a fingerprint.
    size: Option<u64>,
    checksum: u32,
}

impl Row for FileRow {
    const STREAM: &'static str = "files";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.text("path", |row| &mut row.path);
        columns.plain("size", |row| &mut row.size);
        columns.plain("crc", |row| &mut row.checksum);
    }
}

impl Row for Function {
    const STREAM: &'static str = "functions";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.plain("module", |row| &mut row.module);
        columns.text("name", |row| &mut row.name);
        columns.delta("file", |row| &mut row.file);
        columns.plain("line", |row| &mut row.line);
        columns.plain("variant", |row| &mut row.variant);
        columns.plain("named", |row| &mut row.named);
        let kinds = &[
            (FunctionKind::Plain, "plain"),
            (FunctionKind::Undeclared, "undeclared"),
            (FunctionKind::Region, "region"),
            (FunctionKind::Unexamined, "unexamined"),
        ];
        columns.word("kind", kinds, |row| &mut row.particulars.kind);
        columns.text("signature", |row| &mut row.particulars.signature);
        columns.plain("column", |row| &mut row.particulars.column);
        columns.text("unit", |row| &mut row.particulars.unit);
    }
}

#[derive(Clone, Default)]
struct SourceRow {
    module: ModuleId,
    description: String,
    has_lines: bool,
    /// With NULs between them.
    problems: String,
}

impl Row for SourceRow {
    const STREAM: &'static str = "sources";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("module", |row| &mut row.module);
        columns.text("text", |row| &mut row.description);
        columns.plain("lines", |row| &mut row.has_lines);
        columns.text("problems", |row| &mut row.problems);
    }
}

#[derive(Clone, Default)]
struct ChainRow {
    frame: FrameId,
    depth: u32,
    /// The parts of a [`Callee`].
    code: Option<FunctionId>,
    called: FunctionId,
    has_its_lines: bool,
}

impl From<Chain> for ChainRow {
    fn from(chain: Chain) -> Self {
        let callee = chain.callee.unwrap_or_default();
        Self {
            frame: chain.frame,
            depth: chain.depth,
            code: chain.callee.map(|callee| callee.code),
            called: callee.called,
            has_its_lines: callee.has_its_lines,
        }
    }
}

impl From<ChainRow> for Chain {
    fn from(row: ChainRow) -> Self {
        Self {
            frame: row.frame,
            depth: row.depth,
            callee: row.code.map(|code| Callee {
                code,
                called: row.called,
                has_its_lines: row.has_its_lines,
            }),
        }
    }
}

impl Row for ChainRow {
    const STREAM: &'static str = "chains";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("frame", |row| &mut row.frame);
        columns.plain("size", |row| &mut row.depth);
        columns.plain("code", |row| &mut row.code);
        columns.plain("callee", |row| &mut row.called);
        columns.plain("lines", |row| &mut row.has_its_lines);
    }
}

impl Row for Location {
    const STREAM: &'static str = "places";

    fn columns(columns: &mut impl Columns<Self>) {
        columns.delta("function", |row| &mut row.function);
        columns.plain("file", |row| &mut row.file);
        columns.delta("line", |row| &mut row.line);
    }
}

/// The ids of files and functions count from zero again. Only format 1 has this.
#[derive(Clone, Default)]
pub struct NamesRestart;

impl Row for NamesRestart {
    const STREAM: &'static str = "names_restart";

    fn columns(_: &mut impl Columns<Self>) {}
}

impl Names {
    pub fn write(self, content: &mut Content) {
        content.extend(
            self.files
                .into_iter()
                .map(|SourceFile { path, fingerprint }| FileRow {
                    path,
                    size: fingerprint.map(|known| known.size),
                    checksum: fingerprint.map_or(0, |known| known.checksum),
                }),
        );
        content.extend(self.functions);
        content.extend(self.sources.into_iter().map(|(module, source)| SourceRow {
            module,
            description: source.description,
            has_lines: source.has_lines,
            problems: source.problems.join("\0"),
        }));
        content.extend(self.chains.into_iter().map(ChainRow::from));
        content.extend(self.locations);
    }

    /// `None` if they make no sense.
    pub(super) fn read(blocks: &mut Blocks<'_>) -> Option<Self> {
        let file = |FileRow {
                        path,
                        size,
                        checksum,
                    }| SourceFile {
            path,
            fingerprint: size.map(|size| Fingerprint { size, checksum }),
        };
        let source = |SourceRow {
                          module,
                          description,
                          has_lines,
                          problems,
                      }| {
            let problems = problems.split_terminator('\0').map(str::to_owned).collect();
            (
                module,
                NameSource {
                    description,
                    has_lines,
                    problems,
                },
            )
        };
        Some(Self {
            files: blocks.take()?.into_iter().map(file).collect(),
            functions: blocks.take()?,
            sources: blocks.take()?.into_iter().map(source).collect(),
            chains: blocks
                .take::<ChainRow>()?
                .into_iter()
                .map(Chain::from)
                .collect(),
            locations: blocks.take()?,
        })
    }
}
