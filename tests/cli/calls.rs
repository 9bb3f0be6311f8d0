//! Counting calls.
#![cfg(target_arch = "x86_64")]

use nix::libc;

use crate::scratch::{Column, Fields, Scratch, line_of};

fn counts(scratch: &Scratch, flags: &str) -> Column {
    scratch.column(&format!("--view calls {flags}"), "function", "calls")
}

/// Each as `CALLER CALLS`, with `tail` after it for a tail call.
fn sites(scratch: &Scratch, callee: &str) -> Vec<String> {
    let report = scratch.report("--view call-site");
    let rows = report["rows"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["callee"] == callee && !row.at("calls").is_null());
    let describe = |row: &serde_json::Value| {
        format!(
            "{} {}{}",
            row["caller"].as_str().unwrap(),
            row["calls"],
            if row.at("tail") == true { " tail" } else { "" }
        )
    };
    let mut sites: Vec<_> = rows.map(describe).collect();
    sites.sort();
    sites
}

#[test]
fn counts_are_exact_through_threads_signals_exceptions_forks_and_execs_in_every_link_mode() {
    for flags in [
        "",
        "-O0",
        "-Os -no-pie",
        "-static",
        "-static-pie",
        "-fcf-protection -fno-plt",
    ] {
        let scratch = Scratch::after(&format!("CC=c++ build busy.cc {flags} 2>/dev/null"));
        let printed = scratch
            .ok("sampler record --calls -- sh -ec './busy; true'")
            .stdout;
        let signals = printed.strip_prefix("ok ").unwrap().trim().parse().unwrap();
        let wanted = [
            ("step", 2e7),
            ("worker", 4.0),
            ("thrower", 100.0),
            ("jumper", 1.0),
            ("in_child", 22.0),
            ("on_signal", signals),
        ];
        counts(&scratch, "").expect(&wanted, 0.0);
        let processes = scratch
            .column("--view process --process busy", "pid", "calls")
            .0;
        let mut own: Vec<_> = processes
            .keys()
            .map(|pid| counts(&scratch, &format!("--pid {pid}")).of("in_child") as u32)
            .collect();
        own.sort_unstable();
        assert_eq!(own, [1, 1, 20], "{flags}");
    }
}

#[test]
fn awkward_code_keeps_working_and_a_loop_is_no_call() {
    let scratch = Scratch::after("build awkward.c");
    assert_eq!(
        scratch.ok("sampler record --calls -- ./awkward").stdout,
        "ok\n"
    );
    let once = "loops_to_entry loops_to_second loops_from_afar loops_over_a_call calls_at_once calls_a_pointer reads_own_data \
                skips_endbr shared_tail borrows_tail wants_flags wants_registers packed fiber_start";
    let wanted = once
        .split(' ')
        .map(|name| (name, 100.0))
        .chain([("bare_return", 300.0), ("seven", 200.0)]);
    counts(&scratch, "").expect(&wanted.collect::<Vec<_>>(), 0.0);
    assert_eq!(
        sites(&scratch, "seven"),
        ["calls_a_pointer 100", "calls_at_once 100"]
    );
    assert_eq!(sites(&scratch, "eight"), ["tail_if_odd 50 tail"]);
    assert_eq!(
        sites(&scratch, "ten"),
        ["both_ways 100", "both_ways 100 tail"]
    );
    assert_eq!(sites(&scratch, "nine"), ["main 100 tail"]);
    let skipped = scratch.ok("sampler report --skipped").stdout;
    assert!(
        skipped
            .lines()
            .any(|line| line.contains("pointed_into") && line.contains("jumps into")),
        "{skipped}"
    );
}

#[test]
fn libraries_that_take_turns_at_one_address_are_told_apart_and_levels_can_be_set() {
    let scratch = Scratch::after(
        "CC=c++ build busy.cc; for plugin in first=3 other=5; do build visitor.c -shared -fPIC -DNAME=${plugin%=*} -DTIMES=${plugin#*=}; mv visitor ${plugin%=*}.so; done
         sampler record --calls -- ./busy ./first.so ./other.so ./first.so",
    );
    counts(&scratch, "").expect(&[("enter", 3.0), ("first", 2.0), ("other", 1.0)], 0.0);
    counts(&scratch, "").expect_no("malloc");
    assert_eq!(sites(&scratch, "in_child")[..1], ["first 6"]);
    assert!(sites(&scratch, "in_child").contains(&"other 5".to_owned()));

    let said = scratch.ok("sampler record -q --calls=libc=exports,first=exports,other.so=minimal,typo=all -- ./busy ./first.so ./other.so").stderr;
    let exported = counts(&scratch, "");
    exported.expect(&[("enter", 1.0)], 0.0);
    exported.expect_no("first");
    exported.expect_no("other");
    assert!(
        sites(&scratch, "malloc").contains(&"main 300".to_owned())
            && sites(&scratch, "in_child").contains(&"other 5".to_owned())
    );
    assert!(said.contains("no module matches typo"), "{said}");
    let copies = scratch
        .column("--view call-site --function main", "callee", "calls")
        .0;
    assert!(
        copies
            .iter()
            .any(
                |(callee, &calls)| (callee.contains("memcpy") || callee.contains("memmove"))
                    && calls == 300.0
            ),
        "{copies:?}"
    );
}

#[test]
fn samples_in_stubs_unwind_and_counts_join_every_view() {
    let scratch = Scratch::after(
        "CC=c++ build busy.cc; sampler record --calls --wall -F 5000 -e cpu-clock:u -- ./busy",
    );
    let stacks = scratch.stacks("");
    assert!(
        stacks.share(|stack| stack.ends_with(";worker;[instrumentation overhead];")) > 10.0
            && stacks.share(|stack| stack.contains("[cut")) < 1.0
    );
    assert!(
        scratch.report("")["calls"]["weight_per_call"]
            .as_f64()
            .unwrap()
            > 0.0
    );
    scratch
        .column("--function step", "function", "calls")
        .expect(&[("worker", 2e7), ("step", 2e7)], 0.0);
    scratch
        .column("--view critical-path", "function", "calls")
        .expect(&[("worker", 4.0)], 0.0);
    scratch
        .column("--view call-site --function thrower", "line", "calls")
        .expect(&[(&line_of("busy.cc", "void relays"), 100.0)], 0.0);
    assert!(
        scratch
            .column("--view module", "module", "calls")
            .of("busy")
            > 2e7
    );
    assert!(
        scratch
            .column("--view calls", "function", "total_wait")
            .of("main")
            > 0.0
    );
    let uncalled = counts(&scratch, "--uncalled").0;
    assert!(
        uncalled.contains_key("never") && !uncalled.contains_key("step"),
        "{uncalled:?}"
    );
    for filter in ["--time ..1h", "--thread busy", "--focus worker"] {
        let rows = scratch.report(&format!("--view calls {filter}"))["rows"].take();
        assert!(
            rows[0]["function"].is_string()
                && rows
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|row| row.at("calls").is_null()),
            "{filter}"
        );
    }
    scratch.ok("build chain.c; sampler record --calls -- ./chain");
    let rows = scratch.report("--function core")["rows"].take();
    assert!(
        rows.as_array()
            .unwrap()
            .iter()
            .any(|row| row["role"] == "self" && row.at("calls").is_null()),
        "{rows}"
    );
}

#[test]
fn counts_survive_a_crash_and_a_full_table_says_so() {
    let scratch = Scratch::after("CC=c++ build busy.cc");
    assert_eq!(
        scratch.run("sampler record --calls -- ./busy crash").status,
        137
    );
    counts(&scratch, "").expect(&[("step", 2e7)], 0.0);
    let ran = scratch.ok("sampler record --calls=libc=all --calls-table 4K -- ./busy");
    assert!(
        ran.stdout.starts_with("ok") && ran.stderr.contains("filled up"),
        "{}",
        ran.stderr
    );
}

#[test]
fn the_program_outlives_a_recorder_that_is_killed_at_any_moment() {
    let scratch = Scratch::after(
        "CC=c++ build busy.cc; build visitor.c -shared -fPIC -DNAME=first -DTIMES=1",
    );
    let script = "for delay in 0 0.002 0.005 0.01 0.02 0.04 0.08 0.16; do
            rm -f started verdict
            sampler record -q --calls -o /dev/null -- sh -c ': > started; for run in 1 2 3 4 5 6 7 8; do ./busy spawned || exit; done; ./busy ./visitor ./visitor > result; mv result verdict' &
            until [ -e started ]; do :; done; sleep $delay; kill -KILL $! || true; wait $! || echo $? >> statuses
            until_true 'test -e verdict'; cut -c1-2 verdict
        done; grep -qx 137 statuses; not grep -vx 137 statuses";
    assert_eq!(scratch.ok(script).stdout, "ok\n".repeat(8));
}

#[test]
fn a_signal_just_before_an_exec_costs_no_counts() {
    let scratch = Scratch::after(
        "build split.c; sampler record --calls -- sh -c 'for run in 1 2 3 4 5; do sh -c \"true & exec ./split 1\"; done'",
    );
    counts(&scratch, "").expect(&[("half", 5.0)], 0.0);
}

#[test]
fn a_handler_finds_a_fault_where_it_would_alone_and_can_throw_mend_or_skip() {
    for (flags, levels) in [
        ("", ""),
        ("", "=libc=all,libgcc_s=all,libstdc++=all"),
        ("-static", ""),
        ("-O0 -no-pie -static-libgcc -static-libstdc++", ""),
    ] {
        let scratch = Scratch::after(&format!(
            "CC=c++ build faulty.cc -fnon-call-exceptions {flags}"
        ));
        let alone = scratch.ok("./faulty").stdout;
        assert!(
            alone.contains("signal 11 at +2") && alone.contains("20 destroyed"),
            "{alone}"
        );
        let counted = scratch.ok(&format!("sampler record --calls{levels} -- ./faulty"));
        assert_eq!(counted.stdout, alone, "{flags} {levels}");
        let wanted = [
            ("loads_first", 4.0),
            ("loads_second", 4.0),
            ("loads_after_push", 1.0),
            ("calls_through", 1.0),
            ("divides", 1.0),
            ("catches_its_own", 1.0),
        ];
        counts(&scratch, "").expect(&wanted, 0.0);
    }
}

#[test]
fn signals_at_any_instruction_of_a_stub_can_unwind_and_change_no_register_or_count() {
    let scratch = Scratch::after("build interrupted.c");
    // The second signal follows one that struck in the midst of counting.
    for first in ["", "25 23"] {
        let ran = scratch.ok(&format!("sampler record --calls -- ./interrupted {first}"));
        let runs: f64 = ran.stdout.trim().parse().unwrap();
        assert!(runs > 50.0, "{runs}");
        let once = [
            "stretch",
            "tiny",
            "calls_at_once",
            "calls_a_pointer",
            "hands_over",
            "asks_the_system",
        ];
        let mut wanted = once.map(|name| (name, runs)).to_vec();
        wanted.push(("displaced", 3.0 * runs));
        counts(&scratch, "").expect(&wanted, 0.0);
    }
}

fn sandboxed() -> Scratch {
    Scratch::after(
        "build sandboxed.c; build split.c; build visitor.c -shared -fPIC -DNAME=first -DTIMES=3; cp visitor other",
    )
}

#[test]
fn a_filter_that_forbids_a_call_of_the_agent_kills_nobody_and_the_loss_is_named() {
    let scratch = sandboxed();
    let ways = ["prctl", "seccomp", "inline"].into_iter().cycle();
    for (how, call) in ways.zip([
        libc::SYS_socket,
        libc::SYS_connect,
        libc::SYS_getsockopt,
        libc::SYS_sendto,
        libc::SYS_recvmsg,
        libc::SYS_madvise,
        libc::SYS_gettid,
        libc::SYS_getpid,
    ]) {
        let said = scratch
            .ok(&format!(
                "sampler record -q --calls -- ./sandboxed {how} {call}"
            ))
            .stderr;
        assert!(
            said.contains("libraries that sandboxed loads")
                && said.contains("a program that sandboxed starts"),
            "{how} {call}: {said}"
        );
        assert_eq!(
            said.contains("some forks"),
            call == libc::SYS_getpid,
            "{said}"
        );
        let counts = counts(&scratch, "");
        counts.expect(&[("confined", 4.0), ("in_child", 1.0)], 0.0);
        counts.expect_no("half");
    }
    for how in ["strict", "threads"] {
        scratch.ok(&format!(
            "sampler record --calls -- ./sandboxed {how} {}",
            libc::SYS_connect
        ));
        counts(&scratch, "").expect(&[("confined", 1.0)], 0.0);
    }
}

#[test]
fn a_filter_that_allows_just_the_calls_of_the_agent_costs_no_counts() {
    let scratch = sandboxed();
    let said = scratch
        .ok("sampler record -q --calls -- ./sandboxed seccomp others")
        .stderr;
    assert!(!said.contains("counted"), "{said}");
    counts(&scratch, "").expect(&[("confined", 4.0), ("first", 1.0), ("half", 1.0)], 0.0);
}

#[test]
fn a_filter_around_the_recorder_leaves_the_command_sampled() {
    let scratch = sandboxed();
    let under = |call| {
        let record = "sampler record -q --calls -- ./split 200";
        scratch
            .ok(&format!("./sandboxed prctl {call} {record}"))
            .stderr
    };
    for call in [libc::SYS_socket, libc::SYS_connect, libc::SYS_bind] {
        let said = under(call);
        assert!(
            said.contains("aren't counted") && said.contains("seccomp"),
            "{said}"
        );
        assert!(scratch.shares("").of("half") > 10.0);
    }
    assert!(!under(libc::SYS_reboot).contains("seccomp"));
    counts(&scratch, "").expect(&[("half", 2.0)], 0.0);
}

#[test]
fn a_function_with_debug_information_needs_no_symbol_and_one_that_ran_inlined_is_not_uncalled() {
    let scratch = Scratch::after(
        r#"printf '#include "burn.h"\nvoid inlined() { BURN(100); }\nvoid never() { sink++; }\nint main() { inlined(); }' | cc -O3 -g -I$F -xc - -Wl,-x
        sampler record --calls -- ./a.out"#,
    );
    assert!(counts(&scratch, "").of("clock_ms") > 1.0);
    let uncalled = counts(&scratch, "--uncalled").0;
    assert!(
        uncalled.contains_key("never") && !uncalled.contains_key("inlined"),
        "{uncalled:?}"
    );
}

#[test]
fn rust_panics_unwind_through_counted_functions() {
    let scratch =
        Scratch::after("rustc -O -g $F/panics.rs; sampler record --calls -- ./panics 2>/dev/null");
    counts(&scratch, "").expect(
        &[
            ("panics::fails", 50.0),
            ("panics::relays", 50.0),
            ("panics::cleans_up", 50.0),
        ],
        0.0,
    );
}

#[test]
fn diff_tells_more_calls_from_slower_calls() {
    let scratch = Scratch::after(
        "build split.c; record() { sampler record --calls -e cpu-clock -o \"$@\"; }
         record old -- ./split 300; record longer -- ./split 900; record slower -- ./split 300 4",
    );
    for (new, cause) in [("longer", "more calls"), ("slower", "slower calls")] {
        let diff = scratch.json(&format!("sampler diff old {new} --format json"));
        let third = diff["rows"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["function"] == "third")
            .unwrap();
        assert!(
            third["cause"] == cause && third["old_calls"] == 3,
            "{third}"
        );
    }
}

#[test]
fn a_pause_leaves_calls_out_and_what_can_t_be_counted_is_refused() {
    let scratch = Scratch::after(
        "build split.c; sampler record --calls --paused -- sh -ec './split 100; sampler control resume; ./split 200'",
    );
    counts(&scratch, "").expect(&[("half", 2.0)], 0.0);
    scratch.fails("sampler record --calls --pid $$", 125, "running already");
    scratch.fails(
        "sampler record --calls=libc=most -- true",
        125,
        "all-functions",
    );
    scratch.fails("sampler record --calls -- ./missing", 127, "missing");
    scratch.fails(
        "sampler record -- true; sampler report --view calls",
        1,
        "no call counts",
    );
}

#[test]
#[ignore = "needs go"]
fn go_is_refused_by_name_and_still_sampled() {
    let scratch = Scratch::after("GOCACHE=$PWD/cache go build -o garbage $F/garbage.go");
    assert!(
        scratch
            .ok("sampler record -q --calls -- ./garbage")
            .stderr
            .contains("Go's runtime")
    );
    assert!(scratch.report("")["samples"].as_u64().unwrap() > 50);
}

#[test]
#[ignore = "needs root, and a folder that allows setuid"]
fn an_ordinary_user_counts_too_and_a_setuid_program_keeps_its_privilege() {
    let scratch = Scratch::shared();
    let ran = scratch.ok("build split.c; cp $(command -v id) id; chmod 4755 id; nobody sampler record --calls -- sh -c './id -u; ./split 100'");
    assert!(
        ran.stdout == "0\n" && ran.stderr.contains("its privileges"),
        "{}",
        ran.stderr
    );
    counts(&scratch, "").expect(&[("half", 1.0)], 0.0);
}
