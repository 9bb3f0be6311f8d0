//! Choosing events.

use crate::scratch::{Fields, SPLIT, Scratch};

fn is_supported(scratch: &Scratch, event: &str) -> bool {
    let listing = scratch.json("sampler events --format json");
    listing["rows"]
        .as_array()
        .unwrap()
        .iter()
        .find(|row| row["event"] == event)
        .unwrap()["supported"]
        .as_bool()
        .unwrap()
}

#[test]
fn two_events_are_kept_apart_and_counted_exactly() {
    let scratch = Scratch::after(
        "build tricky.c; sampler record -e cpu-clock,page-faults/period=1/ -e faults/period=10/ --stacks none -- ./tricky faults",
    );
    for flags in ["--event page-faults", "--event 'page-faults#2'"] {
        scratch
            .column(&format!("--view hotspot {flags}"), "function", "weight")
            .expect(&[("touch_many", 3000.0), ("touch_few", 1000.0)], 25.0);
    }
    scratch
        .column(
            "--view hotspot --event cpu-clock",
            "function",
            "page-faults",
        )
        .expect(&[("touch_many", 3000.0)], 5.0);
    let events = &scratch.report("")["events"];
    assert_eq!(events[1].number("count"), events[1].number("samples"));
    assert!(events[2]["samples"].as_u64().unwrap() * 10 <= events[2]["count"].as_u64().unwrap());
}

#[test]
fn a_named_event_is_used_or_refused_but_never_swapped() {
    let scratch = Scratch::new();
    assert!(is_supported(&scratch, "cpu-clock"));
    if is_supported(&scratch, "cache-misses") {
        scratch.ok("sampler record -e cache-misses -- true");
        assert_eq!(scratch.report("")["event"], "cache-misses");
    } else {
        scratch.fails(
            "sampler record -e cache-misses -- touch ran",
            125,
            "cache-misses is not supported",
        );
    }
    scratch.fails(
        "sampler record -e cpu-clok -- touch ran",
        125,
        "did you mean `cpu-clock`",
    );
    assert!(!scratch.path("ran").exists());
}

#[test]
fn the_default_uses_counters_where_there_are_any() {
    let scratch = Scratch::new();
    let said = scratch
        .ok("build split.c; DEFAULT_EVENTS=1 sampler record -- ./split 800")
        .stderr;
    let report = scratch.report("--view hotspot");
    if is_supported(&scratch, "cycles") {
        assert!(
            report["event"] == "cycles" && report["rows"][0]["cpi"].as_f64().unwrap() > 0.1,
            "{report}"
        );
    } else {
        assert!(
            report["event"] == "cpu-clock" && said.contains("no hardware counters"),
            "{said}"
        );
    }
    scratch.shares("").expect(&SPLIT, 7.0);
    assert!(scratch.shares("").of("main") > 95.0);
}

#[test]
fn an_event_that_is_named_like_a_field_leaves_that_alone() {
    let names = ["samples", "event:samples", "function", "pid", "cpu", "wait"];
    let events = names.map(|name| format!("task-clock/name={name}/"));
    let scratch = Scratch::after(&format!(
        "build split.c; sampler record --wall -e cpu-clock,{} -- ./split 100",
        events.join(",")
    ));
    for view in ["summary", "hotspot", "process", "thread", "cpu", "module"] {
        let flags = format!("--view {view} --event cpu-clock");
        let csv = scratch.ok(&format!("sampler report --format csv {flags}"));
        let fields: Vec<_> = csv.stdout.lines().next().unwrap().split(',').collect();
        let row = &scratch.rows(&flags)[0];
        let keys: Vec<_> = row.as_object().unwrap().keys().collect();
        assert_eq!(keys, fields, "{view}");
        for field in ["event:samples", "event:samples#2", "wait", "wait#2"] {
            assert!(fields.contains(&field), "{view}: {fields:?}");
        }
        assert!(row["samples"].as_u64().unwrap() < 100_000, "{view}: {row}");
        let has_pid = ["process", "thread"].contains(&view);
        assert_eq!(fields.contains(&"event:pid"), has_pid, "{view}");
    }
}
