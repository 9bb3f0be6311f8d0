//! When sampling starts and stops.

use crate::scratch::Scratch;

const BUILD: &str = "build split.c; build chain.c";

#[test]
fn a_delay_and_a_duration_bound_the_samples_and_the_command_runs_on() {
    let scratch = Scratch::after(BUILD);
    let ran = scratch.run("sampler record -e cpu-clock --delay 300ms --duration 400ms -- sh -c './split 1200; exit 3'");
    assert_eq!(ran.status, 3, "{}", ran.stderr);
    let samples = |flags| scratch.report(flags)["samples"].as_u64().unwrap();
    assert!(
        samples("--time ..299ms") == 0 && (40..=520).contains(&samples("")),
        "{} samples",
        samples("")
    );
}

#[test]
fn a_sample_limit_is_exact_and_kill_ends_the_whole_command() {
    let scratch = Scratch::after(BUILD);
    // A survivor that held our pipes would be waited for, and be gone by the time of the check.
    scratch
        .ok("sampler record --max-samples 150 --kill -- sh -c './split 60000 > /dev/null 2>&1 & echo $! > pid; wait'");
    assert_eq!(scratch.report("")["samples"], 150);
    scratch.ok(
        "pid=$(grep . pid); cat /proc/$pid/status > state || true; not grep '^State:.[RS]' state",
    );
}

#[test]
fn a_size_limit_holds() {
    let scratch = Scratch::after(BUILD);
    scratch.ok("sampler record -F 4000 --max-size 16K --kill -- ./split 60000");
    let size = std::fs::metadata(scratch.path("sampler.data"))
        .unwrap()
        .len();
    assert!((8 << 10..=16 << 10).contains(&size), "{size} bytes");
}

#[test]
fn only_what_runs_while_resumed_is_sampled_and_it_has_its_names() {
    let scratch = Scratch::after(BUILD);
    let printed = scratch.ok("sampler record --paused -- sh -ec './split 100; sampler control status
             sampler control resume; ./chain; sampler control pause
             ./split 100; sampler control stop; sampler report --format json > at-stop; ./split 100'");
    let states: Vec<_> = printed
        .stdout
        .lines()
        .map(|line| line.split(':').next().unwrap())
        .collect();
    assert_eq!(states, ["paused", "recording", "paused", "stopped"]);
    assert_eq!(scratch.json("cat at-stop")["quality"]["finished"], true);
    scratch.shares("").expect_no("half");
    scratch
        .stacks("--process chain")
        .expect(&[";main;outer;middle;"]);
    scratch.fails("sampler control status", 1, "no recorder is writing");
}

#[test]
#[ignore = "needs root"]
fn under_sudo_the_user_owns_the_file_and_steers_and_nobody_else_does() {
    let scratch = Scratch::shared();
    let printed = scratch.ok(
        "SUDO_UID=65534 SUDO_GID=65534 sampler record --user nobody --kill -- sh -c 'id -u > uid; sleep 60' &
         until_true '[ -s uid ]'; chmod 644 sampler.data
         not setpriv --reuid=12345 sampler control stop
         nobody sampler control stop; wait $!; nobody sampler report > /dev/null; cat uid; stat -c %u sampler.data",
    );
    assert!(
        printed.stderr.contains("only the owner") && printed.stdout.ends_with("65534\n65534\n"),
        "{}{}",
        printed.stdout,
        printed.stderr
    );
    scratch.fails("sampler record --user no-such-user -- true", 125, "no user");
}
