//! What must hold while other threads, forks and signal handlers are at work: a process's first
//! marker, and a launch.

use std::sync::mpsc;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use sampler::sampler::{Child, Command, Signals};

use crate::scratch::Scratch;

/// Builds `racers` and its libraries: two of the header, two of the crate, and one of the header as
/// it was released.
fn racers() -> Scratch {
    Scratch::after(
        r#"build racers.c -rdynamic
        build racer.c -shared -fPIC; mv racer c; cp c other-c
        cc -O2 -shared -fPIC -I"$F/released" "$F/racer.c" -o released
        rustc --edition 2021 --crate-type lib --crate-name sampler_markers "$F/../../markers/src/lib.rs"
        rustc --edition 2021 --crate-type cdylib --extern sampler_markers=libsampler_markers.rlib "$F/racer.rs" -o rust
        cp rust other-rust"#,
    )
}

#[test]
fn first_markers_that_race_share_one_memory_and_none_is_lost() {
    let (scratch, mut failures) = (racers(), Vec::new());
    let within_a_library = ["./c ./c", "./rust ./rust"];
    let pairs = [
        "./c ./c",
        "./rust ./rust",
        "./c ./other-c",
        "./rust ./other-rust",
        "./c ./rust",
    ];
    let with_released = [
        "./released ./c",
        "./c ./released",
        "./released ./rust",
        "./rust ./released",
    ];
    for (how, pairs, spans) in [
        ("threads", &pairs[..], 8.0),
        ("no-proc", &within_a_library, 8.0),
        ("signal", &pairs, 2.0),
        ("fork", &pairs, 4.0),
        ("in-turn", &with_released, 2.0),
    ] {
        for pair in pairs {
            let memories = scratch
                .ok(&format!(
                    "./racers {how} {pair}; sampler record -- ./racers {how} {pair}"
                ))
                .stdout;
            let count = scratch.column("--view spans", "span", "count").of("racer");
            if memories != "1 1\n1 1\n" || count != spans {
                failures.push(format!(
                    "{how} {pair}: {count} spans, and memories {memories:?}"
                ));
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
}

/// Either may leave the process with a second memory.
#[test]
fn a_stalled_thread_or_a_released_header_in_the_race_costs_no_marker() {
    let scratch = racers();
    for (arguments, spans) in [
        ("stall ./c ./c", 2.0),
        ("stall ./rust ./rust", 2.0),
        ("stall ./c ./rust", 2.0),
        ("stall ./rust ./c", 2.0),
        ("stall ./c ./released", 2.0),
        ("stall ./released ./rust", 2.0),
    ] {
        scratch.ok(&format!("sampler record -- ./racers {arguments}"));
        assert_eq!(
            scratch.column("--view spans", "span", "count").of("racer"),
            spans,
            "{arguments}"
        );
    }
}

#[test]
fn a_command_is_started_without_the_heap() {
    let scratch = Scratch::after(
        "build no_heap_in_fork.c -shared -fPIC; echo 'exit 3' > bare; chmod +x bare",
    );
    let status = |rest| {
        scratch
            .run(&format!(
                "LD_PRELOAD=$PWD/no_heap_in_fork sampler record {rest}"
            ))
            .status
    };
    assert_eq!(
        [
            "-- true",
            "--user $(id -u) -- true",
            "-- ./bare",
            "-- missing"
        ]
        .map(status),
        [0, 0, 3, 127]
    );
}

#[test]
fn commands_that_threads_hold_at_once_start_one_by_one() {
    let signals = Signals::block(|| ()).unwrap();
    let command = Command {
        arguments: vec!["true".into()],
        environment: Vec::new(),
        user: None,
        is_recorded: true,
    };
    for _ in 0..30 {
        let children = std::thread::scope(|scope| {
            [(); 8]
                .map(|()| scope.spawn(|| Child::hold(&command, &signals).unwrap()))
                .map(|one| one.join().unwrap())
        });
        let (pids, (sender, started)) = (children.each_ref().map(Child::pid), mpsc::channel());
        std::thread::spawn(move || {
            let released = children.map(|mut child| child.release().map(|()| child));
            let _ = sender.send(released);
        });
        let Ok(children) = started.recv_timeout(Duration::from_secs(20)) else {
            pids.into_iter()
                .for_each(|pid| _ = kill(Pid::from_raw(pid), Signal::SIGKILL));
            panic!("starting one command waited for another");
        };
        for mut child in children.map(Result::unwrap) {
            while child.poll().is_none() {
                std::thread::sleep(Duration::from_millis(1));
            }
            assert_eq!(child.poll(), Some(0));
        }
    }
}
