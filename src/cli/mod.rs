//! The command line. Each command has a file that turns its flags into settings and makes one call.

mod annotate;
mod choose;
mod closing;
mod console;
mod control;
mod diff;
mod doctor;
mod dump;
mod events;
mod export;
mod flamegraph;
mod habits;
mod html;
mod import;
mod input;
mod manual;
mod output;
mod reading;
mod record;
mod recorder;
mod report;
mod script;
mod stat;
mod status_line;
mod target;

use clap::{CommandFactory, Parser, Subcommand};

use crate::sampler::LaunchError;

/// A sampling profiler for native code: no root, no rebuild, no frame pointers
#[derive(Parser)]
#[command(
    name = "sampler",
    version,
    max_term_width = 120,
    arg_required_else_help = true,
    after_help = "\
Examples:
  sampler record -- ./app    Run a program and sample it
  sampler report             See where the time went
  sampler flamegraph         Draw it"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Record(record::Flags),
    Report(report::Flags),
    Stat(stat::Flags),
    Flamegraph(flamegraph::Flags),
    Annotate(annotate::Flags),
    Diff(diff::Flags),
    Html(html::Flags),
    Export(export::Flags),
    Script(script::Flags),
    Import(import::Flags),
    Control(control::Flags),
    #[command(alias = "list")]
    Events(events::Flags),
    Doctor(doctor::Flags),
    Completions(manual::Completions),
    Man(manual::Man),
    /// It is parsed apart, which keeps it out of the help, the manual and the completions.
    #[command(skip)]
    Dump(dump::Flags),
}

/// A mistake in the flags that clap can't see.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrongCall(String);

/// `record` and `stat` pass on their command's status, so they keep their own failures to the
/// numbers that `env` and `timeout` use.
const RECORD_FAILED: u8 = 125;

/// Returns the exit status.
pub fn run() -> u8 {
    env_logger::Builder::new()
        .filter_level(log::LevelFilter::Off)
        .parse_env("SAMPLER_LOG")
        .init();
    let words = habits::join_ids(std::env::args_os(), Cli::command);
    let word = words.get(1).cloned().unwrap_or_default();
    let runs_command = word == "record" || word == "stat";
    let parsed = if word == "dump" {
        dump::Flags::try_parse_from(&words[1..]).map(Command::Dump)
    } else {
        Cli::try_parse_from(&words).map(|cli| cli.command)
    };
    let command = match parsed {
        Ok(command) => command,
        Err(error) => {
            match habits::explain(&error, &word) {
                Some(text) => console::error(&anyhow::anyhow!(text)),
                None => _ = error.print(),
            }
            return if runs_command && error.exit_code() != 0 {
                RECORD_FAILED
            } else {
                error.exit_code() as u8
            };
        }
    };
    let outcome = match command {
        Command::Record(flags) => record::run(flags),
        Command::Stat(flags) => stat::run(flags),
        Command::Script(flags) => script::run(flags).map(|()| 0),
        Command::Report(flags) => report::run(flags).map(|()| 0),
        Command::Flamegraph(flags) => flamegraph::run(flags).map(|()| 0),
        Command::Annotate(flags) => annotate::run(flags).map(|()| 0),
        Command::Diff(flags) => diff::run(flags),
        Command::Export(flags) => export::run(flags).map(|()| 0),
        Command::Html(flags) => html::run(flags).map(|()| 0),
        Command::Import(flags) => import::run(flags).map(|()| 0),
        Command::Control(flags) => control::run(flags).map(|()| 0),
        Command::Events(flags) => events::run(flags).map(|()| 0),
        Command::Completions(flags) => manual::completions(flags).map(|()| 0),
        Command::Man(flags) => manual::man(flags).map(|()| 0),
        Command::Dump(flags) => dump::run(flags).map(|()| 0),
        Command::Doctor(flags) => doctor::run(flags).map(|()| 0),
    };
    outcome.unwrap_or_else(|error| {
        console::error(&error);
        match error.downcast_ref() {
            Some(LaunchError::NotFound(..)) if runs_command => 127,
            Some(LaunchError::CannotRun(..)) if runs_command => 126,
            _ if runs_command => RECORD_FAILED,
            _ if error.is::<WrongCall>() => 2,
            _ => 1,
        }
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_flags_are_consistent() {
        <super::Cli as clap::CommandFactory>::command().debug_assert();
    }
}
