//! The reading commands on live recordings. Their exact output is tested on fixed profiles, beside
//! the views.

use crate::scratch::Scratch;

#[test]
fn filters_keep_what_they_name() {
    let scratch = Scratch::new();
    let printed = scratch
        .ok("build family.c; build split.c; sampler record -- ./family ./split")
        .stdout;
    let forked = printed.split(' ').next().unwrap();
    let all = scratch.shares("");
    for (filter, kept, dropped) in [
        (&*format!("--pid {forked}"), "in_fork", "half"),
        (&*format!("--tid {forked},1"), "in_fork", "in_left"),
        ("--process 'sp*'", "half", "in_fork"),
        ("--thread right --thread absent", "in_right", "in_left"),
        ("--module $PWD/split", "half", "in_fork"),
        ("--time ..200ms", "in_fork", "in_left"),
        ("--focus third", "third", "half"),
        ("--hide half", "third", "half"),
    ] {
        let shares = scratch.shares(filter);
        assert!(
            shares.of(kept) > 0.0 && all.of(dropped) > 0.0,
            "{filter}: {:?}",
            shares.0
        );
        shares.expect_no(dropped);
    }
    let ran = scratch.ok("sampler report --view hotspot --thread lefft --format csv");
    assert!(
        ran.stdout.lines().count() == 1
            && ran
                .stderr
                .contains("--thread lefft matches nothing; there is: left"),
        "{}",
        ran.stderr
    );
}

#[test]
fn recursion_counts_once() {
    let scratch = Scratch::after("build tricky.c; sampler record -- ./tricky recursion");
    scratch
        .shares("")
        .expect(&[("fib", 98.0), ("main", 98.0)], 2.0);
}

#[test]
fn hostile_names_stay_text_everywhere() {
    let scratch = Scratch::after(
        "rustc -O -g -Csymbol-mangling-version=v0 $F/names.rs; mv -- names $'-a;\\e[2J\\xff 7'; sampler record -- ./-a*",
    );
    for command in [
        "report",
        "report --view thread --format json",
        "report --view thread --format csv",
        "export --format folded",
    ] {
        let ran = scratch.ok(&format!("sampler {command}"));
        assert!(
            ran.stdout.contains("[2J"),
            "{command} doesn't show the name: {}",
            ran.stdout
        );
        assert!(
            !(ran.stdout + &ran.stderr).contains(['\x1b', '\u{fffd}']),
            "{command}"
        );
    }
    assert_eq!(
        scratch.report("--view thread")["rows"][0]["thread"],
        "=<b>&\x1b;x 3"
    );
    assert!(
        scratch
            .ok("sampler report --view thread --format csv")
            .stdout
            .contains(r"'=<b>&\x1b;x 3,'-a;")
    );
    let svg = scratch.ok("sampler flamegraph -o -").stdout;
    let document = roxmltree::Document::parse_with_options(
        &svg,
        roxmltree::ParsingOptions {
            allow_dtd: true,
            ..Default::default()
        },
    )
    .unwrap();
    let titles: Vec<_> = document
        .descendants()
        .filter(|node| node.has_tag_name("title"))
        .filter_map(|node| node.text())
        .collect();
    assert!(
        titles
            .iter()
            .any(|title| title.starts_with("names::crunch::<[u8; 4]> (")),
        "{titles:?}"
    );
    assert!(
        titles
            .iter()
            .any(|title| title.starts_with(r"-a;\x1b[2J\xff 7 (")),
        "{titles:?}"
    );
}

#[test]
fn flamegraph_can_record_and_keeps_no_recording() {
    let scratch = Scratch::after(
        "build split.c; mkdir tmp; TMPDIR=tmp sampler flamegraph --reverse -- ./split 200; rmdir tmp; absent sampler.data*",
    );
    assert!(
        std::fs::read_to_string(scratch.path("flamegraph.svg"))
            .unwrap()
            .contains("<title>half (")
    );
}

#[test]
fn a_closed_pipe_is_success_and_a_wrong_call_is_2() {
    let scratch = Scratch::after("cp $F/format-1.data sampler.data");
    for script in ["sampler report --view tree 2>&1", "sampler completions zsh"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert!(
            scratch
                .command(script)
                .stdout(writer)
                .status()
                .unwrap()
                .success(),
            "{script}"
        );
    }
    scratch.fails("sampler report --view hotpot", 2, "hotspot");
    scratch.fails("sampler report --view cpu --by line", 2, "--view hotspot");
    scratch.fails("sampler report --time 5s", 2, "2s..5s");
    scratch.fails("sampler report --event cache-misses", 1, "it has cpu-clock");
    scratch.fails("sampler report > /dev/full", 1, "can't write");
}

#[test]
fn completions_and_man_pages_come_from_the_flags() {
    let scratch =
        Scratch::after("sampler man pages; sampler completions bash > script; bash -n script");
    let completed = scratch.ok(
        ". ./script; COMP_WORDS=(sampler report --slo); COMP_CWORD=2; _sampler sampler --slo report; echo $COMPREPLY",
    );
    assert_eq!(completed.stdout, "--slower-than\n");
    assert!(
        std::fs::read_to_string(scratch.path("pages/sampler-record.1"))
            .unwrap()
            .contains(r"\-\-calls\-table")
    );
}
