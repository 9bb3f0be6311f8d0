//! Runs commands and times them, for all the benchmarks.
#![allow(dead_code, reason = "each benchmark uses a part")]

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;

pub const SAMPLER: &str = env!("CARGO_BIN_EXE_sampler");
pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

pub struct Ran {
    pub seconds: f64,
    /// With all its descendants.
    pub cpu_seconds: f64,
    pub stdout: String,
    pub stderr: String,
}

/// `None` if the command is missing or fails. Its words are separated by spaces.
pub fn try_run(folder: &Path, line: &str) -> Option<Ran> {
    let cpu = || {
        getrusage(UsageWho::RUSAGE_CHILDREN)
            .map(|used| (used.user_time() + used.system_time()).num_microseconds())
            .unwrap()
    };
    let (words, before, start) = (
        line.split_whitespace().collect::<Vec<_>>(),
        cpu(),
        Instant::now(),
    );
    let output = Command::new(words[0])
        .args(&words[1..])
        .current_dir(folder)
        .stdin(Stdio::null())
        .output()
        .ok()?;
    let (seconds, cpu_seconds) = (start.elapsed().as_secs_f64(), (cpu() - before) as f64 / 1e6);
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    output.status.success().then_some(Ran {
        seconds,
        cpu_seconds,
        stdout,
        stderr,
    })
}

pub fn run(folder: &Path, line: &str) -> Ran {
    try_run(folder, line).unwrap_or_else(|| panic!("`{line}` failed"))
}

pub fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// CPython parsing and compiling parts of its own library. It prints a checksum and its own CPU
/// time.
pub fn interpreter(rounds: u32) -> String {
    let python = Command::new("python3")
        .args(["-c", "import sys; print(sys.executable)"])
        .output()
        .expect("python3 is needed");
    format!(
        "{} {FIXTURES}/interpreter.py {rounds}",
        String::from_utf8_lossy(&python.stdout).trim()
    )
}

pub fn row(label: &str, cells: impl IntoIterator<Item = String>) {
    println!(
        "{label:44}{}",
        cells
            .into_iter()
            .map(|cell| format!("{cell:>20}"))
            .collect::<String>()
    );
}

pub fn median_and_error(mut percentages: Vec<f64>) -> String {
    percentages.sort_by(f64::total_cmp);
    // The order statistics that bound a median with 95% confidence.
    let (middle, reach) = (
        percentages.len() / 2,
        (0.98 * (percentages.len() as f64).sqrt()).round() as usize,
    );
    format!(
        "{:.1}% ± {:.1}",
        percentages[middle],
        (percentages[middle + reach] - percentages[middle - reach]) / 2.0
    )
}
