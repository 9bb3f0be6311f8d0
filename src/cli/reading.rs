//! The flags that every reading command shares.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::choose::choose;
use super::console;
use super::input;
use crate::pattern::Pattern;
use crate::profile::Profile;
use crate::query::{Filters, Inline, TimeRange};
use crate::store;
use crate::symbolize::{self, Search};
use crate::text::{os_text, quoted};
use crate::units::{NumberList, parse_list};
use crate::views::annotate::SourceMap;

pub const DEFAULT_RECORDING: &str = "sampler.data";

#[derive(clap::Args)]
#[group(id = "reading")]
pub struct Flags {
    /// The recording or perf.data file to read; - is stdin; several are read as one profile
    /// [default: sampler.data]
    #[arg(short, long, value_name = "FILE")]
    pub input: Vec<PathBuf>,
    /// The event to show [default: the first that has samples]
    #[arg(short, long, value_name = "NAME")]
    event: Option<String>,
    /// Which inlined functions get frames of their own
    #[arg(
        long,
        value_parser = choose::<Inline>(),
        ignore_case = true,
        default_value = "own",
        value_name = "WHICH"
    )]
    inline: Inline,
    /// Charge libraries, runtimes and the kernel to their nearest caller in your own code
    #[arg(long)]
    mine: bool,
    /// Leave out the arguments of the command and of every process, which can hold secrets
    #[arg(long)]
    no_command_lines: bool,
    /// Show recovered stacks as cut
    #[arg(long)]
    no_recover: bool,
    /// Include the waits that are only for work to come
    #[arg(long)]
    idle: bool,
    /// Also look for binaries and debug files here
    #[arg(long, value_name = "DIR")]
    symbols: Vec<PathBuf>,
    /// perf's flag for text, which is all that there is
    #[arg(long, hide = true)]
    pub stdio: bool,
    /// Also look for source files under DIR, or with the start OLD of their path replaced by NEW
    #[arg(long, value_name = "DIR|OLD=NEW")]
    pub source: Vec<SourceMap>,

    /// Keep these processes
    #[arg(short, long, value_name = "LIST", value_parser = parse_list, help_heading = "Filters")]
    pid: Vec<NumberList>,
    /// Keep the processes of this name or glob
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    process: Vec<Pattern>,
    /// Keep these threads
    #[arg(long, value_name = "LIST", value_parser = parse_list, help_heading = "Filters")]
    tid: Vec<NumberList>,
    /// Keep the threads of this name or glob
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    thread: Vec<Pattern>,
    /// Keep these CPUs, as in 0,2-5
    #[arg(
        short = 'C',
        long,
        value_name = "LIST",
        value_parser = parse_list,
        help_heading = "Filters"
    )]
    cpu: Vec<NumberList>,
    /// Keep the samples taken in this module, by base name or path
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    module: Vec<Pattern>,
    /// Keep this stretch: since the start (2s..5s) or by the clock (14:32..14:35)
    #[arg(long, value_name = "FROM..TO", help_heading = "Filters")]
    time: Vec<TimeRange>,
    /// Keep the stretches in which this many threads were busy; needs `record --wall`
    #[arg(long, value_name = "LIST", value_parser = parse_list, help_heading = "Filters")]
    busy: Vec<NumberList>,
    /// Keep the stacks that pass through this function
    #[arg(long, value_name = "FUNCTION", help_heading = "Filters")]
    focus: Vec<Pattern>,
    /// Fold this function into its caller
    #[arg(long, value_name = "FUNCTION", help_heading = "Filters")]
    hide: Vec<Pattern>,
    /// Keep what happened inside the spans of this name
    #[arg(long, value_name = "NAME", help_heading = "Filters")]
    span: Vec<Pattern>,
    /// Keep what happened inside this request
    #[arg(long, value_name = "ID", help_heading = "Filters")]
    request: Vec<Pattern>,
    /// Keep the spans of --span that took longer, or without it the requests
    #[arg(
        long,
        value_name = "TIME",
        value_parser = crate::units::parse_duration,
        help_heading = "Filters"
    )]
    slower_than: Option<std::time::Duration>,
}

/// In order.
pub fn numbers(lists: &[NumberList]) -> Vec<u32> {
    let all: BTreeSet<_> = lists
        .iter()
        .flat_map(|list| list.0.iter().copied())
        .collect();
    all.into_iter().collect()
}

/// What a later command needs to find the recording at `path`.
pub fn input_flag(path: Option<&Path>) -> String {
    let path = path.filter(|&path| path != Path::new(DEFAULT_RECORDING));
    path.map_or(String::new(), |path| {
        format!(" -i {}", quoted(&os_text(path)))
    })
}

/// `folders` are those of `--symbols`.
pub fn search(folders: &[PathBuf]) -> Result<Search> {
    if let Some(missing) = folders.iter().find(|folder| !folder.exists()) {
        bail!(
            "--symbols {} doesn't exist\nhint: name the folder that holds the unstripped binaries \
             or debug files",
            os_text(missing)
        );
    }
    Ok(Search::new(folders.to_vec(), console::announce))
}

impl Flags {
    pub fn search(&self) -> Result<Search> {
        search(&self.symbols)
    }

    pub fn open(&self) -> Result<Profile> {
        let default = [PathBuf::from(DEFAULT_RECORDING)];
        self.open_these(if self.input.is_empty() {
            &default
        } else {
            &self.input
        })
    }

    pub fn open_these(&self, paths: &[PathBuf]) -> Result<Profile> {
        let files = paths
            .iter()
            .map(|path| input::open_stored(path, self.search()?))
            .collect::<Result<_>>()?;
        self.complete(store::load(files, |started, elapsed| {
            self.filters().stretches(started, elapsed)
        })?)
    }

    /// Adds the names that the recording lacks and that can be found now.
    pub fn complete(&self, mut profile: Profile) -> Result<Profile> {
        profile.add_names(symbolize::fill_in(&profile, self.search()?));
        if self.no_command_lines {
            profile.forget_command_lines();
        }
        Ok(profile)
    }

    /// What another command needs to read the same.
    pub fn input_flags(&self) -> String {
        self.input
            .iter()
            .map(|path| input_flag(Some(path)))
            .collect()
    }

    pub fn filters(&self) -> Filters {
        Filters {
            event: self.event.clone(),
            pids: numbers(&self.pid),
            processes: self.process.clone(),
            tids: numbers(&self.tid),
            threads: self.thread.clone(),
            cpus: numbers(&self.cpu),
            modules: self.module.clone(),
            times: self.time.clone(),
            busy: numbers(&self.busy),
            focus: self.focus.clone(),
            hide: self.hide.clone(),
            spans: self.span.clone(),
            requests: self.request.clone(),
            slower_than: self.slower_than.map(|time| time.as_nanos() as u64),
            inline: self.inline,
            mine: self.mine,
            no_recover: self.no_recover,
            with_idle: self.idle,
            run: None,
        }
    }
}
