//! What happens once a recording has been written: the last names are added, and the user hears how
//! it went.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Result, anyhow};

use super::console;
use super::reading::input_flag;
use crate::analyses::marks::MarkFacts;
use crate::profile::Profile;
use crate::query::{Apart, Filters, Selection};
use crate::store;
use crate::symbolize::{self, Search};
use crate::text::{Text, os_text, printable};
use crate::units::{counted, show_nanoseconds, show_size};
use crate::views::render::{self, Screen};
use crate::views::{self, Advice, Findings, Shape, Shows};

/// Adds the names that only `search` has, now that waiting for them costs no samples. Gives the
/// profile and its size, unless it went to a device or a pipe.
pub fn complete(file: &File, name: &Text, search: Search) -> Result<Option<(Profile, u64)>> {
    if !file.metadata()?.is_file() {
        return Ok(None);
    }
    let mut profile = store::read(name.as_path(), file.try_clone()?)?;
    let names = symbolize::fill_in(&profile, search);
    if !names.is_empty() {
        store::append_names(file, &profile, names.clone())
            .map_err(|error| cannot_write(name, &error, true))?;
        profile.add_names(names);
    }
    Ok(Some((profile, file.metadata()?.len())))
}

/// Only what is wrong with the recording as a whole.
pub fn warn(profile: &Profile) -> Result<()> {
    let mut advice = views::about_recordings(&Selection::new(
        profile,
        &Filters::default(),
        Apart::Nothing,
    )?);
    advice.retain(|item| matches!(item, Advice::Warning(_)));
    console::advise(&advice);
    Ok(())
}

pub struct Written<'a> {
    pub verb: &'a str,
    pub path: Option<&'a Path>,
    pub size: u64,
    /// Why this isn't the usual way to record.
    pub fallback: Option<&'a str>,
}

pub fn summarize(profile: &Profile, written: &Written<'_>) -> Result<()> {
    let selection = Selection::new(profile, &Filters::default(), Apart::Threads)?;
    let (screen, input) = (console::screen_of(&io::stderr()), input_flag(written.path));
    let samples = selection.total().samples;
    let title = format!(
        "{} {} of {} in {} to {} ({})",
        written.verb,
        counted(samples, "sample"),
        printable(&selection.chosen().name),
        show_nanoseconds(profile.elapsed()),
        os_text(&profile.recordings[0].path),
        show_size(written.size)
    );
    console::say(&format!("\n{}", screen.paint(Screen::BOLD, &title)));
    let findings = Findings::of(&selection, &input);
    let shape = Shape {
        for_people: true,
        self_only: true,
        ..Shape::default()
    };
    let mut output = io::LineWriter::new(io::stderr());
    let _ = render::write_findings(&findings.list, screen, &mut output);
    let tables = views::extracts(&selection, &findings, 5, &shape);
    let mut remarks = Vec::new();
    if let Some(table) = tables.first() {
        let _ = render::write_table(table, screen, &mut output);
        remarks.extend((!findings.leads_with_waits).then(|| views::verdict(&selection)));
    }
    remarks.extend(written.fallback.map(str::to_owned));
    if !remarks.is_empty() {
        console::say(&screen.paint(Screen::DIM, &printable(&remarks.join("; "))));
    }
    let shows = Shows {
        waits: findings.leads_with_waits,
        ..Shows::OVERVIEW
    };
    let mut advice = views::advise(&selection, shows);
    advice.extend(views::about_secrets(profile, "the recording", true));
    console::advise(&advice);
    let next = match () {
        () if selection
            .calls
            .edges()
            .is_some_and(|edges| !edges.is_empty()) =>
        {
            ["report --view calls", "report --view call-site"]
        }
        () if MarkFacts::of(profile).count > 0 => ["report --view spans", "report --view requests"],
        () if !findings.list.is_empty() => return Ok(()),
        () if selection.wait_event().is_some() => ["report", "flamegraph --event wall"],
        () if samples > 0 => ["report", "flamegraph"],
        () => return Ok(()),
    };
    let [first, second] = next.map(|command| format!("sampler {command}{input}"));
    console::say(&format!(
        "{} {first}   or   {second}",
        screen.paint(Screen::BOLD, "Next:")
    ));
    Ok(())
}

pub fn cannot_write(name: &Text, error: &io::Error, is_readable: bool) -> anyhow::Error {
    let kept = if is_readable {
        "what was written until then can be read; "
    } else {
        ""
    };
    let fix = match error.kind() {
        io::ErrorKind::TimedOut | io::ErrorKind::BrokenPipe => "keep its reader running",
        _ => "free some space",
    };
    anyhow!("can't write {name}: {error}\nhint: {kept}{fix}, or choose another place with -o")
}
