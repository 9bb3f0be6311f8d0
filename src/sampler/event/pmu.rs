//! A performance monitoring unit, as sysfs describes it: its number, its named events, and the
//! fields of its `config`.

use std::fs;
use std::path::{Path, PathBuf};

use crate::units::parse_list;

pub struct Pmu {
    pub name: String,
    pub kind: u32,
    /// It counts for the CPU cores themselves.
    pub is_core: bool,
    pub cpus: Option<Vec<u32>>,
    /// For one that a whole package shares: the one CPU of each that reads it.
    pub readers: Option<Vec<u32>>,
    folder: PathBuf,
}

pub fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}

impl Pmu {
    pub fn read_all(devices: &Path) -> Vec<Self> {
        let read = |name: String| {
            let folder = devices.join(&name);
            let kind = fs::read_to_string(folder.join("type"))
                .ok()?
                .trim()
                .parse()
                .ok()?;
            let [cpus, readers] = ["cpus", "cpumask"].map(|file| {
                let list = fs::read_to_string(folder.join(file)).ok()?;
                Some(parse_list(&list).unwrap_or_default().0)
            });
            Some(Self {
                is_core: name == "cpu" || cpus.is_some(),
                name,
                kind,
                cpus,
                readers,
                folder,
            })
        };
        names_in(devices).into_iter().filter_map(read).collect()
    }

    /// Files like `NAME.scale` only describe another.
    pub fn event_names(&self) -> Vec<String> {
        names_in(&self.folder.join("events"))
            .into_iter()
            .filter(|name| !name.contains('.'))
            .collect()
    }

    pub fn term_names(&self) -> Vec<String> {
        names_in(&self.folder.join("format"))
    }

    /// The terms that a named event stands for, like `event=0xcd,umask=0x1`.
    pub fn event(&self, name: &str) -> Option<String> {
        let name = self
            .event_names()
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(name))?;
        fs::read_to_string(self.folder.join("events").join(name)).ok()
    }

    /// Spreads `value` over the bits that `term` has, given as in `config:0-7,32-35`. `None` for an
    /// unknown term.
    pub fn set(&self, term: &str, value: u64, config: &mut [u64; 4]) -> Option<Result<(), String>> {
        let words = ["config", "config1", "config2", "config3"];
        let format = match self.term_names().iter().any(|known| known == term) {
            true => fs::read_to_string(self.folder.join("format").join(term)).ok()?,
            false => format!("{term}:0-63"),
        };
        let (word, bits) = format.split_once(':')?;
        let word = &mut config[words.iter().position(|known| *known == word)?];
        let bits = parse_list(bits)
            .ok()
            .filter(|bits| bits.0.iter().all(|&bit| bit < 64))?
            .0;
        if value
            .checked_shr(bits.len() as u32)
            .is_some_and(|excess| excess != 0)
        {
            return Some(Err(format!(
                "{term} has {} bits, too few for {value:#x}",
                bits.len()
            )));
        }
        for (index, bit) in bits.into_iter().enumerate() {
            *word = *word & !(1 << bit) | (value >> index & 1) << bit;
        }
        Some(Ok(()))
    }
}
