//! Finds the source text of a function's lines, and makes sure that it is the text that was
//! compiled.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::LineCosts;
use crate::profile::{FileId, Fingerprint, Function, ModuleKind, Profile, SourceFile};
use crate::query::Cost;
use crate::text::{Text, os_text};
use crate::views::advice::Advice;
use crate::{machine, untrusted};

const LARGEST_SOURCE: u64 = 64 << 20;

/// Lines without samples are shown this close to one with, and to fill gaps no longer than
/// `LONGEST_GAP`.
const CONTEXT: u32 = 3;
const LONGEST_GAP: u32 = 12;

/// A value of `--source`.
#[derive(Clone, Debug)]
pub enum SourceMap {
    Folder(PathBuf),
    Replace(PathBuf, PathBuf),
}

impl FromStr for SourceMap {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        let pair = text.split_once('=').filter(|_| !Path::new(text).is_dir());
        Ok(pair.map_or_else(
            || Self::Folder(text.into()),
            |(old, new)| Self::Replace(old.into(), new.into()),
        ))
    }
}

impl SourceMap {
    /// Under a folder, each tail of the path is tried, the longest first.
    fn candidates(&self, path: &Path) -> Vec<PathBuf> {
        match self {
            Self::Replace(old, new) => path
                .strip_prefix(old)
                .map(|rest| new.join(rest))
                .into_iter()
                .collect(),
            Self::Folder(folder) => {
                let parts: Vec<_> = path.strip_prefix("/").unwrap_or(path).iter().collect();
                (0..parts.len())
                    .map(|first| folder.join(parts[first..].iter().collect::<PathBuf>()))
                    .collect()
            }
        }
    }
}

pub struct Line {
    pub file: FileId,
    /// 0 stands for the code that the compiler gave no line.
    pub number: u32,
    /// `None` if the source isn't to be had.
    pub text: Option<Text>,
    pub own: Cost,
    pub total: Cost,
}

/// Reads each file once.
pub struct Sources<'a> {
    maps: &'a [SourceMap],
    /// With the doubts about each.
    files: rustc_hash::FxHashMap<FileId, (Vec<Text>, Vec<Advice>)>,
}

impl<'a> Sources<'a> {
    pub fn new(maps: &'a [SourceMap]) -> Self {
        Self {
            maps,
            files: Default::default(),
        }
    }

    /// The function's own file comes first.
    pub fn lines(
        &mut self,
        profile: &Profile,
        function: &Function,
        costs: &LineCosts,
        advice: &mut Vec<Advice>,
    ) -> Vec<Line> {
        let mut files: Vec<_> = costs.keys().map(|&(file, _)| file).collect();
        files.dedup();
        files.sort_by_key(|&file| Some(file) != function.file);
        let mut lines = Vec::new();
        for file in files {
            let (texts, doubts) = self.files.entry(file).or_insert_with(|| {
                let (built, mut doubts) = (Built::of(profile, function), Vec::new());
                let content = read(&profile.files[file.index()], built, self.maps, &mut doubts)
                    .unwrap_or_default();
                let lines = content
                    .strip_prefix(b"\xef\xbb\xbf")
                    .unwrap_or(&content)
                    .split_inclusive(|&byte| byte == b'\n');
                (
                    lines.map(|line| line.trim_ascii_end().into()).collect(),
                    doubts,
                )
            });
            advice.extend_from_slice(doubts);
            let mut numbers: Vec<_> = costs
                .range((file, 0)..=(file, u32::MAX))
                .map(|(&(_, number), _)| number)
                .collect();
            if !texts.is_empty() {
                let start =
                    Some(function.line).filter(|&line| line > 0 && function.file == Some(file));
                numbers = with_context(&numbers, start, texts);
            }
            lines.extend(numbers.into_iter().map(|number| {
                let (own, total) = costs.get(&(file, number)).copied().unwrap_or_default();
                let text = number
                    .checked_sub(1)
                    .and_then(|index| texts.get(index as usize));
                Line {
                    file,
                    number,
                    text: text.cloned(),
                    own,
                    total,
                }
            }));
        }
        lines
    }
}

/// Nothing is added from outside the function: above its `start`, or after the text is back at that
/// line's indentation.
fn with_context(sampled: &[u32], start: Option<u32>, texts: &[Text]) -> Vec<u32> {
    let (mut numbers, length) = (sampled.to_vec(), texts.len() as u32);
    let text = |number: u32| texts.get(number as usize - 1).map_or(&[][..], Text::bytes);
    let indentation = |number| text(number).len() - text(number).trim_ascii_start().len();
    let is_outside = |&number: &u32| {
        !text(number).is_empty() && indentation(number) <= start.map_or(0, indentation)
    };
    let closes = |number| {
        [&b"}"[..], b"end"]
            .iter()
            .any(|word| text(number).trim_ascii_start().starts_with(word))
    };
    let last = sampled
        .iter()
        .chain(&start)
        .copied()
        .max()
        .unwrap_or(0)
        .min(length);
    let end = (last + 1..=(last + CONTEXT).min(length))
        .find(is_outside)
        .map_or(length, |at| at - u32::from(!closes(at)));
    let end = if last > 0 && is_outside(&last) && text(last).ends_with(b"}") {
        last
    } else {
        end
    };
    for &number in sampled
        .iter()
        .chain(&start)
        .filter(|&&number| (1..=length).contains(&number))
    {
        let first = number
            .saturating_sub(CONTEXT)
            .max(start.filter(|&start| start <= number).unwrap_or(1));
        numbers.extend(first..=(number + CONTEXT).min(end));
    }
    numbers.sort_unstable();
    let gaps: Vec<_> = numbers
        .windows(2)
        .filter(|pair| pair[0] > 0 && pair[1] - pair[0] <= LONGEST_GAP)
        .flat_map(|pair| pair[0]..pair[1])
        .collect();
    numbers.extend(gaps);
    numbers.sort_unstable();
    numbers.dedup();
    numbers
}

/// When a function's source was compiled, in nanoseconds since 1970.
#[derive(Clone, Copy)]
struct Built {
    time: i64,
    /// What happened then, and what to do if the source has changed since.
    event: &'static str,
    remedy: &'static str,
}

impl Built {
    /// A runtime compiles what it runs as it goes.
    fn of(profile: &Profile, function: &Function) -> Self {
        let module = &profile.modules[function.module.index()];
        match module.kind {
            ModuleKind::Jit => Self {
                time: profile.started() as i64,
                event: "it was recorded",
                remedy: "record again",
            },
            _ => Self {
                time: module.modified,
                event: "the binary was built",
                remedy: "rebuild and record again",
            },
        }
    }
}

fn read(
    source: &SourceFile,
    Built {
        time: built,
        event,
        remedy,
    }: Built,
    maps: &[SourceMap],
    advice: &mut Vec<Advice>,
) -> Option<Vec<u8>> {
    let path = source.path.as_path();
    let mut doubt = None;
    for candidate in maps
        .iter()
        .flat_map(|map| map.candidates(path))
        .chain([path.to_owned()])
    {
        let Ok(file) = untrusted::open_regular(&candidate) else {
            continue;
        };
        let Ok(content) = untrusted::read_bounded(&file, LARGEST_SOURCE) else {
            continue;
        };
        let is_newer = file
            .metadata()
            .is_ok_and(|found| machine::modified(&found) > built);
        let name = os_text(&candidate);
        match source.fingerprint {
            Some(recorded) if recorded == Fingerprint::of(&content) => return Some(content),
            Some(_) => doubt.get_or_insert(format!(
                "{name} has changed since it was recorded, so its text isn't shown; --source can \
                 supply the old one"
            )),
            None if !is_newer => return Some(content),
            // A copy is always newer, and the user has vouched for this one.
            None if candidate != path => {
                advice.push(Advice::Warning(format!(
                    "{name} may have changed: it was written after {event}, and the recording has \
                     no checksum of it"
                )));
                return Some(content);
            }
            None => doubt.get_or_insert(format!(
                "{name} has changed since {event}, so its text isn't shown; {remedy}"
            )),
        };
    }
    advice.push(Advice::Warning(doubt.unwrap_or_else(|| {
        format!(
            "{} is not here; say where it is with --source DIR or --source OLD=NEW",
            source.path
        )
    })));
    None
}
