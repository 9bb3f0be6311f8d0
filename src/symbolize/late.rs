//! Names what a recording left unnamed: the last second of a killed recorder, and modules whose
//! debug files turn up later.

use std::sync::Arc;

use super::search::misfit;
use super::{ModuleNamer, Search, Symbolizer, kernel_module};
use crate::address::FileOffset;
use crate::elf::Image;
use crate::profile::{FrameId, ModuleId, ModuleKind, Names, Profile};

/// Afterwards, with these names added, every frame has a chain.
pub fn fill_in(profile: &Profile, search: Search) -> Names {
    let wants_more: Vec<_> = std::iter::zip(&profile.modules, &profile.name_sources)
        .map(|(module, source)| {
            let is_file = matches!(module.kind, ModuleKind::File | ModuleKind::UnreadFile);
            is_file && !search.is_empty() && !source.as_ref().is_some_and(|source| source.has_lines)
        })
        .collect();
    let mut by_module = vec![Vec::new(); profile.modules.len()];
    for (index, frame) in profile.frames.iter().enumerate() {
        if wants_more[frame.module.index()] || profile.locations(FrameId::new(index)).is_empty() {
            by_module[frame.module.index()].push((FrameId::new(index), frame.address));
        }
    }
    let mut symbolizer = Symbolizer::new(search);
    for (index, mut frames) in by_module
        .into_iter()
        .enumerate()
        .filter(|(_, frames)| !frames.is_empty())
    {
        let (id, module) = (ModuleId::new(index), &profile.modules[index]);
        let known = profile.name_sources[index].as_ref();
        let binary = match module.kind {
            ModuleKind::UnreadFile if module.build_id.is_empty() => {
                let fits = |image: &Image| {
                    // An import that had the file's mapping to go by may have refused it already.
                    known.is_none_or(|known| !known.description.ends_with(&misfit(image)))
                        && frames
                            .iter()
                            .all(|&(_, at)| image.link_address(FileOffset(at)).is_some())
                };
                let binary = symbolizer.search().on_trust(module, fits);
                binary
                    .unwrap_or_else(|| Err("nothing identifies the file that ran".to_owned()))
                    .map(Arc::new)
            }
            ModuleKind::File | ModuleKind::UnreadFile => {
                symbolizer.search().best(module).map(Arc::new)
            }
            ModuleKind::Kernel if *module != kernel_module() => {
                Err("recorded before the last boot, or elsewhere".to_owned())
            }
            _ => Err("the recording ended before it was named".to_owned()),
        };
        if let (ModuleKind::UnreadFile, Ok(binary)) = (module.kind, &binary) {
            for (_, address) in &mut frames {
                *address = binary
                    .image
                    .link_address(FileOffset(*address))
                    .map_or(*address, |linked| linked.0);
            }
        }
        let problems = if wants_more[index] {
            symbolizer.search().mismatches(module, binary.is_ok())
        } else {
            Vec::new()
        };
        let mut namer = ModuleNamer::new(module.clone(), binary, symbolizer.search());
        // A debug file without its binary can't name everything that the binary could, so keep what
        // it can't better.
        symbolizer.name_frames(&mut namer, id, &frames, |frame| {
            !profile.locations(frame).is_empty()
        });
        symbolizer.amend_source(id, known.filter(|_| namer.has_no_source()), problems);
    }
    symbolizer.take()
}
