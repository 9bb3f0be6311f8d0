//! Plans each file once, however many processes load it.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use indexmap::IndexMap;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use rustc_hash::FxHashSet;

use super::agent::Agent;
use super::{CallUpdate, STUBS_NAME, Shared, locked};
use crate::address::LinkAddress;
use crate::elf::{Image, Unused};
use crate::instrument::{self, Level, Levels, Plan};
use crate::records::Map;
use crate::sampler::proc;
use crate::symbolize::Binary;
use crate::text::Text;
use crate::{machine, untrusted};

pub struct Module {
    pub number: u32,
    pub plan: Arc<Plan>,
    /// The plan as it was last rendered. The libraries of one program keep their distances from run
    /// to run.
    rendered: Mutex<Option<(LinkAddress, Arc<File>)>>,
}

#[derive(PartialEq, Eq, Hash)]
struct Identity {
    device: u64,
    inode: u64,
    size: u64,
    modified: i64,
    /// Whether its process is to be counted.
    is_wanted: bool,
}

#[derive(Default)]
struct Entry {
    /// Whoever needs a plan that is being made waits for it.
    module: Arc<OnceLock<Arc<Module>>>,
    unused: Option<Unused>,
}

#[derive(Default)]
pub struct Modules {
    known: Mutex<IndexMap<Identity, Entry>>,
    /// The positions of the patterns of `--calls` that some module has matched.
    matched: Mutex<FxHashSet<usize>>,
    count: AtomicU32,
}

/// The program gets a descriptor of this too, and other programs run the same pages.
pub fn sealed_file(name: &str, content: &[u8]) -> std::io::Result<File> {
    let mut file = File::from(memfd_create(
        name,
        MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
    )?);
    file.write_all(content)?;
    fcntl(
        &file,
        FcntlArg::F_ADD_SEALS(
            SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW,
        ),
    )?;
    Ok(file)
}

impl Module {
    pub fn rendered(&self, home: LinkAddress) -> std::io::Result<Arc<File>> {
        let mut last = locked(&self.rendered);
        if let Some((_, file)) = last.as_ref().filter(|(known, _)| *known == home) {
            return Ok(file.clone());
        }
        let file = Arc::new(sealed_file(
            &format!("{STUBS_NAME}{}", self.number),
            &self.plan.render(home),
        )?);
        Ok(last.insert((home, file)).1.clone())
    }
}

impl Modules {
    /// `None` for code that is in no ELF file which we can read.
    pub fn find(
        &self,
        agent: &Agent,
        map: &Map,
        is_wanted: bool,
        shared: &Shared,
    ) -> Option<Arc<Module>> {
        let (tid, path, root) = (agent.tid, map.plain_path(), proc::root_of(agent.tid));
        let candidates: [PathBuf; 3] = [
            untrusted::under(&root, path.as_path()),
            format!("/proc/{tid}/exe").into(),
            format!(
                "/proc/{tid}/map_files/{:x}-{:x}",
                map.start.0,
                map.start.0 + map.length
            )
            .into(),
        ];
        // An ordinary user can only reach a memfd or a deleted file through a descriptor.
        let descriptors = std::iter::once_with(|| {
            std::fs::read_dir(format!("/proc/{tid}/fd"))
                .into_iter()
                .flatten()
        });
        let descriptors = descriptors.flatten().flatten().map(|entry| entry.path());
        let is_it = |link: &PathBuf| {
            std::fs::read_link(link).is_ok_and(|target| target == map.path.as_path())
        };
        candidates
            .into_iter()
            .chain(descriptors.filter(is_it))
            .find_map(|candidate| {
                let file = untrusted::open_regular(&candidate).ok()?;
                let (found, image) = (
                    file.metadata().ok()?,
                    Image::from_file(&file, &candidate).ok()?,
                );
                let start = image.bytes().get(usize::try_from(map.offset.0).ok()?..)?;
                agent
                    .has_bytes(
                        map.start.0,
                        &start[..start.len().min(map.length as usize).min(16 << 10)],
                    )
                    .then_some(())?;
                let (device, inode, size, modified) = (
                    found.dev(),
                    found.ino(),
                    found.len(),
                    machine::modified(&found),
                );
                let identity = Identity {
                    device,
                    inode,
                    size,
                    modified,
                    is_wanted,
                };
                let cell = locked(&self.known)
                    .entry(identity)
                    .or_default()
                    .module
                    .clone();
                Some(
                    cell.get_or_init(|| self.plan(image, &path, &root, is_wanted, shared))
                        .clone(),
                )
            })
    }

    fn plan(
        &self,
        image: Image,
        path: &Text,
        root: &Path,
        is_wanted: bool,
        shared: &Shared,
    ) -> Arc<Module> {
        let binary = Arc::new(Binary::new(
            Arc::new(image),
            path.as_path().to_owned(),
            root.to_owned(),
        ));
        let image = binary.image.clone();
        let plan = Arc::new(match instrument::refusal(&image) {
            Some(reason) => {
                (shared.deliver)(CallUpdate::Problem(format!(
                    "{} is sampled, but its calls aren't counted: {reason}",
                    path.base_name()
                )));
                Plan::empty(image)
            }
            None => {
                let has_symbols = image.has_symbol_table()
                    || image.has_section(".debug_info")
                    || binary.debug_file().is_some();
                let level = if is_wanted {
                    shared.options.levels.of(path, has_symbols)
                } else {
                    Level::Minimal
                };
                Plan::new(
                    image,
                    binary.debug_file().filter(|_| level != Level::Minimal),
                    level,
                )
            }
        });
        let number = self.count.fetch_add(1, Relaxed);
        (shared.deliver)(CallUpdate::Module {
            number,
            binary,
            plan: plan.clone(),
        });
        let patterns = shared.options.levels.0.iter().enumerate();
        let matches = patterns.filter(|(_, (pattern, _))| Levels::matches(pattern, path));
        locked(&self.matched).extend(matches.map(|(position, _)| position));
        Arc::new(Module {
            number,
            plan,
            rendered: Mutex::default(),
        })
    }

    /// Lets go of the plans that no table has, once they aren't worth keeping.
    pub fn close_unused(&self, deliver: &dyn Fn(CallUpdate)) {
        let (now, mut known, mut rank) = (machine::monotonic_now(), locked(&self.known), 0);
        known.reverse();
        known.retain(|_, entry| {
            let is_unused = |module: &&Arc<Module>| {
                Arc::strong_count(&entry.module) + Arc::strong_count(module) == 2
            };
            let Some(module) = entry.module.get().filter(is_unused) else {
                entry.unused = None;
                return true;
            };
            rank += 1;
            let unused = entry.unused.get_or_insert(Unused::since(now));
            let is_kept = unused.is_worth_keeping(now, rank, || module.plan.image.is_deleted());
            if !is_kept {
                deliver(CallUpdate::ModuleClosed(module.number));
            }
            is_kept
        });
        known.reverse();
    }

    pub fn report_unmatched(&self, shared: &Shared) {
        let (matched, patterns) = (
            locked(&self.matched),
            shared.options.levels.0.iter().enumerate(),
        );
        for (_, (pattern, _)) in patterns.filter(|(position, _)| !matched.contains(position)) {
            (shared.deliver)(CallUpdate::Problem(format!(
                "no module matches {pattern} of --calls; `sampler report --view module` lists them"
            )));
        }
    }
}
