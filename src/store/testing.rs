//! Writes small recordings with fixed contents, for tests.

use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::analyses::samples::SampleRow;
use crate::format::{Content, Encoder, chunk};
use crate::profile::*;

/// Frames are written `function:line`, or `outer:3>inlined:9`. Each is in the module `app` and in a
/// file named after its function, unless it starts with another module's name, as in
/// `libc.so.6!read`.
pub struct Draft {
    pub header: SegmentHeader,
    pub progress: Progress,
    tables: Tables,
    names: Names,
    frames: Vec<String>,
    samples: Vec<SampleRow>,
}

#[derive(Default)]
struct Tables {
    modules: Vec<Module>,
    processes: Vec<Process>,
    threads: Vec<Thread>,
    frames: Vec<Frame>,
    nodes: Vec<Node>,
    joins: Vec<Join>,
}

fn position_or_push<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items
        .iter()
        .position(|known| *known == item)
        .unwrap_or_else(|| {
            items.push(item);
            items.len() - 1
        })
}

impl Draft {
    pub fn new(events: &[&str]) -> Self {
        let event = |name: &&str| match *name {
            "cpu-clock" => Event {
                name: (*name).into(),
                unit: Unit::Nanoseconds,
                rate: Rate::Hertz(1000),
                precision: None,
            },
            _ => Event {
                name: (*name).into(),
                unit: Unit::Count,
                rate: Rate::Hertz(1000),
                precision: Some(0),
            },
        };
        let run = Run {
            target: "./app".into(),
            events: events.iter().map(event).collect(),
            ..Run::default()
        };
        let (tables, names, frames, samples) = Default::default();
        Self {
            header: SegmentHeader {
                run,
                ..SegmentHeader::default()
            },
            progress: Progress {
                finished: true,
                ..Progress::default()
            },
            tables,
            names,
            frames,
            samples,
        }
    }

    fn frame(&mut self, text: &str) -> FrameId {
        let frame = FrameId::new(position_or_push(&mut self.frames, text.to_owned()));
        if frame.index() < self.tables.frames.len() {
            return frame;
        }
        let (module, chain) = text.split_once('!').unwrap_or(("app", text));
        let kind = if module == "[kernel]" {
            ModuleKind::Kernel
        } else {
            ModuleKind::File
        };
        let module = ModuleId::new(position_or_push(
            &mut self.tables.modules,
            Module {
                path: module.into(),
                ..Module::special(kind)
            },
        ));
        self.names.sources.push((
            module,
            NameSource {
                description: "DWARF".into(),
                has_lines: true,
                problems: Vec::new(),
            },
        ));
        self.tables.frames.push(Frame {
            module,
            address: crc32fast::hash(text.as_bytes()).into(),
            version: 0,
        });
        let location = |level: &str| {
            let (name, line) = level
                .rsplit_once(':')
                .and_then(|(name, line)| Some((name, line.parse().ok()?)))
                .unwrap_or((level, 0));
            let path = if name.starts_with("std::") {
                "/usr/include/c++/vector".into()
            } else {
                format!("/src/{name}.c").into()
            };
            let file = (line > 0).then(|| {
                FileId::new(position_or_push(
                    &mut self.names.files,
                    SourceFile {
                        path,
                        fingerprint: None,
                    },
                ))
            });
            let function = Function {
                module,
                name: name.into(),
                file,
                line: line.min(1),
                named: !name.contains("+0x"),
                ..Function::default()
            };
            Location {
                function: FunctionId::new(position_or_push(&mut self.names.functions, function)),
                file,
                line,
            }
        };
        let chain: Vec<_> = chain.rsplit('>').map(location).collect();
        self.names.push(frame, &chain);
        frame
    }

    fn stack(&mut self, cut: Option<Cut>, frames: &[&str]) -> StackId {
        frames.iter().fold(
            cut.map_or(Ending::Complete, Ending::Cut).root(),
            |parent, text| {
                let frame = Some(self.frame(text));
                StackId::new(
                    Ending::ROOTS
                        + position_or_push(&mut self.tables.nodes, Node { parent, frame }),
                )
            },
        )
    }

    /// Recovers the last sample's stack, which was cut.
    pub fn join_last(&mut self, callers: &[&str]) {
        let callers = self.stack(None, callers);
        let (stack, anchor) = (
            &mut self.samples.last_mut().unwrap().stack,
            Ending::ROOTS + self.tables.nodes.len(),
        );
        self.tables.nodes.push(Node {
            parent: std::mem::replace(stack, StackId::new(anchor)),
            frame: None,
        });
        self.tables.joins.push(Join {
            anchor: *stack,
            callers,
        });
    }

    /// Adds `count` samples of a million each, a millisecond apart. `stack` is root first; `None`
    /// is a complete one.
    pub fn add(
        &mut self,
        thread: &str,
        event: u16,
        cut: Option<Cut>,
        stack: &[&str],
        count: u64,
    ) -> &mut Self {
        let process = ProcessId::new(position_or_push(
            &mut self.tables.processes,
            Process {
                pid: 100,
                name: "app".into(),
            },
        ));
        let tid = 100 + thread.len() as i32;
        let thread = ThreadId::new(position_or_push(
            &mut self.tables.threads,
            Thread {
                process,
                tid,
                name: thread.into(),
            },
        ));
        let stack = self.stack(cut, stack);
        for _ in 0..count {
            self.samples.push(SampleRow {
                time: self.progress.elapsed,
                weight: 1_000_000,
                thread,
                stack,
                cpu: thread.0,
                event,
            });
            self.progress.elapsed += 1_000_000;
        }
        self
    }

    /// Gives the last `count` samples another weight.
    pub fn reweigh(&mut self, count: usize, weight: u64) {
        self.samples
            .iter_mut()
            .rev()
            .take(count)
            .for_each(|sample| sample.weight = weight);
    }

    /// `more` gets a chunk of its own, at the end.
    pub fn segment(self, more: Content) -> Vec<u8> {
        let Self {
            header,
            progress,
            tables,
            names,
            samples,
            ..
        } = self;
        let (mut encoder, mut content) = (Encoder::new().unwrap(), Content::default());
        content.extend(tables.modules);
        content.extend(
            tables
                .processes
                .into_iter()
                .map(|process| ProcessRow { serial: 1, process }),
        );
        content.extend(tables.threads.into_iter().map(|thread| ThreadRow {
            serial: thread.tid as u64,
            thread,
        }));
        content.extend(tables.frames);
        content.extend(tables.nodes);
        content.extend(tables.joins);
        content.extend(samples);
        names.write(&mut content);
        write_progress(progress, &mut content);
        let chunks = [
            encoder.open_segment(header.content()),
            encoder.continue_segment(content),
            encoder.continue_segment(more),
        ];
        chunks.map(Result::unwrap).concat()
    }

    pub fn open(self) -> Profile {
        super::read(
            Path::new("sampler.data"),
            file_of(&self.segment(Content::default())),
        )
        .unwrap()
    }
}

pub fn file_of(segments: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&[&chunk::preamble(chunk::VERSION), segments].concat())
        .unwrap();
    file
}
