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
mod html;
mod import;
mod input;
mod manual;
mod output;
mod reading;
mod record;
mod recorder;
mod report;
mod status_line;

use clap::{Parser, Subcommand};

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
  sampler record -- ./app          Run a program and sample it
  sampler report --view hotspot    See where the time went
  sampler flamegraph               Draw it"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Record(record::Flags),
    Report(report::Flags),
    Flamegraph(flamegraph::Flags),
    Annotate(annotate::Flags),
    Diff(diff::Flags),
    Html(html::Flags),
    Export(export::Flags),
    Import(import::Flags),
    Control(control::Flags),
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

/// `record` passes on its command's status, so it keeps its own failures to the numbers that `env`
/// and `timeout` use.
const RECORD_FAILED: u8 = 125;

/// Returns the exit status.
pub fn run() -> u8 {
    env_logger::Builder::new()
        .filter_level(log::LevelFilter::Off)
        .parse_env("SAMPLER_LOG")
        .init();
    let word = std::env::args_os().nth(1).unwrap_or_default();
    let is_record = word == "record";
    let parsed = if word == "dump" {
        dump::Flags::try_parse_from(std::env::args_os().skip(1)).map(Command::Dump)
    } else {
        Cli::try_parse().map(|cli| cli.command)
    };
    let command = match parsed {
        Ok(command) => command,
        Err(error) => {
            let _ = error.print();
            return if is_record && error.exit_code() != 0 {
                RECORD_FAILED
            } else {
                error.exit_code() as u8
            };
        }
    };
    let outcome = match command {
        Command::Record(flags) => record::run(flags),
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
            Some(LaunchError::NotFound(..)) if is_record => 127,
            Some(LaunchError::CannotRun(..)) if is_record => 126,
            _ if is_record => RECORD_FAILED,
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
