//! Reads the instructions of generated code from its running process, for the walks that a frame
//! pointer doesn't get through it.

use std::borrow::Cow;
use std::cell::RefCell;

use rustc_hash::FxHashMap;

use super::space::{AddressSpace, Backing};
use crate::address::{LinkAddress, RuntimeAddress};
use crate::machine;
use crate::records::Stamp;
use crate::sampler::read_memory;
use crate::unwind::{CodeAddress, Lead, Listing, Rules};

const PAGE: u64 = 4096;
/// With more than these, of all processes, they are all forgotten.
const MOST_PAGES: usize = 1024;
const LONGEST_INSTRUCTION: u64 = 15;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct PageKey {
    pid: i32,
    number: u64,
}

#[derive(Default)]
struct Page {
    /// Empty if it could never be read.
    bytes: Vec<u8>,
    read_at: u64,
    /// By twice the address, plus one for a caller.
    leads: FxHashMap<u64, Option<Lead>>,
    /// One that holds for all the code here.
    common_lead: Option<Lead>,
}

#[derive(Default)]
pub struct GeneratedBytes(RefCell<FxHashMap<PageKey, Page>>);

/// One process's generated code, as read after the sample at `stamp`.
pub struct Reader<'a> {
    pub bytes: &'a GeneratedBytes,
    pub space: &'a AddressSpace,
    pub stamp: Stamp,
}

impl Reader<'_> {
    /// Samples arrive in batches, so one reading serves many. A process that has ended keeps its
    /// last.
    fn with_page<T>(&self, address: u64, work: impl FnOnce(&mut Page) -> T) -> Option<T> {
        let mapping = self.space.find(RuntimeAddress(address))?;
        if !matches!(mapping.backing, Backing::Generated) {
            return None;
        }
        let Stamp { pid, tid, time, .. } = self.stamp;
        let (mut pages, number) = (self.bytes.0.borrow_mut(), address / PAGE);
        if pages.len() > MOST_PAGES {
            pages.clear();
        }
        let page = pages.entry(PageKey { pid, number }).or_default();
        if page.read_at < time {
            let (start, mut buffer) = (RuntimeAddress(number * PAGE), Vec::new());
            let is_read = [tid, pid].into_iter().any(|task| {
                read_memory(task, start, PAGE as usize, &mut buffer)
                    .is_ok_and(|bytes| bytes.len() == PAGE as usize)
            });
            if is_read && buffer != page.bytes {
                *page = Page {
                    bytes: buffer,
                    ..Page::default()
                };
            }
            page.read_at = machine::monotonic_now().max(time);
        }
        Some(work(page))
    }

    /// As much as can be read from `start` on.
    fn read(&self, start: u64, length: u64) -> Vec<u8> {
        let mut bytes = Vec::new();
        while let left @ 1.. = length as usize - bytes.len() {
            let address = start.wrapping_add(bytes.len() as u64);
            let copied = self.with_page(address, |page| {
                let rest = page
                    .bytes
                    .get((address % PAGE) as usize..)
                    .unwrap_or_default();
                bytes.extend(rest.iter().take(left));
                !rest.is_empty()
            });
            if copied != Some(true) {
                break;
            }
        }
        bytes
    }

    pub fn lead(&self, address: CodeAddress, rules: &mut Rules) -> Option<Lead> {
        let (inside, is_caller) = address.inside();
        let key = inside.0 << 1 | u64::from(is_caller);
        let known = |page: &mut Page| page.common_lead.map(Some).or(page.leads.get(&key).copied());
        self.with_page(inside.0, known)?.unwrap_or_else(|| {
            let pc = RuntimeAddress(inside.0.wrapping_add(is_caller.into()));
            let lead = rules.lead(self, pc, is_caller);
            self.with_page(inside.0, |page| page.leads.insert(key, lead));
            lead
        })
    }

    /// Lets `lead` stand for the whole page of `address`, until that changes.
    pub fn share(&self, address: CodeAddress, lead: Lead) {
        self.with_page(address.inside().0.0, |page| page.common_lead = Some(lead));
    }
}

impl Listing for Reader<'_> {
    fn bytes_at(&self, address: LinkAddress) -> Option<Cow<'_, [u8]>> {
        let bytes = self.read(address.0, LONGEST_INSTRUCTION);
        (!bytes.is_empty()).then_some(Cow::Owned(bytes))
    }

    fn bytes_before(&self, address: LinkAddress, most: usize) -> Cow<'_, [u8]> {
        let lengths = [most as u64, (address.0 % PAGE).min(most as u64)];
        let whole = lengths.into_iter().find_map(|length| {
            Some(self.read(address.0.wrapping_sub(length), length))
                .filter(|bytes| bytes.len() as u64 == length)
        });
        Cow::Owned(whole.unwrap_or_default())
    }
}
