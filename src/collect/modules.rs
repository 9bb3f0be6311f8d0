//! Opens the modules that processes map, and closes them when no process has them any more.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::finder::Finder;
use super::loaded::{LoadedModule, SharedModule};
use super::locate::{self, Miss, Wanted};
use super::naming::OpenModule;
use super::recorded_machine::RecordedMachine;
use super::segment::Segment;
use super::space::{Backing, Mapping};
use super::surroundings::Surroundings;
use crate::address::{FileOffset, RuntimeAddress};
use crate::elf::{Image, Unused};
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

/// What a mapping turned out to be.
pub struct Loaded {
    pub backing: Backing,
    /// It isn't an image of its own, so it may hold code that was moved out of another.
    pub may_be_moved: bool,
}

impl Loaded {
    pub fn certain(backing: Backing) -> Self {
        Self {
            backing,
            may_be_moved: false,
        }
    }

    pub fn as_mapping(&self, map: &Map, since: u64) -> Mapping {
        let module = self.backing.module().map(|module| module.borrow());
        let image = module.as_ref().and_then(|module| module.image());
        Mapping {
            start: map.start,
            end: map.end(),
            offset: image.map_or(map.offset, |image| image.own_offset(map.offset)),
            since,
            backing: self.backing.clone(),
        }
    }

    /// Whether it is a member of an archive, and `map` has all before it too.
    pub fn starts_within(&self, map: &Map) -> bool {
        let module = self.backing.module().map(|module| module.borrow());
        let member = module.as_ref().and_then(|module| module.image()?.member());
        member.is_some_and(|member| member.start > map.offset.0)
    }

    /// The part of `map` that follows this member of an archive.
    fn rest_of(&self, map: &Map) -> Option<Map> {
        let module = self.backing.module()?.borrow();
        let image = module.image()?;
        let end = image.member()?.start.checked_add(image.loaded_end().0)?;
        let offset = end.checked_next_multiple_of(4096)?;
        let distance = offset.checked_sub(map.offset.0).filter(|&it| it > 0)?;
        let length = map.length.checked_sub(distance).filter(|&it| it > 0)?;
        Some(Map {
            start: RuntimeAddress(map.start.0 + distance),
            length,
            offset: FileOffset(offset),
            ..map.clone()
        })
    }

    fn of(module: SharedModule, map: &Map) -> Self {
        // Moved code that starts with its file's header looks like a file with nothing else left.
        let is_stump = |image: &Image| !image.has_symbol_table() && !image.has_section(".dynsym");
        let may_be_moved = map.is_deleted() && module.borrow().image().is_some_and(is_stump);
        Self {
            backing: Backing::Module(module),
            may_be_moved,
        }
    }
}

pub struct Modules {
    /// Only for an import.
    pub(super) recorded: Option<Box<RecordedMachine>>,
    files: Vec<Entry>,
    /// An archive has several, and so do files that have had the same path and inode in turn.
    by_identity: FxHashMap<(Text, FileIdentity), Vec<Weak<RefCell<LoadedModule>>>>,
    pub(super) finder: Finder,
    /// The last that were read.
    surroundings: Option<Surroundings>,
    /// By the number of their plan.
    stubs: FxHashMap<u32, Stubs>,
    /// An import only knows its kernel once it has read the records about it.
    kernel: Option<LoadedModule>,
    unknown: LoadedModule,
    no_stack: LoadedModule,
    not_sampled: LoadedModule,
    instrumentation: LoadedModule,
}

impl Modules {
    pub(super) fn new(recorded: Option<RecordedMachine>) -> Self {
        let special = |kind| LoadedModule::special(Module::special(kind));
        Self {
            recorded: recorded.map(Box::new),
            files: Vec::new(),
            by_identity: FxHashMap::default(),
            finder: Finder::default(),
            surroundings: None,
            stubs: FxHashMap::default(),
            kernel: None,
            unknown: special(ModuleKind::Unknown),
            no_stack: special(ModuleKind::NoStack),
            not_sampled: LoadedModule::special(Module {
                path: Placeholder::NotSampled.name().into(),
                ..Module::special(ModuleKind::NoStack)
            }),
            instrumentation: special(ModuleKind::Instrumentation),
        }
    }

    pub(super) fn is_live(&self) -> bool {
        self.recorded.is_none()
    }

    /// Opens what a thread has mapped, unless it is open already. `mapped_at` is in nanoseconds
    /// since 1970.
    pub(super) fn load(&mut self, stamp: Stamp, map: &Map, mapped_at: Option<i64>) -> Loaded {
        let (is_vdso, path) = (map.path.bytes() == b"[vdso]", map.plain_path());
        if !is_vdso && map.is_anonymous() {
            return Loaded {
                backing: Backing::Generated,
                may_be_moved: self.is_live(),
            };
        }
        let key = match is_vdso {
            true if map.start.0 >> 32 == 0 => ("[vdso32]".into(), FileIdentity::Unknown),
            true => (path.clone(), FileIdentity::Unknown),
            false => (path.clone(), map.identity.clone()),
        };
        let earlier = self.by_identity.get(&key).into_iter().flatten();
        let earlier: Vec<_> = earlier.rev().filter_map(Weak::upgrade).collect();
        // A copy doesn't keep its inode from being used again, and its file may be had this time.
        let fits = |image: &Image| {
            let is_mapped = image.explains(map.offset, map.length)
                && image.member().is_none_or(|it| it.start <= map.offset.0);
            is_vdso || (is_mapped && !image.is_copy() && image.is_intact())
        };
        let is_usable =
            |module: &&SharedModule| !self.is_live() || module.borrow().image().is_some_and(fits);
        if let Some(module) = earlier.iter().find(is_usable) {
            if let Some(binary) = module
                .borrow()
                .binary()
                .filter(|binary| binary.is_in_other_root())
            {
                binary.meet_in(root_of(stamp.tid));
            }
            return Loaded::of(module.clone(), map);
        }
        let (tid, mut has_no_image) = (stamp.tid, false);
        let new = match self.recorded {
            Some(_) => LoadedModule::unopened(map, stamp.time),
            None if is_vdso => LoadedModule::of(map, locate::read_vdso(tid, map)),
            None => {
                let image = |module: &SharedModule| Some(module.borrow().binary()?.image.clone());
                let images = earlier.iter().filter_map(image);
                let copies: Vec<_> = images.filter(|image| image.is_copy()).collect();
                let found = (self.finder).find(&Wanted::new(stamp, map, mapped_at), &copies);
                has_no_image = matches!(found, Err(Miss::NoImage(_)));
                let reason = |(Miss::NoImage(reason) | Miss::Unreachable(reason))| reason;
                LoadedModule::of(map, found.map_err(reason))
            }
        };
        match &new.open.binary {
            Err(reason) if self.is_live() => log::debug!("thread {tid} mapped {path}: {reason}"),
            _ => log::debug!("thread {tid} mapped {path}"),
        }
        // Runtimes that never make code writable and executable at once map it twice, through a
        // memfd.
        if new.binary().is_none()
            && matches!(map.identity, FileIdentity::Inode { .. })
            && map.head.is_none()
            && path.bytes().starts_with(b"/memfd:")
        {
            return Loaded {
                backing: Backing::Generated,
                may_be_moved: has_no_image,
            };
        }
        let same = earlier.into_iter().find(|earlier| {
            let earlier = earlier.borrow();
            earlier.open.description == new.open.description
                && earlier.image().is_none_or(Image::is_intact)
        });
        let module = same.unwrap_or_else(|| {
            let module = self.add(new);
            let known = self.by_identity.entry(key).or_default();
            known.push(Rc::downgrade(&module));
            module
        });
        let mut loaded = Loaded::of(module, map);
        loaded.may_be_moved |= has_no_image;
        loaded
    }

    /// Those that come after `member` in a mapping of a whole archive.
    pub(super) fn further_members(
        &mut self,
        stamp: Stamp,
        map: &Map,
        mut member: Loaded,
    ) -> Vec<Mapping> {
        let (mut rest, mut found) = (map.clone(), Vec::new());
        while let Some(further) = member.rest_of(&rest) {
            (member, rest) = (self.load(stamp, &further, None), further);
            found.extend(member.as_mapping(&rest, stamp.time).code_parts());
        }
        found
    }

    /// The code that `map` seems to have replaced before `/proc` listed it.
    pub(super) fn replaced_by(&mut self, stamp: Stamp, map: &Map) -> Vec<Mapping> {
        self.surroundings.take_if(|known| !known.is_for(stamp));
        let surroundings = (self.surroundings).get_or_insert_with(|| Surroundings::read(stamp));
        let former = surroundings.replaced_by(map);
        let load = |map: &Map| self.load(stamp, map, None).as_mapping(map, stamp.time);
        former.iter().map(load).collect()
    }

    /// What `--calls` does to a module.
    pub(super) fn plan_of(&self, module: &Module) -> Option<&Plan> {
        let its = self
            .stubs
            .values()
            .filter(|stubs| stubs.module.description == *module);
        its.map(|stubs| &*stubs.plan)
            .max_by_key(|plan| plan.counted.len())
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
        self.surroundings = None;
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
            self.by_identity.retain(|_, modules| {
                modules.retain(|module| module.strong_count() > 0);
                !modules.is_empty()
            });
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
        let module = match placeholder {
            Placeholder::NotSampled => &mut self.not_sampled,
            _ => &mut self.no_stack,
        };
        module.frame(placeholder as u64, segment)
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
