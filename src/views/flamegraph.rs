//! Draws a flame graph with inferno, behind an adapter that keeps any name from being misread.
//!
//! inferno splits on every `;`, reads a trailing number as a count, passes control characters into its XML, and sorts
//! lines as plain text, which puts `foo::bar` between `foo` and `foo;baz`. So each name is made printable, has its `;`
//! swapped for a stand-in, and ends in one of the tags that inferno removes again before it shows the name.

use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{Direction, Options, TextTruncateDirection};

use super::call_tree::{CallTree, Layout};
use super::steps::is_system_source;
use super::{Selection, quality};
use crate::profile::{FunctionId, ModuleKind, Unit};
use crate::text::printable;
use crate::units::counted;

/// Stands for `;` on the way through inferno. [`printable`] never lets it through.
const SEMICOLON: &str = "\u{1f}";

/// Narrower frames are left out, as a percentage of the width.
const NARROWEST: f64 = 0.01;

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Program,
    Library,
    Kernel,
    Generated,
    Process,
    /// A cut, or what was hidden.
    Gap,
}

impl Origin {
    fn of(selection: &Selection<'_>, id: FunctionId) -> Self {
        let Some(function) = selection.function(id) else {
            return if selection.steps.is_process(id) { Self::Process } else { Self::Gap };
        };
        let module = selection.module(function.module);
        let is_shared = || module.name().decoded().split('.').skip(1).any(|part| part == "so");
        match module.kind {
            ModuleKind::Kernel => Self::Kernel,
            ModuleKind::Jit => Self::Generated,
            ModuleKind::Unknown => Self::Gap,
            ModuleKind::Vdso => Self::Library,
            _ if is_shared()
                || function.file.is_some_and(|file| is_system_source(&selection.profile.files[file.index()].path)) =>
            {
                Self::Library
            }
            _ => Self::Program,
        }
    }

    fn tag(self) -> &'static str {
        match self {
            Self::Program | Self::Generated => "_[j]",
            Self::Library => "_[i]",
            Self::Kernel => "_[k]",
            Self::Process | Self::Gap => "_[w]",
        }
    }

    /// A shade that depends only on the name, so that a function looks the same in every graph.
    fn color(self, name: &str) -> Color {
        let (dark, light): ([u8; 3], [u8; 3]) = match self {
            Self::Program => ([240, 126, 74], [252, 190, 100]),
            Self::Library => ([106, 190, 140], [176, 220, 150]),
            Self::Kernel => ([110, 160, 230], [160, 204, 242]),
            Self::Generated => ([190, 140, 224], [222, 180, 236]),
            Self::Process => ([214, 214, 210], [214, 214, 210]),
            Self::Gap => ([160, 160, 166], [160, 160, 166]),
        };
        let shade = crc32fast::hash(name.as_bytes()) % 256;
        let [r, g, b] =
            [0, 1, 2].map(|at| ((u32::from(dark[at]) * (255 - shade) + u32::from(light[at]) * shade) / 255) as u8);
        Color { r, g, b }
    }
}

pub fn flamegraph(selection: &Selection<'_>, reverse: bool, output: &mut dyn Write) -> io::Result<()> {
    let (event, total) = (selection.chosen(), selection.total());
    let (mut palette, mut origins) = (PaletteMap::default(), Vec::new());
    palette.insert("", Origin::Process.color(""));
    let (mut lines, mut line, mut lengths) = (Vec::new(), String::new(), vec![0]);
    let (least, mut drawn) = ((total.weight as f64 * NARROWEST / 100.0) as u64, 0_u64);
    CallTree::new(selection, Layout { reverse, with_process: true }).walk(least, |visit| {
        let (name, origin) =
            (selection.name(visit.branch.function).to_string(), Origin::of(selection, visit.branch.function));
        // inferno trims each line, and takes one that starts with `# ` for a comment.
        let name = if visit.depth == 0 { name.replace("# ", "#\u{a0}") } else { name };
        let frame = name.trim_start().replace(';', SEMICOLON) + origin.tag();
        palette.insert(&frame, origin.color(&name));
        origins.extend(Some(origin).filter(|origin| !origins.contains(origin)));
        lengths.truncate(visit.depth + 1);
        line.truncate(lengths[visit.depth]);
        line.extend([if visit.depth > 0 { ";" } else { "" }, &frame]);
        lengths.push(line.len());
        if let weight @ 1.. = visit.branch.ending.weight.saturating_add(visit.pruned) {
            lines.push(format!("{line} {weight}"));
            drawn = drawn.saturating_add(weight);
        }
    });
    if drawn < total.weight || lines.is_empty() {
        let frame = if total.samples == 0 { "[no samples]_[w]" } else { "[too narrow to draw]_[w]" };
        palette.insert(frame, Origin::Gap.color(""));
        lines.push(format!("{frame} {}", total.weight.saturating_sub(drawn).max(1)));
    }

    let key = [
        (Origin::Program, "orange: program"),
        (Origin::Library, "green: libraries"),
        (Origin::Kernel, "blue: kernel"),
        (Origin::Generated, "purple: generated"),
    ];
    let mut subtitle = vec![format!("{} of {}", counted(total.samples, "sample"), printable(&event.name))];
    subtitle.extend((total.samples > 0).then(|| quality::verdict(selection)));
    subtitle.extend(key.iter().filter(|(origin, _)| origins.contains(origin)).map(|(_, text)| (*text).to_owned()));
    let mut options = Options::default();
    options.title = selection.profile.recordings[0].run.target.to_string().chars().take(90).collect();
    options.subtitle = Some(subtitle.join(" · "));
    (options.count_name, options.factor) = match event.unit {
        Unit::Nanoseconds => ("µs".to_owned(), 1e-3),
        Unit::Count => (printable(&event.name).into_owned(), 1.0),
    };
    options.direction = if reverse { Direction::Inverted } else { Direction::Straight };
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.bgcolors = Some(BackgroundColor::Flat(Color { r: 252, g: 252, b: 250 }));
    options.min_width = 0.0;
    options.palette_map = Some(&mut palette);
    let mut svg = Vec::new();
    inferno::flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    output.write_all(String::from_utf8_lossy(&svg).replace(SEMICOLON, ";").as_bytes())
}
