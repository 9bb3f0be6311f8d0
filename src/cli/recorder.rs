//! Makes a recording from start to finish, and tells the user how it went.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, anyhow};

use super::closing::{self, cannot_write, quoted};
use super::status_line::{self, StatusLine};
use super::{WrongCall, console};
use crate::collect::{Output, Pipeline, Settings, Status};
use crate::profile::{Engine, Profile, Run};
use crate::sampler::{
    self, CallCounter, Catalog, Child, Command, Controls, Ended, Finished, Limits, OnDescendants,
    Options, Server, Session, Signals, Target,
};
use crate::store::{Destination, FileSink, Interrupted, PatientWriter};
use crate::symbolize::Search;
use crate::text::{Text, os_text};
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
    command: Vec<OsString>,
    /// What to sample instead of the command.
    pub running: Option<Target>,
    /// `None` for a recording that isn't kept.
    pub path: Option<PathBuf>,
    pub user: Option<String>,
    pub java: Java,
    pub kill: bool,
    pub waits_for_all: bool,
    pub calls: Option<sampler::CallOptions>,
    /// How many times the command is run after the first.
    pub later_runs: u16,
    pub is_quiet: bool,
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
    pub fn of_command(command: Vec<OsString>, events: &[String]) -> Result<Self> {
        let events = if events.is_empty() {
            Vec::new()
        } else {
            Catalog::of_this_machine()
                .parse(events)
                .map_err(WrongCall)?
        };
        Ok(Self {
            command,
            options: Options {
                events,
                ..Options::default()
            },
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
            .running
            .take()
            .unwrap_or_else(|| Target::Launched(child.as_ref().map_or(0, Child::pid)));
        self.options.from_exec =
            self.limits.delay.is_none_or(|delay| delay.is_zero()) && !self.limits.starts_paused;
        let session = Session::open(&target, &self.options)?;
        self.introduce(&session, &name, child.is_some());
        self.options.engine = Some(session.setup.engine);
        if let Target::Processes(pids) = &target {
            self.limits.attached.clone_from(pids);
        }
        self.limits.descendants = match (&target, &child) {
            _ if self.waits_for_all => OnDescendants::Wait,
            (Target::Launched(_), _) | (Target::Processes(_), None) => OnDescendants::Tell,
            _ => OnDescendants::Ignore,
        };

        (self.settings.origin, self.settings.sample_reach) =
            (machine::monotonic_now(), session.setup.sample_reach);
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
            let (ended, counts) = (machine::monotonic_now(), run.counts);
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
                pipeline.finish(ended, counts)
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
                ..run
            };
            *child = Some(next);
        }
        Ok(last)
    }

    fn is_java(&self) -> bool {
        let is_launcher = self
            .command
            .first()
            .is_some_and(|program| sampler::is_java_launcher(program));
        self.java == Java::Always || (self.java == Java::Auto && is_launcher)
    }

    fn hold_command(&self, signals: &Signals, announces: bool) -> Result<Option<Child>> {
        if self.command.is_empty() {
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
                arguments: self.command.clone(),
                environment,
                user: self.user.clone(),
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
        match (&session.setup.fallback, session.setup.engine) {
            (Some(reason), _) => console::note(reason),
            (None, Engine::Timer) => {
                console::note(&format!("sampling with a timer: {}", Engine::TIMER_LACKS))
            }
            (None, Engine::Perf) => {}
        }
        if self.limits.starts_paused {
            console::note(&format!(
                "paused until `sampler control resume{}`",
                closing::input_flag(self.path.as_deref())
            ));
        } else if !has_command && self.limits.duration.is_none() {
            console::note(&format!(
                "recording to {name} until Ctrl-C or `sampler control stop{}`",
                closing::input_flag(self.path.as_deref())
            ));
        }
    }

    fn describe(&self, target: &Target, session: &Session) -> Result<Run> {
        let follows_tasks = target.follows_tasks();
        let list = |numbers: Vec<String>| numbers.join(",");
        let target = match target {
            Target::Launched(_) => self
                .command
                .iter()
                .map(|word| quoted(&os_text(word)))
                .collect::<Vec<_>>()
                .join(" "),
            Target::Processes(pids) => {
                format!("pid {}", list(pids.iter().map(i32::to_string).collect()))
            }
            Target::Machine(None) => "the whole machine".to_owned(),
            Target::Machine(Some(cpus)) => {
                format!("CPU {}", list(cpus.iter().map(u32::to_string).collect()))
            }
            Target::Cgroup(path) => format!("cgroup {}", os_text(path)),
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
        let Some((profile, size)) = closing::complete(destination.file(), name, search)? else {
            return Ok(None);
        };
        if self.is_quiet {
            console::advise(&Vec::from_iter(crate::views::call_problems(&profile)));
        } else if self.path.is_some() {
            closing::summarize("Recorded", &profile, self.path.as_deref(), size)?;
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
