//! `sampler record`

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::reading::DEFAULT_RECORDING;
use super::recorder::{Java, Plan};
use super::target;
use crate::instrument::Levels;
use crate::instrument::table::LARGEST;
use crate::profile::{Engine, Rate, StackMode};
use crate::sampler::{self, Options};
use crate::text::os_text;
use crate::units::{parse_count, parse_duration, parse_size};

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
                      [OPTIONS] --pid LIST | --process NAME | --tid LIST | --all | --cgroup PATH"
)]
#[command(group = clap::ArgGroup::new("rate"))]
#[command(after_help = "\
Examples:
  sampler record -- ./app input.txt
  sampler record --pid 4242 --duration 10s
  sampler record --process postgres --duration 10s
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
    /// Samples a second, or max [default: 997, or 283 with the timer]
    #[arg(
        short = 'F',
        long,
        alias = "freq",
        value_name = "HZ",
        value_parser = parse_frequency,
        group = "rate",
        help_heading = "Sampling"
    )]
    frequency: Option<Rate>,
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
        alias = "count",
        value_name = "N",
        value_parser = parse_count,
        group = "rate",
        help_heading = "Sampling"
    )]
    period: Option<u64>,
    /// Also record where threads wait, and for what
    #[arg(long, alias = "off-cpu", conflicts_with_all = ["cpu", "cgroup"], help_heading = "Sampling")]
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

    #[command(flatten)]
    target: target::Flags,
    /// Leave out the arguments of the command and of every process, which can hold secrets
    #[arg(long, help_heading = "Target")]
    no_command_lines: bool,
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
        requires = "command",
        help_heading = "Control"
    )]
    repeat: Option<u16>,
    /// Go on until every descendant has ended too, as for a daemon
    #[arg(long, conflicts_with_all = ["all", "cgroup", "tid"], help_heading = "Control")]
    wait_all: bool,
    /// On stopping, end the command instead of waiting for it
    #[arg(long, requires = "command", help_heading = "Control")]
    kill: bool,

    /// perf's flag for stacks, which are always taken
    #[arg(short = 'g', hide = true, action = clap::ArgAction::Count)]
    _with_stacks: u8,
    #[arg(long, hide = true, value_parser = parse_call_graph, conflicts_with = "stacks")]
    call_graph: Option<Stacks>,
}

/// The size that perf takes after `dwarf` is no more than what is copied anyway.
fn parse_call_graph(text: &str) -> Result<Stacks, String> {
    let (method, size) = text.split_once(',').unwrap_or((text, "1"));
    parse_size(size)?;
    match method.trim().to_lowercase().as_str() {
        "dwarf" => Ok(Stacks::Dwarf),
        "fp" => Ok(Stacks::Fp),
        "no" | "none" => Ok(Stacks::None),
        _ => Err(
            "write dwarf or fp; dwarf is the default, and like lbr needs no frame pointers"
                .to_owned(),
        ),
    }
}

fn parse_frequency(text: &str) -> Result<Rate, String> {
    match text.to_lowercase().trim() {
        "max" => Ok(Options::HIGHEST_RATE),
        text => parse_count(text.trim_end_matches("hz")).map(Rate::Hertz),
    }
}

pub fn parse_span(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|span| !span.is_zero())
        .ok_or_else(|| "write a duration above zero".to_owned())
}

impl Flags {
    fn call_options(&self) -> Result<Option<sampler::CallOptions>> {
        let table_size = self.calls_table.unwrap_or(128 << 20).next_multiple_of(4096);
        match () {
            () if self.calls.is_empty() => return Ok(None),
            () if !cfg!(target_arch = "x86_64") => bail!(
                "--calls only works on x86-64\nhint: record without it; `--view call-site` shows \
                 where the time of calls went"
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
    let calls = flags.call_options()?;
    let subject = flags.target.resolve("record")?;
    if subject.running.is_some() && calls.is_some() {
        bail!(
            "--calls can't patch a program that is running already\nhint: start it with `sampler \
             record --calls -- COMMAND`"
        );
    }
    if flags.wait_all && subject.running.is_some() && !subject.command.is_empty() {
        bail!("with --pid, the command says how long to sample\nhint: leave it out, or --wait-all");
    }
    let mut plan = Plan::new(subject, &flags.event)?;
    (plan.calls, plan.settings.without_commands) = (calls, flags.no_command_lines);
    (plan.options.wall, plan.later_runs) = (flags.wall, flags.repeat.map_or(0, |runs| runs - 1));
    plan.waits_for_all = flags.wait_all;
    plan.path = Some(expand(&flags.output)?);
    (plan.java, plan.kill, plan.is_quiet) = (flags.java_options, flags.kill, flags.quiet);
    plan.options.rate = flags.frequency.or(flags.period.map(Rate::Period));
    (plan.options.interval, plan.options.ring_size) = (flags.interval, flags.ring_size);
    plan.options.engine = match flags.engine {
        EngineChoice::Auto => None,
        EngineChoice::Perf => Some(Engine::Perf),
        EngineChoice::Timer => Some(Engine::Timer),
    };
    plan.options.stacks = match flags.call_graph.unwrap_or(flags.stacks) {
        Stacks::Dwarf => StackMode::Dwarf,
        Stacks::Fp => StackMode::FramePointers,
        Stacks::None => StackMode::None,
    };
    (
        plan.limits.delay,
        plan.limits.duration,
        plan.limits.starts_paused,
    ) = (flags.delay, flags.duration, flags.paused);
    plan.settings.buffer_size = flags.buffer_size;
    (plan.settings.max_samples, plan.settings.max_size) = (flags.max_samples, flags.max_size);
    Ok(plan.record()?.status)
}
