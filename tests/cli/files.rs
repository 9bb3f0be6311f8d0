//! Recordings on disk: what is never overwritten, and what still reads.

use crate::scratch::{Fields, SPLIT, Scratch};

#[test]
fn a_replaced_recording_is_kept_and_other_files_are_left_alone() {
    let scratch = Scratch::after(
        "sampler record -- true; cp sampler.data first; sampler record -- true; cmp first sampler.data.old",
    );
    scratch.ok(
        "cp sampler.data second; exits 127 sampler record -- ./absent; cmp second sampler.data; cmp first sampler.data.old",
    );
    scratch.ok("echo mine | tee notes > second.old; [ $(stat -c %a sampler.data) = 600 ]");
    scratch.fails("sampler record -o notes -- true", 125, "not a recording");
    scratch.fails("sampler record -o second -- true", 125, "second.old exists");
    scratch.fails("sampler flamegraph -o second", 1, "is a recording");
    scratch.fails(
        "sampler record -o missing/file -- true",
        125,
        "can't write missing/file",
    );
    scratch.ok(
        "[ $(cat notes second.old | grep -c mine) = 2 ]; cmp second sampler.data; absent *.new",
    );
    scratch.ok("ln -s /dev/null device; sampler record -o device -- true; [ -c device ]; [ ! -e device.old ]");
}

#[test]
fn a_file_that_is_being_recorded_can_be_read_but_not_replaced() {
    let scratch = Scratch::new();
    scratch.fails(
        "sampler record -- sh -c 'sampler report && sampler record -- true'",
        125,
        "still being recorded",
    );
    assert_eq!(scratch.report("")["quality"]["finished"], true);
}

#[test]
fn a_full_disk_gives_an_error_and_a_readable_file_and_spares_the_command() {
    let scratch = Scratch::after("build split.c");
    let script =
        "ulimit -f 5; sampler record -F 2000 --buffer-size 4K -- sh -c './split 1500; touch done'";
    scratch.fails(script, 125, "can't write sampler.data");
    assert!(scratch.path("done").exists());
    let report = scratch.report("");
    assert!(
        report["samples"].as_u64().unwrap() > 50 && report["quality"]["finished"] == false,
        "{report}"
    );
}

#[test]
fn names_outlive_the_binary() {
    let scratch = Scratch::after(
        "build split.c; sampler record -- ./split 500; build chain.c; mv chain split",
    );
    scratch.shares("").expect(&SPLIT, 5.0);
}

#[test]
fn a_binary_that_is_deleted_or_rebuilt_while_it_runs_keeps_its_names() {
    for flags in ["", "-Wl,--build-id=none"] {
        let scratch = Scratch::after(&format!(
            "build split.c {flags}; build chain.c {flags}
             sampler record -- sh -ec './split 500 & until [ /proc/$!/exe -ef split ]; do :; done; mv chain split; wait $!'"
        ));
        scratch.shares("--process split").expect(&SPLIT, 5.0);
    }
}

#[test]
fn what_is_not_a_recording_is_explained() {
    let scratch = Scratch::after(
        r"touch empty; echo some other file > text; mkfifo pipe; printf 'SAMPLER\0\143\0\0\0' > future",
    );
    for (file, cause) in [
        ("absent", "sampler record -- COMMAND"),
        ("empty", "is empty"),
        ("text", "not a sampler recording"),
        ("pipe", "is empty"),
        (".", "not a regular file"),
        ("future", "format version 99"),
    ] {
        scratch.fails(&format!("sampler report -i {file}"), 1, cause);
    }
}

#[test]
fn any_prefix_or_corruption_reads_with_a_warning_or_fails_with_a_reason() {
    let scratch = Scratch::after("build split.c; sampler record --buffer-size 2K -- ./split 300");
    let (whole, mut most) = (std::fs::read(scratch.path("sampler.data")).unwrap(), 0);
    for at in (1..whole.len()).step_by(whole.len() / 25) {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x10;
        for bytes in [&whole[..at], &flipped] {
            std::fs::write(scratch.path("broken"), bytes).unwrap();
            let ran = scratch.run("sampler report -i broken --format json");
            let said = if ran.status == 0 {
                ["unfinished", "damaged"]
            } else {
                ["hint: ", "hint: "]
            };
            assert!(
                ran.status <= 1 && said.iter().any(|word| ran.stderr.contains(word)),
                "at {at}: {}",
                ran.stderr
            );
            most = most.max(
                serde_json::from_str::<serde_json::Value>(&ran.stdout)
                    .map_or(0, |it| it["samples"].as_u64().unwrap()),
            );
        }
    }
    assert!(most > 200, "the longest prefix had {most} samples");
}

#[test]
fn the_recording_of_format_1_opens_whole() {
    insta::assert_snapshot!(fixture_of_format(1));
}

#[test]
fn the_recording_of_format_2_opens_whole() {
    insta::assert_snapshot!(fixture_of_format(2));
}

fn fixture_of_format(version: u32) -> String {
    let scratch = Scratch::after(&format!("cp $F/format-{version}.data sampler.data"));
    let ran = scratch.ok("sampler dump --rows; sampler report --view requests");
    assert!(
        ran.stdout.contains(r#" name="slow_path" "#) && !ran.stderr.contains("doesn't know"),
        "{}",
        ran.stderr
    );
    let report = scratch.report("");
    assert_eq!(
        (
            &report["quality"]["finished"],
            &report["quality"]["stacks"]["cut"]
        ),
        (&true.into(), &0.into())
    );
    // It has every kind of data. Later versions may add columns, so these are named.
    let views = [
        ("--by line", "function line weight total_weight"),
        ("--view waits", "kind function count weight"),
        ("--view call-site", "caller callee line calls"),
        (
            "--view requests --request r7",
            "span elapsed on_cpu error fields",
        ),
        ("--sum", "point count elapsed"),
    ];
    let show = |(flags, fields): (&str, &str)| {
        let line = |row: &serde_json::Value| {
            fields
                .split(' ')
                .map(|field| format!("{} ", row.at(field)))
                .collect::<String>()
                + "\n"
        };
        scratch.report(&format!("{flags} -n 8"))["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(line)
            .collect::<String>()
    };
    views.map(show).join("\n")
}
