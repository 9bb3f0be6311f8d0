//! Reopens a module's code for disassembly, with names for the addresses that were never sampled.

use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::demangle::demangle;
use super::module::Resolver;
use super::sharing::Sharing;
use super::{Binary, Search};
use crate::address::LinkAddress;
use crate::elf::Image;
use crate::merge_mark::unmarked;
use crate::profile::{Module, ModuleKind};
use crate::text::Text;

pub struct Listing<'a> {
    resolver: Resolver,
    sharing: Sharing,
    search: &'a Search,
    slots: FxHashMap<LinkAddress, Text>,
}

impl<'a> Listing<'a> {
    /// The error says why the code that ran can't be had.
    pub fn open(module: &Module, search: &'a Search) -> Result<Self, String> {
        let binary = match module.kind {
            ModuleKind::File => search.code_and_names(module)?,
            ModuleKind::Vdso => Binary::own_vdso()
                .ok()
                .filter(|own| own.image.build_id() == module.build_id)
                .ok_or("it is from another kernel")?,
            ModuleKind::UnreadFile => {
                return Err(format!(
                    "{} couldn't be read while it was recorded",
                    module.path
                ));
            }
            ModuleKind::Kernel
            | ModuleKind::Jit
            | ModuleKind::Unknown
            | ModuleKind::NoStack
            | ModuleKind::Instrumentation => {
                return Err(format!("the code of {} is in no file", module.path));
            }
        };
        let slots = binary
            .image
            .slot_targets()
            .into_iter()
            .map(|(slot, name)| (slot, demangle(name)))
            .collect();
        Ok(Self {
            resolver: Resolver::new(Arc::new(binary), module.name(), search),
            sharing: Sharing::default(),
            search,
            slots,
        })
    }

    pub fn image(&self) -> &Image {
        &self.resolver.binary().image
    }

    pub fn extent(&self, address: LinkAddress) -> Option<Range<LinkAddress>> {
        self.resolver.extent(address)
    }

    /// The function at `address`, or the one that a slot of the global offset table there leads to.
    pub fn name(&mut self, address: LinkAddress) -> Option<Text> {
        if !self.image().is_code(address) {
            return self.slots.get(&address).cloned();
        }
        self.sharing
            .chain(&mut self.resolver, address, self.search)
            .pop()
            .map(|level| level.function.name.clone())
    }

    /// The file and line of `address` in the function called `name`, which may have been inlined
    /// there.
    pub fn line(&mut self, address: LinkAddress, name: &Text) -> Option<(Text, u32)> {
        let level = self
            .sharing
            .chain(&mut self.resolver, address, self.search)
            .into_iter()
            .rfind(|level| {
                level.function.name == *name
                    || unmarked(&level.function.name).as_ref() == Some(name)
            })?;
        Some((Text::clone(&*level.file?), level.line)).filter(|_| level.line != 0)
    }
}
