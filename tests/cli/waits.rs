//! Where threads wait.

use crate::scratch::Scratch;

/// The program times its own functions. Each must get that much wall time, and its waits the right
/// kind and object.
pub fn expect_waits(scratch: &Scratch, script: &str) {
    let truth = scratch.json(script);
    let wall = scratch.column("--view hotspot --event wall", "function", "total_weight");
    assert!(truth["naps"].is_number(), "{truth}");
    for (function, milliseconds) in truth.as_object().unwrap() {
        // On a busy machine, the recorder can miss a few of the naps.
        let (wanted, got) = (milliseconds.as_f64().unwrap(), wall.of(function) / 1e6);
        assert!(
            (got - wanted).abs() < 0.25 * wanted,
            "{script}: {function} has {got} ms of {wanted}"
        );
    }
    let waits = scratch.report("--view waits");
    let row = |function: &str, kind: &str| {
        waits["rows"]
            .as_array()
            .unwrap()
            .iter()
            .find(|row| row["function"] == function && row["kind"] == kind)
            .unwrap_or_else(|| panic!("{waits}"))
    };
    assert_eq!(
        (
            &row("wants_lock", "lock")["object"],
            &row("wants_lock", "lock")["count"]
        ),
        (&"table_lock".into(), &1.into())
    );
    assert!(
        row("reads_pipe", "io")["object"]
            .as_str()
            .unwrap()
            .starts_with("pipe:[")
    );
    // The timer engine can interrupt a nap that has just begun, which makes two waits of it.
    let naps = row("naps", "sleep");
    assert!(
        (45..=66).contains(&naps["count"].as_u64().unwrap()),
        "{naps}"
    );
}

#[test]
fn waits_have_stacks_kinds_and_objects_with_or_without_frame_pointers() {
    for flags in ["", "-fno-omit-frame-pointer", "-O0"] {
        let scratch = Scratch::new();
        expect_waits(
            &scratch,
            &format!("build waits.c {flags}; sampler record --wall -- ./waits"),
        );
        assert!(
            scratch
                .column("--view hotspot", "function", "total_wait")
                .of("wants_lock")
                > 3e8
        );
        assert!(
            scratch
                .ok("sampler flamegraph --event wall -o -")
                .stdout
                .contains("[wait: lock table_lock]")
        );
    }
}

#[test]
#[ignore = "needs root"]
fn an_ordinary_user_gets_the_same() {
    expect_waits(
        &Scratch::shared(),
        "build waits.c; nobody sampler record --wall -- ./waits",
    );
}

#[test]
#[ignore = "needs root, or kernel.yama.ptrace_scope=0"]
fn a_wait_that_began_before_attaching_is_found_and_not_interrupted() {
    let scratch = Scratch::after(
        "sleep 3 & until_true \"[ /proc/$!/exe -ef \\$(command -v sleep) ] && grep '^State:.S' /proc/$!/status\"
         sampler record --wall --pid $! --duration 1s; wait $!",
    );
    let waits = scratch.column("--view waits", "kind", "weight");
    assert!(
        (0.99e9..1.2e9).contains(&waits.of("sleep")),
        "{:?}",
        waits.0
    );
    scratch
        .column("--view waits --time 200ms..700ms", "kind", "weight")
        .expect(&[("sleep", 5e8)], 1.0);
}

#[test]
#[ignore = "needs root"]
fn a_stack_that_may_not_be_read_keeps_its_duration() {
    let scratch = Scratch::shared();
    let said = scratch.ok(
        r#"printf '#include <sys/prctl.h>\n#include <unistd.h>\nint main() { prctl(PR_SET_DUMPABLE, 0); usleep(300000); }' | cc -xc - -o private
           nobody sampler record --wall -- ./private"#,
    );
    assert!(said.stderr.contains("forbade reading"), "{}", said.stderr);
    scratch
        .column("--view waits", "function", "weight")
        .expect(&[("[not allowed to read the stack]", 3.2e8)], 0.3e8);
}

#[test]
fn many_switches_add_up_in_a_small_file_and_idle_threads_are_set_apart() {
    let scratch = Scratch::new();
    let lived: f64 = scratch
        .ok("build switches.c; sampler record --wall -- ./switches 40000")
        .stdout
        .split_whitespace()
        .nth(1)
        .unwrap()
        .parse()
        .unwrap();
    let echo = scratch.report("--view thread --thread echo --event wall")["rows"][0].clone();
    let parts: f64 = ["running", "blocked", "preempted"]
        .iter()
        .map(|part| echo[part].as_f64().unwrap())
        .sum();
    // The thread can't time its own wait to start.
    assert!(
        parts >= lived && parts < 1.01 * lived + 3e7 && echo["weight"].as_f64() == Some(parts),
        "{echo} against {lived}"
    );
    let count: f64 = scratch
        .column("--view waits", "kind", "count")
        .0
        .values()
        .sum();
    assert!(
        count > 30_000.0
            && std::fs::metadata(scratch.path("sampler.data"))
                .unwrap()
                .len()
                < 80_000 + lived as u64 / 20_000,
        "{count} waits"
    );
    assert!(
        scratch
            .ok("sampler report --view waits")
            .stderr
            .contains("3 threads that sat idle")
    );
    let idle = |flags| scratch.column(&format!("--view waits {flags}"), "function", "weight");
    assert!(idle("").or_zero("idles") < 0.1 * lived);
    assert!(idle("--idle").of("idles") > 2.7 * lived);
}

#[test]
fn time_that_samples_can_t_see_is_not_given_to_the_next_function() {
    let scratch = Scratch::after("build blind.c; sampler record --wall -e cpu-clock:u -- ./blind");
    let [wall, waits] = ["wall", "wait"]
        .map(|field| scratch.column("--view hotspot --event wall", "function", field));
    let running = |function| wall.of(function) - waits.of(function);
    assert!(
        (1.5e8..2.7e8).contains(&running("computes")) && running("[ran without samples]") > 3.3e8,
        "{:?}",
        wall.0
    );
    assert!(
        scratch
            .ok("sampler report --event wall")
            .stderr
            .contains("wasn't sampled")
    );
    let window = scratch.report("--event wall --time 100ms..500ms")["weight"]
        .as_f64()
        .unwrap();
    assert!((3.6e8..4.4e8).contains(&window), "{window}");
}

#[test]
fn a_joined_thread_is_not_idle_and_each_kind_of_wait_has_its_object() {
    let scratch = Scratch::after(
        r#"printf '#include <pthread.h>\n#include <fcntl.h>\n#include <sys/select.h>
            void *opens(void *fifo) { fd_set set = {0}; int file = open(fifo, O_RDONLY); FD_SET(file, &set); select(file + 1, &set, 0, 0, 0); return 0; }
            int main() { pthread_t thread; pthread_create(&thread, 0, opens, "fifo"); return pthread_join(thread, 0); }' | cc -xc - -static -o joins
        mkfifo fifo; sampler record --wall -- ./joins & until_true 'sampler control status'; sleep 0.6; sleep 0.2 > fifo; wait $!"#,
    );
    let waits = scratch.report("--view waits")["rows"].take();
    let objects = waits
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["function"] == "opens" && row["kind"] == "io");
    let objects: Vec<_> = objects.map(|row| row["object"].as_str().unwrap()).collect();
    assert!(
        objects.len() == 2 && objects.iter().all(|object| object.ends_with("fifo")),
        "{waits}"
    );
}

#[test]
fn the_summary_has_cpu_time_and_the_waits_view_needs_wall() {
    let scratch = Scratch::after("build split.c; sampler record -- sh -c './split 300; sleep 0.3'");
    let summary = scratch.report("");
    assert!(
        (2.9e8..4e8).contains(&summary["cpu_time"].as_f64().unwrap())
            && summary["busy_cpus"].as_f64().unwrap() < 0.6,
        "{summary}"
    );
    scratch.fails("sampler report --view waits", 1, "record --wall");
}
