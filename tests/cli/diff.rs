//! Comparing runs.

use crate::scratch::Scratch;

fn changed(scratch: &Scratch, arguments: &str) -> Vec<String> {
    let diff = scratch.json(&format!("sampler diff --format json {arguments}"));
    let rows = diff["rows"].as_array().unwrap();
    assert!(!rows.is_empty(), "nothing was compared: {diff}");
    let rows = rows.iter().filter(|row| row["verdict"] != "same");
    rows.map(|row| {
        format!(
            "{} {}",
            row["function"].as_str().unwrap(),
            row["verdict"].as_str().unwrap()
        )
    })
    .collect()
}

#[test]
fn a_change_is_told_from_noise_across_a_rebuild_and_can_fail_a_build() {
    let scratch = Scratch::after(
        "build split.c; mv split split-0123456789abcdef; build split.c -O1; mv split split-fedcba9876543210
         sampler record -e cpu-clock --repeat 3 -o old -- ./split-0* 300; sampler record -e cpu-clock --repeat 3 -o same -- ./split-f* 300
         sampler record -e cpu-clock --repeat 3 -o new -- ./split-f* 300 3",
    );
    assert_eq!(changed(&scratch, "old same --fail-above 10"), [""; 0]);
    assert_eq!(changed(&scratch, "old new"), ["third slower"]);
    assert_eq!(
        changed(&scratch, "--old new --new old same"),
        ["third faster"]
    );
    let diff = scratch.json("sampler diff old new --format json --flamegraph diff.svg");
    let [low, high] = ["low", "high"].map(|end| diff["total"][end].as_f64().unwrap());
    assert!(
        diff["runs"]["new"] == 3 && low < 60.0 && 60.0 < high && high - low < 50.0,
        "{diff}"
    );
    assert!(
        std::fs::read_to_string(scratch.path("diff.svg"))
            .unwrap()
            .contains("%; +")
    );
    for (gate, status) in [
        ("10%", 3),
        ("100%", 0),
        ("100% --function third", 3),
        ("10% --function half", 0),
    ] {
        assert_eq!(
            scratch
                .run(&format!("sampler diff old new --fail-above {gate}"))
                .status,
            status,
            "{gate}"
        );
    }
    scratch.fails(
        "sampler diff old new --fail-above 1 --function thrid",
        1,
        "there is: third",
    );
}

#[test]
fn the_last_two_recordings_are_the_default_and_unlike_events_are_refused() {
    let scratch = Scratch::after(
        "build split.c; for run in 1 2; do sampler record -e cpu-clock -- ./split 200; done",
    );
    assert!(
        scratch
            .ok("sampler diff")
            .stderr
            .contains("sampling error only")
    );
    scratch.fails(
        "sampler record -e page-faults -- ./split 100; sampler diff",
        1,
        "unlike events",
    );
}

#[test]
fn one_long_wait_is_no_single_sample() {
    let scratch =
        Scratch::after("for time in 0.2 0.8; do sampler record --wall -- sleep $time; done");
    assert_eq!(
        scratch
            .run("sampler diff --event wall --fail-above 50")
            .status,
        3
    );
}

#[test]
fn a_library_is_followed_to_its_next_version_and_runs_to_the_event_that_they_share() {
    let scratch = Scratch::after(
        "build plugin.c -shared -fPIC -DNAME=work
         run() { cp plugin libwork.so.$1; echo 'void entry(); int main() { entry(); }' | cc -xc - -xnone ./libwork.so.$1; sampler record -e $2 -- ./a.out; }
         run 1 cpu-clock; run 2 page-faults,cpu-clock",
    );
    assert_eq!(changed(&scratch, ""), [""; 0]);
}

#[test]
fn a_failed_run_is_not_repeated() {
    let ran = Scratch::new()
        .run("sampler record --repeat 4 -- sh -c 'echo run; [ ! -e done ] && touch done'");
    assert_eq!((ran.status, ran.stdout.as_str()), (1, "run\nrun\n"));
}
