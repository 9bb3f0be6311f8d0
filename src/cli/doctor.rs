//! `sampler doctor`

use std::io::{self, Write};

use anstyle::AnsiColor;
use anyhow::Result;

use super::choose::choose;
use super::{console, output};
use crate::sampler::{self, Finding};
use crate::views::render::{self, Builder, Format, Screen};
use crate::views::{Report, Shape};

/// Say what this user can record here, and how to get the rest
#[derive(clap::Args)]
#[command(after_help = "Example:\n  sampler doctor --format json")]
pub struct Flags {
    /// How to write the result
    #[arg(long, value_parser = choose::<Format>(), ignore_case = true, default_value = "table")]
    format: Format,
}

pub fn run(flags: Flags) -> Result<()> {
    let (findings, screen) = (sampler::examine(), console::screen_of(&io::stdout()));
    if flags.format == Format::Table {
        return output::to_stdout(|output| {
            findings
                .iter()
                .try_for_each(|finding| write(finding, screen, output))
        });
    }
    let table = Builder::new("", &findings, &Shape::default())
        .field("check", |finding| finding.check)
        .field("ok", |finding| finding.fix.is_none())
        .field("detail", |finding| finding.detail.as_str())
        .field("fix", |finding| finding.fix.as_deref())
        .finish();
    output::to_stdout(|output| {
        render::write(
            &Report::plain("doctor", table),
            flags.format,
            screen,
            output,
        )
    })
}

/// A fix is a command to copy, so it is never shortened.
fn write(finding: &Finding, screen: Screen, output: &mut dyn Write) -> io::Result<()> {
    let (mark, color) = if finding.fix.is_none() {
        ("ok", AnsiColor::Green)
    } else {
        ("no", AnsiColor::Yellow)
    };
    writeln!(
        output,
        "{}  {:19} {}",
        screen.paint(color.on_default().bold(), mark),
        finding.check,
        finding.detail
    )?;
    finding.fix.iter().try_for_each(|fix| {
        writeln!(
            output,
            "{:24}{} {fix}",
            "",
            screen.paint(Screen::BOLD, "fix:")
        )
    })
}
