//! A program or library, with the separate debug file that belongs to it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use super::demangle::demangle;
use crate::address::LinkAddress;
use crate::cursor::Cursor;
use crate::elf::Image;
use crate::machine;
use crate::text::{Text, hex, os_text};
use crate::untrusted::{self, under};

const SYSTEM_DEBUG_FOLDER: &str = "/usr/lib/debug";
/// Larger source files are not read.
const LARGEST_SOURCE: u64 = 16 << 20;

pub struct Binary {
    pub image: Arc<Image>,
    /// Where the file is, as its process saw it.
    pub path: PathBuf,
    /// The root folder of the latest process that has mapped it. If that isn't ours, it ends with
    /// the process.
    root: Mutex<PathBuf>,
    /// Nothing shows that it is the file that ran, but that the user pointed to it.
    pub is_unverified: bool,
    debug: OnceLock<Lookup>,
}

/// The result of looking for a debug file.
#[derive(Default)]
pub(super) struct Lookup {
    /// The file, and how it was found.
    pub found: Option<(Arc<Image>, &'static str)>,
    /// Files in the right place that are for another build.
    pub rejected: Vec<String>,
}

/// `.build-id/ab/cdef.debug`
pub(super) fn build_id_path(folder: &Path, id: &[u8]) -> Option<PathBuf> {
    let (first, rest) = id.split_at_checked(1)?;
    Some(folder.join(format!(".build-id/{}/{}.debug", hex(first), hex(rest))))
}

impl Binary {
    pub fn new(image: Arc<Image>, path: PathBuf, root: PathBuf) -> Self {
        Self {
            image,
            path,
            root: root.into(),
            is_unverified: false,
            debug: OnceLock::new(),
        }
    }

    pub fn root(&self) -> PathBuf {
        self.root
            .lock()
            .map_or_else(|_| "/".into(), |root| root.clone())
    }

    pub fn is_in_other_root(&self) -> bool {
        self.root() != Path::new("/")
    }

    /// A process has mapped it. The debug file in a container is opened at once, while there is a
    /// way in.
    pub fn meet_in(&self, root: PathBuf) {
        if root == Path::new("/") {
            return;
        }
        self.root
            .lock()
            .into_iter()
            .for_each(|mut known| known.clone_from(&root));
        if self.debug.get().is_none()
            && let lookup = self.look_for_debug_file()
            && (lookup.found.is_some() || root.exists())
        {
            let _ = self.debug.set(lookup);
        }
    }

    /// The vDSO at `range` in the memory of a task, named as under `/proc`.
    pub fn vdso(task: &str, range: Range<u64>) -> Result<Self, String> {
        let mut bytes = vec![0; range.end.saturating_sub(range.start).min(1 << 20) as usize];
        let read = File::open(format!("/proc/{task}/mem"))
            .and_then(|memory| memory.read_exact_at(&mut bytes, range.start));
        read.map_err(|error| format!("the vDSO couldn't be read: {error}"))?;
        Ok(Self::new(
            Arc::new(Image::from_bytes(bytes)?),
            "[vdso]".into(),
            "/".into(),
        ))
    }

    pub fn own_vdso() -> Result<Self, String> {
        Ok(Self::new(
            Arc::new(Image::own_vdso().ok_or("this process has no vDSO")?),
            "[vdso]".into(),
            "/".into(),
        ))
    }

    pub(super) fn with_debug_file(self, file: Arc<Image>, how: &'static str) -> Self {
        Self {
            debug: Lookup {
                found: Some((file, how)),
                rejected: Vec::new(),
            }
            .into(),
            ..self
        }
    }

    pub(super) fn unverified(self) -> Self {
        Self {
            is_unverified: true,
            ..self
        }
    }

    /// `table_lock` or `server+0x40`, for an address in a variable.
    pub fn variable(&self, address: LinkAddress) -> Option<Text> {
        let (name, offset) = self
            .image
            .variable(address)
            .or_else(|| self.debug_file()?.variable(address))?;
        let suffix = if offset == 0 {
            String::new()
        } else {
            format!("+{offset:#x}")
        };
        Some([demangle(name).bytes(), suffix.as_bytes()].concat().into())
    }

    /// The content of a source file that it names, unless that has changed since it was built.
    pub(super) fn source_file(&self, path: &Text) -> Option<Vec<u8>> {
        let path = Some(path.as_path()).filter(|path| path.is_absolute())?;
        let file = untrusted::open_regular(&under(&self.root(), path)).ok()?;
        let (source, built) = (file.metadata().ok()?, self.image.metadata()?);
        // A binary can name any path as its source. Tell nothing about a file that its owner
        // couldn't read.
        let is_open_to_owner = source.mode() & 0o004 != 0 || source.uid() == built.uid();
        let is_as_built = machine::modified(&source) <= machine::modified(built);
        (is_open_to_owner && is_as_built)
            .then(|| untrusted::read_bounded(&file, LARGEST_SOURCE).ok())?
    }

    pub fn debug_file(&self) -> Option<&Image> {
        self.lookup().found.as_ref().map(|(image, _)| &**image)
    }

    pub(super) fn lookup(&self) -> &Lookup {
        self.debug.get_or_init(|| self.look_for_debug_file())
    }

    fn look_for_debug_file(&self) -> Lookup {
        let mut lookup = Lookup::default();
        let candidates = if self.image.has_section(".debug_info") {
            Vec::new()
        } else {
            self.candidates()
        };
        for (path, how) in candidates {
            match Image::open(&path) {
                Ok(file)
                    if file.bytes().len() == self.image.bytes().len()
                        && !file.has_section(".debug_info") => {}
                Ok(file) if self.is_described_by(&file) => {
                    return Lookup {
                        found: Some((Arc::new(file), how)),
                        rejected: Vec::new(),
                    };
                }
                Ok(_) => lookup
                    .rejected
                    .push(format!("{} is for another build", os_text(path))),
                Err(reason) if path.exists() => {
                    lookup.rejected.push(format!("{}: {reason}", os_text(path)))
                }
                Err(_) => {}
            }
        }
        lookup
    }

    /// Where GDB would look: in the process's own root, and then in ours.
    fn candidates(&self) -> Vec<(PathBuf, &'static str)> {
        let system = Path::new(SYSTEM_DEBUG_FOLDER);
        let mut places = Vec::from_iter(
            build_id_path(system, self.image.build_id()).map(|path| (path, "build id")),
        );
        if let Some(((name, _), folder)) = self.debug_link().zip(self.path.parent()) {
            let folders = [
                folder.to_owned(),
                folder.join(".debug"),
                under(system, folder),
            ];
            places.extend(folders.map(|folder| (folder.join(name.as_path()), "debug link")));
        }
        let root = self.root();
        let inside = places
            .iter()
            .filter(|_| root != Path::new("/"))
            .map(|(path, how)| (under(&root, path), *how));
        inside.chain(places.iter().cloned()).collect()
    }

    fn debug_link(&self) -> Option<(Text, u32)> {
        let section = self.image.section(".gnu_debuglink").ok()?;
        Some((
            Text::from(Cursor(&section).c_string()).base_name(),
            u32::from_le_bytes(*section.last_chunk()?),
        ))
    }

    /// Whether `other` is this build's debug file, or this build before it was stripped.
    pub(super) fn is_described_by(&self, other: &Image) -> bool {
        if !self.image.build_id().is_empty() {
            return self.image.build_id() == other.build_id();
        }
        let same_code = || match (self.image.section(".text"), other.section(".text")) {
            (Ok(ours), Ok(theirs)) => !ours.is_empty() && ours == theirs,
            _ => false,
        };
        self.debug_link()
            .is_some_and(|(_, checksum)| checksum == crc32fast::hash(other.bytes()))
            || same_code()
    }

    /// The file that `dwz` moved shared debug information into. `elsewhere` looks for a build id.
    pub(super) fn supplement(
        &self,
        of: &Image,
        elsewhere: impl FnOnce(&[u8]) -> Option<Image>,
    ) -> Result<Option<Image>, String> {
        let section = of.section(".gnu_debugaltlink")?;
        let mut fields = Cursor(&section);
        let (name, id) = (Text::from(fields.c_string()), fields.0);
        if id.is_empty() {
            return Ok(None);
        }
        let beside = of
            .path()
            .and_then(|path| Some(path.canonicalize().ok()?.parent()?.join(name.as_path())));
        let stated = [
            Some(under(&self.root(), name.as_path())),
            build_id_path(Path::new(SYSTEM_DEBUG_FOLDER), id),
        ];
        let mut places = beside.into_iter().chain(stated.into_iter().flatten());
        let found =
            places.find_map(|path| Image::open(&path).ok().filter(|file| file.build_id() == id));
        found
            .or_else(|| elsewhere(id))
            .map(Some)
            .ok_or_else(|| format!("the dwz file {name} is missing"))
    }
}
