//! Marks the code that several functions share, and finds which of them each call was to.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::call_text::{SourceText, spelling};
use super::demangle::demangle;
use super::module::Resolver;
use super::regions::Regions;
use super::twins::{Finder, Twins};
use super::{Called, Identity, Level, Search};
use crate::address::LinkAddress;
use crate::arch::Arch;
use crate::elf::Image;
use crate::elf::instructions::{self, Flow};
use crate::merge_mark::{marked, unmarked};
use crate::text::Text;

#[derive(Default)]
pub struct Sharing {
    regions: Regions,
    finder: Finder,
    /// By the start of the code and a name. Each calling unit has a declaration of its own, and the
    /// first stands for all.
    called: FxHashMap<(LinkAddress, Text, u32), Rc<Identity>>,
    texts: FxHashMap<Rc<Text>, Option<Rc<SourceText>>>,
}

impl Sharing {
    /// The inline chain at `address`, with marks if its code is shared.
    pub fn chain(
        &mut self,
        resolver: &mut Resolver,
        address: LinkAddress,
        search: &Search,
    ) -> Vec<Level> {
        let mut chain = self.regions.chain(resolver, address, search);
        if let Some(twins) = self.twins(resolver, address) {
            for (depth, level) in chain.iter_mut().rev().enumerate() {
                let name = match depth {
                    0 => marked(&twins.kept, &twins.others),
                    _ => marked(&level.function.name, &[]),
                };
                Rc::make_mut(&mut level.function).name = name;
            }
        }
        chain
    }

    fn twins(&mut self, resolver: &mut Resolver, address: LinkAddress) -> Option<Rc<Twins>> {
        let (sources, symbol) = resolver.sources(address)?;
        self.finder.twins(sources, &symbol)
    }

    /// If a call ends at `address`, and leads to code that isn't only the called function's.
    /// `caller` is the innermost level there.
    pub fn called(
        &mut self,
        resolver: &mut Resolver,
        address: LinkAddress,
        caller: &Level,
        search: &Search,
    ) -> Option<Called> {
        let is_rust = caller.file.as_ref()?.bytes().ends_with(b".rs");
        let target = call_target(&resolver.binary().image, address)?;
        let (sources, symbol) = resolver.sources(target)?;
        let is_single = sources.table.symbols_at(target).nth(1).is_none();
        let own = (is_rust && is_single).then(|| demangle(symbol.name));
        let spelled = is_rust
            .then(|| self.spelled(resolver, address, caller))
            .flatten();
        // Nearly every call ends here, before anything is read of the function that it leads to.
        if is_single
            && spelled
                .as_deref()
                .zip(own.as_ref())
                .is_none_or(|(spelled, own)| {
                    spelling(&own.decoded()).is_none_or(|own| own == spelled)
                })
        {
            return None;
        }
        let code = self.chain(resolver, target, search).pop()?.function;
        let twins = self.twins(resolver, target);
        let function = match (&twins, spelled) {
            (Some(twins), Some(spelled)) => by_spelling(twins, &spelled)?,
            (Some(twins), None) => resolver
                .dwarf()?
                .called_at(address)
                .filter(|it| is_among(twins, it))?,
            (None, spelled) => self.vanished(resolver, &code, caller, &spelled?)?,
        };
        let is_kept = twins
            .as_ref()
            .is_some_and(|twins| is_kept(twins, &code, &function));
        if is_kept && twins.as_ref().is_some_and(|it| it.are_redirected) {
            return None;
        }
        let function = if is_kept {
            Rc::new(Identity {
                name: unmarked(&code.name)?,
                ..Identity::clone(&code)
            })
        } else {
            let key = (target, function.name.clone(), function.variant);
            self.called.entry(key).or_insert(function).clone()
        };
        Some(Called {
            code,
            function,
            has_its_lines: is_kept && twins.is_some_and(|it| !it.have_mixed_lines),
        })
    }

    pub fn forget_sources(&mut self) {
        self.texts.clear();
    }

    fn text(&mut self, resolver: &Resolver, path: &Rc<Text>) -> Option<Rc<SourceText>> {
        let read = || {
            let text = String::from_utf8(resolver.binary().source_file(path)?).ok()?;
            Some(Rc::new(SourceText::new(text)))
        };
        self.texts.entry(path.clone()).or_insert_with(read).clone()
    }

    /// rustc describes no calls, so the name is taken from the source.
    fn spelled(
        &mut self,
        resolver: &mut Resolver,
        address: LinkAddress,
        caller: &Level,
    ) -> Option<String> {
        let text = self.text(resolver, caller.file.as_ref()?)?;
        let column = resolver.dwarf()?.column(address)?;
        text.callee_at(caller.line, column).map(str::to_owned)
    }

    /// A function that is called as `spelled` and has left no trace in the binary. It must be
    /// defined beside the caller or the code, or else it may be a variable or a renamed import.
    fn vanished(
        &mut self,
        resolver: &Resolver,
        code: &Identity,
        caller: &Level,
        spelled: &str,
    ) -> Option<Rc<Identity>> {
        let name = code.name.decoded();
        let own = spelling(&name).filter(|own| *own != spelled)?;
        let home = code.file.as_ref()?;
        (!self.text(resolver, home)?.definitions(own).is_empty()).then_some(())?;
        [home, caller.file.as_ref()?].into_iter().find_map(|file| {
            let line = match self.text(resolver, file)?.definitions(spelled)[..] {
                [] => return None,
                [line] => line,
                _ => 0,
            };
            Some(Rc::new(Identity {
                name: marked(&spelled.into(), std::slice::from_ref(&code.name)),
                file: Some(file.clone()),
                line,
                named: true,
                ..Identity::default()
            }))
        })
    }
}

/// Where the direct call leads whose last byte is at `address`.
fn call_target(image: &Image, address: LinkAddress) -> Option<LinkAddress> {
    let arch = image.arch()?;
    let start = address.plus(if arch == Arch::Aarch64 { -3 } else { -4 });
    let call = instructions::decode(arch, image.bytes_at(start)?, start)?;
    match call.flow {
        Flow::Call(target) if call.next() == address.plus(1) => target,
        _ => None,
    }
}

fn names(twins: &Twins) -> impl Iterator<Item = &Text> {
    [&twins.kept].into_iter().chain(&twins.others)
}

fn is_among(twins: &Twins, function: &Identity) -> bool {
    names(twins).any(|name| *name == function.name)
}

/// The only one that the source can call so.
fn by_spelling(twins: &Twins, spelled: &str) -> Option<Rc<Identity>> {
    let mut found = names(twins).filter(|name| spelling(&name.decoded()) == Some(spelled));
    let name = found.next().filter(|_| found.next().is_none())?;
    Some(Level::bare(name.clone(), true).function)
}

fn is_kept(twins: &Twins, code: &Identity, function: &Identity) -> bool {
    let is_overload = |other: &Text| {
        let rest = other.bytes().strip_prefix(twins.kept.bytes());
        rest.is_some_and(|rest| rest.starts_with(b"("))
    };
    let is_same =
        function.variant == code.variant && (code.variant != 0 || function.line == code.line);
    function.name == twins.kept && (is_same || !twins.others.iter().any(is_overload))
}
