//! Names the kernel code of an imported recording. A table is only used if it is for that very
//! build.

use std::collections::BTreeMap;
use std::path::Path;

use super::Level;
use super::kallsyms::{self, Kallsyms};
use super::search::perf_cache;
use crate::address::RuntimeAddress;
use crate::cursor::Cursor;
use crate::profile::{Module, ModuleKind};
use crate::records::{FileIdentity, Map};
use crate::text::Text;

#[derive(Clone, Default)]
pub struct RecordedKernel {
    /// Stands in for the build id where perf noted none.
    pub is_our_release: bool,
    build_id: Vec<u8>,
    /// A symbol and where it was, which tells how far the kernel had been moved at boot.
    anchor: Option<(Text, u64)>,
    /// By start, with their ends: modules as `[name]`, and functions that were generated, like BPF
    /// programs.
    pieces: BTreeMap<u64, (u64, Text)>,
}

impl RecordedKernel {
    pub fn add_map(&mut self, map: &Map) {
        if let Some(symbol) = map.path.bytes().strip_prefix(b"[kernel.kallsyms]") {
            self.anchor =
                (!symbol.is_empty() && map.offset.0 != 0).then(|| (symbol.into(), map.offset.0));
            if let FileIdentity::BuildId(id) = &map.identity {
                self.build_id.clone_from(id);
            }
        } else {
            let name = map.path.base_name();
            let name = name.decoded();
            let name = name
                .split(".ko")
                .next()
                .unwrap_or_default()
                .trim_matches(['[', ']'])
                .replace('-', "_");
            self.add_symbol(map.start, map.length, format!("[{name}]").into());
        }
    }

    pub fn add_symbol(&mut self, start: RuntimeAddress, length: u64, name: Text) {
        if length > 0 && start.0 != 0 {
            self.pieces
                .insert(start.0, (start.0.saturating_add(length), name));
        }
    }

    pub fn module(&self) -> Module {
        Module {
            build_id: self.build_id.clone(),
            ..Module::special(ModuleKind::Kernel)
        }
    }

    pub(super) fn open(self) -> Names {
        let is_ours = if self.build_id.is_empty() {
            self.is_our_release
        } else {
            own_build_id() == Some(self.build_id.clone())
        };
        let running = is_ours.then(|| (Path::new(kallsyms::PATH).to_owned(), kallsyms::PATH));
        let cached = perf_cache(&self.build_id)
            .map(|folder| (folder.join("kallsyms"), "perf's build-id cache"));
        let table = running
            .into_iter()
            .chain(cached)
            .find_map(|(path, source)| {
                let (mut table, (symbol, then)) = (Kallsyms::at(&path), self.anchor.as_ref()?);
                let shift = table.address_of(symbol.bytes())?.wrapping_sub(*then);
                // Without a build id, only an unmoved kernel is evidence enough.
                (shift == 0 || !self.build_id.is_empty()).then_some((table, shift, source))
            });
        Names {
            kernel: self,
            table,
        }
    }
}

/// `/sys/kernel/notes` holds the running kernel's ELF notes.
fn own_build_id() -> Option<Vec<u8>> {
    let notes = std::fs::read("/sys/kernel/notes").ok()?;
    let mut notes = Cursor(&notes);
    loop {
        let [name_size, size, kind] = [notes.u32()?, notes.u32()?, notes.u32()?].map(u64::from);
        let (name, content) = (
            notes.take(name_size.next_multiple_of(4))?,
            notes.take(size.next_multiple_of(4))?,
        );
        if name == b"GNU\0" && kind == 3 {
            return Some(content[..size as usize].to_vec());
        }
    }
}

pub(super) struct Names {
    kernel: RecordedKernel,
    /// With what to add to an address before looking it up, and where the table is from.
    table: Option<(Kallsyms, u64, &'static str)>,
}

impl Names {
    pub fn resolve(&mut self, address: RuntimeAddress) -> Level {
        let piece = self
            .kernel
            .pieces
            .range(..=address.0)
            .next_back()
            .map(|(_, piece)| piece);
        let piece = piece
            .filter(|(end, _)| address.0 < *end)
            .map(|(_, name)| name);
        if let Some(function) = piece.filter(|name| !name.bytes().starts_with(b"[")) {
            return Level::bare(function.clone(), true);
        }
        // Modules are placed anew at each boot, so they have to be where they were.
        let table = self
            .table
            .as_mut()
            .filter(|(_, shift, _)| piece.is_none() || *shift == 0);
        let found = table
            .map(|(table, shift, _)| table.resolve(RuntimeAddress(address.0.wrapping_add(*shift))));
        let found = found.filter(|level| level.file.as_deref() == piece && level.function.named);
        found.unwrap_or_else(|| {
            Level::bare(piece.cloned().unwrap_or_else(|| "[kernel]".into()), false)
        })
    }

    pub fn describe(&self) -> String {
        match (&self.table, &self.kernel.anchor) {
            (Some((.., source)), _) => (*source).to_owned(),
            (None, None) => "none: perf wasn't allowed to see where the kernel was".to_owned(),
            (None, _) => "none: there is no readable table of that kernel here; `perf archive` \
                          carries one over"
                .to_owned(),
        }
    }
}
