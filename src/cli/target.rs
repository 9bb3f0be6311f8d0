//! The flags that say what `record` and `stat` look at.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Result, bail};

use super::reading::numbers;
use crate::pattern::Pattern;
use crate::sampler::{self, Target};
use crate::text::{os_text, quoted};
use crate::units::{NumberList, parse_list};

#[derive(clap::Args)]
#[group(id = "target")]
#[command(group = clap::ArgGroup::new("running"), next_help_heading = "Target")]
pub struct Flags {
    /// Attach to these processes, with their threads and descendants
    #[arg(short, long, value_name = "LIST", value_parser = parse_list, group = "running")]
    pid: Vec<NumberList>,
    /// Attach to these threads alone
    #[arg(short, long, value_name = "LIST", value_parser = parse_list, group = "running")]
    tid: Vec<NumberList>,
    /// Attach to the processes of this name or glob; `record` with another target keeps only those
    #[arg(long, value_name = "NAME")]
    process: Vec<Pattern>,
    /// The whole machine
    #[arg(short, long, alias = "all-cpus", group = "running")]
    all: bool,
    /// With --all, only these CPUs, as in 0,2-5
    #[arg(short = 'C', long, value_name = "LIST", value_parser = parse_list)]
    cpu: Vec<NumberList>,
    /// The processes of a cgroup
    #[arg(long, value_name = "PATH", group = "running")]
    cgroup: Option<PathBuf>,
    /// Run the command as this user
    #[arg(long, value_name = "NAME", requires = "command")]
    user: Option<String>,
    /// The command to run; with another target, it only says for how long
    #[arg(trailing_var_arg = true, help_heading = None)]
    command: Vec<OsString>,
}

#[derive(Default)]
pub struct Subject {
    pub command: Vec<OsString>,
    pub user: Option<String>,
    /// What to look at instead of the command.
    pub running: Option<Target>,
    /// If there are any, only these of its threads count.
    pub threads: Vec<i32>,
    /// The same for its processes.
    pub processes: Vec<Pattern>,
}

impl Flags {
    /// `verb` is the command's name.
    pub fn resolve(self, verb: &str) -> Result<Subject> {
        if !self.cpu.is_empty() && !self.all {
            bail!("--cpu only applies to the whole machine\nhint: add --all");
        }
        let (ids, mut processes) = (
            numbers(&[self.pid, self.tid.clone()].concat()),
            self.process,
        );
        let running = match self.cgroup {
            Some(path) => Some(Target::Cgroup(path)),
            None if self.all => Some(Target::Machine(
                Some(numbers(&self.cpu)).filter(|cpus| !cpus.is_empty()),
            )),
            None if !ids.is_empty() => Some(Target::Processes(sampler::processes_of(&ids)?)),
            None if !self.command.is_empty() => None,
            None if !processes.is_empty() => Some(named(&std::mem::take(&mut processes))?),
            None => bail!(
                "there is nothing to {}\nhint: `sampler {verb} -- COMMAND`, or give --pid, \
                 --process, --all or --cgroup",
                if verb == "stat" { "count" } else { verb }
            ),
        };
        Ok(Subject {
            command: self.command,
            user: self.user,
            running,
            threads: numbers(&self.tid)
                .into_iter()
                .map(|tid| tid as i32)
                .collect(),
            processes,
        })
    }
}

fn named(patterns: &[Pattern]) -> Result<Target> {
    let pids = sampler::processes_named(patterns);
    if pids.is_empty() {
        bail!(
            "no running process is called {}\nhint: `ps -e` lists the names; a glob like '{0}*' \
             matches a part",
            patterns[0]
        );
    }
    Ok(Target::Processes(pids))
}

impl Subject {
    /// The tasks with whose end there is nothing left to look at.
    pub fn attached(&self) -> Vec<i32> {
        match &self.running {
            Some(Target::Processes(pids)) if self.threads.is_empty() => pids.clone(),
            _ => self.threads.clone(),
        }
    }

    pub fn describe(&self) -> String {
        fn list(numbers: &[impl ToString]) -> String {
            Vec::from_iter(numbers.iter().map(ToString::to_string)).join(",")
        }
        match &self.running {
            None | Some(Target::Launched(_)) => {
                Vec::from_iter(self.command.iter().map(|word| quoted(&os_text(word)))).join(" ")
            }
            Some(_) if !self.threads.is_empty() => format!("tid {}", list(&self.threads)),
            Some(Target::Processes(pids)) => format!("pid {}", list(pids)),
            Some(Target::Machine(None)) => "the whole machine".to_owned(),
            Some(Target::Machine(Some(cpus))) => format!("CPU {}", list(cpus)),
            Some(Target::Cgroup(path)) => format!("cgroup {}", os_text(path)),
        }
    }
}
