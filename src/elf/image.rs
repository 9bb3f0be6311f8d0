//! The bytes of an ELF file, and the ways to find things in them.

use std::borrow::Cow;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::headers::{self, Headers, Section};
use super::{cfi, go, mapping, plt, symbols};
use crate::address::{FileOffset, LinkAddress};
use crate::arch::Arch;
use crate::cursor::Cursor;
use crate::{machine, untrusted};

/// The most that one compressed section may unpack to.
const LARGEST_SECTION: u64 = 4 << 30;
/// Real debug information shrinks far less.
const MOST_PACKED: u64 = 200;

/// A section's content, unpacked if it was compressed.
pub type SectionData<'a> = Cow<'a, [u8]>;

/// Every index is built when it is first needed, by whichever thread needs it.
pub struct Image {
    bytes: Box<dyn AsRef<[u8]> + Send + Sync>,
    /// The file that is mapped, as it was then.
    origin: Option<(PathBuf, Metadata)>,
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
        let metadata = file.metadata().map_err(|error| error.to_string())?;
        let mapping = mapping::map(file).map_err(|error| error.to_string())?;
        Ok(Self {
            origin: Some((path.to_owned(), metadata)),
            ..Self::from_bytes(mapping)?
        })
    }

    pub fn own_vdso() -> Option<Self> {
        Self::from_bytes(mapping::own_vdso()?).ok()
    }

    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self, String> {
        Ok(Self {
            headers: headers::parse(bytes.as_ref())?,
            bytes: Box::new(bytes),
            origin: None,
            symbols: OnceLock::new(),
            stubs: OnceLock::new(),
            cfi: cfi::Indexes::default(),
            go: OnceLock::new(),
        })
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

    pub fn path(&self) -> Option<&Path> {
        self.origin.as_ref().map(|(path, _)| path.as_path())
    }

    pub fn metadata(&self) -> Option<&Metadata> {
        self.origin.as_ref().map(|(_, metadata)| metadata)
    }

    /// False once the file was written to in place. Deleting or replacing it leaves our mapping as
    /// it was.
    pub fn is_intact(&self) -> bool {
        let Some((path, then)) = &self.origin else {
            return true;
        };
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
        self.origin.is_some()
            && !fs::read_link(format!("/proc/self/map_files/{start:x}-{end:x}")).is_ok_and(is_named)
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
        let mut segments = self
            .headers
            .segments
            .iter()
            .filter(|segment| segment.is_executable);
        let segment = segments.find(|segment| {
            segment.file.start < offset.0.saturating_add(length) && offset.0 < segment.file.end
        })?;
        Some(LinkAddress(
            segment
                .address
                .wrapping_add(offset.0)
                .wrapping_sub(segment.file.start),
        ))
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
