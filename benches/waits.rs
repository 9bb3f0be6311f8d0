//! What `--wall` costs a Redis server, which waits tens of thousands of times a second.

mod measure;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use measure::{SAMPLER, median, median_and_error, row, run, try_run};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

const ROUNDS: usize = 41;
/// Short, so that the windows before and after a recording see the same noise as the one in it.
const WINDOW: Duration = Duration::from_millis(150);
/// Time for a process to start, and for a recorder to read the symbols.
const START: Duration = Duration::from_millis(300);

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
        std::thread::sleep(START);
        Self(child.unwrap_or_else(|error| panic!("`{line}`: {error}")))
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        assert!(self.0.try_wait().unwrap().is_none(), "it ended early");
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

/// The requests a second that the server answers, by its own count.
fn throughput(server: &mut TcpStream) -> f64 {
    let mut count = || {
        let mut reply = [0; 1 << 16];
        server.write_all(b"INFO stats\r\n").unwrap();
        let length = server.read(&mut reply).unwrap();
        let reply = String::from_utf8_lossy(&reply[..length]);
        let count = (reply.lines()).find_map(|line| line.strip_prefix("total_commands_processed:"));
        (count.unwrap().parse::<f64>().unwrap(), Instant::now())
    };
    let (before, start) = count();
    std::thread::sleep(WINDOW);
    let (after, end) = count();
    (after - before) / (end - start).as_secs_f64()
}

fn main() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let address = TcpListener::bind("127.0.0.1:0")
        .and_then(|it| it.local_addr())
        .unwrap();
    let port = address.port();
    let server = Background::start(
        folder,
        &format!("redis-server --bind 127.0.0.1 --port {port}"),
    );
    let (mut connection, pid) = (TcpStream::connect(address).unwrap(), server.0.id());
    let perf = "perf record --no-bpf-event --no-buildid --no-buildid-cache";
    let mut recorders = vec![
        ("without --wall", format!("{SAMPLER} record")),
        ("--wall", format!("{SAMPLER} record --wall")),
        (
            "perf, no stacks",
            format!("{perf} -e cpu-clock -F 997 --switch-events"),
        ),
        (
            "perf, each wait's",
            format!("{perf} -e context-switches:k -c 1 --call-graph dwarf"),
        ),
    ];
    recorders.retain(|(_, line)| try_run(folder, &format!("{line} -o recorded true")).is_some());
    row(
        "throughput lost",
        recorders
            .iter()
            .map(|(name, _)| name.to_string())
            .chain(["without a place".to_owned()]),
    );
    for clients in [50, 1] {
        let _load = Background::start(
            folder,
            &format!("redis-benchmark -p {port} -t get -n 2000000000 -c {clients} -q"),
        );
        let mut losses = vec![Vec::new(); recorders.len()];
        for _ in 0..ROUNDS {
            for ((_, line), losses) in recorders.iter().zip(&mut losses) {
                let _ = std::fs::remove_file(folder.join("recorded"));
                let before = throughput(&mut connection);
                let recorder = Background::start(folder, &format!("{line} -o recorded -p {pid}"));
                let recorded = throughput(&mut connection);
                drop(recorder);
                let alone = (before + throughput(&mut connection)) / 2.0;
                losses.push(100.0 * (1.0 - recorded / alone));
            }
        }
        let missed = (0..5).map(|_| {
            let _ = std::fs::remove_file(folder.join("recorded"));
            let record = format!("{SAMPLER} record --wall --duration 3s -o recorded -p {pid}");
            run(folder, &record);
            unplaced(folder)
        });
        row(
            &format!("  with {clients} at a time"),
            losses
                .into_iter()
                .map(median_and_error)
                .chain([format!("{:.1}%", median(missed))]),
        );
    }
}
