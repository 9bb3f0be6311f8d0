//! What a user sees in a terminal, read from an emulated one.

use std::fs::File;
use std::io::Read;

use nix::pty::{Winsize, openpty};

use crate::scratch::Scratch;

const ROWS: u16 = 12;

/// Calls `watch` after each piece of output, and returns all that scrolled by.
fn in_terminal(
    scratch: &Scratch,
    script: &str,
    columns: u16,
    mut watch: impl FnMut(&vt100::Screen),
) -> (String, Vec<u8>) {
    let pty = openpty(
        &Winsize {
            ws_row: ROWS,
            ws_col: columns,
            ws_xpixel: 0,
            ws_ypixel: 0,
        },
        None,
    )
    .unwrap();
    let mut command = scratch.command(&format!("{script}; printf '\\4'"));
    command
        .env("TERM", "xterm")
        .stdout(pty.slave.try_clone().unwrap())
        .stderr(pty.slave);
    let mut child = command.spawn().unwrap();
    drop(command);
    let (mut master, mut parser, mut all) = (
        File::from(pty.master),
        vt100::Parser::new(ROWS.try_into().unwrap(), columns.try_into().unwrap(), 0),
        Vec::new(),
    );
    let mut piece = [0; 4096];
    // Other tests' children can hold the terminal open, so the script marks its own end.
    while let Some(length @ 1..) =
        (all.last() != Some(&4)).then(|| master.read(&mut piece).unwrap_or(0))
    {
        parser.process(&piece[..length]);
        all.extend(&piece[..length]);
        watch(parser.screen());
    }
    assert!(child.wait().unwrap().success());
    (parser.screen().contents(), all)
}

#[test]
fn the_status_line_stays_out_of_the_commands_output() {
    let script = r#"sampler record -e cpu-clock -- sh -c 'for i in $(seq 20); do printf "line "; sleep 0.05; echo $i; done; printf end'"#;
    let (mut has_status, mut has_all) = (false, false);
    let (last, _) = in_terminal(&Scratch::new(), script, 100, |screen| {
        let rows: Vec<_> = screen.rows(0, 100).collect();
        has_status |= rows[usize::from(ROWS) - 1].contains("sampler: recording");
        has_all |= rows.iter().any(|row| row == "line 19");
        let numbers: Vec<u32> = rows
            .iter()
            .filter_map(|row| row.strip_prefix("line ")?.parse().ok())
            .collect();
        assert!(
            numbers.windows(2).all(|pair| pair[0] + 1 == pair[1]),
            "{rows:#?}"
        );
        assert!(
            rows[..usize::from(ROWS) - 1]
                .iter()
                .all(|row| !row.contains("sampler: ")),
            "{rows:#?}"
        );
    });
    assert!(
        has_status && has_all && !last.contains("sampler: recording"),
        "{last}"
    );
}

#[test]
fn tables_fit_and_colour_can_be_refused() {
    let scratch = Scratch::after("cp $F/format-1.data sampler.data");
    let (_, coloured) = in_terminal(
        &scratch,
        "sampler report --view hotspot 2>/dev/null",
        44,
        |screen| {
            assert!(
                (0..ROWS).all(|row| !screen.row_wrapped(row)),
                "{}",
                screen.contents()
            );
        },
    );
    let (_, plain) = in_terminal(
        &scratch,
        "NO_COLOR=1 sampler report --view hotspot",
        80,
        |_| {},
    );
    assert!(
        [&coloured, &plain]
            .iter()
            .all(|shown| String::from_utf8_lossy(shown).contains("slow_path"))
    );
    assert!(coloured.contains(&0x1b) && !plain.contains(&0x1b));
}
