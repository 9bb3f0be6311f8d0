//! `sampler stat`

use std::fs::File;
use std::io::{self, LineWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use super::choose::choose;
use super::record::parse_span;
use super::target::{self, Subject};
use super::{console, output};
use crate::profile::{Event, Rate};
use crate::sampler::{Catalog, Child, Command, EventSpec, Options, Signals, Stat, Target, Until};
use crate::store::give_to_sudo_user;
use crate::text::os_text;
use crate::views::Report;
use crate::views::render::{self, Format, Screen};
use crate::views::stat::Counted;

const USUAL: &str =
    "context-switches,cpu-migrations,page-faults,cycles,instructions,branches,branch-misses";
const DETAILED: &str = "cache-references,cache-misses,L1-dcache-loads,L1-dcache-load-misses,\
                        LLC-loads,LLC-load-misses,dTLB-loads,dTLB-load-misses";

/// Shorter intervals would mostly count our own reading.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// Count events exactly, for a command or for what is running already
#[derive(clap::Args)]
#[command(
    override_usage = "sampler stat [OPTIONS] -- COMMAND [ARG]...\n       sampler stat [OPTIONS] \
                      --pid LIST | --process NAME | --tid LIST | --all | --cgroup PATH",
    after_help = "\
Examples:
  sampler stat -- ./app
  sampler stat --repeat 10 -e '{cycles,instructions}' -- ./app
  sampler stat --process postgres --interval 1s"
)]
pub struct Flags {
    /// Events in perf's spelling; see `sampler events` [default: time, switches, faults, cycles,
    /// instructions and branches]
    #[arg(short, long, value_name = "LIST")]
    event: Vec<String>,
    /// Also count the accesses and misses of caches
    #[arg(short, long, action = clap::ArgAction::Count)]
    detailed: u8,
    /// Run the command this many times, and give means with their intervals
    #[arg(
        short,
        long,
        value_name = "N",
        value_parser = clap::value_parser!(u16).range(1..=10_000),
        conflicts_with_all = ["interval", "interval_print"],
        requires = "command"
    )]
    repeat: Option<u16>,
    /// Give the counts of each stretch of this length, as it ends
    #[arg(long, value_name = "TIME", value_parser = parse_span)]
    interval: Option<Duration>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = parse_span)]
    duration: Option<Duration>,
    /// How to write the result
    #[arg(long, value_parser = choose::<Format>(), ignore_case = true, default_value = "table")]
    format: Format,
    /// The file to write; - is stdout [default: stderr]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// perf's --interval
    #[arg(short = 'I', long, hide = true, value_parser = parse_milliseconds, conflicts_with = "interval")]
    interval_print: Option<Duration>,
    #[command(flatten)]
    target: target::Flags,
}

fn parse_milliseconds(text: &str) -> Result<Duration, String> {
    parse_span(&format!("{text}ms")).or_else(|_| parse_span(text))
}

/// Where the results go, as they come.
struct Sink {
    output: Box<dyn Write>,
    screen: Screen,
    format: Format,
    written: usize,
    outcome: io::Result<()>,
}

impl Sink {
    fn open(path: Option<&Path>, format: Format) -> Result<Self> {
        let (output, screen): (Box<dyn Write>, _) = match path {
            None => (
                Box::new(LineWriter::new(io::stderr())),
                console::screen_of(&io::stderr()),
            ),
            Some(path) if path == Path::new("-") => {
                (Box::new(io::stdout()), console::screen_of(&io::stdout()))
            }
            Some(path) => {
                output::check(path)?;
                let file = File::create(path)
                    .inspect(give_to_sudo_user)
                    .map_err(|error| {
                        anyhow!(
                            "can't write {}: {error}\nhint: choose another place with -o",
                            os_text(path)
                        )
                    })?;
                (Box::new(LineWriter::new(file)), Screen::default())
            }
        };
        Ok(Self {
            output,
            screen,
            format,
            written: 0,
            outcome: Ok(()),
        })
    }

    fn write(&mut self, report: &Report, is_one_of_many: bool) {
        let (output, format, screen) = (&mut *self.output, self.format, self.screen);
        if self.outcome.is_ok() {
            self.outcome = match is_one_of_many {
                true => render::write_in_series(report, self.written, format, screen, output),
                false => render::write(report, format, screen, output),
            };
            self.written += 1;
        }
    }

    fn finish(self) -> Result<()> {
        match self.outcome {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
                bail!("can't write the counts: {error}\nhint: choose another place with -o")
            }
            _ => Ok(()),
        }
    }
}

fn events(flags: &[String], is_detailed: bool, is_machine: bool) -> Result<Vec<EventSpec>> {
    let mut lists = flags.to_vec();
    if lists.is_empty() {
        lists.push(format!(
            "{}-clock,{USUAL}",
            if is_machine { "cpu" } else { "task" }
        ));
    }
    lists.extend(is_detailed.then(|| DETAILED.to_owned()));
    Catalog::of_this_machine()
        .parse_counted(&lists)
        .map_err(|error| anyhow!(error))
}

fn hold(subject: &Subject, signals: &Signals) -> Result<Option<Child>> {
    let command = Command {
        arguments: subject.command.clone(),
        environment: Vec::new(),
        user: subject.user.clone(),
        is_recorded: false,
    };
    (!subject.command.is_empty())
        .then(|| Child::hold(&command, signals))
        .transpose()
}

pub fn run(flags: Flags) -> Result<u8> {
    let (subject, interval) = (
        flags.target.resolve("stat")?,
        flags.interval.or(flags.interval_print),
    );
    if !subject.processes.is_empty() {
        bail!(
            "counts can't be kept apart by process\nhint: give --process alone to attach by name, \
             with --duration to say for how long"
        );
    }
    if interval.is_some_and(|interval| interval < SHORTEST_INTERVAL) {
        bail!("--interval is too short\nhint: the least is 10ms");
    }
    let is_machine = matches!(subject.running, Some(Target::Machine(_)));
    let options = Options {
        events: events(&flags.event, flags.detailed > 0, is_machine)?,
        threads: subject.threads.clone(),
        ..Options::default()
    };
    let describe = |spec: &EventSpec| Event {
        name: spec.name.clone(),
        unit: spec.unit(),
        rate: Rate::Measured,
        precision: spec.is_of_cores().then_some(0),
    };
    let (events, name) = (
        Vec::from_iter(options.events.iter().map(describe)),
        subject.describe(),
    );
    let mut counted = Counted {
        target: &name,
        events: &events,
        runs: &[],
        time: None,
        are_named: !flags.event.is_empty(),
        is_repeated: flags.repeat.is_some(),
        is_user_only: false,
        is_machine,
    };
    let (signals, attached) = (Signals::block(|| {})?, subject.attached());
    let until = Until {
        duration: flags.duration,
        attached: &attached,
    };
    let for_people = flags.format == Format::Table;
    let (mut runs, mut sink, mut status) = (Vec::new(), None, 0);
    let mut notes;
    loop {
        let mut child = hold(&subject, &signals)?;
        let launched = || Target::Launched(child.as_ref().map_or(0, Child::pid));
        let target = subject.running.clone().unwrap_or_else(launched);
        let mut stat = Stat::open(&target, &options, counted.are_named)?;
        (notes, counted.is_user_only) = (std::mem::take(&mut stat.notes), stat.is_user_only);
        let sink = match &mut sink {
            Some(sink) => sink,
            None => sink.insert(Sink::open(flags.output.as_deref(), flags.format)?),
        };
        if child.is_none()
            && flags.duration.is_none()
            && console::is_capable_terminal(&io::stderr())
        {
            console::note("counting until Ctrl-C");
        }
        let (totals, is_interrupted) =
            stat.run(child.as_mut(), until, &signals, interval, |time, part| {
                let part = Counted {
                    runs: &[part],
                    time: Some(time),
                    ..counted
                };
                sink.write(&part.report(for_people), true);
            })?;
        runs.push(totals);
        let has_ended = child.as_mut().is_none_or(|child| child.poll().is_some());
        let is_last =
            runs.len() >= flags.repeat.map_or(1, usize::from) || is_interrupted || !has_ended;
        if is_last && interval.is_none() {
            sink.write(
                &Counted {
                    runs: &runs,
                    ..counted
                }
                .report(for_people),
                false,
            );
        }
        // A failure isn't hidden by a later success.
        let ended = child.as_mut().map_or(0, |child| child.wait(&signals));
        status = if status == 0 { ended } else { status };
        if is_last {
            break;
        }
    }
    // On stderr, they would break the JSON or CSV that is there.
    if for_people || flags.output.is_some() {
        notes.iter().for_each(|note| console::note(note));
    }
    sink.map(Sink::finish).transpose()?;
    Ok(status)
}
