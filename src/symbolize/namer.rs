//! Names the addresses of one module, whatever kind of code that is.

use std::sync::Arc;

use super::kernel::{RunningKernel, kernel_module};
use super::module::Resolver;
use super::sharing::Sharing;
use super::{Binary, Level, Named, RecordedKernel, Search, jit};
use crate::address::{LinkAddress, RuntimeAddress};
use crate::profile::{Fingerprint, FrameId, Module, ModuleKind, NameSource, Overhead, Placeholder};
use crate::text::Text;

pub struct ModuleNamer {
    module: Module,
    source: Source,
    sharing: Sharing,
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
        Self {
            module,
            source,
            sharing: Sharing::default(),
        }
    }

    pub fn of_recorded_kernel(module: Module, kernel: RecordedKernel) -> Self {
        Self {
            module,
            source: Source::RecordedKernel(Box::new(kernel.open())),
            sharing: Sharing::default(),
        }
    }

    pub(super) fn has_no_source(&self) -> bool {
        matches!(self.source, Source::Nothing(_))
    }

    /// In the order of `frames`.
    pub(super) fn name(&mut self, frames: &[(FrameId, u64)], search: &Search) -> Vec<Named> {
        let chains = self.resolve_all(frames, search);
        if matches!(&self.source, Source::Binary(resolver) if !resolver.is_intact()) {
            self.source =
                Source::Nothing("the file was overwritten while it was being read".to_owned());
            return self.resolve_all(frames, search);
        }
        chains
    }

    /// Neighbours share their tables, so going by address finds those in the cache.
    fn resolve_all(&mut self, frames: &[(FrameId, u64)], search: &Search) -> Vec<Named> {
        let mut order: Vec<_> = frames
            .iter()
            .map(|&(_, address)| address)
            .zip(0..)
            .collect();
        order.sort_unstable();
        let mut chains: Vec<_> = frames.iter().map(|_| Named::default()).collect();
        for (address, index) in order {
            let chain = self.resolve(address, search);
            let called = match (&mut self.source, chain.first()) {
                (Source::Binary(resolver), Some(level)) => {
                    self.sharing
                        .called(resolver, LinkAddress(address), level, search)
                }
                _ => None,
            };
            chains[index] = Named { chain, called };
        }
        self.sharing.forget_sources();
        chains
    }

    fn resolve(&mut self, address: u64, search: &Search) -> Vec<Level> {
        match (&mut self.source, self.module.kind) {
            (Source::Binary(resolver), _) => {
                self.sharing.chain(resolver, LinkAddress(address), search)
            }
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
            Source::Nothing(_) if self.module.path == Placeholder::NotSampled.name().into() => {
                "stands for what was counted without a sample".to_owned()
            }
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
        Some(Fingerprint::of(&resolver.binary().source_file(path)?))
    }
}
