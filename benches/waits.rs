//! What `--wall` costs a Redis server, which waits tens of thousands of times a second.

mod measure;

use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use measure::{SAMPLER, median, median_and_error, row, run, try_run};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const ROUNDS: usize = 41;

/// Is interrupted when it is dropped.
struct Background(Child);

impl Background {
    fn start(folder: &Path, line: &str) -> Self {
        let words = Vec::from_iter(line.split_whitespace());
        let child = Command::new(words[0])
            .args(&words[1..])
            .current_dir(folder)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn();
        std::thread::sleep(Duration::from_millis(250));
        Self(child.unwrap_or_else(|error| panic!("`{line}`: {error}")))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        kill(Pid::from_raw(self.0.id() as i32), Signal::SIGINT).unwrap();
        self.0.wait().unwrap();
    }
}

/// The share of the time blocked whose place isn't even estimated.
fn unplaced(folder: &Path) -> f64 {
    let report = run(
        folder,
        &format!("{SAMPLER} report -i recorded --view waits --format json"),
    );
    let report: serde_json::Value = serde_json::from_str(&report.stdout).unwrap();
    let rows = report["rows"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["kind"] != "preempted");
    let weight = |row: &serde_json::Value| row["weight"].as_f64().unwrap();
    let missed = rows
        .clone()
        .filter(|row| row["function"] == "[wait too short to catch]");
    100.0 * missed.map(weight).sum::<f64>() / rows.map(weight).sum::<f64>()
}

fn main() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .and_then(|it| it.local_addr())
        .unwrap()
        .port();
    let server = Background::start(
        folder,
        &format!("redis-server --bind 127.0.0.1 --port {port}"),
    );
    let mut recorders = vec![
        ("without --wall", format!("{SAMPLER} record")),
        ("--wall", format!("{SAMPLER} record --wall")),
    ];
    let perf =
        "perf record --no-bpf-event --no-buildid-cache -e context-switches -c 1 --call-graph dwarf";
    if try_run(folder, &format!("{perf} -o recorded true")).is_some() {
        recorders.push(("perf, each switch", perf.to_owned()));
    }
    row(
        "throughput lost",
        recorders
            .iter()
            .map(|(name, _)| name.to_string())
            .chain(["without a place".to_owned()]),
    );
    for (clients, requests) in [(50, 40_000), (1, 10_000)] {
        let rate = || {
            let load = run(
                folder,
                &format!("redis-benchmark -p {port} -t get -n {requests} -c {clients} --csv"),
            );
            load.stdout
                .lines()
                .last()
                .unwrap()
                .split('"')
                .nth(3)
                .unwrap()
                .parse::<f64>()
                .unwrap()
        };
        let (mut losses, mut missed) = (vec![Vec::new(); recorders.len()], Vec::new());
        for _ in 0..ROUNDS {
            let alone = rate();
            for ((name, line), losses) in recorders.iter().zip(&mut losses) {
                let _ = std::fs::remove_file(folder.join("recorded"));
                let recorder =
                    Background::start(folder, &format!("{line} -o recorded -p {}", server.0.id()));
                losses.push(100.0 * (1.0 - rate() / alone));
                drop(recorder);
                missed.extend((*name == "--wall").then(|| unplaced(folder)));
            }
        }
        row(
            &format!("  with {clients} at a time"),
            losses
                .into_iter()
                .map(median_and_error)
                .chain([format!("{:.1}%", median(missed))]),
        );
    }
}
