//! The timer engine, under a seccomp filter that refuses perf events as Docker's does.

use crate::scratch::{CHAIN, SPLIT, Scratch};

/// `timed` is `sampler record` with the default events, where perf events are refused.
const TIMED: &str =
    "[ -e confined ] || build confined.c; timed() { ./confined sampler \"record\" \"$@\"; }";

fn after(script: &str) -> Scratch {
    Scratch::after(&format!("{TIMED}; {script}"))
}

fn number(report: &serde_json::Value, field: &str) -> f64 {
    report[field].as_f64().unwrap()
}

#[test]
fn it_takes_over_without_a_flag_and_says_so_once() {
    let scratch = Scratch::new();
    for flags in ["", "-static"] {
        let said = scratch
            .ok(&format!(
                "{TIMED}; build split.c {flags}; timed -- ./split 2000"
            ))
            .stderr;
        assert!(
            said.matches("timer").count() == 1 && said.contains("seccomp"),
            "{said}"
        );
        let summary = scratch.report("");
        assert!(
            summary["engine"] == "timer" && summary["event"] == "cpu-clock",
            "{summary}"
        );
        assert!(
            (number(&summary, "weight") / 2e9 - 1.0).abs() < 0.05,
            "{summary}"
        );
        assert!(
            (number(&summary, "cpu_time") / 2e9 - 1.0).abs() < 0.03,
            "{summary}"
        );
        scratch.shares("").expect(&SPLIT, 7.0);
        scratch.stacks("").expect(&[";_start;", ";main;"]);
    }
    assert!(scratch.ok("sampler report").stdout.contains("by a timer"));
    let in_kernel =
        format!("{TIMED}; build overheads.c; timed -q -- ./overheads kernel; sampler report");
    assert_eq!(
        scratch
            .ok(&in_kernel)
            .stderr
            .matches("no kernel frames")
            .count(),
        1
    );
    scratch.ok("sampler record -- true");
    assert_eq!(scratch.report("")["engine"], "perf");
}

#[test]
fn stacks_are_unwound_as_ever() {
    let scratch = after("build chain.c; build tricky.c; timed -F 1000 -- ./chain");
    scratch.stacks("").expect(&[CHAIN]);
    for (mode, parts) in [
        ("signal", [";main;mode_signal;", ";handler;leaf;"]),
        ("vdso", [";main;", ";mode_vdso;"]),
    ] {
        scratch.ok(&format!("{TIMED}; timed -F 1000 -- ./tricky {mode}"));
        scratch.stacks("").expect(&parts);
    }
    scratch.ok(&format!(
        "{TIMED}; build split.c -fno-omit-frame-pointer; timed -F 1000 --stacks fp -- ./split 400"
    ));
    assert!(scratch.shares("").of("main") > 90.0);
}

#[test]
fn a_fork_right_after_an_exec_has_the_new_programs_name() {
    let scratch = after(
        r#"printf '#include "burn.h"\nKEEP void forked(void) { BURN(8); } int main(void) { fork() ? wait(0) : (forked(), 0); }' > forker.c
        cc -O2 -I"$F" -include unistd.h -include sys/wait.h forker.c -o forker
        timed -F 1000 -- sh -c 'for run in $(seq 60); do (for step in $(seq 2000); do :; done; exec ./forker); done'"#,
    );
    let time = scratch.column("--view process --focus forked", "process", "weight");
    assert!(time.of("forker") > 3e8);
    time.expect_no("sh");
}

#[test]
fn threads_forks_execs_and_daemons_are_followed() {
    let scratch = after(
        "build family.c; build split.c; build chain.c
         timed -F 1000 -- sh -c '(setsid sh -c \"./chain; touch done\" &); ./family ./split; until [ -e done ]; do sleep 0.1; done'",
    );
    let time = scratch.column("--view hotspot", "function", "total_weight");
    time.expect(
        &[("in_fork", 3e8), ("in_left", 3e8), ("in_right", 3e8)],
        0.6e8,
    );
    scratch
        .column("--view process", "process", "weight")
        .expect(&[("split", 3e8), ("family", 9e8)], 1.2e8);
    scratch
        .column("--view thread", "thread", "weight")
        .expect(&[("left", 3e8), ("right", 3e8)], 0.6e8);
    assert!(scratch.shares("--process chain").of("core") > 80.0);
}

#[test]
fn short_bursts_get_their_share_and_frequent_system_calls_no_more() {
    let scratch = Scratch::new();
    assert_eq!(
        scratch
            .ok(&format!(
                "{TIMED}; build bursts.c; timed -F 1000 -- ./bursts"
            ))
            .stdout,
        "0\n",
        "waits were interrupted"
    );
    let shares = scratch.shares("");
    let short = shares.of("short_burst") / (shares.of("short_burst") + shares.of("long_burst"));
    assert!(
        (0.15..0.35).contains(&short) && shares.of("main") > 95.0,
        "{:?}",
        shares.0
    );
    // Stopping threads from another CPU gives it 80% in a virtual machine, and the kernel's own
    // samples about 6%.
    assert!(shares.of("clock_ms") < 45.0, "{:?}", shares.0);
}

#[test]
fn the_program_notices_nothing() {
    let scratch = after("build touchy.c");
    for mode in ["waits", "transfers", "signals", "tracing"] {
        assert_eq!(
            scratch.run(&format!("./touchy {mode} 100")).stdout,
            "fine\n",
            "{mode}, alone"
        );
        let ran = scratch.run(&format!("{TIMED}; timed -F 2000 -- ./touchy {mode} 1500"));
        assert_eq!(
            (ran.status, &*ran.stdout),
            (0, "fine\n"),
            "{mode}: {}",
            ran.stderr
        );
        assert!(number(&scratch.report(""), "samples") > 20.0, "{mode}");
    }
    assert!(
        scratch
            .ok("sampler report")
            .stderr
            .contains("is tracing it already")
    );
    assert_eq!(
        scratch
            .run(&format!("{TIMED}; timed -F 2000 -- sh -c 'kill -35 $$'"))
            .status,
        128 + 35
    );
}

#[test]
fn the_program_survives_the_recorder() {
    let scratch = after("build split.c");
    for moment in 0..10 {
        scratch.ok(&format!(
            "rm -f pid done; sampler record --engine timer -F 2000 -- sh -c 'echo $$ > pid; ./split 400 && touch done' &
             until_true '[ -s pid ]'; sleep 0.0{moment}; kill -KILL $!; until_true '[ -e done ]'"
        ));
    }
}

#[test]
#[ignore = "needs root, or kernel.yama.ptrace_scope=0"]
fn attaching_finds_changing_threads_and_leaves_them_untraced() {
    let scratch = after(
        "build crowd.c; ./crowd 600 > out & trap \"kill $!\" EXIT; until_true 'grep ready out'
         timed --pid $! --max-samples 300
         until_true \"[ \\$(cat /proc/$!/task/*/status | grep -c '^TracerPid:.0') -ge 600 ]\"
         cat /proc/$!/task/*/status > states || true; grep -q '^State:.[RS]' states; not grep '^State:.[tT]' states",
    );
    scratch.stacks("").expect(&[";crowd;", ";spin;"]);
}

#[test]
fn waits_add_up_to_each_functions_time() {
    let scratch = Scratch::new();
    crate::waits::expect_waits(
        &scratch,
        &format!("{TIMED}; build waits.c; timed --wall -- ./waits"),
    );
    let ran = scratch.ok(&format!(
        "{TIMED}; build switches.c; timed --wall -- ./switches 40000"
    ));
    let lived: f64 = ran
        .stdout
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse()
        .unwrap();
    let echo = &scratch.report("--view thread --thread echo --event wall")["rows"][0];
    assert!(
        (number(echo, "weight") - lived).abs() < 0.05 * lived + 5e7,
        "{echo} against {lived}"
    );
}

#[test]
fn waits_have_names_in_a_process_that_has_only_just_loaded_its_code() {
    let scratch = after("timed --wall -- sh -c 'for run in $(seq 20); do sleep 0.05; done'");
    let waits = scratch.column("--view waits --process sleep", "function", "count");
    let all: f64 = waits.0.values().sum();
    assert!(
        all >= 20.0 && waits.or_zero("[unknown]") == 0.0,
        "{:?}",
        waits.0
    );
}

#[test]
fn a_thread_that_is_named_while_it_sleeps_has_that_name_with_either_engine() {
    let scratch = Scratch::after("build named_asleep.c");
    for engine in ["perf", "timer"] {
        scratch.ok(&format!(
            "sampler record -q --wall --engine {engine} -- ./named_asleep"
        ));
        let rows = scratch.rows("--view thread");
        let mut names = Vec::from_iter(rows.iter().map(|row| row["thread"].as_str().unwrap()));
        names.sort_unstable();
        assert_eq!(names, ["named_asleep", "sleeper"], "{engine}");
    }
}

#[test]
fn markers_are_all_kept_even_of_threads_that_no_tick_meets() {
    let scratch = after("build marked.c; timed --wall -- ./marked");
    scratch
        .column("--view spans", "span", "count")
        .expect(&[("parse", 10.0), ("query", 10.0)], 0.0);
    assert!(
        scratch
            .column("--view spans", "span", "off_cpu")
            .of("query")
            >= 90e6
    );
    assert!(scratch.shares("--request r7").of("slow_path") > 70.0);
    // One request alone may meet no tick.
    scratch
        .shares("--request 'r[0-689]'")
        .expect_no("slow_path");
    scratch.ok(&format!(
        "{TIMED}; CC=c++ build unruly.cc -DPLUGIN -shared -fPIC; mv unruly plugin.so; CC=c++ build unruly.cc; timed -- ./unruly crowd"
    ));
    scratch.column("--view spans", "span", "count").expect(
        &[("thread", 1500.0), ("child", 1.0), ("plugin", 2000.0)],
        0.0,
    );
}

#[test]
fn a_library_never_gets_the_names_of_the_one_that_it_replaced() {
    let scratch = after(
        "build churn.c; for name in a b; do build visitor.c -shared -fPIC -DNAME=from_$name -DTIMES=$([ $name = a ] && echo 3 || echo 1); mv visitor $name.so; done
         timed -F 2000 -- ./churn loads",
    );
    scratch
        .shares("--focus in_library")
        .expect(&[("from_a", 75.0), ("from_b", 25.0)], 10.0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn calls_are_counted_in_programs_that_no_tick_meets() {
    let scratch =
        after("build churn.c; timed --calls -- sh -c 'for i in $(seq 50); do ./churn child; done'");
    scratch
        .column("--view calls", "function", "calls")
        .expect(&[("in_process", 50.0)], 0.0);
}

#[test]
fn pauses_and_repeats_work() {
    let scratch = after("build split.c; timed -F 1000 --repeat 3 -- ./split 200");
    assert_eq!(scratch.column("--view process", "pid", "weight").0.len(), 3);
    scratch.ok(&format!(
        "{TIMED}; timed --delay 200ms --duration 300ms --kill -- ./split 60000"
    ));
    assert!((1e7..3.6e8).contains(&number(&scratch.report(""), "cpu_time")));
}

#[test]
fn what_needs_perf_events_is_still_refused() {
    let scratch = after("true");
    for flags in [
        "-e cycles",
        "-e page-faults",
        "-e cpu-clock:k",
        "--all",
        "--engine perf",
    ] {
        scratch.fails(
            &format!("{TIMED}; timed {flags} -- touch ran"),
            125,
            "--cap-add",
        );
    }
    scratch.fails(
        "sampler record --engine timer -e page-faults -- touch ran",
        125,
        "only samples time",
    );
    scratch.fails(
        "sampler record --engine timer --all -- touch ran",
        125,
        "only samples a command or --pid",
    );
    let listing = scratch.json("./confined sampler events --format json");
    let supported = listing["rows"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["supported"] == true);
    assert_eq!(
        Vec::from_iter(supported.map(|row| &row["event"])),
        ["cpu-clock", "task-clock"]
    );
    assert!(
        scratch
            .ok("./confined sampler doctor")
            .stdout
            .starts_with("ok  your own programs   allowed, with a timer")
    );

    scratch.fails(
        &format!("build confined.c -DALSO=SYS_ptrace; {TIMED}; timed -- touch ran"),
        125,
        "forbids ptrace",
    );
    assert!(
        scratch
            .ok("./confined sampler doctor")
            .stdout
            .starts_with("no  your own programs")
    );
    assert!(!scratch.path("ran").exists());
}

#[test]
fn an_older_profile_of_dockers_still_gives_stacks() {
    after("build confined.c -DALSO=SYS_process_vm_readv; build chain.c; timed -F 1000 -- ./chain")
        .stacks("")
        .expect(&[CHAIN]);
}

#[test]
#[ignore = "needs root, and a folder that allows setuid"]
fn a_setuid_program_keeps_its_privileges() {
    let scratch = Scratch::shared();
    // Many arguments make the start of the exec long, during which a tracer costs it them.
    let ids = scratch.ok("cp \"$(command -v id)\" id; chmod u+s id; export $(seq -f 'V%g=1' 3000)
         nobody sampler record --engine timer -F 2000 -- sh -c 'for i in $(seq 300); do ./id -u; done'");
    assert_eq!(ids.stdout, "0\n".repeat(300));
}

#[test]
#[ignore = "needs Go"]
fn go_has_whole_stacks() {
    let stacks = after("go build -o garbage $F/garbage.go; timed -F 1000 -- ./garbage").stacks("");
    assert!(
        stacks.share(|stack| stack.contains(";runtime.goexit;main.main.func1;main.churn;")) > 30.0
    );
    assert!(stacks.share(|stack| stack.contains("[cut")) < 3.0);
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_sandbox_that_kills_on_restart_syscall_is_not_made_to_call_it() {
    let scratch = after(&format!(
        "build naps.c; build sandboxed.c
         SAMPLER_LOG=trace timed -F 2000 -- ./sandboxed prctl {} ./naps 2> log",
        nix::libc::SYS_restart_syscall
    ));
    scratch.ok("grep 'stopped Re' log");
}
