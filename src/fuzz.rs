//! A target for each of our parsers. None may panic or hang, whatever the bytes. `fuzz/run` drives
//! them with libFuzzer.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use crate::address::{FileOffset, LinkAddress, RuntimeAddress};
use crate::choice::Choices;
use crate::cursor::Cursor;
use crate::elf::{Copied, Image};
use crate::format::chunk::{self, Chunk, MOST_PACKED, MUST_UNDERSTAND};
use crate::format::{Dictionary, Packed, Skipped};
use crate::instrument::{Level, Plan};
use crate::profile::{FrameId, Profile, StackMode};
use crate::query::{Apart, Filters, Selection, TimeRange};
use crate::records::{Sample, Words};
use crate::store::{self, FileSink};
use crate::symbolize::{self, GeneratedCode, JitHome, Search};
use crate::unwind::{Code, CodeAddress, Rule, Rules, Site, Walker};
use crate::views::{self, Shape, View, render};
use crate::{analyses, collect, perf_data, sampler};

/// It says whether the bytes got past its first checks and to the work behind them.
pub type Target = fn(&[u8]) -> bool;

pub const TARGETS: [(&str, Target); 9] = [
    ("format_1", |bytes| recording(1, bytes)),
    ("format_2", |bytes| recording(2, bytes)),
    ("perf_data", perf_data),
    ("unwind_rules", unwind_rules),
    ("patch_plan", patch_plan),
    ("copied_image", copied_image),
    ("jit_files", jit_files),
    ("marker_memory", marker_memory),
    ("event_syntax", event_syntax),
];

fn file_of(bytes: &[u8]) -> File {
    let mut file = File::from(
        nix::sys::memfd::memfd_create("fuzz", nix::sys::memfd::MFdFlags::MFD_CLOEXEC).unwrap(),
    );
    file.write_all(bytes).unwrap();
    file
}

/// Checksums and compression would stop every mutation. So the targets for recordings take this:
/// each chunk uncompressed, after its type and its length.
pub fn unpack_recording(bytes: &[u8]) -> Vec<u8> {
    let (file, mut dictionary, mut unpacked) = (file_of(bytes), Dictionary::default(), Vec::new());
    let version = chunk::version(&file).unwrap();
    let unpack = |chunk: Chunk| {
        let kind = chunk.kind as u8;
        let content = if version == 1 {
            zstd::decode_all(&chunk.stored[..])?
        } else {
            dictionary.scan(&chunk);
            Packed::new(chunk, &dictionary, &Skipped::default())
                .and_then(Packed::uncompressed)
                .unwrap()
        };
        unpacked.extend(
            [
                &[kind][..],
                &u16::try_from(content.len())?.to_le_bytes(),
                &content,
            ]
            .concat(),
        );
        Ok(Some(()))
    };
    chunk::walk(&file, unpack).unwrap();
    unpacked
}

fn recording(version: u32, bytes: &[u8]) -> bool {
    let (mut packed, mut rest) = (chunk::preamble(version), Cursor(bytes));
    while let Some((kind, content)) = rest
        .u8()
        .zip(rest.u16().and_then(|length| rest.take(length.into())))
    {
        let stored = zstd::bulk::compress(content, 1).unwrap();
        let unpacked_size = (MOST_PACKED * stored.len()).max(content.len());
        let kind = u32::from(kind) | if kind <= 3 { MUST_UNDERSTAND } else { 0 };
        packed.extend(
            Chunk {
                kind,
                offset: 0,
                unpacked_size,
                stored,
            }
            .framed()
            .unwrap(),
        );
    }
    let Ok(stored) = store::open("fuzz".as_ref(), file_of(&packed)) else {
        return false;
    };
    store::dump(&stored, true, &mut io::sink()).unwrap();
    let Ok(mut profile) = store::load(vec![stored], |_, _| Vec::new()) else {
        return false;
    };
    // Neither the files nor the kernel of this machine are the subject.
    profile
        .modules
        .iter_mut()
        .for_each(|module| (module.path, module.build_id) = (module.name(), vec![0]));
    profile.add_names(symbolize::fill_in(&profile, Search::default()));
    show(&profile, bytes.len()) && profile.recordings[0].is_whole()
}

/// In every way, for an event and a format that `choice` picks.
fn show(profile: &Profile, choice: usize) -> bool {
    let event = profile
        .events
        .get(choice % 4)
        .map(|event| event.name.clone());
    let Ok(selection) = Selection::new(
        profile,
        &Filters {
            event,
            ..Filters::default()
        },
        Apart::Threads,
    ) else {
        return false;
    };
    let (format, output) = (
        [render::Format::Table, render::Format::Json][choice / 4 % 2],
        &mut io::sink(),
    );
    let shape = Shape {
        for_people: format == render::Format::Table,
        function: vec!["*".parse().unwrap()],
        ..Shape::default()
    };
    for report in View::choices()
        .iter()
        .flat_map(|view| view.value.build(&selection, &shape))
    {
        render::write(
            &report,
            format,
            render::Screen {
                width: Some(60),
                has_color: false,
            },
            output,
        )
        .unwrap();
    }
    let advice = views::advise(&selection, views::Shows::LINES);
    let wanted = views::page::Wanted {
        sources: None,
        has_assembly: false,
        with_idle: false,
    };
    drop(views::page::Page::new(
        &selection,
        &views::page::Remarks {
            findings: views::Findings::of(&selection, ""),
            advice: &advice,
        },
        &wanted,
        &Search::default(),
    ));
    drop(views::flamegraph(&selection, false, output));
    drop(views::blame_graph(&selection, output));
    drop(views::export::script(&selection, output));
    for export in [
        views::export::pprof,
        views::export::firefox,
        views::export::speedscope,
        views::export::folded,
    ] {
        drop(export(&selection, false, output));
    }
    selection.total().samples > 0
}

fn perf_data(bytes: &[u8]) -> bool {
    let source = perf_data::Source::File(file_of(bytes), Vec::new());
    let (import, file) = (
        collect::Import {
            source,
            written: 0,
            owner: 1,
            search: Search::default(),
        },
        file_of(&[]),
    );
    let sink = Box::new(FileSink::new(file.try_clone().unwrap()).unwrap());
    // Whatever an import writes has to open.
    collect::import(import, analyses::start, sink, |_, _| {}).is_ok()
        && !store::read("fuzz".as_ref(), file)
            .unwrap()
            .frames
            .is_empty()
}

fn marker_memory(bytes: &[u8]) -> bool {
    !sampler::drain_noise(&Vec::from_iter(Words(bytes.as_chunks().0).iter()))
        .markers
        .is_empty()
}

/// An image at the addresses that it was linked for.
struct Linked<'a>(&'a Image);

impl Code for Linked<'_> {
    fn site(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Site> {
        let (address, is_caller) = address.inside();
        self.0.bytes_at(LinkAddress(address.0))?;
        Some(Site {
            frame: FrameId(0),
            function: 0,
            rule: rules
                .derive(
                    self.0,
                    || None,
                    &mut Default::default(),
                    LinkAddress(address.0),
                    is_caller,
                )
                .0,
        })
    }

    fn rule_from_sp(&mut self, address: CodeAddress, rules: &mut Rules) -> Option<Rule> {
        rules.derive_from_sp(self.0, LinkAddress(address.inside().0.0))
    }

    fn address_mask(&self) -> u64 {
        u64::MAX
    }
}

/// The bytes are an ELF file, and also the stack. Walks start here and there in its code.
fn unwind_rules(bytes: &[u8]) -> bool {
    let Ok(image) = Image::from_bytes(bytes.to_vec()) else {
        return false;
    };
    let (mut walker, mut steps) = (Walker::default(), 0);
    for pc in image
        .code_ranges()
        .iter()
        .flat_map(|range| (range.start.0..range.end.0).step_by(7).take(300))
        .take(600)
    {
        let (arch, registers) = (
            image.arch().unwrap_or_default(),
            [pc; 33].map(u64::to_le_bytes),
        );
        let sample = Sample {
            registers: Words(&registers),
            register_mask: arch.perf_mask(),
            arch,
            stack: bytes,
            ..Sample::default()
        };
        steps += walker
            .walk(&sample, StackMode::Dwarf, &mut Linked(&image))
            .steps
            .len();
    }
    steps > 0
}

fn patch_plan(bytes: &[u8]) -> bool {
    let Ok(image) = Image::from_bytes(bytes.to_vec()) else {
        return false;
    };
    crate::instrument::refusal(&image).is_none() && {
        let plan = Plan::new(Arc::new(image), None, Level::AllFunctions);
        plan.render(LinkAddress(0));
        !plan.counted.is_empty()
    }
}

/// The bytes are what a process has in its memory of an ELF file.
fn copied_image(bytes: &[u8]) -> bool {
    let copied = Copied {
        member: None,
        unbroken: 64,
        start: RuntimeAddress(1 << 30),
        offset: FileOffset(0),
        length: bytes.len() as u64,
    };
    Image::from_copy(bytes.to_vec(), copied).is_ok_and(|image| {
        let symbols = image.code_symbols().take(1000);
        symbols.filter_map(|it| image.symbol(it.start)).count() > 0
    })
}

fn jit_files(bytes: &[u8]) -> bool {
    let (pid, uid) = (
        -nix::unistd::gettid().as_raw(),
        nix::unistd::geteuid().as_raw(),
    );
    let path = format!("/tmp/perf-{pid}.map");
    std::fs::write(&path, bytes).unwrap();
    let mut code = GeneratedCode::new(JitHome {
        tmp: None,
        pid,
        outer_pid: pid,
        uid: Some(uid),
        clock_offset: 0,
        started: 0,
    });
    code.refresh(1);
    std::fs::remove_file(path).unwrap();
    code.use_dump(file_of(bytes));
    code.refresh(u64::MAX / 2);
    code.finish(|_, _| false);
    code.take_reused(u64::MAX);
    code.forget_replaced(u64::MAX);
    let names = [0, 0x1000, 0x1010, u64::MAX].map(|address| {
        code.at(RuntimeAddress(address), 9)
            .map(|entry| entry.name.clone())
    });
    symbolize::Symbolizer::new(Search::default())
        .name_generated(Default::default(), &names.map(|name| (FrameId(0), name)));
    code.entries_read() > 0
}

fn event_syntax(bytes: &[u8]) -> bool {
    static CATALOG: std::sync::LazyLock<sampler::Catalog> =
        std::sync::LazyLock::new(sampler::Catalog::of_this_machine);
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(300)]).into_owned();
    drop((
        crate::units::parse_duration(&text),
        crate::units::parse_size(&text),
        text.parse::<TimeRange>(),
    ));
    drop(crate::instrument::parse_levels(&text));
    CATALOG.parse(&[text]).is_ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn seeds(target: &str) -> Vec<Vec<u8>> {
        let words =
            |words: &[u64]| Vec::from_iter(words.iter().flat_map(|word| word.to_le_bytes()));
        match target {
            "format_1" => vec![unpack_recording(include_bytes!(
                "../tests/fixtures/format-1.data"
            ))],
            "format_2" => vec![unpack_recording(include_bytes!(
                "../tests/fixtures/format-2.data"
            ))],
            "perf_data" => crate::perf_data::tests::seeds(),
            "unwind_rules" | "patch_plan" | "copied_image" => {
                vec![Image::own_vdso().unwrap().bytes().to_vec()]
            }
            "jit_files" => vec![
                b"1000 20 long Hot.grind(int)\r\n0x1010 0x40 py::f:/a.py\n1000 8 JS:*f /a.js:1:2\n"
                    .to_vec(),
                words(&[
                    1 << 32 | 0x4a69_5444,
                    40,
                    0,
                    5,
                    0,
                    64 << 32,
                    9,
                    0,
                    0,
                    0x1000,
                    4,
                    1,
                    u64::from(b'f'),
                ]),
            ],
            "marker_memory" => {
                vec![words(&[
                    56,
                    0,
                    3,
                    0,
                    5,
                    1 | 2 << 16,
                    0,
                    u64::from_le_bytes(*b"hi______"),
                    7,
                    2,
                    0,
                ])]
            }
            "event_syntax" => vec![
                b"cycles:upp,page-faults/period=1,name=x/,r01c2,L1-dcache-load-misses".to_vec(),
            ],
            _ => panic!("{target} has no seed"),
        }
    }

    #[test]
    fn each_seed_reaches_the_work_of_its_target() {
        // Only x86-64 code can be patched.
        for (name, target) in TARGETS
            .iter()
            .filter(|(name, _)| cfg!(target_arch = "x86_64") || *name != "patch_plan")
        {
            seeds(name)
                .iter()
                .enumerate()
                .for_each(|(index, seed)| assert!(target(seed), "{name} {index}"));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, ..crate::seeded() })]

        /// Each target's checks are the product's own: no panic, and no arithmetic that overflows.
        #[test]
        fn no_target_panics_on_damaged_input(flaws in prop::collection::vec(
            any::<(prop::sample::Index, u8)>(),
            0..12,
        )) {
            for (name, target) in TARGETS {
                for mut bytes in seeds(name) {
                    flaws
                        .iter()
                        .for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
                    target(&bytes);
                }
            }
        }
    }
}
