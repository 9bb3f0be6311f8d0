//! Shows the unwinder one process's code, as it was at the time of one sample.

use rustc_hash::FxHashMap;

use super::generated::Generated;
use super::generated_bytes::{GeneratedBytes, Reader};
use super::loaded::SharedModule;
use super::modules::Modules;
use super::segment::Segment;
use super::space::{AddressSpace, Backing};
use crate::address::{FileOffset, RuntimeAddress};
use crate::profile::{FrameId, Overhead, Placeholder};
use crate::records::Stamp;
use crate::unwind::{Code, CodeAddress, Lead, Rule, Rules, Site, Study};

pub struct ProcessCode<'a> {
    pub space: &'a AddressSpace,
    pub generated: Option<&'a mut Generated>,
    pub modules: &'a mut Modules,
    pub segment: &'a mut Segment,
    pub stamp: Stamp,
    pub recent: &'a mut RecentCallers,
    pub studies: &'a mut Studies,
    pub bytes: &'a GeneratedBytes,
}

/// These last for one segment, as frames do.
#[derive(Default)]
pub struct Studies(FxHashMap<StudyKey, Option<Study>>);

#[derive(PartialEq, Eq, Hash)]
struct StudyKey {
    frame: FrameId,
    is_caller: bool,
}

/// The return addresses met lately, by their runtime address. It spares most frames the search for
/// their mapping and the lookup in its module, and is small enough to stay in the cache.
pub struct RecentCallers(Box<[RecentCaller; RECENT]>);

#[derive(Clone, Copy)]
struct RecentCaller {
    address: RuntimeAddress,
    /// That of the address space.
    version: u64,
    site: Site,
}

const RECENT: usize = 2048;

impl Default for RecentCallers {
    /// No address space has the version `u64::MAX`.
    fn default() -> Self {
        let site = Site {
            frame: FrameId(0),
            function: 0,
            rule: Rule::Unknown,
        };
        Self(Box::new(
            [RecentCaller {
                address: RuntimeAddress(0),
                version: u64::MAX,
                site,
            }; RECENT],
        ))
    }
}

impl ProcessCode<'_> {
    #[inline(never)]
    fn look_up(
        &mut self,
        address: RuntimeAddress,
        is_caller: bool,
        rules: &mut Rules,
    ) -> Option<Site> {
        let mapping = self.space.find(address)?;
        let offset = mapping.offset_of(address);
        match &mapping.backing {
            Backing::Module(module) => {
                let recorded = self.modules.recorded.as_deref();
                let site =
                    module
                        .borrow_mut()
                        .site(offset, is_caller, rules, recorded, self.segment)?;
                // Only these last as long as the mappings do.
                if is_caller {
                    self.recent.0[slot_of(address)] = RecentCaller {
                        address,
                        version: self.space.version(),
                        site,
                    };
                }
                Some(site)
            }
            &Backing::Stubs(number) => self.modules.stub_site(number, offset, rules, self.segment),
            Backing::Agent => Some(self.modules.overhead_site(
                Overhead::SettingUp,
                Rule::Root,
                self.segment,
            )),
            Backing::Generated => Some(self.generated.as_mut()?.site(
                address,
                self.stamp.time,
                rules,
                self.segment,
            )),
        }
    }

    fn module_at(&self, address: RuntimeAddress) -> Option<(&SharedModule, FileOffset)> {
        let mapping = self.space.find(address)?;
        let Backing::Module(module) = &mapping.backing else {
            return None;
        };
        Some((module, mapping.offset_of(address)))
    }
}

fn slot_of(address: RuntimeAddress) -> usize {
    (address.0 ^ address.0 >> 11) as usize % RECENT
}

impl Code for ProcessCode<'_> {
    #[inline(always)]
    fn site(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Site> {
        let (address, is_caller) = address.inside();
        let recent = &self.recent.0[slot_of(address)];
        if is_caller && recent.address == address && recent.version == self.space.version() {
            return Some(recent.site);
        }
        self.look_up(address, is_caller, rules)
    }

    fn rule_from_sp(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Rule> {
        let (module, offset) = self.module_at(address.inside().0)?;
        module.borrow_mut().rule_from_sp(offset, rules)
    }

    fn call_target(&mut self, return_address: RuntimeAddress) -> Option<RuntimeAddress> {
        let (module, offset) = self.module_at(CodeAddress::Return(return_address).inside().0)?;
        Some(RuntimeAddress(
            return_address
                .0
                .wrapping_add(module.borrow().call_distance(offset)?),
        ))
    }

    fn is_reentered(&mut self, entry: RuntimeAddress) -> bool {
        self.module_at(entry)
            .is_some_and(|(module, offset)| module.borrow_mut().is_reentered(offset))
    }

    fn study(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Study> {
        let (inside, is_caller) = address.inside();
        let (module, offset) = self.module_at(inside)?;
        let module = module.clone();
        let Site { frame, rule, .. } = self.site(address, rules)?;
        let key = StudyKey { frame, is_caller };
        if rule == Rule::NotAReturnAddress {
            return None;
        }
        *self.studies.0.entry(key).or_insert_with(|| {
            let module = module.borrow();
            let image = &module.binary()?.image;
            Some(rules.study(image, image.link_address(offset)?, is_caller, rule))
        })
    }

    fn is_generated(&self, address: CodeAddress) -> bool {
        let mapping = self.space.find(address.inside().0);
        mapping.is_some_and(|mapping| matches!(mapping.backing, Backing::Generated))
    }

    fn lead(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Lead> {
        let reader = Reader {
            bytes: self.bytes,
            space: self.space,
            stamp: self.stamp,
        };
        let lead = self
            .modules
            .is_live()
            .then(|| reader.lead(address, rules))??;
        // A page of traces has nothing else, and the way out of one can be long.
        if let Lead::Leaves(target) = lead
            && (self.study(CodeAddress::Interrupted(target), rules))
                .is_some_and(|study| study.is_interpreter)
        {
            reader.share(address, lead);
        }
        Some(lead)
    }

    fn gap(&mut self) -> Option<FrameId> {
        Some(
            self.modules
                .placeholder_frame(Placeholder::SkippedCaller, self.segment),
        )
    }

    fn address_mask(&self) -> u64 {
        self.space.address_mask()
    }
}
