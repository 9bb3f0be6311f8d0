//! `sampler stat` on programs whose counts are known.

use serde_json::Value;

use crate::scratch::{Fields, Scratch};

const TOUCHES: &str = r#"
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include "burn.h"
int main(void) {
  int child = fork();
  for (int i = 0; i < 5000; i++) *(char *)mmap(0, 4096, 3, MAP_SHARED | MAP_ANONYMOUS, -1, 0) = 1;
  for (int i = 0; i < 100; i++) usleep(200);
  BURN(100);
  return child ? wait(0), 7 : 0;
}"#;

fn with_touches(scratch: Scratch) -> Scratch {
    std::fs::write(scratch.path("touches.c"), TOUCHES).unwrap();
    scratch.ok("cc -O2 -I$F touches.c -o touches; build confined.c");
    scratch
}

#[track_caller]
fn row<'a>(report: &'a Value, event: &str) -> &'a Value {
    let mut rows = report["rows"].as_array().unwrap().iter();
    rows.find(|row| row["event"] == event)
        .unwrap_or_else(|| panic!("no {event} in {report}"))
}

#[track_caller]
fn check_touches(scratch: &Scratch, stat: &str) {
    let report = scratch.json(&format!("exits 7 {stat} --format json -- ./touches 2>&1"));
    let count = |event| row(&report, event).number("count");
    assert!(
        (10_000.0..10_300.0).contains(&count("page-faults")),
        "{report}"
    );
    assert!(
        (200.0..2000.0).contains(&count("context-switches")),
        "{report}"
    );
    assert!(
        (200e6..report.number("elapsed") * 2.0).contains(&count("task-clock")),
        "{report}"
    );
}

#[test]
fn a_command_is_counted_with_its_children_with_or_without_perf_events() {
    let scratch = with_touches(Scratch::new());
    check_touches(&scratch, "sampler stat");
    check_touches(&scratch, "./confined sampler stat");
    let ran = scratch.ok("./confined sampler stat -e cycles,faults -- echo out");
    assert!(
        ran.stdout == "out\n"
            && ran.stderr.contains("not counted here")
            && ran.stderr.contains("refused"),
        "{}",
        ran.stderr
    );
    scratch.fails("./confined sampler stat -e cycles -- true", 125, "seccomp");
    scratch.fails("sampler stat -- no-such-command", 127, "no-such-command");
    scratch.fails("sampler stat --interval 1ms -- true", 125, "10ms");
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_gets_the_switches_that_perf_counts_as_none_and_the_whole_machine() {
    let scratch = with_touches(Scratch::shared());
    check_touches(&scratch, "nobody sampler stat");
    for stat in ["sampler stat", "nobody sampler stat"] {
        let report = scratch.json(&format!(
            "exits 7 {stat} --all --format json -o - -- ./touches"
        ));
        assert!(
            row(&report, "page-faults").number("count") >= 10_000.0,
            "{report}"
        );
    }
}

#[test]
fn repeats_have_intervals_and_intervals_add_up() {
    let scratch = with_touches(Scratch::new());
    let report = scratch.json("exits 7 sampler stat -r 4 --format json -o - -- ./touches");
    let faults = ["low", "count", "high"].map(|field| row(&report, "page-faults").number(field));
    assert!(
        report["runs"] == 4 && faults.is_sorted() && faults[0] > 9_900.0 && faults[2] < 10_400.0,
        "{report}"
    );

    let lines = scratch
        .ok("exits 7 sampler stat -I 30 -e faults --format json -o - -- ./touches")
        .stdout;
    let parts: Vec<Value> = lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    let sum: f64 = parts
        .iter()
        .map(|part| row(part, "page-faults").number("count"))
        .sum();
    assert!(
        parts.len() > 2 && (10_000.0..10_300.0).contains(&sum),
        "{lines}"
    );
    let csv = scratch
        .ok("sampler stat --interval 50ms -e faults --format csv -o - -- sleep 0.3")
        .stdout;
    assert!(
        csv.starts_with("time,event,count,")
            && csv.matches("event").count() == 1
            && csv.lines().count() > 2,
        "{csv}"
    );
}

#[test]
fn a_running_process_is_counted_until_it_ends() {
    let scratch = with_touches(Scratch::new());
    for stat in ["sampler stat", "./confined sampler stat"] {
        let report = scratch.json(&format!(
            "rm -f go out; sh -c 'until [ -e go ]; do sleep 0.05; done; ./touches; sleep 0.5' > /dev/null 2>&1 & target=$!
             trap 'touch go' EXIT
             {stat} -p $target --format json -o out & until_true '[ -e out ]'; touch go; wait $target $!; cat out"
        ));
        assert!(
            (10_000.0..20_000.0).contains(&row(&report, "page-faults").number("count")),
            "{report}"
        );
    }
}

#[test]
fn ipc_comes_from_counters_that_work() {
    let scratch = Scratch::after("build split.c; cc -shared -fPIC $F/fake_pmu.c -o pmu.so -ldl");
    let with = |mode: &str| {
        scratch.json(&format!("FAKE_PMU={mode} LD_PRELOAD=./pmu.so sampler stat -e '{{cycles,instructions}},faults' --format json -o - -- ./split 100"))
    };
    for mode in ["working", "apple"] {
        let report = with(mode);
        assert!(
            (0.95..1.05).contains(&row(&report, "instructions").number("ratio")),
            "{report}"
        );
    }
    for mode in ["silent", "absent"] {
        let report = with(mode);
        assert!(
            row(&report, "instructions").at("count").is_null()
                && row(&report, "page-faults").number("count") > 0.0,
            "{report}"
        );
    }
}

#[test]
#[ignore = "needs perf"]
fn counts_agree_with_perfs() {
    let scratch = with_touches(Scratch::new());
    let events = "-e page-faults,minor-faults";
    let ours = scratch.json(&format!(
        "exits 7 sampler stat {events} --format json -o - -- ./touches"
    ));
    let theirs = scratch
        .run(&format!("perf stat -x, {events} -- ./touches"))
        .stderr;
    assert_eq!(theirs.lines().count(), 2, "{theirs}");
    for fields in theirs.lines().map(|line| Vec::from_iter(line.split(','))) {
        let difference = row(&ours, fields[2].trim_end_matches(":u")).number("count")
            - fields[0].parse::<f64>().unwrap();
        assert!(difference.abs() < 20.0, "{ours}\n{theirs}");
    }
}
