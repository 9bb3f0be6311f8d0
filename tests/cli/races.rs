//! What must hold while other threads, forks and signal handlers are at work: a process's first marker.

use crate::scratch::Scratch;

/// Builds `racers` and its libraries: two of the header, two of the crate, and one of the header as it was released.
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
    let pairs = ["./c ./c", "./rust ./rust", "./c ./other-c", "./rust ./other-rust", "./c ./rust"];
    let with_released = ["./released ./c", "./c ./released", "./released ./rust", "./rust ./released"];
    for (how, pairs, spans) in [
        ("threads", &pairs[..], 8.0),
        ("no-proc", &within_a_library, 8.0),
        ("signal", &pairs, 2.0),
        ("fork", &pairs, 4.0),
        ("in-turn", &with_released, 2.0),
    ] {
        for pair in pairs {
            let memories =
                scratch.ok(&format!("./racers {how} {pair}; sampler record -- ./racers {how} {pair}")).stdout;
            let count = scratch.column("--view spans", "span", "count").of("racer");
            if memories != "1 1\n1 1\n" || count != spans {
                failures.push(format!("{how} {pair}: {count} spans, and memories {memories:?}"));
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
        assert_eq!(scratch.column("--view spans", "span", "count").of("racer"), spans, "{arguments}");
    }
}
