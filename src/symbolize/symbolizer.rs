//! Resolves frames module by module, and gathers the results as [`Names`] for the recording.

use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::kernel::{RunningKernel, kernel_module};
use super::module::Resolver;
use super::{Binary, Identity, Level, RecordedKernel, Search, jit};
use crate::address::{LinkAddress, RuntimeAddress};
use crate::profile::{
    FileId, Fingerprint, FrameId, Function, FunctionId, Location, Module, ModuleId, ModuleKind, NameSource, Names,
    Overhead, Placeholder, SourceFile,
};
use crate::text::Text;
use crate::{machine, untrusted};

/// Larger source files are not fingerprinted.
const LARGEST_SOURCE: u64 = 16 << 20;

pub struct Symbolizer {
    search: Search,
    modules: FxHashMap<ModuleId, Entry>,
    output: Output,
}

struct Entry {
    module: Module,
    source: Source,
    /// What the recording has been told.
    reported: Option<NameSource>,
}

enum Source {
    Binary(Box<Resolver>),
    Kernel(Box<RunningKernel>),
    RecordedKernel(Box<super::recorded_kernel::Names>),
    /// The reason.
    Nothing(String),
}

#[derive(Default)]
struct Output {
    names: Names,
    files: FxHashMap<Rc<Text>, FileId>,
    functions: FxHashMap<(ModuleId, Rc<Identity>), FunctionId>,
}

impl Symbolizer {
    pub fn new(search: Search) -> Self {
        let mut output = Output::default();
        output.names.restarts = true;
        Self { search, modules: FxHashMap::default(), output }
    }

    pub(super) fn search(&self) -> &Search {
        &self.search
    }

    /// `binary` is the module's file, or the reason that there is none.
    pub fn add_module(&mut self, id: ModuleId, module: Module, binary: Result<Arc<Binary>, String>) {
        let source = match binary {
            Ok(binary) => Source::Binary(Box::new(Resolver::new(binary, module.name(), &self.search))),
            Err(_) if module.kind == ModuleKind::Kernel && module == kernel_module() => {
                Source::Kernel(Box::new(RunningKernel::open()))
            }
            Err(reason) => Source::Nothing(reason),
        };
        self.modules.insert(id, Entry { module, source, reported: None });
    }

    pub fn use_kernel(&mut self, id: ModuleId, kernel: RecordedKernel) {
        self.modules.entry(id).and_modify(|entry| entry.source = Source::RecordedKernel(Box::new(kernel.open())));
    }

    /// A frame that `has_name` keeps it, unless a real one is found.
    pub fn name_frames(&mut self, id: ModuleId, frames: &[(FrameId, u64)], has_name: impl Fn(FrameId) -> bool) {
        let Some(entry) = self.modules.get_mut(&id) else { return };
        let mut chains = entry.resolve_all(frames, &self.search);
        if matches!(&entry.source, Source::Binary(resolver) if !resolver.is_intact()) {
            entry.source = Source::Nothing("the file was overwritten while it was being read".to_owned());
            chains = entry.resolve_all(frames, &self.search);
        }
        for (&(frame, _), chain) in frames.iter().zip(&chains) {
            if chain.iter().any(|level| level.function.named) || !has_name(frame) {
                self.output.push(frame, id, chain, |path| entry.fingerprint(path));
            }
        }
        let source = entry.describe();
        if entry.reported.as_ref() != Some(&source) {
            self.output.names.sources.push((id, source.clone()));
            entry.reported = Some(source);
        }
    }

    /// Names frames of generated code as its runtime did. `None` is code that the runtime said nothing about.
    pub fn name_generated(&mut self, id: ModuleId, frames: &[(FrameId, Option<Text>)]) {
        for (frame, name) in frames {
            let level = name.as_ref().map_or_else(jit::unnamed, jit::describe);
            self.output.push(*frame, id, &[level], |_| None);
        }
        let description = match frames.iter().any(|(_, name)| name.is_some()) {
            true => "the runtime's perf map or jitdump",
            false => "none: the runtime wrote no perf map or jitdump",
        };
        let source = NameSource { description: description.to_owned(), ..NameSource::default() };
        if let Some(entry) = self.modules.get_mut(&id)
            && entry
                .reported
                .as_ref()
                .is_none_or(|reported| reported.description.starts_with("none") && *reported != source)
        {
            self.output.names.sources.push((id, source.clone()));
            entry.reported = Some(source);
        }
    }

    /// Keeps what the recording says about a module's names, unless the last [`Self::name_frames`] found a file to use.
    pub(super) fn prefer_source(&mut self, id: ModuleId, known: Option<&NameSource>, problems: Vec<String>) {
        let found_nothing = self.modules.get(&id).is_some_and(|entry| matches!(entry.source, Source::Nothing(_)));
        let Some((_, source)) = self.output.names.sources.last_mut().filter(|(last, _)| *last == id) else { return };
        if let Some(known) = known.filter(|_| found_nothing) {
            source.clone_from(known);
        }
        if !source.has_lines {
            source.problems.extend(problems);
        }
    }

    /// The names resolved since the last call.
    pub fn take(&mut self) -> Names {
        std::mem::take(&mut self.output.names)
    }
}

impl Entry {
    /// Neighbours share their tables, so going by address finds those in the cache.
    fn resolve_all(&mut self, frames: &[(FrameId, u64)], search: &Search) -> Vec<Vec<Level>> {
        let mut order: Vec<_> = frames.iter().map(|&(_, address)| address).zip(0..).collect();
        order.sort_unstable();
        let mut chains: Vec<_> = frames.iter().map(|_| Vec::new()).collect();
        for (address, index) in order {
            chains[index] = self.resolve(address, search);
        }
        chains
    }

    fn resolve(&mut self, address: u64, search: &Search) -> Vec<Level> {
        match (&mut self.source, self.module.kind) {
            (Source::Binary(resolver), _) => resolver.resolve(LinkAddress(address), search),
            (Source::Kernel(symbols), _) => vec![symbols.resolve(RuntimeAddress(address))],
            (Source::RecordedKernel(names), _) => vec![names.resolve(RuntimeAddress(address))],
            (_, ModuleKind::NoStack) => {
                vec![Level::bare(Placeholder::ALL.get(address as usize).map_or("[no stack]", |it| it.name()), true)]
            }
            (_, ModuleKind::Instrumentation) => vec![Level::bare(Overhead::name(address), true)],
            (_, ModuleKind::Jit) => vec![jit::unnamed()],
            (_, ModuleKind::Kernel | ModuleKind::Unknown) => vec![Level::bare(self.module.name(), false)],
            _ => vec![Level::bare([self.module.name().bytes(), format!("+{address:#x}").as_bytes()].concat(), false)],
        }
    }

    fn describe(&self) -> NameSource {
        let description = match &self.source {
            Source::Binary(resolver) => return resolver.describe(),
            Source::Kernel(symbols) => symbols.describe(),
            Source::RecordedKernel(names) => names.describe(),
            Source::Nothing(_) if self.module.kind == ModuleKind::NoStack => {
                "stands for frames that couldn't be had".to_owned()
            }
            Source::Nothing(_) if self.module.kind == ModuleKind::Instrumentation => {
                "stands for the code that --calls adds".to_owned()
            }
            Source::Nothing(reason) => format!("none: {reason}"),
        };
        NameSource { description, ..NameSource::default() }
    }

    fn fingerprint(&self, path: &Text) -> Option<Fingerprint> {
        let Source::Binary(resolver) = &self.source else { return None };
        let (binary, path) = (resolver.binary(), Some(path.as_path()).filter(|path| path.is_absolute())?);
        let file = untrusted::open_regular(&untrusted::under(&binary.root(), path)).ok()?;
        let (source, built) = (file.metadata().ok()?, binary.image.metadata()?);
        // A binary can name any path as its source. Tell nothing about a file that its owner couldn't read.
        let is_open_to_owner = source.mode() & 0o004 != 0 || source.uid() == built.uid();
        let is_as_built = machine::modified(&source) <= machine::modified(built);
        let content = (is_open_to_owner && is_as_built).then(|| untrusted::read_bounded(&file, LARGEST_SOURCE))?;
        Some(Fingerprint::of(&content.ok()?))
    }
}

impl Output {
    fn push(
        &mut self,
        frame: FrameId,
        module: ModuleId,
        chain: &[Level],
        fingerprint: impl Fn(&Text) -> Option<Fingerprint>,
    ) {
        let Self { names, files, functions } = self;
        let mut file_id = |path: &Option<Rc<Text>>, names: &mut Names| {
            let (path, next) = (path.clone()?, FileId::new(files.len()));
            Some(*files.entry(path).or_insert_with_key(|path| {
                names.files.push(SourceFile { path: Text::clone(path), fingerprint: fingerprint(path) });
                next
            }))
        };
        let mut locations = Vec::with_capacity(chain.len());
        for level in chain {
            let next = FunctionId::new(functions.len());
            let function = *functions.entry((module, level.function.clone())).or_insert_with(|| {
                let Identity { name, file, line, variant, named } = Identity::clone(&level.function);
                let file = file_id(&file, names);
                names.functions.push(Function { module, name, file, line, variant, named });
                next
            });
            locations.push(Location { function, file: file_id(&level.file, names), line: level.line });
        }
        names.push(frame, &locations);
    }
}
