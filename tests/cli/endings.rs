//! When a recording ends: with daemons, with keys that the program handles, and with a pipe that
//! nobody reads.

use std::fs::File;
use std::io::Write;

use nix::pty::openpty;

use crate::scratch::Scratch;

const ENGINES: [&str; 2] = ["perf", "timer"];

#[test]
fn a_daemon_is_mentioned_or_waited_for() {
    for engine in ENGINES {
        let scratch = Scratch::after("build outlives.c");
        let ran = scratch.ok(&format!(
            "exits 7 sampler record -q --engine {engine} -- ./outlives daemon
             touch go; until_true '[ -e done ]'; rm go done"
        ));
        for stderr in [ran.stderr, scratch.ok("sampler report").stderr] {
            let is_told = stderr.contains("outlives (pid") && stderr.contains("--wait-all");
            assert!(is_told, "{engine}: {stderr}");
        }

        let ran = scratch.ok(&format!(
            "(sleep 0.5; touch go) & helper=$!
             exits 7 sampler record --wait-all --engine {engine} -- ./outlives daemon
             [ -e done ]; wait $helper"
        ));
        assert!(!ran.stderr.contains("still running"), "{}", ran.stderr);
        let weights = scratch.column("--view hotspot", "function", "total_weight");
        assert!(
            weights.of("afterwards") > 200e6,
            "{engine}: {:?}",
            weights.0
        );
    }
}

#[test]
fn a_signal_or_a_limit_ends_the_wait_for_a_daemon() {
    let scratch = Scratch::after(
        "build outlives.c
         sampler record --wait-all -- ./outlives daemon & recorder=$!
         until_true 'sampler control status'; sleep 0.3; kill -TERM $recorder; exits 7 wait $recorder
         absent done; touch go; until_true '[ -e done ]'; rm go done
         sampler record --wait-all --duration 0.3s --kill -- ./outlives daemon || [ $? = 7 ]
         touch go; sleep 1; absent done",
    );
    assert_eq!(scratch.report("")["quality"]["finished"], true);
}

/// Records `outlives keys` on a terminal of its own. `steps` gets a function that types Ctrl-C.
fn with_keys(scratch: &Scratch, engine: &str, steps: impl FnOnce(&mut dyn FnMut())) {
    let pty = openpty(None, None).unwrap();
    let mut recorder = scratch
        .command(&format!(
            "exits 7 setsid -wc sampler record --engine {engine} -- ./outlives keys 2> stderr"
        ))
        .stdin(pty.slave)
        .spawn()
        .unwrap();
    let mut keyboard = File::from(pty.master);
    scratch.ok("until_true '[ -e ready ]'");
    steps(&mut || keyboard.write_all(b"\x03").unwrap());
    assert!(recorder.wait().unwrap().success());
}

#[test]
fn recording_goes_on_after_a_handled_ctrl_c() {
    for engine in ENGINES {
        let scratch = Scratch::after("build outlives.c");
        with_keys(&scratch, engine, |interrupt| {
            interrupt();
            scratch.ok("until_true 'grep \"goes on\" stderr'; sleep 0.3; touch go");
        });
        let weights = scratch.column("--view hotspot", "function", "total_weight");
        assert!(
            weights.of("afterwards") > 200e6,
            "{engine}: {:?}",
            weights.0
        );
    }
}

#[test]
fn a_second_ctrl_c_ends_it() {
    let scratch = Scratch::after("build outlives.c");
    with_keys(&scratch, "perf", |interrupt| {
        interrupt();
        scratch.ok("until_true 'grep \"goes on\" stderr'");
        interrupt();
        scratch.ok("until_true 'sampler report --format json | grep \"finished.:true\"'; touch go");
    });
    let folded = scratch.ok("sampler export --format folded").stdout;
    let weight = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    assert!(folded.lines().map(weight).sum::<f64>() < 150e6, "{folded}");
}

#[test]
fn a_pipe_that_nobody_reads_can_be_given_up() {
    let scratch = Scratch::after("mkfifo pipe");
    for signal in ["INT", "TERM", "HUP"] {
        scratch.fails(
            &format!(
                "rm -f stderr; sampler record -o pipe -- touch ran 2> stderr & recorder=$!
                 until_true 'grep reader stderr'; kill -{signal} $recorder
                 exits 125 wait $recorder; absent ran; cat stderr >&2; exit 125"
            ),
            125,
            "nothing reads it",
        );
    }
    // The pipe is full before the recorder starts.
    scratch.fails(
        "exec 3<> pipe; head -c 65536 /dev/zero >&3
         sampler record -o pipe -- sleep 20 & recorder=$!
         sleep 0.5; kill -TERM $recorder; wait $recorder",
        125,
        "nothing reads it",
    );
}

#[test]
fn a_late_reader_gets_the_whole_recording() {
    let scratch = Scratch::after(
        "mkfifo pipe; build split.c
         sampler record -o pipe -- ./split 200 & recorder=$!
         sleep 0.3; cat pipe > sampler.data; wait $recorder",
    );
    assert_eq!(scratch.report("")["quality"]["finished"], true);
    assert!(scratch.shares("").of("half") > 30.0);
}
