//! Draws a flame graph with inferno, behind an adapter that keeps any name from being misread.
//!
//! inferno splits on every `;`, reads a trailing number as a count, passes control characters into
//! its XML, and sorts lines as plain text, which puts `foo::bar` between `foo` and `foo;baz`. So
//! each name is made printable, has its `;` swapped for a stand-in, and ends in one of the tags
//! that inferno removes again before it shows the name.

use std::collections::BTreeMap;
use std::io::{self, Write};

use inferno::flamegraph::color::{BackgroundColor, Color, PaletteMap};
use inferno::flamegraph::{Direction, Options, TextTruncateDirection};

use super::call_tree::{CallTree, Layout};
use super::origin::Origin;
use super::{blame, diff, quality};
use crate::profile::Unit;
use crate::query::Selection;
use crate::text::printable;
use crate::units::counted;

/// Stands for `;` on the way through inferno. [`printable`] never lets it through.
const SEMICOLON: &str = "\u{1f}";

/// Narrower frames are left out, as a percentage of the width.
const NARROWEST: f64 = 0.01;

impl Origin {
    fn tag(self) -> &'static str {
        match self {
            Self::Program | Self::Generated => "_[j]",
            Self::Library => "_[i]",
            Self::Kernel => "_[k]",
            Self::Process | Self::Wait | Self::Gap => "_[w]",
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
            Self::Wait => ([236, 120, 170], [246, 160, 200]),
            Self::Gap => ([160, 160, 166], [160, 160, 166]),
        };
        let shade = crc32fast::hash(name.as_bytes()) % 256;
        let [r, g, b] = [0, 1, 2].map(|at| {
            ((u32::from(dark[at]) * (255 - shade) + u32::from(light[at]) * shade) / 255) as u8
        });
        Color { r, g, b }
    }
}

/// Stacks in inferno's terms, each with its weight.
#[derive(Default)]
struct Stacks {
    lines: BTreeMap<String, u64>,
    palette: PaletteMap,
    origins: Vec<Origin>,
    charged: u64,
}

impl Stacks {
    fn add(&mut self, selection: &Selection<'_>, layout: Layout) {
        let total = selection.total().weight;
        let (mut line, mut lengths, mut drawn) = (String::new(), vec![0], 0_u64);
        CallTree::new(selection, layout).walk((total as f64 * NARROWEST / 100.0) as u64, |visit| {
            let (name, origin) = (
                selection.name(visit.branch.function).to_string(),
                Origin::of(selection, visit.branch.function),
            );
            // inferno trims each line, and takes one that starts with `# ` for a comment.
            let name = if visit.depth == 0 {
                name.replace("# ", "#\u{a0}")
            } else {
                name
            };
            let frame = self.frame(&name, origin);
            lengths.truncate(visit.depth + 1);
            line.truncate(lengths[visit.depth]);
            line.extend([if visit.depth > 0 { ";" } else { "" }, &frame]);
            lengths.push(line.len());
            let weight = visit.branch.ending.weight.saturating_add(visit.pruned);
            self.charge(&line, weight);
            drawn = drawn.saturating_add(weight);
        });
        let rest = if total == 0 {
            "[no samples]_[w]"
        } else {
            "[too narrow to draw]_[w]"
        };
        self.palette.insert(rest, Origin::Gap.color(""));
        self.charge(rest, total.saturating_sub(drawn).max((total == 0).into()));
    }

    /// As a line has it.
    fn frame(&mut self, name: &str, origin: Origin) -> String {
        let frame = name.trim_start().replace(';', SEMICOLON) + origin.tag();
        self.palette.insert(&frame, origin.color(name));
        self.origins
            .extend(Some(origin).filter(|origin| !self.origins.contains(origin)));
        frame
    }

    fn charge(&mut self, line: &str, weight: u64) {
        // inferno adds without checking, and a damaged recording can claim any weight.
        let weight = weight.min(u64::MAX / 4 - self.charged);
        if weight > 0 {
            self.charged += weight;
            *self.lines.entry(line.to_owned()).or_default() += weight;
        }
    }
}

pub fn flamegraph(
    selection: &Selection<'_>,
    reverse: bool,
    output: &mut dyn Write,
) -> io::Result<()> {
    let mut stacks = Stacks::default();
    stacks.add(
        selection,
        Layout {
            reverse,
            with_process: true,
            with_waits: true,
            fold_recursion: false,
        },
    );
    let key = [
        (Origin::Program, "orange: program"),
        (Origin::Library, "green: libraries"),
        (Origin::Kernel, "blue: kernel"),
        (Origin::Generated, "purple: generated"),
        (Origin::Wait, "pink: waiting"),
    ];
    let samples = selection.total().samples;
    let mut subtitle = vec![format!(
        "{} of {}",
        counted(samples, "sample"),
        printable(&selection.chosen().name)
    )];
    subtitle.extend(selection.describe_part());
    subtitle.extend((samples > 0).then(|| quality::verdict(selection)));
    subtitle.extend(
        key.iter()
            .filter(|(origin, _)| stacks.origins.contains(origin))
            .map(|(_, text)| (*text).to_owned()),
    );
    stacks.palette.insert("", Origin::Process.color(""));
    let mut options = Options::default();
    options.subtitle = Some(subtitle.join(" · "));
    options.direction = if reverse {
        Direction::Inverted
    } else {
        Direction::Straight
    };
    options.palette_map = Some(&mut stacks.palette);
    draw(
        selection,
        options,
        stacks
            .lines
            .iter()
            .map(|(line, weight)| format!("{line} {weight}"))
            .collect(),
        output,
    )
}

/// Each wait that has a culprit, with that thread and its stack on top of the waiter's.
pub fn blame_graph(selection: &Selection<'_>, output: &mut dyn Write) -> io::Result<()> {
    let (steps, labels) = (&selection.stacks.steps, blame::labels(selection));
    let (mut stacks, mut sums) = (
        Stacks::default(),
        blame::sums(selection, true).map_err(io::Error::other)?,
    );
    sums.retain(|blamed, _| blamed.culprit.is_some());
    for (blamed, cost) in sums {
        let functions = |stack, cause: Option<_>| {
            let path = selection
                .stacks
                .path_of(stack)
                .into_iter()
                .map(|step| step.function);
            path.chain(cause.map(|cause| steps.wait_label(cause)))
                .map(|id| (selection.name(id).to_string(), Origin::of(selection, id)))
        };
        let mut frames = vec![(
            labels[blamed.thread.index()]
                .to_string()
                .replace("# ", "#\u{a0}"),
            Origin::Process,
        )];
        frames.extend(functions(blamed.stack, Some(blamed.cause)));
        for culprit in blamed.culprit.iter() {
            let how = if culprit.is_inferred {
                ", inferred"
            } else {
                ""
            };
            frames.push((
                format!("[because of {}{how}]", labels[culprit.thread.index()]),
                Origin::Process,
            ));
            frames.extend(functions(culprit.doing.stack, culprit.doing.cause));
        }
        let line = Vec::from_iter(
            frames
                .iter()
                .map(|(name, origin)| stacks.frame(name, *origin)),
        )
        .join(";");
        stacks.charge(&line, cost.weight);
    }
    let unknown = stacks.frame("[no wait has a known culprit]", Origin::Gap);
    stacks.charge(&unknown, (stacks.charged == 0).into());
    stacks.palette.insert("", Origin::Process.color(""));
    let mut options = Options::default();
    let mut subtitle = vec!["below the pink wait: who waited · above it: who made it wait, and what that thread was doing".to_owned()];
    subtitle.extend(selection.describe_part());
    options.subtitle = Some(subtitle.join(" · "));
    options.palette_map = Some(&mut stacks.palette);
    let lines = stacks
        .lines
        .iter()
        .map(|(line, weight)| format!("{line} {weight}"));
    draw(selection, options, lines.collect(), output)
}

/// The new runs' graph, coloured by how each stack's own cost changed. Processes are left out, as
/// rebuilds rename them.
pub fn differential(sides: [&[Selection<'_>]; 2], output: &mut dyn Write) -> io::Result<()> {
    let [old, new] = sides.map(|runs| {
        let mut stacks = Stacks::default();
        runs.iter().for_each(|run| {
            stacks.add(
                run,
                Layout {
                    with_waits: true,
                    ..Layout::default()
                },
            )
        });
        stacks
            .lines
            .values_mut()
            .for_each(|weight| *weight = weight.div_ceil(runs.len() as u64));
        stacks.lines
    });
    // The variance of a mean weight, for each unit of it.
    let [old_noise, new_noise] = sides.map(|runs| diff::resolution(&runs[0]) / runs.len() as f64);
    let line = |(line, &new): (&String, &u64)| {
        let old = old.get(line).copied().unwrap_or(0);
        let is_noise = old.abs_diff(new) as f64
            <= 3.0 * (old as f64 * old_noise + new as f64 * new_noise).sqrt();
        format!("{line} {} {new}", if is_noise { new } else { old })
    };
    let lines = new.iter().map(line).collect();
    let mut options = Options::default();
    options.subtitle = Some(
        "widths: a new run · red: costs more than in an old run · blue: costs less · white: \
         within sampling error"
            .to_owned(),
    );
    // A frame that didn't change is white.
    options.bgcolors = Some(BackgroundColor::Flat(Color {
        r: 226,
        g: 226,
        b: 222,
    }));
    draw(&sides[1][0], options, lines, output)
}

fn draw(
    selection: &Selection<'_>,
    mut options: Options<'_>,
    lines: Vec<String>,
    output: &mut dyn Write,
) -> io::Result<()> {
    options.title = selection.profile.recordings[0]
        .run
        .target
        .to_string()
        .chars()
        .take(90)
        .collect();
    (options.count_name, options.factor) = match selection.chosen().unit {
        Unit::Nanoseconds => ("µs".to_owned(), 1e-3),
        Unit::Count => (printable(&selection.chosen().name).into_owned(), 1.0),
    };
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.bgcolors.get_or_insert(BackgroundColor::Flat(Color {
        r: 252,
        g: 252,
        b: 250,
    }));
    options.min_width = 0.0;
    let mut svg = Vec::new();
    inferno::flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), &mut svg)?;
    let svg = String::from_utf8_lossy(&svg).replace(SEMICOLON, ";");
    output.write_all(
        svg.replacen(
            "text-anchor:end; opacity:0.1;",
            "text-anchor:end; opacity:0.7;",
            1,
        )
        .as_bytes(),
    )
}
