//! Opens the modules that processes map, and closes them when no process has them any more.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::loaded::{LoadedModule, SharedModule};
use super::locate;
use super::naming::OpenModule;
use super::recorded_machine::RecordedMachine;
use super::segment::Segment;
use super::space::Backing;
use crate::address::{FileOffset, RuntimeAddress};
use crate::elf::Unused;
use crate::instrument::{Place, Plan};
use crate::profile::{FrameId, Module, ModuleKind, Overhead, Placeholder};
use crate::records::{FileIdentity, Map, Stamp};
use crate::sampler::root_of;
use crate::symbolize::kernel_module;
use crate::text::Text;
use crate::unwind::{Rule, Rules, Site};

struct Entry {
    module: SharedModule,
    unused: Option<Unused>,
}

/// The code that a patched module jumps to.
struct Stubs {
    module: Arc<OpenModule>,
    plan: Arc<Plan>,
}

pub struct Modules {
    /// Only for an import.
    pub(super) recorded: Option<Box<RecordedMachine>>,
    files: Vec<Entry>,
    by_identity: FxHashMap<(Text, FileIdentity), Weak<RefCell<LoadedModule>>>,
    /// By the number of their plan.
    stubs: FxHashMap<u32, Stubs>,
    /// An import only knows its kernel once it has read the records about it.
    kernel: Option<LoadedModule>,
    unknown: LoadedModule,
    no_stack: LoadedModule,
    instrumentation: LoadedModule,
}

impl Modules {
    pub(super) fn new(recorded: Option<RecordedMachine>) -> Self {
        let special = |kind| LoadedModule::special(Module::special(kind));
        Self {
            recorded: recorded.map(Box::new),
            files: Vec::new(),
            by_identity: FxHashMap::default(),
            stubs: FxHashMap::default(),
            kernel: None,
            unknown: special(ModuleKind::Unknown),
            no_stack: special(ModuleKind::NoStack),
            instrumentation: special(ModuleKind::Instrumentation),
        }
    }

    pub(super) fn is_live(&self) -> bool {
        self.recorded.is_none()
    }

    /// Opens what a thread has mapped, unless it is open already. `mapped_at` is in nanoseconds
    /// since 1970.
    pub(super) fn load(
        &mut self,
        Stamp { tid, time, .. }: Stamp,
        map: &Map,
        mapped_at: Option<i64>,
    ) -> Backing {
        let (is_vdso, path) = (map.path.bytes() == b"[vdso]", map.plain_path());
        let starts_with = |prefix: &[u8]| path.bytes().starts_with(prefix);
        let is_anonymous = [&b"//anon"[..], b"/dev/zero", b"/anon_hugepage", b"/SYSV"]
            .into_iter()
            .any(starts_with);
        if !is_vdso && (is_anonymous || !starts_with(b"/")) {
            return Backing::Generated;
        }
        let key = match is_vdso {
            true if map.start.0 >> 32 == 0 => ("[vdso32]".into(), FileIdentity::Unknown),
            true => (path.clone(), FileIdentity::Unknown),
            false => (path.clone(), map.identity.clone()),
        };
        let earlier = self.by_identity.get(&key).and_then(Weak::upgrade);
        let is_usable = |module: &&SharedModule| {
            !self.is_live()
                || module
                    .borrow()
                    .binary()
                    .is_some_and(|binary| binary.image.is_intact())
        };
        if let Some(module) = earlier.as_ref().filter(is_usable) {
            if let Some(binary) = module
                .borrow()
                .binary()
                .filter(|binary| binary.is_in_other_root())
            {
                binary.meet_in(root_of(tid));
            }
            return Backing::Module(module.clone());
        }
        let new = match self.recorded {
            Some(_) => LoadedModule::unopened(map, time),
            None if is_vdso => LoadedModule::of(map, locate::read_vdso(tid, map)),
            None => LoadedModule::of(map, locate::open_mapped(tid, map, mapped_at)),
        };
        let is_unread = new.binary().is_none();
        match &new.open.binary {
            Err(reason) if self.is_live() => log::debug!("thread {tid} mapped {path}: {reason}"),
            _ => log::debug!("thread {tid} mapped {path}"),
        }
        // Runtimes that never make code writable and executable at once map it twice, through a
        // memfd.
        if is_unread
            && matches!(map.identity, FileIdentity::Inode { .. })
            && starts_with(b"/memfd:")
        {
            return Backing::Generated;
        }
        let same = earlier.filter(|earlier| {
            is_unread && earlier.borrow().open.description == new.open.description
        });
        let module = same.unwrap_or_else(|| self.add(new));
        self.by_identity.insert(key, Rc::downgrade(&module));
        Backing::Module(module)
    }

    fn add(&mut self, module: LoadedModule) -> SharedModule {
        let module = Rc::new(RefCell::new(module));
        self.files.push(Entry {
            module: module.clone(),
            unused: None,
        });
        module
    }

    /// Says whether any was closed.
    pub(super) fn close_unused(&mut self, now: u64) -> bool {
        let (count, mut unused) = (self.files.len(), 0);
        // The newest come last, and are the likeliest to be mapped again.
        self.files.reverse();
        self.files.retain_mut(|entry| {
            if Rc::strong_count(&entry.module) > 1 {
                entry.unused = None;
                return true;
            }
            unused += 1;
            let module = entry.module.borrow();
            let is_deleted = || {
                module
                    .binary()
                    .is_some_and(|binary| binary.image.is_deleted())
            };
            let is_kept = entry
                .unused
                .get_or_insert(Unused::since(now))
                .is_worth_keeping(now, unused, is_deleted);
            if !is_kept {
                log::debug!("closing {}", module.open.description.path);
            }
            is_kept
        });
        self.files.reverse();
        if self.files.len() < count {
            self.by_identity
                .retain(|_, module| module.strong_count() > 0);
        }
        self.files.len() < count
    }

    pub(super) fn forget_ids(&mut self) {
        self.files
            .iter()
            .for_each(|entry| entry.module.borrow_mut().forget_ids());
        let special = [
            &mut self.unknown,
            &mut self.no_stack,
            &mut self.instrumentation,
        ];
        special
            .into_iter()
            .chain(&mut self.kernel)
            .for_each(LoadedModule::forget_ids);
    }

    pub(super) fn kernel_frame(
        &mut self,
        address: RuntimeAddress,
        segment: &mut Segment,
    ) -> FrameId {
        if address.0 == 0 {
            return self.unknown_frame(segment);
        }
        let open = || match &self.recorded {
            None => LoadedModule::special(kernel_module()),
            Some(recorded) => LoadedModule::new(Arc::new(OpenModule {
                recorded_kernel: Some(recorded.kernel.clone()),
                ..OpenModule::new(recorded.kernel.module(), Err(String::new()))
            })),
        };
        self.kernel
            .get_or_insert_with(open)
            .frame(address.0, segment)
    }

    pub fn unknown_frame(&mut self, segment: &mut Segment) -> FrameId {
        self.unknown.frame(0, segment)
    }

    pub(super) fn placeholder_frame(
        &mut self,
        placeholder: Placeholder,
        segment: &mut Segment,
    ) -> FrameId {
        self.no_stack.frame(placeholder as u64, segment)
    }

    pub(super) fn overhead_site(
        &mut self,
        overhead: Overhead,
        rule: Rule,
        segment: &mut Segment,
    ) -> Site {
        let frame = self.instrumentation.frame(overhead as u64, segment);
        Site {
            frame,
            function: frame.0,
            rule,
        }
    }

    /// Shows the unwinder what the stubs of the plan with this number stand for.
    pub fn add_stubs(&mut self, number: u32, module: Arc<OpenModule>, plan: Arc<Plan>) {
        self.stubs.insert(number, Stubs { module, plan });
    }

    pub fn remove_stubs(&mut self, number: u32) {
        if let Some(Stubs { module, .. }) = self.stubs.remove(&number) {
            // From here on it is closed like any other, along with what the naming thread has of
            // it.
            self.add(LoadedModule::new(module));
        }
    }

    /// Counting takes the place of the function that is being entered, right below its caller.
    pub(super) fn stub_site(
        &mut self,
        number: u32,
        offset: FileOffset,
        rules: &mut Rules,
        segment: &mut Segment,
    ) -> Option<Site> {
        let Stubs { module, plan } = self.stubs.get(&number)?;
        Some(match plan.place(offset.0)? {
            Place::Counting { depth } => {
                self.overhead_site(Overhead::Counting, rules.on_entry().lowered(depth), segment)
            }
            Place::SettingUp => self.overhead_site(Overhead::SettingUp, Rule::Root, segment),
            Place::Moved { from, depth } => {
                let (offset, module) = (plan.image.file_offset(from)?, module.clone());
                let is_same =
                    |entry: &&Entry| entry.module.borrow().open.description == module.description;
                let mapped = self
                    .files
                    .iter()
                    .find(is_same)
                    .map(|entry| entry.module.clone());
                let loaded = mapped.unwrap_or_else(|| self.add(LoadedModule::new(module)));
                let site = loaded
                    .borrow_mut()
                    .site(offset, false, rules, None, segment)?;
                Site {
                    rule: site.rule.lowered(depth),
                    ..site
                }
            }
        })
    }
}
