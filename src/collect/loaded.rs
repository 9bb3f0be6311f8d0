//! One mapped module, with what is known of the addresses that were sampled in it.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::naming::OpenModule;
use super::recorded_machine::RecordedMachine;
use super::segment::Segment;
use crate::address::{FileOffset, LinkAddress};
use crate::arch::Arch;
use crate::elf::Image;
use crate::elf::instructions::{self, Flow};
use crate::profile::{FrameId, Module, ModuleId, ModuleKind};
use crate::records::{FileIdentity, Map};
use crate::symbolize::Binary;
use crate::text::Text;
use crate::unwind::{KnownRows, Rule, Rules, Site};

/// Every mapping of a module holds one, so the count says whether it is still in use.
pub type SharedModule = Rc<RefCell<LoadedModule>>;

pub struct LoadedModule {
    pub open: Arc<OpenModule>,
    /// An import only looks for a file when it is first needed, because that may mean a download.
    /// This is the mapping, and the time of its record.
    unopened: Option<(Map, u64)>,
    rows: KnownRows,
    rules_from_sp: FxHashMap<FileOffset, Option<Rule>>,
    variables: FxHashMap<LinkAddress, Text>,
    reentered: FxHashMap<FileOffset, bool>,
    ids: Ids,
}

/// These last for one segment.
#[derive(Default)]
struct Ids {
    /// Given when the first frame is found here. Most mapped files never get one.
    module: Option<ModuleId>,
    /// By twice the file offset, plus one for a caller.
    sites: FxHashMap<u64, Site>,
    functions: FxHashMap<LinkAddress, u32>,
}

impl LoadedModule {
    pub fn new(open: Arc<OpenModule>) -> Self {
        let (rows, rules_from_sp, variables, reentered, ids) = Default::default();
        Self {
            open,
            unopened: None,
            rows,
            rules_from_sp,
            variables,
            reentered,
            ids,
        }
    }

    /// One that is no file.
    pub fn special(description: Module) -> Self {
        Self::new(Arc::new(OpenModule::new(
            description,
            Err("nothing was known to be mapped there".to_owned()),
        )))
    }

    pub fn of(map: &Map, binary: Result<Binary, String>) -> Self {
        let mut open = match binary {
            Ok(binary) => OpenModule::of_binary(Arc::new(binary)),
            Err(reason) => OpenModule::new(Module::special(ModuleKind::UnreadFile), Err(reason)),
        };
        if !(open.binary.as_ref()).is_ok_and(|binary| binary.image.member().is_some()) {
            open.description.path = map.plain_path();
        }
        match (&open.binary, &map.identity) {
            (Ok(_), _) if map.path.bytes() == b"[vdso]" => open.description.kind = ModuleKind::Vdso,
            (Err(_), FileIdentity::BuildId(id)) => open.description.build_id.clone_from(id),
            _ => {}
        }
        Self::new(Arc::new(open))
    }

    pub fn unopened(map: &Map, time: u64) -> Self {
        Self {
            unopened: Some((map.clone(), time)),
            ..Self::of(map, Err(String::new()))
        }
    }

    pub fn binary(&self) -> Option<&Binary> {
        self.open.binary.as_deref().ok()
    }

    pub fn image(&self) -> Option<&Image> {
        self.binary().map(|binary| &*binary.image)
    }

    pub fn forget_ids(&mut self) {
        self.ids = Ids::default();
    }

    #[inline]
    fn id(&mut self, segment: &mut Segment) -> ModuleId {
        *self
            .ids
            .module
            .get_or_insert_with(|| segment.module(&self.open))
    }

    #[inline]
    pub fn frame(&mut self, address: u64, segment: &mut Segment) -> FrameId {
        let id = self.id(segment);
        segment.frame(&self.open, id, address)
    }

    /// For a caller, `offset` is that of its return address less one. `None` if no code is there.
    #[inline]
    pub fn site(
        &mut self,
        offset: FileOffset,
        is_caller: bool,
        rules: &mut Rules,
        recorded: Option<&RecordedMachine>,
        segment: &mut Segment,
    ) -> Option<Site> {
        let key = offset.0 << 1 | u64::from(is_caller);
        if let Some(site) = self.ids.sites.get(&key) {
            return Some(*site);
        }
        if let Some(((map, time), recorded)) = self.unopened.take().zip(recorded) {
            *self = Self::of(&map, recorded.open(&map, time));
        }
        let site = self.new_site(offset, is_caller, rules, segment)?;
        self.ids.sites.insert(key, site);
        Some(site)
    }

    #[cold]
    fn new_site(
        &mut self,
        offset: FileOffset,
        is_caller: bool,
        rules: &mut Rules,
        segment: &mut Segment,
    ) -> Option<Site> {
        let Ok(binary) = &self.open.binary else {
            let frame = self.frame(offset.0, segment);
            return Some(Site {
                frame,
                function: frame.0,
                rule: Rule::Unknown,
            });
        };
        let address = binary.image.link_address(offset)?;
        let (rule, function) = rules.derive(
            &binary.image,
            || binary.debug_file(),
            &mut self.rows,
            address,
            is_caller,
        );
        if rule == Rule::NotAReturnAddress {
            return Some(Site {
                frame: FrameId(0),
                function: 0,
                rule,
            });
        }
        // A return address that was planted at the start of a function belongs to that function.
        let frame = self.frame(address.max(function).0, segment);
        Some(Site {
            frame,
            function: *self.ids.functions.entry(function).or_insert(frame.0),
            rule,
        })
    }

    pub fn rule_from_sp(&mut self, offset: FileOffset, rules: &mut Rules) -> Option<Rule> {
        let image = &self.open.binary.as_ref().ok()?.image;
        *self
            .rules_from_sp
            .entry(offset)
            .or_insert_with(|| rules.derive_from_sp(image, image.link_address(offset)?))
    }

    /// For the direct call whose last byte is at `offset`: from its return address to its target.
    pub fn call_distance(&self, offset: FileOffset) -> Option<u64> {
        let image = self.image()?;
        let (arch, after) = (image.arch()?, image.link_address(offset)?.plus(1));
        let start = after.plus(if arch == Arch::Aarch64 { -4 } else { -5 });
        let call = instructions::decode(arch, image.bytes_at(start)?, start)
            .filter(|call| call.next() == after)?;
        if let Flow::Call(Some(target)) = call.flow {
            Some(target.0.wrapping_sub(after.0))
        } else {
            None
        }
    }

    pub fn is_reentered(&mut self, entry: FileOffset) -> bool {
        let Ok(binary) = &self.open.binary else {
            return false;
        };
        let image = &binary.image;
        let is_reentered = |entry| image.stub(entry).is_some() || image.calls_itself(entry);
        *self
            .reentered
            .entry(entry)
            .or_insert_with(|| image.link_address(entry).is_some_and(is_reentered))
    }

    /// The name of the variable that lies `distance` after the start of a mapping of this module's
    /// code.
    pub fn variable(&mut self, offset: FileOffset, length: u64, distance: u64) -> Option<Text> {
        let binary = self.open.binary.as_ref().ok()?;
        let address = binary
            .image
            .mapped_at(offset, length)?
            .plus(distance as i64);
        if let Some(name) = self.variables.get(&address) {
            return Some(name.clone());
        }
        Some(
            self.variables
                .entry(address)
                .or_insert(binary.variable(address)?)
                .clone(),
        )
    }
}
