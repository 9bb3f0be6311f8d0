//! Resolves frames module by module, and gathers the results as [`Names`] for the recording.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::namer::ModuleNamer;
use super::{Identity, Level, Named, Search, jit};
use crate::profile::{
    Callee, Chain, FileId, Fingerprint, FrameId, Function, FunctionId, Location, ModuleId,
    NameSource, Names, SourceFile,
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
        for (&(frame, _), Named { chain, called }) in
            frames.iter().zip(&namer.name(frames, &self.search))
        {
            if chain.iter().any(|level| level.function.named) || !has_name(frame) {
                let (output, fingerprint) = (&mut self.output, |path: &_| namer.fingerprint(path));
                let callee = called.as_ref().map(|called| Callee {
                    code: output.function_id(id, &called.code, &fingerprint),
                    called: output.function_id(id, &called.function, &fingerprint),
                    has_its_lines: called.has_its_lines,
                });
                output.push(frame, id, chain, callee, &fingerprint);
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
            self.output.push(*frame, id, &[level], None, &|_| None);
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

type Fingerprinter<'a> = &'a dyn Fn(&Text) -> Option<Fingerprint>;

impl Output {
    fn push(
        &mut self,
        frame: FrameId,
        module: ModuleId,
        chain: &[Level],
        callee: Option<Callee>,
        fingerprint: Fingerprinter<'_>,
    ) {
        for level in chain {
            let location = Location {
                function: self.function_id(module, &level.function, fingerprint),
                file: self.file_id(&level.file, fingerprint),
                line: level.line,
            };
            self.names.locations.push(location);
        }
        let depth = chain.len() as u32;
        self.names.chains.push(Chain {
            frame,
            depth,
            callee,
        });
    }

    fn file_id(
        &mut self,
        path: &Option<Rc<Text>>,
        fingerprint: Fingerprinter<'_>,
    ) -> Option<FileId> {
        let next = FileId::new(self.files.len());
        Some(*self.files.entry(path.clone()?).or_insert_with_key(|path| {
            self.names.files.push(SourceFile {
                path: Text::clone(path),
                fingerprint: fingerprint(path),
            });
            next
        }))
    }

    fn function_id(
        &mut self,
        module: ModuleId,
        identity: &Rc<Identity>,
        fingerprint: Fingerprinter<'_>,
    ) -> FunctionId {
        let (key, next) = (
            (module, identity.clone()),
            FunctionId::new(self.functions.len()),
        );
        if let Some(&known) = self.functions.get(&key) {
            return known;
        }
        let Identity {
            name,
            file,
            line,
            variant,
            named,
            particulars,
        } = Identity::clone(identity);
        let file = self.file_id(&file, fingerprint);
        self.names.functions.push(Function {
            module,
            name,
            file,
            line,
            variant,
            named,
            particulars,
        });
        self.functions.insert(key, next);
        next
    }
}
