//! The first screen has the answer, and nothing that doesn't bear on it.

use crate::scratch::Scratch;

/// The findings of a recording, which `record` and `report` must agree on.
#[track_caller]
fn findings(scratch: &Scratch, record: &str) -> Vec<String> {
    let found = |text: String| {
        let lines: Vec<_> = text.lines().collect();
        let pairs = lines
            .windows(2)
            .filter(|pair| pair[1].starts_with("  see: "));
        Vec::from_iter(pairs.map(|pair| pair.join("\n")))
    };
    let closing = found(scratch.ok(&format!("rm -f sampler.data*; {record}")).stderr);
    assert_eq!(closing, found(scratch.ok("sampler report").stdout));
    closing
}

/// A crowded machine makes any program wait for a CPU.
#[track_caller]
fn expect_only(found: Vec<String>, wanted: &[&str]) {
    let mut found = found;
    found.retain(|finding| !finding.contains("was off a CPU"));
    assert!(
        found.len() == wanted.len().min(1) && wanted.iter().all(|part| found[0].contains(part)),
        "wanted {wanted:?}, got {found:#?}"
    );
}

#[test]
fn waiting_comes_first_when_it_dominates() {
    let scratch = Scratch::after("build overheads.c");
    let found = findings(
        &scratch,
        "sampler record --wall -- sh -c './overheads waiting; true'",
    );
    expect_only(
        found,
        &[
            "Mostly waiting",
            "in wait_for_db (sleep)",
            "sampler report --view waits",
        ],
    );
    let report = scratch.ok("sampler report");
    let titles: Vec<_> = report
        .stdout
        .lines()
        .filter(|line| line.starts_with(['W', 'H']))
        .collect();
    assert_eq!(titles, ["Waits", "Hotspots"], "{}", report.stdout);
    assert!(!report.stderr.contains("--wall"), "{}", report.stderr);

    let found = findings(&scratch, "sampler record -- ./overheads waiting");
    assert!(
        found[0].ends_with("sampler record --wall -- ./overheads waiting"),
        "{found:?}"
    );
    let idle = scratch
        .ok("sampler record -- sleep 0.5; sampler report --view hotspot")
        .stderr;
    assert!(
        idle.contains("record --wall") && !idle.contains("-F"),
        "{idle}"
    );
    // Time with sampling off is no waiting.
    let delayed =
        "sampler record --delay 1.5s -- sh -c 'sleep 1.5; ./overheads kernel'; sampler report";
    let elapsed = scratch.ok(delayed).stdout;
    assert!(elapsed.contains(", sampled for "), "{elapsed}");
}

#[test]
fn the_allocator_and_a_lone_thread_are_found_only_where_they_are() {
    let scratch = Scratch::after("build overheads.c");
    let of = |mode| findings(&scratch, &format!("sampler record -- ./overheads {mode}"));
    let found = of("allocator");
    let next = found
        .last()
        .unwrap()
        .rsplit("see: ")
        .next()
        .unwrap()
        .to_owned();
    expect_only(found, &["in the allocator", "makes_nodes"]);
    let callers = scratch.json(&format!("{next} --format json"));
    assert_eq!(callers["rows"][0]["function"], "makes_nodes");
    expect_only(
        of("lopsided"),
        &["Mostly on one thread", "of 4 threads", "--tid"],
    );
    expect_only(of("even"), &[]);
}

#[test]
#[ignore = "needs root"]
fn faults_and_the_scheduler_are_found_with_and_without_the_kernels_frames() {
    let scratch = Scratch::shared();
    scratch.ok("build overheads.c");
    for record in [
        "sampler record",
        "nobody sampler record",
        "sampler record --engine timer",
    ] {
        let of = |mode| findings(&scratch, &format!("{record} -- ./overheads {mode}"));
        expect_only(of("faults"), &["page fault"]);
        expect_only(of("scheduler"), &["scheduler", "record --wall"]);
        expect_only(of("kernel"), &[]);
    }
}

#[test]
fn a_healthy_run_has_no_note_one_total_and_no_table_of_one_row() {
    let scratch = Scratch::after("build split.c");
    for engine in ["auto", "timer"] {
        let ran = scratch.ok(&format!(
            "DEFAULT_EVENTS=1 sampler record --engine {engine} -- ./split 600; sampler report"
        ));
        assert!(
            !ran.stderr.contains("note:") && !ran.stderr.contains("warning:"),
            "{}",
            ran.stderr
        );
        let text = ran.stdout;
        assert!(
            text.lines().take(10).any(|line| line.contains("half")),
            "{text}"
        );
        assert!(
            !text.contains("Processes") && !text.contains(".build-id"),
            "{text}"
        );
        assert_eq!(
            text.matches("CPU time").count() + text.matches(" in all").count(),
            1,
            "{text}"
        );
    }
}

#[test]
fn a_percentage_under_a_filter_says_what_it_is_of() {
    let scratch = Scratch::after("build split.c; sampler record -q -- ./split 500");
    for command in [
        "report",
        "report --view tree",
        "annotate half",
        "flamegraph -o -",
    ] {
        let text = scratch
            .ok(&format!("sampler {command} --focus half --time ..1m"))
            .stdout;
        let (before, _) = text
            .split_once("% of the run")
            .unwrap_or_else(|| panic!("{text}"));
        let share: f64 = before.rsplit(' ').next().unwrap().parse().unwrap();
        assert!(
            (45.0..55.0).contains(&share) && text.contains("--time ..60s --focus half"),
            "{text}"
        );
    }
    scratch.ok("sampler report --view tree > whole; not grep 'of the run' whole");
}

#[test]
fn the_remedy_for_missing_names_depends_on_who_built_the_code() {
    let scratch = Scratch::after("build split.c -g0 -s");
    let own = scratch
        .ok("sampler record -q -- ./split 200; sampler report")
        .stderr;
    assert!(
        own.contains("build with -g") && !own.contains("CARGO"),
        "{own}"
    );
    assert_eq!(scratch.ok("sampler report --view process").stderr, "");
    let script = "sampler record -q -- bash -c 'for ((i = 0; i < 200000; i++)); do :; done'; sampler report --by line";
    let installed = scratch.ok(script).stderr;
    assert!(!installed.contains("build with"), "{installed}");
    let names = scratch.rows("--view module --module bash")[0]["names"].to_string();
    assert_eq!(
        installed.contains("debug package"),
        !names.contains("DWARF"),
        "{installed}"
    );
}

#[test]
fn only_my_code_is_shown_with_mine() {
    let scratch =
        Scratch::after("rustc -O -g $F/../../docs/tutorial/words.rs; sampler record -q -- ./words");
    let all = scratch.rows("--view hotspot --mine");
    let is_own =
        |row: &&serde_json::Value| row["function"].as_str().unwrap().starts_with(['w', '[']);
    assert_eq!(all.iter().filter(is_own).count(), all.len(), "{all:#?}");
    let own = scratch.column("--view hotspot --mine", "function", "percent");
    scratch
        .shares("")
        .expect(&[("words::distinct", own.of("words::distinct"))], 1.0);
    assert!(
        scratch
            .column("--view module --mine", "module", "percent")
            .of("words")
            > 90.0
    );
    let lines = scratch.json("sampler annotate --mine --format json");
    assert!(
        lines["function"] == "words::distinct" && lines["percent"].as_f64() > Some(60.0),
        "{lines}"
    );
}
