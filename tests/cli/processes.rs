//! Processes can be told apart: by command line, title, parent and time.

use crate::scratch::{Fields, Scratch};

const ENGINES: [&str; 2] = ["auto", "timer"];

#[test]
fn namesakes_have_their_command_lines_parents_and_times() {
    let scratch = Scratch::after("build split.c");
    for engine in ENGINES {
        scratch.ok(&format!(
            "sampler record -q --engine {engine} -- sh -c './split 400 1 \"heavy one.cc\"; sleep 0.3; ./split 200 1 light.cc; true'"
        ));
        let rows = scratch.rows("--view process --process split");
        assert_eq!(
            [&rows[0]["command"], &rows[1]["command"]],
            ["./split 400 1 'heavy one.cc'", "./split 200 1 light.cc"]
        );
        let shell = &scratch.rows("--view process-tree")[0];
        assert!(
            rows[0]["ppid"] == shell["pid"] && rows[1]["ppid"] == shell["pid"],
            "{rows:?}"
        );
        let gap = rows[1].number("start") - rows[0].number("start") - rows[0].number("elapsed");
        assert!(rows[0].number("elapsed") > 380e6 && gap > 250e6, "{rows:?}");
        let joined = &scratch.rows("--by name --process split")[0];
        assert!(
            joined["count"] == 2 && joined.at("pid").is_null(),
            "{joined}"
        );
        assert_eq!(
            joined.number("samples"),
            rows[0].number("samples") + rows[1].number("samples")
        );
        assert_eq!(
            scratch.rows("--view thread --by name --process split")[0]["count"],
            2
        );
        let export = scratch.ok("sampler export --format firefox");
        assert!(
            export
                .stdout
                .contains(r#""processName":"split 200 1 light.cc""#)
                && export.stderr.contains("--no-command-lines")
        );
    }
}

#[test]
fn a_title_is_kept_without_the_state_at_its_end() {
    let scratch = Scratch::after("build titled.c");
    for engine in ENGINES {
        scratch.ok(&format!(
            "sampler record -q --engine {engine} -- ./titled room for a title to be written in"
        ));
        let rows = scratch.rows("--view process");
        let titles = rows
            .iter()
            .filter_map(|row| row["command"].as_str())
            .take(2);
        assert_eq!(
            Vec::from_iter(titles),
            ["server: worker 2", "server: worker 1"]
        );
    }
}

/// That fails for a quarter of them, whose arguments lie beyond a page that was never touched. At
/// this rate, the samples of all twelve fit in the ring of the stopped recorder.
#[test]
fn a_process_that_ends_before_it_can_be_asked_has_its_command_line_from_a_sample() {
    let scratch = Scratch::after(
        "build split.c
         sampler record -q -F 30 -- sh -c 'kill -STOP $PPID; for run in $(seq 12); do ./split 4 1 unasked; done; kill -CONT $PPID'",
    );
    let rows = scratch.rows("--view process --process split");
    let known = Vec::from_iter(rows.iter().filter_map(|row| row.at("command").as_str()));
    assert!(
        !known.is_empty() && known.iter().all(|&line| line == "./split 4 1 unasked"),
        "{rows:?}"
    );
}

#[test]
fn a_build_shows_the_chain_that_it_waited_on() {
    let script = "(sleep 0.21; sleep 1.22; true) & (sleep 0.33; sleep 0.14; true) & wait; sleep 0.45; sleep 0.06; true";
    let scratch = Scratch::new();
    let closing = scratch
        .ok(&format!("sampler record -- sh -c '{script}'"))
        .stderr;
    assert!(
        closing.contains("9 processes ran") && closing.contains(": sleep 1.22\n"),
        "{closing}"
    );
    let rows = scratch.rows("--view process-tree");
    let sleeps = rows.iter().filter(|row| row["process"] == "sleep");
    let mut found = Vec::from_iter(sleeps.map(|row| {
        format!(
            "{} {} {}",
            row["depth"],
            row["command"],
            !row.at("on_chain").is_null()
        )
    }));
    found.sort();
    let wanted = [
        r#"1 "sleep 0.06" true"#,
        r#"1 "sleep 0.45" true"#,
        r#"2 "sleep 0.14" false"#,
        r#"2 "sleep 0.21" true"#,
        r#"2 "sleep 0.33" false"#,
        r#"2 "sleep 1.22" true"#,
    ];
    assert_eq!(found, wanted);
    let chain: f64 = rows.iter().filter_map(|row| row["on_chain"].as_f64()).sum();
    assert_eq!(chain, rows[0].number("elapsed"));
}

#[test]
fn lives_are_whole_across_segments() {
    let scratch = Scratch::after(
        "build split.c; SAMPLER_SEGMENT_SIZE=0 sampler record -q -- sh -c './split 2200 1 long; true'",
    );
    let [whole, early] = ["", "--time ..500ms"].map(|time| {
        scratch
            .rows(&format!("--view process --process split {time}"))
            .remove(0)
    });
    assert!(
        whole.number("elapsed") > 2.1e9 && whole["command"] == "./split 2200 1 long",
        "{whole}"
    );
    assert_eq!(
        [&early["elapsed"], &early["command"]],
        [&whole["elapsed"], &whole["command"]]
    );
}

#[test]
fn secrets_are_pointed_out_and_can_be_left_out() {
    let scratch = Scratch::after("build split.c");
    let command = "-- sh -c './split 100 1 --password=hunter2; true'";
    let closing = scratch.ok(&format!("sampler record {command}")).stderr;
    assert!(closing.contains("--no-command-lines"), "{closing}");
    for output in [
        "export --format firefox",
        "export --format speedscope",
        "flamegraph -o -",
    ] {
        let ran = scratch.ok(&format!("sampler {output}"));
        assert!(
            ran.stdout.contains("hunter2") && ran.stderr.contains("--no-command-lines"),
            "{output}"
        );
        assert!(
            !scratch
                .ok(&format!("sampler {output} --no-command-lines"))
                .stdout
                .contains("hunter2")
        );
    }
    assert!(
        scratch
            .ok("sampler html")
            .stderr
            .contains("--no-command-lines")
    );
    assert!(
        !scratch
            .ok("sampler html --no-command-lines")
            .stderr
            .contains("command")
    );
    assert!(
        scratch
            .ok("sampler dump --rows sampler.data")
            .stdout
            .contains("hunter2")
    );
    let dump = scratch.ok(&format!(
        "sampler record --no-command-lines {command}; sampler dump --rows sampler.data"
    ));
    assert!(!dump.stdout.contains("hunter2") && !dump.stderr.contains("password"));
    assert!(scratch.rows("--view process")[0].number("ppid") > 0.0);
}
