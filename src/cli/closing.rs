//! What happens once a recording has been written: the last names are added, and the user hears how
//! it went.

use std::fs::File;
use std::io;
use std::path::Path;

use anyhow::{Result, anyhow};

use super::console;
use super::reading::DEFAULT_RECORDING;
use crate::analyses::marks::MarkFacts;
use crate::profile::{Engine, Profile};
use crate::query::{Apart, Filters, Selection};
use crate::store;
use crate::symbolize::{self, Search};
use crate::text::{Text, os_text, printable};
use crate::units::{counted, show_nanoseconds, show_size};
use crate::views::render::{self, Screen};
use crate::views::{self, Advice, Query, Shape, View};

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

pub fn summarize(verb: &str, profile: &Profile, path: Option<&Path>, size: u64) -> Result<()> {
    let (selection, screen) = (
        Selection::new(profile, &Filters::default(), Apart::Nothing)?,
        console::screen_of(&io::stderr()),
    );
    let (samples, elapsed) = (
        selection.total().samples,
        show_nanoseconds(profile.elapsed()),
    );
    let title = format!(
        "{verb} {} of {} in {elapsed} to {} ({})",
        counted(samples, "sample"),
        printable(&selection.chosen().name),
        os_text(&profile.recordings[0].path),
        show_size(size)
    );
    console::say(&format!("\n{}", screen.paint(Screen::BOLD, &title)));
    // Of a program that hardly ran, the waits say more.
    let hardly_ran = selection.wait_event().is_some() && selection.total().whole_samples() < 100;
    let query = Query {
        view: View::called(if hardly_ran { "waits" } else { "hotspot" }),
        filters: Filters::default(),
        shape: Shape {
            for_people: true,
            self_only: true,
            limit: Some(5),
            ..Shape::default()
        },
    };
    let selection = if hardly_ran {
        query.select(profile)?
    } else {
        selection
    };
    if selection.total().samples > 0 {
        let report = query.view.build(&selection, &query.shape)?;
        let _ = render::write_table(
            &report.tables[0],
            screen,
            &mut io::LineWriter::new(io::stderr()),
        );
        console::say(&views::verdict(&selection));
    }
    // That was said when the recording began.
    let mut advice = views::advise(&selection, false);
    advice.retain(|item| !item.text().contains(Engine::TIMER_LACKS));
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
        () if selection.wait_event().is_some() => {
            ["report --view waits", "flamegraph --event wall"]
        }
        () if samples > 0 => ["report --view hotspot", "flamegraph"],
        () => return Ok(()),
    };
    let [first, second] = next.map(|command| format!("sampler {command}{}", input_flag(path)));
    console::say(&format!(
        "{} {first}   or   {second}",
        screen.paint(Screen::BOLD, "Next:")
    ));
    Ok(())
}

/// What a later command needs to find the recording at `path`.
pub fn input_flag(path: Option<&Path>) -> String {
    let path = path.filter(|&path| path != Path::new(DEFAULT_RECORDING));
    path.map_or(String::new(), |path| {
        format!(" -i {}", quoted(&os_text(path)))
    })
}

/// A word as a shell would need it.
pub fn quoted(word: &Text) -> String {
    let (raw, word) = (word.bytes(), word.to_string());
    if word.as_bytes() != raw {
        return format!("$'{}'", raw.escape_ascii());
    }
    let is_plain = !word.is_empty()
        && word
            .chars()
            .all(|character| character.is_alphanumeric() || "-_./=:,+@%".contains(character));
    if is_plain {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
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
