//! A run of several segments gives the answers of one, and each of them stands alone.

use crate::scratch::{CHAIN, Fields, SPLIT, Scratch};

/// Records with a new segment at every flush, and also saves each as `partN`.
fn in_segments(script: &str) -> (Scratch, Vec<String>) {
    let scratch = Scratch::after(&format!("export SAMPLER_SEGMENT_SIZE=0; {script}"));
    let (dump, bytes) = (
        scratch.ok("sampler dump").stdout,
        std::fs::read(scratch.path("sampler.data")).unwrap(),
    );
    let lines: Vec<_> = dump.lines().collect();
    let openings = lines
        .windows(2)
        .filter(|pair| pair[0].starts_with("segment"));
    let offset = |pair: &[&str]| pair[1].rsplit(' ').next().unwrap().parse().unwrap();
    let bounds: Vec<usize> = openings.map(offset).chain([bytes.len()]).collect();
    let save = |(number, ends): (usize, &[usize])| {
        std::fs::write(
            scratch.path(&format!("part{number}")),
            [&bytes[..12], &bytes[ends[0]..ends[1]]].concat(),
        )
        .unwrap();
        format!("-i part{number}")
    };
    let parts: Vec<_> = bounds.windows(2).enumerate().map(save).collect();
    assert!(parts.len() >= 3, "{dump}");
    (scratch, parts)
}

#[test]
fn the_segments_add_up_and_need_neither_each_other_nor_the_program() {
    let (scratch, parts) = in_segments("build split.c; sampler record -- ./split 2500; rm split");
    scratch.shares("").expect(&SPLIT, 4.0);
    assert_eq!(
        (
            scratch.rows("--view process").len(),
            scratch.rows("--view thread").len()
        ),
        (1, 1)
    );
    assert_eq!(scratch.report("")["quality"]["finished"], true);
    let weight = |flags: &String| scratch.report(flags).number("weight");
    assert_eq!(
        parts.iter().map(weight).sum::<f64>(),
        weight(&String::new())
    );
    assert_eq!(
        scratch.rows(&format!("--view tree {}", parts.join(" "))),
        scratch.rows("--view tree")
    );
    assert!(scratch.shares(&parts[1]).of("half") > 20.0);
}

#[test]
fn a_stretch_of_time_has_the_same_samples_without_the_other_segments() {
    let (scratch, _) = in_segments(
        "build chain.c; sampler record -- sh -c 'for run in 1 2 3 4 5 6 7 8 9; do ./chain; done'",
    );
    scratch.stacks("--process chain").expect(&[CHAIN]);
    let ran = scratch.ok("SAMPLER_LOG=debug sampler export --format folded --time 0.6s..0.8s");
    assert!(ran.stderr.contains("skipping segment"), "{}", ran.stderr);
    let within = |range| scratch.report(&format!("--time {range}")).number("samples");
    assert_eq!(
        within("..0.6s") + within("0.6s..0.8s") + within("0.8s.."),
        scratch.report("").number("samples")
    );
}

#[test]
fn a_wait_across_segments_is_one_wait_and_each_has_its_stack() {
    let (scratch, parts) = in_segments("sampler record --wall -- sleep 3");
    let whole = &scratch.rows("--view waits")[0];
    assert_eq!(
        (whole.at("kind"), whole.number("count")),
        (&"sleep".into(), 1.0)
    );
    assert!(
        (2.9e9..4e9).contains(&whole.number("max"))
            && whole.number("max") == whole.number("weight"),
        "{whole}"
    );
    let alone = &scratch.rows(&format!("--view waits {}", parts[2]))[0];
    assert_eq!(
        (alone.at("kind"), alone.at("function")),
        (whole.at("kind"), whole.at("function"))
    );
}

#[test]
fn a_long_wait_is_stored_once_and_is_there_before_it_ends() {
    let scratch = Scratch::after(
        "mkfifo fifo; sampler record --wall -- cat fifo &
         until_true 'sampler report --view waits --time 1.5s.. --format csv | grep io,'; cp sampler.data early; : > fifo; wait $!",
    );
    for flags in ["", "-i early"] {
        let wait = &scratch.rows(&format!("--view waits {flags}"))[0];
        assert_eq!(
            (wait.number("count"), wait.number("samples")),
            (1.0, 1.0),
            "{wait}"
        );
        assert!(
            wait.number("max") > 1.4e9 && wait.number("max") == wait.number("weight"),
            "{wait}"
        );
    }
}

#[test]
fn spans_and_calls_are_exact_across_segments() {
    let calls = if cfg!(target_arch = "x86_64") {
        "--calls"
    } else {
        ""
    };
    let (scratch, _) = in_segments(&format!(
        "build marked.c; sampler record --wall {calls} --repeat 5 -- ./marked"
    ));
    scratch
        .column("--view spans", "span", "count")
        .expect(&[("parse", 50.0), ("query", 50.0)], 0.0);
    scratch
        .column("--view spans", "span", "unfinished")
        .expect(&[("parse", 0.0), ("query", 0.0)], 0.0);
    if !calls.is_empty() {
        scratch
            .column("--view calls", "function", "calls")
            .expect(&[("fast_path", 50.0), ("slow_path", 5.0)], 0.0);
        assert_eq!(scratch.column("--view process", "pid", "calls").0.len(), 5);
    }
}

#[test]
fn generated_code_that_is_named_at_the_end_is_named_in_every_segment() {
    let (scratch, _) = in_segments(
        "build generated.c; pid=$(sampler record -- ./generated late); rm /tmp/perf-$pid.map",
    );
    assert!(
        scratch.shares("").of("late") > 90.0 && scratch.shares("--time ..0.5s").of("late") > 80.0
    );
}

#[test]
fn evidence_for_recovery_closes_a_segment_when_it_grows() {
    let scratch = Scratch::after(
        "build restless.c; SAMPLER_SEGMENT_SIZE=4000000 sampler record -- ./restless frames 3",
    );
    assert!(
        scratch
            .ok("sampler dump | grep -c ^segment")
            .stdout
            .trim()
            .parse::<u32>()
            .unwrap()
            >= 2
    );
    assert!(scratch.shares("").of("descend") > 80.0);
}
