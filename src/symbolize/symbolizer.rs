//! Resolves frames module by module, and gathers the results as [`Names`] for the recording.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::namer::ModuleNamer;
use super::{Identity, Level, Search, jit};
use crate::profile::{
    FileId, Fingerprint, FrameId, Function, FunctionId, Location, ModuleId, NameSource, Names,
    SourceFile,
};
use crate::text::Text;

/// The ids that it gives to files and functions count from zero.
pub struct Symbolizer {
    search: Search,
    /// What the recording has been told of each module.
    reported: FxHashMap<ModuleId, NameSource>,
    output: Output,
}

#[derive(Default)]
struct Output {
    names: Names,
    files: FxHashMap<Rc<Text>, FileId>,
    functions: FxHashMap<(ModuleId, Rc<Identity>), FunctionId>,
}

impl Symbolizer {
    pub fn new(search: Search) -> Self {
        Self {
            search,
            reported: FxHashMap::default(),
            output: Output::default(),
        }
    }

    pub fn search(&self) -> &Search {
        &self.search
    }

    /// A frame that `has_name` keeps it, unless a real one is found.
    pub fn name_frames(
        &mut self,
        namer: &mut ModuleNamer,
        id: ModuleId,
        frames: &[(FrameId, u64)],
        has_name: impl Fn(FrameId) -> bool,
    ) {
        for (&(frame, _), chain) in frames.iter().zip(&namer.name(frames, &self.search)) {
            if chain.iter().any(|level| level.function.named) || !has_name(frame) {
                self.output
                    .push(frame, id, chain, |path| namer.fingerprint(path));
            }
        }
        self.report(id, namer.describe());
    }

    fn report(&mut self, id: ModuleId, source: NameSource) {
        if self.reported.insert(id, source.clone()).as_ref() != Some(&source) {
            log::debug!("the names of module {}: {}", id.0, source.description);
            self.output.names.sources.push((id, source));
        }
    }

    /// Names frames of generated code as its runtime did. `None` is code that the runtime said
    /// nothing about.
    pub fn name_generated(&mut self, id: ModuleId, frames: &[(FrameId, Option<Text>)]) {
        for (frame, name) in frames {
            let level = name.as_ref().map_or_else(jit::unnamed, jit::describe);
            self.output.push(*frame, id, &[level], |_| None);
        }
        let description = match frames.iter().any(|(_, name)| name.is_some()) {
            true => "the runtime's perf map or jitdump",
            false => "none: the runtime wrote no perf map or jitdump",
        };
        if self
            .reported
            .get(&id)
            .is_none_or(|reported| reported.description.starts_with("none"))
        {
            self.report(
                id,
                NameSource {
                    description: description.to_owned(),
                    ..NameSource::default()
                },
            );
        }
    }

    /// Replaces what the last [`Self::name_frames`] said about its module's names by `known`, if
    /// that is given.
    pub(super) fn amend_source(
        &mut self,
        id: ModuleId,
        known: Option<&NameSource>,
        problems: Vec<String>,
    ) {
        let Some((_, source)) = self
            .output
            .names
            .sources
            .last_mut()
            .filter(|(last, _)| *last == id)
        else {
            return;
        };
        if let Some(known) = known {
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

impl Output {
    fn push(
        &mut self,
        frame: FrameId,
        module: ModuleId,
        chain: &[Level],
        fingerprint: impl Fn(&Text) -> Option<Fingerprint>,
    ) {
        let Self {
            names,
            files,
            functions,
        } = self;
        let mut file_id = |path: &Option<Rc<Text>>, names: &mut Names| {
            let (path, next) = (path.clone()?, FileId::new(files.len()));
            Some(*files.entry(path).or_insert_with_key(|path| {
                names.files.push(SourceFile {
                    path: Text::clone(path),
                    fingerprint: fingerprint(path),
                });
                next
            }))
        };
        let mut locations = Vec::with_capacity(chain.len());
        for level in chain {
            let next = FunctionId::new(functions.len());
            let function = *functions
                .entry((module, level.function.clone()))
                .or_insert_with(|| {
                    let Identity {
                        name,
                        file,
                        line,
                        variant,
                        named,
                    } = Identity::clone(&level.function);
                    let file = file_id(&file, names);
                    names.functions.push(Function {
                        module,
                        name,
                        file,
                        line,
                        variant,
                        named,
                    });
                    next
                });
            locations.push(Location {
                function,
                file: file_id(&level.file, names),
                line: level.line,
            });
        }
        names.push(frame, &locations);
    }
}
