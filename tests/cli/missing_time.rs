//! Time that no sample stands for, and time whose records were lost.

use crate::scratch::{Fields, Scratch};

const NOT_SAMPLED: &str = "[not sampled]";

/// 1,000 tasks of 0.6 ms.
const TASKS: &str = "1000 600";

#[test]
fn tasks_shorter_than_a_period_get_samples() {
    for kind in ["threads", "processes"] {
        let scratch = Scratch::after(&format!(
            "build brief.c; sampler record -- ./brief {kind} {TASKS}"
        ));
        let weights = scratch.column("--view hotspot", "function", "total_weight");
        // The first of them go by before the need shows, and each still has an unsampled end.
        let (task, setup) = (weights.of("task") / 1e6, weights.of("setup") / 1e6);
        assert!((300.0..800.0).contains(&task), "{kind}: {task} ms");
        assert!((150.0..260.0).contains(&setup), "{kind}: {setup} ms");
    }
}

#[test]
fn what_has_no_samples_is_a_row_and_part_of_the_total() {
    let scratch = Scratch::after(&format!(
        "build brief.c
         sampler record -F 500 -o inline.data -- ./brief inline {TASKS}
         sampler record -F 500 -- ./brief threads {TASKS}"
    ));
    let summary = scratch.report("");
    let unsampled = summary.at("quality").number("unsampled");
    assert!(unsampled > 400e6, "{summary}");
    for (view, key) in [
        ("hotspot", "function"),
        ("tree", "function"),
        ("module", "module"),
        ("process", "process"),
        ("thread", "thread"),
    ] {
        let weights = scratch.column(&format!("--view {view}"), key, "weight");
        assert_eq!(weights.of(NOT_SAMPLED), unsampled, "{view}");
    }
    for command in ["report", "flamegraph -o -", "export --format folded"] {
        let ran = scratch.ok(&format!("sampler {command}"));
        assert!(ran.stdout.contains(NOT_SAMPLED), "{command}");
        assert!(ran.stderr.contains("too short to sample"), "{command}");
    }
    // It has no time and no thread, so a filter on those can only say that it is missing.
    for filter in ["--time 0s..1h", "--process brief"] {
        scratch.shares(filter).expect_no(NOT_SAMPLED);
        let stderr = scratch.ok(&format!("sampler report {filter}")).stderr;
        assert!(stderr.contains("the filters leave it out"), "{stderr}");
    }
    let diff = scratch.json("sampler diff --old inline.data --new sampler.data --format json");
    assert!(diff.at("total").number("change_percent") > -15.0, "{diff}");
}

#[test]
fn a_steady_program_has_no_such_row() {
    let scratch = Scratch::after("build split.c; sampler record -- ./split 500");
    let summary = scratch.report("");
    assert!(
        summary.at("quality").number("unsampled") < 0.2 * summary.number("weight"),
        "{summary}"
    );
    scratch.ok("sampler report 2>&1 | not grep 'warning.*has no samples'");
}

#[test]
fn the_timer_engine_accounts_for_short_tasks_too() {
    let scratch = Scratch::after(&format!(
        "build brief.c; sampler record --engine timer -- ./brief threads {TASKS}"
    ));
    let total = scratch.report("").number("weight") / 1e6;
    assert!(total > 700.0, "{total} ms");
}

#[test]
fn a_lost_switch_leaves_a_gap_and_no_wrong_state() {
    let scratch = Scratch::after(
        "build drowned.c
         sampler record --wall -- ./drowned > awake & recorder=$!
         until_true '[ -e ready ]'; sleep 0.2; kill -STOP $recorder; touch stopped
         until_true '[ -e asleep ]'; sleep 0.1; kill -CONT $recorder; wait $recorder",
    );
    let awake: f64 = scratch.ok("cat awake").stdout.trim().parse().unwrap();
    let [running, preempted, blocked] = ["running", "preempted", "blocked"].map(|state| {
        scratch
            .column("--view thread", "thread", state)
            .of("sleeper")
            / 1e6
    });
    assert!(
        running + preempted < awake + 100.0 && blocked > 1500.0,
        "awake for {awake} ms: {running} running, {preempted} preempted, {blocked} blocked"
    );
    let ran = scratch.ok("sampler report");
    assert!(
        ran.stderr.contains("context switches were lost"),
        "{}",
        ran.stderr
    );
    assert!(scratch.report("").at("quality").number("lost_switches") > 10_000.0);
}

#[test]
fn overlapping_ranges_count_their_time_once() {
    let scratch = Scratch::after("sampler record --wall -- sleep 1");
    let waited = |ranges: &str| {
        scratch
            .report(&format!("--view waits {ranges}"))
            .number("weight")
    };
    let whole = waited("--time 500ms..800ms");
    assert!(whole > 200e6, "{whole}");
    for ranges in [
        "--time 500ms..700ms --time 600ms..800ms",
        "--time 600ms..700ms --time 500ms..800ms",
        "--time 500ms..800ms --time 500ms..800ms",
        "--time 650ms..800ms --time 500ms..650ms",
    ] {
        assert_eq!(waited(ranges), whole, "{ranges}");
    }
}
