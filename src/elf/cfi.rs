//! Finds the entry of `.eh_frame` or `.debug_frame` that covers an address.

use std::ops::Range;
use std::sync::OnceLock;

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, LittleEndian, UnwindSection, Vendor,
};

use super::Image;
use crate::address::LinkAddress;
use crate::arch::Arch;

pub type Slice<'a> = gimli::EndianSlice<'a, LittleEndian>;
type Fde<'a> = gimli::FrameDescriptionEntry<Slice<'a>>;

/// The start of each function and the offset of its entry, sorted.
type Index = Vec<(u64, usize)>;

#[derive(Default)]
pub(super) struct Indexes {
    /// Only for an image without a usable `.eh_frame_hdr`.
    eh_frame: OnceLock<Index>,
    debug_frame: OnceLock<(Vec<u8>, Index)>,
}

enum Section<'a> {
    Eh(EhFrame<Slice<'a>>),
    Debug(DebugFrame<Slice<'a>>),
}

/// One function's unwind information.
pub struct Entry<'a> {
    fde: Fde<'a>,
    section: Section<'a>,
    bases: BaseAddresses,
}

impl<'a> Entry<'a> {
    pub fn range(&self) -> Range<LinkAddress> {
        LinkAddress(self.fde.initial_address())..LinkAddress(self.fde.end_address())
    }

    pub fn common(&self) -> &gimli::CommonInformationEntry<Slice<'a>> {
        self.fde.cie()
    }

    pub fn row<'c>(
        &self,
        address: LinkAddress,
        context: &'c mut gimli::UnwindContext<usize>,
    ) -> gimli::Result<&'c gimli::UnwindTableRow<usize>> {
        match &self.section {
            Section::Eh(section) => {
                self.fde
                    .unwind_info_for_address(section, &self.bases, context, address.0)
            }
            Section::Debug(section) => {
                self.fde
                    .unwind_info_for_address(section, &self.bases, context, address.0)
            }
        }
    }

    pub fn expression(
        &self,
        expression: gimli::UnwindExpression<usize>,
    ) -> gimli::Result<&'a [u8]> {
        let found = match &self.section {
            Section::Eh(section) => expression.get(section),
            Section::Debug(section) => expression.get(section),
        };
        Ok(found?.0.slice())
    }
}

fn vendor(arch: Arch) -> Vendor {
    if arch == Arch::Aarch64 {
        Vendor::AArch64
    } else {
        Vendor::Default
    }
}

fn search(index: &Index, address: LinkAddress) -> Option<usize> {
    index[..index.partition_point(|&(start, _)| start <= address.0)]
        .last()
        .map(|&(_, offset)| offset)
}

impl Image {
    pub fn unwind_entry(&self, address: LinkAddress) -> Option<Entry<'_>> {
        let covers = |entry: &Entry<'_>| entry.fde.contains(address.0);
        self.eh_frame_entry(address)
            .filter(covers)
            .or_else(|| self.debug_frame_entry(address).filter(covers))
    }

    /// The code that each entry of `.eh_frame` covers.
    pub fn unwind_ranges(&self) -> Vec<Range<LinkAddress>> {
        let Some((found, arch)) = self.find_section(".eh_frame").zip(self.arch()) else {
            return Vec::new();
        };
        let mut section = EhFrame::new(self.raw(found), LittleEndian);
        section.set_address_size(arch.word());
        let bases = BaseAddresses::default().set_eh_frame(found.address);
        let entry = |(_, offset): (u64, usize)| {
            section
                .fde_from_offset(&bases, offset.into(), EhFrame::cie_from_offset)
                .ok()
        };
        // A signal trampoline's entry starts a byte early, inside the padding before it.
        let range = |fde: Fde<'_>| {
            LinkAddress(fde.initial_address()).plus(fde.is_signal_trampoline().into())
                ..LinkAddress(fde.end_address())
        };
        self.index(&section, &bases)
            .into_iter()
            .filter_map(entry)
            .map(range)
            .collect()
    }

    fn eh_frame_entry(&self, address: LinkAddress) -> Option<Entry<'_>> {
        let arch = self.arch()?;
        let mut bases = BaseAddresses::default();
        let header = self.headers.eh_frame_hdr.and_then(|at| {
            bases = bases.clone().set_eh_frame_hdr(at.0);
            EhFrameHdr::new(self.bytes_at(at)?, LittleEndian)
                .parse(&bases, arch.word())
                .ok()
        });
        let (start, bytes) = match self.find_section(".eh_frame") {
            Some(section) => (section.address, self.raw(section)),
            None => {
                let start = header.as_ref()?.eh_frame_ptr().direct().ok()?;
                (start, self.bytes_at(LinkAddress(start))?)
            }
        };
        let bases = bases.set_eh_frame(start);
        let mut section = EhFrame::new(bytes, LittleEndian);
        section.set_address_size(arch.word());
        section.set_vendor(vendor(arch));
        let offset = match header.as_ref().and_then(|header| header.table()) {
            Some(table) => table
                .lookup(address.0, &bases)
                .ok()?
                .direct()
                .ok()?
                .checked_sub(start)? as usize,
            None => search(
                self.cfi
                    .eh_frame
                    .get_or_init(|| self.index(&section, &bases)),
                address,
            )?,
        };
        let fde = section
            .fde_from_offset(&bases, offset.into(), EhFrame::cie_from_offset)
            .ok()?;
        Some(Entry {
            fde,
            section: Section::Eh(section),
            bases,
        })
    }

    fn debug_frame_entry(&self, address: LinkAddress) -> Option<Entry<'_>> {
        let (arch, bases) = (self.arch()?, BaseAddresses::default());
        fn open(bytes: &[u8], arch: Arch) -> DebugFrame<Slice<'_>> {
            let mut section = DebugFrame::new(bytes, LittleEndian);
            section.set_address_size(arch.word());
            section.set_vendor(vendor(arch));
            section
        }
        let (bytes, index) = self.cfi.debug_frame.get_or_init(|| {
            let bytes = self
                .section(".debug_frame")
                .unwrap_or_default()
                .into_owned();
            let index = self.index(&open(&bytes, arch), &bases);
            (bytes, index)
        });
        let section = open(bytes, arch);
        let fde = section
            .fde_from_offset(
                &bases,
                search(index, address)?.into(),
                DebugFrame::cie_from_offset,
            )
            .ok()?;
        Some(Entry {
            fde,
            section: Section::Debug(section),
            bases,
        })
    }

    fn index<'a, S: UnwindSection<Slice<'a>>>(&self, section: &S, bases: &BaseAddresses) -> Index {
        let (mut index, mut entries) = (Index::new(), section.entries(bases));
        while let Ok(Some(entry)) = entries.next() {
            if let CieOrFde::Fde(partial) = entry
                && let Ok(fde) = partial.parse(S::cie_from_offset)
                && fde.len() > 0
                && (self.headers.sections.is_empty()
                    || self.is_code(LinkAddress(fde.initial_address())))
            {
                index.push((fde.initial_address(), fde.offset()));
            }
        }
        index.sort_unstable();
        index
    }
}
