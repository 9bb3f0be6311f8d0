//! Shows the unwinder one process's code, as it was at the time of one sample.

use super::generated::Generated;
use super::modules::Modules;
use super::output::Output;
use super::space::{AddressSpace, Backing, Mapping};
use crate::address::RuntimeAddress;
use crate::unwind::{Code, CodeAddress, Rules, Site};

pub struct ProcessCode<'a> {
    pub space: &'a AddressSpace,
    pub generated: Option<&'a mut Generated>,
    pub modules: &'a mut Modules,
    pub output: &'a mut Output,
    pub time: u64,
    /// Where the last frame was. Most callers are in the same mapping.
    pub recent: Option<&'a Mapping>,
}

impl Code for ProcessCode<'_> {
    #[inline]
    fn site(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Site> {
        let (address, is_caller) = match address {
            CodeAddress::Interrupted(address) => (address, false),
            CodeAddress::Return(address) => (RuntimeAddress(address.0.wrapping_sub(1)), true),
        };
        let mapping = self.recent.filter(|mapping| mapping.contains(address)).or_else(|| self.space.find(address))?;
        self.recent = Some(mapping);
        match mapping.backing {
            Backing::Module(index) => {
                self.modules.site(index, mapping.offset_of(address), is_caller, rules, self.output)
            }
            Backing::Generated => {
                let module = self.modules.generated_module(self.output);
                Some(self.generated.as_mut()?.site(address, self.time, module, rules, self.output))
            }
        }
    }

    fn address_mask(&self) -> u64 {
        self.space.address_mask()
    }
}
