//! What goes to the user on stderr, and what the terminal can show.

use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use anstyle::{AnsiColor, Style};

use crate::symbolize::Notice;
use crate::text::printable_except;
use crate::views::Advice;
use crate::views::render::Screen;

pub fn is_capable_terminal(stream: &impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

pub fn screen_of(stream: &(impl IsTerminal + AsFd)) -> Screen {
    let width =
        terminal_size::terminal_size_of(stream).map_or(80, |(width, _)| usize::from(width.0));
    let has_color = is_capable_terminal(stream)
        && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    Screen {
        width: stream.is_terminal().then_some(width),
        has_color,
    }
}

/// A closed stderr is no reason to fail.
pub fn say(text: &str) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

fn labelled(label: &str, style: Style, text: &str) {
    let screen = screen_of(&io::stderr());
    let text = printable_except(text, &['\n']).replace(
        "\nhint:",
        &format!("\n{}", screen.paint(Screen::BOLD, "hint:")),
    );
    say(&format!("{} {text}", screen.paint(style.bold(), label)));
}

pub fn error(error: &anyhow::Error) {
    labelled("error:", AnsiColor::Red.on_default(), &format!("{error:#}"));
}

pub fn warn(text: &str) {
    labelled("warning:", AnsiColor::Yellow.on_default(), text);
}

pub fn note(text: &str) {
    labelled("note:", Style::new(), text);
}

pub fn advise(advice: &[Advice]) {
    for item in advice {
        match item {
            Advice::Warning(text) => warn(text),
            Advice::Note(text) => note(text),
        }
    }
}

pub fn announce(notice: Notice<'_>) {
    match notice {
        Notice::Warning(text) => warn(text),
        Notice::Progress(text) if is_capable_terminal(&io::stderr()) => {
            let _ = write!(
                io::stderr(),
                "\r\x1b[K{}",
                screen_of(&io::stderr()).fit(text)
            );
        }
        Notice::Progress(_) => {}
    }
}
