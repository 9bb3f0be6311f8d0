//! Recording a command: what is measured, and that the command can't tell.

use crate::scratch::{SPLIT, Scratch, line_of};

#[test]
fn a_known_split_is_measured_by_function_and_line() {
    let scratch = Scratch::new();
    let summary = scratch
        .ok("build split.c; sampler record -- ./split 800")
        .stderr;
    assert!(
        summary.contains("half")
            && summary.contains("stacks complete")
            && summary.contains("Next: sampler report"),
        "{summary}"
    );
    scratch.shares("").expect(&SPLIT, 4.0);
    let lines = SPLIT.map(|(name, share)| (line_of("split.c", &format!("void {name}")), share));
    let by_line = scratch.column("--by line --module split", "line", "percent");
    by_line.expect(
        &lines
            .each_ref()
            .map(|(line, share)| (line.as_str(), *share)),
        4.0,
    );
}

#[test]
fn a_different_split_is_not_mistaken_for_it() {
    let shares = Scratch::after("build split.c; sampler record -- ./split 400 3").shares("");
    shares.expect(&[("half", 31.3), ("third", 56.2), ("fifth", 12.5)], 4.0);
    assert!(!shares.is_near(&SPLIT, 4.0));
}

#[test]
fn threads_forks_and_execs_get_their_own_rows() {
    let scratch = Scratch::new();
    let printed = scratch
        .ok("build family.c; build split.c; sampler record -- ./family ./split")
        .stdout;
    let forked = printed.split(' ').next().unwrap();
    scratch
        .column("--view process", "pid", "percent")
        .expect(&[(forked, 25.0)], 5.0);
    scratch
        .column("--view process", "process", "percent")
        .expect(&[("family", 75.0), ("split", 25.0)], 5.0);
    scratch
        .column("--view thread", "thread", "percent")
        .expect(&[("left", 25.0), ("right", 25.0)], 5.0);
    scratch
        .shares("")
        .expect(&[("in_fork", 25.0), ("in_left", 25.0), ("half", 12.5)], 5.0);
}

#[test]
fn an_exec_starts_a_new_process_even_at_the_same_addresses() {
    let scratch = Scratch::after(
        r#"printf '#include "burn.h"\n#include <unistd.h>\nKEEP void before(void) { BURN(250); }
           int main(int c, char **v) { before(); return execv(v[1], v + 1); }' > a.c
           cc -O2 -no-pie -I"$F" a.c -o a; build chain.c -no-pie; mv chain a-name-longer-than-fifteen
           sampler record -- ./a ./a-name-longer-than-fifteen"#,
    );
    assert_eq!(
        scratch.column("--view process", "pid", "percent").0.len(),
        1
    );
    scratch.stacks("--process a").expect(&[";main;before;"]);
    scratch
        .stacks("--process a-name-longer-than-fifteen")
        .expect(&[";main;outer;middle;"]);
}

#[test]
fn the_command_inherits_what_it_would_alone() {
    let scratch = Scratch::new();
    let look = r#"sh -c 'grep -E "^Sig(Blk|Ign)" /proc/self/status; ls /proc/self/fd; ulimit -n; nice; env | grep -v ^_= | sort'"#;
    for setup in ["true", "trap '' PIPE INT; ulimit -Sn 200; exec <&-"] {
        let [alone, sampled] = ["env", "sampler record -q --"]
            .map(|runner| scratch.ok(&format!("{setup}; {runner} {look}; true")));
        assert!(
            alone.stdout.contains("SigIgn") && alone.stdout.contains("PATH="),
            "{}",
            alone.stderr
        );
        assert_eq!(
            (sampled.stdout, sampled.stderr),
            (alone.stdout, alone.stderr)
        );
    }
    assert_eq!(
        scratch.ok("echo through | sampler record cat").stdout,
        "through\n"
    );
}

#[test]
fn the_exit_status_is_the_commands() {
    let scratch = Scratch::new();
    for (script, status) in [("exit 7", 7), ("kill -ABRT $$", 134), ("kill -40 $$", 168)] {
        assert_eq!(
            scratch
                .run(&format!(
                    "rm -f sampler.data; ulimit -c 0; sampler record -- sh -c '{script}'"
                ))
                .status,
            status
        );
        assert_eq!(scratch.report("")["quality"]["finished"], true);
    }
}

#[test]
fn a_command_that_cannot_start_is_explained() {
    let scratch = Scratch::after("touch plain; printf '#!/absent\n' > orphan; chmod +x orphan");
    scratch.fails(
        "sampler record -- absent",
        127,
        "can't find the command absent",
    );
    scratch.fails("sampler record -- orphan", 127, "write ./orphan");
    scratch.fails("sampler record -- ./orphan", 127, "interpreter");
    scratch.fails("sampler record -- ./plain", 126, "chmod +x");
    scratch.fails("sampler record", 125, "nothing to record");
    scratch.fails("sampler record -F 0 -- true", 125, "above zero");
    scratch.fails(
        "sampler record -F 99 -c 5 -- true",
        125,
        "cannot be used with",
    );
    scratch.ok("absent sampler.data*");
}

#[test]
fn a_refusal_names_seccomp_and_never_runs_the_command() {
    let scratch = Scratch::after("build confined.c");
    scratch.fails(
        "./confined sampler record -e cycles -- touch ran",
        125,
        "seccomp filter",
    );
    assert!(!scratch.path("ran").exists());
    assert!(
        scratch
            .ok("./confined sampler doctor")
            .stdout
            .contains("--cap-add PERFMON")
    );
}

#[test]
fn a_signal_reaches_the_command_and_the_file_is_finished() {
    let scratch = Scratch::after("build split.c");
    // With job control, a background job has a process group of its own and the default
    // dispositions.
    for (kill, status) in [("kill -INT -- -$!", 130), ("kill -TERM $!", 143)] {
        let script = format!(
            "set -m; rm -f sampler.data; sampler record -- ./split 60000 & until_true '[ $(samples) -gt 0 ]'; {kill}; wait $!"
        );
        assert_eq!(scratch.run(&script).status, status);
        assert_eq!(scratch.report("")["quality"]["finished"], true);
    }
}

#[test]
fn a_killed_recorder_leaves_a_readable_file() {
    let scratch = Scratch::after(
        "build split.c; set -m; sampler record -- ./split 60000 & until_true '[ $(samples) -gt 800 ]'; kill -KILL -- -$!; exits 137 wait $!",
    );
    assert_eq!(scratch.report("")["quality"]["finished"], false);
    assert!(scratch.ok("sampler report").stderr.contains("unfinished"));
    scratch.shares("").expect(&SPLIT, 7.0);
}

#[test]
fn lost_samples_are_counted_even_at_the_very_end() {
    let scratch = Scratch::after(
        "build split.c; sampler record -e cpu-clock -F 2000 --ring-size 64K -- sh -c 'kill -STOP $PPID; ./split 500; kill -CONT $PPID'",
    );
    let report = scratch.report("");
    let (kept, lost) = (
        report["samples"].as_u64().unwrap(),
        report["quality"]["lost"].as_u64().unwrap(),
    );
    assert!(
        lost > 800 && (900..1300).contains(&(kept + lost)),
        "{kept} kept, {lost} lost"
    );
    assert!(
        scratch
            .ok("sampler report --view cpu")
            .stderr
            .contains("lost because")
    );
}

#[test]
fn a_tiny_buffer_and_a_tiny_ring_change_nothing() {
    let scratch = Scratch::after(
        "build split.c; sampler record --buffer-size 1K --ring-size 256K -- ./split 600",
    );
    scratch.shares("").expect(&SPLIT, 6.0);
    scratch.stacks("").expect(&[";main;"]);
}

#[test]
fn the_rate_can_be_given_three_ways_and_is_capped() {
    let scratch = Scratch::after("build split.c");
    for rate in ["-F 500Hz", "--interval 2ms", "-c 2000000"] {
        scratch.ok(&format!(
            "sampler record -e cpu-clock {rate} -- ./split 400"
        ));
        let report = scratch.report("");
        assert!(
            (170..260).contains(&report["samples"].as_u64().unwrap()),
            "{rate}: {}",
            report["samples"]
        );
        assert_eq!(
            report["weight"].as_u64(),
            report["samples"]
                .as_u64()
                .map(|samples| samples * 2_000_000)
        );
    }
    assert!(
        scratch
            .ok("sampler record -F 200k -- true")
            .stderr
            .contains("perf_event_max_sample_rate")
    );
}

#[test]
fn few_or_no_samples_are_pointed_out() {
    let scratch = Scratch::after("build split.c");
    assert!(
        scratch
            .ok("sampler record -e cpu-clock -F 1 -- true")
            .stderr
            .contains("no samples")
    );
    assert_eq!(
        scratch.report("--view hotspot")["rows"],
        serde_json::json!([])
    );
    assert!(
        scratch
            .ok("sampler record -e cpu-clock -F 99 -- ./split 100")
            .stderr
            .contains("too few")
    );
}

#[test]
#[ignore = "needs two CPUs and taskset"]
fn every_cpu_is_sampled_whatever_the_recorders_affinity() {
    let scratch =
        Scratch::after("build split.c; taskset -c 0 sampler record -- taskset -c 1 ./split 300");
    scratch
        .column("--view cpu", "cpu", "percent")
        .expect(&[("1", 100.0)], 4.0);
}

#[test]
#[ignore = "needs root, and kernel.perf_event_paranoid=2"]
fn an_ordinary_user_needs_no_setting_and_no_locked_memory() {
    let scratch = Scratch::shared();
    let said = scratch
        .ok("build chain.c; ulimit -l 0; nobody sampler record -o inner -- ./chain")
        .stderr;
    // The program hardly enters the kernel, so the lack of its frames needs no word.
    assert!(
        !said.contains("kernel") && said.contains("ulimit -l"),
        "{said}"
    );
    scratch.stacks("-i inner").expect(&[";main;outer;middle;"]);
    scratch.fails(
        "nobody sampler record --all",
        125,
        "sysctl kernel.perf_event_paranoid=0",
    );
    scratch.fails(
        "nobody sampler record -e cpu-clock:k -- true",
        125,
        "sysctl kernel.perf_event_paranoid=1",
    );
    scratch.fails("nobody sampler record --pid 1", 125, "another user");
    let doctor = scratch.ok("nobody sampler doctor").stdout;
    assert!(
        doctor.contains("ok  your own programs") && doctor.contains("no  the whole machine"),
        "{doctor}"
    );
}
