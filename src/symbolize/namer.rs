//! Names the addresses of one module, whatever kind of code that is.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use super::kernel::{RunningKernel, kernel_module};
use super::module::Resolver;
use super::{Binary, Level, RecordedKernel, Search, jit};
use crate::address::{LinkAddress, RuntimeAddress};
use crate::profile::{Fingerprint, FrameId, Module, ModuleKind, NameSource, Overhead, Placeholder};
use crate::text::Text;
use crate::{machine, untrusted};

/// Larger source files are not fingerprinted.
const LARGEST_SOURCE: u64 = 16 << 20;

pub struct ModuleNamer {
    module: Module,
    source: Source,
}

enum Source {
    Binary(Box<Resolver>),
    Kernel(Box<RunningKernel>),
    RecordedKernel(Box<super::recorded_kernel::Names>),
    /// The reason.
    Nothing(String),
}

impl ModuleNamer {
    /// `binary` is the module's file, or the reason that there is none.
    pub fn new(module: Module, binary: Result<Arc<Binary>, String>, search: &Search) -> Self {
        let source = match binary {
            Ok(binary) => Source::Binary(Box::new(Resolver::new(binary, module.name(), search))),
            Err(_) if module.kind == ModuleKind::Kernel && module == kernel_module() => {
                Source::Kernel(Box::new(RunningKernel::open()))
            }
            Err(reason) => Source::Nothing(reason),
        };
        Self { module, source }
    }

    pub fn of_recorded_kernel(module: Module, kernel: RecordedKernel) -> Self {
        Self {
            module,
            source: Source::RecordedKernel(Box::new(kernel.open())),
        }
    }

    pub(super) fn has_no_source(&self) -> bool {
        matches!(self.source, Source::Nothing(_))
    }

    /// An inline chain for each frame.
    pub(super) fn name(&mut self, frames: &[(FrameId, u64)], search: &Search) -> Vec<Vec<Level>> {
        let chains = self.resolve_all(frames, search);
        if matches!(&self.source, Source::Binary(resolver) if !resolver.is_intact()) {
            self.source =
                Source::Nothing("the file was overwritten while it was being read".to_owned());
            return self.resolve_all(frames, search);
        }
        chains
    }

    /// Neighbours share their tables, so going by address finds those in the cache.
    fn resolve_all(&mut self, frames: &[(FrameId, u64)], search: &Search) -> Vec<Vec<Level>> {
        let mut order: Vec<_> = frames
            .iter()
            .map(|&(_, address)| address)
            .zip(0..)
            .collect();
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
                vec![Level::bare(
                    Placeholder::ALL
                        .get(address as usize)
                        .map_or("[no stack]", |it| it.name()),
                    true,
                )]
            }
            (_, ModuleKind::Instrumentation) => vec![Level::bare(Overhead::name(address), true)],
            (_, ModuleKind::Jit) => vec![jit::unnamed()],
            (_, ModuleKind::Kernel | ModuleKind::Unknown) => {
                vec![Level::bare(self.module.name(), false)]
            }
            _ => vec![Level::bare(
                [
                    self.module.name().bytes(),
                    format!("+{address:#x}").as_bytes(),
                ]
                .concat(),
                false,
            )],
        }
    }

    pub(super) fn describe(&self) -> NameSource {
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
        NameSource {
            description,
            ..NameSource::default()
        }
    }

    pub(super) fn fingerprint(&self, path: &Text) -> Option<Fingerprint> {
        let Source::Binary(resolver) = &self.source else {
            return None;
        };
        let (binary, path) = (
            resolver.binary(),
            Some(path.as_path()).filter(|path| path.is_absolute())?,
        );
        let file = untrusted::open_regular(&untrusted::under(&binary.root(), path)).ok()?;
        let (source, built) = (file.metadata().ok()?, binary.image.metadata()?);
        // A binary can name any path as its source. Tell nothing about a file that its owner
        // couldn't read.
        let is_open_to_owner = source.mode() & 0o004 != 0 || source.uid() == built.uid();
        let is_as_built = machine::modified(&source) <= machine::modified(built);
        let content = (is_open_to_owner && is_as_built)
            .then(|| untrusted::read_bounded(&file, LARGEST_SOURCE))?;
        Some(Fingerprint::of(&content.ok()?))
    }
}
