//! Looks for binaries and debug files beyond the usual places: in the user's folders, and through
//! debuginfod.

use std::cell::OnceCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Binary;
use super::binary::build_id_path;
use super::debuginfod::{self, Artifact};
use super::notice::Announce;
use crate::elf::Image;
use crate::machine;
use crate::profile::{Module, ModuleKind};
use crate::text::os_text;
use crate::untrusted::under;

/// How much of a `--symbols` folder is searched when no file has the expected name.
const MOST_FILES: usize = 20_000;

/// The place of a build in perf's cache: a folder of files, or with an old perf the binary itself.
pub(super) fn perf_cache(id: &[u8]) -> Option<PathBuf> {
    let home = || Some(Path::new(&std::env::var_os("HOME")?).join(".debug"));
    let cache = std::env::var_os("PERF_BUILDID_DIR")
        .map(PathBuf::from)
        .or_else(home)?;
    Some(build_id_path(&cache, id)?.with_extension(""))
}

pub(super) fn misfit(image: &Image) -> String {
    format!(
        "{} has its code in another place than the file that ran",
        os_text(image.path().unwrap_or("".as_ref()))
    )
}

#[derive(Default)]
pub struct Search {
    folders: Vec<PathBuf>,
    debuginfod: Option<debuginfod::Client>,
    /// Every ELF file under the folders, by build id.
    catalogue: OnceCell<FxHashMap<Vec<u8>, Vec<PathBuf>>>,
}

impl Search {
    /// Uses debuginfod if `DEBUGINFOD_URLS` is set.
    pub fn new(folders: Vec<PathBuf>, announce: Announce) -> Self {
        Self {
            folders,
            debuginfod: debuginfod::Client::from_environment(announce),
            catalogue: OnceCell::new(),
        }
    }

    /// Whether there is nowhere to look but the usual places.
    pub fn is_empty(&self) -> bool {
        self.folders.is_empty() && self.debuginfod.is_none()
    }

    /// The very file that ran, for its code. The error says why it can't be had.
    pub fn binary(&self, module: &Module) -> Result<Binary, String> {
        let is_same = |image: &Image| match image.metadata() {
            _ if !module.build_id.is_empty() => image.build_id() == module.build_id,
            found => found.is_some_and(|found| {
                (found.len(), machine::modified(found)) == (module.size, module.modified)
            }),
        };
        let path = module.path.as_path();
        let in_place = Image::open(path)
            .or_else(|reason| Image::open_member(path).ok_or(reason))
            .map_err(|reason| format!("{} can't be read: {reason}", module.path));
        let in_place = in_place.and_then(|image| {
            is_same(&image)
                .then_some(image)
                .ok_or_else(|| format!("{} has changed since it was recorded", module.path))
        });
        let image = in_place.or_else(|reason| {
            let mut local = self
                .candidates(module)
                .filter_map(|path| Image::open(&path).ok());
            let local = local.find(|image| is_same(image) && image.has_section(".text"));
            local
                .or_else(|| {
                    self.debuginfod.as_ref()?.get(
                        &module.build_id,
                        Artifact::Executable,
                        &module.name(),
                    )
                })
                .ok_or(reason)
        })?;
        Ok(Binary::new(Arc::new(image), path.to_owned(), "/".into()))
    }

    /// For a module that nothing identifies: a file of its name in the user's folders, if that
    /// `fits` what is known. `None` if they have no such file.
    pub fn on_trust(
        &self,
        module: &Module,
        fits: impl Fn(&Image) -> bool,
    ) -> Option<Result<Binary, String>> {
        let images = self
            .named_like(module)
            .into_iter()
            .filter_map(|path| Some((Image::open(&path).ok()?, path)));
        let judge = |(image, path): (Image, PathBuf)| match fits(&image) {
            // Its debug file is looked for beside it.
            true => Ok(Binary::new(Arc::new(image), path, "/".into()).unverified()),
            false => Err(misfit(&image)),
        };
        images
            .filter(|(image, _)| !image.code_ranges().is_empty())
            .map(judge)
            .min_by_key(Result::is_err)
    }

    /// Like [`Self::binary`], with the best debug file.
    pub fn code_and_names(&self, module: &Module) -> Result<Binary, String> {
        self.binary(module).and_then(|_| self.best(module))
    }

    /// The best source of names for a module, if there is any.
    pub(super) fn best(&self, module: &Module) -> Result<Binary, String> {
        let binary = self.binary(module);
        if binary.as_ref().is_ok_and(|binary| {
            binary
                .debug_file()
                .unwrap_or(&binary.image)
                .has_section(".debug_info")
        }) {
            return binary;
        }
        let belongs = |image: &Image| match &binary {
            Ok(binary) => binary.is_described_by(image),
            Err(_) => !module.build_id.is_empty() && image.build_id() == module.build_id,
        };
        let local = |section| {
            let mut images = self
                .candidates(module)
                .filter_map(|path| Image::open(&path).ok());
            let image = images.find(|image| belongs(image) && image.has_section(section))?;
            let is_cached = image
                .path()
                .zip(perf_cache(&module.build_id))
                .is_some_and(|(path, cache)| path.starts_with(cache));
            Some((
                image,
                if is_cached {
                    "perf's build-id cache"
                } else {
                    "--symbols"
                },
            ))
        };
        let fetched = || {
            self.debuginfod
                .as_ref()?
                .get(&module.build_id, Artifact::DebugInfo, &module.name())
        };
        let found = local(".debug_info")
            .or_else(|| Some((fetched()?, "debuginfod")))
            .or_else(|| local(".symtab"));
        let Some((file, how)) = found else {
            return binary;
        };
        let file = Arc::new(file);
        let binary = binary.unwrap_or_else(|_| {
            Binary::new(file.clone(), module.path.as_path().to_owned(), "/".into())
        });
        Ok(binary.with_debug_file(file, how))
    }

    /// Files in the user's folders that bear the module's name, but are not for the build that ran.
    pub(super) fn mismatches(&self, module: &Module, is_used: bool) -> Vec<String> {
        let is_other = |image: Image| match module.kind {
            ModuleKind::UnreadFile if module.build_id.is_empty() => !is_used,
            _ => image.build_id() != module.build_id,
        };
        let mut others = self.named_like(module);
        others.retain(|path| Image::open(path).is_ok_and(is_other));
        others
            .iter()
            .map(|path| format!("{} is for another build", os_text(path)))
            .collect()
    }

    pub(super) fn by_build_id(&self, id: &[u8]) -> Option<Image> {
        let local = self.catalogued(id).find_map(|path| Image::open(&path).ok());
        local.or_else(|| {
            self.debuginfod.as_ref()?.get(
                id,
                Artifact::DebugInfo,
                &"shared debug information".into(),
            )
        })
    }

    /// Where a `.dwo` or `.dwp` file of this name could be among the user's folders.
    pub(super) fn in_folders<'a>(&'a self, name: &'a Path) -> impl Iterator<Item = PathBuf> + 'a {
        self.folders.iter().map(move |folder| folder.join(name))
    }

    fn candidates<'a>(&'a self, module: &'a Module) -> impl Iterator<Item = PathBuf> + 'a {
        let catalogued = std::iter::once_with(|| self.catalogued(&module.build_id)).flatten();
        let cached = perf_cache(&module.build_id).into_iter();
        let cached = cached.flat_map(|place| {
            [
                place.join("elf"),
                place.join("debug"),
                place.join("vdso"),
                place,
            ]
        });
        self.named_like(module)
            .into_iter()
            .chain(cached)
            .chain(catalogued)
    }

    fn named_like(&self, module: &Module) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        for folder in &self.folders {
            let itself = Some(folder.clone())
                .filter(|file| file.file_name() == module.path.as_path().file_name());
            let inside = [
                folder.join(module.name().as_path()),
                under(folder, module.path.as_path()),
            ];
            for path in itself.into_iter().chain(inside) {
                paths.extend([path.with_added_extension("debug"), path]);
            }
            paths.extend(build_id_path(folder, &module.build_id));
        }
        paths
    }

    fn catalogued(&self, id: &[u8]) -> impl Iterator<Item = PathBuf> + use<'_> {
        let catalogue = self.catalogue.get_or_init(|| {
            let mut catalogue = FxHashMap::<_, Vec<_>>::default();
            let mut paths = self.folders.clone();
            let mut next = 0;
            while let Some(path) = paths.get(next).filter(|_| next < MOST_FILES).cloned() {
                next += 1;
                if let Ok(entries) = fs::read_dir(&path) {
                    paths.extend(
                        entries
                            .flatten()
                            .map(|entry| entry.path())
                            .take(MOST_FILES.saturating_sub(paths.len())),
                    );
                } else if let Some(image) = Image::open(&path)
                    .ok()
                    .filter(|image| !image.build_id().is_empty())
                {
                    catalogue
                        .entry(image.build_id().to_vec())
                        .or_default()
                        .push(path);
                }
            }
            catalogue
        });
        catalogue.get(id).into_iter().flatten().cloned()
    }
}
