//! Whose code a frame is, which decides its colour everywhere.

use crate::profile::{FunctionId, ModuleKind};
use crate::query::{Selection, is_system_source};

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Program,
    Library,
    Kernel,
    Generated,
    Process,
    Wait,
    /// A cut, or what was hidden.
    Gap,
}

impl Origin {
    pub fn of(selection: &Selection<'_>, id: FunctionId) -> Self {
        let Some(function) = selection.function(id) else {
            return match id {
                _ if selection.stacks.steps.is_process(id) => Self::Process,
                _ if selection.stacks.steps.is_wait(id) => Self::Wait,
                _ => Self::Gap,
            };
        };
        let module = selection.module(function.module);
        match module.kind {
            ModuleKind::Kernel => Self::Kernel,
            ModuleKind::Jit => Self::Generated,
            ModuleKind::Unknown | ModuleKind::NoStack | ModuleKind::Instrumentation => Self::Gap,
            ModuleKind::Vdso => Self::Library,
            _ if module.is_library()
                || function.file.is_some_and(|file| {
                    is_system_source(&selection.profile.files[file.index()].path)
                }) =>
            {
                Self::Library
            }
            _ => Self::Program,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Program => "program",
            Self::Library => "library",
            Self::Kernel => "kernel",
            Self::Generated => "generated",
            Self::Wait => "wait",
            Self::Process | Self::Gap => "gap",
        }
    }
}
