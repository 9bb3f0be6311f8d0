//! What a user of perf types either works, or is answered with what to type.

use inferno::collapse::Collapse;

use crate::scratch::{CHAIN, Fields, SPLIT, Scratch};

#[test]
fn perfs_spellings_record_and_read() {
    let scratch = Scratch::after("build split.c");
    for flags in [
        "-g",
        "--call-graph dwarf,16384 -g",
        "--call-graph=fp",
        "--off-cpu",
        "-g -F max",
    ] {
        let closing = scratch
            .ok(&format!("sampler record {flags} ./split 200"))
            .stderr;
        assert!(!closing.contains("the most that"), "{closing}");
        let top = &scratch.rows("--view hotspot --mine")[..2];
        assert!(
            top.iter().any(|row| row["function"] == "half"),
            "{flags}: {top:?}"
        );
    }
    assert!(scratch.report("").number("samples") > 1000.0);
    scratch.ok("sampler record -q -o other.data ./split 300; rm sampler.data");
    for flags in ["--stdio", "--no-children", "--children", "-s sym,srcline"] {
        let text = scratch
            .ok(&format!("sampler report {flags} other.data"))
            .stdout;
        assert!(
            text.starts_with("Hotspots") && text.contains("half"),
            "{text}"
        );
        assert_eq!(text.contains("Total"), flags != "--no-children");
    }
    let row = &scratch.rows("other.data --sort comm,dso,symbol")[0];
    assert_eq!(
        [&row["thread"], &row["module"], &row["function"]],
        ["split", "split", "half"]
    );
    assert!(
        scratch
            .column("other.data --sort overhead,cpu,comm", "thread", "percent")
            .of("split")
            > 90.0
    );
    assert!(
        scratch
            .ok("sampler annotate --stdio -i other.data")
            .stdout
            .starts_with("half in split")
    );
    assert_eq!(
        scratch.json("sampler list page-f --format json")["rows"][0]["event"],
        "page-faults"
    );
    let help = scratch
        .ok("sampler record --help; sampler report --help")
        .stdout;
    assert!(!help.contains("--call-graph") && !help.contains("--stdio"));
}

#[test]
fn the_rest_of_perf_is_answered_with_what_to_type() {
    let scratch = Scratch::new();
    for (typed, status, instead) in [
        ("sched record", 2, "record --wall"),
        ("record -m 512 true", 125, "--ring-size"),
        ("record --call-graph lbr true", 125, "write dwarf or fp"),
        ("stat -x, true", 125, "--format csv"),
        ("report -g", 2, "--view tree"),
        ("report --dsos=a", 2, "--module"),
        ("report --sort parent", 2, "comm, cpu, dso"),
        ("script -F comm,time", 2, "always comm"),
    ] {
        scratch.fails(&format!("sampler {typed}"), status, instead);
    }
}

#[test]
fn pids_may_come_as_separate_words_but_a_commands_own_are_left_alone() {
    let scratch = Scratch::after(
        "build split.c; ./split 60000 & a=$!; ./split 60000 & b=$!; trap 'kill $a $b' EXIT
         sampler record -q -p $a $b --duration 300ms; sampler report -p $a $b --view process --format csv > both
         sampler record -q -o timed.data -p $a $b sleep 0.3
         sampler record -q -o echo.data -g echo -p 1 2 > echoed",
    );
    assert_eq!(
        scratch.ok("grep -c split both; cat echoed").stdout,
        "2\n-p 1 2\n"
    );
    assert_eq!(
        scratch
            .rows("-i timed.data --view process --process split")
            .len(),
        2
    );
}

#[test]
fn attaching_by_name_and_by_thread() {
    let scratch = Scratch::after(
        "build overheads.c; cp overheads by-a-rather-long-name-$$; ln -s by-a-* named",
    );
    for engine in ["auto", "timer"] {
        scratch.ok(&format!(
            "./by-a-* long & trap 'kill $!' EXIT; until_true '[ $(ls /proc/$!/task | wc -l) = 4 ]'
             sampler record -q --engine {engine} --process $(readlink named) --duration 1s
             ls /proc/$!/task | grep -vx $! | head -n 1 > tid
             sampler record -q --engine {engine} -o one.data --wall -t $(cat tid) --duration 500ms"
        ));
        assert!(scratch.rows("--view thread").len() >= 2);
        assert!(scratch.shares("").of("works") > 80.0);
        let mut threads = scratch.rows("-i one.data --view thread");
        threads.retain(|row| row.number("tid") > 0.0);
        assert_eq!(
            Vec::from_iter(threads.iter().map(|row| format!("{}\n", row["tid"]))),
            [scratch.ok("cat tid").stdout]
        );
        assert!(scratch.report("-i one.data").number("busy_cpus") < 1.1);
    }
    scratch.fails(
        "sampler record --process no-such-name",
        125,
        "no running process",
    );
}

#[test]
fn a_flame_graph_tool_folds_script_into_the_same_stacks() {
    let scratch = Scratch::after(
        "build chain.c; mv chain '# 1 odd'; sampler record -q -e cpu-clock,page-faults -- './# 1 odd'",
    );
    let (text, mut folded) = (scratch.ok("sampler script -F +pid").stdout, Vec::new());
    inferno::collapse::perf::Folder::default()
        .collapse(text.as_bytes(), &mut folded)
        .unwrap();
    let sum = |folded: &str| {
        let lines = folded
            .lines()
            .filter(|line| line.replace(' ', ";").contains(CHAIN));
        lines
            .map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let ours = sum(&scratch.ok("sampler export --format folded").stdout);
    assert!(ours > 100_000_000);
    assert_eq!(sum(str::from_utf8(&folded).unwrap()), ours);
}

#[test]
fn a_group_is_sampled() {
    let scratch = Scratch::after(
        "build split.c; sampler record -q -e '{cpu-clock,task-clock}:u' -- ./split 500",
    );
    for event in ["cpu-clock", "task-clock"] {
        scratch.shares(&format!("-e {event}")).expect(&SPLIT, 5.0);
    }
}

#[test]
#[ignore = "needs root, and a kernel with tracefs"]
fn tracepoints_are_sampled_and_counted_exactly_or_refused_clearly() {
    let scratch = Scratch::shared();
    let with_tracefs = |command: &str| {
        format!(
            "export -f nobody; unshare -m bash -c 'mount -t tracefs none /sys/kernel/tracing 2> /dev/null; {command}'"
        )
    };
    let event = "syscalls:sys_enter_clock_nanosleep";
    scratch.ok(&format!(
        "build waits.c; {}",
        with_tracefs(&format!("sampler record -q -e {event} -- ./waits"))
    ));
    scratch
        .column("--view hotspot", "function", "total_weight")
        .expect(&[("naps", 60.0), ("holds_lock", 1.0)], 0.0);
    let counts = scratch.json(&with_tracefs(
        "sampler stat -e \"syscalls:sys_*_clock_nanosleep\" --format json -- ./waits 2>&1 > /dev/null",
    ));
    let rows = counts["rows"].as_array().unwrap();
    assert!(
        rows.len() == 2
            && rows
                .iter()
                .all(|row| row["count"] == scratch.report("")["weight"]),
        "{counts}"
    );
    for command in ["record", "stat"] {
        let script = with_tracefs(&format!(
            "nobody sampler {command} -e sched:sched_switch -- true"
        ));
        scratch.fails(&script, 125, "sudo");
    }
}
