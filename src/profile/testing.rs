//! Writes small recordings with fixed contents, for tests.

use std::path::Path;

use super::*;

/// Frames are written `function:line`, or `outer:3>inlined:9`. Each is in the module `app` and in a file named after its
/// function, unless it starts with another module's name, as in `libc.so.6!read`.
pub struct Draft {
    pub run: Run,
    pub progress: Progress,
    tables: Tables,
    names: Names,
    frames: Vec<String>,
    samples: Samples,
}

fn position_or_push<T: PartialEq>(items: &mut Vec<T>, item: T) -> usize {
    items.iter().position(|known| *known == item).unwrap_or_else(|| {
        items.push(item);
        items.len() - 1
    })
}

impl Draft {
    pub fn new(events: &[&str]) -> Self {
        let event = |name: &&str| match *name {
            "cpu-clock" => {
                Event { name: (*name).into(), unit: Unit::Nanoseconds, rate: Rate::Hertz(1000), precision: None }
            }
            _ => Event { name: (*name).into(), unit: Unit::Count, rate: Rate::Hertz(1000), precision: Some(0) },
        };
        let run = Run { target: "./app".into(), events: events.iter().map(event).collect(), ..Run::default() };
        let (tables, names, frames, samples) = Default::default();
        Self { run, progress: Progress { finished: true, ..Progress::default() }, tables, names, frames, samples }
    }

    fn frame(&mut self, text: &str) -> FrameId {
        let frame = FrameId::new(position_or_push(&mut self.frames, text.to_owned()));
        if frame.index() < self.tables.frames.len() {
            return frame;
        }
        let (module, chain) = text.split_once('!').unwrap_or(("app", text));
        let kind = if module == "[kernel]" { ModuleKind::Kernel } else { ModuleKind::File };
        let module = ModuleId::new(position_or_push(
            &mut self.tables.modules,
            Module { path: module.into(), ..Module::special(kind) },
        ));
        self.names
            .sources
            .push((module, NameSource { description: "DWARF".into(), has_lines: true, problems: Vec::new() }));
        self.tables.frames.push(Frame { module, address: frame.0.into() });
        let location = |level: &str| {
            let (name, line) =
                level.rsplit_once(':').and_then(|(name, line)| Some((name, line.parse().ok()?))).unwrap_or((level, 0));
            let path = if name.starts_with("std::") {
                "/usr/include/c++/vector".into()
            } else {
                format!("/src/{name}.c").into()
            };
            let file = (line > 0)
                .then(|| FileId::new(position_or_push(&mut self.names.files, SourceFile { path, fingerprint: None })));
            let function = Function {
                module,
                name: name.into(),
                file,
                line: line.min(1),
                variant: 0,
                named: !name.contains("+0x"),
            };
            Location { function: FunctionId::new(position_or_push(&mut self.names.functions, function)), file, line }
        };
        let chain: Vec<_> = chain.rsplit('>').map(location).collect();
        self.names.push(frame, &chain);
        frame
    }

    fn stack(&mut self, cut: Option<Cut>, frames: &[&str]) -> StackId {
        frames.iter().fold(cut.map_or(Ending::Complete, Ending::Cut).root(), |parent, text| {
            let frame = Some(self.frame(text));
            StackId::new(Ending::ROOTS + position_or_push(&mut self.tables.nodes, Node { parent, frame }))
        })
    }

    /// Recovers the last sample's stack, which was cut.
    pub fn join_last(&mut self, callers: &[&str]) {
        let callers = self.stack(None, callers);
        let (stack, anchor) = (&mut self.samples.0.last_mut().unwrap().stack, Ending::ROOTS + self.tables.nodes.len());
        self.tables.nodes.push(Node { parent: std::mem::replace(stack, StackId::new(anchor)), frame: None });
        self.tables.joins.push((*stack, callers));
    }

    /// Adds `count` samples of a million each, a millisecond apart. `stack` is root first; `None` is a complete one.
    pub fn add(&mut self, thread: &str, event: u16, cut: Option<Cut>, stack: &[&str], count: u64) -> &mut Self {
        let process =
            ProcessId::new(position_or_push(&mut self.tables.processes, Process { pid: 100, name: "app".into() }));
        let tid = 100 + thread.len() as i32;
        let thread =
            ThreadId::new(position_or_push(&mut self.tables.threads, Thread { process, tid, name: thread.into() }));
        let stack = self.stack(cut, stack);
        for _ in 0..count {
            self.samples.0.push(Sample {
                time: self.progress.elapsed,
                weight: 1_000_000,
                thread,
                stack,
                cpu: thread.0,
                event,
                wait: None,
            });
            self.progress.elapsed += 1_000_000;
        }
        self
    }

    /// Gives the last `count` samples another weight.
    pub fn reweigh(&mut self, count: usize, weight: u64) {
        self.samples.0.iter_mut().rev().take(count).for_each(|sample| sample.weight = weight);
    }

    /// `more` can append to the file before it is read.
    pub fn open_with(self, more: impl FnOnce(&mut Writer<&std::fs::File>)) -> anyhow::Result<Profile> {
        let file = tempfile::tempfile().unwrap();
        let mut writer = Writer::new(&file).unwrap();
        let Self { run, progress, tables, names, samples, .. } = self;
        for chunk in [
            Chunk::Run(run),
            Chunk::Tables(tables),
            Chunk::Samples(samples),
            Chunk::Names(names),
            Chunk::Progress(progress),
        ] {
            writer.write(&chunk).unwrap();
        }
        more(&mut writer);
        Profile::from_file(Path::new("sampler.data"), file)
    }

    pub fn open(self) -> Profile {
        self.open_with(|_| {}).unwrap()
    }
}

mod tests {
    use proptest::prelude::*;

    use super::super::chunk::{MUST_UNDERSTAND, kind};
    use super::*;

    fn draft() -> Draft {
        let mut draft = Draft::new(&["cpu-clock"]);
        draft.add("main", 0, None, &["main:2", "work:5"], 3);
        draft
    }

    #[test]
    fn an_unknown_chunk_is_skipped_unless_it_must_be_understood() {
        let with = |kind| draft().open_with(|writer| writer.write_raw(kind, b"from the future").unwrap());
        assert_eq!(with(99).unwrap().recordings[0].damaged_at, None);
        assert!(format!("{:#}", with(MUST_UNDERSTAND | 99).err().unwrap()).contains("kind (99)"));
    }

    #[test]
    fn the_last_name_wins() {
        let mut later = Draft::new(&[]);
        later.frame("better:7");
        later.names.restarts = true;
        let profile = draft().open_with(|writer| writer.write(&Chunk::Names(later.names)).unwrap()).unwrap();
        let name = |frame| profile.function(profile.locations(FrameId(frame))[0].function).name.to_string();
        assert_eq!([name(0), name(1)], ["better", "work"]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn whatever_a_chunk_holds_every_id_that_is_read_is_valid(
            kind in prop::sample::select(vec![kind::TABLES, kind::SAMPLES, kind::NAMES, kind::PROGRESS]),
            content in prop::collection::vec(prop_oneof![6 => 0..3_u8, 1 => any::<u8>()], 0..40),
        ) {
            let profile = draft().open_with(|writer| writer.write_raw(kind, &content).unwrap()).unwrap();
            let mut count = 0;
            let _ = profile.for_each_sample(0, 1, |sample| {
                count += 1;
                profile.process_of(sample.thread);
                profile.verdict(sample.stack, true);
                for location in profile.frames_of(sample.stack, true).flat_map(|frame| profile.locations(frame)) {
                    assert!(profile.function(location.function).module.index() < profile.modules.len());
                }
            });
            prop_assert!(count >= 3);
        }
    }
}
