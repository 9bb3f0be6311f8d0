//! Who made a thread wait, and when.

use serde_json::Value;

use crate::scratch::{Fields, Scratch};

/// An empty `sum` of floats would be -0, and print as that.
fn weight(rows: &[Value], is_counted: impl Fn(&Value) -> bool) -> f64 {
    rows.iter()
        .filter(|row| is_counted(row))
        .map(|row| row.number("weight"))
        .fold(0.0, |sum, weight| sum + weight)
}

fn text<'a>(row: &'a Value, field: &str) -> &'a str {
    row.at(field).as_str().unwrap_or("")
}

/// A child's events are gone by the time that it wakes its parent, so that is inferred for root
/// too.
fn check_kinds(scratch: &Scratch, record: &str, is_exact: Option<bool>) {
    scratch.ok(&format!(
        "rm -f sampler.data*; {record} -q --wall -- ./culprits kinds"
    ));
    let rows = scratch.rows("--view blame");
    for kind in [
        "futex",
        "condition",
        "barrier",
        "join",
        "pipe",
        "unix",
        "tcp",
        "child",
    ] {
        let waiter = format!("waits_for_{kind}");
        let own = Vec::from_iter(
            rows.iter()
                .filter(|row| row["function"] == *waiter)
                .cloned(),
        );
        let right = weight(&own, |row| row["by_function"] == *format!("holds_{kind}"));
        assert!(
            right > 0.75 * weight(&own, |_| true) && right > 1e8,
            "{record}: {kind}: {own:#?}"
        );
        assert!(
            is_exact
                .is_none_or(|is_exact| own[0]["inferred"]
                    == !((is_exact && kind != "child") || kind == "join")),
            "{record}: {own:#?}"
        );
    }
    let objects = scratch.rows("--view waits");
    let object = |kind| {
        text(
            objects
                .iter()
                .find(|row| {
                    row["function"] == *format!("waits_for_{kind}") && row["kind"] != "preempted"
                })
                .unwrap(),
            "object",
        )
    };
    assert_eq!(
        [object("join"), object("child")],
        ["thread join", "culprits"]
    );
    assert!(
        object("tcp").starts_with("tcp 127.0.0.1:") && object("unix").starts_with("unix "),
        "{objects:?}"
    );
}

#[test]
fn each_kind_of_wait_has_its_culprit() {
    let scratch = Scratch::after("build culprits.c");
    check_kinds(&scratch, "sampler record", None);
    let graph = scratch.ok("sampler flamegraph --blame -o -").stdout;
    assert!(
        ["waits_for_pipe", "[because of condition", "holds_tcp"]
            .iter()
            .all(|part| graph.contains(part))
    );
}

#[test]
#[ignore = "needs root, in the first pid namespace"]
fn root_has_the_schedulers_word_and_an_ordinary_user_an_inference() {
    let scratch = Scratch::shared();
    scratch.ok("build culprits.c");
    check_kinds(&scratch, "sampler record", Some(true));
    check_kinds(&scratch, "nobody sampler record", Some(false));
    scratch.ok("nobody sampler record -q --wall -- ./culprits timeout");
    let rows = scratch.rows("--view blame");
    assert!(
        rows[0]["function"] == "times_out" && rows.iter().all(|row| row.at("by_tid").is_null()),
        "{rows:?}"
    );
}

/// Threads belong together if their names are the same up to the dash.
#[test]
#[ignore = "needs root"]
fn inference_is_rarely_wrong_in_a_crowd() {
    let scratch = Scratch::shared();
    scratch.ok("build culprits.c; nobody sampler record -q --wall -- ./culprits crowd");
    let rows = scratch.rows("--view blame --idle");
    let is_wrong = |row: &Value| {
        text(row, "by_thread").split('-').next() != text(row, "function").split('_').next()
    };
    let (all, blamed) = (
        weight(&rows, |_| true),
        weight(&rows, |row| row["inferred"] == true),
    );
    let wrong = weight(&rows, |row| row["inferred"] == true && is_wrong(row));
    println!(
        "{:.1}% of the waiting is blamed, {:.2}% of that wrongly",
        100.0 * blamed / all,
        100.0 * wrong / blamed
    );
    assert!(blamed > 0.05 * all && wrong <= 0.02 * blamed, "{rows:#?}");
}

#[test]
fn a_chain_is_followed_to_its_end_with_either_engine_and_across_segments() {
    let scratch = Scratch::after("build culprits.c");
    for record in [
        "sampler record",
        "sampler record --engine timer",
        "SAMPLER_SEGMENT_SIZE=0 sampler record",
    ] {
        scratch.ok(&format!("{record} -q --wall -- ./culprits chain"));
        let rows = scratch.rows("--view blame");
        let top = rows.iter().find(|row| row["function"] == "first").unwrap();
        let found =
            ["object", "by_thread", "by_function", "by_state"].map(|field| text(top, field));
        assert_eq!(found, ["outer", "third", "at_the_end", "sleep"], "{record}");
        assert!(
            top["inferred"] == false && top.number("weight") > 2.5e8,
            "{top}"
        );
    }
}

#[test]
fn a_rare_stall_has_its_time_and_its_culprit_is_not_idle() {
    let scratch = Scratch::after(
        "build rare_stall.c; SAMPLER_SEGMENT_SIZE=0 sampler record -q --wall -- ./rare_stall 3",
    );
    let rows = scratch.rows("--sort max");
    let stall = rows.iter().find(|row| row["function"] == "lookup").unwrap();
    assert!(
        (1.49e9..1.7e9).contains(&stall.number("max_start")) && stall.number("max") > 1e8,
        "{stall}"
    );
    let waits = scratch.column("--view waits", "function", "weight");
    assert!(
        waits.of("flush_disk") > 1.4e8 && waits.or_zero("compactor") < 1e8,
        "{:?}",
        waits.0
    );
    assert!(
        scratch
            .column("--view waits --idle", "function", "weight")
            .of("compactor")
            > 2e9
    );
    // The main thread's one sleep has a part in each segment.
    for range in ["100ms..200ms", "1.6s..1.7s", "2.7s..2.8s"] {
        let rows = scratch.rows(&format!("--view waits --time {range}"));
        let sleep = rows.iter().find(|row| row["function"] == "main").unwrap();
        assert!(
            sleep["count"] == 1 && sleep.number("max") > 2.99e9,
            "{range}: {sleep}"
        );
    }
}

#[test]
fn a_pool_that_waits_for_work_is_idle_and_a_generic_wait_goes_to_its_caller() {
    let scratch = Scratch::after("build culprits.c; sampler record -q --wall -- ./culprits pool");
    let blocked = |flags: &str| {
        weight(&scratch.rows(&format!("--view waits {flags}")), |row| {
            row["function"] == "pool_worker" && row["kind"] == "lock"
        })
    };
    assert!(blocked("--idle") > 8e8 && blocked("") < 1e8);
    assert!(
        scratch
            .column("--view thread", "thread", "idle")
            .of("worker")
            > 8e8
    );

    scratch.ok("sampler record -q --wall -- ./culprits generic");
    let mut rows = scratch.rows("--view waits");
    rows.retain(|row| row["kind"] == "io");
    let found = Vec::from_iter(
        rows.iter()
            .map(|row| [text(row, "function"), text(row, "via")]),
    );
    assert_eq!(
        found,
        [
            ["locks_row", "waits_for_event"],
            ["reads_request", "waits_for_event"]
        ]
    );
    assert!(
        text(&rows[0], "object").starts_with("epoll of pipe:["),
        "{rows:?}"
    );
}

/// Records a program that shares its CPU with a rival, `$!`, and never preempts it on waking. Gives
/// the kernel's figures, which the program prints.
fn beside_a_rival<const N: usize>(scratch: &Scratch, record: &str, program: &str) -> [f64; N] {
    let script = format!(
        "cpu=$(taskset -pc $$ | grep -o '[0-9]*$'); taskset -c $cpu sh -c 'while :; do :; done' & trap 'kill $!' EXIT
         rm -f sampler.data*; {record} -q --wall -- taskset -c $cpu chrt -b 0 {program}"
    );
    let printed = scratch.ok(&script).stdout;
    let figures = printed.split_whitespace().map(|sum| sum.parse().unwrap());
    Vec::from_iter(figures).try_into().unwrap()
}

fn check_starved(scratch: &Scratch, record: &str) {
    let [queued, slept] = beside_a_rival(scratch, record, "nice -n 19 ./starved");
    let kinds = scratch.column("--view waits", "kind", "weight");
    assert!(queued >= 4e8, "it only waited for {queued} ns");
    assert!(
        (kinds.of("preempted") / queued - 1.0).abs() < 0.25
            && kinds.of("sleep") < slept + 0.25 * queued,
        "{record}: {queued} queued, {slept} slept: {:?}",
        kinds.0
    );
    assert_eq!(
        scratch
            .ok("sampler report --view waits")
            .stdout
            .matches("preempted")
            .count(),
        1
    );
}

#[test]
fn waiting_for_a_cpu_is_not_sleep() {
    let scratch = Scratch::after("build starved.c");
    check_starved(&scratch, "sampler record");
    check_starved(&scratch, "sampler record --engine timer");
}

#[test]
fn waiting_for_a_cpu_is_not_running_and_the_program_keeps_its_share() {
    let scratch = Scratch::after("build crowded.c");
    for record in ["sampler record", "sampler record --engine timer"] {
        let [ran, queued, rival] = beside_a_rival(&scratch, record, "./crowded $!");
        assert!(rival < 2.0 * ran, "{record}: {ran} against {rival}");
        let preempted = scratch
            .column("--view waits", "kind", "weight")
            .of("preempted");
        // What a virtual machine's host takes is in neither of the kernel's sums.
        let wall: f64 = scratch
            .column("--view thread --event wall", "tid", "weight")
            .0
            .values()
            .sum();
        assert!(
            preempted > 0.85 * queued && wall - preempted > 0.85 * ran,
            "{record}: {ran} run and {queued} queued, shown as {preempted} of {wall}"
        );
    }
}

#[test]
#[ignore = "needs root, and a cgroup with the cpu controller"]
fn an_ordinary_user_is_told_of_the_run_queue_and_of_a_quota() {
    let scratch = Scratch::shared();
    scratch.ok("build starved.c; build split.c");
    check_starved(&scratch, "nobody sampler record");
    let closing = scratch.ok("group=/sys/fs/cgroup/cpu/sampler-$$; limit=cpu.cfs_quota_us
         [ -d /sys/fs/cgroup/cpu ] || { group=/sys/fs/cgroup/sampler-$$; limit=cpu.max; }
         mkdir $group; trap 'rmdir $group' EXIT; echo 20000 > $group/$limit
         sampler record --wall -- sh -c \"echo \\$\\$ > $group/cgroup.procs; exec ./split 300\"");
    assert!(
        closing.stderr.contains("cgroup's CPU quota"),
        "{}",
        closing.stderr
    );
    assert!(
        scratch
            .column("--view waits", "object", "weight")
            .of("cgroup CPU quota")
            > 7e8
    );
    // No thread is to blame for that time, so the note isn't about that view.
    let notes = |view| scratch.ok(&format!("sampler report --view {view}")).stderr;
    assert!(notes("waits").contains("CPU quota") && !notes("blame").contains("CPU quota"));
}

#[test]
#[ignore = "needs root"]
fn the_whole_machine_has_waits_and_culprits() {
    let scratch = Scratch::after(
        "build culprits.c; cp culprits on-$$; sampler record -q --all --wall -- ./on-* chain",
    );
    let rows = scratch.rows("--view blame --process 'on-*'");
    assert_eq!(
        rows.iter().find(|row| row["function"] == "first").unwrap()["by_function"],
        "at_the_end"
    );
}
