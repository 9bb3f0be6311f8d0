//! Finds an image that is stored inside another file, and mapped straight out of it.
//!
//! Only a member that starts at a page can be mapped, so no format needs to be understood but to
//! give it a name.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use object::elf::ELFMAG;

use super::image::{Image, Member};
use crate::address::FileOffset;
use crate::cursor::Cursor;
use crate::text::{Text, os_text};
use crate::untrusted;

/// The smallest page of any machine.
const PAGE: u64 = 4096;
/// How far from its code an image's start is looked for.
const FARTHEST: u64 = 128 << 20;
/// How much of an archive is searched for a member by its name.
const LARGEST_ARCHIVE: u64 = 4 << 30;

const ZIP_HEADER: &[u8; 4] = b"PK\x03\x04";
const TAR_BLOCK: usize = 512;

fn has_at(file: &File, offset: u64, magic: &[u8; 4]) -> bool {
    let mut found = [0; 4];
    file.read_exact_at(&mut found, offset).is_ok() && found == *magic
}

impl Image {
    /// The member of `file` whose code a mapping has.
    pub fn member_at(file: &File, path: &Path, offset: FileOffset, length: u64) -> Option<Self> {
        let page = offset.0 / PAGE;
        let earlier = (offset.0.saturating_sub(FARTHEST) / PAGE..=page).rev();
        // A loader may map a whole archive at once.
        let reach = if has_at(file, 0, ZIP_HEADER) {
            length.min(FARTHEST)
        } else {
            0
        };
        members(file, path, earlier.chain(page + 1..page + reach / PAGE))
            .find(|image| image.explains(offset, length))
    }

    /// Opens a path that ends in a [`Member::suffix`].
    pub fn open_member(path: &Path) -> Option<Self> {
        let whole = os_text(path);
        let mut marks = (0..whole.bytes().len()).filter(|&at| whole.bytes()[at] == b'!');
        marks.find_map(|at| {
            let (archive, suffix) = whole.bytes().split_at(at);
            let archive = Text::from(archive);
            let file = untrusted::open_regular(archive.as_path()).ok()?;
            let pages = file.metadata().ok()?.len().min(LARGEST_ARCHIVE) / PAGE;
            members(&file, archive.as_path(), 0..=pages).find(|image| {
                image
                    .member()
                    .is_some_and(|it| it.suffix().bytes() == suffix)
            })
        })
    }
}

fn members(
    file: &File,
    path: &Path,
    pages: impl Iterator<Item = u64>,
) -> impl Iterator<Item = Image> {
    let starts = pages.map(|page| page * PAGE);
    starts
        .filter(move |&start| start > 0 && has_at(file, start, &ELFMAG))
        .filter_map(move |start| {
            // A zip's header has two fields of up to 64 KB.
            let mut before = vec![0; start.min(132 << 10) as usize];
            let first = start - before.len() as u64;
            file.read_exact_at(&mut before, first).ok()?;
            let name = zip_name(&before).or_else(|| tar_name(&before));
            let name = name.filter(|name| !name.is_empty()).map(Text::from);
            Image::from_part(file, path, Some(Member { start, name })).ok()
        })
}

/// The name in the header that ends where `before` does.
fn zip_name(before: &[u8]) -> Option<&[u8]> {
    (0..before.len()).rev().find_map(|at| {
        let mut fields = Cursor(before[at..].strip_prefix(ZIP_HEADER)?);
        let (_, name_length, padding) = (fields.take(22)?, fields.u16()?, fields.u16()?);
        let name = fields.take(name_length.into())?;
        (fields.0.len() == usize::from(padding)).then_some(name)
    })
}

fn tar_name(before: &[u8]) -> Option<&[u8]> {
    let header = before.last_chunk::<TAR_BLOCK>()?;
    header[257..]
        .starts_with(b"ustar")
        .then(|| Cursor(&header[..100]).c_string())
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn a_member_is_found_by_its_code_and_again_by_its_name() {
        let library = Image::own_vdso().unwrap();
        let pad = |bytes: &[u8]| {
            let padding = bytes.len().next_multiple_of(PAGE as usize) - bytes.len();
            [&vec![0; padding], bytes].concat()
        };
        let zip = [ZIP_HEADER, &[0; 22][..], &[8, 0, 2, 0], b"lib/a.so??"].concat();
        let mut tar = [0; TAR_BLOCK];
        tar[..4].copy_from_slice(b"b.so");
        tar[257..262].copy_from_slice(b"ustar");
        let (mut file, mut start) = (tempfile::NamedTempFile::new().unwrap(), 0);
        for (header, name) in [(&zip[..], "/lib/a.so"), (&tar, "/b.so"), (b"?", "")] {
            file.write_all(&[&pad(header), library.bytes()].concat())
                .unwrap();
            start += PAGE;
            let suffix = match name {
                "" => format!("!{start:#x}"),
                _ => format!("!{name}"),
            };
            let by_code = Image::member_at(file.as_file(), file.path(), FileOffset(start), PAGE);
            let by_name = Image::open_member(format!("{}{suffix}", file.path().display()).as_ref());
            for image in [by_code.unwrap(), by_name.unwrap()] {
                let member = image.member().unwrap();
                assert_eq!((member.start, member.suffix()), (start, (&suffix).into()));
                assert_eq!(image.build_id(), library.build_id());
            }
            start += library.bytes().len() as u64;
        }
        assert!(Image::member_at(file.as_file(), file.path(), FileOffset(0), PAGE).is_none());
    }
}
