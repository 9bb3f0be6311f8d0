//! Names the functions that compilers make of OpenMP regions after the function that they are
//! from, and keeps those of one function apart.
//!
//! GCC calls them `solve._omp_fn.0`, and clang `solve.omp_outlined`. Before version 17 clang has
//! just `.omp_outlined.`, as it still has `.omp_task_entry.`, and no debug information says whose
//! they are. The code that hands one to the runtime does.

use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::demangle::{demangle, is_mangled};
use super::module::Resolver;
use super::signature::signature;
use super::{Identity, Level, Search};
use crate::address::LinkAddress;
use crate::elf::{Image, Symbol, without_clone_suffix};
use crate::profile::{FunctionKind, Particulars, without_region_number};
use crate::text::Text;

/// How deep regions may nest.
const DEEPEST: u32 = 8;

/// What a module knows of its addresses, leaving regions aside.
struct Code<'a> {
    resolver: &'a mut Resolver,
    search: &'a Search,
}

impl Code<'_> {
    /// Innermost first, and never empty.
    fn chain(&mut self, address: LinkAddress) -> Vec<Level> {
        self.resolver.resolve(address, self.search)
    }

    fn symbol_start(&self, address: LinkAddress) -> Option<LinkAddress> {
        Some(self.resolver.table_at(address)?.1.range.start)
    }
}

fn is_region(symbol: &[u8]) -> bool {
    is_nameless(symbol) || symbol.contains(&b'.') && without_region_number(symbol).is_some()
}

fn is_nameless(symbol: &[u8]) -> bool {
    symbol.starts_with(b".omp_outlined.") || symbol.starts_with(b".omp_task_entry.")
}

#[derive(Clone)]
struct Outlined {
    symbol: Text,
    start: LinkAddress,
    unit: u32,
}

impl Outlined {
    /// GCC counts those of a function, and clang those of a source file.
    fn number(&self) -> u32 {
        let name = self.symbol.decoded();
        let last = name.rsplit('.').next().unwrap_or_default();
        last.parse().unwrap_or(0)
    }

    /// With `-g`, clang puts a region's body in a second function, which the first only calls.
    fn may_be_body(&self) -> bool {
        is_nameless(self.symbol.bytes()) || self.symbol.decoded().contains("_debug__")
    }
}

fn outlined_in(table: &Image) -> Vec<Outlined> {
    let is_piece = |name: &[u8]| name.windows(5).any(|it| it == b".cold");
    let symbols = table.code_symbols();
    symbols
        .filter(|it| is_region(it.name) && !is_piece(it.name))
        .map(|it| Outlined {
            symbol: without_clone_suffix(it.name).into(),
            start: it.start,
            unit: it.unit,
        })
        .collect()
}

/// Whose an outlined function is.
#[derive(Clone)]
enum Owner {
    Function {
        name: Text,
        signature: Text,
    },
    /// It is the body of the one at this position.
    Wrapper(usize),
}

#[derive(Default)]
pub struct Regions {
    /// By start, and without the pieces like `.cold`. Empty until one has been met.
    all: Vec<Outlined>,
    /// These two by position in `all`.
    owners: FxHashMap<usize, Owner>,
    identities: FxHashMap<usize, Rc<Identity>>,
}

impl Regions {
    /// The inline chain at `address`.
    pub fn chain(
        &mut self,
        resolver: &mut Resolver,
        address: LinkAddress,
        search: &Search,
    ) -> Vec<Level> {
        let mut chain = resolver.resolve(address, search);
        let found = resolver.table_at(address);
        let table = found
            .filter(|(_, it)| is_region(it.name))
            .map(|(table, _)| table.clone());
        if let Some(table) = table
            && let Some(symbol) = table.symbol(address)
        {
            if self.all.is_empty() {
                self.all = outlined_in(&table);
            }
            self.rename(&mut Code { resolver, search }, &symbol, &mut chain);
        }
        chain
    }

    /// `chain` is that of an address in `symbol`, which is a region.
    fn rename(&mut self, code: &mut Code<'_>, symbol: &Symbol<'_>, chain: &mut Vec<Level>) {
        let is_whole_of_it = |it: &Outlined| {
            it.unit == symbol.unit && it.symbol.bytes() == without_clone_suffix(symbol.name)
        };
        let at = self.at(symbol.range.start);
        let Some(at) = at.or_else(|| self.all.iter().position(is_whole_of_it)) else {
            return;
        };
        let identity = self.identity(code, at, DEEPEST);
        // The body is inlined into its wrapper, and has the line.
        let is_body = |function: &Identity| {
            is_region(function.name.bytes())
                || function.name == identity.name && function.line == identity.line
        };
        if matches!(&chain[..], [.., body, _] if is_body(&body.function)) {
            chain.pop();
        }
        if let Some(outermost) = chain.last_mut() {
            outermost.function = identity;
        }
    }

    fn at(&self, start: LinkAddress) -> Option<usize> {
        self.all.binary_search_by_key(&start, |it| it.start).ok()
    }

    fn identity(&mut self, code: &mut Code<'_>, at: usize, patience: u32) -> Rc<Identity> {
        if let Some(known) = self.identities.get(&at) {
            return known.clone();
        }
        let (name, signature) = match self.owner(code, at, patience) {
            Owner::Wrapper(wrapper) if patience > 0 => {
                return self.identity(code, wrapper, patience - 1);
            }
            Owner::Wrapper(_) => (self.all[at].symbol.clone(), Text::default()),
            Owner::Function { name, signature } => (name, signature),
        };
        let this = self.all[at].clone();
        let entry = code.chain(this.start).pop();
        let declared = entry.as_ref().map(|it| &it.function);
        let line = declared
            .filter(|it| it.line > 0 && it.particulars.kind != FunctionKind::Undeclared)
            .map(|it| it.line)
            .or_else(|| code.resolver.dwarf()?.first_line(this.start))
            .or_else(|| Some(entry.as_ref()?.line).filter(|&line| line > 0));
        // The regions of an inline function are made again in each unit that uses it. Only GCC
        // gives them the same numbers there.
        let is_gccs = this.symbol.decoded().contains("._omp_fn.");
        let number = match line {
            Some(_) if !is_gccs => 0,
            Some(_) => this.number(),
            None => this.unit.wrapping_shl(12).wrapping_add(this.number()),
        };
        let identity = Rc::new(Identity {
            name,
            file: (declared.and_then(|it| it.file.clone()))
                .or_else(|| entry.as_ref()?.file.clone()),
            line: line.unwrap_or(0),
            variant: crc32fast::hash(signature.bytes()).wrapping_add(number),
            named: true,
            particulars: Particulars {
                kind: FunctionKind::Region,
                signature,
                ..Particulars::default()
            },
        });
        self.identities.insert(at, identity.clone());
        identity
    }

    fn owner(&mut self, code: &mut Code<'_>, at: usize, patience: u32) -> Owner {
        if let Some(known) = self.owners.get(&at) {
            return known.clone();
        }
        let this = self.all[at].clone();
        let found =
            (this.may_be_body() && patience > 0).then(|| self.user(code, &this, patience - 1));
        let owner = found.flatten().unwrap_or_else(|| {
            let symbol = this.symbol.bytes();
            let stem = without_region_number(symbol).filter(|it| is_mangled(it));
            Owner::Function {
                name: demangle(stem.unwrap_or(symbol)),
                signature: stem.map(signature).unwrap_or_default(),
            }
        });
        self.owners.insert(at, owner.clone());
        owner
    }

    /// The owner, by the code that refers to `this`.
    fn user(&mut self, code: &mut Code<'_>, this: &Outlined, patience: u32) -> Option<Owner> {
        let reference = code.resolver.binary().image.reference_to(this.start)?;
        let around = code.symbol_start(reference.from).and_then(|it| self.at(it));
        if let Some(wrapper) = around.filter(|_| reference.is_call) {
            return Some(Owner::Wrapper(wrapper));
        }
        is_nameless(this.symbol.bytes()).then_some(())?;
        let region = code.chain(this.start).pop()?.function;
        let chain = code.chain(reference.from);
        let functions = || chain.iter().map(|level| &level.function);
        // The instruction can have been moved among those of another inlined function.
        let begins_above = |it: &&Rc<Identity>| it.file == region.file && it.line <= region.line;
        let function = functions().find(begins_above).or(functions().next_back())?;
        let is_outlined = is_region(function.name.bytes())
            || chain
                .last()
                .is_some_and(|it| Rc::ptr_eq(&it.function, function));
        let Some(mut outer) = around.filter(|_| is_outlined) else {
            return function.named.then(|| Owner::Function {
                name: function.name.clone(),
                signature: function.particulars.signature.clone(),
            });
        };
        for _ in 0..DEEPEST {
            match self.owner(code, outer, patience) {
                Owner::Wrapper(wrapper) => outer = wrapper,
                function => return Some(function),
            }
        }
        None
    }
}
