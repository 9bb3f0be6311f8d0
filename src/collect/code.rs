//! Shows the unwinder one process's code, as it was at the time of one sample.

use super::calls::Counting;
use super::generated::Generated;
use super::modules::Modules;
use super::output::Output;
use super::space::{AddressSpace, Backing};
use crate::address::RuntimeAddress;
use crate::profile::{FrameId, Overhead, Placeholder};
use crate::unwind::{Code, CodeAddress, Rule, Rules, Site};

pub struct ProcessCode<'a> {
    pub space: &'a AddressSpace,
    pub generated: Option<&'a mut Generated>,
    pub modules: &'a mut Modules,
    pub output: &'a mut Output,
    pub counting: &'a Counting,
    pub time: u64,
    pub recent: &'a mut RecentCallers,
}

/// The return addresses met lately, by their runtime address. It spares most frames the search for their mapping and the
/// lookup in its module, and is small enough to stay in the cache.
pub struct RecentCallers(Box<[(u64, u64, Site); RECENT]>);

const RECENT: usize = 2048;

impl Default for RecentCallers {
    /// No address space has the version `u64::MAX`.
    fn default() -> Self {
        Self(Box::new([(0, u64::MAX, Site { frame: FrameId(0), function: 0, rule: Rule::Unknown }); RECENT]))
    }
}

impl ProcessCode<'_> {
    /// Also says whether the site lasts as long as the mappings do.
    #[inline(never)]
    fn look_up(&mut self, address: RuntimeAddress, is_caller: bool, rules: &mut Rules) -> Option<(Site, bool)> {
        let mapping = self.space.find(address)?;
        match mapping.backing {
            Backing::Module(index) => {
                Some((self.modules.site(index, mapping.offset_of(address), is_caller, rules, self.output)?, true))
            }
            Backing::Stubs(number) => {
                Some((self.counting.site(number, mapping.offset_of(address), self.modules, rules, self.output)?, false))
            }
            Backing::Agent => Some((self.modules.overhead_site(Overhead::SettingUp, Rule::Root, self.output), false)),
            Backing::Generated => {
                let module = self.modules.generated_module(self.output);
                Some((self.generated.as_mut()?.site(address, self.time, module, rules, self.output), false))
            }
        }
    }
}

impl Code for ProcessCode<'_> {
    #[inline(always)]
    fn site(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Site> {
        let (address, is_caller) = address.inside();
        let (slot, version) = ((address.0 ^ address.0 >> 11) as usize % RECENT, self.space.version());
        match self.recent.0[slot] {
            (known, its_version, site) if is_caller && known == address.0 && its_version == version => Some(site),
            _ => {
                let (site, is_lasting) = self.look_up(address, is_caller, rules)?;
                if is_caller && is_lasting {
                    self.recent.0[slot] = (address.0, version, site);
                }
                Some(site)
            }
        }
    }

    fn rule_from_sp(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Rule> {
        let (address, _) = address.inside();
        let mapping = self.space.find(address)?;
        let Backing::Module(index) = mapping.backing else { return None };
        self.modules.rule_from_sp(index, mapping.offset_of(address), rules)
    }

    fn call_target(&mut self, return_address: RuntimeAddress) -> Option<RuntimeAddress> {
        let (inside, _) = CodeAddress::Return(return_address).inside();
        let mapping = self.space.find(inside)?;
        let Backing::Module(index) = mapping.backing else { return None };
        let distance = self.modules.call_distance(index, mapping.offset_of(inside))?;
        Some(RuntimeAddress(return_address.0.wrapping_add(distance)))
    }

    fn is_reentered(&mut self, entry: RuntimeAddress) -> bool {
        let Some(mapping) = self.space.find(entry) else { return false };
        matches!(mapping.backing, Backing::Module(index) if self.modules.is_reentered(index, mapping.offset_of(entry)))
    }

    fn gap(&mut self) -> Option<FrameId> {
        Some(self.modules.placeholder_frame(Placeholder::SkippedCaller, self.output))
    }

    fn address_mask(&self) -> u64 {
        self.space.address_mask()
    }
}
