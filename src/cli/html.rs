//! `sampler html`

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;

use super::{WrongCall, console, output, reading};
use crate::query::{Apart, Filters, Selection};
use crate::text::os_text;
use crate::units::counted;
use crate::views::page::{Page, Remarks, Wanted};
use crate::views::{self, Findings, Shows};

/// Write a page to explore the profile in a browser: one file, which works offline
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  sampler html --open
  sampler html --process server --no-source -o for-the-bug-report.html")]
pub struct Flags {
    /// The file to write; - is stdout
    #[arg(short, long, value_name = "FILE", default_value = "report.html")]
    output: PathBuf,
    /// Open it with $BROWSER, or else xdg-open
    #[arg(long)]
    open: bool,
    /// Leave out the source text of the sampled functions
    #[arg(long)]
    no_source: bool,
    /// Leave out their disassembly
    #[arg(long)]
    no_asm: bool,
    #[command(flatten)]
    reading: reading::Flags,
}

pub fn run(flags: Flags) -> Result<()> {
    let is_piped = flags.output == Path::new("-");
    if flags.open && is_piped {
        return Err(
            WrongCall("--open needs a file\nhint: give -o a path instead of -".to_owned()).into(),
        );
    }
    output::check(&flags.output)?;
    let (profile, filters) = (flags.reading.open()?, flags.reading.filters());
    let wanted = Wanted {
        sources: (!flags.no_source).then_some(&flags.reading.source),
        has_assembly: !flags.no_asm,
        with_idle: filters.keeps_idle(),
    };
    let selection = Selection::new(
        &profile,
        &Filters {
            with_idle: true,
            ..filters
        },
        Apart::Nothing,
    )?;
    let findings = Findings::of(
        &Selection::new(&profile, &flags.reading.filters(), Apart::Threads)?,
        &flags.reading.input_flags(),
    );
    let advice = views::advise(
        &selection,
        Shows {
            waits: selection.wait_event().is_some(),
            ..Shows::OVERVIEW
        },
    );
    let page = Page::new(
        &selection,
        &Remarks {
            findings,
            advice: &advice,
        },
        &wanted,
        &flags.reading.search()?,
    )?;
    output::to_path(&flags.output, |output| page.write(output))?;
    console::advise(&advice);
    let functions = counted(page.with_source as u64, "sampled function");
    let contents = [
        (page.with_source > 0).then(|| (format!("the source of {functions}"), "--no-source")),
        (profile.lives.iter().any(|life| life.words().count() > 1)).then(|| {
            (
                "command lines, which can have secrets".to_owned(),
                "--no-command-lines",
            )
        }),
    ];
    let (contents, remedies): (Vec<_>, Vec<_>) = contents.into_iter().flatten().unzip();
    if !contents.is_empty() {
        console::note(&format!(
            "the page holds {}; before sharing it, consider {}",
            contents.join(", and "),
            remedies.join(" and ")
        ));
    }
    console::advise(views::about_secrets(&profile, "the page", true).as_slice());
    if !is_piped {
        console::say(&format!(
            "Wrote {}. It opens in any browser, without a network.",
            os_text(&flags.output)
        ));
    }
    if flags.open {
        let browser = std::env::var_os("BROWSER")
            .filter(|name| !name.is_empty())
            .unwrap_or_else(|| "xdg-open".into());
        let mut command = Command::new(&browser);
        if let Err(error) = command
            .arg(std::path::absolute(&flags.output)?)
            .stdin(Stdio::null())
            .spawn()
        {
            console::warn(&format!(
                "can't run {}: {error}; set BROWSER, or open the file yourself",
                os_text(browser)
            ));
        }
    }
    Ok(())
}
