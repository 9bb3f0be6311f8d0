//! Fetching debug files, from servers on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::mpsc;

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
        let answered = streams.map(|mut stream| {
            (
                stream
                    .read(&mut [0; 4096])
                    .and_then(|_| stream.write_all(&answer)),
                stream,
            )
        });
        answered.take(64).collect::<Vec<_>>()
    });
    port
}

#[test]
#[ignore = "needs debuginfod"]
fn names_are_fetched_stored_in_the_recording_and_cached() {
    let port = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let scratch = Scratch::after(&format!(
        "{STRIPPED}; debuginfod -p {port} -d :memory: -F served 2> log & trap \"kill $!\" EXIT
         sampler record -o without -- ./chain; {}
         until_true 'DEBUGINFOD_CACHE_PATH=$(mktemp -d -p .) debuginfod-find debuginfo ./chain'
         sampler record -- ./chain",
        environment(port)
    ));
    scratch.stacks("").expect(&[CHAIN]);
    scratch.shares("-i without").expect_no("middle");
    let cached = scratch
        .ok(&format!(
            "{}; ls cache/*/debuginfo; sampler report -i without --view module",
            environment(port)
        ))
        .stdout;
    assert!(cached.contains("DWARF, by debuginfod"), "{cached}");
}

/// Gives the answers in turn, and passes on each request.
fn serve_in_turn(answers: Vec<Vec<u8>>) -> (u16, mpsc::Receiver<String>) {
    let (listener, (sender, requests)) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), mpsc::channel());
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for (answer, mut stream) in answers.iter().zip(listener.incoming().map(Result::unwrap)) {
            let lines = BufReader::new(&stream)
                .lines()
                .map(Result::unwrap)
                .take_while(|line| !line.is_empty());
            let _ = sender.send(lines.collect::<Vec<_>>().join("\n").to_lowercase());
            let _ = stream.write_all(answer);
        }
    });
    (port, requests)
}

#[test]
fn the_settings_mean_what_they_do_to_elfutils() {
    let scratch = Scratch::after(
        "build chain.c -static -Wl,--build-id; mkdir served; cp chain served; strip chain; sampler record -e cpu-clock:u -- ./chain",
    );
    let file = std::fs::read(scratch.path("served/chain")).unwrap();
    let whole = [
        format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", file.len()).as_bytes(),
        &file,
    ]
    .concat();
    let busy = b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n".to_vec();
    let report = |port, settings: &str| {
        let ran = scratch.ok(&format!(
            "rm -rf cache; {}; {settings}; sampler report --view hotspot",
            environment(port)
        ));
        (ran.stdout.contains("middle"), ran.stderr)
    };

    let (port, requests) = serve_in_turn(vec![busy.clone(), busy.clone(), whole.clone()]);
    let settings = r"printf 'Authorization: Bearer x\r\n\n secret\n' > headers; export DEBUGINFOD_HEADERS_FILE=headers DEBUGINFOD_TIMEOUT=0";
    let (is_named, said) = report(port, settings);
    assert!(
        is_named && said.contains("line 3 is left out") && !said.contains("secret"),
        "{said}"
    );
    assert_eq!(
        requests
            .try_iter()
            .filter(|request| request.contains("authorization: bearer x"))
            .count(),
        3
    );
    let (is_named, said) = report(
        serve_in_turn(vec![busy, whole.clone()]).0,
        "export DEBUGINFOD_RETRY_LIMIT=0",
    );
    assert!(!is_named && said.contains("503"), "{said}");

    let (port, requests) = serve_in_turn(vec![whole.clone()]);
    let (is_named, said) = report(port, "export DEBUGINFOD_MAXSIZE=1000");
    assert!(!is_named && said.contains("DEBUGINFOD_MAXSIZE"), "{said}");
    assert!(
        requests
            .recv()
            .unwrap()
            .contains("x-debuginfod-maxsize: 1000")
    );

    let (port, requests) = serve_in_turn(vec![whole]);
    let (is_named, said) = report(port, r#"DEBUGINFOD_URLS="ima:enforcing $DEBUGINFOD_URLS""#);
    assert!(
        !is_named && said.contains("ima:enforcing") && requests.try_recv().is_err(),
        "{said}"
    );
    assert!(
        report(
            port,
            r#"DEBUGINFOD_URLS="ima:enforcing ima:ignore $DEBUGINFOD_URLS""#
        )
        .0
    );

    let in_folder = r#"id=$(readelf -n chain | sed -n 's/.*Build ID: //p'); mkdir -p "a b/buildid/$id" .debuginfod_client_cache
        cp served/chain "a b/buildid/$id/debuginfo"; unset DEBUGINFOD_CACHE_PATH; export HOME=$PWD DEBUGINFOD_URLS=file://$PWD/a%20b"#;
    assert!(report(0, in_folder).0);
    scratch.ok("ls .debuginfod_client_cache/*/debuginfo");
}

#[test]
fn a_wrong_file_is_discarded_and_a_silent_server_given_up() {
    let scratch = Scratch::after(&format!(
        "{STRIPPED}; build split.c; sampler record -- ./chain"
    ));
    let other = std::fs::read(scratch.path("split")).unwrap();
    let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", other.len()).into_bytes();
    for (answer, warning) in [
        ([&head[..], &other].concat(), "not chain's"),
        (head, "no answer in 2 s"),
    ] {
        let ran = scratch.ok(&format!(
            "{}; sampler report --view hotspot; find . -path './cache/*' -type f > kept; not grep . kept",
            environment(serve(answer))
        ));
        assert!(
            ran.stderr.contains(warning) && ran.stdout.contains("chain+0x"),
            "{}",
            ran.stderr
        );
    }
}
