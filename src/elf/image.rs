//! The bytes of an ELF file, and the ways to find things in them.

use std::borrow::Cow;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::headers::{self, Headers, Section};
use super::{cfi, go, mapping, plt, symbols};
use crate::address::{FileOffset, LinkAddress};
use crate::arch::Arch;
use crate::cursor::Cursor;
use crate::text::Text;
use crate::{machine, untrusted};

/// The most that one compressed section may unpack to.
const LARGEST_SECTION: u64 = 4 << 30;
/// Real debug information shrinks far less.
const MOST_PACKED: u64 = 200;

/// A section's content, unpacked if it was compressed.
pub type SectionData<'a> = Cow<'a, [u8]>;

/// How much of an image's start [`head_checksum`] covers. That has its layout and its build id.
pub const HEAD: usize = 4096;

/// `None` if the bytes aren't the start of an ELF file.
pub fn head_checksum(bytes: &[u8]) -> Option<u32> {
    let (mut head, length) = ([0; HEAD], bytes.len().min(HEAD));
    head[..length].copy_from_slice(&bytes[..length]);
    head.starts_with(&object::elf::ELFMAG)
        .then(|| crc32fast::hash(&head))
}

/// Where an image is in the archive that holds it. Its own offsets count from there.
pub struct Member {
    pub start: u64,
    pub name: Option<Text>,
}

impl Member {
    /// What its path has after that of the archive: `!/lib/a.so`, or `!0x1000`.
    pub fn suffix(&self) -> Text {
        match &self.name {
            Some(name) => [b"!/", name.bytes()].concat().into(),
            None => format!("!{:#x}", self.start).into(),
        }
    }
}

pub(super) enum Source {
    /// The file that is mapped, as it was then.
    File(PathBuf, Box<Metadata>),
    /// That of a process, which only has the parts that are loaded.
    Memory,
    Bytes,
}

/// Every index is built when it is first needed, by whichever thread needs it.
pub struct Image {
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    source: Source,
    member: Option<Member>,
    /// Only for one that had no name when it was opened.
    checksum: Option<u32>,
    pub(super) headers: Headers,
    pub(super) symbols: OnceLock<symbols::Table>,
    pub(super) stubs: OnceLock<Vec<plt::Stub>>,
    pub(super) cfi: cfi::Indexes,
    pub(super) go: OnceLock<Option<go::Table>>,
}

impl Image {
    /// The error is the reason, worded for the user.
    pub fn open(path: &Path) -> Result<Self, String> {
        Self::from_file(
            &untrusted::open_regular(path).map_err(|error| error.to_string())?,
            path,
        )
    }

    pub fn from_file(file: &File, path: &Path) -> Result<Self, String> {
        Self::from_part(file, path, None)
    }

    pub(super) fn from_part(
        file: &File,
        path: &Path,
        member: Option<Member>,
    ) -> Result<Self, String> {
        let metadata = file.metadata().map_err(|error| error.to_string())?;
        let start = member.as_ref().map_or(0, |member| member.start);
        let mapping = mapping::map(file, start).map_err(|error| error.to_string())?;
        let headers = headers::parse(mapping.as_ref())?;
        let source = Source::File(path.to_owned(), metadata.into());
        Ok(Self::new(mapping, headers, source, member))
    }

    pub fn own_vdso() -> Option<Self> {
        Self::from_bytes(mapping::own_vdso()?).ok()
    }

    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self, String> {
        let headers = headers::parse(bytes.as_ref())?;
        Ok(Self::new(bytes, headers, Source::Bytes, None))
    }

    pub(super) fn new(
        bytes: impl AsRef<[u8]> + Send + Sync + 'static,
        headers: Headers,
        source: Source,
        member: Option<Member>,
    ) -> Self {
        let mut image = Self {
            headers,
            bytes: Box::new(bytes),
            source,
            member,
            checksum: None,
            symbols: OnceLock::new(),
            stubs: OnceLock::new(),
            cfi: cfi::Indexes::default(),
            go: OnceLock::new(),
        };
        if image.is_copy() || image.metadata().is_some_and(|found| found.nlink() == 0) {
            image.checksum = Some(image.current_checksum());
        }
        image
    }

    /// Without a build id, it takes the code and the symbols to tell two builds apart.
    fn current_checksum(&self) -> u32 {
        let mut hasher =
            crc32fast::Hasher::new_with_initial(head_checksum(self.bytes()).unwrap_or(0));
        let is_telling = |section: &&Section| {
            let is_names =
                [object::elf::SHT_SYMTAB, object::elf::SHT_STRTAB].contains(&section.kind);
            self.build_id().is_empty() && (section.is_executable || is_names)
        };
        let sections = self.headers.sections.iter().filter(is_telling).take(64);
        sections.for_each(|section| hasher.update(self.raw(section)));
        hasher.finalize()
    }

    pub fn bytes(&self) -> &[u8] {
        (*self.bytes).as_ref()
    }

    pub fn arch(&self) -> Option<Arch> {
        self.headers.arch
    }

    pub fn build_id(&self) -> &[u8] {
        &self.headers.build_id
    }

    pub fn entry_point(&self) -> LinkAddress {
        self.headers.entry
    }

    fn origin(&self) -> Option<(&Path, &Metadata)> {
        match &self.source {
            Source::File(path, metadata) => Some((path, metadata)),
            Source::Memory | Source::Bytes => None,
        }
    }

    /// For a member of an archive, this and the metadata are the archive's.
    pub fn path(&self) -> Option<&Path> {
        self.origin().map(|(path, _)| path)
    }

    pub fn metadata(&self) -> Option<&Metadata> {
        self.origin().map(|(_, metadata)| metadata)
    }

    pub fn member(&self) -> Option<&Member> {
        self.member.as_ref()
    }

    /// Whether it was read from a process's memory.
    pub fn is_copy(&self) -> bool {
        matches!(self.source, Source::Memory)
    }

    /// Only a copy has one, or a file that had no name when it was opened.
    pub fn checksum(&self) -> Option<u32> {
        self.checksum
    }

    /// False once the file was written to in place. Deleting or replacing it leaves our mapping as
    /// it was.
    pub fn is_intact(&self) -> bool {
        let Some((path, then)) = self.origin() else {
            return true;
        };
        // The way to it through `/proc` ends with its descriptor.
        if let Some(checksum) = self.checksum {
            return checksum == self.current_checksum();
        }
        let Ok(now) = fs::metadata(path) else {
            return true;
        };
        (now.dev(), now.ino()) != (then.dev(), then.ino())
            || (now.len(), machine::modified(&now)) == (then.len(), machine::modified(then))
    }

    /// Whether the file has lost its name, or that can't be told. The path that it was opened by is
    /// no help: one through `/proc` ends with its process.
    pub fn is_deleted(&self) -> bool {
        let start = self.bytes().as_ptr().addr();
        let end = start + self.bytes().len().next_multiple_of(machine::page_size());
        let is_named = |target: PathBuf| {
            !target
                .as_os_str()
                .as_encoded_bytes()
                .ends_with(b" (deleted)")
        };
        let link = format!("/proc/self/map_files/{start:x}-{end:x}");
        self.is_copy() || (self.origin().is_some() && !fs::read_link(link).is_ok_and(is_named))
    }

    /// Linkers let neighbouring segments share a page of the file, so only the executable ones
    /// count.
    pub fn link_address(&self, offset: FileOffset) -> Option<LinkAddress> {
        let mut segments = self.headers.segments.iter();
        let segment =
            segments.find(|segment| segment.is_executable && segment.file.contains(&offset.0))?;
        Some(LinkAddress(
            segment.address.wrapping_add(offset.0 - segment.file.start),
        ))
    }

    pub fn file_offset(&self, address: LinkAddress) -> Option<FileOffset> {
        Some(FileOffset(
            (self.bytes_at(address)?.as_ptr().addr() - self.bytes().as_ptr().addr()) as u64,
        ))
    }

    /// The link-time address of the start of a mapping of code, which begins at a page and not at
    /// its segment.
    pub fn mapped_at(&self, offset: FileOffset, length: u64) -> Option<LinkAddress> {
        self.headers.mapped_at(offset, length)
    }

    /// An offset in the file that holds it, as one of its own.
    pub fn own_offset(&self, offset: FileOffset) -> FileOffset {
        let start = self.member().map_or(0, |member| member.start);
        FileOffset(offset.0.wrapping_sub(start))
    }

    /// Whether an executable mapping of the file that holds it is one of its code, or of its data.
    pub fn explains(&self, offset: FileOffset, length: u64) -> bool {
        let offset = self.own_offset(offset);
        let is_data = |segment: &headers::Segment| {
            let first_page = segment.file.start & !0xfff;
            segment.is_writable && (first_page..segment.file.end).contains(&offset.0)
        };
        self.mapped_at(offset, length).is_some() || self.headers.segments.iter().any(is_data)
    }

    /// The address and the offsets of each executable segment.
    pub fn code_segments(&self) -> impl Iterator<Item = (LinkAddress, Range<u64>)> {
        let segments = self.headers.segments.iter();
        segments
            .filter(|segment| segment.is_executable)
            .map(|segment| (LinkAddress(segment.address), segment.file.clone()))
    }

    /// Where the last of its segments ends.
    pub fn loaded_end(&self) -> FileOffset {
        let ends = self.headers.segments.iter().map(|it| it.file.end);
        FileOffset(ends.max().unwrap_or(0))
    }

    /// The link-time address of its header.
    pub fn base(&self) -> Option<LinkAddress> {
        let first = self.headers.segments.first()?;
        Some(LinkAddress(first.address.wrapping_sub(first.file.start)))
    }

    /// Whether loading it would make this mapping of code, with pages of any usual size.
    pub fn has_mapping(&self, offset: FileOffset, length: u64) -> bool {
        let mut segments = self
            .headers
            .segments
            .iter()
            .filter(|segment| segment.is_executable);
        segments.any(|segment| {
            [4 << 10, 16 << 10, 64 << 10].into_iter().any(|page: u64| {
                let pages = segment.file.start / page * page
                    ..segment.file.end.saturating_add(page - 1) / page * page;
                // The first segment is mapped with room for all the others, which then take their
                // places.
                let end = offset.0.saturating_add(length);
                pages.start == offset.0 && (pages.end == end || (offset.0 == 0 && pages.end < end))
            })
        })
    }

    /// The loaded bytes before `address` and from it on, within its segment.
    pub fn bytes_around(&self, address: LinkAddress) -> Option<(&[u8], &[u8])> {
        self.headers.segments.iter().find_map(|segment| {
            let bytes = self
                .bytes()
                .get(segment.file.start as usize..segment.file.end as usize)?;
            let (before, after) = bytes
                .split_at_checked(usize::try_from(address.0.checked_sub(segment.address)?).ok()?)?;
            (!after.is_empty()).then_some((before, after))
        })
    }

    pub fn bytes_at(&self, address: LinkAddress) -> Option<&[u8]> {
        self.bytes_around(address).map(|(_, after)| after)
    }

    /// False for the addresses, 0 among them, that linkers give to code they have discarded.
    pub fn is_code(&self, address: LinkAddress) -> bool {
        self.headers
            .sections
            .iter()
            .any(|section| section.is_executable && section.contains(address))
    }

    pub(super) fn find_section(&self, name: &str) -> Option<&Section> {
        let gnu_compressed = |section: &Section| {
            name.starts_with(".debug")
                && section.name.strip_prefix(b".z") == Some(&name.as_bytes()[1..])
        };
        let mut sections = self
            .headers
            .sections
            .iter()
            .filter(|section| !section.file.is_empty());
        sections.find(|section| section.name == name.as_bytes() || gnu_compressed(section))
    }

    pub(super) fn raw(&self, section: &Section) -> &[u8] {
        self.bytes().get(section.file.clone()).unwrap_or_default()
    }

    pub fn has_section(&self, name: &str) -> bool {
        self.find_section(name).is_some()
    }

    /// A section that is absent is empty.
    pub fn section(&self, name: &str) -> Result<SectionData<'_>, String> {
        let Some(section) = self.find_section(name) else {
            return Ok(Cow::Borrowed(&[]));
        };
        let raw = self
            .bytes()
            .get(section.file.clone())
            .ok_or_else(|| format!("{name} lies outside the file"))?;
        if !section.is_compressed && !section.name.starts_with(b".zdebug") {
            return Ok(Cow::Borrowed(raw));
        }
        self.unpack(Cursor(raw), section.is_compressed)
            .map(Cow::Owned)
            .ok_or_else(|| format!("{name} doesn't unpack"))
    }

    fn unpack(&self, mut raw: Cursor<'_>, has_elf_header: bool) -> Option<Vec<u8>> {
        const ZLIB: u32 = 1;
        const ZSTD: u32 = 2;
        let (format, size) = if !has_elf_header {
            (raw.array()? == *b"ZLIB").then_some((ZLIB, u64::from_be_bytes(raw.array()?)))?
        } else if self.headers.is_64_bit {
            let (format, _reserved, size, _alignment) =
                (raw.u32()?, raw.u32()?, raw.u64()?, raw.u64()?);
            (format, size)
        } else {
            let (format, size, _alignment) = (raw.u32()?, raw.u32()?, raw.u32()?);
            (format, size.into())
        };
        let (mut content, most) = (
            Vec::new(),
            LARGEST_SECTION.min((16 << 20) + MOST_PACKED * raw.0.len() as u64),
        );
        content
            .try_reserve_exact(usize::try_from(size).ok().filter(|_| size <= most)?)
            .ok()?;
        match format {
            ZLIB => drop(flate2::Decompress::new(true).decompress_vec(
                raw.0,
                &mut content,
                flate2::FlushDecompress::Finish,
            )),
            ZSTD => drop(
                zstd::Decoder::with_buffer(raw.0)
                    .ok()?
                    .take(size)
                    .read_to_end(&mut content),
            ),
            _ => return None,
        }
        (content.len() as u64 == size).then_some(content)
    }
}
