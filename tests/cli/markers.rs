//! Spans, requests and points.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::scratch::{Fields, Scratch};

/// Some fields of each row.
fn rows(scratch: &Scratch, flags: &str, fields: &[&str]) -> Value {
    scratch
        .rows(flags)
        .iter()
        .map(|row| {
            fields
                .iter()
                .map(|field| row.at(field).clone())
                .collect::<Value>()
        })
        .collect()
}

fn check_marked(scratch: &Scratch) {
    let counts = scratch.column("--view spans", "span", "count").0;
    assert_eq!(
        Vec::from_iter(counts),
        [("parse".to_owned(), 10.0), ("query".to_owned(), 10.0)]
    );
    let tree = rows(
        scratch,
        "--view requests --request r7",
        &["span", "depth", "failed", "fields"],
    );
    assert_eq!(
        tree,
        json!([["r7", 0, true, {}], ["parse", 1, false, {}], ["query", 1, true, { "table": "users" }]])
    );
    let slow = |flags| {
        scratch
            .column(
                &format!("--view hotspot {flags}"),
                "function",
                "total_samples",
            )
            .of("slow_path")
    };
    assert!(slow("") > 80.0);
    for flags in [
        "--request r7",
        "--span parse",
        "--slower-than 110ms",
        "--span parse --slower-than 110ms",
        "--request 'r*' --span 'p*'",
    ] {
        assert_eq!(slow(flags), slow(""), "{flags}");
    }
    scratch.shares("--request 'r[0-6]'").expect_no("slow_path");
    // These are too short, or too much asleep, to be sure of a sample. Their spans show that the
    // filter matches.
    for flags in ["--request r2", "--span query", "--request r7 --span query"] {
        assert!(
            scratch
                .column(&format!("--view spans {flags}"), "span", "count")
                .of("query")
                > 0.0,
            "{flags}"
        );
        let report = scratch.report(&format!("--view hotspot {flags}"));
        assert!(
            report["rows"]
                .as_array()
                .unwrap()
                .iter()
                .all(|row| row.at("function") != "slow_path"),
            "{flags}: {report}"
        );
    }
}

#[test]
fn spans_and_requests_are_timed_and_filter_the_samples() {
    let scratch = Scratch::after("build marked.c; sampler record --wall -- ./marked");
    check_marked(&scratch);
    assert_eq!(
        rows(
            &scratch,
            "--view requests -n 1",
            &["request", "failed", "error"]
        ),
        json!([["r7", true, "timeout"]])
    );
    let [total, on_cpu, off_cpu, p50, max] = ["total", "on_cpu", "off_cpu", "p50", "max"]
        .map(|field| scratch.column("--view spans", "span", field));
    assert!(p50.of("parse") >= 5e6 && p50.of("query") >= 10e6 && max.of("parse") >= 125e6);
    assert!(
        (on_cpu.of("parse") / 170e6 - 1.0).abs() < 0.2 && off_cpu.of("query") >= 99e6,
        "{:?} {:?}",
        on_cpu.0,
        off_cpu.0
    );
    assert_eq!(
        scratch
            .column("--view spans --module libc.so.6", "span", "off_cpu")
            .0,
        off_cpu.0
    );
    let wall = scratch.report("--event wall --span query")["weight"]
        .as_f64()
        .unwrap();
    assert!(
        (wall / total.of("query") - 1.0).abs() < 0.01,
        "{wall} of {:?}",
        total.0
    );

    let report = scratch.report("--view spans --span parse");
    assert_eq!(
        report["histogram"]
            .as_array()
            .unwrap()
            .iter()
            .map(|bin| bin["count"].as_u64().unwrap())
            .sum::<u64>(),
        10
    );
    assert!(
        report["markers"]["cost"].as_u64().unwrap() > 0 && report["rows"][0]["too_short"] == false
    );
    assert!(
        scratch
            .ok("sampler report --request r77")
            .stderr
            .contains("there is: r7")
    );
    assert!(
        scratch
            .ok("sampler flamegraph --slower-than 1h")
            .stderr
            .contains("the slowest request took")
    );
}

#[test]
fn points_keep_waiting_apart_and_can_be_summed() {
    let scratch = Scratch::after("build marked.c; sampler record -- ./marked");
    let summed = rows(&scratch, "--sum", &["point", "kind", "section", "count"]);
    let wanted = json!([
        ["open window", "work", "open window", 3],
        ["rows loaded", "work", "open window", 3],
        ["user reads", "wait", "user reads", 3],
        ["done", "work", "done", 1]
    ]);
    assert_eq!(summed, wanted);
    let times = rows(&scratch, "--view points", &["elapsed", "section_elapsed"]);
    let time = |row: usize, field: usize| times[row][field].as_u64().unwrap();
    assert!(
        time(1, 1) == time(0, 0) + time(1, 0)
            && time(2, 1) == time(2, 0)
            && time(2, 0) >= 20_000_000
            && times[9].get(0) == Some(&Value::Null),
        "{times}"
    );
}

#[test]
fn attaching_switches_markers_on() {
    check_marked(&Scratch::after(
        "build marked.c; ./marked later & program=$!; until_true 'test -e ready'; sampler record --pid $! &
         until_true 'sampler control status | grep ^recording'; touch go; wait $program $!",
    ));
}

#[test]
#[ignore = "needs root"]
fn markers_work_for_an_ordinary_user_and_in_a_pid_namespace() {
    let scratch = Scratch::shared();
    for recorder in [
        "nobody sampler record --",
        "sampler record -- unshare --pid --fork",
    ] {
        scratch.ok(&format!("build marked.c; {recorder} ./marked"));
        check_marked(&scratch);
    }
}

#[test]
fn threads_forks_recursion_and_libraries_share_one_memory() {
    let scratch = Scratch::after(
        "CC=c++ build unruly.cc -DPLUGIN -shared -fPIC; mv unruly plugin.so; CC=c++ build unruly.cc; ./unruly crowd; sampler record -- ./unruly crowd",
    );
    scratch.column("--view spans", "span", "count").expect(
        &[
            ("thread", 1500.0),
            ("child", 1.0),
            ("recurse", 5.0),
            ("plugin", 2000.0),
        ],
        0.0,
    );
    assert_eq!(
        scratch
            .column("--view spans", "span", "unfinished")
            .of("thread"),
        0.0
    );
    let inside = rows(
        &scratch,
        "--view spans --request whole --span recurse",
        &["total", "self", "max"],
    );
    assert!(
        inside[0][0].as_u64() > Some(0)
            && inside[0][0] == inside[0][1]
            && inside[0][0] == inside[0][2],
        "{inside}"
    );
    assert_eq!(
        rows(
            &scratch,
            "--view spans --request whole --span plugin",
            &["count", "too_short"]
        ),
        json!([[2000, true]])
    );
}

#[test]
fn a_full_ring_drops_and_counts_and_the_nesting_survives() {
    let scratch = Scratch::after("CC=c++ build unruly.cc; sampler record -- ./unruly flood");
    let markers = scratch.report("")["markers"].take();

    let [count, dropped] = ["count", "dropped"].map(|field| markers[field].as_u64().unwrap());
    assert!(dropped > 300_000 && count + dropped == 400_004, "{markers}");
    let tree = rows(
        &scratch,
        "--view requests --request whole",
        &["span", "depth", "finished"],
    );
    assert_eq!(
        [&tree[0], tree.as_array().unwrap().last().unwrap()],
        [&json!(["whole", 0, true]), &json!(["recurse", 1, true])]
    );
}

#[test]
fn a_crash_unbalanced_markers_and_garbage_do_no_harm() {
    let scratch = Scratch::after("CC=c++ build unruly.cc");
    assert_eq!(
        scratch.run("sampler record -- ./unruly unbalanced").status,
        137
    );
    let tree = rows(
        &scratch,
        "--view requests --request whole",
        &["span", "finished"],
    );
    assert_eq!(
        tree,
        json!([
            ["whole", false],
            ["", true],
            ["x".repeat(255), false],
            ["\x1b[2J", false]
        ])
    );
    let shown = scratch.ok("sampler report --view spans").stdout;
    assert!(
        shown.contains(r"\x1b[2J") && !shown.contains('\x1b'),
        "{shown}"
    );
    scratch.ok("sampler record -- ./unruly garbage; for view in spans points requests; do sampler report --view $view; done; sampler html");
    assert_eq!(scratch.report("")["quality"]["finished"], true);
}

#[test]
fn the_header_is_strict_c99_and_one_macro_compiles_it_away() {
    let scratch = Scratch::after(
        r#"printf '#include <stdio.h>\n#include <sampler.h>\nvoid other(void);\nint main(void) { sampler_begin("a"); other(); return 0; }\n' > a.c
        printf '#include <sampler.h>\nvoid other(void) { sampler_end(); }\n' > b.c
        strict() { cc -std=c99 -Wall -Wextra -pedantic -Werror -I"$F/../../include" a.c b.c "$@"; }
        c++ -fsyntax-only -Wall -Wextra -Wold-style-cast -Wzero-as-null-pointer-constant -Werror -I"$F/../../include" -xc++ b.c
        strict -o marked; strict -DSAMPLER_DISABLE -o bare; grep -q sampler-markers marked; not grep -q sampler-markers bare
        (ulimit -f 1000; ./marked); sampler record -- sh -ec 'ulimit -n 50; ulimit -v 20000; exec ./marked'"#,
    );
    assert_eq!(
        rows(&scratch, "--view spans", &["span", "count", "unfinished"]),
        json!([["a", 1, 0]])
    );
}

#[test]
fn an_allocator_can_mark() {
    let scratch = Scratch::after(
        r#"printf '#include <sampler.h>\nvoid *__libc_malloc(size_t);\nint main() { return !strdup(""); }
            void *malloc(size_t size) { sampler_point("malloc"); return __libc_malloc(size); }' | cc -fno-builtin -I$F/../../include -xc -
        ./a.out; sampler record -- ./a.out"#,
    );
    assert_eq!(
        rows(&scratch, "--view points", &["point"]),
        json!([["malloc"]])
    );
}

#[test]
fn markers_that_come_before_the_recorder_can_answer_are_said_to_be_missing() {
    let scratch = Scratch::after(
        r#"build marked.c; sampler record -- sh -c 'kill -STOP $PPID; ./marked; kill -CONT $PPID' 2> said"#,
    );
    scratch.ok("grep 'markers are missing' said");
}

#[test]
fn the_crate_writes_the_same_layout() {
    let scratch = Scratch::after(
        "rustc -O --edition 2021 --crate-type lib --crate-name sampler_markers $F/../../markers/src/lib.rs
         rustc -O --edition 2021 --extern sampler_markers=libsampler_markers.rlib $F/marked.rs; ./marked; sampler record -- ./marked",
    );
    let tree = rows(
        &scratch,
        "--view requests --request b",
        &["span", "error", "fields"],
    );
    assert_eq!(
        tree,
        json!([["b", "no luck", { "user": "ann" }], ["step", "no luck", {}]])
    );
    scratch
        .column("--view spans", "span", "count")
        .expect(&[("aside", 2.0)], 0.0);
    assert_eq!(
        rows(&scratch, "--view points", &["kind"]),
        json!([["work"], ["wait"], ["work"]])
    );
}

/// The response's header `X-Profile-Id`.
fn get(address: &str, path: &str) -> String {
    let (mut stream, mut response) = (
        std::net::TcpStream::connect(address).unwrap(),
        String::new(),
    );
    write!(
        stream,
        "GET {path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n"
    )
    .unwrap();
    stream.read_to_string(&mut response).unwrap();
    response
        .lines()
        .find_map(|line| line.strip_prefix("x-profile-id: "))
        .unwrap()
        .to_owned()
}

#[test]
#[ignore = "needs the example of markers/ built, and named in SAMPLER_SERVICE"]
fn a_slow_response_leads_to_its_tree_and_hot_function_while_the_service_runs() {
    let scratch = Scratch::new();
    let mut recorder = scratch
        .command("sampler record --kill --duration 2m -- \"$SAMPLER_SERVICE\" > address")
        .spawn()
        .unwrap();
    let address = scratch
        .ok("until_true 'grep : address'; cat address")
        .stdout
        .trim()
        .to_owned();
    let slow = std::thread::scope(|scope| {
        (0..4).for_each(|_| {
            drop(scope.spawn(|| (0..25).for_each(|_| drop(get(&address, "/primes/100")))))
        });
        get(&address, "/primes/1500000")
    });
    let refused = get(&address, "/primes/99999999");
    scratch.ok(&format!(
        "until_true 'sampler report --view requests --request {refused} | grep quota'"
    ));

    assert_eq!(scratch.report("")["quality"]["finished"], false);
    assert_eq!(
        rows(&scratch, "--view requests", &["request"])[0],
        json!([slow])
    );
    let tree = rows(
        &scratch,
        &format!("--view requests --request {slow}"),
        &["span", "depth", "fields"],
    );
    let limit = json!({ "limit": "1500000" });
    assert_eq!(
        tree,
        json!([["request", 0, { "path": "/primes/1500000" }], ["check_quota", 1, limit], ["count", 1, limit]])
    );
    scratch
        .shares(&format!("--request {slow}"))
        .expect(&[("service::count_primes", 100.0)], 5.0);
    assert_eq!(
        rows(
            &scratch,
            &format!("--view requests --request {refused}"),
            &["error"]
        ),
        json!([["over quota"], ["over quota"]])
    );
    scratch
        .column("--view spans", "span", "count")
        .expect(&[("check_quota", 102.0), ("count", 101.0)], 0.0);
    scratch.ok("sampler control stop");
    assert!(recorder.wait().unwrap().success());
}
