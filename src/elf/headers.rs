//! Reads the headers of a 32-bit or 64-bit ELF file into one form.

use std::ops::Range;

use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{LittleEndian as LE, elf};

use crate::address::{FileOffset, LinkAddress};
use crate::arch::Arch;

pub struct Headers {
    /// `None` for an architecture whose code we can name but not read.
    pub arch: Option<Arch>,
    pub is_64_bit: bool,
    pub entry: LinkAddress,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    pub has_damaged_sections: bool,
    pub eh_frame_hdr: Option<LinkAddress>,
    pub dynamic: Option<FileOffset>,
    pub build_id: Vec<u8>,
}

impl Headers {
    /// See [`super::Image::mapped_at`].
    pub fn mapped_at(&self, offset: FileOffset, length: u64) -> Option<LinkAddress> {
        let end = offset.0.wrapping_add(length);
        // A mapping can start before an image that is in an archive.
        let start = if end < offset.0 { 0 } else { offset.0 };
        let segment = self.segments.iter().find(|segment| {
            segment.is_executable && segment.file.start < end && start < segment.file.end
        })?;
        let distance = offset.0.wrapping_sub(segment.file.start);
        Some(LinkAddress(segment.address.wrapping_add(distance)))
    }
}

/// The part of a loaded segment that comes from the file.
pub struct Segment {
    pub address: u64,
    pub file: Range<u64>,
    pub is_executable: bool,
    pub is_writable: bool,
}

pub struct Section {
    pub name: Vec<u8>,
    pub kind: elf::SectionType,
    pub address: u64,
    pub size: u64,
    /// Empty for a section that takes no room in the file.
    pub file: Range<usize>,
    pub link: usize,
    pub is_executable: bool,
    pub is_loaded: bool,
    pub is_compressed: bool,
}

impl Section {
    pub fn contains(&self, address: LinkAddress) -> bool {
        address.0.wrapping_sub(self.address) < self.size
    }
}

pub fn parse(bytes: &[u8]) -> Result<Headers, String> {
    let parsed = match object::FileKind::parse(bytes) {
        Ok(object::FileKind::Elf64) => parse_as::<elf::FileHeader64<LE>>(bytes),
        Ok(object::FileKind::Elf32) => parse_as::<elf::FileHeader32<LE>>(bytes),
        _ => return Err("not an ELF file".to_owned()),
    };
    parsed.map_err(|error| format!("damaged ELF file ({error})"))
}

fn parse_as<Elf: FileHeader<Endian = LE>>(bytes: &[u8]) -> object::Result<Headers> {
    let header = Elf::parse(bytes)?;
    header.endian()?;
    let mut headers = Headers {
        arch: match header.e_machine(LE) {
            elf::EM_X86_64 => Some(Arch::X86_64),
            elf::EM_386 => Some(Arch::X86),
            elf::EM_AARCH64 => Some(Arch::Aarch64),
            _ => None,
        },
        is_64_bit: header.is_type_64(),
        entry: LinkAddress(header.e_entry(LE).into()),
        segments: Vec::new(),
        sections: Vec::new(),
        has_damaged_sections: header.sections(LE, bytes).is_err(),
        eh_frame_hdr: None,
        dynamic: None,
        build_id: Vec::new(),
    };
    let mut notes = Vec::new();
    for segment in header.program_headers(LE, bytes)? {
        let (address, (offset, size)) = (segment.p_vaddr(LE).into(), segment.file_range(LE));
        match segment.p_type(LE) {
            elf::PT_LOAD => headers.segments.push(Segment {
                address,
                file: offset..offset.saturating_add(size),
                is_executable: segment.p_flags(LE).contains(elf::PF_X),
                is_writable: segment.p_flags(LE).contains(elf::PF_W),
            }),
            elf::PT_DYNAMIC => headers.dynamic = Some(FileOffset(offset)),
            elf::PT_GNU_EH_FRAME => headers.eh_frame_hdr = Some(LinkAddress(address)),
            _ => notes.extend(segment.notes(LE, bytes).ok().flatten()),
        }
    }
    // The loader doesn't need the section table, so a program with a damaged one still runs, and
    // can be unwound.
    if let Ok(table) = header.sections(LE, bytes) {
        for section in table.iter() {
            let (offset, size) = section.file_range(LE).unwrap_or_default();
            let flags = section.sh_flags(LE);
            headers.sections.push(Section {
                name: table.section_name(LE, section).unwrap_or_default().to_vec(),
                kind: section.sh_type(LE),
                address: section.sh_addr(LE).into(),
                size: section.sh_size(LE).into(),
                file: offset as usize..offset.saturating_add(size) as usize,
                link: section.sh_link(LE) as usize,
                is_executable: flags.contains(elf::SHF_EXECINSTR),
                is_loaded: flags.contains(elf::SHF_ALLOC),
                is_compressed: flags.contains(elf::SHF_COMPRESSED),
            });
            // A separate debug file keeps its program headers, but not what they point at: sections
            // come first.
            notes.splice(0..0, section.notes(LE, bytes).ok().flatten());
        }
    }
    let mut notes = notes
        .into_iter()
        .flat_map(|notes| notes.map_while(Result::ok));
    let id = notes
        .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID);
    headers.build_id = id.map(|note| note.desc().to_vec()).unwrap_or_default();
    Ok(headers)
}
