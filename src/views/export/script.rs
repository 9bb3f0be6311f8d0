//! The text of `perf script`: a line for each sample, then its frames from the leaf up.
//!
//! Its readers take the first event that they meet and drop the others, so only one is written.

use std::fmt::Write as _;
use std::io::{self, Write};

use rustc_hash::FxHashMap;

use crate::machine::UNKNOWN_CPU;
use crate::profile::{CauseId, StackId, Thread, ThreadId};
use crate::query::{Item, Selection};
use crate::text::printable;

struct Entry {
    time: u64,
    weight: u64,
    thread: ThreadId,
    stack: StackId,
    cpu: u32,
    cause: Option<CauseId>,
}

pub fn script(selection: &Selection<'_>, output: &mut dyn Write) -> io::Result<()> {
    let (profile, mut entries) = (selection.profile, Vec::new());
    let read = selection.for_each_sample(|sample| {
        entries.extend((sample.event == selection.event).then(|| Entry {
            time: sample.time,
            weight: sample.weight,
            thread: sample.thread,
            stack: sample.stack,
            cpu: sample.cpu,
            cause: sample.cause(),
        }));
    });
    read.map_err(io::Error::other)?;
    entries.sort_by_key(|entry| entry.time);
    let event = printable(&selection.chosen().name).replace(' ', "_");
    let tasks: Vec<_> = (profile.threads.iter())
        .map(|thread| task(thread, profile.processes[thread.process.index()].pid))
        .collect();
    let mut frames = FxHashMap::default();
    for entry in entries {
        write!(output, "{} ", tasks[entry.thread.index()])?;
        if entry.cpu != UNKNOWN_CPU {
            write!(output, "[{:03}] ", entry.cpu)?;
        }
        let (seconds, microseconds) = (entry.time / 1_000_000_000, entry.time / 1000 % 1_000_000);
        writeln!(
            output,
            "{seconds:5}.{microseconds:06}: {:10} {event}: ",
            entry.weight
        )?;
        for item in selection
            .stacks
            .items(entry.stack, entry.cause)
            .into_iter()
            .rev()
        {
            let lines = frames
                .entry(item)
                .or_insert_with(|| lines_of(selection, item));
            output.write_all(lines.as_bytes())?;
        }
        writeln!(output)?;
    }
    Ok(())
}

/// Readers take a line that starts with `#` for a comment and one with a space for a frame. They
/// end the name at the first word that is a number, and can't read a pid below 0.
fn task(thread: &Thread, pid: i32) -> String {
    let (name, mut safe) = (thread.name.to_string(), String::new());
    for word in name.split_whitespace() {
        let starts_badly = match safe.is_empty() {
            true => word.starts_with('#') || word.starts_with(|it: char| it.is_ascii_digit()),
            false => word.starts_with(|it: char| it.is_ascii_digit()),
        };
        safe += if starts_badly {
            "_"
        } else if safe.is_empty() {
            ""
        } else {
            " "
        };
        safe += word;
    }
    let name = if safe.is_empty() { "[unnamed]" } else { &safe };
    format!("{name} {:>7}/{:<7}", pid.max(0), thread.tid.max(0))
}

/// One for each function at a frame, the innermost first. Every one names its module, since some
/// readers drop or regroup what perf calls `(inlined)`.
fn lines_of(selection: &Selection<'_>, item: Item) -> String {
    let frame = item
        .frame()
        .map(|frame| selection.profile.frames[frame.index()]);
    let address = frame.map_or(0, |frame| frame.address);
    let module = frame.map_or("[unknown]".to_owned(), |frame| {
        match selection.module(frame.module).path.to_string() {
            // Flame graph tools colour the kernel by this name.
            path if path == "[kernel]" => "[kernel.kallsyms]".to_owned(),
            // They split the line at its last space.
            path => path.replace(' ', "_"),
        }
    });
    let mut lines = String::new();
    for step in selection.stacks.steps.of(item).into_iter().rev() {
        let name = selection.name(step.function).to_string();
        // Readers cut what looks like an offset from a name, which is all that unnamed code has.
        let offset = if name.contains("+0x") { "+0x0" } else { "" };
        let _ = writeln!(lines, "\t{address:16x} {name}{offset} ({module})");
    }
    lines
}
