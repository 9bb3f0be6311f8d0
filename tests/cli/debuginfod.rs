//! Fetching debug files, from servers on loopback.

use std::io::{Read, Write};
use std::net::TcpListener;

use crate::scratch::{CHAIN, Scratch};

const STRIPPED: &str = "build chain.c -Wl,--build-id; mkdir served; cp chain served; strip chain";

fn environment(port: u16) -> String {
    format!(
        "export DEBUGINFOD_URLS=http://127.0.0.1:{port} DEBUGINFOD_CACHE_PATH=$PWD/cache DEBUGINFOD_TIMEOUT=2 NO_PROXY=127.0.0.1"
    )
}

/// Gives every request the same answer, and then says nothing more.
fn serve(answer: Vec<u8>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let streams = listener.incoming().map(Result::unwrap);
        let answered =
            streams.map(|mut stream| (stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(&answer)), stream));
        answered.take(64).collect::<Vec<_>>()
    });
    port
}

#[test]
#[ignore = "needs debuginfod"]
fn names_are_fetched_stored_in_the_recording_and_cached() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let scratch = Scratch::after(&format!(
        "{STRIPPED}; debuginfod -p {port} -d :memory: -F served 2> log & trap \"kill $!\" EXIT
         sampler record -o without -- ./chain; {}
         until_true 'DEBUGINFOD_CACHE_PATH=$(mktemp -d -p .) debuginfod-find debuginfo ./chain'
         sampler record -- ./chain",
        environment(port)
    ));
    scratch.stacks("").expect(&[CHAIN]);
    assert_eq!(scratch.shares("-i without").of("middle"), 0.0);
    let cached = scratch
        .ok(&format!("{}; ls cache/*/debuginfo; sampler report -i without --view module", environment(port)))
        .stdout;
    assert!(cached.contains("DWARF, by debuginfod"), "{cached}");
}

#[test]
fn a_wrong_file_is_discarded_and_a_silent_server_given_up() {
    let scratch = Scratch::after(&format!("{STRIPPED}; build split.c; sampler record -- ./chain"));
    let other = std::fs::read(scratch.path("split")).unwrap();
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", other.len()).into_bytes();
    for (answer, warning) in [([&head[..], &other].concat(), "not chain's"), (head, "no answer in 2 s")] {
        let ran = scratch.ok(&format!(
            "{}; sampler report --view hotspot; [ -z \"$(find cache -type f)\" ]",
            environment(serve(answer))
        ));
        assert!(ran.stderr.contains(warning) && ran.stdout.contains("chain+0x"), "{}", ran.stderr);
    }
}
