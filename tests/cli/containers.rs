//! Namespaces of time, pids and mounts, around the recorder or around the program.

use crate::scratch::{SPLIT, Scratch};

#[test]
#[ignore = "needs root and unshare"]
fn a_time_namespace_shifts_neither_samples_nor_markers() {
    let scratch = Scratch::after("build marked.c");
    for (outer, inner) in [
        ("1000", ""),
        ("-20", ""),
        ("", "1000"),
        ("", "-20"),
        ("1000", "-20"),
    ] {
        let [outer, inner] = [outer, inner].map(|offset| match offset {
            "" => String::new(),
            _ => format!("unshare --time --fork --monotonic {offset}"),
        });
        for engine in ["perf", "timer"] {
            let script =
                format!("{outer} sampler record --engine {engine} -F 997 -- {inner} ./marked");
            scratch.ok(&script);
            scratch
                .column("--view spans", "span", "count")
                .expect(&[("parse", 10.0), ("query", 10.0)], 0.0);
            assert!(
                scratch
                    .shares("--request r7 --time 50ms..1m")
                    .of("slow_path")
                    > 80.0,
                "{script}"
            );
            assert_eq!(scratch.report("")["quality"]["lost"], 0, "{script}");
        }
    }
}

#[test]
#[ignore = "needs root and unshare"]
fn tasks_outside_the_pid_namespace_have_a_row_of_their_own_and_no_false_names() {
    let scratch = Scratch::after(
        "build split.c; build chain.c; mkfifo start done; (read < start; ./chain; echo > done) &
         unshare --pid --fork --mount-proc sampler record --all -- sh -ec 'echo > start; read line < done; ./split 300'; wait $!",
    );
    let processes = scratch.column("--view process", "process", "samples");
    assert!(
        processes.of("[outside this pid namespace]") > 100.0,
        "{:?}",
        processes.0
    );
    processes.expect_no("chain");
    scratch.shares("--process split").expect(&SPLIT, 7.0);
    scratch.shares("").expect_no("core");
    assert!(scratch.ok("sampler report").stderr.contains("--pid=host"));
    scratch.fails(
        "unshare --pid --fork sampler record --all -- true",
        125,
        "another pid namespace",
    );
}

#[test]
#[ignore = "needs root and unshare"]
fn a_containers_debug_file_outlives_its_first_process() {
    let scratch = Scratch::after(
        "build split.c; objcopy --only-keep-debug split split.debug; strip split; objcopy --add-gnu-debuglink=split.debug split
         mkdir inside; sampler record -- unshare --mount sh -ec 'mount -t tmpfs none inside; mv split* inside; inside/split 0; inside/split 300'",
    );
    scratch.shares("--process split").expect(&SPLIT, 7.0);
}
