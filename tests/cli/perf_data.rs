//! Reading what perf recorded.

use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::scratch::{CHAIN, Fields, SPLIT, Scratch};

const PERF: &str = "export HOME=$PWD; record() { perf record -q --no-bpf-event -F 997 \"$@\"; }";

/// perf's cache makes hard links to the system's libraries. Making or removing one changes a
/// library's ctime, after which another test's recording without build ids no longer trusts it.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[test]
#[ignore = "needs perf"]
fn files_pipes_and_zstd_give_whole_stacks_with_inlined_frames() {
    let _alone = alone();
    let scratch = Scratch::after(&format!(
        "{PERF}; build chain.c; record -e cpu-clock --call-graph dwarf -o plain ./chain; record -e cpu-clock --call-graph dwarf -z -o packed ./chain
         record -e cpu-clock --call-graph dwarf -o - ./chain | tee piped | sampler import - -o imported"
    ));
    for input in [
        "plain",
        "packed",
        "piped",
        "imported",
        "- < piped",
        "<(cat plain)",
    ] {
        scratch.stacks(&format!("-i {input}")).expect(&[CHAIN]);
    }
    let theirs = scratch.ok("perf script -i plain -G -F tid | wc -l").stdout;
    assert_eq!(
        scratch.report("-i plain")["samples"].to_string(),
        theirs.trim()
    );

    let short =
        scratch.ok("head -c $(($(wc -c < plain) * 3 / 4)) plain > short; sampler report -i short");
    assert!(
        short.stdout.contains("core") && short.stderr.contains("last whole record"),
        "{}",
        short.stderr
    );
    scratch.fails("sampler import plain -o plain", 1, "won't be replaced");
    scratch.fails("sampler import imported", 1, "not a perf.data file");
    scratch.fails("sampler html -i plain -o plain", 1, "won't be overwritten");
}

#[test]
#[ignore = "needs perf"]
fn a_rebuilt_binary_is_never_used_but_the_build_id_cache_is() {
    let _alone = alone();
    let scratch = Scratch::after(&format!(
        "{PERF}; build split.c; record -e cpu-clock --call-graph dwarf -o perf.data ./split 400; build split.c -O0"
    ));
    let names = |home| {
        scratch
            .ok(&format!(
                "HOME={home} sampler report -i perf.data --view hotspot"
            ))
            .stdout
    };
    let (cached, bare) = (names("$PWD"), names("/nowhere"));
    assert!(
        cached.contains("third") && bare.contains("split+0x") && !bare.contains("third"),
        "{cached}{bare}"
    );
}

#[test]
#[ignore = "needs perf"]
fn a_binary_that_was_overwritten_is_not_used_however_new_the_recording_looks() {
    let _alone = alone();
    let scratch = Scratch::after(&format!(
        "{PERF}; build split.c; record -N -e cpu-clock -o - ./split 200 > piped"
    ));
    let names = || {
        scratch
            .ok("cat piped | sampler report -i - --view hotspot")
            .stdout
    };
    assert!(names().contains("third"));
    scratch.ok("cp split same; cp same split");
    let bare = names();
    assert!(
        bare.contains("split+0x") && !bare.contains("third"),
        "{bare}"
    );
}

#[test]
#[ignore = "needs perf"]
fn a_caller_that_frame_pointers_skip_is_marked_and_groups_give_each_event() {
    let _alone = alone();
    let scratch = Scratch::after(&format!(
        "{PERF}; build split.c -fno-omit-frame-pointer -mno-omit-leaf-frame-pointer; record -e '{{cpu-clock,task-clock}}:S' -g -o perf.data ./split 600
         build chain.c; record -e cpu-clock -g -o bare ./chain"
    ));
    scratch.stacks("-i perf.data").expect(&[";main;"]);
    scratch
        .shares("-i perf.data --event task-clock")
        .expect(&SPLIT, 5.0);
    let bare = scratch.report("-i bare");
    assert!(
        bare.number("samples") > 80.0 && bare["quality"]["stacks"].number("complete") < 10.0,
        "{bare}"
    );
}

#[test]
#[ignore = "needs perf"]
fn a_binary_that_the_user_points_to_is_used_without_a_build_id_unless_it_cannot_be_the_one() {
    let _alone = alone();
    let scratch = Scratch::after(&format!(
        "{PERF}; build split.c; record -z -B -N -e cpu-clock --call-graph dwarf -o perf.data ./split 400
         mkdir right wrong; cp split right; build split.c -static; mv split wrong; sampler import perf.data -o imported"
    ));
    for flags in [
        "-i perf.data --symbols right",
        "-i perf.data --symbols right/split",
        "-i imported --symbols right",
    ] {
        scratch.shares(flags).expect(&SPLIT, 7.0);
        let said = scratch.ok(&format!("sampler report {flags}")).stderr;
        assert!(
            said.contains("is unverified") && !said.contains("another build\n"),
            "{said}"
        );
    }
    scratch
        .stacks("-i perf.data --symbols right")
        .expect(&[";main;"]);
    for flags in ["-i perf.data", "-i perf.data --symbols wrong"] {
        scratch.shares(flags).expect_no("half");
    }
    assert!(
        scratch
            .ok("sampler report -i perf.data --symbols wrong")
            .stderr
            .contains("another build")
    );
}

#[test]
#[ignore = "needs perf and root"]
fn roots_recording_gets_the_jit_map_of_a_users_process() {
    let _alone = alone();
    let scratch = Scratch::shared();
    scratch.ok(&format!(
        "{PERF}; build generated.c; record -e cpu-clock -g -o perf.data setpriv --reuid=65534 ./generated map > pid
         trap 'rm /tmp/perf-$(cat pid).map' EXIT; sampler import perf.data"
    ));
    let shares = scratch.shares("");
    // A map has no times, so its later name may cover both.
    assert!(
        shares.or_zero("first") + shares.of("second") > 80.0,
        "{:?}",
        shares.0
    );
}
