//! The modules that have been mapped, each with what is known of the addresses sampled in it.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::locate;
use super::output::Output;
use super::past::Past;
use super::space::{Backing, Mapping};
use crate::address::{FileOffset, LinkAddress, RuntimeAddress};
use crate::arch::Arch;
use crate::elf::instructions::{self, Flow};
use crate::machine;
use crate::profile::{FrameId, Module, ModuleId, ModuleKind, Overhead, Placeholder};
use crate::records::{FileIdentity, Map, Stamp};
use crate::sampler::root_of;
use crate::symbolize::{Binary, kernel_module};
use crate::text::Text;
use crate::unwind::{KnownRows, Rule, Rules, Site};

struct Loaded {
    module: Module,
    binary: Result<Arc<Binary>, String>,
    /// An import only looks for a file when it is first needed, because that may mean a download.
    unopened: Option<(Map, u64)>,
    /// Given when the first frame is found here. Most mapped files never get one.
    id: Option<ModuleId>,
    /// By twice the file offset, plus one for a caller.
    sites: FxHashMap<u64, Site>,
    rows: KnownRows,
    functions: FxHashMap<LinkAddress, u32>,
    rules_from_sp: FxHashMap<FileOffset, Option<Rule>>,
    variables: FxHashMap<LinkAddress, Text>,
    reentered: FxHashMap<FileOffset, bool>,
}

impl Loaded {
    fn new(module: Module, binary: Result<Arc<Binary>, String>) -> Self {
        let (sites, rows, functions, rules_from_sp, variables, reentered) = Default::default();
        Self { module, binary, unopened: None, id: None, sites, rows, functions, rules_from_sp, variables, reentered }
    }

    fn of(map: &Map, binary: Result<Binary, String>) -> Self {
        let mut module = Module { path: map.plain_path(), ..Module::special(ModuleKind::UnreadFile) };
        match (&binary, &map.identity) {
            (Ok(binary), _) => {
                let kind = if map.path.bytes() == b"[vdso]" { ModuleKind::Vdso } else { ModuleKind::File };
                module = Module { kind, path: module.path, ..describe(binary) };
            }
            (Err(_), FileIdentity::BuildId(id)) => module.build_id.clone_from(id),
            (Err(_), _) => {}
        }
        Self::new(module, binary.map(Arc::new))
    }

    fn id(&mut self, output: &mut Output) -> ModuleId {
        *self.id.get_or_insert_with(|| output.module(&self.module, self.binary.clone()))
    }

    fn frame(&mut self, address: u64, output: &mut Output) -> FrameId {
        let module = self.id(output);
        output.frame(module, address)
    }
}

pub fn describe(binary: &Binary) -> Module {
    let (size, modified) = binary.image.metadata().map_or((0, 0), |found| (found.len(), machine::modified(found)));
    Module {
        kind: ModuleKind::File,
        path: crate::text::os_text(&binary.path),
        build_id: binary.image.build_id().to_vec(),
        size,
        modified,
    }
}

/// The first entries of [`Modules::loaded`].
const KERNEL: usize = 0;
const GENERATED: usize = 1;
const UNKNOWN: usize = 2;
const NO_STACK: usize = 3;
const INSTRUMENTATION: usize = 4;

pub struct Modules {
    /// Only for an import.
    pub past: Option<Box<Past>>,
    loaded: Vec<Loaded>,
    known: FxHashMap<(Text, FileIdentity), usize>,
    /// The frames of the kernel, and at 0 the one for unknown code.
    frames: FxHashMap<RuntimeAddress, FrameId>,
    placeholders: [Option<FrameId>; Placeholder::ALL.len()],
    overheads: [Option<FrameId>; 2],
}

impl Modules {
    pub fn new() -> Self {
        let special = [
            kernel_module(),
            Module::special(ModuleKind::Jit),
            Module::special(ModuleKind::Unknown),
            Module::special(ModuleKind::NoStack),
            Module::special(ModuleKind::Instrumentation),
        ];
        let loaded = special.map(|module| Loaded::new(module, Err("nothing was known to be mapped there".to_owned())));
        Self {
            past: None,
            loaded: loaded.into(),
            known: FxHashMap::default(),
            frames: FxHashMap::default(),
            placeholders: Default::default(),
            overheads: Default::default(),
        }
    }

    /// Opens what a thread has mapped, unless it is open already. `mapped_at` is in nanoseconds since 1970.
    pub fn load(&mut self, Stamp { tid, time, .. }: Stamp, map: &Map, mapped_at: Option<i64>) -> Backing {
        let is_vdso = map.path.bytes() == b"[vdso]";
        let path = map.plain_path();
        let is_memory = |prefix: &[u8]| path.bytes().starts_with(prefix);
        if !is_vdso
            && (!is_memory(b"/")
                || [&b"//anon"[..], b"/dev/zero", b"/anon_hugepage", b"/SYSV"].into_iter().any(is_memory))
        {
            return Backing::Generated;
        }
        let key = if is_vdso {
            (format!("{}", map.start.0 >> 32 == 0).into(), FileIdentity::Unknown)
        } else {
            (path.clone(), map.identity.clone())
        };
        let is_usable =
            |&index: &usize| self.loaded[index].binary.as_ref().is_ok_and(|binary| binary.image.is_intact());
        let earlier = self.known.get(&key).copied();
        if let Some(index) = earlier.filter(|index| self.past.is_some() || is_usable(index)) {
            if let Some(binary) = self.loaded[index].binary.as_ref().ok().filter(|binary| binary.is_in_other_root()) {
                binary.meet_in(root_of(tid));
            }
            return Backing::Module(index);
        }
        let new = match self.past {
            Some(_) => Loaded { unopened: Some((map.clone(), time)), ..Loaded::of(map, Err(String::new())) },
            None if is_vdso => Loaded::of(map, locate::read_vdso(tid, map)),
            None => Loaded::of(map, locate::open_mapped(tid, map, mapped_at)),
        };
        // Runtimes that never make code writable and executable at once map it twice, through a memfd.
        if new.binary.is_err() && matches!(map.identity, FileIdentity::Inode { .. }) && is_memory(b"/memfd:") {
            return Backing::Generated;
        }
        let index = earlier.filter(|&index| self.loaded[index].module == new.module && new.binary.is_err());
        let index = index.unwrap_or_else(|| {
            self.loaded.push(new);
            self.loaded.len() - 1
        });
        self.known.insert(key, index);
        Backing::Module(index)
    }

    /// For a caller, `offset` is that of its return address less one. `None` if no code is there.
    #[inline]
    pub fn site(
        &mut self,
        index: usize,
        offset: FileOffset,
        is_caller: bool,
        rules: &mut Rules,
        output: &mut Output,
    ) -> Option<Site> {
        let (loaded, key) = (&mut self.loaded[index], offset.0 << 1 | u64::from(is_caller));
        match loaded.sites.get(&key) {
            Some(site) => Some(*site),
            None => Self::new_site(loaded, self.past.as_deref(), offset, is_caller, rules, output)
                .map(|site| *loaded.sites.entry(key).or_insert(site)),
        }
    }

    #[cold]
    fn new_site(
        loaded: &mut Loaded,
        past: Option<&Past>,
        offset: FileOffset,
        is_caller: bool,
        rules: &mut Rules,
        output: &mut Output,
    ) -> Option<Site> {
        if let Some(((map, time), past)) = loaded.unopened.take().zip(past) {
            *loaded = Loaded::of(&map, past.open(&map, time));
        }
        let Ok(binary) = loaded.binary.clone() else {
            let frame = loaded.frame(offset.0, output);
            return Some(Site { frame, function: frame.0, rule: Rule::Unknown });
        };
        let address = binary.image.link_address(offset)?;
        let (rule, function) =
            rules.derive(&binary.image, || binary.debug_file(), &mut loaded.rows, address, is_caller);
        if rule == Rule::NotAReturnAddress {
            return Some(Site { frame: FrameId(0), function: 0, rule });
        }
        // A return address that was planted at the start of a function belongs to that function.
        let frame = loaded.frame(address.max(function).0, output);
        Some(Site { frame, function: *loaded.functions.entry(function).or_insert(frame.0), rule })
    }

    pub fn kernel_frame(&mut self, address: RuntimeAddress, output: &mut Output) -> FrameId {
        let module = if address.0 == 0 { UNKNOWN } else { KERNEL };
        if let Some(past) = self.past.as_ref().filter(|_| module == KERNEL && self.loaded[KERNEL].id.is_none()) {
            self.loaded[KERNEL].module = past.kernel.module();
            let id = self.loaded[KERNEL].id(output);
            output.use_kernel(id, past.kernel.clone());
        }
        *self.frames.entry(address).or_insert_with(|| self.loaded[module].frame(address.0, output))
    }

    pub fn unknown_frame(&mut self, output: &mut Output) -> FrameId {
        self.kernel_frame(RuntimeAddress(0), output)
    }

    pub fn placeholder_frame(&mut self, placeholder: Placeholder, output: &mut Output) -> FrameId {
        *self.placeholders[placeholder as usize]
            .get_or_insert_with(|| self.loaded[NO_STACK].frame(placeholder as u64, output))
    }

    pub fn overhead_site(&mut self, overhead: Overhead, rule: Rule, output: &mut Output) -> Site {
        let frame = *self.overheads[overhead as usize]
            .get_or_insert_with(|| self.loaded[INSTRUMENTATION].frame(overhead as u64, output));
        Site { frame, function: frame.0, rule }
    }

    /// For a module that was opened elsewhere.
    pub fn index_of(&mut self, module: &Module, binary: &Arc<Binary>) -> usize {
        self.loaded.iter().position(|loaded| loaded.module == *module).unwrap_or_else(|| {
            self.loaded.push(Loaded::new(module.clone(), Ok(binary.clone())));
            self.loaded.len() - 1
        })
    }

    pub fn rule_from_sp(&mut self, index: usize, offset: FileOffset, rules: &mut Rules) -> Option<Rule> {
        let Loaded { binary, rules_from_sp, .. } = &mut self.loaded[index];
        let image = &binary.as_ref().ok()?.image;
        *rules_from_sp.entry(offset).or_insert_with(|| rules.derive_from_sp(image, image.link_address(offset)?))
    }

    /// For the direct call whose last byte is at `offset`: from its return address to its target.
    pub fn call_distance(&self, index: usize, offset: FileOffset) -> Option<u64> {
        let image = &self.loaded[index].binary.as_ref().ok()?.image;
        let (arch, after) = (image.arch()?, image.link_address(offset)?.plus(1));
        let start = after.plus(if arch == Arch::Aarch64 { -4 } else { -5 });
        let call = instructions::decode(arch, image.bytes_at(start)?, start).filter(|call| call.next() == after)?;
        if let Flow::Call(Some(target)) = call.flow { Some(target.0.wrapping_sub(after.0)) } else { None }
    }

    pub fn is_reentered(&mut self, index: usize, entry: FileOffset) -> bool {
        let Loaded { binary: Ok(binary), reentered, .. } = &mut self.loaded[index] else { return false };
        let image = &binary.image;
        let is_reentered = |entry| image.stub(entry).is_some() || image.calls_itself(entry);
        *reentered.entry(entry).or_insert_with(|| image.link_address(entry).is_some_and(is_reentered))
    }

    /// The name of the variable at `address`, if it belongs to the module whose code is in `mapping`.
    pub fn variable(&mut self, mapping: &Mapping, address: RuntimeAddress) -> Option<Text> {
        let Backing::Module(index) = mapping.backing else { return None };
        let Loaded { binary, variables, .. } = &mut self.loaded[index];
        let binary = binary.as_ref().ok()?;
        let address = binary
            .image
            .mapped_at(mapping.offset, mapping.end.0 - mapping.start.0)?
            .plus((address.0 - mapping.start.0) as i64);
        variables
            .get(&address)
            .cloned()
            .or_else(|| Some(variables.entry(address).or_insert(binary.variable(address)?).clone()))
    }

    pub fn generated_module(&mut self, output: &mut Output) -> ModuleId {
        self.loaded[GENERATED].id(output)
    }
}
