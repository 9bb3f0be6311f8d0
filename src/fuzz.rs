//! A target for each of our parsers. None may panic or hang, whatever the bytes. `fuzz/run` drives them with libFuzzer.

use std::fs::File;
use std::io::{self, Write};
use std::sync::Arc;

use crate::address::{LinkAddress, RuntimeAddress};
use crate::cursor::Cursor;
use crate::elf::Image;
use crate::instrument::Plan;
use crate::profile::{FrameId, Level, Profile, StackMode, Writer};
use crate::records::{Sample, Words};
use crate::symbolize::{self, GeneratedCode, JitHome, Search};
use crate::unwind::{Code, CodeAddress, Rule, Rules, Site, Walker};
use crate::views::{self, Apart, Filters, Selection, Shape, View, render};
use crate::{collect, perf_data, sampler};

pub type Target = (&'static str, fn(&[u8]));

pub const TARGETS: [Target; 7] = [
    ("recording", recording),
    ("perf_data", perf_data),
    ("unwind_rules", unwind_rules),
    ("patch_plan", patch_plan),
    ("jit_files", jit_files),
    ("marker_memory", |bytes| drop(sampler::drain_noise(&Vec::from_iter(Words(bytes.as_chunks().0).iter())))),
    ("event_syntax", event_syntax),
];

fn file_of(bytes: &[u8]) -> File {
    let mut file = File::from(nix::sys::memfd::memfd_create("fuzz", nix::sys::memfd::MFdFlags::MFD_CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}

/// Checksums would stop every mutation, so the bytes are unpacked chunks, each after its kind and its length.
fn recording(bytes: &[u8]) {
    let (file, mut rest) = (file_of(&[]), Cursor(bytes));
    let mut writer = Writer::new(&file).unwrap();
    while let Some((kind, content)) = rest.u8().zip(rest.u16().and_then(|length| rest.take(length.into()))) {
        writer.write_raw(u32::from(kind) | u32::from(kind <= 3) << 31, content).unwrap();
    }
    let Ok(mut profile) = Profile::from_file("fuzz".as_ref(), file) else { return };
    // Neither the files nor the kernel of this machine are the subject.
    profile.modules.iter_mut().for_each(|module| (module.path, module.build_id) = (module.name(), vec![0]));
    profile.add_names(symbolize::fill_in(&profile, Search::default()));
    let filters =
        Filters { event: profile.events.get(bytes.len() % 4).map(|event| event.name.clone()), ..Filters::default() };
    let Ok(selection) = Selection::new(&profile, &filters, Apart::Threads) else { return };
    let (format, output) = ([render::Format::Table, render::Format::Json][bytes.len() / 4 % 2], &mut io::sink());
    let shape =
        Shape { for_people: format == render::Format::Table, function: vec!["*".parse().unwrap()], ..Shape::default() };
    for report in <View as clap::ValueEnum>::value_variants().iter().flat_map(|view| view.build(&selection, &shape)) {
        render::write(&report, format, render::Screen { width: Some(60), has_color: false }, output).unwrap();
    }
    let advice = views::advise(&selection, true);
    let wanted = views::page::Wanted { sources: None, has_assembly: false, with_idle: false };
    drop(views::page::Page::new(&selection, &advice, &wanted, &Search::default()));
    drop(views::flamegraph(&selection, false, output));
    for export in [views::export::pprof, views::export::firefox, views::export::speedscope, views::export::folded] {
        drop(export(&selection, false, output));
    }
}

fn perf_data(bytes: &[u8]) {
    let import = collect::Import {
        source: perf_data::Source::File(file_of(bytes), Vec::new()),
        written: 0,
        owner: 1,
        search: Search::default(),
    };
    drop(collect::import(import, file_of(&[]), |_, _| {}));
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
            rule: rules.derive(self.0, || None, &mut Default::default(), LinkAddress(address.0), is_caller).0,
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
fn unwind_rules(bytes: &[u8]) {
    let Ok(image) = Image::from_bytes(bytes.to_vec()) else { return };
    let mut walker = Walker::default();
    for pc in image.code_ranges().iter().flat_map(|range| (range.start.0..range.end.0).step_by(7).take(300)).take(600) {
        let (arch, registers) = (image.arch().unwrap_or_default(), [pc; 33].map(u64::to_le_bytes));
        let sample = Sample {
            registers: Words(&registers),
            register_mask: arch.perf_mask(),
            arch,
            stack: bytes,
            ..Sample::default()
        };
        walker.walk(&sample, StackMode::Dwarf, &mut Linked(&image));
    }
}

fn patch_plan(bytes: &[u8]) {
    let Ok(image) = Image::from_bytes(bytes.to_vec()) else { return };
    if crate::instrument::refusal(&image).is_none() {
        Plan::new(Arc::new(image), None, Level::AllFunctions).render(LinkAddress(0));
    }
}

fn jit_files(bytes: &[u8]) {
    let (pid, uid) = (-(std::process::id() as i32), nix::unistd::geteuid().as_raw());
    let path = format!("/tmp/perf-{pid}.map");
    std::fs::write(&path, bytes).unwrap();
    let mut code = GeneratedCode::new(JitHome { tmp: None, pid, uid: Some(uid), clock_offset: 0, started: 0 });
    code.refresh(1);
    std::fs::remove_file(path).unwrap();
    code.use_dump(file_of(bytes));
    code.refresh(u64::MAX / 2);
    while code.take_reused(u64::MAX).is_some() {}
    let names = [0, 0x1000, 0x1010, u64::MAX]
        .map(|address| code.at(RuntimeAddress(address), 9).map(|entry| entry.name.clone()));
    symbolize::Symbolizer::new(Search::default())
        .name_generated(Default::default(), &names.map(|name| (FrameId(0), name)));
}

fn event_syntax(bytes: &[u8]) {
    static CATALOG: std::sync::LazyLock<sampler::Catalog> = std::sync::LazyLock::new(sampler::Catalog::of_this_machine);
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(300)]).into_owned();
    drop((crate::units::parse_duration(&text), crate::units::parse_size(&text), text.parse::<views::TimeRange>()));
    drop((crate::instrument::parse_levels(&text), CATALOG.parse(&[text])));
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    /// Our own recording, unpacked, and a real ELF file.
    fn seeds() -> [Vec<u8>; 2] {
        let (mut rest, mut unpacked) =
            (crate::cursor::Cursor(&include_bytes!("../tests/fixtures/format-1.data")[12..]), Vec::new());
        while let Some([kind, size, ..]) = (0..4).map(|_| rest.u32()).collect::<Option<Vec<_>>>().as_deref() {
            let content = zstd::decode_all(rest.take((*size).into()).unwrap()).unwrap();
            unpacked.extend([&[*kind as u8][..], &(content.len() as u16).to_le_bytes(), &content].concat());
        }
        [unpacked, crate::elf::Image::own_vdso().unwrap().bytes().to_vec()]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 100, ..crate::seeded() })]

        /// Each target's checks are the product's own: no panic, and no arithmetic that overflows.
        #[test]
        fn no_target_panics_on_damaged_input(flaws in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..12)) {
            for mut bytes in seeds() {
                flaws.iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = *byte);
                super::TARGETS.iter().for_each(|(_, target)| target(&bytes));
            }
        }
    }
}
