//! `sampler record`

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::reading::{DEFAULT_RECORDING, numbers};
use super::recorder::{Java, Plan};
use crate::instrument::Levels;
use crate::instrument::table::LARGEST;
use crate::pattern::Pattern;
use crate::profile::{Engine, Rate, StackMode};
use crate::sampler::{self, Target};
use crate::text::os_text;
use crate::units::{NumberList, parse_count, parse_duration, parse_list, parse_size};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Stacks {
    /// Unwind with the tables that every binary carries
    Dwarf,
    /// Follow frame pointers: cheaper, for code that keeps them
    Fp,
    /// Only the sampled instruction
    None,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum EngineChoice {
    /// Perf events, or the timer where those are refused
    #[default]
    Auto,
    /// The kernel's perf events
    Perf,
    /// Stop each running thread at the ticks of a timer; only for time
    Timer,
}

/// Run a command and sample it, or sample what is running already
#[derive(clap::Args)]
#[command(
    override_usage = "sampler record [OPTIONS] -- COMMAND [ARG]...\n       sampler record \
                      [OPTIONS] --pid LIST | --all [--cpu LIST] | --cgroup PATH"
)]
#[command(group = clap::ArgGroup::new("rate"), group = clap::ArgGroup::new("running"))]
#[command(after_help = "\
Examples:
  sampler record -- ./app input.txt
  sampler record --pid 4242 --duration 10s
  sampler record --wall --calls -- ./app
  sampler record -e cycles,cache-misses -- ./app
  sampler record --process 'mycrate-*' -- cargo test --release")]
pub struct Flags {
    /// The file to write; %p is the recorder's pid, %h the host, and %q{VAR} a variable
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_RECORDING)]
    output: PathBuf,
    /// No status line and no closing summary
    #[arg(short, long)]
    quiet: bool,

    /// Events in perf's spelling; see `sampler events` [default: cycles,instructions or else
    /// cpu-clock]
    #[arg(short, long, value_name = "LIST", help_heading = "Sampling")]
    event: Vec<String>,
    /// What takes the samples
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        default_value_t,
        help_heading = "Sampling"
    )]
    engine: EngineChoice,
    /// Samples a second [default: 997, or 283 with the timer]
    #[arg(
        short = 'F',
        long,
        value_name = "HZ",
        value_parser = parse_frequency,
        group = "rate",
        help_heading = "Sampling"
    )]
    frequency: Option<u64>,
    /// Time between samples
    #[arg(
        long,
        value_name = "TIME",
        value_parser = parse_span,
        group = "rate",
        help_heading = "Sampling"
    )]
    interval: Option<Duration>,
    /// Events between samples
    #[arg(
        short = 'c',
        long,
        value_name = "N",
        value_parser = parse_count,
        group = "rate",
        help_heading = "Sampling"
    )]
    period: Option<u64>,
    /// Also record where threads wait, and for what
    #[arg(long, conflicts_with_all = ["all", "cgroup"], help_heading = "Sampling")]
    wall: bool,
    /// Also count every call; a module's level is all-functions, exports or minimal
    #[arg(
        long,
        value_name = "MODULE=LEVEL,...",
        value_parser = crate::instrument::parse_levels,
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "",
        help_heading = "Sampling"
    )]
    calls: Vec<Levels>,
    /// The most memory for the counters of each program, at 64 bytes a call site [default: 128M]
    #[arg(
        long,
        value_name = "SIZE",
        value_parser = parse_size,
        requires = "calls",
        help_heading = "Sampling"
    )]
    calls_table: Option<u64>,
    /// How to find each sample's callers
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        default_value = "dwarf",
        value_name = "HOW",
        help_heading = "Sampling"
    )]
    stacks: Stacks,
    /// The sample buffer, written out when full and at least once a second
    #[arg(
        long,
        value_name = "SIZE",
        value_parser = parse_size,
        default_value = "1M",
        help_heading = "Sampling"
    )]
    buffer_size: u64,
    /// The kernel's ring for each CPU [default: from the rate, and the memory that may be locked]
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Sampling")]
    ring_size: Option<u64>,

    /// Attach to these processes, with their threads and descendants
    #[arg(
        short,
        long,
        value_name = "LIST",
        value_parser = parse_list,
        group = "running",
        help_heading = "Target"
    )]
    pid: Vec<NumberList>,
    /// Sample the whole machine
    #[arg(short, long, group = "running", help_heading = "Target")]
    all: bool,
    /// With --all, only these CPUs, as in 0,2-5
    #[arg(
        short = 'C',
        long,
        value_name = "LIST",
        value_parser = parse_list,
        help_heading = "Target"
    )]
    cpu: Vec<NumberList>,
    /// Sample the processes of a cgroup
    #[arg(long, value_name = "PATH", group = "running", help_heading = "Target")]
    cgroup: Option<PathBuf>,
    /// Keep only the processes of this name or glob
    #[arg(long, value_name = "NAME", help_heading = "Target")]
    process: Vec<Pattern>,
    /// Run the command as this user
    #[arg(
        long,
        value_name = "NAME",
        requires = "command",
        help_heading = "Target"
    )]
    user: Option<String>,
    /// Whether to set JAVA_TOOL_OPTIONS so that a JVM names its methods
    #[arg(
        long,
        value_enum,
        ignore_case = true,
        default_value_t,
        value_name = "WHEN",
        help_heading = "Target"
    )]
    java_options: Java,

    /// Wait this long before sampling
    #[arg(long, value_name = "TIME", value_parser = parse_duration, help_heading = "Control")]
    delay: Option<Duration>,
    /// Wait for `sampler control resume`
    #[arg(long, conflicts_with = "delay", help_heading = "Control")]
    paused: bool,
    /// Stop after sampling for this long
    #[arg(short, long, value_name = "TIME", value_parser = parse_span, help_heading = "Control")]
    duration: Option<Duration>,
    /// Stop after this many samples of the first event
    #[arg(long, value_name = "N", value_parser = parse_count, help_heading = "Control")]
    max_samples: Option<u64>,
    /// Stop when the file nears this size
    #[arg(long, value_name = "SIZE", value_parser = parse_size, help_heading = "Control")]
    max_size: Option<u64>,
    /// Run the command this many times, keeping the runs apart for `sampler diff`
    #[arg(
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(1..=200),
        conflicts_with = "running",
        help_heading = "Control"
    )]
    repeat: Option<u16>,
    /// Go on until every descendant has ended too, as for a daemon
    #[arg(long, conflicts_with_all = ["all", "cgroup"], help_heading = "Control")]
    wait_all: bool,
    /// On stopping, end the command instead of waiting for it
    #[arg(long, requires = "command", help_heading = "Control")]
    kill: bool,

    /// The command to run; with --pid, --all or --cgroup, sampling lasts as long as it does
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn parse_frequency(text: &str) -> Result<u64, String> {
    parse_count(text.to_lowercase().trim().trim_end_matches("hz"))
}

fn parse_span(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|span| !span.is_zero())
        .ok_or_else(|| "write a duration above zero".to_owned())
}

impl Flags {
    fn call_options(&self, is_launched: bool) -> Result<Option<sampler::CallOptions>> {
        let table_size = self.calls_table.unwrap_or(128 << 20).next_multiple_of(4096);
        match () {
            () if self.calls.is_empty() => return Ok(None),
            () if !cfg!(target_arch = "x86_64") => bail!(
                "--calls only works on x86-64\nhint: record without it; `--view call-site` shows \
                 where the time of calls went"
            ),
            () if !is_launched => bail!(
                "--calls can't patch a program that is running already\nhint: start it with \
                 `sampler record --calls -- COMMAND`"
            ),
            () if table_size > LARGEST => {
                bail!("--calls-table is too large\nhint: the most is 2G")
            }
            () => {}
        }
        let levels = Levels(
            self.calls
                .iter()
                .flat_map(|levels| levels.0.clone())
                .collect(),
        );
        Ok(Some(sampler::CallOptions { levels, table_size }))
    }

    fn running_target(&self) -> Result<Option<Target>> {
        if !self.cpu.is_empty() && !self.all {
            bail!(
                "--cpu only applies to the whole machine\nhint: add --all, or filter afterwards \
                 with `sampler report --cpu`"
            );
        }
        Ok(match &self.cgroup {
            Some(path) => Some(Target::Cgroup(path.clone())),
            None if self.all => Some(Target::Machine(
                Some(numbers(&self.cpu)).filter(|cpus| !cpus.is_empty()),
            )),
            None if !self.pid.is_empty() => Some(Target::Processes(sampler::processes_of(
                &numbers(&self.pid),
            )?)),
            None if self.command.is_empty() => {
                bail!(
                    "there is nothing to record\nhint: `sampler record -- COMMAND`, or give \
                     --pid, --all or --cgroup"
                )
            }
            None => None,
        })
    }
}

/// Fills in the `%` patterns of `-o`.
fn expand(pattern: &Path) -> Result<PathBuf> {
    if pattern == Path::new("-") {
        bail!("a recording can't go to stdout, which belongs to the command\nhint: give -o a file");
    }
    let (mut rest, mut path) = (pattern.as_os_str().as_bytes(), Vec::new());
    while let Some((&byte, after)) = rest.split_first() {
        let (value, after): (OsString, _) = match (byte, after) {
            (b'%', [b'%', after @ ..]) => ("%".into(), after),
            (b'%', [b'p', after @ ..]) => (std::process::id().to_string().into(), after),
            (b'%', [b'h', after @ ..]) => (nix::unistd::gethostname()?, after),
            (b'%', [b'q', after @ ..]) => {
                let end = after
                    .iter()
                    .position(|&byte| byte == b'}')
                    .filter(|_| after[0] == b'{');
                let end = end.context(
                    "%q in -o needs a variable\nhint: write it as in %q{OMPI_COMM_WORLD_RANK}",
                )?;
                let name = OsString::from_vec(after[1..end].to_vec());
                let unset = || {
                    format!(
                        "-o uses the variable {}, which isn't set\nhint: set it, or use %p",
                        os_text(&name)
                    )
                };
                (
                    std::env::var_os(&name).with_context(unset)?,
                    &after[end + 1..],
                )
            }
            _ => (OsString::from_vec(vec![byte]), after),
        };
        path.extend(value.into_vec());
        rest = after;
    }
    Ok(OsString::from_vec(path).into())
}

pub fn run(flags: Flags) -> Result<u8> {
    let running = flags.running_target()?;
    if flags.wait_all && running.is_some() && !flags.command.is_empty() {
        bail!("with --pid, the command says how long to sample\nhint: leave it out, or --wait-all");
    }
    let calls = flags.call_options(running.is_none())?;
    let mut plan = Plan::of_command(flags.command, &flags.event)?;
    (plan.running, plan.calls) = (running, calls);
    (plan.options.wall, plan.later_runs) = (flags.wall, flags.repeat.map_or(0, |runs| runs - 1));
    plan.waits_for_all = flags.wait_all;
    plan.path = Some(expand(&flags.output)?);
    (plan.user, plan.java, plan.kill, plan.is_quiet) =
        (flags.user, flags.java_options, flags.kill, flags.quiet);
    plan.options.rate = flags
        .frequency
        .map(Rate::Hertz)
        .or(flags.period.map(Rate::Period));
    (plan.options.interval, plan.options.ring_size) = (flags.interval, flags.ring_size);
    plan.options.engine = match flags.engine {
        EngineChoice::Auto => None,
        EngineChoice::Perf => Some(Engine::Perf),
        EngineChoice::Timer => Some(Engine::Timer),
    };
    plan.options.stacks = match flags.stacks {
        Stacks::Dwarf => StackMode::Dwarf,
        Stacks::Fp => StackMode::FramePointers,
        Stacks::None => StackMode::None,
    };
    (
        plan.limits.delay,
        plan.limits.duration,
        plan.limits.starts_paused,
    ) = (flags.delay, flags.duration, flags.paused);
    (plan.settings.processes, plan.settings.buffer_size) = (flags.process, flags.buffer_size);
    (plan.settings.max_samples, plan.settings.max_size) = (flags.max_samples, flags.max_size);
    Ok(plan.record()?.status)
}
