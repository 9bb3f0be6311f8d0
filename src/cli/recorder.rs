//! Makes a recording from start to finish, and tells the user how it went.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, anyhow};

use super::closing::{self, cannot_write};
use super::reading::input_flag;
use super::status_line::{self, StatusLine};
use super::target::Subject;
use super::{WrongCall, console};
use crate::collect::{Output, Pipeline, Settings, Status};
use crate::profile::{Profile, Progress, Run};
use crate::sampler::{
    self, Accounting, CallCounter, Catalog, Child, Command, Controls, Ended, Finished, Limits,
    OnDescendants, Options, Server, Session, Signals, Target,
};
use crate::store::{Destination, FileSink, Interrupted, PatientWriter};
use crate::symbolize::Search;
use crate::text::{Text, os_text, quoted};
use crate::{analyses, machine};

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Java {
    /// When the command is java, or a JVM tool like mvn or gradle
    #[default]
    Auto,
    /// Whatever the command, for a JVM that a script starts
    Always,
    /// Leave the environment alone
    Never,
}

#[derive(Default)]
pub struct Plan {
    subject: Subject,
    /// `None` for a recording that isn't kept.
    pub path: Option<PathBuf>,
    pub java: Java,
    pub kill: bool,
    pub waits_for_all: bool,
    pub calls: Option<sampler::CallOptions>,
    /// How many times the command is run after the first.
    pub later_runs: u16,
    pub is_quiet: bool,
    /// Why this isn't the usual way to record, if the user didn't ask for it.
    fallback: Option<String>,
    pub options: Options,
    pub limits: Limits,
    pub settings: Settings,
}

pub struct Outcome {
    /// The command's.
    pub status: u8,
    /// `None` if it wasn't needed, or the output was a device or pipe.
    pub profile: Option<Profile>,
}

/// Lets the command start.
fn release(child: &mut Child, controls: Controls<'_>) -> Result<()> {
    controls
        .counter
        .into_iter()
        .try_for_each(|counter| counter.follow(child.pid()))?;
    Ok(child.release()?)
}

impl Plan {
    pub fn new(subject: Subject, events: &[String]) -> Result<Self> {
        let events = if events.is_empty() {
            Vec::new()
        } else {
            Catalog::of_this_machine()
                .parse(events)
                .map_err(WrongCall)?
        };
        Ok(Self {
            options: Options {
                events,
                threads: subject.threads.clone(),
                ..Options::default()
            },
            settings: Settings {
                processes: subject.processes.clone(),
                threads: subject.threads.clone(),
                ..Settings::default()
            },
            subject,
            ..Self::default()
        })
    }

    pub fn record(mut self) -> Result<Outcome> {
        let signals = Signals::block(status_line::clear)?;
        let mut child = self.hold_command(&signals, true)?;
        // Forking is only safe while there is one thread, so every run's process is made now.
        let later = (0..self.later_runs)
            .filter_map(|_| self.hold_command(&signals, false).transpose())
            .collect::<Result<Vec<_>>>()?;
        let is_interrupted: Interrupted = Arc::new(signals.interruption());
        let mut destination = self
            .path
            .as_deref()
            .map_or_else(Destination::scratch, |path| {
                Destination::claim_patiently(path, &is_interrupted, console::note)
            })?;
        let name = self.path.as_ref().map_or("the recording".into(), os_text);
        let target = self
            .subject
            .running
            .clone()
            .unwrap_or_else(|| Target::Launched(child.as_ref().map_or(0, Child::pid)));
        self.options.from_exec =
            self.limits.delay.is_none_or(|delay| delay.is_zero()) && !self.limits.starts_paused;
        let threads = self.options.threads.clone();
        let mut accounting = (target.follows_tasks() && self.settings.processes.is_empty())
            .then(|| Accounting::start(&target, &threads));
        let session = Session::open(&target, &self.options)?;
        self.introduce(&session, &name, child.is_some());
        self.fallback.clone_from(&session.setup.fallback);
        self.options.engine = Some(session.setup.engine);
        self.limits.attached = self.subject.attached();
        self.limits.descendants = match (&target, &child) {
            _ if self.waits_for_all => OnDescendants::Wait,
            _ if !threads.is_empty() => OnDescendants::Ignore,
            (Target::Launched(_), _) | (Target::Processes(_), None) => OnDescendants::Tell,
            _ => OnDescendants::Ignore,
        };

        (self.settings.origin, self.settings.sample_reach) =
            (machine::monotonic_now(), session.setup.sample_reach);
        self.settings.launcher = self
            .subject
            .running
            .is_none()
            .then(|| std::process::id() as i32);
        self.settings.run = self.describe(&target, &session)?;
        let status = Arc::new(Status::default());
        let sink = FileSink::new(PatientWriter {
            file: destination.file().try_clone()?,
            is_interrupted,
        });
        let output =
            sink.and_then(|sink| Output::start(Box::new(sink), &self.settings, status.clone()));
        let output = output.map_err(|error| cannot_write(&name, &error, false))?;
        let mut pipeline = Pipeline::start(self.settings.clone(), output, analyses::start)?;
        let server = Server::start(destination.file());
        if let (Err(error), true) = (&server, self.limits.starts_paused) {
            return Err(anyhow!(
                "can't listen for `sampler control`: {error}\nhint: use --delay instead of \
                 --paused"
            ));
        }
        let start_counter = |options| {
            CallCounter::start(
                options,
                self.settings.processes.clone(),
                self.options.from_exec,
                pipeline.side_entrance(),
            )
        };
        let counter = self.calls.clone().map(start_counter).transpose()?;
        let controls = Controls {
            limits: &self.limits,
            signals: &signals,
            server: server.as_ref().ok(),
            counter: counter.as_ref(),
            note: if self.is_quiet { |_| {} } else { console::note },
        };
        sampler::wake_promptly();
        child
            .as_mut()
            .map(|child| release(child, controls))
            .transpose()?;
        let sampled = std::thread::scope(|scope| {
            // Renaming can wait for the disk, and the rings are filling already.
            let committed = scope.spawn(|| {
                destination
                    .commit()
                    .inspect_err(|_| status.wants_stop.store(true, Relaxed))
            });
            let _status_line = (!self.is_quiet).then(|| StatusLine::start(status.clone()));
            let sampled = sampler::run(session, child.as_mut(), controls, &mut pipeline);
            let sampled = sampled
                .and_then(|first| self.repeat(first, &mut child, later, controls, &mut pipeline));
            committed
                .join()
                .map_err(|_| anyhow!("the recorder crashed"))?
                .and(sampled)
        });
        drop(server);
        let is_killed = self.kill && sampled.as_ref().is_ok_and(|run| run.ended == Ended::Early);
        let finished = sampled.and_then(|run| {
            let ended = machine::monotonic_now();
            let accounting = accounting.as_mut().filter(|_| run.paused.is_zero());
            let totals = Progress {
                counts: run.counts,
                paused: Some(run.paused.as_nanos() as u64),
                usage: accounting.map(Accounting::read).unwrap_or_default(),
                ..Progress::default()
            };
            // Otherwise the summary has it.
            if let Some(text) = run.left_running.filter(|_| self.is_quiet) {
                console::warn(&text);
            }
            // A JVM only names its methods as it ends.
            child
                .iter_mut()
                .filter(|_| is_killed && self.is_java())
                .for_each(|child| child.terminate(&run.living));
            let finishing = std::thread::spawn(move || {
                counter.into_iter().for_each(CallCounter::finish);
                pipeline.finish(ended, totals)
            });
            child
                .iter_mut()
                .filter(|_| is_killed)
                .for_each(|child| child.terminate(&run.living));
            finishing
                .join()
                .map_err(|_| anyhow!("the recorder crashed"))?
                .map_err(|error| cannot_write(&name, &error, true))
        });
        // Whatever went wrong with the file, the command is left to run its course.
        let mut running = child
            .as_mut()
            .and_then(|child| child.poll().is_none().then_some(child));
        if running.is_none() {
            signals.unblock();
        }
        let profile = finished.and_then(|()| self.conclude(&destination, &name));
        drop(destination);
        if let Some(child) = &mut running {
            match &profile {
                Err(_) => console::warn(&format!(
                    "recording has stopped, because {name} can't be written; the command runs on"
                )),
                Ok(_) if !self.is_quiet => {
                    console::note("the recording is finished; waiting for the command to end")
                }
                Ok(_) => {}
            }
            child.wait(&signals);
        }
        let status = child
            .and_then(|mut child| child.poll())
            .filter(|_| !is_killed)
            .unwrap_or(0);
        Ok(Outcome {
            status,
            profile: profile?,
        })
    }

    /// Runs the command again for as long as it ends well. Returns how the last run ended, and the
    /// totals of all.
    fn repeat(
        &self,
        mut last: Finished,
        child: &mut Option<Child>,
        later: Vec<Child>,
        controls: Controls<'_>,
        pipeline: &mut Pipeline,
    ) -> Result<Finished> {
        for mut next in later {
            if last.ended != Ended::ByItself || child.as_mut().and_then(Child::poll) != Some(0) {
                console::warn("the command failed or was stopped, so it isn't repeated");
                break;
            }
            let session = Session::open(&Target::Launched(next.pid()), &self.options)?;
            controls
                .counter
                .into_iter()
                .for_each(|counter| counter.harvest(None));
            pipeline.next_run();
            release(&mut next, controls)?;
            let run = sampler::run(session, Some(&mut next), controls, pipeline)?;
            let counts = std::iter::zip(last.counts, run.counts);
            last = Finished {
                counts: counts.map(|(sum, count)| sum.plus(count)).collect(),
                paused: last.paused + run.paused,
                ..run
            };
            *child = Some(next);
        }
        Ok(last)
    }

    fn is_java(&self) -> bool {
        let is_launcher = self
            .subject
            .command
            .first()
            .is_some_and(|program| sampler::is_java_launcher(program));
        self.java == Java::Always || (self.java == Java::Auto && is_launcher)
    }

    fn hold_command(&self, signals: &Signals, announces: bool) -> Result<Option<Child>> {
        if self.subject.command.is_empty() {
            return Ok(None);
        }
        let is_java = self.is_java();
        if is_java && announces {
            console::note(&format!(
                "adding {} to JAVA_TOOL_OPTIONS; `record --java-options never` doesn't",
                sampler::JAVA_OPTIONS
            ));
        }
        let environment = Vec::from_iter(is_java.then(sampler::java_environment));
        Child::hold(
            &Command {
                arguments: self.subject.command.clone(),
                environment,
                user: self.subject.user.clone(),
                is_recorded: true,
            },
            signals,
        )
        .map(Some)
    }

    fn introduce(&self, session: &Session, name: &Text, has_command: bool) {
        session
            .setup
            .notes
            .iter()
            .for_each(|note| console::note(note));
        if self.is_quiet {
            return;
        }
        if self.limits.starts_paused {
            console::note(&format!(
                "paused until `sampler control resume{}`",
                input_flag(self.path.as_deref())
            ));
        } else if !has_command && self.limits.duration.is_none() {
            console::note(&format!(
                "recording to {name} until Ctrl-C or `sampler control stop{}`",
                input_flag(self.path.as_deref())
            ));
        }
    }

    fn describe(&self, target: &Target, session: &Session) -> Result<Run> {
        let follows_tasks = target.follows_tasks();
        let target = match &self.subject.command[..] {
            [program, ..] if self.settings.without_commands && self.subject.running.is_none() => {
                quoted(&os_text(program))
            }
            _ => self.subject.describe(),
        };
        let system = nix::sys::utsname::uname()?;
        Ok(Run {
            recorder: env!("CARGO_PKG_VERSION").to_owned(),
            target: target.into(),
            host: os_text(system.nodename()),
            kernel: format!(
                "{} {}",
                os_text(system.release()),
                os_text(system.machine())
            )
            .into(),
            started: machine::calendar_now(),
            engine: session.setup.engine,
            stacks: self.options.stacks,
            kernel_refused: session.setup.kernel_refused,
            follows_tasks,
            events: session.setup.events.clone(),
        })
    }

    fn conclude(&self, destination: &Destination, name: &Text) -> Result<Option<Profile>> {
        let search = Search::new(Vec::new(), console::announce);
        if self.is_quiet && self.path.is_some() && search.is_empty() && self.calls.is_none() {
            return Ok(None);
        }
        let completed = closing::complete(destination.file(), name, search)?;
        let has_summary = completed.is_some() && self.path.is_some();
        if let Some(reason) = self
            .fallback
            .as_ref()
            .filter(|_| !has_summary && !self.is_quiet)
        {
            console::note(reason);
        }
        let Some((profile, size)) = completed else {
            return Ok(None);
        };
        if self.is_quiet {
            console::advise(&Vec::from_iter(crate::views::call_problems(&profile)));
        } else if self.path.is_some() {
            let written = closing::Written {
                verb: "Recorded",
                path: self.path.as_deref(),
                size,
                fallback: self.fallback.as_deref(),
            };
            closing::summarize(&profile, &written)?;
            if profile.threads.is_empty() && !self.settings.processes.is_empty() {
                console::warn(
                    "no process that matches --process was sampled; record without it, and see \
                     `sampler report --view process`",
                );
            }
        }
        Ok(Some(profile))
    }
}
