//! Compares the names in a recording with `llvm-symbolizer`'s, address by address.

use std::io::{Seek, Write};
use std::process::Command;

use serde_json::Value;

use super::dwarf::tidy_path;
use crate::profile::{FileId, FrameId, ModuleId, Profile};

/// Each level of an inline chain as its file and line.
type Chain = Vec<(String, u64)>;

fn theirs(profile: &Profile, module: ModuleId, frames: &[FrameId]) -> Vec<Chain> {
    let mut addresses = tempfile::tempfile().unwrap();
    frames.iter().for_each(|frame| {
        writeln!(addresses, "{:#x}", profile.frames[frame.index()].address).unwrap()
    });
    addresses.rewind().unwrap();
    let mut command = Command::new("llvm-symbolizer");
    command
        .args(["--output-style=JSON", "--obj"])
        .arg(profile.modules[module.index()].path.as_path())
        .stdin(addresses);
    let level = |level: &Value| {
        (
            tidy_path(level["FileName"].as_str().unwrap().as_bytes()).to_string(),
            level["Line"].as_u64().unwrap(),
        )
    };
    let chain = |answer: Value| {
        answer["Symbol"]
            .as_array()
            .unwrap()
            .iter()
            .map(level)
            .collect()
    };
    serde_json::Deserializer::from_slice(&command.output().unwrap().stdout)
        .into_iter()
        .map(|answer| chain(answer.unwrap()))
        .collect()
}

fn ours(profile: &Profile, frame: FrameId) -> Chain {
    let file = |file: Option<FileId>| {
        file.map_or(String::new(), |file| {
            profile.files[file.index()].path.to_string()
        })
    };
    profile
        .locations(frame)
        .iter()
        .map(|location| (file(location.file), location.line.into()))
        .collect()
}

#[test]
#[ignore = "needs llvm-symbolizer, and recordings listed in SAMPLER_RECORDINGS"]
fn files_lines_and_inline_chains_agree_with_llvm() {
    for path in std::env::split_paths(&std::env::var_os("SAMPLER_RECORDINGS").unwrap()) {
        let profile = crate::store::read(&path, std::fs::File::open(&path).unwrap()).unwrap();
        let (mut compared, mut differences) = (0, Vec::new());
        // The modules whose debug information is in the file itself.
        for index in (0..profile.modules.len()).filter(|&index| {
            profile.name_sources[index]
                .as_ref()
                .is_some_and(|it| it.description == "DWARF")
        }) {
            // A later copy of a frame stands for another of the functions that share its code.
            let mut seen = std::collections::HashSet::new();
            let frames: Vec<_> = (0..profile.frames.len())
                .filter(|&at| profile.frames[at].module.index() == index)
                .filter(|&at| seen.insert(profile.frames[at]))
                .map(FrameId::new)
                .collect();
            let answers = theirs(&profile, ModuleId::new(index), &frames);
            assert_eq!(answers.len(), frames.len());
            compared += frames.len();
            // Where there is no line, LLVM may still give the name of the object's source file.
            let known = |chain: Chain| {
                chain
                    .into_iter()
                    .map(|(file, line)| (line > 0).then_some((file, line)))
                    .collect::<Vec<_>>()
            };
            let pairs = frames.iter().zip(answers).map(|(&frame, theirs)| {
                (
                    profile.frames[frame.index()],
                    known(ours(&profile, frame)),
                    known(theirs),
                )
            });
            differences.extend(pairs.filter(|(_, ours, theirs)| ours != theirs));
        }
        println!(
            "{}: {} of {compared} addresses differ",
            path.display(),
            differences.len()
        );
        assert!(
            compared > 1000 && differences.len() * 1000 <= compared,
            "{:#x?}",
            &differences[..differences.len().min(5)]
        );
    }
}
