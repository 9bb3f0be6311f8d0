//! Loads the sections of DWARF files, the split ones among them, and keeps their bytes alive.

use std::borrow::Cow;
use std::cell::Cell;
use std::path::PathBuf;
use std::sync::Arc;

use addr2line::SplitDwarfLoad;
use gimli::{DwarfPackage, LittleEndian, Reader as _, SectionId};
use typed_arena::Arena;

use crate::elf::{Image, Slice};
use crate::symbolize::{Binary, Search};
use crate::text::Text;
use crate::untrusted::under;

pub type Reader<'a> = gimli::RelocateReader<Slice<'a>, Discarded<'a>>;

/// Linkers leave the debug information of discarded functions in place, at address 0, where it
/// overlaps real code. While this is set, a section's zero addresses read as the tombstone that
/// gimli and addr2line skip.
#[derive(Clone, Copy, Debug)]
pub struct Discarded<'a>(&'a Cell<u64>);

impl gimli::Relocate for Discarded<'_> {
    fn relocate_address(&self, _: usize, address: u64) -> gimli::Result<u64> {
        Ok(if address == 0 { self.0.get() } else { address })
    }

    fn relocate_offset(&self, _: usize, offset: usize) -> gimli::Result<usize> {
        Ok(offset)
    }
}

#[derive(Default)]
pub struct Store {
    images: Arena<Arc<Image>>,
    unpacked: Arena<Vec<u8>>,
    /// What a zero address reads as: in the sections where zero ends a list, in `.debug_info`, and
    /// in the others.
    zero: Cell<u64>,
    in_entries: Cell<u64>,
    tombstone: Cell<u64>,
}

impl Store {
    pub fn sections(
        &self,
        image: Arc<Image>,
        is_split: bool,
    ) -> Result<gimli::Dwarf<Reader<'_>>, String> {
        self.tombstone
            .set(u64::MAX >> (64 - 8 * image.arch().map_or(8, |arch| arch.word())));
        let image = &**self.images.alloc(image);
        gimli::Dwarf::load(|id| self.section(image, id, is_split))
    }

    /// A unit's own zero address is the base of its ranges, so it has to be read as it is.
    pub fn reading_units<T>(&self, read: impl FnOnce() -> T) -> T {
        self.in_entries.set(0);
        let result = read();
        self.in_entries.set(self.tombstone.get());
        result
    }

    fn section<'a>(
        &'a self,
        image: &'a Image,
        id: SectionId,
        is_split: bool,
    ) -> Result<Reader<'a>, String> {
        use SectionId::*;
        // Unpacking is the main cost of a distribution's debug file, so leave what no lookup reads.
        // A package's index is checked against the sizes of all its sections, and binutils writes
        // an empty index of type units that gimli refuses.
        let is_unread = matches!(
            id,
            DebugLoc | DebugLocLists | DebugMacro | DebugMacinfo | DebugTypes | DebugNames
        );
        let name = if is_split {
            id.dwo_name().filter(|_| id != DebugTuIndex)
        } else {
            (!is_unread).then(|| id.name())
        };
        let bytes = match name
            .map(|name| image.section(name))
            .transpose()?
            .unwrap_or_default()
        {
            Cow::Borrowed(bytes) => bytes,
            Cow::Owned(bytes) => self.unpacked.alloc(bytes).as_slice(),
        };
        let zero = match id {
            DebugInfo => &self.in_entries,
            DebugRanges => &self.zero,
            _ => &self.tombstone,
        };
        Ok(Reader::new(
            Slice::new(bytes, LittleEndian),
            Discarded(zero),
        ))
    }
}

/// Finds the part of a unit that `-gsplit-dwarf` left out of the binary.
pub struct Split<'a> {
    binary: Arc<Binary>,
    /// The file that holds the skeleton units.
    skeletons: Arc<Image>,
    /// The `.dwp` file, once it has been looked for.
    package: Option<Option<DwarfPackage<Reader<'a>>>>,
}

impl<'a> Split<'a> {
    pub fn new(binary: Arc<Binary>, skeletons: Arc<Image>) -> Self {
        Self {
            binary,
            skeletons,
            package: None,
        }
    }

    pub fn load(
        &mut self,
        wanted: &SplitDwarfLoad<Reader<'a>>,
        store: &'a Store,
        search: &Search,
    ) -> Result<Arc<gimli::Dwarf<Reader<'a>>>, String> {
        if self.package.is_none() {
            self.package = Some(self.open_package(store, search));
        }
        if let Some(Ok(Some(unit))) = self
            .package
            .iter()
            .flatten()
            .next()
            .map(|package| package.find_cu(wanted.dwo_id, &wanted.parent))
        {
            return Ok(Arc::new(unit));
        }
        let text = |part: &Option<Reader<'a>>| {
            Text::from(
                part.as_ref()
                    .and_then(|part| part.to_slice().ok())
                    .unwrap_or_default(),
            )
        };
        let name = text(&wanted.path);
        let stated = under(
            &self.binary.root(),
            &text(&wanted.comp_dir).as_path().join(name.as_path()),
        );
        let base_name = name.base_name();
        let mut places = [stated]
            .into_iter()
            .chain(self.elsewhere(base_name.as_path().to_owned(), search));
        let found = places.find_map(|path| {
            let mut sections = store
                .sections(Arc::new(Image::open(&path).ok()?), true)
                .ok()?;
            sections.make_dwo(&wanted.parent);
            let id = sections.unit(sections.units().next().ok()??).ok()?.dwo_id;
            (id == Some(wanted.dwo_id)).then_some(sections)
        });
        found
            .map(Arc::new)
            .ok_or_else(|| format!("the split debug file {name} is missing or for another build"))
    }

    /// Beside the binary, beside its debug file, and in the user's folders.
    fn elsewhere(&self, name: PathBuf, search: &Search) -> Vec<PathBuf> {
        let files = [
            Some(under(&self.binary.root(), &self.binary.path)),
            self.skeletons.path().map(PathBuf::from),
        ];
        files
            .into_iter()
            .flatten()
            .map(|file| file.with_file_name(&name))
            .chain(search.in_folders(&name))
            .collect()
    }

    fn open_package(&self, store: &'a Store, search: &Search) -> Option<DwarfPackage<Reader<'a>>> {
        let name = PathBuf::from(self.binary.path.file_name()?).with_added_extension("dwp");
        let image = self
            .elsewhere(name, search)
            .iter()
            .find_map(|path| Image::open(path).ok())?;
        let image = &**store.images.alloc(Arc::new(image));
        let empty = Reader::new(Slice::new(&[], LittleEndian), Discarded(&store.zero));
        DwarfPackage::load(
            |id| store.section(image, id, true).map_err(|_| gimli::Error::Io),
            empty,
        )
        .ok()
    }
}
